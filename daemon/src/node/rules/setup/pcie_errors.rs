//! PCIe errors on the way from a rail's card to the processor.

use itertools::Itertools;

use super::Outcome;
use crate::node::facts::setup::PcieErrors;
use crate::node::rules::Case;
use crate::report::{Code, Evidence, Finding, Severity};
use crate::units::hostlist;

/// A single reading cannot tell when the errors came, so it gives only information.
pub fn rising<'a>(case: &Case<'a>) -> Outcome<'a> {
    let (links, errors) = (&case.config.links, &case.facts.setup.pcie_errors);
    let too_many = |it: &'a PcieErrors| {
        let threshold = links.warn_errors(it.counter)?;
        (it.recent.unwrap_or(it.total) >= threshold).then_some((it, threshold))
    };
    let all = errors.iter().filter_map(too_many).collect_vec();
    let of_function = |counters: &[(&PcieErrors, u64)]| {
        let PcieErrors { address, devices, recent, .. } = counters[0].0;
        let when = match recent {
            Some(_) => format!("within {}", humantime::format_duration(links.window)),
            None => "since the boot".into(),
        };
        let summary = format!(
            "The PCIe function {address}, on the way from {} to the processor, has had errors {when}. \
             Each costs a retry, and an uncorrectable one can take the card away.",
            hostlist::fold(devices)
        );
        let evidence = counters.iter().map(|(it, threshold)| {
            let seen = it.recent.map_or(it.total.to_string(), |rise| format!("{rise} more"));
            Evidence::new(it.counter, seen).expecting(format!("fewer than {threshold}"))
        });
        let advice = format!(
            "Reseat the card, its riser or its cable. /sys/bus/pci/devices/{address}/aer_dev_* give \
             the kinds of error."
        );
        Finding::new(Code::PcieErrors, summary)
            .at_most(Severity::warn_if(recent.is_some()))
            .for_device(&devices[0])
            .with_evidence(evidence)
            .with_advice(advice)
    };
    let findings = all.chunk_by(|a, b| a.0.address == b.0.address).map(of_function).collect_vec();
    match &errors.gap {
        Some(gap) if findings.is_empty() => Err(gap),
        _ => Ok(findings),
    }
}
