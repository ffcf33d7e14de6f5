//! The parts of the configuration that only the launchers can check.

use std::path::Path;

use super::{BUILT_IN, all, built_in};
use crate::config::{Config, Extension, PathKind};

/// Loads the file `named`, which must exist, or else the default file, which may be missing.
pub fn load_config(named: Option<&Path>) -> Result<Config, String> {
    Config::load(named, &extension())
}

pub fn config_from_text(toml: &str) -> Result<Config, String> {
    Config::parse(toml, [], &extension())
}

#[cfg(test)]
pub fn parse_config(toml: &str) -> Config {
    config_from_text(toml).unwrap()
}

fn extension() -> Extension {
    Extension { sections: built_in().map(|profile| profile.name).collect(), check }
}

/// Each path that a launcher's settings name, together with the name of that launcher.
pub fn named_paths(config: &Config) -> Result<Vec<(&'static str, String, PathKind)>, String> {
    let mut paths = Vec::new();
    for listed in BUILT_IN.iter().map(|list| list()) {
        let name = listed.profile.name;
        let own =
            (listed.check_settings)(config).map_err(|problem| format!("{name}: {problem}"))?;
        paths.extend(own.into_iter().map(|(path, kind)| (name, path, kind)));
    }
    Ok(paths)
}

fn check(config: &Config) -> Result<(), String> {
    named_paths(config)?;
    let count = |name: &str| all(config).filter(|listed| listed.profile.name == name).count();
    if let Some(twin) = config.launchers.iter().find(|added| count(&added.name) > 1) {
        return Err(format!("launcher {:?}: a launcher of that name exists already", twin.name));
    }
    let required = config.job_launchers.iter().map(|name| ("job_launchers", name));
    let silenced = config.silences.iter().flat_map(|it| &it.launcher).map(|name| ("silence", name));
    match required.chain(silenced).find(|(_, name)| count(name) == 0) {
        Some((key, name)) => Err(format!("{key}: there is no launcher named {name:?}")),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests;
