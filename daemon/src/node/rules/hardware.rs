//! What the cards and their drivers can do, beside what they should.

use rdma_health_probes::devices::TranslationTable;
use rdma_health_probes::library_conf::Flavour;

use super::{Case, fix, unknown};
use crate::node::facts::Device;
use crate::report::{Code, Evidence, Finding, Fix, Severity};
use crate::units;

pub fn no_devices(case: &Case) -> Vec<Finding> {
    Vec::from_iter((!case.node.runs_rdma()).then(|| why_no_devices(case)))
}

fn why_no_devices(case: &Case) -> Finding {
    let (left_out, filter) = (&case.node.facts.hardware.left_out, &case.node.config.devices);
    let others = &case.node.facts.hardware.other_ports;
    if let Some(first) = others.iter().find(|it| it.is_fit).or(others.first()) {
        let summary = format!(
            "No port of this host is a rail, so its limits harm no RDMA job that runs here. {} port {} is none: {}.",
            first.device, first.port, first.why
        );
        // A list that matches nothing is more likely a slip than an empty one.
        let is_slip =
            case.node.config.listed_rails(case.node.class).is_some_and(|it| !it.is_empty());
        let advice = "If it should have one, list it in `rails`, or give its class active_ports.";
        return Finding::new(Code::NoDevices, summary)
            .at_most(if is_slip && first.is_fit { Severity::Warn } else { Severity::Info })
            .with_fix(Fix::advice(advice));
    }
    if left_out.is_empty() {
        let summary =
            "This host has no RDMA device, so its limits harm no RDMA job that runs here.";
        let advice = "If it should have one, say so with active_ports in its class.";
        return Finding::new(Code::NoDevices, summary)
            .at_most(Severity::Info)
            .with_fix(Fix::advice(advice));
    }
    // Excluding a device is deliberate. An `include` that matches none is more likely a slip.
    let is_meant = left_out.iter().all(|name| filter.excludes(name));
    let summary = format!(
        "Nothing is checked: the configuration leaves out every device ({}).",
        left_out.join(", ")
    );
    Finding::new(Code::NoDevices, summary)
        .at_most(if is_meant { Severity::Info } else { Severity::Warn })
        .with_fix(Fix::advice("Correct devices.include, or list them in devices.exclude."))
}

pub fn devices(case: &Case) -> Vec<Finding> {
    let each = |device: &Device| {
        let table =
            device.sysfs.translation_table.as_ref().and_then(|it| translation_table(case, it));
        table.map(|finding| finding.for_device(device.name()))
    };
    case.node.facts.hardware.usable().filter_map(each).chain(peer_memory(case)).collect()
}

fn translation_table(case: &Case, table: &TranslationTable) -> Option<Finding> {
    let memory = match case.node.facts.host.memory_bytes.required() {
        Ok(&memory) => Some(memory).filter(|&memory| table.bytes() < memory)?,
        Err(why) => {
            return Some(unknown::unreadable("Whether the translation table covers the RAM", why));
        }
    };
    let severity =
        if table.bytes() < case.node.required_memlock { Severity::Fail } else { Severity::Warn };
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
    let file = "/etc/modprobe.d/zz-rdma-health.conf";
    let fix = Fix::advice(format!(
        "Size it for twice the RAM in {file}, which belongs in the node image and its initramfs. \
         It takes effect at the next boot."
    ));
    let evidence = Evidence::new(
        format!("/sys/module/{}/parameters", table.module),
        units::bytes(table.bytes()),
    );
    Some(
        Finding::new(Code::TranslationTableSmall, summary)
            .at_most(severity)
            .at_step("mr")
            .with_evidence([evidence.expecting(units::bytes(memory))])
            .with_fix(fix.run(fix::append(file, &[&format!("options {} {option}", table.module)]))),
    )
}

fn peer_memory(case: &Case) -> Option<Finding> {
    let facts = case.node.facts;
    let required = case.node.class.filter(|class| class.gpu_peer_memory);
    if facts.host.peer_memory.is_true() || (required.is_none() && !facts.host.nvidia_gpu.is_true())
    {
        return None;
    }
    let unknown = |why: &dyn std::fmt::Display| {
        required.map(|_| unknown::unreadable("Whether GPU memory can be registered", why))
    };
    let takes_dma_buf = |device: &Device| facts.proof.dma_buf.get(device.name()).copied();
    // amdgpu needs no module for either way, and not every kernel shows in sysfs that it has the other.
    if facts.host.nccl_flavour() != Ok(Flavour::Nccl) {
        let other = facts.hardware.usable().find(|device| takes_dma_buf(device) != Some(true))?;
        let name = other.name();
        return unknown(&format!(
            "no peer memory shows, and {name} is not known to take a dma-buf"
        ));
    }
    let refuses = facts.hardware.usable().find(|device| takes_dma_buf(device) == Some(false));
    let obstacle = match (facts.host.open_gpu_driver.optional(), refuses) {
        (Ok(None | Some(false)), _) => "NVIDIA's open kernel driver is not loaded".into(),
        (_, Some(device)) => format!("{} does not take one", device.name()),
        (Err(fault), None) => return unknown(fault),
        (Ok(Some(true)), None) => {
            let silent = facts.hardware.usable().find(|device| takes_dma_buf(device).is_none())?;
            return unknown(&format!("no trial has asked {} about dma-buf", silent.name()));
        }
    };
    if let Some(fault) = facts.host.peer_memory.fault() {
        return unknown(fault);
    }
    let (severity, harm) = match required {
        Some(class) => (Severity::Fail, format!("The class {} needs one of them", class.name)),
        None => (Severity::Info, "Jobs must copy GPU memory through the host".into()),
    };
    let fix = Fix::advice("Load nvidia_peermem, now and at boot.")
        .run("modprobe nvidia_peermem")
        .run(fix::append("/etc/modules-load.d/rdma-health.conf", &["nvidia_peermem"]));
    let summary =
        format!("No peer-memory module is loaded, and there is no dma-buf: {obstacle}. {harm}.");
    Some(case.unless_booting(
        Finding::new(Code::GpuPeerMemoryMissing, summary).at_most(severity).with_fix(fix),
    ))
}
