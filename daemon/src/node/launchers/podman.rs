//! Podman has no daemon. A container starts from the limits of whoever runs it, which is taken to
//! be an ssh login, and then gets the `default_ulimits` of containers.conf.

use rdma_health_probes::runtimes::{Program, Ulimit};
use rdma_health_probes::{Fault, FaultKind, Roots};

use super::prelude::*;
use super::runtime::{self, Defaults, Syntax};
use super::ssh::Ssh;

const SYNTAX: Syntax = Syntax {
    program: Program::Podman,
    source: "podman",
    profile: Podman::profile,
    setting: "default_ulimits of",
    edit: runtime::edit_list,
};
/// Podman's default for nofile and nproc: RLimitDefaultValue in libpod/define.
const OWN_DEFAULT: Limit = Limit::Finite(1 << 20);

/// Holds `Absent` if Podman is not installed.
pub struct Podman(Reading<Defaults>);

impl Launcher for Podman {
    fn profile() -> Profile<'static> {
        Profile {
            restart_disturbs: Ssh::profile().restart_disturbs,
            unlike_a_login: "containers.conf replaces that",
            on_low_memlock: Some(
                "IPC_LOCK frees a container only if root starts it and it runs as root.",
            ),
            ..Profile::new("podman", Kind::Runtime, &[], &[]).starting("Podman's containers")
        }
    }

    fn read(survey: &mut Survey, presence: &Presence) -> Self {
        let found = survey.sources.read_part(SYNTAX.source, "installed", find);
        Self(found.map(|()| Defaults::read(survey, presence, None, &SYNTAX, &[])))
    }

    fn is_installed(&self) -> bool {
        !self.0.is_absent()
    }

    fn through(&self) -> Option<&'static str> {
        Some(Ssh::profile().name)
    }

    fn apply_to_job(&self, node: &Node, asked: &Job, _: Option<&Daemon>, job: &mut Environment) {
        let defaults = match self.0.required() {
            Ok(defaults) => defaults,
            Err(why) => return job.limits.lose(why),
        };
        let Some(settings) = defaults.usable_settings(job) else { return };
        let is_root = asked.user.is_some_and(|user| user.uid == 0);
        for resource in [Resource::Nofile, Resource::Nproc] {
            if settings.ulimit(resource).is_none() {
                own_default(resource, is_root, &mut job.limits);
            }
        }
        for ulimit in &settings.ulimits {
            match is_root {
                true => defaults.set(node, ulimit, job),
                false => set_rootless(node, defaults, ulimit, job),
            }
        }
    }

    fn job_cgroup(&self) -> Option<&'static str> {
        Some("/user.slice")
    }

    fn raise(&self, resource: Resource, target: Option<u64>, _: Option<&Daemon>) -> Fix {
        self.0.required().map_or(Fix::default(), |it| it.raise(resource, target))
    }
}

fn find(roots: &Roots) -> Result<(), Fault> {
    for path in ["/usr/bin/podman", "/usr/local/bin/podman", "/etc/containers/containers.conf"] {
        if roots.rootfs.has(path)? {
            return Ok(());
        }
    }
    Err(FaultKind::Absent.because("podman is not installed"))
}

/// Applies Podman's default as libpod's generateSpec does. By then Podman has raised its own soft
/// nofile limit to the hard one.
fn own_default(resource: Resource, is_root: bool, limits: &mut Chains) {
    let Bounds { soft, hard } = limits[resource].bounds();
    let soft = if resource == Resource::Nofile { hard } else { soft };
    let cut = |limit: Option<Limit>| match is_root {
        true => Some(OWN_DEFAULT),
        false => limit.map(|limit| limit.min(OWN_DEFAULT)),
    };
    let bounds = Bounds { soft: cut(soft), hard: cut(hard) };
    limits[resource].adjust("Podman's own default", None, bounds);
}

/// Without root, -1 stands for the caller's hard limit, and no number may be above that:
/// pkg/util, ClampRlimitToHost.
fn set_rootless(node: &Node, defaults: &Defaults, ulimit: &Ulimit, job: &mut Environment) {
    let chain = &mut job.limits[ulimit.resource];
    let Some(most) = chain.bounds().hard else { return };
    let clamp = |limit: Option<Limit>| limit.filter(|it| *it != Limit::Unlimited).unwrap_or(most);
    let (soft, hard) = (clamp(ulimit.bounds.soft), clamp(ulimit.bounds.hard));
    let place = defaults.place(ulimit);
    if soft.max(hard) > most {
        defaults.refuse(node, ulimit, "is above the hard limit of a login", job);
    } else if ulimit.bounds.soft == Some(Limit::Unlimited) {
        let source = format!("{place} has -1, which without root is the hard limit");
        chain.adjust(source, None, Bounds::new(soft, hard));
    } else {
        let remedy = match ulimit.resource == Resource::Nofile || most == Limit::Unlimited {
            true => Remedy::Launcher,
            false => Remedy::LauncherAnd(Box::new(chain.remedy.clone())),
        };
        chain.set(place, None, Bounds::new(soft, hard), remedy);
    }
}
