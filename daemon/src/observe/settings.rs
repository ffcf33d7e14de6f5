//! The configuration of sshd, PAM, Slurm and Grid Engine, for the launchers that are there.

use std::time::SystemTime;

use rdma_health_probes::child::Runner;
use rdma_health_probes::packages::{self, Packages};
use rdma_health_probes::processes::Process;
use rdma_health_probes::reader::{self, Request};
use rdma_health_probes::sge::{self, ExecdParams, Installation};
use rdma_health_probes::{FaultKind, Reading, pam, slurm_conf, sshd};

use super::Cycle;
use super::cache::Cache;
use crate::config::Config;
use crate::launchers;
use crate::model::facts::Facts;

/// Tells one run of a daemon from the next.
type Run = Option<(u32, Option<u64>)>;

pub struct Settings {
    slurmd: Runner,
    qconf: Runner,
    packages: Cache<(Option<SystemTime>, Run), Packages>,
    execd_params: Cache<(Installation, Run), ExecdParams>,
}

fn daemon(facts: &Facts, launcher: &str) -> Option<Process> {
    Some(facts.launcher(launcher)?.daemons.first()?.process.clone())
}

fn run(daemon: Option<&Process>) -> Run {
    daemon.map(|daemon| (daemon.pid, daemon.started))
}

fn pam_stack(cycle: &mut Cycle, service: &str) -> Reading<pam::Stack> {
    let owned = service.to_owned();
    cycle.guard.read_part("pam", service, move |roots| {
        reader::or_ask(pam::read(&roots.rootfs, &owned), roots, || Request::Pam {
            service: owned.clone(),
        })
    })
}

impl Settings {
    pub fn new(config: &Config) -> Self {
        let (packages, execd_params) = Default::default();
        Self {
            slurmd: super::helper_runner(config),
            qconf: super::helper_runner(config),
            packages,
            execd_params,
        }
    }

    pub fn read(&mut self, cycle: &mut Cycle) {
        self.read_packages(cycle);
        read_ssh(cycle);
        read_slurm(cycle);
        self.read_sge(cycle);
        let facts = &mut cycle.facts;
        let has_slurm_conf = facts.has_slurm_conf();
        let hidden_sshd = facts.processes_fault.is_some() && matches!(facts.sshd, Some(Ok(_)));
        facts.launchers.retain(|launcher| {
            launcher.is_in_use()
                || launcher.unit.is_some()
                || (launcher.name == launchers::slurm::NAME && has_slurm_conf)
                || (launcher.name == launchers::ssh::NAME && hidden_sshd)
        });
    }

    fn read_packages(&mut self, cycle: &mut Cycle) {
        let slurmd = daemon(&cycle.facts, launchers::slurm::NAME);
        let key = (packages::stamp(&cycle.guard.roots.rootfs), run(slurmd.as_ref()));
        let (runner, given) = (self.slurmd.clone(), cycle.config.slurm.version);
        let packages = self.packages.get(cycle.guard, "packages", key, |guard| {
            guard.read("packages", move |roots| {
                let packages = packages::read(&roots.rootfs);
                let can_ask = slurmd.is_some() && roots.rootfs.is_live();
                let asked = || can_ask.then(|| packages::slurmd_version(&runner)).flatten();
                Ok(Packages { slurm: given.or(packages.slurm).or_else(asked), ..packages })
            })
        });
        cycle.facts.packages = packages.unwrap_or_default();
    }

    fn read_sge(&mut self, cycle: &mut Cycle) {
        let name = launchers::sge::NAME;
        let execd = daemon(&cycle.facts, name);
        let (config, execd_run) = (cycle.config.clone(), run(execd.as_ref()));
        let installation = cycle.guard.read("sge", move |roots| {
            let given = |key: &Option<String>, variable| {
                key.clone().or_else(|| std::env::var(variable).ok())
            };
            let cell = given(&config.sge.cell, "SGE_CELL").unwrap_or_else(|| "default".into());
            let found = sge::find(
                &roots.rootfs,
                execd.as_ref(),
                given(&config.sge.root, "SGE_ROOT").as_deref(),
                &cell,
            );
            found.ok_or_else(|| {
                FaultKind::Absent.because("no Grid Engine cell was found; sge.root can name it")
            })
        });
        cycle.facts.sge_installed = installation.is_ok();
        let is_named = cycle.config.job_launchers.iter().any(|named| named == name)
            || cycle.once.is_some_and(|question| question.launcher.as_deref() == Some(name));
        if let Some(text) = &cycle.config.sge.execd_params {
            cycle.facts.execd_params = Some(Ok(ExecdParams::supplied(text)));
        } else if is_named || cycle.facts.launcher(name).is_some_and(|sge| sge.is_in_use()) {
            if cycle.fresh {
                self.execd_params.forget();
            }
            let (runner, host) = (self.qconf.clone(), cycle.facts.host.name.clone());
            cycle.facts.execd_params = Some(installation.and_then(|installation| {
                self.execd_params.get(
                    cycle.guard,
                    "qconf",
                    (installation.clone(), execd_run),
                    |guard| {
                        guard.read("qconf", move |roots| {
                            sge::execd_params(&roots.rootfs, &runner, &installation, &host)
                        })
                    },
                )
            }));
        }
    }
}

fn read_ssh(cycle: &mut Cycle) {
    let facts = &cycle.facts;
    let traced = facts
        .launcher(launchers::ssh::NAME)
        .is_some_and(|ssh| ssh.is_in_use() || ssh.unit.is_some());
    if !traced && facts.processes_fault.is_none() {
        return;
    }
    let listener = daemon(facts, launchers::ssh::NAME);
    let settings = cycle.guard.read("sshd_config", move |roots| {
        let request = || Request::Sshd { listener: listener.as_ref().map(|listener| listener.pid) };
        reader::or_ask(sshd::read(&roots.rootfs, listener.as_ref()), roots, request)
    });
    if let Ok(sshd::Settings { use_pam: Some((true, _)), pam_service, .. }) = &settings {
        cycle.facts.sshd_pam = Some(pam_stack(cycle, pam_service.as_deref().unwrap_or("sshd")));
    }
    cycle.facts.sshd = Some(settings);
}

fn read_slurm(cycle: &mut Cycle) {
    let facts = &cycle.facts;
    let slurmd = daemon(facts, launchers::slurm::NAME);
    let slurm = facts.launcher(launchers::slurm::NAME).filter(|slurm| slurm.is_in_use());
    let unit = slurm.and_then(|slurm| {
        slurm.daemons.first().and_then(|it| it.unit.as_ref()).or(slurm.unit.as_ref())
    });
    let of_unit =
        unit.and_then(|unit| facts.systemd.units.get(unit)?.files.as_ref()?.slurm_conf.clone());
    let named =
        cycle.config.slurm.conf.clone().or(of_unit).or_else(|| std::env::var("SLURM_CONF").ok());
    let is_needed = slurm.is_some() || cycle.config.slurm.conf.is_some();
    let conf = cycle.guard.read("slurm_conf", move |roots| {
        slurm_conf::read(&roots.rootfs, slurmd.as_ref(), named.as_deref()).map_err(|fault| {
            match fault.kind {
                FaultKind::Absent if is_needed => FaultKind::Unreadable
                    .because(format!("{fault}; slurm.conf in the configuration can name it")),
                _ => fault,
            }
        })
    });
    if conf.as_ref().is_ok_and(|conf| conf.use_pam.is_some()) {
        cycle.facts.slurm_pam = Some(pam_stack(cycle, "slurm"));
    }
    cycle.facts.slurm_conf = Some(conf);
}
