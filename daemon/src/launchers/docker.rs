//! A Docker container inherits from containerd, its real parent, and not from dockerd. dockerd's
//! default ulimits then go into its specification: moby's daemon/oci_linux.go, withRlimits.

use std::collections::BTreeMap;

use rdma_health_probes::{Fault, Optional, Root};
use serde_json::Value;

use super::containerd::Containerd;
use super::predict::{Job, Node};
use super::{Daemon, Kind, Launcher, Presence, Profile, Survey};
use crate::model::chain::{EachChain, Remedy};
use crate::model::environment::Environment;
use crate::model::reading::Reading;
use crate::model::report::{Bounds, Fix, Limit, Resource};

const DEFAULT_FILE: &str = "/etc/docker/daemon.json";

pub struct Docker {
    settings: Reading<Settings>,
    containerd_is_there: bool,
}

#[derive(Clone)]
struct Settings {
    file: String,
    /// Whether it is told of a containerd. Otherwise it uses one that runs, or starts its own.
    names_containerd: bool,
    /// By the resource's name: the bounds, and where they are written.
    ulimits: BTreeMap<String, (Bounds, String)>,
}

impl Launcher for Docker {
    fn profile() -> Profile<'static> {
        Profile::new("docker", Kind::Other, &["dockerd"], &["docker.service", "docker.socket"])
            .starting("Docker's containers")
    }

    fn read(survey: &mut Survey, presence: &Presence) -> Self {
        let settings = survey.command_line(presence).and_then(|words| {
            survey.sources.read("docker", move |roots| settings(&roots.rootfs, &words))
        });
        let containerd = survey.presences.iter().find(|it| it.name == Containerd::profile().name);
        let containerd_is_there = containerd.is_some_and(|it| it.in_use() != Reading::Value(false));
        Self { settings, containerd_is_there }
    }

    fn parent(&self) -> Option<&'static str> {
        let is_named = self.settings.is_known_to(|settings| settings.names_containerd);
        (self.containerd_is_there || is_named).then(|| Containerd::profile().name)
    }

    fn hand_down(&self, _: &Node, _: &Job, _: Option<&Daemon>, job: &mut Environment) {
        let settings = match self.settings.required() {
            Ok(settings) => settings,
            Err(why) => return job.limits.lose(why),
        };
        for resource in Resource::ALL {
            if let Some((bounds, place)) = settings.ulimits.get(resource.name()) {
                job.limits[resource].set(place, None, *bounds, Remedy::Launcher);
            }
        }
    }

    fn raise(&self, resource: Resource, target: Option<u64>, _: Option<&Daemon>) -> Fix {
        let ulimits = self.settings.for_display().map(|settings| &settings.ulimits);
        let place = ulimits.and_then(|all| all.get(resource.name())).map_or("", |it| &it.1);
        Fix::advice(format!(
            "Set both bounds of {} to {} in {place}, and restart dockerd. {}",
            resource.name(),
            target.map_or("-1".into(), |number| number.to_string()),
            Self::profile().restart_disturbs
        ))
    }
}

/// The values of a long option, as `--name=VALUE` or `--name VALUE`.
fn option<'a>(words: &'a [String], name: &'a str) -> impl Iterator<Item = &'a str> {
    words.iter().enumerate().filter_map(move |(index, word)| match word.strip_prefix(name)? {
        "" => words.get(index + 1).map(String::as_str),
        attached => attached.strip_prefix('='),
    })
}

/// A limit counts in bytes, and is converted to an unsigned number, so that -1 is none.
fn limit(number: i64) -> Limit {
    Limit::from_raw(number.cast_unsigned())
}

fn settings(root: &Root, words: &[String]) -> Result<Settings, Fault> {
    let file = option(words, "--config-file").last().unwrap_or(DEFAULT_FILE).to_owned();
    let text = root.read(&file).optional()?;
    let json = match text.as_deref().map(|text| text.trim_start_matches('\u{feff}').trim()) {
        None | Some("") => Value::Null,
        Some(text) => serde_json::from_str(text).map_err(|error| Fault::malformed(&file, error))?,
    };
    let names_containerd =
        option(words, "--containerd").next().is_some() || json["containerd"].is_string();
    let mut settings = Settings { file, names_containerd, ulimits: BTreeMap::new() };
    for (name, ulimit) in json["default-ulimits"].as_object().into_iter().flatten() {
        // Go matches the names of fields in any letter case, and leaves a missing one at 0.
        let bound = |wanted: &str| {
            let mut fields = ulimit.as_object().into_iter().flatten();
            let value = fields.find(|(key, _)| key.eq_ignore_ascii_case(wanted));
            let number = value.map_or(Some(0), |(_, value)| value.as_i64());
            number
                .map(limit)
                .ok_or_else(|| Fault::malformed(&settings.file, "a ulimit is no integer"))
        };
        let bounds = Bounds::new(bound("soft")?, bound("hard")?);
        let place = format!("default-ulimits of {}", settings.file);
        settings.ulimits.insert(name.clone(), (bounds, place));
    }
    // NAME=SOFT[:HARD], as in go-units, ParseUlimit.
    for ulimit in option(words, "--default-ulimit") {
        let parsed = ulimit.trim_matches(['"', '\'']).split_once('=').and_then(|(name, bounds)| {
            let (soft, hard) = bounds.split_once(':').unwrap_or((bounds, bounds));
            Some((name, Bounds::new(limit(soft.parse().ok()?), limit(hard.parse().ok()?))))
        });
        let (name, bounds) = parsed.ok_or_else(|| Fault::malformed("--default-ulimit", ulimit))?;
        settings.ulimits.insert(name.into(), (bounds, "dockerd's --default-ulimit".into()));
    }
    Ok(settings)
}
