//! One side of the link that carries bytes into a GPU: an RC QP or, on EFA, an SRD one.

use std::ffi::c_uint;
use std::time::{Duration, Instant};

use nix::errno::Errno;

use super::register::{GPU_BYTES, GpuMemory, register};
use super::{GpuSetup, Registration, Setback, Side};
use crate::gpu::Obstacle;
use crate::verbs::abi::{self, ACCESS_LOCAL_WRITE, ACCESS_RELAXED_ORDERING, QpAttr};
use crate::verbs::library::{AddressHandle, Qp};
use crate::verbs::traffic::abi::{Sge, WC_SUCCESS, WR_READ, WR_SEND, WR_WRITE, Wc};
use crate::verbs::traffic::address::{describe, route_to};
use crate::verbs::traffic::device::{Connection, Device, Target, failed};
use crate::verbs::traffic::memory::Region;
use crate::verbs::traffic::port::QKEY;
use crate::verbs::traffic::srd::{self, Destination};
use crate::verbs::traffic::{RemoteAccess, Setup};

/// A send on EFA must fit into one packet.
const SEND_BYTES: usize = 4096;
/// How long a request may take. That is longer than all its retries.
const PATIENCE: Duration = Duration::from_secs(5);
/// A card acknowledges a write before the GPU's memory shows it, so the check waits this long.
const SETTLING_TIME: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(2);

/// Where the bytes go. The source's buffer holds those for each in turn.
#[derive(Clone, Copy, PartialEq)]
enum Leg {
    Host,
    Gpu,
}

pub struct OpenSide {
    pub own: Side,
    device: Device,
    setup: Setup,
    is_routed_by_lid: bool,
    qp: Qp,
    host: Region,
    gpu: Option<GpuMemory>,
    peer: Option<Side>,
    /// Only SRD has one.
    handle: Option<AddressHandle>,
}

impl OpenSide {
    pub fn new(
        setup: Setup,
        gpu: Option<&GpuSetup>,
    ) -> Result<(Self, Option<Registration>), Obstacle> {
        let device = Device::open(&setup.device)?;
        let (address, srd, is_routed_by_lid) = describe(&device, &setup)?;
        if address.uses_ud() {
            return Err("SRD needs libefa.so.1, which cannot be loaded".to_owned().into());
        }
        let access = address.remote_access();
        let flags = ACCESS_LOCAL_WRITE | access.flags();
        let host = Region::new(&device.verbs, &device.pd, 2 * GPU_BYTES, flags);
        let host = host.map_err(failed("registering host memory"))?;
        let (qp, mask) = match &srd {
            Some(srd) => (srd.create_qp(&device), abi::UD_TO_INIT),
            None => (device.create_qp(abi::QPT_RC), abi::RC_TO_INIT),
        };
        let qp = qp.map_err(failed("creating a QP"))?;
        let mut attributes = QpAttr {
            qp_state: abi::QPS_INIT,
            port_num: setup.path.port,
            pkey_index: setup.path.pkey_index,
            qp_access_flags: access.flags() as u32,
            qkey: QKEY,
            ..QpAttr::default()
        };
        device
            .verbs
            .modify_qp(&qp, &mut attributes, mask)
            .map_err(failed("taking a QP to INIT"))?;

        let flags = flags | if setup.is_strictly_ordered { 0 } else { ACCESS_RELAXED_ORDERING };
        let (gpu, registration) = gpu.map(|it| register(&device, it, flags)).transpose()?.unzip();
        let gpu = gpu.flatten();
        let own = Side {
            address,
            qp_number: qp.number(),
            seed: fastrand::u32(..),
            host: (host.address(), host.remote_key),
            gpu: gpu.as_ref().map(|it| (it.start, it.remote_key)),
        };
        if registration.is_none() {
            host.write(0, &[Leg::Host, Leg::Gpu].map(|it| pattern(own.seed, it)).concat());
        }
        let (peer, handle) = (None, None);
        Ok((
            Self { own, device, setup, is_routed_by_lid, qp, host, gpu, peer, handle },
            registration,
        ))
    }

    pub fn connect(&mut self, peer: Side) -> Result<(), Setback> {
        self.try_connect(peer).map_err(|errno| Setback::Link(failed("connecting")(errno)))
    }

    fn try_connect(&mut self, peer: Side) -> Result<(), Errno> {
        let (device, own) = (&self.device, self.own);
        let mut route = route_to(&peer.address, &own.address, &self.setup, self.is_routed_by_lid)?;
        if self.qp.kind != abi::QPT_RC {
            // EFA refuses a read or a write from a peer for which this end has no handle.
            self.handle = Some(device.verbs.create_ah(&device.pd, &mut route)?);
        }
        let connection = Connection {
            route,
            mtu: own.address.mtu.min(peer.address.mtu).into(),
            peer_qp: peer.qp_number,
            own_seed: own.seed,
            peer_seed: peer.seed,
        };
        device.connect(&self.qp, connection)?;
        self.peer = Some(peer);
        if self.gpu.is_some() && self.method().0 == WR_SEND {
            for leg in [Leg::Host, Leg::Gpu] {
                self.device.receive(&self.qp, leg as u64, self.span(leg))?;
            }
        }
        Ok(())
    }

    /// The operation that moves the bytes, and how many it moves. The source writes or sends. Where
    /// the devices can only read, the GPU's side does that.
    fn method(&self) -> (c_uint, usize) {
        match self
            .own
            .address
            .remote_access()
            .shared_with(self.peer.unwrap_or(self.own).address.remote_access())
        {
            RemoteAccess { can_write: true, .. } => (WR_WRITE, GPU_BYTES),
            RemoteAccess { can_read: true, .. } => (WR_READ, GPU_BYTES),
            _ => (WR_SEND, SEND_BYTES),
        }
    }

    /// This side's memory for a leg.
    fn span(&self, leg: Leg) -> Sge {
        let length = self.method().1;
        match (&self.gpu, leg) {
            (Some(gpu), Leg::Gpu) => {
                Sge { addr: gpu.start, length: length as u32, lkey: gpu.local_key }
            }
            _ => self.host.span(leg as usize * GPU_BYTES, length),
        }
    }

    pub fn transfer(&self) -> Result<(), Setback> {
        if self.gpu.is_some() != (self.method().0 == WR_READ) {
            return Ok(());
        }
        self.request(Leg::Host).map_err(Setback::Link)?;
        self.request(Leg::Gpu).map_err(Setback::Request)
    }

    fn request(&self, leg: Leg) -> Result<(), String> {
        let peer = self.peer.ok_or("it was not connected")?;
        let (opcode, id, span) = (self.method().0, leg as u64, self.span(leg));
        let (address, key) = match (peer.gpu, leg) {
            (Some(gpu), Leg::Gpu) => gpu,
            _ => (peer.host.0.wrapping_add(id * GPU_BYTES as u64), peer.host.1),
        };
        let posted = match &self.handle {
            Some(handle) => {
                let to = Destination { handle, number: peer.qp_number, qkey: QKEY };
                srd::post(&self.qp, id, opcode, span, &to, (address, key))
            }
            None => self.device.send(&self.qp, id, opcode, span, Target::Memory { address, key }),
        };
        posted.map_err(failed("posting a request"))?;
        let name = match opcode {
            WR_WRITE => "the RDMA write",
            WR_READ => "the RDMA read",
            _ => "the send",
        };
        let (start, mut completions) = (Instant::now(), [Wc::default()]);
        loop {
            // Take the time before polling, so that a pause of this process times out no request.
            let is_late = start.elapsed() > PATIENCE;
            match self.device.poll(&mut completions)?.first() {
                Some(Wc { status: WC_SUCCESS, .. }) => return Ok(()),
                Some(&Wc { status, vendor_err, .. }) => {
                    let status = self.device.verbs.describe_status(status);
                    return Err(format!("{name} ended with {status}, vendor error {vendor_err}"));
                }
                None if is_late => return Err(format!("{name} did not complete in {PATIENCE:?}")),
                None => std::thread::sleep(PAUSE),
            }
        }
    }

    pub fn inspect(&self) -> Result<Option<Setback>, Obstacle> {
        let connected = self.gpu.as_ref().zip(self.peer);
        let (gpu, peer) = connected.ok_or("it has no connected GPU to inspect".to_owned())?;
        let (start, length) = (Instant::now(), self.method().1);
        let is_intact = |leg, bytes: Vec<u8>| bytes == pattern(peer.seed, leg)[..length];
        loop {
            let is_late = start.elapsed() > SETTLING_TIME;
            let setback = if !is_intact(Leg::Host, self.host.read(0, length)) {
                Setback::Link("the bytes in host memory were wrong".into())
            } else if !is_intact(Leg::Gpu, gpu.driver.copy_to_host(gpu.start, length)?) {
                Setback::WrongBytes
            } else {
                return Ok(None);
            };
            if is_late {
                return Ok(Some(setback));
            }
            std::thread::sleep(PAUSE);
        }
    }
}

/// Test data that is new for each link, so that nothing left in the GPU's memory can pass for it.
fn pattern(seed: u32, leg: Leg) -> Vec<u8> {
    let mut bytes = vec![0; GPU_BYTES];
    fastrand::Rng::with_seed(u64::from(seed) << 1 | leg as u64).fill(&mut bytes);
    bytes
}
