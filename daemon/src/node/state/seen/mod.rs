//! Remembers the devices and rails that the node has had, so that a loss still shows after a
//! restart or a reboot.
//!
//! The daemon holds the record in memory, and writes two copies named `seen.json`: one in the state
//! directory, and one in the runtime directory in case the disk cannot be written.

mod clock;
mod remember;

use std::path::PathBuf;

use rdma_health_probes::Fault;

use super::file;
use crate::config::{Config, PortPattern};
use crate::node::facts::container::Lent;
use crate::node::facts::reading::Partial;
use crate::node::facts::seen::{Seen, SeenDevice, last_name};
use crate::node::facts::{Device, Devices, Host};
use crate::node::reader::TimedReader;
use crate::report::rail::Rail;
pub use clock::Time;

pub const FILE: &str = "seen.json";
/// The packaged service's `StateDirectory` and `RuntimeDirectory`.
pub const SERVICE_DIRECTORIES: [&str; 2] = ["/var/lib/rdma-health", "/run/rdma-health"];

pub struct CycleContext<'a> {
    pub config: &'a Config,
    pub host: &'a Host,
    pub time: Time,
}

impl<'a> CycleContext<'a> {
    /// The rails that the configuration lists for this host's `[[class]]`. If the class is unknown,
    /// the list for all hosts is used, and the rules mark failures as uncertain.
    pub fn listed_rails(&self) -> Option<&'a [PortPattern]> {
        self.config.listed_rails(self.host.class(self.config).unwrap_or_default())
    }

    fn is_booting(&self) -> bool {
        self.host.uptime_seconds.is_known_to(|&it| it < self.config.boot_grace.as_secs_f64())
    }
}

struct Copy {
    file: PathBuf,
    /// What the file held when it was last read or written.
    last: Option<Seen>,
}

/// In each cycle, call [`Self::load`], [`Self::recall`] and [`Self::note`], in that order.
#[derive(Default)]
pub struct SeenStore {
    copies: Vec<Copy>,
    /// Only the daemon writes. Other commands read what the packaged service has stored.
    is_daemon: bool,
    seen: Partial<Seen>,
    /// Whether the stored history was loaded in full. Only then may a damaged file be rewritten.
    is_whole: bool,
    /// Whether the record seems to be another node's, but cannot be discarded yet.
    is_foreign: bool,
}

impl SeenStore {
    pub fn new(is_daemon: bool, sysfs_is_live: bool) -> Self {
        let directories = directories(is_daemon, sysfs_is_live);
        let copies = directories.iter().map(|it| Copy { file: it.join(FILE), last: None });
        Self { copies: copies.collect(), is_daemon, ..Self::default() }
    }

    /// Merges the files into the record. A device that has left a file since the last cycle was
    /// removed by `rdma-health forget`, and leaves the record too.
    pub fn load(&mut self, reader: &mut TimedReader) {
        let (mut gap, mut forgotten, mut has_record) = (None, Vec::new(), false);
        for copy in &mut self.copies {
            let (path, name) = (copy.file.clone(), copy.file.display().to_string());
            let read = reader.sources().read_part("history", &name, move |_| file::load(&path));
            let Partial { known: stored, gap: fault } = read.into();
            if fault.is_some() {
                (copy.last, gap) = (None, fault);
                continue;
            }
            has_record |= !stored.is_empty() && copy.last.is_none();
            let last = copy.last.replace(stored.clone()).unwrap_or_default();
            forgotten.extend(last.keys().filter(|key| !stored.contains_key(*key)).cloned());
            for (key, device) in stored.into_iter().filter(|(key, _)| !last.contains_key(key)) {
                self.seen.entry(key).or_insert(device.clone()).ports.extend(device.ports);
            }
        }
        self.seen.retain(|key, _| !forgotten.contains(key));
        self.is_whole |= gap.is_none() || has_record;
        self.seen.gap = gap.filter(|_| !self.is_whole);
    }

    /// Whether this very card is on record as having had a rail, and as managing no switch.
    pub fn has_confirmed(&self, device: &Device) -> bool {
        self.seen.values().any(|old| !old.unconfirmed && remember::is_same_card(old, device))
    }

    /// What is remembered of earlier cycles, under the names that the devices have now.
    pub fn recall(&mut self, context: &CycleContext, devices: &Devices) -> Partial<Seen> {
        self.is_foreign = self.is_another_nodes(context.host, devices);
        // Discard another node's record only if all devices were read: ours may be an unread one.
        if self.is_foreign && !devices.is_empty() && devices.gap.is_none() {
            self.seen.clear();
            self.is_foreign = false;
        }
        if !self.is_foreign {
            remember::recognise(&mut self.seen, devices);
        }
        // Include `former_ports`, so that a former rail that is down can be chosen as a rail again.
        self.watched(context.config, |name, device| {
            if devices.named(name).is_some() {
                device.ports.append(&mut device.former_ports);
            }
        })
    }

    /// Records the rails that are active. Returns them with their recent flaps, and the record.
    pub fn note(
        &mut self,
        reader: &mut TimedReader,
        context: &CycleContext,
        devices: &Devices,
        lent: &[Lent],
        mut rails: Vec<Rail>,
    ) -> (Vec<Rail>, Partial<Seen>) {
        if !self.is_foreign {
            clock::follow(&mut self.seen, context);
            remember::note(&mut self.seen, context, devices, lent, &rails);
            // Write only if the history was loaded in full. An unreadable file may record a lost
            // device, which overwriting it would erase.
            if self.is_whole && self.is_daemon {
                self.copies.iter_mut().for_each(|copy| copy.write(reader, &self.seen));
            }
        }
        let seen = self.watched(context.config, |_, device| {
            for rail in device.rails.values_mut() {
                rail.flaps.retain(|&time| clock::is_in_window(time, context));
            }
        });
        for rail in &mut rails {
            let record = seen.get(&rail.device).and_then(|it| it.rails.get(&rail.port));
            rail.recent.extend(record.map(|it| (Rail::FLAPS.into(), it.flaps.len() as u64)));
        }
        (rails, seen)
    }

    /// A copy of the record with only what the configuration watches, each device edited by
    /// `adjust`. The rest stays stored, so that a mistaken setting cannot erase a lost device.
    fn watched(&self, config: &Config, adjust: impl Fn(&str, &mut SeenDevice)) -> Partial<Seen> {
        let mut watched = self.seen.clone();
        watched.retain(|key, device| {
            adjust(key, device);
            device.rails.retain(|number, _| device.ports.contains_key(number));
            !self.is_foreign && config.devices.admits(last_name(key)) && !device.ports.is_empty()
        });
        watched
    }

    /// Whether the record has another host's name and none of this host's cards, as it does after
    /// a disk image was copied.
    fn is_another_nodes(&self, host: &Host, devices: &Devices) -> bool {
        let has_card = |guid| devices.iter().any(|it| it.sysfs.node_guid.as_ref() == Some(guid));
        let mut names = self.seen.values().filter_map(|device| device.host.as_ref());
        host.own_name().is_some_and(|own| names.any(|name| name != own))
            && !self.seen.values().filter_map(|device| device.node_guid.as_ref()).any(has_card)
    }
}

impl Copy {
    fn write(&mut self, reader: &mut TimedReader, seen: &Seen) {
        if self.last.as_ref() == Some(seen) {
            return;
        }
        let (path, last, content) = (self.file.clone(), self.last.clone(), seen.clone());
        let name = path.display().to_string();
        let written = reader.sources().read_part("history", &name, move |_| {
            file::store_unless_edited(&path, last.as_ref(), &content)
                .map_err(|error| Fault::io(path.display(), &error).required())
        });
        if written.is_true() {
            self.last = Some(seen.clone());
        }
    }
}

/// Where the daemon keeps its files, or where another command finds the packaged service's.
pub(super) fn directories(is_daemon: bool, sysfs_is_live: bool) -> Vec<PathBuf> {
    match is_daemon {
        true => own_directories(),
        false => SERVICE_DIRECTORIES.iter().filter(|_| sysfs_is_live).map(Into::into).collect(),
    }
}

/// The directories that systemd gives the daemon.
pub(super) fn own_directories() -> Vec<PathBuf> {
    let variables = ["STATE_DIRECTORY", "RUNTIME_DIRECTORY"];
    variables.iter().filter_map(std::env::var_os).map(Into::into).collect()
}
