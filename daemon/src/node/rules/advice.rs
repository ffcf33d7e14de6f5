//! What the job's owner can do about a finding without root, in the place where the job runs.

use itertools::Itertools;

use super::{MeasuredJob, fix, job_ports};
use crate::node::facts::chain::Remedy;
use crate::node::facts::process_env::Container;
use crate::node::launchers::{Kind, measured};
use crate::node::libraries::{Libraries, Nccl, Ucx};
use crate::report::code::Advice;
use crate::report::rail::{Rail, Transport};
use crate::report::{Finding, Limit, Resource, Scope, Severity};
use crate::text::shell_word;

const ADMIN: &str = "Only an admin can mend this: `rdma-health check` on the node says how.";
const TELL_ADMIN: &str = "tell an admin: `rdma-health check` on the node";

/// enroot mounts only the devices that this variable lists, and hides the others in sysfs too:
/// conf/hooks/99-mellanox.sh.
const ENROOT_DEVICES: &str = "MELLANOX_VISIBLE_DEVICES";

impl MeasuredJob<'_> {
    /// Replaces the admin's fix with advice for the job's owner, and sets the scope to `job`.
    pub fn advise(&self, finding: Finding) -> Finding {
        let process = self.process;
        let (in_container, has_devices) =
            (process.container.is_some(), !self.node.facts.hardware.devices.is_empty());
        let opening = if finding.severity == Severity::Fail { "Run on other nodes. " } else { "" };
        let elsewhere = || format!("{opening}{ADMIN}");
        let advice = match finding.code.known().map_or(Advice::AskAdmin, |it| it.entry().advice) {
            Advice::Raise(resource) => self.limit(resource),
            Advice::MountDev if process.has_own_dev() => self.pass_devices(),
            Advice::AskAdmin | Advice::MountDev => elsewhere(),
            Advice::GetAccess if in_container => self.pass_devices(),
            Advice::GetAccess => format!(
                "If the site hands out RDMA devices, by a group or through the scheduler, ask for \
                 them. Otherwise: {ADMIN}"
            ),
            Advice::AddVerbs if in_container || process.wrapper.is_some() => {
                "Add libibverbs1 and ibverbs-providers (Debian) or libibverbs (RHEL) to the image."
                    .into()
            }
            Advice::AddVerbs => format!(
                "See that no module or LD_LIBRARY_PATH puts another libibverbs before the \
                 system's. Otherwise: {ADMIN}"
            ),
            Advice::FindPorts if !has_devices && in_container => self.pass_devices(),
            Advice::FindPorts if !has_devices => format!(
                "Run on nodes that have an RDMA device. If this one should, {TELL_ADMIN} shows what it has."
            ),
            Advice::FindPorts if self.enroot_hides_devices() => format!(
                "enroot shows this container only the devices in {ENROOT_DEVICES}. Set that to \
                 `all` before it starts. Or: {}",
                self.selection()
            ),
            Advice::FindPorts | Advice::NameRails => self.selection(),
            Advice::SetGid => self.gid_index(),
            Advice::EditSetting => {
                finding.fix.edit.as_ref().map_or_else(elsewhere, |it| it.for_user())
            }
            Advice::FewerRanks => format!(
                "Run fewer ranks on each node, or ask for nodes of your own. Otherwise: {ADMIN}"
            ),
            Advice::FreeShm => self.shared_memory().into(),
            Advice::Retry => format!("Try again. If it stays so, {TELL_ADMIN} shows more."),
        };
        finding.with_advice(advice).no_wider_than(Scope::Job)
    }

    fn limit(&self, resource: Resource) -> String {
        let chain = &self.environment.limits[resource];
        let option = fix::ulimit_letter(resource);
        let needed = match resource {
            Resource::Nofile => self.node.config.required_nofile,
            Resource::As => self.node.required_per_device().saturating_add(1),
            _ => self.node.required_memlock,
        };
        let launcher = measured::launcher(self.process);
        let is_job = launcher.as_ref().is_some_and(|it| it.kind == Kind::Scheduler);
        let bounds = chain.bounds();
        let has_room = bounds.soft < bounds.hard && bounds.hard >= Some(Limit::Finite(needed));
        // The hard limit is given as a number, because not every shell knows the word `hard`.
        let value = match bounds.hard {
            Some(Limit::Finite(count)) if !resource.counts_bytes() => count.to_string(),
            Some(Limit::Finite(bytes)) => (bytes / 1024).to_string(),
            _ => "unlimited".into(),
        };
        let raise = format!("`ulimit -S -{option} {value}`");
        let places = if is_job {
            "in its script and in ~/.bashrc"
        } else {
            "in ~/.bashrc, in ~/.profile and in the script"
        };
        let look = format!("Look for `ulimit -{option}` {places}, and take it out.");
        match (&chain.remedy, launcher.and_then(|it| it.propagating)) {
            (Remedy::Submitter, Some(terms)) if has_room => format!(
                "Give {} the option {}, or run {raise} in the batch script. If ~/.bashrc has a `ulimit -{option}`, take it out.",
                terms.senders, terms.opt_out
            ),
            _ if has_room => {
                format!("Run {raise} in the script or the shell, before the program starts.")
            }
            (Remedy::Launcher, _) => format!("The job did not lower it. {ADMIN}"),
            _ if self.process.container.is_some() && !is_job => self.container_limit(resource),
            (Remedy::Process, _) if bounds.soft == bounds.hard => look,
            _ => format!(
                "{look} If there is none, only an admin can mend this: `rdma-health check` on the node says how."
            ),
        }
    }

    fn container_limit(&self, resource: Resource) -> String {
        let nofile = self.node.config.required_nofile.max(65536);
        match (self.process.container, resource) {
            (Some(Container::Pod), Resource::Memlock) => {
                "A pod's spec has no ulimits. Add IPC_LOCK to its securityContext.capabilities, which helps a container that runs as root, or ask an admin to raise the container runtime's limit: `rdma-health check` on the node says how.".into()
            }
            (Some(Container::Pod), _) => format!("A pod's spec has no ulimits. {ADMIN}"),
            (_, Resource::Memlock) => "Start the container with `--ulimit memlock=-1:-1`.".into(),
            (_, Resource::Nofile) => format!("Start the container with `--ulimit nofile={nofile}:{nofile}`."),
            _ => "Look for `ulimit -v` in the container's entry point and in what starts it.".into(),
        }
    }

    const fn shared_memory(&self) -> &'static str {
        match self.process.container {
            Some(Container::Pod) => {
                "Mount an emptyDir with `medium: Memory` at /dev/shm, in each container of the pod."
            }
            Some(Container::Other) => {
                "Start the container with `--shm-size=1g` or more, or with `--ipc=host`."
            }
            None => {
                "Remove what your earlier jobs left there: `ls -l /dev/shm` shows the owners. An admin \
                 can remove the rest, or run `mount -o remount,size=50% /dev/shm`."
            }
        }
    }

    fn enroot_hides_devices(&self) -> bool {
        let is_list = |value: &str| !["all", "none", "void"].contains(&value);
        self.process.wrapper.is_some_and(|it| it.is_enroot)
            && self.process.variable(ENROOT_DEVICES).is_some_and(is_list)
    }

    /// How to give a container the device nodes. The minimal /dev is made by enroot's
    /// conf/hooks/10-devices.sh, and by addDevMount in Apptainer's container_linux.go.
    fn pass_devices(&self) -> String {
        match self.process.container {
            None if self.process.wrapper.is_some_and(|it| it.is_enroot) => return format!(
                "enroot gave this container a minimal /dev, as it does under ENROOT_RESTRICT_DEV or `--ipc`. Export {ENROOT_DEVICES}=all before it starts, which brings back mlx4 and mlx5 devices, or mount /dev/infiniband: `--container-mounts=/dev/infiniband:/dev/infiniband` under pyxis."
            ),
            None => "Apptainer gave this container a minimal /dev, as it does under `--contain`, `--containall` or `mount dev = minimal` in apptainer.conf. Add `--bind /dev/infiniband`.",
            Some(Container::Pod) => "Ask for the cluster's RDMA resource under resources.limits in the pod's spec. An admin knows its name, and `rdma-health check` on the node shows the devices.",
            _ => "Start the container with `--device /dev/infiniband`, and on RoCE with `--network host`.",
        }
        .into()
    }

    /// The environment overrides every file, so exporting the variable works wherever the wrong
    /// index is set.
    fn gid_index(&self) -> String {
        let hardware = &self.node.facts.hardware;
        let best = |rail: &Rail| match rail.transport {
            Transport::Roce => rail.routable_gid().map(|gid| (gid.index, gid.is_ipv4())),
            _ => Some((0, true)),
        };
        let good: Vec<_> = hardware.active_rails().filter_map(best).dedup().collect();
        if good.is_empty() {
            return format!("No port has a GID that would do. {ADMIN}");
        }
        if hardware.active_rails().any(|rail| rail.nccl.is_some()) {
            return self.nccl_gid_index(&good);
        }
        // UCX refuses an index beside its list of subnets.
        let ucx = Libraries::new(&hardware.library_files).ucx;
        if let Some(line) = ucx.subnets().filter(|_| ucx.gid_index().is_none()) {
            return format!("Export {}=all, or add the rails' subnets to it.", line.name);
        }
        let name = Ucx::GID_INDEX;
        let by_itself = format!("{name}=auto lets UCX find each port's GID by itself.");
        match good[..] {
            [(index, true)] => format!("Export {name}={index}. Or {by_itself}"),
            [(index, false)] => format!("Export {name}={index}."),
            _ => format!("No one index suits every port. Exporting {by_itself}"),
        }
    }

    /// `good` has the indexes of the routable GIDs, each with whether it is IPv4. A job exports one
    /// value to all of its hosts, whose indexes may differ, so NCCL's own search is advised first.
    fn nccl_gid_index(&self, good: &[(u32, bool)]) -> String {
        let hardware = &self.node.facts.hardware;
        let (nccl, name) = (Libraries::new(&hardware.library_files).nccl, Nccl::GID_INDEX);
        let mut roce = hardware.active_rails().filter(|rail| rail.transport == Transport::Roce);
        let finds = "so that NCCL, from 2.21 on, finds each port's GID by itself";
        let filters =
            "Correct or unset NCCL_IB_ADDR_FAMILY, NCCL_IB_ADDR_RANGE and NCCL_IB_ROCE_VERSION_NUM";
        let advice = if roce.all(|rail| nccl.finds_gid_by_itself(rail)) {
            format!("Export {name}=-1, {finds}.")
        } else if good.iter().all(|&(_, is_ipv4)| !is_ipv4) && !nccl.wants_ipv6() {
            format!("Export {}=AF_INET6 and {name}=-1, {finds}.", Nccl::FAMILY)
        } else {
            format!("{filters}, and leave {name} unset, {finds}.")
        };
        match good {
            [(index, _)] => format!("{advice} On this host, {name}={index} would do too."),
            _ => advice,
        }
    }

    fn selection(&self) -> String {
        let hardware = &self.node.facts.hardware;
        let libraries = Libraries::new(&hardware.library_files);
        let unless = "unless the job is meant to run without RDMA";
        if let Some(line) = libraries.nccl.disabled_by() {
            let value = if line.name == Nccl::NET { "IB" } else { "0" };
            return format!("Export {}={value}, {unless}.", line.name);
        }
        if let Some(line) = job_ports::ucx_obstacle(hardware, &libraries.ucx) {
            return format!("Correct or unset {}, {unless}.", line.name);
        }
        if let Some((_, setting)) = job_ports::ucx_cannot_connect(hardware, &libraries.ucx) {
            return format!("Export {setting}.");
        }
        let is_nccl =
            libraries.nccl.selection.is_some() || hardware.rails.iter().any(|it| it.nccl.is_some());
        let (name, exact) = if is_nccl { (Nccl::HCA, "=") } else { (Ucx::DEVICES, "") };
        let interfaces = libraries.ucx.interfaces(|name| hardware.device(name).is_some());
        let interfaces = interfaces.iter().flat_map(|name| [",", *name]).collect::<String>();
        let rails = hardware.rails.iter().map(Rail::name).join(",");
        if !hardware.rails.iter().map(|rail| rail.transport).all_equal() {
            return format!("List the ports of one link layer in {name}.");
        }
        if !rails.is_empty() {
            let value = shell_word(&format!("{exact}{rails}{interfaces}"));
            return format!("Export {name}={value}, or name the ports that are meant.");
        }
        let ports = hardware.devices.ports();
        let active = ports.filter(|(it, port)| port.is_active() && !it.management);
        let active = active.collect_vec();
        let is_one_layer = active.iter().map(|(_, port)| &port.link_layer).all_equal();
        let mut names = active.iter().map(|(it, port)| format!("{}:{}", it.name(), port.number));
        if active.is_empty() {
            return format!("Run on other nodes. {ADMIN}");
        }
        if is_one_layer {
            let value = shell_word(&format!("{exact}{}{interfaces}", names.join(",")));
            return format!("Export {name}={value}, or only those of these ports that are meant.");
        }
        let active = names.join(", ");
        format!("Export {name} with the ports that are meant. These are active: {active}.")
    }
}
