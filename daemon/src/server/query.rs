//! Parses the query of `/v1/check` and `/v1/report`, and checks that the caller may ask it.

use std::sync::Arc;

use axum::extract::Query;
use axum::http::{StatusCode, Uri};
use parking_lot::Mutex;
use rdma_health_probes::users::User;
use serde::Deserialize;

use super::limiter::{Busy, Limiter};
use super::pool::Peer;
use crate::config::Config;
use crate::node::collect::UserCache;
use crate::node::launchers;
use crate::node::rules::Question;
use crate::units;

const MAX_WAITING_LOOKUPS: usize = 64;
/// The value of `LOGIN_NAME_MAX` on Linux.
const MAX_USER_NAME: usize = 256;
const MAX_REASON: usize = 1024;

/// An empty value counts as an absent parameter, so that a script can pass an unset variable.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Parameters {
    launcher: String,
    user: String,
    submitter_memlock: String,
    drained_for: String,
    fresh: String,
}

pub struct ParsedQuery {
    pub question: Question,
    pub fresh: bool,
    /// Why the user could not be looked up. The answer is then unknown, and not a client error.
    pub lookup_error: Option<String>,
}

pub struct Refusal(pub StatusCode, pub String);

impl From<Busy> for Refusal {
    fn from(_: Busy) -> Self {
        Self(StatusCode::TOO_MANY_REQUESTS, "too many such requests are waiting".into())
    }
}

pub struct QueryParser {
    /// A reload of the configuration replaces the cache.
    user_cache: Arc<Mutex<Arc<UserCache>>>,
    /// Root has its own queue, so that other users' lookups never delay a scheduler's prolog.
    root_lookups: Limiter,
    user_lookups: Limiter,
    /// Who may ask for a new cycle besides root.
    fresh_for: Option<Peer>,
}

impl QueryParser {
    pub fn new(user_cache: Arc<Mutex<Arc<UserCache>>>, fresh_uid: Option<u32>) -> Self {
        let limiter = || Limiter::new(1, MAX_WAITING_LOOKUPS);
        let fresh_for = fresh_uid.map(|uid| Peer::Socket { uid });
        Self { user_cache, root_lookups: limiter(), user_lookups: limiter(), fresh_for }
    }

    pub async fn parse(
        &self,
        uri: &Uri,
        peer: Peer,
        config: &Config,
    ) -> Result<ParsedQuery, Refusal> {
        let Query(given) =
            Query::<Parameters>::try_from_uri(uri).map_err(|error| bad(error.body_text()))?;
        let some = |value: String| (!value.is_empty()).then_some(value);

        let fresh = match given.fresh.to_ascii_lowercase().as_str() {
            "1" | "true" => true,
            "" | "0" | "false" => false,
            other => return Err(bad(format!("fresh: {other:?} is not 1, 0, true or false"))),
        };
        let launcher = some(given.launcher);
        check_launcher(launcher.as_deref(), config)?;
        let submitter_memlock = some(given.submitter_memlock)
            .map(|limit| units::parse_limit(&limit))
            .transpose()
            .map_err(|error| bad(format!("submitter_memlock: {error}")))?;
        if given.user.len() > MAX_USER_NAME || given.user.contains(char::is_control) {
            return Err(bad("user: not a user name".into()));
        }
        if given.drained_for.len() > MAX_REASON {
            return Err(bad(format!("drained_for: longer than {MAX_REASON} bytes")));
        }
        if fresh && peer != Peer::ROOT && Some(peer) != self.fresh_for {
            return Err(forbidden("fresh"));
        }

        let hide_names = matches!(peer, Peer::Tcp(_)) && !config.show_names_on_tcp;
        let drained_for = some(given.drained_for);
        let question =
            Question { launcher, user: None, submitter_memlock, drained_for, hide_names };
        let mut parsed = ParsedQuery { question, fresh, lookup_error: None };
        if let Some(name) = some(given.user) {
            match self.user(name, peer).await? {
                Ok(user) => parsed.question.user = Some(user),
                Err(reason) => parsed.lookup_error = Some(reason),
            }
        }
        Ok(parsed)
    }

    /// Whether a user is root or is in `trusted_users`. A name that cannot be looked up is nobody's.
    pub async fn trusts(&self, uid: u32, config: &Config) -> bool {
        let names = config.preflight.trusted_users.clone();
        if uid == 0 || names.is_empty() {
            return uid == 0;
        }
        let Ok(permit) = self.user_lookups.enter().await else { return false };
        let user_cache = self.user_cache.lock().clone();
        let lookup = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            names.iter().any(|name| matches!(user_cache.user(name), Ok(Some(it)) if it.uid == uid))
        });
        lookup.await.unwrap_or(false)
    }

    async fn user(&self, name: String, peer: Peer) -> Result<Result<User, String>, Refusal> {
        let not_yours = || forbidden("user, other than the caller,");
        let Peer::Socket { uid: caller } = peer else { return Err(not_yours()) };
        let permit =
            if caller == 0 { &self.root_lookups } else { &self.user_lookups }.enter().await?;
        let (user_cache, wanted) = (self.user_cache.lock().clone(), name.clone());
        let lookup = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            user_cache.user(&wanted).map_err(|fault| fault.to_string())
        });
        match lookup.await.unwrap_or_else(|error| Err(error.to_string())) {
            Ok(Some(user)) if caller == 0 || caller == user.uid => Ok(Ok(user)),
            Ok(None) if caller == 0 => Err(bad(format!("user: there is none named {name:?}"))),
            Ok(_) => Err(not_yours()),
            Err(fault) => Ok(Err(format!("cannot look up the user {name:?}: {fault}"))),
        }
    }
}

pub fn check_launcher(launcher: Option<&str>, config: &Config) -> Result<(), Refusal> {
    let unknown = launcher.filter(|name| !launchers::is_served(config, name));
    unknown.map_or(Ok(()), |name| Err(bad(format!("launcher: there is none named {name:?}"))))
}

pub fn bad(reason: String) -> Refusal {
    Refusal(StatusCode::BAD_REQUEST, reason)
}

pub fn forbidden(what: &str) -> Refusal {
    Refusal(StatusCode::FORBIDDEN, format!("{what} is allowed only for root on the Unix socket"))
}
