//! Omni-Path jobs bypass verbs. Each rank opens `/dev/hfi1_N` and takes a user context.

use super::{Case, unknown};
use crate::node::facts::Device;
use crate::report::{Code, Finding, Fix};
use crate::text::shell_word;

pub fn contexts(case: &Case) -> Vec<Finding> {
    case.each_device(|device| {
        let name = device.name();
        let summary = format!("{name} has no user context at all, so no PSM or OPX rank can open it.");
        let advice = "Take num_user_contexts=0 out of the module's options in /etc/modprobe.d, make \
                      the initramfs anew, and reboot.";
        let finding = Finding::new(Code::NoUserContexts, summary).at_step("open").with_advice(advice);
        (device.wiring.user_contexts == Some(0)).then(|| case.hardware_fault(finding))
    })
}

pub fn device_nodes(case: &Case) -> Vec<Finding> {
    case.each_device(|device| Some(case.hardware_fault(device_node(device)?.at_step("open"))))
}

fn device_node(device: &Device) -> Option<Finding> {
    let path = format!("/dev/{}", device.name());
    Some(match device.psm_node.as_ref()? {
        Ok(mode) if mode & 0o6 == 0o6 => return None,
        Ok(mode) => {
            let summary = format!(
                "{path} has the mode {mode:04o}, so not every user's PSM2 or OPX job can open it."
            );
            let fix = Fix::advice("Open it to all users, in a udev rule too.")
                .run(format!("chmod 666 {}", shell_word(&path)));
            // Access for the file's group may suffice: all users who run jobs may be in that group.
            let has_group = mode & 0o60 == 0o60;
            let code = if has_group { Code::DeviceNodeRestricted } else { Code::DeviceNodeClosed };
            Finding::new(code, summary).with_fix(fix)
        }
        Err(fault) if fault.is_absent() => {
            let summary = format!("{path} is missing, so no PSM2 or OPX job finds the card.");
            let fix = Fix::advice("Have udev make it again, or load hfi1 anew.")
                .run("udevadm trigger --action=add --subsystem-match=hfi1_user");
            Finding::new(Code::DeviceNodeMissing, summary).with_fix(fix)
        }
        Err(fault) => unknown::unreadable(&format!("Whether jobs can open {path}"), fault),
    })
}
