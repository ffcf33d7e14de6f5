//! The HTTP client, and the port and the socket on which the daemon is expected.

mod client;
pub mod tls;

pub use client::{Endpoint, Error, Request, query};

pub const DEFAULT_PORT: u16 = 10791;
/// The Unix socket on which the packaged service listens.
pub const DEFAULT_SOCKET: &str = "/run/rdma-health/http.sock";
