//! How to cure a finding.

use std::fmt::Display;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::words;
use crate::text::shell_word;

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
    /// Set if the fix changes a library setting, which a job's owner can also do without root.
    #[serde(skip)]
    pub edit: Option<SettingEdit>,
}

words! {
    FixHost { Controller = "controller", _ => Here = "here" }
}

impl Fix {
    /// A fix in words alone. Commands can be added to it.
    pub fn advice(summary: impl Into<String>) -> Self {
        Self { summary: summary.into(), ..Self::default() }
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

    /// Drops the restart, so that the fix takes effect only when the daemon next starts.
    pub fn without_restart(self) -> Self {
        Self { restart: Vec::new(), restart_effect: None, ..self }
    }
}

/// A change to a setting of NCCL or UCX. An admin makes it in the site's file, and a job's owner
/// makes it in the environment, which overrides every file.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum SettingEdit {
    /// Choose the partition that `value` stands for.
    SetPartition { name: &'static str, value: String },
    /// Select the host's rails, which `value` lists.
    SelectRails { name: &'static str, value: String },
    /// Give these variables these values, in every rank of the job.
    Export(Vec<(&'static str, String)>),
    /// Send in a class that passes, by giving each of these variables its value.
    SetClass(Vec<(String, u8)>),
    /// Remove this setting, and so leave the path MTU to the library.
    UnsetPathMtu(&'static str),
    /// Keep the library from connecting one rail to another.
    StayOnRails { name: &'static str, value: &'static str },
    /// Replace a malformed line with this one.
    Replace(String),
    /// Correct a line of this file whose intent is unclear.
    CorrectFile(String),
    /// Correct an environment variable whose intent is unclear.
    CorrectVariable,
    /// Convert a file whose line ends the library misreads.
    UseUnixLineEnds,
}

fn assignments(values: &[(impl Display, impl Display)]) -> String {
    let words = values.iter().map(|(name, it)| format!("{name}={}", shell_word(&it.to_string())));
    Vec::from_iter(words).join(" ")
}

impl SettingEdit {
    pub fn for_admin(self) -> Fix {
        let summary = match &self {
            Self::SetPartition { name, value } => {
                format!("Set {name}={value}, if that is the jobs' partition.")
            }
            Self::SelectRails { name, value } => {
                format!("Select this host's rails: {name}={value}.")
            }
            Self::Export(variables) => format!("Set {}.", assignments(variables)),
            Self::SetClass(values) => format!("Set {}.", assignments(values)),
            Self::UnsetPathMtu(_) => "Take the setting out, or raise the port's MTU.".into(),
            Self::StayOnRails { name, value } => format!("Set {name}={value}."),
            Self::Replace(line) => format!("Write `{line}`."),
            Self::CorrectFile(file) => format!("Correct or remove the line in {file}."),
            Self::CorrectVariable => "Correct or remove the variable.".into(),
            Self::UseUnixLineEnds => "Save the file with Unix line ends.".into(),
        };
        Fix { edit: Some(self), ..Fix::advice(summary) }
    }

    pub fn for_user(&self) -> String {
        match self {
            Self::SetPartition { name, value } => {
                format!("Export {name}={value}, if that is the jobs' partition.")
            }
            Self::StayOnRails { name, value } => {
                format!("Export {name}={value} to keep the job on its rails.")
            }
            Self::Export(variables) => format!("Export {} for all ranks.", assignments(variables)),
            Self::SetClass(values) => format!("Export {}.", assignments(values)),
            Self::UnsetPathMtu(name) => format!("Export {name}=default."),
            _ => format!(
                "{} If that is the site's file, export the right value, which overrides it.",
                self.clone().for_admin().summary
            ),
        }
    }
}
