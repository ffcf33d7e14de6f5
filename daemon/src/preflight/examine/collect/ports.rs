//! The ports that one job would use. Pure.

use crate::config::PortPattern;
use crate::node::collect::rails;
use crate::node::facts::process_env::ProcessEnv;
use crate::node::facts::seen::last_name;
use crate::node::facts::{Access, Hardware};
use crate::node::libraries::{Entry, Libraries};
use crate::preflight::results::Library;
use crate::report::rail::Rail;

/// Makes them the rails. Returns the devices that are left out because a container lacks them.
pub fn choose(
    listed: Option<&[PortPattern]>,
    own: &ProcessEnv,
    library: Library,
    hardware: &mut Hardware,
) -> Vec<String> {
    let files = hardware.library_files.clone();
    let libraries = Libraries::new(&files);
    let selection = libraries.selection(library).filter(|it| !it.entries.is_empty());
    rails::choose_with(hardware, |name, number| {
        let is_listed = listed?.iter().any(|pattern| pattern.matches(name, number));
        // The library obeys its setting, and has never heard of our configuration.
        match selection {
            Some(_) => (is_listed && libraries.takes(library, name, number)).then_some(true),
            None => Some(is_listed),
        }
    });
    let mut rails = std::mem::take(&mut hardware.rails);
    rails.retain_mut(|rail| {
        let (own, other) = match library {
            Library::Nccl => (&rail.nccl, &mut rail.ucx),
            Library::Ucx => (&rail.ucx, &mut rail.nccl),
        };
        *other = None;
        // A fabric such as EFA is reached through a plug-in, which these settings do not steer.
        own.is_none() || libraries.takes(library, &rail.device, rail.port)
    });

    // sysfs shows all the host's devices to a container that was given some of them.
    let lacks_node = |rail: &Rail| {
        matches!(
            hardware.device(&rail.device).map(|device| &device.access),
            Some(Access::Through(uverbs)) if uverbs.node.as_ref().is_err_and(|it| it.is_absent())
        )
    };
    let is_named = |rail: &Rail| selection.is_some_and(|it| it.names(&rail.device, rail.port));
    let has_some = own.has_own_dev() && !rails.iter().all(lacks_node);
    let (withheld, rails): (Vec<_>, _) =
        rails.into_iter().partition(|rail| has_some && lacks_node(rail) && !is_named(rail));
    for device in hardware.devices.iter_mut() {
        device.usable = rails.iter().any(|rail| rail.active && rail.device == device.sysfs.name);
    }
    hardware.rails = rails;
    let mut withheld = Vec::from_iter(withheld.into_iter().map(|rail| rail.device));
    withheld.dedup();
    withheld
}

/// What could not be read does not matter to a job that names its ports, if those were read in whole.
pub fn overlook_gaps_elsewhere(library: Library, hardware: &mut Hardware) {
    let libraries = Libraries::new(&hardware.library_files);
    let Some(selection) = libraries.selection(library).filter(|it| !it.excludes) else { return };
    let is_read = |entry: &Entry| {
        let mut rails = hardware.rails.iter().filter(|it| it.device == entry.name).peekable();
        rails.peek().is_some() && rails.all(|rail| rail.active && rail.gids.is_some())
    };
    if !selection.entries.is_empty() && selection.entries.iter().all(is_read) {
        hardware.devices.gap = None;
        hardware.devices.iter_mut().for_each(|device| device.doubt = None);
    }
}

/// Leaves in the daemon's record only the ports whose loss this job would feel.
pub fn forget_others(library: Library, hardware: &mut Hardware) {
    let libraries = Libraries::new(&hardware.library_files);
    hardware.seen.retain(|key, seen| {
        seen.ports.retain(|&number, _| libraries.takes(library, last_name(key), number));
        !seen.ports.is_empty()
    });
}
