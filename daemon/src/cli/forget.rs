//! `rdma-health forget`: accepts that a device or a port was removed on purpose.

use std::path::PathBuf;
use std::process::ExitCode;

use crate::error::Failure;
use crate::node::state::forget::forget;
use crate::node::state::seen::SERVICE_DIRECTORIES;
use crate::text::printable;
use crate::text::stdout::print;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The device's name as a finding gives it, such as mlx5_1
    #[arg(value_name = "DEVICE", required_unless_present = "all")]
    devices: Vec<String>,
    /// Forget every device
    #[arg(long, conflicts_with = "devices")]
    all: bool,
    /// Where the daemon keeps seen.json; can be repeated
    #[arg(long = "directory", value_name = "DIRECTORY", default_values = SERVICE_DIRECTORIES)]
    directories: Vec<PathBuf>,
}

pub fn run(args: &Args) -> Result<ExitCode, Failure> {
    forget(&args.directories, (!args.all).then_some(&args.devices))?;
    let forgotten = if args.all { "every device".into() } else { args.devices.join(", ") };
    print(&format!(
        "Forgot {}. The daemon follows in its next cycle.\n\
         If a hook drained the node for that, resume it yourself.\n",
        printable(&forgotten)
    ))?;
    Ok(ExitCode::SUCCESS)
}
