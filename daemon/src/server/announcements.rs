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

/// One change is announced in several messages, and the GID table follows from a work queue.
const SETTLING: Duration = Duration::from_millis(200);
/// A port's state can lag further, behind firmware or a bond, so a second cycle follows.
const SECOND_LOOK: Duration = Duration::from_millis(1200);
/// In a storm, cycles are this far apart once the burst is spent.
const STORM_GAP: Duration = Duration::from_secs(5);
const BURST: u32 = 20;

/// The indexes of the rails' interfaces, as of the last cycle.
pub type Watched = watch::Receiver<BTreeSet<u32>>;

/// When announcements are acted on. It has no timer running while there are none.
struct Pace {
    due: Option<Instant>,
    last_heard: Instant,
    /// When the whole burst will be available again.
    rested_at: Instant,
}

impl Pace {
    const fn new(now: Instant) -> Self {
        Self { due: None, last_heard: now, rested_at: now }
    }

    fn no_sooner_than(&self, wanted: Instant) -> Instant {
        let wait = self.rested_at.saturating_duration_since(wanted);
        wanted + wait.saturating_sub(STORM_GAP * (BURST - 1))
    }

    fn hear(&mut self, now: Instant) {
        let wanted = self.no_sooner_than(now + SETTLING);
        (self.due, self.last_heard) = (Some(self.due.map_or(wanted, |due| due.min(wanted))), now);
    }

    fn act(&mut self, now: Instant) {
        self.rested_at = self.rested_at.max(now) + STORM_GAP;
        let settled = self.last_heard + SECOND_LOOK;
        self.due = (now < settled).then(|| self.no_sooner_than(settled));
    }
}

struct Subscription {
    topic: Topic,
    /// Tokio has no type for netlink, and this one only waits for it.
    socket: UnixDatagram,
}

impl Subscription {
    fn to(topic: Topic) -> io::Result<Self> {
        Ok(Self { socket: UnixDatagram::from_std(topic.subscribe()?.into())?, topic })
    }

    /// Completes at the next announcement that matters.
    async fn news(&mut self, watched: &Watched) -> io::Result<()> {
        let mut receive = || self.topic.receive(&self.socket, &watched.borrow());
        while !self.socket.async_io(Interest::READABLE, &mut receive).await? {
            // A flood must not keep requests waiting.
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
    /// Call it before the first cycle, so that no change falls between the two.
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            interfaces: Subscription::to(Topic::Interfaces(ChangeFilter::default()))?,
            devices: Subscription::to(Topic::Devices)?,
        })
    }

    async fn follow(mut self, mut watched: Watched, worker: &Worker) -> io::Result<()> {
        // Announcements wait in the kernel until the first cycle has told which of them matter.
        watched.changed().await.map_err(io::Error::other)?;
        let mut pace = Pace::new(Instant::now());
        loop {
            let due = async {
                match pace.due {
                    Some(due) => tokio::time::sleep_until(due).await,
                    None => std::future::pending().await,
                }
            };
            let heard = tokio::select! {
                heard = self.interfaces.news(&watched) => Some(heard),
                heard = self.devices.news(&watched) => Some(heard),
                () = due => None,
            };
            if heard.transpose()?.is_some() {
                pace.hear(Instant::now());
            } else {
                pace.act(Instant::now());
                worker.announce();
            }
        }
    }
}

/// Without announcements the daemon is slower and no less right, so a failure is only logged.
pub async fn follow(listener: io::Result<Listener>, watched: Watched, worker: Worker) {
    if let Err(error) = async { listener?.follow(watched, &worker).await }.await {
        log::warn!(
            "cannot hear the kernel's announcements, so a change waits for the cycle: {error}"
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The milliseconds at which cycles start, for announcements at these.
    fn cycles(announcements: impl IntoIterator<Item = u64>) -> Vec<u128> {
        let start = Instant::now();
        let (mut pace, mut started) = (Pace::new(start), Vec::new());
        let times = announcements.into_iter().map(|it| Some(start + Duration::from_millis(it)));
        for heard in times.chain([None]) {
            while let Some(due) = pace.due.filter(|&due| heard.is_none_or(|heard| due <= heard)) {
                pace.act(due);
                started.push((due - start).as_millis());
            }
            heard.into_iter().for_each(|heard| pace.hear(heard));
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
