//! Cards that are missing or down.

use super::*;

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
