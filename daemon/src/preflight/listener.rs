//! Rank 0's port: it admits the run's ranks, and serves more of them than it has descriptors.
//!
//! A rank keeps its connection while there is a descriptor to spare. The others call, are answered
//! at once, and call again. Rank 0 itself connects to ranks that do not come, as behind its firewall.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream, lookup_host};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use super::coordinator::{Arrival, Hub};
use super::run_key::RunKey;
use super::wire::{Call, Channel, Error, News, Reply, Side, Welcome};

/// For the children's pipes, the files that are read, and whatever the launcher left open.
const OWN_DESCRIPTORS: u64 = 192;
/// Connections that have yet to show that they are of this run, or that will not be kept.
const VISITORS: usize = 128;
/// How long a visitor may stay while others wait, and how long at all.
const STAY_IN_A_CROWD: Duration = Duration::from_millis(500);
const STAY: Duration = Duration::from_secs(20);
/// How many idle ranks without a connection call each second.
const CALLS_A_SECOND: u32 = 4000;
const MIN_PAUSE: Duration = Duration::from_millis(20);
/// How many hosts are called back at once, how long each may take to accept, and the pause between two tries.
const CALLS_BACK: usize = 32;
const TIME_TO_ACCEPT: Duration = Duration::from_millis(1500);
const CALL_BACK_PAUSE: Duration = Duration::from_millis(500);

pub struct Door {
    hub: Arc<Hub>,
    key: RunKey,
    visitors: Arc<Semaphore>,
    times_full: AtomicU64,
    kept: Arc<Semaphore>,
    most_kept: parking_lot::Mutex<usize>,
}

/// On the first of `ports` that is free. Without an `address`, on all of them. A port that
/// `is_shared` can be taken by other processes of the user too, and each connection goes to one.
pub fn listen(address: Option<IpAddr>, ports: &[u16], is_shared: bool) -> io::Result<TcpListener> {
    let bind = |address: IpAddr, port| {
        let address = SocketAddr::new(address, port);
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.set_reuse_port(is_shared)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        socket.listen(i32::MAX)?;
        TcpListener::from_std(socket.into())
    };
    let on = |&port| match address {
        Some(address) => bind(address, port),
        None => bind(Ipv6Addr::UNSPECIFIED.into(), port).or_else(|error| match error.kind() {
            io::ErrorKind::AddrInUse => Err(error),
            _ => bind(Ipv4Addr::UNSPECIFIED.into(), port),
        }),
    };
    let none = Err(io::Error::other("no port was given"));
    ports.iter().fold(none, |earlier, port| earlier.or_else(|_| on(port)))
}

impl Door {
    pub fn new(hub: Arc<Hub>, key: RunKey, nofile: u64) -> Arc<Self> {
        let visitors = Arc::new(Semaphore::new(VISITORS.min(nofile as usize / 8).max(1)));
        let door = Self {
            hub,
            key,
            visitors,
            times_full: 0.into(),
            kept: Arc::new(Semaphore::new(0)),
            most_kept: 0.into(),
        };
        door.widen(nofile);
        door.into()
    }

    /// For when the process may have `nofile` descriptors.
    pub fn widen(&self, nofile: u64) {
        let spare = nofile.saturating_sub(OWN_DESCRIPTORS + VISITORS as u64);
        let mut most_kept = self.most_kept.lock();
        let more = (spare.min(self.hub.ranks().into()) as usize).saturating_sub(*most_kept);
        self.kept.add_permits(more);
        *most_kept += more;
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        // No firewall stands between the ranks of a run that meets on loopback.
        let is_on_loopback = listener.local_addr().is_ok_and(|it| it.ip().is_loopback());
        loop {
            if self.visitors.available_permits() == 0 {
                self.times_full.fetch_add(1, Ordering::Relaxed);
            }
            let Ok(permit) = self.visitors.clone().acquire_owned().await else { return };
            match listener.accept().await {
                Ok((stream, peer)) => {
                    let is_own = peer.ip().to_canonical().is_loopback()
                        || stream.local_addr().is_ok_and(|it| it.ip() == peer.ip());
                    let arrival = match is_own && !is_on_loopback {
                        true => Arrival::FromThisHost,
                        false => Arrival::FromAnotherHost,
                    };
                    let times_full = self.times_full.load(Ordering::Relaxed);
                    tokio::spawn(self.clone().attend(stream, arrival, permit, times_full));
                }
                Err(_) => sleep(MIN_PAUSE).await,
            }
        }
    }

    /// `times_full` is the count when the visitor came.
    async fn attend(
        self: Arc<Self>,
        stream: TcpStream,
        arrival: Arrival,
        visit: OwnedSemaphorePermit,
        times_full: u64,
    ) {
        // A rank that is sent away tries again, so a crowd of strangers can only delay it.
        let sent_away = async {
            for _ in 0..STAY.div_duration_f32(STAY_IN_A_CROWD) as u32 {
                sleep(STAY_IN_A_CROWD).await;
                if self.times_full.load(Ordering::Relaxed) > times_full {
                    break;
                }
            }
        };
        let admitted = tokio::select! {
            biased;
            admitted = self.admit(stream, arrival) => admitted,
            () = sent_away => return,
        };
        let Ok((rank, mut channel, call)) = admitted else { return };
        if let Ok(_kept) = self.kept.clone().try_acquire_owned() {
            drop(visit);
            let _ = self.converse(rank, &mut channel, call).await;
            return self.hub.part_with(rank);
        }
        let callers = self.hub.ranks().saturating_sub(*self.most_kept.lock() as u32);
        let pause = (Duration::from_secs(callers.into()) / CALLS_A_SECOND).max(MIN_PAUSE);
        let call_again_ms = Some(pause.min(self.hub.pulse()).as_millis() as u32);
        let reply = Reply { news: self.hub.call(rank, call, false).await, call_again_ms };
        let sent = timeout(STAY, channel.send(&reply)).await;
        if matches!((sent, reply.news), (Ok(Ok(())), News::End(_))) {
            self.hub.part_with(rank);
        }
    }

    /// Connects to the ranks that have not come after a while. `hosts` are by rank.
    pub async fn call_back(self: Arc<Self>, hosts: Vec<String>, port: u16) {
        sleep(self.hub.pulse()).await;
        let mut missing = BTreeMap::<String, Vec<u32>>::new();
        for (rank, host) in (0..).zip(hosts).filter(|(rank, _)| self.is_missing(*rank)) {
            missing.entry(host).or_default().push(rank);
        }
        let turns = Arc::new(Semaphore::new(CALLS_BACK));
        for (host, ranks) in missing {
            tokio::spawn(self.clone().call_host((host, port), ranks, turns.clone()));
        }
    }

    fn is_missing(&self, rank: u32) -> bool {
        self.hub.arrival(rank).is_none() && self.hub.absence(rank).is_none()
    }

    async fn call_host(
        self: Arc<Self>,
        place: (String, u16),
        ranks: Vec<u32>,
        turns: Arc<Semaphore>,
    ) {
        let turn = turns.acquire().await;
        let Ok(addresses) = lookup_host(place).await.map(Vec::from_iter) else { return };
        drop(turn);
        for &address in addresses.iter().cycle() {
            let turn = turns.acquire().await;
            if !ranks.iter().any(|&rank| self.is_missing(rank)) {
                return;
            }
            let is_admitted = self.clone().call_one(address).await.is_some();
            drop(turn);
            if !is_admitted {
                sleep(CALL_BACK_PAUSE).await;
            }
        }
    }

    async fn call_one(self: Arc<Self>, address: SocketAddr) -> Option<()> {
        let stream = timeout(TIME_TO_ACCEPT, TcpStream::connect(address)).await.ok()?.ok()?;
        // That rank could not connect again.
        let kept = self.kept.clone().try_acquire_owned().ok()?;
        let admitted = timeout(self.hub.pulse() * 2, self.admit(stream, Arrival::CalledBack)).await;
        let (rank, mut channel, call) = admitted.ok()?.ok()?;
        tokio::spawn(async move {
            let _ = self.converse(rank, &mut channel, call).await;
            self.hub.part_with(rank);
            drop(kept);
        });
        Some(())
    }

    async fn admit(
        &self,
        stream: TcpStream,
        arrival: Arrival,
    ) -> Result<(u32, Channel<TcpStream>, Call), Error> {
        let stranger = |_: &Error| {
            if arrival == Arrival::FromAnotherHost {
                self.hub.meet_a_stranger();
            }
        };
        stream.set_nodelay(true)?;
        let mut channel =
            Channel::greet(stream, &self.key, Side::Lead).await.inspect_err(stranger)?;
        let hello = match channel.receive_hello().await {
            Err(Error::WithoutSecret(rank)) => {
                self.hub.note_lack_of_secret(rank);
                return Err(Error::WithoutSecret(rank));
            }
            hello => hello.inspect_err(stranger)?,
        };
        let welcome = self.hub.admit(hello, arrival);
        channel.send(&welcome).await?;
        if let Welcome::Refused(_) = welcome {
            return Err(Error::OtherRun);
        }
        let call = channel.receive().await?;
        Ok((hello.rank, channel, call))
    }

    async fn converse(
        &self,
        rank: u32,
        channel: &mut Channel<TcpStream>,
        mut call: Call,
    ) -> Result<(), Error> {
        loop {
            let news = tokio::select! {
                biased;
                news = self.hub.call(rank, call, true) => news,
                () = channel.broken() => return Ok(()),
            };
            let reply = Reply { news, call_again_ms: None };
            channel.send(&reply).await?;
            if let News::End(_) = reply.news {
                return Ok(());
            }
            call = channel.receive().await?;
        }
    }
}
