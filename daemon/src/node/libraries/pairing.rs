//! How each library chooses the peer's port to which it connects one of its own.

use rdma_health_probes::packages::Version;
use serde::{Deserialize, Serialize};

use super::{Libraries, Library, Nccl, Ucx, leading_number};
use crate::report::rail::Transport;

const SUBNET_AWARE: &str = "NCCL_IB_SUBNET_AWARE_ROUTING";
const PREFIX_LENGTH: &str = "UCX_IB_ROCE_SUBNET_PREFIX_LEN";
const HAS_LOCAL_SUBNET: Version = Version(1, 11, 0);
/// From this version on, UCX takes a RoCE address as reachable only if the port has a route to it.
const CHECKS_ROUTES: Version = Version(1, 19, 0);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Pairing {
    /// The library connects the ports that have the same place in their hosts' order.
    SameRail,
    /// The library mostly does the same, but crosses rails where it finds that faster.
    #[default]
    PrefersRail,
    /// The library has been told that every port reaches every other.
    AnyRail,
    /// The library takes any port to which the kernel has a route.
    ByRoute,
    /// The library takes any port in its own subnet. A number overrides the subnet's prefix length.
    BySubnet(Option<u8>),
}

impl Pairing {
    /// Whether the library goes by the ports' order, and never looks at their addresses.
    pub const fn is_by_order(self) -> bool {
        matches!(self, Self::SameRail | Self::PrefersRail | Self::AnyRail)
    }
}

impl Libraries<'_> {
    pub fn pairing(&self, library: Library, transport: Transport) -> Pairing {
        match (library, transport) {
            (Library::Nccl, _) => self.nccl.pairing(transport),
            (Library::Ucx, Transport::Roce) => self.ucx.roce_pairing(),
            // UCX compares the subnet prefix and the P_Key: uct_ib_iface_dev_addr_is_reachable.
            (Library::Ucx, _) => Pairing::BySubnet(None),
        }
    }
}

impl Nccl<'_> {
    pub const CROSS_NIC: &'static str = "NCCL_CROSS_NIC";

    /// As in ncclTopoCompute in src/graph/search.cc, and ncclIbFindDevBySubnet.
    fn pairing(&self, transport: Transport) -> Pairing {
        let number = |name| {
            let line = self.conf.get(name).filter(|line| !line.value.is_empty())?;
            Some(leading_number(&line.value, 0).unwrap_or(0))
        };
        let is_subnet_aware = number(SUBNET_AWARE).is_some_and(|it| it != 0);
        match number(Self::CROSS_NIC) {
            _ if is_subnet_aware && transport == Transport::Roce => Pairing::BySubnet(None),
            Some(0) => Pairing::SameRail,
            Some(1) => Pairing::AnyRail,
            _ => Pairing::PrefersRail,
        }
    }
}

impl Ucx<'_> {
    pub const LOCAL_SUBNET: &'static str = "UCX_IB_ROCE_LOCAL_SUBNET";
    pub const REACHABILITY: &'static str = "UCX_IB_ROCE_REACHABILITY_MODE";

    /// Whether a setting confines UCX to each port's own subnet.
    fn is_confined(&self) -> bool {
        let is_on = ["y", "yes", "on", "1"].iter().any(|it| self.is_set_to(Self::LOCAL_SUBNET, it));
        (is_on && self.is_at_least(HAS_LOCAL_SUBNET))
            || (self.is_at_least(CHECKS_ROUTES)
                && self.is_set_to(Self::REACHABILITY, "local_subnet"))
    }

    fn is_set_to(&self, name: &str, value: &str) -> bool {
        self.conf.get(name).is_some_and(|line| line.value.eq_ignore_ascii_case(value))
    }

    /// As in uct_ib_iface_roce_is_reachable. Where UCX takes every address as reachable, it pairs
    /// ports of equal speed and distance in their order: ucp_wireup_select_transport.
    fn roce_pairing(&self) -> Pairing {
        let length = self.conf.get(PREFIX_LENGTH).and_then(|line| line.value.parse().ok());
        match self.is_confined() {
            true if length == Some(0) => Pairing::PrefersRail,
            true => Pairing::BySubnet(length),
            false if self.is_set_to(Self::REACHABILITY, "all") => Pairing::PrefersRail,
            false if self.is_at_least(CHECKS_ROUTES) => Pairing::ByRoute,
            false => Pairing::PrefersRail,
        }
    }
}

#[test]
fn settings_and_versions_decide_how_ports_are_paired() {
    use Library::{Nccl, Ucx};
    use Pairing::{AnyRail, ByRoute, BySubnet, PrefersRail, SameRail};
    use rdma_health_probes::library_conf::Line;
    for (library, minor, settings, expected) in [
        (Nccl, 0, "", PrefersRail),
        (Nccl, 0, "NCCL_CROSS_NIC=", PrefersRail),
        (Nccl, 0, "NCCL_CROSS_NIC=0", SameRail),
        (Nccl, 0, "NCCL_CROSS_NIC=true", SameRail),
        (Nccl, 0, "NCCL_CROSS_NIC=1", AnyRail),
        (Nccl, 0, "NCCL_CROSS_NIC=1 NCCL_IB_SUBNET_AWARE_ROUTING=1", BySubnet(None)),
        (Ucx, 18, "", PrefersRail),
        (Ucx, 19, "", ByRoute),
        (Ucx, 19, "UCX_IB_ROCE_REACHABILITY_MODE=all", PrefersRail),
        (Ucx, 18, "UCX_IB_ROCE_REACHABILITY_MODE=local_subnet", PrefersRail),
        (Ucx, 19, "UCX_IB_ROCE_REACHABILITY_MODE=local_subnet", BySubnet(None)),
        (Ucx, 10, "UCX_IB_ROCE_LOCAL_SUBNET=y", PrefersRail),
        (
            Ucx,
            18,
            "UCX_IB_ROCE_LOCAL_SUBNET=Y UCX_IB_ROCE_SUBNET_PREFIX_LEN=16",
            BySubnet(Some(16)),
        ),
    ] {
        let pairs = settings.split(' ').filter_map(|it| it.split_once('='));
        let lines = Vec::from_iter(pairs.map(|(name, value)| Line::exported(name, value)));
        let files = crate::node::facts::LibraryFiles {
            nccl: lines.clone(),
            ucx: lines,
            ucx_version: Some(Version(1, minor, 0)),
            ..Default::default()
        };
        assert_eq!(
            Libraries::new(&files).pairing(library, Transport::Roce),
            expected,
            "{settings}"
        );
    }
}
