//! A container inherits containerd's limits, unless its specification sets them.

use super::predict::{Job, Node};
use super::{Daemon, Kind, Launcher, Presence, Profile, Survey};
use crate::model::chain::EachChain;
use crate::model::environment::Environment;
use crate::model::reading::Reading;

const CONFIG: &str = "/etc/containerd/config.toml";

pub struct Containerd {
    /// Whether containers start from a specification of the site's, which can have limits.
    has_base_spec: Reading<bool>,
}

impl Launcher for Containerd {
    fn profile() -> Profile<'static> {
        Profile::new("containerd", Kind::Other, &["containerd"], &["containerd.service"])
            .starting("containerd's containers")
    }

    fn read(survey: &mut Survey, presence: &Presence) -> Self {
        if presence.daemons.is_empty() && presence.unit.is_none() {
            return Self { has_base_spec: Reading::Absent("containerd is not installed".into()) };
        }
        let names_one =
            |line: &str| line.trim_start().starts_with("base_runtime_spec") && line.contains('/');
        let has_base_spec = survey.sources.read("containerd_config", move |roots| {
            Ok(roots.rootfs.read(CONFIG)?.lines().any(names_one))
        });
        Self { has_base_spec }
    }

    fn hand_down(&self, _: &Node, _: &Job, _: Option<&Daemon>, job: &mut Environment) {
        match self.has_base_spec.optional() {
            Ok(Some(true)) => {
                job.limits.lose(&format!("the base_runtime_spec of {CONFIG} is not read"))
            }
            Ok(_) => {}
            Err(fault) => job.limits.lose(&fault.detail),
        }
    }
}
