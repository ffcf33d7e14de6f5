//! Finds the container or pod of a process from files that any user can read, asking no runtime.

use std::path::Path;

use crate::processes::{self, CAP_IPC_LOCK, Process};
use crate::root::list;
use crate::{Reading, Root, attribute};

/// The prefixes that runtimes give a container's id in the name of its control group.
const PREFIXES: [(&str, Runtime); 7] = [
    ("docker-", Runtime::Docker),
    ("cri-containerd-", Runtime::Containerd),
    ("nerdctl-", Runtime::Containerd),
    ("libpod-", Runtime::Podman),
    ("libpod-payload-", Runtime::Podman),
    ("crio-", Runtime::Crio),
    ("containerd-", Runtime::Containerd),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Runtime {
    Docker,
    Containerd,
    Podman,
    Crio,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Container {
    pub runtime: Option<Runtime>,
    /// The container's id, which has 64 hexadecimal digits.
    pub id: Option<String>,
    pub pod_uid: Option<String>,
}

impl Container {
    /// Finds a process's container from its cgroup path, taking the outermost if containers nest.
    /// The host can itself be a container, so the container that `init` is in does not count.
    pub fn by_cgroup(process: &Process, init: Option<&Process>) -> Option<Self> {
        let hosts = init.and_then(|it| it.cgroup.systemd.as_deref()).unwrap_or_default();
        let path = process.cgroup.systemd.as_deref()?;
        // If containerd and kubelet use different cgroup drivers, containerd writes
        // `SLICE:cri-containerd:ID`.
        let parts: Vec<&str> = path.split(['/', ':']).collect();
        let is_the_hosts =
            |part: &&str| runtime_and_id(part).is_some_and(|(_, id)| hosts.contains(id));
        let parts = &parts[parts.iter().rposition(is_the_hosts).map_or(0, |at| at + 1)..];
        let (at, (runtime, id)) =
            parts.iter().enumerate().find_map(|(at, part)| Some((at, runtime_and_id(part)?)))?;
        let above = parts[..at].last().copied();
        let runtime = runtime.or(match above {
            Some("docker") => Some(Runtime::Docker),
            Some("cri-containerd") => Some(Runtime::Containerd),
            _ => None,
        });
        // Users can name groups below their own slice freely, so a pod's name there is not trusted.
        let pod_uid = parts[..at].iter().find_map(|part| pod_uid(part));
        let pod_uid = pod_uid.filter(|_| !parts.contains(&"user.slice"));
        Some(Self { runtime, id: Some(id.into()), pod_uid })
    }

    /// Finds the runtime from a monitor, such as containerd-shim, among a process's ancestors. This
    /// detects containers started by `ctr`, or by Podman without control groups.
    pub fn by_descent(ancestors: &[Process]) -> Option<Self> {
        let runtime = ancestors.iter().find_map(|ancestor| match ancestor.name.as_str() {
            "containerd-shim" => Some(Runtime::Containerd),
            "conmon" => Some(Runtime::Podman),
            _ => None,
        })?;
        Some(Self { runtime: Some(runtime), ..Self::default() })
    }

    /// The pod's `NAMESPACE/NAME`, taken from the names of kubelet's log files. `/var/log/pods` is
    /// tried second, because newer kubelets let only root read it.
    pub fn pod_name(&self, root: &Root) -> Option<String> {
        let (uid, id) = (self.pod_uid.as_ref()?, self.id.as_ref()?);
        let find = |directory: &str, end: String| {
            let names = list(&root.resolve(directory)).ok()?;
            let mut words = names.iter().find(|name| name.ends_with(&end))?.split('_');
            Some([words.next()?, words.next()?].map(String::from))
        };
        // The names come from logSymlink and BuildPodLogsDirectory in kubelet's kuberuntime.
        let by_id = find("/var/log/containers", format!("-{id}.log"));
        let by_id = by_id.map(|[name, namespace]| [namespace, name]);
        Some(by_id.or_else(|| find("/var/log/pods", format!("_{uid}")))?.join("/"))
    }
}

fn is_hexadecimal(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Parses one part of a cgroup path into a runtime and a container id. The group of a container's
/// monitor process, such as `libpod-conmon-ID.scope`, gives `None`.
fn runtime_and_id(part: &str) -> Option<(Option<Runtime>, &str)> {
    let part = part.strip_suffix(".scope").unwrap_or(part);
    let prefixes = PREFIXES.iter().map(|&(prefix, runtime)| (prefix, Some(runtime)));
    prefixes.chain([("", None)]).find_map(|(prefix, runtime)| {
        Some((runtime, part.strip_prefix(prefix).filter(|id| is_hexadecimal(id, 64))?))
    })
}

/// Parses `podUID`, or `kubepods-burstable-podUID.slice`, in which the UID has `_` for each `-`.
/// The UID of a static pod has no dashes.
fn pod_uid(part: &str) -> Option<String> {
    let uid = match part.strip_suffix(".slice") {
        Some(slice) => slice.rsplit_once("-pod")?.1.replace('_', "-"),
        None => part.strip_prefix("pod")?.into(),
    };
    is_hexadecimal(&uid.replace('-', ""), 32).then_some(uid)
}

/// A process's capabilities. They lift the kernel's limits only in the initial user namespace.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Privileges {
    /// Whether the process is outside the initial user namespace.
    pub user_namespace: bool,
    /// Whether CAP_IPC_LOCK is in the bounding set, which helps only a process that runs as root.
    pub granted_ipc_lock: bool,
    /// Whether CAP_SYS_ADMIN is effective in the initial user namespace, as in a privileged pod.
    pub administers: bool,
}

pub fn privileges(procfs: &Path, pid: u32) -> Reading<Privileges> {
    const CAP_SYS_ADMIN: u64 = 1 << 21;
    let user_namespace = !processes::is_in_initial_user_namespace(&procfs.join(pid.to_string()))?;
    let file = procfs.join(format!("{pid}/status"));
    let status = attribute::lines(&file)?;
    let mask = |key: &str| {
        let text = status.lines().find_map(|line| line.strip_prefix(key));
        text.and_then(|text| u64::from_str_radix(text.trim(), 16).ok())
            .ok_or_else(|| attribute::cut_short(&file))
    };
    Ok(Privileges {
        user_namespace,
        granted_ipc_lock: mask("CapBnd:")? & CAP_IPC_LOCK != 0,
        administers: mask("CapEff:")? & CAP_SYS_ADMIN != 0 && !user_namespace,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cgroup::Membership;
    use crate::root::tree;

    const UID: &str = "0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0";

    /// Makes a process in `cgroup`, where `ID` and `OTHER` stand for two container ids, `UID` for a
    /// pod's UID, and `U_ID` for that UID with underscores in place of dashes.
    fn process(cgroup: &str) -> Process {
        let cgroup = cgroup.replace("U_ID", &UID.replace('-', "_")).replace("UID", UID);
        let cgroup = cgroup.replace("ID", &"a".repeat(64)).replace("OTHER", &"b".repeat(64));
        let lines = if cgroup.starts_with('/') { format!("0::{cgroup}\n") } else { cgroup };
        Process { cgroup: Membership::parse(&lines), ..Process::default() }
    }

    fn describe(container: Option<Container>) -> String {
        container.map_or("host".into(), |Container { runtime, id, pod_uid }| {
            assert_eq!(id, Some("a".repeat(64)));
            assert!(pod_uid.as_ref().is_none_or(|uid| uid == UID), "{pod_uid:?}");
            runtime.map_or("?".into(), |it| it.to_string()) + pod_uid.map_or("", |_| " pod")
        })
    }

    #[test]
    fn each_runtime_is_known_under_each_driver() {
        for (cgroup, expected) in [
            ("/system.slice/docker-ID.scope", "docker"),
            ("/docker/ID", "docker"),
            (
                "5:rdma:/\n1:name=systemd:/docker/ID\n0::/system.slice/containerd.service\n",
                "docker",
            ),
            ("/user.slice/user-7.slice/user@7.service/user.slice/docker-ID.scope", "docker"),
            ("/system.slice/nerdctl-ID.scope", "containerd"),
            ("/default/ID", "?"),
            ("/machine.slice/libpod-ID.scope/container", "podman"),
            ("/libpod_parent/libpod-ID", "podman"),
            ("/system.slice/train.service/libpod-payload-ID", "podman"),
            ("/user.slice/user-7.slice/user@7.service/user.slice/libpod-ID.scope", "podman"),
            ("/kubepods.slice/kubepods-podU_ID.slice/crio-ID.scope/container", "crio pod"),
            ("/kubepods/burstable/podUID/crio-ID", "crio pod"),
            ("/kubepods/besteffort/podUID/ID", "? pod"),
            (
                "/system.slice/containerd.service/kubepods-burstable-podU_ID.slice:cri-containerd:ID",
                "containerd pod",
            ),
            // These are the paths that a daemon sees from a pod with its own cgroup namespace.
            ("/../../kubepods-burstable-podU_ID.slice/cri-containerd-ID.scope", "containerd pod"),
            ("/../../podUID/ID", "? pod"),
            ("/../../../../system.slice/docker-ID.scope", "docker"),
            ("/../../../../system.slice/containerd.service", "host"),
            // A nested container or pod counts as part of the outer container.
            ("/kubepods/podUID/ID/system.slice/docker-OTHER.scope", "? pod"),
            ("/docker/ID/kubepods/podUID/OTHER", "docker"),
            ("/user.slice/user-7.slice/user@7.service/podUID/ID", "?"),
            ("/machine.slice/libpod-conmon-ID.scope", "host"),
            ("/kubepods.slice/kubepods-podU_ID.slice/crio-conmon-ID.scope", "host"),
            ("/system.slice/docker.service", "host"),
        ] {
            assert_eq!(
                describe(Container::by_cgroup(&process(cgroup), None)),
                expected,
                "{cgroup}"
            );
        }
    }

    #[test]
    fn a_host_that_is_a_container_does_not_count_as_one() {
        let init = process("/docker/OTHER/init.scope");
        let seen = |cgroup| describe(Container::by_cgroup(&process(cgroup), Some(&init)));
        assert_eq!(seen("/docker/OTHER/system.slice/ssh.service"), "host");
        assert_eq!(seen("/docker/OTHER/kubepods/podUID/ID"), "? pod");
    }

    #[test]
    fn a_pod_is_named_by_either_directory_of_logs() {
        let pod = Container::by_cgroup(&process("/kubepods/podUID/ID"), None).unwrap();
        let name = |file: String| pod.pod_name(&tree(&[(&file, "")]).1);
        let log = |id: &str| format!("/var/log/containers/train-0_ml_main-{}.log", id.repeat(64));
        assert_eq!(name(log("a")).unwrap(), "ml/train-0");
        assert_eq!(name(format!("/var/log/pods/ml_train-0_{UID}/main")).unwrap(), "ml/train-0");
        assert_eq!(name(log("b")), None);
    }

    #[test]
    fn capabilities_count_only_in_the_initial_user_namespace() {
        let read = |effective: &str, map: &str| {
            let status = format!("CapEff:\t{effective}\nCapBnd:\t000001ffffffffff\n");
            let (procfs, _) = tree(&[("/7/status", &status), ("/7/uid_map", map)]);
            let found = privileges(procfs.path(), 7).unwrap();
            (found.administers, found.user_namespace, found.granted_ipc_lock)
        };
        assert_eq!(read("000001ffffffffff", "0 0 4294967295\n"), (true, false, true));
        assert_eq!(read("000001ffffffffff", "0 1000 1\n"), (false, true, true));
        assert_eq!(read("0000000000000000", "0 0 4294967295\n"), (false, false, true));
    }
}
