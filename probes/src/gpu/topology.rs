//! Where GPUs and cards sit in the PCI tree, as NCCL sees it: from its topology file where that
//! names them, and else from sysfs. See ncclTopoGetSystem in NCCL's src/graph/topo.cc.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{attribute, pcie, root};

/// The file that NCCL reads if `NCCL_TOPO_FILE` is not set. Some clouds' guests have it.
pub const DEFAULT_FILE: &str = "/var/run/nvidia-topologyd/virtualTopology.xml";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub numa_node: Option<u32>,
    /// The addresses of the PCIe switches above the device, from the processor down.
    pub switches: Vec<String>,
}

pub struct Topology<'a> {
    sysfs: &'a Path,
    from_file: BTreeMap<String, Place>,
}

impl<'a> Topology<'a> {
    /// A file that cannot be read is ignored, as NCCL ignores it.
    pub fn new(sysfs: &'a Path, file: &Path) -> Self {
        let from_file = root::read_text(file).map(|text| parse(&text)).unwrap_or_default();
        Self { sysfs, from_file }
    }

    /// The place of a PCI function, or `None` if it is not known.
    pub fn place(&self, address: &str) -> Option<Place> {
        // The partitions of an AMD GPU have function numbers that the PCI bus does not know.
        let first_function = format!("{}.0", address.rsplit_once('.')?.0);
        let find = |it: &str| self.from_file.get(it).cloned().or_else(|| self.in_sysfs(it));
        find(address).or_else(|| find(&first_function))
    }

    fn in_sysfs(&self, address: &str) -> Option<Place> {
        let directory = self.sysfs.join("bus/pci/devices").join(address);
        let route = pcie::route_from_root(&directory).ok()?;
        // Below the root port, each switch shows as an upstream and then a downstream port.
        let upstream_ports = route.split_last()?.1.iter().skip(1).step_by(2);
        let switches = upstream_ports.map(|it| pcie::address(it)).collect();
        Some(Place { numa_node: attribute::number(&directory.join("numa_node")).ok(), switches })
    }
}

/// Reads the nesting of `<cpu numaid="...">` and `<pci busid="...">`. NCCL's files use only this
/// simple part of XML.
fn parse(text: &str) -> BTreeMap<String, Place> {
    /// No real PCI tree is deeper, and the bound keeps the result small for any file.
    const MAX_DEPTH: usize = 16;
    let mut parts = text.split("<!--");
    let start = parts.next().unwrap_or_default();
    let after_comments = parts.filter_map(|part| Some(part.split_once("-->")?.1));
    let tags = std::iter::once(start).chain(after_comments).flat_map(|it| it.split('<').skip(1));
    let (mut places, mut here) = (BTreeMap::new(), Place::default());
    for tag in tags.filter_map(|it| Some(it.split_once('>')?.0.trim_end())) {
        let value = |name: &str| {
            let after = tag.split_once(name)?.1.strip_prefix('=')?;
            after.strip_prefix(['"', '\''])?.split(['"', '\'']).next()
        };
        match tag.split_whitespace().next() {
            Some("cpu") => here.numa_node = value("numaid").and_then(|it| it.parse().ok()),
            Some("pci") if here.switches.len() < MAX_DEPTH => {
                let address = value("busid").unwrap_or_default().to_ascii_lowercase();
                places.insert(address.clone(), here.clone());
                here.switches.extend((!tag.ends_with('/')).then_some(address));
            }
            Some("/pci") => drop(here.switches.pop()),
            _ => {}
        }
    }
    places
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = r#"<system version="1">
      <!-- <pci busid="0009:00:00.0"> -->
      <cpu numaid="1" arch="x86_64">
        <pci busid="ffff:ff:01.0" class="0x060400">
          <pci busid="000A:00:00.0" class="0x030200"><gpu dev="0"/></pci>
          <pci busid='0101:00:00.0' class="0x020700" />
        </pci>
        <pci busid="0102:00:00.0"/>
      </cpu>
    </system>"#;

    #[test]
    fn the_file_places_what_it_names_and_sysfs_the_rest() {
        let deep = "devices/pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:04.0/0000:03:00.0/0000:04:00.0/0000:05:00.0";
        let flat = "devices/pci0101:00/0101:00:00.0";
        let (of_deep, of_flat) = (format!("{deep}/numa_node"), format!("{flat}/numa_node"));
        let files =
            [(&*of_deep, "0\n"), (&*of_flat, "-1\n"), ("bus/pci/devices/x", ""), ("t", FILE)];
        let (directory, _) = root::tree(&files);
        let sysfs = directory.path();
        for function in [deep, flat].map(|it| sysfs.join(it)) {
            let link = sysfs.join("bus/pci/devices").join(pcie::address(&function));
            std::os::unix::fs::symlink(function, link).unwrap();
        }
        let at = |numa_node, switches: &[&str]| {
            Some(Place { numa_node, switches: switches.iter().map(|&it| it.into()).collect() })
        };
        let topology = Topology::new(sysfs, &sysfs.join("t"));
        for (address, expected) in [
            ("000a:00:00.0", at(Some(1), &["ffff:ff:01.0"])),
            ("0101:00:00.0", at(Some(1), &["ffff:ff:01.0"])),
            ("0102:00:00.0", at(Some(1), &[])),
            ("0000:05:00.0", at(Some(0), &["0000:01:00.0", "0000:03:00.0"])),
            ("0000:05:00.3", at(Some(0), &["0000:01:00.0", "0000:03:00.0"])),
            ("0009:00:00.0", None),
        ] {
            assert_eq!(topology.place(address), expected, "{address}");
        }
        assert_eq!(Topology::new(sysfs, &sysfs.join("none")).place("0101:00:00.0"), at(None, &[]));
    }
}
