//! A Grid Engine job gets sge_execd's limits, unless `execd_params` sets them. PAM plays no part.

use itertools::Itertools;
use rdma_health_probes::sge::{self, ExecdParams, Installation, Origin, parse_value};
use rdma_health_probes::shell::Variables;
use serde::Deserialize;

use super::prelude::*;
use crate::report::FixHost;
use crate::text::shell_word;

const NAME: &str = "sge";
const UNITS: [&str; 4] =
    ["gridengine-exec.service", "sge_execd.service", "sgeexecd.service", "sge-execd.service"];
const MAX_SOFT_DESCRIPTORS: Limit = Limit::Finite(65535);

/// The table `[sge]` of the configuration.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    root: Option<String>,
    cell: Option<String>,
    execd_params: Option<String>,
}

pub struct GridEngine {
    installation: Reading<Installation>,
    params: Reading<ExecdParams>,
}

impl Launcher for GridEngine {
    fn profile() -> Profile<'static> {
        Profile {
            unlike_a_login: "Grid Engine does not read limits.conf",
            job_variable: Some("SGE_JOB_SPOOL_DIR"),
            count_commands: &["qhost"],
            ..Profile::new(NAME, Kind::Scheduler, &["sge_execd"], &UNITS)
                .starting("Grid Engine jobs")
        }
    }

    /// A job's shepherd has the title `sge_shepherd-123 -bg`.
    fn job_id(_: &Process, ancestors: &[Process]) -> Option<String> {
        let shepherd = ancestors.iter().find(|ancestor| ancestor.is_named("sge_shepherd"))?;
        shepherd.number_after("sge_shepherd-").map(Into::into)
    }

    fn check_settings(config: &Config) -> Result<NamedPaths, String> {
        let Settings { root, cell, .. } = config.section(NAME)?;
        let cell = cell.map(|cell| format!("/{cell}")).unwrap_or_default();
        Ok(root.map(|root| (root + &cell, PathKind::Directory)).into_iter().collect())
    }

    fn read(survey: &mut Survey, presence: &Presence) -> Self {
        let settings: Settings = survey.config.checked_section(NAME);
        let installation = find(survey, presence, &settings);
        let is_asked = presence.in_use().is_true()
            || survey.named == Some(NAME)
            || survey.config.job_launchers.iter().any(|name| name == NAME);
        let params = match &settings.execd_params {
            Some(text) => Reading::Value(ExecdParams::supplied(text)),
            None if is_asked => installation.clone().and_then(|installation| {
                survey.host.name.clone().and_then(|host| {
                    let key = (installation.clone(), presence.run());
                    survey.sources.read_cached("qconf", "", key, move |roots, runner| {
                        sge::execd_params(&roots.rootfs, runner, &installation, &host)
                    })
                })
            }),
            None => {
                Reading::Absent("qconf is not asked while sge_execd is stopped and disabled".into())
            }
        };
        Self { installation, params }
    }

    fn is_set_up(&self) -> bool {
        !self.installation.is_absent()
    }

    fn duties(&self, presence: &Presence) -> Duties {
        Duties { executes: presence.in_use(), submits: self.installation.as_ref().map(|_| true) }
    }

    fn command_folders(&self) -> Vec<String> {
        let Reading::Value(installation) = &self.installation else { return Vec::new() };
        vec![format!("{}/bin/*", installation.root)]
    }

    fn apply_to_job(&self, node: &Node, _: &Job, _: Option<&Daemon>, job: &mut Environment) {
        let limits = &mut job.limits;
        match self.params.required() {
            Ok(params) => {
                Resource::ALL.iter().for_each(|&it| apply(node, params, it, &mut limits[it]))
            }
            Err(why) => limits.lose(&format!("{why}; sge.execd_params can supply the string")),
        }
    }

    fn raise(&self, resource: Resource, target: Option<u64>, daemon: Option<&Daemon>) -> Fix {
        let Reading::Value(params) = &self.params else { return Fix::default() };
        let name = parameter(resource).map_or("", |(name, _)| name);
        let setting = format!("H_{name}={}", target.map_or("infinity".into(), |it| it.to_string()));
        let is_replaced = |word: &str| {
            let key = word.split('=').next().unwrap_or_default().to_ascii_uppercase();
            key.strip_prefix(['S', 'H']).and_then(|key| key.strip_prefix('_')) == Some(name)
        };
        let words = params.words().filter(|word| !is_replaced(word)).chain([&*setting]).join(",");
        let (object, whose) = match &params.origin {
            Origin::Host(host) => (host.as_str(), format!("the execd_params of {host}")),
            _ => ("global", "the global execd_params".into()),
        };
        let mut summary = format!("Set {setting} in {whose}.");
        if params.origin == Origin::Supplied {
            summary += " Set it in sge.execd_params too.";
        }
        // `qconf -Mconf` modifies the configuration that has the same name as the file.
        let object = shell_word(object);
        let file = format!("\"$dir\"/{object}");
        let line = shell_word(&format!("execd_params {words}"));
        let fix = Fix::advice(summary).run(format!(
            "dir=$(mktemp -d) && SGE_SINGLE_LINE=1 qconf -sconf {object} >{file} && \
             sed -i '/^#/d; /^execd_params/d' {file} && echo {line} >>{file} && qconf -Mconf {file}"
        ));
        match daemon.and_then(|daemon| daemon.unit.as_ref()) {
            Some(unit) if params.administrative_host => Self::profile().then_restart(fix, unit),
            _ => Fix {
                summary: fix.summary + " sge_execd takes it with its next load report.",
                host: FixHost::Controller,
                ..fix
            },
        }
    }
}

/// Finds the installation. Grid Engine's installer writes `SGE_ROOT` and `SGE_CELL` into the start
/// script and into a login profile.
fn find(survey: &mut Survey, presence: &Presence, settings: &Settings) -> Reading<Installation> {
    // An unreadable unit is ignored here, since `presence.doubt` already reports it.
    let service = survey.service(presence).into_result().ok();
    let script = service.and_then(|it| Some(&it.script.as_ref().ok()?.variables));
    let environment = service.and_then(|it| it.environment.as_ref().ok());
    let mut hints: Vec<Variables> = script.into_iter().chain(environment).cloned().collect();
    if !presence.in_use().is_true()
        && let Reading::Value(profiles) = survey.profiles()
    {
        hints.push(profiles.variables.clone());
    }
    let value = |given: &Option<String>, variable: &str| {
        let hinted = hints.iter().filter_map(|it| it.get(variable)).find(|it| !it.contains('$'));
        given.clone().or_else(|| std::env::var(variable).ok()).or(hinted.cloned())
    };
    let (root, cell) = (value(&settings.root, "SGE_ROOT"), value(&settings.cell, "SGE_CELL"));
    let execd = presence.daemons.first().map(|daemon| daemon.process.clone());
    survey.sources.read("sge", move |roots| {
        sge::search(&roots.rootfs, execd.as_ref(), root.as_deref(), cell.as_deref())
    })
}

/// A resource's name in execd_params after `S_` or `H_`, and the lowest value that the shepherd
/// sets.
fn parameter(resource: Resource) -> Option<(&'static str, u64)> {
    match resource {
        Resource::Memlock => Some(("MEMORYLOCKED", 4096)),
        Resource::Nofile => Some(("DESCRIPTORS", 100)),
        Resource::Nproc => Some(("MAXPROC", 20)),
        Resource::Stack | Resource::As => None,
    }
}

/// Applies execd_params as setrlimits in daemons/shepherd/setrlimits.c does.
fn apply(node: &Node, params: &ExecdParams, resource: Resource, chain: &mut Chain) {
    let Some((name, floor)) = parameter(resource) else {
        return chain.lose("each queue and job sets its own", None);
    };
    let whose = match &params.origin {
        Origin::Global => "the global execd_params",
        Origin::Host(_) => "this host's execd_params",
        Origin::Supplied => "execd_params, as sge.execd_params gives it,",
    };
    let written = ["S", "H"].map(|bound| {
        let key = format!("{bound}_{name}");
        params.value(&key).map(|value| (format!("{key}={value}"), parse_value(value)))
    });
    let [soft, hard] = written.each_ref().map(Option::as_ref);
    let (Some(soft), Some(hard)) = (soft.or(hard), hard.or(soft)) else {
        return chain.note(format!("{whose} has no H_{name}"), None);
    };
    let settings = written.iter().flatten().map(|(text, _)| text).join(" and ");
    let source = format!("{whose} has {settings}, for each slot");
    let mut bounds = Bounds::UNKNOWN;
    if let (Some(soft), Some(hard)) = (soft.1, hard.1) {
        let hard = hard.max(Limit::Finite(floor));
        let soft = soft.max(Limit::Finite(floor)).min(hard);
        bounds = match resource {
            Resource::Nofile if node.exceeds_nr_open(hard) => Bounds::UNKNOWN,
            Resource::Nofile => Bounds::new(soft.min(MAX_SOFT_DESCRIPTORS), hard),
            _ => Bounds::new(soft, hard),
        };
    }
    chain.set(source, None, bounds, Remedy::Launcher);
    for (text, _) in written.iter().flatten().filter(|(_, value)| value.is_none()) {
        let why =
            "Grid Engine knows only numbers and `infinity`, and gives jobs an arbitrary value";
        chain.oddities.push(Oddity::misread(text, None, why));
    }
}
