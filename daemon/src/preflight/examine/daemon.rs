//! Asks the node's daemon, if there is one, what a job cannot read itself. A job can do without the answer.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use rdma_health_probes::Roots;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::report::{Finding, PerResource, Prediction, Report};

/// Where the packaged service listens.
pub const SOCKET: &str = "/run/rdma-health/http.sock";
const PORT: u16 = 10791;
/// For all tries together.
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_ANSWER_BYTES: usize = 2 << 20;

pub fn prediction(
    roots: &Roots,
    launcher: &str,
    user: Option<&str>,
) -> Option<PerResource<Prediction>> {
    let for_anyone = format!("launcher={launcher}");
    let escaped = |name: &str| String::from_iter(name.bytes().map(|byte| format!("%{byte:02X}")));
    let for_user = user.map(|name| format!("{for_anyone}&user={}", escaped(name)));
    Some(report(roots, &for_anyone, for_user.as_deref())?.launcher(launcher)?.job.clone())
}

pub fn findings(roots: &Roots) -> Vec<Finding> {
    report(roots, "", None).map_or(Vec::new(), |report| report.findings)
}

fn report(roots: &Roots, for_anyone: &str, for_user: Option<&str>) -> Option<Report> {
    let deadline = Instant::now() + PATIENCE;
    let socket = SockAddr::unix(roots.rootfs.resolve(SOCKET)).ok();
    // The daemon on loopback knows nothing of a saved tree.
    let is_live = roots.rootfs.is_live() && roots.sysfs_is_live();
    let loopback = is_live.then(|| SocketAddr::from((Ipv4Addr::LOCALHOST, PORT)).into());
    // It answers for a user only on its socket, and only to that user.
    let tries = [(&socket, for_user), (&socket, Some(for_anyone)), (&loopback, Some(for_anyone))];
    tries.into_iter().find_map(|(address, query)| {
        let answer = exchange(address.as_ref()?, query?, deadline).ok()?;
        let (head, body) = str::from_utf8(&answer).ok()?.split_once("\r\n\r\n")?;
        head.split(' ').nth(1).filter(|status| *status == "200")?;
        serde_json::from_str(body).ok()
    })
}

/// In HTTP/1.0, the body is all that comes before the connection ends.
fn exchange(address: &SockAddr, query: &str, deadline: Instant) -> io::Result<Vec<u8>> {
    let left = || {
        let left = deadline.saturating_duration_since(Instant::now());
        // A timeout of no whole microsecond would be none at all.
        Some(left).filter(|left| left.as_millis() > 0).ok_or(io::ErrorKind::TimedOut)
    };
    let domain = if address.is_unix() { Domain::UNIX } else { Domain::IPV4 };
    let mut socket = Socket::new(domain, Type::STREAM, None)?;
    socket.connect_timeout(address, left()?)?;
    socket.set_write_timeout(Some(left()?))?;
    socket.write_all(format!("GET /v1/report?{query} HTTP/1.0\r\n\r\n").as_bytes())?;
    let (mut answer, mut buffer) = (Vec::new(), [0; 8192]);
    while answer.len() <= MAX_ANSWER_BYTES {
        socket.set_read_timeout(Some(left()?))?;
        match socket.read(&mut buffer)? {
            0 => return Ok(answer),
            count => answer.extend_from_slice(&buffer[..count]),
        }
    }
    Err(io::ErrorKind::FileTooLarge.into())
}
