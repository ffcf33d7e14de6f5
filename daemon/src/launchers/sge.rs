//! A Grid Engine job gets sge_execd's limits, unless `execd_params` sets them. PAM plays no part.

use rdma_health_probes::sge::{ExecdParams, Origin, parse_value};

use super::{Kind, Launcher, inheriting};
use crate::launchers::predict::{Chain, Chains, EachChain, Job, Node, Oddity, Remedy};
use crate::model::report::{Bounds, Limit, Resource};

pub const NAME: &str = "sge";
const UNITS: [&str; 4] =
    ["gridengine-exec.service", "sge_execd.service", "sgeexecd.service", "sge-execd.service"];
const MAX_SOFT_DESCRIPTORS: Limit = Limit::Finite(65535);

pub fn launcher() -> Launcher<'static> {
    Launcher {
        for_job,
        ..inheriting(NAME, "Grid Engine jobs", Kind::Scheduler, &["sge_execd"], &UNITS)
    }
}

/// The name after `S_` and `H_`, and the least that the shepherd sets.
pub fn parameter(resource: Resource) -> Option<(&'static str, u64)> {
    match resource {
        Resource::Memlock => Some(("MEMORYLOCKED", 4096)),
        Resource::Nofile => Some(("DESCRIPTORS", 100)),
        Resource::Nproc => Some(("MAXPROC", 20)),
        Resource::Stack | Resource::As => None,
    }
}

fn for_job(node: &Node, _: &Job, chains: &mut Chains) {
    let params = match &node.facts.execd_params {
        Some(Ok(params)) => params,
        Some(Err(fault)) => {
            return chains.lose(&format!("{fault}; sge.execd_params can supply the string"));
        }
        None => return chains.lose("qconf is not asked while sge_execd is stopped and disabled"),
    };
    for resource in Resource::ALL {
        apply(node, params, resource, &mut chains[resource]);
    }
}

fn apply(node: &Node, params: &ExecdParams, resource: Resource, chain: &mut Chain) {
    let Some((name, floor)) = parameter(resource) else {
        return chain.set("each queue and job sets its own", None, Bounds::UNKNOWN, Remedy::None);
    };
    let whose = match &params.origin {
        Origin::Global => "the global execd_params",
        Origin::Host(_) => "this host's execd_params",
        Origin::Supplied => "execd_params, as sge.execd_params gives it,",
    };
    let written = ["S", "H"].map(|bound| {
        let key = format!("{bound}_{name}");
        params.value(&key).map(|value| (format!("{key}={value}"), parse_value(value)))
    });
    let [soft, hard] = written.each_ref().map(Option::as_ref);
    let (Some(soft), Some(hard)) = (soft.or(hard), hard.or(soft)) else {
        return chain.note(format!("{whose} has no H_{name}"), None);
    };
    let settings: Vec<&str> = written.iter().flatten().map(|(text, _)| text.as_str()).collect();
    let source = format!("{whose} has {}, for each slot", settings.join(" and "));
    let mut bounds = Bounds::UNKNOWN;
    if let (Some(soft), Some(hard)) = (soft.1, hard.1) {
        let hard = hard.max(Limit::Finite(floor));
        let soft = soft.max(Limit::Finite(floor)).min(hard);
        bounds = match resource {
            Resource::Nofile if node.exceeds_nr_open(hard) => Bounds::UNKNOWN,
            Resource::Nofile => Bounds::new(soft.min(MAX_SOFT_DESCRIPTORS), hard),
            _ => Bounds::new(soft, hard),
        };
    }
    chain.set(source, None, bounds, Remedy::ExecdParams);
    for (text, _) in written.iter().flatten().filter(|(_, value)| value.is_none()) {
        let why = "Grid Engine knows only numbers and `infinity`, and gives jobs a chance value";
        chain.oddities.push(Oddity::misread(text, None, why));
    }
}
