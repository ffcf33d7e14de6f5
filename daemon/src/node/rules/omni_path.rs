//! Omni-Path jobs go past verbs, through `/dev/hfi1_N` and a user context each.

use super::{Case, unknown};
use crate::node::facts::Device;
use crate::report::{Code, Finding, Fix};
use crate::text::shell_word;

pub fn devices(case: &Case) -> Vec<Finding> {
    let each = |device: &Device| {
        let graded = |it: Finding| case.hardware_fault(it.for_device(device.name()));
        [contexts(device), node(device)].map(|finding| finding.map(graded))
    };
    case.node.facts.hardware.usable().flat_map(each).flatten().collect()
}

fn contexts(device: &Device) -> Option<Finding> {
    let summary =
        format!("{} has no user context at all, so no PSM or OPX rank can open it.", device.name());
    let fix = Fix::advice(
        "Take num_user_contexts=0 out of the module's options in /etc/modprobe.d, make the initramfs anew, and reboot.",
    );
    (device.wiring.user_contexts == Some(0))
        .then(|| Finding::new(Code::NoUserContexts, summary).at_step("open").with_fix(fix))
}

fn node(device: &Device) -> Option<Finding> {
    let path = format!("/dev/{}", device.name());
    let finding = match device.psm_node.as_ref()? {
        Ok(mode) if mode & 0o6 == 0o6 => return None,
        Ok(mode) => {
            let summary = format!(
                "{path} has the mode {mode:04o}, so not every user's PSM2 or OPX job can open it."
            );
            let fix = Fix::advice("Open it to all users, in a udev rule too.")
                .run(format!("chmod 666 {}", shell_word(&path)));
            // Its group may be that of all who run jobs.
            let has_group = mode & 0o60 == 0o60;
            let finding = Finding::new(Code::DeviceNodeClosed, summary).with_fix(fix);
            if has_group {
                Finding::new(Code::DeviceNodeRestricted, finding.summary).with_fix(finding.fix)
            } else {
                finding
            }
        }
        Err(fault) if fault.is_absent() => Finding::new(
            Code::DeviceNodeMissing,
            format!("{path} is missing, so no PSM2 or OPX job finds the card."),
        )
        .with_fix(
            Fix::advice("Have udev make it again, or load hfi1 anew.")
                .run("udevadm trigger --action=add --subsystem-match=hfi1_user"),
        ),
        Err(fault) => unknown::unreadable(&format!("Whether jobs can open {path}"), fault),
    };
    Some(finding.at_step("open"))
}
