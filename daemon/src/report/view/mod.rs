//! The parts of a report's presentation that several commands share.

pub mod containers;
pub mod evidence;
pub mod fix;
pub mod history;
pub mod rails;
pub mod series;
