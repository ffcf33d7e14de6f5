//! Rank 0's TCP port. It admits the run's ranks, and can serve more ranks than it has descriptors.
//!
//! A rank keeps its connection while rank 0 has a descriptor to spare. Any further rank connects
//! anew for each request, and is answered at once. Rank 0 also calls back: it connects to the ranks
//! that have not joined, in case a firewall blocks its own port.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream, lookup_host};
use tokio::sync::{OwnedSemaphorePermit as Permit, Semaphore};
use tokio::time::{sleep, timeout};

use super::channel::{Channel, Error, Side};
use super::{Arrival, Coordinator, HelloReply, Request, Response, RunKey, ServerMessage};

/// Descriptors set aside for the workers' pipes, for files, and for those the launcher left open.
const RESERVED_DESCRIPTORS: u64 = 192;
/// How many connections may be in their handshake, or open for a single request.
const MAX_TRANSIENT: u64 = 128;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);
const HANDSHAKE_TIMEOUT_WHEN_FULL: Duration = Duration::from_millis(500);
/// Ranks that must reconnect for each poll are paced so that all together poll at this rate.
const POLLS_PER_SECOND: u32 = 4000;
const MIN_PAUSE: Duration = Duration::from_millis(20);
const MAX_PARALLEL_CALLBACKS: usize = 32;
const CALLBACK_CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
const CALLBACK_RETRY_PAUSE: Duration = Duration::from_millis(500);

pub struct Listener {
    coordinator: Arc<Coordinator>,
    key: RunKey,
    transient_slots: Arc<Semaphore>,
    /// How many times the accept loop found all `MAX_TRANSIENT` connection slots in use.
    times_full: AtomicU64,
    kept_slots: Arc<Semaphore>,
    max_kept: AtomicU32,
    callback_slots: Semaphore,
    has_foreign_visitor: AtomicBool,
}

/// An admitted rank, its connection and its first request.
type Session = (u32, Channel<TcpStream>, Request);

/// Listens on the first of `ports` that is free, on `address` or else on every address. With
/// `is_shared`, the user's other processes can listen there too (SO_REUSEPORT).
pub fn listen(address: Option<IpAddr>, ports: &[u16], is_shared: bool) -> io::Result<TcpListener> {
    let bind = |address: IpAddr, port| {
        let address = SocketAddr::new(address, port);
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.set_reuse_port(is_shared)?;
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

impl Listener {
    pub fn new(coordinator: Arc<Coordinator>, key: RunKey, nofile: u64) -> Arc<Self> {
        let listener = Self {
            coordinator,
            key,
            transient_slots: Semaphore::new((nofile / 8).clamp(1, MAX_TRANSIENT) as usize).into(),
            times_full: 0.into(),
            kept_slots: Semaphore::new(0).into(),
            max_kept: 0.into(),
            callback_slots: Semaphore::new(MAX_PARALLEL_CALLBACKS),
            has_foreign_visitor: false.into(),
        };
        listener.raise_limit(nofile);
        listener.into()
    }

    /// Lets as many ranks keep their connection as a limit of `nofile` descriptors allows.
    pub fn raise_limit(&self, nofile: u64) {
        let spare = nofile.saturating_sub(RESERVED_DESCRIPTORS + MAX_TRANSIENT);
        let max_kept = spare.min(self.coordinator.ranks().into()) as u32;
        let before = self.max_kept.fetch_max(max_kept, Relaxed);
        self.kept_slots.add_permits(max_kept.saturating_sub(before) as usize);
    }

    /// Whether a handshake from another host has failed, which still proves that the port is open.
    pub fn has_foreign_visitor(&self) -> bool {
        self.has_foreign_visitor.load(Relaxed)
    }

    pub async fn serve(self: Arc<Self>, socket: TcpListener) {
        // On loopback there is no firewall, so even a local connection shows that the port is open.
        let is_on_loopback = socket.local_addr().is_ok_and(|it| it.ip().is_loopback());
        loop {
            if self.transient_slots.available_permits() == 0 {
                self.times_full.fetch_add(1, Relaxed);
            }
            let Ok(slot) = self.transient_slots.clone().acquire_owned().await else { return };
            let Ok((stream, peer)) = socket.accept().await else {
                sleep(MIN_PAUSE).await;
                continue;
            };
            let is_own = peer.ip().to_canonical().is_loopback()
                || stream.local_addr().is_ok_and(|it| it.ip() == peer.ip());
            let is_local = is_own && !is_on_loopback;
            let arrival = if is_local { Arrival::FromThisHost } else { Arrival::FromAnotherHost };
            tokio::spawn(self.clone().handle(stream, arrival, slot, self.times_full.load(Relaxed)));
        }
    }

    /// Serves one connection. `full` is `times_full` at its accept, to detect a later overload.
    async fn handle(self: Arc<Self>, stream: TcpStream, arrival: Arrival, slot: Permit, full: u64) {
        // When the slots run out, unauthenticated connections are dropped early. Real ranks
        // reconnect, so a flood of other connections can only delay them.
        let timed_out = async {
            for _ in 0..HANDSHAKE_TIMEOUT.div_duration_f32(HANDSHAKE_TIMEOUT_WHEN_FULL) as u32 {
                sleep(HANDSHAKE_TIMEOUT_WHEN_FULL).await;
                if self.times_full.load(Relaxed) > full {
                    break;
                }
            }
        };
        let session = tokio::select! {
            biased;
            session = self.admit(stream, arrival) => session,
            () = timed_out => return,
        };
        let Ok(session) = session else { return };
        if let Ok(kept_slot) = self.kept_slots.clone().try_acquire_owned() {
            drop(slot);
            return self.serve_kept(session, kept_slot).await;
        }
        let ((rank, mut channel, request), coordinator) = (session, &self.coordinator);
        let polling_ranks = coordinator.ranks().saturating_sub(self.max_kept.load(Relaxed));
        let pause = (Duration::from_secs(polling_ranks.into()) / POLLS_PER_SECOND).max(MIN_PAUSE);
        let poll_again_ms = Some(pause.min(coordinator.heartbeat()).as_millis() as u32);
        let message = coordinator.respond(rank, request, false).await;
        let response = Response { message, poll_again_ms };
        let sent = timeout(HANDSHAKE_TIMEOUT, channel.send(&response)).await;
        if matches!((sent, response.message), (Ok(Ok(())), ServerMessage::End(_))) {
            coordinator.disconnect(rank);
        }
    }

    /// Connects to the ranks that have not joined after one heartbeat. `hosts` is indexed by rank.
    pub async fn call_back(self: Arc<Self>, hosts: Vec<String>, port: u16) {
        sleep(self.coordinator.heartbeat()).await;
        let mut expected = BTreeMap::<String, Vec<u32>>::new();
        for (rank, host) in (0..).zip(hosts).filter(|(rank, _)| self.is_expected(*rank)) {
            expected.entry(host).or_default().push(rank);
        }
        for (host, ranks) in expected {
            tokio::spawn(self.clone().call_host(host, port, ranks));
        }
    }

    fn is_expected(&self, rank: u32) -> bool {
        let presence = self.coordinator.presence(rank);
        presence.arrival.is_none() && presence.missing.is_none()
    }

    async fn call_host(self: Arc<Self>, host: String, port: u16, ranks: Vec<u32>) {
        let slot = self.callback_slots.acquire().await;
        let Ok(addresses) = lookup_host((host, port)).await.map(Vec::from_iter) else { return };
        drop(slot);
        for &address in addresses.iter().cycle() {
            let slot = self.callback_slots.acquire().await;
            if !ranks.iter().any(|&rank| self.is_expected(rank)) {
                return;
            }
            let admitted = self.call(address).await;
            drop(slot);
            match admitted {
                Some((session, kept)) => drop(tokio::spawn(self.clone().serve_kept(session, kept))),
                None => sleep(CALLBACK_RETRY_PAUSE).await,
            }
        }
    }

    async fn call(&self, address: SocketAddr) -> Option<(Session, Permit)> {
        let stream = timeout(CALLBACK_CONNECT_TIMEOUT, TcpStream::connect(address)).await.ok()?;
        // A rank that we had to call cannot reconnect to us, so its connection must stay open.
        let kept_slot = self.kept_slots.clone().try_acquire_owned().ok()?;
        let admission = self.admit(stream.ok()?, Arrival::CalledBack);
        Some((timeout(self.coordinator.heartbeat() * 2, admission).await.ok()?.ok()?, kept_slot))
    }

    async fn admit(&self, stream: TcpStream, arrival: Arrival) -> Result<Session, Error> {
        stream.set_nodelay(true)?;
        let handshake = async {
            let mut channel = Channel::greet(stream, &self.key, Side::Server).await?;
            Ok((channel.receive_hello().await?, channel))
        };
        let (hello, mut channel) = handshake.await.inspect_err(|error: &Error| match error {
            Error::WithoutSecret(rank) => self.coordinator.note_missing_secret(*rank),
            _ if arrival == Arrival::FromAnotherHost => {
                self.has_foreign_visitor.store(true, Relaxed)
            }
            _ => {}
        })?;
        let reply = self.coordinator.admit(hello, channel.peer_version, arrival);
        channel.send(&reply).await?;
        if let HelloReply::Refused(_) = reply {
            return Err(Error::OtherRun);
        }
        let request = channel.receive_request().await?;
        match self.coordinator.has_version(hello.rank, channel.peer_version) {
            true => Ok((hello.rank, channel, request)),
            false => Err(Error::OtherRun),
        }
    }

    /// Answers a rank's requests until the run ends or the connection breaks.
    async fn serve_kept(self: Arc<Self>, (rank, mut channel, mut request): Session, _slot: Permit) {
        let version = channel.peer_version;
        let is_current = || self.coordinator.has_version(rank, version);
        loop {
            let response = tokio::select! {
                biased;
                message = self.coordinator.respond(rank, request, true) => {
                    Response { message, poll_again_ms: None }
                }
                () = channel.closed() => break,
            };
            let is_sent = channel.send(&response).await.is_ok();
            if !is_sent || matches!(response.message, ServerMessage::End(_)) {
                break;
            }
            match channel.receive_request().await {
                Ok(next) if is_current() => request = next,
                _ => break,
            }
        }
        if is_current() {
            self.coordinator.disconnect(rank);
        }
    }
}
