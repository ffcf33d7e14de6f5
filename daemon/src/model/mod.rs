//! The values that all layers share.

pub mod facts;
pub mod hostlist;
pub mod report;
pub mod text;
