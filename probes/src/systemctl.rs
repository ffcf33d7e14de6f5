//! What the running systemd has loaded, through `systemctl show`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::time::SystemTime;

use crate::child::Runner;
use crate::limit::{Bounds, Limit, Limits, Resource};
use crate::{Fault, FaultKind, Reading, Root};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Manager {
    /// The default limits of services, which differ from those in `/proc/1/limits`.
    pub defaults: Limits,
    pub units: BTreeMap<String, LoadedUnit>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LoadedUnit {
    pub active: bool,
    pub enabled: bool,
    pub masked: bool,
    /// Whether the unit's files have changed since systemd loaded them.
    pub needs_reload: bool,
    pub main_pid: u32,
    /// For a socket unit, `Accept=`: whether each connection starts its own service instance.
    pub accepts: bool,
    pub limits: Limits,
}

/// A time that changes with every `daemon-reload`, because that reruns the generators.
pub fn reload_stamp(root: &Root) -> Option<SystemTime> {
    root.resolve("/run/systemd/generator").metadata().and_then(|metadata| metadata.modified()).ok()
}

/// The unit's invocation id, which changes each time the unit starts.
pub fn invocation(root: &Root, unit: &str) -> Option<PathBuf> {
    root.resolve("/run/systemd/units").join(format!("invocation:{unit}")).read_link().ok()
}

pub fn read(root: &Root, runner: &Runner, units: &[String]) -> Reading<Manager> {
    // This is how sd_booted(3) tests whether systemd is running.
    if !root.has("/run/systemd/system")? {
        return Err(FaultKind::Absent.because("systemd is not running"));
    }
    let show = |prefix: &str, others: &str, units: &[String]| {
        let limits = Resource::ALL
            .map(|resource| format!("{prefix}{0},{prefix}{0}Soft", resource.constant()));
        let properties = format!("--property={others},{}", limits.join(","));
        let mut command = Command::new("systemctl");
        command.args(["show", "--no-pager", &properties, "--"]).args(units);
        if !root.is_live() {
            let bus =
                format!("unix:path={}", root.resolve("/run/dbus/system_bus_socket").display());
            command.env("SYSTEMCTL_FORCE_BUS", "1").env("DBUS_SYSTEM_BUS_ADDRESS", bus);
        }
        runner.output("systemctl", &mut command).map_err(Fault::required)
    };
    let defaults = limits(&show("DefaultLimit", "Version", &[])?, "DefaultLimit");
    if units.is_empty() {
        return Ok(Manager { defaults, units: BTreeMap::new() });
    }
    let states = "LoadState,ActiveState,UnitFileState,WantedBy,NeedDaemonReload,MainPID,Accept";
    let shown = show("Limit", states, units)?;
    // systemctl prints one paragraph for each unit, in the order of its arguments.
    let paragraphs: Vec<_> = shown.trim().split("\n\n").collect();
    let answers = paragraphs.iter().filter(|text| !property(text, "LoadState").is_empty()).count();
    if paragraphs.len() != units.len() || answers != units.len() {
        let problem = format!("{answers} answers for {} units", units.len());
        return Err(Fault::malformed("systemctl", problem));
    }
    let loaded =
        units.iter().zip(paragraphs).filter(|(_, text)| property(text, "LoadState") != "not-found");
    Ok(Manager { defaults, units: loaded.map(|(name, text)| (name.clone(), unit(text))).collect() })
}

fn property<'a>(text: &'a str, name: &str) -> &'a str {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('=')).unwrap_or_default()
}

fn unit(text: &str) -> LoadedUnit {
    let masked = property(text, "LoadState") == "masked";
    // A SysV script's unit is always in the state "generated", so also check if a target wants it.
    let enabled = property(text, "UnitFileState").starts_with("enabled")
        || property(text, "WantedBy").contains(".target");
    LoadedUnit {
        active: property(text, "ActiveState") == "active",
        enabled: enabled && !masked,
        masked,
        needs_reload: property(text, "NeedDaemonReload") == "yes",
        main_pid: property(text, "MainPID").parse().unwrap_or(0),
        accepts: property(text, "Accept") == "yes",
        limits: limits(text, "Limit"),
    }
}

/// Parses limits from properties such as `LimitMEMLOCK` (the hard one) and `LimitMEMLOCKSoft`.
fn limits(text: &str, prefix: &str) -> Limits {
    Limits::from_fn(|resource| {
        let name = format!("{prefix}{}", resource.constant());
        let value = |suffix| Limit::parse(property(text, &format!("{name}{suffix}")), "infinity");
        Bounds { soft: value("Soft"), hard: value("") }
    })
}
