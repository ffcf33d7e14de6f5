//! srun. The variables are those of `env_array_for_step` and `setup_env` in Slurm's env.c.

use super::{Identity, Launcher, MAX_RANKS, Process, Seat, args};
use crate::units::hostlist::Hostlist;

const NODES: &str = "SLURM_STEP_NODELIST";
const TASKS_PER_NODE: &str = "SLURM_STEP_TASKS_PER_NODE";
/// `SLURM_MAX_NORMAL_STEP_ID`. A batch script and salloc's interactive step have ids above it,
/// which some versions print as negative.
const LAST_STEP: u32 = 0xffff_fff0;

pub struct Srun;

impl Launcher for Srun {
    fn started(&self, process: &Process) -> bool {
        let is_step = |id: &str| id.parse().is_ok_and(|id: u32| id <= LAST_STEP);
        process.has("SLURM_PROCID")
            && process.has(NODES)
            && process.get("SLURM_STEP_ID").is_none_or(is_step)
            && !is_typed_at_a_terminal(process)
            && !is_left_from_another_job(process)
    }

    /// Task 0 can be on any node: in a heterogeneous step, with `-m arbitrary`, and from 26.05
    /// wherever there is a topology (`_task_layout_topo`). No variable says on which. So ranks are
    /// counted along the node list, which gives `SLURM_PROCID` in a plain block distribution.
    fn rank(&self, process: &Process) -> Result<u32, String> {
        let task = process.index("SLURM_PROCID")?;
        let own = process.get("SLURMD_NODENAME");
        let is_told = process.has(TASKS_PER_NODE) && process.has("SLURM_LOCALID");
        let Some(own) = own.filter(|_| is_told && !deals_in_turns(process)) else {
            return Ok(task);
        };
        let mut before = 0;
        for (node, tasks) in layout(process)? {
            if node == own {
                return match process.index("SLURM_LOCALID")? {
                    local if local < tasks => Ok(before + local),
                    _ => Err(process.is_not("SLURM_LOCALID", &format!("below {tasks}"))),
                };
            }
            before += tasks;
        }
        Err(process.is_not("SLURMD_NODENAME", &format!("in {NODES}")))
    }

    fn ranks(&self, process: &Process) -> Result<u32, String> {
        // Under `srun --preserve-env`, SLURM_NTASKS is the job's and not the step's.
        let names = ["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"];
        process.count(names.into_iter().find(|name| process.has(name)).unwrap_or(names[0]))
    }

    fn hosts(&self, process: &Process, seat: Seat) -> Result<Vec<String>, String> {
        let first = nodes(process)?.swap_remove(0);
        if seat.rank == 0 || process.host.resolves(&first) {
            return Ok(vec![first]);
        }
        // A NodeName need not be a host's name. The controller is asked only now, since every
        // rank asks.
        let shown = process.host.output("scontrol", &["--oneliner", "show", "node", &first]);
        let shown = shown.unwrap_or_default();
        let field =
            |name| shown.split_whitespace().find_map(|it| args::host(it.strip_prefix(name)?));
        let mut hosts: Vec<_> =
            ["NodeAddr=", "NodeHostName="].into_iter().filter_map(field).collect();
        hosts.push(first);
        hosts.dedup();
        Ok(hosts)
    }

    fn identity(&self, process: &Process) -> Identity {
        let mut values = process.values(&[
            "SLURM_CLUSTER_NAME",
            "SLURM_JOB_ID",
            "SLURM_STEP_ID",
            "SLURM_RESTART_COUNT",
            // Random, with --mpi=cray_shasta.
            "PMI_SHARED_SECRET",
        ]);
        // srun has a port for each component.
        if !is_heterogeneous(process) {
            values.extend(process.values(&["SLURM_SRUN_COMM_PORT"]));
        }
        Identity::Unique(values)
    }

    fn is_under_slurm(&self, _: &Process) -> bool {
        true
    }

    fn expected_hosts(&self, process: &Process, _: u32) -> Option<Vec<String>> {
        let layout = layout(process).ok()?;
        let is_counted = process.has("SLURM_LOCALID") && !deals_in_turns(process);
        let is_certain = is_counted || layout.iter().all(|(_, tasks)| *tasks == 1);
        let each = layout.into_iter().flat_map(|(node, tasks)| vec![node; tasks as usize]);
        is_certain.then(|| each.collect())
    }
}

pub fn first_node_of_job(process: &Process) -> Option<String> {
    args::host(&Hostlist::parse(process.get("SLURM_JOB_NODELIST")?).ok()?.iter().next()?)
}

/// Whether this step spans several nodes, so that a launcher inside it has no rank outside it.
pub fn spans_nodes(process: &Process) -> bool {
    Srun.started(process) && nodes(process).is_ok_and(|it| it.len() > 1)
}

/// With auth/slurm, slurmd listens on this socket (sack.c), and a munged that runs too may have a key
/// of its own on each node. Of a heterogeneous step, only some components may run in containers.
pub fn uses_munge(process: &Process) -> bool {
    !process.host.exists("/run/slurm/sack.socket")
        && process.has("SLURM_JOB_UID")
        && !process.has("SLURM_HET_SIZE")
}

/// In `srun --pty bash`, the other tasks are shells that nobody types in. An srun that is typed
/// there hands SLURM_PTY_PORT down, but not the terminal.
fn is_typed_at_a_terminal(process: &Process) -> bool {
    process.has("SLURM_PTY_PORT")
        && process.host.has_terminal()
        && process.get("SLURM_TASK_PID") != Some(&process.host.pid().to_string())
}

/// sbatch, when called from a step, hands that step's variables to the new job's script.
fn is_left_from_another_job(process: &Process) -> bool {
    let (Some(own), Ok(layout)) = (process.get("SLURMD_NODENAME"), layout(process)) else {
        return false;
    };
    let tasks_here = layout.iter().find(|(node, _)| node == own).map(|(_, tasks)| *tasks);
    process.get("SLURM_GTIDS") == Some("0") && tasks_here != Some(1)
}

/// SLURM_NPROCS counts the tasks of one component.
fn is_heterogeneous(process: &Process) -> bool {
    process.has("SLURM_HET_SIZE")
        || process.get("SLURM_NPROCS") != process.get("SLURM_STEP_NUM_TASKS")
}

/// These distributions start on the first node, and go on by the CPUs that each node has.
fn deals_in_turns(process: &Process) -> bool {
    let distribution = process.get("SLURM_DISTRIBUTION").unwrap_or("");
    ["cyclic", "plane"].iter().any(|it| distribution.starts_with(it)) && !is_heterogeneous(process)
}

/// At least one.
fn nodes(process: &Process) -> Result<Vec<String>, String> {
    let list = Hostlist::parse(process.required(NODES)?);
    Ok(list.map_err(|error| format!("{NODES}: {error}"))?.iter().collect())
}

/// Each node and its number of tasks, from a list such as `2(x3),1`.
fn layout(process: &Process) -> Result<Vec<(String, u32)>, String> {
    let nodes = nodes(process)?;
    let mut counts = Vec::new();
    let mut total = 0;
    let misfit = || process.is_not(TASKS_PER_NODE, &format!("a count for each of {NODES}"));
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
