//! An open device with its PD and CQ, on which work requests are posted and polled.

use std::ffi::{c_int, c_uint};
use std::ptr::null_mut;

use nix::errno::Errno;

use super::abi::{
    ContextHead, QPS_RTS, RC_TO_RTS, RecvWr, SEND_SIGNALED, SendWr, Sge, UD_TO_RTS, Wc,
};
use crate::verbs::abi::{self, AddressAttr, QpAttr};
use crate::verbs::library::{AddressHandle, Context, Cq, Pd, Qp, Verbs, succeeded};
use crate::verbs::path::mtu_code;

/// The depth of the send queue, which is the same as in `ib_write_bw`.
pub const SEND_DEPTH: u32 = 128;
const CQ_ENTRIES: c_int = 1023;
/// The timeout is 4.096 µs times 2 to this power, so a lost packet is resent after half a second.
const ACK_TIMEOUT: u8 = 17;
/// The QP's retry count. It stays below 7, at which soft-RoCE would retry for ever.
const RETRIES: u8 = 6;
const PSN_MASK: u32 = 0xff_ffff;

pub struct Device {
    pub verbs: Verbs,
    pub context: Context,
    pub pd: Pd,
    pub cq: Cq,
}

// SAFETY: libibverbs is thread-safe, and these handles are only ever passed to it.
unsafe impl Sync for Device {}

/// Where a work request goes.
pub enum Target<'a> {
    /// The receive queue of a connected peer.
    Peer,
    Memory {
        address: u64,
        key: u32,
    },
    Datagram {
        handle: &'a AddressHandle,
        number: u32,
        qkey: u32,
    },
}

/// What a QP must know of its link.
pub struct Connection {
    pub route: AddressAttr,
    /// The path MTU in bytes.
    pub mtu: u32,
    pub peer_qp: u32,
    /// The first packet sequence numbers are taken from the two ends' seeds.
    pub own_seed: u32,
    pub peer_seed: u32,
}

pub fn failed(call: &'static str) -> impl Fn(Errno) -> String {
    move |errno| format!("{call} failed with {errno:?}")
}

impl Device {
    pub fn open(name: &str) -> Result<Self, String> {
        let verbs = Verbs::load()?;
        let listed = verbs.devices().map_err(failed("listing the devices"))?;
        let device = *listed.get(name).ok_or("libibverbs does not list it")?;
        let context = verbs.open(device).map_err(failed("opening it"))?;
        let pd = verbs.alloc_pd(&context).map_err(failed("allocating a PD"))?;
        let cq = verbs.create_cq(&context, CQ_ENTRIES).map_err(failed("creating a CQ"))?;
        Ok(Self { verbs, context, pd, cq })
    }

    const fn calls(&self) -> &ContextHead {
        // SAFETY: the context is never closed, and begins with this structure.
        unsafe { self.context.0.cast().as_ref() }
    }

    pub fn create_qp(&self, kind: c_uint) -> Result<Qp, Errno> {
        self.verbs.create_qp(&self.pd, &self.cq, kind, SEND_DEPTH)
    }

    /// Takes a QP from INIT to RTS.
    pub fn connect(&self, qp: &Qp, connection: Connection) -> Result<(), Errno> {
        let mut attributes = QpAttr {
            path_mtu: mtu_code(connection.mtu),
            dest_qp_num: connection.peer_qp,
            rq_psn: connection.peer_seed & PSN_MASK,
            sq_psn: connection.own_seed & PSN_MASK,
            ah_attr: connection.route,
            max_dest_rd_atomic: 1,
            max_rd_atomic: 1,
            min_rnr_timer: 12,
            timeout: ACK_TIMEOUT,
            retry_cnt: RETRIES,
            rnr_retry: RETRIES,
            ..QpAttr::default()
        };
        let masks = match qp.kind {
            abi::QPT_RC => [abi::RC_TO_RTR, RC_TO_RTS],
            _ => [abi::UD_TO_RTR, UD_TO_RTS],
        };
        [abi::QPS_RTR, QPS_RTS].into_iter().zip(masks).try_for_each(|(state, mask)| {
            attributes.qp_state = state;
            self.verbs.modify_qp(qp, &mut attributes, mask)
        })
    }

    pub fn send(
        &self,
        qp: &Qp,
        id: u64,
        opcode: c_uint,
        span: Sge,
        target: Target,
    ) -> Result<(), Errno> {
        self.send_chain(qp, id, opcode, &span, [target])
    }

    /// Posts a request for each target in one call. Only the last completes, unless one fails.
    pub fn send_chain<'a>(
        &self,
        qp: &Qp,
        id: u64,
        opcode: c_uint,
        span: &Sge,
        targets: impl IntoIterator<Item = Target<'a>>,
    ) -> Result<(), Errno> {
        let request = |target| {
            let (target, key_or_qpn, qkey) = match target {
                Target::Peer => (0, 0, 0),
                Target::Memory { address, key } => (address, key, 0),
                Target::Datagram { handle, number, qkey } => {
                    (handle.0.as_ptr() as u64, number, qkey)
                }
            };
            let (wr_id, sg_list) = (id, std::ptr::from_ref(span) as usize);
            SendWr {
                wr_id,
                sg_list,
                num_sge: 1,
                opcode,
                target,
                key_or_qpn,
                qkey,
                ..SendWr::default()
            }
        };
        let mut requests: Vec<SendWr> = targets.into_iter().map(request).collect();
        let Some((last, others)) = requests.split_last_mut() else { return Ok(()) };
        last.send_flags = SEND_SIGNALED;
        let mut next = last;
        for request in others.iter_mut().rev() {
            request.next = std::ptr::from_mut(next) as usize;
            next = request;
        }
        let post = self.calls().post_send;
        // SAFETY: the QP is alive, and the chain of requests is copied before the call returns. The
        // device reaches only registered memory, where no Rust value lives.
        succeeded(unsafe { post(qp.head.as_ptr(), next, &mut null_mut()) })
    }

    pub fn receive(&self, qp: &Qp, id: u64, mut span: Sge) -> Result<(), Errno> {
        let mut request = RecvWr { wr_id: id, sg_list: &mut span, num_sge: 1, ..RecvWr::default() };
        let post = self.calls().post_recv;
        // SAFETY: the QP is alive, and the request is copied before the call returns. The device
        // reaches only registered memory, where no Rust value lives.
        succeeded(unsafe { post(qp.head.as_ptr(), &mut request, &mut null_mut()) })
    }

    /// Polls the CQ once, and returns as many completions as fit into `completions`.
    pub fn poll<'a>(&self, completions: &'a mut [Wc]) -> Result<&'a [Wc], String> {
        self.poll_on(&self.cq, completions)
    }

    /// Polls a CQ of this device that is not the shared one.
    pub fn poll_on<'a>(&self, cq: &Cq, completions: &'a mut [Wc]) -> Result<&'a [Wc], String> {
        let poll = self.calls().poll_cq;
        // SAFETY: the CQ is alive, and the call writes no more entries than it is told there are.
        let count =
            unsafe { poll(cq.0.as_ptr(), completions.len() as c_int, completions.as_mut_ptr()) };
        let filled = usize::try_from(count).ok().and_then(|count| completions.get(..count));
        filled.ok_or_else(|| format!("polling the CQ gave {count}"))
    }
}
