//! Sends requests to the API server, with the pod's service account or else through kubectl.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use hyper::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use hyper::{Response, StatusCode};
use serde::de::DeserializeOwned;

use crate::http::{Endpoint, Request, tls};

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_RESPONSE_BYTES: u64 = 32 << 20;

type Error = Box<dyn std::error::Error + Send + Sync>;

pub enum Api {
    Pod {
        host: String,
        port: u16,
    },
    /// Used outside a pod, and only to read, as kubectl supports every login of a kubeconfig.
    Kubectl,
}

impl Api {
    /// Finds the API server as client-go's `InClusterConfig` does. Returns `None` outside a pod.
    pub fn of_pod() -> Option<Self> {
        let host = std::env::var("KUBERNETES_SERVICE_HOST").ok()?;
        let port = std::env::var("KUBERNETES_SERVICE_PORT").ok()?.parse().ok()?;
        Path::new(ACCOUNT).join("token").exists().then_some(Self::Pod { host, port })
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, String> {
        let json = match self {
            Self::Pod { .. } => {
                self.send(Request::get(path, MAX_RESPONSE_BYTES)).and_then(accepted)
            }
            Self::Kubectl => kubectl(path),
        };
        let parsed = json.and_then(|json| Ok(serde_json::from_slice(&json)?));
        parsed.map_err(|error| format!("cannot get {path}: {error}"))
    }

    /// Returns false on a conflict: the object has changed since the patch's `resourceVersion`.
    pub fn patch(&self, path: &str, patch: &serde_json::Value) -> Result<bool, String> {
        let request = Request::patch(path, patch.to_string(), MAX_RESPONSE_BYTES)
            .header(CONTENT_TYPE, "application/strategic-merge-patch+json");
        let done = self.send(request).and_then(|response| match response.status() {
            StatusCode::CONFLICT => Ok(false),
            _ => accepted(response).map(|_| true),
        });
        done.map_err(|error| format!("cannot patch {path}: {error}"))
    }

    /// The token and the CA file are read for each request, because the kubelet renews them.
    fn send(&self, request: Request) -> Result<Response<Vec<u8>>, Error> {
        let Self::Pod { host, port } = self else {
            return Err("this program is not running in a pod".into());
        };
        let account = Path::new(ACCOUNT);
        let token = std::fs::read_to_string(account.join("token"))?;
        let ca_file = Some(account.join("ca.crt"));
        let connector = tls::Options { ca_file, ..Default::default() }.connector()?;
        let request = request
            .header(ACCEPT, "application/json")
            .header(USER_AGENT, concat!("rdma-health/", env!("BUILD_VERSION")))
            .header(AUTHORIZATION, &format!("Bearer {}", token.trim()));
        let tls = Some((&connector, tls::server_name(host)?));
        Ok(request.send_within(Endpoint::Tcp { host, port: *port, tls }, TIMEOUT)?)
    }
}

/// Returns the body of a success. For a refusal, the API server gives the reason in `message`.
fn accepted(response: Response<Vec<u8>>) -> Result<Vec<u8>, Error> {
    let (status, body) = (response.status(), response.into_body());
    if status.is_success() {
        return Ok(body);
    }
    let refusal: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
    Err(format!("{status}: {:.500}", refusal["message"].as_str().unwrap_or("no reason given"))
        .into())
}

fn kubectl(path: &str) -> Result<Vec<u8>, Error> {
    let timeout = format!("--request-timeout={}s", TIMEOUT.as_secs());
    let done = Command::new("kubectl").args(["get", &timeout, "--raw", path]).output();
    let done = done.map_err(|error| format!("kubectl: {error}"))?;
    if !done.status.success() {
        let stderr = String::from_utf8_lossy(&done.stderr);
        let complaint = stderr.lines().last().unwrap_or("failed");
        return Err(format!("kubectl: {complaint:.500}").into());
    }
    Ok(done.stdout)
}
