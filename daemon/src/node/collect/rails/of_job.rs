//! The ports that one job would use, given its library's settings and its container. Pure.

use super::{Inventory, Ports};
use crate::config::PortPattern;
use crate::node::facts::process_env::ProcessEnv;
use crate::node::facts::reading::Partial;
use crate::node::facts::seen::{Seen, last_name};
use crate::node::facts::{Access, Devices, LibraryFiles};
use crate::node::libraries::{Entry, Libraries, Library};
use crate::report::rail::Rail;

pub fn choose(
    inventory: Inventory,
    listed: Option<&[PortPattern]>,
    env: &ProcessEnv,
    library: Library,
) -> Ports {
    let libraries = Libraries::new(inventory.files);
    let selection = libraries.selection(library).filter(|it| !it.entries.is_empty());
    let mut ports = super::choose_with(inventory, |name, number| {
        let is_listed = listed?.iter().any(|pattern| pattern.matches(name, number));
        // The library obeys its own list of devices, whatever our configuration lists.
        match selection {
            Some(_) => (is_listed && libraries.takes(library, name, number)).then_some(true),
            None => Some(is_listed),
        }
    });
    ports.rails.retain_mut(|rail| {
        let (choice, other) = match library {
            Library::Nccl => (&rail.nccl, &mut rail.ucx),
            Library::Ucx => (&rail.ucx, &mut rail.nccl),
        };
        *other = None;
        // Keep a rail such as EFA, whose plug-in ignores the library's device list.
        choice.is_none() || libraries.takes(library, &rail.device, rail.port)
    });

    // sysfs shows all the host's devices even to a container that was given only some of them.
    let lacks_node = |rail: &Rail| {
        let access = inventory.devices.named(&rail.device).map(|device| &device.access);
        let Some(Access::Through(uverbs)) = access else { return false };
        uverbs.node.as_ref().is_err_and(|it| it.is_absent())
    };
    let is_named = |rail: &Rail| selection.is_some_and(|it| it.names(&rail.device, rail.port));
    if env.has_own_dev() && !ports.rails.iter().all(lacks_node) {
        let withheld = ports.rails.extract_if(.., |rail| lacks_node(rail) && !is_named(rail));
        ports.withheld = withheld.map(|rail| rail.device).collect();
        ports.withheld.dedup();
    }
    ports
}

/// Clears the read errors of all devices if the job's settings name its ports and those ports were
/// read in full, since the job will not use the other devices.
pub fn without_gaps_elsewhere(
    mut devices: Devices,
    files: &LibraryFiles,
    rails: &[Rail],
) -> Devices {
    let libraries = Libraries::new(files);
    let selection = files.job_library.and_then(|library| libraries.selection(library));
    let is_read = |entry: &Entry| {
        let mut rails = rails.iter().filter(|it| it.device == entry.name).peekable();
        rails.peek().is_some() && rails.all(|rail| rail.active && rail.gids.is_some())
    };
    if selection
        .is_some_and(|it| !it.excludes && !it.entries.is_empty() && it.entries.iter().all(is_read))
    {
        devices.gap = None;
        devices.iter_mut().for_each(|device| device.doubt = None);
    }
    devices
}

/// For a job, keeps only the ports in seen.json that its library would open. An error in reading
/// seen.json is dropped, because the job's check can do without that history.
pub fn relevant_record(mut seen: Partial<Seen>, files: &LibraryFiles) -> Partial<Seen> {
    let Some(library) = files.job_library else { return seen };
    let libraries = Libraries::new(files);
    seen.retain(|key, device| {
        device.ports.retain(|&number, _| libraries.takes(library, last_name(key), number));
        !device.ports.is_empty()
    });
    Partial::whole(seen.known)
}
