//! What this very process has, for `preflight` and for the caller of `check`.

use std::ffi::OsString;

use rdma_health_probes::{Fault, Roots, access, cgroup, process, processes};

use super::{SourceLog, TimedReader, own_container};
use crate::config::Config;
use crate::node::facts::process_env::ProcessEnv;
use crate::node::facts::{Access, Device, Hardware};

/// Only the control groups' files and the marks of a container are looked for under `roots`.
pub fn read(config: &Config, roots: &Roots) -> ProcessEnv {
    let mut reader = TimedReader::new(roots.clone(), config.source_timeout, SourceLog::default());
    let sources = reader.sources();
    let text = |text: OsString| text.to_string_lossy().into_owned();
    let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect();
    let process =
        sources.read("procfs", |_| processes::inspect("/proc".as_ref(), std::process::id()));
    let ipc_lock = process.is_known_to(|process| process.ipc_lock);
    let cgroup_limits = process.and_then(|process| {
        sources.read("cgroup", move |roots| {
            let limits = |group: String| cgroup::rdma_limits(&roots.sysfs, &group);
            process.cgroup.rdma.map_or(Ok(Vec::new()), limits)
        })
    });
    let (container, wrapper) = own_container::around(&roots.rootfs);
    let limits = process::own_limits();
    ProcessEnv { limits, ipc_lock, cgroup_limits, variables, container, wrapper }
}

/// The devices of the rails that this process may not open, each with the reason.
pub fn closed_devices(hardware: &Hardware) -> Vec<(String, Fault)> {
    let refusal = |device: &Device| {
        let Access::Through(uverbs) = &device.access else { return None };
        Some((device.name().into(), access::may_open(&uverbs.path).err()?))
    };
    hardware.usable().filter_map(refusal).collect()
}
