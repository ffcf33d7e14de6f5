//! A port and its links: opening and connecting them.

use std::ffi::c_int;

use nix::errno::Errno;

use super::abi::ACCESS_REMOTE;
use super::address::{describe, route_to};
use super::burst::{BurstQp, CounterValues};
use super::device::{Connection, Device, SEND_DEPTH, failed};
use super::flows::{MAX_FLOWS, driver};
use super::memory::{Private, Region, SLOT_BYTES, Shared, pattern};
use super::speed::Meter;
use super::srd::{EfaError, RemoteAccess, Srd};
use super::{
    Address, LinkSize, MAX_LINKS, OpenEnd, Peer, Queue, Setup, Stage, StageError, TransferError,
};
use crate::verbs::abi::{self, ACCESS_LOCAL_WRITE, AddressAttr, QpAttr};
use crate::verbs::library::{AddressHandle, Qp};

/// The Q_Key can be any value without the top bit, which only a privileged process may set.
pub const QKEY: u32 = 0x1079_2000;
/// The send queue's depth on a flow that only has its two probes to carry.
const PROBE_DEPTH: u32 = 2;

pub struct Port {
    pub device: Device,
    pub address: Address,
    pub private: Region,
    /// Besides the meter's buffer, this is the only memory to which peers have access.
    pub shared: Region,
    pub meter: Meter,
    pub links: Vec<Link>,
    /// Counts the `Open` tasks, so that late completions of closed links can be ignored.
    pub generation: u32,
    pub counters_at_open: Option<CounterValues>,
    pub driver: Option<String>,
    pub setup: Setup,
    is_routed_by_lid: bool,
    srd: Option<Srd>,
}

pub struct Link {
    /// The QP of the first flow.
    pub qp: Qp,
    other_qps: Vec<Qp>,
    /// How many flows are connected.
    pub connected: usize,
    /// In how many classes the flows send.
    classes: usize,
    /// A bit for each flow whose request timed out, and has not completed since.
    pub unanswered: u32,
    pub burst: Option<BurstQp>,
    pub own: Queue,
    /// The other end of the link, once the link is connected.
    pub peer: Option<Queue>,
    pub handle: Option<AddressHandle>,
    pub mtu: usize,
    /// What both ends can do with remote memory.
    pub access: RemoteAccess,
    /// Whether the small and the full-size message were intact. `None` means not yet arrived.
    pub arrivals: [Option<bool>; 2],
}

impl Port {
    pub fn new(setup: Setup) -> Result<Self, String> {
        let meter = Meter::new(&setup);
        let device = Device::open(&setup.device)?;
        let (address, srd, is_routed_by_lid) = describe(&device, &setup)?;
        let region = |length, access| {
            Region::new(&device.verbs, &device.pd, length, access)
                .map_err(failed("registering an MR"))
        };
        let driver = driver(&setup.device);
        let remote = address.remote_access().flags();
        Ok(Self {
            address,
            private: region(Private::BYTES, ACCESS_LOCAL_WRITE)?,
            shared: region(Shared::BYTES, ACCESS_LOCAL_WRITE | remote)?,
            is_routed_by_lid,
            srd,
            links: Vec::new(),
            generation: 0,
            meter,
            counters_at_open: None,
            driver,
            device,
            setup,
        })
    }

    /// Only the first QP of the first link is a must. If the device, a cgroup or the memlock limit
    /// has no room for the rest, the port opens fewer links, and links with fewer flows.
    pub fn open(
        &mut self,
        sizes: &[LinkSize],
        with_counters: bool,
    ) -> Result<Vec<OpenEnd>, String> {
        for link in self.links.drain(..) {
            link.destroy(&self.device).map_err(failed("destroying a QP"))?;
        }
        self.generation += 1;
        self.counters_at_open = with_counters.then(|| self.read_loss_counters());
        for index in 0..sizes.len().min(MAX_LINKS) {
            let qp = match self.open_qp() {
                Err(_) if index > 0 => break,
                opened => opened?,
            };
            let own = Queue {
                number: qp.number(),
                seed: fastrand::u32(..),
                link: index as u8,
                buffer: self.shared.address(),
                key: self.shared.remote_key,
            };
            self.shared.write(Shared::Written.offset(index), &[0; SLOT_BYTES]);
            self.links.push(Link {
                qp,
                other_qps: Vec::new(),
                connected: 0,
                classes: 0,
                unanswered: 0,
                burst: None,
                own,
                peer: None,
                handle: None,
                mtu: 0,
                access: RemoteAccess::default(),
                arrivals: [None; 2],
            });
            (0..2).try_for_each(|which| self.post_receive(index, which))?;
        }
        if self.address.is_reliable {
            self.open_other_qps(&sizes[..self.links.len()]);
        }
        let end = |link: &Link| OpenEnd {
            queue: link.own,
            flows: link.other_qps.iter().map(Qp::number).collect(),
            burst: link.burst.as_ref().map(BurstQp::number),
        };
        Ok(self.links.iter().map(end).collect())
    }

    /// Gives each link one QP in turn, so that the links share a shortage.
    fn open_other_qps(&mut self, sizes: &[LinkSize]) {
        for (index, size) in sizes.iter().enumerate().filter(|(_, size)| size.burst > 0) {
            self.links[index].burst = self.open_burst(self.links[index].own, size.burst);
        }
        for flow in 1..MAX_FLOWS {
            for index in (0..sizes.len()).filter(|&index| flow < sizes[index].flows.into()) {
                let depth = if sizes[index].is_measured { SEND_DEPTH } else { PROBE_DEPTH };
                let Ok(qp) = self.open_other_qp(depth) else { return };
                self.links[index].other_qps.push(qp);
            }
        }
    }

    pub fn initial_attributes(&self) -> QpAttr {
        let (port_num, pkey_index) = (self.setup.path.port, self.setup.path.pkey_index);
        QpAttr { qp_state: abi::QPS_INIT, port_num, pkey_index, qkey: QKEY, ..QpAttr::default() }
    }

    fn open_qp(&self) -> Result<Qp, String> {
        let (qp, mask, access) = match &self.srd {
            _ if self.address.is_reliable => {
                (self.device.create_qp(abi::QPT_RC), abi::RC_TO_INIT, ACCESS_REMOTE)
            }
            Some(srd) => (srd.create_qp(&self.device), abi::UD_TO_INIT, 0),
            None => (self.device.create_qp(abi::QPT_UD), abi::UD_TO_INIT, 0),
        };
        self.initialise(qp.map_err(failed("creating a QP"))?, mask, access)
    }

    /// Only writes and reads go over a link's other flows, so their QPs post no receive.
    fn open_other_qp(&self, depth: u32) -> Result<Qp, String> {
        let Device { verbs, pd, cq, .. } = &self.device;
        let qp = verbs.create_deep_qp(pd, cq, abi::QPT_RC, depth, 1);
        self.initialise(qp.map_err(failed("creating a QP"))?, abi::RC_TO_INIT, ACCESS_REMOTE)
    }

    fn initialise(&self, qp: Qp, mask: c_int, access: c_int) -> Result<Qp, String> {
        let mut attributes = QpAttr { qp_access_flags: access as u32, ..self.initial_attributes() };
        let modified = self.device.verbs.modify_qp(&qp, &mut attributes, mask);
        modified.map_err(failed("taking a QP to INIT")).map(|()| qp)
    }

    /// Connects the links in parallel, as the kernel waits a second for each unanswered ARP lookup.
    /// Returns how many flows of each link are connected.
    pub fn connect(&mut self, peers: &[Option<Peer>]) -> Vec<Result<u8, StageError>> {
        let (device, own, setup) = (&self.device, self.address, &self.setup);
        let is_routed_by_lid = self.is_routed_by_lid;
        let connect = |link: &mut Link, peer: &Peer| {
            let route = route_to(&peer.address, &own, setup, is_routed_by_lid)?;
            link.mtu = own.mtu.min(peer.address.mtu).max(256).into();
            link.access = own.remote_access().shared_with(peer.address.remote_access());
            link.connect(device, route, peer, own.is_reliable)
        };
        let mut results = vec![Ok(()); self.links.len()];
        std::thread::scope(|scope| {
            for ((link, peer), result) in self.links.iter_mut().zip(peers).zip(&mut results) {
                if let Some(peer) = peer {
                    scope.spawn(move || *result = connect(link, peer));
                }
            }
        });
        for (index, link) in self.links.iter().enumerate() {
            let to_read = pattern(link.own.seed, Stage::Read, link.mtu);
            self.shared.write(Shared::ToRead.offset(index), &to_read);
        }
        let outcome = |(link, result): (&Link, Result<(), Errno>)| match result {
            Ok(()) => Ok(link.connected as u8),
            Err(Errno::ETIMEDOUT) => Err((Stage::Connect, TransferError::Silence)),
            Err(Errno::EINVAL) if !own.is_reliable && link.handle.is_none() => {
                Err((Stage::Connect, TransferError::Efa(EfaError::AddressRefused)))
            }
            Err(errno) => Err((Stage::Connect, TransferError::Refused(format!("{errno:?}")))),
        };
        self.links.iter().zip(results).map(outcome).collect()
    }
}

impl Link {
    /// The QPs of the connected flows, beginning with the first flow's.
    pub fn qps(&self) -> impl Iterator<Item = &Qp> {
        std::iter::once(&self.qp).chain(&self.other_qps).take(self.connected)
    }

    /// The connected flows in the class of the job's data, each of which has another label.
    pub fn data_flows(&self) -> impl Iterator<Item = usize> + use<> {
        std::iter::once(0).chain(self.classes.max(1)..self.connected)
    }

    fn destroy(self, device: &Device) -> Result<(), Errno> {
        device.verbs.destroy(self.qp, self.handle)?;
        self.other_qps.into_iter().try_for_each(|qp| device.verbs.destroy(qp, None))?;
        self.burst.map_or(Ok(()), |burst| burst.destroy(device))
    }

    /// Only the first flow must connect. Another flow that does not is left out, with those after it.
    fn connect(
        &mut self,
        device: &Device,
        route: AddressAttr,
        Peer { end, plan, .. }: &Peer,
        is_reliable: bool,
    ) -> Result<(), Errno> {
        let route = |flow| plan.route(flow, &route);
        if !is_reliable {
            self.handle = Some(device.verbs.create_ah(&device.pd, &mut route(0))?);
        }
        let connect = |flow, qp: &Qp, peer_qp| {
            let (mtu, own_seed, peer_seed) = (self.mtu as u32, self.own.seed, end.queue.seed);
            device.connect(qp, Connection { route: route(flow), mtu, peer_qp, own_seed, peer_seed })
        };
        connect(0, &self.qp, end.queue.number)?;
        let others = (1..).zip(self.other_qps.iter().zip(&end.flows));
        let connected =
            1 + others.take_while(|&(flow, (qp, &peer))| connect(flow, qp, peer).is_ok()).count();
        (self.peer, self.connected, self.classes) =
            (Some(end.queue), connected, plan.classes.len());
        let data_flows = self.data_flows();
        if let (Some(burst), Some(peer)) = (&mut self.burst, end.burst) {
            burst.connect(device, peer, data_flows.map(route).collect());
        }
        Ok(())
    }
}
