//! The result of `retest`. `--json` prints these types.

use itertools::Itertools;
use serde::Serialize;

use crate::cluster::view::text::describe_unread;
use crate::cluster::view::{Hosts, Unread};
use crate::preflight::outcome;
use crate::preflight::results::{Run, RunFinding};
use crate::preflight::view::describe_findings;
use crate::report::notice::PortBlame;
use crate::report::{Status, words};
use crate::text::count;
use crate::text::wrap::paragraph;

#[derive(Debug, Serialize)]
pub struct Summary {
    pub schema: u32,
    pub status: Status,
    /// How many hosts gave a report.
    pub read: usize,
    pub tested: Vec<Tested>,
    pub unread: Vec<Unread>,
}

#[derive(Debug, Default, Serialize)]
pub struct Tested {
    pub host: String,
    pub outcome: Outcome,
    pub peers: Hosts,
    /// The host's blames before the run, and after it.
    pub before: Vec<PortBlame>,
    pub after: Vec<PortBlame>,
    /// Why the run could prove nothing, if that is not among its findings.
    pub obstacle: Option<String>,
    pub findings: Vec<RunFinding>,
}

words! {
    Outcome {
        Cleared = "cleared",
        Confirmed = "confirmed",
        NoPeer = "no_peer",
        /// The host would be tested, but for `--dry-run`.
        Planned = "planned",
        _ => Undecided = "undecided"
    }
}

impl Outcome {
    /// The outcome for the run's first host, whose report now has `blames`.
    pub fn of(blames: &[PortBlame], run: &Run, has_obstacle: bool) -> Self {
        // A blame that was confirmed earlier stays so, also after a run that cannot tell.
        let ports = outcome::of_hosts(run).remove(&0).unwrap_or_default().ports;
        let is_proved = ports.iter().any(|it| it.is_conclusive && !it.faults.is_empty());
        match blames {
            [] => Self::Cleared,
            _ if is_proved && !has_obstacle && blames.iter().any(|it| it.confirmed) => {
                Self::Confirmed
            }
            _ => Self::Undecided,
        }
    }

    pub const fn status(self) -> Status {
        match self {
            Self::Cleared => Status::Ok,
            Self::Confirmed => Status::Fail,
            Self::NoPeer | Self::Planned | Self::Undecided => Status::Unknown,
        }
    }
}

fn list(blames: &[PortBlame]) -> String {
    let describe = |it: &PortBlame| {
        let state = if it.confirmed { "" } else { " (suspected)" };
        format!("{} on {}:{}{state}", it.code, it.device, it.port)
    };
    blames.iter().map(describe).join(", ")
}

pub fn tested(
    Tested { host, outcome, peers, before, after, obstacle, findings }: &Tested,
) -> String {
    let (peers, before, after) = (peers.folded(), list(before), list(after));
    let headline = match outcome {
        Outcome::Cleared if peers.is_empty() => {
            format!("CLEARED of {before}. It passed as a peer.")
        }
        Outcome::Cleared => format!("CLEARED of {before}. It passed with {peers}."),
        Outcome::Confirmed => format!("CONFIRMED with {peers}: {after}."),
        Outcome::Planned => format!("would be tested with {peers}, for {before}."),
        Outcome::NoPeer => format!(
            "NOT TESTED, and keeps {after}. The list has no healthy host with rails like its own. Add some, to serve as its peers."
        ),
        Outcome::Undecided => format!("UNDECIDED with {peers}, and keeps {after}."),
    };
    let mut out = paragraph("", "    ", &format!("{host}: {headline}"));
    if *outcome == Outcome::Undecided {
        let is_quiet = findings.iter().all(|it| it.finding.status() == Status::Ok);
        let untested = "the run lacked a test that it needs. Speed and GPUs are tested only while all \
                        its hosts are idle, and a traffic class only if you export its setting";
        let why = obstacle.as_deref().or(is_quiet.then_some(untested));
        out.extend(why.map(|why| paragraph("  ", "  ", &format!("This is because {why}."))));
    }
    if *outcome != Outcome::Cleared {
        out += &describe_findings(findings);
    }
    out + "\n"
}

pub fn summary(Summary { status, read, tested, unread, .. }: &Summary) -> String {
    let counts = tested.iter().map(|it| it.outcome.as_str()).sorted().dedup_with_count();
    let counts = counts.map(|(number, outcome)| format!("{number} {}", outcome.replace('_', " ")));
    let counts = match tested.is_empty() {
        true => "none of them is suspected or blamed".into(),
        false => counts.format(", ").to_string(),
    };
    let (hosts, status) = (count(*read, "host"), status.as_str().to_uppercase());
    let mut out: String = unread.iter().map(describe_unread).collect();
    out += &paragraph("", "  ", &format!("{hosts} read: {status} ({counts})"));
    out
}

#[cfg(test)]
mod tests {
    use rdma_health_probes::verbs::traffic::Stage;

    use super::*;
    use crate::preflight::campaign::tests::world::World;

    #[test]
    fn one_peer_does_not_confirm_a_blame_again() {
        let blames = [PortBlame { confirmed: true, ..PortBlame::default() }];
        for (hosts, expected) in [(2, Outcome::Undecided), (3, Outcome::Confirmed)] {
            let mut world = World::new(hosts, 2);
            world.broken.insert((0, 1), Stage::Small);
            assert_eq!(Outcome::of(&blames, &world.run().0, false), expected);
        }
    }
}
