//! Trials of verbs calls. A driver can hang or crash its caller, so every call runs in a child.

mod abi;
mod library;
mod path;
pub mod traffic;
mod trial;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::child::{Output, Runner};
use crate::limit::Limit;
use crate::users::User;
use crate::{Fault, FaultKind};

pub use path::Path;
pub use trial::perform;

/// The hidden command that calls [`perform`].
pub const CHILD_COMMAND: &str = "try-verbs";

/// Fields of `ibv_device_attr`, by name.
pub type Caps = BTreeMap<String, u64>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub devices: Vec<Target>,
    /// Whom a child of root becomes; nobody by default.
    pub user: Option<User>,
    /// Without a load, the devices are only opened and asked for their caps.
    pub load: Option<Load>,
}

/// What the child is told.
#[derive(Serialize, Deserialize)]
struct Order {
    #[serde(flatten)]
    request: Request,
    /// The devices to connect on, and to ask about dma-buf.
    #[serde(default)]
    paths: BTreeMap<String, Vec<Path>>,
    /// Whether the child keeps the user, limits and capabilities that it starts with.
    #[serde(default)]
    as_caller: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Target {
    pub name: String,
    /// Its `/dev/infiniband/uverbs*`.
    pub node: Option<String>,
}

/// The soft limits to run under, and what to pin under them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub memlock: Limit,
    pub nofile: Option<Limit>,
    pub address_space: Option<Limit>,
    /// Queues included.
    pub bytes_per_device: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Step {
    List,
    Open,
    Pd,
    Cq,
    Qp,
    Map,
    Mr,
    /// Only a hang or a crash ends a trial here. A refusal is in [`Connections`].
    Rtr,
}

impl Step {
    /// The steps that allocate.
    pub const ALL: [Self; 7] =
        [Self::List, Self::Open, Self::Pd, Self::Cq, Self::Qp, Self::Map, Self::Mr];

    pub const fn name(self) -> &'static str {
        match self {
            Self::List => "list",
            Self::Open => "open",
            Self::Pd => "pd",
            Self::Cq => "cq",
            Self::Qp => "qp",
            Self::Map => "map",
            Self::Mr => "mr",
            Self::Rtr => "rtr",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub step: Step,
    /// Such as `ENOMEM`.
    pub errno: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// The bytes are those pinned on this device and the ones before it.
    Finished { failure: Option<Failure>, pinned_bytes: u64 },
    /// The child hung or crashed in this step.
    Interrupted { step: Step, fault: Fault },
    /// Absent means that there is no libibverbs.
    NotRun(Fault),
}

impl Outcome {
    /// Why the trial gave no answer.
    pub fn fault(&self) -> Option<&Fault> {
        match self {
            Self::Interrupted { fault, .. } | Self::NotRun(fault) => Some(fault),
            Self::Finished { .. } => None,
        }
    }
}

#[derive(Debug, Default)]
pub struct Results {
    /// One for each device of the request.
    pub outcomes: BTreeMap<String, Outcome>,
    pub caps: BTreeMap<String, Caps>,
}

/// What a device that gave its queues and memory said to the further questions.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Connections {
    /// Each path that could be tried, with the errno if it was refused.
    pub paths: Vec<(Path, Option<String>)>,
    /// The active MTU of those paths' ports, in bytes.
    pub mtus: BTreeMap<u8, u32>,
    /// Whether memory can be registered by dma-buf. `None` if it did not say.
    pub dma_buf: Option<bool>,
}

/// What the child prints as it goes, so that a hang can be placed.
#[derive(Debug, Serialize, Deserialize)]
enum Event {
    Begin { device: String, step: Step },
    Caps { device: String, caps: Caps },
    Finished { device: String, failure: Option<Failure>, pinned_bytes: u64 },
    Connected { device: String, paths: Vec<(Path, Option<String>)> },
    Mtus { device: String, mtus: BTreeMap<u8, u32> },
    DmaBuf { device: String, is_taken: Option<bool> },
    NotRun(Fault),
}

pub fn run(runner: &Runner, request: &Request) -> Results {
    run_and_connect(runner, request, BTreeMap::new()).0
}

/// Goes on to take a QP to RTR with each of `paths`, which are by device.
pub fn run_and_connect(
    runner: &Runner,
    request: &Request,
    paths: BTreeMap<String, Vec<Path>>,
) -> (Results, BTreeMap<String, Connections>) {
    carry_out(runner, &Order { request: request.clone(), paths, as_caller: false })
}

/// The same with this process's own user, groups, limits and capabilities, whatever `request` has.
pub fn run_as_caller(
    runner: &Runner,
    request: &Request,
    paths: BTreeMap<String, Vec<Path>>,
) -> (Results, BTreeMap<String, Connections>) {
    carry_out(runner, &Order { request: request.clone(), paths, as_caller: true })
}

fn carry_out(runner: &Runner, order: &Order) -> (Results, BTreeMap<String, Connections>) {
    const NAME: &str = "the trial";
    let output = serde_json::to_string(order)
        .map_err(|error| Fault::malformed(NAME, error))
        .and_then(|request| runner.run(NAME, Runner::own_program(CHILD_COMMAND).arg(request)));
    let (printed, mut end) = match output {
        Ok(Output { stdout, status: Err(fault), .. }) => (stdout, fault),
        Ok(Output { stdout, status: Ok(status), .. }) => {
            (stdout, FaultKind::Crashed.because(format!("{NAME} ended early ({status})")))
        }
        Err(fault) if fault.is_absent() => {
            (String::new(), FaultKind::Unreadable.because(fault.detail))
        }
        Err(fault) => (String::new(), fault),
    };
    let mut results = Results::default();
    let mut connections = BTreeMap::<String, Connections>::new();
    let mut last_begun = None;
    // A provider may print lines of its own.
    for event in printed.lines().filter_map(|line| serde_json::from_str(line).ok()) {
        match event {
            Event::Begin { device, step } => last_begun = Some((device, step)),
            Event::Caps { device, caps } => drop(results.caps.insert(device, caps)),
            Event::Finished { device, failure, pinned_bytes } => {
                drop(results.outcomes.insert(device, Outcome::Finished { failure, pinned_bytes }))
            }
            Event::Connected { device, paths } => {
                last_begun = None;
                connections.entry(device).or_default().paths = paths;
            }
            Event::Mtus { device, mtus } => connections.entry(device).or_default().mtus = mtus,
            Event::DmaBuf { device, is_taken } => {
                connections.entry(device).or_default().dma_buf = is_taken;
            }
            Event::NotRun(fault) => end = fault,
        }
    }
    if let Some((device, step)) = last_begun.filter(|_| !end.is_absent()) {
        if step == Step::Rtr {
            results.outcomes.remove(&device);
        }
        results.outcomes.entry(device).or_insert(Outcome::Interrupted { step, fault: end.clone() });
    }
    for target in &order.request.devices {
        results.outcomes.entry(target.name.clone()).or_insert(Outcome::NotRun(end.clone()));
    }
    (results, connections)
}
