//! What this very process has: limits, variables, and the container that it runs in.

use std::ffi::OsString;

use rdma_health_probes::processes::{self, Process};
use rdma_health_probes::{Fault, Root, Roots, access, process};

use super::{Heartbeat, TimedReader, cgroups};
use crate::config::Config;
use crate::node::facts::process_env::{Container, ProcessEnv, Wrapper};
use crate::node::facts::{Access, Device, Hardware};

/// Reads this process's environment. `roots` is used only for cgroup files and container markers.
pub fn read(config: &Config, roots: &Roots) -> ProcessEnv {
    let mut reader = TimedReader::new(roots.clone(), config.source_timeout, Heartbeat::default());
    let text = |text: OsString| text.to_string_lossy().into_owned();
    let (container, wrapper) = container(&roots.rootfs);
    ProcessEnv {
        limits: process::own_limits(),
        ipc_lock: reader.sources().read("procfs", |_| this_process()).is_known_to(|it| it.ipc_lock),
        cgroup_limits: cgroups::of_this_process(&mut reader),
        variables: std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect(),
        container,
        wrapper,
    }
}

/// Reads the live /proc, whatever `--path.procfs` says.
pub(super) fn this_process() -> Result<Process, Fault> {
    processes::inspect("/proc".as_ref(), std::process::id())
}

/// The devices of the rails that this process may not open, each with the reason.
pub fn closed_devices(hardware: &Hardware) -> Vec<(String, Fault)> {
    let refusal = |device: &Device| {
        let Access::Through(uverbs) = &device.access else { return None };
        Some((device.name().into(), access::may_open(&uverbs.path).err()?))
    };
    hardware.usable().filter_map(refusal).collect()
}

/// Recognises a container by the files and variables that its runtime leaves. An image can keep
/// those of the runtime that built it, so Apptainer and enroot are looked for first.
fn container(root: &Root) -> (Option<Container>, Option<Wrapper>) {
    let is_set = |name| std::env::var_os(name).is_some();
    let exists = |path| root.has(path) == Ok(true);
    let is_apptainer = ["APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"].into_iter().any(is_set);
    // enroot puts /.lock in each container, and `enroot list` relies on it: src/runtime.sh.
    let is_enroot = exists("/.lock");
    if is_apptainer || is_enroot {
        // Every host has /dev/kmsg, and the minimal /dev of Apptainer and enroot lacks it.
        let has_own_dev = !exists("/dev/kmsg");
        return (None, Some(Wrapper { is_enroot: !is_apptainer, has_own_dev }));
    }
    // Docker makes the first file, and Podman and CRI-O make the second.
    let has_mark = ["/.dockerenv", "/run/.containerenv"].into_iter().any(exists);
    match is_set("KUBERNETES_SERVICE_HOST") {
        true => (Some(Container::Pod), None),
        false => (has_mark.then_some(Container::Other), None),
    }
}

/// Whether this process sees a container's devices under `root`, and not the host's.
pub(super) fn hides_the_host(root: &Root) -> bool {
    root.is_live() && {
        let (container, wrapper) = container(root);
        container.is_some() || wrapper.is_some_and(|it| it.has_own_dev)
    }
}
