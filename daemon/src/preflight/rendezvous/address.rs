//! Parses host names and addresses, as `--rendezvous` and the launchers give them.

use std::net::{IpAddr, Ipv6Addr};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort {
    /// A name, or an address without brackets.
    pub host: String,
    pub port: Option<u16>,
}

impl std::str::FromStr for HostPort {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(host) = host(text) {
            return Ok(Self { host, port: None });
        }
        const MALFORMED: &str = "expected HOST, HOST:PORT or [IPV6]:PORT";
        let (name, port) = text.rsplit_once(':').ok_or(MALFORMED)?;
        let host = host(name).filter(|_| name.parse::<Ipv6Addr>().is_err()).ok_or(MALFORMED)?;
        let port = port.parse().ok().filter(|&port| port != 0);
        Ok(Self { host, port: Some(port.ok_or("the port is not a number from 1 to 65535")?) })
    }
}

/// Checks a host's name or address, and returns it in the form that a resolver takes.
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
            assert_eq!(text.parse::<HostPort>(), Ok(HostPort { host: host.into(), port }));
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
            assert!(text.parse::<HostPort>().is_err(), "{text}");
        }
    }
}
