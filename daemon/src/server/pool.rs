//! Limits the number of connections. Each kind of client has its own pool, and a full pool makes
//! room by closing an idle connection of the peer that has the most.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

/// The time allowed for the TLS handshake and the first request's header.
pub const FIRST_REQUEST_WITHIN: Duration = Duration::from_secs(10);
/// The time allowed to read an answer and send the next request. It exceeds a scrape interval of
/// two minutes, so that Prometheus can keep its connection.
pub const NEXT_REQUEST_WITHIN: Duration = Duration::from_secs(150);
/// A connection that has been idle this long may be evicted even for a new one from the same peer.
const MIN_IDLE_TO_EVICT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    Tcp(IpAddr),
    Socket { uid: u32 },
}

impl Peer {
    pub const ROOT: Self = Self::Socket { uid: 0 };
}

pub struct Pool {
    size: usize,
    slots: Mutex<BTreeMap<Peer, Vec<Arc<Slot>>>>,
}

struct Slot {
    /// Since when the connection is idle, or `None` while a request is being answered.
    idle: Mutex<Option<Idle>>,
    evicted: Notify,
}

#[derive(Clone, Copy)]
struct Idle {
    since: Instant,
    allowed: Duration,
}

impl Idle {
    fn from_now(allowed: Duration) -> Self {
        Self { since: Instant::now(), allowed }
    }
}

/// One connection's place in a pool.
pub struct Admission {
    pool: Arc<Pool>,
    slot: Arc<Slot>,
    pub peer: Peer,
}

impl Pool {
    pub fn new(size: usize) -> Arc<Self> {
        Arc::new(Self { size, slots: Mutex::default() })
    }

    pub fn admit(self: &Arc<Self>, peer: Peer) -> Option<Admission> {
        let mut slots = self.slots.lock();
        if slots.values().map(Vec::len).sum::<usize>() >= self.size {
            let own = slots.get(&peer).map_or(0, Vec::len);
            let most = slots.values_mut().max_by_key(|held| held.len())?;
            let idle = |(index, slot): (_, &Arc<Slot>)| Some(((*slot.idle.lock())?.since, index));
            let (since, idlest) = most.iter().enumerate().filter_map(idle).min()?;
            if most.len() <= own + 1 && since.elapsed() < MIN_IDLE_TO_EVICT {
                return None;
            }
            most.swap_remove(idlest).evicted.notify_one();
        }
        let idle = Some(Idle::from_now(FIRST_REQUEST_WITHIN));
        let slot = Arc::new(Slot { idle: idle.into(), evicted: Notify::new() });
        slots.entry(peer).or_default().push(slot.clone());
        Some(Admission { pool: self.clone(), slot, peer })
    }
}

impl Admission {
    /// Suspends the idle timeout while the server works on `answer`.
    pub async fn answering<T>(&self, answer: impl Future<Output = T>) -> T {
        *self.slot.idle.lock() = None;
        let answer = answer.await;
        *self.slot.idle.lock() = Some(Idle::from_now(NEXT_REQUEST_WITHIN));
        answer
    }

    /// Completes when the connection has been idle for too long, or is evicted from the pool.
    pub async fn expired(&self) {
        loop {
            let idle = self.slot.idle.lock().unwrap_or(Idle::from_now(NEXT_REQUEST_WITHIN));
            let deadline = idle.since + idle.allowed;
            if deadline <= Instant::now()
                || tokio::time::timeout_at(deadline, self.slot.evicted.notified()).await.is_ok()
            {
                return;
            }
        }
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        let mut slots = self.pool.slots.lock();
        if let Some(held) = slots.get_mut(&self.peer) {
            held.retain(|slot| !Arc::ptr_eq(slot, &self.slot));
            if held.is_empty() {
                slots.remove(&self.peer);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{advance, sleep, timeout};

    use super::*;

    const ALICE: Peer = Peer::Socket { uid: 1000 };
    const BOB: Peer = Peer::Socket { uid: 1001 };

    async fn has_expired(admission: &Admission) -> bool {
        timeout(Duration::ZERO, admission.expired()).await.is_ok()
    }

    #[tokio::test(start_paused = true)]
    async fn a_peer_that_fills_the_pool_is_refused_and_gives_way_to_others() {
        let pool = Pool::new(4);
        let first = pool.admit(ALICE).unwrap();
        advance(Duration::from_millis(1)).await;
        let later = [(); 3].map(|()| pool.admit(ALICE).unwrap());
        assert!(pool.admit(ALICE).is_none());

        let bobs = pool.admit(BOB).unwrap();
        assert!(has_expired(&first).await && !has_expired(&later[0]).await);
        assert!(pool.admit(ALICE).is_none());
        drop((first, later, bobs));
        assert!(pool.slots.lock().is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn a_quiet_connection_gives_way_and_one_that_awaits_its_answer_does_not() {
        let pool = Pool::new(1);
        let waiting = pool.admit(ALICE).unwrap();
        let meanwhile = async {
            sleep(NEXT_REQUEST_WITHIN * 2).await;
            assert!(pool.admit(BOB).is_none() && !has_expired(&waiting).await);
        };
        waiting.answering(meanwhile).await;
        advance(MIN_IDLE_TO_EVICT).await;
        assert!(pool.admit(ALICE).is_some() && has_expired(&waiting).await);
    }

    #[tokio::test(start_paused = true)]
    async fn silence_ends_a_connection_sooner_before_its_first_request() {
        let (pool, start) = (Pool::new(2), Instant::now());
        let [silent, scraper] = [(); 2].map(|()| pool.admit(ALICE).unwrap());
        scraper.answering(async {}).await;
        silent.expired().await;
        assert_eq!(start.elapsed(), FIRST_REQUEST_WITHIN);
        scraper.expired().await;
        assert_eq!(start.elapsed(), NEXT_REQUEST_WITHIN);
    }
}
