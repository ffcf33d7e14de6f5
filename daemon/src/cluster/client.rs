//! Reads one report, from a daemon or a file. An error is the reason shown for the missing host.

use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::StatusCode;
use hyper::header::AUTHORIZATION;
use rustls::pki_types::ServerName;
use tokio_rustls::TlsConnector;

use super::target::{Address, REPORT_PATH, Target, host_hint};
use super::{Options, folder};
use crate::http::{self, Endpoint, Request, tls};
use crate::report::{Report, parse};

/// This is about ten times the size of the report of a host with 128 devices.
const MAX_REPORT_BYTES: u64 = 2 << 20;

pub struct Client {
    /// `None` if no target uses TLS.
    tls: Option<TlsConnector>,
    server_name: Option<ServerName<'static>>,
    authorization: Option<String>,
}

/// The header for basic authentication. The password is the file's first line.
fn authorization((user, password_file): &(String, PathBuf)) -> Result<String, String> {
    let content = std::fs::read_to_string(password_file)
        .map_err(|error| format!("{}: {error}", password_file.display()))?;
    let password =
        content.trim_start_matches('\u{feff}').split(['\r', '\n']).next().unwrap_or_default();
    Ok(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
}

impl Client {
    pub fn new(options: &Options, targets: &[Target]) -> Result<Self, String> {
        let uses_tls = targets.iter().any(|it| matches!(it, Target::Daemon(to) if to.tls));
        Ok(Self {
            tls: uses_tls.then(|| options.tls.connector()).transpose()?,
            server_name: options.tls.server_name.clone(),
            authorization: options.credentials.as_ref().map(authorization).transpose()?,
        })
    }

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
        let connector = self.tls.as_ref().filter(|_| address.tls);
        let name = connector.map(|_| self.server_name.clone().map_or_else(own_name, Ok));
        let tls = connector.zip(name.transpose()?);
        let path = address.path.as_deref().unwrap_or(REPORT_PATH);
        let mut request = Request::get_json(path, MAX_REPORT_BYTES);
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
    let read = move || folder::read_start(&path, MAX_REPORT_BYTES + 1);
    let json = tokio::task::spawn_blocking(read).await.unwrap_or_else(|error| Err(error.into()));
    let json = json.map_err(|error| format!("cannot read: {error}"))?;
    let fits = json.len() as u64 <= MAX_REPORT_BYTES;
    fits.then_some(json).ok_or_else(|| http::Error::TooLarge(MAX_REPORT_BYTES).to_string())
}
