//! The running containers that hold RDMA resources, as the text and the page show them.

use crate::report::{Job, JobContainer, Report, Resource};
use crate::units;

/// Returns rows with the container, its process, the user, the memlock limit and the pinned bytes.
/// Processes with the same container, user and limit share a row.
pub fn rows(report: &Report) -> Vec<[String; 5]> {
    let job = |pid| report.jobs.iter().find(|job| job.pid == pid);
    let all = report.containers.iter().filter_map(|it| Some((it, job(it.pid)?)));
    let groups = super::rails::group_by(all, |&(container, job): &(&JobContainer, &Job)| {
        let user = job.user.clone().unwrap_or_else(|| format!("uid {}", job.uid));
        let limit = units::limit(Resource::Memlock, job.limits.memlock.soft);
        let memlock = if container.ipc_lock { "freed by IPC_LOCK".into() } else { limit };
        [container.to_string(), user, memlock]
    });
    let row = |([container, user, memlock], ranks): ([String; 3], Vec<(_, &Job)>)| {
        let pids = match ranks.len() - 1 {
            0 => ranks[0].1.pid.to_string(),
            more => format!("{} +{more}", ranks[0].1.pid),
        };
        let pinned: Option<u64> = ranks.iter().map(|(_, job)| job.pinned_bytes).sum();
        [container, pids, user, memlock, pinned.map_or("-".into(), units::bytes)]
    };
    groups.into_iter().map(row).collect()
}
