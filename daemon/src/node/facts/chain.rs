//! The settings through which one limit passes on its way to a job.

use rdma_health_probes::Location;

use crate::report::{Bounds, ChainStep, Code, Fix, Limits, PerResource, Prediction, Resource};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chain {
    steps: Vec<ChainStep>,
    /// The index of the step that decided the limit.
    blamed: usize,
    pub remedy: Remedy,
    pub from_submitter: bool,
    /// Whether pam_limits ran on the way.
    pub reads_limits_conf: bool,
    pub oddities: Vec<Oddity>,
    /// A line of a start script whose effect on the limit cannot be told without running it.
    pub guessed_at: Option<Location>,
}

/// Where the limit has to be raised.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Remedy {
    #[default]
    None,
    /// systemd's default for all services. `after` is a file that a drop-in must sort after.
    Manager {
        after: Option<String>,
    },
    Unit {
        unit: String,
        after: Option<String>,
        ulimit: Option<Location>,
    },
    /// A running process whose limit no setting accounts for.
    Process,
    Pam(PamRemedy),
    /// A setting that only the launcher knows how to change.
    Launcher,
    /// Two fixes are needed: change the launcher's setting, and raise the inherited hard limit.
    LauncherAnd(Box<Remedy>),
    /// The limit is unknown, and this fix (such as restarting the daemon) would make it known.
    Ready(Box<Fix>),
    /// The shell that submits the job.
    Submitter,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PamRemedy {
    /// The limits.conf domains, such as `*` or `@group`, that the new soft and hard lines must use.
    /// pam_limits would not let a line with a less specific domain override the old one.
    pub soft_domain: String,
    pub hard_domain: String,
    /// The one file that pam_limits reads, if it has the `conf=` option.
    pub conf: Option<String>,
    /// A file in limits.d that the new file must sort after.
    pub after: Option<String>,
    /// A line that turns pam_limits off for this user.
    pub exemption: Option<Location>,
}

/// A setting that does not do what its writer meant.
#[derive(Clone, Debug, PartialEq)]
pub struct Oddity {
    pub code: Code,
    pub text: String,
    pub at: Option<Location>,
    pub why: String,
}

impl Oddity {
    pub fn no_effect(
        text: impl Into<String>,
        at: Option<&Location>,
        why: impl Into<String>,
    ) -> Self {
        Self { code: Code::SettingHasNoEffect, text: text.into(), at: at.cloned(), why: why.into() }
    }

    pub fn misread(text: impl Into<String>, at: Option<&Location>, why: impl Into<String>) -> Self {
        Self { code: Code::SettingMisread, ..Self::no_effect(text, at, why) }
    }
}

impl Chain {
    pub fn bounds(&self) -> Bounds {
        self.steps.last().map_or(Bounds::UNKNOWN, ChainStep::bounds)
    }

    /// Adds a step that decides the limit.
    pub fn set(
        &mut self,
        source: impl Into<String>,
        at: Option<&Location>,
        bounds: Bounds,
        remedy: Remedy,
    ) {
        (self.blamed, self.remedy) = (self.steps.len(), remedy);
        self.adjust(source, at, bounds);
    }

    /// Adds a step that changes the limit, but leaves the blame and remedy with an earlier step.
    pub fn adjust(&mut self, source: impl Into<String>, at: Option<&Location>, bounds: Bounds) {
        let (file, line) = at.map(|at| (at.file.clone(), at.line)).unzip();
        let Bounds { soft, hard } = bounds;
        self.steps.push(ChainStep { source: source.into(), pid: None, file, line, soft, hard });
    }

    /// Adds a step that leaves the limit as it is.
    pub fn note(&mut self, source: impl Into<String>, at: Option<&Location>) {
        self.adjust(source, at, self.bounds());
    }

    /// Adds a step after which the limit is unknown.
    pub fn lose(&mut self, reason: impl Into<String>, at: Option<&Location>) {
        self.set(reason, at, Bounds::UNKNOWN, Remedy::None);
    }

    /// Adds a step that raises the soft limit to the hard one.
    pub fn raise_soft_limit(&mut self, source: &str) {
        let hard = self.bounds().hard;
        self.adjust(source, None, Bounds { soft: hard, hard });
    }

    /// Records the pid of the process that the last step describes.
    pub fn name_pid(&mut self, pid: u32) {
        self.steps.last_mut().into_iter().for_each(|step| step.pid = Some(pid));
    }

    /// Describes the step that decided the limit, or that left it unknown. The pid is left out, so
    /// that nodes with the same fault get the same summary.
    pub fn blame(&self) -> String {
        let describe = |step: &ChainStep| ChainStep { pid: None, ..step.clone() }.describe();
        self.steps.get(self.blamed).map_or_else(String::new, describe)
    }

    pub fn prediction(&self) -> Prediction {
        let Bounds { soft, hard } = self.bounds();
        Prediction { soft, hard, from_submitter: self.from_submitter, chain: self.steps.clone() }
    }
}

pub type Chains = PerResource<Chain>;

/// Operations on the chains of all resources at once.
pub trait EachChain {
    fn note(&mut self, source: &str, at: Option<&Location>);
    /// Makes every limit unknown, since what could not be read might have set anything.
    fn lose(&mut self, reason: &str);
    /// New chains in which every limit is unknown for this reason.
    fn lost(reason: &str) -> Self;
    fn bounds(&self) -> Limits;
    fn predictions(&self) -> PerResource<Prediction>;
}

impl EachChain for Chains {
    fn note(&mut self, source: &str, at: Option<&Location>) {
        Resource::ALL.into_iter().for_each(|resource| self[resource].note(source, at));
    }

    fn lose(&mut self, reason: &str) {
        Resource::ALL.into_iter().for_each(|resource| self[resource].lose(reason, None));
    }

    fn lost(reason: &str) -> Self {
        let mut chains = Self::default();
        chains.lose(reason);
        chains
    }

    fn bounds(&self) -> Limits {
        Limits::from_fn(|resource| self[resource].bounds())
    }

    fn predictions(&self) -> PerResource<Prediction> {
        PerResource::from_fn(|resource| self[resource].prediction())
    }
}
