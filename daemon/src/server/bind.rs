//! Opens the listening sockets.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, UnixListener};

const BACKLOG: i32 = 4096;

/// A TCP address to listen on. An empty host means every IPv4 and IPv6 address.
#[derive(Clone, Debug, PartialEq)]
pub struct ListenAddress {
    host: String,
    port: u16,
}

impl Default for ListenAddress {
    fn default() -> Self {
        Self { host: String::new(), port: crate::http::DEFAULT_PORT }
    }
}

impl std::str::FromStr for ListenAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORMS: &str = "expected :PORT, HOST:PORT or [IPV6]:PORT";
        let (host, port) = text.rsplit_once(':').ok_or(FORMS)?;
        if host.contains(':') && !(host.starts_with('[') && host.ends_with(']')) {
            return Err(FORMS);
        }
        Ok(Self { host: host.into(), port: port.parse().map_err(|_| FORMS)? })
    }
}

impl std::fmt::Display for ListenAddress {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

pub fn tcp(address: &ListenAddress) -> io::Result<TcpListener> {
    if address.host.is_empty() {
        return match listen((Ipv6Addr::UNSPECIFIED, address.port).into()) {
            // Many clusters boot with ipv6.disable=1.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::AFNOSUPPORT) => {
                listen((Ipv4Addr::UNSPECIFIED, address.port).into())
            }
            bound => bound,
        };
    }
    let resolved = address.to_string().to_socket_addrs()?;
    listen(resolved.min_by_key(SocketAddr::is_ipv6).ok_or(ErrorKind::AddrNotAvailable)?)
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    // Accepted connections inherit TCP_NODELAY from the listener.
    socket.set_tcp_nodelay(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

/// Removes the socket's file when dropped.
pub struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Replaces a socket file that no process listens on. Any user may connect, because each request is
/// authorised by the user id that the kernel reports.
pub async fn unix(path: &Path) -> io::Result<(UnixListener, SocketFile)> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    if is_socket
        && let Err(error) = tokio::net::UnixStream::connect(path).await
        && error.kind() == ErrorKind::ConnectionRefused
    {
        fs::remove_file(path)?;
    }
    let bound = (UnixListener::bind(path)?, SocketFile(path.into()));
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(bound)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_has_a_port_and_brackets_around_ipv6() {
        for text in [":10791", "n004:1", "127.0.0.1:0", "[::1]:10791"] {
            assert_eq!(text.parse::<ListenAddress>().unwrap().to_string(), text);
        }
        for text in ["", "10791", "n004", "n004:", ":65536", "::1", "http://n004:1"] {
            assert!(text.parse::<ListenAddress>().is_err(), "{text}");
        }
    }

    #[tokio::test]
    async fn only_a_dead_socket_is_replaced() {
        let directory = tempfile::tempdir().unwrap();
        let [socket, file] = ["socket", "file"].map(|name| directory.path().join(name));
        drop(std::os::unix::net::UnixListener::bind(&socket).unwrap());
        let live = unix(&socket).await.unwrap();
        assert_eq!(unix(&socket).await.err().unwrap().kind(), ErrorKind::AddrInUse);
        assert!(socket.exists());
        drop(live);
        assert!(!socket.exists());

        fs::write(&file, "kept").unwrap();
        assert!(unix(&file).await.is_err());
        assert_eq!(fs::read_to_string(file).unwrap(), "kept");
    }
}
