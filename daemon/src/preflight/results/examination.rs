//! What one rank finds when it examines itself, and sends to rank 0.

use serde::{Deserialize, Serialize};

use super::Library;
use crate::report::rail::{Gid, PKey, Transport};
use crate::report::{Finding, Status};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Examination {
    /// The host's name as the scheduler knows it.
    pub host: String,
    pub status: Status,
    /// The findings that bear on this job, with the gravest first. They name no host and no pid, so
    /// that the result can show the same fault of many ranks once.
    pub findings: Vec<Finding>,
    /// The ports that the job's library would open, including rails that are down.
    pub ports: Vec<JobPort>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobPort {
    pub device: String,
    pub port: u8,
    pub transport: Transport,
    /// The library whose rules chose `route`.
    pub library: Library,
    pub netdev: Option<String>,
    pub netdev_mtu: Option<u32>,
    /// `None` for a software device such as soft-RoCE, whose stated rate says nothing of its speed.
    pub rate_gbps: Option<f32>,
    /// `None` if the port can send no traffic. A finding then says why, except for iWARP.
    pub route: Option<Route>,
}

impl JobPort {
    /// `mlx5_0` for a device's first port, and `mlx5_0:2` for its second.
    pub fn name(&self) -> String {
        if self.port > 1 { format!("{}:{}", self.device, self.port) } else { self.device.clone() }
    }
}

/// The values with which a port's queue pairs are connected.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub gid: Gid,
    /// On RoCE, the index of the GID that jobs should use, if `gid` is a different one.
    pub better_gid_index: Option<u32>,
    /// Only InfiniBand and Omni-Path have a P_Key.
    pub pkey: Option<PKey>,
    /// The library's own limit on the MTU. The port's MTU is used if it is smaller.
    pub mtu: Option<u32>,
    pub traffic_class: u8,
    pub service_level: u8,
}
