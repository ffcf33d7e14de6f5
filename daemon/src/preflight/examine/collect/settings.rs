//! Which library the job uses, and that library's settings as it would read them.

use std::path::{Path, PathBuf};

use rdma_health_probes::library_conf::{self, Flavour, Line, UCX_FILES};
use rdma_health_probes::{Fault, FaultKind, Root, Roots};

use crate::node::collect::timed_reader::TimedReader;
use crate::node::facts::process_env::ProcessEnv;
use crate::node::facts::{Hardware, Host};
use crate::node::libraries::{Nccl, Ucx};
use crate::preflight::results::Library;

/// Images and module files export these to say where a library is. They are no settings.
const NOT_SETTINGS: [&str; 5] = ["VERSION", "HOME", "ROOT", "DIR", "PATH"];

type Lines = Result<Vec<Line>, Fault>;

/// Gives `hardware` the settings of the job's library alone. The fault says why some may be missing.
pub fn read(
    reader: &mut TimedReader,
    own: &ProcessEnv,
    host: &Host,
    asked: Option<Library>,
    hardware: &mut Hardware,
) -> (Library, Option<Fault>) {
    let has_gpu = host.gpu().is_true();
    let (flavour, flavour_gap) =
        (host.nccl_flavour().unwrap_or_default(), host.nccl_flavour().err());
    let (nccl, ucx) = (exported(own, "NCCL_"), exported(own, "UCX_"));
    // Beside NCCL, UCX is often kept to TCP on purpose.
    let is_meant = |lines: &[Line]| {
        let ucx = Ucx::new(lines, None);
        let takes_a_port =
            hardware.all_ports().any(|(device, port)| ucx.takes(device.name(), port.number));
        !has_gpu || (takes_a_port && ucx.without_rdma(true).is_none())
    };
    let heeded = |lines: &[Line], heeds: fn(&str) -> bool| lines.iter().any(|it| heeds(&it.name));
    let by_environment = match (!nccl.is_empty(), !ucx.is_empty() && is_meant(&ucx)) {
        (true, true) => Some(
            only(heeded(&nccl, Nccl::heeds), heeded(&ucx, Ucx::heeds)).unwrap_or(usual(has_gpu)),
        ),
        (nccl, ucx) => only(nccl, ucx),
    };
    let known = asked.or(by_environment);
    let mut read = |library,
                    source,
                    read: fn(&Roots, &ProcessEnv, Flavour, Vec<Line>) -> Lines,
                    exported: &[Line]| {
        if known.is_some_and(|known| known != library) {
            return (Vec::new(), None);
        }
        let (own, lines) = (own.clone(), exported.to_vec());
        match reader
            .sources()
            .read(source, move |roots| read(roots, &own, flavour, lines))
            .into_result()
        {
            Ok(lines) => (lines, None),
            Err(fault) => (exported.to_vec(), Some(fault)),
        }
    };
    let (nccl, nccl_gap) = read(Library::Nccl, "nccl_conf", of_nccl, &nccl);
    let (ucx, ucx_gap) =
        read(Library::Ucx, "ucx_conf", |roots, own, _, lines| of_ucx(roots, own, lines), &ucx);
    let by_files = || only(heeded(&nccl, Nccl::heeds), heeded(&ucx, Ucx::heeds) && is_meant(&ucx));
    let library = known.or_else(by_files).unwrap_or(usual(has_gpu));
    if library == Library::Nccl {
        (hardware.library_files.nccl, hardware.library_files.flavour) = (nccl, flavour);
        (library, nccl_gap.or(flavour_gap.cloned()))
    } else {
        hardware.library_files.ucx = ucx;
        (library, ucx_gap)
    }
}

/// The library beside `chosen`, if the job's environment steers that one too.
pub fn other_library(own: &ProcessEnv, chosen: Library) -> Option<Library> {
    let (other, heeds): (_, fn(&str) -> bool) = match chosen {
        Library::Nccl => (Library::Ucx, Ucx::heeds),
        Library::Ucx => (Library::Nccl, Nccl::heeds),
    };
    own.variables.keys().any(|name| heeds(name)).then_some(other)
}

const fn only(nccl: bool, ucx: bool) -> Option<Library> {
    match (nccl, ucx) {
        (true, false) => Some(Library::Nccl),
        (false, true) => Some(Library::Ucx),
        _ => None,
    }
}

const fn usual(has_gpu: bool) -> Library {
    if has_gpu { Library::Nccl } else { Library::Ucx }
}

fn exported(own: &ProcessEnv, prefix: &str) -> Vec<Line> {
    let is_setting =
        |name: &str| name.strip_prefix(prefix).is_some_and(|it| !NOT_SETTINGS.contains(&it));
    let settings = own.variables.iter().filter(|(name, _)| is_setting(name));
    settings.map(|(name, value)| Line::exported(name, value)).collect()
}

/// initEnvFunc in src/misc/param.cc of NCCL and of RCCL. The first value wins.
fn of_nccl(roots: &Roots, own: &ProcessEnv, flavour: Flavour, mut lines: Vec<Line>) -> Lines {
    let in_home = || Some(Path::new(own.variable("HOME")?).join(flavour.user_file()));
    let file = own.variable("NCCL_CONF_FILE").map(PathBuf::from).or_else(in_home);
    let site_file = flavour.site_file();
    if let Some(file) = file.and_then(|file| absolute(&file)).filter(|file| file != site_file) {
        lines.extend(unless_closed(library_conf::read_nccl_file(&Root::new("/"), &file))?);
    }
    lines.extend(unless_closed(library_conf::read_nccl_file(&roots.rootfs, site_file))?);
    Ok(lines)
}

/// ucs_config_parse_config_files in UCX's src/ucs/config/parser.c. The last value wins.
fn of_ucx(roots: &Roots, own: &ProcessEnv, exported: Vec<Line>) -> Lines {
    let mut lines = Vec::new();
    for file in UCX_FILES {
        lines.extend(unless_closed(library_conf::read_ucx_file(&roots.rootfs, file))?);
    }
    let directories = [own.variable("HOME"), own.variable("UCX_CONFIG_DIR"), Some(".")];
    for file in directories.into_iter().filter_map(|it| absolute(&Path::new(it?).join("ucx.conf")))
    {
        // A job often runs in its home.
        lines.retain(|line| line.at.file != file);
        lines.extend(unless_closed(library_conf::read_ucx_file(&Root::new("/"), &file))?);
    }
    Ok([lines, exported].concat())
}

/// `None` in a working directory that has been removed.
fn absolute(file: &Path) -> Option<String> {
    Some(std::path::absolute(file).ok()?.to_string_lossy().into())
}

/// Both libraries pass over a file that the job cannot open.
fn unless_closed(lines: Lines) -> Lines {
    match lines {
        Err(fault) if fault.is_absent() || fault.kind == FaultKind::Denied => Ok(Vec::new()),
        lines => lines,
    }
}
