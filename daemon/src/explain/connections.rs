//! Collects from a log who failed to reach whom, and when, to look that up in the hosts' reports.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use itertools::Itertools;

use super::endpoint::LoggedEndpoint;
use super::recognise::Sighting;
use super::stamp::{self, Stamp};

/// Only the first failures are kept, because later ones tend to be their consequences.
const MAX_FOR_ONE_ENTRY: usize = 256;
const MAX_CONNECTIONS: usize = 1024;

#[derive(Debug, PartialEq)]
pub struct LoggedConnection {
    /// The `Match::line` of the entry that groups this message with its repeats.
    pub entry_line: u64,
    pub line: u64,
    pub time: Option<Stamp>,
    pub local: LoggedEndpoint,
    pub peer: LoggedEndpoint,
}

#[derive(Default)]
pub struct ConnectionCollector {
    list: Vec<LoggedConnection>,
    seen: HashMap<u64, HashSet<(LoggedEndpoint, LoggedEndpoint)>>,
    /// The last connection is held back, because UCX names the peer on the line after its message.
    pending: Option<LoggedConnection>,
}

impl ConnectionCollector {
    pub fn add(&mut self, entry: u64, sighting: &Sighting) {
        self.keep_pending();
        let is_full = self.seen.get(&entry).is_some_and(|seen| seen.len() >= MAX_FOR_ONE_ENTRY);
        if is_full || self.list.len() >= MAX_CONNECTIONS {
            return;
        }
        let Sighting { line, text, host, device, logged_at, .. } = sighting;
        let times = [stamp::of_line(text), *logged_at];
        self.pending = Some(LoggedConnection {
            entry_line: entry,
            line: *line,
            time: times.into_iter().flatten().min_by_key(|time| !time.is_exact()),
            local: LoggedEndpoint::local(host.clone(), device.clone(), text),
            peer: LoggedEndpoint::peer(text),
        });
    }

    pub fn add_peer(&mut self, sighting: &Sighting) {
        if let Some(last) = &mut self.pending
            && sighting.line <= last.line + 1
            && !last.peer.is_named()
        {
            last.peer = LoggedEndpoint::peer(&sighting.text);
        }
    }

    fn keep_pending(&mut self) {
        let Some(connection) = self.pending.take() else { return };
        let is_named = connection.local.is_named() || connection.peer.is_named();
        let ends = (connection.local.clone(), connection.peer.clone());
        if is_named && self.seen.entry(connection.entry_line).or_default().insert(ends) {
            self.list.push(connection);
        }
    }

    /// `addresses` are those of the hosts' sockets. One that several have, as docker0's, names none.
    pub fn finish(
        mut self,
        addresses: impl Iterator<Item = (IpAddr, String)>,
    ) -> Vec<LoggedConnection> {
        let owners = addresses.into_group_map();
        self.keep_pending();
        for LoggedConnection { peer, .. } in &mut self.list {
            let owner = peer
                .socket
                .and_then(|address| owners.get(&address)?.iter().exactly_one().ok().cloned());
            peer.host = peer.host.take().or(owner);
        }
        self.list
    }
}
