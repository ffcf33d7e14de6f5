//! Devices that sysfs shows and that jobs cannot reach.

use rdma_health_probes::access::{Node, Uverbs};
use rdma_health_probes::verbs::Step;

use super::{Case, fix, trials, unknown};
use crate::node::facts::environment::Barrier;
use crate::node::facts::trial::{Errno, Outcome, Trial};
use crate::node::facts::{Access, Device};
use crate::node::launchers::predict::Forecast;
use crate::report::{Code, Evidence, Finding, Fix, Role, Severity};
use crate::text::shell_word;

pub fn devices(case: &Case) -> Vec<Finding> {
    let facts = case.node.facts;
    let mut findings: Vec<Finding> =
        facts.hardware.usable().filter_map(|device| obstacle(case, device)).collect();
    findings.extend(facts.proof.trials.iter().find_map(|trial| library(case, trial)));
    if facts.hardware.namespaces_exclusive {
        let summary = "Each RDMA device is visible in one network namespace only, so a job in a \
                       container sees none unless one is moved there.";
        // drivers/infiniband/core/device.c, rdma_compatdev_set.
        let advice = "If that is not meant, share them, now and at boot. Linux refuses the change while \
                      any other network namespace exists (`lsns -t net`, `ip netns`); then reboot, after \
                      rebuilding the initramfs if it has ib_core.";
        let fix = Fix::advice(advice)
            .run(fix::append(
                "/etc/modprobe.d/zz-rdma-health.conf",
                &["options ib_core netns_mode=1"],
            ))
            .run("rdma system set netns shared");
        findings.push(
            Finding::new(Code::NetnsExclusive, summary).at_most(Severity::Info).with_fix(fix),
        );
    }
    findings
}

pub fn obstacle(case: &Case, device: &Device) -> Option<Finding> {
    let name = device.name();
    let trial = case.node.facts.proof.of_device(name);
    let finding = match &device.access {
        Access::NotChecked | Access::Unread(_) => return None,
        Access::NoUverbs => {
            let summary = format!(
                "{name} has no entry in /sys/class/infiniband_verbs, so no program can use it."
            );
            let fix = Fix::advice("Load ib_uverbs, now and at boot.")
                .run("modprobe ib_uverbs")
                .run(fix::append("/etc/modules-load.d/rdma-health.conf", &["ib_uverbs"]));
            Finding::new(Code::UverbsMissing, summary).at_step("list").with_fix(fix)
        }
        Access::OtherNamespace => {
            let summary = format!(
                "{name} belongs to another network namespace, and jobs on the host cannot use it."
            );
            Finding::new(Code::NetnsExclusive, summary).with_fix(Fix::advice(
                "Move it back with `rdma dev set`, or exclude it in the configuration.",
            ))
        }
        Access::Through(uverbs) => match &uverbs.node {
            Err(fault) if fault.is_absent() && case.node.facts.hardware.is_containers_view => {
                let why = format!("this container's own /dev has no {}", uverbs.path);
                unknown::unreadable(&format!("Whether the host's jobs can open {name}"), why)
                    .with_fix(Fix::advice("Run `rdma-health check` outside the container."))
            }
            Err(fault) if fault.is_absent() => missing_node(name, uverbs),
            _ if case.trials_ran_as_job() => own_attempt(device, uverbs, trial?)?,
            Ok(node) if node.mode & 0o6 != 0o6 && !trial.is_some_and(Trial::passed) => {
                guarded_node(name, uverbs, node, trial)?
            }
            _ => unopened(device, uverbs, trial?)?,
        },
    };
    let finding = finding.for_device(name).at_most(case.severity_on(device));
    Some(case.hardware_fault(finding))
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
    Finding::new(Code::DeviceNodeMissing, summary).at_step("list").with_fix(fix)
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
        Finding::new(Code::DeviceNodeRestricted, summary).with_fix(Fix::advice(advice))
    } else {
        let rule = r#"SUBSYSTEM=="infiniband_verbs", MODE="0666""#;
        let fix = Fix::advice(
            "Open it to all, as rdma-core does. The udev rule belongs in the node image.",
        )
        .run(format!("chmod 666 {}", shell_word(path)))
        .run(fix::append("/etc/udev/rules.d/99-zz-rdma-health.rules", &[rule]));
        let summary = format!("Only root can open {path}, so users' jobs cannot use {name}.");
        Finding::new(Code::DeviceNodeClosed, summary).with_fix(fix)
    };
    Some(finding.at_step("open").with_evidence([Evidence::new(path, seen).expecting("mode 0666")]))
}

/// The job has tried for itself, so neither the node's mode nor its group leaves a doubt.
fn own_attempt(device: &Device, uverbs: &Uverbs, trial: &Trial) -> Option<Finding> {
    let failure = trial.failure()?;
    let why = match (failure.step, &failure.errno) {
        (Step::Open, Errno::AccessDenied) => "its mode or a security module forbids it",
        (Step::Open, Errno::NotPermitted) => "its control group does not allow that device",
        _ => return unopened(device, uverbs, trial),
    };
    let summary = format!("This job cannot open {} ({}): {why}.", device.name(), uverbs.path);
    let mode = uverbs.node.iter().map(|node| {
        let seen = format!("mode {:04o}, owner {}, group {}", node.mode, node.uid, node.gid);
        Evidence::new(&uverbs.path, seen)
    });
    Some(Finding::new(Code::DeviceNodeClosed, summary).at_step("open").with_evidence(mode))
}

/// The trial could not open the device, although its node has the right mode.
fn unopened(device: &Device, uverbs: &Uverbs, trial: &Trial) -> Option<Finding> {
    let (name, failure) = (device.name(), trial.failure()?);
    let finding = match (failure.step, &failure.errno) {
        (Step::List, Errno::NotFound) => {
            let driver = device.sysfs.driver.as_deref().unwrap_or("its driver");
            let summary = format!(
                "libibverbs does not list {name}: the provider for {driver} is missing or does not match."
            );
            let advice = "Install ibverbs-providers (Debian) or libibverbs (RHEL) from the same \
                          source as the library. `IBV_SHOW_WARNINGS=1 ibv_devices` says more.";
            Finding::new(Code::ProviderMissing, summary)
                .at_most(trials::severity(trial))
                .with_fix(Fix::advice(advice))
        }
        (Step::Open, Errno::AccessDenied | Errno::NotPermitted) => {
            let summary = format!(
                "Whether jobs can open {name} is unknown: {} refuses the trial, though its mode allows it.",
                uverbs.path
            );
            let advice = "A device cgroup or a security module is in the way. If ib_uverbs was \
                          loaded after this service started, restart the service.";
            Finding::new(Code::DeviceNodeRestricted, summary).with_fix(Fix::advice(advice))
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
    let Outcome::NoLibrary(why) = &trial.outcome else { return None };
    let severity =
        if case.node.is(Role::Compute) { trials::severity(trial) } else { Severity::Warn };
    let summary = "There are RDMA devices, but libibverbs cannot be loaded.";
    let advice = "Install libibverbs1 and ibverbs-providers (Debian) or libibverbs (RHEL). If jobs \
                  bring their own in containers, silence this finding.";
    let finding = Finding::new(Code::LibibverbsMissing, summary)
        .at_most(severity)
        .at_step("list")
        .with_evidence([Evidence::new("loading libibverbs.so.1", why)])
        .with_fix(Fix::advice(advice));
    Some(finding)
}

/// The trial runs outside the launcher's unit, and the unit's files may be newer than its daemon.
/// So a barrier there is neither proved nor ruled out.
pub fn of_unit(_: &Case, forecast: &Forecast) -> Vec<Finding> {
    let name = forecast.profile.name;
    let finding = |Barrier { unit, at, effect, cure }: &Barrier| {
        let summary =
            format!("Jobs under {name} most likely cannot open a device: {unit} {effect} ({at}).");
        Finding::new(Code::DeviceNodeRestricted, summary).with_fix(fix::in_unit(
            forecast,
            unit,
            Some(&at.file),
            cure,
            None,
        ))
    };
    match forecast.job.barriers.optional() {
        Ok(barriers) => barriers.into_iter().flatten().map(finding).collect(),
        // The unit of a stopped daemon is also what its limits are unknown for.
        Err(_) if forecast.daemon().is_none() => Vec::new(),
        Err(fault) => {
            vec![unknown::unreadable(&format!("Whether jobs under {name} see the devices"), fault)]
        }
    }
}
