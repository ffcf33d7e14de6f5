//! Where rank 0 puts a run's result. No file may hold the job up, as one on a dead NFS server would.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use crate::preflight::results::Run;
use crate::preflight::view as present;
use crate::text::printable;
use crate::units::hostlist::{self, Hostlist};

/// How long a rank waits for a small write that nothing depends on.
const BRIEFLY: Duration = Duration::from_millis(700);

#[derive(Clone, Debug, Default, clap::Args)]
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

type Writer = fn(&Path, &Run) -> io::Result<()>;

impl Args {
    /// What can be made out of `preflight`'s words in a command line that was refused.
    pub fn salvage(words: &[OsString]) -> Self {
        let own = words.iter().take_while(|word| *word != "--");
        let own: Vec<_> = own.skip_while(|it| *it != "preflight").map(|it| it.as_bytes()).collect();
        let joined = own.iter().find_map(|word| word.strip_prefix(b"--bad-hosts="));
        let apart = own.windows(2).find(|it| it[0] == b"--bad-hosts" && !it[1].starts_with(b"-"));
        let file = joined.or(apart.map(|it| it[1])).map(OsStr::from_bytes);
        Self { bad_hosts: file.map(Into::into), ..Self::default() }
    }

    /// An earlier run's list must not pass for that of one that is refused or killed. A rank that
    /// never met rank 0 gives its `host`: a list that names it is this run's, for which it was late.
    pub fn clear_bad_hosts(&self, host: Option<&str>) {
        // /dev/stdout may lead to the job's log.
        let is_stream = |file: &PathBuf| {
            ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|it| file.starts_with(it))
        };
        let Some(file) = self.bad_hosts.clone().filter(|it| !is_stream(it)) else { return };
        let host = host.map(String::from);
        briefly(move || {
            let is_named = |host: String| {
                let list = std::fs::read_to_string(&file).unwrap_or_default();
                Hostlist::parse(list.trim()).is_ok_and(|list| list.iter().any(|it| it == host))
            };
            if file.is_file() && !host.is_some_and(is_named) {
                // A file that cannot be written is named when the run ends.
                let _ = std::fs::write(&file, "").or_else(|_| std::fs::remove_file(&file));
            }
        });
    }

    /// Gives whether all was written. What was not is said, and costs none of the rest.
    pub async fn write(&self, run: Run, is_stdout_free: bool, patience: Duration) -> bool {
        let (run, deadline) = (Arc::new(run), Instant::now() + patience);
        let files: [(_, Writer); 3] = [
            (&self.bad_hosts, write_bad_hosts),
            (&self.metrics, |file, run| replace(file, &present::metrics(run))),
            (&self.html, |file, run| std::fs::write(file, present::html(run))),
        ];
        let mut writes = Vec::new();
        for (file, writer) in files.into_iter().filter_map(|(file, it)| Some((file.clone()?, it))) {
            let (name, run) = (file.display().to_string(), run.clone());
            writes.push((name, true, spawn_blocking(move || writer(&file, &run))));
        }
        // Where the result is all that was asked for, a pager may take its time.
        let json = self.json;
        let printing = spawn_blocking(move || print(&run, json, is_stdout_free));
        writes.insert(0, ("the result".into(), !is_stdout_free, printing));
        let mut is_written = true;
        for (name, is_bounded, write) in writes {
            let ended =
                if is_bounded { timeout_at(deadline, write).await } else { Ok(write.await) };
            let why = match ended {
                Ok(Ok(Ok(()))) => continue,
                Ok(Ok(Err(error))) => error.to_string(),
                Ok(Err(panic)) => panic.to_string(),
                Err(_) => format!("it hung for {}", humantime::format_duration(patience)),
            };
            spawn_blocking(move || complain(&format!("cannot write {name}: {why}"))).await.ok();
            is_written = false;
        }
        is_written
    }
}

fn print(run: &Run, as_json: bool, is_stdout_free: bool) -> io::Result<()> {
    let stream: Box<dyn Write> =
        if is_stdout_free { Box::new(io::stdout()) } else { Box::new(io::stderr()) };
    let mut stream = BufWriter::new(stream);
    let printed = match as_json {
        true => present::json(run, &mut stream),
        false => stream.write_all(present::text(run).as_bytes()),
    };
    match printed.and_then(|()| stream.flush()) {
        // A reader that has seen enough, such as `head`, is no failure.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        printed => printed,
    }
}

fn write_bad_hosts(path: &Path, run: &Run) -> io::Result<()> {
    let (mut file, list) = (File::create(path)?, hostlist::fold(&run.bad_hosts));
    let list = if list.is_empty() { list } else { list + "\n" };
    // Half a list would name other hosts.
    file.write_all(list.as_bytes()).inspect_err(|_| drop(file.set_len(0)))
}

pub fn complain(message: &str) {
    let line = format!("rdma-health: {}\n", printable(message));
    briefly(move || drop(io::stderr().write_all(line.as_bytes())));
}

/// Work that has not ended by then goes on behind.
fn briefly(work: impl FnOnce() + Clone + Send + 'static) {
    let ((done, is_done), copy) = (mpsc::channel(), work.clone());
    let thread = std::thread::Builder::new().spawn(move || {
        copy();
        done.send(())
    });
    match thread {
        Ok(_) => drop(is_done.recv_timeout(BRIEFLY)),
        Err(_) => work(),
    }
}

/// The collector must never read half a file. It passes over names that do not end in `.prom`.
/// It runs as another user, so the file keeps its mode and group, and a new one is for all to read.
fn replace(file: &Path, text: &str) -> io::Result<()> {
    let earlier = file.symlink_metadata().ok();
    if earlier.as_ref().is_some_and(|it| !it.is_file()) {
        return std::fs::write(file, text);
    }
    let mut partial = file.as_os_str().to_owned();
    partial.push(format!(".{:08x}.partial", fastrand::u32(..)));
    let mut new = File::create_new(&partial)?;
    let keeps_group =
        |it: &std::fs::Metadata| std::os::unix::fs::fchown(&new, None, Some(it.gid())).is_ok();
    let mode = earlier.filter(keeps_group).map_or(0o644, |it| it.mode() & 0o777);
    // Some file systems have no modes.
    let _ = new.set_permissions(Permissions::from_mode(mode));
    let replaced = new.write_all(text.as_bytes()).and_then(|()| std::fs::rename(&partial, file));
    replaced.inspect_err(|_| drop(std::fs::remove_file(&partial)))
}
