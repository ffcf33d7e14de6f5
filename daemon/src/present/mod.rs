//! A report as text, metrics or a page. No view works out a verdict.

pub mod class_text;
pub mod cluster;
mod containers;
pub mod fix_text;
pub mod history_text;
pub mod metrics;
pub mod page;
pub mod preflight;
mod rails;
pub mod report_text;
mod table;
pub mod wrap;
