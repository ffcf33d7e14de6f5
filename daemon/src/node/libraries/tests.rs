use rdma_health_probes::library_conf::{parse_nccl, parse_ucx};

use super::*;
use crate::report::rail::{PKey, Transport};

const LINK_LOCAL: &str = "fe80::1";
const IPV4: &str = "::ffff:10.0.0.4";
const VLAN: &str = "::ffff:10.9.0.4";
const IPV6: &str = "2001:db8::4";

fn files(text: &str) -> LibraryFiles {
    LibraryFiles {
        nccl: parse_nccl(text, "nccl.conf"),
        ucx: parse_ucx(text, "ucx.conf"),
        ..LibraryFiles::default()
    }
}

/// Each address gets a RoCE v1 GID and then a v2 GID, as on mlx5. "" leaves both indexes empty.
fn roce(addresses: &[&str]) -> Rail {
    let entries = addresses.iter().flat_map(|address| [(address, 1), (address, 2)]).zip(0..);
    let gid = |((address, version), index): ((&&str, u8), u32)| {
        let address = address.parse().ok()?;
        Some(Gid { index, address, roce_version: Some(version), netdev: None, prefix_length: None })
    };
    let gids = Some(entries.filter_map(gid).collect());
    Rail { transport: Transport::Roce, active: true, gids, mtu: Some(4096), ..Rail::default() }
}

/// What NCCL and UCX choose when both their files hold the same text.
fn choices(rail: &Rail, text: &str) -> [Choice; 2] {
    let files = files(text);
    let Libraries { nccl, ucx } = Libraries::new(&files);
    [nccl.choose(rail).unwrap(), ucx.choose(rail, None, None).unwrap()]
}

#[test]
fn each_library_finds_its_gid_by_its_own_rule() {
    let two_networks = &[LINK_LOCAL, IPV4, VLAN][..];
    for (addresses, text, expected) in [
        (&[LINK_LOCAL, IPV4][..], "", [Some(3), Some(3)]),
        (&[LINK_LOCAL, "", IPV4], "", [Some(5), Some(5)]),
        (&[LINK_LOCAL, IPV6, IPV4], "", [Some(5), Some(5)]),
        (&[LINK_LOCAL], "", [Some(0), Some(1)]),
        (&[LINK_LOCAL, IPV6], "", [Some(0), Some(3)]),
        (&[LINK_LOCAL, IPV4, IPV6], "NCCL_IB_ADDR_FAMILY=AF_INET6", [Some(5), Some(3)]),
        (two_networks, "NCCL_IB_ROCE_VERSION_NUM=1", [Some(2), Some(3)]),
        (two_networks, "NCCL_IB_ADDR_RANGE=10.9.0.0/16", [Some(5), Some(3)]),
        (two_networks, "NCCL_IB_ADDR_RANGE=10.9.0.0", [Some(3), Some(3)]),
        (two_networks, "UCX_IB_ROCE_SUBNETS=^10.0.0.0/16", [Some(3), Some(5)]),
        (two_networks, "UCX_IB_ROCE_SUBNETS=192.0.2.0/24", [Some(3), None]),
        (two_networks, "NCCL_IB_GID_INDEX=010\nUCX_IB_GID_INDEX=010", [Some(10), Some(10)]),
        (two_networks, "NCCL_IB_GID_INDEX=\"5\"\nUCX_IB_GID_INDEX=\"5\"", [Some(3), None]),
        (two_networks, "NCCL_IB_GID_INDEX=5 # storage", [Some(3), Some(3)]),
        (two_networks, "NCCL_IB_GID_INDEX= +5", [Some(5), Some(3)]),
        (two_networks, "NCCL_IB_GID_INDEX = 5\nUCX_IB_GID_INDEX = 5 ; why", [Some(3), Some(5)]),
        (two_networks, "NCCL_IB_GID_INDEX=\nUCX_IB_GID_INDEX=AUTO", [Some(3), Some(3)]),
        (two_networks, "NCCL_IB_GID_INDEX=5\nNCCL_IB_GID_INDEX=2", [Some(5), Some(3)]),
        (two_networks, "UCX_IB_GID_INDEX=5\nUCX_IB_GID_INDEX=2", [Some(3), Some(2)]),
        (two_networks, "[a]\nCPU model=Grace\nUCX_IB_GID_INDEX=5", [Some(3), None]),
        (two_networks, "[a]\nCPU model=Grace\n[b]\nUCX_IB_GID_INDEX=5", [Some(3), Some(5)]),
    ] {
        assert_eq!(choices(&roce(addresses), text).map(|it| it.gid_index), expected, "{text}");
    }
}

#[test]
fn nccl_takes_a_pkey_by_its_index_and_ucx_by_its_value() {
    let keys =
        [0x7fff, 0x8123, 0x0456].into_iter().zip(0..).map(|(key, index)| PKey { index, key });
    let rail =
        Rail { transport: Transport::Infiniband, pkeys: Some(keys.collect()), ..Rail::default() };
    for (text, expected) in [
        ("", [Some(0x7fff), Some(0x8123)]),
        ("NCCL_IB_PKEY=1\nUCX_IB_PKEY=0x456", [Some(0x8123), Some(0x0456)]),
        ("NCCL_IB_PKEY=33059\nUCX_IB_PKEY=0x8123", [None, None]),
        ("NCCL_IB_PKEY=0x8123", [Some(0x7fff), Some(0x8123)]),
        ("NCCL_IB_PKEY=1\nNCCL_IB_PKEY_VALUE=0x8456", [Some(0x0456), Some(0x8123)]),
        ("NCCL_IB_PKEY=1\nNCCL_IB_PKEY_VALUE=-1", [Some(0x8123), Some(0x8123)]),
        ("NCCL_IB_PKEY_VALUE=1", [None, Some(0x8123)]),
        ("UCX_IB_PKEY=1", [Some(0x7fff), None]),
    ] {
        assert_eq!(choices(&rail, text).map(|it| it.pkey.map(|it| it.key)), expected, "{text}");
    }
}

#[test]
fn the_mtu_and_the_traffic_class_follow_the_settings_and_the_port() {
    let rail = roce(&[LINK_LOCAL, IPV4]);
    let of = |text| choices(&rail, text).map(|it| (it.mtu.unwrap(), it.traffic_class.unwrap()));
    assert_eq!(of(""), [(4096, 0), (4096, 106)]);
    assert_eq!(
        of("NCCL_IB_TC=160\nUCX_IB_PATH_MTU=1024\nUCX_IB_GID_INDEX=2"),
        [(4096, 160), (1024, 0)]
    );
    let on_connectx_3 = Ucx::new(&[], None).choose(&rail, Some("MT4103"), Some(96)).unwrap();
    assert_eq!((on_connectx_3.mtu, on_connectx_3.traffic_class), (Some(2048), Some(96)));
}

#[test]
fn a_list_selects_by_prefix_for_nccl_and_by_whole_names_for_ucx() {
    let ports = [("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1), ("mlx5_2", 1)];
    for (list, expected) in [
        ("mlx5_1", ["yyy-", "yy--"]),
        ("=mlx5_1", ["yy--", "----"]),
        ("mlx5_1:1,mlx5_2:1", ["y-yy", "y--y"]),
        ("mlx5_1:1, mlx5_2:1", ["y-y-", "y---"]),
        ("^mlx5_1:2", ["y-yy", "y-yy"]),
        ("^=mlx5_1", ["--yy", "yyyy"]),
        ("mlx5_[1-2]:1", ["----", "y--y"]),
        ("mlx5_2:1:0:3", ["---y", "----"]),
        ("all", ["----", "yyyy"]),
    ] {
        let files = files(&format!("NCCL_IB_HCA={list}\nUCX_NET_DEVICES={list}\n"));
        let Libraries { nccl, ucx } = Libraries::new(&files);
        let taken = |takes: &dyn Fn(&str, u32) -> bool| {
            String::from_iter(ports.map(|(name, port)| if takes(name, port) { 'y' } else { '-' }))
        };
        let both = [
            taken(&|name, port| nccl.takes(name, port)),
            taken(&|name, port| ucx.takes(name, port)),
        ];
        assert_eq!(both, expected, "{list}");
    }
}

#[test]
fn an_older_ucx_knows_only_plain_lists() {
    use rdma_health_probes::packages::Version;
    for (list, minor, expected) in [
        ("mlx5_0:1,eth0", Some(13), (true, None)),
        ("^mlx5_1:1", Some(20), (false, Some(true))),
        ("^mlx5_1:1", Some(21), (true, None)),
        ("^mlx5_1:1", None, (true, Some(false))),
        ("mlx5_0", Some(18), (false, Some(true))),
    ] {
        let lines = parse_ucx(&format!("UCX_NET_DEVICES={list}"), "ucx.conf");
        let ucx = Ucx::new(&lines, minor.map(|minor| Version(1, minor, 0)));
        let is_sure = ucx.too_new(|name| name.starts_with("mlx5")).map(|it| it.1);
        assert_eq!((ucx.takes("mlx5_0", 1), is_sure), expected, "{list} {minor:?}");
    }
}

#[test]
fn a_line_that_is_not_read_as_meant_is_named_with_the_one_that_would_be() {
    let long = format!("UCX_NET_DEVICES={}", "mlx5_0:1,".repeat(30));
    for (text, expected) in [
        ("export NCCL_IB_HCA=mlx5", Some("NCCL_IB_HCA=mlx5")),
        ("NCCL_IB_GID_INDEX = 3", Some("NCCL_IB_GID_INDEX=3")),
        ("\tNCCL_IB_GID_INDEX=3", Some("NCCL_IB_GID_INDEX=3")),
        ("\u{feff}NCCL_IB_GID_INDEX=3", Some("NCCL_IB_GID_INDEX=3")),
        ("nccl_ib_tc=106", Some("NCCL_IB_TC=106")),
        ("NCCL_IB_GID_INDEX='3'", Some("NCCL_IB_GID_INDEX=3")),
        ("NCCL_IB_HCA=mlx5_0, mlx5_1 # rails", Some("NCCL_IB_HCA=mlx5_0,mlx5_1")),
        ("NCCL_IB_TC=1\nNCCL_IB_TC=2", Some("")),
        ("UCX_NET_DEVICES=mlx5_0:1 # rails", Some("UCX_NET_DEVICES=mlx5_0:1")),
        ("UCX_TLS=rc\n  UCX_IB_GID_INDEX=3", Some("UCX_IB_GID_INDEX=3")),
        ("UCX_IB_PATH_MTU=9000", Some("")),
        ("UCX_IB_PKEY=0x8001", Some("")),
        (&long, Some("")),
        ("NCCL_IB_TC=106 # lossless", Some("NCCL_IB_TC=106")),
        ("NCCL_IB_FIFO_TC=0x68", Some("NCCL_IB_FIFO_TC=104")),
        ("NCCL_IB_GID_INDEX=auto", Some("NCCL_IB_GID_INDEX=-1")),
        ("NCCL_IB_GID_INDEX=010", Some("NCCL_IB_GID_INDEX=10")),
        ("NCCL_IB_QPS_PER_CONNECTION=0", Some("NCCL_IB_QPS_PER_CONNECTION=1")),
        ("NCCL_IB_SL=16", Some("")),
        ("NCCL_IB_TC=auto\nNCCL_IB_SL=0 # default\nNCCL_IB_GID_INDEX=-2", None),
        ("NCCL_IB_RETRY_CNT=13\nNCCL_IB_TIMEOUT=22 # long", None),
        ("NCCL_IB_GID_INDEX=3\r\n  # NCCL_IB_TC=1\nNCCL_IB_GID_INDEX=3", None),
        ("NCCL_IB_HCA=mlx5_0:1 # rails ", None),
        ("\u{feff}; ours\r\n\tUCX_IB_PKEY : 0x7FFF ; all\r\n", None),
    ] {
        let files = files(text);
        let Libraries { nccl, ucx } = Libraries::new(&files);
        let mistakes =
            if text.to_uppercase().contains("NCCL") { nccl.mistakes() } else { ucx.mistakes() };
        let cures =
            Vec::from_iter(mistakes.iter().map(|it| it.correction.as_deref().unwrap_or_default()));
        assert_eq!(cures, Vec::from_iter(expected), "{text}");
    }
}

#[test]
fn the_gid_that_ucx_takes_depends_on_its_version() {
    use rdma_health_probes::packages::Version;

    let gid = |(address, index): (&str, u32)| Gid {
        index,
        address: address.parse().unwrap(),
        roce_version: Some(2),
        netdev: None,
        prefix_length: None,
    };
    let gids = ["fe80::1", "2001:db8::1", "fd00::1"].into_iter().zip(0..).map(gid).collect();
    let rail = Rail { transport: Transport::Roce, gids: Some(gids), ..Rail::default() };
    for (conf, expected) in [("", [0, 0, 0, 1]), ("UCX_IB_ROCE_SUBNETS=fd00::/8", [0, 2, 2, 2])] {
        let lines = parse_ucx(conf, "ucx.conf");
        let taken = |minor| {
            Ucx::new(&lines, Some(Version(1, minor, 0)))
                .choose(&rail, None, None)
                .unwrap()
                .gid_index
        };
        assert_eq!([17, 18, 20, 21].map(taken), expected.map(Some), "{conf}");
    }
}
