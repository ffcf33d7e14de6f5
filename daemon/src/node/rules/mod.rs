//! The rules, and the one table that says where each applies. A rule is a pure function from what
//! was read of a host to findings.
//!
//! To add a rule, give its code a row in `report/code.rs`, write the function in a file of this
//! folder, and list it in [`RULES`]. Its findings then reach `check`, the routes, the metrics and,
//! if the table says so, `preflight`.

mod access;
mod addresses;
mod advice;
pub mod arp;
mod blame;
mod capacity;
mod case;
mod class;
pub mod describe;
mod diagnosis;
mod evaluate;
mod everyone;
mod fix;
mod hardware;
mod job_ports;
mod jobs;
mod library_settings;
mod limits;
mod links;
mod measured_job;
mod nccl_refusals;
mod omni_path;
mod pcie;
mod ports;
mod profiles;
mod resume;
mod settings;
mod setup;
mod submit;
mod trials;
mod unknown;
mod verdict;

use crate::node::launchers::predict::Forecast;
use crate::report::Finding;
use InPreflight::{Applies, IfAllRails, Skipped, Vital};
use InReport::{Always, IfRdma, Never};
use Rule::{Host, Job, Launcher};
use case::{Case, JudgedJob};
pub use evaluate::{Judgement, Question, evaluate};
pub use measured_job::{MeasuredJob, of_caller};
pub use verdict::Verdict;

/// Findings of equal severity and scope are reported in this order, those of launchers first.
const RULES: &[Rule] = &[
    Launcher(limits::refusal),
    Job(limits::memlock),
    Launcher(limits::memlock_of_some_users),
    Job(limits::nofile),
    Job(limits::address_space),
    Launcher(settings::oddities),
    Launcher(settings::restart),
    Launcher(access::of_unit),
    Job(capacity::cgroup),
    Launcher(trials::of_launcher),
    Launcher(unknown::prediction),
    Host(submit::propagation, Always, Skipped),
    Host(unknown::purpose, Always, Skipped),
    Host(hardware::no_devices, Always, Skipped),
    Host(access::devices, IfRdma, Vital),
    Host(trials::of_devices, IfRdma, Vital),
    Host(capacity::devices, IfRdma, Vital),
    Host(capacity::firmware, IfRdma, Skipped),
    Host(ports::down_on_host, IfRdma, Skipped),
    Host(ports::down, Never, Vital),
    Host(ports::gone, IfRdma, Vital),
    Host(ports::roce_off, IfRdma, Vital),
    Host(ports::none_active, IfRdma, Skipped),
    Host(ports::required, IfRdma, IfAllRails),
    Host(addresses::of_rails, IfRdma, Vital),
    Host(addresses::moved_gids, IfRdma, Skipped),
    Host(arp::shared_subnets, IfRdma, Applies),
    Host(links::of_rails, IfRdma, Applies),
    Host(blame::remembered, IfRdma, Skipped),
    Host(class::hardware, IfRdma, Skipped),
    Host(library_settings::of_files, IfRdma, Vital),
    Host(nccl_refusals::of_settings, IfRdma, Vital),
    Host(omni_path::contexts, IfRdma, Vital),
    Host(omni_path::device_nodes, IfRdma, Vital),
    Host(pcie::links, IfRdma, Skipped),
    Host(pcie::redirects, IfRdma, Applies),
    Host(hardware::translation_tables, IfRdma, Applies),
    Host(hardware::gpu_memory, IfRdma, Applies),
    Host(setup::findings, Always, Applies),
    Host(jobs::running, IfRdma, Skipped),
    Host(unknown::sources, IfRdma, Vital),
    Host(job_ports::none_usable, Never, Vital),
];

enum Rule {
    /// Judges how each launcher is set up. It applies to a host's report only.
    Launcher(fn(&Case, &Forecast) -> Vec<Finding>),
    /// Judges a job's environment: the one predicted for each launcher, and the one that
    /// `preflight` or `check` measures in its own process.
    Job(fn(&Case, &JudgedJob) -> Vec<Finding>),
    /// Judges the host. In `preflight`, the rails are only the ports that the job would use.
    Host(fn(&Case) -> Vec<Finding>, InReport, InPreflight),
}

/// When a rule applies to a host's report, from which `check`, the routes and the metrics are made.
enum InReport {
    Always,
    /// Only on a host that has rails, or should have.
    IfRdma,
    Never,
}

/// Whether a rule applies inside a job.
enum InPreflight {
    Applies,
    /// It applies, and no `[[silence]]` hides its failures, since they stop the job or a port.
    Vital,
    /// It applies unless the job selected, or was given, only some of the host's ports.
    IfAllRails,
    Skipped,
}

#[cfg(test)]
pub mod tests;
