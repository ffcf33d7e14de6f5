//! The flows of a link. Each is a pair of QPs with a flow label and a traffic class of its own.
//!
//! Ethernet switches choose among equal paths by the UDP source port, which a driver derives from
//! the flow label. So one QP proves only one path.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::abi::WR_WRITE;
use super::device::Target;
use super::exchange::Purpose;
use super::memory::{Private, Shared};
use super::port::Port;
use super::{SMALL_BYTES, Stage};
use crate::verbs::abi::{AddressAttr, Gid, GlobalRoute};
use crate::{attribute, devices};

/// How many flow labels a link has at most.
pub const MAX_LABELS: u8 = 16;
/// In how many traffic classes a link sends at most.
pub const MAX_CLASSES: usize = 5;
/// How many QPs a link's flows take at most.
pub const MAX_FLOWS: usize = MAX_LABELS as usize + MAX_CLASSES - 1;

pub(super) const SOFT_ROCE: &str = "rdma_rxe";
/// The drivers that pass a connected QP's flow label to rdma_flow_label_to_udp_sport, each with the
/// oldest Linux in which it is known to. bnxt_re leaves the source port to its firmware.
const LABEL_DRIVERS: [(&str, (u32, u32)); 6] = [
    ("mlx5_core", (5, 10)),
    ("mlx5_core.sf", (5, 10)),
    (SOFT_ROCE, (6, 1)),
    ("ice", (6, 1)),
    ("hns3", (6, 1)),
    ("ionic", (6, 18)),
];

/// A traffic class and a service level.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Class(pub u8, pub u8);

/// How one end addresses the flows of a link. The first flows have the first label, one in each
/// class. Each further flow has the next label and the first class. A port that is short of QPs
/// thus gives up labels before it gives up classes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FlowPlan {
    /// The first label. With 0, the flows have no labels.
    pub label: u16,
    pub classes: Vec<Class>,
}

impl FlowPlan {
    fn flow(&self, index: usize) -> (u32, Class) {
        let (offset, class) = place_of_flow(index, self.classes.len());
        let label = if self.label == 0 { 0 } else { u32::from(self.label) + offset as u32 };
        (label, self.classes.get(class).copied().unwrap_or_default())
    }

    /// The route of one flow, given the route to its peer.
    pub(super) fn route(&self, index: usize, to_peer: &AddressAttr) -> AddressAttr {
        let (flow_label, Class(traffic_class, sl)) = self.flow(index);
        let dgid = Gid(to_peer.grh.dgid.0);
        let grh = GlobalRoute { dgid, flow_label, traffic_class, ..to_peer.grh };
        AddressAttr { grh, sl, ..*to_peer }
    }
}

/// A flow's distance from the first label, and the index of its class, in a [`FlowPlan`].
pub const fn place_of_flow(index: usize, classes: usize) -> (usize, usize) {
    if index < classes { (0, index) } else { (index + 1 - classes, 0) }
}

/// The UDP source port of a label: rdma_flow_label_to_udp_sport in Linux's ib_verbs.h.
pub const fn udp_source_port(label: u16) -> u16 {
    0xc000 | ((label & 0x3fff) ^ (label >> 14))
}

pub(super) fn driver(device: &str) -> Option<String> {
    let directory = devices::directory(Path::new("/sys"), device);
    // Soft-RoCE has no driver link, and names its interface in `parent`.
    let driver = attribute::link_name(&directory.join("device/driver")).ok().flatten();
    driver.or_else(|| directory.join("parent").exists().then(|| SOFT_ROCE.into()))
}

/// Whether a driver is known to derive the UDP source port from the flow label on this kernel.
pub(super) fn follows_labels(driver: &str) -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease");
    release.is_ok_and(|release| is_label_driver(driver, &release))
}

fn is_label_driver(driver: &str, release: &str) -> bool {
    let mut numbers = release.split(|it: char| !it.is_ascii_digit()).flat_map(str::parse::<u32>);
    let version = numbers.next().zip(numbers.next());
    LABEL_DRIVERS.iter().any(|&(name, since)| name == driver && version >= Some(since))
}

impl Port {
    /// Posts a small and a full-MTU write on one of a link's other flows. The first flow has the
    /// whole test, so these only need to be acknowledged.
    pub(super) fn probe_flow(&self, index: usize, flow: usize) -> Result<(), nix::errno::Errno> {
        let link = &self.links[index];
        let (Some(peer), Some(qp)) = (link.peer, link.qps().nth(flow)) else { return Ok(()) };
        [SMALL_BYTES, link.mtu].into_iter().try_for_each(|length| {
            let span = self.private.span(Private::For(Stage::Write).offset(index), length);
            let address = peer.buffer.wrapping_add(Shared::SPARE as u64);
            let id = self.flow_id(index, flow, Purpose::Exchange);
            self.device.send(qp, id, WR_WRITE, span, Target::Memory { address, key: peer.key })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_class_comes_before_the_second_label() {
        let [data, control] = [Class(96, 3), Class(160, 3)];
        let plan = FlowPlan { label: 32, classes: vec![data, control] };
        let flows = [0, 1, 2, 16].map(|index| plan.flow(index));
        assert_eq!(flows, [(32, data), (32, control), (33, data), (47, data)]);
        assert_eq!(FlowPlan { label: 0, ..plan }.flow(3), (0, data));
        assert_eq!([8, 16383].map(udp_source_port), [49160, 65535]);
    }

    #[test]
    fn a_source_port_is_claimed_only_for_a_driver_that_is_known_to_use_it() {
        for (driver, release, expected) in [
            ("mlx5_core", "5.14.0-427.el9.x86_64\n", true),
            ("mlx5_core", "4.18.0-553.el8_10.x86_64", false),
            ("rdma_rxe", "5.10.0-33-amd64", false),
            ("rdma_rxe", "6.12+deb13", true),
            ("bnxt_en", "6.12.0", false),
            ("mlx5_core", "", false),
        ] {
            assert_eq!(is_label_driver(driver, release), expected, "{driver} {release}");
        }
    }
}
