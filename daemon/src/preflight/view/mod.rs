//! A run of `preflight` as text, JSON, a page or metrics.
//!
//! The names and sentences in a run come from other ranks, so every view must escape them.

mod figures;
mod gpus;
mod html;
mod json;
mod metrics;
mod sentences;
mod text;

pub use self::html::html;
pub use self::json::json;
pub use self::metrics::metrics;
pub use self::sentences::short_list;
pub use self::text::{findings as describe_findings, one_line, text};

#[cfg(test)]
mod tests;
