//! The child's side of a trial: take on the job's limits, then allocate and connect like a rank.

use std::ffi::c_uint;
use std::fs::File;

use nix::errno::Errno;

use super::abi::{ACCESS_LOCAL_WRITE, QPT_RC, QPT_UD};
use super::library::{Buffer, Context, Cq, Device, Pd, Qp, Verbs};
use super::{Caps, Event, Failure, Load, Path, Request, Step, Target, outcome};
use crate::limit::Resource;
use crate::{Fault, FaultKind, Reading, process, processes};

/// The size of the test's CQ, which is the size that UCX asks for.
const CQ_ENTRIES: i32 = 4096;
const SEND_DEPTH: u32 = 16;

pub fn perform(request: &str) {
    let request = serde_json::from_str(request)
        .map_err(|error| Fault::malformed("the trial's request", error));
    if let Err(fault) = request.and_then(|request| try_devices(&request)) {
        report(&Event::NotRun(fault));
    }
}

fn report(event: &Event) {
    // The leading newline ends any unfinished line that a provider has printed.
    println!("\n{}", serde_json::to_string(event).unwrap_or_default());
}

fn try_devices(request: &Request) -> Reading<()> {
    let Request { paths, as_caller, .. } = request;
    let skipped = |what: &str, error| FaultKind::Skipped.because(format!("cannot {what}: {error}"));
    let imposed = request.load.filter(|_| !as_caller);
    if let Some(load) = imposed {
        process::set_soft_limit(Resource::Memlock, load.memlock)
            .map_err(|error| skipped("raise its own memlock limit that far", error))?;
    }
    if *as_caller {
        process::become_helper().map_err(|error| skipped("tie itself to its parent", error))?;
    } else {
        process::drop_privileges(request.user.as_ref())
            .map_err(|error| skipped("become an unprivileged user", error))?;
    }
    let Some(first) = request.devices.first() else { return Ok(()) };
    report(&Event::Begin { device: first.name.clone(), step: Step::List });
    let verbs = Verbs::load().map_err(|error| FaultKind::Absent.because(error))?;
    let listed = verbs.devices();
    // The nofile and address-space limits are set only now, so that loading libibverbs and its
    // providers does not count against the job.
    let late = imposed.map(|it| [(Resource::Nofile, it.nofile), (Resource::As, it.address_space)]);
    for (resource, limit) in late.into_iter().flatten() {
        let Some(limit) = limit else { continue };
        process::set_soft_limit(resource, limit.min(process::own_hard_limit(resource)))
            .map_err(|error| skipped("set its limits", error))?;
    }
    let mut rank =
        Rank { verbs, buffer: None, pinned_bytes: 0, step: Step::List, ready: Vec::new() };
    for target in &request.devices {
        let list = listed.as_ref().map_err(|&errno| errno);
        let device = list.and_then(|list| list.get(&target.name).copied().ok_or(Errno::ENOENT));
        let failure = rank.try_device(target, device, request.load.as_ref()).err();
        let failure =
            failure.map(|errno| Failure { step: rank.step, errno: outcome::Errno::of(errno) });
        let (device, pinned_bytes) = (target.name.clone(), rank.pinned_bytes);
        report(&Event::Finished { device, failure, pinned_bytes });
    }
    // Paths are tried last, so that their extra QPs do not use up the memlock limit under test.
    rank.ready.retain(|queues| paths.contains_key(&queues.device));
    for queues in &mut rank.ready {
        let device = queues.device.clone();
        report(&Event::Begin { device: device.clone(), step: Step::Rtr });
        let mtu = |path: &Path| Some((path.port, path.active_mtu(&rank.verbs, &queues.context)?));
        let mtus = paths[&device].iter().filter_map(mtu).collect();
        report(&Event::Mtus { device: device.clone(), mtus });
        let tried = paths[&device].iter().filter_map(|path| queues.connect(&rank.verbs, path));
        report(&Event::Connected { paths: tried.collect(), device });
    }
    for Queues { device, pd, .. } in rank.ready {
        report(&Event::DmaBuf { device, is_taken: rank.verbs.takes_dma_buf(&pd) });
    }
    Ok(())
}

/// The verbs objects that were allocated on one device.
struct Queues {
    device: String,
    context: Context,
    pd: Pd,
    cq: Cq,
    /// The type of the device's QPs: RC, or UD on EFA.
    kind: c_uint,
    unused_qp: Option<Qp>,
}

impl Queues {
    /// Returns `None` if the path could not be tried. Each path gets a new QP, because not every
    /// driver lets a QP be connected twice.
    fn connect(&mut self, verbs: &Verbs, path: &Path) -> Option<(Path, Option<outcome::Errno>)> {
        let port = path.current_port(verbs, &self.context)?;
        let new_qp = || verbs.create_qp(&self.pd, &self.cq, self.kind, SEND_DEPTH).ok();
        let qp = self.unused_qp.take().or_else(new_qp)?;
        let refusal = path.connect(verbs, &qp, &port).err();
        // The error does not count as a refusal if the port changed during the call.
        if refusal.is_some() {
            path.current_port(verbs, &self.context)?;
        }
        Some((*path, refusal.map(outcome::Errno::of)))
    }
}

/// Holds the resources of all devices at once, as a rank of a job does.
struct Rank {
    verbs: Verbs,
    buffer: Option<Buffer>,
    pinned_bytes: u64,
    step: Step,
    /// The queues of the devices that have passed every allocation.
    ready: Vec<Queues>,
}

impl Rank {
    fn begin(&mut self, target: &Target, step: Step) {
        self.step = step;
        report(&Event::Begin { device: target.name.clone(), step });
    }

    fn try_device(
        &mut self,
        target: &Target,
        device: Result<Device, Errno>,
        load: Option<&Load>,
    ) -> Result<(), Errno> {
        self.step = Step::List;
        let device = device?;
        self.begin(target, Step::Open);
        if let Some(node) = &target.node {
            // Open the uverbs node first: on failure libibverbs would wait 5 s and lose the errno.
            let opened = File::options().read(true).write(true).open(node);
            opened.map_err(|error| Errno::from_raw(error.raw_os_error().unwrap_or(0)))?;
        }
        let pinned_before = kernel_pinned_bytes();
        let context = self.verbs.open(device)?;
        let attributes = self.verbs.query(&context)?;
        report(&Event::Caps { device: target.name.clone(), caps: attributes.caps() });
        let Some(load) = load else { return Ok(()) };

        self.begin(target, Step::Pd);
        let pd = self.verbs.alloc_pd(&context)?;
        self.begin(target, Step::Cq);
        let cq = self.verbs.create_cq(&context, CQ_ENTRIES.min(attributes.max_cqe))?;
        self.begin(target, Step::Qp);
        let kind = if attributes.lacks_rc() { QPT_UD } else { QPT_RC };
        let qp = self.verbs.create_qp(&pd, &cq, kind, SEND_DEPTH)?;
        let queue_bytes = kernel_pinned_bytes()
            .zip(pinned_before)
            .map_or(0, |(now, before)| now.saturating_sub(before));
        self.pinned_bytes += queue_bytes;

        self.begin(target, Step::Map);
        let page = rustix::param::page_size() as u64;
        // Map the full size, as a job would. Only the first chunk ever becomes resident.
        let length = load.bytes_per_device.max(page) as usize;
        let buffer = self.buffer.take().map_or_else(|| Buffer::map(length), Ok)?;
        self.begin(target, Step::Mr);
        let buffer = self.buffer.insert(buffer);
        let chunk = chunk_bytes(load.bytes_per_device, &attributes.caps(), page);
        let mut left = load.bytes_per_device.saturating_sub(queue_bytes) / page * page;
        while left > 0 {
            let length = left.min(chunk);
            self.verbs.register(&pd, buffer, length as usize, ACCESS_LOCAL_WRITE)?;
            self.pinned_bytes += length;
            left -= length;
        }
        let device = target.name.clone();
        self.ready.push(Queues { device, context, pd, cq, kind, unused_qp: Some(qp) });
        Ok(())
    }
}

/// The size of each MR. The kernel charges a page to the memlock limit each time it is registered,
/// so small MRs over one chunk test the limit with little RAM. At most `max_mr` / 4 MRs are needed.
fn chunk_bytes(total: u64, caps: &Caps, page: u64) -> u64 {
    let cap = |name: &str| caps.get(name).copied().filter(|&cap| cap > 0).unwrap_or(u64::MAX);
    let small = (total / 64).clamp(1 << 20, 2 << 20);
    let few_enough = total.div_ceil((cap("max_mr") / 4).max(1)).next_multiple_of(page);
    (small.max(few_enough).min(cap("max_mr_size")) / page).max(1) * page
}

/// Reads VmPin, which is the counter that the kernel compares with the memlock limit.
fn kernel_pinned_bytes() -> Option<u64> {
    processes::inspect("/proc".as_ref(), std::process::id()).ok()?.pinned_bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn registrations_are_small_unless_the_device_has_few_mrs() {
        const MIB: u64 = 1 << 20;
        for (total, max_mr, max_mr_size, expected) in [
            (48 * MIB, 1 << 24, u64::MAX, MIB),
            (1024 * MIB, 1 << 24, u64::MAX, 2 * MIB),
            (1024 * MIB, 256, u64::MAX, 16 * MIB),
            (48 * MIB, 1, u64::MAX, 48 * MIB),
            (48 * MIB, 0, 0, MIB),
            (48 * MIB, 1 << 24, 65536, 65536),
        ] {
            let caps = [("max_mr".into(), max_mr), ("max_mr_size".into(), max_mr_size)].into();
            assert_eq!(chunk_bytes(total, &caps, 4096), expected, "{total} of {max_mr}");
        }
    }
}
