//! Rails whose IPv4 subnet is on another interface of the host too. The rules for who answers a
//! request are those of arp_process in Linux's net/ipv4/arp.c.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use itertools::Itertools;
use rdma_health_probes::network::arp::{Interface, SharedAddress, Subnets};

use super::{Case, unknown};
use crate::node::facts::Hardware;
use crate::report::rail::{Rail, Transport};
use crate::report::{Code, Evidence, Finding, Fix, Severity};
use crate::text::shell_word;
use crate::units::hostlist;

/// The name sorts after `99-sysctl.conf`, because the last file that sets a key wins.
const FILE: &str = "/etc/sysctl.d/zz-rdma-health.conf";
pub const FLUSH: &str = "ip -4 neigh flush all";

/// A rail for whose address the wrong interface answers, or none.
pub struct Ambiguity<'a> {
    pub rail: &'a Rail,
    subnet: Ipv4Net,
    own: &'a Interface,
    /// The other interfaces that are in the subnet, and in the same VRF.
    others: Vec<&'a Interface>,
    /// Whether the rail's own interface leaves requests for its address unanswered.
    pub is_silent: bool,
    /// Those of `others` that answer for the rail's address, with their own MAC address.
    pub rivals: Vec<&'a Interface>,
    /// The interfaces that the route from the rail's address to its peers takes.
    route_back: Vec<&'a Interface>,
}

pub fn ambiguities(hardware: &Hardware) -> Vec<Ambiguity<'_>> {
    let subnets = &hardware.interfaces.shared.known;
    let roce = hardware.active_rails().filter(|rail| rail.transport == Transport::Roce);
    roce.filter_map(|rail| ambiguity(subnets, rail)).collect()
}

fn ambiguity<'a>(subnets: &'a Subnets, rail: &'a Rail) -> Option<Ambiguity<'a>> {
    // Only the addresses that a library takes matter, and IPv6 does not use ARP.
    let chosen = [&rail.nccl, &rail.ucx].into_iter().filter_map(|it| it.as_ref()?.gid.as_ref());
    chosen
        .filter_map(|gid| {
            let is_its = |it: &&SharedAddress| {
                let name = subnets.interfaces.get(&it.interface).map(|it| &it.name);
                it.ip == gid.ip() && name == gid.netdev.as_ref()
            };
            of_address(subnets, rail, subnets.addresses.iter().find(is_its)?)
        })
        .min_by_key(|it| !it.is_silent)
}

fn of_address<'a>(
    subnets: &'a Subnets,
    rail: &'a Rail,
    address: &SharedAddress,
) -> Option<Ambiguity<'a>> {
    let covers = |it: &SharedAddress, ip: Ipv4Addr| {
        Ipv4Net::new(it.ip, it.prefix_length).is_ok_and(|net| net.contains(&ip))
    };
    let own = subnets.interfaces.get(&address.interface).filter(|it| it.does_arp)?;
    let sharing = subnets.addresses.iter().filter(|it| it.interface != address.interface);
    let sharing = sharing.filter(|it| covers(it, address.ip) && covers(address, it.ip));
    let others = sharing.filter_map(|it| subnets.interfaces.get(&it.interface));
    let others = others.filter(|it| it.does_arp && it.master == own.master).dedup().collect_vec();
    let route_back = address.route_back.iter().flatten();
    let route_back = route_back.filter_map(|it| subnets.interfaces.get(it)).collect_vec();
    let is_filtered = |it: &Interface| {
        subnets.effective(it).checks_route()
            && address.route_back.is_some()
            && !route_back.contains(&it)
    };
    // With 1 or 2 an interface answers only for its own addresses, and with 8 for none.
    let answers_for_any = |it: &Interface| ![1, 2, 8].contains(&subnets.effective(it).arp_ignore);
    let rivals = others.iter().copied().filter(|it| answers_for_any(it) && !is_filtered(it));
    let rivals = rivals.filter(|it| it.mac.is_none() || it.mac != own.mac).collect_vec();
    let is_silent = is_filtered(own) && !others.is_empty();
    let subnet = Ipv4Net::new(address.ip, address.prefix_length).ok()?.trunc();
    (is_silent || !rivals.is_empty()).then_some(Ambiguity {
        rail,
        subnet,
        own,
        others,
        is_silent,
        rivals,
        route_back,
    })
}

/// The sysctl settings that cure these rails: for each setting, the interfaces that need it.
///
/// The kernel takes the greater of an interface's value and that of `all`. So 2 for `rp_filter`
/// overrides a strict `all`, and `all` is changed only where no interface could override it.
pub fn cure<'a>(
    hardware: &'a Hardware,
    all: &[Ambiguity<'a>],
) -> BTreeMap<&'static str, Vec<&'a str>> {
    let subnets = &hardware.interfaces.shared.known;
    let mut cure = BTreeMap::<_, Vec<&str>>::new();
    let mut set = |setting, name| cure.entry(setting).or_default().push(name);
    for it in all {
        for interface in it.others.iter().copied().chain([it.own]) {
            let now = subnets.effective(interface);
            if ![1, 2].contains(&now.arp_ignore) {
                set("arp_ignore=1", &interface.name);
            }
            if now.arp_announce == 0 {
                set("arp_announce=2", &interface.name);
            }
            // Which interface gets the route changes with the order in which they come up.
            if it.is_silent && now.rp_filter == 1 {
                set("rp_filter=2", &interface.name);
            }
            if it.is_silent && interface.settings.arp_filter != 0 {
                set("arp_filter=0", &interface.name);
            }
        }
        if subnets.all.arp_ignore > 2 {
            set("arp_ignore=0", "all");
        }
        if it.is_silent && subnets.all.arp_filter != 0 {
            set("arp_filter=0", "all");
        }
    }
    for names in cure.values_mut() {
        names.sort_unstable();
        names.dedup();
    }
    cure
}

/// Warns of a rail that does not answer. One that may lose the race to answer, as the kernel's
/// defaults allow, is only information, unless it races another rail of a GPU host, whose jobs use
/// all rails at once. Neither fails a node, since its jobs may use other rails, or its switches may
/// answer in its place.
pub fn shared_subnets(case: &Case) -> Vec<Finding> {
    let hardware = case.hardware;
    if let Some(fault) = &hardware.interfaces.shared.gap {
        return vec![unknown::unreadable("Whether each rail answers ARP for itself", fault)];
    }
    let all = ambiguities(hardware);
    let silent = all.iter().filter(|it| it.is_silent).collect_vec();
    let worst = if silent.is_empty() { all.iter().collect() } else { silent };
    let Some(first) = worst.first() else { return Vec::new() };
    let devices = hostlist::fold(worst.iter().map(|it| &it.rail.device).dedup());
    let summary = match first.is_silent {
        true => format!(
            "ARP requests for {devices} go unanswered there, or get the wrong port's answer. The \
             subnet is on several interfaces, and only the one with the route back may answer."
        ),
        false => format!(
            "Other interfaces answer ARP requests for {devices} too, since they are in the same \
             subnet. A peer that hears one of them first sends to the wrong port."
        ),
    };
    let is_for_nccl = |rail: &Rail| rail.nccl.as_ref().is_some_and(|it| it.used);
    let races_a_rail = |it: &Ambiguity| {
        let others = all.iter().filter(|other| is_for_nccl(other.rail));
        is_for_nccl(it.rail) && others.map(|other| other.own).any(|own| it.rivals.contains(&own))
    };
    // In `preflight`, the run's own traffic shows whether the race is lost.
    let harms_gpu_jobs =
        !case.inside_job && case.facts.host.gpu().is_true() && all.iter().any(races_a_rail);
    let finding = Finding::new(Code::ArpAmbiguous, summary)
        .at_most(Severity::warn_if(first.is_silent || harms_gpu_jobs))
        .with_evidence(evidence(&hardware.interfaces.shared, first))
        .with_fix(fix(&cure(hardware, &all)));
    vec![if worst.len() == 1 { finding.for_rail(first.rail) } else { finding }]
}

fn evidence(subnets: &Subnets, it: &Ambiguity) -> Vec<Evidence> {
    let names = |all: &[&Interface]| all.iter().map(|it| &it.name).join(", ");
    let mut evidence = vec![Evidence::new(
        it.subnet.to_string(),
        format!("{}, {}", it.own.name, names(&it.others)),
    )];
    let mut add = |interface: &Interface, name: &str, value: i32, expected: &str| {
        let source = format!("{name} of {}, with that of all", interface.name);
        evidence.push(Evidence::new(source, value).expecting(expected));
    };
    let own = subnets.effective(it.own);
    if it.is_silent && own.rp_filter == 1 {
        add(it.own, "rp_filter", 1, "0 or 2");
    }
    if it.is_silent && own.arp_filter != 0 {
        add(it.own, "arp_filter", 1, "0");
    }
    if let Some(rival) = it.rivals.first() {
        add(rival, "arp_ignore", subnets.effective(rival).arp_ignore, "1 or 2");
    }
    if it.is_silent && !it.route_back.is_empty() {
        let source = format!("the route from the address of {}", it.own.name);
        evidence.push(Evidence::new(source, names(&it.route_back)));
    }
    evidence
}

fn fix(cure: &BTreeMap<&str, Vec<&str>>) -> Fix {
    // With slashes between the parts of a key, the dot in a name such as eth0.100 stays a dot.
    let lines = cure.iter().flat_map(|(setting, names)| {
        names.iter().map(move |name| shell_word(&format!("net/ipv4/conf/{name}/{setting}")))
    });
    Fix::advice(
        "Let each interface answer for its own addresses, and only for those. Peers keep a wrong \
         answer for a while, so run the last command on them too.",
    )
    .run(format!("printf '%s\\n' {} >>{FILE}", { lines }.join(" ")))
    .run(format!("sysctl -e -p {FILE}"))
    .run(FLUSH)
}
