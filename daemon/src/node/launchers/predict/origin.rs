//! The daemons from which a launcher's jobs start, and the limits that jobs inherit from each.

use super::{Job, Node, start};
use crate::node::facts::chain::{Chains, EachChain};
use crate::node::facts::environment::{Barrier, Environment};
use crate::node::facts::reading::Reading;
use crate::node::launchers::{Daemon, Found, Kind, Profile};

/// One place that jobs start from: a running daemon, or the next start of a stopped one.
#[derive(Clone)]
pub struct Origin<'a> {
    pub daemon: Option<&'a Daemon>,
    unit: Option<&'a str>,
    /// Another launcher that starts the jobs, such as containerd for Kubernetes.
    pub through: Option<&'a Found>,
    /// The limits that jobs inherit from the daemon. The error says why no job would start here.
    pub limits: Result<Chains, String>,
    /// The limits that jobs would inherit after a restart of the daemon.
    pub next_start: Option<Chains>,
}

impl<'a> Origin<'a> {
    /// Every origin of the launcher's jobs. The result is never empty.
    pub fn all(node: &Node<'a>, job: &Job, profile: &Profile, found: &'a Found) -> Vec<Self> {
        if let Some((limits, next_start)) = found.launcher.origin(node, &found.presence) {
            let daemon = found.presence.daemons.first();
            return vec![Self { daemon, next_start, ..Self::known(limits) }];
        }
        Self::of_daemons(node, job, profile, found)
            .unwrap_or_else(|why| vec![Self::known(Chains::lost(&why))])
    }

    /// Follows `found` to the launcher whose daemons are the real parents of its jobs, as from
    /// Kubernetes through Docker to containerd. The error says why those daemons are unknown.
    fn of_daemons(
        node: &Node<'a>,
        job: &Job,
        profile: &Profile,
        found: &'a Found,
    ) -> Result<Vec<Self>, String> {
        let named =
            |name: &str| node.launchers.iter().find(|it| it.0.name == name).map(|it| (&it.0, it.1));
        let replaced =
            |name| format!("a [[launcher]] of another name has taken the place of {name}");
        let through = found.launcher.through();
        let through = through.map(|name| named(name).ok_or_else(|| replaced(name))).transpose()?;
        let (profile, starter) = through.unwrap_or((profile, found));
        let (profile, parent) =
            starter.launcher.parent().and_then(named).unwrap_or((profile, starter));
        let clients = || [found, starter].into_iter().filter(|it| !std::ptr::eq(*it, parent));
        // A failed read may hide a kubelet or dockerd that uses another runtime, so do not guess.
        let mut unseen = clients().filter(|it| it.presence.daemons.is_empty());
        if let Some(fault) = unseen.find_map(|it| it.presence.doubt.as_ref()) {
            return Err(fault.detail.clone());
        }
        let daemons = parent_daemons(job, profile, parent, clients().next_back())?;
        let next_start = daemons.is_empty().then_some(None);
        let through = through.map(|(_, found)| found);
        let origin = |daemon| Self { through, ..Self::new(node, profile, parent, daemon) };
        Ok(daemons.into_iter().map(Some).chain(next_start).map(origin).collect())
    }

    /// An origin that has no daemon, only these limits.
    const fn known(limits: Chains) -> Self {
        Self { daemon: None, unit: None, through: None, limits: Ok(limits), next_start: None }
    }

    fn new(node: &Node, profile: &Profile, found: &'a Found, daemon: Option<&'a Daemon>) -> Self {
        let unit = found.presence.unit_of(daemon);
        let next_start = unit.map(|unit| start::next(node, &*found.launcher, unit));
        let hidden = node.facts.processes.unread.as_ref().or(found.presence.doubt.as_ref());
        let limits = match (daemon, hidden, &next_start) {
            (Some(daemon), _, next) => Ok(start::live(profile, daemon, next.as_ref())),
            (None, Some(fault), _) => Err(fault.detail.clone()),
            (None, None, Some(next)) => Ok(start::stopped(next)),
            (None, None, None) => Err(format!("{} does not run here", profile.name)),
        };
        Self { daemon, unit, through: None, limits, next_start }
    }

    pub fn environment(&self, node: &Node, found: &Found, job: &Job) -> Environment {
        let mut environment = Environment {
            ipc_lock: job.user.is_some_and(|user| user.uid == 0),
            cgroup_limits: found.cgroup_limits.clone(),
            barriers: self.barriers(node, found),
            ..Environment::with(self.limits.clone().unwrap_or_else(|why| Chains::lost(&why)))
        };
        for found in self.through.into_iter().chain([found]).filter(|_| self.limits.is_ok()) {
            found.launcher.apply_to_job(node, job, self.daemon, &mut environment);
        }
        environment
    }

    fn barriers(&self, node: &Node, found: &Found) -> Reading<Vec<Barrier>> {
        const SHOW: &[&str] = &["PrivateDevices=no"];
        const ALLOW: &[&str] =
            &["DeviceAllow=char-infiniband_verbs rw", "DeviceAllow=/dev/infiniband/rdma_cm rw"];
        let own_unit = self.daemon.map_or(self.unit, |daemon| daemon.unit.as_deref());
        let Some((name, unit)) = own_unit.and_then(|it| node.facts.systemd.units.get_key_value(it))
        else {
            return Reading::Absent("it runs in no unit".into());
        };
        unit.files.as_ref().map(|files| {
            let barrier = |at: &Option<_>, effect, cure| {
                Some(Barrier { unit: name.clone(), at: at.clone()?, effect, cure })
            };
            let hidden = barrier(&files.private_devices, "hides /dev/infiniband", SHOW);
            let closed = barrier(&files.closed_to_uverbs, "allows only other devices", ALLOW);
            // A unit's device policy does not bind jobs that move to another control group.
            let closed = closed.filter(|_| found.launcher.job_cgroup().is_none());
            hidden.into_iter().chain(closed).collect()
        })
    }
}

/// The running daemons of `parent` that may start this job. `client` is the launcher that hands
/// its jobs to `parent`, if there is one.
fn parent_daemons<'a>(
    job: &Job,
    profile: &Profile,
    parent: &'a Found,
    client: Option<&Found>,
) -> Result<Vec<&'a Daemon>, String> {
    let serves = |daemon: &&Daemon| {
        profile.kind != Kind::Private
            || daemon.process.uid == 0
            || job.user.is_none_or(|user| user.uid == daemon.process.uid)
    };
    let mut daemons: Vec<&Daemon> = parent.presence.daemons.iter().filter(serves).collect();
    // A client uses the daemon at the socket that it names. Failing that, it uses a daemon that it
    // started, or that runs in the same service.
    let belongs_to_client = |daemon: &&Daemon| {
        let service = daemon.process.cgroup.service();
        client.iter().flat_map(|it| &it.presence.daemons).any(|Daemon { process, .. }| {
            daemon.process.parent == process.pid
                || (service.is_some() && process.cgroup.service() == service)
        })
    };
    if let Some(socket) = client.and_then(|it| it.launcher.socket()).filter(|_| !daemons.is_empty())
    {
        let listens = |daemon: &&Daemon| parent.launcher.listens_on(daemon) == Some(socket);
        if daemons.iter().any(listens) {
            daemons.retain(listens);
        } else {
            daemons.retain(|it| parent.launcher.listens_on(it).is_none() || belongs_to_client(it));
        }
        if daemons.is_empty() {
            return Err(format!("no {} that runs here listens on {socket}", profile.name));
        }
    }
    if daemons.iter().any(belongs_to_client) {
        daemons.retain(belongs_to_client);
    } else if !matches!(profile.kind, Kind::Login | Kind::Private) {
        // If a daemon runs in one of the launcher's own units, another process of the same name
        // is a one-off command or another program's helper.
        let is_official =
            |it: &&Daemon| it.unit.as_deref().is_some_and(|unit| profile.units.contains(&unit));
        let official: Vec<&Daemon> = daemons.iter().copied().filter(is_official).collect();
        daemons.retain(|it| {
            is_official(it) || official.iter().all(|own| own.process.name != it.process.name)
        });
    }
    Ok(daemons)
}
