//! Finds a kubelet's runtime socket. Options override drop-ins, which override the main file.

use serde_yaml_ng::Value;

use super::document::Files;
use super::{Settings, microk8s, option, socket_path};
use crate::{Fault, Reading};

pub fn read(files: &mut Files, words: &[String]) -> Reading<Settings> {
    let from_file = microk8s::kubelet_options(files, words)?;
    let words = from_file.as_deref().unwrap_or(words);
    let socket = match option(words, &["container-runtime-endpoint"]).last() {
        Some(socket) => Some(socket.into()),
        None => in_files(files, words)?,
    };
    Ok(Settings { socket: socket.as_deref().map(socket_path), ..Settings::default() })
}

fn in_files(files: &mut Files, words: &[String]) -> Reading<Option<String>> {
    let mut paths = Vec::from_iter(option(words, &["config"]).last().map(String::from));
    if let Some(directory) = option(words, &["config-dir"]).last() {
        paths.extend(files.root.glob(&format!("{directory}/*.conf"))?);
    }
    for path in paths.iter().rev() {
        let config: Value = serde_yaml_ng::from_str(&files.text(path)?).map_err(|error| {
            let line = error.location().map_or(1, |at| at.line());
            Fault::malformed(format!("{path}:{line}"), "it is not YAML")
        })?;
        let socket = config["containerRuntimeEndpoint"].as_str().unwrap_or_default();
        if !socket.is_empty() {
            return Ok(Some(socket.into()));
        }
    }
    Ok(None)
}
