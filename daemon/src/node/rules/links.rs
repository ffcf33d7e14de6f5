//! Rails that flap or have errors, or whose rate or MTU differs from that of the host's other
//! rails.

use itertools::Itertools;
use rdma_health_probes::netdev::{Bond, Member, MemberState};

use super::Case;
use crate::report::rail::Rail;
use crate::report::{Code, Evidence, Finding, Fix, Severity};
use crate::text::{self, shell_word};

const RESEAT: &str = "Reseat or replace its cable and transceivers, and look at the switch port.";

pub fn of_rails(case: &Case) -> Vec<Finding> {
    let of_rail = |rail: &Rail| {
        let narrow = narrow_bond(case, rail).or_else(|| slow(case, rail));
        let all = [flaps(case, rail), errors(case, rail), narrow, mtu(case, rail)];
        all.map(|finding| finding.map(|it| case.where_jobs_run(it.for_rail(rail))))
    };
    case.hardware.rails.iter().flat_map(of_rail).flatten().collect()
}

fn flaps(case: &Case, rail: &Rail) -> Option<Finding> {
    let (links, record) = (&case.config.links, case.hardware.record(rail)?);
    let reached = |threshold: u64| (1..=record.flaps.len() as u64).contains(&threshold);
    let severity = match reached(links.fail_flaps) {
        true if !record.guessed => Severity::Fail,
        is_grave if is_grave || reached(links.warn_flaps) => Severity::Warn,
        _ => return None,
    };
    let times = text::count(record.flaps.len(), "time");
    let window = humantime::format_duration(links.window);
    let summary = format!("{rail} flaps: its link went down {times} within {window}.");
    let advice = format!(
        "{RESEAT} `rdma-health history` says when. Once it is mended, `rdma-health forget {}` starts the count anew.",
        shell_word(&rail.device)
    );
    Some(Finding::new(Code::LinkFlapping, summary).at_most(severity).with_advice(advice))
}

fn errors(case: &Case, rail: &Rail) -> Option<Finding> {
    let is_too_many = |(name, &rise): (&String, &u64)| {
        let threshold = case.config.links.warn_errors(name).filter(|&it| rise >= it)?;
        let evidence = Evidence::new(name, format!("{rise} more"));
        Some((name.clone(), evidence.expecting(format!("fewer than {threshold}"))))
    };
    let (names, evidence): (Vec<_>, Vec<_>) = rail.recent.iter().filter_map(is_too_many).unzip();
    let (window, list) = (humantime::format_duration(case.config.links.window), names.join(", "));
    let summary = format!("The link of {rail} has had errors within {window}: {list}.");
    let finding = Finding::new(Code::LinkErrors, summary).with_evidence(evidence);
    (!names.is_empty()).then(|| finding.with_advice(RESEAT))
}

/// The most common value among the active rails with the same kind of card. A tie goes to the
/// higher value.
fn usual(case: &Case, rail: &Rail, value: impl Fn(&Rail) -> Option<u32>) -> Option<u32> {
    let hardware = case.hardware;
    let kind = |rail: &Rail| {
        let sysfs = &hardware.device(&rail.device)?.sysfs;
        Some((rail.transport, sysfs.chip(), &sysfs.board_id))
    };
    let own = kind(rail);
    let counts = hardware.active_rails().filter(|it| kind(it) == own).filter_map(value).counts();
    counts.into_iter().max_by_key(|&(value, count)| (count, value)).map(|(value, _)| value)
}

fn bond<'a>(case: &'a Case, rail: &Rail) -> Option<&'a Bond> {
    let device = case.hardware.device(&rail.device)?;
    device.port_wiring(rail.port)?.netdev.as_ref()?.bond.as_ref()
}

/// A bond with idle members. The RDMA port follows its bond's carrier and shows the rate of one
/// member, so only the network interfaces reveal this: mlx5_query_port_roce in Linux's
/// drivers/infiniband/hw/mlx5/main.c.
fn narrow_bond(case: &Case, rail: &Rail) -> Option<Finding> {
    let (bond, name) = (bond(case, rail).filter(|_| rail.active)?, rail.netdev.as_ref()?);
    let idle = |member: &Member| {
        let state = match member.state {
            MemberState::Up => return None,
            MemberState::Down => "down",
            MemberState::NotAggregated => "up, but in another LACP aggregator",
        };
        Some(Evidence::new(&member.name, state).expecting("up"))
    };
    let idle: Vec<Evidence> = bond.members.iter().filter_map(idle).collect();
    let (severity, harm) = match bond.aggregates() {
        true => (Severity::Warn, "so it carries less"),
        false => (Severity::Info, "which costs it a spare and no bandwidth"),
    };
    let all = bond.members.len();
    let up = all - idle.len();
    let summary = format!("{rail} runs on {up} of the {all} members of {name}, {harm}.");
    let names = idle.iter().map(|it| &it.source).join(", ");
    let fix = Fix::advice(format!(
        "Check the cable and the switch port of {names}; /proc/net/bonding/{name} shows each member."
    ));
    (!idle.is_empty()).then(|| {
        Finding::new(Code::RailSlow, summary).at_most(severity).with_evidence(idle).with_fix(fix)
    })
}

fn slow(case: &Case, rail: &Rail) -> Option<Finding> {
    let hardware = case.hardware;
    // Bonds that spread traffic over their members are compared only with each other, by their
    // total rate.
    let spreading = |rail: &Rail| bond(case, rail).filter(|bond| bond.aggregates());
    let is_bond = spreading(rail).is_some();
    let mbps = |rail: &Rail| {
        let gbps = match spreading(rail) {
            Some(bond) if is_bond => bond.gbps,
            None if !is_bond => hardware.port_of(rail)?.1.rate_gbps,
            _ => None,
        };
        Some((gbps? * 1e3) as u32)
    };
    let own = mbps(rail).filter(|_| rail.active)?;
    let usual = usual(case, rail, mbps).filter(|&usual| own < usual)?;
    let [own, usual] = [own, usual].map(|mbps| f64::from(mbps) / 1e3);
    // A class states the rate of one port, which cannot be compared with a bond's total.
    let stated = case.node.class.and_then(|class| class.rate_gbps).filter(|_| !is_bond);
    if stated.is_some_and(|stated| own >= stated) {
        return None;
    }
    let summary = format!("{rail} runs at {own} Gb/s, and similar rails at {usual} Gb/s.");
    Some(Finding::new(Code::RailSlow, summary).with_advice(RESEAT))
}

fn mtu(case: &Case, rail: &Rail) -> Option<Finding> {
    // If the class states an MTU, `class::hardware` checks it instead.
    let own =
        rail.mtu.filter(|_| rail.active && case.node.class.is_none_or(|it| it.mtu.is_none()))?;
    let usual = usual(case, rail, |it| it.mtu).filter(|&usual| usual != own)?;
    let similar = case.hardware.active_rails().find(|it| it.mtu == Some(usual))?;
    let summary = format!("{rail} has an MTU of {own}, and similar rails have {usual}.");
    Some(Finding::new(Code::MtuDiffers, summary).with_fix(set_mtu(rail, similar.netdev_mtu)))
}

/// `frame` is the MTU that the rail's interface should have.
pub fn set_mtu(rail: &Rail, frame: Option<u32>) -> Fix {
    match rail.netdev.as_ref().zip(frame) {
        Some((netdev, frame)) => Fix::advice(format!(
            "Give {netdev} an MTU of {frame}, in the network's configuration too. Its switch port must carry that."
        ))
        .then_restart(format!("ip link set dev {} mtu {frame}", shell_word(netdev))),
        None => Fix::advice("Correct the MTU of its switch port, or of the partition in the subnet manager."),
    }
}
