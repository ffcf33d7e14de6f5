//! The explanation as text for 80 columns. The cause comes last, so that it stays on the screen.

use itertools::Itertools;
use jiff::tz::TimeZone;

use super::conclude::{Distance, Explanation, distance};
use super::entry::Match;
use super::messages::{Cause, Level};
use super::nccl_setup::Group;
use super::ranking::Suspect;
use super::timeline;
use crate::cluster::view::text::{describe_fault, describe_gaps};
use crate::text::count;
use crate::text::wrap::paragraph;

const IF_IT_HUNG: &str =
    "If the job hung or was slow, `srun rdma-health preflight` tests its nodes.";

pub fn text(explanation: &Explanation, zone: &TimeZone) -> String {
    let Explanation { lines, matches, conclusion, gaps, connections, nccl, .. } = explanation;
    let finding = conclusion.as_ref().and_then(|conclusion| conclusion.finding.as_ref());
    let mut parts = Vec::new();
    let mut advised = Vec::new();
    let nearest = matches.iter().filter(|it| it.level == Level::Error).map(distance).min();
    for entry in matches.iter().sorted_by_key(|entry| distance(entry) == Distance::Follows) {
        let mut part = describe(entry);
        // Advice is left out if a finding brings its own fix, or if it has been printed above.
        let is_secondary = entry.level == Level::Context
            || (distance(entry) == Distance::Follows && nearest < Some(Distance::Follows));
        if finding.is_none() && !is_secondary && !advised.contains(&entry.next) {
            part += &paragraph("  Next: ", "  ", entry.next);
            advised.push(entry.next);
        }
        parts.push(part);
    }
    parts.extend(conclusion.as_ref().and_then(|_| nccl_choices(nccl)));
    parts.extend(timeline::text(connections, zone));
    parts.extend(describe_gaps(gaps));
    parts.extend(finding.map(std::slice::from_ref).map(describe_fault));
    parts.push(match conclusion {
        Some(conclusion) if conclusion.certain || conclusion.cause == Cause::Undetermined => {
            paragraph("Cause: ", "  ", &conclusion.summary)
        }
        Some(conclusion) => paragraph("Likely cause: ", "  ", &conclusion.summary),
        None => {
            format!("No known RDMA failure in {}.\n{IF_IT_HUNG}\n", count(*lines as usize, "line"))
        }
    });
    let suspects = conclusion.iter().flat_map(|conclusion| &conclusion.suspects);
    let checks = suspects.map(|Suspect { cause, check }| format!("  {cause}: {check}\n")).join("");
    let heading = if checks.is_empty() { "" } else { "To tell, run in the job or on its node:\n" };
    parts.join("\n") + heading + &checks
}

fn nccl_choices(groups: &[Group]) -> Option<String> {
    const MAX_SHOWN: usize = 4;
    let describe = |Group { hosts, network, socket_interface, gpu_direct }: &Group| {
        let choices = [
            network.as_ref().map(|name| format!("network {name}")),
            socket_interface.as_ref().map(|name| format!("sockets on {name}")),
            gpu_direct.map(|is_on| format!("GPUDirect {}", if is_on { "on" } else { "off" })),
        ];
        let place =
            if hosts.0.is_empty() { String::new() } else { format!(" on {}", hosts.folded()) };
        paragraph("", "    ", &format!("NCCL{place}: {}.", choices.iter().flatten().join(", ")))
    };
    let mut text: String = groups.iter().take(MAX_SHOWN).map(describe).collect();
    if groups.len() > MAX_SHOWN {
        text += &format!("--json has {}.\n", count(groups.len() - MAX_SHOWN, "more group"));
    }
    (!text.is_empty()).then_some(text)
}

fn describe(entry: &Match) -> String {
    let Match { level, line, stack, step, .. } = entry;
    let mut title = format!("{level} at line {line}: {stack}, step {step}");
    title.extend(entry.errno.map(|errno| format!(" ({errno})")));
    if entry.count > 1 {
        title += &format!(", {} times", entry.count);
    }
    if !entry.hosts.is_empty() {
        let more = if entry.more_hosts { " and more" } else { "" };
        title += &format!(", on {}{more}", entry.folded_hosts());
    }
    if !entry.devices.is_empty() {
        title += &format!(" ({})", crate::units::hostlist::fold(&entry.devices));
    }
    paragraph("", "    ", &title)
        + &paragraph("  > ", "  > ", &entry.text.split_whitespace().join(" "))
        + &paragraph("  ", "  ", &entry.proves)
}
