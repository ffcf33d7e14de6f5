//! Dead links that are the doing of ARP. Many working hosts have settings that could cause them, so
//! the settings alone explain nothing.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use itertools::Itertools;

use super::ArpFault;
use crate::node::rules::arp::FLUSH;
use crate::preflight::campaign::Campaign;
use crate::preflight::campaign::conclude::{Findings, finding};
use crate::preflight::link_flows::FirstFailure;
use crate::preflight::results::Step;
use crate::report::{Code, Evidence};
use crate::text::shell_word;
use crate::units::hostlist;

/// Puts the cure into words. `cure` has, for each setting, the interfaces that need it.
pub fn advice(cure: &BTreeMap<&str, Vec<&str>>) -> String {
    let any_of = |words: Vec<String>| match &words[..] {
        [word] => word.clone(),
        _ => format!("{{{}}}", words.join(",")),
    };
    let mut by_interfaces = BTreeMap::<_, Vec<String>>::new();
    for (&setting, names) in cure {
        by_interfaces.entry(names).or_default().push(setting.into());
    }
    let mut keys = by_interfaces.into_iter().map(|(names, settings)| {
        let names = names.iter().map(|name| shell_word(name)).collect();
        format!("net/ipv4/conf/{}/{}", any_of(names), any_of(settings))
    });
    format!(
        "Have the admin run `sysctl -w {}` there, in bash, and then `{FLUSH}` on all hosts. Put the \
         same settings into /etc/sysctl.d to keep them.",
        keys.join(" ")
    )
}

impl Campaign {
    pub(super) fn arp_fault(&self, end: u32) -> Option<ArpFault> {
        self.addressing(end)?.arp.get(&self.end(end).port_index).copied()
    }

    /// The ports that do not answer ARP, if the links show it. Otherwise something answers in their
    /// place, such as a switch or static entries.
    fn silent_ends(&self, dead: &BTreeSet<u32>) -> HashSet<u32> {
        let failed = dead.iter().flat_map(|&link| self.ends_of_link(link)).counts();
        let tried = self.run.links.iter().flat_map(|link| [link.from, link.to]).counts();
        let silent = tried.keys().filter(|&&end| self.arp_fault(end) == Some(ArpFault::Silent));
        let silent: HashSet<u32> = silent.copied().collect();
        let fails = |end: &&u32| failed.get(end).is_some_and(|failed| failed * 2 > tried[end]);
        // A peer also learns an address from its owner's own requests, so some links may pass.
        let is_unanswered = |&link: &u32| {
            let ends = self.ends_of_link(link);
            self.link(link).step == Some(Step::Connect)
                && ends.iter().any(|end| silent.contains(end))
                && ends.iter().all(|end| failed[end] < tried[end])
        };
        let is_proved = silent.iter().filter(fails).count() * 2 >= silent.len()
            || dead.iter().any(is_unanswered);
        if is_proved { silent } else { HashSet::new() }
    }

    /// The ports for which a peer has learnt the MAC of another interface of their host, and that
    /// interface. This also happens to rails in different subnets that share a VLAN.
    fn misheard_ends(&self, dead: &BTreeSet<u32>) -> BTreeMap<u32, &str> {
        let both_ways = self.both_ways(dead);
        let misheard = both_ways.filter_map(|(asker, owner)| {
            let (learnt, _) = self.learnt_and_true_mac(asker, owner).filter(|it| it.0 != it.1)?;
            Some((owner, self.interface_with(owner, learnt)?))
        });
        misheard.collect()
    }

    pub(super) fn report_arp(&self, dead: &mut BTreeSet<u32>, findings: &mut Findings) {
        if dead.is_empty() {
            return self.report_late_arp(findings);
        }
        let (silent, misheard) = (self.silent_ends(dead), self.misheard_ends(dead));
        // Which answer comes first is chance, and a peer's entry may have changed since its link
        // failed. So one wrong entry speaks for all ports with such settings.
        let may_be_misheard = |end: u32| {
            misheard.contains_key(&end) || (!misheard.is_empty() && self.arp_fault(end).is_some())
        };
        let mut struck = BTreeSet::new();
        dead.retain(|&link| {
            let is_resolved = self.link(link).step != Some(Step::Connect);
            let explains =
                |end: &u32| silent.contains(end) || (is_resolved && may_be_misheard(*end));
            let ends = self.ends_of_link(link).into_iter().filter(explains).collect_vec();
            struck.extend(&ends);
            ends.is_empty()
        });
        if struck.is_empty() {
            return self.report_late_arp(findings);
        }
        let rail = |&end: &u32| &self.run.rails[self.end(end).rail as usize];
        let cause = match struck.iter().any(|end| silent.contains(end)) {
            true => {
                "its subnet is on several interfaces, and rp_filter or arp_filter lets only the one \
                 with the route back answer ARP"
            }
            false => "another interface answers ARP for it, so peers send to the wrong port",
        };
        let summary =
            format!("links on {} are dead: {cause}.", hostlist::fold(struck.iter().map(rail)));
        let evidence = misheard.first_key_value().map(|(&end, rival)| {
            let source =
                format!("the interface that peers learnt for {}", self.end(end).port.name());
            Evidence::new(format!("{source} of {}", self.host(end)), rival)
        });

        // A host whose rails share no subnet has found no fault, and so has no advice of its own.
        let mut cures = HashMap::<&str, BTreeSet<&str>>::new();
        for (&end, &rival) in &misheard {
            cures
                .entry(self.host(end))
                .or_default()
                .extend(self.netdev(end).into_iter().chain([rival]));
        }
        let at_fault =
            self.live_ends().filter(|&end| silent.contains(&end) || may_be_misheard(end));
        let advice_by_host: BTreeMap<&str, String> = (at_fault.unique_by(|&end| self.host(end)))
            .filter_map(|end| {
                let own = self.addressing(end).and_then(|it| it.arp_advice.clone());
                let for_rivals = || {
                    let names = Vec::from_iter(cures.get(self.host(end))?.iter().copied());
                    Some(advice(
                        &[("arp_announce=2", names.clone()), ("arp_ignore=1", names)].into(),
                    ))
                };
                Some((self.host(end), own.or_else(for_rivals)?))
            })
            .collect();
        let mut replaced = HashSet::new();
        for (rank, examination) in (0..).zip(&self.examinations) {
            let Some(advice) = examination.as_ref().and_then(|it| advice_by_host.get(&*it.host))
            else {
                continue;
            };
            let found =
                finding(Code::ArpAmbiguous, &summary, advice).with_evidence(evidence.clone());
            findings.add(found.proved_by_traffic(), None, [rank]);
            replaced.insert(rank);
        }
        findings.withdraw_milder(Code::ArpAmbiguous, &replaced);
    }

    /// A wrong entry can be put right before its link is tried again, and then leaves no trace. So
    /// where two interfaces answer for a port whose link was dead at first, ARP is a suspect.
    fn report_late_arp(&self, findings: &mut Findings) {
        let links = self.run.links.iter();
        let revived =
            links.filter(|it| it.retried == Some(FirstFailure::Lost) && !it.packets.is_lossy());
        let ends = revived.flat_map(|link| [link.from, link.to]);
        let ends =
            ends.filter(|&end| self.arp_fault(end) == Some(ArpFault::Contested)).collect_vec();
        let rails = ends.iter().map(|&end| &self.run.rails[self.end(end).rail as usize]);
        let summary = format!(
            "links on {} were dead until they were tried again. Another interface answers ARP for \
             it too, so peers may have sent to the wrong port.",
            hostlist::fold(rails)
        );
        let contested =
            self.live_ends().filter(|&end| !ends.is_empty() && self.arp_fault(end).is_some());
        let advised = contested.filter_map(|end| {
            Some((self.end(end).rank, self.addressing(end)?.arp_advice.as_ref()?))
        });
        let advised: BTreeMap<u32, &String> = advised.collect();
        findings.withdraw_milder(Code::ArpAmbiguous, &advised.keys().copied().collect());
        for (rank, advice) in advised {
            findings.add(finding(Code::ArpAmbiguous, &summary, advice), None, [rank]);
        }
    }
}
