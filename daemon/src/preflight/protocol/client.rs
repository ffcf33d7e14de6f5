//! How a rank other than 0 finds rank 0, sends it requests, and reconnects when rank 0 hangs up.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream, lookup_host};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::channel::{Channel, Error, Side};
use super::{FIRST_VERSION, Hello, HelloReply, Request, Response, RunKey, coordinator, listen};
use crate::preflight::rendezvous::Rendezvous;

/// Rank 0 nearly always listens on the first port, so the others are tried only after this delay.
const OTHER_PORTS_DELAY: Duration = Duration::from_millis(500);
/// Another user can forge a rank 0 of release 0.1.0, which lacks the MUNGE secret. A rank looks
/// this much longer for a rank 0 that has the secret, before it follows one that lacks it.
const UNPROVEN_LEADER_DELAY: Duration = Duration::from_millis(1500);
const MIN_RETRY: Duration = Duration::from_millis(25);
const MAX_RETRY: Duration = Duration::from_millis(500);
/// How often rank 0's name is looked up again: a pod's name appears late and may change address.
const RESOLVE_INTERVAL: Duration = Duration::from_secs(15);
/// Extra time for a response after the timeout. When a suspended process resumes, its timers fire
/// before it reads what has arrived meanwhile.
const RESUME_GRACE: Duration = Duration::from_millis(100);
/// How many incoming connections a rank other than 0 handles at once.
const MAX_INCOMING: usize = 8;

/// Why a rank has no connection to rank 0.
#[derive(Debug, PartialEq)]
pub enum Disconnect {
    /// The launcher does not tell where rank 0 is.
    NoRendezvous(String),
    /// Nothing answers at rank 0's address, as behind a firewall, or MUNGE keeps this rank out.
    Unreachable(String),
    /// Something answers at rank 0's address, but not as this run's rank 0.
    NotFound(String),
    Refused(String),
    Ended,
    Silent,
}

/// Why an attempt to reach rank 0 failed, ordered from the least informative reason to the most.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum ConnectFailure {
    NoAnswer,
    NameLookup,
    Connection,
    /// TCP connected, but no greeting came. As with `WrongPeer`, rank 0 may have seen the
    /// connection, and then fails the run for a missing rank instead of suspecting a firewall.
    NoGreeting,
    WrongPeer,
    /// A release with which no message is shared has answered, which is no reason to stop a job.
    Framing,
    /// Rank 0 has heard that this rank lacks the MUNGE secret, and lets the other ranks start.
    Credential,
}

/// The state that all of a rank's parallel connection attempts share.
struct Connector {
    key: RunKey,
    hello: Hello,
    heartbeat: Duration,
    /// The most informative failure so far, with its message.
    failure: Mutex<(ConnectFailure, String)>,
}

pub struct Client {
    connector: Arc<Connector>,
    /// Rank 0's address, or `None` if rank 0 called back.
    address: Option<SocketAddr>,
    channel: Option<Channel<TcpStream>>,
    pub leader_version: u16,
    pub heartbeat: Duration,
    timeout: Duration,
}

/// Rank 0's address (`None` if rank 0 connected to us), the channel, and the reply to our hello.
type Handshake = (Option<SocketAddr>, Channel<TcpStream>, HelloReply);

impl Connector {
    async fn connect(&self, address: SocketAddr) -> Result<Handshake, Error> {
        let stream = TcpStream::connect(address).await?;
        // Reject a TCP self-connection, which occurs if our ephemeral port equals the target port.
        if stream.local_addr()? == address {
            return Err(Error::Io(ErrorKind::ConnectionRefused.into()));
        }
        if timeout(self.heartbeat * 2, stream.readable()).await.is_err() {
            self.note(ConnectFailure::NoGreeting, format!("the program at {address} says nothing"));
        }
        self.say_hello(stream, Some(address)).await
    }

    async fn say_hello(&self, tcp: TcpStream, at: Option<SocketAddr>) -> Result<Handshake, Error> {
        tcp.set_nodelay(true)?;
        let mut channel = Channel::greet(tcp, &self.key, Side::Client).await?;
        channel.send(&self.hello).await?;
        // Rank 0 closes the connection without a reply if the key is wrong.
        let reply = channel.receive().await.map_err(|_| Error::OtherRun)?;
        match channel.secret_error.take() {
            Some(why) => Err(Error::Credential(why)),
            None => Ok((at, channel, reply)),
        }
    }

    fn note(&self, failure: ConnectFailure, message: String) {
        let mut known = self.failure.lock();
        if failure > known.0 {
            *known = (failure, message);
        }
    }

    async fn keep_connecting(self: Arc<Self>, address: SocketAddr, delay: Duration) -> Handshake {
        sleep(delay).await;
        let mut pause = MIN_RETRY.max(delay);
        loop {
            let mut attempt = self.connect(address).await;
            if let Ok((.., HelloReply::Elsewhere(address))) = attempt {
                attempt = self.connect(address).await;
            }
            if self.key.has_munge()
                && attempt.as_ref().is_ok_and(|it| it.1.peer_version == FIRST_VERSION)
            {
                drop(attempt);
                sleep(UNPROVEN_LEADER_DELAY.min(self.heartbeat)).await;
                attempt = self.connect(address).await;
            }
            let (failure, error) = match attempt {
                Ok(handshake) => return handshake,
                Err(error @ Error::Io(_)) => (ConnectFailure::Connection, error),
                Err(error @ Error::Credential(_)) => (ConnectFailure::Credential, error),
                Err(error @ Error::Framing(_)) => (ConnectFailure::Framing, error),
                Err(error) => (ConnectFailure::WrongPeer, error),
            };
            self.note(failure, format!("at {address}, {error}"));
            sleep(pause).await;
            pause = (pause * 3 / 2).min(MAX_RETRY);
        }
    }

    /// Tries each of `ports` on each address of `host`, until one completes the handshake.
    async fn search(self: Arc<Self>, host: String, ports: Vec<u16>) -> Handshake {
        loop {
            let note = |error| self.note(ConnectFailure::NameLookup, format!("{host}: {error}"));
            let mut attempts = JoinSet::new();
            for address in lookup_host((&*host, 0)).await.map_err(note).into_iter().flatten() {
                for (index, &port) in ports.iter().enumerate() {
                    let delay = if index == 0 { Duration::ZERO } else { OTHER_PORTS_DELAY };
                    attempts
                        .spawn(self.clone().keep_connecting((address.ip(), port).into(), delay));
                }
            }
            match timeout(RESOLVE_INTERVAL, attempts.join_next()).await {
                Ok(Some(Ok(handshake))) => return handshake,
                _ => sleep(MAX_RETRY).await,
            }
        }
    }

    /// Gives rank 0's address to each rank that looks for rank 0 on this host.
    async fn redirect(self: Arc<Self>, socket: TcpListener, rank_0: SocketAddr) {
        let redirect_one = |stream| {
            let this = self.clone();
            async move {
                let mut channel = Channel::greet(stream, &this.key, Side::Server).await.ok()?;
                channel.receive::<Hello>().await.ok()?;
                channel.send(&HelloReply::Elsewhere(rank_0)).await.ok()?;
                None
            }
        };
        accept_until(socket, self.heartbeat * 2, redirect_one).await
    }

    /// Listens for rank 0, which connects to the ranks that have not joined.
    async fn await_callback(self: Arc<Self>, port: u16, is_on_loopback: bool) -> Handshake {
        sleep(self.heartbeat).await;
        let address = is_on_loopback.then_some(Ipv4Addr::LOCALHOST.into());
        let Ok(socket) = listen(address, &[port], true) else {
            return std::future::pending().await;
        };
        let answer = |stream: TcpStream| {
            let this = self.clone();
            async move {
                // Our rank 0 speaks first. Hang up on silent callers, or another run's rank would
                // mistake us for its rank 0.
                timeout(this.heartbeat, stream.readable()).await.ok()?.ok()?;
                let handshake = this.say_hello(stream, None).await.ok();
                // Release 0.1.0 calls nobody back, so a caller that claims to be it is forged.
                handshake.filter(|it| it.1.peer_version != FIRST_VERSION)
            }
        };
        accept_until(socket, self.heartbeat * 3, answer).await
    }
}

/// Handles each incoming connection for `limit` at most, until `handle` returns a value for one.
async fn accept_until<T: Send + 'static, F: Future<Output = Option<T>> + Send + 'static>(
    socket: TcpListener,
    limit: Duration,
    handle: impl Fn(TcpStream) -> F,
) -> T {
    let mut open = JoinSet::new();
    loop {
        tokio::select! {
            accepted = socket.accept(), if open.len() < MAX_INCOMING => match accepted {
                Ok((stream, _)) => drop(open.spawn(timeout(limit, handle(stream)))),
                Err(_) => sleep(MAX_RETRY).await,
            },
            Some(handled) = open.join_next() => if let Ok(Ok(Some(value))) = handled {
                return value;
            },
        }
    }
}

impl Client {
    pub async fn join(
        rendezvous: &Rendezvous,
        key: RunKey,
        hello: Hello,
    ) -> Result<Self, Disconnect> {
        let Rendezvous { hosts, ports, .. } = rendezvous;
        if let Some(why) = &rendezvous.error {
            return Err(Disconnect::NoRendezvous(why.clone()));
        }
        let silence = format!("{} does not answer on TCP port {}", hosts.join(" or "), ports[0]);
        let failure = Mutex::new((ConnectFailure::NoAnswer, silence));
        let heartbeat = coordinator::heartbeat(rendezvous.timeout);
        let connector = Arc::new(Connector { key, hello, heartbeat, failure });
        let tried: Vec<u16> = ports.iter().copied().chain(rendezvous.keyed_port).collect();
        let search = |host: &String| connector.clone().search(host.clone(), tried.clone());
        let mut searches: JoinSet<Handshake> = hosts.iter().map(search).collect();
        if let Some(port) = rendezvous.callback_port {
            let is_on_loopback = rendezvous.listen_on.is_some_and(|it| it.is_loopback());
            searches.spawn(connector.clone().await_callback(port, is_on_loopback));
        }
        match timeout(rendezvous.timeout, searches.join_next()).await {
            Ok(Some(Ok((address, channel, HelloReply::Admitted { heartbeat_ms })))) => {
                if let Some(rank_0) = address.filter(|_| rendezvous.redirects)
                    && let Ok(socket) = listen(None, ports, false)
                {
                    tokio::spawn(connector.clone().redirect(socket, rank_0));
                }
                let heartbeat = Duration::from_millis(heartbeat_ms.into());
                // Rank 0 may have been given a longer timeout, and so hold a request for longer.
                let timeout = rendezvous.timeout.max(heartbeat * 2);
                let (leader_version, channel) = (channel.peer_version, Some(channel));
                Ok(Self { connector, address, channel, leader_version, heartbeat, timeout })
            }
            Ok(Some(Ok((.., HelloReply::Refused(why))))) => Err(Disconnect::Refused(why)),
            _ => Err(match connector.failure.lock().clone() {
                (ConnectFailure::NoGreeting | ConnectFailure::WrongPeer, why) => {
                    Disconnect::NotFound(why)
                }
                (_, why) => Disconnect::Unreachable(why),
            }),
        }
    }

    pub async fn send(&mut self, request: Request) -> Result<Response, Disconnect> {
        let limit = self.timeout;
        let mut response = std::pin::pin!(self.send_until_answered(&request));
        match timeout(limit, &mut response).await {
            Ok(response) => response,
            Err(_) => timeout(RESUME_GRACE, response).await.unwrap_or(Err(Disconnect::Silent)),
        }
    }

    async fn send_until_answered(&mut self, request: &Request) -> Result<Response, Disconnect> {
        loop {
            if let Some(mut channel) = self.channel.take()
                && channel.send(request).await.is_ok()
                && let Ok(response) = channel.receive::<Response>().await
            {
                self.channel = response.poll_again_ms.is_none().then_some(channel);
                return Ok(response);
            }
            match self.connector.connect(self.address.ok_or(Disconnect::Ended)?).await {
                Ok((.., HelloReply::Refused(why))) => return Err(Disconnect::Refused(why)),
                Ok((_, channel, _)) if channel.peer_version == self.leader_version => {
                    self.channel = Some(channel);
                }
                Ok(_) => return Err(Disconnect::Ended),
                Err(Error::Io(error)) if error.kind() == ErrorKind::ConnectionRefused => {
                    return Err(Disconnect::Ended);
                }
                Err(_) => sleep(MIN_RETRY).await,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::preflight::protocol::{Coordinator, Listener};

    #[tokio::test]
    async fn a_rank_that_knows_only_its_parents_host_is_sent_on_to_rank_0() {
        let (heartbeat, key) = (Duration::from_secs(60), || RunKey::plain(b"key"));
        let socket = || listen(Some(Ipv4Addr::LOCALHOST.into()), &[0], false).unwrap();
        let connector = |rank| {
            let failure = Mutex::new((ConnectFailure::NoAnswer, String::new()));
            let hello = Hello { rank, process: 1 };
            Arc::new(Connector { key: key(), hello, heartbeat, failure })
        };
        let (first, parent) = (socket(), socket());
        let [rank_0, known] = [&first, &parent].map(|it| it.local_addr().unwrap());
        let coordinator = Arc::new(Coordinator::new(3, heartbeat));
        tokio::spawn(Listener::new(coordinator, key(), 1024).serve(first));
        tokio::spawn(connector(1).redirect(parent, rank_0));
        let (address, _, reply) = connector(2).keep_connecting(known, Duration::ZERO).await;
        assert_eq!((address, reply), (Some(rank_0), HelloReply::Admitted { heartbeat_ms: 5000 }));
    }
}
