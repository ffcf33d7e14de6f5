//! `rdma-health check`: one cycle without a daemon.

use std::process::ExitCode;
use std::sync::Arc;

use itertools::Itertools;

use super::paths::PathArgs;
use crate::config::Config;
use crate::error::Failure;
use crate::node::collect::UserCache;
use crate::node::rules::Question;
use crate::node::state::events::Journal;
use crate::node::{check, launchers, view};
use crate::report::Limit;
use crate::text::stdout;
use crate::units;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[arg(long, value_name = "NAME", help = launcher_help())]
    launcher: Option<String>,
    /// Predict for this user [default: an ordinary user, whom only wildcard rules match]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// The memlock limit of the shell that submits the job, such as 65536 or 64KiB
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
    let names = launchers::built_in().map(name).join(", ");
    format!("Judge only this launcher: {names}, or one that the configuration adds")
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
    let look_up = |name: String| {
        let failed = |fault| Failure::Other(format!("cannot look up the user {name:?}: {fault}"));
        let user = UserCache::new(&roots, &config).user(&name).map_err(failed)?;
        user.ok_or_else(|| Failure::Usage(format!("--user: there is none named {name:?}")))
    };
    let question = Question {
        launcher: args.launcher,
        user: args.user.map(look_up).transpose()?,
        submitter_memlock: args.submitter_memlock,
        ..Question::default()
    };
    let mut report = check::report(&config, &roots, &question);
    if args.json
        && roots.sysfs_is_live()
        && let Some(events) = Journal::of_service(config.source_timeout)
    {
        events.add_to(&mut report);
    }
    stdout::print_either(args.json, &report, |it| view::text(it, question.launcher.as_deref()))?;
    Ok(report.status.exit_code().into())
}
