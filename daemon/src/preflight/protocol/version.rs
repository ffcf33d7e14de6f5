//! What ranks of different releases say to each other, so that an upgrade stops no job.
//!
//! Such ranks cannot pass traffic. They share only the messages that this module's test pins:
//! rank 0 asks for the examination, of which it takes the host's name, and later sends its
//! decision. Those messages, the greeting and the frames must stay the same in every release.

use serde::Deserialize;

use super::{CommandResult, Request};
use crate::preflight::results::Examination;

/// Must change whenever a message changes.
pub const VERSION: u16 = 5;
/// The version of release 0.1.0, which has no MUNGE credential and does not mark its nonce.
pub const FIRST_VERSION: u16 = 1;
/// Begins a nonce that holds a version. Release 0.1.0 hangs up on any other change to a greeting.
const MARK: [u8; 4] = *b"vers";

pub type Nonce = [u8; 16];

/// Makes a greeting's nonce, which tells this release's version.
pub fn marked_nonce(mut random: Nonce) -> Nonce {
    random[..6].copy_from_slice(&[&MARK[..], &VERSION.to_be_bytes()].concat());
    random
}

/// The version of the rank that sent `nonce`.
pub fn version_in(nonce: &Nonce) -> u16 {
    if nonce.starts_with(&MARK) { u16::from_be_bytes([nonce[4], nonce[5]]) } else { FIRST_VERSION }
}

/// The part of a [`Request`] that has the same form in every version.
#[derive(Deserialize)]
pub struct CommonRequest {
    order: u32,
    answer: Option<CommonResult>,
}

#[derive(Deserialize)]
enum CommonResult {
    Examined { host: String },
}

impl From<CommonRequest> for Request {
    fn from(CommonRequest { order, answer }: CommonRequest) -> Self {
        let examined = |CommonResult::Examined { host }| {
            CommandResult::Examined(Examination { host, ..Examination::default() })
        };
        Self { last_command: order, result: answer.map(examined) }
    }
}

#[cfg(test)]
mod tests {
    use serde::Serialize;
    use serde::de::DeserializeOwned;

    use super::*;
    use crate::preflight::protocol::{Hello, HelloReply, Response};

    fn assert_kept<T: Serialize + DeserializeOwned>(json: &str) {
        assert_eq!(serde_json::to_string(&serde_json::from_str::<T>(json).unwrap()).unwrap(), json);
    }

    #[test]
    fn the_messages_that_all_versions_share_keep_their_form() {
        assert_kept::<Hello>(r#"{"rank":1,"process":7}"#);
        assert_kept::<Vec<HelloReply>>(
            r#"[{"Admitted":{"pulse_ms":5}},{"Refused":""},{"Elsewhere":"127.0.0.1:1"}]"#,
        );
        assert_kept::<Request>(r#"{"order":0,"answer":null}"#);
        assert_kept::<Request>(r#"{"order":2,"answer":{"Done":[]}}"#);
        for news in [
            r#""Nothing""#,
            r#"{"Order":[1,"Examine"]}"#,
            r#"{"Order":[2,{"Work":[]}]}"#,
            r#"{"End":{"status":"ok","may_start":true}}"#,
        ] {
            assert_kept::<Response>(&format!(r#"{{"news":{news},"call_again_ms":20}}"#));
        }
    }

    #[test]
    fn only_the_host_is_taken_from_another_versions_examination() {
        let json = r#"{"order":1,"answer":{"Examined":{"host":"n7","status":"fail","ports":9}}}"#;
        let request = Request::from(serde_json::from_str::<CommonRequest>(json).unwrap());
        let examination = Examination { host: "n7".into(), ..Examination::default() };
        assert_eq!(request.result, Some(CommandResult::Examined(examination)));
    }

    #[test]
    fn a_nonce_tells_its_senders_version() {
        assert_eq!(version_in(&marked_nonce([7; 16])), VERSION);
        assert_eq!(version_in(&[7; 16]), FIRST_VERSION);
    }
}
