//! Detects RDMA devices and interfaces that were moved to another network namespace.

use std::path::Path;

use crate::root::list;
use crate::{Optional, Reading, access, attribute, devices, processes};

/// A device that has a uverbs node, whichever network namespace it is in.
#[derive(Clone, Debug, PartialEq)]
pub struct Registered {
    pub name: String,
    pub pci_address: Option<String>,
    pub virtual_function: bool,
}

/// Lists the devices in `infiniband_verbs`, which every network namespace sees whole, that are not
/// in `known`. A scan of PCI functions would mistake a failed device for one that was moved.
pub fn other_devices(sysfs: &Path, known: &[String]) -> Reading<Vec<Registered>> {
    let class = sysfs.join("class/infiniband_verbs");
    let mut found = Vec::new();
    for (entry, name) in access::uverbs_entries(&class)? {
        if !known.contains(&name) {
            let link = |file| attribute::link_name(&class.join(&entry).join(file));
            let pci_address = link("device")?.filter(|name| name.contains(':'));
            let virtual_function = link("device/physfn")?.is_some();
            found.push(Registered { name, pci_address, virtual_function });
        }
    }
    Ok(found)
}

/// Whether all of a card's interfaces are in other namespaces. Its `net` directory exists while it
/// has any interface, but lists only those of our namespace: cleanup_glue_dir in base/core.c.
pub fn has_interfaces_elsewhere(sysfs: &Path, device: &str) -> Reading<bool> {
    let interfaces = list(&devices::directory(sysfs, device).join("device/net"));
    Ok(interfaces.optional()?.is_some_and(|names| names.is_empty()))
}

/// Whether a soft-RoCE device's interface is up in a namespace other than the host's. We look for
/// its link-local address, which like the device's GUID is derived from the MAC address.
pub fn has_soft_interface_elsewhere(procfs: &Path, node_guid: &str) -> Reading<bool> {
    let address = format!("fe80000000000000{} ", node_guid.replace(':', ""));
    let has_address = |pid: &str| -> Reading<bool> {
        let addresses = attribute::text(&procfs.join(pid).join("net/if_inet6")).optional()?;
        Ok(addresses.is_some_and(|all| all.lines().any(|line| line.starts_with(&address))))
    };
    if has_address("1")? {
        return Ok(false);
    }
    // A failed read is ignored, since processes exit during the scan. Other user namespaces are
    // ignored, since any user can create an interface there.
    Ok(list(procfs)?.iter().filter(|name| name.parse::<u32>().is_ok()).any(|pid| {
        has_address(pid) == Ok(true)
            && processes::is_in_initial_user_namespace(&procfs.join(pid)) == Ok(true)
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::tree;

    #[test]
    fn a_soft_interface_is_elsewhere_only_in_a_namespace_that_root_made() {
        const LINE: &str = "fe80000000000000fc82a3fffeff514a 03 40 20 80     net1\n";
        let is_elsewhere = |ours: &str, theirs: &str, map: &str| {
            let (procfs, _) = tree(&[
                ("/1/net/if_inet6", ours),
                ("/7/net/if_inet6", theirs),
                ("/7/uid_map", map),
            ]);
            has_soft_interface_elsewhere(procfs.path(), "fc82:a3ff:feff:514a").unwrap()
        };
        assert!(is_elsewhere("", LINE, "0 0 4294967295\n"));
        assert!(!is_elsewhere("", LINE, "0 1000 1\n"));
        assert!(!is_elsewhere(LINE, LINE, "0 0 4294967295\n"));
        assert!(!is_elsewhere("", &LINE.replace("514a", "0001"), "0 0 4294967295\n"));
    }
}
