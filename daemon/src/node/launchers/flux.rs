//! A Flux job gets the limits of the system instance's broker, and then the submitter's soft limits
//! except memlock. The broker is found as the main process of its unit, and not by name: it does
//! not run as root, its name changes with its rank, and users' own instances have the same names.

use config::{File, FileFormat};
use rdma_health_probes::{Fault, FaultKind, Root};
use serde::Deserialize;

use super::prelude::*;
use crate::units::hostlist::Hostlist;

const NAME: &str = "flux";
const USUAL_CONF: &str = "/etc/flux/system/conf.d";

pub struct Flux {
    conf: Reading<Conf>,
    /// Whether `resource.exclude` keeps jobs off this host, as is usual for login nodes.
    is_excluded: Reading<bool>,
    /// Whether Flux's setuid helper, the IMP, may pass jobs through pam_limits.
    has_pam_limits: Reading<bool>,
}

/// The keys of flux-config(5) that affect the prediction.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Conf {
    exec: Exec,
    resource: Resources,
    bootstrap: Bootstrap,
}

#[derive(Clone, Default, Deserialize)]
struct Exec {
    service: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
struct Resources {
    exclude: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Bootstrap {
    hosts: Vec<Hosts>,
}

#[derive(Clone, Deserialize)]
struct Hosts {
    host: String,
}

impl Launcher for Flux {
    fn profile() -> Profile<'static> {
        Profile {
            job_variable: Some("FLUX_JOB_ID"),
            count_commands: &["flux"],
            ..Profile::new(NAME, Kind::Scheduler, &[], &["flux.service"]).starting("Flux jobs")
        }
    }

    fn read(survey: &mut Survey, presence: &Presence) -> Self {
        let conf = survey.service(presence).and_then(|service| {
            // Flux's own unit passes the whole command to bash as one argument, so split it.
            let mut words = service.command.iter().flat_map(|word| word.split_whitespace());
            let path = words.find_map(|word| word.strip_prefix("--config-path="));
            let path = path.unwrap_or(USUAL_CONF).to_owned();
            survey.sources.read("flux_conf", move |roots| read_conf(&roots.rootfs, &path))
        });
        let is_excluded = conf.as_ref().and_then(|conf| match &conf.resource.exclude {
            Some(list) => survey.host.name.as_ref().and_then(|host| conf.lists(list, host).into()),
            None => Reading::Value(false),
        });
        let has_pam_file = conf.as_ref().and_then(|_| {
            survey.sources.read_part("flux_conf", "pam", |it| it.rootfs.has("/etc/pam.d/flux"))
        });
        let has_pam_limits = has_pam_file.and_then(|exists| match exists {
            true => survey.pam_session(NAME).session.map(|it| !it.limits.is_empty()),
            false => Reading::Value(false),
        });
        Self { conf, is_excluded, has_pam_limits }
    }

    fn is_superseded(&self) -> bool {
        self.is_excluded.is_true()
    }

    fn duties(&self, presence: &Presence) -> Duties {
        let executes = match presence.in_use() {
            Reading::Value(true) => self.is_excluded.clone().map(|is_excluded| !is_excluded),
            otherwise => otherwise,
        };
        Duties { executes, submits: presence.in_use() }
    }

    /// The broker raises its own soft nofile limit: see increase_rlimits in broker.c.
    fn at_start(&self, limits: &mut Chains) {
        limits.nofile.raise_soft_limit("the broker raises its soft limit as it starts");
    }

    fn apply_to_job(&self, _: &Node, _: &Job, _: Option<&Daemon>, job: &mut Environment) {
        if let Err(why) = self.inherits() {
            return job.limits.lose(why);
        }
        // Memlock is not propagated: job/_utils.py, get_filtered_rlimits, and shell/rlimit.c.
        for resource in Resource::ALL {
            let chain = &mut job.limits[resource];
            chain.from_submitter = resource != Resource::Memlock;
            if chain.from_submitter {
                chain.raise_soft_limit("Flux propagates the submitter's limit, up to the hard one");
            } else {
                chain.note("Flux does not propagate MEMLOCK", None);
            }
        }
    }
}

impl Flux {
    /// The error says why jobs may not start with the broker's limits.
    fn inherits(&self) -> Result<(), &str> {
        let service = self.conf.required()?.exec.service.as_deref();
        self.is_excluded.required()?;
        if service.is_some_and(|service| service != "rexec") {
            Err("under exec.service, the flux user's systemd starts them, and not the broker")
        } else if *self.has_pam_limits.required()? {
            Err("/etc/pam.d/flux has pam_limits, which runs if the IMP has pam-support")
        } else {
            Ok(())
        }
    }
}

/// A later file's keys replace an earlier one's: libflux/conf.c, conf_parse_dir.
fn read_conf(root: &Root, path: &str) -> Result<Conf, Fault> {
    let pattern =
        glob::Pattern::escape(path) + if path.ends_with(".toml") { "" } else { "/*.toml" };
    let files = root.glob(&pattern)?;
    if files.is_empty() {
        return Err(FaultKind::Unreadable.because(format!("{path} has no *.toml")));
    }
    let mut merged = config::Config::builder();
    for file in files {
        let source = File::from_str(&root.read(&file).map_err(Fault::required)?, FileFormat::Toml);
        let alone = config::Config::builder().add_source(source).build();
        // The parser's error is dropped because it would quote the file's contents in a report.
        merged = merged.add_source(alone.map_err(|_| Fault::malformed(&file, "is not TOML"))?);
    }
    let conf = merged.build().and_then(config::Config::try_deserialize);
    conf.map_err(|error| Fault::malformed(path, error))
}

impl Conf {
    /// Whether `list`, which has either host names or broker ranks, includes this host.
    fn lists(&self, list: &str, host: &str) -> Result<bool, Fault> {
        let parse = |list: &str| {
            Hostlist::parse(list).map_err(|error| Fault::malformed("Flux's list of hosts", error))
        };
        let is_ours = |name: &str| name.split('.').next() == Some(host);
        if list.trim().is_empty() {
            return Ok(false);
        } else if list.contains(|c: char| c.is_ascii_alphabetic()) {
            return Ok(parse(list)?.iter().any(|name| is_ours(&name)));
        }
        // A host has the rank of its first mention: flux-config-bootstrap(5).
        let mut before = std::collections::BTreeSet::new();
        for hosts in &self.bootstrap.hosts {
            for name in parse(&hosts.host)?.iter() {
                if is_ours(&name) {
                    let ranks = parse(&format!("r[{}]", list.trim_matches(['[', ']'])))?;
                    return Ok(ranks.contains(&format!("r{}", before.len())));
                }
                before.insert(name);
            }
        }
        Err(FaultKind::Unreadable
            .because("Flux excludes ranks, and bootstrap.hosts lacks this host"))
    }
}
