//! A rank's variables and host. Launchers read nothing else, so that tests can fake both.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::io::Read;
use std::net::{IpAddr, ToSocketAddrs, UdpSocket};
use std::process::Command;

use rdma_health_probes::child::Runner;
use rdma_health_probes::pmix;

use super::{MAX_RANKS, address};

pub struct Process<'a> {
    pub variables: BTreeMap<String, String>,
    pub host: &'a dyn Host,
    /// The hosts of the ranks, if PMIx has been asked for them.
    pub pmix_hosts: OnceCell<Vec<String>>,
}

impl<'a> Process<'a> {
    pub fn own(host: &'a dyn Host) -> Self {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        Self { variables: variables.collect(), host, pmix_hosts: OnceCell::new() }
    }

    /// An empty variable counts as unset.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn required(&self, name: &str) -> Result<&str, String> {
        self.get(name).ok_or_else(|| format!("{name} is not set"))
    }

    pub fn values(&self, names: &[&str]) -> Vec<String> {
        names.iter().map(|name| self.get(name).unwrap_or("").into()).collect()
    }

    pub fn index(&self, name: &str) -> Result<u32, String> {
        self.number(name, 0, MAX_RANKS - 1)
    }

    pub fn count(&self, name: &str) -> Result<u32, String> {
        self.number(name, 1, MAX_RANKS)
    }

    fn number(&self, name: &str, least: u32, most: u32) -> Result<u32, String> {
        let number = self.required(name)?.parse().ok().filter(|it| (least..=most).contains(it));
        number.ok_or_else(|| self.invalid(name, &format!("a number from {least} to {most}")))
    }

    pub fn host_in(&self, name: &str) -> Result<String, String> {
        address::host(self.required(name)?)
            .ok_or_else(|| self.invalid(name, "a host's name or address"))
    }

    /// The error of a rank 0 that runs on a host where the other ranks will not look for it.
    pub fn misplaced_by(&self, launcher: &str) -> String {
        format!("the other ranks cannot tell that {launcher} put rank 0 on {}", self.host.name())
    }

    /// The error for a variable whose value is not what is `wanted`.
    pub fn invalid(&self, name: &str, wanted: &str) -> String {
        let value: String = self.get(name).unwrap_or("").chars().take(60).collect();
        format!("{name} is {value:?}, which is not {wanted}")
    }
}

/// What a rank can learn from sources other than its variables.
pub trait Host {
    fn uid(&self) -> u32;
    fn pid(&self) -> u32;
    fn name(&self) -> String;
    fn has_terminal(&self) -> bool;
    fn resolves(&self, name: &str) -> bool;
    /// Whether a name or an address is this host's.
    fn is_own(&self, name: &str) -> bool;
    /// The address to which an inherited socket is connected.
    fn peer(&self, descriptor: i32) -> Option<IpAddr>;
    fn exists(&self, path: &str) -> bool;
    fn read(&self, path: &str) -> Result<Vec<u8>, String>;
    fn output(&self, program: &str, arguments: &[&str]) -> Result<String, String>;
    /// The hosts of the first `count` ranks, from the launcher's PMIx server.
    fn pmix_hosts(&self, count: u32) -> Result<Vec<String>, String>;
}

pub struct LiveHost {
    pub runner: Runner,
}

impl Host for LiveHost {
    fn uid(&self) -> u32 {
        rustix::process::getuid().as_raw()
    }

    fn pid(&self) -> u32 {
        std::process::id()
    }

    fn name(&self) -> String {
        rustix::system::uname().nodename().to_string_lossy().into_owned()
    }

    fn has_terminal(&self) -> bool {
        std::fs::File::open("/dev/tty").is_ok()
    }

    fn resolves(&self, name: &str) -> bool {
        (name, 0).to_socket_addrs().is_ok()
    }

    fn is_own(&self, name: &str) -> bool {
        // Only an address of this host can be bound. Nothing is sent.
        name.eq_ignore_ascii_case(&self.name()) || UdpSocket::bind((name, 0)).is_ok()
    }

    fn peer(&self, descriptor: i32) -> Option<IpAddr> {
        rdma_health_probes::process::inherited_peer(descriptor).ok()
    }

    fn exists(&self, path: &str) -> bool {
        std::path::Path::new(path).exists()
    }

    fn read(&self, path: &str) -> Result<Vec<u8>, String> {
        const MAX_BYTES: u64 = 64 << 20;
        let mut bytes = Vec::new();
        let read =
            std::fs::File::open(path).and_then(|it| it.take(MAX_BYTES).read_to_end(&mut bytes));
        read.map(|_| bytes).map_err(|error| format!("{path}: {error}"))
    }

    fn output(&self, program: &str, arguments: &[&str]) -> Result<String, String> {
        self.runner.output(program, Command::new(program).args(arguments)).map_err(|it| it.detail)
    }

    fn pmix_hosts(&self, count: u32) -> Result<Vec<String>, String> {
        pmix::hosts(&self.runner, count).map_err(|fault| fault.detail)
    }
}
