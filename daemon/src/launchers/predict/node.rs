//! What a host is for, and what its jobs need.

use crate::config::{Class, Config};
use crate::launchers::{self, Kind};
use crate::model::facts::Facts;
use crate::model::report::{Limit, Role};

pub struct Node<'a> {
    pub facts: &'a Facts,
    pub config: &'a Config,
    pub class: Option<&'a Class>,
    pub roles: Vec<Role>,
    pub usable_devices: usize,
    pub required_memlock: u64,
}

impl<'a> Node<'a> {
    pub fn new(facts: &'a Facts, config: &'a Config) -> Self {
        let class = config.class_of(&facts.host.name);
        let roles = class.and_then(|class| class.roles.as_ref()).or(config.roles.as_ref());
        let usable_devices = facts.usable_devices().count();
        let required = class.and_then(|class| class.required_memlock).or(config.required_memlock);
        let by_devices = config.required_memlock_per_device.0 * usable_devices.max(1) as u64;
        Self {
            facts,
            config,
            class,
            roles: roles
                .cloned()
                .unwrap_or_else(|| observed_role(facts, config).into_iter().collect()),
            usable_devices,
            required_memlock: required.map_or(by_devices, |bytes| bytes.0),
        }
    }

    pub fn is(&self, role: Role) -> bool {
        self.roles.contains(&role)
    }

    pub fn required_per_device(&self) -> u64 {
        self.required_memlock / self.usable_devices.max(1) as u64
    }

    pub fn only_submits(&self) -> bool {
        self.roles == [Role::Submit]
    }

    /// Whether there is an HCA, or may be, or should be. Without one, no limit here harms a job here.
    pub fn runs_rdma(&self) -> bool {
        self.facts.devices.iter().any(|device| !device.management)
            || self.facts.devices_fault.is_some()
            || !self.facts.seen.is_empty()
            || self.class.is_some_and(|class| class.required_ports() > 0)
    }

    pub fn exceeds_nr_open(&self, nofile: Limit) -> bool {
        self.facts
            .host
            .nr_open
            .map_or(nofile == Limit::Unlimited, |most| nofile > Limit::Finite(most))
    }
}

fn observed_role(facts: &Facts, config: &Config) -> Option<Role> {
    let executes = launchers::all(config)
        .filter(|launcher| launcher.kind == Kind::Scheduler)
        .any(|scheduler| facts.launcher(scheduler.name).is_some_and(|seen| seen.is_in_use()));
    match executes {
        true => Some(Role::Compute),
        false => (facts.has_slurm_conf() || facts.sge_installed).then_some(Role::Submit),
    }
}
