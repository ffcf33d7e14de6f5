//! Which launchers run or are enabled, and the systemd units behind them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use itertools::Itertools;
use rdma_health_probes::reader::{Request, or_ask};
use rdma_health_probes::unit_files::{self, Service};
use rdma_health_probes::{Roots, processes, systemctl};

use super::TimedReader;
use crate::config::Config;
use crate::node::facts::reading::Reading;
use crate::node::facts::{Processes, Systemd, Unit};
use crate::node::launchers::{self, Daemon, Kind, Presence, Profile};

/// A unit's files, and systemd's invocation id, which changes each time that the unit starts.
type Files = (Reading<Service>, Option<PathBuf>);
type OnDisk = BTreeMap<String, Files>;

/// Returns systemd's state, and for each of [`launchers::all`] whether it runs or is enabled.
pub fn read(
    reader: &mut TimedReader,
    config: &Config,
    processes: &Processes,
) -> (Systemd, Vec<Presence>) {
    let mut on_disk = OnDisk::new();
    let mut found = Vec::new();
    for listed in launchers::all(config) {
        let running = (listed.daemons)(&listed.profile, processes).into_iter();
        let daemons: Vec<_> = running.map(|process| Daemon { process, unit: None }).collect();
        on_disk.extend(read_files(reader, &listed.profile, &daemons));
        found.push((listed.profile, daemons));
    }
    let systemd = ask_systemd(reader, on_disk);
    // Under an init other than systemd, installed unit files start nothing.
    let units_count = !systemd.defaults.is_absent() || !reader.roots.rootfs.is_running();
    let presence = |(profile, daemons): (Profile, Vec<Daemon>)| {
        let doubt = processes.unread.clone().filter(|_| !profile.processes.is_empty());
        let mut presence =
            Presence { name: profile.name.into(), daemons, unit: None, enabled: false, doubt };
        if units_count {
            attach_units(&profile, &mut presence, &systemd);
        }
        if profile.processes.is_empty() {
            find_main_process(reader, &mut presence, &systemd);
        }
        presence
    };
    let presences = found.into_iter().map(presence).collect();
    (systemd, presences)
}

/// The name of an instance of the service that a socket unit starts for each connection.
fn instance(socket: &str) -> Option<String> {
    Some(format!("{}@connection.service", socket.strip_suffix(".socket")?))
}

/// The service in whose control group a daemon runs. A user's private daemon has no service, even
/// when cron started it.
fn service<'a>(profile: &Profile, daemon: &'a Daemon) -> Option<&'a str> {
    let process = &daemon.process;
    let is_the_systems = profile.kind != Kind::Private || process.uid == 0;
    let can_have_one = is_the_systems && !profile.processes.is_empty() && !process.contained;
    process.cgroup.service().filter(|_| can_have_one)
}

/// The files of those of a launcher's units that exist.
fn read_files(reader: &mut TimedReader, profile: &Profile, daemons: &[Daemon]) -> OnDisk {
    let usual =
        profile.units.iter().flat_map(|&unit| instance(unit).into_iter().chain([unit.into()]));
    let running = daemons.iter().filter_map(|daemon| service(profile, daemon)).map(Into::into);
    let names: Vec<String> = usual.chain(running).sorted().dedup().collect();
    if names.is_empty() {
        return OnDisk::new();
    }
    let asked = names.clone();
    let read = reader.sources().read_part("unit_files", profile.name, move |roots| {
        Ok(asked.into_iter().filter_map(|name| read_unit(roots, name)).collect())
    });
    let units: OnDisk = read.into_result().unwrap_or_else(|fault| {
        names.into_iter().map(|name| (name, (Reading::Fault(fault.clone()), None))).collect()
    });
    for fault in units.values().filter_map(|(files, _)| files.fault()) {
        reader.log.note_gap("unit_files", fault);
    }
    units
}

fn read_unit(roots: &Roots, name: String) -> Option<(String, Files)> {
    let service = unit_files::read(&roots.rootfs, &name).map(|mut service| {
        let request = || Request::UnitVariables { unit: name.clone() };
        service.environment = or_ask(service.environment, roots, request);
        service
    });
    let files = Some(Reading::from(service)).filter(|it| !it.is_absent())?;
    let invocation = systemctl::invocation(&roots.rootfs, &name);
    Some((name, (files, invocation)))
}

/// systemd is asked again only when a file, a start or a reload could have changed its answer.
fn ask_systemd(reader: &mut TimedReader, on_disk: OnDisk) -> Systemd {
    let sources = reader.sources();
    let settings = sources.read("unit_files", |roots| {
        Ok((unit_files::read_defaults(&roots.rootfs)?, systemctl::reload_stamp(&roots.rootfs)))
    });
    let (key, asked) =
        ((on_disk.clone(), settings.clone()), Vec::from_iter(on_disk.keys().cloned()));
    let manager = sources.read_cached("systemd", "", key, move |roots, runner| {
        systemctl::read(&roots.rootfs, runner, &asked)
    });
    let unit = |(name, (files, _)): (String, _)| {
        let loaded = manager.as_ref().and_then(|manager| match manager.units.get(&name) {
            Some(loaded) => Reading::Value(loaded.clone()),
            None => Reading::Absent(format!("systemd has not loaded {name}")),
        });
        (name, Unit { files, loaded })
    };
    Systemd {
        units: on_disk.into_iter().map(unit).collect(),
        defaults: manager.map(|manager| manager.defaults),
        default_settings: settings.map(|(settings, _)| settings),
    }
}

/// Whether the unit is known to start at boot or to run. The caller reports read errors.
fn is_enabled(unit: &Unit) -> bool {
    let wanted = unit.files.is_known_to(|files| files.wanted);
    match &unit.loaded {
        Reading::Value(loaded) => !loaded.masked && (wanted || loaded.enabled || loaded.active),
        _ => wanted,
    }
}

fn attach_units(profile: &Profile, presence: &mut Presence, systemd: &Systemd) {
    let present = || profile.units.iter().filter_map(|&name| systemd.units.get_key_value(name));
    let services = || present().filter(|(name, _)| name.ends_with(".service"));
    let per_connection = present()
        .filter(|(_, unit)| is_enabled(unit) && unit.loaded.is_known_to(|it| it.accepts))
        .find_map(|(socket, _)| instance(socket).filter(|name| systemd.units.contains_key(name)));
    let usual = services().find(|(_, unit)| is_enabled(unit)).or_else(|| services().next());
    presence.enabled = present().any(|(_, unit)| is_enabled(unit));
    presence.unit = per_connection.or(usual.map(|(name, _)| name.clone()));
    let unread = present().find_map(|(_, unit)| unit.files.fault().or(unit.loaded.fault()));
    presence.doubt = presence.doubt.take().or(unread.cloned());

    for daemon in &mut presence.daemons {
        let process = &daemon.process;
        // A daemon started by hand inherits its shell's service, which must not count as its unit.
        let owns = |name: &&str| {
            let mains = [0, process.pid, process.parent];
            let is_main = |unit: &Unit| unit.loaded.is_known_to(|it| mains.contains(&it.main_pid));
            profile.units.contains(name) || systemd.units.get(*name).is_some_and(is_main)
        };
        daemon.unit = service(profile, daemon).filter(owns).map(Into::into);
    }
    // Put daemons that have a unit first, since a launcher's settings are read from the first.
    presence.daemons.sort_by_key(|daemon| daemon.unit.is_none());
}

/// Finds the daemon of a launcher that has a unit but no known process name.
fn find_main_process(reader: &mut TimedReader, presence: &mut Presence, systemd: &Systemd) {
    let unit = presence.unit.as_ref().and_then(|unit| systemd.units.get(unit));
    // If the unit could not be read, `attach_units` has already recorded the error.
    let Some(Unit { loaded: Reading::Value(loaded), .. }) = unit else { return };
    let pid @ 1.. = loaded.main_pid else { return };
    let read = move |roots: &Roots| processes::inspect(&roots.procfs, pid);
    match reader.sources().read_part("procfs", &presence.name, read) {
        Reading::Value(process) => {
            presence.daemons.push(Daemon { process, unit: presence.unit.clone() })
        }
        Reading::Absent(_) => {}
        Reading::Fault(fault) => presence.doubt = Some(fault),
    }
}
