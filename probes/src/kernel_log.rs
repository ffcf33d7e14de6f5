//! Finds in the kernel log the commands that a device's firmware refused for lack of resources.
//!
//! An empty log proves nothing on mlx5. That driver limits the rate of these messages, and logs
//! none for a context with DEVX, which libibverbs asks for by default.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;

use serde::{Deserialize, Serialize};

use crate::{Fault, Reading, Roots, host};

const PATH: &str = "/dev/kmsg";
/// Firmware refusals older than this are dropped, since the shortage may have passed.
pub const WINDOW_SECONDS: u64 = 30 * 60;
const MAX_KEPT: usize = 1024;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    /// A PCI address, a subfunction such as `mlx5_core.sf.2`, or an RDMA device's name.
    pub device: String,
    /// The refused firmware command, such as `CREATE_QP`.
    pub command: String,
    /// The firmware's reason, such as `limits exceeded`.
    pub status: String,
    /// The time of the latest such refusal, in seconds since boot.
    pub seconds: u64,
    pub count: u64,
}

/// Keeps the log open, so that each reading goes on from where the last one stopped.
#[derive(Default)]
pub struct KernelLog {
    file: Option<BufReader<File>>,
    recent: VecDeque<Refusal>,
}

impl KernelLog {
    /// The refusals of the last [`WINDOW_SECONDS`], one entry for each device, command and status.
    pub fn refusals(&mut self, roots: &Roots) -> Reading<Vec<Refusal>> {
        self.read_new_records(roots).map_err(|error| {
            *self = Self::default();
            Fault::io(PATH, &error)
        })?;
        let now = host::uptime_seconds(roots)? as u64;
        self.recent.retain(|refusal| refusal.seconds + WINDOW_SECONDS > now);
        let mut folded: Vec<Refusal> = Vec::new();
        for refusal in &self.recent {
            match folded.iter_mut().find(|seen| {
                (&seen.device, &seen.command, &seen.status)
                    == (&refusal.device, &refusal.command, &refusal.status)
            }) {
                Some(seen) => (seen.seconds, seen.count) = (refusal.seconds, seen.count + 1),
                None => folded.push(refusal.clone()),
            }
        }
        Ok(folded)
    }

    fn read_new_records(&mut self, roots: &Roots) -> std::io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            None => {
                let path = roots.rootfs.resolve(PATH);
                let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
                // Each read of /dev/kmsg gives one record, and fails if the buffer is too small.
                self.file.insert(BufReader::with_capacity(8192, file))
            }
        };
        let mut record = Vec::new();
        loop {
            record.clear();
            match file.read_until(b'\n', &mut record) {
                Ok(0) => return Ok(()),
                Ok(_) => self.recent.extend(parse(&String::from_utf8_lossy(&record))),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                // Unread records were overwritten. The next read gives the oldest that is left.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                Err(error) => return Err(error),
            }
            if self.recent.len() > MAX_KEPT {
                self.recent.pop_front();
            }
        }
    }
}

/// Parses one record of /dev/kmsg: `priority,sequence,microseconds,flags;message`.
pub fn parse(record: &str) -> Option<Refusal> {
    let (header, message) = record.split_once(';')?;
    let seconds = header.split(',').nth(2)?.parse::<u64>().ok()? / 1_000_000;
    let mut words = message.split(' ');
    let (driver, device) = (words.next()?, words.next()?.strip_suffix(':')?);
    let (command, status) = match driver {
        // `CREATE_QP(0x500) op_mod(0x0) failed, status limits exceeded(0x8), syndrome (0x1)`
        "mlx5_core" | "mlx5_core.sf" | "infiniband" => {
            let (before, after) = message.split_once(" failed, status ")?;
            let statuses = ["limits exceeded", "no resources"];
            let status = statuses.into_iter().find(|status| after.starts_with(status))?;
            (before.split_once(" op_mod(")?.0.rsplit([' ', ':']).next()?.split('(').next()?, status)
        }
        // `command 0x19 failed: fw status = 0x8`
        "mlx4_core" => (
            message.trim_end().strip_suffix(" failed: fw status = 0x8")?.split_once(": ")?.1,
            "limits exceeded",
        ),
        _ => return None,
    };
    (!device.is_empty() && !command.is_empty()).then(|| Refusal {
        device: device.into(),
        command: command.into(),
        status: status.into(),
        seconds,
        count: 1,
    })
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::root::tree;

    fn record(seconds: u64, status: &str) -> String {
        format!(
            "3,9,{seconds}000000,-;mlx5_core 0000:3b:00.0: mlx5_cmd_check:810:(pid 7): CREATE_QP(0x500) op_mod(0x0) failed, status {status}, syndrome (0x1)\n DEVICE=+pci:0000:3b:00.0\n"
        )
    }

    #[test]
    fn refusals_are_counted_once_and_age_out() {
        let log = record(100, "limits exceeded(0x8)") + &record(101, "bad parameter(0x3)");
        let (directory, rootfs) = tree(&[(PATH, &log), ("uptime", "200.5 1.0")]);
        let roots = Roots { rootfs, procfs: directory.path().into(), sysfs: "/none".into() };
        let mut log = KernelLog::default();
        let mut counts = || {
            log.refusals(&roots).unwrap().iter().map(|refusal| refusal.count).collect::<Vec<_>>()
        };
        assert_eq!((counts(), counts()), (vec![1], vec![1]));
        let mut file = File::options().append(true).open(roots.rootfs.resolve(PATH)).unwrap();
        file.write_all(record(1000, "limits exceeded(0x8)").as_bytes()).unwrap();
        assert_eq!(counts(), [2]);
        for (uptime, expected) in [("2000", vec![1]), ("2800", vec![])] {
            std::fs::write(directory.path().join("uptime"), uptime).unwrap();
            assert_eq!(counts(), expected);
        }
    }

    #[test]
    fn both_drivers_name_the_device_and_the_command() {
        let named = |record: &str| {
            parse(record).map(|refusal| format!("{} {}", refusal.device, refusal.command))
        };
        assert_eq!(named(&record(1, "no resources(0xf)")).unwrap(), "0000:3b:00.0 CREATE_QP");
        assert_eq!(
            named("3,1,5,-;mlx4_core 0000:82:00.0: command 0x19 failed: fw status = 0x8\n")
                .unwrap(),
            "0000:82:00.0 command 0x19"
        );
        let subfunction =
            record(1, "no resources(0xf)").replace(" 0000:3b:00.0", ".sf mlx5_core.sf.2");
        assert_eq!(named(&subfunction).unwrap(), "mlx5_core.sf.2 CREATE_QP");
    }

    #[test]
    fn a_record_without_a_device_or_a_command_is_no_refusal() {
        for missing in ["0000:3b:00.0", "CREATE_QP"] {
            assert_eq!(parse(&record(1, "no resources(0xf)").replace(missing, "")), None);
        }
    }
}
