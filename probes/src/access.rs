//! The character device through which a job reaches an RDMA device.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::root::list;
use crate::{Fault, Optional, Reading, Roots, attribute};

#[derive(Clone, Debug, PartialEq)]
pub struct Uverbs {
    /// The node's path, such as `/dev/infiniband/uverbs0`.
    pub path: String,
    /// The device numbers, as `major:minor`.
    pub numbers: Option<String>,
    pub node: Reading<Node>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub has_acl: bool,
}

/// The uverbs nodes, by RDMA device name. A device without one cannot be used from user space.
pub fn read(roots: &Roots) -> Reading<BTreeMap<String, Uverbs>> {
    let mut found = BTreeMap::new();
    let class = roots.sysfs.join("class/infiniband_verbs");
    for (entry, device) in uverbs_entries(&class)? {
        let path = format!("/dev/infiniband/{entry}");
        let real = roots.rootfs.resolve(&path);
        let node = real.metadata().map_err(|error| Fault::io(&path, &error)).map(|metadata| Node {
            mode: metadata.mode() & 0o777,
            uid: metadata.uid(),
            gid: metadata.gid(),
            has_acl: rustix::fs::getxattr(&real, "system.posix_acl_access", &mut [0_u8; 0][..])
                .is_ok(),
        });
        let numbers = attribute::value(&class.join(&entry).join("dev")).optional()?;
        found.insert(device, Uverbs { path, numbers, node });
    }
    Ok(found)
}

/// Each `uverbsN` in a directory of sysfs, with the name of the RDMA device that it belongs to.
pub(crate) fn uverbs_entries(directory: &Path) -> Reading<Vec<(String, String)>> {
    let mut found = Vec::new();
    for entry in list(directory).optional()?.unwrap_or_default() {
        // An entry without `ibdev`, such as the file `abi_version`, is not a device.
        let device = attribute::lines(&directory.join(&entry).join("ibdev")).optional()?;
        found.extend(device.map(|device| (entry, device.trim().into())));
    }
    Ok(found)
}

/// The mode of `/dev/hfi1_N`, through which PSM2 and OPX reach an Omni-Path card. `None` where the
/// device has been renamed, or there is no /dev to look in.
pub fn psm_node_mode(roots: &Roots, device: &str) -> Reading<Option<u32>> {
    let is_kernels_name = device.strip_prefix("hfi1_").is_some_and(|it| it.parse::<u32>().is_ok());
    if !is_kernels_name || !roots.rootfs.has("/dev")? {
        return Ok(None);
    }
    let path = format!("/dev/{device}");
    let metadata = roots.rootfs.resolve(&path).metadata();
    Ok(Some(metadata.map_err(|error| Fault::io(&path, &error))?.mode() & 0o777))
}

/// Checks that permissions and the device cgroup let this process open a node, without opening it.
pub fn may_open(path: &str) -> Reading<()> {
    use rustix::fs::Access;
    let allowed = rustix::fs::access(path, Access::READ_OK | Access::WRITE_OK);
    allowed.map_err(|errno| Fault::io(path, &errno.into()))
}
