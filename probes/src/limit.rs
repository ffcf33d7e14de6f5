//! Resource limits, as values that cannot be mistaken for KiB or for "unknown".

use std::borrow::Cow;
use std::ops::{Index, IndexMut};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{self, Deserializer, Unexpected, Visitor};
use serde::{Deserialize, Serialize, Serializer};
use strum::IntoStaticStr;

/// A limit in bytes, descriptors or processes. Every finite limit orders below `Unlimited`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Limit {
    Finite(u64),
    Unlimited,
}

impl Limit {
    /// Converts an `rlim_t`. Values from 2^63 up occur on real hosts, and are in effect unlimited.
    pub const fn from_raw(raw: u64) -> Self {
        if raw >= 1 << 63 { Self::Unlimited } else { Self::Finite(raw) }
    }

    /// Reads a number in base units, or the word that the source uses for no limit.
    pub(crate) fn parse(text: &str, unlimited: &str) -> Option<Self> {
        if text == unlimited {
            Some(Self::Unlimited)
        } else {
            text.parse().ok().map(Self::from_raw)
        }
    }

    pub const fn finite(self) -> Option<u64> {
        match self {
            Self::Finite(value) => Some(value),
            Self::Unlimited => None,
        }
    }

    pub fn is_below(self, amount: u64) -> bool {
        self < Self::Finite(amount)
    }
}

impl Serialize for Limit {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Finite(value) => serializer.serialize_u64(*value),
            Self::Unlimited => serializer.serialize_str("unlimited"),
        }
    }
}

impl<'de> Deserialize<'de> for Limit {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct NumberOrUnlimited;
        impl Visitor<'_> for NumberOrUnlimited {
            type Value = Limit;
            fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.write_str("a whole number or \"unlimited\"")
            }
            fn visit_u64<E>(self, raw: u64) -> Result<Limit, E> {
                Ok(Limit::from_raw(raw))
            }
            fn visit_str<E: de::Error>(self, word: &str) -> Result<Limit, E> {
                match word {
                    "unlimited" => Ok(Limit::Unlimited),
                    _ => Err(E::invalid_value(Unexpected::Str(word), &self)),
                }
            }
        }
        deserializer.deserialize_any(NumberOrUnlimited)
    }
}

impl JsonSchema for Limit {
    fn schema_name() -> Cow<'static, str> {
        "Limit".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "description": "Bytes, descriptors or processes.",
            "anyOf": [{"type": "integer", "minimum": 0}, {"const": "unlimited"}],
        })
    }
}

/// A soft and a hard limit. `null` is unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Bounds {
    pub soft: Option<Limit>,
    pub hard: Option<Limit>,
}

impl Bounds {
    pub const UNKNOWN: Self = Self { soft: None, hard: None };

    pub const fn new(soft: Limit, hard: Limit) -> Self {
        Self { soft: Some(soft), hard: Some(hard) }
    }

    pub const fn both(limit: Limit) -> Self {
        Self::new(limit, limit)
    }

    /// Whether the soft limit is certainly below `amount`. If it is unknown, the hard one decides.
    pub fn is_below(self, amount: u64) -> bool {
        self.soft.or(self.hard).is_some_and(|limit| limit.is_below(amount))
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Resource {
    Memlock,
    Nofile,
    Stack,
    As,
    Nproc,
}

impl Resource {
    pub const ALL: [Self; 5] = [Self::Memlock, Self::Nofile, Self::Stack, Self::As, Self::Nproc];

    /// The resource's name in reports and in limits.conf, such as `memlock`.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The name after `RLIMIT_`, which systemd and the schedulers use too.
    pub const fn constant(self) -> &'static str {
        match self {
            Self::Memlock => "MEMLOCK",
            Self::Nofile => "NOFILE",
            Self::Stack => "STACK",
            Self::As => "AS",
            Self::Nproc => "NPROC",
        }
    }

    /// Converts a number from limits.conf or `ulimit`, which both give sizes in KiB.
    pub(crate) fn limit_from_kib(self, number: u64) -> Limit {
        Limit::from_raw(number.saturating_mul(if self.counts_bytes() { 1024 } else { 1 }))
    }

    pub const fn counts_bytes(self) -> bool {
        matches!(self, Self::Memlock | Self::Stack | Self::As)
    }
}

/// One value for each resource.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default, bound(deserialize = "T: Default + Deserialize<'de>"))]
#[schemars(rename = "PerResource{T}", bound = "T: Default + Serialize + JsonSchema")]
pub struct PerResource<T> {
    pub memlock: T,
    pub nofile: T,
    pub stack: T,
    #[serde(rename = "as")]
    pub address_space: T,
    pub nproc: T,
}

pub type Limits = PerResource<Bounds>;

impl<T> PerResource<T> {
    pub fn from_fn(mut value: impl FnMut(Resource) -> T) -> Self {
        let [memlock, nofile, stack, address_space, nproc] = Resource::ALL.map(&mut value);
        Self { memlock, nofile, stack, address_space, nproc }
    }
}

impl<T> Index<Resource> for PerResource<T> {
    type Output = T;

    fn index(&self, resource: Resource) -> &T {
        match resource {
            Resource::Memlock => &self.memlock,
            Resource::Nofile => &self.nofile,
            Resource::Stack => &self.stack,
            Resource::As => &self.address_space,
            Resource::Nproc => &self.nproc,
        }
    }
}

impl<T> IndexMut<Resource> for PerResource<T> {
    fn index_mut(&mut self, resource: Resource) -> &mut T {
        match resource {
            Resource::Memlock => &mut self.memlock,
            Resource::Nofile => &mut self.nofile,
            Resource::Stack => &mut self.stack,
            Resource::As => &mut self.address_space,
            Resource::Nproc => &mut self.nproc,
        }
    }
}
