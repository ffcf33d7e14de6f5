//! What a run of `preflight` found: its ranks, the links between their ports, and who is to blame.

mod member;

use serde::{Deserialize, Serialize};

pub use self::member::{Examination, JobPort, Library, Route};
use crate::report::{Finding, Status, words};

#[derive(Clone, Debug, Default)]
pub struct Run {
    pub status: Status,
    /// Seconds since 1970.
    pub started_at: u64,
    pub seconds: f64,
    pub pairs: Pairs,
    pub with_bandwidth: bool,
    /// Of disjoint pairs, without those that try a failed link again.
    pub rounds: u32,
    /// By rank.
    pub ranks: Vec<Rank>,
    /// The name of each set of ports that are meant to reach each other, such as `mlx5_3`.
    pub rails: Vec<String>,
    pub ends: Vec<End>,
    pub links: Vec<Link>,
    /// The gravest first.
    pub findings: Vec<RunFinding>,
    /// The hosts without which the run would not have failed.
    pub bad_hosts: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Pairs {
    /// Each port with its two neighbours
    #[default]
    Ring,
    /// Each port with every other on its rail
    All,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Rank {
    pub rank: u32,
    /// `None` for one that never came, unless its launcher said where it was to run.
    pub host: Option<String>,
    pub status: Status,
}

/// One port of one rank.
#[derive(Clone, Debug, Default)]
pub struct End {
    pub rank: u32,
    /// An index into [`Run::rails`].
    pub rail: u32,
    pub port: JobPort,
    /// It has no reliable connections, as on EFA, so no remote memory was tested.
    pub sends_datagrams: bool,
    /// In bytes, once the port has been opened.
    pub mtu: Option<u16>,
}

/// A run can have millions, so its ends are indexes into [`Run::ends`]. They are the same for a
/// port that had no partner.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Link {
    pub from: u32,
    pub to: u32,
    pub result: LinkResult,
    /// Where it failed.
    pub step: Option<Step>,
    pub trouble: Option<Trouble>,
    pub tries: u8,
    pub latency_seconds: Option<f32>,
    /// From `from` to `to`.
    pub gbps: Option<f32>,
    pub gbps_back: Option<f32>,
    /// Whether it was judged slow. Its `result` is still `ok`.
    pub is_slow: bool,
}

words! {
    LinkResult { Ok = "ok", Fail = "fail", _ => Unknown = "unknown" }
}

words! {
    #[derive(PartialOrd, Ord)]
    Step {
        Connect = "connect",
        Small = "small",
        FullMtu = "full_mtu",
        Write = "write",
        _ => Read = "read"
    }
}

words! {
    /// Why a link is not `ok`.
    Trouble {
        /// Nothing came back.
        NoAnswer = "no_answer",
        /// The driver or the other end said no.
        Refused = "refused",
        WrongBytes = "wrong_bytes",
        /// It seemed slow, while a host had no CPU to spare.
        HostBusy = "host_busy",
        _ =>
        /// An end could not take part.
        NotTested = "not_tested"
    }
}

/// A finding that one or more ranks share.
#[derive(Clone, Debug, Default)]
pub struct RunFinding {
    /// Its summary does not name `hosts`, and its fix is advice.
    pub finding: Finding,
    /// Empty where the hosts of missing ranks are not known.
    pub hosts: Vec<String>,
    pub ranks: Vec<u32>,
    /// `None` for what a rank found in itself.
    pub blame: Option<Blame>,
    /// The other side of a partition.
    pub peers: Vec<String>,
}

words! {
    /// Where a fault of the fabric lies.
    Blame {
        Port = "port",
        /// With each of its rails.
        Node = "node",
        /// Between two ports that each reach others.
        Path = "path",
        Partition = "partition",
        /// No two of its ports reach each other.
        Rail = "rail",
        _ =>
        /// Too few hosts took part to tell.
        Undecided = "undecided"
    }
}
