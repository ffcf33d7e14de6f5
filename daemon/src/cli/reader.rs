//! `rdma-health reader`: a service that runs as root, and reads for the daemon what only root can.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixListener;

use rdma_health_probes::reader::{Reader, SOCKET};

use super::paths::PathArgs;
use crate::error::Failure;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Create the socket, open to this process's group. Otherwise systemd passes it as standard
    /// input
    #[arg(long)]
    listen: bool,
    #[command(flatten)]
    paths: PathArgs,
}

pub fn run(args: &Args) -> Result<(), Failure> {
    let (roots, mut reader) = (args.paths.roots()?, Reader::default());
    let listener = match args.listen {
        true => listen().map_err(|error| Failure::Other(format!("{SOCKET}: {error}")))?,
        false => UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?),
    };
    listener.set_nonblocking(false)?;
    loop {
        if let Err(error) = reader.answer(&roots, listener.accept()?.0) {
            log::warn!("a request was not answered: {error}");
        }
    }
}

fn listen() -> io::Result<UnixListener> {
    if fs::symlink_metadata(SOCKET).is_ok_and(|file| file.file_type().is_socket()) {
        fs::remove_file(SOCKET)?;
    }
    let listener = UnixListener::bind(SOCKET)?;
    fs::set_permissions(SOCKET, Permissions::from_mode(0o660)).map(|()| listener)
}
