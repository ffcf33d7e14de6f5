//! Sends two messages, an RDMA write and an RDMA read on each link's first flow, probes its other
//! flows, and checks what has arrived.

use std::time::{Duration, Instant};

use nix::errno::Errno;

use super::abi::{GRH_BYTES, WC_RETRY_EXCEEDED, WC_SUCCESS, WR_READ, WR_SEND, WR_WRITE, Wc};
use super::device::{Target, failed};
use super::memory::{Private, SLOT_BYTES, Shared, pattern};
use super::port::{Port, QKEY};
use super::srd::{self, Destination, EfaError};
use super::{Queue, Received, SMALL_BYTES, Sent, Stage, StageError, TransferError};

/// Datagrams are not acknowledged, so ours are sent again until the peer's have arrived.
const RESEND_AFTER: Duration = Duration::from_millis(200);
/// Polling more often would take the CPU from a software device.
pub const POLL_PAUSE: Duration = Duration::from_millis(3);

/// The purpose of a work request, which is encoded in the low byte of its id.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    FirstReceive,
    SecondReceive,
    Exchange,
    Measure,
}

/// The error on each link of the port, if it had one.
type LinkErrors = Vec<Option<StageError>>;

enum Progress {
    Awaiting(Stage),
    Ended(Option<StageError>),
}

impl Port {
    pub fn id(&self, link: usize, purpose: Purpose) -> u64 {
        self.flow_id(link, 0, purpose)
    }

    pub fn flow_id(&self, link: usize, flow: usize, purpose: Purpose) -> u64 {
        u64::from(self.generation) << 32 | (flow as u64) << 16 | (link as u64) << 8 | purpose as u64
    }

    pub fn post_receive(&self, link: usize, which: usize) -> Result<(), String> {
        let id = self.id(link, [Purpose::FirstReceive, Purpose::SecondReceive][which]);
        let span = self.private.span(Private::Receive(which).offset(link), SLOT_BYTES);
        self.device.receive(&self.links[link].qp, id, span).map_err(failed("posting a receive"))
    }

    /// Tests the first `flows` flows of each link. The timeout runs from the port's last completion,
    /// since the flows of a slow port wait for each other.
    pub fn exchange(&mut self, flows: &[u8], timeout: Duration) -> Result<Vec<Sent>, String> {
        let count = |index: usize| {
            self.links[index].connected.min(flows.get(index).copied().unwrap_or(0).into())
        };
        let counts: Vec<usize> = (0..self.links.len()).map(count).collect();
        if self.address.uses_ud() {
            let chosen: Vec<bool> = counts.iter().map(|&count| count > 0).collect();
            let errors = self.exchange_datagrams(&chosen, timeout)?;
            return Ok(errors.into_iter().map(|error| Sent { error, ..Sent::default() }).collect());
        }
        let begin = |link, flow| match flow {
            0 => self.begin(link, Stage::Small),
            _ => Progress::after_posting(Stage::Small, self.probe_flow(link, flow)),
        };
        let begin_all = |(link, &count)| (0..count).map(|flow| begin(link, flow)).collect();
        let mut progress: Vec<Vec<Progress>> = counts.iter().enumerate().map(begin_all).collect();
        let mut last_news = Instant::now();
        while progress.iter().flatten().any(|it| matches!(it, Progress::Awaiting(_))) {
            std::thread::sleep(POLL_PAUSE);
            // Take the time before polling, so that a pause of this process times out no link.
            let now = Instant::now();
            for (link, flow, completion) in self.collect()? {
                if let Some(&Progress::Awaiting(stage)) = progress[link].get(flow) {
                    progress[link][flow] = self.advance(link, flow, stage, completion);
                    last_news = Instant::now();
                }
            }
            if now.duration_since(last_news) > timeout {
                break;
            }
        }
        let sent: Vec<Sent> = progress.into_iter().map(sum_up).collect();
        for (link, sent) in self.links.iter_mut().zip(&sent) {
            let is_first_silent = matches!(sent.error, Some((_, TransferError::Silence)));
            link.unanswered = sent.no_small | sent.no_full | u32::from(is_first_silent);
        }
        Ok(sent)
    }

    fn exchange_datagrams(
        &mut self,
        chosen: &[bool],
        timeout: Duration,
    ) -> Result<LinkErrors, String> {
        let mut errors = vec![None; chosen.len()];
        let mut awaited: Vec<usize> = (0..chosen.len()).filter(|&link| chosen[link]).collect();
        let (start, mut next_send) = (Instant::now(), Duration::ZERO);
        while !awaited.is_empty() && start.elapsed() < timeout {
            if start.elapsed() >= next_send {
                next_send = start.elapsed() + RESEND_AFTER;
                for &link in &awaited {
                    for stage in [Stage::Small, Stage::Full] {
                        if let Progress::Ended(error) = self.begin(link, stage) {
                            errors[link] = error;
                        }
                    }
                }
            }
            std::thread::sleep(POLL_PAUSE);
            for (link, _, Wc { status, .. }) in
                self.collect()?.into_iter().filter(|it| it.2.status != WC_SUCCESS)
            {
                let refusal = TransferError::Refused(self.device.verbs.describe_status(status));
                errors[link].get_or_insert((Stage::Small, refusal));
            }
            awaited.retain(|&it| errors[it].is_none() && self.links[it].arrivals.contains(&None));
        }
        Ok(errors)
    }

    fn begin(&self, index: usize, stage: Stage) -> Progress {
        let link = &self.links[index];
        let Some(peer) = link.peer else { return Progress::Ended(None) };
        let length = if stage == Stage::Small { SMALL_BYTES } else { link.mtu };
        let offset = Private::For(stage).offset(index);
        let bytes = match stage {
            Stage::Read => vec![0; length],
            _ => pattern(link.own.seed, stage, length),
        };
        self.private.write(offset, &bytes);
        let (opcode, place) = match stage {
            Stage::Write => (WR_WRITE, Shared::Written),
            Stage::Read => (WR_READ, Shared::ToRead),
            _ => (WR_SEND, Shared::Written),
        };
        let address = peer.buffer.wrapping_add(place.offset(peer.link as usize) as u64);
        let (id, span) = (self.id(index, Purpose::Exchange), self.private.span(offset, length));
        let Queue { number, key, .. } = peer;
        let target = match &link.handle {
            Some(handle) if self.address.srd.is_some() => {
                let to = Destination { handle, number, qkey: QKEY };
                return Progress::after_posting(
                    stage,
                    srd::post(&link.qp, id, opcode, span, &to, (address, key)),
                );
            }
            Some(handle) => Target::Datagram { handle, number, qkey: QKEY },
            None if opcode == WR_SEND => Target::Peer,
            None => Target::Memory { address, key },
        };
        Progress::after_posting(stage, self.device.send(&link.qp, id, opcode, span, target))
    }

    /// Handles the completion of `stage` on a flow: begins the next stage, or ends the exchange.
    fn advance(&self, index: usize, flow: usize, stage: Stage, completion: Wc) -> Progress {
        let (Wc { status, vendor_err, .. }, access) = (completion, self.links[index].access);
        let error = match (status, stage) {
            (WC_SUCCESS, Stage::Small) if flow > 0 => return Progress::Awaiting(Stage::Full),
            (WC_SUCCESS, _) if flow > 0 => None,
            (WC_SUCCESS, Stage::Small) => return self.begin(index, Stage::Full),
            (WC_SUCCESS, Stage::Full) if access.can_write => {
                return self.begin(index, Stage::Write);
            }
            (WC_SUCCESS, Stage::Full | Stage::Write) if access.can_read => {
                return self.begin(index, Stage::Read);
            }
            (WC_SUCCESS, Stage::Full | Stage::Write) => None,
            (WC_SUCCESS, _) => {
                let link = &self.links[index];
                let read = self.private.read(Private::For(stage).offset(index), link.mtu);
                let is_intact =
                    link.peer.is_some_and(|it| read == pattern(it.seed, stage, link.mtu));
                (!is_intact).then_some(TransferError::WrongBytes)
            }
            (WC_RETRY_EXCEEDED, _) => Some(TransferError::Silence),
            _ => Some(match self.address.srd.and(EfaError::of_vendor_error(vendor_err)) {
                Some(error) => TransferError::Efa(error),
                None => TransferError::Refused(self.device.verbs.describe_status(status)),
            }),
        };
        Progress::Ended(error.map(|error| (stage, error)))
    }

    /// Records the messages that have arrived, and returns the link, flow and completion of each
    /// finished send, write or read.
    pub fn collect(&mut self) -> Result<Vec<(usize, usize, Wc)>, String> {
        let (mut completed, mut completions) = (Vec::new(), [Wc::default(); 16]);
        loop {
            let polled = self.device.poll(&mut completions)?;
            if polled.is_empty() {
                return Ok(completed);
            }
            for completion in polled {
                let [link, flow] = [8, 16].map(|shift| (completion.wr_id >> shift & 0xff) as usize);
                let purposes = [Purpose::FirstReceive, Purpose::SecondReceive, Purpose::Exchange];
                match purposes
                    .into_iter()
                    .find(|&it| self.flow_id(link, flow, it) == completion.wr_id)
                {
                    Some(Purpose::Exchange) => {
                        self.links[link].unanswered &=
                            !(u32::from(completion.status == WC_SUCCESS) << flow);
                        completed.push((link, flow, *completion));
                    }
                    Some(receive) if completion.status == WC_SUCCESS => {
                        self.note_arrival(link, receive as usize, completion.byte_len as usize)?;
                    }
                    _ => {}
                }
            }
        }
    }

    fn note_arrival(&mut self, index: usize, which: usize, length: usize) -> Result<(), String> {
        let header = if self.address.uses_ud() { GRH_BYTES } else { 0 };
        let length = length.min(SLOT_BYTES).saturating_sub(header);
        let bytes = self.private.read(Private::Receive(which).offset(index) + header, length);
        let link = &mut self.links[index];
        let (place, stage, expected) = match length {
            SMALL_BYTES => (0, Stage::Small, SMALL_BYTES),
            _ => (1, Stage::Full, link.mtu),
        };
        let is_intact = link.peer.is_some_and(|it| bytes == pattern(it.seed, stage, expected));
        *link.arrivals[place].get_or_insert(true) &= is_intact;
        if self.address.uses_ud() { self.post_receive(index, which) } else { Ok(()) }
    }

    pub fn inspect(&mut self) -> Result<Vec<Received>, String> {
        let counts = self.count_bursts()?;
        self.collect()?;
        let first_missing = |index: usize| {
            let link = &self.links[index];
            let peer = link.peer?;
            let written = self.shared.read(Shared::Written.offset(index), link.mtu);
            let is_intact = written == pattern(peer.seed, Stage::Write, link.mtu);
            let written = written.iter().any(|&byte| byte != 0).then_some(is_intact);
            let expected = [(Stage::Small, link.arrivals[0]), (Stage::Full, link.arrivals[1])];
            let write = link.access.can_write.then_some((Stage::Write, written));
            expected.into_iter().chain(write).find_map(|(stage, arrival)| match arrival {
                Some(true) => None,
                Some(false) => Some((stage, TransferError::WrongBytes)),
                None => Some((stage, TransferError::Silence)),
            })
        };
        let received = |(index, datagrams): (usize, _)| Received {
            error: first_missing(index),
            datagrams,
            has_unanswered: self.links[index].unanswered != 0,
        };
        Ok(counts.into_iter().enumerate().map(received).collect())
    }
}

impl Progress {
    fn after_posting(stage: Stage, posted: Result<(), Errno>) -> Self {
        match posted {
            Ok(()) => Self::Awaiting(stage),
            Err(errno) => Self::Ended(Some((stage, TransferError::Refused(format!("{errno:?}"))))),
        }
    }
}

/// Sums up the flows of a link. A flow that still awaits a completion has met silence.
fn sum_up(flows: Vec<Progress>) -> Sent {
    let mut sent = Sent::default();
    for (flow, progress) in flows.into_iter().enumerate() {
        let error = match progress {
            Progress::Awaiting(stage) => (stage, TransferError::Silence),
            Progress::Ended(Some(error)) => error,
            Progress::Ended(None) => continue,
        };
        match error {
            (Stage::Small, TransferError::Silence) => sent.no_small |= 1 << flow,
            (Stage::Full, TransferError::Silence) => sent.no_full |= 1 << flow,
            _ => {}
        }
        if flow == 0 || error.1 != TransferError::Silence {
            sent.error.get_or_insert(error);
        }
    }
    sent
}
