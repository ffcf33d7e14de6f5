//! The imports that every implementation of [`Launcher`] needs.

pub use rdma_health_probes::processes::Process;

pub use super::launcher::NamedPaths;
pub use super::predict::{Job, Node};
pub use super::{Daemon, Duties, Kind, Launcher, PamSession, Presence, Profile, Survey};
pub use crate::config::{Config, PathKind};
pub use crate::node::facts::Processes;
pub use crate::node::facts::chain::{Chain, Chains, EachChain, Oddity, Remedy};
pub use crate::node::facts::environment::Environment;
pub use crate::node::facts::reading::Reading;
pub use crate::report::{Bounds, Fix, Limit, Resource};
