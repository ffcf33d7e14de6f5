//! Rails whose link is up, and whose RoCE is turned off.

use super::Case;
use super::library_settings::Library;
use super::ports::forget_hint;
use crate::node::facts::Device;
use crate::node::libraries::Libraries;
use crate::report::rail::{Basis, Rail};
use crate::report::{Code, Finding, Fix, Severity};
use crate::text::shell_word;

pub fn of_rails(case: &Case) -> Vec<Finding> {
    let hardware = case.hardware;
    let of_rail = |rail: &Rail| {
        let (device, port) = hardware.port(&rail.device, rail.port)?;
        (port.is_active() && device.lacks_roce(port.number)).then(|| finding(case, device, rail))
    };
    hardware.rails.iter().filter_map(of_rail).collect()
}

fn finding(case: &Case, device: &Device, rail: &Rail) -> Finding {
    let hardware = case.hardware;
    let summary = format!(
        "{} port {} has a link but no GID table: its RoCE is turned off. It is taken for a rail, since {}.",
        rail.device, rail.port, rail.why
    );
    let finding = Finding::new(Code::RoceGidMissing, summary).for_rail(rail).with_fix(fix(device));
    // NCCL opens each active port that its setting names, and dies when it asks for the port's GID:
    // net_ib/connect.cc.
    let nccl = Libraries::new(&hardware.library_files).nccl;
    let stops_nccl = nccl.takes(&rail.device, rail.port)
        && nccl.selection.is_some_and(|it| it.names(&rail.device, rail.port));
    let finding = match rail.basis {
        Basis::Configured => finding,
        _ if hardware.record(rail).is_some_and(|it| !it.guessed) => finding,
        Basis::Named if stops_nccl => Library::Nccl.weigh(case, finding),
        Basis::Named => finding.at_most(case.fail_if_used(false)),
        _ => finding.at_most(Severity::Warn),
    };
    case.hardware_fault(finding)
}

/// The commands follow `enable_roce` in Linux's Documentation/networking/devlink/mlx5.rst.
fn fix(device: &Device) -> Fix {
    let fix = Fix::advice(format!(
        "Turn RoCE on, and find out what turned it off. A port in switchdev mode has none: name its \
         virtual functions instead. If jobs do not use it, leave it out of the rails. {}",
        forget_hint(device.name())
    ));
    let Some(pci) = device.sysfs.pci.as_ref().filter(|pci| pci.mellanox) else { return fix };
    let handle = shell_word(&format!("pci/{}", pci.address)).to_string();
    let set =
        format!("devlink dev param set {handle} name enable_roce value true cmode driverinit");
    fix.then_restart(set).then_restart(format!("devlink dev reload {handle}"))
}
