//! The faults of addressing that show only beside other hosts. `preflight` makes the same
//! comparisons on a job's ports, and so shares `duplicates` and `swaps`.

pub mod duplicates;
mod holders;
pub mod swaps;

pub(super) use holders::Holders;

/// How a finding names a port: `mlx5_0 (eth2)`.
pub fn port_label(name: &str, netdev: Option<&str>) -> String {
    netdev.map_or(name.into(), |netdev| format!("{name} ({netdev})"))
}
