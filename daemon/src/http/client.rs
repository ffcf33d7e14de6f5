//! Sends one HTTP request on a connection of its own, over a Unix socket, TCP or TLS.

use std::io;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper::header::{ACCEPT, CONNECTION, HOST, HeaderName};
use hyper::http::request::Builder;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;

/// Where a request is sent.
pub enum Endpoint<'a> {
    Socket(&'a Path),
    /// An IPv6 `host` has no brackets. `tls` includes the name that the certificate must have.
    Tcp {
        host: &'a str,
        port: u16,
        tls: Option<(&'a TlsConnector, ServerName<'static>)>,
    },
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    InvalidRequest(#[from] hyper::http::Error),
    #[error("cannot connect: {0}")]
    Connect(io::Error),
    #[error("TLS failed: {0}")]
    Tls(io::Error),
    /// The server closed the connection without a response, or does not speak HTTP.
    #[error("{}", with_cause(.0))]
    NoResponse(hyper::Error),
    #[error("it answered {0}")]
    Status(StatusCode),
    #[error("{}", with_cause(.0))]
    BrokenBody(hyper::Error),
    #[error("larger than the {} allowed", crate::units::bytes(*.0))]
    TooLarge(u64),
    #[error("no answer within {}", humantime::format_duration(*.0))]
    Timeout(Duration),
}

fn with_cause(error: &hyper::Error) -> String {
    let cause = std::error::Error::source(error);
    cause.map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}"))
}

pub struct Request {
    head: Builder,
    body: Bytes,
    max_response_bytes: u64,
    requires_ok: bool,
}

impl Request {
    pub fn get(path: &str, max_response_bytes: u64) -> Self {
        let head = hyper::Request::get(path).header(CONNECTION, "close");
        Self { head, body: Bytes::new(), max_response_bytes, requires_ok: false }
    }

    /// Asks for JSON, and fails with [`Error::Status`], without waiting for the body, on any status
    /// but 200.
    pub fn get_json(path: &str, max_response_bytes: u64) -> Self {
        let request = Self::get(path, max_response_bytes).header(ACCEPT, "application/json");
        Self { requires_ok: true, ..request }
    }

    pub fn post(path: &str, body: String, max_response_bytes: u64) -> Self {
        let request = Self::get(path, max_response_bytes);
        Self { head: request.head.method(Method::POST), body: body.into(), ..request }
    }

    pub fn patch(path: &str, body: String, max_response_bytes: u64) -> Self {
        let request = Self::post(path, body, max_response_bytes);
        Self { head: request.head.method(Method::PATCH), ..request }
    }

    pub fn header(self, name: HeaderName, value: &str) -> Self {
        Self { head: self.head.header(name, value), ..self }
    }

    /// Blocks, and so must not be called from async code. `timeout` covers everything from
    /// the name lookup to the last byte of the response.
    pub fn send_within(self, to: Endpoint, timeout: Duration) -> Result<Response<Vec<u8>>, Error> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(Error::Connect)?;
        let sent = runtime.block_on(async { tokio::time::timeout(timeout, self.send(to)).await });
        // Dropping the runtime would wait for a name lookup that has outlived the timeout.
        runtime.shutdown_background();
        sent.map_err(|_| Error::Timeout(timeout))?
    }

    /// Sends the request, with no timeout. Dropping the future closes the connection.
    pub async fn send(self, to: Endpoint<'_>) -> Result<Response<Vec<u8>>, Error> {
        let (host, port, tls) = match to {
            Endpoint::Socket(path) => {
                let stream = UnixStream::connect(path).await.map_err(Error::Connect)?;
                return self.header(HOST, "localhost").exchange(stream).await;
            }
            Endpoint::Tcp { host, port, tls } => (host, port, tls),
        };
        let bracketed = if host.contains(':') { &format!("[{host}]") } else { host };
        let request = self.header(HOST, &format!("{bracketed}:{port}"));
        let stream = TcpStream::connect((host, port)).await.map_err(Error::Connect)?;
        let Some((connector, name)) = tls else { return request.exchange(stream).await };
        // The box keeps the large TLS state out of the future of a plain connection.
        Box::pin(async {
            let _ = stream.set_nodelay(true);
            request.exchange(connector.connect(name, stream).await.map_err(Error::Tls)?).await
        })
        .await
    }

    async fn exchange(
        self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
    ) -> Result<Response<Vec<u8>>, Error> {
        let request = self.head.body(Full::new(self.body))?;
        let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
        let (mut sender, connection) = handshake.await.map_err(Error::NoResponse)?;
        let response = async {
            let response = sender.send_request(request).await.map_err(Error::NoResponse)?;
            let (head, body) = response.into_parts();
            if self.requires_ok && head.status != StatusCode::OK {
                return Err(Error::Status(head.status));
            }
            Ok(Response::from_parts(head, read_body(body, self.max_response_bytes).await?))
        };
        // Polling `connection` does the I/O. Its errors can be ignored, as `response` gets them too.
        let io = async {
            let _ = connection.await;
            std::future::pending().await
        };
        tokio::select! { response = response => response, never = io => never }
    }
}

/// A body whose announced length is too large is refused before any of it is read.
async fn read_body(mut body: Incoming, max_bytes: u64) -> Result<Vec<u8>, Error> {
    let check = |length| if length > max_bytes { Err(Error::TooLarge(max_bytes)) } else { Ok(()) };
    check(body.size_hint().lower())?;
    let mut bytes = Vec::with_capacity(body.size_hint().lower() as usize);
    while let Some(frame) = body.frame().await {
        if let Some(data) = frame.map_err(Error::BrokenBody)?.data_ref() {
            check((bytes.len() + data.len()) as u64)?;
            bytes.extend_from_slice(data);
        }
    }
    Ok(bytes)
}

/// Encodes a query string, leaving out the parameters whose value is empty.
pub fn query(pairs: &[(&str, &str)]) -> String {
    let given = pairs.iter().filter(|(_, value)| !value.is_empty());
    form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish()
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixListener;

    use super::*;

    /// Sends `request` to a server that writes `response` and then keeps the connection open.
    fn ask(request: Request, response: &'static str, timeout: Duration) -> Result<Vec<u8>, Error> {
        let directory = tempfile::tempdir().unwrap();
        let socket = directory.path().join("socket");
        let listener = UnixListener::bind(&socket).unwrap();
        std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            let _ = stream.read(&mut [0; 1024]);
            let _ = stream.write_all(response.as_bytes());
            let _ = stream.read_to_end(&mut Vec::new());
        });
        request.send_within(Endpoint::Socket(&socket), timeout).map(Response::into_body)
    }

    #[test]
    fn each_way_to_fail_has_its_own_error() {
        let (get, long) = (|limit| Request::get("/", limit), Duration::from_secs(60));
        let refusal = "HTTP/1.1 503 Busy\r\ncontent-length: 4\r\n\r\nbusy";
        let unfinished = "HTTP/1.1 404 Not Found\r\ncontent-length: 9\r\n\r\n";
        let chunked = "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n4\r\nlong\r\n";
        assert_eq!(ask(get(4), refusal, long).unwrap(), b"busy");
        assert!(matches!(ask(get(3), unfinished, long), Err(Error::TooLarge(3))));
        assert!(matches!(ask(get(3), chunked, long), Err(Error::TooLarge(3))));
        assert!(matches!(ask(get(9), "SSH-2.0\r\n", long), Err(Error::NoResponse(_))));
        assert!(matches!(ask(get(9), unfinished, long / 600), Err(Error::Timeout(_))));
        let json = ask(Request::get_json("/", 9), unfinished, long);
        assert!(matches!(json, Err(Error::Status(StatusCode::NOT_FOUND))));
    }
}
