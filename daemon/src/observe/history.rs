//! The devices and ports that have been active since boot, so that a loss shows after a restart too.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rdma_health_probes::devices::card;
use rdma_health_probes::{Fault, Optional, Reading};

use super::Cycle;
use crate::model::facts::{Device, SeenDevice};

const FILE: &str = "seen.json";
const SERVICE_DIRECTORY: &str = "/run/rdma-health";

type Seen = BTreeMap<String, SeenDevice>;

pub struct History {
    /// Read anew in each cycle, so that removing it accepts a change.
    file: Option<PathBuf>,
    seen: Seen,
}

impl History {
    /// `check` reads what the service has seen, and leaves it as it is.
    pub fn new(once: bool, sysfs_is_live: bool) -> Self {
        let directory = match once {
            true => sysfs_is_live.then(|| SERVICE_DIRECTORY.into()),
            false => std::env::var_os("RUNTIME_DIRECTORY").map(PathBuf::from),
        };
        Self { file: directory.map(|directory| directory.join(FILE)), seen: Seen::new() }
    }

    pub fn update(&mut self, cycle: &mut Cycle) {
        if let Some(file) = self.file.clone()
            && let Ok(stored) = cycle.guard.read("history", move |_| load(&file)).optional()
        {
            self.seen = stored.unwrap_or_default();
        }
        let before = self.seen.clone();
        self.seen.retain(|name, _| cycle.config.devices.admits(name));
        remember(&mut self.seen, &cycle.facts.devices);
        if let Some(file) =
            self.file.clone().filter(|_| cycle.once.is_none() && self.seen != before)
        {
            let seen = self.seen.clone();
            let _noted = cycle.guard.read("history", move |_| {
                store(&file, &seen).map_err(|error| Fault::io(file.display(), &error))
            });
        }
        cycle.facts.seen = self.seen.clone();
    }
}

fn remember(seen: &mut Seen, devices: &[Device]) {
    for device in devices {
        let sysfs = &device.sysfs;
        let (node_guid, pci_address) =
            (sysfs.node_guid.clone(), sysfs.pci.as_ref().map(|it| it.address.clone()));
        // udev renames devices, and bonding makes one of two.
        let is_renamed = |name: &String, old: &SeenDevice| {
            let [old_card, own_card] =
                [&old.pci_address, &pci_address].map(|it| it.as_deref().map(card));
            let is_bonded = sysfs.name.contains("bond") && old_card == own_card;
            let is_same = match &pci_address {
                Some(_) => old.pci_address == pci_address || is_bonded,
                None => node_guid.is_some() && old.node_guid == node_guid,
            };
            is_same && devices.iter().all(|present| present.name() != name)
        };
        seen.retain(|name, old| !is_renamed(name, old));
        if device.management {
            seen.remove(device.name());
        } else if device.usable && !sysfs.virtual_function {
            let entry = seen.entry(sysfs.name.clone()).or_default();
            (entry.node_guid, entry.pci_address) = (node_guid, pci_address);
            let active = sysfs.ports.iter().filter(|port| port.is_active());
            entry.ports.extend(active.map(|port| (port.number, port.is_infiniband())));
        }
    }
}

fn load(file: &Path) -> Reading<Seen> {
    let bytes = std::fs::read(file).map_err(|error| Fault::io(file.display(), &error))?;
    serde_json::from_slice(&bytes).map_err(|error| Fault::malformed(file.display(), error))
}

fn store(file: &Path, seen: &Seen) -> io::Result<()> {
    let partial = file.with_extension("partial");
    std::fs::write(&partial, serde_json::to_vec(seen)?)?;
    // For `check`, whoever runs it.
    std::fs::set_permissions(&partial, PermissionsExt::from_mode(0o644))?;
    std::fs::rename(partial, file)
}
