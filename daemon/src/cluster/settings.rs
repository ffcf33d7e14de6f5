//! Extracts from a report the settings that are compared between peers, as names and values.
//!
//! A setting that is unknown or does not apply is left out, so it never counts as a difference.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use itertools::Itertools;

use super::rails::short_name;
use crate::node::launchers::{self, Kind};
use crate::report::rail::{Rail, Transport};
use crate::report::{Bounds, Device, Launcher, Limit, Report, Resource, Role};
use crate::units;

pub type Settings = BTreeMap<String, String>;
/// The device and the port of each rail.
type RailPorts<'a> = BTreeSet<(&'a str, u32)>;

/// The settings that count devices and ports.
pub const INVENTORY: [&str; 2] = ["devices", "active ports"];

/// The kind of a built-in launcher. Custom ones give `None`, as each host may define its own.
fn kind(launcher: &Launcher) -> Option<Kind> {
    static KINDS: LazyLock<Vec<(&str, Kind)>> =
        LazyLock::new(|| launchers::built_in().map(|it| (it.name, it.kind)).collect());
    KINDS.iter().find(|(name, _)| *name == launcher.name).map(|&(_, kind)| kind)
}

pub fn of(report: &Report) -> Settings {
    let mut settings = Settings::new();
    for launcher in launchers(report) {
        add_launcher(&mut settings, launcher, report.memory_bytes);
    }
    let rails: Option<RailPorts> =
        report.rails.as_ref().map(|all| all.iter().map(|it| (&*it.device, it.port)).collect());
    let counts = |device: &&Device| match &rails {
        Some(rails) => rails.range((&*device.name, 0)..=(&*device.name, u32::MAX)).next().is_some(),
        // Idle virtual functions are not counted, because they come and go with containers.
        None => !device.management && (device.usable || !device.virtual_function),
    };
    let devices: Vec<&Device> = report.devices.iter().filter(counts).collect();
    if devices_known(report) && report.roles != [Role::Submit] {
        add_inventory(&mut settings, &devices, rails.as_ref());
        // EFA devices are left out: no job names them, and their names follow the instance's slot.
        let named = report.rails().iter().filter(|rail| rail.transport != Transport::Efa);
        let names: BTreeSet<_> = named.map(|rail| short_name(&rail.device, rail.port)).collect();
        settings.extend((!names.is_empty()).then(|| ("rail names".into(), listed(names))));
        add_lossless_roce(&mut settings, report);
    }
    add_models(&mut settings, &devices, report.class_min_firmware.is_none());
    settings
}

/// The launchers that are compared. A user's own processes say nothing about the host.
fn launchers(report: &Report) -> impl Iterator<Item = &Launcher> {
    report.launchers.iter().filter(|launcher| {
        (launcher.in_verdict || launcher.submit.is_some())
            && !matches!(kind(launcher), Some(Kind::Private | Kind::Caller))
    })
}

pub fn devices_known(report: &Report) -> bool {
    !report.sources.iter().any(|source| source.name == "sysfs" && source.state.is_fault())
}

/// The MEMLOCK column: the limit that jobs submitted here take along, and that jobs run here get.
pub fn memlock_column(report: &Report) -> Vec<String> {
    let shown = |limit| limit_text(Resource::Memlock, limit, report.memory_bytes);
    let job = |launcher: &Launcher| match &launcher.job.memlock {
        job if !job.from_submitter => format!("{}: {}", launcher.name, shown(job.soft)),
        job if job.hard == Some(Limit::Unlimited) => format!("{}: the submitter's", launcher.name),
        job => format!("{}: the submitter's, up to {}", launcher.name, shown(job.hard)),
    };
    let mut lines = Vec::new();
    for scheduler in launchers(report).filter(|it| kind(it) == Some(Kind::Scheduler)) {
        if scheduler.submit.is_some() {
            let kept = scheduler.propagation.as_ref();
            let kept = kept.is_some_and(|p| !p.resources.iter().any(|name| name == "memlock"));
            let sent = if kept { "no limit".into() } else { shown(scheduler.sent_memlock()) };
            lines.push(format!("{}: sends {sent}", scheduler.name));
        }
        if report.roles != [Role::Submit] {
            lines.push(job(scheduler));
        }
    }
    if lines.is_empty() { launchers(report).map(job).collect() } else { lines }
}

fn add_launcher(settings: &mut Settings, launcher: &Launcher, memory: Option<u64>) {
    let name = &launcher.name;
    for resource in Resource::ALL {
        let daemons = launcher.daemons.iter().map(|daemon| daemon.limits[resource]);
        let known = daemons.filter(|bounds| bounds.soft.is_some());
        let login = launcher.submit.as_ref().map(|submit| submit[resource].bounds());
        for (whose, bounds) in [
            ("job", Some(launcher.job[resource].bounds())),
            ("daemon", known.min_by_key(|bounds| (bounds.soft, bounds.hard))),
            ("submitter", login),
        ] {
            if let Some(value) = bounds.and_then(|bounds| bounds_text(resource, bounds, memory)) {
                settings.insert([name, whose, resource.name()].join(" "), value);
            }
        }
    }
    if let Some(propagation) = &launcher.propagation {
        settings.insert(format!("{name} propagates"), listed(&propagation.resources));
        let use_pam = if propagation.use_pam { "yes" } else { "no" };
        settings.insert(format!("{name} UsePAM"), use_pam.into());
    }
}

fn bounds_text(resource: Resource, bounds: Bounds, memory: Option<u64>) -> Option<String> {
    let [soft, hard] = [bounds.soft?, bounds.hard?].map(|l| limit_text(resource, Some(l), memory));
    Some(if soft == hard { soft } else { format!("{soft}/{hard}") })
}

/// Formats a limit. One derived from RAM is shown as its formula, so RAM sizes cause no difference.
fn limit_text(resource: Resource, limit: Option<Limit>, memory: Option<u64>) -> String {
    let limit = limit.map(|it| it.finite().map_or(it, |raw| Limit::from_raw(as_double(raw))));
    match (resource, limit.and_then(Limit::finite).zip(memory)) {
        (Resource::Memlock, Some((bytes, ram))) if is_eighth(bytes, ram) => "RAM/8".into(),
        (Resource::Nproc, Some((count, ram))) if is_kernel_nproc(count, ram) => "by RAM".into(),
        _ => units::limit(resource, limit),
    }
}

/// Rounds as jq does, so that a report which has passed through jq does not differ from its peers.
fn as_double(number: u64) -> u64 {
    number as f64 as u64
}

/// Whether a limit is about an eighth of the RAM. It is never exact: systemd rounds to pages of up
/// to 64 KiB, and MemTotal changes a little after PID 1 has started.
fn is_eighth(bytes: u64, ram: u64) -> bool {
    bytes.abs_diff(ram / 8) <= (64 << 10) + ram / 8 / 500
}

/// The kernel's default nproc is the RAM that it counted early in boot, divided by the size of 16
/// kernel stacks of 16, 32 or 64 KiB. A power of two, or one less, was probably set by an admin.
fn is_kernel_nproc(count: u64, ram: u64) -> bool {
    let round = count.is_power_of_two() || count.saturating_add(1).is_power_of_two();
    let near = |stack: u64| count.abs_diff(ram / (16 * stack)) <= ram / (16 * stack) / 8;
    !round && [16 << 10, 32 << 10, 64 << 10].into_iter().any(near)
}

fn model(device: &Device) -> &str {
    device.model.as_deref().or(device.driver.as_deref()).unwrap_or("unknown model")
}

fn add_inventory(settings: &mut Settings, devices: &[&Device], rails: Option<&RailPorts>) {
    let [models, active_ports] = INVENTORY.map(String::from);
    settings.insert(models, counted(devices.iter().copied().map(model)));
    let ports = devices.iter().flat_map(|device| {
        device.ports.iter().filter(move |port| {
            rails.map_or(device.usable, |rails| rails.contains(&(&device.name, port.number)))
        })
    });
    let rates = ports.filter(|port| port.state.starts_with("active")).map(|port| port.rate_gbps);
    let rates: Option<Vec<_>> = rates.map(|rate| Some(format!("{} Gb/s", rate?))).collect();
    settings.extend(rates.map(|rates| (active_ports, counted(rates))));
}

/// Adds the settings that decide whether RoCE is lossless. Each has the values of all active rails.
fn add_lossless_roce(settings: &mut Settings, report: &Report) {
    let mut add = |name: &str, value: fn(&Rail) -> Option<String>| {
        let rails = report.rails().iter().filter(|it| it.active && it.transport == Transport::Roce);
        let values: Option<BTreeSet<_>> = rails.map(value).collect();
        let values = values.filter(|all| !all.is_empty());
        settings.extend(values.map(|all| (name.into(), all.iter().join(" or "))));
    };
    add("PFC priorities", |rail| Some(listed(&rail.pfc.as_ref()?.priorities)));
    add("lossless DSCP", |rail| {
        let pfc = rail.pfc.as_ref().filter(|pfc| !pfc.priorities.is_empty())?;
        Some(pfc.dscp.as_ref().map_or("DSCP is not trusted".into(), listed))
    });
    // A report without a version is from a release that did not know of a class that is forced.
    if report.version.is_some() {
        add("NCCL traffic class", |rail| Some(rail.nccl.as_ref()?.traffic_class?.to_string()));
        add("UCX traffic class", |rail| {
            let choice = rail.ucx.as_ref()?;
            // RoCE v1 has no class, and a rail that is left with it is reported for that.
            choice.gid.as_ref().filter(|gid| gid.roce_version == Some(2))?;
            Some(choice.traffic_class?.to_string())
        });
    }
}

/// Adds each model's caps and firmware. If the class sets a minimum firmware, the hosts check
/// that themselves, and `with_firmware` is false.
fn add_models(settings: &mut Settings, devices: &[&Device], with_firmware: bool) {
    let mut firmware = BTreeMap::<_, BTreeSet<_>>::new();
    let mut caps = BTreeMap::<_, BTreeSet<_>>::new();
    for device in devices {
        if let Some(version) = device.firmware.as_ref().filter(|_| with_firmware) {
            firmware.entry(model(device)).or_default().insert(version);
        }
        for (cap, value) in &device.caps {
            caps.entry((model(device), cap)).or_default().insert(as_double(*value));
        }
    }
    settings.extend(firmware.into_iter().map(|(m, all)| (format!("{m} firmware"), listed(all))));
    settings.extend(caps.into_iter().map(|((m, cap), all)| (format!("{m} {cap}"), listed(all))));
}

fn listed(items: impl IntoIterator<Item = impl ToString>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".into() } else { items.join(", ") }
}

/// Counts equal items, as in `2 x MT4123, 8 x MT4129`.
fn counted<T: Ord + std::fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    let counts = items.into_iter().sorted_unstable().dedup_with_count();
    listed(counts.map(|(count, item)| format!("{count} x {item}")))
}
