//! What the container runtimes have in common: default limits that replace inherited ones.

use rdma_health_probes::reader::{self, Request};
use rdma_health_probes::runtimes::{self, Program, Settings, Ulimit};

use super::predict::start;
use super::prelude::*;
use crate::node::facts::environment::Refusal;
use crate::text::shell_word;

const IPC_LOCK: &str = "IPC_LOCK frees a container of this limit only if it runs as root: adding \
                        that, or making it privileged, does nothing for another user.";

/// The profile of a runtime whose containers keep running when its daemon restarts.
pub fn profile(base: Profile) -> Profile {
    Profile {
        restart_disturbs: "Running containers and pods keep their old limit until they are made anew, \
                           and none starts during the restart.",
        unlike_a_login: "a container does not read limits.conf",
        on_low_memlock: Some(IPC_LOCK),
        ..base
    }
}

/// How limits are written in one runtime's settings.
pub struct Syntax {
    pub program: Program,
    /// The name under which a report lists these settings as a source.
    pub source: &'static str,
    pub profile: fn() -> Profile<'static>,
    /// The words that precede a file's path when a report cites the setting: "default_ulimits of".
    pub setting: &'static str,
    /// Makes the `sed -z -E` script that sets a resource's limit in the file. `None` is unlimited.
    pub edit: fn(Resource, Option<u64>) -> String,
}

/// The sed script for settings that are a list of `"NAME=SOFT:HARD"`.
pub fn edit_list(resource: Resource, target: Option<u64>) -> String {
    let (name, value) = (resource.name(), signed(target));
    format!(r"s/\b{name}=[-+0-9:]+/{name}={value}:{value}/g")
}

pub fn signed(target: Option<u64>) -> String {
    target.map_or("-1".into(), |number| number.to_string())
}

/// The settings of one running daemon, or of the next start of a stopped one.
pub struct Defaults {
    syntax: &'static Syntax,
    pub settings: Reading<Settings>,
    pub pid: Option<u32>,
    /// The service that must be restarted for a change to take effect.
    pub unit: Option<String>,
}

impl Defaults {
    /// `implied` holds the options that the daemon's environment variables set.
    pub fn read(
        survey: &mut Survey,
        presence: &Presence,
        daemon: Option<&Daemon>,
        syntax: &'static Syntax,
        implied: &[String],
    ) -> Self {
        Self {
            syntax,
            settings: settings(survey, presence, daemon, (syntax.program, syntax.source), implied),
            pid: daemon.map(|daemon| daemon.process.pid),
            unit: daemon.and_then(|it| it.unit.clone()),
        }
    }

    /// Applies what the settings mean for the whole job: the loss of CAP_IPC_LOCK, or a refusal to
    /// start it. Returns `None` if the settings in force are unknown.
    pub fn usable_settings(&self, job: &mut Environment) -> Option<&Settings> {
        job.ipc_lock &= self.settings.is_known_to(|settings| settings.ipc_lock);
        let settings = self.settings.required().inspect_err(|why| job.limits.lose(why)).ok()?;
        if let Some(file) = &settings.changed {
            let program = self.syntax.program;
            let why =
                format!("{file} has changed since {program} started, which reads it only then");
            for resource in Resource::ALL {
                let fix = self.then_restart(Fix::advice(format!("Have {program} read it.")));
                job.limits[resource].set(&why, None, Bounds::UNKNOWN, Remedy::Ready(Box::new(fix)));
            }
            return None;
        }
        if let Some(why) = settings.refusal.clone() {
            let fix = self.then_restart(Fix::advice("Correct that."));
            job.refusal = Some(Refusal { why, fix });
        }
        Some(settings)
    }

    pub fn apply(&self, node: &Node, job: &mut Environment) {
        let Some(settings) = self.usable_settings(job) else { return };
        for ulimit in &settings.ulimits {
            self.set(node, ulimit, job);
        }
        if let Some(caveat) = &settings.caveat {
            job.limits.note(caveat, None);
        }
    }

    pub fn place(&self, ulimit: &Ulimit) -> String {
        match &ulimit.file {
            Some(file) => format!("the {} {file}", self.syntax.setting),
            None => format!("the options of {}", self.syntax.program),
        }
    }

    /// Applies one default limit. If the kernel would refuse it, the container does not start.
    pub fn set(&self, node: &Node, ulimit: &Ulimit, job: &mut Environment) {
        let (resource, bounds) = (ulimit.resource, ulimit.bounds);
        let is_nofile = resource == Resource::Nofile;
        if is_nofile && bounds.hard.is_some_and(|hard| node.exceeds_nr_open(hard)) {
            self.refuse(node, ulimit, "is above fs.nr_open", job);
        } else if bounds.soft > bounds.hard {
            self.refuse(node, ulimit, "has a soft limit above its hard one", job);
        } else {
            job.limits[resource].set(self.place(ulimit), None, bounds, Remedy::Launcher);
        }
    }

    pub fn refuse(&self, node: &Node, ulimit: &Ulimit, flaw: &str, job: &mut Environment) {
        let resource = ulimit.resource;
        let why = format!("{} in {} {flaw}", resource.name(), self.place(ulimit));
        let target = (resource == Resource::Nofile).then(|| node.ample_nofile());
        job.refusal = Some(Refusal { why, fix: self.raise(resource, target) });
    }

    /// The settings, if they could be read. Dropping the error is safe, because [`Self::apply`]
    /// then marks every limit as unknown.
    pub fn known(&self) -> Option<&Settings> {
        self.settings.required().ok()
    }

    pub fn raise(&self, resource: Resource, target: Option<u64>) -> Fix {
        let Some(ulimit) = self.known().and_then(|it| it.ulimit(resource)) else {
            return Fix::default();
        };
        let value = target.map_or("no limit".into(), |number| number.to_string());
        let (name, place) = (resource.name(), self.place(ulimit));
        let fix = Fix::advice(format!("Set both bounds of {name} to {value} in {place}."));
        self.then_restart(match &ulimit.file {
            Some(file) => fix.run(format!(
                "sed -i --follow-symlinks -z -E {} {}",
                shell_word(&(self.syntax.edit)(resource, target)),
                shell_word(file)
            )),
            None => fix,
        })
    }

    fn then_restart(&self, mut fix: Fix) -> Fix {
        if let Some(unit) = &self.unit {
            return (self.syntax.profile)().then_restart(fix, unit);
        } else if self.pid.is_some() {
            fix.summary += &format!(" Then restart {}.", self.syntax.program);
        }
        fix
    }
}

pub fn settings(
    survey: &mut Survey,
    presence: &Presence,
    daemon: Option<&Daemon>,
    (program, source): (Program, &'static str),
    implied: &[String],
) -> Reading<Settings> {
    let mut process = match survey.process(presence, daemon) {
        Ok(process) => process,
        Err(fault) => return Reading::Fault(fault),
    };
    let pid = daemon.map(|daemon| daemon.process.pid);
    // The privileged reader sees only a running daemon's command line, so it cannot help if options
    // come from a unit or from the environment.
    let reader_knows = implied.is_empty() && (pid.is_some() || process.words.len() < 2);
    process.words.splice(..0, implied.iter().cloned());
    let part = pid.map(|pid| pid.to_string()).unwrap_or_default();
    survey.sources.read_part(source, &part, move |roots| {
        match runtimes::read(roots, program, &process) {
            own if reader_knows => reader::or_ask(own, roots, || Request::Runtime { program, pid }),
            own => own,
        }
    })
}

/// A Go program raises its own soft nofile limit to the hard one, or to one less, but gives its
/// children the soft limit that it was started with: see Go's syscall/rlimit.go.
pub fn restore_nofile(node: &Node, own: &dyn Launcher, daemon: Option<&Daemon>, job: &mut Chains) {
    let Some(Daemon { process, unit }) = daemon else { return };
    let Bounds { soft: Some(Limit::Finite(soft)), hard: Some(Limit::Finite(hard)) } =
        process.limits.nofile
    else {
        return;
    };
    let started = unit.as_ref().map(|unit| start::next(node, own, unit).nofile);
    let why = format!("{} hands down the soft limit that it was started with", process.name);
    match started.filter(|it| it.bounds().hard == process.limits.nofile.hard) {
        _ if soft.saturating_add(1) < hard => {}
        Some(started) if started.bounds() == job.nofile.bounds() => {}
        Some(started) => {
            job.nofile = started;
            job.nofile.note(why, None);
        }
        None => job.nofile.adjust(why, None, Bounds { soft: None, ..job.nofile.bounds() }),
    }
}
