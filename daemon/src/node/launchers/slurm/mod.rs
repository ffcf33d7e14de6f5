//! A Slurm task gets slurmd's limits, then PAM's if UsePAM is on, then the submitter's soft limits.

mod locate;
mod partitions;

use rdma_health_probes::packages::{self, Version};
use rdma_health_probes::slurm_conf::SlurmConf;
use rdma_health_probes::{FaultKind, Optional};
use serde::Deserialize;

use super::Propagating;
use super::predict::pam;
use super::prelude::*;
use crate::config;
use crate::node::facts::container::Contained;
use crate::report::{Code, Propagation, Role};
use crate::units;
use locate::{Client, Slurmd};

const NAME: &str = "slurm";
/// From this version on, Slurm lowers a submitter's limit that is above the node's hard limit to
/// that hard limit. Earlier versions ignored such a limit.
const CUTS_DOWN: Version = Version(21, 8, 7);

const PROPAGATING: Propagating = Propagating {
    title: "Slurm",
    low_memlock: Code::SlurmPropagatesLowMemlock,
    limited_memlock: Code::SlurmPropagatesLimitedMemlock,
    low_nofile: Code::SlurmPropagatesLowNofile,
    file: "slurm.conf",
    except_key: "PropagateResourceLimitsExcept",
    reconfigure: "scontrol reconfigure",
    opt_out: "--propagate=NONE",
    senders: "sbatch or srun",
};

/// The table `[slurm]` of the configuration.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    conf: Option<String>,
    #[serde(deserialize_with = "config::version")]
    version: Option<Version>,
}

pub struct Slurm {
    slurmd: Reading<Slurmd>,
    pam: Option<PamSession>,
    version: Reading<Version>,
    /// sbatch and srun can read another slurm.conf than slurmd does.
    client: Reading<Client>,
}

impl Launcher for Slurm {
    fn profile() -> Profile<'static> {
        Profile {
            restart_disturbs: "Running jobs outlive the restart, with their old limits.",
            propagating: Some(&PROPAGATING),
            job_variable: Some("SLURM_JOB_ID"),
            host_variable: Some("SLURMD_NODENAME"),
            drain_commands: &["sinfo", "scontrol"],
            ..Profile::new(NAME, Kind::Scheduler, &["slurmd"], &["slurmd.service"])
                .starting("Slurm jobs")
        }
    }

    /// Prefers a slurmd on the host to one in a container. Under Kubernetes the node's slurmd runs
    /// in a pod, but one that is unprivileged, or runs beside the host's own, is a user's
    /// experiment.
    fn daemons(profile: &Profile, processes: &Processes) -> Vec<Process> {
        // With these options slurmd prints something and ends.
        let serves =
            |it: &Process| !it.words.iter().any(|word| ["-C", "-G", "-V"].contains(&word.as_str()));
        let places: [fn(Option<&Contained>) -> bool; 3] = [
            |place| place.is_none(),
            |place| place.is_some_and(Contained::serves_node),
            |place| place.is_some_and(Contained::may_serve_node),
        ];
        let in_place = |is_it: fn(Option<&Contained>) -> bool| {
            profile.daemons_among(processes, |it| {
                serves(it) && is_it(processes.containers.get(&it.pid))
            })
        };
        places.into_iter().map(in_place).find(|found| !found.is_empty()).unwrap_or_default()
    }

    /// A job's control group has a path such as `/slurm/uid_1000/job_123/step_0`, and a step's
    /// daemon has the title `slurmstepd: [123.batch]`.
    fn job_id(process: &Process, ancestors: &[Process]) -> Option<String> {
        let step = || ancestors.iter().find(|ancestor| ancestor.is_named("slurmstepd"));
        let groups = process.cgroup.paths.iter().filter(|path| path.contains("slurm"));
        let mut parts = groups.flat_map(|path| path.split('/'));
        let id = parts.find_map(|part| part.strip_prefix("job_")?.parse::<u64>().ok());
        id.map(|id| id.to_string()).or_else(|| step()?.number_after("[").map(Into::into))
    }

    fn check_settings(config: &Config) -> Result<NamedPaths, String> {
        let Settings { conf, .. } = config.section(NAME)?;
        Ok(Vec::from_iter(conf.map(|file| (file, PathKind::File))))
    }

    fn read(survey: &mut Survey, presence: &Presence) -> Self {
        let settings: Settings = survey.config.checked_section(NAME);
        let slurmd = if presence.daemons.is_empty() && presence.unit.is_none() {
            Reading::Absent("slurmd is not installed".into())
        } else {
            locate::of_slurmd(survey, presence, settings.conf.clone())
        };
        let is_contained = presence.daemons.iter().any(|daemon| daemon.process.contained);
        let pam = slurmd.is_known_to(|it| it.conf.use_pam.is_some() && !is_contained);
        let version = match (settings.version, &slurmd) {
            (Some(version), _) => Reading::Value(version),
            (None, Reading::Value(slurmd)) if !is_contained => version(survey, presence, slurmd),
            _ => Reading::Absent("slurmd's version is not known".into()),
        };
        let mut slurm = Self {
            slurmd,
            pam: pam.then(|| survey.pam_session(NAME)),
            version,
            client: Reading::Absent("jobs are not submitted from a compute node".into()),
        };
        // An unknown class is treated as none here; the rules later mark failures as uncertain.
        let roles =
            survey.config.declared_roles(survey.host.class(survey.config).unwrap_or_default());
        let executes = slurm.duties(presence).executes.is_true();
        if !executes || roles.is_some_and(|roles| roles.contains(&Role::Submit)) {
            slurm.client = locate::of_client(survey, settings.conf);
        }
        slurm
    }

    fn is_installed(&self) -> bool {
        !self.client.is_absent()
    }

    fn duties(&self, presence: &Presence) -> Duties {
        let executes = match (&self.slurmd, presence.in_use()) {
            (Reading::Value(slurmd), Reading::Value(true)) => slurmd.takes_users_jobs.clone(),
            (Reading::Value(it), _) if it.takes_users_jobs == Reading::Value(false) => {
                Reading::Value(false)
            }
            (_, in_use) => in_use,
        };
        Duties { executes, submits: self.client.as_ref().map(|_| true) }
    }

    fn cluster_name(&self) -> Option<&str> {
        let client = || self.client.for_display()?.for_display();
        self.slurmd.for_display().map(|it| &it.conf).or_else(client)?.cluster_name.as_deref()
    }

    /// slurmd raises its own soft nofile limit: see rlimits_use_max_nofile in slurmd.c.
    fn at_start(&self, limits: &mut Chains) {
        limits.nofile.raise_soft_limit("slurmd raises its soft limit as it starts");
    }

    fn apply_to_job(&self, node: &Node, job: &Job, _: Option<&Daemon>, task: &mut Environment) {
        let conf = match self.slurmd.required() {
            Ok(slurmd) => &slurmd.conf,
            Err(why) => return task.limits.lose(why),
        };
        if let Some(at) = &conf.use_pam {
            task.limits.note("UsePAM is on", Some(at));
            match &self.pam {
                Some(session) => pam::apply(node, session, job.user, task),
                None => task.limits.lose("the PAM files of slurmd's container are not read"),
            }
        }
        let chains = &mut task.limits;
        for resource in Resource::ALL {
            self.propagate(conf, resource, job, &mut chains[resource]);
        }
        if let Some(at) = &conf.vsize_factor {
            chains.address_space.lose("VSizeFactor sets it from the job's memory", Some(at));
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

    fn pam(&self, _: Option<&Daemon>) -> Option<&PamSession> {
        self.pam.as_ref()
    }

    fn job_cgroup(&self) -> Option<&'static str> {
        let is_moved = self.slurmd.is_known_to(|it| it.conf.job_cgroups && !it.is_contained);
        is_moved.then_some("/system.slice/slurmstepd.scope")
    }

    fn propagation(&self, as_sender: bool) -> Reading<Propagation> {
        let conf = match as_sender || self.slurmd.is_absent() {
            true => self.client.as_ref().and_then(Client::as_ref),
            false => self.slurmd.as_ref().map(|slurmd| &slurmd.conf),
        };
        conf.map(|conf| Propagation {
            resources: (Resource::ALL.into_iter().filter(|&it| propagates(conf, it)))
                .map(|resource| resource.name().into())
                .collect(),
            use_pam: conf.use_pam.is_some(),
        })
    }
}

fn propagates(conf: &SlurmConf, resource: Resource) -> bool {
    conf.propagated.contains(&resource.constant())
}

/// Finds slurmd's version. The package database does not know a slurmd under its own prefix.
fn version(survey: &mut Survey, presence: &Presence, slurmd: &Slurmd) -> Reading<Version> {
    let (own, is_running) = (slurmd.unpackaged_program.clone(), !presence.daemons.is_empty());
    let key = (presence.run(), own.clone());
    survey.sources.read_cached("packages", NAME, key, move |roots, runner| {
        if own.is_none()
            && let Some(version) = packages::installed(&roots.rootfs, "slurmd").optional()?
        {
            return Ok(version);
        }
        if !is_running || !roots.rootfs.is_live() {
            return Err(FaultKind::Absent.because("slurmd cannot be asked for its version"));
        }
        packages::printed_version(runner, own.as_deref().unwrap_or("slurmd"))
    })
}

impl Slurm {
    /// Applies the submitter's limit as _set_limit in slurmstepd/ulimits.c does.
    fn propagate(&self, conf: &SlurmConf, resource: Resource, job: &Job, chain: &mut Chain) {
        let at = conf.propagate_except.as_ref().or(conf.propagate.as_ref()).map(|value| &value.at);
        if !propagates(conf, resource) {
            return chain.note(format!("Slurm does not propagate {}", resource.constant()), at);
        }
        chain.from_submitter = true;
        let given = job.submitter_memlock.filter(|_| resource == Resource::Memlock);
        let sent = given.unwrap_or(Limit::Unlimited);
        let Bounds { soft: own, hard } = chain.bounds();
        let soft = match (hard, self.version.required()) {
            (None, _) => None,
            (Some(hard), _) if sent <= hard => Some(sent),
            (_, Ok(&version)) if version >= CUTS_DOWN => hard,
            (_, Ok(_)) => own,
            (_, Err(_)) if own == hard => hard,
            (_, Err(_)) => {
                let source = "Slurm's version decides this, and is not known: set slurm.version";
                return chain.set(source, None, Bounds { soft: None, hard }, Remedy::None);
            }
        };
        let bounds = Bounds { soft, hard };
        if given.is_some() && soft == given && soft != hard {
            let source =
                format!("Slurm propagates the submitter's {}", units::limit(resource, given));
            chain.set(source, at, bounds, Remedy::Submitter);
        } else {
            chain.adjust("Slurm propagates the submitter's limit, up to the hard one", at, bounds);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_known_by_a_control_group_of_slurm_in_any_hierarchy() {
        let job_in = |path: &str| {
            let mut process = Process::default();
            process.cgroup.paths = vec!["/".into(), path.into()];
            Slurm::job_id(&process, &[])
        };
        assert_eq!(job_in("/slurm/uid_7/job_42/step_0").as_deref(), Some("42"));
        assert_eq!(job_in("/system.slice/slurmstepd.scope/job_42/step_0").as_deref(), Some("42"));
        assert_eq!(job_in("/user.slice/job_42"), None);
    }
}
