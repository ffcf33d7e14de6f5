//! Where rank 0 puts a run's result.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use crate::model::hostlist;
use crate::model::preflight::Run;
use crate::model::text::printable;
use crate::present::preflight as present;

#[derive(Clone, Debug, clap::Args)]
#[group(id = "output")]
pub struct Args {
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Also write a page with a heat map of each rail
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write the hosts that failed as a hostlist, for --exclude
    #[arg(long, value_name = "FILE")]
    bad_hosts: Option<PathBuf>,
    /// Also write metrics, for node_exporter's textfile collector
    #[arg(long, value_name = "FILE")]
    metrics: Option<PathBuf>,
}

impl Args {
    /// An earlier run's list must not pass for that of one that is killed.
    pub fn clear_bad_hosts(&self) {
        let is_plain = |file: &&PathBuf| file.symlink_metadata().is_ok_and(|it| it.is_file());
        // A file that cannot be written is named when the run ends.
        let _ = self.bad_hosts.as_ref().filter(is_plain).map(|file| std::fs::write(file, ""));
    }

    /// What cannot be written is said, and costs neither the rest nor the run's status.
    pub fn write(&self, run: &Run, is_stdout_free: bool) {
        let said = |place: &Path, outcome: io::Result<()>| match outcome {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                complain(&format!("cannot write {}: {error}", place.display()));
            }
            _ => {}
        };
        if let Some(file) = &self.bad_hosts {
            let list = hostlist::fold(&run.bad_hosts);
            said(file, std::fs::write(file, if list.is_empty() { list } else { list + "\n" }));
        }
        if let Some(file) = &self.metrics {
            said(file, replace(file, &present::metrics(run)));
        }
        let stream: Box<dyn Write> =
            if is_stdout_free { Box::new(io::stdout()) } else { Box::new(io::stderr()) };
        let mut stream = BufWriter::new(stream);
        let printed = match self.json {
            true => present::json(run, &mut stream),
            false => stream.write_all(present::text(run).as_bytes()),
        };
        said("the result".as_ref(), printed.and_then(|()| stream.flush()));
        if let Some(file) = &self.html {
            said(file, std::fs::write(file, present::html(run)));
        }
    }
}

pub fn complain(message: &str) {
    let _ = io::stderr().write_all(format!("rdma-health: {}\n", printable(message)).as_bytes());
}

/// The collector must never read half a file. It passes over names that do not end in `.prom`.
fn replace(file: &Path, text: &str) -> io::Result<()> {
    if file.symlink_metadata().is_ok_and(|it| !it.is_file()) {
        return std::fs::write(file, text);
    }
    let mut partial = file.as_os_str().to_owned();
    partial.push(format!(".{}.partial", std::process::id()));
    let replaced = std::fs::write(&partial, text).and_then(|()| std::fs::rename(&partial, file));
    replaced.inspect_err(|_| drop(std::fs::remove_file(&partial)))
}
