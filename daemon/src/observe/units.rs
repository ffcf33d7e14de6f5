//! The systemd units behind the launchers: on disk, and as loaded.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::SystemTime;

use rdma_health_probes::child::Runner;
use rdma_health_probes::systemctl::{self, Manager};
use rdma_health_probes::unit_files::{self, LimitSetting, UnitFiles};
use rdma_health_probes::{Fault, Reading, Root, processes};

use super::Cycle;
use super::cache::Cache;
use crate::launchers::{self, Kind, Launcher};
use crate::model::facts::{self, Daemon, Systemd, Unit};

/// Everything whose change would change systemd's answer, and that costs no process to look at.
#[derive(Clone, Default, PartialEq)]
struct OnDisk {
    defaults: Vec<LimitSetting>,
    units: BTreeMap<String, Reading<UnitFiles>>,
    reloaded: Option<SystemTime>,
    /// Each start of a unit has an id of its own.
    invocations: Vec<Option<PathBuf>>,
}

pub struct Units {
    runner: Runner,
    manager: Cache<OnDisk, Manager>,
}

/// The service of a socket that starts one for each connection.
fn instance(socket: &str) -> Option<String> {
    Some(format!("{}@connection.service", socket.strip_suffix(".socket")?))
}

fn read_disk(root: &Root, names: Vec<String>) -> Reading<OnDisk> {
    let read = |name: String| {
        let files = unit_files::read_unit(root, &name, &unit_files::fragment(root, &name)?);
        Some((name, files))
    };
    let units: BTreeMap<_, _> = names.into_iter().filter_map(read).collect();
    let invocation = |name| {
        root.resolve("/run/systemd/units").join(format!("invocation:{name}")).read_link().ok()
    };
    Ok(OnDisk {
        defaults: unit_files::read_defaults(root)?,
        reloaded: systemctl::reload_stamp(root),
        invocations: units.keys().map(invocation).collect(),
        units,
    })
}

impl Units {
    pub fn new(config: &crate::config::Config) -> Self {
        Self { runner: super::helper_runner(config), manager: Cache::default() }
    }

    pub fn read(&mut self, cycle: &mut Cycle) {
        let mut names: Vec<String> = Vec::new();
        for (launcher, seen) in launchers::all(cycle.config).zip(&cycle.facts.launchers) {
            names.extend(
                launcher
                    .units
                    .iter()
                    .flat_map(|&unit| instance(unit).into_iter().chain([unit.into()])),
            );
            let services = seen.daemons.iter().filter(|it| may_have_unit(&launcher, it));
            names.extend(services.filter_map(|it| it.process.cgroup.service()).map(Into::into));
        }
        names.sort();
        names.dedup();
        let disk = cycle.guard.read("unit_files", move |roots| read_disk(&roots.rootfs, names));
        let mut faults: Vec<Fault> = disk.as_ref().err().into_iter().cloned().collect();
        let disk = disk.unwrap_or_default();
        for fault in disk.units.values().filter_map(|files| files.as_ref().err()) {
            cycle.guard.note("unit_files", Some(fault), Default::default());
        }

        if cycle.fresh {
            self.manager.forget();
        }
        let (runner, asked) = (self.runner.clone(), disk.units.keys().cloned().collect::<Vec<_>>());
        let manager = self.manager.get(cycle.guard, "systemd", disk.clone(), |guard| {
            guard.read("systemd", move |roots| systemctl::read(&roots.rootfs, &runner, &asked))
        });
        let systemd_runs = !manager.as_ref().is_err_and(Fault::is_absent);
        let mut manager = manager.map_err(|fault| faults.push(fault)).unwrap_or_default();
        let unit = |(name, files): (String, Reading<UnitFiles>)| {
            let unit = Unit { files: files.ok(), loaded: manager.units.remove(&name) };
            (name, unit)
        };
        let units = disk.units.into_iter().map(unit).collect();
        let systemd = Systemd {
            defaults: manager.defaults,
            default_settings: disk.defaults,
            units,
            fault: faults.pop(),
        };

        // Where another init runs, unit files that packages brought along start nothing.
        let roots = cycle.guard.roots.clone();
        let units_count = systemd_runs || !roots.rootfs.is_live();
        for (launcher, seen) in launchers::all(cycle.config).zip(&mut cycle.facts.launchers) {
            if launcher.name == launchers::SYSTEMD {
                seen.enabled = systemd_runs;
            } else if units_count {
                attach(&launcher, seen, &systemd);
            }
            if launcher.processes.is_empty()
                && let Some(unit) = &seen.unit
            {
                let pid = systemd.units[unit].loaded.as_ref().map_or(0, |loaded| loaded.main_pid);
                let main = processes::read(&roots.procfs, pid);
                seen.daemons
                    .extend(main.map(|process| Daemon { process, unit: Some(unit.clone()) }));
            }
        }
        cycle.facts.systemd = systemd;
    }
}

fn may_have_unit(launcher: &Launcher, daemon: &Daemon) -> bool {
    !launcher.processes.is_empty() && (launcher.kind != Kind::Private || daemon.process.uid == 0)
}

fn is_enabled(unit: &Unit) -> bool {
    let wanted = unit.files.as_ref().is_some_and(|files| files.wanted);
    unit.loaded.as_ref().map_or(wanted, |it| !it.masked && (wanted || it.enabled || it.active))
}

fn attach(launcher: &Launcher, seen: &mut facts::Launcher, systemd: &Systemd) {
    let present = || launcher.units.iter().filter_map(|&name| systemd.units.get_key_value(name));
    let services = || present().filter(|(name, _)| name.ends_with(".service"));
    let per_connection = present()
        .filter(|(_, unit)| is_enabled(unit) && unit.loaded.as_ref().is_some_and(|it| it.accepts))
        .find_map(|(socket, _)| instance(socket).filter(|name| systemd.units.contains_key(name)));
    let service = services().find(|(_, unit)| is_enabled(unit)).or_else(|| services().next());
    seen.enabled = present().any(|(_, unit)| is_enabled(unit));
    seen.unit = per_connection.or(service.map(|(name, _)| name.clone()));

    for daemon in seen.daemons.iter_mut().filter(|daemon| may_have_unit(launcher, daemon)) {
        let process = &daemon.process;
        // One that was started from a root shell sits in that shell's service, which is not its own.
        let owns = |name: &&str| {
            let main =
                systemd.units.get(*name).and_then(|unit| Some(unit.loaded.as_ref()?.main_pid));
            launcher.units.contains(name)
                || main.is_some_and(|main| [0, process.pid, process.parent].contains(&main))
        };
        daemon.unit = process.cgroup.service().filter(owns).map(Into::into);
    }
}
