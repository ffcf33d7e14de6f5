//! Reads values that the toolkit's YAML 1.1 parser, go.yaml.in/yaml/v2, accepts and serde_yaml_ng
//! refuses.

use serde::de::Error;
use serde::{Deserialize, Deserializer};

/// A boolean, which may also be spelled `yes`, `no`, `on` or `off`.
#[derive(Clone, Copy, PartialEq)]
pub struct Flag(pub bool);

impl<'de> Deserialize<'de> for Flag {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match String::deserialize(deserializer)?.to_ascii_lowercase().as_str() {
            "true" | "yes" | "y" | "on" => Ok(Self(true)),
            "false" | "no" | "n" | "off" => Ok(Self(false)),
            other => Err(D::Error::custom(format!("{other:?} is not true or false"))),
        }
    }
}

/// `null` and `~` are the same as leaving the key out.
pub fn or_empty<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}
