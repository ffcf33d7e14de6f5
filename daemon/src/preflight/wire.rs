//! What ranks send each other.
//!
//! Rank 0 greets first, with the magic, the version, a nonce and its credential, and the other rank
//! answers with the first three. From then on they take turns with frames: a length, that much JSON,
//! and a tag that only a holder of the run's key can make, for this place in this connection alone.

use std::io;

use rdma_health_probes::verbs::traffic::{Outcome, Task};
use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::run_key::RunKey;
use crate::preflight::campaign::Loss;
use crate::preflight::results::Examination;
use crate::report::Status;

const MAGIC: [u8; 8] = *b"rdmahlth";
/// Changes with any of the types below. All ranks of a run need the same.
const VERSION: u16 = 2;
const TAG_BYTES: usize = 32;
/// Until a frame's tag has been checked, its sender may be anybody.
const MAX_FIRST_FRAME_BYTES: usize = 512;
/// An order for 32 ports with 16 links each takes about 100 KiB.
const MAX_FRAME_BYTES: usize = 512 << 10;

/// The first frame of each connection.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub rank: u32,
    /// Tells a rank that connects again from a second process with its number.
    pub process: u64,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Welcome {
    /// With how often the rank must call while it works.
    Admitted {
        pulse_ms: u32,
    },
    Refused(String),
    /// From another rank than 0, with where that is.
    Elsewhere(std::net::SocketAddr),
}

/// Repeating one does no harm.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Call {
    /// The number of the last order that the rank has had.
    pub order: u32,
    /// To that order.
    pub answer: Option<Answer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    pub news: News,
    /// Set when rank 0 has no descriptor to spare. It then hangs up, and an idle rank calls again
    /// after this long.
    pub call_again_ms: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum News {
    Nothing,
    Order(u32, Order),
    End(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub status: Status,
    pub may_start: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    Examine,
    /// At most one task for each port, by its place in the examination.
    Work(Vec<(u8, Task)>),
    /// The last before a command may start.
    Prepare,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Examined(Examination),
    /// In the order of the tasks.
    Done(Vec<Result<Outcome, Loss>>),
    /// Whether the rank will start its command if it is told to.
    Prepared(bool),
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("another program listens there")]
    Foreign,
    #[error(
        "it runs another release of rdma-health, with version {0} of the protocol, not {VERSION}"
    )]
    Version(u16),
    #[error("it belongs to another run, or has another RDMA_HEALTH_RUN_KEY")]
    OtherRun,
    #[error("{0}")]
    Credential(String),
    #[error("rank {0} lacks the secret")]
    WithoutSecret(u32),
    #[error("a message of {0} bytes is past the limit")]
    TooLong(usize),
    #[error("a message is malformed: {0}")]
    Malformed(#[from] serde_json::Error),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Lead,
    Member,
}

pub struct Channel<S> {
    stream: S,
    key: hmac::Key,
    key_without_secret: hmac::Key,
    /// Why the member does not have rank 0's secret. The channel then carries only its hello and a refusal.
    pub lack_of_secret: Option<String>,
    side: Side,
    /// In both directions.
    frames: u64,
}

pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).map_err(|_| io::Error::other("no random numbers"))?;
    Ok(bytes)
}

/// 128 random bits, in hexadecimal.
pub fn random_text() -> io::Result<String> {
    Ok(format!("{:032x}", u128::from_ne_bytes(random()?)))
}

impl<S: AsyncRead + AsyncWrite + Unpin> Channel<S> {
    /// A member sends nothing to a program that has not greeted it.
    pub async fn greet(mut stream: S, run_key: &RunKey, side: Side) -> Result<Self, Error> {
        let (own, mut theirs, mut magic) = (random::<16>()?, [0; 16], [0; 8]);
        let greeting = [&MAGIC[..], &VERSION.to_be_bytes(), &own].concat();
        let (credential, mut run_secret) = run_key.as_rank_0();
        if side == Side::Lead {
            let length = (credential.len() as u16).to_be_bytes();
            stream.write_all(&[&greeting, &length[..], credential.as_bytes()].concat()).await?;
        }
        stream.read_exact(&mut magic).await?;
        if magic != MAGIC {
            return Err(Error::Foreign);
        }
        match stream.read_u16().await? {
            VERSION => stream.read_exact(&mut theirs).await?,
            other => return Err(Error::Version(other)),
        };
        let mut lack_of_secret = None;
        if side == Side::Member {
            let mut credential = vec![0; stream.read_u16().await?.into()];
            stream.read_exact(&mut credential).await?;
            stream.write_all(&greeting).await?;
            let credential = String::from_utf8_lossy(&credential).into();
            run_secret = run_key.as_another(credential).await.unwrap_or_else(|why| {
                lack_of_secret = Some(why);
                run_key.without_secret()
            });
        }
        let nonces = if side == Side::Lead { [own, theirs] } else { [theirs, own] };
        let key_from = |secret: &[u8]| {
            let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), nonces.as_flattened());
            hmac::Key::new(hmac::HMAC_SHA256, tag.as_ref())
        };
        let (key, key_without_secret) =
            (key_from(&run_secret), key_from(&run_key.without_secret()));
        Ok(Self { stream, key, key_without_secret, lack_of_secret, side, frames: 0 })
    }

    /// What the tag of the next frame covers.
    fn signed(&mut self, is_from_lead: bool, json: &[u8]) -> Vec<u8> {
        self.frames += 1;
        [&self.frames.to_be_bytes(), &[u8::from(is_from_lead)][..], json].concat()
    }

    pub async fn send(&mut self, message: &impl Serialize) -> Result<(), Error> {
        let json = serde_json::to_vec(message)?;
        if json.len() > MAX_FRAME_BYTES {
            return Err(Error::TooLong(json.len()));
        }
        let signed = self.signed(self.side == Side::Lead, &json);
        let tag = hmac::sign(&self.key, &signed);
        let frame = [&(json.len() as u32).to_be_bytes(), &json[..], tag.as_ref()].concat();
        Ok(self.stream.write_all(&frame).await?)
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        let (json, signed, tag) = self.read_frame().await?;
        hmac::verify(&self.key, &signed, &tag).map_err(|_| Error::OtherRun)?;
        Ok(serde_json::from_slice(&json)?)
    }

    /// For rank 0. The hello of a rank that lacks the secret is answered here, and is an error.
    pub async fn receive_hello(&mut self) -> Result<Hello, Error> {
        let (json, signed, tag) = self.read_frame().await?;
        if hmac::verify(&self.key, &signed, &tag).is_ok() {
            return Ok(serde_json::from_slice(&json)?);
        }
        hmac::verify(&self.key_without_secret, &signed, &tag).map_err(|_| Error::OtherRun)?;
        let Hello { rank, .. } = serde_json::from_slice(&json)?;
        self.key = self.key_without_secret.clone();
        self.send(&Welcome::Refused(String::new())).await?;
        Err(Error::WithoutSecret(rank))
    }

    /// The JSON, what its tag should cover, and the tag.
    async fn read_frame(&mut self) -> Result<(Vec<u8>, Vec<u8>, Vec<u8>), Error> {
        let length = self.stream.read_u32().await? as usize;
        if length > if self.frames < 2 { MAX_FIRST_FRAME_BYTES } else { MAX_FRAME_BYTES } {
            return Err(Error::TooLong(length));
        }
        let mut frame = vec![0; length + TAG_BYTES];
        self.stream.read_exact(&mut frame).await?;
        let tag = frame.split_off(length);
        let signed = self.signed(self.side == Side::Member, &frame);
        Ok((frame, signed, tag))
    }

    /// Ends when the other side hangs up, or speaks out of turn.
    pub async fn broken(&mut self) {
        let _ = self.stream.read_u8().await;
    }
}

/// For the fuzzer. Receives `bytes` from a stranger, and then each line of them as a frame with
/// the right tag. Gives the calls among those.
#[cfg(any(test, feature = "fuzzing"))]
pub async fn receive_every_way(bytes: &[u8]) -> Vec<Call> {
    for side in [Side::Lead, Side::Member] {
        let stream = tokio::io::join(bytes, tokio::io::sink());
        if let Ok(mut channel) = Channel::greet(stream, &RunKey::plain(b"key"), side).await {
            assert!(channel.receive::<serde::de::IgnoredAny>().await.is_err(), "a forged frame");
        }
    }
    let key = hmac::Key::new(hmac::HMAC_SHA256, b"key");
    let mut calls = Vec::new();
    for json in bytes.split(|&byte| byte == b'\n') {
        let signed = [&3u64.to_be_bytes(), &[0][..], json].concat();
        let tag = hmac::sign(&key, &signed);
        let frame = [&(json.len() as u32).to_be_bytes(), json, tag.as_ref()].concat();
        let channel = || {
            let stream = tokio::io::join(&frame[..], tokio::io::sink());
            let (key, key_without_secret) = (key.clone(), key.clone());
            Channel {
                stream,
                key,
                key_without_secret,
                lack_of_secret: None,
                side: Side::Lead,
                frames: 2,
            }
        };
        let _ = channel().receive::<Hello>().await;
        let _ = channel().receive::<Welcome>().await;
        let _ = channel().receive::<Reply>().await;
        calls.extend(channel().receive::<Call>().await);
    }
    calls
}

#[cfg(test)]
mod tests {
    use tokio::io::{DuplexStream, duplex};

    use super::*;

    async fn pair(member_key: &[u8]) -> (Channel<DuplexStream>, Channel<DuplexStream>) {
        let (lead, member) = duplex(2 * MAX_FRAME_BYTES);
        let keys = [b"key", member_key].map(RunKey::plain);
        let lead = Channel::greet(lead, &keys[0], Side::Lead);
        tokio::try_join!(lead, Channel::greet(member, &keys[1], Side::Member)).unwrap()
    }

    #[tokio::test]
    async fn a_frame_is_taken_only_with_the_key_and_only_once() {
        let (mut lead, mut member) = pair(b"key").await;
        member.send(&7).await.unwrap();
        assert_eq!(lead.receive::<u8>().await.unwrap(), 7);
        member.frames -= 1;
        member.send(&7).await.unwrap();
        assert!(matches!(lead.receive::<u8>().await, Err(Error::OtherRun)));

        let (mut lead, mut stranger) = pair(b"other").await;
        stranger.send(&7).await.unwrap();
        assert!(matches!(lead.receive::<u8>().await, Err(Error::OtherRun)));
    }

    #[tokio::test]
    async fn a_frame_past_the_limit_is_refused_by_its_length_alone() {
        for (frames, limit) in [(0, MAX_FIRST_FRAME_BYTES), (2, MAX_FRAME_BYTES)] {
            let (mut lead, mut member) = pair(b"key").await;
            (lead.frames, member.frames) = (frames, frames);
            member.send(&"x".repeat(limit - 2)).await.unwrap();
            assert!(lead.receive::<String>().await.is_ok());
            member.stream.write_u32(limit as u32 + 1).await.unwrap();
            assert!(matches!(lead.receive::<String>().await, Err(Error::TooLong(_))));
        }
    }

    #[tokio::test]
    async fn a_member_says_nothing_to_another_program_or_version() {
        for (greeting, why) in
            [(&b"SSH-2.0-OpenSSH"[..], "another program"), (b"rdmahlth\0\x09", "version 9")]
        {
            let mut said = Vec::new();
            let greeted = Channel::greet(
                tokio::io::join(greeting, &mut said),
                &RunKey::plain(b"key"),
                Side::Member,
            )
            .await;
            assert!(greeted.err().unwrap().to_string().contains(why));
            assert!(said.is_empty());
        }
    }
}
