//! Faults that show only in what NCCL says it chose.

use itertools::Itertools;

use super::{conclusion, verdicts};
use crate::explain::messages::Cause;
use crate::explain::scan;

/// Each line is `HOST MESSAGE`.
pub fn log(lines: &[&str]) -> String {
    let in_full = |line: &&str| line.replacen(' ', ":7:9 [0] NCCL INFO ", 1) + "\n";
    lines.iter().map(in_full).collect()
}

const TWO_NODES: &str = "n1 comm 0x1 rank 0 nRanks 16 nNodes 2 localRanks 8 localRank 0 MNNVL 0";
const ONE_NODE: &str = "n1 comm 0x2 rank 0 nRanks 8 nNodes 1 localRanks 8 localRank 0 MNNVL 0";
const NO_DEVICE: &str = "n1 NET/IB : No device found.";
const TCP: &str = "n1 Using network Socket";

#[test]
fn healthy_jobs_get_nothing() {
    for lines in [
        &[NO_DEVICE, TCP, ONE_NODE, "n1 Bootstrap: Using lo:127.0.0.1<0>"][..],
        &[NO_DEVICE, TCP, "n1 comm 0x1 rank 0 nranks 1 cudaDev 0 busId 1 - Init COMPLETE"],
        &[NO_DEVICE, "n1 Using network Libfabric", TWO_NODES],
        &[ONE_NODE, "n1 NET/IB : GPU Direct RDMA Disabled for HCA 0 'mlx5_0'"],
        &["n1 NET/IB : GPU Direct RDMA Disabled for GPU 3b000 / HCA 0 (distance 7 > 4)"],
        &["n1 Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/0"],
        &[
            "n1 Channel 00/0 : 8[0] -> 0[0] [receive] via NET/IB/0",
            "n1 Channel 01/0 : 9[1] -> 1[1] [receive] via NET/IB/1/GDRDMA",
        ],
        &["n1 Bootstrap : Using eth0:10.0.0.1<0>", "n2 Bootstrap: Using eno1:10.0.0.2<0>"],
        &["n1 NET/Plugin: Could not find: libnccl-net.so", "n2 NET/Plugin : No plugin found"],
        &["n1 RAS declaring peer 10.0.0.2<4000> as DEAD; rasDeadPeersHash 0x1"],
    ] {
        assert_eq!(verdicts(log(lines)), [""; 0], "{lines:?}");
    }
}

#[test]
fn the_header_of_nccl_tests_shows_whether_a_device_was_needed() {
    let on = |hosts: [&str; 2]| {
        let ranks =
            hosts.map(|host| format!("#   Rank  0 Pid  7 on   {host} device  0 [0x0e] GPU\n"));
        verdicts(ranks.concat() + &log(&[NO_DEVICE])).len()
    };
    assert_eq!((on(["n1", "n1"]), on(["n1", "n2"])), (0, 1));
}

#[test]
fn each_fault_is_found_on_its_hosts() {
    for (lines, expected) in [
        (&[TCP, ONE_NODE, TWO_NODES][..], "list undetermined n1"),
        (
            &["n1 NCCL_IB_DISABLE set by environment to 1.", TCP, TWO_NODES],
            "list device_selection n1",
        ),
        (&["n2 Using network IB", TCP], "list undetermined n1"),
        (
            &["n1 Using network IBext_v8", "n2 Using network IB", "n3 Using network IBext_v8"],
            "init provider n2",
        ),
        (
            &[
                "n1 Plugin Path : /opt/libnccl-net.so",
                "n2 NET/Plugin: Could not find: libnccl-net.so",
            ],
            "init provider n2",
        ),
        (
            &[
                "n1 Channel 00/0 : 8[0] -> 0[0] [receive] via NET/IB/0/GDRDMA",
                "n2 Channel 00/0 : 0[0] -> 8[0] [receive] via NET/IB/0",
            ],
            "init undetermined n2",
        ),
        (
            &[
                "n1 Bootstrap: Using docker0:172.17.0.1<0>",
                "n2 Bootstrap: Using docker0:172.17.0.1<0>",
            ],
            "socket socket n[1-2]",
        ),
        (
            &["n1 Bootstrap: Using eth0:10.0.0.1<0>", "n2 Bootstrap: Using lo:127.0.0.1<0>"],
            "socket socket n2",
        ),
    ] {
        assert_eq!(verdicts(log(lines)), [format!("nccl {expected}")], "{lines:?}");
    }
}

#[test]
fn a_hang_is_put_down_to_plugins_that_differ_and_not_to_a_slowdown() {
    let hang = "Watchdog caught collective operation timeout";
    let with = |lines| conclusion(&(log(lines) + hang), vec![]);
    let differing = with(&["n1 Using network IBext_v8", "n2 Using network IB"]);
    assert_eq!((differing.cause, differing.certain), (Cause::Provider, false));
    let slow = with(&["n1 NET/IB : GPU Direct RDMA Disabled for HCA 0 'mlx5_0'"]);
    assert_eq!(slow.suspects[0].cause, Cause::Application);
}

#[test]
fn hosts_that_chose_alike_are_grouped() {
    let lines = ["n3 Using network Socket", "n1 Using network IB", "n2 Using network IB"];
    let labelled = log(&lines).lines().map(|line| format!(" 7: [rank7]:{line}")).join("\n");
    let groups = scan(labelled.as_bytes(), false).unwrap().nccl;
    let seen: Vec<_> = groups.iter().map(|it| (it.hosts.folded(), it.network.as_deref())).collect();
    assert_eq!(seen, [("n[1-2]".into(), Some("IB")), ("n3".into(), Some("Socket"))]);
}
