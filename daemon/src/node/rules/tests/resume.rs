//! Whether a daemon that has lost its memory in a reboot resumes a node, given only the drain's
//! reason.

use super::*;
use crate::report::drain_reason::{DrainReason, FaultyPort};
use crate::report::{Code, Status};

const SECOND_STATE: &str = "/sys/class/infiniband/mlx5_1/ports/1/state";

fn resumes(rig: &Rig, reason: &str) -> bool {
    matches!(rig.ask(Some("slurm"), Some(reason)).verdict.status, Status::Ok | Status::Warn)
}

/// The reason that a hook would store for this node, which it may have drained before.
fn stored_reason(rig: &Rig, earlier: Option<&str>) -> String {
    let line = rig.ask(Some("slurm"), earlier).verdict.line();
    line[..line.len().min(300)].strip_prefix("fail ").unwrap().into()
}

fn turn_trials_off(rig: &mut Rig) {
    rig.observation.facts.proof = Default::default();
    rig.observation.facts.proof.off = Some("off");
}

/// The drain reasons below are as commit 31b2563 wrote them. Never update their wording.
#[test]
fn the_reasons_of_an_older_release_keep_a_node_out_as_they_did() {
    let rigs = [
        Rig::healthy(),
        Rig::new(&[(SECOND_STATE, "1: DOWN")], ""),
        Rig::healthy().with(turn_trials_off),
    ];
    for (reason, expected) in [
        (
            "port_lost: mlx5_1 port 1 was active earlier, and is not now. The node had 2 active InfiniBand ports.",
            [true, false, true],
        ),
        (
            "device_gone: The node had 3 active InfiniBand ports. mlx5_2 had an active port earlier, and",
            [false, false, false],
        ),
        (
            "no_subnet_manager: mlx5_1 port 1 has a link, but no subnet manager has activated it.",
            [true, false, true],
        ),
        ("device_gone: mlx5_2 had an active port earlier, and is gone.", [false, false, false]),
        (
            "device_exhausted: Jobs get EAGAIN: the rdma cgroup of slurm allows hca_handle=0 on mlx5_0, and 0 are in use. Memlock is not the cause. The node had 1 active InfiniBand port.",
            [true, true, true],
        ),
        (
            "device_exhausted: mlx5_0 has run out of resources: creating a QP failed with ENOMEM. Memlock is not the cause. The node had 1 active InfiniBand port.",
            [true, true, false],
        ),
        ("port_lost:", [false, false, false]),
    ] {
        assert_eq!(rigs.each_ref().map(|rig| resumes(rig, reason)), expected, "{reason}");
    }
}

#[test]
fn without_trials_only_a_cgroups_limit_counts_as_mended() {
    let without_trials = Rig::healthy().with(turn_trials_off);
    let by_cgroup = stored_reason(&Rig::healthy().with(|rig| rig.limit_cgroup(0, 0)), None);
    let by_device = stored_reason(&Rig::healthy().with(|rig| rig.fill(1000)), None);
    assert!(resumes(&without_trials, &by_cgroup), "{by_cgroup}");
    assert!(!resumes(&without_trials, &by_device), "{by_device}");
}

#[test]
fn a_node_that_never_had_an_active_port_records_which_port_must_come_up() {
    let first_state = SECOND_STATE.replace("mlx5_1", "mlx5_0");
    let low = NO_LIMIT.replace("unlimited", "65536");
    let files = [(&*first_state, "1: DOWN"), (SECOND_STATE, "2: INIT"), (SLURMD_LIMITS, &low)];
    // The summary is about the low memlock limit, so the port must be recorded separately.
    let reason = stored_reason(&Rig::new(&files, "rails = ['mlx5_1']"), None);
    let port = FaultyPort::Named { device: "mlx5_1".into(), port: Some(1) };
    assert_eq!(DrainReason::parse(&reason).faulty_port, Some(port), "{reason}");
    assert!(resumes(&Rig::healthy(), &reason));
    assert!(!resumes(&Rig::new(&[(SECOND_STATE, "1: DOWN")], ""), &reason));
}

#[test]
fn as_many_ports_must_be_active_as_the_reason_says() {
    let reason =
        |had: &str| format!("device_gone: ibp9 had an active port earlier. The node had {had}.");
    assert!(resumes(&Rig::healthy(), &reason("2 active InfiniBand ports")));
    assert!(!resumes(&Rig::healthy(), &reason("3 active InfiniBand ports")));
    let with_ethernet =
        Rig::new(&[("/sys/class/infiniband/mlx5_1/ports/1/link_layer", "Ethernet")], "");
    assert!(!resumes(&with_ethernet, &reason("2 active InfiniBand ports")));
    assert!(!resumes(&with_ethernet, &reason("2 active ports")), "it is no rail");
}

#[test]
fn a_reason_without_that_count_needs_the_port_that_it_names() {
    let one_down = Rig::new(&[(SECOND_STATE, "1: DOWN")], "");
    for (reason, when_healthy) in [
        ("port_lost: mlx5_1 port 1 was active earlier, and is not now.", true),
        ("port_lost: mlx5_1 port 2 was active earlier, and is not now.", false),
        ("device_gone: mlx5_1 had an active port earlier, and is gone.", true),
        ("roce_gid_missing: The RoCE port 1 of mlx5_1 has no GID.", true),
        ("memlock_low,device_gone: Slurm jobs can pin 64 KiB.", false),
    ] {
        assert_eq!(
            (resumes(&Rig::healthy(), reason), resumes(&one_down, reason)),
            (when_healthy, false),
            "{reason}"
        );
    }
}

#[test]
fn a_trials_fault_needs_a_trial_that_passed() {
    let unconfirmed = Rig::healthy().with(|rig| {
        rig.refuse(Step::Cq, Errno::NoMemory);
        rig.trial().confirmed = false;
    });
    for code in ["trial_failed", "device_exhausted", "provider_missing", "libibverbs_missing"] {
        let reason = format!("{code}: On mlx5_1, creating a CQ failed.");
        assert!(resumes(&Rig::healthy(), &reason), "{code}");
        assert!(!resumes(&unconfirmed, &reason), "{code}");
        assert!(!resumes(&Rig::healthy().with(Rig::untried), &reason), "{code}");
    }
}

#[test]
fn a_check_that_did_not_run_mends_nothing() {
    const REASON: &str = "memlock_low: Slurm jobs can pin 64 KiB.";
    assert!(resumes(&Rig::healthy(), REASON));
    assert!(!resumes(&Rig::new(&[], "devices.exclude = ['*']"), REASON));
    assert!(!resumes(&Rig::new(&[("/proc/812/comm", NO_FILE)], ""), REASON));
    // The status `warn` outranks `unknown`, but the unknown must still keep the node out.
    let limited = NO_LIMIT.replace("unlimited", "1073741824");
    assert!(resumes(&Rig::new(&[(SLURMD_LIMITS, &limited)], ""), REASON));
    assert!(!resumes(&Rig::new(&[(SLURMD_LIMITS, &limited), (SECOND_STATE, "")], ""), REASON));
    for reason in ["", "from_a_later_version: x", "by hand"] {
        assert!(!resumes(&Rig::healthy(), reason), "{reason}");
    }
}

#[test]
fn a_limit_is_not_mended_by_losing_a_device_nor_a_class_by_losing_its_name() {
    let starved = Rig::new(&[(SLURMD_LIMITS, &NO_LIMIT.replace("unlimited", "67108864"))], "");
    let reason = stored_reason(&starved, None);
    assert!(resumes(&Rig::healthy(), &reason));
    assert!(!resumes(&Rig::new(&[(SECOND_STATE, "1: DOWN")], ""), &reason), "{reason}");
    assert!(!resumes(&Rig::healthy(), "too_few_active_ports: The class gpu needs 3 active ports."));
    let nameless = Rig::new(
        &[("/proc/sys/kernel/hostname", "localhost\n")],
        "[[class]]\nname = 'a'\nhosts = 'n004'",
    );
    assert_eq!(nameless.verdict(), "unknown, source_unreadable node");
}

#[test]
fn a_silenced_code_keeps_no_node_out() {
    let silenced = Rig::new(&[], "[[silence]]\ncode = 'libibverbs_missing'").with(Rig::untried);
    assert!(resumes(&silenced, "libibverbs_missing: It cannot be loaded."));
}

#[test]
fn a_new_fault_carries_the_unmended_one_forward() {
    let starved = Rig::new(&[(SLURMD_LIMITS, &NO_LIMIT.replace("unlimited", "65536"))], "");
    let earlier = "device_gone: mlx5_2 is gone. The node had 3 active InfiniBand ports.";
    let stored = stored_reason(&starved, Some(earlier));
    let reason = DrainReason::parse(&stored);
    assert_eq!(reason.codes, [Code::MemlockLow, Code::DeviceGone]);
    assert_eq!(reason.port_count.map(|ports| ports.count), Some(3));
    assert!(!resumes(&Rig::healthy(), &stored), "{stored}");
}
