//! A pod has no field for limits, and inherits nothing from the kubelet: it gets what the
//! kubelet's runtime gives any container.

use rdma_health_probes::runtimes::Program;
use serde::Deserialize;

use super::containerd::Containerd;
use super::crio::Crio;
use super::docker::Docker;
use super::prelude::*;
use super::runtime;

const NAME: &str = "kubernetes";

/// The table `[kubernetes]` of the configuration.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    /// Whether pods run as a user other than root. This cannot be detected on the node, and the
    /// default is false because vendors' example pods run as root.
    non_root_pods: bool,
}

pub struct Kubernetes {
    /// The launcher that runs the kubelet's pods, or why that is unknown.
    runtime: Result<&'static str, String>,
    /// That runtime's socket, if the kubelet names one.
    socket: Option<String>,
    non_root_pods: bool,
}

impl Launcher for Kubernetes {
    fn profile() -> Profile<'static> {
        // k3s and MicroK8s have the kubelet inside a program of their own.
        let daemons = ["kubelet", "k3s-server", "k3s-agent", "kubelite"];
        let units = ["kubelet.service", "k3s.service", "k3s-agent.service"];
        let base = Profile::new(NAME, Kind::Scheduler, &daemons, &units).starting("Pods");
        Profile { runs_on_submit_hosts: true, ..runtime::profile(base) }
    }

    fn check_settings(config: &Config) -> Result<NamedPaths, String> {
        config.section::<Settings>(NAME).map(|_| Vec::new())
    }

    fn read(survey: &mut Survey, presence: &Presence) -> Self {
        let Settings { non_root_pods } = survey.config.checked_section(NAME);
        if !presence.may_be_installed() {
            let runtime = Err("no kubelet runs here".into());
            return Self { runtime, socket: None, non_root_pods };
        }
        let kubelet = presence.daemons.first();
        let settings =
            runtime::settings(survey, presence, kubelet, (Program::Kubelet, "kubelet"), &[]);
        let runtimes = [Docker::profile, Crio::profile, Containerd::profile].map(|it| it().name);
        let in_use: Vec<_> = runtimes.into_iter().filter(|it| survey.may_use(it)).collect();
        let has_several =
            |name| survey.presences.iter().any(|it| it.name == name && it.daemons.len() > 1);
        let named = settings.map(|settings| settings.socket);
        let socket = if let Reading::Value(socket) = &named { socket.clone() } else { None };
        let runtime = match (named, &in_use[..]) {
            (Reading::Value(Some(socket)), _) => {
                let file = socket.rsplit('/').next().unwrap_or_default();
                let unknown = format!(
                    "the kubelet's runtime, at {socket}, is not one that rdma-health knows"
                );
                runtimes.into_iter().find(|name| file.contains(name)).ok_or(unknown)
            }
            (Reading::Value(None), [only]) => Ok(*only),
            (_, [only]) if !has_several(*only) => Ok(*only),
            // Without a setting, the kubelet uses containerd's socket.
            (Reading::Value(None), _) => Ok(Containerd::profile().name),
            (Reading::Absent(why), _) => Err(why),
            (Reading::Fault(fault), _) => Err(format!("the kubelet's runtime is unknown: {fault}")),
        };
        Self { runtime, socket, non_root_pods }
    }

    fn socket(&self) -> Option<&str> {
        self.socket.as_deref()
    }

    fn spared_by_ipc_lock(&self) -> Option<&'static str> {
        (!self.non_root_pods).then_some(
            "Pods that are root with IPC_LOCK work, so the node does not fail; if yours are not, \
             set kubernetes.non_root_pods.",
        )
    }

    fn through(&self) -> Option<&'static str> {
        self.runtime.as_ref().ok().copied()
    }

    fn origin(&self, _: &Node, _: &Presence) -> Option<(Chains, Option<Chains>)> {
        self.runtime.as_ref().err().map(|why| (Chains::lost(why), None))
    }

    fn job_cgroup(&self) -> Option<&'static str> {
        Some("/kubepods.slice")
    }
}
