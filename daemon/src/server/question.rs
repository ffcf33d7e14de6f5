//! The query of `/v1/check` and `/v1/report`, and who may ask what.

use std::sync::Arc;

use axum::extract::Query;
use axum::http::{StatusCode, Uri};
use parking_lot::Mutex;
use rdma_health_probes::users::User;
use serde::Deserialize;

use super::gate::{Busy, Gate};
use super::pool::Peer;
use crate::config::Config;
use crate::node::collect::UserCache;
use crate::node::launchers;
use crate::node::rules::Question;
use crate::units;

const MAX_WAITING_LOOKUPS: usize = 64;
/// `LOGIN_NAME_MAX`.
const MAX_USER_NAME: usize = 256;
const MAX_REASON: usize = 1024;

/// An empty value is the same as none, so that a script can pass a variable that is not set.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Parameters {
    launcher: String,
    user: String,
    submitter_memlock: String,
    drained_for: String,
    fresh: String,
}

pub struct Asked {
    pub question: Question,
    pub fresh: bool,
    /// Why the question cannot be answered, through no fault of the caller's.
    pub unanswerable: Option<String>,
}

pub struct Refusal(pub StatusCode, pub String);

impl From<Busy> for Refusal {
    fn from(_: Busy) -> Self {
        Self(StatusCode::TOO_MANY_REQUESTS, "too many such requests are waiting".into())
    }
}

pub struct Reader {
    /// Replaced at each reload.
    directory: Arc<Mutex<Arc<UserCache>>>,
    /// Apart, so that users' lookups never hold up the prolog's.
    root_lookups: Gate,
    user_lookups: Gate,
    /// Who may ask for a new cycle besides root.
    fresh_for: Option<Peer>,
}

impl Reader {
    pub fn new(directory: Arc<Mutex<Arc<UserCache>>>, fresh_uid: Option<u32>) -> Self {
        let gate = || Gate::new(1, MAX_WAITING_LOOKUPS);
        let fresh_for = fresh_uid.map(|uid| Peer::Socket { uid });
        Self { directory, root_lookups: gate(), user_lookups: gate(), fresh_for }
    }

    pub async fn read(&self, uri: &Uri, peer: Peer, config: &Config) -> Result<Asked, Refusal> {
        let bad = |reason: String| Refusal(StatusCode::BAD_REQUEST, reason);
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
        let mut asked = Asked { question, fresh, unanswerable: None };
        if let Some(name) = some(given.user) {
            match self.user(name, peer).await? {
                Ok(user) => asked.question.user = Some(user),
                Err(reason) => asked.unanswerable = Some(reason),
            }
        }
        Ok(asked)
    }

    async fn user(&self, name: String, peer: Peer) -> Result<Result<User, String>, Refusal> {
        let not_yours = || forbidden("user, for anyone but the caller,");
        let Peer::Socket { uid: caller } = peer else { return Err(not_yours()) };
        let turn =
            if caller == 0 { &self.root_lookups } else { &self.user_lookups }.enter().await?;
        let (directory, wanted) = (self.directory.lock().clone(), name.clone());
        let lookup = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            directory.user(&wanted).map_err(|fault| fault.to_string())
        });
        match lookup.await.unwrap_or_else(|error| Err(error.to_string())) {
            Ok(Some(user)) if caller == 0 || caller == user.uid => Ok(Ok(user)),
            Ok(None) if caller == 0 => {
                Err(Refusal(StatusCode::BAD_REQUEST, format!("user: there is none named {name:?}")))
            }
            Ok(_) => Err(not_yours()),
            Err(fault) => Ok(Err(format!("cannot look up the user {name:?}: {fault}"))),
        }
    }
}

pub fn check_launcher(launcher: Option<&str>, config: &Config) -> Result<(), Refusal> {
    match launcher.filter(|name| !launchers::is_served(config, name)) {
        Some(name) => {
            Err(Refusal(StatusCode::BAD_REQUEST, format!("launcher: there is none named {name:?}")))
        }
        None => Ok(()),
    }
}

fn forbidden(what: &str) -> Refusal {
    Refusal(StatusCode::FORBIDDEN, format!("{what} is for root on the Unix socket"))
}
