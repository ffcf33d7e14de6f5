//! Trials of verbs calls. A driver can hang or crash its caller, so every call runs in a child.

mod abi;
mod library;
mod outcome;
mod path;
pub mod traffic;
mod trial;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::child::{Output, Runner};
use crate::limit::Limit;
use crate::users::User;
use crate::{Fault, FaultKind};

pub use outcome::{Errno, Failure, Outcome, Step};
pub use path::Path;
pub use trial::perform;

/// The hidden command that calls [`perform`].
pub const CHILD_COMMAND: &str = "try-verbs";

/// Fields of `ibv_device_attr`, by name.
pub type Caps = BTreeMap<String, u64>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub devices: Vec<Target>,
    /// The user that the child becomes if it starts as root. The default is nobody.
    pub user: Option<User>,
    /// The limits and memory size to test. With `None`, devices are only opened and queried.
    pub load: Option<Load>,
    /// The paths with which to take a QP to RTR, by device. Each device that has an entry, even an
    /// empty one, is also asked whether it supports dma-buf.
    pub paths: BTreeMap<String, Vec<Path>>,
    /// Whether the child keeps the caller's user, limits and capabilities. `user` and the limits
    /// in `load` are then ignored.
    pub as_caller: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Target {
    pub name: String,
    /// The path of the device's `/dev/infiniband/uverbs*` node.
    pub node: Option<String>,
}

/// The soft limits that a trial runs under, and how much memory it pins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub memlock: Limit,
    pub nofile: Option<Limit>,
    pub address_space: Option<Limit>,
    /// The bytes to pin on each device, including those that its queues take.
    pub bytes_per_device: u64,
}

/// What a trial found. Each map is keyed by the device's name.
#[derive(Debug, Default)]
pub struct Results {
    /// Every device of the request has an outcome.
    pub outcomes: BTreeMap<String, Outcome>,
    pub caps: BTreeMap<String, Caps>,
    pub connections: BTreeMap<String, Connections>,
}

/// The results of the RTR, MTU and dma-buf tests on a device whose allocations all succeeded.
#[derive(Clone, Debug, Default)]
pub struct Connections {
    /// Each path that could be tried, with the errno if it was refused.
    pub paths: Vec<(Path, Option<Errno>)>,
    /// The active MTU in bytes of each port that was tried, by port number.
    pub mtus: BTreeMap<u8, u32>,
    /// Whether memory can be registered by dma-buf, or `None` if the test was inconclusive.
    pub dma_buf: Option<bool>,
}

/// The child prints these as it goes, so that the parent knows in which step it hung or crashed.
#[derive(Debug, Serialize, Deserialize)]
enum Event {
    Begin { device: String, step: Step },
    Caps { device: String, caps: Caps },
    Finished { device: String, failure: Option<Failure>, pinned_bytes: u64 },
    Connected { device: String, paths: Vec<(Path, Option<Errno>)> },
    Mtus { device: String, mtus: BTreeMap<u8, u32> },
    DmaBuf { device: String, is_taken: Option<bool> },
    NotRun(Fault),
}

/// Runs one trial in a child, and collects what the child reported before it ended.
pub fn run(runner: &Runner, request: &Request) -> Results {
    const NAME: &str = "the trial";
    let output = serde_json::to_string(request)
        .map_err(|error| Fault::malformed(NAME, error))
        .and_then(|request| runner.run(NAME, Runner::own_program(CHILD_COMMAND).arg(request)));
    let ended_early = |status| FaultKind::Crashed.because(format!("{NAME} ended early ({status})"));
    let (printed, mut end) = match output {
        Ok(Output { stdout, status, .. }) => (stdout, status.map_or_else(|it| it, ended_early)),
        Err(fault) => (String::new(), fault.required()),
    };
    let mut results = Results::default();
    let Results { outcomes, caps: all_caps, connections } = &mut results;
    let mut last_begun = None;
    // Lines that are not events are skipped, since a verbs provider may print its own.
    for event in printed.lines().filter_map(|line| serde_json::from_str(line).ok()) {
        match event {
            Event::Begin { device, step } => last_begun = Some((device, step)),
            Event::Caps { device, caps } => drop(all_caps.insert(device, caps)),
            Event::Finished { device, failure, pinned_bytes } => {
                drop(outcomes.insert(device, Outcome::Finished { failure, pinned_bytes }))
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
            outcomes.remove(&device);
        }
        outcomes.entry(device).or_insert(Outcome::Interrupted { step, fault: end.clone() });
    }
    let not_reached = match end.kind {
        FaultKind::Absent => Outcome::NoLibrary(end.detail),
        FaultKind::Skipped => Outcome::Skipped(end.detail),
        _ => Outcome::NotRun(end),
    };
    for target in &request.devices {
        outcomes.entry(target.name.clone()).or_insert(not_reached.clone());
    }
    results
}
