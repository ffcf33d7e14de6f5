//! Turns a fault of a switch into a finding.

use super::survey::{Fault, Place};
use super::tree::Tree;
use crate::preflight::campaign::conclude::finding;
use crate::preflight::campaign::wording::Symptom;
use crate::preflight::results::{BlamedSwitch, Suspect};
use crate::report::{Code, Finding, Fix};
use crate::text::count;
use crate::units::hostlist;

/// The switch that a fault is blamed on, and the part of it that is the suspect.
pub fn blamed(tree: &Tree, place: Place) -> (String, Suspect) {
    let names =
        |switches: &[usize]| hostlist::fold(switches.iter().filter_map(|&it| tree.name(it)));
    match place {
        Place::Switch(switch) => match tree.name(switch) {
            Some(name) => (name, Suspect::Switch),
            None => (names(&tree.switches[switch].children), Suspect::Between),
        },
        Place::Uplinks(switch) => (tree.name(switch).unwrap_or_default(), Suspect::Uplinks),
        Place::Between(one, other) => (names(&[one, other]), Suspect::Between),
    }
}

pub fn describe(tree: &Tree, fault: &Fault, blamed: &BlamedSwitch, symptom: Symptom) -> Finding {
    let Symptom { code, severity, does, detail, evidence, fix } = symptom;
    let (name, switch) = (&blamed.name, fault.place.switch());
    let links = format!("{} of {}", fault.bad.len(), count(fault.tried, "link"));
    let (summary, verdict) = match fault.place {
        Place::Switch(_) if tree.is_leaf(switch) => (
            format!("{name} {does}, on {links} of its ports."),
            match tree.behind(switch).len() {
                2 => "Both of the job's ports on it have the fault, so the switch is the suspect, unless both ports are bad.".into(),
                _ => "Links inside it have the fault too, so the switch itself is the suspect.".into(),
            },
        ),
        Place::Switch(_) if blamed.suspect == Suspect::Between => (
            format!("the way between {name} {does}, on {links}."),
            "No one of them stands out, so the switches above them are the suspects.".into(),
        ),
        Place::Switch(_) => (
            format!("the way through {name} {does}, on {links}."),
            format!("No one switch below it stands out, so {name} is the suspect."),
        ),
        Place::Uplinks(_) => (
            format!("the way out of {name} {does}, on {links}."),
            "Links that stay behind it do not share the fault, so an uplink is the suspect.".into(),
        ),
        Place::Between(one, other) => {
            let [one, other] = [one, other].map(|it| tree.name(it).unwrap_or_default());
            (
                format!("the way between {other} and {one} {does}, on {links}."),
                format!(
                    "Links within each side do not share the fault, so the suspects are the uplinks of both and what joins them. Neither side alone is shown to be at fault; leaving out the hosts behind {one} avoids it."
                ),
            )
        }
    };
    let remedy = match code {
        Code::PathMtu => "Compare the MTU of the switch ports there with the hosts'.",
        Code::LinkSlow => {
            "Look there for links that are down or slow, and for other jobs' traffic."
        }
        _ => "Have the admin check the ports, routes and filters there.",
    };
    let unavoidable = match blamed.is_avoidable {
        true => "",
        false => " Every host is behind such a fault, so none is left out.",
    };
    let advice = format!("{verdict} {remedy}{unavoidable}");
    // A dropped class can be avoided by a setting, whichever switch drops it.
    let fix = fix.filter(|fix| fix.edit.is_some()).unwrap_or_default().and(Fix::advice(advice));
    finding(code, format!("{summary} {detail}").trim_end(), "")
        .with_fix(fix)
        .at_most(severity)
        .with_evidence(evidence)
}
