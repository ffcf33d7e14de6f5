//! A Slurm task gets slurmd's limits, then PAM's if UsePAM is on, then the submitter's soft limits.

use rdma_health_probes::packages::Version;
use rdma_health_probes::slurm_conf::SlurmConf;

use super::{Kind, Launcher, inheriting};
use crate::launchers::predict::{Chain, Chains, EachChain, Job, Node, Oddity, Remedy, pam};
use crate::model::report::{Bounds, Limit, Resource};
use crate::model::text;

pub const NAME: &str = "slurm";
/// From here on, a submitter's limit above the hard limit is cut down to it, where it was dropped.
const CUTS_DOWN: Version = Version(21, 8, 7);

pub fn launcher() -> Launcher<'static> {
    Launcher {
        restart_disturbs: "Running jobs outlive the restart, with their old limits.",
        at_start: |chains| {
            let hard = chains.nofile.bounds().hard;
            let source = "slurmd raises its soft limit as it starts";
            chains.nofile.adjust(source, None, Bounds { soft: hard, hard });
        },
        for_job,
        ..inheriting(NAME, "Slurm jobs", Kind::Scheduler, &["slurmd"], &["slurmd.service"])
    }
}

pub fn propagates(conf: &SlurmConf, resource: Resource) -> bool {
    conf.propagated.contains(&resource.constant())
}

fn for_job(node: &Node, job: &Job, chains: &mut Chains) {
    let conf = match &node.facts.slurm_conf {
        Some(Ok(conf)) => conf,
        Some(Err(fault)) => return chains.lose(&fault.detail),
        None => return chains.lose("slurm.conf was not read"),
    };
    if let Some(at) = &conf.use_pam {
        chains.note("UsePAM is on", Some(at));
        pam::apply(node, node.facts.slurm_pam.as_ref(), job.user, chains);
    }
    for resource in Resource::ALL {
        propagate(node, conf, resource, job, &mut chains[resource]);
    }
    if let Some(at) = &conf.vsize_factor {
        let source = "VSizeFactor sets it from the job's memory";
        chains.address_space.set(source, Some(at), Bounds::UNKNOWN, Remedy::None);
        chains.address_space.from_submitter = false;
    }
    if let (Some(ignored), Some(_)) = (&conf.propagate, &conf.propagate_except) {
        chains.memlock.oddities.push(Oddity::no_effect(
            format!("PropagateResourceLimits={}", ignored.text),
            Some(&ignored.at),
            "Slurm ignores it beside PropagateResourceLimitsExcept",
        ));
    }
}

fn propagate(node: &Node, conf: &SlurmConf, resource: Resource, job: &Job, chain: &mut Chain) {
    let at = conf.propagate_except.as_ref().or(conf.propagate.as_ref()).map(|value| &value.at);
    if !propagates(conf, resource) {
        return chain.note(format!("Slurm does not propagate {}", resource.constant()), at);
    }
    chain.from_submitter = true;
    let given = job.submitter_memlock.filter(|_| resource == Resource::Memlock);
    let sent = given.unwrap_or(Limit::Unlimited);
    let Bounds { soft: own, hard } = chain.bounds();
    let soft = match (hard, node.facts.packages.slurm) {
        (None, _) => None,
        (Some(hard), _) if sent <= hard => Some(sent),
        (_, Some(version)) if version >= CUTS_DOWN => hard,
        (_, Some(_)) => own,
        (_, None) if own == hard => hard,
        (_, None) => {
            let source = "Slurm's version decides this, and is not known: set slurm.version";
            return chain.set(source, None, Bounds { soft: None, hard }, Remedy::None);
        }
    };
    let bounds = Bounds { soft, hard };
    if given.is_some() && soft == given && soft != hard {
        let source = format!("Slurm propagates the submitter's {}", text::limit(resource, given));
        chain.set(source, at, bounds, Remedy::Submitter);
    } else {
        chain.adjust("Slurm propagates the submitter's limit, up to the hard one", at, bounds);
    }
}
