//! Lossless RoCE.

use super::*;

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
