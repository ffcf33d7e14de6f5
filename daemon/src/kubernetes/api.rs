//! Requests to the API server: with a pod's own account, or else through kubectl.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HOST, USER_AGENT};
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use crate::http::tls;

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const PATIENCE: Duration = Duration::from_secs(60);
const MAX_ANSWER_BYTES: usize = 32 << 20;

pub type Error = Box<dyn std::error::Error + Send + Sync>;

pub enum Api {
    Pod {
        host: String,
        port: u16,
    },
    /// It knows every way to log in that a kubeconfig can name. It only reads.
    Kubectl,
}

impl Api {
    /// As client-go's `InClusterConfig`.
    pub fn of_pod() -> Option<Self> {
        let host = std::env::var("KUBERNETES_SERVICE_HOST").ok()?;
        let port = std::env::var("KUBERNETES_SERVICE_PORT").ok()?.parse().ok()?;
        Path::new(ACCOUNT).join("token").exists().then_some(Self::Pod { host, port })
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, String> {
        let json = match self {
            Self::Pod { .. } => self.send(Request::get(path), Bytes::new()).and_then(accepted),
            Self::Kubectl => kubectl(path),
        };
        let parsed = json.and_then(|json| Ok(serde_json::from_slice(&json)?));
        parsed.map_err(|error| format!("cannot get {path}: {error}"))
    }

    /// False if the patch names a version of the object that is no longer the last.
    pub fn patch(&self, path: &str, patch: &serde_json::Value) -> Result<bool, String> {
        let request =
            Request::patch(path).header(CONTENT_TYPE, "application/strategic-merge-patch+json");
        let done = self.send(request, patch.to_string().into()).and_then(|answer| match answer.0 {
            StatusCode::CONFLICT => Ok(false),
            _ => accepted(answer).map(|_| true),
        });
        done.map_err(|error| format!("cannot patch {path}: {error}"))
    }

    /// The files are read each time, since the kubelet renews them.
    fn send(
        &self,
        request: hyper::http::request::Builder,
        body: Bytes,
    ) -> Result<(StatusCode, Bytes), Error> {
        let Self::Pod { host, port } = self else { return Err("this is no pod".into()) };
        let account = Path::new(ACCOUNT);
        let token = std::fs::read_to_string(account.join("token"))?;
        let connector = tls::Options::trusting(account.join("ca.crt")).connector()?;
        let bracketed = if host.contains(':') { format!("[{host}]") } else { host.clone() };
        let request = request
            .header(HOST, format!("{bracketed}:{port}"))
            .header(ACCEPT, "application/json")
            .header(USER_AGENT, concat!("rdma-health/", env!("BUILD_VERSION")))
            .header(AUTHORIZATION, format!("Bearer {}", token.trim()))
            .body(Full::new(body))?;
        within(PATIENCE, async {
            let stream = TcpStream::connect((host.as_str(), *port)).await?;
            exchange(connector.connect(tls::server_name(host)?, stream).await?, request).await
        })
    }
}

/// A refusal comes as an object whose `message` says why.
fn accepted((status, body): (StatusCode, Bytes)) -> Result<Bytes, Error> {
    if status.is_success() {
        return Ok(body);
    }
    let refusal: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
    Err(format!("{status}: {:.500}", refusal["message"].as_str().unwrap_or("no reason given"))
        .into())
}

fn kubectl(path: &str) -> Result<Bytes, Error> {
    let timeout = format!("--request-timeout={}s", PATIENCE.as_secs());
    let done = Command::new("kubectl").args(["get", &timeout, "--raw", path]).output();
    let done = done.map_err(|error| format!("kubectl: {error}"))?;
    if !done.status.success() {
        let complaint = String::from_utf8_lossy(&done.stderr);
        return Err(
            format!("kubectl: {:.500}", complaint.lines().last().unwrap_or("failed")).into()
        );
    }
    Ok(done.stdout.into())
}

pub fn within<T>(
    patience: Duration,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async { tokio::time::timeout(patience, work).await });
    // A name lookup that outlived its deadline is not waited for.
    runtime.shutdown_background();
    outcome.map_err(|_| format!("no answer within {}", humantime::format_duration(patience)))?
}

pub async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: Request<Full<Bytes>>,
) -> Result<(StatusCode, Bytes), Error> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let (head, body) = sender.send_request(request).await?.into_parts();
    Ok((head.status, Limited::new(body, MAX_ANSWER_BYTES).collect().await?.to_bytes()))
}

pub fn query(pairs: &[(&str, &str)]) -> String {
    let given = pairs.iter().filter(|(_, value)| !value.is_empty());
    form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish()
}
