//! dockerd's default ulimits: moby's daemon/oci_linux.go, withRlimits.

use serde_json::Value;

use super::document::{Files, field};
use super::{Settings, is_rlimit, limit, option, socket_path};
use crate::limit::Bounds;
use crate::{Fault, Optional, Reading};

const DEFAULT_FILE: &str = "/etc/docker/daemon.json";

pub fn read(files: &mut Files, words: &[String]) -> Reading<Settings> {
    let file = option(words, &["config-file"]).last().unwrap_or(DEFAULT_FILE);
    let json = files.json(file).optional()?.unwrap_or_default();
    let socket = option(words, &["containerd"]).last().or(json["containerd"].as_str());
    let mut settings = Settings { socket: socket.map(socket_path), ..Settings::default() };
    for (key, ulimit) in json["default-ulimits"].as_object().into_iter().flatten() {
        let bound = |name| match field(ulimit, &[name]) {
            Value::Null => Ok(limit(0)),
            number => number.as_i64().map(limit).ok_or_else(|| {
                Fault::malformed(file, format!("{name} of the ulimit {key:?} is no integer"))
            }),
        };
        let bounds = Bounds::new(bound("Soft")?, bound("Hard")?);
        // The field `Name` selects the resource. The entry's key is only a label.
        let name = field(ulimit, &["Name"]).as_str().unwrap_or_default().to_ascii_lowercase();
        if !is_rlimit(&name) {
            let entry = format!("the entry {key:?} in default-ulimits of {file}");
            settings.refusal = Some(format!("{entry} has no valid \"Name\""));
        }
        settings.set(&name, bounds, Some(file));
    }
    for ulimit in option(words, &["default-ulimit"]) {
        settings.set_from_text(ulimit, None)?;
    }
    Ok(settings)
}
