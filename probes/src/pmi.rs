//! Passes one value from rank 0 to all ranks, through the key-value store of Hydra's PMI-1.
//!
//! Hydra closes a rank's socket at `finalize`, and takes a rank that ends between `init` and that for
//! crashed. It serves the store without either, which leaves the socket to the job's `MPI_Init`.

use std::io::{self, Read, Write};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{Fault, Reading};

const KEY: &str = "rdma-health";
const MAX_LINE_BYTES: usize = 4096;

/// Rank 0 gives `value`, which has no blank and no `=`. Each rank waits until all have called this.
pub fn share(descriptor: RawFd, value: Option<&str>, timeout: Duration) -> Reading<String> {
    let shared = duplicate(descriptor)
        .and_then(|socket| Client { socket, deadline: Instant::now() + timeout }.share(value));
    shared.map_err(|error| Fault::io("PMI", &error))
}

fn duplicate(descriptor: RawFd) -> io::Result<UnixStream> {
    // SAFETY: the call takes only integers, and fails for a descriptor that is not open.
    let copy = unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 3) };
    if copy < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    let socket = UnixStream::from(unsafe { OwnedFd::from_raw_fd(copy) });
    // A wrapper may have closed the socket, and its number may be a file's by now.
    socket.peer_addr()?;
    Ok(socket)
}

struct Client {
    socket: UnixStream,
    deadline: Instant,
}

impl Client {
    fn share(&mut self, value: Option<&str>) -> io::Result<String> {
        let lacking = |what| io::Error::other(format!("the launcher gave no {what}"));
        let name = field(&self.ask("cmd=get_my_kvsname")?, "kvsname");
        let entry = format!("kvsname={} key={KEY}", name.ok_or_else(|| lacking("store"))?);
        // A key is put only once, so a second run under the same mpiexec keeps the first's value.
        if let Some(value) = value
            && self.get(&entry)?.is_none()
        {
            self.ask(&format!("cmd=put {entry} value={value}"))?;
        }
        self.ask("cmd=barrier_in")?;
        self.get(&entry)?.ok_or_else(|| lacking("value from rank 0"))
    }

    fn get(&mut self, entry: &str) -> io::Result<Option<String>> {
        let reply = self.ask(&format!("cmd=get {entry}"))?;
        Ok(field(&reply, "value").filter(|_| field(&reply, "rc").as_deref() == Some("0")))
    }

    /// The socket's options stay as they are, since the job inherits them.
    fn ask(&mut self, request: &str) -> io::Result<String> {
        self.socket.write_all(format!("{request}\n").as_bytes())?;
        let (mut line, mut byte) = (Vec::new(), [0]);
        while line.len() < MAX_LINE_BYTES {
            let left = self.deadline.saturating_duration_since(Instant::now());
            let mut polled = [PollFd::new(&self.socket, PollFlags::IN)];
            match poll(&mut polled, Timespec::try_from(left).ok().as_ref()) {
                Ok(0) => return Err(io::ErrorKind::TimedOut.into()),
                Ok(_) => self.socket.read_exact(&mut byte)?,
                Err(rustix::io::Errno::INTR) => continue,
                Err(error) => return Err(error.into()),
            }
            if byte == *b"\n" {
                return Ok(String::from_utf8_lossy(&line).into());
            }
            line.extend(byte);
        }
        Err(io::Error::other("a reply has no end"))
    }
}

fn field(reply: &str, name: &str) -> Option<String> {
    reply.split(' ').find_map(|word| Some(word.strip_prefix(name)?.strip_prefix('=')?.into()))
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;
    use crate::FaultKind;

    /// The replies are those of Intel MPI 2021.19.
    const NAME: &str = "cmd=my_kvsname kvsname=kvs_7_0\n";
    const NONE: &str = "cmd=get_result rc=-1 msg=key_rdma-health_not_found value=unknown\n";
    const FOUND: &str = "cmd=get_result rc=0 msg=success value=first\n";
    const PUT: &str = "cmd=put_result rc=0 msg=success\n";
    const BARRIER: &str = "cmd=barrier_out\n";

    /// The outcome, and the commands that were sent.
    fn against(replies: &[&str], value: Option<&str>) -> (Result<String, FaultKind>, String) {
        let (rank, mut hydra) = UnixStream::pair().unwrap();
        hydra.write_all(replies.concat().as_bytes()).unwrap();
        let shared = share(rank.as_raw_fd(), value, Duration::ZERO).map_err(|it| it.kind);
        drop(rank);
        let sent = io::read_to_string(hydra).unwrap();
        (shared, Vec::from_iter(sent.lines().filter_map(|line| field(line, "cmd"))).join(" "))
    }

    #[test]
    fn rank_0_puts_its_value_once_and_all_wait_for_it() {
        let first = Ok("first".to_owned());
        for (replies, value, outcome, sent) in [
            (
                &[NAME, NONE, PUT, BARRIER, FOUND][..],
                Some("first"),
                &first,
                "get put barrier_in get",
            ),
            (&[NAME, FOUND, BARRIER, FOUND], Some("second"), &first, "get barrier_in get"),
            (&[NAME, BARRIER, FOUND], None, &first, "barrier_in get"),
            (&[NAME, BARRIER, NONE], None, &Err(FaultKind::Unreadable), "barrier_in get"),
            (&[NAME], None, &Err(FaultKind::Timeout), "barrier_in"),
        ] {
            assert_eq!(
                against(replies, value),
                (outcome.clone(), format!("get_my_kvsname {sent}"))
            );
        }
    }

    #[test]
    fn a_descriptor_that_is_no_socket_is_left_alone() {
        let (reader, writer) = io::pipe().unwrap();
        assert!(share(writer.as_raw_fd(), None, Duration::ZERO).is_err());
        drop(writer);
        assert_eq!(io::read_to_string(reader).unwrap(), "");
    }
}
