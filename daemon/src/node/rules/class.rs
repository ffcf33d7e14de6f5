//! The hardware that the host's class states, beside what its rails are.

use super::{Case, links, unknown};
use crate::config::Class;
use crate::report::rail::{Rail, Transport};
use crate::report::{Code, Evidence, Finding, Fix, Severity};

pub fn hardware(case: &Case) -> Vec<Finding> {
    let Some(class) = case.node.class else { return Vec::new() };
    let mut findings = Vec::new();
    for rail in &case.node.facts.hardware.rails {
        // The ports of one card share its model and firmware.
        let new: Vec<_> =
            of_rail(case, class, rail).into_iter().filter(|it| !findings.contains(it)).collect();
        findings.extend(new);
    }
    findings
}

fn of_rail(case: &Case, class: &Class, rail: &Rail) -> Vec<Finding> {
    let Some((device, port)) = case.node.facts.hardware.port(&rail.device, rail.port) else {
        return Vec::new();
    };
    let (name, sysfs, mut findings) = (device.name(), &device.sysfs, Vec::new());
    let mut compare = |what: &str,
                       seen: Option<&str>,
                       stated: String,
                       holds: &dyn Fn(&str) -> bool,
                       severity,
                       fix| {
        let finding = match seen {
            Some(seen) if holds(seen) => return,
            Some(seen) => {
                let summary = format!(
                    "The {what} of {name} is {seen}; the class {} states {stated}.",
                    class.name
                );
                let evidence = Evidence::new(what, seen).expecting(stated);
                Finding::new(Code::ClassMismatch, summary)
                    .at_most(severity)
                    .with_evidence([evidence])
                    .with_fix(fix)
            }
            None => unknown::unreadable(
                &format!("Whether {name} is of its class"),
                format!("its {what} cannot be read"),
            ),
        };
        findings.push(case.unless_booting(finding.for_device(name)));
    };
    if let Some(layer) = class.link_layer {
        let fix = Fix::advice(
            "Change the port's link type (LINK_TYPE in mlxconfig), or list the rails in the class.",
        );
        let holds = |seen: &str| seen == layer.name();
        compare(
            "link layer",
            port.link_layer.as_deref(),
            layer.name().into(),
            &holds,
            Severity::Fail,
            fix,
        );
    }
    if let Some(models) = class.model.as_ref().map(|it| it.all()) {
        let fix = Fix::advice("Replace the card, or add its model to the class.");
        let holds = |seen: &str| models.iter().any(|model| model.eq_ignore_ascii_case(seen));
        compare("model", sysfs.model.as_deref(), models.join(" or "), &holds, Severity::Warn, fix);
    }
    if let Some(least) = &class.min_firmware {
        let holds = |seen: &str| {
            is_at_least(seen, least, class.model.as_ref().is_some_and(|it| it.all().len() > 1))
        };
        let fix = Fix::advice("Update the card's firmware.");
        compare(
            "firmware",
            sysfs.firmware.as_deref(),
            format!("{least} or later"),
            &holds,
            Severity::Warn,
            fix,
        );
    }
    // sysfs does not show the MTU of InfiniBand, which is known once a trial has opened the port.
    if let Some(stated) = class
        .mtu
        .filter(|_| rail.active && (rail.mtu.is_some() || rail.transport == Transport::Roce))
    {
        let frame = match stated {
            4096 => 9000,
            1024 => 1500,
            _ => stated + 104,
        };
        let (seen, holds) =
            (rail.mtu.map(|mtu| mtu.to_string()), |seen: &str| seen == stated.to_string());
        compare(
            "MTU",
            seen.as_deref(),
            stated.to_string(),
            &holds,
            Severity::Warn,
            links::set_mtu(rail, Some(frame)),
        );
    }
    findings
}

/// Number by number. NVIDIA's first number only names the chip, so it says nothing across models.
fn is_at_least(version: &str, least: &str, across_models: bool) -> bool {
    let numbers = |text: &str| -> Vec<u64> {
        let words = text
            .split_whitespace()
            .next()
            .into_iter()
            .flat_map(|it| it.split(|c: char| !c.is_ascii_digit()));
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
