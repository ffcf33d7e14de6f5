//! Faults of the fabric, from the log alone.

use super::{conclusion, matches, samples, verdicts};
use crate::explain::advice::{self, Fabric};
use crate::explain::known;
use crate::explain::messages::{Cause, Form, Level, Step};

pub const TIMEOUT: &str = "n1:7:9 [0] net_ib.cc:1 NCCL WARN NET/IB : Got completion from peer \
                           10.0.0.2<4000> with error 12, opcode 0, len 0, vendor err 129";
const FLUSH: &str = "n3:7:9 [0] net_ib.cc:1 NCCL WARN NET/IB : Got completion from peer \
                     10.0.0.1<4000> with error 5, opcode 0, len 0, vendor err 249";

#[test]
fn no_phrase_is_hidden_by_another() {
    for known in known::ALL.iter().filter(|known| known.form == Form::Phrase) {
        // A death is shown only if something follows from it.
        let sequel = if known.step == Step::Run { TIMEOUT } else { "No IB devices found" };
        let with =
            if known.with.ends_with('\n') { known.with.into() } else { format!("{}.", known.with) };
        let log = format!("{} {with}\n{sequel}", known.needle);
        let found = &matches(&log)[0];
        assert_eq!((found.line, found.stack, found.step), (1, known.stack, known.step), "{log}");
    }
}

#[test]
fn a_status_means_the_same_by_number_by_name_and_in_words() {
    // In the order of enum ibv_wc_status, from 1.
    let statuses = "LOC_LEN_ERR local length error,LOC_QP_OP_ERR local QP operation error,\
        LOC_EEC_OP_ERR local EE context operation error,LOC_PROT_ERR local protection error,\
        WR_FLUSH_ERR Work Request Flushed Error,MW_BIND_ERR memory management operation error,\
        BAD_RESP_ERR bad response error,LOC_ACCESS_ERR local access error,\
        REM_INV_REQ_ERR remote invalid request error,REM_ACCESS_ERR remote access error,\
        REM_OP_ERR remote operation error,RETRY_EXC_ERR transport retry counter exceeded,\
        RNR_RETRY_EXC_ERR RNR retry counter exceeded,LOC_RDD_VIOL_ERR local RDD violation error,\
        REM_INV_RD_REQ_ERR remote invalid RD request,REM_ABORT_ERR aborted error,\
        INV_EECN_ERR invalid EE context number,INV_EEC_STATE_ERR invalid EE context state,\
        FATAL_ERR fatal error,RESP_TIMEOUT_ERR response timeout error,GENERAL_ERR general error,\
        TM_ERR TM error,TM_RNDV_INCOMPLETE TM software rendezvous";
    for (number, status) in (1..).zip(statuses.split(',')) {
        let (name, words) = status.split_once(' ').unwrap();
        let meanings = [
            format!("cq completion failed status {number}"),
            format!("NCCL WARN NET/IB: Got completion with status=IBV_WC_{name} opcode=0"),
            format!("Worker: Process failed for slice (opcode: 1): {words}"),
        ]
        .map(|line| matches(line).pop().map(|found| (found.cause, found.proves)));
        assert!(meanings.iter().all(|it| it == &meanings[0]), "{status}: {meanings:?}");
        let claimed = if [12, 20].contains(&number) { Cause::Network } else { Cause::Undetermined };
        assert_eq!(meanings[0].as_ref().map(|(cause, _)| *cause), Some(claimed), "{status}");
    }
}

#[test]
fn what_healthy_jobs_say_of_the_fabric_is_no_failure() {
    for line in [
        "n1:7:9 [0] NCCL WARN NET/IB : mlx5_0:1 Got non-fatal async event: port active(9)",
        "n1:7:9 [0] NCCL WARN NET/IB : Got async event : client reregistration",
        "n1:7:9 [0] NCCL INFO Call to ibv_modify_qp failed with 110 Connection timed out, retrying",
        "n1:7:9 [0] NCCL TRACE Got completion from peer 10.0.0.2<4000> with status=0 opcode=1",
        "Got completion from peer 10.0.0.2<4000> with status=IBV_WC_SUCCESS(0)",
        "[1.0] [n1:7:0] ib_device.c:1 UCX  DIAG  invalid gid[3] on mlx5_11:1",
        "[1.0] [n1:7:0] ucp_ep.c:1 UCX  DEBUG ep 0x1: error Endpoint timeout",
        "I0131 10:00:00.000001    77 topology.cpp:1] No RDMA devices found",
        "W0131 10:00:00.000001    77 rdma_context.cpp:1] Device mlx5_4 port not active",
        "  local address:  LID 0x0011, QPN 0x000019, PSN 0x3a0b1c, GID ::",
        "cma_event type RDMA_CM_EVENT_ESTABLISHED cma_id 0x55 (parent)",
        "if (wc.status == IBV_WC_WR_FLUSH_ERR) continue;",
        "libibverbs: Warning: no userspace device-specific driver found for uverbs4\n\
         1000 iters in 0.01 seconds = 9.10 usec/iter",
    ] {
        assert_eq!(verdicts(line), [""; 0], "{line}");
    }
}

#[test]
fn a_missing_provider_is_blamed_if_any_rank_found_no_device() {
    let log = "libibverbs: Warning: no userspace device-specific driver found for uverbs0\n\
               n1:7:9 [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/IB\n";
    let with = |line| conclusion(&format!("{log}{line}"), vec![]).cause;
    assert_eq!(with("n2:7:9 [0] NCCL INFO NET/IB : No device found."), Cause::Provider);
    assert_eq!(with("ibv_reg_mr failed: Invalid argument"), Cause::Undetermined);
}

#[test]
fn what_follows_a_failure_never_outvotes_it_in_any_order() {
    let followers = [TIMEOUT, FLUSH, "NIXL_ERR_BACKEND", " Completion with error at client"];
    let followers = followers.map(|line| format!("{line}\n").repeat(3)).concat();
    for (root, cause, certain) in [
        ("ibv_reg_mr() failed, errno=11", Cause::DeviceCapacity, true),
        ("n2:7:9 NCCL WARN NET/IB : Got async event : port error", Cause::Link, false),
        ("cq completion failed status 4", Cause::Undetermined, false),
        ("the libfabric EFA provider is operating in", Cause::Undetermined, false),
        ("rdma_context.cpp:1] Device mlx5_4 port not active", Cause::Network, false),
    ] {
        for log in [format!("{root}\n{followers}"), format!("{followers}{root}")] {
            let found = conclusion(&log, vec![]);
            assert_eq!((found.cause, found.certain), (cause, certain), "{log}");
        }
    }
    assert_eq!(conclusion(&format!("{FLUSH}\n{TIMEOUT}"), vec![]).cause, Cause::Network);
}

#[test]
fn an_empty_gid_accounts_for_a_queue_that_does_not_connect() {
    let failure = "Failed to modify QP to RTR";
    let with = |address| conclusion(&format!("{address}\n{failure}"), vec![]).cause;
    assert_eq!(with("  local address:  LID 0x0000, QPN 0x19, PSN 0x1, GID ::"), Cause::Gid);
    let set = "  local address:  LID 0x0000, QPN 0x19, PSN 0x1, GID ::ffff:10.0.0.1";
    assert_eq!(with(set), Cause::Undetermined);
}

#[test]
fn nothing_but_a_host_is_taken_for_one() {
    for prefix in [
        "12.5s: ",
        "300ms: ",
        "1h02m: ",
        "20260131T100000Z: ",
        "0x7f00: ",
        "Rank3: ",
        "task12: ",
        "python3.11: ",
        "eth0: ",
        "ibp24s0: ",
        "[cuda:0] ",
        "[GPU:3] ",
        "[default0]:",
        "ERROR:12:",
        "connecting to master:29500 ",
        "main.rs:12:5 ",
        "NCCL WARN NET/IB : rail4:1:2 ",
    ] {
        assert_eq!(
            matches(format!("{prefix}Couldn't allocate MR"))[0].folded_hosts(),
            "",
            "{prefix}"
        );
    }
}

#[test]
fn a_renamed_device_is_known_by_its_place_in_the_message() {
    for (line, device) in [
        ("NCCL WARN NET/IB : rail4:1 Got async event : port error", "rail4"),
        ("Got completion from peer n2<1> with status=12 opcode=0 hca gpu0nic", "gpu0nic"),
        (
            "Process failed for slice (local_nic: x1, peer_nic: n2:1@mlx5_4): remote access error",
            "x1",
        ),
        ("Transport retry count exceeded on rocep33s0f1:1/RoCE", "rocep33s0f1"),
    ] {
        assert_eq!(Vec::from_iter(&matches(line)[0].devices), [device], "{line}");
    }
}

/// `check` sees the limits that launchers give. It cannot see a path, a peer, a job's own settings
/// or the past.
#[test]
fn advice_never_rests_on_a_command_that_would_say_ok() {
    let sees_more = ["--since TIME", "ib_write_bw", "rping", "he job", "dmesg", "node"];
    for &cause in &[Cause::Gid, Cause::Mtu, Cause::Pkey, Cause::Link, Cause::Path, Cause::Pcie] {
        let next = advice::next_step(&[cause], Fabric::Verbs, false);
        assert!(!next.contains("check") && sees_more.iter().any(|it| next.contains(it)), "{next}");
    }
    let phrases = known::ALL.iter().map(|it| format!("{} {} failed", it.needle, it.with));
    let lines = phrases.chain(samples().into_iter().map(|(_, line)| line.into()));
    for mut found in lines.flat_map(matches).filter(|found| found.level != Level::Context) {
        let unchecked = found.next;
        found.advise(None, true);
        let once_checked = found.next;
        assert!(unchecked.starts_with(once_checked), "{unchecked}");
        assert!(sees_more.iter().any(|it| once_checked.contains(it)), "{once_checked}");
        let mut commands = once_checked.split("`rdma-health ").skip(1);
        assert!(commands.all(|it| it.split('`').next().unwrap().contains("--since")));
        let is_limit = [Cause::Memlock, Cause::Nofile].contains(&found.suspects[0]);
        assert!(is_limit || unchecked == once_checked, "{unchecked}");
    }
}
