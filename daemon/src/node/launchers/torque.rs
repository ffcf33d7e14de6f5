//! A Torque job inherits the limits of pbs_mom, which keeps those that it was started with.

use super::pbs::flavour::{PbsFlavour, TORQUE_UNITS, has_torque};
use super::prelude::*;

pub struct Torque {
    flavour: PbsFlavour,
    is_superseded: bool,
    has_client: Reading<bool>,
}

impl Launcher for Torque {
    fn profile() -> Profile<'static> {
        let profile = Profile::new("torque", Kind::Scheduler, &["pbs_mom"], &TORQUE_UNITS);
        Profile { count_commands: &["pbsnodes"], ..profile.starting("Torque jobs") }
    }

    fn read(survey: &mut Survey, presence: &Presence) -> Self {
        let flavour = PbsFlavour::read(survey, presence);
        Self {
            flavour,
            is_superseded: !presence.daemons.is_empty() && !flavour.is_reported_as_torque(survey),
            has_client: survey.sources.read("torque", |roots| has_torque(&roots.rootfs, &[])),
        }
    }

    fn is_set_up(&self) -> bool {
        self.flavour == PbsFlavour::Torque
    }

    fn is_superseded(&self) -> bool {
        self.is_superseded
    }

    fn duties(&self, presence: &Presence) -> Duties {
        Duties { executes: presence.in_use(), submits: self.has_client.clone() }
    }

    fn at_start(&self, limits: &mut Chains) {
        self.flavour.at_start(limits);
    }
}
