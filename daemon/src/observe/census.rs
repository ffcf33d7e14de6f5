//! The objects in use on each device, and the processes that hold them.

use std::collections::BTreeMap;
use std::time::Duration;

use rdma_health_probes::netlink::{self, Counts, Kind, Netlink, Summary};
use rdma_health_probes::reader::{self, Request};
use rdma_health_probes::{Reading, Roots, holders, processes};

use super::background::Background;
use super::{Cycle, daemons};
use crate::model::facts::{Access, Job};
use crate::model::report::Holder;

/// The kernel lists objects one by one, and asks the driver about each QP. So CQs, QPs and MRs are
/// listed beside the cycle, and only this often unless their number doubles.
const LISTING_INTERVAL: Duration = Duration::from_secs(5 * 60);
const MAX_HOLDERS: usize = 5;
/// As many as fit into one request to the reader.
const MAX_MEASURED: usize = 400;

/// Objects by device, and by the thread that made them.
type Owners = BTreeMap<String, BTreeMap<u32, Counts>>;
/// By device: those with the most objects, and whether any holder is a job.
type Holders = BTreeMap<String, (Vec<Holder>, bool)>;
type Summaries = BTreeMap<String, Summary>;

#[derive(Default)]
pub struct Census {
    listing: Background<Owners>,
    /// The fewest objects that there have been since their number last doubled.
    listed_total: u64,
    usage: Background<BTreeMap<u32, holders::Usage>>,
    /// By pid: its objects at the last count, and how often they have risen.
    trends: BTreeMap<u32, (u64, u32)>,
}

fn list(devices: &Summaries, kinds: &[Kind]) -> Reading<Owners> {
    let mut netlink = Netlink::open()?;
    let mut owners = Owners::new();
    for (name, summary) in devices {
        let threads = owners.entry(name.clone()).or_default();
        for &kind in kinds.iter().filter(|kind| summary.in_use.get(kind.name) > Some(&0)) {
            for (thread, count) in netlink.owners(summary.index, kind)? {
                threads.entry(thread).or_default().insert(kind.name.into(), count);
            }
        }
    }
    Ok(owners)
}

impl Census {
    pub fn take(&mut self, cycle: &mut Cycle) {
        if cycle.facts.devices.is_empty() {
            return;
        }
        if !cycle.sysfs_is_live {
            return cycle.guard.skip("netlink", "sysfs is not the live one");
        }
        let counted = cycle.guard.read("netlink", |_| {
            let mut netlink = Netlink::open()?;
            Ok((netlink.summaries()?, netlink.namespaces_exclusive() == Some(true)))
        });
        let Ok((mut summaries, exclusive)) = counted else { return };
        cycle.facts.namespaces_exclusive = exclusive;
        for device in &mut cycle.facts.devices {
            match summaries.get(device.name()) {
                Some(summary) => {
                    (device.in_use, device.held) = (summary.in_use.clone(), Some(false))
                }
                None if exclusive => device.access = Access::OtherNamespace,
                None => {}
            }
        }
        let devices = &cycle.facts.devices;
        summaries.retain(|name, summary| {
            summary.in_use.get("ctx") != Some(&0)
                && devices.iter().any(|device| device.name() == name)
        });
        if summaries.is_empty() {
            self.listing.forget();
            self.usage.forget();
            self.trends.clear();
            return;
        }
        let counts_contexts = summaries.values().any(|summary| summary.in_use.contains_key("ctx"));
        let busy: Vec<String> = summaries.keys().cloned().collect();
        let found = self.owners(cycle, summaries).and_then(|owners| {
            cycle.guard.read_part("netlink", "holders", move |roots| {
                Ok(identify(roots, owners, counts_contexts))
            })
        });
        let (mut jobs, mut by_device) = found.unwrap_or_default();
        for device in
            cycle.facts.devices.iter_mut().filter(|device| busy.contains(&device.sysfs.name))
        {
            (device.holders, device.held) = by_device
                .remove(device.name())
                .map_or((Vec::new(), None), |(holders, held)| (holders, Some(held)));
        }
        self.follow_trends(&mut jobs);
        self.measure(cycle, &mut jobs);
        cycle.facts.jobs = jobs;
    }

    fn owners(&mut self, cycle: &mut Cycle, busy: Summaries) -> Reading<Owners> {
        let counts =
            busy.values().flat_map(|it| netlink::MANY.map(|kind| it.in_use.get(kind.name)));
        let total: u64 = counts.flatten().sum();
        let asked = busy.clone();
        let mut owners =
            cycle.guard.read_part("netlink", "owners", move |_| list(&asked, &netlink::FEW))?;
        let has_doubled = total > 2 * self.listed_total;
        self.listed_total = if has_doubled { total } else { self.listed_total.min(total) };
        let is_due = |since, _| has_doubled || since > LISTING_INTERVAL;
        let listed =
            self.listing.get(cycle, "object_owners", is_due, move |_| list(&busy, &netlink::MANY));
        for (device, threads) in &mut owners {
            for (thread, counts) in listed.get(device).into_iter().flatten() {
                threads.entry(*thread).or_default().extend(counts.clone());
            }
        }
        Ok(owners)
    }

    fn measure(&mut self, cycle: &mut Cycle, jobs: &mut [Job]) {
        let pids: Vec<u32> = jobs.iter().take(MAX_MEASURED).map(|job| job.process.pid).collect();
        // Counting a job's mappings holds up its own mmap calls, so it gets a thousandth of the time.
        let is_due = |since, took: Duration| since > (took * 1000).min(LISTING_INTERVAL);
        let usage = self.usage.get(cycle, "job_usage", is_due, move |roots| {
            reader::or_ask(reader::usage(roots, &pids), roots, || Request::Usage {
                pids: pids.clone(),
            })
        });
        jobs.iter_mut().for_each(|job| job.usage = usage.get(&job.process.pid).copied());
    }

    fn follow_trends(&mut self, jobs: &mut [Job]) {
        let trend = |job: &mut Job| {
            let now: u64 = job.objects.values().sum();
            job.rises = match self.trends.get(&job.process.pid) {
                Some(&(before, rises)) if now >= before => rises + u32::from(now > before),
                _ => 0,
            };
            (job.process.pid, (now, job.rises))
        };
        self.trends = jobs.iter_mut().map(trend).collect();
    }
}

fn add(total: &mut Counts, counts: &Counts) {
    counts.iter().for_each(|(kind, count)| *total.entry(kind.clone()).or_default() += count);
}

fn identify(roots: &Roots, owners: Owners, counts_contexts: bool) -> (Vec<Job>, Holders) {
    let mut jobs = BTreeMap::<u32, Job>::new();
    let mut pids = BTreeMap::<u32, Option<u32>>::new();
    let mut devices = BTreeMap::new();
    for (device, threads) in owners {
        let mut holders = BTreeMap::<u32, Counts>::new();
        // It was in use a moment ago, so its counts may be those of a job that has just ended.
        let mut held = threads.is_empty() && counts_contexts;
        for (thread, counts) in threads {
            let pid = pids.entry(thread).or_insert_with(|| {
                let process = processes::read(&roots.procfs, thread)?;
                let pid = process.pid;
                let scheduled = holders::scheduler_job(&roots.procfs, &process);
                jobs.entry(pid).or_insert(Job { process, scheduled, ..Job::default() });
                Some(pid)
            });
            let Some(job) = pid.and_then(|pid| jobs.get_mut(&pid)) else {
                // Hidden from us, or exiting. Whoever uses a device has a PD or a context.
                held |= netlink::FEW.iter().any(|kind| counts.contains_key(kind.name));
                continue;
            };
            // A subnet manager or a file system holds its device for good.
            let is_service = !daemons::is_a_persons(&job.process)
                && job.scheduled.is_none()
                && job.process.cgroup.service().is_some();
            held |= !is_service;
            add(&mut job.objects, &counts);
            add(holders.entry(job.process.pid).or_default(), &counts);
        }
        let mut holders: Vec<Holder> =
            holders.into_iter().map(|(pid, objects)| Holder { pid, objects }).collect();
        holders.sort_by_key(|holder| std::cmp::Reverse(holder.objects.values().sum::<u64>()));
        holders.truncate(MAX_HOLDERS);
        devices.insert(device, (holders, held));
    }
    (jobs.into_values().collect(), devices)
}
