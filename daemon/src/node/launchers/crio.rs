//! A container inherits the limits of CRI-O, unless its `default_ulimits` set them.

use rdma_health_probes::runtimes::Program;

use super::prelude::*;
use super::runtime::{self, Defaults, Syntax};

const SYNTAX: Syntax = Syntax {
    program: Program::Crio,
    source: "crio",
    profile: Crio::profile,
    setting: "default_ulimits of",
    edit: runtime::edit_list,
};
/// CRI-O's options, each with the environment variable that also sets it:
/// internal/criocli/criocli.go.
const VARIABLES: [(&str, &str); 4] = [
    ("config", "CONTAINER_CONFIG"),
    ("config-dir", "CONTAINER_CONFIG_DIR"),
    ("default-ulimits", "CONTAINER_DEFAULT_ULIMITS"),
    ("default-capabilities", "CONTAINER_DEFAULT_CAPABILITIES"),
];

/// Holds `None` if CRI-O is not installed.
pub struct Crio(Option<Defaults>);

impl Launcher for Crio {
    fn profile() -> Profile<'static> {
        let base = Profile::new("crio", Kind::Runtime, &["crio"], &["crio.service"]);
        runtime::profile(base).starting("CRI-O's containers")
    }

    fn read(survey: &mut Survey, presence: &Presence) -> Self {
        if !presence.may_be_installed() {
            return Self(None);
        }
        let (daemon, service) = (presence.daemons.first(), survey.service(presence));
        let variables = service.and_then(|service| service.environment.clone().into());
        let process = survey.process(presence, daemon);
        let implied = VARIABLES.iter().filter_map(|(option, name)| {
            // If the unit's environment is unreadable, that error is recorded below.
            let Reading::Value(variables) = &variables else { return None };
            let value = variables.get(*name)?;
            let flag = format!("--{option}");
            let mut words = process.iter().flat_map(|process| &process.words);
            let is_given = words.any(|word| word.split('=').next() == Some(&flag));
            (!is_given).then(|| format!("{flag}={value}"))
        });
        let implied: Vec<String> = implied.collect();
        let mut defaults = Defaults::read(survey, presence, daemon, &SYNTAX, &implied);
        if let Reading::Fault(fault) = variables {
            defaults.settings = Reading::Fault(fault);
        }
        Self(Some(defaults))
    }

    fn apply_to_job(&self, node: &Node, _: &Job, daemon: Option<&Daemon>, job: &mut Environment) {
        runtime::restore_nofile(node, self, daemon, &mut job.limits);
        self.0.iter().for_each(|defaults| defaults.apply(node, job));
    }

    fn job_cgroup(&self) -> Option<&'static str> {
        Some("/")
    }

    fn raise(&self, resource: Resource, target: Option<u64>, _: Option<&Daemon>) -> Fix {
        self.0.as_ref().map(|it| it.raise(resource, target)).unwrap_or_default()
    }
}
