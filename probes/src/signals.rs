//! The signal dispositions that we started with, which a command that replaces this process gets
//! back, and the signal that ends a child with its parent.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use libc::{SIG_DFL, SIG_IGN, SIGCHLD, SIGHUP, SIGINT, SIGPIPE, SIGTERM, c_int};
use rustix::process::{Signal, set_parent_process_death_signal};

/// The signals whose handling this program changes, and whether each was ignored at its start.
static IGNORED: [(c_int, AtomicBool); 5] = [
    (SIGHUP, AtomicBool::new(false)),
    (SIGINT, AtomicBool::new(false)),
    (SIGPIPE, AtomicBool::new(false)),
    (SIGTERM, AtomicBool::new(false)),
    (SIGCHLD, AtomicBool::new(false)),
];

/// Makes the loader record the ignored signals before Rust's runtime sets SIGPIPE to be ignored.
#[used]
#[unsafe(link_section = ".init_array")]
static RECORD: extern "C" fn() = record;

extern "C" fn record() {
    for (signal, is_ignored) in &IGNORED {
        // SAFETY: all zeros are a valid `sigaction`, and without a new action the call only fills
        // it in.
        let handler = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(*signal, std::ptr::null(), &mut action);
            action.sa_sigaction
        };
        is_ignored.store(handler == SIG_IGN, Ordering::Relaxed);
    }
}

pub fn was_ignored(signal: c_int) -> bool {
    IGNORED.iter().any(|(it, is_ignored)| *it == signal && is_ignored.load(Ordering::Relaxed))
}

fn set(signal: c_int, is_ignored: bool) {
    // SAFETY: neither disposition runs any code of ours.
    unsafe { libc::signal(signal, if is_ignored { SIG_IGN } else { SIG_DFL }) };
}

/// Children that are started from now on ignore it too.
pub fn ignore_sigterm() {
    set(SIGTERM, true);
}

/// Takes away a handler of SIGTERM, which would swallow a signal that comes just before [`exec`].
pub fn restore_sigterm() {
    set(SIGTERM, was_ignored(SIGTERM));
}

/// Stops ignoring SIGCHLD, since the kernel would otherwise discard our children's exit statuses.
pub fn keep_exit_statuses() {
    set(SIGCHLD, false);
}

/// Has the kernel kill the command's process when the thread that starts it ends, in whatever way.
pub fn kill_when_orphaned(command: &mut Command) {
    let ask = || Ok(set_parent_process_death_signal(Some(Signal::KILL))?);
    // SAFETY: the hook makes one system call, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(ask) };
}

/// Replaces this process with `command`. Returns only if that fails.
pub fn exec(command: &mut Command) -> io::Error {
    let restore = || {
        IGNORED.iter().for_each(|&(signal, _)| set(signal, was_ignored(signal)));
        Ok(())
    };
    // SAFETY: the hook only reads atomics and calls `signal`, and no fork precedes it.
    unsafe { command.pre_exec(restore) }.exec()
}
