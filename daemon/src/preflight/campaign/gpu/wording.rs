//! Turns the verdicts on the GPUs into the run's findings, and into its list of GPUs.

use std::collections::{BTreeMap, HashSet};

use itertools::Itertools;
use rdma_health_probes::gpu::{Gpu, Obstacle, ObstacleKind, Vendor};
use rdma_health_probes::verbs::traffic::gpu::{Refusal, Registration, Way};

use super::verdict::Verdict;
use super::{GpuPlan, Subject};
use crate::preflight::campaign::Campaign;
use crate::preflight::campaign::conclude::{Findings, finding};
use crate::preflight::results::{GpuTest, JobPort, Library, LinkResult};
use crate::report::rail::Transport;
use crate::report::{Code, Severity};
use crate::text::count;

const MAX_GPUS_NAMED: usize = 8;

/// A finding without the GPUs that it is about, so that the GPUs of a host can share it.
#[derive(Clone, PartialEq)]
struct Complaint {
    code: Code,
    severity: Severity,
    /// What follows the names of the GPUs and a colon.
    text: String,
    advice: String,
}

fn complaint(code: Code, severity: Severity, text: impl Into<String>, advice: &str) -> Complaint {
    Complaint { code, severity, text: text.into(), advice: advice.into() }
}

fn untested(why: &str, advice: &str) -> Complaint {
    complaint(Code::TrafficUntested, Severity::Fail, format!("not tested, since {why}."), advice)
}

impl Campaign {
    pub(in crate::preflight::campaign) fn report_gpus(&mut self, findings: &mut Findings) {
        let Some(plan) = self.gpus.take() else { return };
        let mut by_host = BTreeMap::<&str, Vec<&Subject>>::new();
        for subject in &plan.subjects {
            by_host.entry(self.host_of_rank(subject.rank)).or_default().push(subject);
        }
        by_host.values().for_each(|subjects| self.report_host(subjects, findings));
        self.report_unlisted(&plan, &by_host, findings);
        self.run.gpus = Some(plan.subjects.iter().map(|it| self.row(it)).collect());
    }

    fn port_of(&self, subject: &Subject) -> Option<&JobPort> {
        self.port_of_rank(subject.rank, subject.port?.index)
    }

    fn row(&self, subject: &Subject) -> GpuTest {
        let port = self.port_of(subject);
        GpuTest {
            rank: subject.rank,
            host: self.host_of_rank(subject.rank).into(),
            pci_address: subject.gpu.address.clone(),
            device: port.map(|it| it.device.clone()),
            port: port.map(|it| it.port),
            peer: subject.sources.last().map(|it| self.host_of_rank(it.rank).into()),
            result: match subject.verdict {
                Some(Verdict::Passed { .. }) => LinkResult::Ok,
                Some(
                    Verdict::Unregistered(_) | Verdict::LostTwice(..) | Verdict::WrongBytes(_),
                ) => LinkResult::Fail,
                _ => LinkResult::Unknown,
            },
            way: subject.verdict.as_ref().and_then(Verdict::way),
        }
    }

    fn report_host(&self, subjects: &[&Subject], findings: &mut Findings) {
        let mut groups: Vec<(Complaint, Vec<&Subject>)> = Vec::new();
        for &subject in subjects.iter().filter(|it| !self.missing_ranks.contains_key(&it.rank)) {
            for complaint in complaints(subject, self.port_of(subject)) {
                match groups.iter_mut().find(|(known, _)| *known == complaint) {
                    Some((_, members)) => members.push(subject),
                    None => groups.push((complaint, vec![subject])),
                }
            }
        }
        for (Complaint { code, severity, text, advice }, members) in groups {
            let name = |subject: &&Subject| match self.port_of(subject) {
                Some(port) => format!("{} through {}", subject.gpu.address, port.name()),
                None => subject.gpu.address.clone(),
            };
            let more = members.len().checked_sub(MAX_GPUS_NAMED).filter(|&more| more > 0);
            let named = members.iter().take(MAX_GPUS_NAMED).map(name);
            let names = named.chain(more.map(|more| format!("{more} more"))).join(", ");
            let noun = if members.len() == 1 { "GPU" } else { "GPUs" };
            let mut found =
                finding(code, format!("{noun} {names}: {text}"), &advice).at_most(severity);
            let ports = members.iter().map(|it| self.port_of(it).map(|it| (&it.device, it.port)));
            if let Ok(Some((device, port))) = ports.dedup().exactly_one() {
                found = found.for_device(device).for_port(port.into());
            }
            findings.add(found, None, members.iter().map(|it| it.rank));
        }
    }

    /// Reports the ranks that could list no GPU, and the hosts that have fewer than most others.
    fn report_unlisted(
        &self,
        plan: &GpuPlan,
        by_host: &BTreeMap<&str, Vec<&Subject>>,
        findings: &mut Findings,
    ) {
        let mut in_doubt = HashSet::new();
        for (&rank, obstacle) in &plan.unlisted {
            let host = self.host_of_rank(rank);
            // A launcher may give a host's GPUs to only some of its ranks.
            if obstacle.kind != ObstacleKind::NoGpu || !by_host.contains_key(host) {
                let (why, advice) = hindrance(obstacle);
                findings.untested(&format!("no GPU was tested, since {why}."), advice, [rank]);
                in_doubt.insert(host);
            }
        }
        in_doubt.extend(self.missing_ranks.keys().map(|&rank| self.host_of_rank(rank)));
        let counts = by_host.values().map(Vec::len).sorted_unstable().collect_vec();
        let usual = counts.get(counts.len() / 2).copied().unwrap_or(0);
        for (_, subjects) in
            by_host.iter().filter(|it| it.1.len() < usual && !in_doubt.contains(it.0))
        {
            let own = count(subjects.len(), "GPU");
            let summary = format!(
                "the job sees {own} here, and {usual} or more on at least half of its hosts."
            );
            let advice = "Unless the job asked for that, a GPU is gone: see the kernel's log.";
            findings.add(finding(Code::GpuCountDiffers, summary, advice), None, [subjects[0].rank]);
        }
    }
}

fn complaints(subject: &Subject, port: Option<&JobPort>) -> Vec<Complaint> {
    const TOO_FAR: &str = "NCCL copies through the host at this distance between GPU and card";
    const HOST_PASSED: &str = "though host memory passed on the same link";
    let (gpu, is_efa) = (&subject.gpu, port.is_some_and(|it| it.transport == Transport::Efa));
    let is_too_far = subject.port.is_some_and(|it| it.is_too_far);
    let warning =
        |text: String, advice| complaint(Code::GpuDirectFailed, Severity::Warn, text, advice);
    let failure = |text: String, advice: &str| match is_too_far {
        true => complaint(
            Code::GpuDirectFailed,
            Severity::Warn,
            format!("{text} {TOO_FAR}, so the job can run."),
            advice,
        ),
        false => complaint(Code::GpuDirectFailed, Severity::Fail, text, advice),
    };
    // A run that was told to stop says so, and needs no finding for each GPU that it left out.
    let Some(verdict) = &subject.verdict else { return Vec::new() };
    vec![match verdict {
        Verdict::Passed { registration, lost } => {
            let retried = lost.iter().map(|why| {
                let text = format!(
                    "the bytes arrived only when tried again. At first {why}, {HOST_PASSED}."
                );
                warning(text, "Run it again. If the link loses no packets, see the kernel's log.")
            });
            let uses_nccl = !is_efa && port.is_some_and(|it| it.library == Library::Nccl);
            let second = second_choice(registration).filter(|_| uses_nccl && !is_too_far);
            let unused = is_too_far.then(|| {
                let text = format!("GPUDirect works, but {TOO_FAR}.");
                let advice = "NCCL_NET_GDR_LEVEL sets the limit. A virtual machine may need its vendor's NCCL_TOPO_FILE.";
                complaint(Code::GpuDirectUnused, Severity::Info, text, advice)
            });
            let second = second.map(|(text, advice)| warning(text, advice));
            return retried.chain(second).chain(unused).collect();
        }
        Verdict::Unregistered(registration) => {
            let [dma_buf, peer] = [&registration.dma_buf, &registration.peer_memory]
                .map(|it| it.as_ref().map_or("not tried", reason));
            let text = format!(
                "the memory cannot be registered by dma-buf ({dma_buf}), or as peer memory ({peer})."
            );
            failure(text, registration_advice(gpu, is_efa, registration))
        }
        Verdict::LostTwice(way, why) => {
            let text = format!("no bytes arrive by {way}. In two tries {why}, {HOST_PASSED}.");
            failure(text, delivery_advice(gpu, *way))
        }
        Verdict::WrongBytes(way) => {
            let text = format!(
                "bytes that the card took by {way} are not in the GPU's memory, {HOST_PASSED}."
            );
            failure(text, delivery_advice(gpu, *way))
        }
        Verdict::LostOnce(why) => {
            untested(&format!("{why} in the one try in which host memory passed"), "Run it again.")
        }
        Verdict::NoLink(why) => untested(
            &format!("host memory could not be reached on the link: {why}"),
            "Mend the link first, or run it again.",
        ),
        Verdict::Hindered(obstacle) => {
            let (why, advice) = hindrance(obstacle);
            untested(&why, advice)
        }
        Verdict::NotCapable => untested(
            "the driver offers no GPUDirect RDMA on this model",
            "Jobs copy through the host here. Leave out --gpu.",
        ),
        Verdict::NoPort => untested("its rank has no port that can send", ""),
    }]
}

fn reason(refusal: &Refusal) -> &str {
    match refusal {
        Refusal::NotOfferedByGpu => "the GPU's driver does not offer it",
        Refusal::NotOfferedByCard => "the card's driver does not offer it",
        Refusal::Failed(why) | Refusal::NoRoom(why) => why,
    }
}

/// The text and the advice for a GPU that passed only by the way that NCCL would not take. NCCL
/// chooses one way for a connection's buffers, and does not fall back: recvProxyConnect in net.cc.
fn second_choice(registration: &Registration) -> Option<(String, &'static str)> {
    match (&registration.dma_buf, &registration.peer_memory) {
        (Some(Refusal::Failed(why) | Refusal::NoRoom(why)), _) => Some((
            format!(
                "peer memory works, but NCCL stops at dma-buf, which is offered and fails: {why}."
            ),
            "Set NCCL_DMABUF_ENABLE=0.",
        )),
        (_, Some(refusal)) => Some((
            format!(
                "only dma-buf works, and the job's library has it turned off. As peer memory, {}.",
                reason(refusal)
            ),
            "Set NCCL_DMABUF_ENABLE=1.",
        )),
        _ => None,
    }
}

fn registration_advice(gpu: &Gpu, is_efa: bool, registration: &Registration) -> &'static str {
    let mut refusals = registration.dma_buf.iter().chain(&registration.peer_memory);
    match (gpu.vendor, &registration.dma_buf) {
        _ if refusals.any(|it| matches!(it, Refusal::NoRoom(_))) => {
            "The suspects are the GPU's BAR1 window, which may be small or full, and the job's memlock limit."
        }
        _ if is_efa => {
            "Have the admin install AWS's current EFA driver and NVIDIA's open kernel modules. The instance type must offer GPUDirect RDMA."
        }
        (Vendor::Amd, _) => {
            "Have the admin install amdgpu and a card driver that have peer memory, or a kernel with CONFIG_PCI_P2PDMA and CONFIG_DMABUF_MOVE_NOTIFY for dma-buf."
        }
        (Vendor::Nvidia, Some(Refusal::NotOfferedByGpu)) => {
            "Have the admin run `modprobe nvidia-peermem`, which needs a card driver with peer memory such as DOCA's, or install NVIDIA's open kernel modules, which offer dma-buf."
        }
        (Vendor::Nvidia, Some(Refusal::NotOfferedByCard)) => {
            "Have the admin run `modprobe nvidia-peermem`, which needs a card driver with peer memory such as DOCA's. Dma-buf needs Linux 5.12, rdma-core 34 and a card that supports it."
        }
        (Vendor::Nvidia, _) if gpu.is_coherent => {
            "Have the admin read the kernel's log, and run `rdma_topo check`. NVIDIA's driver may need NVreg_GrdmaPciTopoCheckOverride=1. Leave ACS as it is: Data Direct needs it."
        }
        (Vendor::Nvidia, _) => {
            "Have the admin read the kernel's log. On bare metal, boot with iommu=pt, or run `modprobe nvidia-peermem` and set NCCL_DMABUF_ENABLE=0."
        }
    }
}

/// A coherent GPU's host may use Data Direct on other ports or in other jobs, so it keeps its ACS.
fn delivery_advice(gpu: &Gpu, way: Way) -> &'static str {
    if gpu.is_coherent || way == Way::DataDirect {
        "Have the admin run `rdma_topo check`, and read the kernel's log for IOMMU faults. Data Direct needs ACS partly on, exactly as that tool sets it."
    } else {
        "Have the admin read the kernel's log for IOMMU faults. On bare metal, boot with iommu=pt, and turn off ACS redirect on the bridges that `rdma-health check` names. A virtual machine keeps ACS, and needs ATS on the card."
    }
}

/// Why a GPU was not tested, and the advice.
fn hindrance(Obstacle { kind, detail }: &Obstacle) -> (String, &'static str) {
    let (why, advice) = match kind {
        ObstacleKind::NoDriver => (
            "neither CUDA's nor ROCm's driver can be loaded: ",
            "Give the job libcuda.so.1 or libamdhip64.so, or leave out --gpu.",
        ),
        ObstacleKind::NoGpu => (
            "the job sees no GPU: ",
            "Ask the scheduler for GPUs, and look at CUDA_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES.",
        ),
        ObstacleKind::Busy => (
            "the GPU is in use in exclusive mode: ",
            "The job cannot use it either until that process ends.",
        ),
        ObstacleKind::OutOfMemory => {
            ("the GPU has no memory free: ", "Look for another process on that GPU.")
        }
        ObstacleKind::Interrupted => (
            "",
            "Have the admin read the kernel's log. If the driver is only slow to start, raise --timeout.",
        ),
        ObstacleKind::Other => ("", "Have the admin run `rdma-health check` there."),
    };
    (format!("{why}{detail}"), advice)
}
