//! An LSF job inherits the limits of sbatchd, and a task that blaunch starts those of res.

use rdma_health_probes::Roots;

use super::{Duties, Kind, Launcher, Presence, Profile, Survey};
use crate::model::reading::Reading;

pub struct Lsf {
    has_client: Reading<bool>,
}

impl Launcher for Lsf {
    fn profile() -> Profile<'static> {
        let units = ["lsfd-sbatchd.service", "lsfd.service"];
        Profile::new("lsf", Kind::Scheduler, &["sbatchd", "res"], &units)
            .starting("LSF jobs")
            .exporting("LSB_JOBID")
    }

    /// Its commands find the cluster through `LSF_ENVDIR`, which profile.lsf sets, or /etc/lsf.conf.
    fn read(survey: &mut Survey, _: &Presence) -> Self {
        if survey.profiles().is_known_to(|profiles| profiles.variables.contains_key("LSF_ENVDIR")) {
            return Self { has_client: Reading::Value(true) };
        }
        let read = |roots: &Roots| roots.rootfs.read("/etc/lsf.conf").map(|_| true);
        Self { has_client: survey.sources.read("lsf_conf", read) }
    }

    fn duties(&self, presence: &Presence) -> Duties {
        Duties { executes: presence.in_use(), submits: self.has_client.clone() }
    }
}
