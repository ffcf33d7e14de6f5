//! A Torque job inherits the limits of pbs_mom, which keeps those that it was started with.

use super::pbs::flavour::{Flavour, TORQUE_UNITS, has_torque};
use super::{Duties, Kind, Launcher, Presence, Profile, Survey};
use crate::node::facts::chain::Chains;
use crate::node::facts::reading::Reading;

pub struct Torque {
    flavour: Flavour,
    stands_aside: bool,
    has_client: Reading<bool>,
}

impl Launcher for Torque {
    fn profile() -> Profile<'static> {
        Profile::new("torque", Kind::Scheduler, &["pbs_mom"], &TORQUE_UNITS)
            .starting("Torque jobs")
            .counted_with(&["pbsnodes"])
    }

    fn read(survey: &mut Survey, presence: &Presence) -> Self {
        let flavour = Flavour::read(survey, presence);
        Self {
            flavour,
            stands_aside: !presence.daemons.is_empty() && !flavour.is_reported_as_torque(survey),
            has_client: survey.sources.read("torque", |roots| has_torque(&roots.rootfs, &[])),
        }
    }

    fn is_set_up(&self) -> bool {
        self.flavour == Flavour::Torque
    }

    fn stands_aside(&self) -> bool {
        self.stands_aside
    }

    fn duties(&self, presence: &Presence) -> Duties {
        Duties { executes: presence.in_use(), submits: self.has_client.clone() }
    }

    fn at_start(&self, limits: &mut Chains) {
        self.flavour.at_start(limits);
    }
}
