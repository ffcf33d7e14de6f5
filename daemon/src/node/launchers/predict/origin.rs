//! The daemons from which a launcher's jobs start, and what each hands down.

use super::{Job, Node, start};
use crate::node::facts::chain::{Chains, EachChain};
use crate::node::facts::environment::{Barrier, Environment};
use crate::node::facts::reading::Reading;
use crate::node::launchers::{Daemon, Found, Kind, Profile};

/// Where jobs start from.
pub struct Origin<'a> {
    pub daemon: Option<&'a Daemon>,
    unit: Option<&'a str>,
    /// The launcher that starts the jobs for the one whose origin this is.
    pub through: Option<&'a Found>,
    /// What the daemon hands down. The error says why no job would start from here.
    pub limits: Result<Chains, String>,
    /// The same after a restart.
    pub next_start: Option<Chains>,
}

impl<'a> Origin<'a> {
    /// At least one.
    pub fn all(node: &Node<'a>, job: &Job, profile: &Profile, found: &'a Found) -> Vec<Self> {
        if let Some((limits, next_start)) = found.launcher.origin(node, &found.presence) {
            let daemon = found.presence.daemons.first();
            return vec![Self {
                daemon,
                unit: None,
                through: None,
                limits: Ok(limits),
                next_start,
            }];
        }
        let named = |name: Option<&str>| {
            let mut launchers = node.launchers.iter();
            launchers.find(|(other, _)| Some(other.name) == name).map(|it| (&it.0, it.1))
        };
        let through = named(found.launcher.through());
        if let (Some(name), None) = (found.launcher.through(), through) {
            let why = format!("a [[launcher]] of another name has taken the place of {name}");
            return vec![Self::known(Chains::lost(&why))];
        }
        let (profile, starter) = through.unwrap_or((profile, found));
        let (profile, parent) = named(starter.launcher.parent()).unwrap_or((profile, starter));
        // A daemon that may be running unseen may also name another runtime than the usual one.
        let clients = [found, starter].into_iter().filter(|it| !std::ptr::eq(*it, parent));
        let mut unseen = clients.filter(|it| it.presence.daemons.is_empty());
        if let Some(fault) = unseen.find_map(|it| it.presence.doubt.as_ref()) {
            return vec![Self::known(Chains::lost(&fault.detail))];
        }
        let serves = |daemon: &&Daemon| {
            profile.kind != Kind::Private
                || daemon.process.uid == 0
                || job.user.is_none_or(|user| user.uid == daemon.process.uid)
        };
        let mut daemons: Vec<_> = parent.presence.daemons.iter().filter(serves).map(Some).collect();
        // Of another launcher's daemons, ours uses the one at its socket, or else one that it started
        // or shares a service with.
        let client = if std::ptr::eq(starter, parent) { found } else { starter };
        let is_started_by_ours = |daemon: &Option<&Daemon>| {
            let is_related = |own: &Daemon| {
                let service = own.process.cgroup.service();
                daemon.is_some_and(|it| {
                    it.process.parent == own.process.pid
                        || (service.is_some() && it.process.cgroup.service() == service)
                })
            };
            !std::ptr::eq(client, parent) && client.presence.daemons.iter().any(is_related)
        };
        let socket = client.launcher.socket().filter(|_| !std::ptr::eq(client, parent));
        if let Some(socket) = socket.filter(|_| !daemons.is_empty()) {
            let own_socket = |it: &Option<&Daemon>| parent.launcher.listens_on((*it)?);
            if daemons.iter().any(|it| own_socket(it) == Some(socket)) {
                daemons.retain(|it| own_socket(it) == Some(socket));
            } else {
                daemons.retain(|it| own_socket(it).is_none() || is_started_by_ours(it));
            }
            if daemons.is_empty() {
                let why = format!("no {} that runs here listens on {socket}", profile.name);
                return vec![Self::known(Chains::lost(&why))];
            }
        }
        if daemons.iter().any(is_started_by_ours) {
            daemons.retain(is_started_by_ours);
        } else if daemons.is_empty() {
            daemons.push(None);
        } else if !matches!(profile.kind, Kind::Login | Kind::Private) {
            // Beside the daemon of its own unit, a namesake is a one-off command or somebody's helper.
            let is_official =
                |it: &Daemon| it.unit.as_deref().is_some_and(|unit| profile.units.contains(&unit));
            let official: Vec<&Daemon> =
                daemons.iter().flatten().copied().filter(|it| is_official(it)).collect();
            daemons.retain(|daemon| {
                daemon.is_none_or(|it| {
                    is_official(it)
                        || official.iter().all(|own| own.process.name != it.process.name)
                })
            });
        }
        let through = through.map(|(_, found)| found);
        let origin = |daemon| Self { through, ..Self::new(node, profile, parent, daemon) };
        daemons.into_iter().map(origin).collect()
    }

    /// For limits that were measured.
    pub const fn known(limits: Chains) -> Self {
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

    pub fn environment(
        &self,
        node: &Node,
        found: &Found,
        job: &Job,
        limits: Result<&Chains, &String>,
    ) -> Environment {
        let mut environment = Environment {
            ipc_lock: job.user.is_some_and(|user| user.uid == 0),
            cgroup_limits: found.cgroup_limits.clone(),
            barriers: self.barriers(node, found),
            ..Environment::with(limits.cloned().unwrap_or_else(|why| Chains::lost(why)))
        };
        for found in self.through.into_iter().chain([found]).filter(|_| limits.is_ok()) {
            found.launcher.hand_down(node, job, self.daemon, &mut environment);
        }
        environment
    }

    fn barriers(&self, node: &Node, found: &Found) -> Reading<Vec<Barrier>> {
        const ALLOW: [&str; 2] =
            ["DeviceAllow=char-infiniband_verbs rw", "DeviceAllow=/dev/infiniband/rdma_cm rw"];
        let own_unit = self.daemon.map_or(self.unit, |daemon| daemon.unit.as_deref());
        let Some((name, unit)) = own_unit.and_then(|it| node.facts.systemd.units.get_key_value(it))
        else {
            return Reading::Absent("it runs in no unit".into());
        };
        unit.files.as_ref().map(|files| {
            let closed =
                files.closed_to_uverbs.as_ref().filter(|_| found.launcher.job_cgroup().is_none());
            [
                (
                    files.private_devices.as_ref(),
                    "hides /dev/infiniband",
                    &["PrivateDevices=no"][..],
                ),
                (closed, "allows only other devices", &ALLOW),
            ]
            .into_iter()
            .filter_map(|(at, effect, cure)| {
                Some(Barrier { unit: name.clone(), at: at?.clone(), effect, cure })
            })
            .collect()
        })
    }
}
