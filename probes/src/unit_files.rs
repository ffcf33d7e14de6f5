//! systemd's units and system.conf as they stand on disk: what a reboot would load.

use crate::limit::{Bounds, Limit, Resource};
use crate::root::join_continued;
use crate::shell::{self, Script, Variables};
use crate::{Fault, FaultKind, Location, Optional, Reading, Root, attribute, start_script};

/// The unit search path; an earlier directory shadows a later one.
const DIRECTORIES: [&str; 8] = [
    "/run/systemd/transient",
    "/etc/systemd/system",
    "/run/systemd/system",
    "/run/systemd/generator",
    "/usr/local/lib/systemd/system",
    "/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/run/systemd/generator.late",
];

#[derive(Clone, Debug, PartialEq)]
pub struct LimitSetting {
    pub resource: Resource,
    /// The assignment as written.
    pub text: String,
    /// The bounds are `None` if systemd ignores the line.
    pub bounds: Option<Bounds>,
    pub at: Location,
}

/// A service as its unit files define it. `environment` and `script` can each fail to be read.
#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    /// The `Limit...=` settings, in the order in which systemd applies them.
    pub settings: Vec<LimitSetting>,
    /// The words of `ExecStart`, before variables are put in.
    pub command: Vec<String>,
    pub environment: Reading<Variables>,
    /// What the start command does before it runs the daemon.
    pub script: Reading<Script>,
    /// Where `PrivateDevices` is turned on, which hides `/dev/infiniband`.
    pub private_devices: Option<Location>,
    /// The line of the unit that restricts access to devices, if `DeviceAllow` does not exempt the
    /// uverbs devices from the restriction.
    pub closed_to_uverbs: Option<Location>,
    /// Whether a boot target wants the unit, so that it starts at boot.
    pub wanted: bool,
}

impl Service {
    /// The start command as systemd runs it (env-util.c, replace_env_argv): a word that is just
    /// `$NAME` becomes the words of that variable.
    pub fn command_line(&self) -> Reading<Vec<String>> {
        let mut words = Vec::new();
        for word in &self.command {
            let variables = || self.environment.as_ref().map_err(Fault::clone);
            if let Some(name) = word.strip_prefix('$').filter(|name| !name.starts_with('{')) {
                words.extend(
                    variables()?.get(name).and_then(|it| shlex::split(it)).unwrap_or_default(),
                );
            } else if word.contains('$') {
                words.push(shell::expand(word, variables()?));
            } else {
                words.push(word.clone());
            }
        }
        Ok(words)
    }
}

/// The file of a unit, or else of its template.
fn find(root: &Root, unit: &str) -> Reading<String> {
    for name in own_and_template(unit) {
        for path in DIRECTORIES.map(|directory| format!("{directory}/{name}")) {
            if root.has(&path)? {
                return Ok(path);
            }
        }
    }
    Err(FaultKind::Absent.because(format!("there is no {unit}")))
}

fn own_and_template(unit: &str) -> impl Iterator<Item = String> {
    let template = || Some(format!("{}@.{}", unit.split_once('@')?.0, unit.rsplit_once('.')?.1));
    std::iter::once(unit.into()).chain(template())
}

/// Reads a unit and its drop-ins. The result is absent if there is no such unit.
pub fn read(root: &Root, unit: &str) -> Reading<Service> {
    let fragment = find(root, unit)?;
    let names = own_and_template(unit).chain(["service".into()]);
    let drop_ins = names.flat_map(|name| DIRECTORIES.map(|it| format!("{it}/{name}.d")));
    let drop_ins = root.drop_ins(&Vec::from_iter(drop_ins))?;
    let (mut settings, mut private_devices, mut pam) = (Vec::new(), None, None);
    let (mut start, mut policy, mut allowed) = (None, None, Vec::new());
    let (mut variables, mut variable_files) = (Vec::new(), Vec::new());
    for (key, value, at) in assignments(root, &fragment, &drop_ins, "[Service]")? {
        match key.as_str() {
            "ExecStart" => start = Some((value, at)),
            "PAMName" => pam = (!value.is_empty()).then_some(at),
            "PrivateDevices" => {
                let words = ["1", "yes", "y", "true", "t", "on"];
                private_devices = words.contains(&value.to_lowercase().as_str()).then_some(at);
            }
            "DevicePolicy" => policy = matches!(value.as_str(), "closed" | "strict").then_some(at),
            // An empty value resets the list.
            "DeviceAllow" if value.is_empty() => allowed.clear(),
            "DeviceAllow" => allowed.push((value, at)),
            "Environment" if value.is_empty() => variables.clear(),
            "Environment" => variables.extend(shlex::split(&value).unwrap_or_default()),
            "EnvironmentFile" if value.is_empty() => variable_files.clear(),
            "EnvironmentFile" => variable_files.push(value),
            _ => settings.extend(limit_setting("Limit", &key, &value, at)),
        }
    }
    // Under the default policy, allowing any one device denies all the others.
    let is_uverbs = |rule: &str| {
        ["uverbs", "char-infiniband", "char-231", "char-*"].iter().any(|name| rule.contains(name))
    };
    let is_open = allowed.iter().any(|(rule, _)| is_uverbs(rule));
    let line = start.as_ref().map_or("", |(line, _)| line);
    let command = shlex::split(line.trim_start_matches(['-', '@', '+', '!', ':']));
    let command = command.unwrap_or_default();
    let script = start
        .map_or(Ok(Script::default()), |(_, at)| start_script::of_command(root, &command, &at));
    Ok(Service {
        settings,
        environment: environment(root, &variables, &variable_files),
        script: script.map(|script| Script { opaque_at: script.opaque_at.or(pam), ..script }),
        command,
        private_devices,
        closed_to_uverbs: policy.or(allowed.pop().map(|(_, at)| at)).filter(|_| !is_open),
        wanted: is_wanted(root, unit)?,
    })
}

fn is_wanted(root: &Root, unit: &str) -> Reading<bool> {
    for target in ["multi-user", "sockets"] {
        for directory in ["/etc/systemd/system", "/run/systemd/generator.late"] {
            let link = root.resolve(format!("{directory}/{target}.target.wants")).join(unit);
            if attribute::has_entry(&link)? {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// Environment files override `Environment=` in any order of lines: systemd.exec(5). They allow
/// neither `export` nor a comment after a value: parse_env_file_internal in env-file.c.
fn environment(root: &Root, assignments: &[String], files: &[String]) -> Reading<Variables> {
    let pairs = assignments.iter().filter_map(|assignment| assignment.split_once('='));
    let mut variables: Variables = pairs.map(|(name, value)| (name.into(), value.into())).collect();
    for pattern in files {
        for file in root.glob(pattern.trim_start_matches('-'))? {
            let Some(text) = root.read(&file).optional()? else { continue };
            let lines = text.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';']));
            for (_, line) in join_continued(lines.enumerate(), "") {
                let Some((name, value)) = line.split_once('=') else { continue };
                let value = value.trim();
                let without = |quote: char| value.strip_prefix(quote)?.strip_suffix(quote);
                let unquoted = without('"').or(without('\''));
                variables.insert(name.trim().into(), unquoted.unwrap_or(value).into());
            }
        }
    }
    Ok(variables)
}

/// The `DefaultLimit` settings of system.conf and its drop-ins.
pub fn read_defaults(root: &Root) -> Reading<Vec<LimitSetting>> {
    let directories = ["/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib"]
        .map(|prefix| format!("{prefix}/systemd/system.conf.d"));
    let drop_ins = root.drop_ins(&directories)?;
    let lines = assignments(root, "/etc/systemd/system.conf", &drop_ins, "[Manager]")?;
    let setting =
        |(key, value, at): (String, String, _)| limit_setting("DefaultLimit", &key, &value, at);
    Ok(lines.into_iter().filter_map(setting).collect())
}

fn assignments(
    root: &Root,
    main: &str,
    drop_ins: &[String],
    section: &str,
) -> Reading<Vec<(String, String, Location)>> {
    let mut found = Vec::new();
    for file in std::iter::once(main).chain(drop_ins.iter().map(String::as_str)) {
        let text = root.read(file).optional()?.unwrap_or_default();
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim).enumerate();
        let mut inside = false;
        let lines = lines.filter(|(_, line)| !line.starts_with(['#', ';']));
        for (index, line) in join_continued(lines, " ") {
            if line.starts_with('[') {
                inside = line == section;
            } else if let Some((key, value)) = line.split_once('=') {
                // A key in the wrong section is renamed, so that it has no effect but is reported.
                let mark = if inside { String::new() } else { format!(" (outside {section})") };
                let key = format!("{}{mark}", key.trim());
                found.push((key, value.trim().into(), Location::new(file, index)));
            }
        }
    }
    Ok(found)
}

/// Parses a limit's line. A key that systemd ignores, as in the wrong letter case, has no bounds.
fn limit_setting(prefix: &str, key: &str, value: &str, at: Location) -> Option<LimitSetting> {
    let name = |resource: &Resource| format!("{prefix}{}", resource.constant());
    let word = key.split(' ').next()?;
    let resource =
        Resource::ALL.into_iter().find(|resource| word.eq_ignore_ascii_case(&name(resource)))?;
    let bounds = parse_bounds(resource, value).filter(|_| key == name(&resource));
    let text = format!("{word}={value}{}", &key[word.len()..]);
    Some(LimitSetting { resource, text, bounds, at })
}

/// Parses `value` or `soft:hard` as rlimit_parse in rlimit-util.c does. systemd refuses the word
/// `unlimited`, and a soft limit above the hard one.
fn parse_bounds(resource: Resource, text: &str) -> Option<Bounds> {
    let parse = |text: &str| {
        let (number, suffix) = text
            .split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
        match suffix.trim() {
            "infinity" if number.is_empty() => Some(Limit::Unlimited),
            "" if !number.contains('.') => number.parse().ok().map(Limit::from_raw),
            suffix if resource.counts_bytes() => {
                let power =
                    ["B", "K", "M", "G", "T", "P", "E"].iter().position(|unit| *unit == suffix)?;
                let bytes = number.parse::<f64>().ok()? * 1024_f64.powi(power as i32);
                Some(Limit::from_raw(bytes as u64))
            }
            _ => None,
        }
    };
    let (soft, hard) = text.split_once(':').unwrap_or((text, text));
    let (soft, hard) = (parse(soft)?, parse(hard)?);
    (soft <= hard).then_some(Bounds::new(soft, hard))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::tree;

    #[test]
    fn values_are_bytes_with_binary_suffixes() {
        let memlock = |text| parse_bounds(Resource::Memlock, text);
        assert_eq!(memlock("64"), Some(Bounds::both(Limit::Finite(64))));
        assert_eq!(memlock("1.5M"), Some(Bounds::both(Limit::Finite(1_572_864))));
        assert_eq!(
            memlock("64K:infinity"),
            Some(Bounds::new(Limit::Finite(65536), Limit::Unlimited))
        );
        for ignored in ["unlimited", "Infinity", "", "64k", "2M:1M", "infinity # why", "-1"] {
            assert_eq!(memlock(ignored), None, "{ignored}");
        }
    }

    #[test]
    fn drop_ins_follow_the_unit_in_order_of_name() {
        let (_directory, root) = tree(&[
            ("/lib/systemd/system/a.service", "[Service]\r\nLimitMEMLOCK = infinity\r\n"),
            (
                "/etc/systemd/system/a.service.d/2.conf",
                "LimitMEMLOCK=1M\n[Service]\n;LimitAS=1\nLimitMemlock=2M\n",
            ),
            ("/lib/systemd/system/service.d/1.conf", "[Service]\nLimitMEMLOCK=64K\n"),
        ]);
        let files = read(&root, "a.service").unwrap();
        let seen: Vec<_> = files
            .settings
            .iter()
            .map(|setting| (setting.text.as_str(), setting.bounds.is_some()))
            .collect();
        let expected = [
            ("LimitMEMLOCK=infinity", true),
            ("LimitMEMLOCK=64K", true),
            ("LimitMEMLOCK=1M (outside [Service])", false),
            ("LimitMemlock=2M", false),
        ];
        assert_eq!(seen, expected);
    }

    #[test]
    fn environment_files_override_the_unit_and_fill_in_the_command() {
        let unit = "[Service]\nEnvironmentFile=-/etc/default/a\nEnvironment=\"B=unit\" C=kept\n\
                    EnvironmentFile=-/none\nExecStart=/a $OPTIONS $UNSET ${B}/${C}\n";
        let (_directory, root) = tree(&[
            ("/lib/systemd/system/a.service", unit),
            ("/etc/default/a", "#B=old\r\nOPTIONS = \"-f 'x y'\"\r\nB=file\nexport C=ignored\n"),
        ]);
        let command = read(&root, "a.service").unwrap().command_line().unwrap();
        assert_eq!(command, ["/a", "-f", "x y", "file/kept"]);
    }
}
