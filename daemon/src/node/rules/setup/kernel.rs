//! Modules, memory and permissions that some jobs need of the kernel.

use rdma_health_probes::modules::{RDMA_UCM, RdmaCm};

use super::Outcome;
use crate::node::launchers::Kind;
use crate::node::libraries::{Libraries, Library};
use crate::node::rules::{Case, fix};
use crate::report::rail::Transport;
use crate::report::{Code, Evidence, Finding, Fix, Severity};
use crate::text::shell_word;
use crate::units;

/// With less than this, not even two ranks get their segments, of 4 to 10 MiB each.
const LEAST_SHARED_BYTES: u64 = 16 << 20;
/// The size that Docker and Kubernetes give /dev/shm, and that NCCL's manual says is too small.
const CONTAINERS_SHARED_BYTES: u64 = 64 << 20;

pub fn rdma_cm<'a>(case: &Case<'a>) -> Outcome<'a> {
    // EFA has no connection manager.
    if case.hardware.active_rails().all(|rail| rail.transport == Transport::Efa) {
        return Ok(Vec::new());
    }
    let Some(RdmaCm::Missing { is_requested, blocked_at }) = case.facts.setup.rdma_cm.optional()?
    else {
        return Ok(Vec::new());
    };
    // A container gets only the device nodes that exist when it starts.
    let has_containers =
        case.forecasts.iter().any(|it| it.profile.kind == Kind::Runtime && it.daemon().is_some());
    let loads_itself = *is_requested && blocked_at.is_empty();
    let harm = match loads_itself {
        true => {
            "The kernel should load it at its first use, but a container that starts earlier lacks the device."
        }
        false => {
            "Verbs work, but programs that connect through librdmacm, such as libfabric's verbs provider, fail."
        }
    };
    let summary = format!("{RDMA_UCM} is not loaded, so there is no rdma_cm device. {harm}");
    let unblock = blocked_at.iter().map(|at| {
        let command =
            format!("sed -i --follow-symlinks '{}s/^/#/' {}", at.line, shell_word(&at.file));
        Fix::advice(format!("Comment out {at}.")).run(command)
    });
    let fix = unblock.fold(Fix::default(), Fix::and).and(fix::load_module(RDMA_UCM));
    let evidence =
        blocked_at.iter().map(|at| Evidence::new(at.to_string(), "keeps it from loading"));
    let finding = Finding::new(Code::RdmaCmMissing, summary).with_evidence(evidence).with_fix(fix);
    Ok(vec![finding.at_most(Severity::warn_if(!loads_itself || has_containers))])
}

/// Kexec handover gives its scratch memory to the allocator as CMA pages, without counting them in
/// CmaTotal. Such a page must be moved before it can be pinned, which fails when memory is short or
/// a GPU's driver holds the page.
pub fn handover<'a>(case: &Case<'a>) -> Outcome<'a> {
    let cma = case.facts.setup.cma.optional()?;
    let Some(cma) = cma.filter(|it| it.free_bytes > it.total_bytes) else { return Ok(Vec::new()) };
    let summary = format!(
        "At least {} of memory cannot be pinned where it lies, as with kexec handover (KHO). When \
         memory is short, ibv_reg_mr fails with ENOMEM whatever the memlock limit.",
        units::bytes(cma.free_bytes - cma.total_bytes)
    );
    let evidence = Evidence::new("CmaFree in /proc/meminfo", units::bytes(cma.free_bytes))
        .expecting(format!("at most CmaTotal, {}", units::bytes(cma.total_bytes)));
    // Some distributions turn it on for every host, and it is known to have stopped only GPU jobs.
    let severity = Severity::warn_if(super::with_gpu(case)?);
    let advice = "Add kho=off to the kernel's command line, in the node image, and reboot.";
    let finding = Finding::new(Code::MemoryUnpinnable, summary).at_most(severity).at_step("mr");
    Ok(vec![finding.with_evidence([evidence]).with_advice(advice)])
}

/// Within a host, libfabric's EFA provider sends through its shm provider, which copies a large
/// message with process_vm_readv if it may.
pub fn ptrace<'a>(case: &Case<'a>) -> Outcome<'a> {
    const SETTING: &str = "kernel.yama.ptrace_scope";
    let Some(&scope @ 1..) = case.facts.setup.ptrace_scope.optional()? else {
        return Ok(Vec::new());
    };
    let summary = "Yama restricts ptrace, so libfabric cannot use cross-memory attach between the \
                   ranks of this host, and copies large messages twice.";
    let mut fix = Fix::advice(format!(
        "If a user's processes may inspect each other here, set {SETTING}=0 in the node image."
    ))
    .run(fix::append("/etc/sysctl.d/zz-rdma-health.conf", &[&format!("{SETTING}=0")]));
    fix = match scope {
        3.. => fix.and(Fix::advice("From 3, it can only be lowered by a reboot.")),
        _ => fix.run(format!("sysctl -w {SETTING}=0")),
    };
    let evidence = Evidence::new(SETTING, scope).expecting(0);
    Ok(vec![Finding::new(Code::PtraceRestricted, summary).with_evidence([evidence]).with_fix(fix)])
}

pub fn shared_memory<'a>(case: &Case<'a>) -> Outcome<'a> {
    let Some(space) = case.facts.setup.shared_memory.optional()? else { return Ok(Vec::new()) };
    let files = &case.hardware.library_files;
    let is_turned_off = Libraries::new(files).nccl.number("NCCL_SHM_DISABLE") == Some(1);
    let needs_much =
        files.job_library == Some(Library::Nccl) && !is_turned_off && super::with_gpu(case)?;
    let least = if needs_much { CONTAINERS_SHARED_BYTES + 1 } else { LEAST_SHARED_BYTES };
    let state = match space.free_bytes {
        _ if !space.has_free_inodes => "has room for no further file".into(),
        free if free >= least => return Ok(Vec::new()),
        free => {
            format!("has only {} free, of {}", units::bytes(free), units::bytes(space.total_bytes))
        }
    };
    let summary = format!(
        "/dev/shm {state}. The ranks of a host talk through it, and die of ENOSPC or SIGBUS when it \
         is full."
    );
    let finding = Finding::new(Code::SharedMemoryLow, summary);
    Ok(vec![finding.with_advice("Free or enlarge /dev/shm.")])
}
