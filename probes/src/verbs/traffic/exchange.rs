//! Sends two messages, an RDMA write and an RDMA read on each link, and checks what has arrived.

use std::time::{Duration, Instant};

use super::abi::{GRH_BYTES, WC_RETRY_EXCEEDED, WC_SUCCESS, WR_READ, WR_SEND, WR_WRITE, Wc};
use super::device::{Target, failed};
use super::memory::{Private, SLOT_BYTES, Shared, pattern};
use super::port::{Port, QKEY};
use super::{Queue, SMALL_BYTES, Stage, StageError, TransferError};

/// Datagrams are not acknowledged, so ours are sent again until the peer's have arrived.
const RESEND_AFTER: Duration = Duration::from_millis(200);
const POLL_PAUSE: Duration = Duration::from_micros(500);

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
    Awaiting(Stage, Instant),
    Ended(Option<StageError>),
}

impl Port {
    pub fn id(&self, link: usize, purpose: Purpose) -> u64 {
        u64::from(self.generation) << 32 | (link as u64) << 8 | purpose as u64
    }

    pub fn post_receive(&self, link: usize, which: usize) -> Result<(), String> {
        let id = self.id(link, [Purpose::FirstReceive, Purpose::SecondReceive][which]);
        let span = self.private.span(Private::Receive(which).offset(link), SLOT_BYTES);
        self.device.receive(&self.links[link].qp, id, span).map_err(failed("posting a receive"))
    }

    pub fn exchange(&mut self, chosen: &[bool], timeout: Duration) -> Result<LinkErrors, String> {
        let is_chosen =
            |link: usize| chosen.get(link) == Some(&true) && self.links[link].peer.is_some();
        let chosen: Vec<bool> = (0..self.links.len()).map(is_chosen).collect();
        if !self.address.is_reliable {
            return self.exchange_datagrams(&chosen, timeout);
        }
        let begin = |(link, &is_chosen)| match is_chosen {
            true => self.begin(link, Stage::Small),
            false => Progress::Ended(None),
        };
        let mut progress: Vec<Progress> = chosen.iter().enumerate().map(begin).collect();
        while progress.iter().any(|it| matches!(it, Progress::Awaiting(..))) {
            std::thread::sleep(POLL_PAUSE);
            // Take the time before polling, so that a pause of this process times out no link.
            let now = Instant::now();
            for (link, status) in self.collect()? {
                if let Progress::Awaiting(stage, _) = progress[link] {
                    progress[link] = self.advance(link, stage, status);
                }
            }
            for link in &mut progress {
                if let Progress::Awaiting(stage, since) = *link
                    && now.duration_since(since) > timeout
                {
                    *link = Progress::Ended(Some((stage, TransferError::Silence)));
                }
            }
        }
        let error = |link| if let Progress::Ended(error) = link { error } else { None };
        Ok(progress.into_iter().map(error).collect())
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
            for (link, status) in self.collect()?.into_iter().filter(|it| it.1 != WC_SUCCESS) {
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
        let (opcode, target) = match (stage, &link.handle) {
            (Stage::Write, _) => (WR_WRITE, memory_of(peer, Shared::Written)),
            (Stage::Read, _) => (WR_READ, memory_of(peer, Shared::ToRead)),
            (_, None) => (WR_SEND, Target::Peer),
            (_, Some(handle)) => {
                (WR_SEND, Target::Datagram { handle, number: peer.number, qkey: QKEY })
            }
        };
        let (id, span) = (self.id(index, Purpose::Exchange), self.private.span(offset, length));
        match self.device.send(&link.qp, id, opcode, span, target) {
            Ok(()) => Progress::Awaiting(stage, Instant::now()),
            Err(errno) => {
                Progress::Ended(Some((stage, TransferError::Refused(format!("{errno:?}")))))
            }
        }
    }

    /// Handles the completion of `stage` on a link: begins the next stage, or ends the exchange.
    fn advance(&self, index: usize, stage: Stage, status: u32) -> Progress {
        let error = match (status, stage) {
            (WC_SUCCESS, Stage::Small) => return self.begin(index, Stage::Full),
            (WC_SUCCESS, Stage::Full) => return self.begin(index, Stage::Write),
            (WC_SUCCESS, Stage::Write) => return self.begin(index, Stage::Read),
            (WC_SUCCESS, _) => {
                let link = &self.links[index];
                let read = self.private.read(Private::For(stage).offset(index), link.mtu);
                let is_intact =
                    link.peer.is_some_and(|it| read == pattern(it.seed, stage, link.mtu));
                (!is_intact).then_some(TransferError::WrongBytes)
            }
            (WC_RETRY_EXCEEDED, _) => Some(TransferError::Silence),
            _ => Some(TransferError::Refused(self.device.verbs.describe_status(status))),
        };
        Progress::Ended(error.map(|error| (stage, error)))
    }

    /// Records the messages that have arrived, and returns the link and status of each completed
    /// send, write or read.
    fn collect(&mut self) -> Result<Vec<(usize, u32)>, String> {
        let (mut completed, mut completions) = (Vec::new(), [Wc::default(); 16]);
        loop {
            let polled = self.device.poll(&mut completions)?;
            if polled.is_empty() {
                return Ok(completed);
            }
            for completion in polled {
                let link = (completion.wr_id >> 8 & 0xff) as usize;
                let purposes = [Purpose::FirstReceive, Purpose::SecondReceive, Purpose::Exchange];
                match purposes.into_iter().find(|&it| self.id(link, it) == completion.wr_id) {
                    Some(Purpose::Exchange) => completed.push((link, completion.status)),
                    Some(receive) if completion.status == WC_SUCCESS => {
                        self.note_arrival(link, receive as usize, completion.byte_len as usize)?;
                    }
                    _ => {}
                }
            }
        }
    }

    fn note_arrival(&mut self, index: usize, which: usize, length: usize) -> Result<(), String> {
        let header = if self.address.is_reliable { 0 } else { GRH_BYTES };
        let length = length.min(SLOT_BYTES).saturating_sub(header);
        let bytes = self.private.read(Private::Receive(which).offset(index) + header, length);
        let link = &mut self.links[index];
        let (place, stage, expected) = match length {
            SMALL_BYTES => (0, Stage::Small, SMALL_BYTES),
            _ => (1, Stage::Full, link.mtu),
        };
        let is_intact = link.peer.is_some_and(|it| bytes == pattern(it.seed, stage, expected));
        *link.arrivals[place].get_or_insert(true) &= is_intact;
        if self.address.is_reliable { Ok(()) } else { self.post_receive(index, which) }
    }

    pub fn inspect(&mut self) -> Result<LinkErrors, String> {
        self.collect()?;
        let first_missing = |index: usize| {
            let link = &self.links[index];
            let peer = link.peer?;
            let written = self.shared.read(Shared::Written.offset(index), link.mtu);
            let is_intact = written == pattern(peer.seed, Stage::Write, link.mtu);
            let written = written.iter().any(|&byte| byte != 0).then_some(is_intact);
            let expected = [(Stage::Small, link.arrivals[0]), (Stage::Full, link.arrivals[1])];
            let write = self.address.is_reliable.then_some((Stage::Write, written));
            expected.into_iter().chain(write).find_map(|(stage, arrival)| match arrival {
                Some(true) => None,
                Some(false) => Some((stage, TransferError::WrongBytes)),
                None => Some((stage, TransferError::Silence)),
            })
        };
        Ok((0..self.links.len()).map(first_missing).collect())
    }
}

const fn memory_of(peer: Queue, place: Shared) -> Target<'static> {
    let address = peer.buffer.wrapping_add(place.offset(peer.link as usize) as u64);
    Target::Memory { address, key: peer.key }
}
