//! Finds the OCI specification from which containerd's CRI plugin starts a container (runtimeSpec
//! in container_create.go). Without a `base_runtime_spec` the plugin sets no limit.

use std::collections::VecDeque;
use std::path::Path;

use serde_json::Value;

use super::document::{Files, field, list, strings};
use super::{Settings, has_ipc_lock, is_rlimit, microk8s, option, socket_path};
use crate::limit::{Bounds, Limit};
use crate::processes::Process;
use crate::{Fault, FaultKind, Reading, packages};

const DEFAULT_FILE: &str = "/etc/containerd/config.toml";
const K3S_FILE: &str = "/var/lib/rancher/k3s/agent/etc/containerd/config.toml";
const DEFAULT_SOCKET: &str = "/run/containerd/containerd.sock";
const K3S_SOCKET: &str = "/run/k3s/containerd/containerd.sock";
const MAX_FILES: usize = 256;
/// The plugin's name in versions 1, 2 and 3 of the file's format.
const PLUGIN: [&str; 3] = ["cri", "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"];

pub fn read(files: &mut Files, daemon: &Process) -> Reading<Settings> {
    let configs = load(files, daemon)?;
    let (first, second) = (as_release_1(&configs), as_release_2(&configs));
    let is_only_for_release_2 = configs.first().is_some_and(|config| format(config) >= 3);
    let is_ambiguous = !is_only_for_release_2 && base_spec(&first) != base_spec(&second);
    let plugin = if is_ambiguous && is_release_1(files)? { first } else { second };
    let mut settings =
        base_spec(&plugin).map_or(Ok(Settings::default()), |it| of_spec(files, it))?;
    let runtimes = field(&plugin, &["containerd", "runtimes"]).as_object().into_iter().flatten();
    let others = runtimes.filter(|(_, runtime)| spec_of(runtime) != base_spec(&plugin));
    let others: Vec<&str> = others.map(|(name, _)| name.as_str()).collect();
    settings.caveat = (!others.is_empty()).then(|| {
        let (default, others) = (default_runtime(&plugin), others.join(", "));
        format!(
            "this holds for the default runtime, {default}; base_runtime_spec differs for {others}"
        )
    });
    settings.listens_on = Some(socket_path(address(daemon, &configs)));
    if let Some(file) = named_file(daemon) {
        settings.start_script = microk8s::containerd_script(files, file)?;
    }
    Ok(settings)
}

/// k3s hides the command line of the containerd that it starts, so we go by the systemd unit.
fn is_of_k3s(daemon: &Process) -> bool {
    daemon.cgroup.service().is_some_and(|unit| unit.starts_with("k3s"))
}

fn named_file(daemon: &Process) -> Option<&str> {
    option(&daemon.words, &["c", "config"]).last().or(is_of_k3s(daemon).then_some(K3S_FILE))
}

/// The path of containerd's socket. The command line overrides the configuration files, which from
/// format version 4 give the address in a plugin's section instead of in `grpc`.
fn address<'a>(daemon: &'a Process, configs: &'a [Value]) -> &'a str {
    let servers = configs.iter().rev().flat_map(|config| {
        [plugin(config, "io.containerd.server.v1.grpc"), field(config, &["grpc"])]
    });
    let written =
        servers.filter_map(|it| field(it, &["address"]).as_str()).find(|it| !it.is_empty());
    let default = if is_of_k3s(daemon) { K3S_SOCKET } else { DEFAULT_SOCKET };
    option(&daemon.words, &["a", "address"]).last().or(written).unwrap_or(default)
}

/// Loads the main file and then its imports, breadth first, as LoadConfig in config.go does.
fn load(files: &mut Files, daemon: &Process) -> Reading<Vec<Value>> {
    let named = named_file(daemon);
    if named.is_none() && !files.root.has(DEFAULT_FILE)? {
        files.depend_on_directory_of(DEFAULT_FILE);
        return Ok(Vec::new());
    }
    let mut pending = VecDeque::from([named.unwrap_or(DEFAULT_FILE).to_owned()]);
    let (mut loaded, mut configs) = (Vec::new(), Vec::new());
    while let Some(path) = pending.pop_front() {
        if loaded.contains(&path) {
            continue;
        }
        let config = files.toml(&path)?;
        for import in strings(list(&config, &["imports"], &path)?.unwrap_or_default()) {
            let import = Path::new(&path).with_file_name("").join(import);
            match import.to_string_lossy() {
                pattern if pattern.contains('*') => {
                    files.depend_on_directory_of(&pattern);
                    pending.extend(files.root.glob(&pattern)?);
                }
                file => pending.push_back(file.into()),
            }
            if loaded.len() + pending.len() > MAX_FILES {
                return Err(Fault::malformed(path, format!("more than {MAX_FILES} imports")));
            }
        }
        loaded.push(path);
        configs.push(config);
    }
    Ok(configs)
}

fn format(config: &Value) -> usize {
    field(config, &["version"]).as_u64().map_or(1, |version| version.clamp(1, 3) as usize)
}

fn plugin<'a>(config: &'a Value, name: &str) -> &'a Value {
    &field(config, &["plugins"])[name]
}

/// containerd 1 takes the plugin's whole section from the last file that has the section.
fn as_release_1(configs: &[Value]) -> Value {
    let last_stated = configs.iter().rfind(|config| !field(config, &["version"]).is_null());
    let name = PLUGIN[last_stated.map_or(1, format).min(2) - 1];
    let mut sections = configs.iter().map(|config| plugin(config, name));
    sections.rfind(|section| !section.is_null()).cloned().unwrap_or_default()
}

/// containerd 2 migrates each file from its own format, and merges the files key by key.
fn as_release_2(configs: &[Value]) -> Value {
    let mut merged = Value::Null;
    for config in configs {
        for name in &PLUGIN[format(config) - 1..] {
            merge(&mut merged, plugin(config, name));
        }
    }
    merged
}

fn merge(into: &mut Value, from: &Value) {
    match (into, from) {
        (_, Value::Null) => {}
        (Value::Object(into), Value::Object(from)) => {
            for (key, value) in from {
                merge(into.entry(key).or_insert(Value::Null), value);
            }
        }
        (into, from) => from.clone_into(into),
    }
}

fn is_release_1(files: &Files) -> Reading<bool> {
    let unknown = "containerd 1 and 2 find a different base_runtime_spec in its files, and no package tells which this is";
    let version = packages::first_installed(files.root, &["containerd", "containerd.io"])?;
    Ok(version.ok_or(FaultKind::Unreadable.because(unknown))?.0 < 2)
}

fn default_runtime(plugin: &Value) -> &str {
    field(plugin, &["containerd", "default_runtime_name"]).as_str().unwrap_or("runc")
}

fn spec_of(runtime: &Value) -> Option<&str> {
    field(runtime, &["base_runtime_spec"]).as_str().filter(|path| !path.is_empty())
}

fn base_spec(plugin: &Value) -> Option<&str> {
    spec_of(&field(plugin, &["containerd", "runtimes"])[default_runtime(plugin)])
}

fn of_spec(files: &mut Files, file: &str) -> Reading<Settings> {
    let spec = files.json(file)?;
    if !spec.is_object() {
        return Err(Fault::malformed(file, "it holds no specification"));
    }
    let permitted = list(&spec, &["process", "capabilities", "permitted"], file)?;
    let ipc_lock = has_ipc_lock(strings(permitted.unwrap_or_default()));
    let mut settings = Settings { ipc_lock, ..Settings::default() };
    let out_of_range =
        || Fault::malformed(file, format!("a limit must be from 0 to {}, which is none", u64::MAX));
    for rlimit in list(&spec, &["process", "rlimits"], file)?.unwrap_or_default() {
        let bound = |name| match field(rlimit, &[name]) {
            Value::Null => Ok(Limit::Finite(0)),
            number => number.as_u64().map(Limit::from_raw).ok_or_else(out_of_range),
        };
        let bounds = Bounds::new(bound("soft")?, bound("hard")?);
        let kind = field(rlimit, &["type"]).as_str().unwrap_or_default();
        let name = kind.strip_prefix("RLIMIT_").filter(|name| *name == name.to_ascii_uppercase());
        match name.map(str::to_ascii_lowercase).filter(|name| is_rlimit(name)) {
            Some(name) => settings.set(&name, bounds, Some(file)),
            None => {
                settings.refusal = Some(format!("{file} has a limit of the unknown type {kind:?}"))
            }
        }
    }
    Ok(settings)
}
