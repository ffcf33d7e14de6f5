//! The kernel's notifications about links, addresses and RDMA devices, which any user may receive.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{self, RecvFlags, SocketFlags};

use super::message::{self, Address, Link};
use crate::netlink_wire::{messages, socket};

pub(super) const LINKS_AND_ADDRESSES: u32 = 0x111;
/// The kernel's uevent group. Group 2 has udev's copies, which come later and only if udev runs.
const KERNELS_UEVENTS: u32 = 1;
/// The socket's buffer must hold the events of many pods starting. `net.core.rmem_max` caps it.
const QUEUE_BYTES: usize = 1 << 20;
const ANNOUNCEMENT_BYTES: usize = 8192;

/// The kind of kernel notifications that one socket subscribes to.
pub enum Topic {
    Interfaces(ChangeFilter),
    Devices,
}

impl Topic {
    /// Opens a non-blocking socket that receives this topic's announcements.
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

    /// Receives one announcement, and returns whether a port may have changed. `watched` holds the
    /// indexes of the ports' interfaces. If nothing is queued, the error is `WouldBlock`.
    pub fn receive(&mut self, socket: impl AsFd, watched: &BTreeSet<u32>) -> io::Result<bool> {
        let mut buffer = [0; ANNOUNCEMENT_BYTES];
        let datagram = match net::recv(socket, &mut buffer, RecvFlags::TRUNC) {
            Ok((length, sent)) if length == sent => Some(&buffer[..length]),
            Ok(_) | Err(Errno::NOBUFS) => None,
            Err(errno) => return Err(errno.into()),
        };
        // A truncated or lost announcement may have concerned a port, so it counts as a change.
        Ok(match (self, datagram) {
            (Self::Devices, uevent) => uevent.is_none_or(message::is_of_rdma_device),
            (Self::Interfaces(filter), Some(datagram)) => filter.has_change(datagram, watched),
            (Self::Interfaces(filter), None) => {
                *filter = ChangeFilter::default();
                true
            }
        })
    }
}

/// Filters out announcements that concern other interfaces or repeat a known state. Every router
/// advertisement and every renewed lease announces its address again.
#[derive(Default)]
pub struct ChangeFilter {
    links: BTreeMap<u32, Link>,
    addresses: BTreeSet<Address>,
}

impl ChangeFilter {
    pub fn has_change(&mut self, datagram: &[u8], watched: &BTreeSet<u32>) -> bool {
        let each = |(kind, body)| match kind {
            message::NEW_LINK | message::DELETED_LINK => message::link(body)
                .is_some_and(|link| self.link(link, kind == message::NEW_LINK, watched)),
            message::NEW_ADDRESS | message::DELETED_ADDRESS => message::address(body)
                .is_some_and(|it| self.address(it, kind == message::NEW_ADDRESS, watched)),
            _ => false,
        };
        // `any` would stop early, but every message must update the remembered state.
        messages(datagram).map(each).filter(|&is_change| is_change).count() > 0
    }

    fn link(&mut self, link: Link, exists: bool, watched: &BTreeSet<u32>) -> bool {
        // Every IPoIB interface matters, because its carrier follows an InfiniBand port's state.
        let matters = link.is_infiniband
            || watched.contains(&link.index)
            || link.parent.is_some_and(|parent| watched.contains(&parent));
        if !exists {
            self.addresses.retain(|address| address.interface != link.index);
        }
        let before = self.links.remove(&link.index);
        let is_change = matters && !(exists && before.as_ref() == Some(&link));
        if matters && exists {
            self.links.insert(link.index, link);
        }
        is_change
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
