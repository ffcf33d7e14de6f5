//! Maps the threads that own RDMA objects to processes, and those to their schedulers' jobs.

use std::collections::BTreeMap;
use std::path::Path;

use itertools::Itertools;
use rdma_health_probes::netlink::{self, Counts};
use rdma_health_probes::processes::{self, Process};

use super::containers;
use crate::config::Config;
use crate::node::facts::container::Contained;
use crate::node::facts::{FIRST_USER_ID, Holding, Job, Scheduled};
use crate::node::launchers::{self, Kind};
use crate::report::Holder;

const MAX_HOLDERS: usize = 5;
const MAX_ANCESTORS: usize = 32;

/// Counts of RDMA objects, by device name and then by the id of the thread that made them.
pub type Owners = BTreeMap<String, BTreeMap<u32, Counts>>;

#[derive(Clone)]
pub struct Holders {
    pub jobs: Vec<Job>,
    /// By device: the processes with the most objects on it, and whether a job is using it.
    pub devices: BTreeMap<String, (Vec<Holder>, Holding)>,
}

/// How to recognise one scheduler's jobs.
pub struct Scheduler {
    name: String,
    daemons: Vec<String>,
    job_id: fn(&Process, &[Process]) -> Option<String>,
}

/// Lists the schedulers. Two can share a daemon name (pbs_mom), so the `superseded` come last.
pub fn schedulers(config: &Config, superseded: &[&str]) -> Vec<Scheduler> {
    let listed = launchers::all(config).filter(|listed| listed.profile.kind == Kind::Scheduler);
    let scheduler = |listed: launchers::Listed| Scheduler {
        name: listed.profile.name.into(),
        daemons: listed.profile.processes.iter().map(|&name| name.into()).collect(),
        job_id: listed.job_id,
    };
    listed.sorted_by_key(|it| superseded.contains(&it.profile.name)).map(scheduler).collect()
}

pub fn identify(procfs: &Path, owners: Owners, schedulers: &[Scheduler]) -> Holders {
    let mut jobs = BTreeMap::<u32, Job>::new();
    // A cache by thread or process id. `None` stands for a process that has exited or is hidden.
    let mut known = BTreeMap::<u32, Option<Process>>::new();
    let mut look_up =
        |id| known.entry(id).or_insert_with(|| processes::inspect(procfs, id).ok()).clone();
    let mut devices = BTreeMap::new();
    for (device, threads) in owners {
        let mut holders = BTreeMap::<u32, Counts>::new();
        // Only busy devices are passed in, so one without known owners still counts as in use.
        // Either its job has just ended, or this kernel cannot list contexts.
        let mut holding = if threads.is_empty() { Holding::Unscheduled } else { Holding::Idle };
        for (thread, counts) in threads {
            let Some(process) = look_up(thread) else {
                // Only a PD or a context shows that the thread still uses the device. The counts of
                // other objects can be minutes old.
                if netlink::CHEAP_KINDS.iter().any(|kind| counts.contains_key(kind.name)) {
                    holding = holding.max(Holding::Unscheduled);
                }
                continue;
            };
            let job = jobs.entry(process.pid).or_insert_with(|| {
                let first = look_up(process.parent);
                let ancestors = std::iter::successors(first, |child| look_up(child.parent));
                let mut ancestors: Vec<_> = ancestors.take(MAX_ANCESTORS).collect();
                let container = containers::find(procfs, &process, &ancestors, look_up(1).as_ref());
                ancestors.retain(|it| it.uid == 0);
                let scheduled = scheduled(&process, &ancestors, schedulers);
                Job { scheduled, container, process, ..Job::default() }
            });
            holding = holding.max(holding_of(job));
            add(&mut job.objects, &counts);
            add(holders.entry(job.process.pid).or_default(), &counts);
        }
        let holders = holders.into_iter().map(|(pid, objects)| Holder { pid, objects });
        let largest =
            holders.sorted_by_key(|it| std::cmp::Reverse(it.objects.values().sum::<u64>()));
        devices.insert(device, (largest.take(MAX_HOLDERS).collect(), holding));
    }
    Holders { jobs: jobs.into_values().collect(), devices }
}

/// Finds a process's scheduler by a job id, or else by the daemon from which it descends.
fn scheduled(
    process: &Process,
    ancestors: &[Process],
    schedulers: &[Scheduler],
) -> Option<Scheduled> {
    let by_id = |it: &Scheduler| Some((it.name.clone(), Some((it.job_id)(process, ancestors)?)));
    let by_descent = |it: &Scheduler| {
        let is_daemon = |ancestor: &Process| it.daemons.iter().any(|name| ancestor.is_named(name));
        ancestors.iter().any(is_daemon).then(|| (it.name.clone(), None))
    };
    let found =
        schedulers.iter().find_map(by_id).or_else(|| schedulers.iter().find_map(by_descent));
    found.map(|(launcher, id)| Scheduled { launcher, id })
}

fn holding_of(job: &Job) -> Holding {
    let container = job.container.as_ref();
    // systemd can give a service its own pid namespace, which does not make it a container.
    let is_service = job.process.uid < FIRST_USER_ID
        && job.process.cgroup.service().is_some()
        && container.is_none_or(|it| it.container == Default::default());
    match job.scheduled {
        Some(_) => Holding::Job,
        None if container.is_some_and(Contained::is_pod) => Holding::Job,
        // A subnet manager or a file system holds its device permanently, and is no job.
        None if is_service => Holding::Idle,
        None => Holding::Unscheduled,
    }
}

fn add(total: &mut Counts, counts: &Counts) {
    counts.iter().for_each(|(kind, count)| *total.entry(kind.clone()).or_default() += count);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_holder_is_a_job_by_descent_and_a_service_by_its_control_group() {
        let id = "a".repeat(64);
        let quadlet = format!("/system.slice/train.service/libpod-payload-{id}");
        let pod = format!("/../../pod{}/{id}", "b".repeat(32));
        let procfs = tempfile::tempdir().unwrap();
        for (pid, parent, uid, title, cgroup) in [
            (10, 1, 0, "sge_shepherd sge_shepherd-42", "/system.slice/a.scope"),
            (11, 10, 1000, "rank", "/system.slice/a.scope"),
            (20, 1, 0, "pbs_mom", "/system.slice/pbs.service"),
            (21, 20, 0, "rank", "/system.slice/pbs.service"),
            (30, 1, 0, "opensm", "/system.slice/opensm.service"),
            (40, 1, 0, "opensm", "/user.slice/session-1.scope"),
            (50, 1, 0, "rank", &quadlet),
            (60, 1, 0, "containerd-shim", "/system.slice/containerd.service"),
            (61, 60, 0, "rank", "/system.slice/containerd.service/default/train"),
            (62, 60, 0, "rank", &pod),
        ] {
            let directory = procfs.path().join(pid.to_string());
            std::fs::create_dir(&directory).unwrap();
            for (file, text) in [
                ("status", format!("PPid:\t{parent}\nUid:\t{uid}\n")),
                ("comm", format!("{}\n", title.split(' ').next().unwrap())),
                ("cmdline", format!("{title}\0")),
                ("cgroup", format!("0::{cgroup}\n")),
                ("limits", "Limit\n".into()),
            ] {
                std::fs::write(directory.join(file), text).unwrap();
            }
        }
        let held_beside = |superseded: &[&str], pid| {
            let owners = [("mlx5_0".into(), [(pid, [("pd".into(), 1)].into())].into())].into();
            let found =
                identify(procfs.path(), owners, &schedulers(&Config::default(), superseded));
            let scheduled = found.jobs.first().and_then(|job| job.scheduled.clone());
            (found.devices["mlx5_0"].1, scheduled.map(|it| format!("{} {:?}", it.launcher, it.id)))
        };
        let held_by = |pid| held_beside(&["torque"], pid);
        assert_eq!(held_beside(&["pbs"], 21), (Holding::Job, Some("torque None".into())));
        assert_eq!(held_by(11), (Holding::Job, Some("sge Some(\"42\")".into())));
        assert_eq!(held_by(21), (Holding::Job, Some("pbs None".into())));
        assert_eq!(held_by(30), (Holding::Idle, None));
        assert_eq!(held_by(40), (Holding::Unscheduled, None));
        assert_eq!([50, 61].map(|pid| held_by(pid).0), [Holding::Unscheduled; 2]);
        assert_eq!(held_by(62).0, Holding::Job);
        assert_eq!(held_by(99), (Holding::Unscheduled, None));
    }
}
