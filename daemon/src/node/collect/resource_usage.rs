//! The objects in use on each device, and the processes that hold them.

use std::collections::BTreeMap;
use std::time::Duration;

use rdma_health_probes::netlink::{self, Kind, Netlink, Summary};
use rdma_health_probes::reader::{self, Request, Usage, or_ask};
use rdma_health_probes::{Fault, Optional};

use super::background::Background;
use super::holders::{self, Holders, Owners, Scheduler};
use super::{CycleOptions, TimedReader, containers};
use crate::node::facts::reading::{Partial, Reading};
use crate::node::facts::{Access, Hardware, Holding, Job};
use crate::node::launchers::Found;

/// The kernel lists objects one by one, and asks the driver about each QP. So CQs, QPs and MRs are
/// listed in the background, and only this often unless their number doubles.
const LISTING_INTERVAL: Duration = Duration::from_secs(5 * 60);
/// The most jobs whose files and mappings are counted: as many pids as fit into one request to the
/// privileged reader.
const MAX_MEASURED: usize = 400;

type Summaries = BTreeMap<String, Summary>;

#[derive(Default)]
pub struct ResourceUsage {
    listing: Background<Owners>,
    /// The lowest object count since the count last doubled. Twice this triggers a new listing.
    listed_total: u64,
    usage: Background<BTreeMap<u32, Usage>>,
    /// By pid: the process's objects at the last count, and how often their number has risen.
    trends: BTreeMap<u32, (u64, u32)>,
}

/// Lists who owns the objects of these kinds. A kind that the kernel cannot list is left out, as
/// contexts are before Linux 5.14.
fn list(devices: &Summaries, kinds: &[Kind]) -> Result<Owners, Fault> {
    let mut netlink = Netlink::open()?;
    let mut owners = Owners::new();
    for (name, summary) in devices {
        let threads = owners.entry(name.clone()).or_default();
        for &kind in kinds.iter().filter(|kind| summary.in_use.get(kind.name) > Some(&0)) {
            let counts = netlink.owners(summary.index, kind).optional()?;
            for (thread, count) in counts.unwrap_or_default() {
                threads.entry(thread).or_default().insert(kind.name.into(), count);
            }
        }
    }
    Ok(owners)
}

impl ResourceUsage {
    /// Sets each device's `in_use`, `holders` and `holding`. A fault leaves `holding` unknown.
    /// Also sets `namespaces_exclusive`, and returns the processes that hold RDMA objects.
    pub fn read(
        &mut self,
        reader: &mut TimedReader,
        options: CycleOptions,
        launchers: &[Found],
        mut hardware: Hardware,
    ) -> (Hardware, Partial<Vec<Job>>) {
        let devices = &mut hardware.devices;
        if !reader.roots.sysfs_is_live() {
            if !devices.is_empty() {
                reader.log.skip("netlink", "sysfs is not the live one");
            }
            return (hardware, Partial::default());
        }
        let counted = reader.sources().read("netlink", |_| {
            let mut netlink = Netlink::open()?;
            Ok((netlink.summaries()?, netlink.is_exclusive()?))
        });
        let jobs = counted.and_then(|(mut summaries, exclusive)| {
            hardware.namespaces_exclusive = exclusive;
            let mut busy = Summaries::new();
            for device in devices.iter_mut() {
                match summaries.remove(device.name()) {
                    Some(summary) if summary.in_use.get("ctx") == Some(&0) => {
                        (device.in_use, device.holding) = (summary.in_use, Holding::Idle);
                    }
                    Some(summary) => {
                        device.in_use = summary.in_use.clone();
                        busy.insert(device.name().into(), summary);
                    }
                    None if exclusive => device.access = Access::OtherNamespace,
                    None => {}
                }
            }
            if busy.is_empty() {
                self.listing.forget();
                self.usage.forget();
                self.trends.clear();
                return Reading::Value(Vec::new());
            }
            let superseded = launchers.iter().filter(|found| found.launcher.is_superseded());
            let superseded = Vec::from_iter(superseded.map(|found| found.presence.name.as_str()));
            let schedulers = holders::schedulers(options.config, &superseded);
            let holders = self.holders(reader, options.fresh, schedulers, busy);
            holders.map(|Holders { mut jobs, devices: mut held }| {
                for device in devices.iter_mut() {
                    let Some((holders, holding)) = held.remove(device.name()) else { continue };
                    // Where the kernel counts no contexts, idle devices are listed too.
                    let is_idle = holders.is_empty() && !device.in_use.contains_key("ctx");
                    device.holding = if is_idle { Holding::Idle } else { holding };
                    device.holders = holders;
                }
                self.follow_trends(&mut jobs, options.announced);
                self.measure(reader, options.fresh, &mut jobs);
                jobs
            })
        });
        (hardware, jobs.into())
    }

    fn holders(
        &mut self,
        reader: &mut TimedReader,
        fresh: bool,
        schedulers: Vec<Scheduler>,
        busy: Summaries,
    ) -> Reading<Holders> {
        let counts =
            busy.values().flat_map(|it| netlink::COSTLY_KINDS.map(|kind| it.in_use.get(kind.name)));
        let total: u64 = counts.flatten().sum();
        let has_doubled = total > 2 * self.listed_total;
        self.listed_total = if has_doubled { total } else { self.listed_total.min(total) };
        let is_due = |since, _| has_doubled || since > LISTING_INTERVAL;
        let asked = busy.clone();
        let cheap = reader
            .sources()
            .read_part("netlink", "owners", move |_| list(&asked, &netlink::CHEAP_KINDS));
        cheap.and_then(|mut owners| {
            let read = move |_: &_| list(&busy, &netlink::COSTLY_KINDS);
            // Without this listing the holders are still known, by their PDs and contexts.
            if let Reading::Value(costly) =
                self.listing.get(reader, "object_owners", fresh, is_due, read)
            {
                for (device, threads) in &mut owners {
                    for (thread, counts) in costly.get(device).into_iter().flatten() {
                        threads.entry(*thread).or_default().extend(counts.clone());
                    }
                }
            }
            reader.sources().read_part("netlink", "holders", move |roots| {
                let mut holders = holders::identify(&roots.procfs, owners, &schedulers);
                containers::name_pods(&roots.rootfs, &mut holders.jobs);
                Ok(holders)
            })
        })
    }

    /// Sets the `usage` of each job for which that is known.
    fn measure(&mut self, reader: &mut TimedReader, fresh: bool, jobs: &mut [Job]) {
        let pids: Vec<u32> = jobs.iter().take(MAX_MEASURED).map(|job| job.process.pid).collect();
        // Counting a job's mappings blocks its mmap calls, so wait longer after a slower count.
        let is_due = |since, took: Duration| since > (took * 1000).min(LISTING_INTERVAL);
        let usage = self.usage.get(reader, "job_usage", fresh, is_due, move |roots| {
            or_ask(reader::usage(roots, &pids), roots, || Request::Usage { pids: pids.clone() })
        });
        if let Reading::Value(usage) = usage {
            jobs.iter_mut().for_each(|job| job.usage = usage.get(&job.process.pid).copied());
        }
    }

    /// Sets `rises`: how often each job's object count has grown. Extra cycles for kernel events
    /// (`announced`) add none, as they come in bursts and would make a starting job look leaky.
    fn follow_trends(&mut self, jobs: &mut [Job], announced: bool) {
        let trend = |job: &mut Job| {
            let now: u64 = job.objects.values().sum();
            job.rises = match self.trends.get(&job.process.pid) {
                Some(&(before, rises)) if now >= before => {
                    rises + u32::from(now > before && !announced)
                }
                _ => 0,
            };
            (job.process.pid, (now, job.rises))
        };
        self.trends = jobs.iter_mut().map(trend).collect();
    }
}
