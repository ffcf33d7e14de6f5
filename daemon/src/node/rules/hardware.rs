//! Hosts without rails, and cards or drivers that lack a capability which jobs need.

use rdma_health_probes::devices::TranslationTable;
use rdma_health_probes::gpu::Vendor;
use rdma_health_probes::library_conf::Flavour;

use super::{Case, fix, setup, unknown};
use crate::node::facts::Device;
use crate::node::facts::reading::{Partial, Reading};
use crate::node::libraries::Library;
use crate::node::libraries::gpu_direct::{Distance, GpuDirectSettings};
use crate::report::rail::{Basis, Transport};
use crate::report::{Code, Evidence, Finding, Fix, Severity};
use crate::units;

pub fn no_devices(case: &Case) -> Vec<Finding> {
    if case.node.runs_rdma() {
        return Vec::new();
    }
    let (left_out, others) = (&case.hardware.left_out, &case.hardware.other_ports);
    let (summary, is_mistake, advice) = match others.iter().find(|it| it.is_fit).or(others.first())
    {
        Some(first) => (
            format!(
                "No port of this host is a rail, so its limits harm no RDMA job that runs here. \
                 {} port {} is none: {}.",
                first.device, first.port, first.why
            ),
            // A list of rails that matches nothing is likely a mistake, unless it is empty.
            first.is_fit
                && case.config.listed_rails(case.node.class).is_some_and(|it| !it.is_empty()),
            "If it should have one, list it in `rails`, or give its class active_ports.",
        ),
        None if left_out.is_empty() => (
            "This host has no RDMA device, so its limits harm no RDMA job that runs here.".into(),
            false,
            "If it should have one, say so with active_ports in its class.",
        ),
        None => (
            format!(
                "Nothing is checked: the configuration leaves out every device ({}).",
                left_out.join(", ")
            ),
            // `exclude` is deliberate, but an `include` that matches nothing is likely a mistake.
            !left_out.iter().all(|name| case.config.devices.excludes(name)),
            "Correct devices.include, or list them in devices.exclude.",
        ),
    };
    let finding = Finding::new(Code::NoDevices, summary).at_most(Severity::warn_if(is_mistake));
    vec![finding.with_advice(advice)]
}

pub fn translation_tables(case: &Case) -> Vec<Finding> {
    case.each_device(|device| translation_table(case, device.sysfs.translation_table.as_ref()?))
}

pub fn gpu_memory(case: &Case) -> Vec<Finding> {
    Vec::from_iter(peer_memory(case))
}

fn translation_table(case: &Case, table: &TranslationTable) -> Option<Finding> {
    let memory = match case.facts.host.memory_bytes.required() {
        Ok(&memory) => Some(memory).filter(|&memory| table.bytes() < memory)?,
        Err(why) => {
            return Some(unknown::unreadable("Whether the translation table covers the RAM", why));
        }
    };
    let severity = Severity::fail_if(table.bytes() < case.node.required_memlock);
    let summary = format!(
        "The translation table of {} covers {} of the {} of RAM, for all processes together. Past \
         that, registration fails, and memlock is not the cause.",
        table.module,
        units::bytes(table.bytes()),
        units::bytes(memory)
    );
    let segment_bytes = TranslationTable { segments: 1, ..table.clone() }.bytes().max(1);
    let segments = memory.saturating_mul(2).div_ceil(segment_bytes).next_power_of_two();
    let option = match table.module {
        "mlx4_core" => format!("log_num_mtt={}", segments.ilog2()),
        _ => format!("num_mtt={segments}"),
    };
    let file = fix::MODULE_OPTIONS;
    let fix = Fix::advice(format!(
        "Size it for twice the RAM in {file}, which belongs in the node image and its initramfs. \
         It takes effect at the next boot."
    ));
    let fix = fix.run(fix::append(file, &[&format!("options {} {option}", table.module)]));
    let source = format!("/sys/module/{}/parameters", table.module);
    let evidence =
        Evidence::new(source, units::bytes(table.bytes())).expecting(units::bytes(memory));
    let finding = Finding::new(Code::TranslationTableSmall, summary).at_most(severity);
    Some(finding.at_step("mr").with_evidence([evidence]).with_fix(fix))
}

fn peer_memory(case: &Case) -> Option<Finding> {
    let facts = case.facts;
    let required = case.node.class.filter(|class| class.gpu_peer_memory);
    // EFA's driver does not use the module that serves other cards, so its own word comes first.
    let has_peer_memory = match &facts.setup.efa_peer {
        Reading::Value(peer) => peer.starts_with("NVIDIA"),
        _ => facts.host.peer_memory.is_true(),
    };
    if has_peer_memory || (required.is_none() && !facts.host.nvidia_gpu.is_true()) {
        return None;
    }
    let unknown = |why: &dyn std::fmt::Display| {
        required.map(|_| unknown::unreadable("Whether GPU memory can be registered", why))
    };
    let takes_dma_buf = |device: &Device| facts.proof.dma_buf.get(device.name()).copied();
    // amdgpu offers both peer memory and dma-buf without an extra module, and not every kernel
    // shows peer memory in sysfs. So for AMD the answer is at worst unknown.
    if facts.host.nccl_flavour() != Partial::whole(Flavour::Nccl) {
        let other = case.hardware.usable().find(|device| takes_dma_buf(device) != Some(true))?;
        let why = format!("{} is not known to take a dma-buf", other.name());
        return unknown(&format!("no peer memory shows, and {why}"));
    }
    let refuses = case.hardware.usable().find(|device| takes_dma_buf(device) == Some(false));
    let settings = GpuDirectSettings::of(&case.hardware.library_files);
    let obstacle = match (facts.host.open_gpu_driver.optional(), refuses) {
        (Ok(None | Some(false)), _) => "NVIDIA's open kernel driver is not loaded".into(),
        (_, Some(device)) => format!("{} does not take one", device.name()),
        _ if required.is_none() && !settings.prefers_dma_buf(Vendor::Nvidia) => {
            "NCCL_DMABUF_ENABLE turns it off".into()
        }
        (Err(fault), None) => return unknown(fault),
        (Ok(Some(true)), None) => {
            let silent = case.hardware.usable().find(|device| takes_dma_buf(device).is_none())?;
            return unknown(&format!("no trial has asked {} about dma-buf", silent.name()));
        }
    };
    if let Some(fault) = facts.host.peer_memory.fault().or(facts.setup.efa_peer.fault()) {
        return unknown(fault);
    }
    let (severity, harm) = match required {
        Some(class) => (Severity::Fail, format!("The class {} needs one of them", class.name)),
        None => {
            let harm = "Jobs must copy GPU memory through the host, at a fraction of the speed";
            (Severity::warn_if(could_use_gpu_direct(case, &settings)), harm.into())
        }
    };
    let lack = match facts.setup.efa_peer {
        Reading::Value(_) => "EFA's driver finds no peer for GPU memory",
        _ => "No peer-memory module is loaded",
    };
    let summary = format!("{lack}, and there is no dma-buf: {obstacle}. {harm}.");
    let finding = Finding::new(Code::GpuPeerMemoryMissing, summary).at_most(severity);
    let fix = if case.hardware.active_rails().any(|rail| rail.transport == Transport::Efa) {
        Fix::advice("Install NVIDIA's open GPU driver and AWS's current EFA driver, and reboot.")
    } else {
        fix::load_module("nvidia_peermem").and(Fix::advice(
            "It loads only beside NVIDIA's own RDMA drivers. With the kernel's, install NVIDIA's \
             open GPU driver instead, which has dma-buf.",
        ))
    };
    Some(match case.boot_doubt() {
        Some(why) if severity != Severity::Info => finding.with_fix(fix).adding(why).undecided(),
        _ => finding.with_fix(fix),
    })
}

/// Whether jobs here are known to lose speed without GPUDirect RDMA.
fn could_use_gpu_direct(case: &Case, settings: &GpuDirectSettings) -> bool {
    let (hardware, setup) = (case.hardware, &case.facts.setup);
    let has_fabric = hardware.active_rails().any(|rail| {
        matches!(rail.transport, Transport::Infiniband | Transport::Roce)
            && rail.basis != Basis::Guessed
            && Library::Nccl.choice(rail).is_some_and(|it| it.used)
            && hardware.device(&rail.device).is_some_and(|it| !it.sysfs.is_software())
    });
    // Some of AWS's smaller GPU instances have no GPUDirect RDMA at all. None of those has an NVSwitch.
    let efa_lacks_it =
        setup.efa_peer.is_known_to(String::is_empty) && setup.nvswitch.is_known_to(|_| true);
    (has_fabric || efa_lacks_it)
        && !setup::is_only_for_submitting(case)
        && !settings.is_too_far(Some(Distance::Pix))
        && setup.has_gpu_direct_model() == Ok(true)
}
