//! The system's containers.conf: containers/common, pkg/config/new.go.

use serde_json::Value;

use super::document::{Files, list, strings};
use super::{Settings, has_ipc_lock};
use crate::{FaultKind, Optional, Reading};

const VENDOR_FILE: &str = "/usr/share/containers/containers.conf";
const SITE_FILE: &str = "/etc/containers/containers.conf";
const ULIMITS: [&str; 2] = ["containers", "default_ulimits"];
/// Podman reads these files only from version 6.
const NEWER_FILES: [&str; 2] = [
    "/usr/share/containers/containers*.conf.d/*.conf",
    "/etc/containers/containers.root*.conf.d/*.conf",
];

/// A containers.conf list. Each file replaces it, unless it or an earlier one set `append = true`.
#[derive(Default)]
struct MergedList {
    /// Each item, with the file that it comes from.
    items: Vec<(String, String)>,
    appends: bool,
}

impl MergedList {
    fn take(&mut self, items: Option<&[Value]>, file: &str) {
        let Some(items) = items else { return };
        let stated = items.iter().rev().find_map(|item| item["append"].as_bool());
        self.appends = stated.unwrap_or(self.appends);
        if !self.appends {
            self.items.clear();
        }
        self.items.extend(strings(items).map(|item| (item.into(), file.into())));
    }
}

pub fn read(files: &mut Files) -> Reading<Settings> {
    for pattern in NEWER_FILES {
        for path in files.root.glob(pattern)? {
            if list(&files.toml(&path)?, &ULIMITS, &path)?.is_some() {
                let why = format!("{path} has default_ulimits, and only some Podmans read it");
                return Err(FaultKind::Unreadable.because(why));
            }
        }
    }
    let mut paths = vec![VENDOR_FILE.to_owned(), SITE_FILE.to_owned()];
    paths.extend(files.root.glob(&format!("{SITE_FILE}.d/*.conf"))?);
    let (mut ulimits, mut capabilities) = (MergedList::default(), MergedList::default());
    for path in &paths {
        let Some(config) = files.toml(path).optional()? else { continue };
        ulimits.take(list(&config, &ULIMITS, path)?, path);
        capabilities.take(list(&config, &["containers", "default_capabilities"], path)?, path);
    }
    let ipc_lock = has_ipc_lock(capabilities.items.iter().map(|(name, _)| name.as_str()));
    let mut settings = Settings { ipc_lock, ..Settings::default() };
    // Unlike --ulimit, the file accepts neither `host` nor the prefix `RLIMIT_`: validateUlimits.
    for (ulimit, file) in &ulimits.items {
        settings.set_from_text(ulimit, Some(file))?;
    }
    Ok(settings)
}
