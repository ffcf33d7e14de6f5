//! Accepts connections, within their budgets, and speaks HTTP on them.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use axum::Router;
use axum::http::StatusCode;
use axum::response::Response;
use hyper::Request;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::sync::Semaphore;
use tower_service::Service;

use super::pool::{Peer, Pool, Ticket};
use super::reply;
use super::web::Guard;
use crate::text::printable;

// Together these stay well below the usual limit of 1024 descriptors, which the cycle needs too.
const TCP_CONNECTIONS: usize = 256;
const USER_CONNECTIONS: usize = 256;
const ROOT_CONNECTIONS: usize = 128;
const LINGERING_REFUSALS: usize = 64;

const MAX_HEADER_BYTES: usize = 16 << 10;
const LINGER: Duration = Duration::from_millis(250);
const COMPLAIN_EVERY: Duration = Duration::from_secs(60);
const REFUSAL: &[u8] = b"HTTP/1.1 429 Too Many Requests\r\ncontent-type: text/plain\r\n\
    content-length: 28\r\nretry-after: 1\r\nconnection: close\r\n\r\nerror: too many connections\n";

pub struct Server {
    router: Router,
    guard: Guard,
    tcp: Arc<Pool>,
    users: Arc<Pool>,
    root: Arc<Pool>,
    lingering: Arc<Semaphore>,
    complained_at: Mutex<Option<Instant>>,
}

impl Server {
    pub fn new(router: Router, guard: Guard) -> Arc<Self> {
        Arc::new(Self {
            router,
            guard,
            tcp: Pool::new(TCP_CONNECTIONS),
            users: Pool::new(USER_CONNECTIONS),
            root: Pool::new(ROOT_CONNECTIONS),
            lingering: Semaphore::new(LINGERING_REFUSALS).into(),
            complained_at: None.into(),
        })
    }

    pub async fn serve_tcp(self: Arc<Self>, listener: TcpListener) {
        loop {
            let Some((stream, from)) = self.accepted(listener.accept().await).await else {
                continue;
            };
            match self.tcp.admit(Peer::Tcp(from.ip().to_canonical())) {
                Some(ticket) => drop(tokio::spawn(self.clone().tcp_connection(stream, ticket))),
                // A handshake only to say no would be the very load that is being refused.
                None if self.guard.uses_tls() => self.complain("too many connections"),
                None => self.refuse(stream),
            }
        }
    }

    pub async fn serve_socket(self: Arc<Self>, listener: UnixListener) {
        loop {
            let Some((stream, _)) = self.accepted(listener.accept().await).await else { continue };
            let Ok(credentials) = stream.peer_cred() else { continue };
            let peer = Peer::Socket { uid: credentials.uid() };
            let pool = if peer == Peer::ROOT { &self.root } else { &self.users };
            match pool.admit(peer) {
                Some(ticket) => {
                    let server = self.clone();
                    tokio::spawn(async move { server.speak_http(stream, &ticket).await });
                }
                None => self.refuse(stream),
            }
        }
    }

    async fn accepted<T>(&self, accepted: io::Result<T>) -> Option<T> {
        match &accepted {
            // Takes turns with the open connections, and lets an evicted one close.
            Ok(_) => tokio::task::yield_now().await,
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) => {
                self.complain(&format!("cannot accept a connection: {error}"));
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
        accepted.ok()
    }

    async fn tcp_connection(self: Arc<Self>, stream: TcpStream, ticket: Ticket) {
        if !self.guard.uses_tls() {
            return self.speak_http(stream, &ticket).await;
        }
        // Boxed, so that connections without TLS do not carry its state.
        Box::pin(self.speak_https(stream, &ticket)).await;
    }

    async fn speak_https(&self, stream: TcpStream, ticket: &Ticket) {
        let config = self.guard.config().await;
        let Some(tls) = &config.tls else { return };
        let handshake = tokio::select! {
            handshake = tls.accept(stream) => handshake,
            () = ticket.expired() => return,
        };
        drop(config);
        match (handshake, ticket.peer) {
            (Ok(stream), _) => self.speak_http(stream, ticket).await,
            (Err(error), Peer::Tcp(ip)) if error.kind() != ErrorKind::UnexpectedEof => {
                self.complain(&format!("TLS handshake with {ip} failed: {error}"));
            }
            (Err(_), _) => {}
        }
    }

    async fn speak_http(&self, stream: impl AsyncRead + AsyncWrite + Unpin, ticket: &Ticket) {
        let service = hyper::service::service_fn(|request| async {
            let answer = or_server_error(self.answer(request, ticket.peer));
            Ok::<_, Infallible>(ticket.answering(answer).await)
        });
        let connection = hyper::server::conn::http1::Builder::new()
            .header_read_timeout(None)
            .max_header_size(MAX_HEADER_BYTES)
            .max_buf_size(MAX_HEADER_BYTES)
            .half_close(true)
            .serve_connection(TokioIo::new(stream), service);
        tokio::select! {
            biased;
            _ = connection => {}
            () = ticket.expired() => {}
        }
    }

    async fn answer(&self, mut request: Request<Incoming>, peer: Peer) -> Response {
        request.extensions_mut().insert(peer);
        if let Peer::Socket { .. } = peer {
            return self.route(request).await;
        }
        let config = self.guard.config().await;
        let mut response = match self.guard.refusal(&config, request.headers()).await {
            Some(refusal) => refusal,
            None => self.route(request).await,
        };
        config.add_headers(&mut response);
        response
    }

    async fn route(&self, request: Request<Incoming>) -> Response {
        let Ok(response) = self.router.clone().call(request).await;
        response
    }

    /// Closing with the request unread resets the connection, and the client may lose the answer.
    /// So the connection lingers for a moment, as long as that ties up few descriptors.
    fn refuse(&self, mut stream: impl AsyncRead + AsFd + Unpin + Send + 'static) {
        self.complain("too many connections");
        let _ = rustix::io::write(&stream, REFUSAL);
        if let Ok(permit) = self.lingering.clone().try_acquire_owned() {
            tokio::spawn(async move {
                let _ = tokio::time::timeout(LINGER, stream.read(&mut [0; 1024])).await;
                drop(permit);
            });
        }
    }

    /// Clients must not be able to fill the log.
    fn complain(&self, message: &str) {
        let mut last = self.complained_at.lock();
        if last.is_none_or(|at| at.elapsed() >= COMPLAIN_EVERY) {
            *last = Some(Instant::now());
            log::warn!("{}", printable(message));
        }
    }
}

/// A panic costs one request. Nothing is left half changed, because requests only read the report.
async fn or_server_error(answer: impl Future<Output = Response>) -> Response {
    let mut answer = pin!(answer);
    std::future::poll_fn(|context| {
        catch_unwind(AssertUnwindSafe(|| answer.as_mut().poll(context))).unwrap_or_else(|_| {
            Poll::Ready(reply::error(
                StatusCode::INTERNAL_SERVER_ERROR,
                "a bug; see the daemon's log",
            ))
        })
    })
    .await
}

#[cfg(test)]
mod tests {
    use axum::routing::get;
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn a_panic_costs_one_request() {
        async fn bug() {
            panic!("a bug in a route");
        }
        let router = Router::new().route("/bug", get(bug)).route("/", get(async || "fine"));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        tokio::spawn(Server::new(router, Guard::new(None).unwrap()).serve_tcp(listener));

        let requests = "GET /bug HTTP/1.1\r\n\r\nGET / HTTP/1.1\r\nConnection: close\r\n\r\n";
        client.write_all(requests.as_bytes()).await.unwrap();
        let mut answers = String::new();
        client.read_to_string(&mut answers).await.unwrap();
        assert!(answers.starts_with("HTTP/1.1 500") && answers.ends_with("fine"), "{answers}");
    }
}
