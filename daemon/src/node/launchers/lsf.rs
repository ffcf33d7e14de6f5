//! An LSF job inherits the limits of sbatchd. A task that blaunch starts inherits those of res.

use rdma_health_probes::Roots;

use super::prelude::*;

const DAEMONS: [&str; 2] = ["sbatchd", "res"];

pub struct Lsf {
    has_client: Reading<bool>,
    runs_both_daemons: bool,
}

impl Launcher for Lsf {
    fn profile() -> Profile<'static> {
        let units = ["lsfd-sbatchd.service", "lsfd.service"];
        Profile {
            job_variable: Some("LSB_JOBID"),
            count_commands: &["lsload"],
            ..Profile::new("lsf", Kind::Scheduler, &DAEMONS, &units).starting("LSF jobs")
        }
    }

    /// The host is an LSF client if a login profile sets `LSF_ENVDIR` or /etc/lsf.conf exists.
    fn read(survey: &mut Survey, presence: &Presence) -> Self {
        let runs = |name| presence.daemons.iter().any(|daemon| daemon.process.is_named(name));
        let runs_both_daemons = DAEMONS.into_iter().all(runs);
        if survey.profiles().is_known_to(|profiles| profiles.variables.contains_key("LSF_ENVDIR")) {
            return Self { has_client: Reading::Value(true), runs_both_daemons };
        }
        let read = |roots: &Roots| roots.rootfs.read("/etc/lsf.conf").map(|_| true);
        Self { has_client: survey.sources.read("lsf_conf", read), runs_both_daemons }
    }

    fn is_set_up(&self) -> bool {
        self.runs_both_daemons || !self.has_client.is_absent()
    }

    fn duties(&self, presence: &Presence) -> Duties {
        Duties { executes: presence.in_use(), submits: self.has_client.clone() }
    }
}
