//! What a daemon that remembers nothing makes of a drain's reason.

use super::*;

const SECOND_STATE: &str = "/sys/class/infiniband/mlx5_1/ports/1/state";

fn answer(rig: &Rig, reason: &str) -> String {
    rig.ask(Some("slurm"), Some(reason)).verdict.line()
}

fn resumes(rig: &Rig, reason: &str) -> bool {
    let line = answer(rig, reason);
    line.starts_with("ok") || line.starts_with("warn")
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
    let without_trials = Rig::healthy().with(|rig| {
        rig.observation.facts.proof =
            crate::node::facts::Proof { off: Some("off"), ..Default::default() }
    });
    assert!(resumes(
        &without_trials,
        "device_exhausted: Jobs get EAGAIN: the rdma cgroup allows none."
    ));
    assert!(!resumes(&without_trials, "device_exhausted: mlx5_1 has run out of resources."));
}

#[test]
fn a_check_that_did_not_run_mends_nothing() {
    const REASON: &str = "memlock_low: Slurm jobs can pin 64 KiB.";
    assert!(resumes(&Rig::healthy(), REASON));
    assert!(!resumes(&Rig::new(&[], "devices.exclude = ['*']"), REASON));
    assert!(!resumes(&Rig::new(&[("/proc/812/comm", NO_FILE)], ""), REASON));
    // A warning outranks unknown in a status, and must not hide it here.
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
    let reason = starved.ask(Some("slurm"), None).verdict.line().replacen("fail ", "", 1);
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
    let line =
        answer(&starved, "device_gone: mlx5_2 is gone. The node had 3 active InfiniBand ports.");
    let kept = &line[5..line.len().min(300)];
    assert!(
        kept.starts_with("memlock_low,device_gone: ") && !resumes(&Rig::healthy(), kept),
        "{line}"
    );
    assert!(kept.contains("had 3 active"), "{line}");
}
