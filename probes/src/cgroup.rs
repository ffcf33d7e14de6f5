//! Control groups: a process's unit, and the limits of the rdma controller (v1 and v2).

use std::path::Path;

use crate::{Fault, Optional, Reading, attribute};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Membership {
    /// The group's path in the hierarchy that systemd manages.
    pub systemd: Option<String>,
    /// The group's path in the hierarchy that has the rdma controller.
    pub rdma: Option<String>,
    /// The group's path in every hierarchy. Schedulers name their jobs in some of them.
    pub paths: Vec<String>,
}

impl Membership {
    /// Parses the `ID:CONTROLLERS:PATH` lines of `/proc/PID/cgroup`. Version 2 has the id 0.
    pub(crate) fn parse(text: &str) -> Self {
        let groups = || {
            text.lines().filter_map(|line| {
                let (id, rest) = line.split_once(':')?;
                rest.split_once(':').map(|(controllers, path)| (id, controllers, path))
            })
        };
        let path = |controller: &str| {
            let v1 = groups().find(|group| group.1.split(',').any(|name| name == controller));
            let group = v1.or_else(|| groups().find(|group| group.0 == "0"));
            group.map(|group| from_common_ancestor(group.2).to_owned())
        };
        let paths = groups().map(|group| group.2.into()).collect();
        Self { systemd: path("name=systemd"), rdma: path("rdma"), paths }
    }

    /// The system service that the process is in. Login sessions and users' own services have none.
    pub fn service(&self) -> Option<&str> {
        let path = self.systemd.as_deref().filter(|path| !path.starts_with("/user.slice"))?;
        path.split('/').find(|part| part.ends_with(".service"))
    }
}

/// Strips the leading `/..` parts that paths have inside a cgroup namespace. Seen from a pod, the
/// paths of the host's services and sessions climb to the root, so the rest is the host's path.
fn from_common_ancestor(mut path: &str) -> &str {
    while let Some(rest) = path.strip_prefix("/..") {
        match rest {
            "" => return "/",
            _ if rest.starts_with('/') => path = rest,
            _ => break,
        }
    }
    path
}

/// One finite entry of an `rdma.max`.
#[derive(Clone, Debug, PartialEq)]
pub struct RdmaLimit {
    /// The path of the `rdma.max` file on the host.
    pub file: String,
    pub device: String,
    /// The limited resource: `hca_handle` or `hca_object`.
    pub key: String,
    pub max: u64,
    pub current: u64,
}

/// Whether the host uses only cgroup version 2.
pub fn uses_version_2(sysfs: &Path) -> Reading<bool> {
    attribute::exists(&sysfs.join("fs/cgroup/cgroup.controllers"))
}

/// The limits on a group and on its ancestors, all of which the kernel enforces
/// (kernel/cgroup/rdma.c, rdmacg_try_charge).
pub fn rdma_limits(sysfs: &Path, group: &str) -> Reading<Vec<RdmaLimit>> {
    let is_version_1 = !uses_version_2(sysfs)? && attribute::exists(&sysfs.join("fs/cgroup/rdma"))?;
    let mount = if is_version_1 { "fs/cgroup/rdma" } else { "fs/cgroup" };
    let mut limits = Vec::new();
    for ancestor in Path::new(group.trim_start_matches('/')).ancestors() {
        let directory = Path::new(mount).join(ancestor);
        let shown = |name| Path::new("/sys").join(&directory).join(name).display().to_string();
        let read = |name| match attribute::text(&sysfs.join(&directory).join(name)).optional()? {
            Some(text) if !text.is_empty() && !text.ends_with('\n') => {
                Err(Fault::malformed(shown(name), "cut short"))
            }
            text => Ok(text),
        };
        let Some(max) = read("rdma.max")? else { continue };
        // The kernel writes a line for every device, so an empty file means a failed read.
        if max.is_empty() && crate::devices::names(sysfs).is_ok_and(|names| !names.is_empty()) {
            return Err(Fault::malformed(shown("rdma.max"), "lists no device"));
        }
        if entries(&max).next().is_none() {
            continue;
        }
        let current = read("rdma.current")?.unwrap_or_default();
        for (device, key, max) in entries(&max) {
            let used = entries(&current).find(|entry| (entry.0, entry.1) == (device, key));
            let (file, current) = (shown("rdma.max"), used.map_or(0, |entry| entry.2));
            limits.push(RdmaLimit { file, device: device.into(), key: key.into(), max, current });
        }
    }
    Ok(limits)
}

/// The device, key and value of each finite limit in lines like `mlx5_0 hca_handle=2`.
fn entries(text: &str) -> impl Iterator<Item = (&str, &str, u64)> {
    text.lines().flat_map(|line| {
        let mut words = line.split_whitespace();
        let device = words.next().unwrap_or_default();
        words.filter_map(move |word| {
            let (key, value) = word.split_once('=')?;
            Some((device, key, value.parse().ok()?))
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::tree;

    #[test]
    fn ancestors_count_in_both_versions() {
        for mount in ["fs/cgroup", "fs/cgroup/rdma"] {
            let (sysfs, _) = tree(&[
                (&format!("{mount}/a/rdma.max"), "mlx5_0 hca_handle=2 hca_object=max \n"),
                (&format!("{mount}/a/rdma.current"), "mlx5_0 hca_handle=1 hca_object=9 \n"),
                (&format!("{mount}/a/b/rdma.max"), "mlx5_0 hca_handle=max hca_object=max \n"),
            ]);
            let (file, device, key) =
                (format!("/sys/{mount}/a/rdma.max"), "mlx5_0".into(), "hca_handle".into());
            assert_eq!(
                rdma_limits(sysfs.path(), "/a/b").unwrap(),
                [RdmaLimit { file, device, key, max: 2, current: 1 }]
            );
        }
    }

    #[test]
    fn paths_are_the_hosts_own_when_seen_from_a_pod() {
        let seen = |path: &str| Membership::parse(&format!("0::{path}\n"));
        let service = seen("/../../../../system.slice/ssh.service");
        assert_eq!(service.rdma.as_deref(), Some("/system.slice/ssh.service"));
        assert_eq!(seen("/../../user.slice/user-7.slice/user@7.service/a.scope").service(), None);
        assert_eq!(seen("/../..").rdma.as_deref(), Some("/"));
    }

    #[test]
    fn version_1_has_a_path_in_each_hierarchy() {
        let text = "5:rdma:/\n3:cpuset:/slurm/uid_7/job_42/step_0\n1:name=systemd:/system.slice/slurmd.service\n";
        let groups = Membership::parse(text);
        assert_eq!(groups.service(), Some("slurmd.service"));
        assert_eq!(groups.rdma.as_deref(), Some("/"));
        assert_eq!(groups.paths[1], "/slurm/uid_7/job_42/step_0");
    }
}
