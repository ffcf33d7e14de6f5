//! The commands: their arguments, and the wiring of the layers below.

mod check;
pub mod cli;
pub mod cluster;
pub mod explain;
mod manual;
mod reader;
mod serve;
