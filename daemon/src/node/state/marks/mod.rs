//! Keeps the node's marks across restarts and reboots: the ports that `preflight` has blamed, the
//! hooks' drains, and a mute.
//!
//! The daemon holds them in memory, and writes a copy named `marks.json` beside each `seen.json`.

pub mod change;

use std::path::PathBuf;
use std::time::SystemTime;

use itertools::Itertools;
use rdma_health_probes::{Fault, FaultKind};
use serde::{Deserialize, Serialize};

use super::{file, seen};
use crate::node::facts::marks::Marks;
use crate::node::facts::reading::{Partial, Reading};
use crate::node::facts::{FIRST_USER_ID, Facts};
use crate::node::reader::TimedReader;
use crate::report::notice::Notice;
use change::{Change, Delivery, Happening, Moment};

const FILE: &str = "marks.json";
/// This is enough for every code on each of 512 rails.
const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Stored {
    /// Rises with each change, so that the later of two copies is known whatever the clock did.
    serial: u64,
    /// The host's name and its cards' GUIDs, which show a file that came with a disk image.
    host: Option<String>,
    guids: Vec<String>,
    marks: Marks,
}

struct Copy {
    file: PathBuf,
    /// The serial that the file is known to hold.
    serial: u64,
}

pub struct MarkStore {
    copies: Vec<Copy>,
    /// Only the daemon writes. Other commands read what the packaged service has stored.
    is_daemon: bool,
    stored: Stored,
    is_loaded: bool,
}

impl MarkStore {
    pub fn new(is_daemon: bool, sysfs_is_live: bool) -> Self {
        let directories = seen::directories(is_daemon, sysfs_is_live);
        let copies = directories.iter().map(|it| Copy { file: it.join(FILE), serial: 0 }).collect();
        Self { copies, is_daemon, stored: Stored::default(), is_loaded: false }
    }

    /// Applies the notices, saves the marks if they have changed, and returns them with the events.
    pub fn update(
        &mut self,
        reader: &mut TimedReader,
        facts: &Facts,
        now: SystemTime,
        deliveries: Vec<Delivery>,
    ) -> (Partial<Marks>, Vec<Happening>) {
        let starts_anew = deliveries.iter().any(|it| it.notice == Notice::ForgetBlame);
        let gap = if self.is_loaded { None } else { self.load(reader, starts_anew).err() };
        let before = self.stored.marks.clone();
        self.disown_if_foreign(facts);

        let rails = facts.hardware.rails.iter().map(|it| (&*it.device, it.port)).collect_vec();
        let holders = facts.jobs.iter().map(|job| job.process.uid);
        let users = holders.filter(|&uid| uid >= FIRST_USER_ID).collect_vec();
        let are_known = facts.jobs.gap.is_none() && facts.processes.unread.is_none();
        let moment = Moment { now, rails: &rails, users: are_known.then_some(&users) };
        let mut change = Change::new(&mut self.stored.marks, &moment);
        change.expire();
        deliveries.into_iter().for_each(|delivery| change.apply(delivery));
        let happenings = change.happenings;

        if self.stored.marks != before || starts_anew {
            self.stored.serial = self.stored.serial.saturating_add(1);
            self.stored.host = facts.host.own_name().cloned();
            self.stored.guids = guids(facts).cloned().collect();
        }
        if self.is_daemon && self.is_loaded {
            self.copies.iter_mut().for_each(|copy| copy.write(reader, &self.stored));
        }
        (Partial { known: self.stored.marks.clone(), gap }, happenings)
    }

    /// A file that cannot be read may hold a blame, so it is not overwritten unless another copy
    /// can be read. With `gives_up`, a damaged one is.
    fn load(&mut self, reader: &mut TimedReader, gives_up: bool) -> Result<(), Fault> {
        let (mut found, mut fault) = (Vec::<Stored>::new(), None);
        for copy in &mut self.copies {
            let (path, name) = (copy.file.clone(), copy.file.display().to_string());
            let load = move |_: &_| file::load_json::<Stored>(&path, MAX_FILE_BYTES);
            match reader.sources().read_part("marks", &name, load) {
                Reading::Value(stored) => {
                    copy.serial = stored.serial;
                    found.push(stored);
                }
                Reading::Absent(_) => {}
                Reading::Fault(it) if gives_up && it.kind == FaultKind::Malformed => {}
                Reading::Fault(it) => fault = Some(it),
            }
        }
        match (found.into_iter().max_by_key(|it| it.serial), fault) {
            (None, Some(fault)) => return Err(fault),
            (Some(stored), _) => self.adopt(stored),
            (None, None) => {}
        }
        self.is_loaded = true;
        Ok(())
    }

    /// Keeps the blame and the mute that the daemon was given while it could not read its files.
    fn adopt(&mut self, stored: Stored) {
        let meanwhile = std::mem::replace(&mut self.stored, stored);
        let marks = &mut self.stored.marks;
        for blame in meanwhile.marks.blames.into_iter().filter(|it| it.confirmed) {
            marks.cleared.remove(&blame.code);
            marks.blames.retain(|it| {
                (&it.code, &it.device, it.port) != (&blame.code, &blame.device, blame.port)
            });
            marks.blames.push(blame);
        }
        marks.mute = meanwhile.marks.mute.or(marks.mute.take());
        self.stored.serial = self.stored.serial.saturating_add(meanwhile.serial);
    }

    /// Drops the marks if they have another host's name and none of this host's cards.
    fn disown_if_foreign(&mut self, facts: &Facts) {
        let names = self.stored.host.as_ref().zip(facts.host.own_name());
        let devices = &facts.hardware.devices;
        if names.is_some_and(|(stored, own)| stored != own)
            && !devices.is_empty()
            && devices.gap.is_none()
            && !guids(facts).any(|guid| self.stored.guids.contains(guid))
        {
            self.stored.marks = Marks::default();
        }
    }
}

/// Virtual functions that were given no GUID have zeros, on every host.
fn guids(facts: &Facts) -> impl Iterator<Item = &String> {
    let all = facts.hardware.devices.iter().filter_map(|device| device.sysfs.node_guid.as_ref());
    all.filter(|guid| guid.contains(|c| c != '0' && c != ':'))
}

impl Copy {
    fn write(&mut self, reader: &mut TimedReader, stored: &Stored) {
        if self.serial == stored.serial {
            return;
        }
        let (path, name) = (self.file.clone(), self.file.display().to_string());
        let json = serde_json::to_vec(stored).expect("the marks' maps have only string keys");
        let written = reader.sources().read_part("marks", &name, move |_| {
            file::replace(&path, &json).map_err(|it| Fault::io(path.display(), &it).required())
        });
        if written.fault().is_none() {
            self.serial = stored.serial;
        }
    }
}

#[cfg(test)]
mod tests;
