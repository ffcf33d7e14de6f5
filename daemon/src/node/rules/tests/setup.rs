//! The checks of a host's set-up whose facts no made-up file can give.

use rdma_health_probes::FaultKind;
use rdma_health_probes::host::Space;

use super::measured_job::{inside, unlimited_process};
use super::*;
use crate::node::facts::process_env::{Container, ProcessEnv};
use crate::node::libraries::Library;
use crate::report::Code;

fn with_shared_memory(library: Library, free_mib: u64, has_free_inodes: bool) -> Rig {
    Rig::new(&[("/sys/module/nvidia/version", "580\n")], "").with(|rig| {
        let space = Space { total_bytes: 1 << 30, free_bytes: free_mib << 20, has_free_inodes };
        rig.observation.facts.setup.shared_memory = Reading::Value(space);
        rig.observation.facts.hardware.library_files.job_library = Some(library);
    })
}

#[test]
fn a_job_warns_of_a_full_dev_shm_and_on_gpus_of_a_containers_default() {
    for (library, free_mib, has_free_inodes, warns) in [
        (Library::Ucx, 64, true, false),
        (Library::Ucx, 15, true, true),
        (Library::Ucx, 1000, false, true),
        (Library::Nccl, 64, true, true),
        (Library::Nccl, 65, true, false),
    ] {
        let rig = with_shared_memory(library, free_mib, has_free_inodes);
        let findings = inside(&rig, &unlimited_process());
        let found = findings.iter().find(|it| it.code == Code::SharedMemoryLow);
        assert_eq!(found.map(|it| it.grade()), warns.then_some("warn"), "{library} {free_mib}");
        assert_eq!(rig.verdict(), "ok");
    }
}

#[test]
fn the_advice_for_dev_shm_fits_where_the_job_runs() {
    let rig = with_shared_memory(Library::Ucx, 0, true);
    for (container, expected) in [
        (None, "remount"),
        (Some(Container::Pod), "emptyDir"),
        (Some(Container::Other), "--shm-size"),
    ] {
        let findings = inside(&rig, &ProcessEnv { container, ..unlimited_process() });
        let finding = findings.iter().find(|it| it.code == Code::SharedMemoryLow).unwrap();
        assert!(finding.fix.summary.contains(expected), "{}", finding.fix.summary);
    }
}

#[test]
fn a_failed_read_leaves_the_host_unknown_only_if_its_check_could_warn() {
    let fault = || FaultKind::Denied.because("");
    let of_rdma_cm = verdict(|rig| rig.observation.facts.setup.rdma_cm = Reading::Fault(fault()));
    assert_eq!(of_rdma_cm, "unknown, source_unreadable node");
    let of_ptrace = verdict(|rig| {
        rig.rail().transport = crate::report::rail::Transport::Efa;
        rig.observation.facts.setup.ptrace_scope = Reading::Fault(fault());
    });
    assert_eq!(of_ptrace, "ok");
}
