//! Checks `hooks.conf`, the settings of the scheduler hooks.
