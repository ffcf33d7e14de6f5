//! A report as text, metrics or a page. No view works out a verdict.

pub mod metrics;
pub mod page;
pub mod report_text;
