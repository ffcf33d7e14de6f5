//! One host: what is read of it, what its jobs will get, and the verdict.

pub mod bundle;
pub mod check;
pub mod class;
pub mod collect;
pub mod config_check;
pub mod cycle;
pub mod facts;
pub mod launchers;
pub mod libraries;
pub mod reader;
pub mod rules;
pub mod state;
pub mod trials;
pub mod view;
