//! What all netlink families share: requests, messages and attributes. See netlink(7).

use std::io;
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

pub const ERROR: u16 = 2;
pub const DONE: u16 = 3;
pub const HEADER_BYTES: usize = 16;
/// The size of the receive buffer. The kernel sends no larger datagram in a dump.
pub const DATAGRAM_BYTES: usize = 32 << 10;

const REQUEST: u16 = 1;
const DUMP: u16 = 0x300;
pub const DUMP_INTERRUPTED: u16 = 0x10;

/// Opens a netlink socket. The protocol `None` is rtnetlink.
pub fn socket(protocol: Option<Protocol>, flags: SocketFlags) -> rustix::io::Result<OwnedFd> {
    let flags = flags | SocketFlags::CLOEXEC;
    net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)
}

pub struct Request<'a> {
    pub kind: u16,
    pub dump: bool,
    pub body: &'a [u8],
}

#[derive(Clone, Copy, PartialEq)]
pub enum ReplyEnd {
    Whole,
    /// The kernel's table changed during the dump, so an entry may be missing.
    Inconsistent,
    /// The caller stopped reading. The rest of the reply is still queued in the socket.
    Abandoned,
}

impl Request<'_> {
    /// Sends the request, and passes each message of the reply to `each`.
    pub fn exchange(
        &self,
        socket: &OwnedFd,
        buffer: &mut [u8],
        mut each: impl FnMut(&[u8]) -> ControlFlow<()>,
    ) -> io::Result<ReplyEnd> {
        let length = (HEADER_BYTES + self.body.len()) as u32;
        let flags = if self.dump { REQUEST | DUMP } else { REQUEST };
        let header = [&length.to_ne_bytes()[..], &self.kind.to_ne_bytes(), &flags.to_ne_bytes()];
        let message = [&header.concat(), &[0; 8][..], self.body].concat();
        net::send(socket, &message, SendFlags::empty())?;
        let mut end = ReplyEnd::Whole;
        loop {
            let (length, _) =
                rustix::io::retry_on_intr(|| net::recv(socket, &mut *buffer, RecvFlags::empty()))?;
            for ((kind, flags), body) in flagged_messages(&buffer[..length]) {
                if flags & DUMP_INTERRUPTED != 0 {
                    end = ReplyEnd::Inconsistent;
                }
                if kind == ERROR || kind == DONE {
                    return match body.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code)) {
                        0 => Ok(end),
                        code => Err(io::Error::from_raw_os_error(code.saturating_neg())),
                    };
                }
                if each(body).is_break() {
                    return Ok(ReplyEnd::Abandoned);
                }
            }
            if !self.dump {
                return Ok(end);
            }
        }
    }
}

/// Splits records that begin with their length and are padded to 4 bytes, up to a malformed one.
pub fn records<T>(
    mut rest: &[u8],
    header_bytes: usize,
    header: fn(&[u8]) -> (usize, T),
) -> impl Iterator<Item = (T, &[u8])> {
    std::iter::from_fn(move || {
        let (length, kind) = header(rest.get(..header_bytes)?);
        let body = rest.get(header_bytes..length)?;
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((kind, body))
    })
}

fn flagged_messages(datagram: &[u8]) -> impl Iterator<Item = ((u16, u16), &[u8])> {
    records(datagram, HEADER_BYTES, |h| {
        let length = u32::from_ne_bytes([h[0], h[1], h[2], h[3]]) as usize;
        (length, (u16::from_ne_bytes([h[4], h[5]]), u16::from_ne_bytes([h[6], h[7]])))
    })
}

/// The type and body of each message of a datagram.
pub fn messages(datagram: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    flagged_messages(datagram).map(|((kind, _), body)| (kind, body))
}

pub fn attributes(body: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    // The top two bits of an attribute's type are flags, and are masked off.
    records(body, 4, |h| {
        (u16::from_ne_bytes([h[0], h[1]]).into(), u16::from_ne_bytes([h[2], h[3]]) & 0x3fff)
    })
}

pub fn find(body: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(body).find(|&(kind, _)| kind == wanted).map(|(_, value)| value)
}

pub fn number(body: &[u8], wanted: u16) -> Option<u32> {
    find(body, wanted)?.first_chunk().copied().map(u32::from_ne_bytes)
}

pub fn text(body: &[u8], wanted: u16) -> Option<String> {
    Some(String::from_utf8_lossy(find(body, wanted)?.split(|&byte| byte == 0).next()?).into_owned())
}

/// Has the C compiler check that each name from these headers has the given number.
#[cfg(all(test, feature = "abi-check"))]
pub fn assert_numbers<N: std::fmt::Display>(
    headers: &[&str],
    numbers: impl IntoIterator<Item = (N, u32)>,
) {
    let mut source: String = headers.iter().map(|it| format!("#include <{it}>\n")).collect();
    for (name, number) in numbers {
        source += &format!("_Static_assert({name} == {number}, \"{name}\");\n");
    }
    let (_directory, root) = crate::root::tree(&[("numbers.c", &source)]);
    // TARGET_CC names a cross compiler, as for the cc crate.
    let mut compiler =
        std::process::Command::new(std::env::var("TARGET_CC").unwrap_or("cc".into()));
    let output = compiler.arg("-fsyntax-only").arg(root.resolve("numbers.c")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
