//! The values that all layers share.

pub mod chain;
pub mod container;
pub mod environment;
pub mod event;
pub mod fabric;
pub mod facts;
pub mod hostlist;
pub mod network;
pub mod own;
pub mod preflight;
pub mod reading;
pub mod report;
pub mod seen;
pub mod text;
pub mod trial;
