//! Measures a link's latency and bandwidth, and how much CPU time the host has free for that.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::abi::{ACCESS_REMOTE, WC_SUCCESS, WR_READ, WR_WRITE, Wc};
use super::device::{Device, SEND_DEPTH, Target, failed};
use super::exchange::Purpose;
use super::memory::Region;
use super::port::Port;
use super::{BulkBuffer, Outcome, Setup, placement};
use crate::verbs::abi::ACCESS_LOCAL_WRITE;
use crate::verbs::library::Qp;

/// How many flows of a link carry data at once. One QP fills neither a bond nor the fastest cards.
pub const MEASURED_FLOWS: u8 = 8;
/// A slow link gets messages of `ib_write_bw`'s size.
const MIN_MESSAGE_BYTES: u64 = 64 << 10;
/// At 800 Gb/s, a thread has 10 µs to post such a message and to poll its completion. So each
/// message asks for a completion, as in perftest above 8 KiB (MSG_SIZE_CQ_MOD_LIMIT).
const MAX_MESSAGE_BYTES: u64 = 1 << 20;
/// Messages grow only once a batch has this many.
const MESSAGES_IN_BATCH: u64 = 1024;
/// Batches of writes start small, to spare a slow link, and grow until one takes this long.
const BATCH: Duration = Duration::from_millis(150);
/// A batch posts nothing more after this long, and waits as long again for what is under way.
const MAX_POSTING: Duration = Duration::from_millis(1500);
const LATENCY_TIME: Duration = Duration::from_millis(20);
const GAUGE_TIME: Duration = Duration::from_millis(80);
const GAUGE_SAMPLES: usize = 12;
const FREE_CORE_SHARE: f32 = 0.95;

/// What a port needs only to measure its links.
pub struct Meter {
    is_away_from_card: bool,
    is_strictly_ordered: bool,
    /// The source and the target of every measurement. Nobody looks at its bytes.
    buffer: Option<Region>,
}

impl Meter {
    /// Moves the worker to its card. This comes before the device is opened, so that the queues
    /// are in the memory next to the card too.
    pub fn new(setup: &Setup) -> Self {
        let is_away_from_card = setup.numa_node.is_some_and(|node| !placement::move_to(node));
        Self { is_away_from_card, is_strictly_ordered: setup.is_strictly_ordered, buffer: None }
    }
}

/// The QPs of one link, and the two buffers between which they carry data.
struct Stream<'a> {
    device: &'a Device,
    /// Each QP, with the id of its requests.
    qps: Vec<(&'a Qp, u64)>,
    own: &'a Region,
    peer: BulkBuffer,
}

#[derive(Clone, Copy)]
struct Batch {
    bytes: u64,
    took: Duration,
    is_complete: bool,
}

impl Batch {
    fn gbps(self) -> f32 {
        (self.bytes * 8) as f32 / self.took.as_secs_f32().max(f32::EPSILON) / 1e9
    }
}

impl Port {
    /// Registers the buffer for measurements, unless that has been done. A failure leaves the port
    /// fit for other tasks.
    pub fn register_bulk(&mut self) -> Outcome {
        let Meter { is_away_from_card, is_strictly_ordered, .. } = self.meter;
        let register = if is_strictly_ordered { Region::new } else { Region::relaxed };
        let (length, access) = (MAX_MESSAGE_BYTES as usize, ACCESS_LOCAL_WRITE | ACCESS_REMOTE);
        let region = match self.meter.buffer.take() {
            Some(region) => Ok(region),
            None => register(&self.device.verbs, &self.device.pd, length, access),
        };
        let buffer = region.map_err(failed("registering 1 MiB")).map(|region| {
            let region = self.meter.buffer.insert(region);
            BulkBuffer { address: region.address(), key: region.remote_key }
        });
        Outcome::Bulk { buffer, is_away_from_card }
    }

    pub fn measure(&self, link: usize, flows: u8, peer: BulkBuffer) -> Result<Outcome, String> {
        let open = self.links.get(link).filter(|it| self.address.is_reliable && it.peer.is_some());
        let open = open.ok_or("it was told to measure a link that is not connected")?;
        let qp = |flow| Some((open.qps().nth(flow)?, self.flow_id(link, flow, Purpose::Measure)));
        let flows = open.data_flows().take(flows.clamp(1, MEASURED_FLOWS).into());
        let qps = flows.filter_map(qp).collect();
        let own = self.meter.buffer.as_ref().ok_or("it was told to measure without a buffer")?;
        let stream = Stream { device: &self.device, qps, own, peer };
        let latency_seconds = stream.latency()?;
        let gbps = bandwidth(|length, count| stream.batch(WR_WRITE, length, count))?;
        Ok(Outcome::Measured { latency_seconds, gbps })
    }
}

/// Has `write` time ever larger batches, given as the length and the number of their messages.
fn bandwidth(mut write: impl FnMut(u64, u64) -> Result<Batch, String>) -> Result<f32, String> {
    let (mut bytes, mut best) = (MIN_MESSAGE_BYTES, 0.0_f32);
    loop {
        let length = (bytes / MESSAGES_IN_BATCH).clamp(MIN_MESSAGE_BYTES, MAX_MESSAGE_BYTES);
        let length = 1 << length.ilog2();
        let count = bytes.div_ceil(length);
        let mut batch = write(length, count)?;
        // One pause of a host, or one ACK timeout, outweighs all else in a batch. A fall from the
        // speed of the smaller batches is therefore believed only if it comes again.
        if batch.is_complete && batch.took >= BATCH && batch.gbps() < best / 2.0 {
            batch = write(length, count)?;
        }
        // A single message is not enough, since there is no earlier batch to compare it with.
        if (batch.took >= BATCH && count > 1) || !batch.is_complete {
            return Ok(batch.gbps());
        }
        best = best.max(batch.gbps());
        let growth = 1.5 * BATCH.div_duration_f32(batch.took);
        bytes = (bytes as f32 * growth.clamp(2.0, 16.0)) as u64;
    }
}

impl Stream<'_> {
    /// Measures the latency as half the median round trip of a small read.
    fn latency(&self) -> Result<Option<f32>, String> {
        let (start, mut trips) = (Instant::now(), Vec::new());
        while trips.len() < 3 || (trips.len() < 1000 && start.elapsed() < LATENCY_TIME) {
            match self.batch(WR_READ, 8, 1)? {
                Batch { is_complete: false, .. } => return Ok(None),
                Batch { took, .. } => trips.push(took),
            }
        }
        trips.sort_unstable();
        Ok(Some(trips[trips.len() / 2].as_secs_f32() / 2.0))
    }

    /// Posts `count` requests and times them. Each goes to the QP with the fewest under way, so a
    /// path that other links share holds back no other. Posting ends early if a request fails.
    fn batch(&self, opcode: u32, length: u64, count: u64) -> Result<Batch, String> {
        let (mut loads, mut completions) = (vec![0_u32; self.qps.len()], [Wc::default(); 16]);
        let (mut posted, mut ended, mut completed, mut is_posting) = (0, 0, 0, true);
        let start = Instant::now();
        while (is_posting || ended < posted) && start.elapsed() < 2 * MAX_POSTING {
            while is_posting && posted < ended + u64::from(SEND_DEPTH) {
                let idlest = loads.iter_mut().zip(&self.qps).min_by_key(|(load, _)| **load);
                let (load, &(qp, id)) = idlest.ok_or("it was told to measure without a QP")?;
                let target = Target::Memory { address: self.peer.address, key: self.peer.key };
                let span = self.own.span(0, length as usize);
                let is_posted = self.device.send(qp, id, opcode, span, target).is_ok();
                (*load, posted) = (*load + u32::from(is_posted), posted + u64::from(is_posted));
                is_posting = is_posted && posted < count;
            }
            for completion in self.device.poll(&mut completions)? {
                let qp = self.qps.iter().position(|&(_, id)| id == completion.wr_id);
                if let Some(qp) = qp.filter(|&qp| loads[qp] > 0) {
                    (loads[qp], ended) = (loads[qp] - 1, ended + 1);
                    completed += u64::from(completion.status == WC_SUCCESS);
                }
            }
            is_posting &= completed == ended && start.elapsed() < MAX_POSTING;
        }
        let (bytes, is_complete) = (completed * length, completed == count);
        Ok(Batch { bytes, took: start.elapsed(), is_complete })
    }
}

/// The share of a core that a spinning thread gets. The best of several samples is taken, so that
/// neither a daemon's short burst nor the work of our own rank makes the host look busy.
pub fn cpu_share() -> f32 {
    let mut best = 0.0_f32;
    for _ in 0..GAUGE_SAMPLES {
        best = best.max(cpu_share_now());
        if best >= FREE_CORE_SHARE {
            break;
        }
    }
    best
}

fn cpu_share_now() -> f32 {
    let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let (start, before) = (Instant::now(), used());
    while start.elapsed() < GAUGE_TIME {
        std::hint::spin_loop();
    }
    used().saturating_sub(before).div_duration_f32(start.elapsed())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Measures a link of `gbps` from a thread that needs 2 µs for each message. The batch with the
    /// number `stalled` waits for an ACK timeout. Returns the result's share of `gbps`, and the time.
    fn simulate(gbps: f64, stalled: Option<u32>) -> (f64, Duration) {
        let (mut number, mut total) = (0, Duration::ZERO);
        let write = |length: u64, count: u64| {
            let each = ((length * 8) as f64 / gbps / 1e9).max(2e-6);
            let pause = if stalled == Some(number) { 0.54 } else { 10e-6 };
            let took = Duration::from_secs_f64(each * count as f64 + pause);
            (number, total) = (number + 1, total + took);
            Ok(Batch { bytes: length * count, took, is_complete: true })
        };
        (f64::from(bandwidth(write).unwrap()) / gbps, total)
    }

    #[test]
    fn slow_and_fast_links_are_filled_within_half_a_second() {
        for gbps in [0.02, 0.25, 10.0, 100.0, 400.0, 800.0, 1600.0] {
            let (share, took) = simulate(gbps, None);
            assert!(share > 0.99 && took < Duration::from_millis(500), "{gbps}: {share} {took:?}");
        }
    }

    #[test]
    fn one_stall_does_not_make_a_link_slow() {
        for stalled in 0..8 {
            assert!(simulate(400.0, Some(stalled)).0 > 0.99, "batch {stalled}");
        }
    }
}
