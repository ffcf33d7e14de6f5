//! What the kernel announces of links, addresses and RDMA devices. Listening needs no privilege.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{self, RecvFlags, SocketFlags};

use super::message::{self, Address, Link};
use crate::netlink_wire::{messages, socket};

pub(super) const LINKS_AND_ADDRESSES: u32 = 0x111;
/// The other group has udev's copies, which come later and only where udev runs.
const KERNELS_UEVENTS: u32 = 1;
/// Room for a burst of pods. It takes memory only while it is full, and `net.core.rmem_max` caps it.
const QUEUE_BYTES: usize = 1 << 20;
const ANNOUNCEMENT_BYTES: usize = 8192;

/// One stream of announcements.
pub enum Topic {
    Interfaces(Sieve),
    Devices,
}

impl Topic {
    /// A datagram socket that never blocks.
    pub fn subscribe(&self) -> io::Result<OwnedFd> {
        let (protocol, groups) = match self {
            Self::Interfaces(_) => (None, LINKS_AND_ADDRESSES),
            Self::Devices => (Some(KOBJECT_UEVENT), KERNELS_UEVENTS),
        };
        let socket = socket(protocol, SocketFlags::NONBLOCK)?;
        net::sockopt::set_socket_recv_buffer_size(&socket, QUEUE_BYTES)?;
        net::bind(&socket, &SocketAddrNetlink::new(0, groups))?;
        Ok(socket)
    }

    /// Takes one announcement, and says whether it may have changed a port. `watched` are the
    /// indexes of the ports' interfaces. Without an announcement, the error is `WouldBlock`.
    pub fn receive(&mut self, socket: impl AsFd, watched: &BTreeSet<u32>) -> io::Result<bool> {
        let mut buffer = [0; ANNOUNCEMENT_BYTES];
        let datagram = match net::recv(socket, &mut buffer, RecvFlags::TRUNC) {
            Ok((length, sent)) if length == sent => Some(&buffer[..length]),
            Ok(_) | Err(Errno::NOBUFS) => None,
            Err(errno) => return Err(errno.into()),
        };
        // What was cut short or lost may have been anything.
        Ok(match (self, datagram) {
            (Self::Devices, uevent) => uevent.is_none_or(message::is_of_rdma_device),
            (Self::Interfaces(sieve), Some(datagram)) => sieve.has_news(datagram, watched),
            (Self::Interfaces(sieve), None) => {
                *sieve = Sieve::default();
                true
            }
        })
    }
}

/// Tells news from what concerns other interfaces, and from what was announced before: each router
/// advertisement and each renewed lease announces its address again.
#[derive(Default)]
pub struct Sieve {
    links: BTreeMap<u32, Link>,
    addresses: BTreeSet<Address>,
}

impl Sieve {
    pub fn has_news(&mut self, datagram: &[u8], watched: &BTreeSet<u32>) -> bool {
        let each = |(kind, body)| match kind {
            message::NEW_LINK | message::DELETED_LINK => message::link(body)
                .is_some_and(|link| self.link(link, kind == message::NEW_LINK, watched)),
            message::NEW_ADDRESS | message::DELETED_ADDRESS => message::address(body)
                .is_some_and(|it| self.address(it, kind == message::NEW_ADDRESS, watched)),
            _ => false,
        };
        // Every message is looked at, since each is remembered.
        messages(datagram).map(each).filter(|&is_news| is_news).count() > 0
    }

    fn link(&mut self, link: Link, exists: bool, watched: &BTreeSet<u32>) -> bool {
        // An InfiniBand port names no interface, but IPoIB's carrier follows it.
        let matters = link.is_infiniband
            || watched.contains(&link.index)
            || link.parent.is_some_and(|parent| watched.contains(&parent));
        if !exists {
            self.addresses.retain(|address| address.interface != link.index);
        }
        let before = self.links.remove(&link.index);
        let is_news = matters && !(exists && before.as_ref() == Some(&link));
        if matters && exists {
            self.links.insert(link.index, link);
        }
        is_news
    }

    fn address(&mut self, address: Address, exists: bool, watched: &BTreeSet<u32>) -> bool {
        let was_known = self.addresses.remove(&address);
        let matters = watched.contains(&address.interface);
        if matters && exists {
            self.addresses.insert(address);
        }
        matters && !(exists && was_known)
    }
}
