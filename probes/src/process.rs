//! This process's own limits and privileges.

use std::io;
use std::net::{IpAddr, Ipv4Addr, TcpStream};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use nix::unistd::{Gid, Uid, setgid, setgroups, setuid};
use rustix::process::{self, DumpableBehavior, Rlimit, Signal};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::limit::{Bounds, Limit, Limits, Resource};
use crate::users::User;

const fn rlimit(resource: Resource) -> process::Resource {
    match resource {
        Resource::Memlock => process::Resource::Memlock,
        Resource::Nofile => process::Resource::Nofile,
        Resource::Stack => process::Resource::Stack,
        Resource::As => process::Resource::As,
        Resource::Nproc => process::Resource::Nproc,
    }
}

fn bounds(resource: Resource) -> [Limit; 2] {
    let Rlimit { current, maximum } = process::getrlimit(rlimit(resource));
    [current, maximum].map(|raw| raw.map_or(Limit::Unlimited, Limit::from_raw))
}

pub fn own_limits() -> Limits {
    Limits::from_fn(|resource| {
        let [soft, hard] = bounds(resource);
        Bounds::new(soft, hard)
    })
}

pub(crate) fn own_hard_limit(resource: Resource) -> Limit {
    bounds(resource)[1]
}

/// Raising the soft limit above the hard limit needs CAP_SYS_RESOURCE.
pub(crate) fn set_soft_limit(resource: Resource, soft: Limit) -> io::Result<()> {
    let hard = own_hard_limit(resource).max(soft);
    let limits = Rlimit { current: soft.finite(), maximum: hard.finite() };
    Ok(process::setrlimit(rlimit(resource), limits)?)
}

/// If running as root, becomes `user` or nobody. Then drops every capability, since CAP_IPC_LOCK
/// would bypass the memlock limit that the trial tests, and calls [`become_helper`].
pub(crate) fn drop_privileges(user: Option<&User>) -> io::Result<()> {
    const NOBODY: u32 = 65534;
    if Uid::effective().is_root() || Uid::current().is_root() {
        let user = user.filter(|user| user.uid != 0);
        let groups =
            user.iter().flat_map(|user| &user.groups).map(|group| Gid::from_raw(group.gid));
        setgroups(&groups.collect::<Vec<_>>())?;
        setgid(Gid::from_raw(user.map_or(NOBODY, |user| user.gid)))?;
        setuid(Uid::from_raw(user.map_or(NOBODY, |user| user.uid)))?;
    }
    // A sandbox may forbid capset to a process that has nothing to drop.
    if !thread::capabilities(None)?.permitted.is_empty() {
        let none = CapabilitySet::empty();
        let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
        thread::set_capabilities(None, sets)?;
    }
    thread::set_no_new_privs(true)?;
    become_helper()
}

/// Makes this process die with its parent, and keeps it from dumping core.
pub(crate) fn become_helper() -> io::Result<()> {
    thread::set_name(c"rdma-health")?;
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// The peer address of an inherited socket, or loopback for a Unix socket. No data is transferred.
pub fn inherited_peer(descriptor: RawFd) -> io::Result<IpAddr> {
    // SAFETY: the call takes only integers, and fails for a descriptor that is not open.
    let copy = unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0) };
    if copy < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    let socket = unsafe { OwnedFd::from_raw_fd(copy) };
    if rustix::net::getsockname(&socket)?.address_family() == rustix::net::AddressFamily::UNIX {
        return Ok(Ipv4Addr::LOCALHOST.into());
    }
    Ok(TcpStream::from(socket).peer_addr()?.ip().to_canonical())
}

/// Saves memory: glibc would give each thread its own heap, but our threads rarely run at once.
pub fn use_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes two integers and locks the allocator while it sets the option.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

#[test]
fn only_a_socket_has_a_peer() {
    use std::os::fd::AsRawFd;

    let peer = |descriptor| inherited_peer(descriptor).ok().map(|it| it.to_string());
    let listener = std::net::TcpListener::bind("127.0.0.2:0").unwrap();
    let tcp = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (unix, pipe) = (std::os::unix::net::UnixStream::pair().unwrap(), io::pipe().unwrap());
    assert_eq!(peer(tcp.as_raw_fd()).unwrap(), "127.0.0.2");
    assert_eq!(peer(unix.0.as_raw_fd()).unwrap(), "127.0.0.1");
    assert_eq!((peer(pipe.0.as_raw_fd()), peer(-1)), (None, None));
}
