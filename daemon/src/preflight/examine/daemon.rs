//! Asks the node's daemon, if one runs, for what a job cannot read itself. `preflight` also works
//! without an answer.

use std::time::{Duration, Instant};

use rdma_health_probes::Roots;

use crate::http::{self, Endpoint, Request};
use crate::report::Report;

/// The time allowed for all attempts together.
const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_REPORT_BYTES: u64 = 2 << 20;

/// An empty `launcher` asks about the host as a whole.
pub fn report(roots: &Roots, launcher: &str, user: Option<&str>) -> Option<Report> {
    let deadline = Instant::now() + TIMEOUT;
    let ask = |endpoint, user| {
        let path = format!("/v1/report?{}", http::query(&[("launcher", launcher), ("user", user)]));
        let left = deadline.checked_duration_since(Instant::now())?;
        let response = Request::get_json(&path, MAX_REPORT_BYTES).send_within(endpoint, left);
        serde_json::from_slice(response.ok()?.body()).ok()
    };
    let socket = roots.rootfs.resolve(http::DEFAULT_SOCKET);
    let loopback = Endpoint::Tcp { host: "127.0.0.1", port: http::DEFAULT_PORT, tls: None };
    // A daemon on loopback describes the live host, and so says nothing about a saved tree.
    let is_live = roots.rootfs.is_live() && roots.sysfs_is_live();
    // The daemon answers a question about a user only on its socket, and only to that user.
    user.and_then(|user| ask(Endpoint::Socket(&socket), user))
        .or_else(|| ask(Endpoint::Socket(&socket), ""))
        .or_else(|| if is_live { ask(loopback, "") } else { None })
}
