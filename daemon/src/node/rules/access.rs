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
    let mut findings = case.each_device(|device| obstacle(case, device));
    findings.extend(case.facts.proof.trials.iter().find_map(|trial| no_library(case, trial)));
    findings.extend(case.hardware.namespaces_exclusive.then(exclusive_namespaces));
    findings
}

fn exclusive_namespaces() -> Finding {
    let summary = "Each RDMA device is visible in one network namespace only, so a job in a \
                   container sees none unless one is moved there.";
    // The refusal comes from rdma_compatdev_set in Linux's drivers/infiniband/core/device.c.
    let advice = "If that is not meant, share them, now and at boot. Linux refuses the change \
                  while any other network namespace exists (`lsns -t net`, `ip netns`); then \
                  reboot, after rebuilding the initramfs if it has ib_core.";
    let fix = Fix::advice(advice)
        .run(fix::append(fix::MODULE_OPTIONS, &["options ib_core netns_mode=1"]))
        .run("rdma system set netns shared");
    Finding::new(Code::NetnsExclusive, summary).at_most(Severity::Info).with_fix(fix)
}

pub fn obstacle(case: &Case, device: &Device) -> Option<Finding> {
    let name = device.name();
    let trial = case.facts.proof.of_device(name);
    let finding = match &device.access {
        Access::NotChecked | Access::Unread(_) => return None,
        Access::NoUverbs => {
            let summary = format!(
                "{name} has no entry in /sys/class/infiniband_verbs, so no program can use it."
            );
            let fix = fix::load_module("ib_uverbs");
            Finding::new(Code::UverbsMissing, summary).at_step("list").with_fix(fix)
        }
        Access::OtherNamespace => {
            let summary = format!(
                "{name} belongs to another network namespace, and jobs on the host cannot use it."
            );
            Finding::new(Code::NetnsExclusive, summary).with_advice(
                "Move it back with `rdma dev set`, or exclude it in the configuration.",
            )
        }
        Access::Through(uverbs) => match &uverbs.node {
            Err(fault) if fault.is_absent() && case.hardware.is_containers_view => {
                let why = format!("this container's own /dev has no {}", uverbs.path);
                unknown::unreadable(&format!("Whether the host's jobs can open {name}"), why)
                    .with_advice("Run `rdma-health check` outside the container.")
            }
            Err(fault) if fault.is_absent() => missing_node(name, uverbs),
            _ if case.inside_job => refused_to_job(device, uverbs, trial?)?,
            Ok(node) if node.mode & 0o6 != 0o6 && !trial.is_some_and(Trial::passed) => {
                restricted_node(name, &uverbs.path, node, trial)?
            }
            _ => unopened(device, uverbs, trial?)?,
        },
    };
    Some(case.hardware_fault(finding.at_most(case.severity_on(device))))
}

fn missing_node(name: &str, uverbs: &Uverbs) -> Finding {
    let path = &uverbs.path;
    let summary = format!("{path} is missing, so libibverbs silently leaves {name} out.");
    let mut fix = Fix::advice("Make the device node, and find out why udev did not.");
    if let Some((major, minor)) = uverbs.numbers.as_ref().and_then(|it| it.split_once(':')) {
        let [path, major, minor] = [path, major, minor].map(shell_word);
        let mknod = format!("mknod -m 666 {path} c {major} {minor}");
        fix = fix.run("mkdir -p /dev/infiniband").run(mknod);
    }
    Finding::new(Code::DeviceNodeMissing, summary).at_step("list").with_fix(fix)
}

fn permissions(path: &str, node: &Node) -> Evidence {
    Evidence::new(path, format!("mode {:04o}, owner {}, group {}", node.mode, node.uid, node.gid))
}

/// A finding if the device node is not open to all users.
fn restricted_node(name: &str, path: &str, node: &Node, trial: Option<&Trial>) -> Option<Finding> {
    if trial.and_then(Trial::failure).is_some_and(|failure| failure.step > Step::Open) {
        return None;
    }
    let for_some = node.has_acl || node.uid != 0 || (node.gid != 0 && node.mode & 0o60 == 0o60);
    let finding = if for_some {
        let summary =
            format!("Whether jobs can open {name} is unknown: {path} is open to some users only.");
        let advice = format!(
            "Add the user rdma-health to the group {}, or run `rdma-health check --user NAME`.",
            node.gid
        );
        Finding::new(Code::DeviceNodeRestricted, summary).with_advice(advice)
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
    Some(finding.at_step("open").with_evidence([permissions(path, node).expecting("mode 0666")]))
}

/// The job itself ran the trial, so a refusal to open the device is certain, whatever the node's
/// mode and group are.
fn refused_to_job(device: &Device, uverbs: &Uverbs, trial: &Trial) -> Option<Finding> {
    let failure = trial.failure()?;
    let why = match (failure.step, &failure.errno) {
        (Step::Open, Errno::AccessDenied) => "its mode or a security module forbids it",
        (Step::Open, Errno::NotPermitted) => "its control group does not allow that device",
        _ => return unopened(device, uverbs, trial),
    };
    let summary = format!("This job cannot open {} ({}): {why}.", device.name(), uverbs.path);
    let mode = uverbs.node.iter().map(|node| permissions(&uverbs.path, node));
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
                .at_most(Severity::fail_if(trial.confirmed))
                .with_advice(advice)
        }
        (Step::Open, Errno::AccessDenied | Errno::NotPermitted) => {
            let summary = format!(
                "Whether jobs can open {name} is unknown: {} refuses the trial, though its mode allows it.",
                uverbs.path
            );
            let advice = "A device cgroup or a security module is in the way. If ib_uverbs was \
                          loaded after this service started, restart the service.";
            Finding::new(Code::DeviceNodeRestricted, summary).with_advice(advice)
        }
        _ => return None,
    };
    let evidence = Evidence::new("trial", trials::describe(failure));
    Some(finding.at_step(failure.step.name()).with_evidence([evidence]))
}

fn no_library(case: &Case, trial: &Trial) -> Option<Finding> {
    let Outcome::NoLibrary(why) = &trial.outcome else { return None };
    let severity = Severity::fail_if(case.node.is(Role::Compute) && trial.confirmed);
    let summary = "There are RDMA devices, but libibverbs cannot be loaded.";
    let advice = "Install libibverbs1 and ibverbs-providers (Debian) or libibverbs (RHEL). If jobs \
                  bring their own in containers, silence this finding.";
    let finding = Finding::new(Code::LibibverbsMissing, summary)
        .at_most(severity)
        .at_step("list")
        .with_evidence([Evidence::new("loading libibverbs.so.1", why)])
        .with_advice(advice);
    Some(finding)
}

/// Reports settings in the launcher's systemd unit that hide the devices. A trial cannot check
/// them: it runs outside the unit, and the daemon may predate the unit's files.
pub fn of_unit(_: &Case, forecast: &Forecast) -> Vec<Finding> {
    let name = forecast.profile.name;
    let finding = |Barrier { unit, at, effect, cure }: &Barrier| {
        let summary =
            format!("Jobs under {name} most likely cannot open a device: {unit} {effect} ({at}).");
        let fix = fix::in_unit(forecast, unit, Some(&at.file), cure, Fix::default());
        Finding::new(Code::DeviceNodeRestricted, summary).with_fix(fix)
    };
    match forecast.job.barriers.optional() {
        Ok(barriers) => barriers.into_iter().flatten().map(finding).collect(),
        // If the daemon is stopped, another finding already reports that its unit is unreadable.
        Err(_) if forecast.daemon().is_none() => Vec::new(),
        Err(fault) => {
            vec![unknown::unreadable(&format!("Whether jobs under {name} see the devices"), fault)]
        }
    }
}
