//! Reads one report, from a daemon or a file. An error is the reason shown for the missing host.

use std::io::Read;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::StatusCode;
use hyper::header::AUTHORIZATION;
use rustls::pki_types::ServerName;
use tokio_rustls::TlsConnector;

use super::target::{Address, Target, host_hint};
use crate::http::{self, Endpoint, Request, tls};
use crate::report::{Report, parse};

/// A host with 128 devices has a report of about a tenth of this size.
const MAX_REPORT_BYTES: u64 = 2 << 20;

pub struct Client {
    /// `None` if no target uses TLS.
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
        let own_name = || tls::server_name(address.name.as_deref().unwrap_or(host));
        let tls = match self.tls.as_ref().filter(|_| address.tls) {
            Some(connector) => {
                Some((connector, self.server_name.clone().map_or_else(own_name, Ok)?))
            }
            None => None,
        };
        let mut request = Request::get_json(address.path(), MAX_REPORT_BYTES);
        if let Some(authorization) = &self.authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        let response = request.send(Endpoint::Tcp { host, port: address.port, tls }).await;
        response.map(hyper::Response::into_body).map_err(|error| match error {
            http::Error::NoResponse(_) if !address.tls => format!("{error}; does it expect --tls?"),
            http::Error::Status(StatusCode::UNAUTHORIZED) => {
                format!("{error}: check --auth.user and --auth.password-file")
            }
            _ => error.to_string(),
        })
    }
}

/// Reads on another thread, so that the timeout also holds for a pipe or a dead NFS server.
async fn load(path: PathBuf) -> Result<Vec<u8>, String> {
    let read = move || {
        let mut json = Vec::new();
        std::fs::File::open(path)?.take(MAX_REPORT_BYTES + 1).read_to_end(&mut json).map(|_| json)
    };
    let json = tokio::task::spawn_blocking(read).await.unwrap_or_else(|error| Err(error.into()));
    let json = json.map_err(|error| format!("cannot read: {error}"))?;
    let fits = json.len() as u64 <= MAX_REPORT_BYTES;
    fits.then_some(json).ok_or_else(|| http::Error::TooLarge(MAX_REPORT_BYTES).to_string())
}
