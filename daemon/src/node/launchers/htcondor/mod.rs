//! An HTCondor job descends from condor_master, condor_startd and condor_starter. Each daemon can
//! set its own nofile limit, the starter sets the stack and address space limits, and none touches
//! memlock. PAM plays no part.

mod conf;
mod macros;
#[cfg(test)]
mod tests;

use rdma_health_probes::shell::{Script, Variables};
use rdma_health_probes::{Fault, FaultKind, Root, start_script};
use serde::Deserialize;

use super::predict::start;
use super::prelude::*;
use crate::text::shell_word;
use macros::{Macros, Setting};

const NAME: &str = "htcondor";
const STARTD: &str = "condor_startd";
const STARTER: &str = "condor_starter";

/// The table `[htcondor]` of the configuration.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    conf: Option<String>,
}

pub struct HtCondor {
    conf: Reading<Conf>,
    unit: Option<String>,
}

#[derive(Clone, Debug)]
struct Conf {
    daemon_list: Setting,
    /// The settings for the nofile limit of the master, the startd and the starter, in that order.
    descriptors: [Option<Setting>; 3],
    address_space: Option<Setting>,
    /// The setting `USER_JOB_WRAPPER`, and what its script does or why that is unknown.
    wrapper: Option<(Setting, Result<Script, String>)>,
}

impl Launcher for HtCondor {
    fn profile() -> Profile<'static> {
        let processes = [STARTD, STARTER, "condor_master"];
        Profile {
            unlike_a_login: "HTCondor does not read limits.conf",
            restart_disturbs: "The restart evicts running jobs, so drain the node first.",
            job_variable: Some("_CONDOR_JOB_AD"),
            count_commands: &["condor_status", "condor_config_val"],
            ..Profile::new(NAME, Kind::Scheduler, &processes, &["condor.service"])
                .starting("HTCondor jobs")
        }
    }

    /// Only a startd counts, since a master also runs on hosts that take no jobs. A user's glidein
    /// does not run as root, so it is left out.
    fn daemons(profile: &Profile, processes: &Processes) -> Vec<Process> {
        profile.daemons_among(processes, |process| process.is_named(STARTD) && !process.contained)
    }

    /// The starter's command line has the job's id under `STARTER_LOG_NAME_APPEND = JobId`, and
    /// otherwise only the slot: see execDCStarter in condor_startd.V6/Starter.cpp.
    fn job_id(_: &Process, ancestors: &[Process]) -> Option<String> {
        let starter = ancestors.iter().find(|ancestor| ancestor.is_named(STARTER))?;
        let pair = starter.words.windows(2).find(|it| ["-a", "-slot-name"].contains(&&*it[0]))?;
        Some(pair[1].clone())
    }

    fn check_settings(config: &Config) -> Result<NamedPaths, String> {
        let Settings { conf } = config.section(NAME)?;
        Ok(conf.map(|it| (it, PathKind::File)).into_iter().collect())
    }

    fn read(survey: &mut Survey, presence: &Presence) -> Self {
        let unit = presence.unit.clone();
        if presence.daemons.is_empty() && unit.is_none() {
            return Self { conf: Reading::Absent("HTCondor is not installed".into()), unit };
        }
        let Settings { conf } = survey.config.checked_section(NAME);
        // If the host's name is unreadable, each setting that uses $(HOSTNAME) is unknown.
        let host = survey.host.name.required().ok().cloned();
        let conf = Reading::from(environment(survey, presence)).and_then(|mut variables| {
            variables.extend(conf.map(|file| ("CONDOR_CONFIG".into(), file)));
            survey.sources.read("condor_config", move |roots| {
                Conf::read(&roots.rootfs, host.as_deref(), &variables)
            })
        });
        Self { conf, unit }
    }

    fn is_set_up(&self) -> bool {
        self.conf.required().is_ok()
    }

    fn duties(&self, presence: &Presence) -> Duties {
        let runs = |daemon| match presence.in_use() {
            Reading::Value(true) => self.lists(daemon),
            otherwise => otherwise,
        };
        let has_startd = !presence.daemons.is_empty();
        Duties {
            executes: if has_startd { Reading::Value(true) } else { runs("STARTD") },
            submits: runs("SCHEDD"),
        }
    }

    fn at_start(&self, limits: &mut Chains) {
        match self.conf.required() {
            Ok(conf) => (conf.descriptors[..2].iter().flatten())
                .for_each(|setting| set_descriptors(setting, &mut limits.nofile)),
            Err(why) => limits.nofile.lose(why, None),
        }
    }

    fn apply_to_job(&self, node: &Node, _: &Job, daemon: Option<&Daemon>, job: &mut Environment) {
        let limits = &mut job.limits;
        if let (None, Some(fault)) = (daemon, self.lists("STARTD").fault()) {
            return limits.lose(&fault.detail);
        }
        let conf = match self.conf.required() {
            Ok(conf) => conf,
            Err(why) => {
                let mut memlock = limits.memlock.clone();
                mark_unknown(&mut memlock, Resource::Memlock, node, why);
                limits.lose(why);
                return limits.memlock = memlock;
            }
        };
        conf.descriptors[2].iter().for_each(|it| set_descriptors(it, &mut limits.nofile));
        let sets_nofile = conf.descriptors.iter().any(Option::is_some);
        if sets_nofile && limits.nofile.bounds().hard.is_some_and(|it| node.exceeds_nr_open(it)) {
            limits.nofile.lose("HTCondor asks for more than fs.nr_open", None);
        }
        // As in condor_sysapi/resource_limits.cpp. A job's own `stack_size` cannot be known here.
        limits.stack.raise_soft_limit("condor_starter raises the soft limit");
        conf.address_space.iter().for_each(|it| set_address_space(it, &mut limits.address_space));
        if let Some((setting, script)) = &conf.wrapper {
            limits.note(&describe(setting), setting.at.as_ref());
            let unit = daemon.map_or(self.unit.as_ref(), |daemon| daemon.unit.as_ref());
            for resource in Resource::ALL {
                match script {
                    Ok(script) => wrap(node, script, unit, resource, &mut limits[resource]),
                    Err(why) => mark_unknown(&mut limits[resource], resource, node, why),
                }
            }
        }
    }

    /// Changes the starter's setting: it overrides the other daemons', and needs no restart.
    fn raise(&self, resource: Resource, target: Option<u64>, _: Option<&Daemon>) -> Fix {
        let Reading::Value(conf) = &self.conf else { return Fix::default() };
        let (setting, name) = match resource {
            Resource::As => (conf.address_space.as_ref(), "STARTER_RLIMIT_AS"),
            _ => (conf.descriptors.iter().flatten().next_back(), "STARTER_MAX_FILE_DESCRIPTORS"),
        };
        let name = setting.filter(|it| it.name.ends_with(name)).map_or(name, |it| &it.name);
        let value = target.unwrap_or(0);
        let Some(at) = setting.and_then(|it| it.at.as_ref()) else {
            return Fix::advice(format!("Set _CONDOR_{name}={value} in the unit's environment."));
        };
        let line = format!("{name} = {value}");
        let append = format!("printf '%s\\n' '' {} >>{}", shell_word(&line), shell_word(&at.file));
        Fix::advice(format!("Set {line} at the end of {}.", at.file)).run(append)
    }
}

impl HtCondor {
    /// Whether the master starts this daemon.
    fn lists(&self, daemon: &str) -> Reading<bool> {
        let list = self.conf.required().map_err(str::to_owned).and_then(|conf| {
            conf.daemon_list.value.as_ref().map_err(|_| describe(&conf.daemon_list))
        });
        let list = Reading::from(list.map_err(|why| FaultKind::Unreadable.because(why)));
        list.map(|list| conf::items(list).any(|it| it.eq_ignore_ascii_case(daemon)))
    }
}

/// The variables that the unit and its start script give condor_master. The environment of a master
/// that was started by hand cannot be read.
fn environment(survey: &Survey, presence: &Presence) -> Result<Variables, Fault> {
    let service = survey.service(presence);
    let Some(service) = service.optional().map_err(Fault::clone)? else {
        return Ok(Variables::new());
    };
    let mut variables = service.environment.clone().map_err(Fault::required)?;
    variables.extend(service.script.clone().map_err(Fault::required)?.variables);
    Ok(variables)
}

impl Conf {
    fn read(root: &Root, host: Option<&str>, variables: &Variables) -> Result<Self, Fault> {
        let of = |subsystem| conf::read(root, subsystem, host, variables);
        let (master, startd, starter) = (of("MASTER")?, of("STARTD")?, of("STARTER")?);
        // A daemon's own setting beats the general one: see DaemonCore in daemon_core.cpp.
        let descriptors = |macros: &Macros| {
            in_force(macros, &format!("{}_MAX_FILE_DESCRIPTORS", macros.subsystem))
                .or_else(|| in_force(macros, "MAX_FILE_DESCRIPTORS"))
        };
        let mut daemon_list = master.get("DAEMON_LIST");
        if master.names().any(|name| name.starts_with("AUTO_USE_ROLE_")) {
            daemon_list.value = Err("AUTO_USE_ROLE can add to it".into());
        }
        let wrapper = in_force(&starter, "USER_JOB_WRAPPER").map(|setting| {
            let path = setting.value.as_ref().map_err(|_| describe(&setting));
            let script =
                path.and_then(|it| start_script::of_program(root, it).map_err(|it| it.detail));
            (setting, script)
        });
        Ok(Self {
            daemon_list,
            descriptors: [&master, &startd, &starter].map(descriptors),
            address_space: in_force(&starter, "STARTER_RLIMIT_AS"),
            wrapper,
        })
    }
}

/// A setting, unless it is empty or a number that turns it off.
fn in_force(macros: &Macros, name: &str) -> Option<Setting> {
    let mut setting = macros.get(name);
    let ending = format!(".{name}");
    if macros.names().any(|it| it.starts_with("SLOT_TYPE_") && it.ends_with(&ending)) {
        setting.value = Err("it differs between types of slots".into());
    }
    let is_off = |value: &String| value.is_empty() || value.parse::<i64>().is_ok_and(|it| it <= 0);
    (!setting.value.as_ref().is_ok_and(is_off)).then_some(setting)
}

fn describe(Setting { name, value, .. }: &Setting) -> String {
    match value {
        Ok(value) => format!("HTCondor has {name} = {value}"),
        Err(why) => format!("HTCondor's {name} is unknown: {why}"),
    }
}

/// The setting as a number, or `None` if it is an expression that only HTCondor can evaluate.
fn number(setting: &Setting) -> Option<u64> {
    setting.value.as_ref().ok()?.parse::<i32>().ok()?.try_into().ok()
}

/// Sets the nofile limit, but never lowers the hard one: CONDOR_REQUIRED_LIMIT in limit.unix.cpp.
fn set_descriptors(setting: &Setting, chain: &mut Chain) {
    let soft = number(setting).map(Limit::Finite);
    let hard = soft.zip(chain.bounds().hard).map(|(soft, hard)| soft.max(hard));
    chain.set(describe(setting), setting.at.as_ref(), Bounds { soft, hard }, Remedy::Launcher);
}

/// Sets the address space limit from a setting in MiB: see StartJob in os_proc.cpp.
fn set_address_space(setting: &Setting, chain: &mut Chain) {
    let limit = number(setting).map(|mebibytes| Limit::Finite(mebibytes << 20));
    let limit = limit.filter(|&limit| Some(limit) <= chain.bounds().hard);
    let bounds = Bounds { soft: limit, hard: limit };
    chain.set(describe(setting), setting.at.as_ref(), bounds, Remedy::Launcher);
}

/// Applies the `USER_JOB_WRAPPER` script. It runs as the user, so it cannot raise a hard limit.
fn wrap(
    node: &Node,
    script: &Script,
    unit: Option<&String>,
    resource: Resource,
    chain: &mut Chain,
) {
    for ulimit in script.ulimits.iter().filter(|ulimit| ulimit.resource == resource) {
        let (before, source) = (chain.bounds(), format!("USER_JOB_WRAPPER runs `{}`", ulimit.text));
        if script.conditional.contains(&ulimit.at) || ulimit.value.and(before.hard).is_none() {
            return mark_unknown(chain, resource, node, &format!("{source} ({})", ulimit.at));
        }
        let after = start::after_ulimit(before, ulimit);
        if after != before && after.hard <= before.hard && after.soft <= after.hard {
            let remedy = unit.map_or(Remedy::None, |unit| Remedy::Unit {
                unit: unit.clone(),
                after: None,
                ulimit: Some(ulimit.at.clone()),
            });
            chain.set(source, Some(&ulimit.at), after, remedy);
        }
    }
    if let Some(at) = &script.opaque_at {
        mark_unknown(chain, resource, node, &format!("USER_JOB_WRAPPER is not followed past {at}"));
    }
}

/// Makes a limit unknown because a job wrapper may change it. A hard memlock limit that is too low
/// stays known, since a wrapper cannot raise it.
fn mark_unknown(chain: &mut Chain, resource: Resource, node: &Node, why: &str) {
    let hard = chain.bounds().hard;
    if resource == Resource::Memlock && hard.is_some_and(|it| it.is_below(node.required_memlock)) {
        chain.note(why, None);
    } else {
        chain.lose(why, None);
    }
}
