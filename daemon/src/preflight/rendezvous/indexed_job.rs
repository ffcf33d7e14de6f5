//! A Kubernetes Job with `completionMode: Indexed`. Its controller names each pod's host JOB-INDEX.

use std::time::Duration;

use super::{Identity, Launcher, POD_PATIENCE, Process, Seat, args};

const INDEX: &str = "JOB_COMPLETION_INDEX";

pub struct IndexedJob;

impl Launcher for IndexedJob {
    fn started(&self, process: &Process) -> bool {
        process.has(INDEX)
    }

    /// An init container has the variable too, and examines its own pod.
    fn counts_ranks(&self, _: &Process) -> bool {
        false
    }

    fn patience(&self) -> Duration {
        POD_PATIENCE
    }

    fn rank(&self, process: &Process) -> Result<u32, String> {
        process.index(INDEX)
    }

    fn ranks(&self, _: &Process) -> Result<u32, String> {
        Err(format!("{INDEX} is set, but a Job does not tell its pods its `completions`"))
    }

    fn hosts(&self, process: &Process, _: Seat) -> Result<Vec<String>, String> {
        Ok(vec![first_pod(process)?])
    }

    fn identity(&self, process: &Process) -> Identity {
        Identity::Reusable(
            first_pod(process).ok().or_else(|| job(process).ok()).into_iter().collect(),
        )
    }

    fn expected_hosts(&self, process: &Process, ranks: u32) -> Option<Vec<String>> {
        let job = job(process).ok()?;
        Some((0..ranks).map(|index| format!("{job}-{index}")).collect())
    }
}

/// With `setHostnameAsFQDN` the host's name includes its domain.
fn own_name(process: &Process) -> String {
    process.host.name().split('.').next().unwrap_or_default().into()
}

fn job(process: &Process) -> Result<String, String> {
    let own = own_name(process);
    let job = own.strip_suffix(&format!("-{}", process.index(INDEX)?));
    job.map(Into::into).ok_or_else(|| format!("the host's name, {own}, does not end in {INDEX}"))
}

/// The kubelet writes the pod's full name into /etc/hosts if it has a subdomain
/// (`managedHostsFileContent` in kubelet_pods.go).
fn first_pod(process: &Process) -> Result<String, String> {
    let (job, own) = (job(process)?, own_name(process) + ".");
    let file = process.host.read("/etc/hosts")?;
    let file = String::from_utf8_lossy(&file);
    let domain = file.split_whitespace().find_map(|name| name.strip_prefix(&own));
    domain
        .and_then(|domain| args::host(&format!("{job}-0.{domain}")))
        .ok_or_else(|| "the pod has no `subdomain`, so the Job's pods have no names in DNS".into())
}
