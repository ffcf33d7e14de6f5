//! How to cure a finding.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::words;

/// `commands` and then `restart`, run by root on the host that `where` names, cure the finding.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Fix {
    pub summary: String,
    #[serde(rename = "where")]
    pub host: FixHost,
    /// These commands disturb no running job.
    pub commands: Vec<String>,
    pub restart: Vec<String>,
    /// What `restart` does to running jobs. It is kept out of `summary` until the fix is complete,
    /// because a rule may still drop the restart.
    #[serde(skip)]
    pub restart_effect: Option<String>,
    /// If the fix changes a setting of NCCL or UCX: how a job's owner can do that without root.
    #[serde(skip)]
    pub for_user: Option<String>,
}

words! {
    FixHost { Controller = "controller", _ => Here = "here" }
}

impl Fix {
    /// A fix in words alone. Commands can be added to it.
    pub fn advice(summary: impl Into<String>) -> Self {
        Self { summary: summary.into(), ..Self::default() }
    }

    /// A change to a setting of NCCL or UCX. An admin makes it in the site's file, and a job's
    /// owner makes it in the environment, which overrides every file.
    pub fn of_setting(summary: &str) -> Self {
        let export = "If that is the site's file, export the right value, which overrides it.";
        Self { for_user: Some(format!("{summary} {export}")), ..Self::advice(summary) }
    }

    pub fn run(mut self, command: impl Into<String>) -> Self {
        self.commands.push(command.into());
        self
    }

    pub fn then_restart(mut self, command: impl Into<String>) -> Self {
        self.restart.push(command.into());
        self
    }

    /// This fix, followed by `other`.
    pub fn and(mut self, other: Self) -> Self {
        self.summary = format!("{} {}", self.summary, other.summary).trim().into();
        self.commands.extend(other.commands);
        self.restart.extend(other.restart);
        Self { restart_effect: other.restart_effect.or(self.restart_effect), ..self }
    }

    /// Moves `restart_effect` to the end of the summary.
    pub fn explain_restart(mut self) -> Self {
        self.summary.extend(self.restart_effect.take().map(|effect| format!(" {effect}")));
        self
    }

    /// The fix for a daemon's next start alone.
    pub fn without_restart(self) -> Self {
        Self { restart: Vec::new(), restart_effect: None, ..self }
    }
}
