//! The limits of a launcher's daemon: at its next start, and as it runs now.

use rdma_health_probes::unit_files::LimitSetting;

use super::{Chain, Chains, Node, Oddity, Remedy};
use crate::launchers::{self, Kind, Launcher};
use crate::model::facts::Daemon;
use crate::model::report::{Bounds, Limit, Resource};

/// The last setting that systemd accepts. Those that it ignores become oddities.
fn winner<'a>(
    settings: &'a [LimitSetting],
    resource: Resource,
    chain: &mut Chain,
) -> Option<(&'a LimitSetting, Bounds)> {
    let settings = || settings.iter().filter(|setting| setting.resource == resource);
    for ignored in settings().filter(|setting| setting.bounds.is_none()) {
        let why = "systemd ignores the line: it wants the key in this letter case and section, \
                   and a number of bytes or `infinity`";
        chain.oddities.push(Oddity::no_effect(&ignored.text, Some(&ignored.at), why));
    }
    settings().rev().find_map(|setting| Some((setting, setting.bounds?)))
}

/// systemd sets what it can of a nofile limit above `fs.nr_open`.
fn attainable(node: &Node, resource: Resource, bounds: Bounds) -> Bounds {
    let ceiling = node.facts.host.nr_open.filter(|_| resource == Resource::Nofile);
    let cut = |limit: Limit| limit.min(ceiling.map_or(Limit::Unlimited, Limit::Finite));
    Bounds { soft: bounds.soft.map(cut), hard: bounds.hard.map(cut) }
}

/// What a service gets by default after a reboot, and whether a file says so.
fn default(node: &Node, resource: Resource) -> (Chain, bool) {
    let systemd = &node.facts.systemd;
    let mut chain = Chain::default();
    let written = winner(&systemd.default_settings, resource, &mut chain);
    let bounds = written.map_or(systemd.defaults[resource], |(_, bounds)| bounds);
    let source = match &systemd.fault {
        Some(fault) if bounds.soft.is_none() => fault.detail.clone(),
        _ => format!("systemd's DefaultLimit{}", resource.constant()),
    };
    let at = written.map(|(setting, _)| &setting.at);
    let remedy = Remedy::Manager { after: at.map(|at| at.file.clone()) };
    chain.set(source, at, attainable(node, resource, bounds), remedy);
    (chain, written.is_some())
}

pub fn defaults_after_reboot(node: &Node) -> Chains {
    Chains::from_fn(|resource| default(node, resource).0)
}

pub fn defaults_now(node: &Node) -> Chains {
    Chains::from_fn(|resource| {
        let mut chain = default(node, resource).0;
        let loaded = attainable(node, resource, node.facts.systemd.defaults[resource]);
        if loaded.soft.is_some() && loaded != chain.bounds() {
            let source = "systemd has not loaded that yet";
            chain.set(source, None, loaded, chain.remedy.clone());
        }
        chain
    })
}

pub fn next(node: &Node, launcher: &Launcher, unit: &str) -> Chains {
    let mut chains = Chains::from_fn(|resource| of_unit(node, unit, resource));
    (launcher.at_start)(&mut chains);
    chains
}

fn of_unit(node: &Node, name: &str, resource: Resource) -> Chain {
    let (mut chain, default_is_written) = default(node, resource);
    let unit = node.facts.systemd.units.get(name);
    let files = unit.and_then(|unit| unit.files.as_ref());
    let written = files.and_then(|files| winner(&files.settings, resource, &mut chain));
    // What is loaded is right while the files agree with it; systemd does not watch system.conf.
    let loaded = unit
        .and_then(|unit| unit.loaded.as_ref())
        .filter(|loaded| !loaded.needs_reload && (files.is_none() || !default_is_written))
        .map(|loaded| attainable(node, resource, loaded.limits[resource]));
    let remedy = |ulimit| Remedy::Unit {
        unit: name.into(),
        after: written.map(|(setting, _)| setting.at.file.clone()),
        ulimit,
    };
    let key = format!("Limit{}", resource.constant());
    match written {
        Some((setting, bounds)) => {
            let source = format!("{name} has {}", setting.text);
            chain.set(source, Some(&setting.at), attainable(node, resource, bounds), remedy(None));
        }
        None if files.is_none() && loaded.is_none() => {
            chain.set(format!("{name} could not be read"), None, Bounds::UNKNOWN, Remedy::None);
        }
        None if chain.bounds().soft.is_none() => chain.note(format!("{name} sets no {key}"), None),
        None => chain.set(format!("{name} sets no {key}"), None, chain.bounds(), remedy(None)),
    }
    if let Some(loaded) = loaded.filter(|loaded| loaded.soft.is_some() && *loaded != chain.bounds())
    {
        chain.set(format!("{key} of {name}, as systemd has it"), None, loaded, remedy(None));
    }
    let ulimits = files.into_iter().flat_map(|files| &files.ulimits);
    for ulimit in ulimits.filter(|ulimit| ulimit.resource == resource) {
        let before = chain.bounds();
        let bounds = Bounds {
            soft: if ulimit.soft { ulimit.value } else { before.soft },
            hard: if ulimit.hard { ulimit.value } else { before.hard },
        };
        // The kernel refuses a soft limit above the hard one, and the script goes on.
        if bounds.hard.is_none() || bounds.soft <= bounds.hard {
            let source = format!("the start of {name} runs `{}`", ulimit.text);
            chain.set(source, Some(&ulimit.at), bounds, remedy(Some(ulimit.at.clone())));
        }
    }
    chain
}

/// Settings stand before the live limit only where they account for it.
pub fn live(launcher: &Launcher, daemon: &Daemon, next: Option<&Chains>) -> Chains {
    let process = &daemon.process;
    // A user chooses the name of a private launcher, and its pid tells it well enough.
    let name = if launcher.kind == Kind::Private { launcher.name } else { &process.name };
    Chains::from_fn(|resource| {
        let bounds = process.limits[resource];
        let next = next.map(|next| &next[resource]);
        let mut chain = Chain::default();
        match (&daemon.unit, next) {
            _ if bounds.soft.is_none() => {
                chain.set(
                    format!("the limits of {name} could not be read"),
                    None,
                    bounds,
                    Remedy::None,
                );
            }
            (Some(_), Some(next)) if next.bounds() == bounds => {
                chain = next.clone();
                chain.note(name, None);
            }
            (unit, _) => {
                let source = match unit {
                    Some(unit) if next.is_some_and(|next| next.bounds().soft.is_some()) => {
                        format!("{name} runs with another limit than {unit} would give it")
                    }
                    Some(unit) => format!("{name} runs with this limit in {unit}"),
                    None if launcher.name == launchers::CURRENT => "this shell has it".into(),
                    None => format!("{name} was started by hand, and kept the limit of that shell"),
                };
                chain.set(source, None, bounds, Remedy::Process);
                chain.oddities.extend(next.into_iter().flat_map(|next| next.oddities.clone()));
            }
        }
        chain.name_pid(process.pid);
        chain
    })
}
