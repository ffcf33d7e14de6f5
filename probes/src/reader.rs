//! The protocol of the reader service, which reads for the daemon what only root can.
//!
//! The service has no network access, and answers these few requests on a Unix socket. No request
//! names a file, and every answer is parsed facts, never a file's contents.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, BufRead, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::to_vec;

use crate::kernel_log::KernelLog;
use crate::shell::Variables;
use crate::{
    Fault, FaultKind, Optional, Reading, Root, Roots, devices, pam, pcie, processes, runtimes,
    slurm_conf, sshd, unit_files,
};

pub const SOCKET: &str = "/run/rdma-health-reader.sock";
const MAX_REQUEST_BYTES: u64 = 4096;
const MAX_ANSWER_BYTES: u64 = 16 << 20;
const TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Asks for [`sshd::Settings`]. The reader gets the listener's options from /proc by itself.
    Sshd { listener: Option<u32> },
    /// Asks for a list of [`crate::kernel_log::Refusal`].
    KernelLog,
    /// Asks for the [`Usage`] of each pid.
    Usage { pids: Vec<u32> },
    /// Asks whether a device manages an NVLink switch.
    ManagesSwitch { device: String },
    /// Asks for a service's [`pam::Session`].
    PamSession { service: String },
    /// Asks whether the bridge at this PCI address has ACS redirect on.
    Redirects { bridge: String },
    /// Asks for [`runtimes::Settings`]. The reader gets the daemon's options from /proc by itself.
    Runtime { program: runtimes::Program, pid: Option<u32> },
    /// Asks for the [`slurm_conf::SlurmConf`] of a slurmd in a privileged container.
    SlurmConf { slurmd: u32 },
    /// Asks which user started the program of each pid.
    Starters { pids: Vec<u32> },
    /// Asks for the variables of a launcher's unit that affect how its daemon starts.
    UnitVariables { unit: String },
}

/// Returns `own`, the result of the caller's own read, unless that read was denied: then the reader
/// service is asked. If the service cannot be reached, the result stays denied.
pub fn or_ask<T: DeserializeOwned>(
    own: Reading<T>,
    roots: &Roots,
    request: impl FnOnce() -> Request,
) -> Reading<T> {
    let denied = match own {
        Err(fault) if fault.kind == FaultKind::Denied && roots.rootfs.is_running() => fault,
        other => return other,
    };
    let exchange = || -> io::Result<Reading<T>> {
        let mut stream = UnixStream::connect(SOCKET)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.write_all(&to_vec(&request())?)?;
        stream.shutdown(Shutdown::Write)?;
        Ok(serde_json::from_reader(io::BufReader::new(stream.take(MAX_ANSWER_BYTES)))?)
    };
    exchange().unwrap_or_else(|error| {
        Err(FaultKind::Denied.because(format!("{denied}, and {SOCKET}: {error}")))
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub open_files: u64,
    pub mappings: u64,
}

/// Counts the open files and mappings of each of `pids` that still runs. Only root may count those
/// of another user's process.
pub fn usage(roots: &Roots, pids: &[u32]) -> Reading<BTreeMap<u32, Usage>> {
    let mut usage = BTreeMap::new();
    for &pid in pids {
        let directory = roots.procfs.join(pid.to_string());
        match count_usage(&directory).map_err(|error| Fault::io(directory.display(), &error)) {
            Ok(used) => drop(usage.insert(pid, used)),
            Err(fault) if fault.is_absent() => {}
            // /proc denies access to an exiting process, so ignore the fault once it is gone.
            Err(_) if processes::inspect(&roots.procfs, pid).optional()?.is_none() => {}
            Err(fault) => return Err(fault),
        }
    }
    Ok(usage)
}

fn count_usage(process: &Path) -> io::Result<Usage> {
    let mut maps = io::BufReader::with_capacity(64 << 10, fs::File::open(process.join("maps"))?);
    let mut mappings = 0;
    while maps.skip_until(b'\n')? > 0 {
        mappings += 1;
    }
    Ok(Usage { open_files: fs::read_dir(process.join("fd"))?.count() as u64, mappings })
}

/// Returns only `SLURM_CONF` and the variables that `ExecStart` uses, since others can hold
/// secrets. Only slurmd's and sshd's units are served, whose files some sites let only root read.
fn unit_variables(root: &Root, unit: &str) -> Reading<Variables> {
    if !["slurmd.service", "ssh.service", "sshd.service"].contains(&unit) {
        let why = format!("only root can read the variables of {unit}");
        return Err(FaultKind::Denied.because(why));
    }
    let service = unit_files::read(root, unit).map_err(Fault::required)?;
    let mut variables = service.environment?;
    let is_option = |name: &str| {
        let uses = [format!("${name}"), format!("${{{name}}}")];
        service.command.iter().any(|word| *word == uses[0] || word.contains(&uses[1]))
    };
    variables.retain(|name, _| name == "SLURM_CONF" || is_option(name));
    Ok(variables)
}

/// The server side of the protocol.
#[derive(Default)]
pub struct Reader {
    kernel_log: KernelLog,
}

impl Reader {
    pub fn answer(&mut self, roots: &Roots, mut stream: UnixStream) -> io::Result<()> {
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        let request = io::BufReader::new((&stream).take(MAX_REQUEST_BYTES));
        let Roots { rootfs, procfs, sysfs } = roots;
        let answer = match serde_json::from_reader(request)? {
            Request::Sshd { listener } => to_vec(&sshd_settings(roots, listener)),
            Request::PamSession { service } => to_vec(&pam::read_session(rootfs, &service)),
            Request::Redirects { bridge } => to_vec(&pcie::redirects(sysfs, &bridge)),
            Request::Runtime { program, pid } => {
                to_vec(&runtimes::read_by_pid(roots, program, pid))
            }
            Request::SlurmConf { slurmd } => to_vec(&slurm_conf::read_contained(procfs, slurmd)),
            Request::Starters { pids } => to_vec(&processes::starter::uids(procfs, &pids)),
            Request::UnitVariables { unit } => to_vec(&unit_variables(rootfs, &unit)),
            Request::KernelLog => to_vec(&self.kernel_log.refusals(roots)),
            Request::Usage { pids } => to_vec(&usage(roots, &pids)),
            Request::ManagesSwitch { device } => to_vec(&manages_switch(roots, &device)),
        };
        stream.write_all(&answer?)
    }
}

/// Takes options only from a process that really is the host's sshd listener.
fn sshd_settings(roots: &Roots, pid: Option<u32>) -> Reading<sshd::Settings> {
    let process = pid.map(|pid| processes::inspect(&roots.procfs, pid)).transpose();
    let process = process.map_err(Fault::required)?;
    let listener = process.filter(|it| it.uid == 0 && !it.contained && sshd::is_listener(it));
    sshd::read(&roots.rootfs, listener.as_ref())
}

/// Answers only for a listed device, so that the name cannot be a path to another file.
fn manages_switch(roots: &Roots, device: &str) -> Reading<bool> {
    if !devices::names(&roots.sysfs)?.iter().any(|name| name == device) {
        return Err(Fault::io(device, &io::ErrorKind::NotFound.into()));
    }
    devices::manages_switch(&roots.sysfs, device)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::tree;

    const UNIT: &str = "[Service]\nEnvironmentFile=/etc/default/a\nExecStart=/a $OPTIONS\n";

    fn ask(request: &Request) -> String {
        let (directory, rootfs) = tree(&[
            ("/etc/ssh/sshd_config", "HostKey secret\nUsePAM yes"),
            ("/etc/shadow", "secret"),
            ("/device/vpd", ""),
            ("/etc/default/a", "OPTIONS=-b\nSLURM_CONF=/a.conf\nSLURM_JWT=secret\n"),
            ("/lib/systemd/system/slurmd.service", UNIT),
            ("/lib/systemd/system/other.service", UNIT),
        ]);
        let roots = Roots { rootfs, procfs: "/proc".into(), sysfs: directory.path().into() };
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        ours.write_all(&to_vec(request).unwrap()).unwrap();
        ours.shutdown(Shutdown::Write).unwrap();
        Reader::default().answer(&roots, theirs).unwrap();
        io::read_to_string(ours).unwrap()
    }

    #[test]
    fn answers_are_parsed_facts_and_requests_name_no_path() {
        let sshd = ask(&Request::Sshd { listener: Some(std::process::id()) });
        assert!(sshd.contains(r#""use_pam":[true"#) && !sshd.contains("secret"), "{sshd}");
        let variables = ask(&Request::UnitVariables { unit: "slurmd.service".into() });
        assert_eq!(variables, r#"{"Ok":{"OPTIONS":"-b","SLURM_CONF":"/a.conf"}}"#);
        for request in [
            Request::UnitVariables { unit: "other.service".into() },
            Request::PamSession { service: "../shadow".into() },
            Request::ManagesSwitch { device: "../..".into() },
            Request::Redirects { bridge: "../../../..".into() },
            Request::SlurmConf { slurmd: std::process::id() },
        ] {
            assert!(ask(&request).starts_with(r#"{"Err""#), "{request:?}");
        }
    }
}
