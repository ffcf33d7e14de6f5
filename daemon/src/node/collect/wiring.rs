//! Each port's network interface, GIDs and P_Keys.

use rdma_health_probes::access;
use rdma_health_probes::devices::Port;
use rdma_health_probes::wiring::{self, Wanted};

use super::TimedReader;
use crate::config::PortPattern;
use crate::node::facts::reading::{Partial, Reading};
use crate::node::facts::{Devices, LibraryFiles};
use crate::node::libraries::Libraries;

/// Sets each device's `wiring` and `psm_node`. A fault here or in `settings` leaves it unknown
/// which ports are rails, and so puts every device in doubt.
pub fn add(
    reader: &mut TimedReader,
    listed: Option<&[PortPattern]>,
    settings: &Partial<LibraryFiles>,
    mut devices: Devices,
) -> Devices {
    let libraries = Libraries::new(settings);
    let Libraries { nccl, ucx } = &libraries;
    let gid_indexes = [Some(nccl.flid_gid_index()), nccl.gid_index(), ucx.gid_index()];
    let wanted = Wanted {
        gid_indexes: gid_indexes.into_iter().flatten().collect(),
        pkey_index: Some(nccl.pkey_index()),
        partition: ucx.partition(),
        nccl_partition: nccl.partition(),
    };
    // Read physical functions first: if one serves jobs, most virtual functions can be skipped.
    let mut order = Vec::from_iter((0..devices.len()).filter(|&at| !devices[at].management));
    order.sort_by_key(|&at| devices[at].sysfs.virtual_function);
    let (mut has_physical, mut gap) = (false, settings.gap.clone());
    for at in order {
        let device = &devices[at];
        let is_asked_for = device.sysfs.ports.iter().any(|port| {
            let (name, number) = (device.name(), port.number);
            listed.into_iter().flatten().any(|it| it.matches(name, number))
                || libraries.selections().any(|it| it.names(name, number))
        });
        // A host may have hundreds of virtual functions for its guests. Those are not read.
        let is_for_guests = device.sysfs.virtual_function && has_physical && !is_asked_for;
        if is_for_guests && !devices.is_above_switch(device) {
            continue;
        }
        let device = &mut devices[at];
        let (sysfs, wanted) = (device.sysfs.clone(), wanted.clone());
        match reader.sources().read_part("wiring", device.name(), move |roots| {
            wiring::read(&roots.sysfs, &sysfs, &wanted)
        }) {
            Reading::Value(wiring) => device.wiring = wiring,
            Reading::Absent(_) => {}
            Reading::Fault(fault) => gap = gap.or(Some(fault)),
        }
        if device.sysfs.driver.as_deref() == Some("hfi1") && reader.roots_agree() {
            let name = device.name().to_owned();
            let read = move |roots: &_| access::psm_node_mode(roots, &name);
            let mode = reader.sources().read_part("hfi1", device.name(), read);
            device.psm_node = mode.into_result().transpose();
        }
        let serves = |port: &Port| port.is_active() && !device.lacks_roce(port.number);
        has_physical |= !device.sysfs.virtual_function && device.sysfs.ports.iter().any(serves);
    }
    for device in devices.iter_mut() {
        device.doubt = device.doubt.take().or(gap.clone());
    }
    Partial { known: devices.known, gap: devices.gap.or(gap) }
}
