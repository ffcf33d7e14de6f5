//! Reads one report. An error is the reason, in words, why that host is missing.

use std::io::Read;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::body::Body;
use hyper::header::{ACCEPT, AUTHORIZATION, CONNECTION, HOST};
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::target::{Address, Target, host_hint};
use crate::http::tls;
use crate::report::Report;
use crate::report::parse;
use crate::units;

/// A host with 128 devices reports about a tenth of this.
const MAX_REPORT_BYTES: u64 = 2 << 20;

pub struct Client {
    /// `None` where no target uses TLS.
    pub tls: Option<TlsConnector>,
    pub server_name: Option<ServerName<'static>>,
    pub authorization: Option<String>,
}

/// The header for basic authentication. The password is the file's first line.
pub fn authorization(user: &str, password_file: &Path) -> Result<String, String> {
    let content = std::fs::read_to_string(password_file)
        .map_err(|error| format!("{}: {error}", password_file.display()))?;
    let password =
        content.trim_start_matches('\u{feff}').split(['\r', '\n']).next().unwrap_or_default();
    Ok(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
}

impl Client {
    pub async fn read(&self, target: &Target) -> Result<Report, String> {
        match target {
            Target::Daemon(address) => parse::report(&self.download(address).await?),
            Target::File(path) => {
                let report = load(path.clone()).await.and_then(|json| parse::report(&json));
                report.map_err(|reason| reason + host_hint(path))
            }
        }
    }

    async fn download(&self, address: &Address) -> Result<Vec<u8>, String> {
        let host = address.host.trim_matches(['[', ']']);
        let stream = TcpStream::connect((host, address.port)).await;
        let stream = stream.map_err(|error| format!("cannot connect: {error}"))?;
        let Some(connector) = self.tls.as_ref().filter(|_| address.tls) else {
            return self.get(stream, address).await;
        };
        let own = || tls::server_name(address.name.as_deref().unwrap_or(host));
        let name = self.server_name.clone().map_or_else(own, Ok)?;
        // Boxed, or every plain connection would carry the room for a TLS session.
        Box::pin(async {
            let _ = stream.set_nodelay(true);
            let stream = connector.connect(name, stream).await;
            self.get(stream.map_err(|error| format!("TLS failed: {error}"))?, address).await
        })
        .await
    }

    async fn get(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        address: &Address,
    ) -> Result<Vec<u8>, String> {
        let mut request = Request::get(address.path())
            .header(HOST, format!("{}:{}", address.host, address.port))
            .header(ACCEPT, "application/json")
            .header(CONNECTION, "close");
        if let Some(authorization) = &self.authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        let request = request.body(Empty::<Bytes>::new()).map_err(|error| error.to_string())?;
        let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
        let (mut sender, connection) = handshake.await.map_err(broken)?;
        let answer = async {
            let response = sender.send_request(request).await.map_err(|error| {
                let hint = if address.tls { "" } else { "; does it expect --tls?" };
                broken(error) + hint
            })?;
            match response.status() {
                StatusCode::OK => collect(response.into_body()).await,
                StatusCode::UNAUTHORIZED => Err("it answered 401 Unauthorized: check --auth.user \
                                                 and --auth.password-file"
                    .into()),
                status => Err(format!("it answered {status}")),
            }
        };
        // The connection does the reading; whatever goes wrong with it reaches `answer` too.
        let reading = async {
            let _ = connection.await;
            std::future::pending().await
        };
        tokio::select! { answer = answer => answer, never = reading => never }
    }
}

fn broken(error: hyper::Error) -> String {
    match std::error::Error::source(&error) {
        Some(cause) => format!("{error}: {cause}"),
        None => error.to_string(),
    }
}

fn within_limit(length: u64) -> Result<(), String> {
    if length > MAX_REPORT_BYTES {
        return Err(format!("larger than the {} allowed", units::bytes(MAX_REPORT_BYTES)));
    }
    Ok(())
}

async fn collect(mut body: hyper::body::Incoming) -> Result<Vec<u8>, String> {
    within_limit(body.size_hint().lower())?;
    let mut json = Vec::with_capacity(body.size_hint().lower() as usize);
    while let Some(frame) = body.frame().await {
        if let Some(data) = frame.map_err(broken)?.data_ref() {
            within_limit((json.len() + data.len()) as u64)?;
            json.extend_from_slice(data);
        }
    }
    Ok(json)
}

/// On a thread, so that the deadline holds for a pipe or a dead NFS server too.
async fn load(path: PathBuf) -> Result<Vec<u8>, String> {
    let read = move || {
        let mut json = Vec::new();
        std::fs::File::open(path)?.take(MAX_REPORT_BYTES + 1).read_to_end(&mut json).map(|_| json)
    };
    let json = tokio::task::spawn_blocking(read).await.unwrap_or_else(|error| Err(error.into()));
    let json = json.map_err(|error| format!("cannot read: {error}"))?;
    within_limit(json.len() as u64).map(|()| json)
}
