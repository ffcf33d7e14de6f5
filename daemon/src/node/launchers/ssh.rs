//! A login over ssh gets sshd's limits, and then what PAM makes of them.

use rdma_health_probes::reader::{self, Request};
use rdma_health_probes::sshd;

use super::predict::pam;
use super::prelude::*;

const UNITS: [&str; 4] = ["ssh.service", "sshd.service", "ssh.socket", "sshd.socket"];

/// Holds each running sshd, since each can have its own sshd_config, or else the next start.
pub struct Ssh(Vec<Listener>);

struct Listener {
    pid: Option<u32>,
    settings: Reading<sshd::Settings>,
    pam: Option<PamSession>,
}

impl Listener {
    fn read(survey: &mut Survey, presence: &Presence, daemon: Option<&Daemon>) -> Self {
        let pid = daemon.map(|daemon| daemon.process.pid);
        let settings = Reading::from(survey.process(presence, daemon)).and_then(|listener| {
            let part = pid.map(|pid| pid.to_string()).unwrap_or_default();
            survey.sources.read_part("sshd_config", &part, move |roots| {
                let own = sshd::read(&roots.rootfs, Some(&listener));
                // The privileged reader sees only a running sshd's options, not those in a unit.
                let has_options =
                    listener.words.iter().any(|it| it.starts_with("-f") || it.starts_with("-o"));
                if pid.is_none() && has_options {
                    return own;
                }
                reader::or_ask(own, roots, || Request::Sshd { listener: pid })
            })
        });
        let pam = match &settings {
            Reading::Value(sshd::Settings { use_pam: Some((true, _)), pam_service, .. }) => {
                Some(survey.pam_session(pam_service.as_deref().unwrap_or("sshd")))
            }
            _ => None,
        };
        Self { pid, settings, pam }
    }
}

impl Ssh {
    fn listener(&self, daemon: Option<&Daemon>) -> Option<&Listener> {
        self.0.iter().find(|it| it.pid == daemon.map(|daemon| daemon.process.pid))
    }
}

impl Launcher for Ssh {
    fn profile() -> Profile<'static> {
        Profile {
            restart_disturbs: "The restart leaves open sessions alone, with their old limits.",
            job_variable: Some("SSH_CONNECTION"),
            ..Profile::new("ssh", Kind::Login, &["sshd"], &UNITS).starting("Logins over ssh")
        }
    }

    fn daemons(profile: &Profile, processes: &Processes) -> Vec<Process> {
        profile.daemons_among(processes, |process| !process.contained && sshd::is_listener(process))
    }

    fn read(survey: &mut Survey, presence: &Presence) -> Self {
        let read = |daemon| Listener::read(survey, presence, daemon);
        Self(presence.daemons_or_next_start().map(read).collect())
    }

    fn is_installed(&self) -> bool {
        self.0.iter().any(|listener| !listener.settings.is_absent())
    }

    fn apply_to_job(&self, node: &Node, job: &Job, daemon: Option<&Daemon>, env: &mut Environment) {
        let Some(listener) = self.listener(daemon) else {
            return env.limits.lose("sshd_config was not read");
        };
        match (listener.settings.required(), &listener.pam) {
            (Err(why), _) => env.limits.lose(why),
            (Ok(_), Some(session)) => pam::apply(node, session, job.user, env),
            (Ok(sshd::Settings { use_pam: Some((_, at)), .. }), None) => {
                env.limits.note("UsePAM no: limits.conf is not read", at.as_ref());
            }
            (Ok(sshd::Settings { file, .. }), None) => {
                env.limits.note(&format!("{file} has no UsePAM: limits.conf is not read"), None);
            }
        }
    }

    fn pam(&self, daemon: Option<&Daemon>) -> Option<&PamSession> {
        self.listener(daemon)?.pam.as_ref()
    }

    fn job_cgroup(&self) -> Option<&'static str> {
        let mut sessions = self.0.iter().flat_map(|listener| &listener.pam);
        sessions.any(|pam| pam.session.is_known_to(|it| it.systemd)).then_some("/user.slice")
    }
}
