//! The site's nccl.conf, rccl.conf and ucx.conf, each read as its library reads it.

use crate::{Fault, Location, Optional, Reading, Root};

/// NCCL, or AMD's port RCCL, which has the same settings but other file names.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Flavour {
    #[default]
    Nccl,
    Rccl,
}

impl Flavour {
    pub const fn site_file(self) -> &'static str {
        match self {
            Self::Nccl => "/etc/nccl.conf",
            Self::Rccl => "/etc/rccl.conf",
        }
    }

    /// The name of the library's file in a user's home directory.
    pub const fn user_file(self) -> &'static str {
        match self {
            Self::Nccl => ".nccl.conf",
            Self::Rccl => ".rccl.conf",
        }
    }
}

/// A UCX installed under /usr reads SYSCONFDIR/ucx and then LIBDIR/../etc/ucx:
/// ucs_config_parse_config_files in src/ucs/config/parser.c.
pub const UCX_FILES: [&str; 2] = ["/etc/ucx/ucx.conf", "/usr/etc/ucx/ucx.conf"];
/// A file with more settings than this is refused. Real files have a few dozen.
pub const MAX_SETTINGS: usize = 4096;

/// How much each library's `fgets` reads at once. The rest of a longer line counts as a new line.
const NCCL_LINE_BYTES: usize = 4095;
const UCX_LINE_BYTES: usize = 199;
const NCCL_VALUE_BYTES: usize = 1023;
/// From UCX 1.17, these keys restrict the rest of their section to the hosts that match.
const UCX_FILTERS: [&str; 3] = ["CPU vendor", "CPU model", "Product name"];

/// One setting, with its name and value exactly as the library reads them.
#[derive(Clone, Debug, PartialEq)]
pub struct Line {
    pub name: String,
    pub value: String,
    pub at: Location,
    pub quirk: Option<Quirk>,
    /// Whether the setting applies only to hosts that match one of `UCX_FILTERS`.
    pub is_conditional: bool,
}

impl Line {
    fn new(name: &str, value: &str, at: Location, quirk: Option<Quirk>) -> Self {
        Self { name: name.into(), value: value.into(), at, quirk, is_conditional: false }
    }

    /// Makes a setting from an environment variable, which in NCCL and UCX overrides every file.
    pub fn exported(name: &str, value: &str) -> Self {
        Self::new(name, value, Location { file: "the environment".into(), line: 0 }, None)
    }

    pub const fn is_exported(&self) -> bool {
        self.at.line == 0
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Quirk {
    /// The line is longer than the library reads.
    Cut,
    /// Older versions of NCCL keep the carriage return as a part of the value.
    CarriageReturn,
    /// The line is indented, so UCX reads all of it as a new value for the previous name.
    Continuation,
    /// Neither library ends a line at a lone carriage return, so the setting after one is lost. The
    /// `Line` has no name, and its value is the lost text.
    OldMacLineEnd,
}

/// Reads a file with [`parse_nccl`] or [`parse_ucx`]. The result is absent if it does not exist.
pub fn read(root: &Root, file: &str, parse: fn(&str, &str) -> Vec<Line>) -> Reading<Vec<Line>> {
    let text = root.read(file)?;
    let mut lines = parse(&text, file);
    lines.extend(text_after_carriage_return(&text, file));
    within_limit(lines)
}

pub fn read_ucx(root: &Root) -> Reading<Vec<Line>> {
    let mut lines = Vec::new();
    for file in UCX_FILES {
        lines.extend(read(root, file, parse_ucx).optional()?.into_iter().flatten());
    }
    within_limit(lines)
}

fn text_after_carriage_return(text: &str, file: &str) -> Option<Line> {
    text.lines().enumerate().find_map(|(index, line)| {
        let value = line.split('\r').skip(1).find(|it| it.contains('=') && !it.starts_with('#'))?;
        let value: String = value.chars().take(UCX_LINE_BYTES).collect();
        Some(Line::new("", &value, Location::new(file, index), Some(Quirk::OldMacLineEnd)))
    })
}

fn within_limit(lines: Vec<Line>) -> Reading<Vec<Line>> {
    let Some(Line { at, .. }) = lines.get(MAX_SETTINGS) else { return Ok(lines) };
    Err(Fault::malformed(&at.file, format!("more than {MAX_SETTINGS} settings")))
}

/// Splits text as `fgets` would. Yields the line's index, the chunk, and whether the line goes on.
fn fgets_chunks(text: &str, most: usize) -> impl Iterator<Item = (usize, String, bool)> {
    text.split_inclusive('\n').enumerate().flat_map(move |(index, line)| {
        let length = line.trim_end().len();
        (1..).zip(line.as_bytes().chunks(most)).map(move |(count, piece)| {
            // A C string ends at its first zero byte.
            let piece = piece.split(|&byte| byte == 0).next().unwrap_or_default();
            (index, String::from_utf8_lossy(piece).into_owned(), count * most < length)
        })
    })
}

/// Parses as setEnvFile in NCCL's src/misc/param.cc does: nothing is trimmed or unquoted, and the
/// first value wins. At most [`MAX_SETTINGS`] + 1 settings are returned.
pub fn parse_nccl(text: &str, file: &str) -> Vec<Line> {
    let setting = |(index, piece, is_cut): (usize, String, bool)| {
        let piece = piece.strip_suffix('\n').unwrap_or(&piece);
        let bare = piece.strip_suffix('\r');
        let (name, value) =
            bare.unwrap_or(piece).split_once('=').filter(|_| !piece.starts_with('#'))?;
        let kept = &value.as_bytes()[..value.len().min(NCCL_VALUE_BYTES)];
        let cut = (is_cut || kept.len() < value.len()).then_some(Quirk::Cut);
        let quirk = cut.or(bare.map(|_| Quirk::CarriageReturn));
        Some(Line::new(name, &String::from_utf8_lossy(kept), Location::new(file, index), quirk))
    };
    fgets_chunks(text, NCCL_LINE_BYTES).filter_map(setting).take(MAX_SETTINGS + 1).collect()
}

/// Parses as ini_parse_stream in UCX's src/ucs/config/ini.c does, where the last value wins. At
/// most [`MAX_SETTINGS`] + 1 settings are returned.
pub fn parse_ucx(text: &str, file: &str) -> Vec<Line> {
    let is_space = |c: char| c.is_ascii_whitespace() || c == '\x0b';
    // Only a semicolon after a blank begins a comment within a line.
    let uncommented = |text: &str| {
        let starts = text.match_indices(';').find(|&(at, _)| text[..at].ends_with(is_space));
        text[..starts.map_or(text.len(), |(at, _)| at)].to_owned()
    };
    let (mut lines, mut last_name, mut is_conditional) = (Vec::new(), None::<String>, false);
    for (index, piece, is_cut) in fgets_chunks(text, UCX_LINE_BYTES) {
        let bare = piece.strip_prefix('\u{feff}').filter(|_| index == 0).unwrap_or(&piece);
        let (bare, is_indented) = (bare.trim_matches(is_space), piece.starts_with(is_space));
        let (name, value, quirk) = match &last_name {
            _ if bare.is_empty() || bare.starts_with([';', '#']) => continue,
            Some(name) if is_indented => (name.clone(), bare.into(), Some(Quirk::Continuation)),
            _ if bare.starts_with('[') => {
                if uncommented(bare).contains(']') {
                    (last_name, is_conditional) = (None, false);
                }
                continue;
            }
            _ => {
                let bare = uncommented(bare);
                let Some((name, value)) = bare.split_once(['=', ':']) else { continue };
                let [name, value] = [name, value].map(|it| it.trim_matches(is_space).to_owned());
                last_name = Some(name.clone()).filter(|name| !name.is_empty());
                (name, value, is_cut.then_some(Quirk::Cut))
            }
        };
        is_conditional |= UCX_FILTERS.contains(&name.as_str());
        lines.push(Line { name, value, at: Location::new(file, index), quirk, is_conditional });
        if lines.len() > MAX_SETTINGS {
            break;
        }
    }
    lines
}
