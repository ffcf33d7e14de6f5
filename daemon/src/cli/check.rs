//! `rdma-health check`: one cycle without a daemon.

use std::process::ExitCode;
use std::sync::Arc;

use rdma_health_probes::Roots;

use super::paths::PathArgs;
use crate::config::Config;
use crate::error::Failure;
use crate::node::collect::{UserCache, process_env};
use crate::node::cycle::Collector;
use crate::node::facts::reading::Reading;
use crate::node::launchers::predict::Job;
use crate::node::launchers::{self, Observation};
use crate::node::rules::{self, Judgement, Question};
use crate::node::state::events::Journal;
use crate::node::view;
use crate::report::{Finding, Limit};
use crate::text::stdout;
use crate::units;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[arg(long, value_name = "NAME", help = launcher_help())]
    launcher: Option<String>,
    /// Predict for this user [default: one whom only the rules for everyone match]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// The limit of the shell that submits the job, such as 65536 or 64KiB
    #[arg(long, value_name = "BYTES|unlimited", value_parser = units::parse_limit)]
    submitter_memlock: Option<Limit>,
    #[command(flatten)]
    paths: PathArgs,
}

fn launcher_help() -> String {
    let name = |profile: launchers::Profile| match profile.kind {
        launchers::Kind::Caller => format!("{} (this shell)", profile.name),
        _ => profile.name.into(),
    };
    let names: Vec<String> = launchers::built_in().map(name).collect();
    format!("Judge this launcher alone: {}, or one that the configuration adds", names.join(", "))
}

pub fn run(args: Args, config: Config) -> Result<ExitCode, Failure> {
    let config = Arc::new(config);
    let roots = args.paths.roots()?;
    if let Some(name) = &args.launcher {
        let known: Vec<&str> = launchers::all(&config).map(|listed| listed.profile.name).collect();
        if !known.contains(&name.as_str()) {
            let known = known.join(", ");
            return Err(Failure::Usage(format!("--launcher: {name:?} is not one of {known}")));
        }
    }
    let look_up = |name: String| match UserCache::new(&roots, &config).user(&name) {
        Ok(user) => {
            user.ok_or_else(|| Failure::Usage(format!("--user: there is none named {name:?}")))
        }
        Err(fault) => Err(Failure::Other(format!("cannot look up the user {name:?}: {fault}"))),
    };
    let question = Question {
        launcher: args.launcher,
        user: args.user.map(look_up).transpose()?,
        submitter_memlock: args.submitter_memlock,
        ..Question::default()
    };
    let is_live = roots.sysfs_is_live();
    let observation = Collector::new(config.clone(), roots.clone(), None).collect(true, &question);
    let Judgement { mut report, .. } = rules::evaluate(&observation, &config, &question);
    if question.launcher.is_none() && question.job() == Job::default() {
        report.findings.extend(of_caller(&observation, &config, &roots));
        report.findings.sort_by_key(Finding::sort_key);
    }
    if args.json {
        if is_live && let Some(events) = Journal::of_service(config.source_timeout) {
            events.add_to(&mut report);
        }
        stdout::print_json(&report)?;
    } else {
        stdout::print(&view::text(&report, question.launcher.as_deref()))?;
    }
    Ok(report.status.exit_code().into())
}

/// The status, and so the exit status, stay the host's. Health checks drain a node by them, and
/// run under limits that no job gets.
fn of_caller(observation: &Observation, config: &Config, roots: &Roots) -> Vec<Finding> {
    let facts = &observation.facts;
    if !matches!(facts.processes.caller, Reading::Value(_)) {
        return Vec::new();
    }
    // Who looks at the host's root from a container does not mean to run a job there.
    let closed = match roots.rootfs.is_live() {
        true => process_env::closed_devices(&facts.hardware),
        false => Vec::new(),
    };
    rules::of_caller(observation, config, &process_env::read(config, roots), &closed)
}
