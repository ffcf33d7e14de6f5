//! srun. The variables are those of `env_array_for_step` and `setup_env` in Slurm's env.c.

use itertools::Itertools;

use super::{Identity, Launcher, MAX_RANKS, Position, Process, address};
use crate::units::hostlist::Hostlist;

const NODES: &str = "SLURM_STEP_NODELIST";
const TASKS_PER_NODE: &str = "SLURM_STEP_TASKS_PER_NODE";
/// `SLURM_MAX_NORMAL_STEP_ID`. A batch script and salloc's interactive step have ids above it,
/// which some versions print as negative.
const LAST_STEP: u32 = 0xffff_fff0;

pub(super) fn detect(process: &Process) -> Option<Launcher> {
    is_in_step(process).then(|| {
        // Under `srun --preserve-env`, SLURM_NTASKS is the job's and not the step's.
        let names = ["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"];
        let ranks = process.count(names.into_iter().find(|it| process.has(it)).unwrap_or(names[0]));
        let launcher = Launcher::new(rank(process), ranks, identity(process), leader_hosts);
        Launcher { is_under_slurm: true, expected_hosts, ..launcher }
    })
}

pub fn is_in_step(process: &Process) -> bool {
    let is_step = |id: &str| id.parse().is_ok_and(|id: u32| id <= LAST_STEP);
    process.has("SLURM_PROCID")
        && process.has(NODES)
        && process.get("SLURM_STEP_ID").is_none_or(is_step)
        && !is_typed_at_a_terminal(process)
        && !is_left_from_another_job(process)
}

/// Numbers the ranks along the node list, so that rank 0 is on the first node. Slurm's task 0 can
/// be on any node, and no variable says which: in a heterogeneous step, with `-m arbitrary`, and
/// from Slurm 26.05 wherever there is a topology (`_task_layout_topo`).
fn rank(process: &Process) -> Result<u32, String> {
    let task = process.index("SLURM_PROCID")?;
    let can_count = process.has(TASKS_PER_NODE) && process.has("SLURM_LOCALID");
    let own = process.get("SLURMD_NODENAME").filter(|_| can_count && !is_round_robin(process));
    let Some(own) = own else { return Ok(task) };
    let mut before = 0;
    for (node, tasks) in layout(process)? {
        if node == own {
            return match process.index("SLURM_LOCALID")? {
                local if local < tasks => Ok(before + local),
                _ => Err(process.invalid("SLURM_LOCALID", &format!("below {tasks}"))),
            };
        }
        before += tasks;
    }
    Err(process.invalid("SLURMD_NODENAME", &format!("in {NODES}")))
}

fn leader_hosts(process: &Process, position: Position) -> Result<Vec<String>, String> {
    let first = nodes(process)?.swap_remove(0);
    if position.rank == 0 || process.host.resolves(&first) {
        return Ok(vec![first]);
    }
    // Slurm's node name did not resolve. Ask slurmctld only now, to spare it a query per rank.
    let shown = process.host.output("scontrol", &["--oneliner", "show", "node", &first]);
    let shown = shown.unwrap_or_default();
    let field =
        |name| shown.split_whitespace().find_map(|it| address::host(it.strip_prefix(name)?));
    let known = ["NodeAddr=", "NodeHostName="].into_iter().filter_map(field);
    Ok(known.chain([first]).dedup().collect())
}

fn identity(process: &Process) -> Identity {
    let ids = ["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"];
    // With --mpi=cray_shasta, srun gives all tasks a random secret, which strengthens the key.
    let secret = ["PMI_SHARED_SECRET"];
    // Leave srun's port out in a heterogeneous step, where it differs between the components.
    let port: &[_] = if is_heterogeneous(process) { &[] } else { &["SLURM_SRUN_COMM_PORT"] };
    Identity::Unique(process.values(&[&ids[..], &secret, port].concat()))
}

fn expected_hosts(process: &Process, _: u32) -> Option<Vec<String>> {
    let layout = layout(process).ok()?;
    let is_counted = process.has("SLURM_LOCALID") && !is_round_robin(process);
    let is_certain = is_counted || layout.iter().all(|(_, tasks)| *tasks == 1);
    let each = layout.into_iter().flat_map(|(node, tasks)| vec![node; tasks as usize]);
    is_certain.then(|| each.collect())
}

pub fn first_node_of_job(process: &Process) -> Option<String> {
    address::host(&Hostlist::parse(process.get("SLURM_JOB_NODELIST")?).ok()?.iter().next()?)
}

/// Whether we run in a multi-node Slurm step. A nested torchrun then has all its ranks in the step.
pub fn spans_nodes(process: &Process) -> bool {
    is_in_step(process) && nodes(process).is_ok_and(|it| it.len() > 1)
}

/// Whether all ranks can use MUNGE. Not with auth/slurm, shown by sack.socket (sack.c), where MUNGE
/// keys may differ by node. Nor in a heterogeneous step, whose containers may lack MUNGE.
pub fn uses_munge(process: &Process) -> bool {
    !process.host.exists("/run/slurm/sack.socket")
        && process.has("SLURM_JOB_UID")
        && !process.has("SLURM_HET_SIZE")
}

/// Whether a user typed this command in `srun --pty bash`, so that no other task runs it. The tasks
/// of an srun typed in that shell also inherit SLURM_PTY_PORT, but have no terminal.
fn is_typed_at_a_terminal(process: &Process) -> bool {
    process.has("SLURM_PTY_PORT")
        && process.host.has_terminal()
        && process.get("SLURM_TASK_PID") != Some(&process.host.pid().to_string())
}

/// Whether the step variables are stale: sbatch, run within a step, passes them on to the new job.
fn is_left_from_another_job(process: &Process) -> bool {
    let (Some(own), Ok(layout)) = (process.get("SLURMD_NODENAME"), layout(process)) else {
        return false;
    };
    let tasks_here = layout.iter().find(|(node, _)| node == own).map(|(_, tasks)| *tasks);
    process.get("SLURM_GTIDS") == Some("0") && tasks_here != Some(1)
}

/// In a heterogeneous step, SLURM_NPROCS counts the tasks of only one component.
fn is_heterogeneous(process: &Process) -> bool {
    process.has("SLURM_HET_SIZE")
        || process.get("SLURM_NPROCS") != process.get("SLURM_STEP_NUM_TASKS")
}

/// The cyclic and plane distributions put task 0 on the first node. Where they put the other tasks
/// depends on each node's CPUs, so their ranks cannot be counted along the node list.
fn is_round_robin(process: &Process) -> bool {
    let distribution = process.get("SLURM_DISTRIBUTION").unwrap_or("");
    ["cyclic", "plane"].iter().any(|it| distribution.starts_with(it)) && !is_heterogeneous(process)
}

/// Returns the step's nodes. The list is never empty.
fn nodes(process: &Process) -> Result<Vec<String>, String> {
    let list = Hostlist::parse(process.required(NODES)?);
    Ok(list.map_err(|error| format!("{NODES}: {error}"))?.iter().collect())
}

/// Each node and its number of tasks, from a list such as `2(x3),1`.
fn layout(process: &Process) -> Result<Vec<(String, u32)>, String> {
    let nodes = nodes(process)?;
    let mut counts = Vec::new();
    let mut total = 0;
    let misfit = || process.invalid(TASKS_PER_NODE, &format!("a count for each of {NODES}"));
    for run in process.required(TASKS_PER_NODE)?.split(',') {
        let repeated = run.strip_suffix(')').and_then(|it| it.split_once("(x"));
        let (tasks, times) = repeated.unwrap_or((run, "1"));
        let number = |text: &str| text.parse().ok().filter(|it| (1..=MAX_RANKS).contains(it));
        let (tasks, times): (u32, u32) = number(tasks).zip(number(times)).ok_or_else(misfit)?;
        total += u64::from(tasks) * u64::from(times);
        if total > MAX_RANKS.into() {
            return Err(misfit());
        }
        counts.extend(std::iter::repeat_n(tasks, times as usize));
    }
    if counts.len() != nodes.len() {
        return Err(misfit());
    }
    Ok(nodes.into_iter().zip(counts).collect())
}
