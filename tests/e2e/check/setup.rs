//! The checks of a host's set-up. Each fault stands beside the healthy hosts that resemble it.

use std::fs;

use super::drivers::{amd_behind_a_switch, configure, of_card, preflight};
use super::*;

const NCCL: &str = "/etc/nccl.conf";
const SPARE: &str = "0000:40:00.0";
const GPU: &str = "0000:f1:00.0";
const INFINIBAND: &str = "0x020700";
const ETHERNET: &str = "0x020000";
const CONNECTX_7: &str = "0x15b3:0x1021";
const CONNECTX_6: &str = "0x15b3:0x101b";

type Change = fn(&Host);

/// The grade of each finding with this code.
fn grades(host: &Host, code: &str) -> String {
    let report = host.report(&[]);
    let found = report["findings"].as_array().unwrap().iter().filter(|it| it["code"] == code);
    let grade = |it: &Value| match it["leaves_unknown"] == true {
        true => "unknown".to_owned(),
        false => it["severity"].as_str().unwrap().to_owned(),
    };
    Vec::from_iter(found.map(grade)).join(" ")
}

fn assert_grades(code: &str, start: impl Fn() -> Host, cases: &[(&str, &str, Change)]) {
    for (name, expected, change) in cases {
        let host = start();
        change(&host);
        assert_eq!(grades(&host, code), *expected, "{name}: {:#}", host.report(&[])["findings"]);
    }
}

fn on_bus(address: &str, file: &str) -> String {
    format!("/sys/bus/pci/devices/{address}/{file}")
}

fn function(host: &Host, address: &str, class: &str, ids: &str) {
    let (vendor, id) = ids.split_once(':').unwrap();
    for (file, text) in [("class", class), ("vendor", vendor), ("device", id)] {
        host.file(&on_bus(address, file), &format!("{text}\n"));
    }
}

fn bind(host: &Host, driver: &str) {
    host.link(&on_bus(SPARE, "driver"), &format!("../../drivers/{driver}"));
}

/// A compute node whose RoCE cards are listed on the PCI bus.
fn with_cards(count: u32) -> Host {
    let host = Host::with_rails(0);
    for number in 0..count {
        let folder = host.roce_card(number, "MT4129", 400);
        let address = folder.rsplit('/').next().unwrap();
        let link = format!("/sys/bus/pci/devices/{address}");
        host.link(&link, &folder.replace("/sys", "../../.."));
        function(&host, address, ETHERNET, CONNECTX_7);
    }
    host
}

fn add_gpu(host: &Host, address: &str, model: &str) {
    host.file(
        &format!("/proc/driver/nvidia/gpus/{address}/information"),
        &format!("Model: \t {model}\n"),
    );
    function(host, address, "0x030200", "0x10de:0x2330");
}

fn gpu_node() -> Host {
    let host = with_cards(2);
    add_gpu(&host, GPU, "NVIDIA H100");
    host.file("/sys/module/nvidia_peermem/initstate", "live\n");
    host
}

fn just_booted(host: &Host) {
    host.file("/proc/uptime", "20.00 1.00\n");
}

fn only_submits(host: &Host) {
    host.write("config.toml", "roles = ['submit']");
}

fn add_data_direct(host: &Host) {
    function(host, "0009:03:00.0", "0x080100", "0x15b3:0x2100");
}

#[test]
fn an_hca_without_a_device_warns_unless_it_is_meant_for_something_else() {
    let start = || {
        let host = with_cards(0);
        function(&host, SPARE, INFINIBAND, CONNECTX_7);
        host
    };
    assert_grades(
        "card_without_device",
        start,
        &[
            ("no driver", "warn", |_| ()),
            ("half a driver", "warn", |host| bind(host, "mlx5_core")),
            ("EFA", "warn", |host| function(host, SPARE, ETHERNET, "0x1d0f:0xefa1")),
            ("Omni-Path", "warn", |host| function(host, SPARE, "0x020800", "0x8086:0x24f0")),
            ("ENA", "", |host| function(host, SPARE, ETHERNET, "0x1d0f:0xec20")),
            ("a bridge", "", |host| function(host, SPARE, "0x060400", "0x15b3:0x1979")),
            ("BlueField's management", "", |host| {
                function(host, SPARE, "0x080100", "0x15b3:0xc2d5")
            }),
            ("a guest's", "", |host| bind(host, "vfio-pci")),
            ("kept for a guest", "", |host| {
                host.file(&on_bus(SPARE, "driver_override"), "vfio-pci\n")
            }),
            ("no override", "warn", |host| {
                host.file(&on_bus(SPARE, "driver_override"), "(null)\n")
            }),
            ("a virtual function", "", |host| host.link(&on_bus(SPARE, "physfn"), "../other")),
            ("in a container", "", |host| host.file(&on_bus(SPARE, "infiniband/.keep"), "")),
            ("for TCP", "info", |host| function(host, SPARE, ETHERNET, CONNECTX_7)),
            ("RoCE for GPUs", "warn", |host| {
                function(host, SPARE, ETHERNET, CONNECTX_7);
                add_gpu(host, GPU, "NVIDIA H100");
            }),
            ("no rails on purpose", "info", |host| configure(host, "rails = []")),
            ("a login node", "info", only_submits),
            ("booting", "unknown", just_booted),
        ],
    );
    let host = start();
    bind(&host, "mlx5_core");
    assert_eq!(commands(&host.report(&[]), "card_without_device")[0], "modprobe mlx5_ib");
    host.file(&on_bus(SPARE, "class"), "0x02");
    assert_eq!(grades(&host, "source_unreadable"), "unknown");
}

#[test]
fn beside_working_rails_only_a_dead_card_of_their_model_warns() {
    let start = || {
        let host = with_cards(2);
        function(&host, SPARE, ETHERNET, CONNECTX_7);
        host
    };
    assert_grades(
        "card_without_device",
        start,
        &[
            ("no driver", "warn", |_| ()),
            ("RDMA turned off", "info", |host| bind(host, "mlx5_core")),
            ("a bond's member", "", |host| {
                bind(host, "mlx5_core");
                host.file(&on_bus(SPARE, "net/eth9/master/mtu"), "9000\n");
            }),
            ("a management NIC", "", |host| function(host, SPARE, ETHERNET, "0x15b3:0x101f")),
            ("a spare HCA", "info", |host| function(host, SPARE, INFINIBAND, CONNECTX_6)),
        ],
    );
}

/// A host with InfiniBand cards. Each word is a card, and each letter a port that is up or down.
fn cabled(cards: &str) -> Host {
    let host = Host::with_rails(0);
    for (card, ports) in cards.split(' ').enumerate() {
        for (port, letter) in ports.chars().enumerate() {
            let state = if letter == 'u' { ACTIVE } else { "1: DOWN" };
            host.device(&format!("mlx5_{card}{port}"), &format!("0000:1{card}:00.{port}"), state);
        }
    }
    host
}

#[test]
fn a_card_that_is_down_warns_only_if_most_of_its_like_are_up() {
    for (cards, expected) in [
        ("u u u d", "warn"),
        ("ud ud dd", "warn"),
        ("uu uu ud", "warn"),
        ("ud ud ud", ""),
        ("ud du ud", ""),
        ("uu ud ud", ""),
        ("ud", ""),
        ("u d", "info"),
        ("u u d d", "info"),
    ] {
        assert_eq!(grades(&cabled(cards), "card_down"), expected, "{cards}");
    }
    assert_grades(
        "card_down",
        || cabled("u u d"),
        &[
            ("another board", "", |host| host.file(&of_card(20, "board_id"), "MT_0000000892\n")),
            ("left out", "", |host| host.file(NCCL, "NCCL_IB_HCA=^mlx5_20\n")),
            ("not listed", "", |host| configure(host, "rails = ['mlx5_00', 'mlx5_10']")),
            ("booting", "unknown", just_booted),
            ("a rail for each GPU", "info", |host| {
                add_gpu(host, GPU, "NVIDIA H100");
                add_gpu(host, "0000:f2:00.0", "NVIDIA H100");
            }),
        ],
    );
}

#[test]
fn a_function_without_a_guid_warns_only_if_it_is_a_rail() {
    for (cards, expected) in [("u d", "info"), ("d", "warn"), ("u", "")] {
        let host = cabled(cards);
        let last = format!("/sys/class/infiniband/mlx5_{}0", cards.len() / 2);
        host.file(&format!("{last}/node_guid"), "0000:0000:0000:0000\n");
        assert_eq!(grades(&host, "guid_missing"), expected, "{cards}");
    }
}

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

/// Gives both rails PFC on the priorities whose bits are in `pfc`, and with `by_dscp` mlx5's usual map.
fn set_pfc(host: &Host, pfc: u8, by_dscp: bool) {
    let map =
        (0..64).filter(|_| by_dscp).map(|dscp: u8| (dscp.to_string(), (1 << (dscp >> 3)).into()));
    let dcb = serde_json::json!({"pfc": pfc, "dscp": serde_json::Map::from_iter(map)});
    host.file(
        "/sys/rdma-health-dcb.json",
        &serde_json::json!({"eth0": dcb, "eth1": dcb}).to_string(),
    );
}

fn force_class(host: &Host, class: u8) {
    for card in 0..2 {
        host.file(&of_card(card, "tc/1/traffic_class"), &format!("Global tclass={class}\n"));
    }
}

#[test]
fn a_class_that_misses_the_priority_with_pfc_warns_if_the_host_sets_it() {
    // UCX's own class, 106, has priority 3.
    for (pfc, by_dscp, nccl, forced, expected) in [
        (0, true, "NCCL_IB_TC=160", None, ""),
        (0x08, true, "NCCL_IB_TC=106\nNCCL_IB_FIFO_TC=192", None, ""),
        (0x08, true, "NCCL_IB_TC=160", None, "warn"),
        (0x08, true, "NCCL_IB_TC=26", None, "warn"),
        (0x08, true, "NCCL_IB_TC=106\nNCCL_GIN_IB_TC=0", None, "warn"),
        (0x08, true, "NCCL_IB_TC=160\nNCCL_IB_DISABLE=1", None, ""),
        (0x08, true, "", None, "info"),
        (0x20, true, "NCCL_IB_TC=160", None, "info"),
        (0x08, true, "NCCL_IB_TC=160", Some(106), ""),
        (0x08, true, "NCCL_IB_TC=106", Some(160), "warn warn"),
        (0x08, false, "NCCL_IB_TC=106", None, "info info"),
        (0x08, false, "NCCL_IB_SL=3", None, "info"),
        (0x09, false, "NCCL_IB_SL=5", None, "warn"),
    ] {
        let host = gpu_node();
        set_pfc(&host, pfc, by_dscp);
        host.file(NCCL, nccl);
        forced.into_iter().for_each(|class| force_class(&host, class));
        assert_eq!(grades(&host, "class_not_lossless"), expected, "{pfc} {by_dscp} {nccl}");
    }
}

#[test]
fn a_job_is_told_the_class_that_is_lossless() {
    let host = gpu_node();
    set_pfc(&host, 0x08, true);
    assert_eq!(preflight(&host, &[]), "warn class_not_lossless");
    let told = String::from_utf8(host.look(&["preflight"]).stdout).unwrap();
    assert!(told.contains("NCCL_IB_TC=104"), "{told}");
    assert_eq!(preflight(&host, &[("NCCL_IB_TC", "104")]), "");
}

#[test]
fn a_bundle_keeps_the_flow_control_and_the_cards_without_a_device() {
    let host = gpu_node();
    set_pfc(&host, 0x20, true);
    function(&host, SPARE, ETHERNET, CONNECTX_7);
    host.file(&on_bus(GPU, "iommu_group/type"), "DMA\n");
    let live = host.report(&[]);
    assert_eq!(verdict(&live), "warn, warn card_without_device node, warn iommu_translates node");
    crate::bundle::replay(&host);
    let replay = host.report(&[]);
    assert_eq!((&replay["findings"], &replay["rails"]), (&live["findings"], &live["rails"]));
    assert_eq!(replay["rails"][0]["pfc"]["priorities"], serde_json::json!([5]));
}

#[test]
fn cluster_shows_the_host_whose_lossless_settings_differ() {
    let cases: [(&str, Change); 4] = [
        ("", |_| ()),
        ("PFC priorities", |host| set_pfc(host, 0, true)),
        ("lossless DSCP", |host| set_pfc(host, 0x08, false)),
        ("NCCL traffic class", |host| force_class(host, 106)),
    ];
    for (expected, change) in cases {
        let head = Host::new();
        for name in ["n1", "n2", "n3"] {
            let host = with_cards(2);
            host.file("/proc/sys/kernel/hostname", &format!("{name}\n"));
            set_pfc(&host, 0x08, true);
            if name == "n3" {
                change(&host);
            }
            head.write(&format!("reports/{name}.json"), &host.report(&[]).to_string());
        }
        let output = head.run(&["cluster", "--json", "reports/"]);
        let summary: Value = serde_json::from_slice(&output.stdout).unwrap();
        let groups = summary["groups"].as_array().unwrap().iter();
        let differences = groups.flat_map(|group| group["differences"].as_array().unwrap());
        let settings = Vec::from_iter(differences.map(|it| it["setting"].as_str().unwrap()));
        assert_eq!(settings.join(", "), expected);
    }
}

#[test]
fn queue_pairs_of_a_gpu_escape_a_forced_class() {
    let start = || {
        let host = gpu_node();
        force_class(&host, 106);
        host
    };
    assert_grades(
        "forced_class_escaped",
        start,
        &[
            ("unset", "info", |_| ()),
            ("the same DSCP", "", |host| host.file(NCCL, "NCCL_IB_TC=104\n")),
            ("their own setting", "", |host| host.file(NCCL, "NCCL_GIN_IB_TC=106\n")),
            ("overridden", "info", |host| host.file(NCCL, "NCCL_IB_TC=106\nNCCL_GIN_IB_TC=0\n")),
            ("lossless too", "", |host| set_pfc(host, 0x09, true)),
        ],
    );
}

#[test]
fn a_missing_rdma_ucm_warns_unless_the_kernel_will_load_it() {
    let start = || {
        let host = with_cards(1);
        host.file("/proc/misc", "235 autofs\n");
        host.file("/proc/sys/kernel/osrelease", "6.1.0-18-amd64\n");
        host
    };
    fn blacklist(host: &Host) {
        host.file("/etc/modprobe.d/cis.conf", "# CIS\nblacklist rdma_ucm\n");
    }
    assert_grades(
        "rdma_cm_missing",
        start,
        &[
            ("loaded", "", |host| host.file("/proc/misc", " 58 rdma_cm\n235 autofs\n")),
            ("on demand", "info", |_| ()),
            ("an old kernel", "warn", |host| host.file("/proc/sys/kernel/osrelease", "4.19.0\n")),
            ("locked", "warn", |host| host.file("/proc/sys/kernel/modules_disabled", "1\n")),
            ("containers", "warn", |host| {
                host.service(950, "dockerd", "unlimited", "docker.service", "")
            }),
            ("blacklisted", "warn", blacklist),
        ],
    );
    let host = start();
    blacklist(&host);
    assert_eq!(
        commands(&host.report(&[]), "rdma_cm_missing")[..2],
        ["sed -i --follow-symlinks '2s/^/#/' /etc/modprobe.d/cis.conf", "modprobe rdma_ucm"]
    );
}

#[test]
fn free_cma_beyond_its_total_is_memory_of_a_kexec_handover() {
    for (host, total, free, expected) in [
        (gpu_node(), 32_768, 9_751_000, "warn"),
        (gpu_node(), 32_768, 32_768, ""),
        (with_cards(1), 0, 9_751_000, "info"),
    ] {
        let memory = format!("MemTotal: 127000000 kB\nCmaTotal: {total} kB\nCmaFree: {free} kB\n");
        host.file("/proc/meminfo", &memory);
        assert_eq!(grades(&host, "memory_unpinnable"), expected, "{total} {free}");
    }
}

#[test]
fn yama_is_mentioned_only_under_efa() {
    for (driver, scope, expected) in [("efa", 1, "info"), ("efa", 0, ""), ("mlx5_core", 1, "")] {
        let host = cabled("u");
        fs::remove_file(host.path("root/sys/devices/0000:10:00.0/driver")).unwrap();
        host.link("/sys/devices/0000:10:00.0/driver", &format!("../../bus/pci/drivers/{driver}"));
        host.file("/proc/sys/kernel/yama/ptrace_scope", &format!("{scope}\n"));
        assert_eq!(grades(&host, "ptrace_restricted"), expected, "{driver} {scope}");
    }
}

#[test]
fn a_management_nic_that_ucx_would_take_is_mentioned() {
    const UCX: &str = "/etc/ucx/ucx.conf";
    let start = || {
        let host = with_cards(2);
        host.roce_card(9, "MT4127", 25);
        host
    };
    assert_eq!(
        commands(&start().report(&[]), "non_rail_selected"),
        ["printf '%s\\n' '' 'UCX_NET_DEVICES=mlx5_0:1,mlx5_1:1' >>/etc/ucx/ucx.conf"]
    );
    assert_grades(
        "non_rail_selected",
        start,
        &[
            ("unset", "info", |_| ()),
            ("left out", "", |host| host.file(UCX, "UCX_NET_DEVICES=mlx5_0:1,mlx5_1:1\n")),
            ("kept to TCP", "", |host| host.file(UCX, "UCX_TLS=tcp\n")),
            ("iWARP", "", |host| host.file(&of_card(9, "node_type"), "4: RNIC\n")),
            ("down", "", |host| host.file(&of_card(9, "ports/1/state"), "1: DOWN\n")),
        ],
    );
}

#[test]
fn rails_of_a_gpu_node_that_answer_arp_for_each_other_warn() {
    // The rails have 10.0.0.4 and 10.1.0.4.
    for (host, prefix_length, arp_ignore, arp_filter, expected) in [
        (gpu_node(), 8, 0, 0, "warn"),
        (with_cards(2), 8, 0, 0, "info"),
        (gpu_node(), 16, 0, 0, ""),
        (gpu_node(), 8, 1, 0, ""),
        (gpu_node(), 8, 0, 1, ""),
    ] {
        let mask = u32::MAX << (32 - prefix_length);
        let route = |card: u32| {
            let (network, mask) = (((0x0a00_0000 | card << 16) & mask).to_be(), mask.to_be());
            format!("eth{card}\t{network:08X}\t00000000\t0001\t0\t0\t0\t{mask:08X}\t0\t0\t0\n")
        };
        host.file("/proc/net/route", &format!("Iface\tDestination\n{}{}", route(0), route(1)));
        for name in ["all", "eth0", "eth1"] {
            let files = ["arp_ignore", "arp_filter", "arp_announce", "rp_filter"];
            for (file, value) in files.into_iter().zip([arp_ignore, arp_filter, 0, 2]) {
                host.file(&format!("/proc/sys/net/ipv4/conf/{name}/{file}"), &format!("{value}\n"));
            }
        }
        assert_eq!(grades(&host, "arp_ambiguous"), expected, "/{prefix_length} {arp_ignore}");
    }
}
