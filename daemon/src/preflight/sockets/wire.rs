//! A rank's listeners, and its connections to those of other ranks.
//!
//! Only a listener ever sends. An address may turn out to be a stranger's, who then sees a
//! connection that carries nothing.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::time::Duration;

use rustix::io::Errno;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{Address, Answer, NoListener, Outcome, Plan, Task};

/// The kernel is asked for a port this many times, and the lowest and the highest are kept.
const PORT_DRAWS: usize = 16;
/// This follows the greeting. It is longer than a jumbo frame, and fits a new socket's buffer.
static PADDING: [u8; 12 << 10] = [0; 12 << 10];
const BACKLOG: i32 = 128;
const MAX_TARGETS: usize = 128;
/// Outlasts the wait for a greeting, so that a busy rank never hangs up on a peer that still waits.
const SEND_TIMEOUT: Duration = Duration::from_secs(15);
const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Listeners {
    open: HashMap<(IpAddr, u32), Address>,
    serving: JoinSet<()>,
}

impl Listeners {
    /// Listens on each address of the plan's choices, and writes the ports into the plan.
    pub fn open(&mut self, plan: &mut Plan) {
        plan.token = fastrand::u64(..);
        for choice in &mut plan.choices {
            let Ok(listener) = &mut choice.listener else { continue };
            match self.listen(listener.address, plan.token) {
                Ok(address) => listener.address = address,
                Err(error) => {
                    let why = format!("listening on {} failed: {error}", listener.interface);
                    choice.listener = Err(NoListener::Untested(why));
                }
            }
        }
    }

    pub async fn run(&mut self, plan: &Plan, task: Task) -> Answer {
        match task {
            Task::Offer => {
                let offers = plan.offers.iter().cloned().filter_map(|mut offer| {
                    offer.listener.address =
                        self.listen(offer.listener.address, plan.token).ok()?;
                    Some(offer)
                });
                Answer::Offered(offers.collect())
            }
            Task::Connect { mut targets, patience_ms } => {
                targets.truncate(MAX_TARGETS);
                let patience = Duration::from_millis(patience_ms.into());
                Answer::Connected(connect_all(&targets, &plan.own_addresses, patience).await)
            }
        }
    }

    pub async fn close(&mut self) {
        self.serving.shutdown().await;
        self.open.clear();
    }

    fn listen(&mut self, address: Address, token: u64) -> io::Result<Address> {
        let key = (address.ip, address.scope_id);
        if let Some(&open) = self.open.get(&key) {
            return Ok(open);
        }
        // SO_REUSEADDR is left off, as in NCCL, since it makes the kernel prefer the lower ports.
        let draw = || -> io::Result<(u16, Socket)> {
            let any_port = address.with_port(0);
            let socket =
                Socket::new(Domain::for_address(any_port), Type::STREAM.nonblocking(), None)?;
            socket.bind(&any_port.into())?;
            Ok((socket.local_addr()?.as_socket().map_or(0, |it| it.port()), socket))
        };
        let mut drawn = vec![draw()?];
        drawn.extend((1..PORT_DRAWS).map_while(|_| draw().ok()));
        drawn.sort_by_key(|(port, _)| *port);
        let ports = [drawn[0].0, drawn[drawn.len() - 1].0];
        for (_, socket) in drawn.into_iter().filter(|(port, _)| ports.contains(port)) {
            socket.listen(BACKLOG)?;
            self.serving.spawn(serve(TcpListener::from_std(socket.into())?, token));
        }
        Ok(*self.open.entry(key).or_insert(Address { ports, ..address }))
    }
}

async fn serve(listener: TcpListener, token: u64) {
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            sleep(ACCEPT_RETRY_PAUSE).await;
            continue;
        };
        // The greeting leaves in a packet of its own, which a path with a small MTU still carries.
        let greet = async {
            stream.set_nodelay(true)?;
            stream.write_u64(token).await?;
            stream.write_all(&PADDING).await
        };
        let _ = timeout(SEND_TIMEOUT, greet).await;
    }
}

async fn connect_all(
    targets: &[(Address, u64)],
    own: &[IpAddr],
    patience: Duration,
) -> Vec<Outcome> {
    let mut running = Vec::new();
    for &(address, token) in targets {
        let start = |port| tokio::spawn(connect(address.with_port(port), token, patience));
        running.push((address.ip, address.ports.map(start)));
    }
    let mut outcomes = Vec::new();
    for (ip, [low, high]) in running {
        let outcome = low.await.unwrap_or(Outcome::Untested);
        let outcome = outcome.max(high.await.unwrap_or(Outcome::Untested));
        let is_own = outcome.is_failure() && own.contains(&ip);
        outcomes.push(if is_own { Outcome::OwnAddress } else { outcome });
    }
    outcomes
}

/// The source address is left to the kernel, as NCCL and Gloo leave it.
async fn connect(target: std::net::SocketAddr, token: u64, patience: Duration) -> Outcome {
    let mut stream = match timeout(patience, TcpStream::connect(target)).await {
        Ok(Ok(stream)) => stream,
        Ok(Err(error)) => return outcome_of(&error),
        Err(_) => return Outcome::Silence,
    };
    // Closing with a reset leaves no port in TIME_WAIT, where it could be in the job's way.
    let _ = SockRef::from(&stream).set_linger(Some(Duration::ZERO));
    // The peer's kernel made the connection, but the greeting needs its process to get a CPU.
    match timeout(patience * 3, stream.read_u64()).await {
        Ok(Ok(greeting)) if greeting == token => {}
        Ok(_) => return Outcome::Stranger,
        Err(_) => return Outcome::Untested,
    }
    match timeout(patience * 2, stream.read_exact(&mut vec![0; PADDING.len()])).await {
        Ok(Ok(_)) => Outcome::Reached,
        Ok(Err(error)) if error.kind() == ErrorKind::UnexpectedEof => Outcome::Untested,
        _ => Outcome::Stalled,
    }
}

fn outcome_of(error: &io::Error) -> Outcome {
    match Errno::from_io_error(error) {
        Some(Errno::TIMEDOUT) => Outcome::Silence,
        Some(Errno::CONNREFUSED | Errno::CONNRESET | Errno::ACCESS | Errno::PERM) => {
            Outcome::Refused
        }
        Some(Errno::HOSTUNREACH | Errno::HOSTDOWN) => Outcome::HostUnreachable,
        // A blackhole route gives EINVAL, and a host without IPv6 gives one of the last two.
        Some(
            Errno::NETUNREACH
            | Errno::NETDOWN
            | Errno::NODEV
            | Errno::INVAL
            | Errno::ADDRNOTAVAIL
            | Errno::AFNOSUPPORT,
        ) => Outcome::NoRoute,
        _ => Outcome::Untested,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOOPBACK: Address =
        Address { ip: IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), scope_id: 0, ports: [0; 2] };
    const PATIENCE: Duration = Duration::from_secs(10);

    #[tokio::test]
    async fn only_the_rank_with_the_token_counts_as_reached() {
        let mut listeners = Listeners::default();
        let address = listeners.listen(LOOPBACK, 7).unwrap();
        assert!(address.ports[0] < address.ports[1]);
        let targets = [(address, 7), (address, 8)];
        let outcomes = connect_all(&targets, &[], PATIENCE).await;
        assert_eq!(outcomes, [Outcome::Reached, Outcome::Stranger]);
        let outcomes = connect_all(&targets, &[LOOPBACK.ip], PATIENCE).await;
        assert_eq!(outcomes, [Outcome::Reached, Outcome::OwnAddress]);
        listeners.close().await;
        for port in address.ports {
            TcpListener::bind(address.with_port(port)).await.unwrap();
        }
    }

    #[tokio::test]
    async fn a_silent_stranger_is_sent_nothing_and_blames_nobody() {
        let stranger = TcpListener::bind(LOOPBACK.with_port(0)).await.unwrap();
        let outcome = connect(stranger.local_addr().unwrap(), 7, Duration::from_millis(200)).await;
        assert_eq!(outcome, Outcome::Untested);
        let mut heard = Vec::new();
        let _ = stranger.accept().await.unwrap().0.read_to_end(&mut heard).await;
        assert!(heard.is_empty());
    }

    #[tokio::test]
    async fn a_greeting_without_the_long_message_is_a_stall() {
        let peer = TcpListener::bind(LOOPBACK.with_port(0)).await.unwrap();
        let greet = async {
            let mut stream = peer.accept().await.unwrap().0;
            stream.write_u64(7).await.unwrap();
            stream
        };
        let connecting = connect(peer.local_addr().unwrap(), 7, Duration::from_millis(300));
        assert_eq!(tokio::join!(connecting, greet).0, Outcome::Stalled);
    }
}
