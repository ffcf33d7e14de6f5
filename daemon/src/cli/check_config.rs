//! `rdma-health check-config`: finds mistakes in the settings before a restart or a hook does.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::paths::PathArgs;
use crate::config::{DEFAULT_FILE, hooks};
use crate::error::Failure;
use crate::node::config_check::ConfigCheck;
use crate::server::WebConfig;
use crate::text::printable;
use crate::text::stdout::print;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Also check this file of TLS settings and passwords
    #[arg(long = "web.config.file", value_name = "FILE")]
    web_config: Option<PathBuf>,
    /// The scheduler hooks' settings [default: hooks.conf beside the configuration, if it exists]
    #[arg(long, value_name = "FILE")]
    hooks: Option<PathBuf>,
    /// Leave out the hooks' settings, which the daemon does not read
    #[arg(long, conflicts_with = "hooks")]
    no_hooks: bool,
    #[command(flatten)]
    paths: PathArgs,
}

/// Checks every file, even after a problem in an earlier one.
pub fn run(args: &Args, named: Option<&Path>) -> Result<ExitCode, Failure> {
    let (roots, mut check) = (args.paths.roots()?, ConfigCheck::default());
    let config = check.check_config(named, &roots.rootfs);
    check.problems.extend(args.web_config.as_deref().and_then(|it| WebConfig::load(it).err()));

    let beside = named.unwrap_or(Path::new(DEFAULT_FILE)).with_file_name(hooks::FILE_NAME);
    let absent = beside.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound);
    if let Some(file) = args.hooks.as_ref().or((!args.no_hooks && !absent).then_some(&beside)) {
        check.check_hooks(file, config.as_ref(), &roots);
    }

    for remark in &check.remarks {
        print(&format!("{}\n", printable(remark)))?;
    }
    match check.problems.is_empty() {
        true => Ok(ExitCode::SUCCESS),
        false => Err(Failure::Usage(check.problems.join("\n"))),
    }
}
