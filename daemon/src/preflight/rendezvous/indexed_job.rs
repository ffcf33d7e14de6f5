//! A Kubernetes Job with `completionMode: Indexed`. Its controller names each pod's host JOB-INDEX.

use super::{FindHosts, Identity, Launcher, POD_TIMEOUT, Process, address};

const INDEX: &str = "JOB_COMPLETION_INDEX";

pub(super) fn detect(process: &Process) -> Option<Launcher> {
    process.get(INDEX)?;
    let ranks = Err(format!("{INDEX} is set, but a Job does not tell its pods its `completions`"));
    let identity = Identity::Reusable(Vec::from_iter(first_pod(process).or_else(|_| job(process))));
    let hosts: FindHosts = |process, _| Ok(vec![first_pod(process)?]);
    Some(Launcher {
        // Run alone by default: init containers get JOB_COMPLETION_INDEX too, and have no peers.
        counts_ranks: false,
        timeout: POD_TIMEOUT,
        expected_hosts: |process, ranks| {
            job(process).ok().map(|job| (0..ranks).map(|index| format!("{job}-{index}")).collect())
        },
        ..Launcher::new(process.index(INDEX), ranks, identity, hosts)
    })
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

/// Builds pod 0's DNS name from this pod's full name, which the kubelet writes into /etc/hosts if
/// the pod has a subdomain (`managedHostsFileContent` in kubelet_pods.go).
fn first_pod(process: &Process) -> Result<String, String> {
    let (job, own) = (job(process)?, own_name(process) + ".");
    let file = process.host.read("/etc/hosts")?;
    let file = String::from_utf8_lossy(&file);
    let domain = file.split_whitespace().find_map(|name| name.strip_prefix(&own));
    domain
        .and_then(|domain| address::host(&format!("{job}-0.{domain}")))
        .ok_or_else(|| "the pod has no `subdomain`, so the Job's pods have no names in DNS".into())
}
