//! A Docker container inherits its limits from containerd, its real parent, and not from dockerd.
//! dockerd's default ulimits then override them.

use rdma_health_probes::runtimes::Program;

use super::containerd::Containerd;
use super::prelude::*;
use super::runtime::{self, Defaults, Syntax};

const SYNTAX: Syntax = Syntax {
    program: Program::Dockerd,
    source: "docker",
    profile: Docker::profile,
    setting: "default-ulimits of",
    edit: |resource, target| {
        let (name, value) = (resource.name(), runtime::signed(target));
        let entry = format!(r#"{{"Name": "{name}", "Soft": {value}, "Hard": {value}}}"#);
        format!(r#"s/\{{[^{{}}]*"{name}"[^{{}}]*\}}/{entry}/gI"#)
    },
};

pub struct Docker {
    /// `None` if Docker is not installed.
    defaults: Option<Defaults>,
    /// Whether the host's containerd starts the containers. Otherwise dockerd starts its own.
    has_containerd: bool,
}

impl Launcher for Docker {
    fn profile() -> Profile<'static> {
        let units = ["docker.service", "docker.socket"];
        let base = Profile::new("docker", Kind::Runtime, &["dockerd"], &units)
            .starting("Docker's containers");
        Profile { restart_disturbs: Profile::MAY_END_JOBS, ..runtime::profile(base) }
    }

    fn read(survey: &mut Survey, presence: &Presence) -> Self {
        let defaults = (presence.may_be_installed())
            .then(|| Defaults::read(survey, presence, presence.daemons.first(), &SYNTAX, &[]));
        let names_one =
            defaults.iter().any(|it| it.settings.is_known_to(|settings| settings.socket.is_some()));
        Self { defaults, has_containerd: names_one || survey.may_use(Containerd::profile().name) }
    }

    fn parent(&self) -> Option<&'static str> {
        self.has_containerd.then(|| Containerd::profile().name)
    }

    fn socket(&self) -> Option<&str> {
        self.defaults.as_ref()?.known()?.socket.as_deref()
    }

    fn apply_to_job(&self, node: &Node, _: &Job, daemon: Option<&Daemon>, job: &mut Environment) {
        runtime::restore_nofile(node, self, daemon, &mut job.limits);
        match &self.defaults {
            Some(defaults) => defaults.apply(node, job),
            None => job.limits.lose("docker does not run here"),
        }
    }

    fn job_cgroup(&self) -> Option<&'static str> {
        Some("/system.slice")
    }

    fn raise(&self, resource: Resource, target: Option<u64>, _: Option<&Daemon>) -> Fix {
        self.defaults.as_ref().map(|it| it.raise(resource, target)).unwrap_or_default()
    }
}
