//! Connection budgets. Each kind of client has a pool of its own, and a full pool makes room at
//! the cost of the peer that holds the most of it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

/// For the TLS handshake and the first request's header.
pub const FIRST_REQUEST_WITHIN: Duration = Duration::from_secs(10);
/// For reading an answer and sending the next request. Above a scrape interval of two minutes.
pub const NEXT_REQUEST_WITHIN: Duration = Duration::from_secs(150);
/// A peer's connection that has been quiet for this long gives way to the same peer's new one.
const QUIET: Duration = Duration::from_secs(1);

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
    seats: Mutex<BTreeMap<Peer, Vec<Arc<Seat>>>>,
}

struct Seat {
    /// `None` while a request is being answered.
    quiet: Mutex<Option<Quiet>>,
    evicted: Notify,
}

#[derive(Clone, Copy)]
struct Quiet {
    since: Instant,
    allowed: Duration,
}

impl Quiet {
    fn from_now(allowed: Duration) -> Self {
        Self { since: Instant::now(), allowed }
    }
}

/// One connection's place in a pool.
pub struct Ticket {
    pool: Arc<Pool>,
    seat: Arc<Seat>,
    pub peer: Peer,
}

impl Pool {
    pub fn new(size: usize) -> Arc<Self> {
        Arc::new(Self { size, seats: Mutex::default() })
    }

    pub fn admit(self: &Arc<Self>, peer: Peer) -> Option<Ticket> {
        let mut seats = self.seats.lock();
        if seats.values().map(Vec::len).sum::<usize>() >= self.size {
            let own = seats.get(&peer).map_or(0, Vec::len);
            let most = seats.values_mut().max_by_key(|held| held.len())?;
            let quiet = |(index, seat): (_, &Arc<Seat>)| Some(((*seat.quiet.lock())?.since, index));
            let (since, quietest) = most.iter().enumerate().filter_map(quiet).min()?;
            if most.len() <= own + 1 && since.elapsed() < QUIET {
                return None;
            }
            most.swap_remove(quietest).evicted.notify_one();
        }
        let quiet = Some(Quiet::from_now(FIRST_REQUEST_WITHIN));
        let seat = Arc::new(Seat { quiet: quiet.into(), evicted: Notify::new() });
        seats.entry(peer).or_default().push(seat.clone());
        Some(Ticket { pool: self.clone(), seat, peer })
    }
}

impl Ticket {
    /// The time that an answer takes is not held against the client.
    pub async fn answering<T>(&self, answer: impl Future<Output = T>) -> T {
        *self.seat.quiet.lock() = None;
        let answer = answer.await;
        *self.seat.quiet.lock() = Some(Quiet::from_now(NEXT_REQUEST_WITHIN));
        answer
    }

    /// Completes when the connection has been quiet for too long, or has to make room.
    pub async fn expired(&self) {
        loop {
            let quiet = self.seat.quiet.lock().unwrap_or(Quiet::from_now(NEXT_REQUEST_WITHIN));
            let deadline = quiet.since + quiet.allowed;
            if deadline <= Instant::now()
                || tokio::time::timeout_at(deadline, self.seat.evicted.notified()).await.is_ok()
            {
                return;
            }
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut seats = self.pool.seats.lock();
        if let Some(held) = seats.get_mut(&self.peer) {
            held.retain(|seat| !Arc::ptr_eq(seat, &self.seat));
            if held.is_empty() {
                seats.remove(&self.peer);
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

    async fn has_expired(ticket: &Ticket) -> bool {
        timeout(Duration::ZERO, ticket.expired()).await.is_ok()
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
        assert!(pool.seats.lock().is_empty());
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
        advance(QUIET).await;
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
