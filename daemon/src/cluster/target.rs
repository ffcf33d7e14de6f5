//! Turns the command line's targets into the daemons and files from which reports are read.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hyper::Uri;
use itertools::Itertools;

use super::folder;
use crate::http::DEFAULT_PORT;
use crate::units::hostlist::{Hostlist, MAX_HOSTS};

pub const REPORT_PATH: &str = "/v1/report";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Daemon(Address),
    File(PathBuf),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    /// An IPv6 address keeps its brackets.
    pub host: Box<str>,
    pub port: u16,
    pub tls: bool,
    /// `None` stands for `/v1/report`.
    pub path: Option<Arc<str>>,
    /// The name of a Kubernetes node, for which `host` is an IP address.
    pub name: Option<Box<str>>,
}

impl Target {
    /// The name to print for a host that gave no report.
    pub fn label(&self) -> String {
        match self {
            Self::File(path) => path.display().to_string(),
            Self::Daemon(Address { name: Some(name), .. }) => name.to_string(),
            Self::Daemon(Address { host, port: DEFAULT_PORT, path: None, .. }) => host.to_string(),
            Self::Daemon(Address { host, port, path, .. }) => {
                format!("{host}:{port}{}", path.as_deref().unwrap_or(""))
            }
        }
    }
}

#[derive(Debug, Default)]
pub struct Targets {
    /// Sorted, and without duplicates.
    pub list: Vec<Target>,
    /// The files in the given folders that hold no report.
    pub passed_over: Vec<PathBuf>,
}

impl Targets {
    /// Adds hosts, each given as its name and its IP address.
    pub fn add_named(&mut self, hosts: Vec<(String, String)>, port: u16, tls: bool) {
        self.list.extend(hosts.into_iter().map(|(name, address)| {
            let host = if address.contains(':') { format!("[{address}]") } else { address };
            let name = Some(name.into());
            Target::Daemon(Address { host: host.into(), port, tls, path: None, name })
        }));
        self.list.sort_unstable();
    }
}

/// `tls` applies only to hostlists, because a URL has its own scheme.
pub fn parse(words: &[String], tls: bool) -> Result<Targets, String> {
    let Targets { mut list, mut passed_over } = Targets::default();
    for word in words {
        let path = Path::new(word);
        if word.contains("://") {
            list.push(Target::Daemon(url(word)?));
        } else if path.is_dir() {
            let found = folder::contents(path)?;
            if found.reports.is_empty() {
                let hint = host_hint(path);
                return Err(format!("{word} holds no .json file or other report{hint}"));
            }
            list.extend(found.reports.into_iter().map(Target::File));
            passed_over.extend(found.passed_over);
        } else if is_spelled_as_path(path) || path.symlink_metadata().is_ok() {
            list.push(Target::File(path.into()));
        } else {
            let refused = |error| format!("{word:.60}: {error}");
            list.extend(hosts(word, tls).map_err(refused)?.into_iter().map(Target::Daemon));
        }
        if list.len() as u64 > MAX_HOSTS {
            return Err(format!("the targets name more than {MAX_HOSTS} hosts"));
        }
    }
    list.sort_unstable();
    list.dedup();
    passed_over.sort_unstable();
    passed_over.dedup();
    Ok(Targets { list, passed_over })
}

/// Takes every word for a hostlist, even if a file has its name.
pub fn parse_hostlists(words: &[String], tls: bool) -> Result<Vec<Target>, String> {
    let mut list = Vec::new();
    for word in words {
        let found = hosts(word, tls).map_err(|error| format!("{word:.60}: {error}"))?;
        list.extend(found.into_iter().map(Target::Daemon));
        if list.len() as u64 > MAX_HOSTS {
            return Err(format!("the lists name more than {MAX_HOSTS} hosts"));
        }
    }
    Ok(list.into_iter().unique_by(Target::label).collect())
}

fn is_spelled_as_path(path: &Path) -> bool {
    let word = path.to_string_lossy().to_lowercase();
    word.contains('/') || word.ends_with(".json") || word.starts_with('.')
}

/// A hint to append to an error about a file or folder whose name could have meant a host.
pub fn host_hint(path: &Path) -> &'static str {
    if is_spelled_as_path(path) { "" } else { "; for the host of that name, write NAME:10791" }
}

fn port(text: &str) -> Result<u16, String> {
    let port = text.parse().ok().filter(|&port| port != 0);
    port.ok_or_else(|| format!("{text:?} is not a port (an IPv6 address goes in a URL)"))
}

/// Expands a hostlist. A port at its very end applies to all the names that have none.
fn hosts(word: &str, tls: bool) -> Result<Vec<Address>, String> {
    let names: Vec<String> = Hostlist::parse(word).map_err(|e| e.to_string())?.iter().collect();
    let last_port = names.last().and_then(|name| name.split_once(':'));
    let common_port = last_port.map_or(Ok(DEFAULT_PORT), |(_, text)| port(text))?;
    let address = |name: &String| {
        let (host, port) = match name.split_once(':') {
            Some(("", _)) => return Err("a port needs a host before it".to_owned()),
            Some((host, text)) => (host, port(text)?),
            None => (name.as_str(), common_port),
        };
        Ok(Address { host: host.into(), port, tls, path: None, name: None })
    };
    names.iter().map(address).collect()
}

fn url(word: &str) -> Result<Address, String> {
    if word.contains('@') {
        // The error does not quote the URL, because it may hold a password.
        return Err("a URL takes no credentials: use --auth.user and --auth.password-file".into());
    }
    let uri: Uri = word.parse().map_err(|error| format!("{word:.60}: not a URL: {error}"))?;
    let (tls, scheme_port) = match uri.scheme_str() {
        Some("http") => (false, 80),
        Some("https") => (true, 443),
        _ => return Err(format!("{word:.60}: only http and https URLs can be read")),
    };
    let authority = uri.authority().map_or("", |authority| authority.as_str());
    let host = uri.host().unwrap_or_default();
    let port = authority[host.len()..].strip_prefix(':').map_or(Ok(scheme_port), port)?;
    let path = match (uri.path().strip_suffix('/'), uri.query()) {
        (Some(directory), None) => format!("{directory}{REPORT_PATH}"),
        (_, None) => uri.path().to_owned(),
        (_, Some(query)) => format!("{}?{query}", uri.path()),
    };
    let path = (path != REPORT_PATH).then(|| path.into());
    Ok(Address { host: host.into(), port, tls, path, name: None })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(words: &str) -> Result<String, String> {
        let words: Vec<String> = words.split(' ').map(String::from).collect();
        Ok(parse(&words, false)?.list.iter().map(Target::label).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn each_kind_of_target_is_told_apart_and_counted_once() {
        for (words, expected) in [
            ("head,n[1-2] n2 http://n1:10791", "head n1 n2"),
            ("head,n[1-2]:9000", "head:9000 n1:9000 n2:9000"),
            ("a:1,b:[2-3]", "a:1 b:2 b:3"),
            ("https://[::1]:9000/ http://proxy/n1/", "[::1]:9000 proxy:80/n1/v1/report"),
            ("http://store/n1.json?v=2", "store:80/n1.json?v=2"),
            ("head.json ./n1", "./n1 head.json"),
        ] {
            assert_eq!(labels(words).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn a_bad_target_is_refused_with_its_cause() {
        for (words, cause) in [
            ("n[1-", "not closed"),
            ("n1:http", "not a port"),
            ("n1:0", "not a port"),
            (":80", "needs a host"),
            ("http://n1:99999", "not a port"),
            ("ftp://n1", "only http and https"),
            ("http://admin:secret@n1", "no credentials"),
            ("a[1-150000] b[1-150000]", "more than 200000"),
        ] {
            let error = labels(words).unwrap_err();
            assert!(error.contains(cause) && !error.contains("secret"), "{words}: {error}");
        }
    }
}
