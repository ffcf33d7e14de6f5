//! The commands that raise a limit where it was set.

use rdma_health_probes::{Location, limits_conf};

use super::Case;
use crate::node::facts::chain::{Chain, PamRemedy, Remedy};
use crate::node::launchers::predict::Forecast;
use crate::node::launchers::{Kind, Propagating};
use crate::report::{Fix, FixHost, Limit, Resource};
use crate::text::shell_word;

const DROP_IN: &str = "zz-rdma-health.conf";
pub const MODULE_OPTIONS: &str = "/etc/modprobe.d/zz-rdma-health.conf";

struct Raise<'a> {
    case: &'a Case<'a>,
    forecast: &'a Forecast<'a>,
    resource: Resource,
    /// The value to raise the limit to. `None` stands for unlimited.
    target: Option<u64>,
}

pub fn raise(case: &Case, forecast: &Forecast, resource: Resource, chain: &Chain) -> Fix {
    let hard = chain.bounds().hard.and_then(Limit::finite).unwrap_or(0);
    let nofile = case.node.ample_nofile().max(hard);
    let target = (resource == Resource::Nofile).then_some(nofile);
    Raise { case, forecast, resource, target }.at(&chain.remedy)
}

impl Raise<'_> {
    fn value(&self, no_limit: &str) -> String {
        self.target.map_or(no_limit.into(), |number| number.to_string())
    }

    fn at(&self, remedy: &Remedy) -> Fix {
        match remedy {
            Remedy::Manager { after } => self.manager(after.as_deref()),
            Remedy::Unit { unit, after, ulimit } => {
                self.unit(unit, after.as_deref(), ulimit.as_ref())
            }
            Remedy::Process => self.process(),
            Remedy::Pam(pam) => self.pam(pam),
            Remedy::Launcher => self.launcher(),
            Remedy::LauncherAnd(other) => self.launcher().and(self.at(other)),
            Remedy::Ready(fix) => Fix::clone(fix),
            Remedy::Submitter => self.submitter(),
            Remedy::None => {
                Fix::advice(format!("Raise it where it is set, to {}.", self.value("unlimited")))
            }
        }
    }

    fn launcher(&self) -> Fix {
        let daemon = self.forecast.daemon();
        let mut fixes =
            self.forecast.launchers().map(|it| it.raise(self.resource, self.target, daemon));
        fixes.find(|fix| *fix != Fix::default()).unwrap_or_default()
    }

    fn submitter(&self) -> Fix {
        let or = self.forecast.profile.propagating.map_or(String::new(), |terms| {
            let Propagating { opt_out, except_key: key, file, .. } = terms;
            format!(", or submit with {opt_out}. {key}=MEMLOCK in {file} ends this for everyone")
        });
        let summary = format!("Raise `ulimit -l` in the shell that submits the job{or}.");
        Fix { host: FixHost::Controller, ..Fix::advice(summary) }
    }

    fn manager(&self, after: Option<&str>) -> Fix {
        let directory = "/etc/systemd/system.conf.d";
        let file = drop_in(directory, after);
        let line = format!("DefaultLimit{}={}", self.resource.constant(), self.value("infinity"));
        let summary = format!(
            "Set {line} in {file}, which belongs in the node image. Each service gets it at its \
             next start."
        );
        Fix::advice(summary)
            .run(format!("mkdir -p {directory}"))
            .run(append(&file, &["[Manager]", &line]))
            .run("systemctl daemon-reexec")
    }

    fn unit(&self, unit: &str, after: Option<&str>, ulimit: Option<&Location>) -> Fix {
        let line = format!("Limit{}={}", self.resource.constant(), self.value("infinity"));
        let also =
            match ulimit {
                None => Fix::default(),
                Some(at) if at.file.contains("/lib/systemd/") => Fix::advice(format!(
                    "Override ExecStart there too, without the ulimit of {at}."
                )),
                Some(at) => Fix::advice(format!("Raise the ulimit at {at} too."))
                    .run(rewrite_ulimit(self.resource, &self.value("unlimited"), at)),
            };
        in_unit(self.forecast, unit, after, &[&line], also)
    }

    fn process(&self) -> Fix {
        let launcher = &self.forecast.profile;
        let Some(daemon) = self.forecast.daemon().filter(|_| launcher.kind != Kind::Caller) else {
            return Fix::advice(
                "Raise it with ulimit. If the hard limit forbids that, take any `ulimit` out of the \
                 script, ~/.bashrc and ~/.profile, and start anew: a process keeps the limits that \
                 it started with.",
            );
        };
        let (pid, resource) = (daemon.process.pid, self.resource.name());
        let in_place = format!("prlimit --pid {pid} --{resource}={}", self.value("unlimited"));
        if launcher.kind == Kind::Private {
            let owner = self.case.user_name(daemon.process.uid);
            let summary = format!(
                "Have {owner} restart {} (pid {pid}) from a shell that has no such limit, or raise its limit in place.",
                launcher.name
            );
            return Fix::advice(summary).run(in_place);
        }
        if let Some(contained) = self.case.facts.processes.containers.get(&pid) {
            let from_now_on = match contained.is_pod() {
                true => format!(
                    "Its pod's spec has no ulimits, so for the next pod put `ulimit -{} {}` first in \
                     the image's entry point, or raise the container runtime's limit.",
                    ulimit_letter(self.resource),
                    self.value("unlimited")
                ),
                false => format!(
                    "From now on, start its container with `--ulimit {resource}={0}:{0}`.",
                    self.value("-1")
                ),
            };
            return Fix::advice(format!("Raise its limit in place. {from_now_on}")).run(in_place);
        }
        let next = self.forecast.next_start().map(|next| &next[self.resource]);
        let target = self.target.map_or(Limit::Unlimited, Limit::Finite);
        let too_low = next.filter(|next| next.bounds().soft.is_some_and(|soft| soft < target));
        let fix = match (too_low, &daemon.unit) {
            (Some(next), Some(_)) => return self.at(&next.remedy),
            (None, Some(unit)) if next.is_some_and(|next| next.bounds().soft.is_some()) => {
                let fix = Fix::advice(format!("Restart {unit}, whose settings are right."));
                return launcher.then_restart(fix.run("systemctl daemon-reload"), unit);
            }
            (Some(next), None) => self.at(&next.remedy).without_restart(),
            (None, _) => Fix::default(),
        };
        let advice = "Raise the running daemon's limit in place, and from now on start it as a \
                      service that sets the limit.";
        fix.and(Fix::advice(advice).run(in_place))
    }

    fn pam(&self, pam: &PamRemedy) -> Fix {
        let drop_in = || drop_in(limits_conf::DIRECTORY, pam.after.as_deref());
        let file = pam.conf.clone().unwrap_or_else(drop_in);
        let (resource, value) = (self.resource.name(), self.value("unlimited"));
        let mut fix = Fix::advice(format!(
            "Set {resource} to {value} for {} in {file}, which belongs in the node image. Sessions that \
             are open keep their old limit.",
            if pam.soft_domain == "*" { "all" } else { &pam.soft_domain }
        ));
        if let Some(at) = &pam.exemption {
            let advice = format!("Comment out {at}, which turns pam_limits off.");
            let sed =
                format!("sed -i --follow-symlinks '{}s/^/#/' {}", at.line, shell_word(&at.file));
            fix = fix.and(Fix::advice(advice).run(sed));
        }
        let soft = format!("{} soft {resource} {value}", pam.soft_domain);
        let hard = format!("{} hard {resource} {value}", pam.hard_domain);
        match pam.conf {
            // The empty line is needed in case the file does not end with a newline.
            Some(_) => fix.run(append(&file, &["", &soft, &hard])),
            None => fix
                .run(format!("mkdir -p {}", limits_conf::DIRECTORY))
                .run(append(&file, &[&soft, &hard])),
        }
    }
}

/// A fix that adds `lines` to a unit through a drop-in, carries out the fix `also`, and reloads
/// systemd. If the daemon runs, it is restarted.
pub fn in_unit(
    forecast: &Forecast,
    unit: &str,
    after: Option<&str>,
    lines: &[&str],
    also: Fix,
) -> Fix {
    // A socket-activated service starts anew for each connection, so change its template unit.
    let owner = match unit.split_once('@') {
        Some((template, _)) if forecast.daemon().is_none() => format!("{template}@.service"),
        _ => unit.into(),
    };
    let directory = format!("/etc/systemd/system/{owner}.d");
    let file = drop_in(&directory, after);
    let summary =
        format!("Set {} in {file}, which belongs in the node image.", lines.join(" and "));
    let fix = Fix::advice(summary)
        .run(format!("mkdir -p {}", shell_word(&directory)))
        .run(append(&file, &[&["[Service]"], lines].concat()))
        .and(also)
        .run("systemctl daemon-reload");
    if forecast.daemon().is_none() { fix } else { forecast.profile.then_restart(fix, unit) }
}

pub const fn ulimit_letter(resource: Resource) -> char {
    match resource {
        Resource::Memlock => 'l',
        Resource::Nofile => 'n',
        Resource::Stack => 's',
        Resource::As => 'v',
        Resource::Nproc => 'u',
    }
}

/// A command that changes the value in a `ulimit` call only. Another command on the same line may
/// have the same option.
pub fn rewrite_ulimit(resource: Resource, value: &str, at: &Location) -> String {
    let letter = ulimit_letter(resource);
    let option = format!(r"ulimit[^;&|#]*\s-[SH]*{letter}[SH]*(\s+-[SH])?\s+");
    let edit = format!(r#"{}s/({option}["']?)[^[:space:];&|"']+/\1{value}/g"#, at.line);
    format!("sed -i --follow-symlinks -E {} {}", shell_word(&edit), shell_word(&at.file))
}

/// A file name in `directory` that sorts after the file `after`. Drop-ins are read in the order of
/// their names, and the last one wins.
fn drop_in(directory: &str, after: Option<&str>) -> String {
    let rival = after.filter(|file| file.contains(".d/")).and_then(|file| file.rsplit('/').next());
    match rival {
        Some(rival) if rival > DROP_IN => format!("{directory}/{rival}-rdma-health.conf"),
        _ => format!("{directory}/{DROP_IN}"),
    }
}

pub fn load_module(name: &str) -> Fix {
    Fix::advice(format!("Load {name}, now and at boot."))
        .run(format!("modprobe {name}"))
        .run(append("/etc/modules-load.d/rdma-health.conf", &[name]))
}

pub fn append(file: &str, lines: &[&str]) -> String {
    let lines: Vec<String> = lines.iter().map(|line| shell_word(line)).collect();
    format!("printf '%s\\n' {} >>{}", lines.join(" "), shell_word(file))
}
