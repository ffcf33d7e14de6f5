//! Container runtimes whose memlock limit is too low. They are only mentioned as a possible cause:
//! a host raises no finding for them by default, and a log does not say if it is from a container.

use std::collections::{BTreeMap, BTreeSet};

use super::entry::Match;
use super::messages::Cause;
use super::origin::short_name;
use crate::node::launchers;
use crate::report::{Limit, Report, Resource};
use crate::units;
use crate::units::hostlist;

/// The hosts, by the runtime and the memlock limit of its containers.
#[derive(Default)]
pub struct LowRuntimes(BTreeMap<(&'static str, Limit), Vec<String>>);

impl LowRuntimes {
    pub fn visit(&mut self, report: &Report) {
        for (runtime, launcher) in launchers::failing_runtimes(report) {
            let is_low = |it: &Limit| report.required_memlock.is_some_and(|need| it.is_below(need));
            if let Some(limit) = launcher.job.memlock.soft.filter(is_low) {
                self.0.entry((runtime.name, limit)).or_default().push(short_name(&report.host));
            }
        }
    }

    /// Describes the runtimes that match the message's hosts, and its limit if it states one.
    pub fn describe_for(&self, entry: &Match) -> Option<String> {
        let shown = |limit| units::limit(Resource::Memlock, limit);
        let named: BTreeSet<_> = entry.hosts.iter().map(|host| short_name(host)).collect();
        let fits = self.0.iter().filter_map(|(&(runtime, limit), hosts)| {
            let limit = shown(Some(limit));
            let hosts = hosts.iter().filter(|host| named.is_empty() || named.contains(*host));
            let hosts = hostlist::fold(hosts);
            let is_stated = entry.memlock.is_none() || shown(entry.memlock) == limit;
            (is_stated && !hosts.is_empty()).then(|| format!("{runtime} gives {limit} on {hosts}"))
        });
        let fits = fits.collect::<Vec<_>>().join(", and ");
        (entry.suspects.contains(&Cause::Memlock) && !fits.is_empty()).then(|| {
            format!(
                "If the job ran in a container, its memlock was too low: {fits}. \
                 `rdma-health check --launcher NAME` there prints the fix."
            )
        })
    }
}
