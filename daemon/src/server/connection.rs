//! Accepts connections, up to a limit for each kind of client, and speaks HTTP on them.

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

use super::pool::{Admission, Peer, Pool};
use super::reply;
use super::web::WebAuth;
use crate::text::printable;

// These limits add up to well below the usual 1024 descriptors, leaving some for the checks.
const TCP_CONNECTIONS: usize = 256;
const USER_CONNECTIONS: usize = 256;
const ROOT_CONNECTIONS: usize = 128;
const LINGERING_REFUSALS: usize = 64;

const MAX_HEADER_BYTES: usize = 16 << 10;
const LINGER: Duration = Duration::from_millis(250);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
const REFUSAL: &[u8] = b"HTTP/1.1 429 Too Many Requests\r\ncontent-type: text/plain\r\n\
    content-length: 28\r\nretry-after: 1\r\nconnection: close\r\n\r\nerror: too many connections\n";

pub struct Server {
    router: Router,
    auth: WebAuth,
    tcp: Arc<Pool>,
    users: Arc<Pool>,
    root: Arc<Pool>,
    lingering: Arc<Semaphore>,
    warned_at: Mutex<Option<Instant>>,
}

impl Server {
    pub fn new(router: Router, auth: WebAuth) -> Arc<Self> {
        Arc::new(Self {
            router,
            auth,
            tcp: Pool::new(TCP_CONNECTIONS),
            users: Pool::new(USER_CONNECTIONS),
            root: Pool::new(ROOT_CONNECTIONS),
            lingering: Semaphore::new(LINGERING_REFUSALS).into(),
            warned_at: None.into(),
        })
    }

    pub async fn serve_tcp(self: Arc<Self>, listener: TcpListener) {
        loop {
            let Some((stream, from)) = self.accepted(listener.accept().await).await else {
                continue;
            };
            match self.tcp.admit(Peer::Tcp(from.ip().to_canonical())) {
                Some(admission) => {
                    drop(tokio::spawn(self.clone().tcp_connection(stream, admission)))
                }
                // Just close: sending a 429 would take a TLS handshake, adding to the overload.
                None if self.auth.uses_tls() => self.warn_rarely("too many connections"),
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
                Some(admission) => {
                    let server = self.clone();
                    tokio::spawn(async move { server.speak_http(stream, &admission).await });
                }
                None => self.refuse(stream),
            }
        }
    }

    async fn accepted<T>(&self, accepted: io::Result<T>) -> Option<T> {
        match &accepted {
            // Yield, so that open connections are served between accepts and an evicted connection
            // can close.
            Ok(_) => tokio::task::yield_now().await,
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) => {
                self.warn_rarely(&format!("cannot accept a connection: {error}"));
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
        accepted.ok()
    }

    async fn tcp_connection(self: Arc<Self>, stream: TcpStream, admission: Admission) {
        if !self.auth.uses_tls() {
            return self.speak_http(stream, &admission).await;
        }
        // The box keeps the large TLS state out of the future of a plain connection.
        Box::pin(self.speak_https(stream, &admission)).await;
    }

    async fn speak_https(&self, stream: TcpStream, admission: &Admission) {
        let config = self.auth.config().await;
        let Some(tls) = &config.tls else { return };
        let handshake = tokio::select! {
            handshake = tls.accept(stream) => handshake,
            () = admission.expired() => return,
        };
        drop(config);
        match (handshake, admission.peer) {
            (Ok(stream), _) => self.speak_http(stream, admission).await,
            (Err(error), Peer::Tcp(ip)) if error.kind() != ErrorKind::UnexpectedEof => {
                self.warn_rarely(&format!("TLS handshake with {ip} failed: {error}"));
            }
            (Err(_), _) => {}
        }
    }

    async fn speak_http(&self, stream: impl AsyncRead + AsyncWrite + Unpin, admission: &Admission) {
        let service = hyper::service::service_fn(|request| async {
            let answer = or_server_error(self.answer(request, admission.peer));
            Ok::<_, Infallible>(admission.answering(answer).await)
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
            () = admission.expired() => {}
        }
    }

    async fn answer(&self, mut request: Request<Incoming>, peer: Peer) -> Response {
        request.extensions_mut().insert(peer);
        if let Peer::Socket { .. } = peer {
            return self.route(request).await;
        }
        let config = self.auth.config().await;
        let mut response = match self.auth.refusal(&config, request.headers()).await {
            Some(refusal) => refusal,
            None => self.route(request).await,
        };
        response.headers_mut().extend(config.headers.clone());
        response
    }

    async fn route(&self, request: Request<Incoming>) -> Response {
        let Ok(response) = self.router.clone().call(request).await;
        response
    }

    /// Answers 429. Closing a socket with unread data resets the connection, and the client could
    /// lose the answer, so a limited number of refused connections stay open briefly to read the
    /// request.
    fn refuse(&self, mut stream: impl AsyncRead + AsFd + Unpin + Send + 'static) {
        self.warn_rarely("too many connections");
        let _ = rustix::io::write(&stream, REFUSAL);
        if let Ok(permit) = self.lingering.clone().try_acquire_owned() {
            tokio::spawn(async move {
                let _ = tokio::time::timeout(LINGER, stream.read(&mut [0; 1024])).await;
                drop(permit);
            });
        }
    }

    /// Logs at most one warning a minute, so that clients cannot fill the log.
    fn warn_rarely(&self, message: &str) {
        let mut last = self.warned_at.lock();
        if last.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            *last = Some(Instant::now());
            log::warn!("{}", printable(message));
        }
    }
}

/// Turns a panic into a 500 for that request. This is safe because requests only read the report,
/// or add a notice to the inbox.
async fn or_server_error(answer: impl Future<Output = Response>) -> Response {
    let mut answer = pin!(answer);
    std::future::poll_fn(|context| {
        catch_unwind(AssertUnwindSafe(|| answer.as_mut().poll(context))).unwrap_or_else(|_| {
            let reason = "a bug; see the daemon's log";
            Poll::Ready(reply::error(StatusCode::INTERNAL_SERVER_ERROR, reason))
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
        tokio::spawn(Server::new(router, WebAuth::new(None).unwrap()).serve_tcp(listener));

        let requests = "GET /bug HTTP/1.1\r\n\r\nGET / HTTP/1.1\r\nConnection: close\r\n\r\n";
        client.write_all(requests.as_bytes()).await.unwrap();
        let mut answers = String::new();
        client.read_to_string(&mut answers).await.unwrap();
        assert!(answers.starts_with("HTTP/1.1 500") && answers.ends_with("fine"), "{answers}");
    }
}
