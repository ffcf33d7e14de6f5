//! A made-up host in a temporary folder, which the real binary reads through `--path.*`.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

/// A fake host. It has no launcher and no device until a test adds them.
pub struct Host(TempDir);

impl Host {
    pub fn new() -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        host.write("config.toml", "");
        for root in ["root/proc", "root/sys/class"] {
            fs::create_dir_all(host.path(root)).unwrap();
        }
        host
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: &str) {
        let (path, partial) = (self.path(name), self.path("partial"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&partial, content).unwrap();
        fs::rename(partial, path).unwrap();
    }

    /// Writes a file at the absolute `path` within the fake host's root.
    pub fn file(&self, path: &str, content: &str) {
        self.write(&format!("root{path}"), content);
    }

    pub fn link(&self, path: &str, target: &str) {
        let path = self.path(&format!("root{path}"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(target, path).unwrap();
    }

    /// Adds a root process. `memlock` is one value for both limits, or `"SOFT HARD"`.
    pub fn process(&self, pid: u32, name: &str, memlock: &str) {
        let write = |file: &str, text: &str| self.file(&format!("/proc/{pid}/{file}"), text);
        let both =
            if memlock.contains(' ') { memlock.into() } else { format!("{memlock} {memlock}") };
        write("status", &format!("State:\tS\nTgid:\t{pid}\nPPid:\t1\nUid:\t0\t0\t0\t0\n"));
        write(
            "limits",
            &format!("Max locked memory {both} bytes\nMax open files 1024 524288 files\n"),
        );
        write("comm", name);
    }

    /// A daemon that its unit started. `settings` go into the unit's `[Service]`.
    pub fn service(&self, pid: u32, name: &str, memlock: &str, unit: &str, settings: &str) {
        self.process(pid, name, memlock);
        self.file(&format!("/proc/{pid}/cgroup"), &format!("0::/system.slice/{unit}\n"));
        self.file(&format!("/lib/systemd/system/{unit}"), &format!("[Service]\n{settings}\n"));
    }

    /// An InfiniBand card with one port. Returns its PCI folder.
    pub fn device(&self, name: &str, address: &str, state: &str) -> String {
        let (pci, class) =
            (format!("/sys/devices/{address}"), format!("/sys/class/infiniband/{name}"));
        self.file(&format!("{pci}/vendor"), "0x15b3\n");
        self.file(&format!("{pci}/vpd"), "ConnectX");
        self.link(&format!("{pci}/driver"), &format!("../../bus/pci/drivers/{}_core", &name[..4]));
        self.link(&format!("{class}/device"), &format!("../../../devices/{address}"));
        for (file, text) in [
            ("hca_type", "MT4129"),
            ("fw_ver", "28.39.1002"),
            ("ports/1/state", state),
            ("ports/1/link_layer", "InfiniBand"),
            ("ports/1/rate", "400 Gb/sec (4X NDR)"),
        ] {
            self.file(&format!("{class}/{file}"), &format!("{text}\n"));
        }
        pci
    }

    pub fn program(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rdma-health"));
        command.current_dir(self.path("")).env_clear().args(arguments);
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Output {
        self.program(arguments).output().unwrap()
    }

    pub fn check_command(&self, options: &[&str]) -> Command {
        let paths = ["--path.rootfs=root", "--path.procfs=root/proc", "--path.sysfs=root/sys"];
        self.program(&[&["check", "--config=config.toml"], &paths[..], options].concat())
    }

    pub fn check(&self, options: &[&str]) -> Output {
        self.check_command(options).output().unwrap()
    }

    pub fn report(&self, options: &[&str]) -> Value {
        let output = self.check(&[options, &["--json"]].concat());
        let report: Value = serde_json::from_slice(&output.stdout)
            .unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)));
        let status = ["ok", "warn", "fail", "unknown"][output.status.code().unwrap() as usize];
        assert_eq!(report["status"], status, "the exit status");
        report
    }
}
