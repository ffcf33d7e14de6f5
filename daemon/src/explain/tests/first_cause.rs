//! Which of a rank's death and its peers' errors came first.

use super::fabric::TIMEOUT;
use super::{conclusion, matches, verdicts};
use crate::explain::messages::Cause::{self, *};
use crate::explain::messages::Level;

const CLOSED: &str =
    "n1:7:9 [0] socket.cc:1 NCCL WARN socketProgress: Connection closed by remote peer n2<4000>";
const WATCHDOG: &str = "[rank0]:[E1] Watchdog caught collective operation timeout: WorkNCCL()";
const OUT_OF_MEMORY: [&str; 4] = [
    "[rank8]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
    "[rank8]: RuntimeError: CUDA error: out of memory",
    "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.",
    "n2:7:9 [3] include/alloc.h:1 NCCL WARN Cuda failure 2 'out of memory'",
];
const SEGFAULT: &str = "srun: error: n2: task 1: Segmentation fault (core dumped)";
const KILLED: &str = "srun: error: n2: task 1: Killed";
const EXITED: &str = "srun: error: n2: task 1: Exited with exit code 1";
const GPU_BROKEN: &str = "[rank8]: RuntimeError: CUDA error: uncorrectable ECC error encountered";
const RAISED: &str = "[rank8]: KeyError: 'labels'";

fn cause(lines: &[&str]) -> (Cause, bool) {
    let found = ["\n", "\r"].map(|end| conclusion(&lines.join(end), vec![]));
    let [by_lines, on_one_line] = found.map(|found| (found.cause, found.certain));
    assert_eq!(by_lines, on_one_line, "{lines:?}");
    by_lines
}

#[test]
fn a_rank_that_died_explains_what_its_peers_say_next() {
    for death in OUT_OF_MEMORY.into_iter().chain([
        SEGFAULT,
        KILLED,
        RAISED,
        "MPI_ABORT was invoked on rank 8",
    ]) {
        for symptom in [TIMEOUT, CLOSED, WATCHDOG] {
            let log = [death, EXITED, symptom].join("\n");
            let found = conclusion(&log, vec![]);
            assert_eq!((found.cause, found.certain), (Application, true), "{log}");
            assert!(found.summary.contains("(line 1)") && found.summary.contains("not to blame"));
            let seen = Vec::from_iter(matches(&log).iter().map(|it| (it.level, it.cause)));
            let mut expected = vec![(Level::Error, Application), (Level::Error, Undetermined)];
            // The launcher's line stays as a note if it alone names the host.
            if !death.contains("n2") {
                expected.insert(1, (Level::Context, Application));
            }
            assert_eq!(seen, expected, "{log}");
            assert!(matches(&log).iter().any(|entry| entry.hosts.contains("n2")), "{log}");
        }
    }
    assert_eq!(cause(&[EXITED, TIMEOUT]), (Application, false));
}

#[test]
fn a_death_that_is_reported_late_still_came_first() {
    for death in OUT_OF_MEMORY.into_iter().chain([GPU_BROKEN]) {
        assert_eq!(cause(&[TIMEOUT, WATCHDOG, EXITED, death]), (Application, true), "{death}");
    }
    assert_eq!(cause(&[CLOSED, KILLED]), (Application, true));
    assert_eq!(cause(&[TIMEOUT, SEGFAULT]), (Application, true));
}

#[test]
fn a_death_that_follows_from_the_fabric_takes_no_blame_off_it() {
    let own_crash = SEGFAULT.replace("n2", "n1");
    for death in [&own_crash, KILLED, EXITED, RAISED, "srun: error: n2: task 1: Aborted"] {
        assert_eq!(cause(&[TIMEOUT, death, WATCHDOG]), (Network, false), "{death}");
    }
    for (fault, expected) in [
        ("ibv_reg_mr() failed, errno=11", DeviceCapacity),
        ("libibverbs: Warning: RLIMIT_MEMLOCK is 32768 bytes.", Memlock),
        ("n2:7:9 NCCL WARN NET/IB : Got async event : port error", Link),
    ] {
        assert_eq!(cause(&[fault, SEGFAULT, CLOSED]).0, expected, "{fault}");
    }
    // The kernel resolves a peer's address whether or not its process lives.
    let no_route = "n1:7:9 NCCL WARN Call to ibv_modify_qp failed with error No route to host";
    assert_eq!(cause(&[no_route, SEGFAULT]), (Network, true));
}

#[test]
fn times_order_the_files_of_several_ranks() {
    let at = |time: &str, line: &str| format!("[2026-01-31 {time}] {line}");
    let timeout = at("10:05:00", TIMEOUT);
    assert_eq!(cause(&[&timeout, &at("10:04:30", KILLED)]).0, Application);
    assert_eq!(cause(&[&at("10:05:30", KILLED), &timeout]).0, Network);
    // An hour may be a time zone.
    assert_eq!(cause(&[&timeout, &at("09:05:30", KILLED)]).0, Network);
}

#[test]
fn a_job_without_an_error_of_communication_is_left_alone() {
    for log in [
        EXITED,
        RAISED,
        "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-01-31T10:00:00 DUE TO TIME LIMIT ***\n\
         srun: error: n2: task 1: Killed",
        "WARNING: skipping a batch after RuntimeError: CUDA out of memory.",
        "\"OOMKilled\": false,",
        "memlock_low path_dead: see the manual",
        "health: no uncorrectable ECC error found",
        "+ grep -q 'uncorrectable ECC error encountered' last.log",
        "3: + grep -c 'Segmentation fault' last.log",
        "tail: inotify cannot be used, reverting to polling: Too many open files",
        "sensors: error while loading shared libraries: libsensors.so.5: cannot open",
    ] {
        assert_eq!(verdicts(log), [""; 0], "{log}");
    }
}

#[test]
fn a_bus_error_points_to_shared_memory() {
    for death in ["srun: error: n2: task 1: Bus error", "Bus error (core dumped)"] {
        let found = conclusion(&[death, EXITED, TIMEOUT].join("\n"), vec![]);
        assert_eq!(found.suspects[0].cause, SharedMemory, "{death}");
    }
}

#[test]
fn our_own_finding_outranks_what_the_job_said_after_it() {
    let log = "FAIL path_dead on n[026-027]: nothing passes between them on mlx5_1";
    assert_eq!(cause(&[log, EXITED, TIMEOUT]), (Path, true));
    assert_eq!(matches(log)[0].folded_hosts(), "n[026-027]");
}

#[test]
fn the_warning_of_our_hook_is_known() {
    let log = "rdma-health: RDMA will fail in this job on n001: memlock_low: Jobs can pin 64 KiB.";
    assert_eq!(verdicts(log), ["rdma-health init memlock n001"]);
}

const PORT_LOST: &str = "n1:7:9 [0] NCCL WARN NET/IB : mlx5_0:1 Got async error event: port error";

#[test]
fn a_flap_explains_only_what_follows_soon() {
    let at = |time: &str, line: &str| format!("[2026-01-{time}] {line}");
    let (flap, timeout) = (at("30 23:50:00", PORT_LOST), at("31 05:00:20", TIMEOUT));
    assert_eq!(cause(&[&flap, RAISED, &timeout]), (Application, true));
    assert_eq!(cause(&[&flap, &timeout]).0, Network);
    assert_eq!(cause(&[&flap, &at("31 05:00:00", PORT_LOST), &timeout]).0, Link);
}

#[test]
fn no_death_explains_the_timeouts_after_a_lost_port() {
    assert_eq!(cause(&[OUT_OF_MEMORY[0], PORT_LOST, TIMEOUT]).0, Link);
    assert_eq!(cause(&[PORT_LOST, TIMEOUT, OUT_OF_MEMORY[2]]).0, Link);
}

#[test]
fn a_job_that_started_again_is_explained_by_its_last_attempt() {
    let started = "n1:7:9 [0] NCCL INFO comm 0x1 rank 0 nranks 16 cudaDev 0 - Init COMPLETE";
    let cause = |lines: &[&str]| conclusion(&lines.join("\n"), vec![]).cause;
    assert_eq!(cause(&[started, OUT_OF_MEMORY[0], started, TIMEOUT]), Network);
    assert_eq!(cause(&[started, PORT_LOST, TIMEOUT, started, SEGFAULT]), Application);
    // This is the file of one rank, and then that of another.
    assert_eq!(cause(&[OUT_OF_MEMORY[0], started, started, TIMEOUT]), Application);
}

#[test]
fn connections_that_close_at_an_orderly_end_are_no_failure() {
    let ended = "n1:7:9 [0] NCCL INFO comm 0x1 rank 0 nranks 16 cudaDev 0 - Destroy COMPLETE";
    assert_eq!(verdicts([CLOSED, ended].join("\n")), [""; 0]);
    assert_eq!(cause(&[RAISED, CLOSED, ended]).0, Application);
}

#[test]
fn a_node_that_slurm_lost_is_named() {
    let log = [TIMEOUT, "srun: error: Node failure on n2"].join("\n");
    assert!(conclusion(&log, vec![]).summary.contains("(line 2)"));
    assert_eq!(matches(log)[1].folded_hosts(), "n2");
}

#[test]
fn intel_mpis_own_kills_do_not_hide_the_rank_that_crashed() {
    let killed = "=   KILLED BY SIGNAL: 9 (Killed)";
    for crash in ["11 (Segmentation fault)", "6 (Aborted)"] {
        let log = format!("{killed}\n\n=   KILLED BY SIGNAL: {crash}\n\n{killed}");
        assert!(conclusion(&log, vec![]).summary.contains("(line 3). A rank crashed"), "{log}");
    }
    assert_eq!(cause(&[killed, killed]), (Application, true));
}
