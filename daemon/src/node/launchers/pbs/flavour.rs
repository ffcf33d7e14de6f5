//! OpenPBS and Torque both call their daemon pbs_mom. This file tells the two apart.

use rdma_health_probes::{Fault, Root};

use crate::node::launchers::prelude::*;

pub const CONF: &str = "/etc/pbs.conf";
pub const OPENPBS_UNIT: &str = "pbs.service";
/// Torque's systemd units: upstream's (also generated from its init script), and Debian's.
pub const TORQUE_UNITS: [&str; 2] = ["pbs_mom.service", "torque-mom.service"];
/// Torque's home directory in a build from source, and in EPEL's package.
const TORQUE_HOMES: [&str; 2] = ["/var/spool/torque", "/var/lib/torque"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PbsFlavour {
    OpenPbs,
    Torque,
    Unknown,
}

/// Whether one of `homes`, or a usual home, has a `server_name` file. OpenPBS has no such file.
pub fn has_torque(root: &Root, homes: &[String]) -> Result<bool, Fault> {
    let mut homes = homes.iter().map(String::as_str).chain(TORQUE_HOMES);
    homes.try_fold(false, |found, home| Ok(found || root.has(&format!("{home}/server_name"))?))
}

impl PbsFlavour {
    /// The flavour of the running pbs_mom, or else of the one that the launcher's unit would start.
    pub fn read(survey: &mut Survey, presence: &Presence) -> Self {
        let daemon = presence.daemons.first();
        if daemon.is_none() && presence.unit.is_none() {
            return Self::Unknown;
        }
        let unit = daemon.map_or(presence.unit.as_deref(), |it| it.process.cgroup.service());
        // If the command line is unreadable, the unit's name and the installed files decide.
        let words = survey.process(presence, daemon).map_or(Vec::new(), |it| it.words);
        let homes =
            Vec::from_iter(words.windows(2).filter(|it| it[0] == "-d").map(|it| it[1].clone()));
        let installed = survey.sources.read_part("pbs_mom", &presence.name, move |roots| {
            Ok((roots.rootfs.has(CONF)?, has_torque(&roots.rootfs, &homes)?))
        });
        let program = words.first().map_or("", String::as_str);
        let started_as = match unit {
            _ if program.contains("torque") => Self::Torque,
            _ if program.starts_with("/opt/pbs/") => Self::OpenPbs,
            Some(OPENPBS_UNIT) => Self::OpenPbs,
            Some(unit) if TORQUE_UNITS.contains(&unit) => Self::Torque,
            _ => Self::Unknown,
        };
        // `installed` is (OpenPBS, Torque). A site may use either product's unit name for the
        // other, so the flavour is unknown if `started_as` contradicts the installed files.
        match (installed, started_as) {
            (Reading::Value((true, false)), Self::Torque)
            | (Reading::Value((false, true)), Self::OpenPbs) => Self::Unknown,
            (Reading::Value((true, false)), _) => Self::OpenPbs,
            (Reading::Value((false, true)), _) => Self::Torque,
            (Reading::Value(_), _) => started_as,
            _ => Self::Unknown,
        }
    }

    /// Whether the running pbs_mom is reported as `torque`. If the configuration names `pbs` but
    /// not `torque`, as older configurations do, it is reported as `pbs` so that they keep working.
    pub fn is_reported_as_torque(self, survey: &Survey) -> bool {
        let config = survey.config;
        let silenced = config.silences.iter().flat_map(|silence| &silence.launcher);
        let is_named =
            |name| config.job_launchers.iter().chain(silenced.clone()).any(|it| it == name);
        let has_torque =
            survey.presences.iter().any(|it| it.name == "torque" && !it.daemons.is_empty());
        self == Self::Torque && has_torque && (is_named("torque") || !is_named("pbs"))
    }

    /// Applies the limits that pbs_mom sets on itself at startup (src/resmom/mom_main.c in both
    /// products). Torque changes none of the limits that we predict.
    pub fn at_start(self, limits: &mut Chains) {
        let lifted = Bounds::both(Limit::Unlimited);
        for chain in [&mut limits.memlock, &mut limits.nproc] {
            match self {
                Self::OpenPbs => {
                    chain.adjust("pbs_mom raises it as it starts", None, lifted);
                    chain.guessed_at = None;
                }
                Self::Unknown if chain.bounds() != lifted => {
                    let why = "OpenPBS's pbs_mom raises it as it starts and Torque's does not, and \
                               this may be either";
                    chain.lose(why, None);
                }
                Self::Torque | Self::Unknown => {}
            }
        }
    }
}
