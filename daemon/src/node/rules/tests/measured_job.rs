//! Which rules apply inside a job, and what the job's owner is told.

use super::*;
use crate::node::facts::process_env::ProcessEnv;
use crate::node::rules::{MeasuredJob, of_caller};
use crate::report::{Code, Finding, Scope, Severity};

pub fn unlimited_process() -> ProcessEnv {
    ProcessEnv {
        limits: Limits::from_fn(|_| Bounds::both(Limit::Unlimited)),
        ipc_lock: false,
        cgroup_limits: Reading::Value(Vec::new()),
        variables: Default::default(),
        container: None,
        wrapper: None,
    }
}

pub fn inside(rig: &Rig, process: &ProcessEnv) -> Vec<Finding> {
    let job = MeasuredJob::new(&rig.observation, &rig.config, process, None);
    job.findings(true).into_iter().map(|finding| job.advise(finding)).collect()
}

fn codes(findings: &[Finding]) -> Vec<Code> {
    findings.iter().filter_map(|finding| finding.code.known()).collect()
}

#[test]
fn a_job_is_judged_by_its_own_limit_unless_ipc_lock_frees_it() {
    let (rig, mut process) = (Rig::healthy(), unlimited_process());
    process.limits.memlock = Bounds::both(Limit::Finite(65536));
    for (ipc_lock, expected) in [(false, &[Code::MemlockLow][..]), (true, &[])] {
        process.ipc_lock = ipc_lock;
        let of_check = of_caller(&rig.observation, &rig.config, &process, &[]);
        for findings in [inside(&rig, &process), of_check] {
            assert_eq!(codes(&findings), expected);
            assert!(findings.iter().all(|it| it.scope == Scope::Job && it.fix.commands.is_empty()));
        }
    }
}

#[test]
fn a_silence_hides_no_failure_of_a_vital_rule() {
    let silences = "[[silence]]\ncode = 'device_exhausted'\n[[silence]]\ncode = 'link_flapping'";
    for (config, expected) in [
        ("", &[Code::DeviceExhausted, Code::LinkFlapping][..]),
        (silences, &[Code::DeviceExhausted]),
    ] {
        let mut rig = Rig::new(&[], config);
        rig.fill(1000);
        rig.record().flaps = vec![0; 5];
        assert_eq!(codes(&inside(&rig, &unlimited_process())), expected);
    }
}

#[test]
fn nccls_partition_is_found_by_its_value_or_by_its_index() {
    let entry = |index| format!("/sys/class/infiniband/mlx5_1/ports/1/pkeys/{index}");
    let keys = ["0xffff", "0x8123", "0", "0", "0", "0", "0", "0", "0x8456"];
    let files = Vec::from_iter((0..).zip(keys).map(|(at, key)| (entry(at), format!("{key}\n"))));
    for (line, expected) in [
        ("NCCL_IB_PKEY_VALUE=0x456", None),
        ("NCCL_IB_PKEY_VALUE=0x12", Some((Severity::Fail, "NCCL_IB_PKEY_VALUE=0x7fff"))),
        ("NCCL_IB_PKEY=33059", Some((Severity::Fail, "NCCL_IB_PKEY=1,"))),
        ("NCCL_IB_PKEY=0x8123", Some((Severity::Warn, "NCCL_IB_PKEY=1,"))),
    ] {
        let mut all = Vec::from_iter(files.iter().map(|(name, key)| (name.as_str(), key.as_str())));
        all.push(("/etc/nccl.conf", line));
        let findings = inside(&Rig::new(&all, ""), &unlimited_process());
        let found = findings.iter().find(|it| it.code == Code::PkeyUnusable);
        assert_eq!(found.map(|it| it.severity), expected.map(|it| it.0), "{line}");
        assert!(found.zip(expected).is_none_or(|(it, (_, fix))| it.fix.summary.contains(fix)));
    }
}

#[test]
fn an_admin_edits_the_file_and_a_user_exports_the_same_setting() {
    let key = ("/sys/class/infiniband/mlx5_1/ports/1/pkeys/0", "0xffff\n");
    let rig = Rig::new(&[key, ("/etc/ucx/ucx.conf", "UCX_IB_PKEY=0x12")], "");
    let fix = |findings: Vec<Finding>| {
        findings.into_iter().find(|it| it.code == Code::PkeyUnusable).unwrap().fix
    };
    let for_admin = fix(rig.ask(None, None).report.findings);
    let for_user = fix(inside(&rig, &unlimited_process()));
    assert!(for_admin.commands[0].contains("UCX_IB_PKEY=0x7fff"), "{for_admin:?}");
    assert!(for_user.summary.contains("UCX_IB_PKEY=0x7fff") && for_user.commands.is_empty());
    assert_ne!(for_admin.summary, for_user.summary);
}
