//! Keeps what the node has had, so that a loss still shows after a restart or a reboot.
//!
//! The daemon's memory is the record, and `seen.json` is its copy: one in the state directory, and
//! one in the runtime directory for a node whose disk cannot be written.

mod clock;
mod remember;

use std::path::PathBuf;

use rdma_health_probes::Fault;

use crate::config::Config;
use crate::node::collect::timed_reader::TimedReader;
use crate::node::facts::Hardware;
use crate::node::facts::reading::Reading;
use crate::node::facts::seen::{Seen, SeenDevice, last_name};
use crate::report::rail::Rail;
pub use clock::Time;
pub use remember::CycleContext;

pub const FILE: &str = "seen.json";
/// The packaged service's `StateDirectory` and `RuntimeDirectory`.
pub const SERVICE_DIRECTORIES: [&str; 2] = ["/var/lib/rdma-health", "/run/rdma-health"];

struct Copy {
    file: PathBuf,
    /// What the file held when it was last read or written.
    last: Option<Seen>,
}

pub struct SeenStore {
    copies: Vec<Copy>,
    is_read_only: bool,
    seen: Seen,
    /// Whether `seen` has all that was ever stored, so that a damaged copy can be written anew.
    is_whole: bool,
}

impl SeenStore {
    /// `check` reads what the service has seen, and leaves it as it is.
    pub fn new(is_once: bool, sysfs_is_live: bool) -> Self {
        let directories: Vec<PathBuf> = match is_once {
            true => SERVICE_DIRECTORIES.iter().filter(|_| sysfs_is_live).map(Into::into).collect(),
            false => own_directories(),
        };
        let copies =
            directories.iter().map(|it| Copy { file: it.join(FILE), last: None }).collect();
        Self { copies, is_read_only: is_once, seen: Seen::new(), is_whole: false }
    }

    /// Gives `hardware` what is remembered of it. False if the record may be that of another node.
    pub fn recall(
        &mut self,
        reader: &mut TimedReader,
        config: &Config,
        host: Option<&String>,
        hardware: &mut Hardware,
    ) -> bool {
        hardware.seen.gap = self.take_in_copies(reader);
        if self.is_another_nodes(host, hardware) {
            if hardware.devices.is_empty() || hardware.devices.gap.is_some() {
                // It may be this node's after all, under a passing name, and nothing replaces it yet.
                return false;
            }
            self.seen.clear();
        }
        remember::recognise(&mut self.seen, hardware);
        // A former rail that is down can only be chosen again if it is known to have been one.
        hardware.seen.known = self.watched(config, |name, device| {
            if hardware.device(name).is_some() {
                device.ports.append(&mut device.former_ports);
            }
        });
        for device in &mut hardware.devices.known {
            // So `check` without root knows what the service has read of the product data.
            if hardware.devices.gap.is_none()
                && self.seen.get(device.name()).is_some_and(|it| !it.unconfirmed)
            {
                device.doubt = None;
            }
        }
        true
    }

    /// Remembers the rails that are active.
    pub fn note(
        &mut self,
        reader: &mut TimedReader,
        context: &CycleContext,
        hardware: &mut Hardware,
    ) {
        clock::follow(&mut self.seen, context);
        remember::note(&mut self.seen, hardware, context);
        // A file that could not be read may hold a loss. Neither it nor its twin is overwritten,
        // or the next start would take what is left for the whole record.
        if self.is_whole && !self.is_read_only {
            self.copies.iter_mut().for_each(|copy| copy.write(reader, &self.seen));
        }
        hardware.seen.known = self.watched(context.config, |_, device| {
            for rail in device.rails.values_mut() {
                rail.flaps.retain(|&time| clock::is_in_window(time, context));
            }
        });
        for rail in &mut hardware.rails {
            let record = hardware.seen.get(&rail.device).and_then(|it| it.rails.get(&rail.port));
            rail.recent.extend(record.map(|it| (Rail::FLAPS.into(), it.flaps.len() as u64)));
        }
    }

    /// The part of the record that the configuration asks about, after `adjust`. The rest stays
    /// stored, so that a mistaken setting erases no loss.
    fn watched(&self, config: &Config, adjust: impl Fn(&str, &mut SeenDevice)) -> Seen {
        let mut watched = self.seen.clone();
        watched.retain(|key, device| {
            adjust(key, device);
            device.rails.retain(|number, _| device.ports.contains_key(number));
            config.devices.admits(last_name(key)) && !device.ports.is_empty()
        });
        watched
    }

    /// As after a disk image was copied: it has another host's name, and none of this one's cards.
    fn is_another_nodes(&self, host: Option<&String>, hardware: &Hardware) -> bool {
        let has_card = |guid: &String| {
            hardware.devices.iter().any(|it| it.sysfs.node_guid.as_ref() == Some(guid))
        };
        let mut names = self.seen.values().filter_map(|device| device.host.as_ref());
        host.is_some_and(|own| names.any(|name| name != own))
            && !self.seen.values().filter_map(|device| device.node_guid.as_ref()).any(has_card)
    }

    /// Returns why something may be missing. What has left a file since the last cycle was taken
    /// out by the admin, and is forgotten.
    fn take_in_copies(&mut self, reader: &mut TimedReader) -> Option<Fault> {
        let (mut unread, mut forgotten, mut has_record) = (None, Vec::new(), false);
        for copy in &mut self.copies {
            let file = copy.file.clone();
            let stored = match reader
                .sources()
                .read_part("history", &copy.name(), move |_| super::file::load(&file))
            {
                Reading::Value(stored) => stored,
                Reading::Absent(_) => Seen::new(),
                Reading::Fault(fault) => {
                    (copy.last, unread) = (None, Some(fault));
                    continue;
                }
            };
            has_record |= !stored.is_empty() && copy.last.is_none();
            let last = copy.last.replace(stored.clone()).unwrap_or_default();
            forgotten.extend(last.keys().filter(|key| !stored.contains_key(*key)).cloned());
            for (key, device) in stored.into_iter().filter(|(key, _)| !last.contains_key(key)) {
                self.seen.entry(key).or_insert(device.clone()).ports.extend(device.ports);
            }
        }
        self.seen.retain(|key, _| !forgotten.contains(key));
        self.is_whole |= unread.is_none() || has_record;
        unread.filter(|_| !self.is_whole)
    }
}

impl Copy {
    fn name(&self) -> String {
        self.file.display().to_string()
    }

    fn write(&mut self, reader: &mut TimedReader, seen: &Seen) {
        if self.last.as_ref() == Some(seen) {
            return;
        }
        let (file, last, content) = (self.file.clone(), self.last.clone(), seen.clone());
        let written = reader.sources().read_part("history", &self.name(), move |_| {
            super::file::store_unless_edited(&file, last.as_ref(), &content)
                .map_err(|error| Fault::io(file.display(), &error).required())
        });
        if written == Reading::Value(true) {
            self.last = Some(seen.clone());
        }
    }
}

/// Those that systemd gives the daemon.
pub(super) fn own_directories() -> Vec<PathBuf> {
    let variables = ["STATE_DIRECTORY", "RUNTIME_DIRECTORY"];
    variables.iter().filter_map(std::env::var_os).map(Into::into).collect()
}
