//! Another rank's line to rank 0: finding it, and connecting again where it hangs up.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::{TcpStream, lookup_host};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::meeting::Meeting;
use super::member::Line;
use super::wire::{Call, Channel, Error, Hello, Reply, Side, Welcome};

/// Rank 0 is nearly always on the first port, which gets this long before the others are tried.
const HEAD_START: Duration = Duration::from_millis(500);
const FIRST_RETRY: Duration = Duration::from_millis(25);
const LAST_RETRY: Duration = Duration::from_millis(500);
/// A pod's name resolves only once it runs, and may then change its address.
const RESOLVE_AGAIN: Duration = Duration::from_secs(15);

#[derive(Debug, PartialEq)]
pub enum Parting {
    NotFound(String),
    Refused(String),
    Ended,
    Silent,
}

struct Caller {
    key: Vec<u8>,
    hello: Hello,
    /// The most telling reason why rank 0 has not been found, after how telling it is.
    obstacle: Mutex<(u8, String)>,
}

pub struct Remote {
    caller: Arc<Caller>,
    address: SocketAddr,
    channel: Option<Channel<TcpStream>>,
    pulse: Duration,
    patience: Duration,
}

type Found = (SocketAddr, Channel<TcpStream>, Welcome);

impl Caller {
    async fn knock(&self, address: SocketAddr) -> Result<Found, Error> {
        let stream = TcpStream::connect(address).await?;
        // TCP connects a socket to itself if it happens to be given the port that it asks for.
        if stream.local_addr()? == address {
            return Err(Error::Io(ErrorKind::ConnectionRefused.into()));
        }
        stream.set_nodelay(true)?;
        let mut channel = Channel::greet(stream, &self.key, Side::Member).await?;
        channel.send(&self.hello).await?;
        // Rank 0 hangs up on a wrong key.
        let welcome = channel.receive().await.map_err(|_| Error::OtherRun)?;
        Ok((address, channel, welcome))
    }

    fn note(&self, weight: u8, obstacle: impl FnOnce() -> String) {
        let mut known = self.obstacle.lock();
        if weight > known.0 {
            *known = (weight, obstacle());
        }
    }

    async fn keep_knocking(self: Arc<Self>, address: SocketAddr, after: Duration) -> Found {
        sleep(after).await;
        let mut pause = FIRST_RETRY.max(after);
        loop {
            match self.knock(address).await {
                Ok(found) => return found,
                Err(error) => {
                    let weight = 2 + u8::from(!matches!(error, Error::Io(_)));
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
            let addresses = addresses.map_err(|error| self.note(1, || format!("{host}: {error}")));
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
}

impl Remote {
    pub async fn find(
        meeting: &Meeting,
        process: u64,
        patience: Duration,
    ) -> Result<Self, Parting> {
        let caller = Arc::new(Caller {
            key: meeting.key.clone(),
            hello: Hello { rank: meeting.rank, process },
            obstacle: Mutex::new((0, format!("{} does not answer", meeting.hosts.join(" or ")))),
        });
        let search = |host: &String| caller.clone().search(host.clone(), meeting.ports.clone());
        let mut searches: JoinSet<Found> = meeting.hosts.iter().map(search).collect();
        match timeout(patience, searches.join_next()).await {
            Ok(Some(Ok((address, channel, Welcome::Admitted { pulse_ms })))) => {
                let pulse = Duration::from_millis(pulse_ms.into());
                // Rank 0 may have been given a longer timeout, and hold a call for longer.
                let patience = patience.max(pulse * 2);
                Ok(Self { caller, address, channel: Some(channel), pulse, patience })
            }
            Ok(Some(Ok((.., Welcome::Refused(why))))) => Err(Parting::Refused(why)),
            _ => Err(Parting::NotFound(caller.obstacle.lock().1.clone())),
        }
    }

    async fn connect(&self) -> Result<Channel<TcpStream>, Parting> {
        loop {
            match self.caller.knock(self.address).await {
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
        timeout(self.patience, self.deliver(&call)).await.unwrap_or(Err(Parting::Silent))
    }
}
