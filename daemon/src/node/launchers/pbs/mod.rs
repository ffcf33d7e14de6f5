//! An OpenPBS job inherits the limits of pbs_mom, which raises some of them as it starts.

pub(super) mod flavour;

use super::prelude::*;
use flavour::{CONF, OPENPBS_UNIT, PbsFlavour};

pub struct Pbs {
    /// Whether pbs.conf turns pbs_mom on. The same unit also starts the server: see pbs_init.d.
    starts_mom: Reading<bool>,
    flavour: PbsFlavour,
    is_superseded: bool,
}

impl Launcher for Pbs {
    fn profile() -> Profile<'static> {
        Profile {
            job_variable: Some("PBS_JOBID"),
            count_commands: &["pbsnodes"],
            ..Profile::new("pbs", Kind::Scheduler, &["pbs_mom"], &[OPENPBS_UNIT])
                .starting("PBS jobs")
        }
    }

    fn read(survey: &mut Survey, presence: &Presence) -> Self {
        let read = |roots: &rdma_health_probes::Roots| Ok(starts_mom(&roots.rootfs.read(CONF)?));
        let flavour = PbsFlavour::read(survey, presence);
        Self {
            starts_mom: survey.sources.read("pbs_conf", read),
            flavour,
            is_superseded: flavour.is_reported_as_torque(survey),
        }
    }

    fn is_set_up(&self) -> bool {
        !self.starts_mom.is_absent() || self.flavour != PbsFlavour::Unknown
    }

    fn is_superseded(&self) -> bool {
        self.is_superseded
    }

    fn command_folders(&self) -> Vec<String> {
        vec!["/opt/pbs/bin".into()]
    }

    fn duties(&self, presence: &Presence) -> Duties {
        let executes = match &self.starts_mom {
            _ if !presence.daemons.is_empty() || !presence.enabled => presence.in_use(),
            Reading::Absent(_) => Reading::Value(true),
            starts_mom => starts_mom.clone(),
        };
        Duties { executes, submits: self.starts_mom.as_ref().map(|_| true) }
    }

    fn at_start(&self, limits: &mut Chains) {
        self.flavour.at_start(limits);
    }
}

/// The init script sources pbs.conf, so the last `PBS_START_MOM` wins.
fn starts_mom(conf: &str) -> bool {
    let value = conf.lines().rev().find_map(|line| line.trim().strip_prefix("PBS_START_MOM="));
    let number = value.and_then(|value| value.split([' ', '\t', '#']).next());
    number.is_some_and(|it| it.trim_matches(['"', '\'']).parse::<u32>().is_ok_and(|it| it > 0))
}
