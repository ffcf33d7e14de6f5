//! What NCCL and UCX will choose under the site's settings. Nothing here reads the host.

pub mod gpu_direct;
mod nccl;
pub mod nccl_numbers;
mod ordering;
mod pairing;
pub mod sockets;
mod ucx;
mod ucx_wireup;

use ipnet::IpNet;
use rdma_health_probes::library_conf::{Line, Quirk};

pub use crate::node::facts::Library;
use crate::node::facts::chain::Oddity;
use crate::node::facts::{Device, LibraryFiles};
use crate::report::rail::{Choice, Gid, Rail, Setting};
pub use nccl::Nccl;
pub use pairing::Pairing;
pub use ucx::Ucx;

pub struct Libraries<'a> {
    pub nccl: Nccl<'a>,
    pub ucx: Ucx<'a>,
}

impl<'a> Libraries<'a> {
    pub fn new(files: &'a LibraryFiles) -> Self {
        Self {
            nccl: Nccl::new(&files.nccl, files.flavour),
            ucx: Ucx::new(&files.ucx, files.ucx_version),
        }
    }

    /// Fills in what each library would choose on a rail of this device.
    pub fn predict(&self, rail: &mut Rail, device: &Device) {
        let forced_class = device.port_wiring(rail.port).and_then(|it| it.traffic_class);
        rail.ucx = self.ucx.choose(rail, device.sysfs.model.as_deref(), forced_class);
        rail.nccl = self.nccl.choose(rail).map(|choice| Choice {
            traffic_class: choice.traffic_class.map(|asked| forced_class.unwrap_or(asked)),
            ..choice
        });
    }

    /// The library's setting that says which ports it opens, if that is set.
    pub const fn selection(&self, library: Library) -> Option<&Selection<'a>> {
        match library {
            Library::Nccl => self.nccl.selection.as_ref(),
            Library::Ucx => self.ucx.selection.as_ref(),
        }
    }

    /// Whether the library would open this port, provided that the port is active.
    pub fn takes(&self, library: Library, device: &str, port: u32) -> bool {
        match library {
            Library::Nccl => self.nccl.takes(device, port),
            Library::Ucx => self.ucx.takes(device, port),
        }
    }

    /// Both libraries' lists of devices, as far as they are set.
    pub fn selections(&self) -> impl Iterator<Item = &Selection<'a>> {
        self.nccl.selection.iter().chain(&self.ucx.selection)
    }
}

/// The lines of one library's configuration files.
#[derive(Clone, Copy)]
pub struct Conf<'a> {
    lines: &'a [Line],
    first_wins: bool,
    /// The file to which the site would add a setting.
    pub site_file: &'static str,
}

impl<'a> Conf<'a> {
    pub fn named(self, name: &str) -> impl DoubleEndedIterator<Item = &'a Line> {
        self.lines.iter().filter(move |line| line.name == name)
    }

    fn winner(self, name: &str) -> Option<&'a Line> {
        if self.first_wins { self.named(name).next() } else { self.named(name).next_back() }
    }

    /// The line that decides `name`, unless that line applies only to some hosts.
    pub fn get(self, name: &str) -> Option<&'a Line> {
        self.winner(name).filter(|line| !line.is_conditional)
    }

    /// Whether the setting's value depends on a condition that only the library can test.
    fn is_unknown(self, name: &str) -> bool {
        self.winner(name).is_some_and(|line| line.is_conditional)
    }

    fn chain(self, names: &[&str]) -> Vec<Setting> {
        /// The most overridden lines to report per setting, since the list repeats for every rail.
        const MAX_OVERRIDDEN: usize = 4;
        let mut chain = Vec::new();
        for name in names {
            let winner = self.winner(name).map(|line| &line.at);
            let overridden = self.named(name).filter(|line| Some(&line.at) != winner);
            chain.extend(overridden.take(MAX_OVERRIDDEN).map(|line| (line, false)));
            chain.extend(self.winner(name).map(|line| (line, true)));
        }
        chain.sort_by_key(|(line, _)| (&line.at.file, line.at.line));
        let setting = |(line, in_effect): (&Line, bool)| Setting {
            name: line.name.clone(),
            value: line.value.clone(),
            file: line.at.file.clone(),
            line: line.at.line,
            in_effect,
        };
        chain.into_iter().map(setting).collect()
    }

    /// The lines that were meant to set one of `names`, but that the library ignores or misreads
    /// because of their syntax.
    fn mistakes(self, names: &'a [&str]) -> impl Iterator<Item = Mistake<'a>> {
        self.lines.iter().filter_map(move |line| {
            if line.quirk == Some(Quirk::OldMacLineEnd) {
                let why =
                    "a carriage return alone ends no line, so it is a part of the line before it";
                let oddity = Oddity::no_effect(&line.value, Some(&line.at), why);
                return Some(Mistake { line, oddity, correction: None });
            }
            let is_ours = |text: &str| names.iter().any(|name| text.starts_with(name));
            if line.quirk == Some(Quirk::Continuation)
                && (is_ours(&line.name) || is_ours(&line.value))
            {
                let why = "an indented line is taken for a new value of the setting above it";
                let unindented = line.value.contains('=').then(|| line.value.clone());
                return Some(Mistake::misread(line, why, unindented));
            }
            let word = line.name.split_whitespace().next_back()?.trim_start_matches('\u{feff}');
            let meant = names.iter().find(|name| name.eq_ignore_ascii_case(word))?;
            let why = match &line.quirk {
                _ if line.name.trim_start().starts_with('#') => return None,
                _ if line.name.starts_with('\u{feff}') => "the file begins with a byte order mark",
                _ if line.name.split_whitespace().count() > 1 => "this file is not a shell script",
                _ if line.name != word => "the blanks count as a part of the name",
                _ if line.name != *meant => "the name must be in capitals",
                Some(Quirk::Cut) => {
                    return Some(Mistake::misread(line, "the line is too long", None));
                }
                _ => return None,
            };
            Some(Mistake::no_effect(line, why, Some(format!("{meant}={}", unquoted(&line.value)))))
        })
    }
}

/// A line that does not do what its author meant.
pub struct Mistake<'a> {
    pub line: &'a Line,
    pub oddity: Oddity,
    /// The corrected line, if the correction is obvious.
    pub correction: Option<String>,
}

impl<'a> Mistake<'a> {
    fn no_effect(line: &'a Line, why: impl Into<String>, correction: Option<String>) -> Self {
        Self { line, oddity: Oddity::no_effect(text(line), Some(&line.at), why), correction }
    }

    fn misread(line: &'a Line, why: impl Into<String>, correction: Option<String>) -> Self {
        Self { line, oddity: Oddity::misread(text(line), Some(&line.at), why), correction }
    }

    /// A misread value. The correction strips any quotes, blanks or comment from it.
    fn of_value(line: &'a Line, why: impl Into<String>) -> Self {
        let bare = unquoted(&line.value);
        Self::misread(line, why, (bare != line.value).then(|| format!("{}={bare}", line.name)))
    }
}

pub fn text(line: &Line) -> String {
    format!("{}={}", line.name, line.value)
}

/// Where a setting comes from: a place such as `/etc/nccl.conf:3`, or the environment.
pub fn place(line: &Line) -> String {
    if line.is_exported() { line.at.file.clone() } else { line.at.to_string() }
}

/// The value without the quotes, blanks and comment that a shell would have removed.
fn unquoted(value: &str) -> String {
    let before_comment = value.split(" #").next().and_then(|it| it.split("\t#").next());
    let is_noise = |c: char| c.is_whitespace() || "\"'".contains(c);
    before_comment.unwrap_or(value).replace(is_noise, "")
}

/// A list of devices: the parsed value of `NCCL_IB_HCA` or `UCX_NET_DEVICES`.
pub struct Selection<'a> {
    pub line: &'a Line,
    pub excludes: bool,
    by_prefix: bool,
    pub entries: Vec<Entry>,
}

#[derive(PartialEq)]
pub struct Entry {
    pub name: String,
    pub port: Option<u32>,
}

impl std::fmt::Display for Entry {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.name)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl Selection<'_> {
    pub fn matches(&self, entry: &Entry, device: &str, port: u32) -> bool {
        (device == entry.name || (self.by_prefix && device.starts_with(&entry.name)))
            && entry.port.is_none_or(|wanted| wanted == port)
    }

    pub fn takes(&self, device: &str, port: u32) -> bool {
        let is_listed = self.entries.iter().any(|entry| self.matches(entry, device, port));
        (is_listed || self.entries.is_empty()) != self.excludes
    }

    /// Whether the list includes this port by the device's whole name, and not by a prefix.
    pub fn names(&self, device: &str, port: u32) -> bool {
        let is_it = |entry: &Entry| entry.name == device && self.matches(entry, device, port);
        !self.excludes && self.entries.iter().any(is_it)
    }
}

/// Reads a leading number as C's `strtol` does. With `radix` 0, the prefix decides the base.
fn leading_number(text: &str, radix: u32) -> Option<i64> {
    let text = text.trim_start();
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let after_0x = unsigned.strip_prefix("0x").or(unsigned.strip_prefix("0X"));
    let (digits, radix) = match (radix, after_0x) {
        (0 | 16, Some(rest)) if rest.starts_with(|c: char| c.is_ascii_hexdigit()) => (rest, 16),
        (0, _) => (unsigned, if unsigned.starts_with('0') { 8 } else { 10 }),
        _ => (unsigned, radix),
    };
    let end = digits.find(|c: char| !c.is_digit(radix)).unwrap_or(digits.len());
    let number = i64::from_str_radix(&digits[..end], radix).ok()?;
    Some(if text.starts_with('-') { -number } else { number })
}

/// Parses a network such as `192.0.2.0/24`. The length is read as `strtol` reads it, as in NCCL.
fn network(text: &str) -> Option<IpNet> {
    let (base, length) = text.split_once('/')?;
    IpNet::new(base.parse().ok()?, leading_number(length, 10).unwrap_or(0).try_into().ok()?).ok()
}

/// Whether an InfiniBand GID has a floating LID, by which routers reach it.
fn has_floating_lid(gid: &Gid) -> bool {
    gid.address.segments()[2] != 0
}

#[cfg(test)]
mod tests;
