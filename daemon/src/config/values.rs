//! The values of the configuration that are more than a string or a number.

use std::str::FromStr;
use std::time::SystemTime;

use rdma_health_probes::packages::Version;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use strum::VariantNames;

use crate::report::Role;
use crate::units;
use crate::units::hostlist::Hostlist;

/// A memlock requirement, written as `"48MiB"` or as a number of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Bytes(pub u64);

impl TryFrom<String> for Bytes {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        // A smaller number was most likely meant as KiB, the unit of `ulimit -l`. No job needs to
        // pin more than 64 GiB in order to start.
        match units::parse_bytes(&written)? {
            bytes if (64 << 10..=64 << 30).contains(&bytes) => Ok(Self(bytes)),
            bytes => Err(format!("{} is not between 64 KiB and 64 GiB", units::bytes(bytes))),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString, VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum Trials {
    /// Periodic trials skip the devices that jobs hold.
    Idle,
    Always,
    Off,
}

/// The kind of file that a path in the settings must point to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PathKind {
    Directory,
    File,
    Socket,
}

/// A shell pattern for devices' names.
#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern(glob::Pattern);

impl Pattern {
    pub fn matches(&self, name: &str) -> bool {
        self.0.matches(name)
    }

    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        if written.contains([':', ',', ' ']) {
            return Err(format!(
                "{written:?}: give each device as an item of its own, without a port"
            ));
        }
        glob::Pattern::new(&written)
            .map(Self)
            .map_err(|error| format!("{written:?}: {}", error.msg))
    }
}

/// Reads the name of an enum's variant. Unlike the `config` crate's error, ours lists the names.
pub fn keyword<'de, D: Deserializer<'de>, T: FromStr + VariantNames>(
    input: D,
) -> Result<T, D::Error> {
    let written = String::deserialize(input)?;
    let names = T::VARIANTS.join("\" nor \"");
    written.parse().map_err(|_| Error::custom(format!("{written:?} is neither \"{names}\"")))
}

pub fn some_keyword<'de, D: Deserializer<'de>, T: FromStr + VariantNames>(
    input: D,
) -> Result<Option<T>, D::Error> {
    keyword(input).map(Some)
}

/// Refuses an unknown role, which the deserializer of a report's roles would accept.
pub fn roles<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Vec<Role>>, D::Error> {
    let role = |word: &String| match word.as_str() {
        "compute" => Ok(Role::Compute),
        "submit" => Ok(Role::Submit),
        _ => Err(Error::custom(format!("{word:?} is neither \"compute\" nor \"submit\""))),
    };
    let mut roles = Vec::deserialize(input)?.iter().map(role).collect::<Result<Vec<_>, _>>()?;
    roles.sort();
    roles.dedup();
    Ok(Some(roles))
}

pub fn hostlist<'de, D: Deserializer<'de>>(input: D) -> Result<Hostlist, D::Error> {
    class_hosts(&String::deserialize(input)?).map_err(Error::custom)
}

pub fn some_hostlist<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Hostlist>, D::Error> {
    hostlist(input).map(Some)
}

pub fn some_date<'de, D: Deserializer<'de>>(input: D) -> Result<Option<SystemTime>, D::Error> {
    units::time::parse_date(&String::deserialize(input)?).map(Some).map_err(Error::custom)
}

pub fn class_hosts(written: &str) -> Result<Hostlist, String> {
    if written.contains('.') {
        return Err(format!("{written:?}: give hosts by their short names"));
    }
    Hostlist::parse(written).map_err(|error| error.to_string())
}

pub fn version<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Version>, D::Error> {
    let written = String::deserialize(input)?;
    let problem = || Error::custom(format!("{written:?} is not a version such as \"23.11.4\""));
    Version::parse(&written).map(Some).ok_or_else(problem)
}
