//! One cycle: reads the host, and then runs the trials.

use std::sync::Arc;

use rdma_health_probes::Roots;

use crate::config::Config;
use crate::node::collect::{CycleOptions, Observer, UserCache};
use crate::node::launchers::Observation;
use crate::node::reader::Heartbeat;
use crate::node::rules::Question;
use crate::node::state::marks::MarkStore;
use crate::node::state::marks::change::{Delivery, Happening};
use crate::node::trials::TrialRunner;

pub struct Collector {
    config: Arc<Config>,
    observer: Observer,
    trials: TrialRunner,
    marks: MarkStore,
}

impl Collector {
    /// Only the daemon has a `heartbeat`; `check` runs one cycle.
    pub fn new(config: Arc<Config>, roots: Roots, heartbeat: Option<Heartbeat>) -> Self {
        let trials = TrialRunner::new(&config, roots.sysfs_is_live(), heartbeat.is_none());
        let marks = MarkStore::new(heartbeat.is_some(), roots.sysfs_is_live());
        Self { observer: Observer::new(&config, roots, heartbeat), trials, marks, config }
    }

    /// Replaces the configuration, but keeps the devices seen, stuck reads and the last trials.
    pub fn reconfigure(&mut self, config: Arc<Config>) {
        self.config = config;
    }

    pub fn user_cache(&self) -> Arc<UserCache> {
        UserCache::new(&self.observer.reader.roots, &self.config).into()
    }

    /// Runs one cycle. Its trials (test uses of the devices) imitate the job in `question`.
    pub fn collect(&mut self, fresh: bool, question: &Question) -> Observation {
        self.cycle(fresh, false, question, Vec::new()).0
    }

    /// An `announced` cycle is an extra one, for a change that the kernel or a notice has announced.
    /// It repeats no trial. Also returns the events that the `deliveries` give rise to.
    pub fn cycle(
        &mut self,
        fresh: bool,
        announced: bool,
        question: &Question,
        deliveries: Vec<Delivery>,
    ) -> (Observation, Vec<Happening>) {
        let named = question.launcher.as_deref();
        let options = CycleOptions { config: &self.config, fresh, announced, named };
        let mut observation = self.observer.observe(options);
        let (reader, now) = (&mut self.observer.reader, observation.collected_at);
        let (marks, happenings) = self.marks.update(reader, &observation.facts, now, deliveries);
        observation.facts.marks = marks;
        let log = &mut self.observer.reader.log;
        self.trials.prove(&mut observation, options, &question.job(), log);
        observation.sources = std::mem::take(&mut log.sources);
        (observation, happenings)
    }
}
