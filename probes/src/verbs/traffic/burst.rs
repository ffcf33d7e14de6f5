//! Counts the packets that a link loses.
//!
//! An RC QP hides a loss by sending again, and the device's counters also count other jobs' losses.
//! So each end sends a burst of datagrams, which nobody sends again. All their receives are posted
//! beforehand, so a process that gets no CPU time loses none.

use std::path::Path;
use std::time::{Duration, Instant};

use nix::errno::Errno;

use super::abi::{QPS_RTS, Sge, UD_TO_RTS, WC_SUCCESS, WR_SEND, WR_WRITE, Wc};
use super::device::{Device, Target};
use super::exchange::{POLL_PAUSE, Purpose};
use super::flows::SOFT_ROCE;
use super::memory::{Private, SLOT_BYTES, SPARE_BYTES, Shared};
use super::port::Port;
use super::{Queue, Stage};
use crate::verbs::abi::{self, AddressAttr, QpAttr};
use crate::verbs::library::{AddressHandle, Cq, Qp};
use crate::{attribute, devices};

/// The longest burst. With its send completions, it fits a CQ of 2048 entries.
pub const MAX_BURST: u16 = 2000;
/// The files in `hw_counters` that count lost or repeated RC packets, in rxe, mlx5 and bnxt_re.
pub const LOSS_COUNTERS: [&str; 11] = [
    "rcvd_seq_err",
    "out_of_seq_request",
    "completer_retry_err",
    "packet_seq_err",
    "out_of_sequence",
    "implied_nak_seq_err",
    "local_ack_timeout_err",
    "roce_adp_retrans",
    "seq_err_naks_rcvd",
    "oos_drop_count",
    "to_retransmits",
];
/// How far each of [`LOSS_COUNTERS`] rose.
pub type CounterRises = [u32; LOSS_COUNTERS.len()];
pub(super) type CounterValues = [Option<u64>; LOSS_COUNTERS.len()];

/// How many requests are posted at once. Only the last of them asks for a completion.
const BATCH: u16 = 64;
const PAYLOAD_BYTES: usize = 16;
/// Lost datagrams raise no counter, so a confirming burst is followed by this many batches on RC.
/// Each write has several packets, since only then does soft-RoCE count a NAK as `rcvd_seq_err`.
const WRITE_BATCHES: u8 = 10;
const WRITES_IN_BATCH: u8 = 8;
/// Sending is given up if no batch completes for this long.
const STALL: Duration = Duration::from_secs(2);
/// Datagrams count as lost once none has arrived at the port for this long.
const QUIET: Duration = Duration::from_millis(250);
const RECEIVE_ID: u64 = 0;
const SEND_ID: u64 = 1;

/// A link's UD QP, which sends this end's burst and counts the other's.
pub struct BurstQp {
    qp: Qp,
    cq: Cq,
    /// One address handle for each flow label, which the datagrams take in turn.
    handles: Vec<AddressHandle>,
    max_handles: usize,
    /// The number of the other end's UD QP.
    peer: u32,
    length: u16,
    posted: u16,
    is_sending: bool,
    is_awaited: bool,
    arrived: u16,
    /// A request has failed on this host, so the count says nothing of the fabric.
    is_void: bool,
}

// SAFETY: libibverbs is thread-safe, and the handles are only ever passed to it.
unsafe impl Send for BurstQp {}

/// A Q_Key that differs for each link keeps out the late datagrams of a closed link.
const fn qkey(queue: Queue) -> u32 {
    queue.seed >> 1
}

impl BurstQp {
    pub const fn number(&self) -> u32 {
        self.qp.number()
    }

    /// Without an address handle nothing is sent, and so nothing is counted.
    pub fn connect(&mut self, device: &Device, peer: u32, routes: Vec<AddressAttr>) {
        let handle = |mut route| device.verbs.create_ah(&device.pd, &mut route).ok();
        (self.peer, self.handles) =
            (peer, routes.into_iter().take(self.max_handles).map_while(handle).collect());
    }

    pub fn destroy(self, device: &Device) -> Result<(), Errno> {
        device.verbs.destroy(self.qp, self.handles)?;
        // A CQ that stays behind only leaves less room for later bursts.
        device.verbs.destroy_cq(self.cq).or(Ok(()))
    }

    /// Takes all completions, and returns whether there were any.
    fn drain(&mut self, device: &Device) -> Result<bool, String> {
        let (mut has_news, mut completions) = (false, [Wc::default(); 64]);
        loop {
            let polled = device.poll_on(&self.cq, &mut completions)?;
            if polled.is_empty() {
                return Ok(has_news);
            }
            has_news = true;
            for completion in polled {
                self.is_void |= completion.status != WC_SUCCESS;
                self.is_sending &= completion.wr_id != SEND_ID;
                self.arrived += u16::from(completion.wr_id == RECEIVE_ID);
            }
        }
    }

    fn post_batch(&mut self, device: &Device, peer: Queue, span: Sge) {
        let count = BATCH.min(self.length - self.posted);
        let target = |handle| Target::Datagram { handle, number: self.peer, qkey: qkey(peer) };
        let targets = self.handles.iter().cycle().take(count.into()).map(target);
        self.is_void |= device.send_chain(&self.qp, SEND_ID, WR_SEND, &span, targets).is_err();
        (self.posted, self.is_sending) = (self.posted + count, true);
    }

    const fn has_sent(&self) -> bool {
        self.posted == self.length && !self.is_sending && !self.is_void
    }
}

impl Port {
    /// Creates a link's UD QP, ready to send and with a receive for each datagram of the burst.
    pub(super) fn open_burst(&self, own: Queue, length: u16) -> Option<BurstQp> {
        let (Device { verbs, context, pd, .. }, length) = (&self.device, length.min(MAX_BURST));
        let cq = verbs.create_cq(context, (length + length.div_ceil(BATCH)).into()).ok()?;
        let Ok(qp) = verbs.create_deep_qp(pd, &cq, abi::QPT_UD, BATCH.into(), length.into()) else {
            return verbs.destroy_cq(cq).ok().and(None);
        };
        let mut attributes = QpAttr { qkey: qkey(own), ..self.initial_attributes() };
        let mut states = [
            (abi::QPS_INIT, abi::UD_TO_INIT),
            (abi::QPS_RTR, abi::UD_TO_RTR),
            (QPS_RTS, UD_TO_RTS),
        ]
        .into_iter();
        let span = || self.private.span(Private::SPARE, SLOT_BYTES);
        let is_ready = states.all(|(state, mask)| {
            attributes.qp_state = state;
            verbs.modify_qp(&qp, &mut attributes, mask).is_ok()
        }) && (0..length)
            .all(|_| self.device.receive(&qp, RECEIVE_ID, span()).is_ok());
        let burst = BurstQp {
            qp,
            cq,
            handles: Vec::new(),
            // Soft-RoCE sends all of a QP's datagrams from one port, and is slow to make a handle.
            max_handles: if self.driver.as_deref() == Some(SOFT_ROCE) { 1 } else { usize::MAX },
            peer: 0,
            length,
            posted: 0,
            is_sending: false,
            is_awaited: false,
            arrived: 0,
            is_void: false,
        };
        if is_ready { Some(burst) } else { burst.destroy(&self.device).ok().and(None) }
    }

    /// Sends a burst on each chosen link, and returns for each link whether all of it was sent.
    pub(super) fn send_bursts(&mut self, chosen: &[bool]) -> Result<Vec<bool>, String> {
        let (mut last_news, mut is_busy) = (Instant::now(), true);
        while is_busy {
            let now = Instant::now();
            is_busy = false;
            for (index, link) in self.links.iter_mut().enumerate() {
                let (Some(burst), Some(peer)) = (&mut link.burst, link.peer) else { continue };
                burst.is_awaited = chosen.get(index) == Some(&true) && !burst.handles.is_empty();
                if burst.drain(&self.device)? {
                    last_news = now;
                }
                let is_unfinished = burst.is_awaited && !burst.is_void && !burst.has_sent();
                if is_unfinished && !burst.is_sending {
                    let source = Private::For(Stage::Small).offset(index);
                    burst.post_batch(&self.device, peer, self.private.span(source, PAYLOAD_BYTES));
                }
                is_busy |= is_unfinished;
            }
            is_busy &= now.duration_since(last_news) < STALL;
            std::thread::sleep(POLL_PAUSE);
        }
        if self.counters_at_open.is_some() {
            self.write_to_raise_counters(chosen)?;
        }
        let has_sent = |burst: &BurstQp| burst.has_sent();
        Ok(self.links.iter().map(|link| link.burst.as_ref().is_some_and(has_sent)).collect())
    }

    fn write_to_raise_counters(&mut self, chosen: &[bool]) -> Result<(), String> {
        let post = |port: &Self, index: usize| {
            let link = &port.links[index];
            let Some(peer) = link.peer else { return false };
            let address = peer.buffer.wrapping_add(Shared::SPARE as u64);
            let targets = (0..WRITES_IN_BATCH).map(|_| Target::Memory { address, key: peer.key });
            let span = port.private.span(Private::SPARE, SPARE_BYTES.min(4 * link.mtu));
            let id = port.id(index, Purpose::Exchange);
            port.device.send_chain(&link.qp, id, WR_WRITE, &span, targets).is_ok()
        };
        let begin = |index| chosen.get(index) == Some(&true) && post(self, index);
        let mut left: Vec<u8> =
            (0..self.links.len()).map(|index| WRITE_BATCHES * u8::from(begin(index))).collect();
        let start = Instant::now();
        while left.iter().any(|&batches| batches > 0) && start.elapsed() < STALL {
            std::thread::sleep(POLL_PAUSE);
            for (index, _, Wc { status, .. }) in self.collect()? {
                let goes_on = left[index] > 1 && status == WC_SUCCESS && post(self, index);
                left[index] = if goes_on { left[index] - 1 } else { 0 };
            }
        }
        Ok(())
    }

    /// How many datagrams arrived on each link. It waits for the rest only if some are missing.
    pub(super) fn count_bursts(&mut self) -> Result<Vec<Option<u16>>, String> {
        let mut last_news = Instant::now();
        loop {
            // Take the time before polling, so that a pause of this process loses no datagram.
            let (now, mut is_complete) = (Instant::now(), true);
            for burst in self.links.iter_mut().flat_map(|link| &mut link.burst) {
                if burst.drain(&self.device)? {
                    last_news = Instant::now();
                }
                is_complete &= !burst.is_awaited || burst.arrived >= burst.length;
            }
            if is_complete || now.duration_since(last_news) > QUIET {
                let count = |it: &BurstQp| (it.is_awaited && !it.is_void).then_some(it.arrived);
                return Ok(self.links.iter().map(|link| count(link.burst.as_ref()?)).collect());
            }
            std::thread::sleep(POLL_PAUSE);
        }
    }

    pub(super) fn read_loss_counters(&self) -> CounterValues {
        let device = devices::directory(Path::new("/sys"), &self.setup.device);
        let counters = device.join(format!("ports/{}/hw_counters", self.setup.path.port));
        LOSS_COUNTERS.map(|name| attribute::number(&counters.join(name)).ok())
    }

    /// How far the counters rose since the links were opened, if they were read then.
    pub(super) fn counter_rises(&self) -> Option<CounterRises> {
        let (before, now) = (self.counters_at_open?, self.read_loss_counters());
        let rise = |index: usize| u32::try_from(now[index]?.checked_sub(before[index]?)?).ok();
        Some(std::array::from_fn(|index| rise(index).unwrap_or(0)))
    }
}
