//! The commands: their arguments, and the wiring of the layers below.

mod bundle;
mod check;
mod check_config;
mod class;
pub mod cli;
pub mod cluster;
mod cycle;
pub mod explain;
mod forget;
mod history;
mod hook_commands;
mod kubernetes;
mod logging;
mod manual;
pub mod preflight;
mod reader;
mod serve;
