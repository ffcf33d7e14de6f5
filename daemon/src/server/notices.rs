//! Reads a notice from a request, and checks that its sender may give it.

use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::http::StatusCode;

use super::pool::Peer;
use super::query::{QueryParser, Refusal, bad, check_launcher, forbidden};
use crate::config::Config;
use crate::node::state::marks::change::Delivery;
use crate::report::notice::{MAX_MUTE, MAX_MUTE_REASON_BYTES, Notice};

/// This holds the outcome of a run on 64 ports.
const MAX_BODY_BYTES: usize = 32 << 10;
/// A connection cannot be evicted while it is being answered, so its body must not take long.
const BODY_TIMEOUT: Duration = Duration::from_secs(1);

pub async fn read(
    body: Body,
    peer: Peer,
    parser: &QueryParser,
    config: &Config,
) -> Result<Delivery, Refusal> {
    let Peer::Socket { uid } = peer else {
        return Err(Refusal(
            StatusCode::FORBIDDEN,
            "notices are taken only on the Unix socket".into(),
        ));
    };
    let body = tokio::time::timeout(BODY_TIMEOUT, to_bytes(body, MAX_BODY_BYTES)).await;
    let body = body.map_err(|_| bad("the notice did not arrive in time".into()))?;
    let body = body.map_err(|_| bad(format!("a notice has at most {MAX_BODY_BYTES} bytes")))?;
    let mut notice = serde_json::from_slice(&body).map_err(|it| bad(format!("no notice: {it}")))?;
    let is_trusted = match &mut notice {
        Notice::Run(outcome) => outcome.is_private && parser.trusts(uid, config).await,
        Notice::Drain { launcher, codes } => {
            check_launcher(Some(launcher), config)?;
            codes.retain(|code| code.known().is_some());
            parser.trusts(uid, config).await
        }
        Notice::Mute { .. } | Notice::EndMute | Notice::ForgetBlame if peer != Peer::ROOT => {
            return Err(forbidden("this"));
        }
        Notice::Mute { seconds, .. } if !(1..=MAX_MUTE.as_secs()).contains(seconds) => {
            return Err(bad("a mute lasts from a second to 30 days".into()));
        }
        Notice::Mute { reason, .. } if !(1..=MAX_MUTE_REASON_BYTES).contains(&reason.len()) => {
            return Err(bad(format!(
                "a mute needs a reason of at most {MAX_MUTE_REASON_BYTES} bytes"
            )));
        }
        Notice::Mute { .. } | Notice::EndMute | Notice::ForgetBlame => true,
    };
    Ok(Delivery { notice, uid, is_trusted })
}
