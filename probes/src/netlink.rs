//! Objects in use, over RDMA netlink, which needs no privilege. The numbers are those of `rdma/rdma_netlink.h`.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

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

const ERROR: u16 = 2;
const DONE: u16 = 3;
const HEADER_BYTES: usize = 16;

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
        match net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            Some(net::netlink::RDMA),
        ) {
            // The kernel makes no message of a dump larger than 32 KiB.
            Ok(socket) => Ok(Self { socket, buffer: vec![0; 32 << 10] }),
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

    /// As [`Self::is_exclusive`], with `None` for a fault.
    pub fn namespaces_exclusive(&mut self) -> Option<bool> {
        self.is_exclusive().ok()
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
        const REQUEST: u16 = 1;
        const DUMP: u16 = 0x300;
        let index = device.map(|index| {
            [&8_u16.to_ne_bytes()[..], &DEV_INDEX.to_ne_bytes(), &index.to_ne_bytes()].concat()
        });
        let body = index.unwrap_or_default();
        let length = (HEADER_BYTES + body.len()) as u32;
        let flags = if dump { REQUEST | DUMP } else { REQUEST };
        let request = [
            &length.to_ne_bytes()[..],
            &(NLDEV + command).to_ne_bytes(),
            &flags.to_ne_bytes(),
            &[0; 8],
            &body,
        ]
        .concat();
        net::send(&self.socket, &request, SendFlags::empty())?;
        loop {
            let (length, _) = rustix::io::retry_on_intr(|| {
                net::recv(&self.socket, &mut self.buffer[..], RecvFlags::empty())
            })?;
            for (kind, body) in messages(&self.buffer[..length]) {
                if kind == ERROR || kind == DONE {
                    return match body.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code)) {
                        0 => Ok(()),
                        code => Err(io::Error::from_raw_os_error(code.saturating_neg())),
                    };
                }
                each(body);
            }
            if !dump {
                return Ok(());
            }
        }
    }
}

/// The answer to a command that is newer than the kernel: core/netlink.c, rdma_nl_rcv_msg.
fn is_unknown_command(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::INVAL | Errno::OPNOTSUPP))
}

fn fault(error: io::Error) -> Fault {
    FaultKind::Unreadable.because(format!("RDMA netlink: {error}"))
}

/// Records that begin with their own length and are padded to four bytes. They end at one that is malformed.
fn records(
    mut rest: &[u8],
    header_bytes: usize,
    header: fn(&[u8]) -> (usize, u16),
) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let (length, kind) = header(rest.get(..header_bytes)?);
        let body = rest.get(header_bytes..length)?;
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((kind, body))
    })
}

/// The type and body of each message of a datagram.
pub fn messages(datagram: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    records(datagram, HEADER_BYTES, |h| {
        (u32::from_ne_bytes([h[0], h[1], h[2], h[3]]) as usize, u16::from_ne_bytes([h[4], h[5]]))
    })
}

fn attributes(body: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    // The top two bits of the type are flags.
    records(body, 4, |h| {
        (u16::from_ne_bytes([h[0], h[1]]).into(), u16::from_ne_bytes([h[2], h[3]]) & 0x3fff)
    })
}

fn find(body: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(body).find(|&(kind, _)| kind == wanted).map(|(_, value)| value)
}

fn text(body: &[u8], wanted: u16) -> Option<String> {
    Some(String::from_utf8_lossy(find(body, wanted)?.split(|&byte| byte == 0).next()?).into_owned())
}

pub fn summary(message: &[u8]) -> Option<(String, Summary)> {
    let count = |(_, entry)| {
        Some((
            text(entry, SUMMARY_NAME)?,
            u64::from_ne_bytes(*find(entry, SUMMARY_COUNT)?.first_chunk()?),
        ))
    };
    let index = u32::from_ne_bytes(*find(message, DEV_INDEX)?.first_chunk()?);
    Some((
        text(message, DEV_NAME)?,
        Summary { index, in_use: attributes(find(message, SUMMARY)?).filter_map(count).collect() },
    ))
}

/// The kernel's own objects have no owner, and one in a pid namespace that we cannot see has none or owner 0.
pub fn owners(message: &[u8], kind: Kind) -> impl Iterator<Item = u32> {
    let entries = attributes(find(message, kind.table).unwrap_or_default());
    entries.filter_map(|(_, entry)| Some(u32::from_ne_bytes(*find(entry, RES_PID)?.first_chunk()?)))
}

#[cfg(all(test, feature = "abi-check"))]
#[test]
fn numbers_agree_with_the_kernels_header() {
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
    let mut source = String::from("#include <linux/netlink.h>\n#include <rdma/rdma_netlink.h>\n");
    for (name, number) in numbers {
        source += &format!("_Static_assert({name} == {number}, \"{name}\");\n");
    }
    let (_directory, root) = crate::root::tree(&[("numbers.c", &source)]);
    let mut compiler = std::process::Command::new("cc");
    let output = compiler.arg("-fsyntax-only").arg(root.resolve("numbers.c")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
