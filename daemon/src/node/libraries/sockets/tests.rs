use rdma_health_probes::library_conf::{Flavour, parse_nccl};

use super::*;
use crate::node::libraries::Nccl;

/// Parses entries such as `eth0=10.0.0.1/24`. A `!` before one takes its carrier away.
pub fn addresses(text: &str) -> Vec<Address> {
    let address = |entry: &str| {
        let (name, network) = entry.split_once('=').unwrap();
        let network: IpNet = network.parse().unwrap();
        Address {
            interface: name.trim_start_matches('!').into(),
            ip: network.addr(),
            scope_id: if entry.contains("=fe80") { 2 } else { 0 },
            prefix_length: network.prefix_len(),
            is_running: !name.starts_with('!'),
        }
    };
    text.split_whitespace().map(address).collect()
}

fn choice(file: &str, host: &str, release: Release) -> String {
    let (lines, addresses) = (parse_nccl(file, "nccl.conf"), addresses(host));
    let conf = Nccl::new(&lines, Flavour::Nccl).conf;
    let root = conf.get(COMM_ID).map(|line| Root::parse(&line.value));
    let chosen = NcclSockets::new(conf, root, release).choose(&addresses);
    chosen.map_or("none".into(), |it| it.ip.to_string())
}

const HOST: &str = "lo=127.0.0.1/8 docker0=172.17.0.1/16 eth10=10.10.0.1/24 eth1=10.1.0.1/24 \
    eth2:1=10.2.0.1/24 lo=::1/128 eth10=fe80::1/64 eth1=fd00::1/64 eth3=fe80::3/64";

#[test]
fn nccl_takes_the_hosts_first_address_that_its_settings_allow() {
    for (file, expected) in [
        ("", "10.10.0.1"),
        ("NCCL_SOCKET_IFNAME=l", "10.10.0.1"),
        ("NCCL_SOCKET_IFNAME=eth1", "10.10.0.1"),
        ("NCCL_SOCKET_IFNAME==eth1", "10.1.0.1"),
        ("NCCL_SOCKET_IFNAME==eth1,eth10", "10.10.0.1"),
        ("NCCL_SOCKET_IFNAME=^docker", "127.0.0.1"),
        ("NCCL_SOCKET_IFNAME=^=lo,docker0,eth10", "10.1.0.1"),
        ("NCCL_SOCKET_IFNAME=^lo,docker,eth", "none"),
        ("NCCL_SOCKET_IFNAME=,,", "127.0.0.1"),
        ("NCCL_SOCKET_IFNAME=eth2:1", "10.2.0.1"),
        ("NCCL_SOCKET_IFNAME==eth2:1", "none"),
        ("NCCL_SOCKET_IFNAME=\"eth1\"", "none"),
        ("NCCL_SOCKET_IFNAME=eth3", "fe80::3"),
        ("NCCL_SOCKET_IFNAME=eth3\nNCCL_SOCKET_FAMILY=AF_INET", "none"),
        ("NCCL_SOCKET_IFNAME=lo\nNCCL_SOCKET_FAMILY=AF_INET6", "none"),
        ("NCCL_SOCKET_FAMILY=AF_INET6", "fe80::1"),
        ("NCCL_SOCKET_FAMILY=ipv6", "10.10.0.1"),
        ("NCCL_COMM_ID=10.1.0.9:5000", "10.1.0.1"),
        ("NCCL_COMM_ID=[fd00::9]:5000", "fd00::1"),
        ("NCCL_COMM_ID=[fe80::9%eth3]:5000", "fe80::3"),
        ("NCCL_COMM_ID=192.0.2.1:5000", "10.10.0.1"),
    ] {
        for release in [Release::Older, Release::Newer] {
            assert_eq!(choice(file, HOST, release), expected, "{file}");
        }
    }
}

#[test]
fn nccls_releases_differ_on_bridges_carriers_and_line_ends() {
    for (file, host, expected) in [
        ("", "eth0=10.0.0.1/8 ibp1=fe80::1/64", ["fe80::1"; 2]),
        ("", "lo=127.0.0.1/8 docker0=172.17.0.1/16", ["172.17.0.1"; 2]),
        ("", "lo=127.0.0.1/8 virbr0=192.168.122.1/24", ["192.168.122.1", "127.0.0.1"]),
        ("", "eth0=10.0.0.1/24 !ib0=10.1.0.1/24", ["10.1.0.1", "10.0.0.1"]),
        ("NCCL_SOCKET_IFNAME=eth0\r\n", "eth0=10.0.0.1/24", ["none", "10.0.0.1"]),
    ] {
        let chosen = [Release::Older, Release::Newer].map(|release| choice(file, host, release));
        assert_eq!(chosen, expected, "{host}");
    }
}

#[test]
fn a_root_is_an_address_a_name_or_malformed() {
    assert_eq!(Root::parse("n001:5000"), Root::Name("n001".into()));
    for value in ["", "n", ":5000", "[fd00::1:5000"] {
        assert_eq!(Root::parse(value), Root::Malformed, "{value}");
    }
}

#[test]
fn gloo_takes_whole_names_only() {
    let host = addresses(HOST);
    let ip = |name| gloo_choice(name, &host).map(|it| it.ip.to_string());
    let chosen = gloo_interfaces("eth1,eth,=eth1").map(ip).collect_vec();
    assert_eq!(chosen, [Some("10.1.0.1".into()), None, None]);
    assert_eq!(gloo_interfaces("e").count(), 0);
}
