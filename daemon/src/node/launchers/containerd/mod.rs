//! A container that is started through containerd's CRI, as a pod's are, inherits containerd's
//! limits unless the `base_runtime_spec` sets them.

mod image;

use rdma_health_probes::runtimes::Program;
use rdma_health_probes::shell::Script;

use super::prelude::*;
use super::runtime::{self, Defaults, Syntax};
use crate::report::Code;
use image::Image;

const SYNTAX: Syntax = Syntax {
    program: Program::Containerd,
    source: "containerd_config",
    profile: Containerd::profile,
    setting: "base_runtime_spec",
    edit: |resource, target| {
        let (kind, value) = (resource.constant(), target.unwrap_or(u64::MAX));
        let entry = format!(r#"{{"type": "RLIMIT_{kind}", "soft": {value}, "hard": {value}}}"#);
        format!(r#"s/\{{[^{{}}]*"RLIMIT_{kind}"[^{{}}]*\}}/{entry}/g"#)
    },
};
/// The nofile limit that `ctr oci spec` writes: populateDefaultUnixSpec in pkg/oci/spec.go.
const GENERATED_NOFILE: Bounds = Bounds::both(Limit::Finite(1024));

pub struct Containerd {
    /// The settings of each running daemon, or else those of the next start.
    defaults: Vec<Defaults>,
    image: Option<Image>,
}

impl Containerd {
    fn defaults(&self, daemon: Option<&Daemon>) -> Option<&Defaults> {
        self.defaults.iter().find(|it| it.pid == daemon.map(|daemon| daemon.process.pid))
    }
}

impl Launcher for Containerd {
    fn profile() -> Profile<'static> {
        let base =
            Profile::new("containerd", Kind::Runtime, &["containerd"], &["containerd.service"]);
        runtime::profile(base).starting("containerd's containers")
    }

    fn read(survey: &mut Survey, presence: &Presence) -> Self {
        let read = |daemon| Defaults::read(survey, presence, daemon, &SYNTAX, &[]);
        let defaults: Vec<Defaults> = presence.daemons_or_next_start().map(read).collect();
        Self { image: defaults.first().and_then(|_| Image::read(survey)), defaults }
    }

    fn listens_on(&self, daemon: &Daemon) -> Option<&str> {
        self.defaults(Some(daemon))?.known()?.listens_on.as_deref()
    }

    fn start_script(&self, unit: &str) -> Option<&Script> {
        let defaults = self.defaults.iter().find(|it| it.unit.as_deref() == Some(unit))?;
        defaults.known()?.start_script.as_ref()
    }

    fn apply_to_job(&self, node: &Node, _: &Job, daemon: Option<&Daemon>, job: &mut Environment) {
        runtime::restore_nofile(node, self, daemon, &mut job.limits);
        let Some(defaults) = self.defaults(daemon) else { return };
        defaults.apply(node, job);
        let nofile = &mut job.limits.nofile;
        if nofile.remedy == Remedy::Launcher && nofile.bounds() == GENERATED_NOFILE {
            let why =
                "`ctr oci spec` writes that as the hard limit too, so no container can raise it";
            let trap = Oddity::no_effect("RLIMIT_NOFILE", None, why);
            nofile.oddities.push(Oddity { code: Code::NofileLow, ..trap });
        }
        self.image.iter().for_each(|image| image.set_remedies(&mut job.limits));
    }

    fn job_cgroup(&self) -> Option<&'static str> {
        Some("/")
    }

    fn raise(&self, resource: Resource, target: Option<u64>, daemon: Option<&Daemon>) -> Fix {
        match self.image {
            Some(image) => image.raise(resource, target),
            None => self.defaults(daemon).map(|it| it.raise(resource, target)).unwrap_or_default(),
        }
    }
}
