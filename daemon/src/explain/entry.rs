//! One distinct message of a log, with all its repeats.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde::Serialize;

use super::advice::{self, Fabric};
use super::endpoint::{self, LoggedEndpoint};
use super::messages::{Cause, Death, Form, Level, Meaning, Role, Stack, Step};
use super::reason;
use super::recognise::Sighting;
use super::stamp::{self, Stamp};
use crate::cluster::view::Hosts;
use crate::report::Limit;
use crate::units::hostlist;

const MAX_DEVICES: usize = 32;

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Match {
    /// The line on which the message first appears. `text` is from that line.
    pub line: u64,
    pub text: String,
    pub count: u64,
    pub level: Level,
    pub stack: Stack,
    pub step: Step,
    pub errno: Option<&'static str>,
    /// The limit that the message states.
    pub memlock: Option<Limit>,
    pub cause: Cause,
    /// The causes that the message leaves open, the likeliest first.
    pub suspects: Vec<Cause>,
    #[serde(serialize_with = "as_hosts")]
    pub hosts: BTreeSet<String>,
    /// Whether there were more hosts than are kept.
    pub more_hosts: bool,
    pub devices: BTreeSet<String>,
    pub proves: String,
    pub next: &'static str,
    #[serde(skip)]
    pub role: Role,
    /// How many entries came before it. Carriage returns can put many messages on one line.
    #[serde(skip)]
    pub arrival: usize,
    #[serde(skip)]
    pub is_listed: bool,
    #[serde(skip)]
    pub last_line: u64,
    /// The time of the first line. For a port's events, which come and go, it is that of the last.
    #[serde(skip)]
    pub time: Option<Stamp>,
    #[serde(skip)]
    pub fabric: Fabric,
    /// Whether the connection used a GID that no router forwards.
    #[serde(skip)]
    pub has_link_local_gid: bool,
    /// The message's own advice and command, each with the cause that it is for.
    #[serde(skip)]
    own_next: Option<(Cause, &'static str)>,
    #[serde(skip)]
    pub own_check: Option<(Cause, &'static str)>,
    /// The first two peers that did not answer, which are enough to tell one from several.
    #[serde(skip)]
    peers: Vec<IpAddr>,
}

fn as_hosts<S: serde::Serializer>(hosts: &BTreeSet<String>, to: S) -> Result<S::Ok, S::Error> {
    Hosts(hosts.iter().cloned().collect()).serialize(to)
}

fn time_of(sighting: &Sighting) -> Option<Stamp> {
    sighting.logged_at.or_else(|| stamp::of_line(&sighting.text))
}

impl Match {
    /// An entry that has counted nothing yet.
    pub fn new(sighting: &Sighting, meaning: Meaning, arrival: usize) -> Self {
        let Sighting { line, message, errno, memlock, ref text, .. } = *sighting;
        let gids = [endpoint::local_gid(text), endpoint::peer_gid(text)];
        let is_link_local =
            |gid: &IpAddr| matches!(gid, IpAddr::V6(it) if it.is_unicast_link_local());
        Self {
            line,
            text: text.clone(),
            count: 0,
            level: message.level,
            stack: message.stack,
            step: message.step,
            errno,
            memlock,
            cause: meaning.cause(),
            suspects: meaning.suspects.into(),
            hosts: BTreeSet::new(),
            more_hosts: false,
            devices: BTreeSet::new(),
            proves: reason::describe(sighting, meaning),
            next: "",
            role: meaning.role,
            arrival,
            last_line: line,
            is_listed: message.form != Form::Unlisted,
            time: time_of(sighting),
            fabric: Fabric::of_line(text),
            has_link_local_gid: gids.iter().flatten().any(is_link_local),
            own_next: meaning.next.map(|next| (meaning.suspects[0], next)),
            own_check: meaning.check.map(|check| (meaning.suspects[0], check)),
            peers: Vec::new(),
        }
    }

    /// Counts a repeat. Its host is added by the caller, who bounds the hosts of all entries.
    pub fn add(&mut self, sighting: &Sighting) {
        self.count += 1;
        self.last_line = sighting.line;
        if self.is_port_event() {
            self.time = time_of(sighting);
        }
        if self.devices.len() < MAX_DEVICES {
            self.devices.extend(sighting.device.clone());
        }
        if self.cause == Cause::Network && self.peers.len() < 2 {
            let LoggedEndpoint { socket, gid, .. } = LoggedEndpoint::peer(&sighting.text);
            self.peers.extend(socket.or(gid).filter(|peer| !self.peers.contains(peer)));
        }
    }

    /// Sets `next`, for the cause that the hosts' reports have `settled` on if it is a suspect.
    pub fn advise(&mut self, settled: Option<Cause>, was_checked: bool) {
        let settled = settled.filter(|cause| self.suspects.contains(cause));
        let suspects = if settled.is_some() { settled.as_slice() } else { &self.suspects };
        let own = self.own_next.filter(|(cause, _)| suspects.first() == Some(cause));
        self.next = own.map_or(advice::next_step(suspects, self.fabric, was_checked), |it| it.1);
    }

    pub fn folded_hosts(&self) -> String {
        hostlist::fold(&self.hosts)
    }

    pub const fn death(&self) -> Option<Death> {
        if let Role::Death(death) = self.role { Some(death) } else { None }
    }

    pub const fn follows_something(&self) -> bool {
        matches!(self.role, Role::Consequence | Role::PeerEnded)
    }

    pub const fn explains_no_error(&self) -> bool {
        matches!(self.role, Role::Slowdown | Role::Outlived)
    }

    /// Whether a port changed while the job ran.
    pub fn is_port_event(&self) -> bool {
        (self.level, self.step, self.role) == (Level::Warning, Step::Port, Role::Ordinary)
    }

    pub fn may_follow_a_death(&self) -> bool {
        self.suspects.contains(&Cause::Application)
    }

    /// Whether one port failed to reach several peers.
    pub fn is_of_one_local_port(&self) -> bool {
        self.peers.len() > 1 && self.devices.len() == 1 && self.hosts.len() <= 1
    }

    /// Whether several hosts failed to reach one peer.
    pub fn is_of_one_peer(&self) -> bool {
        self.peers.len() == 1 && self.hosts.len() > 1
    }
}
