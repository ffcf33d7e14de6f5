//! What the daemon stores across restarts and reboots: `seen.json` and `events.json`.

pub mod events;
pub mod file;
pub mod forget;
pub mod seen;
