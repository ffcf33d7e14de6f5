//! Reads only the few counters that indicate a bad link, since on mlx5 each read calls firmware.

use std::collections::BTreeMap;
use std::path::Path;

use crate::{attribute, devices, netdev};

/// The InfiniBand PortCounters that a job's traffic cannot raise. Some stick at their maximum. The
/// retry and RNR counters in `hw_counters` are left out, because a job or its peer can raise them.
pub const INFINIBAND_ERRORS: [&str; 5] = [
    "symbol_error",
    "link_error_recovery",
    "port_rcv_errors",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
];
pub const CRC_ERRORS: &str = "rx_crc_errors";
/// Counters of how often the link went down. A driver may have either, or neither.
pub const FLAPS: [&str; 2] = ["counters/link_downed", "hw_counters/link_downed"];
/// Counts losses of carrier, but also changes of MTU, rings or channels on a link that stays up:
/// mlx5e_switch_priv_channels in mlx5/core/en_main.c, and bnxt_tx_disable in bnxt/bnxt.c.
pub const CARRIER_DROPS: &str = "carrier_down_count";

/// Reads the named counters, from the constants above. Missing or unreadable ones are left out.
pub fn read(
    sysfs: &Path,
    device: &str,
    port: u32,
    netdev: Option<&str>,
    names: &[&'static str],
) -> BTreeMap<&'static str, u64> {
    let port = devices::directory(sysfs, device).join(format!("ports/{port}"));
    let netdev = netdev.map(|name| netdev::directory(sysfs, name));
    let value = |&name: &&'static str| {
        let file = match name {
            CARRIER_DROPS => netdev.as_ref()?.join(name),
            CRC_ERRORS => netdev.as_ref()?.join("statistics").join(name),
            _ if FLAPS.contains(&name) => port.join(name),
            _ => port.join("counters").join(name),
        };
        // A port without a performance agent reads "N/A (no PMA)", so its counter is left out.
        Some((name, attribute::lines(&file).ok()?.trim().parse().ok()?))
    };
    names.iter().filter_map(value).collect()
}
