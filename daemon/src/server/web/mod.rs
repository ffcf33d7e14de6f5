//! Applies TLS, passwords and the rate limit to the TCP listeners, and reloads their files.

mod certificate;
mod clients;
mod file;
mod password;
mod tls;
mod yaml;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;

use super::limiter::Busy;
use super::reply;
use crate::text::printable;
use file::RateLimit;
pub use file::WebConfig;
use password::Passwords;

/// A request triggers a reload of the TLS and password files if the last one is at least this old.
const RELOAD_AFTER: Duration = Duration::from_secs(1);
/// How long a request waits for the files to be read. They may be on a file server that is down.
const RELOAD_TIMEOUT: Duration = Duration::from_secs(1);

pub struct WebAuth {
    path: Option<PathBuf>,
    loaded: Arc<Mutex<Loaded>>,
    passwords: Passwords,
    bucket: Mutex<Bucket>,
}

struct Loaded {
    config: Arc<WebConfig>,
    /// When the files were last read, or `None` while a read is in progress.
    read_at: Option<Instant>,
    error: Option<String>,
}

impl WebAuth {
    pub fn new(path: Option<PathBuf>) -> Result<Self, String> {
        let config = path.as_deref().map(WebConfig::load).transpose()?.unwrap_or_default();
        config.log_warnings();
        let loaded = Loaded { config: config.into(), read_at: Some(Instant::now()), error: None };
        let bucket = Bucket { full_at: Instant::now() }.into();
        Ok(Self { path, loaded: Arc::new(loaded.into()), passwords: Passwords::new(), bucket })
    }

    pub fn uses_tls(&self) -> bool {
        self.loaded.lock().config.tls.is_some()
    }

    pub async fn config(&self) -> Arc<WebConfig> {
        if let Some(path) = &self.path
            && self.loaded.lock().read_at.take_if(|at| at.elapsed() >= RELOAD_AFTER).is_some()
        {
            let (path, loaded) = (path.clone(), self.loaded.clone());
            let reading = tokio::task::spawn_blocking(move || {
                // `replace` must run even after a panic, or the files would never be read again.
                let read = std::panic::catch_unwind(|| WebConfig::load(&path));
                loaded.lock().replace(read.unwrap_or_else(|_| Err("reading it panicked".into())));
            });
            let _ = tokio::time::timeout(RELOAD_TIMEOUT, reading).await;
        }
        self.loaded.lock().config.clone()
    }

    /// Returns the response that refuses the request, or `None` if the request may be served.
    pub async fn refusal(&self, config: &WebConfig, headers: &HeaderMap) -> Option<Response> {
        if config.rate_limit.is_some_and(|limit| !self.bucket.lock().take(limit, Instant::now())) {
            return Some(reply::overloaded("rate_limit is exceeded"));
        }
        if config.users.is_empty() {
            return None;
        }
        match self.passwords.verify(&config.users, headers.get(header::AUTHORIZATION)).await {
            Ok(true) => None,
            Ok(false) => {
                let refusal = reply::error(StatusCode::UNAUTHORIZED, "wrong or no credentials");
                let challenge = [(header::WWW_AUTHENTICATE, "Basic realm=\"rdma-health\"")];
                Some((challenge, refusal).into_response())
            }
            Err(Busy) => Some(reply::overloaded("too many passwords are waiting to be checked")),
        }
    }
}

impl Loaded {
    /// Adopts the new configuration unless it is weaker than the old. A file that is read while
    /// half written is often valid YAML, and must not let more clients in.
    fn replace(&mut self, read: Result<WebConfig, String>) {
        let old = &self.config;
        let read = read.and_then(|new| {
            let both_tls = new.tls.as_ref().zip(old.tls.as_ref());
            let drops_passwords = new.users.is_empty() && !old.users.is_empty();
            if new.tls.is_some() != old.tls.is_some() {
                return Err("turning TLS on or off takes a restart".into());
            }
            if drops_passwords || both_tls.is_some_and(|(new, old)| new.asks_less_than(old)) {
                return Err("turning authentication off or weakening it takes a restart".into());
            }
            if new.warnings != old.warnings {
                new.log_warnings();
            }
            Ok(new)
        });
        let error = read.map(|new| self.config = new.into()).err();
        match &error {
            _ if error == self.error => {}
            Some(error) => log::error!("keeping the old web configuration: {}", printable(error)),
            None => log::info!("the web configuration loads again"),
        }
        (self.error, self.read_at) = (error, Some(Instant::now()));
    }
}

struct Bucket {
    full_at: Instant,
}

impl Bucket {
    fn take(&mut self, limit: RateLimit, now: Instant) -> bool {
        let refill = self.full_at.saturating_duration_since(now).saturating_add(limit.interval);
        let allowed = refill <= limit.interval.saturating_mul(limit.burst);
        if allowed {
            self.full_at = now.checked_add(refill).unwrap_or(self.full_at);
        }
        allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bucket_allows_a_burst_and_then_one_request_in_each_interval() {
        let (start, limit) =
            (Instant::now(), RateLimit { interval: Duration::from_secs(10), burst: 2 });
        let mut bucket = Bucket { full_at: start };
        let allowed = [0, 0, 0, 9, 10, 10, 100, 100, 100]
            .map(|second| bucket.take(limit, start + Duration::from_secs(second)));
        assert_eq!(allowed, [true, true, false, false, true, false, true, true, false]);
    }
}
