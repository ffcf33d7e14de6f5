//! Which library a job uses, and the settings that this library would read in the job.

use std::path::{Path, PathBuf};

use rdma_health_probes::library_conf::{self, Flavour, Line, UCX_FILES, parse_nccl, parse_ucx};
use rdma_health_probes::{Fault, FaultKind, Root, Roots};

use super::TimedReader;
use crate::node::facts::process_env::ProcessEnv;
use crate::node::facts::reading::Partial;
use crate::node::facts::{Devices, Host, LibraryFiles};
use crate::node::libraries::{Library, Nccl, Ucx};

/// Suffixes of variables such as NCCL_HOME, which describe an installation and are not settings.
const NOT_SETTINGS: [&str; 5] = ["VERSION", "HOME", "ROOT", "DIR", "PATH"];

type Lines = Result<Vec<Line>, Fault>;

/// Reads the settings of the job's library. Unless one is `asked` for, that is the library which
/// the job's variables or else its files configure. The default is NCCL with a GPU, UCX without.
pub fn read(
    reader: &mut TimedReader,
    env: &ProcessEnv,
    asked: Option<Library>,
    host: &Host,
    devices: &Devices,
) -> Partial<LibraryFiles> {
    let has_gpu = host.gpu().is_true();
    let usual = if has_gpu { Library::Nccl } else { Library::Ucx };
    let Partial { known: flavour, gap: flavour_gap } = host.nccl_flavour();
    // GPU jobs often keep UCX to TCP and use NCCL for RDMA. Such settings do not select UCX.
    let ucx_is_meant = |lines: &[Line]| {
        let ucx = Ucx::new(lines, None);
        let takes_a_port =
            devices.ports().any(|(device, port)| ucx.takes(device.name(), port.number));
        !has_gpu || (takes_a_port && ucx.without_rdma(true).is_none())
    };
    let steered = |nccl: &[Line], ucx: &[Line]| {
        let steers_ucx = ucx.iter().any(|it| Ucx::heeds(&it.name)) && ucx_is_meant(ucx);
        only(nccl.iter().any(|it| Nccl::heeds(&it.name)), steers_ucx)
    };
    let (nccl, ucx) = (exported(env, "NCCL_"), exported(env, "UCX_"));
    let known = asked.or(match (!nccl.is_empty(), !ucx.is_empty() && ucx_is_meant(&ucx)) {
        (true, true) => steered(&nccl, &ucx).or(Some(usual)),
        (nccl, ucx) => only(nccl, ucx),
    });
    let mut with_files = |library, source, exported: Vec<Line>| {
        if known.is_some_and(|known| known != library) {
            return Partial::default();
        }
        let (env, lines) = (env.clone(), exported.clone());
        let read = move |roots: &Roots| match library {
            Library::Nccl => of_nccl(roots, &env, flavour, lines),
            Library::Ucx => of_ucx(roots, &env, lines),
        };
        match reader.sources().read(source, read).into_result() {
            Ok(lines) => Partial::whole(lines),
            Err(fault) => Partial { known: exported, gap: Some(fault) },
        }
    };
    let nccl = with_files(Library::Nccl, "nccl_conf", nccl);
    let ucx = with_files(Library::Ucx, "ucx_conf", ucx);
    let library = known.or_else(|| steered(&nccl, &ucx)).unwrap_or(usual);
    let files = LibraryFiles { job_library: Some(library), ..LibraryFiles::default() };
    match library {
        Library::Nccl => {
            let known = LibraryFiles { nccl: nccl.known, flavour, ..files };
            Partial { known, gap: nccl.gap.or(flavour_gap) }
        }
        Library::Ucx => Partial { known: LibraryFiles { ucx: ucx.known, ..files }, gap: ucx.gap },
    }
}

/// The library other than `chosen`, if the job's variables configure that library too.
pub fn other_library(env: &ProcessEnv, chosen: Library) -> Option<Library> {
    let (other, heeds): (_, fn(&str) -> bool) = match chosen {
        Library::Nccl => (Library::Ucx, Ucx::heeds),
        Library::Ucx => (Library::Nccl, Nccl::heeds),
    };
    env.variables.keys().any(|name| heeds(name)).then_some(other)
}

const fn only(nccl: bool, ucx: bool) -> Option<Library> {
    match (nccl, ucx) {
        (true, false) => Some(Library::Nccl),
        (false, true) => Some(Library::Ucx),
        _ => None,
    }
}

fn exported(env: &ProcessEnv, prefix: &str) -> Vec<Line> {
    let is_setting =
        |name: &str| name.strip_prefix(prefix).is_some_and(|it| !NOT_SETTINGS.contains(&it));
    let settings = env.variables.iter().filter(|(name, _)| is_setting(name));
    settings.map(|(name, value)| Line::exported(name, value)).collect()
}

/// Adds the lines of NCCL's files to the exported `lines`, as initEnvFunc does in src/misc/param.cc
/// of NCCL and of RCCL. The first value wins.
fn of_nccl(roots: &Roots, env: &ProcessEnv, flavour: Flavour, mut lines: Vec<Line>) -> Lines {
    let in_home = || Some(Path::new(env.variable("HOME")?).join(flavour.user_file()));
    let file = env.variable("NCCL_CONF_FILE").map(PathBuf::from).or_else(in_home);
    let site_file = flavour.site_file();
    if let Some(file) = file.and_then(|file| absolute(&file)).filter(|file| file != site_file) {
        lines.extend(unless_unopenable(library_conf::read(&Root::new("/"), &file, parse_nccl))?);
    }
    lines.extend(unless_unopenable(library_conf::read(&roots.rootfs, site_file, parse_nccl))?);
    Ok(lines)
}

/// Reads UCX's files as ucs_config_parse_config_files does in src/ucs/config/parser.c, and then
/// the `exported` lines. The last value wins.
fn of_ucx(roots: &Roots, env: &ProcessEnv, exported: Vec<Line>) -> Lines {
    let mut lines = Vec::new();
    for file in UCX_FILES {
        lines.extend(unless_unopenable(library_conf::read(&roots.rootfs, file, parse_ucx))?);
    }
    let directories = [env.variable("HOME"), env.variable("UCX_CONFIG_DIR"), Some(".")];
    for file in directories.into_iter().filter_map(|it| absolute(&Path::new(it?).join("ucx.conf")))
    {
        // The working directory is often the home directory, whose file must not count twice.
        lines.retain(|line| line.at.file != file);
        lines.extend(unless_unopenable(library_conf::read(&Root::new("/"), &file, parse_ucx))?);
    }
    Ok([lines, exported].concat())
}

/// Makes a path absolute. `None` if the working directory has been removed.
fn absolute(file: &Path) -> Option<String> {
    Some(std::path::absolute(file).ok()?.to_string_lossy().into())
}

/// Treats a missing or forbidden file as empty, as NCCL and UCX do.
fn unless_unopenable(lines: Lines) -> Lines {
    match lines {
        Err(fault) if fault.is_absent() || fault.kind == FaultKind::Denied => Ok(Vec::new()),
        lines => lines,
    }
}
