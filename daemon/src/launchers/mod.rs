//! The ways in which a process gets started on a node. A new one is a line in [`BUILT_IN`],
//! and a file if it does more to a job's limits than hand down its own.

pub mod predict;
pub mod sge;
pub mod slurm;
pub mod ssh;

use crate::config::{AddedLauncher, Config};
use crate::launchers::predict::{Chains, Job, Node};
use crate::model::report::{Bounds, Limit};

pub const CURRENT: &str = "current";
pub const SYSTEMD: &str = "systemd";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Its execution daemon makes a host a compute node.
    Scheduler,
    Login,
    /// Run by users for themselves.
    Private,
    /// Starts RDMA jobs only at some sites, so its limits are shown and not judged.
    Other,
    /// From the configuration.
    Added,
}

#[derive(Clone)]
pub struct Launcher<'a> {
    pub name: &'a str,
    /// What it starts, as the subject of a sentence.
    pub jobs: &'a str,
    pub kind: Kind,
    pub processes: Vec<&'a str>,
    /// Services that start it, and sockets that start those.
    pub units: Vec<&'a str>,
    pub restart_disturbs: &'a str,
    /// What the daemon does to its own limits as it starts.
    pub at_start: fn(&mut Chains),
    /// What happens to them between the daemon and a job.
    pub for_job: fn(&Node, &Job, &mut Chains),
}

fn inheriting(
    name: &'static str,
    jobs: &'static str,
    kind: Kind,
    processes: &'static [&'static str],
    units: &'static [&'static str],
) -> Launcher<'static> {
    Launcher {
        name,
        jobs,
        kind,
        processes: processes.into(),
        units: units.into(),
        restart_disturbs: "The restart may end what it is running, so drain the node first.",
        at_start: |_| {},
        for_job: |_, _, _| {},
    }
}

#[rustfmt::skip]
const BUILT_IN: [fn() -> Launcher<'static>; 10] = [
    slurm::launcher,
    sge::launcher,
    pbs,
    || inheriting("lsf", "LSF jobs", Kind::Scheduler, &["sbatchd", "res"], &["lsfd-sbatchd.service", "lsfd.service"]),
    ssh::launcher,
    || inheriting("mpd", "Jobs under mpd", Kind::Private, &["mpd", "mpd.py"], &[]),
    || inheriting("containerd", "containerd's containers", Kind::Other, &["containerd"], &["containerd.service"]),
    || inheriting("docker", "Docker's containers", Kind::Other, &["dockerd"], &["docker.service", "docker.socket"]),
    || inheriting(SYSTEMD, "Services", Kind::Other, &[], &[]),
    || inheriting(CURRENT, "Programs started from this shell", Kind::Other, &[], &[]),
];

fn pbs() -> Launcher<'static> {
    Launcher {
        at_start: |chains| {
            let unlimited = Bounds::both(Limit::Unlimited);
            for chain in [&mut chains.memlock, &mut chains.nproc] {
                chain.adjust("pbs_mom raises it as it starts", None, unlimited);
            }
        },
        ..inheriting("pbs", "PBS jobs", Kind::Scheduler, &["pbs_mom"], &["pbs.service"])
    }
}

fn added(added: &AddedLauncher) -> Launcher<'_> {
    let kind = if added.any_user { Kind::Private } else { Kind::Added };
    Launcher {
        name: &added.name,
        processes: added.process.as_deref().into_iter().collect(),
        units: added.unit.as_deref().into_iter().collect(),
        ..inheriting("", "Jobs", kind, &[], &[])
    }
}

pub fn all(config: &Config) -> impl Iterator<Item = Launcher<'_>> {
    BUILT_IN.into_iter().map(|make| make()).chain(config.launchers.iter().map(added))
}
