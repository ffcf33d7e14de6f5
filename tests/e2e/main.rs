//! End-to-end tests of the real binary. They are one test binary, to save link time.

mod bundle;
mod check;
mod class;
mod cluster;
mod durations;
mod explain;
mod fabric_host;
mod hook_commands;
mod host;
mod layers;
mod manual;
mod preflight;
mod serve;
