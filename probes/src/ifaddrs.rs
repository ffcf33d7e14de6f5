//! What a library sees when it chooses an interface for its sockets.

use std::ffi::CStr;
use std::io;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;

use crate::{Fault, Reading, Roots, attribute};

#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    /// The interface's name, or an IPv4 address's own label, such as `eth0:1`.
    pub interface: String,
    pub ip: IpAddr,
    /// The interface's index for a link-local IPv6 address, and 0 for any other.
    pub scope_id: u32,
    pub prefix_length: u8,
    /// Whether the interface is up and has a carrier.
    pub is_running: bool,
}

/// The addresses in this process's network namespace. NCCL and Gloo take the first that suits them
/// in the order of getifaddrs(3), so this makes the same call.
pub fn addresses() -> Reading<Vec<Address>> {
    let mut first = std::ptr::null_mut();
    // SAFETY: `first` is a valid place for the pointer to the list.
    if unsafe { libc::getifaddrs(&mut first) } != 0 {
        return Err(Fault::io("getifaddrs", &io::Error::last_os_error()).required());
    }
    let (mut all, mut next) = (Vec::new(), first);
    // SAFETY: each link is null or points to an entry, and the list is not freed yet.
    while let Some(entry) = unsafe { next.as_ref() } {
        next = entry.ifa_next;
        // SAFETY: getifaddrs leaves each of these null or pointing to a whole socket address.
        let [address, mask] = [entry.ifa_addr, entry.ifa_netmask].map(|it| unsafe { ip_of(it) });
        let Some((ip, scope_id)) = address else { continue };
        all.push(Address {
            // SAFETY: an entry's name is a C string.
            interface: unsafe { CStr::from_ptr(entry.ifa_name) }.to_string_lossy().into(),
            ip,
            scope_id,
            prefix_length: match mask.map_or(ip, |(mask, _)| mask) {
                IpAddr::V4(mask) => mask.to_bits().leading_ones() as u8,
                IpAddr::V6(mask) => mask.to_bits().leading_ones() as u8,
            },
            is_running: entry.ifa_flags & libc::IFF_RUNNING as u32 != 0,
        });
    }
    // SAFETY: the list came from getifaddrs, and all that is kept of it has been copied.
    unsafe { libc::freeifaddrs(first) };
    Ok(all)
}

/// The IP address and scope id in a socket address.
///
/// # Safety
///
/// `address` must be null, or point to a socket address that is as long as its family requires.
unsafe fn ip_of(address: *const libc::sockaddr) -> Option<(IpAddr, u32)> {
    // SAFETY: the caller vouches for the pointer, and the family says which type is behind it.
    unsafe {
        match i32::from(address.as_ref()?.sa_family) {
            libc::AF_INET => {
                let address = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some((address.sin_addr.s_addr.to_ne_bytes().into(), 0))
            }
            libc::AF_INET6 => {
                let address = address.cast::<libc::sockaddr_in6>().read_unaligned();
                Some((address.sin6_addr.s6_addr.into(), address.sin6_scope_id))
            }
            _ => None,
        }
    }
}

/// A number that tells this process's network namespace from the others on its host.
pub fn namespace(roots: &Roots) -> Reading<u64> {
    let file = roots.procfs.join("self/ns/net");
    Ok(file.metadata().map_err(|error| Fault::io(file.display(), &error))?.ino())
}

/// The first and last port that the kernel gives to a listener that asks for any port.
pub fn ephemeral_ports(roots: &Roots) -> Reading<[u16; 2]> {
    let file = roots.procfs.join("sys/net/ipv4/ip_local_port_range");
    let text = attribute::value(&file)?;
    let ports: Vec<u16> = text.split_whitespace().map_while(|it| it.parse().ok()).collect();
    ports.try_into().map_err(|_| Fault::malformed(file.display(), "not two ports"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loopback_interface_is_listed_with_its_network() {
        let (interface, ip) = ("lo".into(), [127, 0, 0, 1].into());
        let lo = Address { interface, ip, scope_id: 0, prefix_length: 8, is_running: true };
        assert!(addresses().unwrap().contains(&lo));
    }
}
