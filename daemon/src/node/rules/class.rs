//! Rails whose hardware differs from what the host's class states.

use itertools::Itertools;

use super::{Case, links, unknown};
use crate::config::Class;
use crate::report::rail::{Rail, Transport};
use crate::report::{Code, Evidence, Finding, Fix, Severity};

pub fn hardware(case: &Case) -> Vec<Finding> {
    let Some(class) = case.node.class else { return Vec::new() };
    // The ports of one card share its model and firmware, which are reported once.
    case.hardware.rails.iter().flat_map(|rail| of_rail(case, class, rail)).unique().collect()
}

fn of_rail(case: &Case, class: &Class, rail: &Rail) -> Vec<Finding> {
    let Some((device, port)) = case.hardware.port_of(rail) else {
        return Vec::new();
    };
    let (name, sysfs) = (device.name(), &device.sysfs);
    let compare =
        |what: &str, seen: Option<&str>, stated: &str, holds: &dyn Fn(&str) -> bool, fix| {
            let Some(seen) = seen else {
                let why = format!("its {what} cannot be read");
                return Some(unknown::unreadable(&format!("Whether {name} is of its class"), why));
            };
            let summary = format!(
                "The {what} of {name} is {seen}; the class {} states {stated}.",
                class.name
            );
            let evidence = [Evidence::new(what, seen).expecting(stated)];
            let finding = Finding::new(Code::ClassMismatch, summary).with_evidence(evidence);
            (!holds(seen)).then(|| finding.with_fix(fix))
        };
    let link_layer = class.link_layer.and_then(|layer| {
        let advice =
            "Change the port's link type (LINK_TYPE in mlxconfig), or list the rails in the class.";
        let holds = |seen: &str| seen == layer.name();
        compare("link layer", port.link_layer.as_deref(), layer.name(), &holds, Fix::advice(advice))
    });
    let models = class.model.as_ref().map(|it| it.all());
    let model = models.as_ref().and_then(|models| {
        let fix = Fix::advice("Replace the card, or add its model to the class.");
        let holds = |seen: &str| models.iter().any(|model| model.eq_ignore_ascii_case(seen));
        compare("model", sysfs.model.as_deref(), &models.join(" or "), &holds, fix)
    });
    let firmware = class.min_firmware.as_ref().and_then(|least| {
        let across_models = models.as_ref().is_some_and(|models| models.len() > 1);
        let holds = |seen: &str| is_at_least(seen, least, across_models);
        let fix = Fix::advice("Update the card's firmware.");
        compare("firmware", sysfs.firmware.as_deref(), &format!("{least} or later"), &holds, fix)
    });
    // sysfs does not show the MTU of InfiniBand, which is known once a trial has opened the port.
    let has_mtu = rail.active && (rail.mtu.is_some() || rail.transport == Transport::Roce);
    let mtu = class.mtu.filter(|_| has_mtu).and_then(|stated| {
        let frame = match stated {
            4096 => 9000,
            1024 => 1500,
            _ => stated + 104,
        };
        let (seen, fix) = (rail.mtu.map(|mtu| mtu.to_string()), links::set_mtu(rail, Some(frame)));
        compare("MTU", seen.as_deref(), &stated.to_string(), &|_| rail.mtu == Some(stated), fix)
    });
    let warnings =
        [model, firmware, mtu].into_iter().flatten().map(|it| it.at_most(Severity::Warn));
    let findings = link_layer.into_iter().chain(warnings);
    findings.map(|finding| case.unless_booting(finding.for_device(name))).collect()
}

/// Compares firmware versions number by number. NVIDIA's first number only names the chip, so it is
/// skipped if the class has several models.
fn is_at_least(version: &str, least: &str, across_models: bool) -> bool {
    let numbers = |text: &str| -> Vec<u64> {
        let version = text.split_whitespace().next().unwrap_or_default();
        let words = version.split(|c: char| !c.is_ascii_digit());
        words.filter_map(|word| word.parse().ok()).skip(across_models.into()).collect()
    };
    let (mut own, least) = (numbers(version), numbers(least));
    own.resize(least.len(), 0);
    own >= least
}

#[cfg(test)]
mod tests {
    #[test]
    fn firmware_is_compared_by_its_numbers() {
        for (version, least, across_models, expected) in [
            ("28.41.1000", "28.41.1000", false, true),
            ("28.100.2", "28.41.1000", false, true),
            ("28.39.3004", "28.41", false, false),
            ("1.71", "1.71.0", false, true),
            ("20.43.1 (MT_0000000223)", "28.41.1000", false, false),
            ("20.43.1", "28.41.1000", true, true),
            ("32.39.1", "28.41.1000", true, false),
        ] {
            assert_eq!(super::is_at_least(version, least, across_models), expected, "{version}");
        }
    }
}
