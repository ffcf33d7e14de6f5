//! CRI-O's `default_ulimits`. The last file that sets them wins: mergeConfig in internal/criocli.

use super::document::{Files, list, strings};
use super::{Settings, has_ipc_lock, option};
use crate::{Fault, Optional, Reading};

const MAX_DEPTH: usize = 8;

pub fn read(files: &mut Files, words: &[String]) -> Reading<Settings> {
    let main = option(words, &["c", "config"]).last().unwrap_or("/etc/crio/crio.conf");
    let directory = option(words, &["d", "config-dir"]).last().unwrap_or("/etc/crio/crio.conf.d");
    let mut paths = Vec::from_iter((!main.is_empty()).then(|| main.to_owned()));
    if !directory.is_empty() {
        walk(files, directory, MAX_DEPTH, &mut paths)?;
    }
    let mut settings = Settings::default();
    let mut ulimits: (Vec<String>, Option<&str>) = (Vec::new(), None);
    for path in &paths {
        let Some(config) = files.toml(path).optional()? else { continue };
        if let Some(items) = list(&config, &["crio", "runtime", "default_ulimits"], path)? {
            ulimits = (strings(items).map(Into::into).collect(), Some(path));
        }
        if let Some(items) = list(&config, &["crio", "runtime", "default_capabilities"], path)? {
            settings.ipc_lock = has_ipc_lock(strings(items));
        }
    }
    let given =
        |names| -> Vec<&str> { option(words, names).flat_map(|it| it.split(',')).collect() };
    if let items @ [_, ..] = &given(&["default-ulimits"])[..] {
        ulimits = (items.iter().map(|item| item.trim().into()).collect(), None);
    }
    if let items @ [_, ..] = &given(&["default-capabilities"])[..] {
        settings.ipc_lock = has_ipc_lock(items.iter().copied());
    }
    for ulimit in &ulimits.0 {
        settings.set_from_text(ulimit, ulimits.1)?;
    }
    Ok(settings)
}

/// CRI-O reads every file in the directory, at any depth: UpdateFromPath in pkg/config.
fn walk(files: &mut Files, directory: &str, depth: usize, paths: &mut Vec<String>) -> Reading<()> {
    let depth =
        depth.checked_sub(1).ok_or_else(|| Fault::malformed(directory, "nested too deep"))?;
    let names = crate::root::list(&files.root.resolve(directory)).optional()?;
    files.depend_on(directory);
    for name in names.unwrap_or_default() {
        let path = format!("{directory}/{name}");
        match files.root.resolve(directory).join(name).symlink_metadata() {
            Ok(entry) if entry.is_dir() => walk(files, &path, depth, paths)?,
            _ => paths.push(path),
        }
    }
    Ok(())
}
