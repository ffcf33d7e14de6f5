//! Turns the survey's faults into findings, each with the setting that was seen to work.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use itertools::Itertools;

use super::blame::{Cause, Fault};
use super::candidates::Proof;
use super::survey::{Station, Step, Survey};
use super::{Certainty, NoListener, Outcome, Purpose, Socket};
use crate::node::libraries::sockets::{COMM_ID, GLOO_IFNAME, IFNAME};
use crate::preflight::results::{Blame, RunFinding};
use crate::preflight::view::short_list;
use crate::report::{Code, Evidence, Finding, Fix, Severity, Status};

/// How many differing interfaces or settings one finding names.
const MAX_NAMED: usize = 3;

impl Survey {
    /// The findings, and where each rank would listen. An interrupted test has neither.
    pub fn conclude(&self) -> (Vec<RunFinding>, Vec<Socket>) {
        if self.step != Step::Done {
            return Default::default();
        }
        let purposes = self.purposes();
        let faults: BTreeMap<_, _> = purposes.iter().map(|&it| (it, self.faults(it))).collect();
        let fails = |purpose| faults.get(&purpose).is_some_and(|it| !it.is_empty());
        let releases_differ = fails(Purpose::Nccl) != fails(Purpose::OlderNccl);
        let (mut findings, mut sockets) = (Vec::new(), Vec::new());
        for (&purpose, faults) in &faults {
            let subject = match purpose {
                Purpose::Nccl if releases_differ => "a newer NCCL, such as 2.32,",
                Purpose::OlderNccl if releases_differ => "an older NCCL, such as 2.27,",
                Purpose::OlderNccl => continue,
                Purpose::Nccl => "NCCL",
                Purpose::NcclBootstrap => "NCCL's bootstrap",
                Purpose::Gloo(_) => "Gloo",
            };
            let choices = self.stations.iter().filter_map(|it| it.choice(purpose));
            let certainty = choices.map(|it| it.certainty).min().unwrap_or(Certainty::Doubtful);
            let hangs_on_release = releases_differ && purpose <= Purpose::OlderNccl;
            let may_be_harmless = hangs_on_release || certainty == Certainty::Doubtful;
            let describer =
                Describer { survey: self, purpose, subject, certainty, proof: self.proof(purpose) };
            let mut found = faults.iter().map(|fault| describer.finding(fault)).collect_vec();
            for it in found.iter_mut().filter(|_| may_be_harmless) {
                it.finding.severity = Severity::Warn;
            }
            if purpose != Purpose::OlderNccl {
                found.extend(describer.untested());
                sockets.extend(self.sockets(purpose, &found));
            }
            findings.extend(found);
        }
        sockets.sort_by_key(|it| it.rank);
        (merged(findings), sockets)
    }

    fn sockets(&self, purpose: Purpose, findings: &[RunFinding]) -> Vec<Socket> {
        let mut statuses = HashMap::new();
        for found in findings {
            for rank in &found.ranks {
                let status = statuses.entry(rank).or_insert(Status::Ok);
                *status = status.worst(found.finding.status());
            }
        }
        let passed = self.tried(purpose).into_iter().filter(|(it, outcome)| {
            *outcome == Outcome::Reached && self.stations[it.from].host != self.stations[it.to].host
        });
        let reached: HashSet<_> = passed.map(|(it, _)| it.to).collect();
        let mut sockets = Vec::new();
        for (at, station) in self.stations.iter().enumerate() {
            let listener = station.listener(purpose);
            let ranks = station.ranks.iter().filter(|_| station.choice(purpose).is_some());
            sockets.extend(ranks.map(|rank| Socket {
                rank: *rank,
                library: if purpose.is_gloo() { "gloo" } else { "nccl" },
                interface: listener.map(|it| it.interface.clone()),
                address: listener.map(|it| it.address.ip),
                status: statuses.get(rank).copied().unwrap_or(Status::Ok),
                reached: reached.contains(&at),
            }));
        }
        sockets
    }
}

/// Joins the findings of hosts that each have the same fault.
fn merged(findings: Vec<RunFinding>) -> Vec<RunFinding> {
    let (mut all, mut indexes) = (Vec::<RunFinding>::new(), HashMap::new());
    for found in findings {
        let Finding { summary, fix, .. } = &found.finding;
        let key = (summary.clone(), fix.clone(), found.blame, found.peers.len());
        match *indexes.entry(key).or_insert(all.len()) {
            index if index == all.len() => all.push(found),
            index => all[index].ranks.extend(found.ranks),
        }
    }
    all
}

struct Describer<'a> {
    survey: &'a Survey,
    purpose: Purpose,
    subject: &'static str,
    certainty: Certainty,
    proof: Option<Proof<'a>>,
}

impl Describer<'_> {
    fn stations<'s>(&self, indexes: impl IntoIterator<Item = &'s usize>) -> Vec<&Station> {
        indexes.into_iter().map(|&at| &self.survey.stations[at]).collect()
    }

    fn finding(&self, fault: &Fault) -> RunFinding {
        let Self { purpose, subject, .. } = *self;
        let stations = self.stations(&fault.stations);
        let choices = stations.iter().filter_map(|it| it.choice(purpose));
        let basis = some_of(choices.clone().map(|it| it.basis.as_str()), "; ");
        let listeners = choices.flat_map(|it| &it.listener);
        let on = some_of(listeners.map(|it| it.interface.as_str()), " or ");
        let whom = match fault.blame {
            Blame::Node => "with hosts that reach each other",
            Blame::Path => "between some pairs of these hosts",
            Blame::Partition => "between these hosts and the others",
            _ => "between hosts",
        };
        let what = match fault.cause {
            Cause::NoInterface if purpose == Purpose::NcclBootstrap => {
                "finds no interface in the subnet of its root".into()
            }
            Cause::NoInterface => "finds no usable interface for its sockets".into(),
            Cause::Loopback => format!("listens on {on}, a loopback that no other host can reach"),
            Cause::SharedAddress => format!("listens on {on}, whose address other hosts have too"),
            Cause::MixedFamilies => {
                format!("listens on {on}, with IPv4 on some hosts and IPv6 on others")
            }
            Cause::LinkLocal => {
                format!("listens on a link-local IPv6 address of {on}, where TCP fails {whom}")
            }
            Cause::Network(outcome) => {
                format!("listens on {on}, where TCP fails {whom}: {}", symptom(outcome))
            }
        };
        let evidence = fault.example.map(|(connection, outcome)| {
            let [from, to] =
                [connection.from, connection.to].map(|at| &self.survey.stations[at].host);
            let source = format!("{from} to {to} at {}", connection.address.ip);
            Evidence::new(source, symptom(outcome)).expecting(format!("a greeting from {to}"))
        });
        let finding = Finding::new(Code::SocketUnreachable, format!("{subject} {what} ({basis})."));
        let peers = self.stations(&fault.peers).into_iter().map(|it| it.host.clone());
        RunFinding {
            finding: finding.with_evidence(evidence).with_fix(self.fix(fault)),
            ranks: stations.iter().flat_map(|it| &it.ranks).copied().collect(),
            blame: Some(fault.blame),
            peers: peers.sorted().dedup().collect(),
            ..RunFinding::default()
        }
    }

    fn fix(&self, fault: &Fault) -> Fix {
        // A setting is no cure for a host on which it fails too.
        let cures = |it: &&Proof| {
            fault.blame == Blame::Rail || !it.left_out.iter().any(|at| fault.stations.contains(at))
        };
        let proof = self.proof.as_ref().filter(cures);
        let is_bootstrap = self.purpose == Purpose::NcclBootstrap;
        let edit = proof.filter(|_| !is_bootstrap).map(|it| it.candidate.edit(self.purpose));
        let mut sentences = Vec::from_iter(edit.as_ref().map(|it| it.for_user()));
        if is_bootstrap {
            sentences.push(format!(
                "Unset {COMM_ID}, or give it rank 0's address in a subnet that all hosts are on."
            ));
        }
        sentences.extend(proof.map(|it| self.what_was_proved(it)));
        let remedy = self.remedy(fault);
        match (proof, remedy) {
            (Some(_), Some(remedy)) => sentences.push(format!("Or have the admin {remedy}.")),
            (None, Some(remedy)) => {
                sentences.push(format!("No other interface was seen to work. Have the admin {remedy}."));
            }
            (None, None) if !is_bootstrap => sentences.push(format!(
                "No other interface was seen to work. {} must name one that is up on each host, with an address that the others reach.",
                if self.purpose.is_gloo() { GLOO_IFNAME } else { IFNAME }
            )),
            _ => {}
        }
        sentences.extend(match self.certainty {
            Certainty::Known => None,
            Certainty::Assumed => {
                Some("If the job does not use NCCL, give `--library ucx`.".into())
            }
            Certainty::Doubtful => {
                Some("A job that does not use this library is not harmed.".into())
            }
        });
        Fix { edit, ..Fix::advice(sentences.join(" ")) }
    }

    fn what_was_proved(&self, proof: &Proof) -> String {
        let on = proof.candidate.names.join(" or ");
        if self.survey.stations.len() == 1 {
            return format!("This host can listen on {on}, but no other host has tried it.");
        }
        match self.stations(&proof.left_out).as_slice() {
            [] => format!("Each host connected to its neighbours on {on}."),
            rest => {
                let rest = short_list(rest.iter().map(|it| &it.host));
                format!("Each host but {rest} connected to its neighbours on {on}.")
            }
        }
    }

    /// What an admin can do about the network, where the network may be at fault.
    fn remedy(&self, fault: &Fault) -> Option<String> {
        let Cause::Network(outcome) = fault.cause else { return None };
        let ranges = self.survey.stations.iter().flat_map(|it| it.plan.ephemeral_ports).flatten();
        let open = match ranges.minmax().into_option() {
            Some((first, last)) => format!("open TCP ports {first} to {last} between the hosts"),
            None => "open the TCP ports of net.ipv4.ip_local_port_range between the hosts".into(),
        };
        Some(match outcome {
            Outcome::NoRoute => "add routes between the hosts' addresses".into(),
            Outcome::Stalled => "lower the interface's MTU to what the switches carry".into(),
            Outcome::Stranger => "look for a proxy, or another holder of the address".into(),
            Outcome::Refused => open,
            _ => format!("{open}, and check the link if they are open"),
        })
    }

    /// An unknown for each reason why a station's sockets could not be tested.
    fn untested(&self) -> Vec<RunFinding> {
        let mut by_reason = BTreeMap::<&str, BTreeSet<usize>>::new();
        for (at, station) in self.survey.stations.iter().enumerate() {
            if let Some(Err(NoListener::Untested(why))) =
                station.choice(self.purpose).map(|it| &it.listener)
            {
                by_reason.entry(why).or_default().insert(at);
            }
        }
        let tried = self.survey.tried(self.purpose);
        for (it, _) in tried.iter().filter(|(_, outcome)| *outcome == Outcome::Untested) {
            by_reason.entry(symptom(Outcome::Untested)).or_default().extend([it.from, it.to]);
        }
        let finding = |(why, stations): (&str, BTreeSet<usize>)| {
            let summary = format!("whether {} can connect is unknown: {why}.", self.subject);
            let finding =
                Finding::new(Code::SocketUnreachable, summary).with_advice("Run it again.");
            RunFinding {
                finding: match self.certainty {
                    Certainty::Doubtful => finding.at_most(Severity::Info),
                    _ => finding.undecided(),
                },
                ranks: self.stations(&stations).iter().flat_map(|it| &it.ranks).copied().collect(),
                ..RunFinding::default()
            }
        };
        by_reason.into_iter().map(finding).collect()
    }
}

const fn symptom(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Reached => "connected",
        Outcome::Untested => "a rank could open no socket, or was too busy to greet",
        Outcome::Stalled => "small packets arrive and full-sized ones do not",
        Outcome::Silence => "no answer",
        Outcome::Refused => "refused",
        Outcome::HostUnreachable => "rejected, or no answer to ARP",
        Outcome::NoRoute => "no route",
        Outcome::Stranger => "something else answered",
        Outcome::OwnAddress => "the connection stayed on its own host",
        Outcome::OtherFamily => "Gloo refuses an address of another family",
    }
}

/// Joins the first few distinct texts.
fn some_of<'a>(texts: impl Iterator<Item = &'a str>, separator: &str) -> String {
    let mut distinct = texts.unique();
    let named = distinct.by_ref().take(MAX_NAMED).collect_vec();
    named.into_iter().chain(distinct.next().map(|_| "others")).join(separator)
}
