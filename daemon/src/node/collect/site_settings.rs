//! The site's settings for NCCL and UCX, and the version of UCX that will read them.

use rdma_health_probes::{library_conf, packages};

use super::TimedReader;
use crate::node::facts::reading::{Partial, Reading};
use crate::node::facts::{Devices, Host, LibraryFiles};
use crate::node::libraries::{Library, Ucx};

pub fn read(reader: &mut TimedReader, host: &Host, devices: &Devices) -> Partial<LibraryFiles> {
    if devices.is_empty() {
        return Partial::default();
    }
    let (sources, Partial { known: flavour, gap }) = (reader.sources(), host.nccl_flavour());
    let nccl = Partial::from(sources.read("nccl_conf", move |roots| {
        library_conf::read(&roots.rootfs, flavour.site_file(), library_conf::parse_nccl)
    }));
    let ucx = Partial::from(sources.read("ucx_conf", |it| library_conf::read_ucx(&it.rootfs)));
    Partial {
        known: LibraryFiles { nccl: nccl.known, flavour, ucx: ucx.known, ..Default::default() },
        gap: gap.or(nccl.gap).or(ucx.gap),
    }
}

/// Learning the version takes the package database or a command, so it is read only where it can
/// matter. Versions differ in the GID and the peers that they take on RoCE, and in how they parse a
/// device list.
pub fn with_ucx_version(
    reader: &mut TimedReader,
    files: LibraryFiles,
    devices: &Devices,
) -> LibraryFiles {
    let can_matter = devices.ports().any(|(_, port)| port.is_ethernet())
        || files.ucx.iter().any(|line| line.name == Ucx::DEVICES);
    // A job has to wait for this read, so for a job the version is read only if its settings, its
    // IPv6 addresses or its choice among several RoCE ports differ from version to version.
    let matters_to_job = |library| {
        let ports = devices.iter().flat_map(|device| device.wiring.ports.values());
        let mut gids = ports.flat_map(|port| port.gids.iter().flatten()).map(|gid| gid.address);
        library == Library::Ucx
            && (!Ucx::new(&files.ucx, None).suit_all_versions()
                || devices.ports().filter(|(_, it)| it.is_ethernet() && it.is_active()).count() > 1
                || gids.any(|it| !it.is_unicast_link_local() && it.to_ipv4_mapped().is_none()))
    };
    if !can_matter || !files.job_library.is_none_or(matters_to_job) {
        return files;
    }
    let sources = reader.sources();
    let changed = sources.read_part("packages", "time", |it| packages::changed_at(&it.rootfs));
    let version = sources.read_cached("packages", "ucx", changed, |roots, runner| {
        packages::ucx_version(&roots.rootfs, runner)
    });
    // An unknown version is no error: UCX is often installed outside the package manager.
    let Reading::Value(version) = version else { return files };
    LibraryFiles { ucx_version: Some(version), ..files }
}
