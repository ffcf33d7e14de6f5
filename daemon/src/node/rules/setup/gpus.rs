//! What the kernel and NVIDIA's software must provide before a GPU reaches a card or another GPU.

use rdma_health_probes::nvswitch::{MANAGER_PROCESS, MANAGER_UNIT};

use super::Outcome;
use crate::node::rules::{Case, fix};
use crate::report::{Code, Evidence, Finding, Fix};

/// NCCL's troubleshooting guide asks for passthrough on bare metal. A guest's IOMMU is the
/// hypervisor's choice, and Grace and Data Direct are designed to translate.
pub fn iommu<'a>(case: &Case<'a>) -> Outcome<'a> {
    let setup = &case.facts.setup;
    let domains = setup.iommu_domains.optional()?.into_iter().flatten();
    let translated = Vec::from_iter(domains.filter(|(_, domain)| domain.starts_with("DMA")));
    if translated.is_empty()
        || setup.is_guest.optional()? == Some(&true)
        || setup.has_smmu.optional()? == Some(&true)
        || setup.has_data_direct()?
    {
        return Ok(Vec::new());
    }
    let summary = "The IOMMU translates addresses for GPUs or their cards, so GPUDirect and traffic \
                   between GPUs can be slow, fail or hang.";
    let evidence = translated.into_iter().map(|(address, domain)| {
        Evidence::new(format!("IOMMU group of {address}"), domain).expecting("identity")
    });
    let advice = "Add iommu=pt to the kernel's command line, in the node image, and reboot. Devices \
                  can then still be passed to guests.";
    Ok(vec![
        Finding::new(Code::IommuTranslates, summary).with_evidence(evidence).with_advice(advice),
    ])
}

/// NVSHMEM lets a GPU ring the doorbell of an mlx5 card, or else has the CPU ring it with the help of
/// GDRCopy: its ibgda.cpp.
pub fn ibgda<'a>(case: &Case<'a>) -> Outcome<'a> {
    const OPTION: &str = r#"options nvidia NVreg_RegistryDwords="PeerMappingOverride=1;""#;
    let setup = &case.facts.setup;
    if !case.hardware.usable().any(|device| device.is_mlx5())
        || !setup.has_gpu_direct_model()?
        || setup.peer_mapping.optional()? != Some(&false)
        || setup.gdrcopy.optional()? == Some(&true)
    {
        return Ok(Vec::new());
    }
    let summary = "GPUs may not map a card's doorbell, and GDRCopy is not loaded. Jobs that use \
                   IBGDA, as NVSHMEM and DeepEP do, fall back to a slower way or fail to start.";
    let evidence = Evidence::new("RegistryDwords in /proc/driver/nvidia/params", "no override")
        .expecting("PeerMappingOverride=1");
    let fix = Fix::advice(format!(
        "If such jobs run here, load gdrdrv, or put `{OPTION}` into {} and the initramfs, and \
         reboot. Keep any RegistryDwords that are set already.",
        fix::MODULE_OPTIONS
    ));
    Ok(vec![Finding::new(Code::IbgdaUnavailable, summary).with_evidence([evidence]).with_fix(fix)])
}

/// CUDA refuses to start, with error 802, on GPUs that the manager has not joined to their switches.
pub fn fabric_manager<'a>(case: &Case<'a>) -> Outcome<'a> {
    let (processes, nvswitch) = (&case.facts.processes, case.facts.setup.nvswitch.optional()?);
    let Some(nvswitch) = nvswitch.filter(|it| it.expects_manager) else { return Ok(Vec::new()) };
    if processes.named.iter().any(|process| process.is_named(MANAGER_PROCESS)) {
        return Ok(Vec::new());
    }
    if let Some(fault) = &processes.unread {
        return Err(fault);
    }
    let summary = "The GPUs are joined by NVSwitches, and Fabric Manager does not run. CUDA then fails \
                   with \"system not yet initialized\", at once or after the next reset of a GPU.";
    let mut evidence = vec![Evidence::new(MANAGER_PROCESS, "no such process")];
    let mut fix = Fix::default();
    if nvswitch.lacks_umad {
        evidence.push(Evidence::new("ib_umad", "not loaded"));
        fix = fix::load_module("ib_umad");
    }
    let start = if nvswitch.is_manager_installed {
        Fix::advice("Start Fabric Manager, whose version must equal that of the driver.")
            .run(format!("systemctl enable --now {MANAGER_UNIT}"))
    } else {
        Fix::advice(
            "Install Fabric Manager in the driver's version, and start it. If a container brings \
             the driver, read that container's log.",
        )
    };
    let finding = Finding::new(Code::FabricManagerStopped, summary);
    Ok(vec![finding.with_evidence(evidence).with_fix(fix.and(start))])
}
