//! Whether the kernel offers rdma_cm to programs, and whether it would load the module on demand.

use crate::root::join_continued;
use crate::{Fault, Location, Optional, Reading, Root, Roots, attribute};

/// The module that makes `/dev/infiniband/rdma_cm`.
pub const RDMA_UCM: &str = "rdma_ucm";
/// The directories of modprobe.d(5). A file shadows those of its name in later directories.
const DIRECTORIES: [&str; 5] = [
    "/etc/modprobe.d",
    "/run/modprobe.d",
    "/usr/local/lib/modprobe.d",
    "/usr/lib/modprobe.d",
    "/lib/modprobe.d",
];
/// From this release on, the kernel loads rdma_ucm when librdmacm asks for its device over netlink:
/// ib_get_client_nl_info in drivers/infiniband/core/device.c.
const LOADS_ON_DEMAND: (u32, u32) = (5, 3);

#[derive(Clone, Debug, PartialEq)]
pub enum RdmaCm {
    Present,
    Missing {
        /// Whether the kernel is known to ask modprobe for the module at its first use.
        is_requested: bool,
        /// The lines of modprobe.d that make such a request fail.
        blocked_at: Vec<Location>,
    },
}

/// Looks among the misc devices, which also finds an rdma_ucm that is built into the kernel.
pub fn rdma_cm(roots: &Roots) -> Reading<RdmaCm> {
    let devices = attribute::lines(&roots.procfs.join("misc"))?;
    if devices.lines().any(|line| line.split_whitespace().nth(1) == Some("rdma_cm")) {
        return Ok(RdmaCm::Present);
    }
    let sysctl = |name| attribute::value(&roots.procfs.join("sys/kernel").join(name)).optional();
    let release = sysctl("osrelease")?.and_then(|text| {
        let mut numbers = text.split(['.', '-']).map(str::parse::<u32>);
        Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
    });
    let is_requested = release.is_some_and(|it| it >= LOADS_ON_DEMAND)
        && sysctl("modules_disabled")?.as_deref() != Some("1");
    let blocked_at = blocking_lines(&roots.rootfs, RDMA_UCM).map_err(Fault::required)?;
    Ok(RdmaCm::Missing { is_requested, blocked_at })
}

/// The lines that blacklist a module, or replace its loading by a command that does nothing. As in
/// kmod_config_parse of libkmod-config.c, only blanks and tabs separate words.
fn blocking_lines(root: &Root, module: &str) -> Reading<Vec<Location>> {
    let blocks = |line: &str| {
        let words = Vec::from_iter(line.split([' ', '\t']).filter(|word| !word.is_empty()));
        let does_nothing =
            |command: &str| matches!(command.rsplit('/').next(), Some("true" | "false" | ":"));
        match words[..] {
            ["blacklist", name, ..] => name.replace('-', "_") == module,
            ["install", name, command, ..] => {
                name.replace('-', "_") == module && does_nothing(command)
            }
            _ => false,
        }
    };
    let mut found = Vec::new();
    for file in root.drop_ins(&DIRECTORIES)? {
        let text = root.read(&file).optional()?.unwrap_or_default();
        let lines = join_continued(text.lines().enumerate(), "").filter(|(_, line)| blocks(line));
        found.extend(lines.map(|(index, _)| Location::new(&file, index)));
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::tree;

    #[test]
    fn only_a_line_that_keeps_this_module_out_blocks_it() {
        for (text, expected) in [
            ("# blacklist rdma_ucm\nblacklist rdma_ucm2\noptions rdma_ucm a=1\n", &[][..]),
            ("\n  blacklist\trdma-ucm # why", &[2]),
            ("blacklist \\\nrdma_ucm\ninstall rdma_ucm /bin/false\n", &[1, 3]),
            ("install rdma_ucm /sbin/modprobe --ignore-install rdma_ucm\n", &[]),
        ] {
            let shadowed = ("/lib/modprobe.d/a.conf", "blacklist rdma_ucm\n");
            let (_directory, root) = tree(&[("/etc/modprobe.d/a.conf", text), shadowed]);
            let found = blocking_lines(&root, RDMA_UCM).unwrap();
            assert_eq!(Vec::from_iter(found.iter().map(|it| it.line)), expected, "{text}");
        }
    }
}
