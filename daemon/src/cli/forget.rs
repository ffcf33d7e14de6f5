//! `rdma-health forget`: accepts that a device or a port was removed on purpose, or drops a blame.

use std::path::PathBuf;
use std::process::ExitCode;

use super::paths::SocketArg;
use crate::error::Failure;
use crate::node::state::forget::forget;
use crate::node::state::seen::SERVICE_DIRECTORIES;
use crate::report::notice::Notice;
use crate::text::printable;
use crate::text::stdout::print;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The device's name as a finding gives it, such as mlx5_1
    #[arg(value_name = "DEVICE", required_unless_present_any = ["all", "blame"])]
    devices: Vec<String>,
    /// Forget every device
    #[arg(long, conflicts_with = "devices")]
    all: bool,
    /// Instead, drop what preflight has blamed on this host, where no retest can clear it
    #[arg(long, conflicts_with_all = ["devices", "all", "directories"])]
    blame: bool,
    #[command(flatten)]
    daemon: SocketArg,
    /// Where the daemon keeps seen.json; can be repeated
    #[arg(long = "directory", value_name = "DIRECTORY", default_values = SERVICE_DIRECTORIES)]
    directories: Vec<PathBuf>,
}

pub fn run(args: &Args) -> Result<ExitCode, Failure> {
    if args.blame {
        args.daemon.tell(&Notice::ForgetBlame)?;
        print("Forgot every blame. A hook that drained the node for one will resume it.\n")?;
        return Ok(ExitCode::SUCCESS);
    }
    forget(&args.directories, (!args.all).then_some(&args.devices))?;
    let forgotten = if args.all { "every device".into() } else { args.devices.join(", ") };
    print(&format!(
        "Forgot {}. The daemon follows in its next cycle.\n\
         If a hook drained the node for that, resume it yourself.\n",
        printable(&forgotten)
    ))?;
    Ok(ExitCode::SUCCESS)
}
