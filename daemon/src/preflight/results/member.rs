//! What one rank finds in itself, and tells rank 0.

use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use crate::report::rail::{Gid, PKey, Transport};
use crate::report::{Finding, Status};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Examination {
    /// As the scheduler names it.
    pub host: String,
    pub status: Status,
    /// Those that bear on this job, the gravest first. Ranks with the same fault have the same
    /// words for it: they name no host and no pid.
    pub findings: Vec<Finding>,
    /// The ports that the job's library would open, and the rails that it would if they were up.
    pub ports: Vec<JobPort>,
}

pub use crate::node::libraries::Library;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobPort {
    pub device: String,
    pub port: u8,
    pub transport: Transport,
    /// Whose choice `route` is.
    pub library: Library,
    pub netdev: Option<String>,
    pub netdev_mtu: Option<u32>,
    /// `None` for a device in software, whose stated rate bounds nothing.
    pub rate_gbps: Option<f32>,
    /// `None` where no traffic can be sent. A finding then says why, unless the transport is iWARP.
    pub route: Option<Route>,
}

/// What a queue pair on a port is connected with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub gid: Gid,
    /// The entry that jobs should use on RoCE, where `gid` is another.
    pub better_gid_index: Option<u32>,
    /// On InfiniBand and Omni-Path.
    pub pkey: Option<PKey>,
    /// The library's own bound. The port's is taken if that is less.
    pub mtu: Option<u32>,
    pub traffic_class: u8,
    pub service_level: u8,
}

impl Route {
    pub const fn address(&self) -> Ipv6Addr {
        self.gid.address
    }
}
