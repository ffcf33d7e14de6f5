//! `rdma-health check-config`: finds mistakes in the settings before a restart or a hook does.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use crate::commands::cli::{Failure, print};
use crate::commands::serve::WebConfig;
use crate::config::{Config, DEFAULT_FILE};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Also this file of TLS settings and passwords
    #[arg(long = "web.config.file", value_name = "FILE")]
    web_config: Option<PathBuf>,
}

pub fn run(args: &Args, named: Option<&Path>) -> Result<ExitCode, Failure> {
    Config::load(named).map_err(Failure::Usage)?;
    args.web_config.as_deref().map(WebConfig::load).transpose().map_err(Failure::Usage)?;
    let file = named.unwrap_or(Path::new(DEFAULT_FILE));
    let verdict = if file.exists() { "is valid" } else { "is not there, so the defaults apply" };
    print(&format!("{} {verdict}.\n", file.display()))?;
    Ok(ExitCode::SUCCESS)
}
