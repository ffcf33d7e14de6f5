//! What a host still sees of a device, or of its interface, in another network namespace.

use std::path::Path;

use crate::root::list;
use crate::{Optional, Reading, access, attribute, processes};

/// A device that programs can open, in whichever namespace it is.
#[derive(Clone, Debug, PartialEq)]
pub struct Registered {
    pub name: String,
    pub pci_address: Option<String>,
    pub virtual_function: bool,
}

/// Those that are not among `known`. Unlike the class `infiniband`, `infiniband_verbs` is the same
/// in every namespace. It proves more than a bound PCI function, which outlives a failed device.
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

/// Whether a card's interfaces are all in other namespaces. Its directory `net` lasts as long as it
/// has one, and lists only ours: drivers/base/core.c, cleanup_glue_dir.
pub fn has_interfaces_elsewhere(sysfs: &Path, device: &str) -> Reading<bool> {
    let interfaces = list(&sysfs.join("class/infiniband").join(device).join("device/net"));
    Ok(interfaces.optional()?.is_some_and(|names| names.is_empty()))
}

/// Whether the interface of a soft-RoCE device is up in another namespace, and not the host's. The
/// device's GUID and the interface's link-local address are both made from its MAC address.
pub fn has_soft_interface_elsewhere(procfs: &Path, node_guid: &str) -> Reading<bool> {
    let address = format!("fe80000000000000{} ", node_guid.replace(':', ""));
    let has_address = |pid: &str| -> Reading<bool> {
        let addresses = attribute::text(&procfs.join(pid).join("net/if_inet6")).optional()?;
        Ok(addresses.is_some_and(|all| all.lines().any(|line| line.starts_with(&address))))
    };
    if has_address("1")? {
        return Ok(false);
    }
    // Processes end as they are read. In a user namespace, anybody can make up an interface.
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
