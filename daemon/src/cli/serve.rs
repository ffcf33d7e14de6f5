//! `rdma-health serve`: runs the daemon.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use super::paths::PathArgs;
use crate::error::Failure;
use crate::server::{self, ListenAddress, LoadConfig, Options};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Where to listen for HTTP; can be repeated
    #[arg(long = "web.listen-address", value_name = "[HOST]:PORT")]
    #[arg(default_values_t = [ListenAddress::default()])]
    addresses: Vec<ListenAddress>,
    /// Also listen on this Unix socket, which the scheduler hooks use
    #[arg(long = "web.socket", value_name = "PATH")]
    socket: Option<PathBuf>,
    /// A user besides root who may ask for a new cycle on the socket
    #[arg(long = "web.fresh-uid", value_name = "UID", requires = "socket")]
    fresh_uid: Option<u32>,
    /// TLS and passwords for TCP, in the format of the Prometheus exporter toolkit
    #[arg(long = "web.config.file", value_name = "FILE")]
    web_config: Option<PathBuf>,
    #[command(flatten)]
    paths: PathArgs,
}

pub fn run(args: Args, load_config: Arc<LoadConfig>) -> Result<ExitCode, Failure> {
    let Args { addresses, socket, fresh_uid, web_config, paths } = args;
    let options = Options { addresses, socket, fresh_uid, web_config, roots: paths.roots()? };
    server::run(options, load_config).map(|()| ExitCode::SUCCESS)
}
