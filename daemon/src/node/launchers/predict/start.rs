//! The limits of a launcher's daemon: at its next start, and as it runs now.

use rdma_health_probes::start_script::Ulimit;
use rdma_health_probes::unit_files::LimitSetting;

use super::Node;
use crate::node::facts::chain::{Chain, Chains, Oddity, Remedy};
use crate::node::facts::reading::Reading;
use crate::node::launchers::{Daemon, Kind, Launcher, Profile};
use crate::report::{Bounds, Limit, Resource};

/// The last setting that systemd accepts. The settings that it ignores are added as oddities.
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

/// systemd lowers a nofile limit that is above `fs.nr_open` to that value.
fn attainable(node: &Node, resource: Resource, bounds: Bounds) -> Bounds {
    let ceiling = match &node.facts.host.nr_open {
        Reading::Value(most) if resource == Resource::Nofile => Limit::Finite(*most),
        Reading::Fault(_) if resource == Resource::Nofile => return Bounds::UNKNOWN,
        _ => return bounds,
    };
    let cut = |limit: Limit| limit.min(ceiling);
    Bounds { soft: bounds.soft.map(cut), hard: bounds.hard.map(cut) }
}

/// What a service gets by default after a reboot, and whether that is written in system.conf.
fn default(node: &Node, resource: Resource) -> (Chain, bool) {
    let systemd = &node.facts.systemd;
    let mut chain = Chain::default();
    let settings = match systemd.default_settings.optional() {
        Ok(settings) => settings.map_or(&[][..], Vec::as_slice),
        Err(fault) => {
            chain.lose(&fault.detail, None);
            return (chain, false);
        }
    };
    let written = winner(settings, resource, &mut chain);
    let name = format!("systemd's DefaultLimit{}", resource.constant());
    let (source, bounds) = match (written, systemd.defaults.required()) {
        (Some((_, bounds)), _) => (name, bounds),
        (None, Ok(loaded)) => (name, loaded[resource]),
        (None, Err(why)) => (why.into(), Bounds::UNKNOWN),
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
        match node.facts.systemd.defaults.optional() {
            Ok(Some(defaults)) => {
                let loaded = attainable(node, resource, defaults[resource]);
                if loaded.soft.is_some() && loaded != chain.bounds() {
                    let remedy = chain.remedy.clone();
                    chain.set("systemd has not loaded that yet", None, loaded, remedy);
                }
            }
            Ok(None) => {}
            Err(fault) => chain.lose(&fault.detail, None),
        }
        chain
    })
}

pub fn next(node: &Node, launcher: &dyn Launcher, unit: &str) -> Chains {
    let mut chains = Chains::from_fn(|resource| {
        let (mut chain, default_is_written) = default(node, resource);
        if let Err(why) = apply_unit(node, launcher, unit, resource, default_is_written, &mut chain)
        {
            chain.lose(why, None);
        }
        chain
    });
    launcher.at_start(&mut chains);
    chains
}

/// Applies a unit's setting and then its start script. The error says what could not be read.
fn apply_unit(
    node: &Node,
    launcher: &dyn Launcher,
    name: &str,
    resource: Resource,
    default_is_written: bool,
    chain: &mut Chain,
) -> Result<(), String> {
    let unit = node.facts.systemd.units.get(name).ok_or(format!("{name} has no file"))?;
    // Even if systemd has loaded the unit, only the unit's files show what a start script does.
    let files = unit.files.required()?;
    let written = winner(&files.settings, resource, chain);
    // The limits that systemd has loaded predict the next start only if no file has changed since.
    // systemd does not flag edits to system.conf, so ignore them if that file sets a default.
    let loaded = match &unit.loaded {
        Reading::Value(loaded) if !loaded.needs_reload && !default_is_written => {
            Some(attainable(node, resource, loaded.limits[resource]))
        }
        _ => None,
    };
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
        None if chain.bounds().soft.is_none() => chain.note(format!("{name} sets no {key}"), None),
        None => chain.set(format!("{name} sets no {key}"), None, chain.bounds(), remedy(None)),
    }
    if let Some(loaded) = loaded.filter(|loaded| loaded.soft.is_some() && *loaded != chain.bounds())
    {
        chain.set(format!("{key} of {name}, as systemd has it"), None, loaded, remedy(None));
    }
    let script = launcher.start_script(name).map_or(files.script.as_ref(), Ok);
    let script = script.map_err(|fault| fault.detail.clone())?;
    let ulimits = || script.ulimits.iter().filter(|ulimit| ulimit.resource == resource);
    let conditional = ulimits().find(|ulimit| script.conditional.contains(&ulimit.at));
    chain.guessed_at = conditional.map(|ulimit| ulimit.at.clone()).or(script.opaque_at.clone());
    for ulimit in ulimits() {
        let bounds = after_ulimit(chain.bounds(), ulimit);
        // The kernel refuses a soft limit above the hard one, and the script goes on.
        if bounds.hard.is_none() || bounds.soft <= bounds.hard {
            let source = format!("the start of {name} runs `{}`", ulimit.text);
            chain.set(source, Some(&ulimit.at), bounds, remedy(Some(ulimit.at.clone())));
        }
    }
    Ok(())
}

/// The limits that a shell's `ulimit` command asks for.
pub fn after_ulimit(before: Bounds, ulimit: &Ulimit) -> Bounds {
    Bounds {
        soft: if ulimit.soft { ulimit.value } else { before.soft },
        hard: if ulimit.hard { ulimit.value } else { before.hard },
    }
}

/// The limits that jobs would inherit from a stopped daemon. A limit that its start script may
/// change becomes unknown, since a guess must not fail a node.
pub fn stopped(next: &Chains) -> Chains {
    Chains::from_fn(|resource| {
        let mut chain = next[resource].clone();
        if let Some(at) = chain.guessed_at.take() {
            let why = "the start command may change this limit, and only running it would tell";
            chain.lose(why, Some(&at));
        }
        chain
    })
}

/// The limits of a running daemon. A limit is attributed to the unit's settings only if those
/// settings give the value that the daemon really has.
pub fn live(launcher: &Profile, daemon: &Daemon, next: Option<&Chains>) -> Chains {
    let process = &daemon.process;
    // A user chooses the process name of a private launcher, so reports use the launcher's name.
    let name = if launcher.kind == Kind::Private { launcher.name } else { &process.name };
    Chains::from_fn(|resource| {
        let bounds = process.limits[resource];
        let next = next.map(|next| &next[resource]);
        let mut chain = Chain::default();
        match (&daemon.unit, next) {
            _ if bounds.soft.is_none() => {
                let source = format!("the limits of {name} could not be read");
                chain.set(source, None, bounds, Remedy::None);
            }
            (Some(_), Some(next)) if next.bounds() == bounds => {
                chain = next.clone();
                chain.guessed_at = None;
                chain.note(name, None);
            }
            (unit, _) => {
                let source = match unit {
                    Some(unit) if next.is_some_and(|next| next.bounds().soft.is_some()) => {
                        format!("{name} runs with another limit than {unit} would give it")
                    }
                    Some(unit) => format!("{name} runs with this limit in {unit}"),
                    None if process.contained => format!("{name} has the limit of its container"),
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
