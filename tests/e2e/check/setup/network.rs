//! The interfaces and devices that the libraries take.

use super::*;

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

#[test]
fn nccls_file_must_name_an_interface_that_exists() {
    let with_list = |host: Host, list: &str| {
        host.file("/sys/class/net/lo/mtu", "65536\n");
        host.file("/sys/class/net/bonding_masters", "\n");
        host.file(NCCL, &format!("NCCL_SOCKET_IFNAME={list}\n"));
        grades(&host, "socket_interface_missing")
    };
    for list in ["eth", "=eth1", "bond0,eth0", "eth0:1", "^lo,docker", "^=eth", "x", ""] {
        assert_eq!(with_list(gpu_node(), list), "", "{list}");
    }
    for list in ["bond", "=eth", "ETH0", "ens5,ib0", "^lo,eth", "\"eth0\""] {
        assert_eq!(with_list(gpu_node(), list), "warn", "{list}");
    }
    assert_eq!(with_list(with_cards(2), "bond0"), "info");

    let host = gpu_node();
    host.file("/sys/class/net/ib0/flags", "0x1002\n");
    assert_eq!(with_list(host, "ib0"), "warn");

    let saved_in_part = gpu_node();
    saved_in_part.file(NCCL, "NCCL_SOCKET_IFNAME=bond0\n");
    assert_eq!(grades(&saved_in_part, "socket_interface_missing"), "");
}

#[test]
fn a_carriage_return_after_the_interface_is_mentioned() {
    let host = gpu_node();
    host.file(NCCL, "NCCL_SOCKET_IFNAME=eth0\r\n");
    assert_eq!(grades(&host, "setting_misread"), "info");
}
