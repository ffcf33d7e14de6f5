//! What decides where a job's libraries listen for TCP connections.

use std::net::ToSocketAddrs;

use rdma_health_probes::ifaddrs::{self, Address};
use rdma_health_probes::{Fault, Roots};

use super::{Heartbeat, TimedReader, job_settings};
use crate::config::Config;
use crate::node::facts::process_env::ProcessEnv;
use crate::node::facts::reading::Partial;
use crate::node::facts::{Facts, LibraryFiles};
use crate::node::libraries::sockets::{COMM_ID, Root};
use crate::node::libraries::{Libraries, Library};

pub struct JobSockets {
    /// NCCL's settings, even if the job's RDMA is tested as UCX's.
    pub settings: Partial<LibraryFiles>,
    pub addresses: Result<Vec<Address>, Fault>,
    /// The host in `NCCL_COMM_ID`, with its name resolved.
    pub root: Result<Option<Root>, Fault>,
    pub namespace: Option<u64>,
    pub ephemeral_ports: Option<[u16; 2]>,
}

pub fn read(config: &Config, roots: &Roots, env: &ProcessEnv, facts: &Facts) -> JobSockets {
    let reader = &mut TimedReader::new(roots.clone(), config.source_timeout, Heartbeat::default());
    let (host, devices) = (&facts.host, &facts.hardware.devices);
    let settings = job_settings::read(reader, env, Some(Library::Nccl), host, devices);
    let root = Libraries::new(&settings.known).nccl.conf.get(COMM_ID);
    let sources = reader.sources();
    let root = match root.map(|line| Root::parse(&line.value)) {
        Some(Root::Name(name)) => sources.read("hosts", move |_| resolve(&name)).into_result(),
        root => Ok(root),
    };
    JobSockets {
        settings,
        addresses: sources.read("getifaddrs", |_| ifaddrs::addresses()).into_result(),
        root,
        namespace: ifaddrs::namespace(roots).ok(),
        ephemeral_ports: ifaddrs::ephemeral_ports(roots).ok(),
    }
}

/// NCCL takes the resolver's first answer.
fn resolve(name: &str) -> Result<Option<Root>, Fault> {
    let found = (name, 0).to_socket_addrs().map_err(|error| Fault::io(name, &error).required());
    Ok(Some(found?.next().map_or(Root::Malformed, |it| Root::Address(it.ip(), None))))
}
