//! Counts the RDMA objects in use, over RDMA netlink, which needs no privilege. The constants are
//! those of `rdma/rdma_netlink.h`.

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

/// The object kinds that are cheap to list and that every verbs user holds. `ctx` needs Linux 5.14.
pub const CHEAP_KINDS: [Kind; 2] =
    [Kind { name: "ctx", command: 22, table: 86 }, Kind { name: "pd", command: 14, table: 46 }];
pub const COSTLY_KINDS: [Kind; 3] = [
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
        let socket = socket(Some(rustix::net::netlink::RDMA), SocketFlags::empty());
        let socket = socket.map_err(|errno| match errno {
            Errno::PROTONOSUPPORT => FaultKind::Absent.because("the kernel has no RDMA netlink"),
            errno => fault(errno.into()),
        })?;
        Ok(Self { socket, buffer: vec![0; DATAGRAM_BYTES] })
    }

    /// Counts the objects on every device in our network namespace, without a call to any driver.
    /// The counts are lower bounds, because the kernel does not track what mlx5 creates via DEVX.
    pub fn summaries(&mut self) -> Reading<BTreeMap<String, Summary>> {
        let mut summaries = BTreeMap::new();
        self.request(RES_GET, &[], |message| summaries.extend(summary(message))).map_err(fault)?;
        Ok(summaries)
    }

    /// Whether each device is visible in only one network namespace, a mode new in Linux 5.2.
    pub fn is_exclusive(&mut self) -> Reading<bool> {
        let mut exclusive = false;
        let each = |message: &[u8]| exclusive = find(message, NETNS_MODE) == Some(&[0]);
        match self.request(SYS_GET, &[], each) {
            Err(error) if !is_unknown_command(&error) => Err(fault(error)),
            _ => Ok(exclusive),
        }
    }

    /// Counts the objects of one kind by the thread that made them. Unlike a summary this calls the
    /// driver, and querying a QP can mean a firmware command. The result is absent if the kernel
    /// cannot list that kind, or if the device has gone.
    pub fn owners(&mut self, device_index: u32, kind: Kind) -> Reading<BTreeMap<u32, u64>> {
        let mut counts = BTreeMap::new();
        let header = [8, DEV_INDEX].map(u16::to_ne_bytes);
        let device = [header.as_flattened(), &device_index.to_ne_bytes()].concat();
        let listed = self.request(kind.command, &device, |message| {
            owners(message, kind).for_each(|thread| *counts.entry(thread).or_default() += 1);
        });
        listed.map(|()| counts).map_err(|error| match is_unknown_command(&error) {
            true => FaultKind::Absent.because(format!("the kernel lists no {}", kind.name)),
            false => fault(error),
        })
    }

    fn request(
        &mut self,
        command: u16,
        body: &[u8],
        mut each: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        // Every command that we send is a dump, except the one for the system's settings.
        let dump = command != SYS_GET;
        let request = Request { kind: NLDEV + command, dump, body };
        let each = |message: &[u8]| {
            each(message);
            ControlFlow::Continue(())
        };
        request.exchange(&self.socket, &mut self.buffer, each).map(drop)
    }
}

/// Whether the kernel is too old to know the command: rdma_nl_rcv_msg in core/netlink.c.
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

/// The thread that owns each object in a message. The kernel's own objects have no owner. An object
/// whose owner is in a pid namespace that we cannot see has no owner, or the owner 0.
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
    for kind in CHEAP_KINDS.into_iter().chain(COSTLY_KINDS) {
        let name = kind.name.to_uppercase();
        numbers.push((format!("RDMA_NLDEV_CMD_RES_{name}_GET"), kind.command));
        numbers.push((format!("RDMA_NLDEV_ATTR_RES_{name}"), kind.table));
    }
    let numbers = numbers.into_iter().map(|(name, number)| (name, number.into()));
    crate::netlink_wire::assert_numbers(&["linux/netlink.h", "rdma/rdma_netlink.h"], numbers);
}
