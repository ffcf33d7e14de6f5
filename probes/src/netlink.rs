//! Objects in use, over RDMA netlink, which needs no privilege. The numbers are those of `rdma/rdma_netlink.h`.

use std::collections::BTreeMap;
use std::io;
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::SocketFlags;

pub use crate::netlink_wire::messages;
use crate::netlink_wire::{DATAGRAM_BYTES, Request, attributes, find, number, socket, text};
use crate::{Fault, FaultKind, Reading};

const NLDEV: u16 = 5 << 10;
const SYS_GET: u16 = 6;
const RES_GET: u16 = 9;

const DEV_INDEX: u16 = 1;
const DEV_NAME: u16 = 2;
const SUMMARY: u16 = 15;
const SUMMARY_NAME: u16 = 17;
const SUMMARY_COUNT: u16 = 18;
const RES_PID: u16 = 28;
const NETNS_MODE: u16 = 66;

/// Objects by kind: `pd`, `cq`, `qp`, `mr`, `ctx` and whatever else the kernel counts.
pub type Counts = BTreeMap<String, u64>;

/// A kind of object that can be listed with its owner.
#[derive(Clone, Copy, Debug)]
pub struct Kind {
    pub name: &'static str,
    command: u16,
    table: u16,
}

/// Few in number, and whoever uses a device has one. Contexts can be listed from Linux 5.14.
pub const FEW: [Kind; 2] =
    [Kind { name: "ctx", command: 22, table: 86 }, Kind { name: "pd", command: 14, table: 46 }];
pub const MANY: [Kind; 3] = [
    Kind { name: "cq", command: 12, table: 35 },
    Kind { name: "qp", command: 10, table: 19 },
    Kind { name: "mr", command: 13, table: 40 },
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Summary {
    pub index: u32,
    pub in_use: Counts,
}

pub struct Netlink {
    socket: OwnedFd,
    buffer: Vec<u8>,
}

impl Netlink {
    pub fn open() -> Reading<Self> {
        match socket(Some(rustix::net::netlink::RDMA), SocketFlags::empty()) {
            Ok(socket) => Ok(Self { socket, buffer: vec![0; DATAGRAM_BYTES] }),
            Err(Errno::PROTONOSUPPORT) => {
                Err(FaultKind::Absent.because("the kernel has no RDMA netlink"))
            }
            Err(errno) => Err(fault(errno.into())),
        }
    }

    /// Every device of our network namespace, by name. The kernel answers from its own lists and calls no driver.
    /// The counts are lower bounds: what mlx5 makes through DEVX is on none of those lists.
    pub fn summaries(&mut self) -> Reading<BTreeMap<String, Summary>> {
        let mut summaries = BTreeMap::new();
        self.request(RES_GET, true, None, |message| summaries.extend(summary(message)))
            .map_err(fault)?;
        Ok(summaries)
    }

    /// Whether a device is visible in one network namespace only. It never is before Linux 5.2.
    pub fn is_exclusive(&mut self) -> Reading<bool> {
        let mut exclusive = false;
        let each = |message: &[u8]| exclusive = find(message, NETNS_MODE) == Some(&[0]);
        match self.request(SYS_GET, false, None, each) {
            Err(error) if !is_unknown_command(&error) => Err(fault(error)),
            _ => Ok(exclusive),
        }
    }

    /// Objects of one kind by the thread that made them. The list streams past, so its length costs no memory.
    /// Unlike a summary this calls the driver: each QP is queried, which can mean a firmware command.
    /// Absent if the kernel cannot list that kind, or the device has gone.
    pub fn owners(&mut self, device_index: u32, kind: Kind) -> Reading<BTreeMap<u32, u64>> {
        let mut counts = BTreeMap::new();
        let listed = self.request(kind.command, true, Some(device_index), |message| {
            owners(message, kind).for_each(|thread| *counts.entry(thread).or_default() += 1);
        });
        match listed {
            Ok(()) => Ok(counts),
            Err(error) if is_unknown_command(&error) => {
                Err(FaultKind::Absent.because(format!("the kernel lists no {}", kind.name)))
            }
            Err(error) => Err(fault(error)),
        }
    }

    fn request(
        &mut self,
        command: u16,
        dump: bool,
        device: Option<u32>,
        mut each: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let index = device.map(|index| {
            [&8_u16.to_ne_bytes()[..], &DEV_INDEX.to_ne_bytes(), &index.to_ne_bytes()].concat()
        });
        let body = index.unwrap_or_default();
        let request = Request { kind: NLDEV + command, dump, body: &body };
        let each = |message: &[u8]| {
            each(message);
            ControlFlow::Continue(())
        };
        request.exchange(&self.socket, &mut self.buffer, each).map(drop)
    }
}

/// The answer to a command that is newer than the kernel: core/netlink.c, rdma_nl_rcv_msg.
fn is_unknown_command(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::INVAL | Errno::OPNOTSUPP))
}

fn fault(error: io::Error) -> Fault {
    FaultKind::Unreadable.because(format!("RDMA netlink: {error}"))
}

pub fn summary(message: &[u8]) -> Option<(String, Summary)> {
    let count = |(_, entry)| {
        let count = u64::from_ne_bytes(*find(entry, SUMMARY_COUNT)?.first_chunk()?);
        Some((text(entry, SUMMARY_NAME)?, count))
    };
    let in_use = attributes(find(message, SUMMARY)?).filter_map(count).collect();
    Some((text(message, DEV_NAME)?, Summary { index: number(message, DEV_INDEX)?, in_use }))
}

/// The kernel's own objects have no owner, and one in a pid namespace that we cannot see has none or owner 0.
pub fn owners(message: &[u8], kind: Kind) -> impl Iterator<Item = u32> {
    let entries = attributes(find(message, kind.table).unwrap_or_default());
    entries.filter_map(|(_, entry)| number(entry, RES_PID))
}

#[cfg(all(test, feature = "abi-check"))]
#[test]
fn numbers_agree_with_the_kernels_header() {
    use crate::netlink_wire::{DONE, ERROR, HEADER_BYTES};
    let mut numbers = Vec::from(
        [
            ("RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, 0)", NLDEV),
            ("RDMA_NLDEV_CMD_SYS_GET", SYS_GET),
            ("RDMA_NLDEV_CMD_RES_GET", RES_GET),
            ("RDMA_NLDEV_ATTR_DEV_INDEX", DEV_INDEX),
            ("RDMA_NLDEV_ATTR_DEV_NAME", DEV_NAME),
            ("RDMA_NLDEV_ATTR_RES_SUMMARY", SUMMARY),
            ("RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_NAME", SUMMARY_NAME),
            ("RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_CURR", SUMMARY_COUNT),
            ("RDMA_NLDEV_ATTR_RES_PID", RES_PID),
            ("RDMA_NLDEV_SYS_ATTR_NETNS_MODE", NETNS_MODE),
            ("NLMSG_ERROR", ERROR),
            ("NLMSG_DONE", DONE),
            ("sizeof(struct nlmsghdr)", HEADER_BYTES as u16),
        ]
        .map(|(name, number)| (name.to_owned(), number)),
    );
    for kind in FEW.into_iter().chain(MANY) {
        let name = kind.name.to_uppercase();
        numbers.push((format!("RDMA_NLDEV_CMD_RES_{name}_GET"), kind.command));
        numbers.push((format!("RDMA_NLDEV_ATTR_RES_{name}"), kind.table));
    }
    let numbers = numbers.into_iter().map(|(name, number)| (name, number.into()));
    crate::netlink_wire::assert_numbers(&["linux/netlink.h", "rdma/rdma_netlink.h"], numbers);
}
