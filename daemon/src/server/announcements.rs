//! Starts a cycle when the kernel announces a change of a port, an address or a device.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use rdma_health_probes::network::announcements::{ChangeFilter, Topic};
use tokio::io::Interest;
use tokio::net::UnixDatagram;
use tokio::sync::watch;
use tokio::time::Instant;

use super::worker::Worker;

/// How long to wait before a cycle. The kernel announces one change in several messages, and
/// updates the GID table later still, from a work queue.
const FIRST_CYCLE_DELAY: Duration = Duration::from_millis(200);
/// A second cycle runs after this delay, as firmware or a bond can report a port's new state late.
const SECOND_CYCLE_DELAY: Duration = Duration::from_millis(1200);
/// The time between cycles under a steady flood of announcements, once `BURST` cycles have run.
const FLOOD_INTERVAL: Duration = Duration::from_secs(5);
const BURST: u32 = 20;

/// The indexes of the rails' interfaces, as of the last cycle.
pub type Watched = watch::Receiver<BTreeSet<u32>>;

/// Decides when announcements lead to a cycle: a short delay, and a token bucket against floods.
struct Pacer {
    due: Option<Instant>,
    last_heard: Instant,
    /// When the token bucket will be full again.
    full_at: Instant,
}

impl Pacer {
    const fn new(now: Instant) -> Self {
        Self { due: None, last_heard: now, full_at: now }
    }

    fn no_sooner_than(&self, wanted: Instant) -> Instant {
        let wait = self.full_at.saturating_duration_since(wanted);
        wanted + wait.saturating_sub(FLOOD_INTERVAL * (BURST - 1))
    }

    fn hear(&mut self, now: Instant) {
        let wanted = self.no_sooner_than(now + FIRST_CYCLE_DELAY);
        (self.due, self.last_heard) = (Some(self.due.map_or(wanted, |due| due.min(wanted))), now);
    }

    fn act(&mut self, now: Instant) {
        self.full_at = self.full_at.max(now) + FLOOD_INTERVAL;
        let settled = self.last_heard + SECOND_CYCLE_DELAY;
        self.due = (now < settled).then(|| self.no_sooner_than(settled));
    }
}

struct Subscription {
    topic: Topic,
    /// A netlink socket. Tokio has no type for those, and `UnixDatagram` can await readability.
    socket: UnixDatagram,
}

impl Subscription {
    fn to(topic: Topic) -> io::Result<Self> {
        Ok(Self { socket: UnixDatagram::from_std(topic.subscribe()?.into())?, topic })
    }

    /// Completes at the next announcement about a device or a watched interface.
    async fn next_relevant(&mut self, watched: &Watched) -> io::Result<()> {
        let mut receive = || self.topic.receive(&self.socket, &watched.borrow());
        while !self.socket.async_io(Interest::READABLE, &mut receive).await? {
            // Yields now and then, so that a flood of announcements cannot delay HTTP requests.
            tokio::task::consume_budget().await;
        }
        Ok(())
    }
}

pub struct Listener {
    interfaces: Subscription,
    devices: Subscription,
}

impl Listener {
    /// Must be called before the first cycle, so that a change during that cycle is not missed.
    pub fn open() -> io::Result<Self> {
        let interfaces = Subscription::to(Topic::Interfaces(ChangeFilter::default()))?;
        Ok(Self { interfaces, devices: Subscription::to(Topic::Devices)? })
    }

    async fn follow(mut self, mut watched: Watched, worker: &Worker) -> io::Result<()> {
        // Wait for the first cycle to find the interfaces. The kernel queues messages meanwhile.
        watched.changed().await.map_err(io::Error::other)?;
        let mut pacer = Pacer::new(Instant::now());
        loop {
            let due = tokio::time::sleep_until(pacer.due.unwrap_or_else(Instant::now));
            tokio::select! {
                heard = self.interfaces.next_relevant(&watched) => heard?,
                heard = self.devices.next_relevant(&watched) => heard?,
                () = due, if pacer.due.is_some() => {
                    pacer.act(Instant::now());
                    worker.announce();
                    continue;
                }
            }
            pacer.hear(Instant::now());
        }
    }
}

/// A failure is only logged, because the regular cycles find every change too, only later.
pub async fn follow(listener: io::Result<Listener>, watched: Watched, worker: Worker) {
    if let Err(error) = async { listener?.follow(watched, &worker).await }.await {
        log::warn!(
            "cannot receive the kernel's announcements, so changes show only at the next cycle: {error}"
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns when cycles start, given when announcements arrive. Both are in milliseconds.
    fn cycles(announcements: impl IntoIterator<Item = u64>) -> Vec<u128> {
        let start = Instant::now();
        let (mut pacer, mut started) = (Pacer::new(start), Vec::new());
        let times = announcements.into_iter().map(|it| Some(start + Duration::from_millis(it)));
        for heard in times.chain([None]) {
            while let Some(due) = pacer.due.filter(|&due| heard.is_none_or(|heard| due <= heard)) {
                pacer.act(due);
                started.push((due - start).as_millis());
            }
            heard.into_iter().for_each(|heard| pacer.hear(heard));
        }
        started
    }

    #[test]
    fn one_change_gets_a_cycle_and_a_second_look() {
        assert_eq!(cycles([]), [0; 0]);
        assert_eq!(cycles([0, 5, 10]), [200, 1210]);
    }

    #[test]
    fn a_second_change_does_not_wait_for_the_second_look() {
        assert_eq!(cycles([0, 300]), [200, 500, 1500]);
    }

    #[test]
    fn a_storm_is_held_to_a_steady_pace_and_its_end_is_seen() {
        const HOUR: u64 = 3_600_000;
        let started = cycles((0..=HOUR).step_by(50));
        assert!((720..=720 + BURST as usize + 2).contains(&started.len()), "{}", started.len());
        assert!(started.windows(2).all(|pair| (200..=5000).contains(&(pair[1] - pair[0]))));
        assert!(started.last() >= Some(&u128::from(HOUR + 1200)));
    }

    #[test]
    fn a_change_soon_after_a_storm_is_prompt_again() {
        assert!(cycles((0..60_000).step_by(50).chain([80_000])).ends_with(&[80_200, 81_200]));
    }
}
