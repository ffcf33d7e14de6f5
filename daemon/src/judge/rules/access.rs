//! Devices that sysfs shows and that jobs cannot reach.

use rdma_health_probes::Location;
use rdma_health_probes::access::{Node, Uverbs};
use rdma_health_probes::verbs::{Outcome, Step};

use super::{Case, fix, trials};
use crate::launchers::predict::Forecast;
use crate::model::facts::{Access, Device, Trial};
use crate::model::report::{Code, Evidence, Finding, Fix, Role, Scope, Severity};
use crate::model::text::shell_word;

pub fn devices(case: &Case) -> Vec<Finding> {
    let facts = case.node.facts;
    let mut findings: Vec<Finding> =
        facts.usable_devices().filter_map(|device| obstacle(case, device)).collect();
    findings.extend(facts.trials.iter().find_map(|trial| library(case, trial)));
    if facts.namespaces_exclusive {
        let summary = "Each RDMA device is visible in one network namespace only, so a job in a \
                       container sees none unless one is moved there.";
        let advice =
            "If that is not meant: `rdma system set netns shared`, with no container running.";
        findings.push(
            Finding::new(Code::NetnsExclusive, Severity::Info, Scope::Node, summary)
                .with_fix(Fix::advice(advice)),
        );
    }
    findings
}

/// Beside HCAs that work, one of another make is most likely a NIC that jobs do not use.
pub fn gravest_for(case: &Case, device: &Device) -> Severity {
    let facts = case.node.facts;
    let works = |other: &&Device| facts.device_trial(other.name()).is_some_and(Trial::passed);
    let drivers: Vec<_> = facts.usable_devices().filter(works).map(|it| &it.sysfs.driver).collect();
    let is_needed = drivers.is_empty() || drivers.contains(&&device.sysfs.driver);
    if is_needed { Severity::Fail } else { Severity::Warn }
}

pub fn obstacle(case: &Case, device: &Device) -> Option<Finding> {
    let name = device.name();
    let trial = case.node.facts.device_trial(name);
    let finding = match &device.access {
        Access::NotChecked => return None,
        Access::NoUverbs => {
            let summary = format!(
                "{name} has no entry in /sys/class/infiniband_verbs, so no program can use it."
            );
            let fix = Fix::advice("Load ib_uverbs, now and at boot.")
                .run("modprobe ib_uverbs")
                .run(fix::append("/etc/modules-load.d/rdma-health.conf", &["ib_uverbs"]));
            Finding::new(Code::UverbsMissing, Severity::Fail, Scope::Node, summary)
                .at_step("list")
                .with_fix(fix)
        }
        Access::OtherNamespace => {
            let summary = format!(
                "{name} belongs to another network namespace, and jobs on the host cannot use it."
            );
            Finding::new(Code::NetnsExclusive, Severity::Warn, Scope::Node, summary).with_fix(
                Fix::advice(
                    "Move it back with `rdma dev set`, or exclude it in the configuration.",
                ),
            )
        }
        Access::Through(uverbs) => match &uverbs.node {
            Err(fault) if fault.is_absent() => missing_node(name, uverbs),
            Ok(node) if node.mode & 0o6 != 0o6 && !trial.is_some_and(Trial::passed) => {
                guarded_node(name, uverbs, node, trial)?
            }
            _ => unopened(device, uverbs, trial?)?,
        },
    };
    let gravest = gravest_for(case, device).max(case.fail_unless_only_submitting());
    let severity = finding.severity.max(gravest);
    Some(case.unless_booting(Finding { severity, ..finding.for_device(name) }))
}

fn missing_node(name: &str, uverbs: &Uverbs) -> Finding {
    let path = &uverbs.path;
    let summary = format!("{path} is missing, so libibverbs leaves {name} out in silence.");
    let mut fix = Fix::advice("Make the device node, and find out why udev did not.");
    if let Some((major, minor)) =
        uverbs.numbers.as_ref().and_then(|numbers| numbers.split_once(':'))
    {
        let [path, major, minor] = [path, major, minor].map(shell_word);
        fix = fix
            .run("mkdir -p /dev/infiniband")
            .run(format!("mknod -m 666 {path} c {major} {minor}"));
    }
    Finding::new(Code::DeviceNodeMissing, Severity::Fail, Scope::Node, summary)
        .at_step("list")
        .with_fix(fix)
}

fn guarded_node(
    name: &str,
    uverbs: &Uverbs,
    node: &Node,
    trial: Option<&Trial>,
) -> Option<Finding> {
    let path = &uverbs.path;
    if trial.and_then(Trial::failure).is_some_and(|failure| failure.step > Step::Open) {
        return None;
    }
    let seen = format!("mode {:04o}, owner {}, group {}", node.mode, node.uid, node.gid);
    let for_some = node.has_acl || node.uid != 0 || (node.gid != 0 && node.mode & 0o60 == 0o60);
    let finding = if for_some {
        let summary =
            format!("Whether jobs can open {name} is unknown: {path} is open to some users only.");
        let advice = format!(
            "Add the user rdma-health to the group {}, or run `rdma-health check --user NAME`.",
            node.gid
        );
        Finding::unknown(Code::DeviceNodeRestricted, Scope::Node, summary)
            .with_fix(Fix::advice(advice))
    } else {
        let rule = r#"SUBSYSTEM=="infiniband_verbs", MODE="0666""#;
        let fix = Fix::advice(
            "Open it to all, as rdma-core does. The udev rule belongs in the node image.",
        )
        .run(format!("chmod 666 {}", shell_word(path)))
        .run(fix::append("/etc/udev/rules.d/99-zz-rdma-health.rules", &[rule]));
        let summary = format!("Only root can open {path}, so users' jobs cannot use {name}.");
        Finding::new(Code::DeviceNodeClosed, Severity::Fail, Scope::Node, summary).with_fix(fix)
    };
    Some(finding.at_step("open").with_evidence([Evidence::new(path, seen).expecting("mode 0666")]))
}

/// The device node is as it should be, and the trial did not get in all the same.
fn unopened(device: &Device, uverbs: &Uverbs, trial: &Trial) -> Option<Finding> {
    let (name, failure) = (device.name(), trial.failure()?);
    let finding = match (failure.step, failure.errno.as_str()) {
        (Step::List, "ENOENT") => {
            let driver = device.sysfs.driver.as_deref().unwrap_or("its driver");
            let summary = format!(
                "libibverbs does not list {name}: the provider for {driver} is missing or does not match."
            );
            let advice = "Install ibverbs-providers (Debian) or libibverbs (RHEL) from the same \
                          source as the library. `IBV_SHOW_WARNINGS=1 ibv_devices` says more.";
            Finding::new(Code::ProviderMissing, trials::severity(trial), Scope::Node, summary)
                .with_fix(Fix::advice(advice))
        }
        (Step::Open, "EACCES" | "EPERM") => {
            let summary = format!(
                "Whether jobs can open {name} is unknown: {} refuses the trial, though its mode allows it.",
                uverbs.path
            );
            let advice = "A device cgroup or a security module is in the way. If ib_uverbs was \
                          loaded after this service started, restart the service.";
            Finding::unknown(Code::DeviceNodeRestricted, Scope::Node, summary)
                .with_fix(Fix::advice(advice))
        }
        _ => return None,
    };
    Some(
        finding
            .at_step(failure.step.name())
            .with_evidence([Evidence::new("trial", trials::describe(failure))]),
    )
}

fn library(case: &Case, trial: &Trial) -> Option<Finding> {
    let Outcome::NotRun(fault) = &trial.outcome else { return None };
    let severity =
        if case.node.is(Role::Compute) { trials::severity(trial) } else { Severity::Warn };
    let summary = "There are RDMA devices, but libibverbs cannot be loaded.";
    let advice = "Install libibverbs1 and ibverbs-providers (Debian) or libibverbs (RHEL). If jobs \
                  bring their own in containers, silence this finding.";
    let finding = Finding::new(Code::LibibverbsMissing, severity, Scope::Node, summary)
        .at_step("list")
        .with_evidence([Evidence::new("loading libibverbs.so.1", fault)])
        .with_fix(Fix::advice(advice));
    fault.is_absent().then_some(finding)
}

/// The trial runs outside the launcher's unit, and the files may be ahead of the running daemon.
/// So this is neither proved nor ruled out.
pub fn of_unit(case: &Case, forecast: &Forecast) -> Vec<Finding> {
    let (facts, name) = (case.node.facts, forecast.launcher.name);
    let unit = forecast.daemon.map_or(forecast.unit(), |daemon| daemon.unit.as_deref());
    let Some((unit, files)) =
        unit.and_then(|it| Some((it, facts.systemd.units.get(it)?.files.as_ref()?)))
    else {
        return Vec::new();
    };
    let closed = files.closed_to_uverbs.as_ref().filter(|_| !facts.moves_jobs(name));
    let allow = ["DeviceAllow=char-infiniband_verbs rw", "DeviceAllow=/dev/infiniband/rdma_cm rw"];
    let finding = |(at, does, lines): (Option<&Location>, &str, &[&str])| {
        let at = at?;
        let summary =
            format!("Jobs under {name} most likely cannot open a device: {unit} {does} ({at}).");
        let finding = Finding::unknown(Code::DeviceNodeRestricted, Scope::Node, summary);
        Some(finding.with_fix(fix::in_unit(forecast, unit, Some(&at.file), lines, None)))
    };
    [
        (files.private_devices.as_ref(), "hides /dev/infiniband", &["PrivateDevices=no"][..]),
        (closed, "allows only other devices", &allow),
    ]
    .into_iter()
    .filter_map(finding)
    .collect()
}
