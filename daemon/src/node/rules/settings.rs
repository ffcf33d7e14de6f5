//! Settings that do not do what was meant, and limits that a restart would change.

use super::{Case, fix, limits};
use crate::node::facts::chain::Oddity;
use crate::node::launchers::predict::{Forecast, Job};
use crate::report::{Code, Evidence, Finding, Fix, Limit, Resource, Scope, Severity};
use crate::units;

const MEMLOCK: Resource = Resource::Memlock;

pub fn oddities(case: &Case, forecast: &Forecast) -> Vec<Finding> {
    let chain = &forecast.job.limits.memlock;
    if chain.oddities.is_empty() {
        return Vec::new();
    }
    let ordinary = &case.ordinary(forecast).limits.memlock;
    let harmless = chain.bounds().soft == Some(Limit::Unlimited);
    let finding = |oddity: &Oddity| {
        let place = oddity.at.as_ref().map_or(String::new(), |at| format!(" ({at})"));
        let does = if oddity.code == Code::SettingMisread { "is misread" } else { "has no effect" };
        let summary = format!("`{}`{place} {does}: {}.", oddity.text, oddity.why);
        let is_same =
            |it: &Oddity| (it.code, &it.text, &it.at) == (oddity.code, &oddity.text, &oddity.at);
        let shared = ordinary.oddities.iter().any(is_same) && ordinary.bounds() == chain.bounds();
        let scope = if shared { Scope::Node } else { Scope::Job };
        let (severity, fix) = match harmless {
            true => {
                (Severity::Info, Fix::advice("Correct or remove it; jobs have no limit anyway."))
            }
            false => (Severity::Warn, fix::raise(case, forecast, MEMLOCK, chain)),
        };
        Finding::new(oddity.code, summary)
            .at_most(severity)
            .no_wider_than(scope)
            .for_resource(MEMLOCK)
            .with_evidence(limits::steps(MEMLOCK, chain))
            .with_fix(fix)
    };
    chain.oddities.iter().map(finding).collect()
}

pub fn restart(case: &Case, forecast: &Forecast) -> Vec<Finding> {
    Vec::from_iter(changed_by_restart(case, forecast))
}

fn changed_by_restart(case: &Case, forecast: &Forecast) -> Option<Finding> {
    if forecast.daemon()?.process.limits.memlock == forecast.next_start()?.memlock.bounds() {
        return None;
    }
    let now = case.ordinary(forecast).limits.memlock.bounds().soft?;
    let later = forecast.after_restart(case.node, &Job::default())?.limits.memlock;
    let then = later.bounds().soft.filter(|&then| then != now && later.guessed_at.is_none())?;
    let [now_text, then_text] = [now, then].map(|limit| units::limit(MEMLOCK, Some(limit)));
    let summary = format!(
        "{} have a memlock limit of {now_text} now, and {then_text} after a restart or a reboot. \
         Cause: {}.",
        forecast.profile.jobs(),
        later.blame()
    );
    let required = case.node.required_memlock;
    let finding = if then > now {
        Finding::new(Code::RestartPending, summary)
            .with_advice("Restart the daemon, and its jobs get the higher limit.")
    } else {
        let breaks = then.is_below(required) && !now.is_below(required);
        let severity = Severity::warn_if(breaks);
        let mut fix = fix::raise(case, forecast, MEMLOCK, &later);
        if !fix.restart.is_empty() {
            fix = fix.without_restart().and(Fix::advice("No restart is needed."));
        }
        Finding::new(Code::RestartLowersLimit, summary).at_most(severity).with_fix(fix)
    };
    let finding = finding.for_resource(MEMLOCK).with_evidence(limits::steps(MEMLOCK, &later));
    Some(finding.with_evidence([Evidence::new("a job started now", now_text)]))
}
