//! Jobs that are left without any RDMA port. A host may do without RDMA, but a job that runs
//! `preflight` expects it, and would silently fall back to TCP.

use rdma_health_probes::library_conf::Line;

use super::Case;
use super::library_settings::setting;
use crate::node::facts::Hardware;
use crate::node::libraries::{Libraries, Ucx};
use crate::report::{Code, Finding, Severity};
use crate::text::shell_word;

pub fn none_usable(case: &Case) -> Vec<Finding> {
    let libraries = Libraries::new(&case.hardware.library_files);
    let finding = no_rail(case.hardware, &libraries).or_else(|| {
        let line = ucx_obstacle(case.hardware, &libraries.ucx)?;
        let summary = format!("With {}, UCX uses no RDMA port.", setting(line));
        let is_on_purpose = line.name == Ucx::TRANSPORTS
            && line.value.split(',').any(|it| it == "tcp" || it == "^ib");
        Some(Finding::new(Code::NoActivePort, summary).at_most(Severity::fail_if(!is_on_purpose)))
    });
    let unconnected = || {
        let (summary, _) = ucx_cannot_connect(case.hardware, &libraries.ucx)?;
        Some(Finding::new(Code::NoActivePort, summary))
    };
    Vec::from_iter(finding.or_else(unconnected))
}

/// Why UCX opens its ports but connects none of them, and the setting that cures it.
pub fn ucx_cannot_connect(hardware: &Hardware, ucx: &Ucx) -> Option<(String, String)> {
    let mut rails = hardware.active_rails().filter(|rail| rail.ucx.is_some()).peekable();
    rails.peek()?;
    if let Some((line, better)) = ucx.without_wireup() {
        let summary = format!(
            "With {}, UCX has no transport over which to connect its queue pairs.",
            setting(line)
        );
        return Some((summary, format!("{}={}", line.name, shell_word(&better))));
    }
    // UCX applies the setting as it is, whatever the port allows: uct_ib_iface_set_path_mtu.
    let (line, asked) = ucx.conf.get(Ucx::PATH_MTU).zip(ucx.path_mtu())?;
    rails.all(|rail| rail.mtu.is_some_and(|mtu| mtu < asked)).then(|| {
        let summary =
            format!("With {}, UCX's packets are too large for every port.", setting(line));
        (summary, format!("{}=default", line.name))
    })
}

fn no_rail(hardware: &Hardware, libraries: &Libraries) -> Option<Finding> {
    if !hardware.rails.is_empty() || hardware.devices.gap.is_some() {
        return None;
    }
    let line = libraries.nccl.disabled_by().or(libraries.selections().next().map(|it| it.line));
    let summary = match (hardware.other_ports.first(), line) {
        _ if hardware.devices.is_empty() && hardware.left_out.is_empty() => {
            "This job finds no RDMA device.".into()
        }
        _ if hardware.devices.is_empty() => {
            "This job has no RDMA port to test: the configuration leaves out every device.".into()
        }
        (_, Some(line)) => {
            format!("With {}, this job is left without an RDMA port.", setting(line))
        }
        (Some(other), None) => format!(
            "This job has no RDMA port: none is a rail. {} port {} is none, since {}.",
            other.device, other.port, other.why
        ),
        (None, None) => "This job finds RDMA devices, but no port on them.".into(),
    };
    Some(Finding::new(Code::NoActivePort, summary))
}

/// The setting that keeps UCX from using RDMA, although UCX selects at least one rail.
pub fn ucx_obstacle<'a>(hardware: &Hardware, ucx: &Ucx<'a>) -> Option<&'a Line> {
    let mut drivers = hardware.devices.iter().map(|device| device.sysfs.driver.as_ref());
    let has_mlx5 = drivers.any(|driver| driver.is_none_or(|it| it.contains("mlx5")));
    let has_rail = hardware.rails.iter().any(|rail| rail.ucx.is_some());
    ucx.refused().or_else(|| ucx.without_rdma(has_mlx5)).filter(|_| has_rail)
}
