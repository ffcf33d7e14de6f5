//! limits.conf and limits.d, line by line, as pam_limits reads them (pam_limits.c,
//! parse_config_file and process_limit).

use serde::{Deserialize, Serialize};

use crate::limit::{Limit, Resource};
use crate::{Fault, Location, Optional, Reading, Root};

pub const MAIN_FILE: &str = "/etc/security/limits.conf";
pub const DIRECTORY: &str = "/etc/security/limits.d";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub at: Location,
    /// The line's first word, kept as text because pam_limits first compares it with the user name.
    pub domain: String,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Action {
    Set(Setting),
    /// `domain -`: pam_limits applies nothing at all to these users.
    Exempt,
    /// A line that mentions memlock and that pam_limits skips.
    Skipped {
        text: String,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    pub soft: bool,
    pub hard: bool,
    pub resource: Resource,
    /// The value as written, which is the line's fourth word.
    pub value: String,
    /// Whether more words, or a carriage return, follow the value. From PAM 1.6.0 they become part
    /// of the value: split in pam_limits.c.
    pub trailing_words: bool,
}

impl Setting {
    /// The limit, and the suffix after its number that pam_limits ignores. `None` if it is invalid.
    pub fn limit(&self) -> Option<(Limit, &str)> {
        let no_limit = ["unlimited", "infinity", "-1", "-"];
        if no_limit.iter().any(|word| self.value.eq_ignore_ascii_case(word)) {
            return Some((Limit::Unlimited, ""));
        }
        // As in strtoull, a sign is allowed, and overflow gives the largest value.
        let unsigned = self.value.strip_prefix(['+', '-']).unwrap_or(&self.value);
        let suffix = unsigned.trim_start_matches(|c: char| c.is_ascii_digit());
        let digits =
            Some(&unsigned[..unsigned.len() - suffix.len()]).filter(|digits| !digits.is_empty())?;
        let signed =
            |number: u64| if self.value.starts_with('-') { number.wrapping_neg() } else { number };
        let number = digits.parse().map_or(u64::MAX, signed);
        Some((self.resource.limit_from_kib(number), suffix))
    }
}

impl Entry {
    /// Formats this entry as a limits.conf line, with `domain` as the line's first word.
    pub fn text_with(&self, domain: &str) -> String {
        match &self.action {
            Action::Exempt => format!("{domain} -"),
            Action::Skipped { text } => format!("{domain} {text}").trim_end().into(),
            Action::Set(Setting { soft, hard, resource, value, .. }) => {
                let kind = match (soft, hard) {
                    (true, true) => "-",
                    (true, false) => "soft",
                    (false, _) => "hard",
                };
                format!("{domain} {kind} {} {value}", resource.name())
            }
        }
    }
}

/// The users that a limits.conf line applies to. An exact match of a user's name always applies.
#[derive(Clone, Debug, PartialEq)]
pub enum Domain<'a> {
    Everyone,
    /// A user's name. `%group` applies only to maxlogins, so it is treated as a name too.
    Name,
    Uids(std::ops::RangeInclusive<u32>),
    Group(&'a str),
    GroupId(u32),
    PrimaryGids(std::ops::RangeInclusive<u32>),
}

impl<'a> Domain<'a> {
    /// Returns `None` if the domain is a malformed range of ids.
    pub fn parse(text: &'a str) -> Option<Self> {
        let group = text.strip_prefix('@');
        let Some((min, max)) = text.strip_prefix(['@', '%']).unwrap_or(text).split_once(':') else {
            let other = if text == "*" { Self::Everyone } else { Self::Name };
            return Some(group.map_or(other, Self::Group));
        };
        // pam_limits parses a uid or gid as a C long and truncates it to 32 bits, so we do too.
        let id = |digits: &str| digits.parse::<i64>().ok().map(|id| id as u32);
        let range = match (min, max) {
            ("", one) if group.is_some() => return id(one).map(Self::GroupId),
            ("", one) => id(one)?..=id(one)?,
            (min, "") => id(min)?..=u32::MAX,
            (min, max) => id(min)?..=id(max)?,
        };
        Some(match text.as_bytes()[0] {
            b'@' => Self::PrimaryGids(range),
            b'%' => Self::Name,
            _ => Self::Uids(range),
        })
    }
}

/// Reads the entries in the order that pam_limits does. `only` is the file of its `conf=` option.
pub(crate) fn read(root: &Root, only: Option<&str>) -> Reading<Vec<Entry>> {
    if let Some(file) = only {
        let missing = || Fault::malformed(file, "named by pam_limits' conf= option, but missing");
        return Ok(parse(file, &root.read(file).optional()?.ok_or_else(missing)?));
    }
    let main = root.read_first(&[MAIN_FILE, "/usr/etc/security/limits.conf"])?;
    let mut entries = main.map_or(Vec::new(), |(text, file)| parse(&file, &text));
    for file in root.drop_ins(&[DIRECTORY, "/usr/etc/security/limits.d"])? {
        entries.extend(parse(&file, &root.read(&file).optional()?.unwrap_or_default()));
    }
    Ok(entries)
}

/// Parses the lines about a [`Resource`]. As in pam_limits, a CRLF leaves its CR on the line.
pub fn parse(file: &str, text: &str) -> Vec<Entry> {
    let entry = |(index, line): (usize, &str)| {
        let line = line.split(['#', '\0']).next()?;
        // This matches C's isspace, which includes the vertical tab but no Unicode spaces.
        let is_space = |c: char| c.is_ascii_whitespace() || c == '\x0b';
        let words: Vec<&str> = line.split(is_space).filter(|word| !word.is_empty()).collect();
        let (domain, rest) = words.split_first()?;
        let mentions_memlock = || line.to_lowercase().contains("memlock");
        let skipped = || mentions_memlock().then(|| Action::Skipped { text: rest.join(" ") });
        let ends_in_control_character = line.trim_end_matches([' ', '\t']).ends_with(is_space);
        let action = Domain::parse(domain)
            .and_then(|_| action(rest, ends_in_control_character))
            .or_else(skipped)?;
        Some(Entry { at: Location::new(file, index), domain: (*domain).into(), action })
    };
    text.split('\n').enumerate().filter_map(entry).collect()
}

fn action(words: &[&str], ends_in_control_character: bool) -> Option<Action> {
    match words {
        [kind] if kind.starts_with('-') => Some(Action::Exempt),
        [kind, item, value, trailing @ ..] => {
            let is = |word: &str| *kind == "-" || kind.eq_ignore_ascii_case(word);
            let setting = Setting {
                soft: is("soft"),
                hard: is("hard"),
                resource: Resource::ALL
                    .into_iter()
                    .find(|it| item.eq_ignore_ascii_case(it.name()))?,
                value: (*value).into(),
                trailing_words: !trailing.is_empty() || ends_in_control_character,
            };
            ((setting.soft || setting.hard) && setting.limit().is_some())
                .then_some(Action::Set(setting))
        }
        _ => None,
    }
}
