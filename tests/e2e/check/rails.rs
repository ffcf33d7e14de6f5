//! Rails on hardware that the test lab lacks, and the NCCL and UCX config files that refer to them.

use std::net::Ipv6Addr;
use std::process::Command;

use super::*;

const NCCL: &str = "/etc/nccl.conf";
const UCX: &str = "/etc/ucx/ucx.conf";

fn class(name: &str, file: &str) -> String {
    format!("/sys/class/infiniband/{name}/{file}")
}

/// Adds a RoCE card whose GIDs are the link-local ones and then `addresses`. `""` leaves a gap.
fn roce(host: &Host, number: u32, addresses: &[&str]) -> String {
    let (name, netdev) = (format!("mlx5_{number}"), format!("eth{number}"));
    host.file(&format!("/sys/class/net/{netdev}/mtu"), "9000\n");
    if !host.path(&format!("root{}", class(&name, "device"))).exists() {
        host.device(&name, &format!("0000:{number}1:00.0"), ACTIVE);
    }
    let write = |file: &str, text: &str| {
        host.file(&class(&name, &format!("ports/1/{file}")), &format!("{text}\n"))
    };
    write("link_layer", "Ethernet");
    let addresses = ["fe80::1"].iter().chain(addresses).chain(&[""; 3]);
    for (index, (address, kind)) in
        addresses.flat_map(|it| [(it, "IB/RoCE v1"), (it, "RoCE v2")]).enumerate()
    {
        let gid = address
            .parse()
            .or(format!("::ffff:{address}").parse())
            .unwrap_or(Ipv6Addr::UNSPECIFIED);
        write(&format!("gids/{index}"), &gid.segments().map(|it| format!("{it:04x}")).join(":"));
        write(&format!("gid_attrs/types/{index}"), kind);
        write(&format!("gid_attrs/ndevs/{index}"), &netdev);
    }
    name
}

/// A host with a GPU and three RoCE rails. The third rail has the addresses in `last`.
fn gpu_host(last: &[&str]) -> Host {
    let host = debian();
    host.file("/sys/module/nvidia/version", "580\n");
    for (number, addresses) in (0..).zip([&["10.0.0.4"], &["10.1.0.4"], last]) {
        roce(&host, number, addresses);
    }
    host
}

fn rails(report: &Value) -> String {
    let names = report["rails"].as_array().unwrap().iter().map(|it| it["device"].as_str().unwrap());
    Vec::from_iter(names).join(" ")
}

#[test]
fn each_wrong_setting_is_named_and_its_printed_fix_cures_it() {
    let (usual, moved, ipv6) =
        (&["10.2.0.4"][..], &["", "10.2.0.4"][..], &["2001:db8::4", "10.2.0.4"][..]);
    for (addresses, file, text, expected) in [
        (moved, NCCL, "NCCL_IB_GID_INDEX=3\nNCCL_IB_GID_INDEX=3", "fail gid_index_wrong"),
        (moved, UCX, "UCX_IB_GID_INDEX=7\r\nUCX_IB_GID_INDEX = 3\r\n", "fail gid_index_wrong"),
        (ipv6, UCX, "UCX_IB_GID_INDEX=3", "warn gid_index_wrong"),
        (usual, NCCL, "NCCL_IB_GID_INDEX=1", "warn gid_index_wrong"),
        (usual, NCCL, "export NCCL_IB_GID_INDEX=3", "warn setting_has_no_effect"),
        (usual, NCCL, "NCCL_IB_HCA=\"mlx5\"", "warn setting_misread"),
        (usual, NCCL, "NCCL_IB_HCA=mlx5_0,it's\\$(x)", "warn setting_misread"),
        (usual, NCCL, "# ours\rNCCL_IB_TC=106\r", "warn setting_has_no_effect"),
        (usual, UCX, "[ours]\rUCX_IB_GID_INDEX=3\r", "warn setting_has_no_effect"),
        (usual, NCCL, "NCCL_IB_TC=106 # lossless", "warn setting_misread"),
        (usual, NCCL, "NCCL_IB_GID_INDEX=auto", "warn setting_misread"),
        (usual, NCCL, "NCCL_IB_PKEY_VALUE=0x8001", "warn setting_misread"),
        (usual, NCCL, "NCCL_IB_HCA=ibp", "warn selected_device_missing"),
        (usual, NCCL, "NCCL_IB_HCA=^mlx5", "warn selected_device_missing"),
        (usual, NCCL, "NCCL_IB_DISABLE=1", "warn selected_device_missing"),
        (usual, NCCL, "NCCL_NET=Socket", "warn selected_device_missing"),
        (usual, NCCL, "NCCL_NET=\"IB\"", "warn setting_misread"),
        (usual, UCX, "UCX_NET_DEVICES=mlx5_0:1,mlx5_1:2,eth0", "warn selected_device_missing"),
        (usual, UCX, "UCX_NET_DEVICES=mlx5_0", "warn setting_misread"),
        (usual, UCX, "UCX_TLS=rc\n\tUCX_IB_GID_INDEX=3\n", "warn setting_misread"),
    ] {
        let host = gpu_host(addresses);
        host.file(file, text);
        let mut report = host.report(&[]);
        assert!(verdict(&report).contains(expected), "{text}: {}", verdict(&report));
        // The `$` case needs two fixes: once its line parses, it names a device that is missing.
        for _ in 0..1 + usize::from(text.contains('$')) {
            let script =
                commands(&report, report["findings"][0]["code"].as_str().unwrap()).join(" && ");
            let mut shell = Command::new("sh");
            shell.arg("-c").arg(script.replace("/etc/", "root/etc/")).current_dir(host.path(""));
            assert!(shell.status().unwrap().success(), "{script}");
            report = host.report(&[]);
        }
        assert_eq!(verdict(&report), "ok", "{text}");
    }
}

#[test]
fn nccls_file_harms_no_host_without_a_gpu() {
    let host = debian();
    roce(&host, 0, &["10.0.0.4"]);
    host.file(NCCL, "NCCL_IB_GID_INDEX=7\nNCCL_IB_HCA=mlx5_0,mlx5_9\n");
    let report = host.report(&[]);
    assert_eq!(verdict(&report), "ok");
    let choice = &report["rails"][0]["nccl"];
    assert_eq!((&choice["gid_index"], &choice["chain"][0]["line"]), (&7.into(), &1.into()));
}

#[test]
fn ucxs_list_is_read_by_its_version_on_infiniband_too() {
    for (version, is_misread) in [("1.13.1-1", true), ("1.21.0-1", false)] {
        let host = debian();
        host.file(UCX, "UCX_NET_DEVICES=^eth0\n");
        host.file("/var/lib/dpkg/status", &format!("Package: libucx0\nVersion: {version}\n"));
        let verdict = verdict(&host.report(&[]));
        assert_eq!(verdict.contains("warn setting_misread"), is_misread, "{version}: {verdict}");
    }
}

#[test]
fn a_rail_without_an_address_drains_only_where_the_others_show_that_it_needs_one() {
    for last in [&[][..], &["2001:db8::4"]] {
        let report = gpu_host(last).report(&[]);
        assert!(verdict(&report).starts_with("fail, fail roce_gid_missing node"), "{last:?}");
    }
    let flat = debian();
    roce(&flat, 0, &[]);
    assert_eq!(verdict(&flat.report(&[])), "warn, warn roce_gid_missing node");
}

#[test]
fn a_containers_address_is_none_of_the_hosts() {
    let host = gpu_host(&["192.0.2.9", "10.2.0.4"]);
    for index in [2, 3] {
        host.file(&class("mlx5_2", &format!("ports/1/gid_attrs/ndevs/{index}")), "net1\n");
    }
    let gids = host.report(&[])["rails"][2]["gids"].to_string();
    assert!(gids.contains("10.2.0.4") && !gids.contains("192.0.2.9"), "{gids}");
}

#[test]
fn the_configuration_overrules_the_libraries_and_they_the_hardware() {
    let host = gpu_host(&["10.2.0.4"]);
    assert_eq!(rails(&host.report(&[])), "mlx5_0 mlx5_1 mlx5_2");
    host.file(NCCL, "NCCL_IB_HCA=^mlx5_1\n");
    let report = host.report(&[]);
    assert_eq!(
        (&rails(&report)[..], &report["required_memlock"]),
        ("mlx5_0 mlx5_2", &(96 << 20).into())
    );
    assert_eq!(report["other_ports"][0]["why"], "left out by NCCL_IB_HCA");
    host.write("config.toml", "rails = ['mlx5_[12]:1']");
    assert_eq!(rails(&host.report(&[])), "mlx5_1 mlx5_2");
    host.write(
        "config.toml",
        "rails = ['mlx5_1']\n[[class]]\nname = 'a'\nhosts = 'n004'\nrails = ['mlx5_0', 'mlx5_7']",
    );
    let report = host.report(&[]);
    assert_eq!(
        (&rails(&report)[..], &verdict(&report)[..]),
        ("mlx5_0", "warn, warn rail_down node")
    );
}

#[test]
fn a_node_is_held_to_the_hardware_that_its_class_states() {
    let host = gpu_host(&["10.2.0.4"]);
    for (statement, expected) in [
        ("model = 'mt4129'\nmin_firmware = '28.39'\nmtu = 4096\nlink_layer = 'Ethernet'", "ok"),
        ("model = ['MT4123', 'MT4129']\nmin_firmware = '20.39.1002'", "ok"),
        ("model = 'MT4131'", "warn, warn class_mismatch"),
        ("min_firmware = '28.100.0'", "warn, warn class_mismatch"),
        ("mtu = 1024", "warn, warn class_mismatch"),
        ("link_layer = 'infiniband'", "fail, fail class_mismatch"),
    ] {
        host.write("config.toml", &format!("[[class]]\nname = 'a'\nhosts = 'n004'\n{statement}"));
        assert!(verdict(&host.report(&[])).starts_with(expected), "{statement}");
    }
}

#[test]
fn a_setting_of_rails_that_cannot_be_meant_is_refused_by_name() {
    let host = debian();
    for (text, named) in [
        ("rails = ['mlx5_0,mlx5_1']", "an item of its own"),
        ("rails = ['^mlx5_0']", "an item of its own"),
        ("rails = ['mlx5_0:x']", "an item of its own"),
        ("[[class]]\nname = 'a'\nhosts = 'n1'\nmtu = 9000", "9000 bytes give 4096"),
        ("[[class]]\nname = 'a'\nhosts = 'n1'\nlink_layer = 'roce'", "neither"),
        ("links.window = '18446744073709551615s 1000ms'", "is not a time"),
        ("[links]\nfail_flaps = 1000", "100 at most"),
        ("[links.warn_errors]\nrnr_nak_retry_err = 1", "not one of symbol_error"),
    ] {
        host.write("config.toml", text);
        let output = host.check(&[]);
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(64) && said.contains(named), "{text}: {said}");
    }
}

#[test]
fn devices_that_no_job_can_use_are_no_rails() {
    let host = debian();
    host.file("/sys/devices/0000:10:00.0/infiniband_verbs/uverbs0/ibdev", "mlx5_0\n");
    host.link(&class("smi0", "device"), "../../../devices/0000:10:00.0");
    host.file(&class("smi0", "ports/1/state"), "4: ACTIVE\n");
    host.file(&class("smi0", "ports/1/link_layer"), "InfiniBand\n");
    let subfunction = host.device("mlx5_1", "mlx5_core.sf.2", ACTIVE);
    host.file(&format!("{subfunction}/sfnum"), "88\n");
    host.device("mlx5_2", "0000:12:00.0", ACTIVE);
    host.file(&class("mlx5_2", "ports/1/link_layer"), "Ethernet\n");
    host.file(&class("mlx5_2", "ports/1/pkeys/0"), "0xffff\n");
    roce(&host, 3, &["10.0.0.4"]);
    host.link("/sys/class/net/eth3/master/device/driver", "../../bus/vmbus/drivers/hv_netvsc");
    let report = host.report(&[]);
    assert_eq!(rails(&report), "mlx5_0");
    for (device, why) in [
        ("smi0", "sub-device"),
        ("mlx5_1", "subfunction"),
        ("mlx5_2", "raw"),
        ("mlx5_3", "Hyper-V"),
    ] {
        let said = &named(&report["other_ports"], "device", device)["why"];
        assert!(said.as_str().unwrap().contains(why), "{device}: {said}");
    }
}

#[test]
fn omni_path_needs_its_device_node() {
    use std::os::unix::fs::PermissionsExt;
    let host = debian();
    let pci = host.device("hfi1_0", "0000:20:00.0", ACTIVE);
    std::fs::remove_file(host.path(&format!("root{pci}/driver"))).unwrap();
    host.link(&format!("{pci}/driver"), "../../bus/pci/drivers/hfi1");
    host.write("config.toml", "rails = ['hfi1_0']");
    host.file("/dev/null", "");
    assert_eq!(verdict(&host.report(&[])), "fail, fail device_node_missing node");
    host.file("/dev/hfi1_0", "");
    for (mode, expected) in [(0o600, "fail, fail device_node_closed node"), (0o666, "ok")] {
        std::fs::set_permissions(host.path("root/dev/hfi1_0"), PermissionsExt::from_mode(mode))
            .unwrap();
        assert_eq!(verdict(&host.report(&[])), expected);
    }
}

/// The root port, a switch's upstream port, and its downstream ports for the card and for the GPU.
const BRIDGES: [&str; 4] = [
    "0000:00:01.0",
    "0000:00:01.0/0000:01:00.0",
    "0000:00:01.0/0000:01:00.0/0000:02:00.0",
    "0000:00:01.0/0000:01:00.0/0000:02:01.0",
];

/// Reports on a card behind a PCIe switch, given each bridge's ACS bits and the uplink's width.
fn switched(acs: [u8; 4], uplink: u32, flags: &str) -> Value {
    let host = debian();
    host.file("/proc/cpuinfo", &format!("flags\t\t: fpu {flags}\n"));
    host.file("/proc/driver/nvidia/gpus/0000:04:00.0/information", "");
    let (card, gpu) =
        (format!("{}/0000:03:00.0", BRIDGES[2]), format!("{}/0000:04:00.0", BRIDGES[3]));
    host.device("mlx5_1", &card, ACTIVE);
    for (depth, path) in BRIDGES.into_iter().chain([&*card, &*gpu]).enumerate() {
        let write =
            |file: &str, text: &str| host.file(&format!("/sys/devices/{path}/{file}"), text);
        write("current_link_width", &if depth < 2 { uplink } else { 16 }.to_string());
        write("max_link_width", "16");
        write("current_link_speed", "32.0 GT/s PCIe");
        write("max_link_speed", "32.0 GT/s PCIe");
        let control = char::from(acs.get(depth).copied().unwrap_or(0));
        write("config", &format!("{}\r\0\x01\0\x7f\0{control}\0", "\0".repeat(256)));
        let address = path.rsplit('/').next().unwrap();
        host.link(&format!("/sys/bus/pci/devices/{address}"), &format!("../../../devices/{path}"));
    }
    host.report(&[])
}

#[test]
fn only_what_lies_between_a_card_and_its_gpu_or_processor_on_bare_metal_counts() {
    for (acs, uplink, flags, expected) in [
        ([0x1d, 0, 0, 0], 16, "", "ok"),
        ([0, 0, 0x01, 0x11], 16, "", "ok"),
        ([0, 0, 0x5d, 0x5d], 16, "", "ok"),
        ([0, 0, 0, 0x1d], 16, "", "warn, warn acs_redirect node"),
        ([0; 4], 8, "", "warn, warn pcie_link_degraded node"),
        ([0x1d; 4], 8, "hypervisor", "ok"),
    ] {
        assert_eq!(verdict(&switched(acs, uplink, flags)), expected, "{acs:x?} x{uplink} {flags}");
    }
    let fix = commands(&switched([0x1d; 4], 16, ""), "acs_redirect");
    assert_eq!(
        fix,
        ["00.0", "01.0"].map(|it| format!("setpci -s 0000:02:{it} ECAP_ACS+0x6.w=0000:000c"))
    );
}

#[test]
fn a_port_that_was_set_down_names_its_interface_and_the_command() {
    for (flags, commands) in [
        ("0x1002", serde_json::json!(["ip link set dev eth0 up"])),
        ("0x1003", serde_json::json!([])),
    ] {
        let host = Host::with_rails(1);
        host.file("/sys/class/infiniband/mlx5_0/ports/1/state", "1: DOWN\n");
        host.file("/sys/class/net/eth0/flags", &format!("{flags}\n"));
        let finding = host.report(&[])["findings"][0].take();
        let mentions_cable = finding["fix"]["summary"].as_str().unwrap().contains("cable");
        assert_eq!(
            (&finding["code"], mentions_cable),
            (&serde_json::json!("no_active_port"), flags == "0x1003")
        );
        assert_eq!(finding["fix"]["commands"], commands);
    }
}
