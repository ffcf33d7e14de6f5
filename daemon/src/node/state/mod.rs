//! What the daemon stores across restarts and reboots: `seen.json`, `events.json` and `marks.json`.

pub mod events;
pub mod file;
pub mod forget;
pub mod marks;
pub mod seen;
