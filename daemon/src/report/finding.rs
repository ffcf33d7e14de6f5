//! Findings: what is wrong, the evidence and the fix.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::code::{Entry, Grade, Subject};
use super::{Code, FindingCode, Fix, Resource, Status, words};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Finding {
    /// A code keeps its meaning across releases. The manual lists them all.
    pub code: FindingCode,
    pub severity: Severity,
    pub scope: Scope,
    /// True for an `info` finding about something that the verdict needs and that is not known.
    pub leaves_unknown: bool,
    /// The launcher whose jobs are affected. `null` means every launcher.
    pub launcher: Option<String>,
    pub resource: Option<String>,
    pub device: Option<String>,
    pub port: Option<u32>,
    /// The step at which a job fails, where one is known.
    pub step: Option<String>,
    pub summary: String,
    pub evidence: Vec<Evidence>,
    pub fix: Fix,
    /// Whether a cgroup's files, and no trial, show that a job has no room on the device.
    #[serde(skip)]
    pub is_cgroup_limit: bool,
}

impl Finding {
    /// A finding that is as grave, and of as wide a scope, as the table allows for its code. A rule
    /// can only make it milder.
    pub fn new(code: Code, summary: impl Into<String>) -> Self {
        let Entry { gravest, widest: scope, .. } = code.entry();
        let severity = match gravest {
            Grade::Fail => Severity::Fail,
            Grade::Warn => Severity::Warn,
            Grade::Info | Grade::Unknown => Severity::Info,
        };
        let (leaves_unknown, summary) = (gravest == Grade::Unknown, summary.into());
        Self { code: code.into(), severity, scope, leaves_unknown, summary, ..Self::default() }
    }

    pub fn at_most(self, severity: Severity) -> Self {
        Self { severity: self.severity.max(severity), ..self }
    }

    pub fn no_wider_than(self, scope: Scope) -> Self {
        Self { scope: self.scope.max(scope), ..self }
    }

    /// Makes the finding a failure of one job, because the job's own traffic has died of the fault.
    /// This is the only way above a code's row in the table, and it cannot drain a node.
    pub fn proved_by_traffic(self) -> Self {
        Self { severity: Severity::Fail, scope: Scope::Job, ..self }
    }

    /// Makes the finding unknown, which is neither a failure nor a pass.
    pub fn undecided(self) -> Self {
        Self { severity: Severity::Info, leaves_unknown: true, ..self }
    }

    /// Makes a failure unknown if there is a doubt about it. `why` is a sentence that states the
    /// doubt.
    pub fn unless_in_doubt(self, why: Option<String>) -> Self {
        match why.filter(|_| self.severity == Severity::Fail) {
            Some(why) => self.adding(why).undecided(),
            None => self,
        }
    }

    /// Appends a sentence to the summary.
    pub fn adding(self, sentence: impl std::fmt::Display) -> Self {
        Self { summary: format!("{} {sentence}", self.summary), ..self }
    }

    pub fn for_launcher(self, name: &str) -> Self {
        Self { launcher: Some(name.into()), ..self }
    }

    pub fn for_resource(self, resource: Resource) -> Self {
        Self { resource: Some(resource.name().into()), ..self }
    }

    pub fn for_device(self, name: &str) -> Self {
        Self { device: Some(name.into()), ..self }
    }

    pub fn for_port(self, number: u32) -> Self {
        Self { port: Some(number), ..self }
    }

    pub(crate) fn for_rail(self, rail: &crate::report::rail::Rail) -> Self {
        self.for_device(&rail.device).for_port(rail.port)
    }

    pub fn at_step(self, step: &str) -> Self {
        Self { step: Some(step.into()), ..self }
    }

    pub fn with_evidence(mut self, evidence: impl IntoIterator<Item = Evidence>) -> Self {
        self.evidence.extend(evidence);
        self
    }

    pub fn with_fix(self, fix: Fix) -> Self {
        Self { fix: fix.explain_restart(), ..self }
    }

    /// Sets a fix that has no commands.
    pub fn with_advice(self, advice: impl Into<String>) -> Self {
        self.with_fix(Fix::advice(advice))
    }

    /// Sorts the gravest findings first, and among equals those of the widest scope.
    pub const fn sort_key(&self) -> (Severity, bool, Scope) {
        (self.severity, !self.leaves_unknown, self.scope)
    }

    /// Whether the finding breaks the node for everyone. No other finding may drain a node.
    pub fn fails_node(&self) -> bool {
        self.severity == Severity::Fail && self.scope == Scope::Node
    }

    pub const fn status(&self) -> Status {
        if self.leaves_unknown { Status::Unknown } else { self.severity.status() }
    }

    /// The word that people see: the severity, or `unknown`.
    pub fn grade(&self) -> &'static str {
        if self.leaves_unknown { Status::Unknown.as_str() } else { self.severity.as_str() }
    }

    /// Whether the finding is only about other users or running jobs, and so does not affect a new
    /// job.
    pub fn is_about_other_jobs(&self) -> bool {
        self.code.known().is_some_and(|code| code.entry().subject == Subject::OtherJobs)
    }

    /// In a host's report: whether this is a blame of `preflight` that no trusted run has proved.
    pub fn is_suspicion(&self) -> bool {
        self.status() == Status::Ok && self.code.traffic_test().is_some()
    }

    pub fn bears_on(&self, launcher: &str) -> bool {
        self.launcher.as_deref().is_none_or(|name| name == launcher)
    }
}

words! {
    /// Ordered with the gravest first.
    #[derive(PartialOrd, Ord)]
    Severity { Fail = "fail", Warn = "warn", _ => Info = "info" }
}

impl Severity {
    /// `Fail` if the condition holds, and `Warn` otherwise.
    pub const fn fail_if(condition: bool) -> Self {
        if condition { Self::Fail } else { Self::Warn }
    }

    /// `Warn` if the condition holds, and `Info` otherwise.
    pub const fn warn_if(condition: bool) -> Self {
        if condition { Self::Warn } else { Self::Info }
    }

    pub const fn status(self) -> Status {
        match self {
            Self::Fail => Status::Fail,
            Self::Warn => Status::Warn,
            Self::Info => Status::Ok,
        }
    }
}

words! {
    #[derive(PartialOrd, Ord)]
    Scope {
        /// This node is broken for everyone.
        Node = "node",
        /// Jobs submitted from this host are harmed elsewhere.
        Submit = "submit",
        _ =>
        /// One user's or one job's doing.
        Job = "job"
    }
}

/// A value that was seen, where it was seen, and what was expected instead.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Evidence {
    pub source: String,
    pub seen: String,
    pub expected: Option<String>,
}

impl Evidence {
    pub fn new(source: impl Into<String>, seen: impl ToString) -> Self {
        Self { source: source.into(), seen: seen.to_string(), expected: None }
    }

    pub fn expecting(self, expected: impl ToString) -> Self {
        Self { expected: Some(expected.to_string()), ..self }
    }
}
