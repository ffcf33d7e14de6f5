//! The objects in use on each device, and the processes that hold them.

use std::collections::BTreeMap;
use std::time::Duration;

use rdma_health_probes::holders::Usage;
use rdma_health_probes::netlink::{self, Kind, Netlink, Summary};
use rdma_health_probes::reader::{self, Request, or_ask};
use rdma_health_probes::{Fault, Optional};

use super::CycleOptions;
use super::background::Background;
use super::holders::{self, Holders, Owners};
use super::timed_reader::TimedReader;
use crate::node::facts::reading::{Partial, Reading};
use crate::node::facts::{Access, Hardware, Holding, Job};

/// The kernel lists objects one by one, and asks the driver about each QP. So CQs, QPs and MRs are
/// listed beside the cycle, and only this often unless their number doubles.
const LISTING_INTERVAL: Duration = Duration::from_secs(5 * 60);
/// As many as fit into one request to the reader.
const MAX_MEASURED: usize = 400;

type Summaries = BTreeMap<String, Summary>;

pub struct ResourceUsage {
    listing: Background<Owners>,
    /// The fewest objects that there have been since their number last doubled.
    listed_total: u64,
    usage: Background<BTreeMap<u32, Usage>>,
    /// By pid: its objects at the last count, and how often they have risen.
    trends: BTreeMap<u32, (u64, u32)>,
}

impl Default for ResourceUsage {
    fn default() -> Self {
        Self {
            listing: Background::new("object_owners"),
            listed_total: 0,
            usage: Background::new("job_usage"),
            trends: BTreeMap::new(),
        }
    }
}

/// Leaves out a kind that the kernel cannot list, as contexts before Linux 5.14.
fn list(devices: &Summaries, kinds: &[Kind]) -> Result<Owners, Fault> {
    let mut netlink = Netlink::open()?;
    let mut owners = Owners::new();
    for (name, summary) in devices {
        let threads = owners.entry(name.clone()).or_default();
        for &kind in kinds.iter().filter(|kind| summary.in_use.get(kind.name) > Some(&0)) {
            for (thread, count) in
                netlink.owners(summary.index, kind).optional()?.unwrap_or_default()
            {
                threads.entry(thread).or_default().insert(kind.name.into(), count);
            }
        }
    }
    Ok(owners)
}

impl ResourceUsage {
    /// Fills in each device's counts and holders, and returns the processes. `aside` are the
    /// launchers that stand aside for another.
    pub fn take(
        &mut self,
        reader: &mut TimedReader,
        options: CycleOptions,
        aside: &[&str],
        hardware: &mut Hardware,
    ) -> Partial<Vec<Job>> {
        if !reader.roots.sysfs_is_live() {
            if !hardware.devices.is_empty() {
                reader.log.skip("netlink", "sysfs is not the live one");
            }
            return Partial::default();
        }
        // With no device left, the namespaces' mode is still worth a word.
        if hardware.devices.is_empty() && hardware.seen.is_empty() {
            return Partial::default();
        }
        self.count(reader, options, aside, hardware).into()
    }

    fn count(
        &mut self,
        reader: &mut TimedReader,
        options: CycleOptions,
        aside: &[&str],
        hardware: &mut Hardware,
    ) -> Reading<Vec<Job>> {
        let counted = reader.sources().read("netlink", |_| {
            let mut netlink = Netlink::open()?;
            Ok((netlink.summaries()?, netlink.is_exclusive()?))
        });
        counted.and_then(|(mut summaries, exclusive)| {
            hardware.namespaces_exclusive = exclusive;
            summaries.retain(|name, _| hardware.device(name).is_some());
            for device in hardware.devices.iter_mut() {
                match summaries.get(device.name()) {
                    Some(summary) if summary.in_use.get("ctx") == Some(&0) => {
                        (device.in_use, device.holding) = (summary.in_use.clone(), Holding::Idle);
                        summaries.remove(device.name());
                    }
                    Some(summary) => device.in_use = summary.in_use.clone(),
                    None if exclusive => device.access = Access::OtherNamespace,
                    None => {}
                }
            }
            if summaries.is_empty() {
                self.listing.forget();
                self.usage.forget();
                self.trends.clear();
                return Reading::Value(Vec::new());
            }
            self.holders(reader, options, aside, summaries).map(
                |Holders { mut jobs, mut devices }| {
                    for device in hardware.devices.iter_mut() {
                        let Some((holders, holding)) = devices.remove(device.name()) else {
                            continue;
                        };
                        // A kernel that counts no contexts has every device listed, idle ones too.
                        let is_idle = holders.is_empty() && !device.in_use.contains_key("ctx");
                        (device.holders, device.holding) =
                            (holders, if is_idle { Holding::Idle } else { holding });
                    }
                    self.follow_trends(&mut jobs, options.announced);
                    self.measure(reader, options.fresh, &mut jobs);
                    jobs
                },
            )
        })
    }

    fn holders(
        &mut self,
        reader: &mut TimedReader,
        options: CycleOptions,
        aside: &[&str],
        busy: Summaries,
    ) -> Reading<Holders> {
        let counts =
            busy.values().flat_map(|it| netlink::COSTLY_KINDS.map(|kind| it.in_use.get(kind.name)));
        let total: u64 = counts.flatten().sum();
        let has_doubled = total > 2 * self.listed_total;
        self.listed_total = if has_doubled { total } else { self.listed_total.min(total) };
        let is_due = |since, _| has_doubled || since > LISTING_INTERVAL;
        let asked = busy.clone();
        let few = reader
            .sources()
            .read_part("netlink", "owners", move |_| list(&asked, &netlink::CHEAP_KINDS));
        few.and_then(|mut owners| {
            let many = self
                .listing
                .get(reader, options.fresh, is_due, move |_| list(&busy, &netlink::COSTLY_KINDS));
            for (device, threads) in &mut owners {
                for (thread, counts) in
                    many.for_display().and_then(|it| it.get(device)).into_iter().flatten()
                {
                    threads.entry(*thread).or_default().extend(counts.clone());
                }
            }
            let schedulers = holders::schedulers(options.config, aside);
            reader.sources().read_part("netlink", "holders", move |roots| {
                let mut holders = holders::identify(&roots.procfs, owners, &schedulers);
                super::containers::name_pods(&roots.rootfs, &mut holders.jobs);
                Ok(holders)
            })
        })
    }

    fn measure(&mut self, reader: &mut TimedReader, fresh: bool, jobs: &mut [Job]) {
        let pids: Vec<u32> = jobs.iter().take(MAX_MEASURED).map(|job| job.process.pid).collect();
        // Counting a job's mappings holds up its own mmap calls, so it gets a thousandth of the time.
        let is_due = |since, took: Duration| since > (took * 1000).min(LISTING_INTERVAL);
        let usage = self.usage.get(reader, fresh, is_due, move |roots| {
            or_ask(reader::usage(roots, &pids), roots, || Request::Usage { pids: pids.clone() })
        });
        for job in jobs {
            job.usage = usage.for_display().and_then(|usage| usage.get(&job.process.pid)).copied();
        }
    }

    /// Cycles in quick succession would make a leak of any job that is starting.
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
