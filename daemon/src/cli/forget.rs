//! `rdma-health forget`: accepts that a device or a port is gone on purpose.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use rdma_health_probes::{FaultKind, Optional};

use crate::error::Failure;
use crate::node::facts::seen::Seen;
use crate::node::state::file;
use crate::node::state::seen::{FILE, SERVICE_DIRECTORIES};
use crate::text::printable;
use crate::text::stdout::print;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// As a finding names it, such as mlx5_1
    #[arg(value_name = "DEVICE", required_unless_present = "all")]
    devices: Vec<String>,
    /// Forget every device
    #[arg(long, conflicts_with = "devices")]
    all: bool,
    /// Where the daemon keeps seen.json; can be repeated
    #[arg(long = "directory", value_name = "DIRECTORY", default_values = SERVICE_DIRECTORIES)]
    directories: Vec<PathBuf>,
}

/// The daemon drops what has left its files, and remembers anew what is active.
pub fn run(args: &Args) -> Result<ExitCode, Failure> {
    let real = |directory: &PathBuf| directory.canonicalize().unwrap_or(directory.clone());
    // Each is locked once and in one order, so that no two calls wait for each other.
    let files: BTreeSet<PathBuf> = args.directories.iter().map(|it| real(it).join(FILE)).collect();
    let stored = files.iter().filter(|file| file.exists());
    let _locks: Vec<File> =
        stored.map(|it| file::lock(it).map_err(cannot_write(it))).collect::<Result<_, _>>()?;
    let mut records: Vec<(PathBuf, Seen)> = Vec::new();
    for file in files {
        match file::load(&file).optional() {
            Ok(seen) => records.extend(seen.map(|seen| (file, seen))),
            Err(fault) if args.all && fault.kind == FaultKind::Malformed => {
                records.push((file, Seen::new()))
            }
            Err(fault) => return Err(Failure::Other(fault.detail)),
        }
    }
    let mut known: Vec<String> =
        records.iter().flat_map(|(_, seen)| seen.keys().cloned()).collect();
    known.sort();
    known.dedup();
    if let Some(name) = args.devices.iter().find(|name| !known.contains(name)) {
        let known = if known.is_empty() { "none".into() } else { known.join(", ") };
        return Err(Failure::Usage(format!("{name:?} is not remembered; these are: {known}")));
    }
    if records.is_empty() {
        return Err(Failure::Usage(format!("there is no {FILE}; --directory can say where it is")));
    }
    for (file, mut seen) in records {
        seen.retain(|name, _| !args.all && !args.devices.contains(name));
        file::store(&file, &seen).map_err(cannot_write(&file))?;
    }
    let forgotten = if args.all { "every device".into() } else { args.devices.join(", ") };
    print(&format!(
        "Forgot {}. The daemon follows in its next cycle.\nIf a hook drained the node for that, resume it yourself.\n",
        printable(&forgotten)
    ))?;
    Ok(ExitCode::SUCCESS)
}

fn cannot_write(file: &Path) -> impl Fn(std::io::Error) -> Failure {
    move |error| {
        let hint = if error.kind() == std::io::ErrorKind::PermissionDenied {
            "; run this as root"
        } else {
            ""
        };
        Failure::Other(format!("{}: {error}{hint}", file.display()))
    }
}
