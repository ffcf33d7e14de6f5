//! Reads the runtimes' JSON and TOML files, both into a `serde_json::Value`.

use std::time::SystemTime;

use serde_json::Value;

use crate::{Fault, Optional, Reading, Root};

/// Reads files and remembers their paths, to detect changes after a daemon's start. Faults never
/// quote a file's content, which can hold a registry's password.
pub struct Files<'a> {
    pub root: &'a Root,
    read: Vec<String>,
}

impl<'a> Files<'a> {
    pub const fn new(root: &'a Root) -> Self {
        Self { root, read: Vec::new() }
    }

    pub fn text(&mut self, path: &str) -> Reading<String> {
        let text = self.root.read(path);
        match text.is_ok() {
            true => self.depend_on(path),
            false => self.depend_on_directory_of(path),
        }
        text
    }

    /// Watches a file's directory, since removing a file changes only the directory's time.
    pub fn depend_on_directory_of(&mut self, path: &str) {
        self.read.extend(path.rsplit_once('/').map(|(directory, _)| directory.into()));
    }

    pub fn depend_on(&mut self, path: &str) {
        self.read.push(path.into());
    }

    /// Ignores changes to a file that the runtime's start script rewrites at every start.
    pub fn forget(&mut self, path: &str) {
        self.read.retain(|read| read != path);
    }

    pub fn json(&mut self, path: &str) -> Reading<Value> {
        match self.text(path)?.trim_start_matches('\u{feff}').trim_end() {
            "" => Ok(Value::Null),
            text => serde_json::from_str(text).map_err(|error| Fault::malformed(path, error)),
        }
    }

    pub fn toml(&mut self, path: &str) -> Reading<Value> {
        let text = self.text(path)?;
        toml::from_str(&text).map_err(|error| {
            let before = text.bytes().take(error.span().map_or(0, |span| span.start));
            let line = before.filter(|&byte| byte == b'\n').count() + 1;
            Fault::malformed(format!("{path}:{line}"), error.message())
        })
    }

    /// Finds a file that was read and has changed since `time`. A modification time in the future
    /// indicates a wrong clock, and is ignored.
    pub fn changed_since(&self, time: SystemTime) -> Reading<Option<String>> {
        for path in &self.read {
            let modified = self.root.resolve(path).metadata().and_then(|it| it.modified());
            let modified = modified.map_err(|error| Fault::io(path, &error)).optional()?;
            if modified.is_some_and(|it| it > time && it <= SystemTime::now()) {
                return Ok(Some(path.clone()));
            }
        }
        Ok(None)
    }
}

/// Looks up a nested field in any letter case, as Go does. A missing field is null.
pub fn field<'a>(tree: &'a Value, path: &[&str]) -> &'a Value {
    path.iter().fold(tree, |tree, name| {
        let mut fields = tree.as_object().into_iter().flatten();
        let alike = || Some(fields.find(|(key, _)| key.eq_ignore_ascii_case(name))?.1);
        tree.get(name).or_else(alike).unwrap_or(&Value::Null)
    })
}

/// The items of a list, or `None` if it is not set.
pub fn list<'a>(tree: &'a Value, path: &[&str], file: &str) -> Reading<Option<&'a [Value]>> {
    match field(tree, path) {
        Value::Null => Ok(None),
        Value::Array(items) => Ok(Some(items)),
        _ => Err(Fault::malformed(file, format!("{} is not a list", path.join(".")))),
    }
}

pub fn strings(items: &[Value]) -> impl Iterator<Item = &str> {
    items.iter().filter_map(Value::as_str)
}
