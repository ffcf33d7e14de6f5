//! Starts the daemon in a folder of its own, and speaks HTTP to it.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

pub use crate::host::Host;

/// A generous timeout, which only a failing test reaches.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

impl Host {
    pub fn command(&self, address: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rdma-health"));
        command.current_dir(self.path("")).env_clear().args([
            "serve",
            "--config=config.toml",
            "--path.rootfs=root",
            "--path.procfs=root/proc",
            "--path.sysfs=root/sys",
            "--web.socket=http.sock",
            "--web.listen-address",
            address,
        ]);
        if self.path("web.yml").exists() {
            command.arg("--web.config.file").arg(self.path("web.yml"));
        }
        command
    }

    pub fn serve(self) -> Daemon {
        let command = self.command("127.0.0.1:0");
        self.serve_by(command)
    }

    pub fn serve_by(self, mut command: Command) -> Daemon {
        let process = command.stderr(fs::File::create(self.path("log")).unwrap()).spawn().unwrap();
        let mut daemon = Daemon { host: self, process, address: ([127, 0, 0, 1], 0).into() };
        let port = eventually("the daemon to listen", || {
            assert_eq!(daemon.process.try_wait().unwrap(), None, "{}", daemon.log());
            let log = daemon.log();
            let (address, _) = log.split_once("://")?.1.split_once('\n')?;
            address.rsplit_once(':')?.1.parse().ok()
        });
        daemon.address.set_port(port);
        eventually("the first report", || (daemon.local("/healthz").status == 200).then_some(()));
        daemon
    }
}

pub struct Daemon {
    pub host: Host,
    pub process: Child,
    pub address: SocketAddr,
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Daemon {
    pub fn log(&self) -> String {
        fs::read_to_string(self.host.path("log")).unwrap()
    }

    pub fn tcp(&self) -> TcpStream {
        let stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream
    }

    pub fn socket(&self) -> UnixStream {
        let stream = UnixStream::connect(self.host.path("http.sock")).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream
    }

    pub fn remote(&self, path: &str) -> Reply {
        get(self.tcp(), path, "").unwrap()
    }

    pub fn local(&self, path: &str) -> Reply {
        get(self.socket(), path, "").unwrap()
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    head: String,
    pub body: String,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

/// Each of `headers` ends in CRLF.
pub fn get(stream: impl Read + Write, path: &str, headers: &str) -> io::Result<Reply> {
    exchange(
        stream,
        &format!("GET {path} HTTP/1.1\r\nHost: n\r\nConnection: close\r\n{headers}\r\n"),
    )
}

pub fn exchange(mut stream: impl Read + Write, request: &str) -> io::Result<Reply> {
    // A refusal may arrive, and the connection end, before the request is all sent.
    let sent = stream.write_all(request.as_bytes());
    let mut received = Vec::new();
    let read = stream.read_to_end(&mut received);
    let received = String::from_utf8_lossy(&received);
    let Some((head, body)) = received.split_once("\r\n\r\n") else {
        return Err(sent.and(read).err().unwrap_or(io::ErrorKind::UnexpectedEof.into()));
    };
    Ok(Reply { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() })
}
