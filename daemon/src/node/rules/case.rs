//! What a rule may look at, and the ways of grading that many rules share.

use std::borrow::Cow;
use std::time::{Duration, UNIX_EPOCH};

use crate::config::{Config, Silence};
use crate::node::facts::environment::Environment;
use crate::node::facts::reading::Reading;
use crate::node::facts::trial::Trial;
use crate::node::facts::{Device, Facts, Hardware};
use crate::node::launchers::Kind;
use crate::node::launchers::predict::{Forecast, Job, Node, Weight};
use crate::node::libraries::Library;
use crate::report::{Finding, Role, Severity};

pub struct Case<'a> {
    pub node: &'a Node<'a>,
    pub config: &'a Config,
    pub facts: &'a Facts,
    pub hardware: &'a Hardware,
    /// The predicted job environment for each launcher of the host. Empty inside a job.
    pub forecasts: &'a [Forecast<'a>],
    /// The launcher that was asked about.
    pub named: Option<&'a str>,
    /// The user and the submitter's limit that the forecasts are for.
    pub job: Job<'a>,
    pub hide_names: bool,
    /// Whether a job is examining itself. If so, its rails and library are known to be in use, and
    /// the trials ran as the job, so any error that they met would stop the job too.
    pub inside_job: bool,
}

/// A job's environment, predicted or measured, and the words by which findings name the job.
pub struct JudgedJob<'a> {
    pub environment: &'a Environment,
    /// The name within a sentence, such as `ssh` or `this job`.
    pub name: &'a str,
    /// The subject of a sentence, such as `Jobs under ssh` or `This job`.
    pub subject: String,
    /// The prediction that the environment comes from, unless it was measured.
    pub forecast: Option<&'a Forecast<'a>>,
}

impl<'a> Case<'a> {
    pub fn of_host(
        node: &'a Node<'a>,
        forecasts: &'a [Forecast<'a>],
        question: &'a super::Question,
    ) -> Self {
        let (named, job) = (question.launcher.as_deref(), question.job());
        let hide_names = question.hide_names;
        Self { forecasts, named, job, hide_names, inside_job: false, ..Self::inside_job(node) }
    }

    pub fn inside_job(node: &'a Node<'a>) -> Self {
        Self {
            node,
            config: node.config,
            facts: node.facts,
            hardware: &node.facts.hardware,
            forecasts: &[],
            named: None,
            job: Job::default(),
            hide_names: true,
            inside_job: true,
        }
    }

    pub fn forecast(&self, name: &str) -> Option<&Forecast<'_>> {
        self.forecasts.iter().find(|forecast| forecast.profile.name == name)
    }

    /// The launcher through which users log in.
    pub fn login(&self) -> Option<&Forecast<'_>> {
        self.forecasts.iter().find(|it| it.profile.kind == Kind::Login && it.found.is_there())
    }

    /// The environment of an ordinary user's job, even if the question is about a particular user.
    pub fn ordinary<'f>(&self, forecast: &'f Forecast) -> Cow<'f, Environment> {
        if self.job == Job::default() && forecast.weight != Weight::Submitting {
            Cow::Borrowed(&forecast.job)
        } else {
            Cow::Owned(forecast.for_job(self.node, &Job::default()))
        }
    }

    pub fn user_name(&self, uid: u32) -> String {
        match self.facts.user_names.get(&uid) {
            Some(name) if !self.hide_names => name.clone(),
            _ => format!("uid {uid}"),
        }
    }

    pub fn trial_passed(&self, device: &Device) -> bool {
        self.facts.proof.of_device(device.name()).is_some_and(Trial::passed)
    }

    /// Whether jobs here run this library. Without a GPU none runs NCCL, although the image may
    /// configure it. The error says why the answer is unknown.
    pub fn runs(&self, library: Library) -> Result<bool, &'a str> {
        match library {
            Library::Nccl if !self.inside_job => self.facts.host.gpu().required().copied(),
            _ => Ok(true),
        }
    }

    /// The severity of a fault that stops only the jobs that use one port or device. It is a
    /// failure if jobs are known to use that one, and otherwise a warning.
    pub const fn fail_if_used(&self, is_known_to_be_used: bool) -> Severity {
        Severity::fail_if(is_known_to_be_used || self.inside_job)
    }

    /// The severity of a fault of one device. If only devices with another driver pass their
    /// trials, this device is most likely a NIC that jobs do not use.
    pub fn severity_on(&self, device: &Device) -> Severity {
        let working = self.hardware.usable().filter(|other| self.trial_passed(other));
        let drivers: Vec<_> = working.map(|other| &other.sysfs.driver).collect();
        self.fail_if_used(drivers.is_empty() || drivers.contains(&&device.sysfs.driver))
    }

    /// Makes a failure unknown shortly after a boot, when links, modules and device nodes are still
    /// coming up. A job that already runs cannot wait for them.
    pub fn unless_booting(&self, finding: Finding) -> Finding {
        finding.unless_in_doubt(self.boot_doubt())
    }

    /// A sentence that says so, if the host may still be coming up.
    pub fn boot_doubt(&self) -> Option<String> {
        let grace = self.config.boot_grace.as_secs_f64();
        match &self.facts.host.uptime_seconds {
            _ if self.inside_job => None,
            Reading::Value(uptime) if *uptime < grace => {
                Some("The node has only just booted.".into())
            }
            Reading::Fault(fault) if grace > 0.0 => {
                Some(format!("It may have only just booted: {fault}."))
            }
            _ => None,
        }
    }

    /// Makes a hardware failure a warning on a host from which jobs are only submitted.
    pub fn where_jobs_run(&self, finding: Finding) -> Finding {
        // If a running scheduler is asked about, assume that its hook asks, so jobs do run here.
        let asked = self.named.and_then(|name| self.forecast(name));
        let is_hook =
            asked.is_some_and(|it| it.profile.kind == Kind::Scheduler && it.daemon().is_some());
        let is_declared = self.config.declared_roles(self.node.class).is_some();
        if self.node.roles == [Role::Submit] && (is_declared || !is_hook) {
            return finding.at_most(Severity::Warn);
        }
        let doubt = self.node.role_doubt.as_ref();
        finding
            .unless_in_doubt(doubt.map(|why| format!("Whether jobs run here is unknown: {why}.")))
    }

    /// Grades a fault of a device or port, which fails only a booted host that runs jobs.
    pub fn hardware_fault(&self, finding: Finding) -> Finding {
        self.unless_booting(self.where_jobs_run(finding))
    }

    /// Makes a failure unknown if the host's class is unknown, if jobs may not use its device, or if
    /// a silence may be meant for this host.
    pub fn unless_premises_are_in_doubt(&self, finding: Finding) -> Finding {
        let mut classes = self.config.classes.iter();
        let classes_matter = classes
            .any(|it| it.roles.is_some() || it.required_memlock.is_some() || it.rails.is_some());
        let class = self.node.class_doubt.filter(|_| classes_matter);
        let device =
            finding.device.as_ref().and_then(|it| self.hardware.device(it)?.doubt.as_ref());
        let device = device.map(|why| format!("Whether jobs use this device is unknown: {why}."));
        let may_be_silenced = self.facts.host.own_name().is_none()
            && self.config.silences.iter().any(|it| it.hosts.is_some() && it.covers(&finding));
        finding
            .unless_in_doubt(
                may_be_silenced
                    .then(|| "A silence may apply, but the host's name is unknown.".into()),
            )
            .unless_in_doubt(class.map(|why| format!("The host's class is unknown: {why}.")))
            .unless_in_doubt(device)
    }

    /// The silences that are in force on this host now.
    pub fn silences(&self) -> impl Iterator<Item = &Silence> {
        let now = UNIX_EPOCH + Duration::from_secs(self.hardware.time);
        self.config
            .silences
            .iter()
            .filter(move |it| it.is_in_force(self.facts.host.own_name(), now))
    }

    pub fn is_silenced(&self, finding: &Finding) -> bool {
        self.silences().any(|silence| silence.covers(finding))
    }

    /// Applies `rule` to each device that has an active rail, and names the device in the findings.
    pub fn each_device(&self, rule: impl Fn(&Device) -> Option<Finding>) -> Vec<Finding> {
        self.hardware.usable().filter_map(|it| Some(rule(it)?.for_device(it.name()))).collect()
    }
}
