//! Moves a port's worker to its card's NUMA node. A fast card cannot reach its rate from the memory
//! of another socket. Only the worker moves, so the job's command keeps the CPUs that it was given.

use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::attribute;

const NODES: &str = "/sys/devices/system/node";
const STATUS: &str = "/proc/thread-self/status";

/// Moves this thread, and the memory that it touches from now on, as close to `node` as the job's
/// cpuset allows. Returns whether it is known to be as close as any process of the host can be.
pub fn move_to(node: u32) -> bool {
    move_within(Path::new(NODES), node) == Some(true)
}

fn move_within(nodes: &Path, node: u32) -> Option<bool> {
    let cpus = parse_list(&attribute::lines(&nodes.join(format!("node{node}/cpulist"))).ok()?)?;
    // A node can lack CPUs or memory by design, and then no job has them.
    let has_cpus = cpus.is_empty() || run_on(&cpus);
    if !parse_list(&attribute::lines(&nodes.join("has_memory")).ok()?)?.contains(&node) {
        return Some(has_cpus);
    }
    prefer_memory_of(node);
    let status = attribute::lines(Path::new(STATUS)).ok()?;
    // A kernel without cpusets has no such line, and confines nobody.
    let allowed = status.lines().find_map(|line| line.strip_prefix("Mems_allowed_list:"));
    Some(has_cpus && allowed.map_or(Some(true), |it| Some(parse_list(it)?.contains(&node)))?)
}

/// Keeps to the CPUs that the launcher gave this rank, if any of them is among `cpus`. Otherwise the
/// kernel narrows `cpus` to the job's cpuset, and refuses if none is left.
fn run_on(cpus: &[u32]) -> bool {
    let given = sched_getaffinity(None).unwrap_or_default();
    let (mut all, mut own) = (CpuSet::new(), CpuSet::new());
    for cpu in cpus.iter().map(|&cpu| cpu as usize).filter(|&cpu| cpu < CpuSet::MAX_CPU) {
        all.set(cpu);
        if given.is_set(cpu) {
            own.set(cpu);
        }
    }
    sched_setaffinity(None, if own.count() > 0 { &own } else { &all }).is_ok()
}

/// Overrides an inherited policy, such as that of `numactl --interleave`. Containers often forbid
/// the call, and then a page comes from the node of the CPU that first touches it.
fn prefer_memory_of(node: u32) {
    const MAX_NODES: usize = 1024;
    const WORD_BITS: usize = libc::c_ulong::BITS as usize;
    let mut mask: [libc::c_ulong; MAX_NODES / WORD_BITS] = [0; MAX_NODES / WORD_BITS];
    let Some(word) = mask.get_mut(node as usize / WORD_BITS) else { return };
    *word = 1 << (node as usize % WORD_BITS);
    // SAFETY: the kernel only reads the mask, and reads one bit less than it is told there are.
    unsafe {
        libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_PREFERRED, mask.as_ptr(), MAX_NODES + 1)
    };
}

/// Parses a list of the kernel's, such as `0-3,8`.
fn parse_list(text: &str) -> Option<Vec<u32>> {
    let mut numbers = Vec::new();
    for range in text.trim().split(',').filter(|range| !range.is_empty()) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        numbers.extend((first.parse::<u16>().ok()?..=last.parse().ok()?).map(u32::from));
    }
    Some(numbers)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn own_cpus() -> Vec<usize> {
        let set = sched_getaffinity(None).unwrap();
        (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect()
    }

    /// Moves a new thread that starts on `given`. Returns the result, and the thread's CPUs.
    fn moved(given: &[usize], node: u32, cpulist: &str, has_memory: &str) -> (bool, Vec<usize>) {
        let nodes = tempfile::tempdir().unwrap();
        let folder = nodes.path().join(format!("node{node}"));
        std::fs::create_dir(&folder).unwrap();
        std::fs::write(folder.join("cpulist"), format!("{cpulist}\n")).unwrap();
        std::fs::write(nodes.path().join("has_memory"), format!("{has_memory}\n")).unwrap();
        let mut set = CpuSet::new();
        given.iter().for_each(|&cpu| set.set(cpu));
        let worker = std::thread::spawn(move || {
            sched_setaffinity(None, &set).unwrap();
            (move_within(nodes.path(), node) == Some(true), own_cpus())
        });
        worker.join().unwrap()
    }

    #[test]
    fn a_worker_takes_the_cpus_of_its_cards_node_that_the_job_may_use() {
        let all = own_cpus();
        let (first, last) = (all[0], all[all.len() - 1]);
        assert_eq!(moved(&all, 1, &format!("{last},1020-1030"), "0"), (true, vec![last]));
        assert_eq!(moved(&[first], 1, &format!("{first}-{last}"), "0"), (true, vec![first]));
        assert_eq!(moved(&[first], 1, &last.to_string(), "0"), (true, vec![last]));
        assert_eq!(moved(&all, 1, "", "0"), (true, all.clone()));
        assert_eq!(own_cpus(), all);
    }

    #[test]
    fn a_worker_that_cannot_have_the_cpus_or_the_memory_says_so() {
        let all = own_cpus();
        assert_eq!(moved(&all, 1, "1020-1023", "0"), (false, all.clone()));
        assert_eq!(moved(&all, 1, "0-x", "0"), (false, all.clone()));
        let has_cpusets = std::fs::read_to_string(STATUS).unwrap().contains("Mems_allowed_list");
        assert_eq!(moved(&all, 999, "0-1023", "0,999"), (!has_cpusets, all.clone()));
    }
}
