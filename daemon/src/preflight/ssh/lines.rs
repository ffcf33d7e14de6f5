//! The messages of a run over ssh, each as a line of JSON.

use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

/// How much a host may print for one message. A rank's examination takes at most a tenth of this.
const MAX_BYTES: u64 = 1 << 20;

/// A rank's first line. It must keep this form in every release.
#[derive(Serialize, Deserialize)]
pub struct Greeting {
    pub rdma_health_protocol: u16,
}

/// The leading newline ends any unfinished line that a login script has printed.
pub fn encode(message: &impl Serialize) -> io::Result<String> {
    Ok(format!("\n{}\n", serde_json::to_string(message)?))
}

/// The leader's end of a connection.
pub struct Lines(BufReader<UnixStream>);

impl Lines {
    pub fn new(stream: UnixStream) -> Self {
        Self(BufReader::new(stream))
    }

    /// Skips the lines that are no such message. Returns `None` once the connection has ended.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        let mut lines = (&mut self.0).take(MAX_BYTES).split(b'\n');
        loop {
            if let Ok(message) = serde_json::from_slice(&lines.next_segment().await.ok()??) {
                return Some(message);
            }
        }
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.0.write_all(encode(message)?.as_bytes()).await
    }
}
