//! Measures a link's latency and bandwidth, and how much CPU time the host has free for that.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::Outcome;
use super::abi::{WC_SUCCESS, WR_READ, WR_WRITE, Wc};
use super::device::{SEND_DEPTH, Target};
use super::exchange::Purpose;
use super::memory::BULK_BYTES;
use super::port::Port;

/// Batches of writes start small, to spare a slow link, and grow until one takes this long.
const BATCH: Duration = Duration::from_millis(150);
/// A batch is given up after this long.
const MAX_BATCH: Duration = Duration::from_secs(3);
const LATENCY_TIME: Duration = Duration::from_millis(20);
const GAUGE_TIME: Duration = Duration::from_millis(80);
const GAUGE_SAMPLES: usize = 6;

struct Batch {
    completed: u64,
    took: Duration,
}

impl Port {
    pub fn measure(&self, link: usize) -> Result<Outcome, String> {
        let latency_seconds = self.latency(link)?;
        let mut count = 1;
        loop {
            let Batch { completed, took } = self.batch(link, WR_WRITE, BULK_BYTES, count)?;
            // A single message is not enough, since one pause of either host could have delayed it.
            if (took >= BATCH && count > 1) || completed < count {
                let bits = (completed * BULK_BYTES as u64 * 8) as f32;
                let gbps = bits / took.as_secs_f32().max(f32::EPSILON) / 1e9;
                return Ok(Outcome::Measured { latency_seconds, gbps });
            }
            let growth = 1.5 * BATCH.div_duration_f32(took);
            count = (count as f32 * growth.clamp(2.0, 16.0)) as u64;
        }
    }

    /// Measures the latency as half the median round trip of a small read.
    fn latency(&self, link: usize) -> Result<Option<f32>, String> {
        let (start, mut trips) = (Instant::now(), Vec::new());
        while trips.len() < 3 || (trips.len() < 1000 && start.elapsed() < LATENCY_TIME) {
            match self.batch(link, WR_READ, 8, 1)? {
                Batch { completed: 0, .. } => return Ok(None),
                Batch { took, .. } => trips.push(took),
            }
        }
        trips.sort_unstable();
        Ok(Some(trips[trips.len() / 2].as_secs_f32() / 2.0))
    }

    /// Posts `count` requests and times them. The batch ends early if a request fails.
    fn batch(&self, index: usize, opcode: u32, length: usize, count: u64) -> Result<Batch, String> {
        let link = self.links.get(index).filter(|_| self.address.is_reliable);
        let connected = link.and_then(|link| Some((&link.qp, link.peer?)));
        let (qp, peer) = connected.ok_or("it was told to measure a link that is not connected")?;
        let id = self.id(index, Purpose::Measure);
        let (start, mut completions) = (Instant::now(), [Wc::default(); 16]);
        let (mut posted, mut completed, mut is_working) = (0, 0, true);
        while is_working && completed < count && start.elapsed() < MAX_BATCH {
            while is_working && posted < count.min(completed + u64::from(SEND_DEPTH)) {
                let target = Target::Memory { address: peer.buffer, key: peer.key };
                let span = self.private.span(0, length);
                is_working = self.device.send(qp, id, opcode, span, target).is_ok();
                posted += 1;
            }
            for completion in self.device.poll(&mut completions)?.iter().filter(|it| it.wr_id == id)
            {
                is_working &= completion.status == WC_SUCCESS;
                completed += u64::from(is_working);
            }
        }
        Ok(Batch { completed, took: start.elapsed() })
    }
}

/// The share of a core that a spinning thread gets. The best of several samples is taken, so that a
/// short burst of some daemon does not make the host look busy.
pub fn cpu_share() -> f32 {
    (0..GAUGE_SAMPLES).map(|_| cpu_share_now()).fold(0.0, f32::max)
}

fn cpu_share_now() -> f32 {
    let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let (start, before) = (Instant::now(), used());
    while start.elapsed() < GAUGE_TIME {
        std::hint::spin_loop();
    }
    used().saturating_sub(before).div_duration_f32(start.elapsed())
}
