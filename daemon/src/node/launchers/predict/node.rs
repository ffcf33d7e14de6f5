//! A host's roles and class, and what its jobs need.

use crate::config::{Class, Config};
use crate::node::facts::Facts;
use crate::node::launchers::{self, Duties, Found, Kind, Observation, Profile};
use crate::report::{Limit, Role};

pub struct Node<'a> {
    pub facts: &'a Facts,
    pub config: &'a Config,
    pub launchers: Vec<(Profile<'a>, &'a Found)>,
    /// What each scheduler does on this host.
    pub duties: Vec<Duties>,
    pub class: Option<&'a Class>,
    /// The error that kept the host's class from being determined, if any.
    pub class_doubt: Option<&'a str>,
    pub roles: Vec<Role>,
    /// The error that kept the host's roles from being determined for certain, if any.
    pub role_doubt: Option<String>,
    pub usable_devices: usize,
    pub required_memlock: u64,
}

impl<'a> Node<'a> {
    pub fn new(observation: &'a Observation, config: &'a Config) -> Self {
        let facts = &observation.facts;
        let profiles = launchers::all(config).map(|listed| listed.profile);
        let launchers: Vec<_> = profiles.zip(&observation.launchers).collect();
        let class = facts.host.class(config);
        let (class, class_doubt) = (class.unwrap_or_default(), class.err());
        let schedulers = || launchers.iter().filter(|(profile, _)| profile.kind == Kind::Scheduler);
        let duties: Vec<Duties> = schedulers().map(|(_, found)| found.duties(config)).collect();
        let is_compute_only = (schedulers().zip(&duties))
            .any(|((profile, _), it)| it.executes.is_true() && !profile.runs_on_submit_hosts);
        let (roles, role_doubt) = match config.declared_roles(class) {
            Some(roles) => (roles.clone(), None),
            None if is_compute_only => (vec![Role::Compute], None),
            None => observed_roles(&duties),
        };
        let usable_devices = facts.hardware.usable().count();
        let required_memlock = required_memlock(config, class, usable_devices);
        Self {
            facts,
            config,
            launchers,
            duties,
            class,
            class_doubt,
            roles,
            role_doubt,
            usable_devices,
            required_memlock,
        }
    }

    /// The bytes of memory that a job must be able to lock in order to use this many devices.
    pub fn required_for(&self, devices: usize) -> u64 {
        required_memlock(self.config, self.class, devices)
    }

    pub fn is(&self, role: Role) -> bool {
        self.roles.contains(&role)
    }

    pub fn required_per_device(&self) -> u64 {
        self.required_memlock / self.usable_devices.max(1) as u64
    }

    /// Whether the host has a rail, may have one, or should have one. If not, its limits cannot
    /// harm an RDMA job that runs on it.
    pub fn runs_rdma(&self) -> bool {
        let hardware = &self.facts.hardware;
        !hardware.rails.is_empty()
            || hardware.devices.gap.is_some()
            || !hardware.seen.is_empty()
            || !hardware.lent.is_empty()
            || hardware.seen.gap.is_some()
            || self.class.is_some_and(|class| class.required_ports() > 0)
    }

    /// The nofile limit that fixes set. It is a number because not every program accepts
    /// `unlimited`.
    pub fn ample_nofile(&self) -> u64 {
        self.config.required_nofile.max(131_072)
    }

    /// Whether `nofile` is above `fs.nr_open`. If that sysctl is unreadable, only unlimited counts.
    pub fn exceeds_nr_open(&self, nofile: Limit) -> bool {
        let most = self.facts.host.nr_open.required();
        most.map_or(nofile == Limit::Unlimited, |&most| nofile > Limit::Finite(most))
    }
}

fn required_memlock(config: &Config, class: Option<&Class>, devices: usize) -> u64 {
    let stated = class.and_then(|class| class.required_memlock).or(config.required_memlock);
    stated.map_or(config.required_memlock_per_device.0 * devices.max(1) as u64, |bytes| bytes.0)
}

/// The roles that the host's schedulers imply, and any read error that may hide further roles.
fn observed_roles(duties: &[Duties]) -> (Vec<Role>, Option<String>) {
    let executes = duties.iter().any(|it| it.executes.is_true());
    let submits = duties.iter().any(|it| it.submits.is_true());
    let may_execute = duties.iter().find_map(|it| it.executes.fault());
    let may_submit = duties.iter().find_map(|it| it.submits.fault()).filter(|_| !submits);
    let doubt = may_execute.or(may_submit).map(|fault| fault.detail.clone());
    let roles = [executes.then_some(Role::Compute), submits.then_some(Role::Submit)];
    (roles.into_iter().flatten().collect(), doubt)
}
