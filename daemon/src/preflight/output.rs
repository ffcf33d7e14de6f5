//! Writes a run's result. Writes have deadlines, so that a dead NFS server cannot hold the job up.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use super::results::Run;
use super::view;
use crate::report::Status;
use crate::text::printable;
use crate::units::hostlist::{self, Hostlist};

/// How long a rank waits for a small write that nothing depends on.
const SMALL_WRITE_TIMEOUT: Duration = Duration::from_millis(700);

#[derive(Default)]
pub struct Outputs {
    pub json: bool,
    pub html: Option<PathBuf>,
    pub bad_hosts: Option<PathBuf>,
    pub good_hosts: Option<PathBuf>,
    pub metrics: Option<PathBuf>,
}

type Writer = fn(&Path, &Run) -> io::Result<()>;

impl Outputs {
    /// Empties the lists of hosts, so that an earlier run's is not taken for the result of a run
    /// that is refused or killed. A rank that joined too late passes its host as `late_host`: a
    /// list of bad hosts that names that host came from this run's rank 0, and is kept, as is a
    /// list of good hosts that does not.
    pub fn clear_host_lists(&self, late_host: Option<&str>) {
        // /dev/stdout may lead to the job's log, which must not be truncated.
        let is_stream = |file: &PathBuf| {
            ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|it| file.starts_with(it))
        };
        for (file, has_bad_hosts) in [(&self.bad_hosts, true), (&self.good_hosts, false)] {
            let Some(file) = file.clone().filter(|it| !is_stream(it)) else { continue };
            let late_host = late_host.map(String::from);
            write_in_thread(move || {
                let is_of_this_run = |host: String| {
                    let list = std::fs::read_to_string(&file).unwrap_or_default();
                    let list = Hostlist::parse(list.trim());
                    list.is_ok_and(|list| list.iter().any(|it| it == host) == has_bad_hosts)
                };
                if file.is_file() && !late_host.is_some_and(is_of_this_run) {
                    // A file that cannot be written is reported when the run ends.
                    let _ = std::fs::write(&file, "").or_else(|_| std::fs::remove_file(&file));
                }
            });
        }
    }

    /// Returns whether every output was written. One that fails is reported, and stops no other.
    pub(super) async fn write(&self, run: Run, to_stdout: bool, timeout: Duration) -> bool {
        let (run, deadline, json) = (Arc::new(run), Instant::now() + timeout, self.json);
        let files: [(_, Writer); 4] = [
            (&self.bad_hosts, |file, run| write_hosts(file, &run.bad_hosts)),
            (&self.good_hosts, |file, run| write_hosts(file, run.good_hosts())),
            (&self.metrics, |file, run| replace_atomically(file, &view::metrics(run))),
            (&self.html, |file, run| std::fs::write(file, view::html(run))),
        ];
        let mut writes = Vec::new();
        for (file, writer) in files.into_iter().filter_map(|(file, it)| Some((file.clone()?, it))) {
            let (name, run) = (file.display().to_string(), run.clone());
            writes.push((name, true, spawn_blocking(move || writer(&file, &run))));
        }
        // Standard output has no deadline: no command is waiting, and a pager may be reading it.
        let printing = spawn_blocking(move || print(&run, json, to_stdout));
        writes.insert(0, ("the result".into(), !to_stdout, printing));
        let mut is_written = true;
        for (name, is_timed, write) in writes {
            let ended = if is_timed { timeout_at(deadline, write).await } else { Ok(write.await) };
            let why = match ended {
                Ok(Ok(Ok(()))) => continue,
                Ok(Ok(Err(error))) => error.to_string(),
                Ok(Err(panic)) => panic.to_string(),
                Err(_) => format!("it hung for {}", humantime::format_duration(timeout)),
            };
            spawn_blocking(move || print_error(&format!("cannot write {name}: {why}"))).await.ok();
            is_written = false;
        }
        is_written
    }
}

fn print(run: &Run, as_json: bool, to_stdout: bool) -> io::Result<()> {
    let stream: &mut dyn Write = if to_stdout { &mut io::stdout() } else { &mut io::stderr() };
    let printed = match as_json {
        true => view::json(run, &mut *stream),
        false if !to_stdout && run.status == Status::Ok => {
            stream.write_all(view::one_line(run).as_bytes())
        }
        false => stream.write_all(view::text(run).as_bytes()),
    };
    match printed.and_then(|()| stream.flush()) {
        // A reader that has seen enough, such as `head`, is no failure.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        printed => printed,
    }
}

fn write_hosts<'a>(path: &Path, hosts: impl IntoIterator<Item = &'a String>) -> io::Result<()> {
    let (mut file, list) = (File::create(path)?, hostlist::fold(hosts));
    let list = if list.is_empty() { list } else { list + "\n" };
    // A list that was written only in part could name other hosts, so it is emptied.
    file.write_all(list.as_bytes()).inspect_err(|_| drop(file.set_len(0)))
}

pub fn print_error(message: &str) {
    print_note(&format!("rdma-health: {message}"));
}

/// Prints a line to standard error.
pub fn print_note(note: &str) {
    let line = format!("{}\n", printable(note));
    write_in_thread(move || drop(io::stderr().write_all(line.as_bytes())));
}

/// Waits for `write` for [`SMALL_WRITE_TIMEOUT`] at most, and then leaves it running in its thread.
fn write_in_thread(write: impl FnOnce() + Clone + Send + 'static) {
    let ((done, is_done), copy) = (mpsc::channel(), write.clone());
    let thread = std::thread::Builder::new().spawn(move || {
        copy();
        done.send(())
    });
    match thread {
        Ok(_) => drop(is_done.recv_timeout(SMALL_WRITE_TIMEOUT)),
        Err(_) => write(),
    }
}

/// node_exporter must never read half a file, and ignores names that do not end in `.prom`. It runs
/// as another user, so the file keeps its mode and group, and a new file is readable by all.
fn replace_atomically(file: &Path, text: &str) -> io::Result<()> {
    let earlier = file.symlink_metadata().ok();
    if earlier.as_ref().is_some_and(|it| !it.is_file()) {
        return std::fs::write(file, text);
    }
    let mut partial = file.as_os_str().to_owned();
    partial.push(format!(".{:08x}.partial", fastrand::u32(..)));
    let mut new = File::create_new(&partial)?;
    let kept = earlier.filter(|it| std::os::unix::fs::fchown(&new, None, Some(it.gid())).is_ok());
    // The error is ignored, because some file systems have no modes.
    let _ = new.set_permissions(Permissions::from_mode(kept.map_or(0o644, |it| it.mode() & 0o777)));
    let replaced = new.write_all(text.as_bytes()).and_then(|()| std::fs::rename(&partial, file));
    replaced.inspect_err(|_| drop(std::fs::remove_file(&partial)))
}
