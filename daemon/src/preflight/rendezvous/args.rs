//! The flags that stand in for a launcher.

use std::net::{IpAddr, Ipv6Addr};

use clap::value_parser;

use super::MAX_RANKS;

#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "meeting")]
pub struct Args {
    /// This process's rank, from 0 [default: from the launcher]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..i64::from(MAX_RANKS)))]
    pub(super) rank: Option<u32>,
    /// How many ranks there are [default: from the launcher, or 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_RANKS)))]
    pub(super) ranks: Option<u32>,
    /// Where rank 0 listens; without a port, 10792 if it is free [default: from the launcher]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = Rendezvous::parse)]
    pub(super) rendezvous: Option<Rendezvous>,
    /// Tells this run from others that meet at the same place; the same in every rank
    #[arg(long, value_name = "TEXT")]
    pub(super) run_id: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rendezvous {
    /// A name, or an address without brackets.
    pub host: String,
    pub port: Option<u16>,
}

impl Rendezvous {
    fn parse(text: &str) -> Result<Self, String> {
        if let Some(host) = host(text) {
            return Ok(Self { host, port: None });
        }
        let malformed = || "expected HOST, HOST:PORT or [IPV6]:PORT".to_owned();
        let (name, port) = text.rsplit_once(':').ok_or_else(malformed)?;
        let host =
            host(name).filter(|_| name.parse::<Ipv6Addr>().is_err()).ok_or_else(malformed)?;
        let port = port.parse().ok().filter(|&port| port != 0);
        Ok(Self { host, port: Some(port.ok_or("the port is not a number from 1 to 65535")?) })
    }
}

/// A host's name or address, as a resolver takes it.
pub fn host(text: &str) -> Option<String> {
    if let Some(inside) = text.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
        return inside.parse::<Ipv6Addr>().is_ok().then(|| inside.into());
    }
    let is_name = (1..=253).contains(&text.len())
        && !text.starts_with(['-', '.'])
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    (is_name || text.parse::<IpAddr>().is_ok()).then(|| text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rendezvous_is_a_host_and_perhaps_a_port() {
        for (text, host, port) in [
            ("n1", "n1", None),
            ("n1.example:7", "n1.example", Some(7)),
            ("192.0.2.1:10792", "192.0.2.1", Some(10792)),
            ("2001:db8::1:80", "2001:db8::1:80", None),
            ("[2001:db8::1]", "2001:db8::1", None),
            ("[::1]:65535", "::1", Some(65535)),
        ] {
            assert_eq!(Rendezvous::parse(text), Ok(Rendezvous { host: host.into(), port }));
        }
        for text in [
            "",
            ":1",
            "n1:",
            "n1:0",
            "n1:65536",
            "[n1]:1",
            "[::1",
            "::1:10792",
            "a b",
            "tcp://n1:1",
        ] {
            assert!(Rendezvous::parse(text).is_err(), "{text}");
        }
    }
}
