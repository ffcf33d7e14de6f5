//! `rdma-health reader`: the service that reads, for the daemon, what only root can.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;

use rdma_health_probes::Roots;
use rdma_health_probes::reader::Reader;

/// systemd passes the listening socket as standard input.
pub fn run() -> io::Result<()> {
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(false)?;
    let (roots, mut reader) = (Roots::live(), Reader::default());
    loop {
        if let Err(error) = reader.answer(&roots, listener.accept()?.0) {
            log::warn!("a request was not answered: {error}");
        }
    }
}
