//! Addresses that two hosts have. Nothing says which is the owner, so both are named alike.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use itertools::Itertools;

use super::ExtraAddress;
use crate::cluster::addressing::duplicates::{self, Held, Holder, must_be_unique};
use crate::cluster::addressing::port_label;
use crate::preflight::campaign::Campaign;
use crate::preflight::campaign::conclude::{Findings, finding};
use crate::preflight::results::Blame;
use crate::report::{Code, Scope, Severity};

/// A port that has an address. Without `extra`, it is the address that the job uses there.
#[derive(Clone, Copy)]
struct Claim<'a> {
    end: u32,
    extra: Option<&'a ExtraAddress>,
}

impl Campaign {
    fn machine(&self, end: u32) -> &str {
        self.addressing(end).and_then(|it| it.boot_id.as_deref()).unwrap_or(self.host(end))
    }

    fn duplicates(&self) -> Vec<(IpAddr, Vec<Claim<'_>>)> {
        let (mut machines, mut held, mut claims) = (HashMap::new(), Vec::new(), Vec::new());
        for end in self.live_ends() {
            let Some(gid) = self.roce_gid(end) else { continue };
            let next = machines.len() as u32;
            let machine = *machines.entry(self.machine(end)).or_insert(next);
            let extras = self.addressing(end).into_iter().flat_map(|it| &it.extra);
            let extras = extras.filter(|it| it.port == self.end(end).port_index);
            let all = [(gid.ip(), None)].into_iter().chain(extras.map(|it| (it.ip, Some(it))));
            for (ip, extra) in all.filter(|it| must_be_unique(it.0)) {
                held.push(Held {
                    ip,
                    machine,
                    group: self.end(end).rail,
                    is_used: extra.is_none(),
                });
                claims.push(Claim { end, extra });
            }
        }
        let duplicate = |positions: Vec<usize>| {
            // A rank that has only some of its host's ports lists the others' addresses as extra.
            let users =
                positions.iter().filter(|&&at| held[at].is_used).map(|&at| held[at].machine);
            let mut listed: HashSet<_> = users.collect();
            let kept =
                positions.iter().filter(|&&at| held[at].is_used || listed.insert(held[at].machine));
            (held[positions[0]].ip, kept.map(|&at| claims[at]).collect())
        };
        duplicates::find(&held, true).into_iter().map(duplicate).collect()
    }

    /// For each duplicate, a port that uses the address and the same rail's port of another holder.
    /// A ring need not have paired the two, but a job will.
    fn pair_of_holders(
        &self,
        claims: &[Claim],
        by_host: &HashMap<(&str, u32), u32>,
    ) -> Option<(u32, u32)> {
        let user = claims.iter().find(|it| it.extra.is_none())?.end;
        let other = claims.iter().find(|it| self.machine(it.end) != self.machine(user))?.end;
        Some((user, *by_host.get(&(self.host(other), self.end(user).rail))?))
    }

    fn ends_by_host_and_rail(&self) -> HashMap<(&str, u32), u32> {
        self.live_ends().map(|end| ((self.host(end), self.end(end).rail), end)).collect()
    }

    pub(super) fn pairs_of_holders(&self) -> Vec<(u32, u32)> {
        let duplicates = self.duplicates();
        if duplicates.is_empty() {
            return Vec::new();
        }
        let by_host = self.ends_by_host_and_rail();
        duplicates.iter().filter_map(|it| self.pair_of_holders(&it.1, &by_host)).unique().collect()
    }

    pub(super) fn report_duplicates(&self, dead: &mut BTreeSet<u32>, findings: &mut Findings) {
        let duplicates = self.duplicates();
        if duplicates.is_empty() {
            return;
        }
        let by_host = self.ends_by_host_and_rail();
        let with_dead_link: HashSet<_> =
            dead.iter().flat_map(|&it| self.ends_of_link(it)).collect();
        let mut struck = HashSet::new();
        for (ip, claims) in &duplicates {
            let users =
                claims.iter().filter(|it| it.extra.is_none()).map(|it| it.end).collect_vec();
            let pair = self.pair_of_holders(claims, &by_host);
            let probe = pair.and_then(|pair| self.addressing.probes.get(&pair).copied());
            let is_on_one_rail = claims.iter().map(|it| self.end(it.end).rail).all_equal();
            // Holders on different rails that reach each other have the address in separate VRFs.
            let is_harmless = probe == Some(true) && !is_on_one_rail;
            let has_struck = !is_harmless
                && (probe == Some(false) || users.iter().any(|end| with_dead_link.contains(end)));
            let found =
                duplicates::finding(*ip, &claims.iter().map(|&it| self.holder(it)).collect_vec());
            let found = match has_struck {
                true => found.proved_by_traffic(),
                false => found.at_most(Severity::warn_if(!is_harmless)).no_wider_than(Scope::Job),
            };
            findings.add(found, None, claims.iter().map(|it| self.end(it.end).rank));
            struck.extend(users.into_iter().filter(|_| has_struck));
        }
        dead.retain(|&link| !self.ends_of_link(link).iter().any(|end| struck.contains(end)));
    }

    fn holder<'a>(&'a self, Claim { end, extra }: Claim<'a>) -> Holder<'a> {
        Holder {
            host: self.host(end),
            port: extra.is_none_or(|it| it.is_on_port).then(|| self.end(end).port.name()),
            netdev: extra.map_or(self.netdev(end), |it| it.netdev.as_deref()),
            prefix_length: extra.and_then(|it| it.prefix_length),
            is_used: extra.is_none(),
        }
    }

    /// Finds a port for whose address peers have learnt a MAC that its host does not have. The
    /// port must have learnt their true MACs, which rules out a router that answers for everyone.
    pub(super) fn report_foreign_holders(&self, dead: &mut BTreeSet<u32>, findings: &mut Findings) {
        let both_ways = self.both_ways(dead);
        let foreign = both_ways.filter_map(|(asker, owner)| {
            self.learnt_and_true_mac(owner, asker).filter(|it| it.0 == it.1)?;
            let (learnt, _) = self.learnt_and_true_mac(asker, owner).filter(|it| it.0 != it.1)?;
            self.interface_with(owner, learnt).is_none().then_some((owner, learnt))
        });
        let foreign: BTreeMap<_, _> = foreign.collect();
        for (&end, mac) in &foreign {
            let Some(ip) = self.roce_gid(end).map(|gid| gid.ip()) else { continue };
            let port = port_label(&self.end(end).port.name(), self.netdev(end));
            let mac = mac.iter().map(|byte| format!("{byte:02x}")).join(":");
            let summary = format!(
                "{ip} is on {port}, but peers send its packets to {mac}, which also answers for it."
            );
            let advice = "Have the admin find that MAC address in the switches' tables, and leave the IP address to one of the two.";
            let found = finding(Code::AddressDuplicate, summary, advice).proved_by_traffic();
            findings.add(self.on_port(found, end), Some(Blame::Undecided), [self.end(end).rank]);
        }
        dead.retain(|&link| !self.ends_of_link(link).iter().any(|end| foreign.contains_key(end)));
    }
}
