//! Reads the machine, one module per source. Everything returns plain data and judges nothing.

#![deny(unsafe_code)]

pub mod access;
mod attribute;
pub mod cgroup;
pub mod child;
pub mod containers;
pub mod counters;
pub mod devices;
mod fault;
#[allow(unsafe_code)]
pub mod gpu;
pub mod host;
#[allow(unsafe_code)]
pub mod ifaddrs;
pub mod kernel_log;
pub mod library_conf;
pub mod limit;
pub mod limits_conf;
pub mod modules;
pub mod munge;
pub mod namespaces;
pub mod netdev;
pub mod netlink;
mod netlink_wire;
pub mod network;
pub mod nvswitch;
pub mod packages;
pub mod pam;
pub mod pci;
pub mod pcie;
#[allow(unsafe_code)]
pub mod pmix;
#[allow(unsafe_code)]
pub mod process;
pub mod processes;
pub mod reader;
pub mod recorder;
mod root;
pub mod runtimes;
pub mod sge;
pub mod shell;
#[allow(unsafe_code)]
pub mod signals;
pub mod slurm_conf;
pub mod sshd;
pub mod start_script;
pub mod systemctl;
pub mod unit_files;
pub mod users;
#[allow(unsafe_code)]
pub mod verbs;
pub mod wiring;

pub use fault::{Fault, FaultKind, Optional, Reading};
pub use root::{Location, Root, Roots};
