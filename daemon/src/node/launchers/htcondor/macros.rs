//! HTCondor's table of settings, as one of its daemons looks them up.

use std::collections::BTreeMap;

use rdma_health_probes::Location;

const MAX_VALUE_BYTES: usize = 1 << 16;
/// At most this many `$(NAME)` references are expanded per value, so circular ones terminate.
const MAX_REFERENCES: usize = 256;

/// The defaults in param_info.in that we need. HTCondor has a thousand more, and detects other
/// values, so any other name that no file sets is unknown.
const DEFAULTS: [(&str, &str); 12] = [
    ("DAEMON_LIST", "MASTER"),
    ("ETC", "$(LOCAL_DIR)"),
    ("LOCAL_CONFIG_DIR", ""),
    ("LOCAL_CONFIG_DIR_EXCLUDE_REGEXP", ""),
    ("LOCAL_CONFIG_FILE", ""),
    ("MASTER_MAX_FILE_DESCRIPTORS", ""),
    ("MAX_FILE_DESCRIPTORS", ""),
    ("REQUIRE_LOCAL_CONFIG_FILE", "true"),
    ("STARTD_MAX_FILE_DESCRIPTORS", ""),
    ("STARTER_MAX_FILE_DESCRIPTORS", ""),
    ("STARTER_RLIMIT_AS", ""),
    ("USER_JOB_WRAPPER", ""),
];

/// A setting's value, or why only HTCondor could work it out.
pub type Text = Result<String, String>;

#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    /// The name in capitals, including any prefix such as `STARTER.`.
    pub name: String,
    pub value: Text,
    /// `None` for a default, and for a variable of the environment.
    pub at: Option<Location>,
}

pub struct Macros {
    pub subsystem: &'static str,
    /// Values are expanded only when they are asked for, so a later line can change an earlier one.
    table: BTreeMap<String, Setting>,
}

impl Macros {
    pub fn new(subsystem: &'static str) -> Self {
        let mut macros = Self { subsystem, table: BTreeMap::new() };
        for (name, value) in DEFAULTS.into_iter().chain([("SUBSYSTEM", subsystem)]) {
            macros.set(name, Ok(value.into()), None);
        }
        macros
    }

    /// Sets `name`. `$(name)` in the value means its old value: config.cpp, expand_self_macro.
    pub fn set(&mut self, name: &str, value: Text, at: Option<&Location>) {
        let name = name.to_ascii_uppercase();
        let bare = name.strip_prefix(self.subsystem).and_then(|rest| rest.strip_prefix('.'));
        let value = value.and_then(|value| {
            substitute(&value, |reference, default| {
                let is_own = reference == name || Some(reference) == bare;
                is_own.then(|| self.unexpanded(bare.unwrap_or(&name), default))
            })
        });
        self.table.insert(name.clone(), Setting { name, value, at: at.cloned() });
    }

    /// The setting with its value expanded. `name` must be in capitals.
    pub fn get(&self, name: &str) -> Setting {
        let unset = || Setting { name: name.into(), value: Err(not_set(name)), at: None };
        let mut setting = self.find(name).cloned().unwrap_or_else(unset);
        setting.value = setting.value.and_then(|value| self.expand(&value));
        setting
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.table.keys()
    }

    pub fn expand(&self, text: &str) -> Text {
        self.expand_within(text, &mut { MAX_REFERENCES }).map(|text| text.trim().into())
    }

    fn expand_within(&self, text: &str, references_left: &mut usize) -> Text {
        let mut functions = text.split('$').skip(1);
        if functions.any(|rest| rest.starts_with(|c: char| c.is_ascii_alphabetic())) {
            return Err("it calls a function".into());
        }
        let expanded = substitute(text, |reference, default| {
            let Some(left) = references_left.checked_sub(1) else {
                return Some(Err("its references do not end".into()));
            };
            *references_left = left;
            let value = self.unexpanded(reference, default);
            Some(value.and_then(|value| self.expand_within(&value, references_left)))
        })?;
        if expanded.contains("$(") { Err("it has nested references".into()) } else { Ok(expanded) }
    }

    fn find(&self, name: &str) -> Option<&Setting> {
        self.table.get(&format!("{}.{name}", self.subsystem)).or_else(|| self.table.get(name))
    }

    fn unexpanded(&self, name: &str, default: Option<&str>) -> Text {
        let value = self.find(name).ok_or_else(|| not_set(name))?.value.clone()?;
        Ok(default.filter(|_| value.is_empty()).map_or(value, Into::into))
    }
}

fn not_set(name: &str) -> String {
    format!("only HTCondor knows {name}")
}

pub fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "_./".contains(c))
}

/// Replaces each `$(NAME)` and `$(NAME:default)` for which `value_of` has an answer.
fn substitute(text: &str, mut value_of: impl FnMut(&str, Option<&str>) -> Option<Text>) -> Text {
    let mut pieces = text.split("$(");
    let mut result = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let replaced = piece.split_once(')').and_then(|(inside, rest)| {
            let (name, default) =
                inside.split_once(':').map_or((inside, None), |it| (it.0, Some(it.1)));
            let value = is_name(name).then(|| value_of(&name.to_ascii_uppercase(), default))??;
            Some(value.map(|value| value + rest))
        });
        result += &replaced.unwrap_or_else(|| Ok(format!("$({piece}")))?;
        if result.len() > MAX_VALUE_BYTES {
            return Err("it is longer than 64 KiB".into());
        }
    }
    Ok(result)
}
