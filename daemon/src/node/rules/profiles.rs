//! What the system's shell profiles do to a login's memlock limit. No shell is run, so it is
//! unknown which logins reach a `ulimit` there. Whether it raises or lowers the limit, the result
//! is a warning.

use rdma_health_probes::start_script::Ulimit;

use super::{Case, fix};
use crate::report::{Bounds, Finding, Fix, Limit, Resource, Severity};

/// The last soft limit that a profile sets and that the login's hard limit allows.
pub fn memlock<'a>(case: &'a Case, login: Bounds) -> Result<Option<(&'a Ulimit, Limit)>, &'a str> {
    let mut ulimits = case.facts.profiles.required()?.ulimits.iter();
    let last = ulimits.rfind(|ulimit| ulimit.resource == Resource::Memlock && ulimit.soft);
    Ok(last.and_then(|last| Some((last, last.value.filter(|&it| Some(it) <= login.hard)?))))
}

/// Softens the findings about a login's low limit if a profile raises that limit, or may.
pub fn unless_raised(case: &Case, login: Bounds, findings: Vec<Finding>) -> Vec<Finding> {
    let required = case.node.required_memlock;
    let soften = |finding: Finding| match memlock(case, login) {
        Ok(Some((Ulimit { text, at, .. }, limit))) if !limit.is_below(required) => {
            let spared = format!("Shells that reach `{text}` ({at}) are spared.");
            finding.adding(spared).at_most(Severity::Warn)
        }
        Err(why) if login.hard.is_none_or(|hard| !hard.is_below(required)) => {
            finding.unless_in_doubt(Some(format!("A profile may raise it: {why}.")))
        }
        _ => finding,
    };
    findings.into_iter().map(soften).collect()
}

/// The fix for a `ulimit` in a profile. A conditional `ulimit` may be deliberate, so it gets no
/// command.
pub fn raise(case: &Case, Ulimit { resource, at, .. }: &Ulimit) -> Fix {
    let open = "Shells that are open keep their old limit.";
    if case.facts.profiles.is_known_to(|profiles| profiles.conditional.contains(at)) {
        return Fix::advice(format!(
            "Raise the ulimit at {at}, unless it is meant for the shells that reach it. {open}"
        ));
    }
    let command = fix::rewrite_ulimit(*resource, "unlimited", at);
    Fix::advice(format!("Raise the ulimit at {at}. {open}")).run(command)
}
