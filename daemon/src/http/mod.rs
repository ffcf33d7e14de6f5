//! The HTTP client.

pub mod tls;
