//! Which slurm.conf slurmd reads, and which one sbatch and srun read.
//!
//! The order is that of src/common/read_config.c, _establish_config_source: a named file,
//! `$SLURM_CONF`, the path that was built in, and then what slurmd fetched from the controller.
//! The built-in path is known only to the binary, so it is inferred from where that is installed.

use rdma_health_probes::reader::{self, Request};
use rdma_health_probes::shell::Variables;
use rdma_health_probes::slurm_conf::{self, BUILT_IN, CONFIGLESS, SlurmConf};
use rdma_health_probes::{Fault, FaultKind, Optional, Root};

use super::partitions::{Layout, NodeIdentity};
use crate::node::launchers::prelude::*;

const VARIABLE: &str = "SLURM_CONF";
const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin";
/// Where sites and cluster managers install Slurm.
const SITE_PREFIXES: [&str; 6] = [
    "/opt/slurm",
    "/opt/slurm/current",
    "/opt/slurm/*",
    "/opt/slurm-*",
    "/usr/local/slurm",
    "/cm/shared/apps/slurm/current",
];
const SITE_FILES: [&str; 2] =
    ["/cm/shared/apps/slurm/var/etc/*/slurm.conf", "/cm/shared/apps/slurm/etc/*/slurm.conf"];
const MODULE_DIRECTORIES: [&str; 6] = [
    "/cm/local/modulefiles",
    "/cm/shared/modulefiles",
    "/etc/modulefiles",
    "/usr/share/modulefiles",
    "/usr/share/Modules/modulefiles",
    "/opt/modulefiles",
];

#[derive(Clone)]
pub struct Slurmd {
    pub conf: SlurmConf,
    /// Whether users' jobs can run here. False on a login node that runs slurmd only to fetch the
    /// configuration, and a fault if the node's name cannot be read.
    pub takes_users_jobs: Reading<bool>,
    pub is_contained: bool,
    /// The path of slurmd, if it is installed under its own prefix and not from a package.
    pub unpackaged_program: Option<String>,
}

/// The slurm.conf of Slurm's commands, on a host on which they are installed or configured.
pub type Client = Reading<SlurmConf>;

/// Where a Slurm built with this `--prefix` likely has slurm.conf, then configless mode's cache.
fn files_under_prefix(prefix: &str) -> Vec<String> {
    let built_in = match prefix {
        "" | "/usr" => BUILT_IN[..2].iter().map(|&path| path.into()).collect(),
        _ => vec![format!("{prefix}/etc/slurm.conf"), format!("{prefix}/etc/slurm/slurm.conf")],
    };
    [built_in, vec![CONFIGLESS.into()]].concat()
}

/// The paths to try for a build whose `--sysconfdir` lies outside its prefix: a folder that several
/// versions share, or the folder of a package.
fn fallback_files(prefix: Option<&str>) -> Vec<String> {
    let above =
        prefix.and_then(|prefix| Some(format!("{}/etc/slurm.conf", prefix.rsplit_once('/')?.0)));
    above.into_iter().chain(BUILT_IN.map(Into::into)).chain([CONFIGLESS.into()]).collect()
}

/// The value, if it is an absolute path in which a shell would expand nothing.
fn literal_path(value: Option<&String>) -> Option<String> {
    value.filter(|path| path.starts_with('/') && !path.contains(['$', '`'])).cloned()
}

pub fn of_slurmd(
    survey: &mut Survey,
    presence: &Presence,
    given: Option<String>,
) -> Reading<Slurmd> {
    let command = match survey.process(presence, presence.daemons.first()) {
        Ok(process) => process,
        Err(fault) => return Reading::Fault(fault),
    };
    let service = survey.service(presence);
    // An unreadable unit is ignored here, and is handled below through `from_unit`.
    let started = service.required().ok().and_then(|service| service.command.first());
    let program = command.words.first().into_iter().chain(started).find(|it| it.starts_with('/'));
    let prefix = program.and_then(|it| it.strip_suffix("/sbin/slurmd")).map(String::from);
    let from_unit = service.and_then(|service| {
        let variables = || Ok([service.script.clone()?.variables, service.environment.clone()?]);
        Reading::from(variables())
            .map(|all| all.iter().find_map(|it| literal_path(it.get(VARIABLE))))
    });
    let is_given = given.is_some();
    let is_running = !presence.daemons.is_empty();
    // Set if the unit's files are unreadable, since they may name another slurm.conf.
    let mut doubt = None;
    let named = match (slurm_conf::file_from_options(&command).or(given), from_unit) {
        (Some(file), _) | (None, Reading::Value(Some(file))) => Some(file),
        (None, Reading::Fault(fault)) if fault.kind == FaultKind::Denied && is_running => {
            doubt = Some(fault);
            None
        }
        (None, Reading::Fault(fault)) => return Reading::Fault(with_hint(fault)),
        _ => std::env::var(VARIABLE).ok(),
    };
    let container = presence.daemons.first().map(|it| &it.process).filter(|it| it.contained);
    let container = container.map(|process| process.pid);
    // A slurmd in a container has its own host name, so ours does not identify its node.
    let identity = NodeIdentity::of(&command, survey.host.name.required().ok())
        .filter(|_| container.is_none());
    let name_fault = survey.host.name.fault().filter(|_| container.is_none()).cloned();
    let is_needed = presence.in_use().is_true();
    survey.sources.read("slurm_conf", move |roots| {
        let inside = |pid| Root::new(roots.procfs.join(format!("{pid}/root")));
        let root = container.map_or(roots.rootfs.clone(), inside);
        let mut layout = Layout::default();
        let mut read = |files: &[String]| {
            slurm_conf::read_first(&root, files, &mut |definition| layout.add(definition))
        };
        let mut find = || {
            if let Some(file) = &named {
                return read(std::slice::from_ref(file));
            }
            let likely = prefix.as_deref().map_or(fallback_files(None), files_under_prefix);
            if let Some(conf) = read(&likely).optional()? {
                return Ok(conf);
            }
            let profiles = rdma_health_probes::start_script::profiles(&root)?;
            let hinted = Vec::from_iter(literal_path(profiles.variables.get(VARIABLE)));
            read(&[hinted, fallback_files(prefix.as_deref()), site_files(&root)?].concat())
        };
        // Only root can look into a container, so the privileged reader is asked. It accepts no
        // path from us, and finds the file by itself.
        let conf = match container.filter(|_| !is_given) {
            Some(slurmd) => reader::or_ask(find(), roots, || Request::SlurmConf { slurmd }),
            None => find(),
        };
        let conf =
            conf.map_err(|it| if is_needed && it.is_absent() { with_hint(it) } else { it })?;
        // A slurm.conf that lists this node is the right one, whatever the unreadable unit says.
        if let Some(fault) = doubt.filter(|_| !identity.as_ref().is_some_and(|it| layout.lists(it)))
        {
            return Err(with_hint(fault));
        }
        let takes_jobs = |node| {
            (is_running || layout.lets_slurmd_start(&node)) && layout.may_place_jobs_on(&node)
        };
        Ok(Slurmd {
            conf,
            is_contained: container.is_some(),
            takes_users_jobs: match (identity, name_fault) {
                (None, Some(fault)) => Reading::Fault(fault),
                (identity, _) => Reading::Value(identity.is_none_or(takes_jobs)),
            },
            unpackaged_program: (prefix.filter(|prefix| !["", "/usr"].contains(&prefix.as_str())))
                .map(|prefix| prefix + "/sbin/slurmd"),
        })
    })
}

fn with_hint(fault: Fault) -> Fault {
    let Fault { kind, detail } = fault.required();
    kind.because(format!("{detail}; the key `slurm.conf` of config.toml can name the file"))
}

/// Finds the slurm.conf of sbatch and srun. `Absent` if neither they nor the file are found.
pub fn of_client(survey: &mut Survey, given: Option<String>) -> Reading<Client> {
    let named = given.or_else(|| std::env::var(VARIABLE).ok());
    let login = match &named {
        Some(_) => Reading::Value(Variables::new()),
        None => survey.profiles().as_ref().map(|profiles| profiles.variables.clone()),
    };
    let files = login.and_then(|login| {
        survey.sources.read_part("slurm_conf", "sbatch", move |roots| match named {
            Some(file) => Ok(vec![file]),
            None => client_files(&roots.rootfs, &login),
        })
    });
    files.map(|files| {
        survey.sources.read_part("slurm_conf", "client", move |roots| {
            let conf = slurm_conf::read_first(&roots.rootfs, &files, &mut |_| {});
            conf.map_err(|fault| if fault.is_absent() { with_hint(fault) } else { fault })
        })
    })
}

/// The files that sbatch may read in a login shell with these variables, the likeliest first.
fn client_files(root: &Root, login: &Variables) -> Result<Vec<String>, Fault> {
    let path = login.get("PATH").map_or("$PATH", String::as_str);
    let path =
        format!("{}:{SYSTEM_PATH}", path.replace("${PATH}", "$PATH").replace("$PATH", SYSTEM_PATH));
    let mut named = Vec::from_iter(literal_path(login.get(VARIABLE)));
    let mut prefixes = with_sbatch(root, path.split(':').filter_map(|it| it.strip_suffix("/bin")))?;
    if prefixes.is_empty() && named.is_empty() {
        let modules = module_words(root)?;
        let after_variable = modules.windows(2).filter(|pair| pair[0] == VARIABLE);
        named.extend(after_variable.filter_map(|pair| literal_path(pair.get(1))));
        let mut guesses: Vec<String> =
            modules.iter().filter_map(|word| word.strip_suffix("/bin")).map(Into::into).collect();
        for pattern in SITE_PREFIXES {
            guesses.extend(root.glob(pattern)?);
        }
        prefixes = with_sbatch(root, guesses.iter().map(String::as_str))?;
    }
    let prefix = prefixes.first().map(String::as_str);
    let is_expected = prefix.is_some() || !named.is_empty();
    let likely =
        [named, prefix.map(files_under_prefix).unwrap_or_default(), fallback_files(prefix)]
            .concat();
    for file in &likely {
        if root.has(file)? {
            return Ok(vec![file.clone()]);
        }
    }
    match site_files(root)? {
        found if !found.is_empty() => Ok(found),
        // Slurm's commands are expected but no slurm.conf was found: its file system may be
        // unmounted, or sbatch may find the controller through DNS. Return the likeliest path.
        _ if is_expected => Ok(likely.into_iter().take(1).collect()),
        _ => Err(FaultKind::Absent.because("neither sbatch nor slurm.conf was found")),
    }
}

fn with_sbatch<'a>(
    root: &Root,
    prefixes: impl Iterator<Item = &'a str>,
) -> Result<Vec<String>, Fault> {
    let mut found = Vec::new();
    for prefix in prefixes.filter(|prefix| prefix.is_empty() || prefix.starts_with('/')) {
        match root.has(&format!("{prefix}/bin/sbatch")) {
            Ok(has) => found.extend(has.then(|| prefix.to_owned())),
            // If we may not enter a directory, ordinary users cannot run sbatch from it either.
            Err(fault) if fault.kind == FaultKind::Denied => {}
            Err(fault) => return Err(fault),
        }
    }
    Ok(found)
}

/// The slurm.conf files that exist in the places where sites usually keep them.
fn site_files(root: &Root) -> Result<Vec<String>, Fault> {
    let under_prefixes = SITE_PREFIXES.map(|prefix| format!("{prefix}/etc/slurm.conf"));
    let mut found = Vec::new();
    for pattern in under_prefixes.iter().map(String::as_str).chain(SITE_FILES) {
        for file in root.glob(pattern)? {
            found.extend(root.has(&file)?.then_some(file));
        }
    }
    Ok(found)
}

/// The words of the environment modules that are named `slurm`, in Tcl or in Lua.
fn module_words(root: &Root) -> Result<Vec<String>, Fault> {
    let mut words = Vec::new();
    for directory in MODULE_DIRECTORIES {
        for pattern in ["slurm", "slurm.lua", "slurm/*", "slurm/*/*"] {
            let found = root.glob(&format!("{directory}/{pattern}"))?;
            for file in found.iter().filter(|file| !root.resolve(file).is_dir()) {
                let text = root.read(file).optional()?;
                let lines = text.iter().flat_map(|text| text.lines());
                let code = lines.filter(|line| !line.trim_start().starts_with(['#', '-']));
                let split = code.flat_map(|line| line.split([' ', '\t', '(', ')', ',', '"']));
                words.extend(split.filter(|word| !word.is_empty()).map(String::from));
            }
        }
    }
    Ok(words)
}
