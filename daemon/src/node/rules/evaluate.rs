//! Turns an observation and a question into a report and a verdict. Nothing here reads the host.

use rdma_health_probes::users::User;

use super::diagnosis::Diagnosis;
use super::{Case, Verdict, describe, resume};
use crate::config::Config;
use crate::node::launchers::Observation;
use crate::node::launchers::predict::{self, Job, Node};
use crate::report::{Limit, Report, Source, SourceState, Status};

/// The job that is asked about, and what the asker may see.
#[derive(Clone, Debug, Default)]
pub struct Question {
    pub launcher: Option<String>,
    pub user: Option<User>,
    pub submitter_memlock: Option<Limit>,
    /// The earlier verdict for which the node was taken out of service, without its status.
    pub drained_for: Option<String>,
    pub hide_names: bool,
}

impl Question {
    pub fn job(&self) -> Job<'_> {
        Job { user: self.user.as_ref(), submitter_memlock: self.submitter_memlock }
    }
}

/// A report and its verdict. Both always have the same status.
#[derive(Clone, Debug)]
pub struct Judgement {
    pub report: Report,
    pub verdict: Verdict,
}

pub fn evaluate(observation: &Observation, config: &Config, question: &Question) -> Judgement {
    let node = Node::new(observation, config);
    let named = question.launcher.as_deref();
    let forecasts = predict::forecasts(&node, &question.job(), named);
    let case = Case::of_host(&node, &forecasts, question);
    let diagnosis = Diagnosis::of(&case);
    let asked = named.and_then(|name| case.forecast(name));
    let bearing = diagnosis.bearing_on(asked);
    let mut verdict = resume::verdict(&case, asked, &bearing, question.drained_for.as_deref());
    let launchers = forecasts.iter().map(|forecast| {
        let is_asked = named == Some(forecast.profile.name);
        let own = (!is_asked).then(|| Verdict::of(&diagnosis.bearing_on(Some(forecast))));
        describe::launcher(&case, forecast, own.as_ref().unwrap_or(&verdict))
    });
    let report = Report {
        status: verdict.status,
        has_unknown: verdict.has_unknown,
        launchers: launchers.collect(),
        silences: describe::silences(&case, &diagnosis.silenced),
        findings: diagnosis.into_shown(),
        ..describe::host(observation, &case)
    };
    if verdict.summary.is_empty() {
        verdict.summary = describe::all_is_well(&report, named);
    }
    Judgement { report, verdict }
}

impl Judgement {
    /// The answer when a hung `source` keeps a question from being answered. The facts of the
    /// `last` report are kept, but its findings are dropped and its status becomes unknown.
    pub fn withheld(last: Option<Report>, host: String, source: &str, reason: String) -> Self {
        let mut report = last.unwrap_or_else(|| Report::of_this_build(host));
        (report.status, report.has_unknown) = (Status::Unknown, true);
        for launcher in &mut report.launchers {
            (launcher.status, launcher.has_unknown) = (Status::Unknown, true);
        }
        report.findings.clear();
        (report.rails, report.class_min_firmware, report.events_since) = (None, None, None);
        report.other_ports.clear();
        report.events.clear();
        report.containers.clear();
        report.silences.clear();
        report.sources.retain(|known| known.name != source);
        report.sources.push(Source {
            name: source.into(),
            state: SourceState::Timeout,
            seconds: 0.0,
            detail: Some(reason.clone()),
        });
        Self { report, verdict: Verdict::unknown(reason) }
    }
}
