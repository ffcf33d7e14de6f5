//! A connection whose messages are signed with the run's key.
//!
//! Rank 0 greets first, with the magic and a nonce that holds its version, and the other rank
//! answers in kind. Rank 0 then sends its MUNGE credential. After that they take turns with frames:
//! a length, that much JSON, and an HMAC tag. The tag covers both nonces, the frame's number and
//! its direction, so a frame cannot be replayed.

use std::io;

use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::version::{CommonRequest, marked_nonce, version_in};
use super::{FIRST_VERSION, Hello, HelloReply, Request, RunKey, VERSION};

const MAGIC: [u8; 8] = *b"rdmahlth";
/// Follows the magic, and stands for the form of the greeting and the frames.
const FRAMING: u16 = 1;
const TAG_BYTES: usize = 32;
/// The first frame from each side must be small, because its sender is not yet authenticated.
const MAX_FIRST_FRAME_BYTES: usize = 512;
/// The size limit for later frames. A command for 32 ports with 16 links each is about 100 KiB.
const MAX_FRAME_BYTES: usize = 512 << 10;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("another program listens there")]
    OtherProgram,
    #[error("it runs another version of rdma-health, whose greeting has the unknown form {0}")]
    Framing(u16),
    #[error("it belongs to another run, or has another RDMA_HEALTH_RUN_KEY")]
    OtherRun,
    #[error("{0}")]
    Credential(String),
    #[error("rank {0} lacks the secret")]
    WithoutSecret(u32),
    #[error("a message of {0} bytes is over the size limit")]
    TooLong(usize),
    #[error("a message is malformed: {0}")]
    Malformed(#[from] serde_json::Error),
}

/// Rank 0 is the server, even on a connection that it opened itself.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Server,
    Client,
}

pub struct Channel<S> {
    stream: S,
    key: hmac::Key,
    /// Signs only a client's notice that it lacks the MUNGE secret, and the refusal of that client.
    fallback_key: hmac::Key,
    /// Why this client could not get rank 0's MUNGE secret.
    pub secret_error: Option<String>,
    pub peer_version: u16,
    side: Side,
    /// How many frames have passed, in both directions together.
    frames: u64,
}

pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).map_err(|_| io::Error::other("no random numbers"))?;
    Ok(bytes)
}

impl<S: AsyncRead + AsyncWrite + Unpin> Channel<S> {
    /// Exchanges greetings. A client sends nothing to a program that has not greeted it correctly.
    pub async fn greet(mut stream: S, run_key: &RunKey, side: Side) -> Result<Self, Error> {
        let (own, mut theirs, mut magic) = (marked_nonce(random()?), [0; 16], [0; 8]);
        let greeting = [&MAGIC[..], &FRAMING.to_be_bytes(), &own].concat();
        if side == Side::Server {
            stream.write_all(&greeting).await?;
        }
        stream.read_exact(&mut magic).await?;
        if magic != MAGIC {
            return Err(Error::OtherProgram);
        }
        match stream.read_u16().await? {
            FRAMING => stream.read_exact(&mut theirs).await?,
            other => return Err(Error::Framing(other)),
        };
        if side == Side::Client {
            stream.write_all(&greeting).await?;
        }
        let peer_version = version_in(&theirs);
        let secret = match side {
            _ if peer_version == FIRST_VERSION => Ok(run_key.base().to_vec()),
            Side::Server => {
                let (credential, secret) = run_key.for_server();
                let length = (credential.len() as u16).to_be_bytes();
                stream.write_all(&[&length[..], credential.as_bytes()].concat()).await?;
                Ok(secret)
            }
            Side::Client => {
                let mut credential = vec![0; stream.read_u16().await?.into()];
                stream.read_exact(&mut credential).await?;
                run_key.for_client(String::from_utf8_lossy(&credential).into()).await
            }
        };
        let nonces = if side == Side::Server { [own, theirs] } else { [theirs, own] };
        let derive = |secret: &[u8]| {
            let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), nonces.as_flattened());
            hmac::Key::new(hmac::HMAC_SHA256, tag.as_ref())
        };
        let fallback_key = derive(&run_key.without_secret());
        let key = secret.as_deref().map_or_else(|_| fallback_key.clone(), derive);
        Ok(Self {
            stream,
            key,
            fallback_key,
            secret_error: secret.err(),
            peer_version,
            side,
            frames: 0,
        })
    }

    /// Counts a frame, and returns the bytes that its tag covers.
    fn signed_bytes(&mut self, is_from_server: bool, json: &[u8]) -> Vec<u8> {
        self.frames += 1;
        [&self.frames.to_be_bytes(), &[u8::from(is_from_server)][..], json].concat()
    }

    fn frame(&mut self, json: &[u8]) -> Vec<u8> {
        let signed = self.signed_bytes(self.side == Side::Server, json);
        [&(json.len() as u32).to_be_bytes(), json, hmac::sign(&self.key, &signed).as_ref()].concat()
    }

    pub async fn send(&mut self, message: &impl Serialize) -> Result<(), Error> {
        let json = serde_json::to_vec(message)?;
        if json.len() > MAX_FRAME_BYTES {
            return Err(Error::TooLong(json.len()));
        }
        let frame = self.frame(&json);
        Ok(self.stream.write_all(&frame).await?)
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        let (json, signed, tag) = self.read_frame().await?;
        hmac::verify(&self.key, &signed, &tag).map_err(|_| Error::OtherRun)?;
        Ok(serde_json::from_slice(&json)?)
    }

    pub async fn receive_request(&mut self) -> Result<Request, Error> {
        match self.peer_version {
            VERSION => self.receive().await,
            _ => Ok(self.receive::<CommonRequest>().await?.into()),
        }
    }

    /// Receives a client's hello. A client that lacks the MUNGE secret is refused here.
    pub async fn receive_hello(&mut self) -> Result<Hello, Error> {
        let (json, signed, tag) = self.read_frame().await?;
        if hmac::verify(&self.key, &signed, &tag).is_ok() {
            return Ok(serde_json::from_slice(&json)?);
        }
        hmac::verify(&self.fallback_key, &signed, &tag).map_err(|_| Error::OtherRun)?;
        let Hello { rank, .. } = serde_json::from_slice(&json)?;
        self.key = self.fallback_key.clone();
        self.send(&HelloReply::Refused(String::new())).await?;
        Err(Error::WithoutSecret(rank))
    }

    /// Returns the frame's JSON, the bytes that its tag should cover, and the tag.
    async fn read_frame(&mut self) -> Result<(Vec<u8>, Vec<u8>, Vec<u8>), Error> {
        let length = self.stream.read_u32().await? as usize;
        if length > if self.frames < 2 { MAX_FIRST_FRAME_BYTES } else { MAX_FRAME_BYTES } {
            return Err(Error::TooLong(length));
        }
        let mut frame = vec![0; length + TAG_BYTES];
        self.stream.read_exact(&mut frame).await?;
        let tag = frame.split_off(length);
        let signed = self.signed_bytes(self.side == Side::Client, &frame);
        Ok((frame, signed, tag))
    }

    /// Waits until the other side closes the connection, or sends when it is not its turn.
    pub async fn closed(&mut self) {
        let _ = self.stream.read_u8().await;
    }
}

/// Receives the fuzzer's `bytes` from an unauthenticated peer, and then each of their lines as a
/// correctly signed frame. Returns the lines that are requests.
#[cfg(any(test, feature = "fuzzing"))]
pub async fn receive_every_way(bytes: &[u8]) -> Vec<super::Request> {
    use tokio::io::{Join, Sink, join, sink};
    fn channel(input: &[u8], side: Side) -> Channel<Join<&[u8], Sink>> {
        let [key, fallback_key] = [b"key"; 2].map(|it| hmac::Key::new(hmac::HMAC_SHA256, it));
        let stream = join(input, sink());
        Channel {
            stream,
            key,
            fallback_key,
            secret_error: None,
            peer_version: VERSION,
            side,
            frames: 2,
        }
    }
    let (key, mut requests) = (RunKey::plain(b"key"), Vec::new());
    for side in [Side::Server, Side::Client] {
        if let Ok(mut channel) = Channel::greet(join(bytes, sink()), &key, side).await {
            assert!(channel.receive::<serde::de::IgnoredAny>().await.is_err(), "a forged frame");
        }
    }
    for json in bytes.split(|&byte| byte == b'\n') {
        let frame = channel(&[], Side::Client).frame(json);
        let _ = channel(&frame, Side::Server).receive::<Hello>().await;
        let _ = channel(&frame, Side::Server).receive::<HelloReply>().await;
        let _ = channel(&frame, Side::Server).receive::<super::Response>().await;
        let _ = channel(&frame, Side::Server).receive::<CommonRequest>().await;
        requests.extend(channel(&frame, Side::Server).receive::<super::Request>().await);
    }
    requests
}

#[cfg(test)]
mod tests {
    use tokio::io::{DuplexStream, duplex};

    use super::*;

    async fn pair(client_key: &[u8]) -> (Channel<DuplexStream>, Channel<DuplexStream>) {
        let (server, client) = duplex(2 * MAX_FRAME_BYTES);
        let keys = [b"key", client_key].map(RunKey::plain);
        let server = Channel::greet(server, &keys[0], Side::Server);
        tokio::try_join!(server, Channel::greet(client, &keys[1], Side::Client)).unwrap()
    }

    #[tokio::test]
    async fn a_frame_is_taken_only_with_the_key_and_only_once() {
        let (mut server, mut client) = pair(b"key").await;
        client.send(&7).await.unwrap();
        assert_eq!(server.receive::<u8>().await.unwrap(), 7);
        client.frames -= 1;
        client.send(&7).await.unwrap();
        assert!(matches!(server.receive::<u8>().await, Err(Error::OtherRun)));

        let (mut server, mut stranger) = pair(b"other").await;
        stranger.send(&7).await.unwrap();
        assert!(matches!(server.receive::<u8>().await, Err(Error::OtherRun)));
    }

    #[tokio::test]
    async fn a_frame_past_the_limit_is_refused_by_its_length_alone() {
        for (frames, limit) in [(0, MAX_FIRST_FRAME_BYTES), (2, MAX_FRAME_BYTES)] {
            let (mut server, mut client) = pair(b"key").await;
            (server.frames, client.frames) = (frames, frames);
            client.send(&"x".repeat(limit - 2)).await.unwrap();
            assert!(server.receive::<String>().await.is_ok());
            client.stream.write_u32(limit as u32 + 1).await.unwrap();
            assert!(matches!(server.receive::<String>().await, Err(Error::TooLong(_))));
        }
    }

    #[tokio::test]
    async fn a_client_says_nothing_to_another_program_or_framing() {
        let greet = async |greeting: &[u8]| {
            let (mut said, key) = (Vec::new(), RunKey::plain(b"key"));
            let stream = tokio::io::join(greeting, &mut said);
            let error = Channel::greet(stream, &key, Side::Client).await.err();
            assert!(said.is_empty());
            error
        };
        assert!(matches!(greet(b"SSH-2.0-OpenSSH").await, Some(Error::OtherProgram)));
        assert!(matches!(greet(b"rdmahlth\0\x09").await, Some(Error::Framing(9))));
    }
}
