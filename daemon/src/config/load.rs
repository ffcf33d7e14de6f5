//! Reads the configuration from its file and the environment, and refuses invalid values.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use config::{Environment, File, FileFormat, Source};

use super::{AddedLauncher, Class, Config, Silence};
use crate::report::Code;
use crate::text::file::read_at_most;

pub const DEFAULT_FILE: &str = "/etc/rdma-health/config.toml";
pub const MAX_FILE_MIB: u64 = 1;
const LISTS: [&str; 6] = [
    "roles",
    "rails",
    "job_launchers",
    "devices.include",
    "devices.exclude",
    "preflight.trusted_users",
];

/// The launchers' part of the configuration. It is passed in because `config` cannot import them.
pub struct Extension {
    /// The names of the tables that launchers read themselves.
    pub sections: Vec<&'static str>,
    pub check: fn(&Config) -> Result<(), String>,
}

impl Config {
    /// Loads the file `named`, which must exist, or else the default file, which may be missing.
    pub fn load(named: Option<&Path>, extension: &Extension) -> Result<Self, String> {
        let file = named.unwrap_or(Path::new(DEFAULT_FILE));
        let in_file = |problem: String| format!("{}: {problem}", file.display());
        let read = std::fs::File::open(file).and_then(|it| read_at_most(it, MAX_FILE_MIB));
        let text = match read.and_then(|bytes| io::read_to_string(&bytes[..])) {
            Err(error) if named.is_none() && error.kind() == ErrorKind::NotFound => String::new(),
            read => read.map_err(|error| in_file(error.to_string()))?,
        };
        // Parse the file alone first, so that its errors are not blamed on environment variables.
        Self::parse(&text, [], extension).map_err(in_file)?;
        let text_of = |text: OsString| text.to_string_lossy().into_owned();
        let variables = std::env::vars_os().map(|(name, value)| (text_of(name), text_of(value)));
        let ours: Vec<_> = variables.filter(|(name, _)| is_setting(name)).collect();
        let names = ours.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(" or ");
        Self::parse(&text, ours, extension).map_err(|problem| format!("{names}: {problem}"))
    }

    /// Parses the file's text. The environment `variables` override its settings.
    pub fn parse(
        toml: &str,
        variables: impl IntoIterator<Item = (String, String)>,
        extension: &Extension,
    ) -> Result<Self, String> {
        let environment = Environment::with_prefix("RDMA_HEALTH")
            .prefix_separator("_")
            .separator("__")
            .ignore_empty(true)
            .source(Some(variables.into_iter().collect()));
        let mut builder =
            config::Config::builder().add_source(File::from_str(toml, FileFormat::Toml));
        // Lists are split here because the crate splits them only with `try_parsing`, which would
        // also turn "007" into 7.
        let variables = environment.collect().map_err(|error| error.to_string())?;
        builder = builder.add_source(environment);
        for (key, value) in variables.iter().filter(|(key, _)| LISTS.contains(&key.as_str())) {
            let items: Vec<_> =
                value.to_string().split(',').map(|it| it.trim().to_owned()).collect();
            builder = builder.set_override(key, items).map_err(|error| error.to_string())?;
        }
        let describe = |error: config::ConfigError| {
            let lists = "expected a list, written as key = [...] or under [[key]],";
            error.to_string().replace("expected a sequence", lists)
        };
        let mut table = builder.build().and_then(|it| it.cache.into_table()).map_err(describe)?;
        let take = |name: &&str| table.remove_entry(*name);
        let sections = extension.sections.iter().filter_map(take).collect();
        let config = config::Value::new(None, table).try_deserialize().map_err(describe)?;
        let config = Self { sections, ..config };
        config.check()?;
        (extension.check)(&config)?;
        Ok(config)
    }

    fn check(&self) -> Result<(), String> {
        let allowed = Duration::from_millis(1)..=Duration::from_secs(24 * 3600);
        for (key, value) in [
            ("interval", self.interval),
            ("source_timeout", self.source_timeout),
            ("trial_interval", self.trial_interval),
            ("trial_timeout", self.trial_timeout),
        ] {
            require(allowed.contains(&value), &format!("{key} must be between 1ms and 24h"))?;
        }
        self.links.check()?;
        for name in &self.preflight.trusted_users {
            let is_one = !name.is_empty() && !name.contains([',', ' ']);
            require(is_one, &format!("trusted_users: {name:?} is not the name of one user"))?;
        }
        for class in &self.classes {
            check_class(class).map_err(|why| format!("class {:?}: {why}", class.name))?;
        }
        for added in &self.launchers {
            check_launcher(added).map_err(|why| format!("launcher {:?}: {why}", added.name))?;
        }
        self.silences.iter().try_for_each(check_silence).map_err(|why| format!("silence: {why}"))
    }
}

fn check_class(class: &Class) -> Result<(), String> {
    require(
        class.mtu.is_none_or(|mtu| [256, 512, 1024, 2048, 4096].contains(&mtu)),
        "mtu is the RDMA MTU: 256, 512, 1024, 2048 or 4096. Frames of 9000 bytes give 4096",
    )?;
    let is_version = |it: &String| it.starts_with(|c: char| c.is_ascii_digit());
    let firmware_fits = class.min_firmware.as_ref().is_none_or(is_version);
    require(firmware_fits, "min_firmware is a version such as \"28.41.1000\"")?;
    require(class.model.as_ref().is_none_or(|it| !it.all().is_empty()), "model is empty")?;
    require(!class.name.is_empty(), "name is empty")?;
    let rate_fits = class.rate_gbps.is_none_or(|rate| rate > 0.0 && rate.is_finite());
    require(rate_fits, "rate_gbps must be above 0")
}

fn check_launcher(AddedLauncher { name, process, unit, .. }: &AddedLauncher) -> Result<(), String> {
    require(is_word(name, "_-"), "use letters, digits, _ and - in a name")?;
    require(process.is_some() || unit.is_some(), "give its process, its unit or both")?;
    let is_path = process.as_ref().is_some_and(|name| name.contains('/'));
    require(!is_path, "process is a name as `ps -o comm` shows it, not a path")?;
    let is_service = |unit: &String| unit.ends_with(".service") && is_word(unit, "_-.@:\\");
    require(unit.as_ref().is_none_or(is_service), "unit must be a name that ends in .service")
}

fn check_silence(Silence { code, launcher, device, .. }: &Silence) -> Result<(), String> {
    let Some(code) = code else {
        return require(
            launcher.is_some() || device.is_some(),
            "give a code, a launcher or a device",
        );
    };
    let exists = Code::of_hosts().any(|known| known.as_str() == code);
    require(exists, &format!("there is no finding with the code {code:?}"))
}

/// Whether an environment variable is meant as a setting. Kubernetes gives every pod variables such
/// as `RDMA_HEALTH_SERVICE_HOST` and `RDMA_HEALTH_METRICS_PORT_80_TCP` for each Service whose name
/// begins like ours (pkg/kubelet/envvars), and no setting has such a name. Only `preflight` reads
/// `RUN_KEY`.
fn is_setting(variable: &str) -> bool {
    let variable = variable.to_ascii_uppercase();
    variable.strip_prefix("RDMA_HEALTH_").is_some_and(|key| {
        key != "RUN_KEY"
            && !key.ends_with("SERVICE_HOST")
            && !key.split('_').any(|word| word == "PORT")
    })
}

fn is_word(text: &str, punctuation: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

pub(super) fn require(holds: bool, problem: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem.into()) }
}
