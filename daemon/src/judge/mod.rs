//! From facts to findings and the verdict. Nothing here reads the host.

pub mod across_hosts;
pub mod rules;
pub mod verdict;
