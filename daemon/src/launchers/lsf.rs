//! An LSF job inherits the limits of sbatchd, and a task that blaunch starts those of res.

use super::{Duties, Kind, Launcher, Presence, Profile, Survey};
use crate::model::reading::Reading;

pub struct Lsf {
    has_client: Reading<bool>,
}

impl Launcher for Lsf {
    fn profile() -> Profile<'static> {
        let units = ["lsfd-sbatchd.service", "lsfd.service"];
        Profile::new("lsf", Kind::Scheduler, &["sbatchd", "res"], &units).starting("LSF jobs")
    }

    /// Its commands find the cluster through `LSF_ENVDIR`, which profile.lsf sets, or /etc/lsf.conf.
    fn read(survey: &mut Survey, _: &Presence) -> Self {
        let has_client =
            survey.sources.read("lsf_conf", |roots| {
                let signs = ["/etc/lsf.conf", "/etc/profile.d/lsf.sh"];
                roots.rootfs.read_first(signs)?.map(|_| true).ok_or_else(|| {
                    rdma_health_probes::FaultKind::Absent.because("LSF is not set up")
                })
            });
        Self { has_client }
    }

    fn duties(&self, presence: &Presence) -> Duties {
        Duties { executes: presence.in_use(), submits: self.has_client.clone() }
    }
}
