//! What one cycle found, and the answers that have been rendered from it.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{metrics, page, reply};
use crate::config::Config;
use crate::node::launchers::Observation;
use crate::node::rules::{self, Judgement, Question, Verdict};
use crate::node::state::events::{Cycle, Events, Journal};
use crate::node::state::marks::change::Happening;
use crate::report::Report;

/// The launcher that a request names, and whether the names of users and processes are hidden.
type ViewKey = (Option<String>, bool);

pub struct Snapshot {
    pub observation: Observation,
    pub config: Arc<Config>,
    taken: Instant,
    /// A cache, whose size is bounded because a request can only name a known launcher.
    views: Mutex<BTreeMap<ViewKey, Arc<View>>>,
    pub events: Events,
    pub metrics: Bytes,
}

/// The report and the verdict, as computed for one request's parameters.
pub struct View {
    pub report: Report,
    pub verdict: Verdict,
    json: OnceLock<Bytes>,
    page: OnceLock<Bytes>,
}

impl Snapshot {
    pub fn new(
        observation: Observation,
        happenings: &[Happening],
        config: Arc<Config>,
        cycles: u64,
        journal: &mut Journal,
    ) -> Self {
        let taken = Instant::now();
        let question = public_question(&config);
        let public = rules::evaluate(&observation, &config, &question);
        let report = &public.report;
        let host = observation.facts.host.own_name();
        let events = journal.note(Cycle { report, config: &config, host, happenings });
        let public = Arc::new(View::new(public, Some(&events)));
        let metrics = metrics::render(&public.report, &config, cycles).into();
        let views = Mutex::new([((None, question.hide_names), public)].into());
        Self { observation, config, taken, views, events, metrics }
    }

    pub fn age(&self) -> Duration {
        self.taken.elapsed()
    }

    /// The view for a TCP request without parameters.
    pub fn public(&self) -> Arc<View> {
        self.view(&public_question(&self.config))
    }

    pub fn view(&self, question: &Question) -> Arc<View> {
        let evaluate = || {
            let judgement = rules::evaluate(&self.observation, &self.config, question);
            Arc::new(View::new(judgement, Some(&self.events)))
        };
        let Question { user, submitter_memlock, drained_for, launcher, hide_names } = question;
        if user.is_some() || submitter_memlock.is_some() || drained_for.is_some() {
            return evaluate();
        }
        self.views.lock().entry((launcher.clone(), *hide_names)).or_insert_with(evaluate).clone()
    }
}

fn public_question(config: &Config) -> Question {
    Question { hide_names: !config.show_names_on_tcp, ..Question::default() }
}

impl View {
    pub fn new(Judgement { mut report, verdict }: Judgement, events: Option<&Events>) -> Self {
        if let Some(events) = events {
            events.add_to(&mut report);
        }
        Self { report, verdict, json: OnceLock::new(), page: OnceLock::new() }
    }

    pub fn json(&self) -> Bytes {
        self.json.get_or_init(|| reply::json_line(&self.report).into()).clone()
    }

    pub fn page(&self, interval: Duration) -> Bytes {
        self.page.get_or_init(|| page::render(&self.report, &self.verdict, interval).into()).clone()
    }
}
