//! A login over ssh gets sshd's limits, and then what PAM makes of them.

use super::{Kind, Launcher, inheriting};
use crate::launchers::predict::{Chains, EachChain, Job, Node, pam};

pub const NAME: &str = "ssh";
const UNITS: [&str; 4] = ["ssh.service", "sshd.service", "ssh.socket", "sshd.socket"];

pub fn launcher() -> Launcher<'static> {
    Launcher {
        restart_disturbs: "The restart leaves open sessions alone, with their old limits.",
        for_job,
        ..inheriting(NAME, "Logins over ssh", Kind::Login, &["sshd"], &UNITS)
    }
}

fn for_job(node: &Node, job: &Job, chains: &mut Chains) {
    match &node.facts.sshd {
        Some(Ok(settings)) => match &settings.use_pam {
            Some((true, _)) => pam::apply(node, node.facts.sshd_pam.as_ref(), job.user, chains),
            Some((false, at)) => chains.note("UsePAM no: limits.conf is not read", at.as_ref()),
            None => {
                let source = format!("{} has no UsePAM: limits.conf is not read", settings.file);
                chains.note(&source, None);
            }
        },
        Some(Err(fault)) => chains.lose(&fault.detail),
        None => chains.lose("sshd_config was not read"),
    }
}
