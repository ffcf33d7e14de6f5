//! What a log says of who failed to reach whom, and when. It is kept for the cluster's reports.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use super::ends::{self, End};
use super::recognise::Sighting;
use super::stamp::{self, Stamp};
use crate::units::hostlist::MAX_HOSTS;

/// The first failures say most, for the others tend to follow from them.
const MAX_FOR_ONE_ENTRY: usize = 256;
const MAX_CLUES: usize = 1024;

#[derive(Debug)]
pub struct Clue {
    /// The first line of the entry that it was folded into.
    pub entry: u64,
    pub line: u64,
    pub time: Option<Stamp>,
    pub local: End,
    pub peer: End,
}

#[derive(Default)]
pub struct Clues {
    list: Vec<Clue>,
    seen: HashMap<u64, HashSet<(End, End)>>,
    /// UCX names the peer on the line after its message.
    awaits_peer: Option<Clue>,
    /// `None` for an address that several hosts have, such as that of `docker0`.
    owners: HashMap<IpAddr, Option<String>>,
}

impl Clues {
    pub fn add(&mut self, entry: u64, sighting: &Sighting) {
        self.keep_last();
        let is_full = self.seen.get(&entry).is_some_and(|seen| seen.len() >= MAX_FOR_ONE_ENTRY);
        if is_full || self.list.len() >= MAX_CLUES {
            return;
        }
        let Sighting { line, text, host, device, logged_at, .. } = sighting;
        let times = [stamp::of_line(text), *logged_at];
        self.awaits_peer = Some(Clue {
            entry,
            line: *line,
            time: times.into_iter().flatten().min_by_key(|time| !time.is_exact()),
            local: End::local(host.clone(), device.clone(), text),
            peer: End::peer(text),
        });
    }

    pub fn add_peer(&mut self, sighting: &Sighting) {
        if let Some(last) = &mut self.awaits_peer
            && sighting.line <= last.line + 1
            && !last.peer.is_named()
        {
            last.peer = End::peer(&sighting.text);
        }
    }

    pub fn add_own_address(&mut self, sighting: &Sighting) {
        if let Some((address, host)) = ends::own_address(&sighting.text).zip(sighting.host.as_ref())
            && (self.owners.len() as u64) < MAX_HOSTS
        {
            let owner = self.owners.entry(address).or_insert_with(|| Some(host.clone()));
            owner.take_if(|owner| owner != host);
        }
    }

    fn keep_last(&mut self) {
        let Some(clue) = self.awaits_peer.take() else { return };
        let is_named = clue.local.is_named() || clue.peer.is_named();
        let ends = (clue.local.clone(), clue.peer.clone());
        if is_named && self.seen.entry(clue.entry).or_default().insert(ends) {
            self.list.push(clue);
        }
    }

    pub fn finish(mut self) -> Vec<Clue> {
        self.keep_last();
        for Clue { peer, .. } in &mut self.list {
            let owner = peer.socket.and_then(|address| self.owners.get(&address)?.clone());
            peer.host = peer.host.take().or(owner);
        }
        self.list
    }
}
