//! The rails' addresses and partitions, and the GID and P_Key entries that the libraries choose.

use itertools::Itertools;
use rdma_health_probes::library_conf::Line;

use super::library_settings::{rewrite, setting};
use super::{Case, ports};
use crate::node::libraries::{Libraries, Library, Nccl, Ucx};
use crate::report::rail::{Choice, Gid, PKey, Rail, Transport};
use crate::report::{Code, Evidence, Finding, Fix, SettingEdit, Severity};
use crate::text::shell_word;

pub fn of_rails(case: &Case) -> Vec<Finding> {
    let hardware = case.hardware;
    let libraries = Libraries::new(&hardware.library_files);
    let of_rail = |rail: &Rail| {
        let mut findings = match rail.transport {
            Transport::Roce => Vec::from_iter(missing(case, rail)),
            _ => partition(case, rail, &libraries),
        };
        findings.extend(Library::ALL.iter().filter_map(|&it| index(case, rail, it, &libraries)));
        Vec::from_iter(findings.into_iter().map(|it| case.hardware_fault(it.for_rail(rail))))
    };
    hardware.active_rails().flat_map(of_rail).collect()
}

/// Finds GIDs that moved. In `preflight`, `gid_index_wrong` catches a stale index instead.
pub fn moved_gids(case: &Case) -> Vec<Finding> {
    let addressed = (case.hardware.active_rails())
        .filter(|rail| rail.transport == Transport::Roce && missing(case, rail).is_none());
    addressed.filter_map(|rail| Some(moved(case, rail)?.for_rail(rail))).collect()
}

fn addresses(rail: &Rail) -> impl Iterator<Item = &Gid> {
    rail.gids.iter().flatten().filter(|gid| !gid.is_link_local())
}

/// The kinds of entry in the rail's GID table. The addresses are left out, so that hosts with the
/// same fault have the same evidence.
fn table(rail: &Rail) -> Option<Evidence> {
    const SHOWN: usize = 8;
    let shown = rail.gids.iter().flatten().take(SHOWN);
    let entries = shown.map(|gid| format!("{} {}", gid.index, kind(gid))).join(", ");
    (!entries.is_empty()).then(|| Evidence::new("its GID table", entries))
}

fn kind(gid: &Gid) -> String {
    let family = gid.family();
    gid.roce_version.map_or(family.into(), |version| format!("{family} v{version}"))
}

/// The arguments for `ip address`, such as `192.0.2.1/24 dev eth1`.
fn on_its_interface(gid: &Gid) -> Option<String> {
    Some(format!("{}/{} dev {}", gid.ip(), gid.prefix_length?, shell_word(gid.netdev.as_ref()?)))
}

fn missing(case: &Case, rail: &Rail) -> Option<Finding> {
    let hardware = case.hardware;
    let gids = rail.gids.as_ref()?;
    let had = hardware.record(rail).and_then(|record| record.gid.as_ref());
    let had = had.filter(|had| addresses(rail).all(|gid| had.is_ipv4() && !gid.is_ipv4()));
    let others: Vec<&Rail> = (hardware.active_rails())
        .filter(|it| it.transport == Transport::Roce && it.name() != rail.name())
        .collect();
    let has = |rail: &Rail, ipv4: bool| addresses(rail).any(|gid| gid.is_ipv4() || !ipv4);
    // If other rails have IPv4 addresses, an IPv6 address does not count: a router advertisement
    // may have assigned it, and no job uses it.
    let runs_on_ipv4 = others.iter().any(|it| has(it, true));
    if had.is_none() && has(rail, runs_on_ipv4) {
        return None;
    }
    let addressed = others.iter().filter(|it| has(it, runs_on_ipv4)).count();
    let interface = rail.netdev.as_deref().unwrap_or("its interface");
    let family = if runs_on_ipv4 { "IPv4" } else { "IP" };
    let (severity, fault) = match had {
        Some(had) => (
            Severity::Fail,
            format!("has lost its address {}, and with it the GID that jobs used", had.ip()),
        ),
        None if gids.is_empty() => {
            (case.fail_if_used(addressed != 1), "has no GID, so no peer can address it".into())
        }
        None if addressed > 0 => (
            case.fail_if_used(addressed * 2 > others.len() + 1),
            format!("has no GID with an {family} address, as {addressed} of the host's rails have"),
        ),
        None if similar_port_has_address(case, rail) => (
            case.fail_if_used(false),
            "has no GID with an IP address, although a similar port of this host has one".into(),
        ),
        None => (
            Severity::Warn,
            "has link-local GIDs alone, which reach no peer behind a router".into(),
        ),
    };
    let summary = format!("The RoCE port {} of {} {fault}.", rail.port, rail.device);
    let fix = match had.and_then(on_its_interface) {
        Some(address) => Fix::advice(format!(
            "Give the address back, with its routes, and find out what took it. {}",
            ports::forget_hint(&rail.device)
        ))
        .run(format!("ip address add {address}")),
        None => Fix::advice(format!(
            "Bring {interface} up and give it an IP address. If jobs do not use it, list the rails in the configuration."
        )),
    };
    let finding = Finding::new(Code::RoceGidMissing, summary).at_most(severity);
    Some(finding.with_evidence(table(rail)).with_fix(fix))
}

/// Whether any port with the same chip and MTU has an address. Ports that are not rails count too,
/// because a job may have selected only the rail in question.
fn similar_port_has_address(case: &Case, rail: &Rail) -> bool {
    let hardware = case.hardware;
    let Some(own) = hardware.device(&rail.device).map(|it| &it.sysfs) else { return false };
    let alike = (hardware.devices.iter())
        .filter(|it| (&it.sysfs.driver, it.sysfs.chip()) == (&own.driver, own.chip()));
    alike
        .flat_map(|device| device.wiring.ports.values())
        .filter(|port| port.netdev.as_ref().is_some_and(|it| it.mtu == rail.netdev_mtu))
        .flat_map(|port| port.gids.iter().flatten())
        .any(|gid| !gid.address.is_unicast_link_local())
}

/// A GID that has moved to a higher index. Libraries that choose the index themselves follow it,
/// but job scripts that set an index do not.
fn moved(case: &Case, rail: &Rail) -> Option<Finding> {
    let earlier = case.hardware.record(rail)?.gid.as_ref()?;
    let now = rail.routable_gid().filter(|now| now.index > earlier.index)?;
    let there = rail.gid(earlier.index).map_or("is empty".into(), |gid| format!("is {gid}"));
    let (ip, device, from, to) = (now.ip(), &rail.device, earlier.index, now.index);
    let summary = format!(
        "The GID of {ip} on {device} has moved from index {from} to {to}. Index {from} {there} now, \
         so a job that sets it fails."
    );
    let mut fix = Fix::advice(format!(
        "With no job on the port, add its addresses again, this one first, and then their routes. {}",
        ports::forget_hint(&rail.device)
    ));
    let in_the_way = |gid: &&Gid| gid.is_routable() && (from..to).contains(&gid.index);
    let in_order = [now].into_iter().chain(rail.gids.iter().flatten().filter(in_the_way));
    let in_order: Vec<String> =
        in_order.map(on_its_interface).collect::<Option<_>>().unwrap_or_default();
    fix.restart.extend(in_order.iter().map(|address| format!("ip address del {address}")));
    fix.restart.extend(in_order.iter().map(|address| format!("ip address add {address}")));
    Some(Finding::new(Code::GidIndexMoved, summary).with_evidence(table(rail)).with_fix(fix))
}

fn choice(rail: &Rail, library: Library) -> Option<&Choice> {
    library.choice(rail).filter(|choice| choice.used && rail.gids.is_some())
}

/// A finding if the library would take a GID that does not work on this rail.
fn index(case: &Case, rail: &Rail, library: Library, libraries: &Libraries) -> Option<Finding> {
    let (choice, Libraries { nccl, ucx }) = (choice(rail, library)?, libraries);
    let (conf, name, is_pinned) = match library {
        Library::Nccl if rail.transport != Transport::Roce => return None,
        Library::Nccl => (nccl.conf, Nccl::GID_INDEX, nccl.gid_index().is_some()),
        Library::Ucx => (ucx.conf, Ucx::GID_INDEX, ucx.gid_index().is_some()),
    };
    let pin = conf.get(name).filter(|_| is_pinned);
    let (Some(index), good) = (choice.gid_index, rail.routable_gid()) else {
        let has_address = addresses(rail).next().is_some();
        let filter = setting(ucx.subnets().filter(|_| library == Library::Ucx && has_address)?);
        let summary =
            format!("{filter} leaves UCX no GID on {}, so it cannot open it.", rail.device);
        let advice = format!("Add the rail's subnet, or leave the rail out in {}.", Ucx::DEVICES);
        let finding = Finding::new(Code::GidIndexWrong, summary)
            .with_evidence(table(rail))
            .with_advice(advice);
        return conf.named(name).next().is_none().then_some(finding);
    };
    let wants_v1 = library == Library::Nccl && nccl.wants_version() == 1;
    let (severity, problem) = match (&choice.gid, good) {
        (None, _) if pin.is_some() => {
            (Severity::Fail, "is empty, so no queue pair connects".into())
        }
        (Some(gid), Some(_)) if !gid.is_routable() && (gid.is_link_local() || !wants_v1) => {
            (Severity::Warn, format!("is {}, which no router forwards", kind(gid)))
        }
        (Some(gid), Some(good))
            if pin.is_some() && good.is_ipv4() && !gid.is_ipv4() && !nccl.wants_ipv6() =>
        {
            (Severity::Warn, format!("is {}, which cannot reach a peer's IPv4 GID", kind(gid)))
        }
        _ => return None,
    };
    let cause = pin.map_or("by its own rule".into(), |pin| format!("because of {}", setting(pin)));
    let mut summary =
        format!("{library} takes GID {index} of {} {cause}. That entry {problem}.", rail.device);
    summary
        .extend(good.map(|good| format!(" The {} entry is at index {}.", kind(good), good.index)));
    let fix = match (pin, good) {
        (Some(pin), _) => fix_for_set_index(case, library, pin, libraries),
        (None, Some(good)) if library == Library::Nccl && !good.is_ipv4() && !nccl.wants_ipv6() => {
            let fix = Fix::advice("Tell NCCL that the fabric runs on IPv6.");
            rewrite(fix, conf, Nccl::FAMILY, Some("AF_INET6"))
        }
        (None, Some(good))
            if library == Library::Ucx && !good.is_ipv4() && !ucx.prefers_global_ipv6() =>
        {
            let fix = Fix::advice("Name the index, or install UCX 1.21 or later, which finds it.");
            rewrite(fix, conf, name, Some(&good.index.to_string()))
        }
        (None, _) => Fix::advice(format!(
            "Correct the address family, range or subnets in {library}'s file."
        )),
    };
    let finding = library.weigh(case, Finding::new(Code::GidIndexWrong, summary).at_most(severity));
    Some(finding.at_step("rtr").with_evidence(table(rail)).with_fix(fix))
}

fn fix_for_set_index(case: &Case, library: Library, pin: &Line, libraries: &Libraries) -> Fix {
    let conf = library.conf(libraries);
    let used = case.hardware.rails.iter().filter(|rail| choice(rail, library).is_some());
    let good: Option<Vec<&Gid>> = used.map(Rail::routable_gid).collect();
    let good = good.unwrap_or_default();
    let common = good.first().filter(|first| good.iter().all(|it| it.index == first.index));
    match common {
        // NCCL's automatic choice of GID skips IPv6 by default, so the index must stay set.
        Some(gid) if !gid.is_ipv4() => {
            let fix = Fix::advice(format!("Set {}={} in {}.", pin.name, gid.index, pin.at.file));
            rewrite(fix, conf, &pin.name, Some(&gid.index.to_string()))
        }
        _ => {
            let since = if library == Library::Nccl { ", from 2.21 on," } else { "" };
            let or = common.map(|gid| format!(" {}={} would do today.", pin.name, gid.index));
            let advice = format!(
                "Take the setting out: {library}{since} finds each port's GID by itself.{}",
                or.unwrap_or_default()
            );
            rewrite(Fix::advice(advice), conf, &pin.name, None)
        }
    }
}

/// P_Keys that a library cannot use. Two limited members of a partition cannot talk to each other.
fn partition(case: &Case, rail: &Rail, libraries: &Libraries) -> Vec<Finding> {
    let Some(keys) = rail.pkeys.as_ref().filter(|keys| !keys.is_empty()) else { return Vec::new() };
    let finding = |summary: String, severity, fix| {
        let shown =
            |key: &PKey| Evidence::new(format!("P_Key {}", key.index), format!("{:#06x}", key.key));
        let finding = Finding::new(Code::PkeyUnusable, summary).at_most(severity);
        finding.with_evidence(keys.iter().take(8).map(shown)).with_fix(fix)
    };
    let Some(full) = keys.iter().find(|key| key.is_full_member()) else {
        let summary = format!(
            "{} is a full member of no partition, so its P_Keys reach no other limited member.",
            rail.device
        );
        let advice = "Make the port a full member of the jobs' partition, in the subnet manager.";
        return vec![finding(summary, Severity::Warn, Fix::advice(advice))];
    };
    let of_library = |&library: &Library| {
        let mut chosen = library.choice(rail).filter(|it| it.used)?.pkey;
        let (nccl, mut who, mut gravest) = (&libraries.nccl, library.to_string(), Severity::Fail);
        let (name, asked, better) = match (library, nccl.partition()) {
            (Library::Nccl, Some(partition)) => {
                let asked = format!("the P_Key {partition:#06x}");
                (Nccl::PKEY_VALUE, asked, format!("{:#06x}", full.partition()))
            }
            (Library::Nccl, None) => {
                // People often set the key itself where NCCL expects its index. NCCL 2.32 ignores
                // that if it is written in hex, and older releases fail.
                let (mut index, older) = (i64::from(nccl.pkey_index()), nccl.older_pkey_index());
                if chosen.is_some() && keys.iter().all(|it| i64::from(it.index) != older) {
                    (index, chosen, gravest) = (older, None, Severity::Warn);
                    who = "Up to 2.30, NCCL".into();
                }
                let is_meant = |it: &&PKey| i64::from(it.partition()) == index & 0x7fff;
                let meant = keys.iter().filter(is_meant).find(|it| it.is_full_member());
                let asked = format!("the P_Key at index {index}");
                (Nccl::PKEY, asked, meant.unwrap_or(full).index.to_string())
            }
            (Library::Ucx, _) => {
                let asked = format!("the P_Key {:#06x}", libraries.ucx.partition()?);
                (Ucx::PKEY, asked, format!("{:#06x}", full.partition()))
            }
        };
        let limited = "is a limited member's key, which reaches no other limited member";
        let (severity, problem) = match chosen {
            None => (gravest, "the port has none".into()),
            Some(key) if key.is_full_member() => return None,
            Some(key) => (Severity::Warn, format!("{:#06x} {limited}", key.key)),
        };
        let conf = library.conf(libraries);
        let cause = conf
            .get(name)
            .map_or("by default".into(), |line| format!("because of {}", setting(line)));
        let summary = format!("{who} takes {asked} of {} {cause}, and {problem}.", rail.device);
        let fix = SettingEdit::SetPartition { name, value: better.clone() }.for_admin();
        let fix = rewrite(fix, conf, name, Some(&better));
        Some(library.weigh(case, finding(summary, severity, fix)))
    };
    Library::ALL.iter().filter_map(of_library).collect()
}
