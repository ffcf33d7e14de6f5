//! Reads what the checks of a host's set-up need, each only on the hosts where a check applies.

use std::collections::BTreeMap;

use rdma_health_probes::network::dcb::{self, Dcb};
use rdma_health_probes::pci::{self, Binding, Function, Kind};
use rdma_health_probes::{Fault, FaultKind, Optional, Roots, host, modules, nvswitch, pcie};

use super::pcie_errors::PcieCounters;
use super::{CycleOptions, TimedReader};
use crate::node::facts::reading::{Partial, Reading};
use crate::node::facts::setup::{NvSwitch, Setup};
use crate::node::facts::{Hardware, Host};
use crate::node::launchers::Sources;
use crate::node::libraries::sockets::IFNAME;
use crate::node::libraries::{Libraries, Library};
use crate::node::state::seen::Time;
use crate::report::rail::{Pfc, Transport};

/// A driver asks its firmware for the DCB settings while the kernel holds the lock of all network
/// interfaces, so an answer is kept for up to this many seconds.
const DCB_SECONDS: u64 = 120;

/// Reads a part of the source `setup`, if it `is_needed`.
fn part<T: Clone + Send + Sync + 'static>(
    sources: &mut dyn Sources,
    is_needed: bool,
    name: &str,
    read: impl FnOnce(&Roots) -> Result<T, Fault> + Send + 'static,
) -> Reading<T> {
    if is_needed { sources.read_part("setup", name, read) } else { not_needed() }
}

fn not_needed<T>() -> Reading<T> {
    Reading::Absent("no check needs it here".into())
}

/// Also sets each rail's `pfc`.
pub fn read(
    reader: &mut TimedReader,
    counters: &mut PcieCounters,
    options: CycleOptions,
    host: &Host,
    hardware: &mut Hardware,
) -> Setup {
    let (now, library) = (Time::now().since_boot, hardware.library_files.job_library);
    let is_host = library.is_none();
    let dcb = flow_control(reader, hardware, now);
    let pcie_errors = match is_host {
        true => counters.count(reader, hardware, now, options.config.links.window.as_secs()),
        false => Partial::default(),
    };
    let sources = reader.sources();
    let has_rail = hardware.active_rails().next().is_some();
    let efa = hardware.active_rails().find(|rail| rail.transport == Transport::Efa);
    let (has_efa, efa) = (efa.is_some(), efa.map(|it| it.device.clone()).unwrap_or_default());
    let manages_switches = hardware.devices.iter().any(|device| device.management);
    let names_interface = Libraries::new(&hardware.library_files).nccl.conf.get(IFNAME).is_some();
    let uses_gpus = host.gpu().is_true() && library != Some(Library::Ucx);
    let uses_nvidia = uses_gpus && has_rail && host.nvidia_gpu.is_true();

    let gpus = part(sources, uses_gpus && has_rail, "gpus", |roots| {
        Ok(Vec::from_iter(pcie::gpus(roots)?.into_iter().filter_map(|mut route| route.pop())))
    });
    let iommu_domains = gpus.clone().and_then(|mut addresses| {
        addresses.extend(hardware.usable().filter_map(|it| it.pci_address().map(Into::into)));
        sources.read_part("setup", "iommu", move |roots| iommu_domains(roots, addresses))
    });
    let translates = iommu_domains.is_known_to(|all| all.values().any(|it| it != "identity"));
    // A job reads the whole bus only to tell whether Data Direct explains what it has found.
    let redirects = hardware.usable().any(|device| device.redirect.is_some());
    let functions = if is_host || translates || redirects {
        let key = Vec::from_iter(hardware.devices.iter().map(|it| it.name().to_owned()));
        sources.read_cached("pci", "", key, |roots, _| pci::network_functions(&roots.sysfs))
    } else {
        not_needed()
    };
    let unlisted = match &functions {
        Reading::Value(all) if is_host => unlisted(sources, hardware, all),
        _ => Partial::default(),
    };
    let needs_guest = translates || (uses_gpus && !unlisted.is_empty());
    Setup {
        is_guest: part(sources, needs_guest, "guest", pcie::is_virtual_machine),
        has_smmu: part(sources, translates, "smmu", |roots| pci::has_smmu(&roots.sysfs)),
        nvidia_models: cached(sources, uses_nvidia, "gpu_models", host::nvidia_models),
        peer_mapping: part(sources, uses_nvidia && is_host, "nvidia", host::has_peer_mapping),
        gdrcopy: part(sources, uses_nvidia && is_host, "gdrcopy", host::has_gdrcopy),
        nvswitch: part(sources, uses_nvidia, "nvswitch", move |roots| {
            read_nvswitch(roots, manages_switches)
        }),
        efa_peer: part(sources, uses_nvidia && has_efa, "efa_peer", move |roots| {
            host::efa_peer(roots, &efa)
        }),
        interfaces: part(sources, names_interface && is_host, "interfaces", host::interfaces),
        rdma_cm: part(sources, has_rail && is_host, "rdma_cm", modules::rdma_cm),
        cma: part(sources, has_rail, "cma", host::cma),
        ptrace_scope: part(sources, has_efa && is_host, "ptrace", host::ptrace_scope),
        shared_memory: part(sources, has_rail && !is_host, "shm", host::shared_memory),
        functions,
        unlisted,
        gpus,
        iommu_domains,
        dcb,
        pcie_errors,
    }
}

/// Like [`part`], for a read that takes a driver's lock and whose answer does not change.
fn cached<T: Clone + Send + Sync + 'static>(
    sources: &mut dyn Sources,
    is_needed: bool,
    name: &str,
    read: fn(&Roots) -> Result<T, Fault>,
) -> Reading<T> {
    if !is_needed {
        return not_needed();
    }
    sources.read_cached("setup", name, (), move |roots, _| read(roots))
}

/// An HCA that could manage switches is weaker evidence than a switch that the driver has taken, so
/// beside it the manager is expected only where it is installed.
fn read_nvswitch(roots: &Roots, has_managing_hca: bool) -> Result<NvSwitch, Fault> {
    let is_driven = nvswitch::has_driven_switch(roots)?;
    if !is_driven && !has_managing_hca {
        return Err(FaultKind::Absent.because("the host has no NVSwitch"));
    }
    let is_manager_installed = nvswitch::is_manager_installed(roots)?;
    Ok(NvSwitch {
        expects_manager: (is_driven || is_manager_installed) && !host::hides_host_processes(roots)?,
        is_manager_installed,
        lacks_umad: has_managing_hca && !nvswitch::has_umad(roots)?,
    })
}

fn iommu_domains(roots: &Roots, addresses: Vec<String>) -> Result<BTreeMap<String, String>, Fault> {
    let mut domains = BTreeMap::new();
    for address in addresses {
        let domain = pci::iommu_domain(&roots.sysfs, &address).optional()?;
        domains.extend(domain.map(|domain| (address, domain)));
    }
    Ok(domains)
}

/// Most Ethernet cards have no RDMA, so one counts only if it is Mellanox's or of a rail's model.
fn unlisted(
    sources: &mut dyn Sources,
    hardware: &Hardware,
    all: &[Function],
) -> Partial<Vec<(Function, Binding)>> {
    let could_have_one = |function: &&Function| match function.kind {
        Kind::Fabric | Kind::EitherLayer => true,
        Kind::Ethernet => function.is_mellanox() || hardware.has_rail_like(function, all),
        Kind::DataDirect => false,
    };
    let is_unlisted = |function: &&Function| {
        hardware.devices.iter().all(|device| device.pci_address() != Some(&function.address))
    };
    let mut found = Partial::<Vec<_>>::default();
    for function in all.iter().filter(is_unlisted).filter(could_have_one) {
        let address = function.address.clone();
        let read = move |roots: &Roots| pci::binding(&roots.sysfs, &address);
        match sources.read_part("pci", &function.address, read) {
            Reading::Value(binding) => found.push((function.clone(), binding)),
            Reading::Absent(_) => {}
            Reading::Fault(fault) => found.gap = Some(fault),
        }
    }
    found
}

fn flow_control(
    reader: &mut TimedReader,
    hardware: &mut Hardware,
    now: u64,
) -> BTreeMap<String, Reading<Dcb>> {
    let (mut all, is_live) = (BTreeMap::new(), reader.roots.sysfs_is_live());
    let rails = hardware.rails.iter_mut().filter(|it| it.active && it.transport == Transport::Roce);
    for rail in rails {
        let wiring = hardware.devices.named(&rail.device).and_then(|it| it.port_wiring(rail.port));
        let Some(netdev) = wiring.and_then(|it| it.netdev.as_ref()) else { continue };
        let name = netdev.name.clone();
        let reading = if is_live {
            // A bond has no DCB of its own.
            let member = netdev.bond.as_ref().and_then(|bond| bond.members.first());
            let asked = member.map_or(name, |member| member.name.clone());
            let key = now / DCB_SECONDS;
            reader.sources().read_cached("dcb", &netdev.name, key, move |_, _| dcb::read(&asked))
        } else if dcb::is_saved(&reader.roots.sysfs) {
            reader.sources().read("dcb", move |roots| dcb::saved(&roots.sysfs, &name))
        } else {
            continue;
        };
        rail.pfc = reading.for_display().map(describe);
        all.insert(netdev.name.clone(), reading);
    }
    all
}

fn describe(dcb: &Dcb) -> Pfc {
    let lossless = dcb.dscp.iter().filter(|&(_, priorities)| priorities & dcb.pfc != 0);
    Pfc {
        priorities: (0..8).filter(|priority| dcb.pfc >> priority & 1 == 1).collect(),
        dscp: (!dcb.dscp.is_empty()).then(|| lossless.map(|(&dscp, _)| dscp).collect()),
    }
}
