//! What Slurm says about a rank that has ended, or that it could not start.

use super::deaths::{EXITED, HOST_FULL, KILLED, death, said};
use super::start_up::NOT_LAUNCHED;
use crate::explain::messages::Cause::{Application, Link, Undetermined};
use crate::explain::messages::Stack::Launcher;
use crate::explain::messages::{Death, Meaning, Message, Role, means};
use crate::explain::search::after;

const NODE_FAILED: Meaning = means(
    &[Application, Link, Undetermined],
    "Slurm lost contact with that node, so its ranks are gone. It crashed, or lost its network.",
)
.with_role(Role::Death(Death::Crash))
.next("Read that node's console, and the log of its last boot.")
.check("journalctl -k -b -1");
const CANCELLED: Meaning = death(
    Death::Exit,
    "The scheduler ended the job before any rank reported an error.",
    "The line gives the reason. If the job hung until its time limit, run it with NCCL_DEBUG=INFO.",
);

#[rustfmt::skip]
pub const ALL: &[Message] = &[
    said(Launcher, "oom_kill event", HOST_FULL),
    said(Launcher, "oom-kill event", HOST_FULL),
    said(Launcher, ": Out Of Memory", HOST_FULL).with("srun"),
    said(Launcher, "Exceeded job memory limit", HOST_FULL),
    said(Launcher, "exceeded memory limit", HOST_FULL).with("being killed"),
    said(Launcher, "Exited with exit code 137", KILLED),
    said(Launcher, "Node failure on ", NODE_FAILED),
    said(Launcher, "Exited with exit code ", EXITED).with("srun"),
    said(Launcher, "error: execve(): ", NOT_LAUNCHED),
    said(Launcher, "error: Task launch for ", NOT_LAUNCHED),
    said(Launcher, " CANCELLED AT ", CANCELLED),
];

/// The host in `srun: error: n004: task 3: `, `slurmstepd-n004: ` or `Node failure on n004`.
pub fn host(text: &str) -> Option<&str> {
    let between = |start, end| Some(after(text, start)?.split_once(end)?.0);
    between("srun: error: ", ": task")
        .or_else(|| between("slurmstepd-", ": "))
        .or_else(|| between(" failed on node ", ": "))
        .or_else(|| after(text, "Node failure on "))
}
