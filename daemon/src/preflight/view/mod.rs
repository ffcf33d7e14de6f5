//! A run of `preflight` as text, JSON, a page or metrics.
//!
//! Every name and sentence in a run came from another rank, so each view keeps it text.

mod figures;
mod html;
mod json;
mod metrics;
mod sentences;
mod text;

pub use self::html::html;
pub use self::json::json;
pub use self::metrics::metrics;
pub use self::text::text;

#[cfg(test)]
mod tests;
