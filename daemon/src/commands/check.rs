//! `rdma-health check`: one cycle without a daemon.

use std::process::ExitCode;
use std::sync::Arc;

use crate::commands::cli::{self, Failure};
use crate::config::Config;
use crate::judge::verdict::{self, Question};
use crate::launchers;
use crate::model::report::Limit;
use crate::model::text;
use crate::observe::{Collector, Directory, Mode, PathArgs};
use crate::present::report_text;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Judge this launcher alone: slurm, sge, ssh, pbs, lsf, mpd, containerd, docker, systemd,
    /// current (this shell), or one that the configuration adds
    #[arg(long, value_name = "NAME")]
    launcher: Option<String>,
    /// Predict for this user [default: one whom only wildcard rules match]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// The limit of the shell that submits the Slurm job, such as 65536 or 64KiB
    #[arg(long, value_name = "BYTES|unlimited", value_parser = text::parse_limit)]
    submitter_memlock: Option<Limit>,
    #[command(flatten)]
    paths: PathArgs,
}

pub fn run(args: Args, config: Config) -> Result<ExitCode, Failure> {
    let config = Arc::new(config);
    let roots = args.paths.roots()?;
    if let Some(name) = &args.launcher {
        let known: Vec<&str> = launchers::all(&config).map(|launcher| launcher.name).collect();
        if !known.contains(&name.as_str()) {
            let known = known.join(", ");
            return Err(Failure::Usage(format!("--launcher: {name:?} is not one of {known}")));
        }
    }
    let look_up = |name: String| match Directory::new(&roots, &config).user(&name) {
        Ok(user) => {
            user.ok_or_else(|| Failure::Usage(format!("--user: there is none named {name:?}")))
        }
        Err(fault) => Err(Failure::Other(format!("cannot look up the user {name:?}: {fault}"))),
    };
    let question = Question {
        launcher: args.launcher,
        user: args.user.map(look_up).transpose()?,
        submitter_memlock: args.submitter_memlock,
        hide_names: false,
    };
    let facts = Collector::new(config.clone(), roots, Mode::Once(question.clone())).collect(true);
    let report = verdict::evaluate(&facts, &config, &question);
    if args.json {
        cli::print_json(&report)?;
    } else {
        cli::print(&report_text::text(&report, question.launcher.as_deref()))?;
    }
    Ok(report.status.exit_code().into())
}
