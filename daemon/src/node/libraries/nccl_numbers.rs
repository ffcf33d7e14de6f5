//! How NCCL reads its numeric settings, which differs between releases.
//!
//! Up to 2.30, ncclLoadParam in src/misc/param.cc reads a leading number as `strtoll` does, and
//! takes any other text as 0. NCCL 2.32 ignores a setting of its connections unless the value is a
//! plain decimal number in a range. The ranges here are those that its ncclParamDumpAll prints.

use std::ops::RangeInclusive;

use rdma_health_probes::library_conf::Line;

use super::{Conf, Mistake, leading_number, unquoted};

/// The value with which a setting leaves the choice to NCCL, in every release.
const AUTOMATIC: i64 = -1;
const ANY_INT: RangeInclusive<i64> = i32::MIN as i64..=i32::MAX as i64;
/// No P_Key table is this long, so a larger index was meant as the key itself.
const MAX_PKEY_INDEX: i64 = 2047;

/// A setting whose range NCCL 2.32 checks.
pub struct Number {
    pub name: &'static str,
    range: RangeInclusive<i64>,
    default: i64,
    /// Whether -1 and, in NCCL 2.32, `AUTO` stand for the default.
    has_automatic: bool,
}

pub const GID_INDEX: Number = automatic("NCCL_IB_GID_INDEX", 0..=i32::MAX as i64, AUTOMATIC);
pub const TRAFFIC_CLASS: Number = automatic("NCCL_IB_TC", 0..=255, 0);
pub const CONTROL_CLASS: Number = automatic("NCCL_IB_FIFO_TC", 0..=255, AUTOMATIC);
pub const SERVICE_LEVEL: Number = automatic("NCCL_IB_SL", 0..=15, 0);
pub const PKEY_INDEX: Number = plain("NCCL_IB_PKEY", 0..=0xffff, 0);
pub const ROCE_VERSION: Number = plain("NCCL_IB_ROCE_VERSION_NUM", ANY_INT, 2);
pub const FLID_INDEX: Number = plain("NCCL_IB_ROUTABLE_FLID_GID_INDEX", ANY_INT, 1);
pub const QUEUE_PAIRS: Number = plain("NCCL_IB_QPS_PER_CONNECTION", 1..=128, 1);
pub const TIMEOUT: Number = plain("NCCL_IB_TIMEOUT", 0..=255, 20);

/// The settings that can stop a job if they are misread.
pub const VITAL: [Number; 8] = [
    GID_INDEX,
    TRAFFIC_CLASS,
    CONTROL_CLASS,
    SERVICE_LEVEL,
    PKEY_INDEX,
    ROCE_VERSION,
    FLID_INDEX,
    QUEUE_PAIRS,
];

const fn plain(name: &'static str, range: RangeInclusive<i64>, default: i64) -> Number {
    Number { name, range, default, has_automatic: false }
}

const fn automatic(name: &'static str, range: RangeInclusive<i64>, default: i64) -> Number {
    Number { name, range, default, has_automatic: true }
}

impl Number {
    /// The value that NCCL 2.32 takes.
    pub fn current(&self, conf: Conf) -> i64 {
        conf.get(self.name).and_then(|line| self.accepted(&line.value)).unwrap_or(self.default)
    }

    /// The value that NCCL 2.30 and older take.
    pub fn older(&self, conf: Conf) -> i64 {
        conf.get(self.name).map_or(self.default, |line| self.read_loosely(&line.value))
    }

    fn accepted(&self, value: &str) -> Option<i64> {
        let word = value.trim();
        if self.has_automatic && (word == "-1" || word.eq_ignore_ascii_case("auto")) {
            return Some(self.default);
        }
        value.trim_start().parse().ok().filter(|number| self.range.contains(number))
    }

    fn read_loosely(&self, value: &str) -> i64 {
        match leading_number(value, 0).unwrap_or(0) {
            _ if value.is_empty() => self.default,
            AUTOMATIC if self.has_automatic => self.default,
            ..0 if self.name == GID_INDEX.name => self.default,
            number => number,
        }
    }

    /// Says what is wrong with a line of this setting that some release does not read as meant.
    pub fn mistake<'a>(&self, line: &'a Line) -> Option<Mistake<'a>> {
        let (value, older) = (line.value.as_str(), self.read_loosely(&line.value));
        // The rule for partitions reports a key in the place of an index, and knows the right one.
        if value.is_empty() || (self.name == PKEY_INDEX.name && older > MAX_PKEY_INDEX) {
            return None;
        }
        let why = match self.accepted(value) {
            Some(current) if current == older => return None,
            None if older == self.default && leading_number(value, 0).is_some() => return None,
            Some(_) => format!("NCCL 2.30 and older read it as {older}, and NCCL 2.32 does not"),
            None => format!(
                "NCCL 2.30 and older read it as {older}, and NCCL 2.32 ignores what is not a plain \
                 decimal number{}",
                self.bounds()
            ),
        };
        let correction = self.meant(value).map(|number| format!("{}={number}", self.name));
        Some(Mistake::misread(line, why, correction))
    }

    fn bounds(&self) -> String {
        match (self.range.start(), self.range.end()) {
            (least, most @ ..=255) => format!(" from {least} to {most}"),
            _ => String::new(),
        }
    }

    /// The number that the author of a misread value most likely meant.
    fn meant(&self, value: &str) -> Option<i64> {
        let bare = unquoted(value);
        if self.has_automatic && (bare == "-1" || bare.eq_ignore_ascii_case("auto")) {
            return Some(AUTOMATIC);
        }
        let number = bare.parse().ok().or_else(|| leading_number(&bare, 0))?;
        match self.name == QUEUE_PAIRS.name && number < 1 {
            true => Some(self.default),
            false => self.range.contains(&number).then_some(number),
        }
    }
}
