//! What one cycle found, and the answers that have been rendered from it.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;

use super::reply;
use crate::config::Config;
use crate::judge::{self, Judgement, Question, Verdict};
use crate::launchers::Observation;
use crate::model::fabric::{Fabric, FullReport};
use crate::model::report::Report;
use crate::present::metrics;
use crate::present::page;

/// The launcher that was named, and whether names are hidden.
type ViewKey = (Option<String>, bool);

pub struct Snapshot {
    observation: Observation,
    pub config: Arc<Config>,
    taken: Instant,
    /// Bounded by the launchers that the configuration knows.
    views: Mutex<BTreeMap<ViewKey, Arc<View>>>,
    pub metrics: Bytes,
}

/// The report for one question.
pub struct View {
    pub report: Report,
    pub fabric: Fabric,
    pub verdict: Verdict,
    json: OnceLock<Bytes>,
    page: OnceLock<Bytes>,
}

impl Snapshot {
    pub fn new(observation: Observation, config: Arc<Config>, cycles: u64) -> Self {
        let (taken, views) = (Instant::now(), Mutex::default());
        let mut snapshot = Self { observation, config, taken, views, metrics: Bytes::new() };
        let mut text = metrics::render(&snapshot.public().report, &snapshot.config);
        let name = "rdma_health_cycles_total";
        text += &format!(
            "# HELP {name} Cycles since the daemon started.\n# TYPE {name} counter\n{name} {cycles}\n"
        );
        snapshot.metrics = text.into();
        snapshot
    }

    pub fn age(&self) -> Duration {
        self.taken.elapsed()
    }

    /// What a TCP client gets that names nothing.
    pub fn public(&self) -> Arc<View> {
        self.view(&Question { hide_names: !self.config.show_names_on_tcp, ..Question::default() })
    }

    pub fn view(&self, question: &Question) -> Arc<View> {
        let evaluate =
            || Arc::new(View::new(judge::evaluate(&self.observation, &self.config, question)));
        if question.user.is_some()
            || question.submitter_memlock.is_some()
            || question.drained_for.is_some()
        {
            return evaluate();
        }
        let key = (question.launcher.clone(), question.hide_names);
        self.views.lock().entry(key).or_insert_with(evaluate).clone()
    }
}

impl View {
    pub fn new(Judgement { report, fabric, verdict }: Judgement) -> Self {
        Self { report, fabric, verdict, json: OnceLock::new(), page: OnceLock::new() }
    }

    pub fn json(&self) -> Bytes {
        let full = FullReport { report: &self.report, fabric: &self.fabric };
        self.json.get_or_init(|| reply::json_line(&full).into()).clone()
    }

    pub fn page(&self, interval: Duration) -> Bytes {
        self.page
            .get_or_init(|| page::render(&self.report, &self.verdict.summary, interval).into())
            .clone()
    }
}
