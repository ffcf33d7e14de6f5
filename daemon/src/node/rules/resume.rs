//! Whether a drained node may come back: only when the check that took it out has run again and passed.
//!
//! A diskless node remembers nothing across a reboot. So the verdict that drains a node says how
//! many ports it had, the hook keeps that line as the drain's reason, and it hands it back here.

use super::verdict::Verdict;
use super::{CGROUP_REFUSES, Case};
use crate::node::facts::trial::Trial;
use crate::node::facts::{Access, Device, Hardware};
use crate::node::launchers::predict::{Forecast, Weight};
use crate::report::code::Proof;
use crate::report::rail::Rail;
use crate::report::{Code, Finding, Severity, Status};

/// The hooks keep 300 characters of a verdict.
const MAX_LINE: usize = 280;

/// How many active ports a node has had. Beside InfiniBand, Ethernet ports do not count.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
struct Ports {
    infiniband: bool,
    count: usize,
}

impl Ports {
    /// Schedulers store this sentence, and `gist` in deploy/hooks looks for it.
    const OPENING: &str = "The node had ";

    fn of(kinds: impl Iterator<Item = bool> + Clone) -> Option<Self> {
        let infiniband = kinds.clone().any(|infiniband| infiniband);
        let count = kinds.filter(|&kind| kind == infiniband).count();
        (count > 0).then_some(Self { infiniband, count })
    }

    fn seen(hardware: &Hardware) -> Option<Self> {
        Self::of(hardware.seen.values().flat_map(|device| device.ports.values().copied()))
    }

    fn noun(self) -> &'static str {
        if self.infiniband { "active InfiniBand port" } else { "active port" }
    }

    fn sentence(self) -> String {
        format!("{}{}.", Self::OPENING, crate::text::count(self.count, self.noun()))
    }

    fn parse(summary: &str) -> Option<Self> {
        let (count, rest) = summary.split_once(Self::OPENING)?.1.split_once(' ')?;
        Some(Self { infiniband: rest.starts_with("active InfiniBand"), count: count.parse().ok()? })
    }

    fn are_active(self, hardware: &Hardware) -> bool {
        let counts = |(device, port): &(&Device, &rdma_health_probes::devices::Port)| {
            device.doubt.is_none() && (port.is_infiniband() || !self.infiniband)
        };
        hardware.active_ports().filter(counts).count() >= self.count
    }
}

/// A drain's reason: `CODE,CODE: summary`.
struct Reason<'a> {
    codes: Vec<&'a str>,
    summary: &'a str,
}

impl<'a> Reason<'a> {
    fn parse(text: &'a str) -> Self {
        let (codes, summary) = text.split_once(':').unwrap_or((text, ""));
        Self { codes: codes.split(',').map(str::trim).collect(), summary: summary.trim() }
    }

    /// The port that the summary is about, for a reason that does not say how many there were.
    fn names_an_active_port(&self, hardware: &Hardware) -> bool {
        let words: Vec<&str> = self.summary.split(' ').collect();
        let number = words
            .windows(2)
            .find(|pair| pair[0] == "port")
            .and_then(|it| it[1].parse::<u32>().ok());
        hardware.active_ports().any(|(device, port)| {
            words.contains(&device.name()) && number.is_none_or(|number| number == port.number)
        })
    }
}

/// Whether two reasons have the same codes and count the same ports, so that one can stand for the
/// other. `gist` in deploy/hooks makes the same comparison.
pub fn asks_the_same(one: &str, other: &str) -> bool {
    let [one, other] = [one, other].map(Reason::parse);
    one.codes == other.codes && Ports::parse(one.summary) == Ports::parse(other.summary)
}

/// The verdict on the findings that bear on a question, for a node that may have been drained.
pub fn verdict(
    case: &Case,
    asked: Option<&Forecast>,
    findings: &[&Finding],
    drained_for: Option<&str>,
) -> Verdict {
    let mut verdict = Verdict::of(findings);
    let hardware = &case.node.facts.hardware;
    let reason = drained_for.map(Reason::parse);
    let doubts = reason.iter().flat_map(|reason| {
        reason
            .codes
            .iter()
            .filter_map(|&code| Some((code, doubt(case, asked, findings, reason, code)?)))
    });
    let doubts: Vec<(&str, String)> = doubts.collect();
    let known_codes =
        doubts.iter().filter_map(|(code, _)| Code::of_hosts_named(code)).map(Code::as_str);
    if verdict.drains {
        known_codes.for_each(|code| verdict.add_code(code));
        let had =
            reason.as_ref().filter(|_| !doubts.is_empty()).and_then(|it| Ports::parse(it.summary));
        // A limit suffices for fewer devices, so that count matters too. Of one port, it says nothing.
        let is_about_a_limit = |code: &String| {
            Code::of_hosts_named(code)
                .is_some_and(|it| matches!(it.entry().mended_by, Proof::Limit(_)))
        };
        let says_something = hardware.seen.len() > 1 || !verdict.codes.iter().all(is_about_a_limit);
        let seen = Ports::seen(hardware).filter(|_| says_something);
        if let Some(ports) = if had > seen { had } else { seen } {
            let (summary, sentence) = (&verdict.summary, ports.sentence());
            verdict.summary = match verdict.line().len() + sentence.len() {
                ..MAX_LINE => format!("{summary} {sentence}"),
                _ => format!("{sentence} {summary}"),
            };
        }
    } else if let Some((_, why)) = doubts.first() {
        verdict = Verdict::unknown(format!("Nothing proves that the node is mended: {why}"));
        known_codes.for_each(|code| verdict.add_code(code));
    } else if let Some(reason) = reason.filter(|_| verdict.status == Status::Warn) {
        // To a hook, a warning under a code of the reason means that the fault is still there.
        verdict.codes.retain(|code| !reason.codes.contains(&code.as_str()));
    }
    verdict
}

/// Why one code of the reason is not known to be mended, as a sentence.
fn doubt(
    case: &Case,
    asked: Option<&Forecast>,
    findings: &[&Finding],
    reason: &Reason,
    word: &str,
) -> Option<String> {
    let (node, hardware) = (case.node, &case.node.facts.hardware);
    let Some(code) = Code::of_hosts_named(word) else {
        return Some("its reason has a code that this version does not know.".into());
    };
    let sample =
        Finding { launcher: asked.map(|it| it.profile.name.into()), ..Finding::new(code, "") };
    if node.config.silences.iter().any(|silence| silence.covers(&sample)) {
        return None;
    }
    if let Some(unknown) = findings.iter().find(|finding| finding.leaves_unknown) {
        return Some(unknown.summary.clone());
    }
    if hardware.usable().next().is_none() {
        return Some("it has no device that jobs can use.".into());
    }
    let proof = code.entry().mended_by;
    let had = Ports::parse(reason.summary);
    if let Some(had) = had.filter(|had| !had.are_active(hardware)) {
        return Some(format!(
            "it had {}, and has fewer.",
            crate::text::count(had.count, had.noun())
        ));
    }
    let on_each_device = |holds: &dyn Fn(&Device) -> bool, otherwise: &str| {
        hardware
            .usable()
            .find(|device| !holds(device))
            .map(|it| format!("{otherwise} {}.", it.name()))
    };
    let trials = || {
        let passed = |device: &Device| {
            let own = asked.and_then(|it| node.facts.proof.under(&it.load(node)?, device.name()));
            node.facts.proof.of_device(device.name()).is_some_and(Trial::passed)
                && own.is_none_or(Trial::passed)
                && (code != Code::TrialFailed || node.facts.proof.connects(device.name()))
        };
        // A NIC of another make that jobs do not use never drained the node.
        on_each_device(
            &|device| passed(device) || !case.is_needed(device),
            "no trial has passed on",
        )
    };
    let still = |code: Code| {
        findings
            .iter()
            .find(|it| it.code == code && it.severity != Severity::Info)
            .map(|it| it.summary.clone())
    };
    match proof {
        Proof::NotNeeded => None,
        Proof::Limit(resource) => {
            let mut judged = case.forecasts.iter().filter(|it| it.weight == Weight::Full);
            let is_known = |it: &Forecast| it.job.limits[resource].bounds().hard.is_some();
            (!asked.map_or_else(|| judged.all(is_known), is_known))
                .then(|| format!("the {} limit of its jobs is not known.", resource.name()))
        }
        Proof::Access => on_each_device(
            &|device| {
                matches!(&device.access, Access::Through(it) if it.node.is_ok())
                    || !case.is_needed(device)
            },
            "programs are not known to reach",
        ),
        Proof::Capacity
            if node.facts.proof.off.is_some() && reason.summary.contains(CGROUP_REFUSES) =>
        {
            None
        }
        Proof::Capacity | Proof::Trial => trials(),
        Proof::Class => node.class.is_none().then(|| "the host has no class now.".into()),
        Proof::Steady => {
            let window = node.config.links.window.as_secs();
            let is_watched = |rail: &Rail| {
                hardware
                    .record(rail)
                    .is_some_and(|it| it.since.saturating_add(window) <= hardware.time)
            };
            still(code).or_else(|| {
                let rail = hardware.active_rails().find(|rail| !is_watched(rail))?;
                Some(format!(
                    "{} has not yet been watched for {}.",
                    rail.device,
                    humantime::format_duration(node.config.links.window)
                ))
            })
        }
        Proof::Addresses if still(code).is_some() => still(code),
        Proof::Ports | Proof::Addresses => {
            let is_of_one_port =
                [Code::PortLost, Code::DeviceGone, Code::NoSubnetManager, Code::RoceGidMissing];
            let is_back = had.is_some()
                || !is_of_one_port.contains(&code)
                || reason.names_an_active_port(hardware);
            (!is_back).then(|| "the port that it was drained for is not active.".into())
        }
    }
}
