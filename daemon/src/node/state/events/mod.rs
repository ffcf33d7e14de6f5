//! Records what has changed on the node, across restarts and reboots.
//!
//! The daemon holds the record in memory, and writes a copy named `events.json` beside each
//! `seen.json`. No verdict rests on the events, so they are not among a report's sources.

mod at_will;
mod record;
mod retention;
mod state;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rdma_health_probes::{Fault, FaultKind, Roots};

use super::seen::{self, SERVICE_DIRECTORIES};
use crate::node::facts::reading::Reading;
use crate::node::reader::{Heartbeat, TimedReader};
use record::Record;
pub use record::{Cycle, Events};

const FILE: &str = "events.json";
/// The size limit of `events.json`, which is enough for 128 rails with full GID tables.
const MAX_FILE_BYTES: u64 = 8 << 20;
/// How long a daemon that is stopping waits for each copy to be written.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

struct Copy {
    file: PathBuf,
    /// Why the file does not hold the current record.
    fault: Option<Fault>,
    /// False for a file that could not be read: it may be intact, and must not be overwritten.
    is_writable: bool,
}

pub struct Journal {
    reader: TimedReader,
    /// The files that hold the record. The one that outlasts a reboot comes first.
    copies: Vec<Copy>,
    /// `None` until the files have been read.
    record: Option<Record>,
    is_saved: bool,
}

impl Journal {
    /// The daemon's journal, in the directories that systemd names.
    pub fn new(heartbeat: Heartbeat) -> Self {
        Self::at(seen::own_directories(), heartbeat)
    }

    fn at(directories: Vec<PathBuf>, heartbeat: Heartbeat) -> Self {
        let copy = |at: PathBuf| Copy { file: at.join(FILE), fault: None, is_writable: true };
        Self {
            reader: TimedReader::new(Roots::live(), SHUTDOWN_TIMEOUT, heartbeat),
            copies: directories.into_iter().map(copy).collect(),
            record: None,
            is_saved: true,
        }
    }

    /// The events that the packaged service has stored, for `check`.
    pub fn of_service(timeout: Duration) -> Option<Events> {
        let mut journal =
            Self::at(SERVICE_DIRECTORIES.map(Into::into).into(), Heartbeat::default());
        journal.reader.timeout = timeout;
        journal.load().map(|record| record.events)
    }

    /// Adds a cycle's changes in memory. Writing is left to [`Self::save`], so that no request
    /// waits for a disk.
    pub fn note(&mut self, cycle: Cycle) -> Events {
        self.reader.timeout = cycle.config.source_timeout;
        let is_first = self.record.is_none();
        let mut record = self.record.take().or_else(|| self.load()).unwrap_or_default();
        let is_damaged = is_first && self.copies.iter().any(|copy| copy.fault.is_some());
        self.is_saved &= !record.advance(cycle, is_first) && !is_damaged;
        let mut events = self.record.insert(record).events.clone();
        events.unsaved = match self.copies.first() {
            None => Some("the daemon was started without a STATE_DIRECTORY".into()),
            Some(copy) => copy.fault.as_ref().map(|fault| fault.detail.clone()),
        };
        events
    }

    fn load(&mut self) -> Option<Record> {
        let records = self.copies.iter_mut().filter_map(|copy| copy.load(&mut self.reader));
        records.max_by_key(|record| record.serial)
    }

    /// Writes the copies, if the record has changed.
    pub fn save(&mut self) {
        let Some(record) = self.record.as_mut().filter(|_| !self.is_saved) else { return };
        record.serial = record.serial.saturating_add(1);
        let json = Arc::new(
            serde_json::to_vec(record).expect("the record has no map whose keys JSON could refuse"),
        );
        for copy in self.copies.iter_mut().filter(|copy| copy.is_writable) {
            copy.write(&mut self.reader, json.clone());
        }
        self.is_saved = true;
    }

    /// Stores the time of the last cycle, from which the next start measures the downtime.
    pub fn close(&mut self) {
        (self.reader.timeout, self.is_saved) = (SHUTDOWN_TIMEOUT, false);
        self.save();
    }
}

impl Copy {
    fn load(&mut self, reader: &mut TimedReader) -> Option<Record> {
        let (file, name) = (self.file.clone(), self.file.display().to_string());
        let load = move |_: &Roots| super::file::load_json(&file, MAX_FILE_BYTES);
        match reader.sources().read_part("events", &name, load) {
            Reading::Value(record) => return Some(record),
            Reading::Absent(_) => {}
            Reading::Fault(fault) => {
                log::warn!("cannot read the earlier events: {fault}");
                self.is_writable = fault.kind == FaultKind::Malformed;
                self.fault = Some(fault);
            }
        }
        None
    }

    fn write(&mut self, reader: &mut TimedReader, json: Arc<Vec<u8>>) {
        let (file, name) = (self.file.clone(), self.file.display().to_string());
        let written = reader.sources().read_part("events", &name, move |_| {
            let stored = super::file::replace(&file, &json);
            stored.map_err(|error| Fault::io(file.display(), &error).required())
        });
        if let Some(fault) = written.fault().filter(|_| self.fault.is_none()) {
            log::warn!("cannot store the events: {fault}");
        }
        self.fault = written.fault().cloned();
    }
}

#[cfg(test)]
mod tests;
