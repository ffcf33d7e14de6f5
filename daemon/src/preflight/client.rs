//! Another rank's line to rank 0: finding it, and connecting again where it hangs up.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream, lookup_host};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::coordinator;
use super::listener;
use super::member::Line;
use super::rendezvous::Meeting;
use super::run_key::RunKey;
use super::wire::{Call, Channel, Error, Hello, Reply, Side, Welcome};

/// Rank 0 is nearly always on the first port, which gets this long before the others are tried.
const HEAD_START: Duration = Duration::from_millis(500);
const FIRST_RETRY: Duration = Duration::from_millis(25);
const LAST_RETRY: Duration = Duration::from_millis(500);
/// A pod's name resolves only once it runs, and may then change its address.
const RESOLVE_AGAIN: Duration = Duration::from_secs(15);
/// After this process was suspended, timers fire before what has arrived meanwhile is read.
const LAST_LOOK: Duration = Duration::from_millis(100);
/// How many connections a rank other than 0 attends to at once.
const MOST_VISITORS: usize = 8;

#[derive(Debug, PartialEq)]
pub enum Parting {
    /// The launcher does not tell where rank 0 is.
    NoRendezvous(String),
    /// Nothing answers there, as behind a firewall.
    Unreachable(String),
    /// Something answers there, but not as this run's rank 0.
    NotFound(String),
    Refused(String),
    Ended,
    Silent,
}

/// Why rank 0 has not been found, from the least telling reason to the most.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Obstacle {
    NoAnswer,
    Name,
    Connection,
    /// After this or the next, rank 0 takes its port for open and a missing rank for a failure.
    NoGreeting,
    Stranger,
    /// Rank 0 has heard that this rank lacks its secret, and lets the others start.
    Credential,
}

struct Caller {
    key: RunKey,
    hello: Hello,
    /// How long a greeting may take before that is noted, and rank 0 before it is expected to call back.
    pulse: Duration,
    obstacle: Mutex<(Obstacle, String)>,
}

pub struct Remote {
    caller: Arc<Caller>,
    /// `None` where rank 0 called back.
    address: Option<SocketAddr>,
    channel: Option<Channel<TcpStream>>,
    pulse: Duration,
    patience: Duration,
}

type Found = (Option<SocketAddr>, Channel<TcpStream>, Welcome);

impl Caller {
    async fn knock(&self, address: SocketAddr) -> Result<Found, Error> {
        let stream = TcpStream::connect(address).await?;
        // TCP connects a socket to itself if it happens to be given the port that it asks for.
        if stream.local_addr()? == address {
            return Err(Error::Io(ErrorKind::ConnectionRefused.into()));
        }
        if timeout(self.pulse * 2, stream.readable()).await.is_err() {
            self.note(Obstacle::NoGreeting, || format!("what listens at {address} says nothing"));
        }
        self.introduce(stream, Some(address)).await
    }

    async fn introduce(
        &self,
        stream: TcpStream,
        address: Option<SocketAddr>,
    ) -> Result<Found, Error> {
        stream.set_nodelay(true)?;
        let mut channel = Channel::greet(stream, &self.key, Side::Member).await?;
        channel.send(&self.hello).await?;
        // Rank 0 hangs up on a wrong key.
        let welcome = channel.receive().await.map_err(|_| Error::OtherRun)?;
        match channel.lack_of_secret.take() {
            Some(why) => Err(Error::Credential(why)),
            None => Ok((address, channel, welcome)),
        }
    }

    fn note(&self, weight: Obstacle, obstacle: impl FnOnce() -> String) {
        let mut known = self.obstacle.lock();
        if weight > known.0 {
            *known = (weight, obstacle());
        }
    }

    async fn keep_knocking(self: Arc<Self>, address: SocketAddr, after: Duration) -> Found {
        sleep(after).await;
        let mut pause = FIRST_RETRY.max(after);
        loop {
            let mut knocked = self.knock(address).await;
            if let Ok((.., Welcome::Elsewhere(address))) = knocked {
                knocked = self.knock(address).await;
            }
            match knocked {
                Ok(found) => return found,
                Err(error) => {
                    let weight = match error {
                        Error::Io(_) => Obstacle::Connection,
                        Error::Credential(_) => Obstacle::Credential,
                        _ => Obstacle::Stranger,
                    };
                    self.note(weight, || format!("at {address}, {error}"));
                }
            }
            sleep(pause).await;
            pause = (pause * 3 / 2).min(LAST_RETRY);
        }
    }

    async fn search(self: Arc<Self>, host: String, ports: Vec<u16>) -> Found {
        loop {
            let addresses = lookup_host((host.as_str(), 0)).await;
            let addresses =
                addresses.map_err(|error| self.note(Obstacle::Name, || format!("{host}: {error}")));
            let mut knocks = JoinSet::new();
            for address in addresses.into_iter().flatten() {
                for (index, &port) in ports.iter().enumerate() {
                    let after = if index == 0 { Duration::ZERO } else { HEAD_START };
                    knocks.spawn(
                        self.clone().keep_knocking(SocketAddr::new(address.ip(), port), after),
                    );
                }
            }
            match timeout(RESOLVE_AGAIN, knocks.join_next()).await {
                Ok(Some(Ok(found))) => return found,
                _ => sleep(LAST_RETRY).await,
            }
        }
    }

    /// Tells each rank that looks for rank 0 on this host where it is.
    async fn redirect(self: Arc<Self>, listener: TcpListener, rank_0: SocketAddr) {
        let mut visits = JoinSet::new();
        loop {
            while visits.len() >= MOST_VISITORS {
                visits.join_next().await;
            }
            let Ok((stream, _)) = listener.accept().await else {
                sleep(LAST_RETRY).await;
                continue;
            };
            let this = self.clone();
            visits.spawn(timeout(self.pulse * 2, async move {
                let mut channel = Channel::greet(stream, &this.key, Side::Lead).await?;
                channel.receive::<Hello>().await?;
                channel.send(&Welcome::Elsewhere(rank_0)).await
            }));
        }
    }

    /// A caller that does not greet is a rank of another run, in search of its rank 0. It is hung up
    /// on before it would take this port for one that is silent.
    async fn take_call(self: Arc<Self>, stream: TcpStream) -> Option<Found> {
        timeout(self.pulse, stream.readable()).await.ok()?.ok()?;
        timeout(self.pulse * 2, self.introduce(stream, None)).await.ok()?.ok()
    }

    /// Listens for rank 0, which connects to the ranks that have not come.
    async fn await_call_back(self: Arc<Self>, port: u16, is_on_loopback: bool) -> Found {
        sleep(self.pulse).await;
        let address = is_on_loopback.then_some(Ipv4Addr::LOCALHOST.into());
        let Ok(listener) = listener::listen(address, &[port], true) else {
            return std::future::pending().await;
        };
        let mut calls = JoinSet::new();
        loop {
            tokio::select! {
                accepted = listener.accept(), if calls.len() < MOST_VISITORS => match accepted {
                    Ok((stream, _)) => {
                        let this = self.clone();
                        calls.spawn(this.take_call(stream));
                    }
                    Err(_) => sleep(LAST_RETRY).await,
                },
                Some(call) = calls.join_next() => if let Ok(Some(found)) = call {
                    return found;
                },
            }
        }
    }
}

impl Remote {
    pub async fn find(meeting: &Meeting, key: RunKey, process: u64) -> Result<Self, Parting> {
        if let Some(why) = &meeting.obstacle {
            return Err(Parting::NoRendezvous(why.clone()));
        }
        let (hosts, patience) = (meeting.hosts.join(" or "), meeting.patience);
        let silence = format!("{hosts} does not answer on TCP port {}", meeting.ports[0]);
        let caller = Arc::new(Caller {
            key,
            hello: Hello { rank: meeting.rank, process },
            pulse: coordinator::pulse(patience),
            obstacle: Mutex::new((Obstacle::NoAnswer, silence)),
        });
        let search = |host: &String| caller.clone().search(host.clone(), meeting.ports.clone());
        let mut searches: JoinSet<Found> = meeting.hosts.iter().map(search).collect();
        if let Some(port) = meeting.call_back_port {
            let is_on_loopback = meeting.listen_on.is_some_and(|it| it.is_loopback());
            searches.spawn(caller.clone().await_call_back(port, is_on_loopback));
        }
        match timeout(patience, searches.join_next()).await {
            Ok(Some(Ok((address, channel, Welcome::Admitted { pulse_ms })))) => {
                if let Some(rank_0) = address.filter(|_| meeting.redirects)
                    && let Ok(listener) = listener::listen(None, &meeting.ports, false)
                {
                    tokio::spawn(caller.clone().redirect(listener, rank_0));
                }
                let pulse = Duration::from_millis(pulse_ms.into());
                // Rank 0 may have been given a longer timeout, and hold a call for longer.
                let patience = patience.max(pulse * 2);
                Ok(Self { caller, address, channel: Some(channel), pulse, patience })
            }
            Ok(Some(Ok((.., Welcome::Refused(why))))) => Err(Parting::Refused(why)),
            _ => Err(match caller.obstacle.lock().clone() {
                (Obstacle::NoGreeting | Obstacle::Stranger, why) => Parting::NotFound(why),
                (_, why) => Parting::Unreachable(why),
            }),
        }
    }

    async fn connect(&self) -> Result<Channel<TcpStream>, Parting> {
        loop {
            match self.caller.knock(self.address.ok_or(Parting::Ended)?).await {
                Ok((.., Welcome::Refused(why))) => return Err(Parting::Refused(why)),
                Ok((_, channel, _)) => return Ok(channel),
                Err(Error::Io(error)) if error.kind() == ErrorKind::ConnectionRefused => {
                    return Err(Parting::Ended);
                }
                Err(_) => sleep(FIRST_RETRY).await,
            }
        }
    }

    async fn deliver(&mut self, call: &Call) -> Result<Reply, Parting> {
        loop {
            let mut channel = match self.channel.take() {
                Some(channel) => channel,
                None => self.connect().await?,
            };
            if channel.send(call).await.is_ok()
                && let Ok(reply) = channel.receive::<Reply>().await
            {
                self.channel = reply.call_again_ms.is_none().then_some(channel);
                return Ok(reply);
            }
        }
    }
}

impl Line for Remote {
    fn pulse(&self) -> Duration {
        self.pulse
    }

    async fn call(&mut self, call: Call) -> Result<Reply, Parting> {
        let patience = self.patience;
        let mut reply = std::pin::pin!(self.deliver(&call));
        match timeout(patience, &mut reply).await {
            Ok(reply) => reply,
            Err(_) => timeout(LAST_LOOK, reply).await.unwrap_or(Err(Parting::Silent)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::preflight::coordinator::Hub;
    use crate::preflight::listener::Door;

    #[tokio::test]
    async fn a_rank_that_knows_only_its_parents_host_is_sent_on_to_rank_0() {
        let (patience, key) = (Duration::from_secs(60), || RunKey::plain(b"key"));
        let listen = || listener::listen(Some(Ipv4Addr::LOCALHOST.into()), &[0], false).unwrap();
        let caller = |rank| {
            let obstacle = Mutex::new((Obstacle::NoAnswer, String::new()));
            Arc::new(Caller {
                key: key(),
                hello: Hello { rank, process: 1 },
                pulse: patience,
                obstacle,
            })
        };
        let (first, parent) = (listen(), listen());
        let [rank_0, known] = [&first, &parent].map(|it| it.local_addr().unwrap());
        tokio::spawn(Door::new(Arc::new(Hub::new(3, patience)), key(), 1024).serve(first));
        tokio::spawn(caller(1).redirect(parent, rank_0));
        let (address, _, welcome) = caller(2).keep_knocking(known, Duration::ZERO).await;
        assert_eq!((address, welcome), (Some(rank_0), Welcome::Admitted { pulse_ms: 5000 }));
    }
}
