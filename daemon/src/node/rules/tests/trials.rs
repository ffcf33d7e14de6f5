//! How trials, counts of objects and running jobs are weighed.

use rdma_health_probes::FaultKind;

use rdma_health_probes::verbs::Path;

use super::*;
use crate::node::facts::seen::SeenDevice;
use crate::node::facts::trial::{Attempt, Chooser};
use crate::report::Status;

#[test]
fn a_refusal_drains_only_an_idle_node_on_which_it_repeats() {
    assert_eq!(verdict(|_| {}), "ok");
    let with = |change: fn(&mut Rig)| {
        Rig::healthy().with(|it| it.refuse(Step::Qp, Errno::NoMemory)).with(change).verdict()
    };
    assert_eq!(with(|_| {}), "drain, device_exhausted node");
    assert_eq!(with(|rig| rig.trial().confirmed = false), "warn, device_exhausted node");
    assert_eq!(with(|rig| rig.trial().idle = false), "fail, device_exhausted job");
    assert_eq!(with(|rig| rig.device().holding = Holding::Job), "fail, device_exhausted job");
    assert_eq!(with(|rig| rig.device().holding = Holding::Unknown), "fail, device_exhausted job");
}

#[test]
fn the_step_and_errno_tell_the_cause() {
    for (step, errno, expected) in [
        (Step::List, Errno::NotFound, "drain, provider_missing node"),
        (Step::Open, Errno::NotPermitted, "unknown, device_node_restricted node"),
        (Step::Open, Errno::NoMemory, "drain, device_exhausted node"),
        (Step::Cq, Errno::Other("EINVAL".into()), "drain, trial_failed node"),
        (Step::Map, Errno::NoMemory, "unknown, trial_failed node"),
    ] {
        assert_eq!(verdict(|rig| rig.refuse(step, errno)), expected);
    }
}

/// A healthy node whose second device gave these errnos at RTR. An empty errno stands for success.
fn connecting(answers: &[(Chooser, &str)], confirmed: bool) -> Rig {
    let attempt = |&(chooser, errno): &(Chooser, &str)| Attempt {
        chooser,
        path: Path {
            port: 1,
            gid_index: 3,
            gid: "::ffff:192.0.2.1".parse().unwrap(),
            pkey_index: 0,
            mtu: None,
        },
        result: Some(if errno.is_empty() { Ok(()) } else { Err(Errno::from(errno)) }),
        confirmed,
    };
    let attempts = [("mlx5_1".into(), answers.iter().map(attempt).collect())];
    Rig::healthy().with(|rig| rig.observation.facts.proof.attempts = attempts.into())
}

#[test]
fn a_refusal_at_rtr_drains_only_where_the_driver_leaves_no_way() {
    use Chooser::{Nccl, Port};
    const DRAINS: &str = "drain, trial_failed node";
    const WARNS: &str = "warn, trial_failed node";
    for (answers, confirmed, expected) in [
        (&[(Port, "")][..], true, "ok"),
        (&[(Port, "EINVAL")], true, DRAINS),
        (&[(Port, "EINVAL")], false, WARNS),
        (&[(Port, "ENOMEM"), (Nccl, "ENOMEM")], true, DRAINS),
        (&[(Port, ""), (Nccl, "EINVAL")], true, WARNS),
        (&[(Port, "EINVAL"), (Nccl, "")], true, WARNS),
        (&[(Nccl, "EINVAL")], true, WARNS),
        (&[(Port, "ETIMEDOUT")], true, "ok"),
        (&[(Port, "EACCES")], true, "ok"),
    ] {
        assert_eq!(connecting(answers, confirmed).verdict(), expected, "{answers:?}");
    }
    let beside_a_job = connecting(&[(Port, "ENOMEM")], true).with(|rig| {
        rig.observation.facts.proof.trials.iter_mut().for_each(|trial| trial.idle = false);
    });
    assert_eq!(beside_a_job.verdict(), "fail, trial_failed job");
}

#[test]
fn a_node_that_was_drained_at_rtr_comes_back_only_once_it_connects() {
    let is_back =
        |rig: Rig| rig.ask(Some("slurm"), Some("trial_failed")).verdict.status == Status::Ok;
    let answering = |errno| connecting(&[(Chooser::Port, errno)], false);
    let unasked = answering("").with(|rig| {
        rig.observation.facts.proof.attempts.values_mut().for_each(|it| it[0].result = None);
    });
    assert_eq!([answering(""), answering("EIO"), unasked].map(is_back), [true, false, false]);
}

#[test]
fn gpu_memory_needs_a_module_or_else_dma_buf_and_the_open_driver() {
    const OPEN: &str = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  555.58.02\n";
    const CLOSED: &str = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  555.58.02\n";
    const CLASS: &str = "[[class]]\nname = 'gpu'\nhosts = 'n[001-008]'\ngpu_peer_memory = true";
    const MISSING: &str = "drain, gpu_peer_memory_missing node";
    for (driver, second_takes_it, config, expected) in [
        (OPEN, Some(true), CLASS, "ok"),
        (OPEN, Some(false), CLASS, MISSING),
        (CLOSED, Some(true), CLASS, MISSING),
        (OPEN, None, CLASS, "unknown, source_unreadable node"),
        (OPEN, None, "", "ok"),
        (CLOSED, Some(false), "", "ok"),
    ] {
        let mut rig = Rig::new(&[("/proc/driver/nvidia/version", driver)], config);
        let dma_buf = &mut rig.observation.facts.proof.dma_buf;
        dma_buf.insert("mlx5_0".into(), true);
        dma_buf.extend(second_takes_it.map(|it| ("mlx5_1".into(), it)));
        assert_eq!(rig.verdict(), expected, "{driver} {second_takes_it:?}");
    }
}

#[test]
fn beside_an_amd_gpu_no_module_of_nvidias_is_asked_for() {
    const CLASS: &str = "[[class]]\nname = 'gpu'\nhosts = 'n004'\ngpu_peer_memory = true";
    for (takes_it, expected) in [(true, "ok"), (false, "unknown, source_unreadable node")] {
        let mut rig = Rig::new(&[("/sys/bus/pci/drivers/amdgpu/0000:04:00.0/vendor", "")], CLASS);
        rig.observation.facts.proof.dma_buf =
            [("mlx5_0".into(), true), ("mlx5_1".into(), takes_it)].into();
        assert_eq!(rig.verdict(), expected);
    }
}

#[test]
fn a_nic_of_another_make_beside_working_hcas_only_warns() {
    let unreachable = |driver: &str, access: Access| {
        verdict(|rig| {
            (rig.device().access, rig.device().sysfs.driver) = (access, Some(driver.into()));
            rig.untried();
        })
    };
    assert_eq!(unreachable("mlx5_core", Access::NoUverbs), "drain, uverbs_missing node");
    assert_eq!(unreachable("ice", Access::NoUverbs), "warn, uverbs_missing node");
    assert_eq!(unreachable("mlx5_core", Access::OtherNamespace), "warn, netns_exclusive node");
}

#[test]
fn a_device_that_is_not_set_up_yet_is_unknown_after_a_boot() {
    let booting = Rig::new(&[("/proc/uptime", "20.0 1.0\n")], "")
        .with(|it| it.device().access = Access::NoUverbs);
    assert_eq!(booting.verdict(), "unknown, uverbs_missing node");
}

#[test]
fn what_only_a_live_host_can_fail_to_read_is_unknown() {
    const UNKNOWN: &str = "unknown, source_unreadable node";
    let fault = || FaultKind::Timeout.because("no answer");
    let untried =
        |change: &dyn Fn(&mut Rig)| Rig::healthy().with(Rig::untried).with(change).verdict();
    assert_eq!(untried(&|rig| rig.device().access = Access::Unread(fault())), UNKNOWN);
    let uncounted = |rig: &mut Rig| rig.observation.facts.jobs.gap = Some(fault());
    assert_eq!((&*untried(&uncounted), &*verdict(uncounted)), (UNKNOWN, "ok"));
    let own_cgroup = verdict(|rig| {
        rig.refuse(Step::Open, Errno::TryAgain);
        rig.observation.facts.proof.own_cgroup_limits.gap = Some(fault());
    });
    assert_eq!(own_cgroup, "unknown, trial_failed node");
}

#[test]
fn objects_are_held_against_caps_and_cgroups() {
    assert_eq!(verdict(|rig| rig.fill(899)), "ok");
    assert_eq!(verdict(|rig| rig.fill(900)), "warn, device_nearly_full node");
    assert_eq!(verdict(|rig| rig.fill(1000)), "drain, device_exhausted node");
    let busy = |max, current| {
        verdict(|rig| {
            rig.device().holding = Holding::Job;
            rig.limit_cgroup(max, current);
        })
    };
    assert_eq!(busy(2000, 100), "ok");
    assert_eq!(busy(2000, 1990), "warn, device_nearly_full job");
    assert_eq!(busy(2000, 2000), "fail, device_exhausted job");
    assert_eq!(busy(3, 3), "drain, device_exhausted node");
    let filled_since_the_census = verdict(|rig| rig.limit_cgroup(2000, 2000));
    assert_eq!(filled_since_the_census, "fail, device_exhausted job");
}

#[test]
fn a_lost_device_fails_the_node_if_it_was_infiniband() {
    let lost = |infiniband, exclusive| {
        verdict(|rig| {
            let hardware = &mut rig.observation.facts.hardware;
            hardware.namespaces_exclusive = exclusive;
            let device = SeenDevice { ports: [(1, infiniband)].into(), ..Default::default() };
            hardware.seen.insert("mlx5_2".into(), device);
        })
    };
    assert_eq!(lost(true, false), "drain, device_gone node");
    assert_eq!(lost(false, false), "warn, device_gone node");
    assert_eq!(lost(true, true), "drain, device_gone node");
}

#[test]
fn running_jobs_are_warned_of_and_change_no_verdict() {
    let starved =
        verdict(|rig| rig.run_job(Limit::Finite(1 << 20)).process.pinned_bytes = Some(1 << 20));
    assert_eq!(starved, "ok, job_near_limit job, prediction_contradicted job");
    let holding = |qps, rises| {
        verdict(|rig| {
            let job = rig.run_job(Limit::Unlimited);
            (job.objects, job.rises) = ([("qp".into(), qps)].into(), rises);
        })
    };
    assert_eq!(holding(2000, 0), "ok");
    assert_eq!(holding(2000, 5), "ok, job_holds_many_objects job");
    assert_eq!(holding(20_000, 0), "ok, job_holds_many_objects job");
}

#[test]
fn too_few_files_fail_a_node_only_once_a_trial_has_run_out() {
    let few = || {
        Rig::new(&[(SLURMD_LIMITS, &NO_LIMIT.replace("4096", "8"))], "[slurm]\nversion = '23.11'")
    };
    assert_eq!(few().verdict(), "warn, nofile_low node");
    assert_eq!(
        few().with(|rig| rig.refuse(Step::Open, Errno::TooManyFiles)).verdict(),
        "drain, nofile_low node"
    );
}
