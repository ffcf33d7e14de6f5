//! What GPUs need of their host.

use super::*;

#[test]
fn a_gpu_node_that_cannot_register_gpu_memory_warns() {
    let start = || {
        let host = gpu_node();
        fs::remove_dir_all(host.path("root/sys/module/nvidia_peermem")).unwrap();
        host
    };
    assert_eq!(grades(&gpu_node(), "gpu_peer_memory_missing"), "");
    assert_eq!(preflight(&start(), &[]), "warn gpu_peer_memory_missing");
    assert_eq!(preflight(&start(), &[("UCX_NET_DEVICES", "mlx5_1:1")]), "");
    fn open_driver(host: &Host) {
        host.file("/proc/driver/nvidia/version", "NVIDIA UNIX Open Kernel Module\n");
    }
    assert_grades(
        "gpu_peer_memory_missing",
        start,
        &[
            ("the closed driver", "warn", |_| ()),
            ("the open driver", "", open_driver),
            ("dma-buf turned off", "warn", |host| {
                open_driver(host);
                host.file(NCCL, "NCCL_DMABUF_ENABLE=0\n");
            }),
            ("GPUDirect turned off", "info", |host| host.file(NCCL, "NCCL_NET_GDR_LEVEL=LOC\n")),
            ("a desktop's GPU", "info", |host| add_gpu(host, GPU, "NVIDIA GeForce RTX 4090")),
            ("a login node", "info", only_submits),
            ("booting", "unknown", just_booted),
        ],
    );
}

#[test]
fn an_iommu_that_translates_warns_unless_that_is_the_design() {
    fn domain(host: &Host, kind: &str) {
        host.file(&on_bus(GPU, "iommu_group/type"), &format!("{kind}\n"));
    }
    let start = || {
        let host = gpu_node();
        domain(&host, "DMA-FQ");
        host
    };
    assert_eq!(grades(&gpu_node(), "iommu_translates"), "");
    assert_eq!(preflight(&start(), &[]), "warn iommu_translates");
    assert_grades(
        "iommu_translates",
        start,
        &[
            ("lazy", "warn", |_| ()),
            ("passthrough", "", |host| domain(host, "identity")),
            ("for a card alone", "warn", |host| {
                domain(host, "identity");
                host.file(&of_card(1, "device/iommu_group/type"), "DMA\n");
            }),
            ("a guest", "", |host| host.file("/proc/cpuinfo", "flags\t: fpu hypervisor\n")),
            ("Grace", "", |host| host.file("/sys/class/iommu/smmu3.0x0000000005000000/uevent", "")),
            ("Data Direct", "", add_data_direct),
        ],
    );
}

#[test]
fn nothing_advises_clearing_acs_beside_data_direct() {
    let host = amd_behind_a_switch();
    add_data_direct(&host);
    assert_eq!(verdict(&host.report(&[])), "ok");
    assert_eq!(preflight(&host, &[]), "");
    host.file(&on_bus("0009:03:00.0", "vendor"), "");
    assert_eq!(grades(&host, "acs_redirect"), "");
    assert_eq!(host.report(&[])["status"], "unknown");
}

#[test]
fn ibgda_needs_the_override_or_gdrcopy() {
    for (dwords, has_gdrcopy, expected) in [
        ("", false, "info"),
        ("PeerMappingOverride=0x0;", false, "info"),
        ("PeerMappingOverride=1;", false, ""),
        ("RMForceStaticBar1=1; PeerMappingOverride=0x1", false, ""),
        ("", true, ""),
    ] {
        let host = gpu_node();
        host.file(
            "/proc/driver/nvidia/params",
            &format!("EnableMSI: 1\nRegistryDwords: \"{dwords}\"\n"),
        );
        if has_gdrcopy {
            host.file("/sys/module/gdrdrv/initstate", "live\n");
        }
        assert_eq!(grades(&host, "ibgda_unavailable"), expected, "{dwords}");
    }
}

#[test]
fn efas_own_driver_says_whether_it_reaches_gpu_memory() {
    for (peer, has_switch, expected) in [
        (Some("NVIDIA"), true, ""),
        (Some("NVIDIA peermem"), true, ""),
        (Some(""), true, "warn"),
        (Some(""), false, "info"),
        (None, true, "info"),
    ] {
        let host = with_driver("efa");
        add_gpu(&host, GPU, "NVIDIA A100-SXM4-40GB");
        peer.inspect(|it| host.file("/sys/devices/0000:10:00.0/p2p", &format!("{it}\n")));
        if has_switch {
            add_nvswitch(&host);
        }
        assert_eq!(grades(&host, "gpu_peer_memory_missing"), expected, "{peer:?} {has_switch}");
        assert!(!host.report(&[]).to_string().contains("modprobe nvidia_peermem"));
        if peer.is_some() {
            host.file("/sys/module/nvidia_peermem/initstate", "live\n");
            assert_eq!(grades(&host, "gpu_peer_memory_missing"), expected, "{peer:?} and a module");
        }
    }
}

fn add_nvswitch(host: &Host) {
    host.file("/proc/driver/nvidia-nvswitch/devices/0000:05:00.0/information", "");
}

#[test]
fn nvswitches_need_fabric_manager() {
    let start = || {
        let host = gpu_node();
        add_nvswitch(&host);
        host
    };
    assert_eq!(grades(&gpu_node(), "fabric_manager_stopped"), "");
    assert!(commands(&start().report(&[]), "fabric_manager_stopped").is_empty());
    assert_grades(
        "fabric_manager_stopped",
        start,
        &[
            ("stopped", "warn", |_| ()),
            ("running", "", |host| host.process(900, "nv-fabricmanage", "65536")),
            ("no switch behind the driver", "", |host| {
                let switch = "root/proc/driver/nvidia-nvswitch/devices/0000:05:00.0";
                fs::remove_dir_all(host.path(switch)).unwrap();
            }),
            ("seen from a container", "", |host| {
                host.link("/proc/self/ns/pid", "pid:[4026532601]")
            }),
            ("seen from the host", "warn", |host| {
                host.link("/proc/self/ns/pid", "pid:[4026531836]")
            }),
            ("booting", "unknown", just_booted),
        ],
    );
}

#[test]
fn an_hca_that_manages_nvswitches_needs_ib_umad() {
    let host = gpu_node();
    let function = host.device("mlx5_9", "0000:77:00.0", ACTIVE);
    host.file(&format!("{function}/vpd"), "\u{1}SMDL=SW_MNG");
    assert_eq!(grades(&host, "fabric_manager_stopped"), "");
    host.file("/lib/systemd/system/nvidia-fabricmanager.service", "[Service]\n");
    let first_command = || commands(&host.report(&[]), "fabric_manager_stopped")[0].to_owned();
    assert_eq!(first_command(), "modprobe ib_umad");
    host.file("/sys/class/infiniband_mad/abi_version", "5\n");
    assert_eq!(first_command(), "systemctl enable --now nvidia-fabricmanager.service");
}
