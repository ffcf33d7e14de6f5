//! From facts and a question to the report.

mod answer;
mod describe;

use rdma_health_probes::users::User;

use crate::config::Config;
use crate::judge::rules::{Case, diagnose};
use crate::launchers::predict::{self, Job, Node};
use crate::model::facts::Facts;
use crate::model::report::{Assumed, Limit, Report, SCHEMA_VERSION, Status};
pub use answer::Answer;

/// The job that is asked about, and what the asker may see.
#[derive(Clone, Debug, Default)]
pub struct Question {
    pub launcher: Option<String>,
    pub user: Option<User>,
    pub submitter_memlock: Option<Limit>,
    pub hide_names: bool,
}

impl Question {
    pub fn job(&self) -> Job<'_> {
        Job { user: self.user.as_ref(), submitter_memlock: self.submitter_memlock }
    }
}

pub fn evaluate(facts: &Facts, config: &Config, question: &Question) -> Report {
    let node = Node::new(facts, config);
    let named = question.launcher.as_deref();
    let job = question.job();
    let forecasts = predict::forecasts(&node, &job, named);
    let case = Case { node: &node, forecasts: &forecasts, job, hide_names: question.hide_names };
    let diagnosis = diagnose(&case);
    let status_of = |name: &str| diagnosis.statuses.get(name).copied().unwrap_or(Status::Unknown);
    let slurm_cluster =
        facts.slurm_conf.iter().flatten().find_map(|conf| conf.cluster_name.clone());
    Report {
        schema: SCHEMA_VERSION,
        host: facts.host.name.clone(),
        cluster: config.cluster.clone().or(slurm_cluster),
        class: node.class.map(|class| class.name.clone()),
        roles: node.roles.clone(),
        collected_at: describe::time(facts.collected_at),
        assumed: Assumed {
            user: question.user.as_ref().map(|user| user.name.clone()),
            submitter_memlock: question.submitter_memlock,
        },
        status: named.map_or(diagnosis.overall, status_of),
        required_memlock: Some(node.required_memlock),
        memory_bytes: facts.host.memory_bytes,
        launchers: (forecasts.iter())
            .map(|it| describe::launcher(&case, it, status_of(it.launcher.name), named))
            .collect(),
        devices: facts.devices.iter().map(|device| describe::device(facts, device)).collect(),
        jobs: describe::jobs(facts, question.hide_names),
        job_count: describe::jobs_are_known(facts).then_some(facts.jobs.len() as u64),
        jobs_pinned_bytes: describe::jobs_are_known(facts)
            .then(|| facts.jobs.iter().filter_map(|job| job.process.pinned_bytes).sum()),
        sources: facts.sources.clone(),
        findings: diagnosis.findings,
    }
}
