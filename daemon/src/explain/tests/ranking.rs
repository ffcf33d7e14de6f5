//! The order of the suspects, and the advice for each.

use itertools::Itertools;

use super::fabric::TIMEOUT;
use super::nccl_setup::log;
use super::{conclusion, matches, samples};
use crate::explain::messages::Cause::{self, *};

fn suspects(log: &str) -> Vec<Cause> {
    conclusion(log, vec![]).suspects.iter().map(|suspect| suspect.cause).collect()
}

#[test]
fn an_open_conclusion_has_at_most_three_suspects_with_a_command_each() {
    for (_, line) in samples() {
        let found = conclusion(line, vec![]).suspects;
        assert!(found.len() <= 3 && found.iter().map(|it| it.check).all_unique(), "{line}");
    }
}

#[test]
fn the_rest_of_the_log_moves_a_suspect() {
    assert_eq!(suspects(TIMEOUT), [Path, Link, Gid]);
    for (before, expected) in [
        (log(&["n1 NCCL_IB_GID_INDEX set by environment to 3."]), [Gid, Path, Link]),
        (
            log(&["n1 NET/IB : Using [0]mlx5_0:1/IB [RO]; OOB ib0:10.0.0.1<0>"]),
            [Path, Link, Application],
        ),
        (
            log(&["n1 NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/RoCE [RO]"]),
            [DeviceSelection, Path, Link],
        ),
        (TIMEOUT.replace("n1", "n3") + "\n", [Link, Application, Path]),
    ] {
        assert_eq!(suspects(&format!("{before}{TIMEOUT}")), expected, "{before}");
    }
    let from_one_port = format!("{TIMEOUT} hca mlx5_1\n");
    let to_two_peers = from_one_port.replace("10.0.0.2", "10.0.0.3") + &from_one_port;
    assert_eq!(suspects(&to_two_peers)[0], Link);
}

#[test]
fn a_job_on_one_host_does_not_hang_for_the_fabric() {
    let alone = log(&["n1 comm 0x2 rank 0 nRanks 8 nNodes 1 localRanks 8"]);
    let found = suspects(&(alone + "Watchdog caught collective operation timeout"));
    assert_eq!(found, [Application, Socket, Pcie]);
}

#[test]
fn efa_gets_no_advice_about_gids() {
    let on_efa = log(&["n1 NET/OFI Selected provider is efa, fabric is efa (found 32 nics)"]);
    for failure in [
        "NET/OFI Unable to insert remote address into address vector for device 1. RC: 0".into(),
        "NET/OFI Request 0x1 completed with error. RC: 103. Error: 4126 (Unresponsive receiver)"
            .into(),
        on_efa + "ibv_create_ah failed with error Invalid argument",
    ] {
        let found = matches(&failure).pop().unwrap();
        assert!(
            found.next.contains("security group") && !found.suspects.contains(&Gid),
            "{failure}"
        );
    }
    let stopped = "Error: 13 (Unresponsive remote (was previously responsive))";
    assert_eq!(suspects(stopped)[0], Application);
}

#[test]
fn a_message_brings_its_own_fix() {
    for (line, fix) in [
        ("WARN: GPU cannot map UAR of device mlx5_1. Skipping...", "PeerMappingOverride=1"),
        ("failed to create RDMA CM event channel: No such file or directory", "modprobe rdma_ucm"),
        ("Gloo connectFullMesh failed with no error", "GLOO_SOCKET_IFNAME"),
    ] {
        assert!(matches(line)[0].next.contains(fix), "{line}");
    }
}

#[test]
fn ucx_warns_only_if_tcp_is_all_that_it_has_between_hosts() {
    let chose = |lanes| matches(format!("[1.0] [n1:7:0] ucp_worker.c:1 UCX  INFO  {lanes}")).len();
    assert_eq!(chose("inter-node cfg#1 tag(tcp/eth0)"), 1);
    assert_eq!(chose("inter-node cfg#1 tag(tcp/eth0 rc_mlx5/mlx5_0:1)"), 0);
    assert_eq!(chose("intra-node cfg#1 tag(tcp/lo)"), 0);
}

#[test]
fn a_warning_ranks_the_error_that_comes_of_it() {
    let unusable =
        "UCX  WARN  network device 'mlx5_9:1' is not available, please use one or more of:";
    let failure = "UCX  ERROR no active messages transport to n2:9";
    assert_eq!(suspects(&format!("{unusable} 'lo'(tcp)\n{failure}")), [Access, Provider, Gid]);
    assert_eq!(suspects(&format!("{unusable} 'mlx5_0:1'(ib)\n{failure}"))[0], DeviceSelection);
    let closed =
        log(&["n1 NET/IB : No device found."]) + "NCCL WARN Call to ibv_open_device failed";
    assert_eq!(suspects(&closed)[0], Access);
}

#[test]
fn a_port_that_went_down_accounts_for_the_request_that_it_then_refused() {
    let log = "NCCL WARN NET/IB : rxe0:1 Got async error event: port error\n\
               NCCL WARN NET/IB: Got completion from peer 10.0.0.1<4000> with status=2 opcode=0";
    assert_eq!(conclusion(log, vec![]).cause, Link);
}
