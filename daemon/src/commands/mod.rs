//! The commands: their arguments, and the wiring of the layers below.

mod check;
mod check_config;
pub mod cli;
pub mod cluster;
pub mod explain;
mod logging;
mod manual;
mod reader;
mod serve;
