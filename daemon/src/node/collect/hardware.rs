//! The stages that read the RDMA devices and choose the rails, in their order.

use super::container_devices::LentDevices;
use super::devices::{self, Refusals, SwitchManagers};
use super::links::LinkCounters;
use super::rails::{self, Inventory, of_job};
use super::resource_usage::ResourceUsage;
use super::{CycleOptions, TimedReader, Viewpoint};
use super::{job_settings, network, pcie, process_env, site_settings, wiring};
use crate::node::facts::reading::Partial;
use crate::node::facts::{Device, Hardware, Host, Job};
use crate::node::launchers::Found;
use crate::node::libraries::Library;
use crate::node::state::seen::{CycleContext, SeenStore, Time};

/// What the stages remember from one cycle to the next.
#[derive(Default)]
pub struct HardwareReader {
    switch_managers: SwitchManagers,
    refusals: Refusals,
    seen: SeenStore,
    lent: LentDevices,
    links: LinkCounters,
    usage: ResourceUsage,
}

impl HardwareReader {
    pub fn new(seen: SeenStore) -> Self {
        Self { seen, ..Self::default() }
    }

    /// Runs the stages. Returns the hardware, and the processes that hold RDMA objects.
    pub fn read(
        &mut self,
        reader: &mut TimedReader,
        viewpoint: Viewpoint,
        options: CycleOptions,
        host: &Host,
        launchers: &[Found],
    ) -> (Hardware, Partial<Vec<Job>>) {
        let (config, is_host) = (options.config, matches!(viewpoint, Viewpoint::Host));
        let context = CycleContext { config, host, time: Time::now() };
        let listed = context.listed_rails();

        // Read the devices, and the settings by which NCCL and UCX choose among them.
        let (devices, left_out) = devices::list(reader, config);
        self.seen.load(reader);
        // PCI VPD are slow to read, so a job reads them only for possible NVLink switch managers.
        let is_asked = |device: &Device| {
            let is_suspect = host.nvidia_gpu.is_true() && devices::could_manage_switch(device);
            is_host || (is_suspect && !self.seen.has_confirmed(device))
        };
        let devices = self.switch_managers.mark(reader, devices, is_asked, is_host);
        let devices = devices::with_access(reader, devices);
        let devices = if is_host { devices } else { devices::with_indexes(reader, devices) };
        let refusals = if is_host { self.refusals.read(reader, &devices) } else { Vec::new() };
        let settings = match viewpoint {
            Viewpoint::Host => site_settings::read(reader, host, &devices),
            Viewpoint::Job { env, library } => {
                job_settings::read(reader, env, library, host, &devices)
            }
        };
        let devices = wiring::add(reader, listed, &settings, devices);
        let has_settings = settings.gap.is_none();
        let library_files = site_settings::with_ucx_version(reader, settings.known, &devices);

        // Recall the devices that the host had earlier, and find those that containers have taken.
        let seen = self.seen.recall(&context, &devices);
        let devices = devices::confirmed_by(&seen, devices);
        let is_containers_view = is_host && process_env::hides_the_host(&reader.roots.rootfs);
        // Skip this inside a container, where the host's devices would seem taken by another one.
        let (devices, lent) = match is_host && !is_containers_view {
            true => self.lent.read(reader, devices, &left_out, &seen),
            false => (devices, Partial::default()),
        };

        // Choose the rails, read their addresses and counters, and record them in seen.json.
        let inventory =
            Inventory { devices: &devices, files: &library_files, seen: &seen, lent: &lent };
        let ports = match (viewpoint, library_files.job_library) {
            (Viewpoint::Job { env, .. }, Some(library)) => {
                of_job::choose(inventory, listed, env, library)
            }
            _ => rails::choose(inventory, listed),
        };
        let devices = rails::mark_usable(devices, &ports.rails);
        let devices = match has_settings {
            true => of_job::without_gaps_elsewhere(devices, &library_files, &ports.rails),
            false => devices,
        };
        let (rails, interfaces) = network::add(reader, ports.rails);
        // A job skips the counters: they are slow to read, and one sample cannot show a rise.
        let rails =
            if is_host { self.links.count(reader, &context, &devices, rails) } else { rails };
        let (rails, seen) = self.seen.note(reader, &context, &devices, &lent, rails);
        let seen = of_job::relevant_record(seen, &library_files);

        // Read the PCIe path from each rail to the GPUs.
        let uses_gpus = library_files.job_library == Some(Library::Nccl) && host.gpu().is_true();
        let devices = if is_host || uses_gpus { pcie::add(reader, devices) } else { devices };

        let hardware = Hardware {
            devices,
            left_out,
            library_files,
            rails,
            other_ports: ports.others,
            withheld: ports.withheld,
            interfaces,
            seen,
            lent,
            refusals,
            is_containers_view,
            namespaces_exclusive: false,
            time: context.time.wall,
        };

        // Read which processes use each device. Do so even if all devices have vanished, since
        // netlink also tells whether the exclusive namespace mode could be hiding them.
        match is_host && !(hardware.devices.is_empty() && hardware.seen.is_empty()) {
            true => self.usage.read(reader, options, launchers, hardware),
            false => (hardware, Partial::default()),
        }
    }
}
