//! The container that this very process runs in, by the marks that runtimes leave.

use rdma_health_probes::Root;

use crate::node::facts::process_env::{Container, Wrapper};

/// An image can keep the marks of the runtime that built it, so a wrapper's come first.
pub fn around(root: &Root) -> (Option<Container>, Option<Wrapper>) {
    let is_set = |name| std::env::var_os(name).is_some();
    let exists = |path| root.has(path) == Ok(true);
    let is_apptainer = ["APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"].into_iter().any(is_set);
    // `enroot list` knows its containers by this file: src/runtime.sh.
    let is_enroot = exists("/.lock");
    if is_apptainer || is_enroot {
        // Every host has this node, and neither puts it into a /dev of its own making.
        let has_own_dev = !exists("/dev/kmsg");
        return (None, Some(Wrapper { is_enroot: !is_apptainer, has_own_dev }));
    }
    // The first is Docker's, and the second Podman's and CRI-O's.
    let has_mark = ["/.dockerenv", "/run/.containerenv"].into_iter().any(exists);
    match is_set("KUBERNETES_SERVICE_HOST") {
        true => (Some(Container::Pod), None),
        false => (has_mark.then_some(Container::Other), None),
    }
}

/// Whether the devices are seen as a container sees them, and not as the host has them.
pub fn hides_the_host(root: &Root) -> bool {
    root.is_live() && {
        let (container, wrapper) = around(root);
        container.is_some() || wrapper.is_some_and(|it| it.has_own_dev)
    }
}
