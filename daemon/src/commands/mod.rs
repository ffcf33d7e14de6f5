//! The commands: their arguments, and the wiring of the layers below.

mod check;
mod check_config;
pub mod cli;
pub mod cluster;
mod cycle;
pub mod explain;
mod forget;
mod history;
mod logging;
mod manual;
mod reader;
mod serve;
