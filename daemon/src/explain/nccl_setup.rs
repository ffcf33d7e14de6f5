//! Judges what the hosts' NCCL chose, and compares them. Pure.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Serialize;

use super::entry::Match;
use super::meanings::{LOOPBACK, NO_DEVICE_FOR_NCCL, SHARED_ADDRESS, SOCKETS_OF_TWO_KINDS};
use super::messages::{Cause, Level, Meaning, Message, Role, Stack, Step, means, phrase};
use super::nccl_info::{Choices, NcclInfo, Said};
use super::recognise::Sighting;
use crate::cluster::view::Hosts;

const SOCKETS: &str = "Socket";

const RAN_OVER_TCP: Meaning = Meaning {
    text: "NCCL sends the job's data over TCP sockets, which is many times slower than RDMA.",
    ..NO_DEVICE_FOR_NCCL.with_role(Role::Slowdown)
};
const TOLD_TO_USE_TCP: Meaning = means(
    &[Cause::DeviceSelection],
    "NCCL sends the job's data over TCP sockets, because its settings tell it to.",
)
.with_role(Role::Slowdown)
.next("For RDMA, take NCCL_IB_DISABLE and NCCL_NET out of the job's environment and nccl.conf.");
const TCP_BESIDE_RDMA: Meaning = Meaning {
    text: "NCCL took TCP sockets on these hosts and RDMA on others. Ranks on different networks \
           cannot talk, so the job hangs or fails.",
    ..NO_DEVICE_FOR_NCCL
};
const PLUGINS_DIFFER: Meaning = means(
    &[Cause::Provider],
    "These hosts have another network plug-in than the rest, or none. Ranks with different \
     plug-ins can hang without an error.",
)
.next(
    "Give every node of the job the same libnccl-net.so and LD_LIBRARY_PATH, or set \
     NCCL_NET_PLUGIN=none for all.",
);
const NO_GPU_DIRECT: Meaning = means(
    &[Cause::GpuMemory, Cause::Pcie],
    "GPUDirect RDMA is off for every device of these hosts, so NCCL copies the job's data through \
     the host's memory. That can be ten times slower.",
)
.with_role(Role::Slowdown)
.next(
    "Load nvidia_peermem, or use a driver and an NCCL with dma-buf. If it stays off, `nvidia-smi \
     topo -m` in the job shows whether each GPU shares a PCIe switch with a device.",
);

/// Hosts whose NCCL chose alike. A choice that the log does not show is `null`.
#[derive(Debug, PartialEq, Serialize)]
pub struct Group {
    pub hosts: Hosts,
    pub network: Option<String>,
    pub socket_interface: Option<String>,
    pub gpu_direct: Option<bool>,
}

/// The largest group comes first.
pub fn groups(info: &NcclInfo) -> Vec<Group> {
    let mut groups: BTreeMap<_, Vec<String>> = BTreeMap::new();
    for (host, choices) in &info.hosts {
        let network = choices.network.as_ref().map(|it| it.value.clone());
        let interface = choices.socket.as_ref().map(|it| it.value.0.clone());
        let alike = (network, interface, choices.gpu_direct.as_ref().map(|it| it.value));
        groups.entry(alike).or_default().extend(host_name(host));
    }
    groups.remove(&(None, None, None));
    let by_size = groups.into_iter().sorted_by_key(|(_, hosts)| usize::MAX - hosts.len());
    let group = |((network, socket_interface, gpu_direct), hosts)| Group {
        hosts: Hosts(Vec::into_iter(hosts).sorted().collect()),
        network,
        socket_interface,
        gpu_direct,
    };
    by_size.map(group).collect()
}

fn host_name(host: &[u8]) -> Option<String> {
    (!host.is_empty()).then(|| String::from_utf8_lossy(host).into())
}

/// What is wrong with the choices, as if each host that it concerns had printed a warning.
pub fn faults(info: &NcclInfo) -> Vec<Sighting> {
    if info.stays_on_one_host() {
        return Vec::new();
    }
    let without_gpu_direct = choices(info, |it| &it.gpu_direct).filter(|(_, it)| !it.value);
    let mut found = warnings(Step::Init, NO_GPU_DIRECT, without_gpu_direct);
    found.extend(network_faults(info));
    found.extend(socket_faults(info));
    found
}

fn choices<'a, T: 'a>(
    info: &'a NcclInfo,
    pick: impl Fn(&'a Choices) -> &'a Option<Said<T>>,
) -> impl Iterator<Item = (&'a [u8], &'a Said<T>)> {
    info.hosts.iter().filter_map(move |(host, all)| Some((&host[..], pick(all).as_ref()?)))
}

fn network_faults(info: &NcclInfo) -> Vec<Sighting> {
    let networks = choices(info, |it| &it.network);
    let (tcp, rdma): (Vec<_>, Vec<_>) = networks.partition(|(_, it)| it.value == SOCKETS);
    if !tcp.is_empty() {
        let spans_hosts =
            info.uses_the_network || info.most_nodes > Some(1) || info.hosts.len() > 1;
        let meaning = match (rdma.is_empty(), info.asks_for_sockets) {
            (false, _) => TCP_BESIDE_RDMA,
            (true, true) => TOLD_TO_USE_TCP,
            (true, false) => RAN_OVER_TCP,
        };
        return warnings(Step::List, meaning, tcp.into_iter().filter(|_| spans_hosts));
    }
    let counts = rdma.iter().counts_by(|(_, it)| &it.value);
    if let Some((usual, _)) = counts.into_iter().max_by_key(|&(name, hosts)| (hosts, name)) {
        let others = rdma.iter().copied().filter(|(_, it)| it.value != *usual);
        return warnings(Step::Init, PLUGINS_DIFFER, others);
    }
    let (with, without): (Vec<_>, Vec<_>) =
        choices(info, |it| &it.has_plugin).partition(|(_, it)| it.value);
    warnings(Step::Init, PLUGINS_DIFFER, without.into_iter().filter(|_| !with.is_empty()))
}

fn socket_faults(info: &NcclInfo) -> Vec<Sighting> {
    let sockets: Vec<_> = choices(info, |it| &it.socket).collect();
    // NCCL knows the number of nodes only once the ranks have met through their sockets.
    if sockets.len() < 2 || info.most_nodes.is_some() || info.uses_the_network {
        return Vec::new();
    }
    let address = |(_, said): &(&[u8], &Said<(String, std::net::IpAddr)>)| said.value.1;
    let owners = sockets.iter().counts_by(address);
    let has_ipv4 = owners.keys().any(|it| it.is_ipv4());
    let meaning_of = |socket| match address(socket) {
        it if it.is_loopback() => Some(LOOPBACK),
        it if owners[&it] > 1 => Some(SHARED_ADDRESS),
        it => (it.is_ipv6() && has_ipv4).then_some(SOCKETS_OF_TWO_KINDS),
    };
    let faulty = sockets.iter().filter_map(|socket| Some((meaning_of(socket)?, *socket)));
    faulty.flat_map(|(meaning, socket)| warnings(Step::Socket, meaning, [socket])).collect()
}

fn warnings<'a, T: 'a>(
    step: Step,
    meaning: Meaning,
    hosts: impl IntoIterator<Item = (&'a [u8], &'a Said<T>)>,
) -> Vec<Sighting> {
    let message: Message = phrase(Stack::Nccl, step, meaning.text).says(meaning).warning();
    let in_order = hosts.into_iter().sorted_by_key(|(_, said)| said.line);
    let sighting = |(host, said): (&[u8], &Said<T>)| Sighting {
        host: host_name(host),
        ..Sighting::bare(said.line, said.text.clone(), message)
    };
    in_order.map(sighting).collect()
}

/// Whether a warning says that NCCL could not use a network which the job did not need: it stayed
/// on one host, or every host found another network than TCP.
pub fn is_of_an_unused_network(entry: &Match, info: &NcclInfo) -> bool {
    let has_rdma = |host: &Choices| host.network.as_ref().is_some_and(|it| it.value != SOCKETS);
    let all_have_rdma = !info.hosts.is_empty() && info.hosts.iter().all(|(_, it)| has_rdma(it));
    entry.level != Level::Error
        && entry.step == Step::List
        && match entry.stack {
            Stack::Nccl => info.stays_on_one_host() || all_have_rdma,
            Stack::Libibverbs => info.stays_on_one_host(),
            _ => false,
        }
}
