//! Tells the ports that jobs are meant to use from the rest. Pure.
//!
//! A function that manages an NVLink switch and a sub-device for subnet management are never rails.
//! A port with only raw Ethernet queues is a rail only if its RoCE seems to be off by mistake. For
//! the other ports the configuration decides, or else the libraries' settings. Failing both, ports
//! are grouped by link layer, chip and board, and the rails are the main group:
//!
//! - The main group is the group with the most bandwidth. A rail that is down still counts.
//! - A port of another group joins the rails if it has their driver, rate and MTU. So a replacement
//!   card does, and a slower storage card does not.
//! - A port that was never active joins only if it is RoCE, with an address and the rails' MTU.
//! - Virtual functions and subfunctions beside a physical function are passed over, as are usNIC
//!   and the Mellanox function behind a Hyper-V guest's Ethernet.

use std::collections::{BTreeMap, BTreeSet};

use crate::report::rail::{Basis, Transport};

/// An Ethernet port of this rate or more is assumed to be for jobs, not only for management.
const FAST_GBPS: f64 = 100.0;
/// This many cards of one model are taken for a fabric, even if all are down.
const FABRIC_CARDS: usize = 4;

#[derive(Clone, Debug, Default)]
pub struct Candidate {
    /// Why no job can use the port.
    pub unfit: Option<&'static str>,
    /// Whether the port is unfit only because it lacks RoCE, which somebody may have turned off.
    pub may_be_turned_off: bool,
    /// Why the port is a rail only if the configuration or a library names it.
    pub passed_over: Option<&'static str>,
    pub transport: Transport,
    pub card: String,
    pub driver: Option<String>,
    pub model: Option<String>,
    pub pci_id: Option<String>,
    pub board: Option<String>,
    pub is_active: bool,
    /// Whether the port has a link, and waits for a subnet manager.
    pub is_waiting: bool,
    /// The best rate that the port has had while active.
    pub rate_gbps: Option<f64>,
    pub netdev_mtu: Option<u32>,
    pub has_address: bool,
    /// Whether the port was a rail when it was last active.
    pub was_rail: bool,
    /// Whether the configuration lists the port. `None` if it lists no rails.
    pub is_configured: Option<bool>,
    /// The library's setting that names the port.
    pub named_by: Option<String>,
    /// The settings that leave the port out, if every library with a device list does so.
    pub left_out_by: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Rail { why: String, basis: Basis },
    Other { why: String, may_be_fabric: bool },
}

impl Candidate {
    /// The key by which ports are grouped.
    fn kind(&self) -> (Transport, [&Option<String>; 4]) {
        (self.transport, [&self.driver, &self.model, &self.pci_id, &self.board])
    }

    fn is_ethernet(&self) -> bool {
        matches!(self.transport, Transport::Roce | Transport::Iwarp)
    }

    /// Whether the port is active, or was a rail until it went down.
    pub fn is_live(&self) -> bool {
        self.is_active || self.was_rail
    }

    fn has_jumbo_frames(&self) -> bool {
        self.netdev_mtu.is_some_and(|mtu| mtu > 1500)
    }

    /// Whether the port seems meant for use. An Ethernet port needs an address or jumbo frames to
    /// show that, since its driver registers it even if it was never cabled.
    fn is_set_up(&self) -> bool {
        let is_unknown = self.netdev_mtu.is_none() && self.transport == Transport::Roce;
        !self.is_ethernet() || self.has_address || self.has_jumbo_frames() || is_unknown
    }
}

/// The ports of one card model.
struct Group<'a>(Vec<&'a Candidate>);

impl Group<'_> {
    fn live(&self) -> impl Iterator<Item = &Candidate> {
        self.0.iter().copied().filter(|port| port.is_live())
    }

    /// The port that stands for the group: the fastest that is or was up, or else the first.
    fn leader(&self) -> &Candidate {
        let rate = |port: &&Candidate| port.rate_gbps.unwrap_or(0.0);
        self.live().max_by(|a, b| rate(a).total_cmp(&rate(b))).unwrap_or(self.0[0])
    }

    /// Ranks the group by bandwidth. InfiniBand, Omni-Path and EFA are installed only for jobs, so
    /// their ports count as at least [`FAST_GBPS`], and twice as much as Ethernet.
    fn weight(&self) -> (u64, bool, u64) {
        let (leader, count) = (self.leader(), self.live().count() as u64);
        let rate = leader.rate_gbps.unwrap_or(if leader.is_active { FAST_GBPS } else { 0.0 });
        let weighed = if leader.is_ethernet() { rate } else { 2.0 * rate.max(FAST_GBPS) };
        (weighed as u64 * count, !leader.is_ethernet(), rate as u64)
    }

    /// Counts the cards that are or may be in use. Counting ports would overrate a spare card that
    /// has two.
    fn cards(&self) -> usize {
        let counts = |port: &&&Candidate| port.is_live() || port.is_set_up();
        BTreeSet::from_iter(self.0.iter().filter(counts).map(|port| &port.card)).len()
    }

    /// Whether this group, of which no port was ever up, is probably the real fabric, and `live`
    /// only a management or storage NIC.
    fn is_fabric_beside(&self, live: &Self) -> bool {
        let (own, other) = (self.leader(), live.leader());
        let is_slow = other.rate_gbps.is_some_and(|rate| rate < FAST_GBPS);
        match self.cards().cmp(&live.cards()) {
            std::cmp::Ordering::Greater if self.cards() >= FABRIC_CARDS => true,
            _ if !other.is_ethernet() => false,
            std::cmp::Ordering::Greater => is_slow || !own.is_ethernet(),
            std::cmp::Ordering::Equal => is_slow && !own.is_ethernet() && own.model != other.model,
            std::cmp::Ordering::Less => false,
        }
    }
}

/// Decides whether each of `ports` is a rail. `lost_gbps` is the rate of former rails whose devices
/// have vanished. It keeps slower ports from being chosen in their place.
pub fn choose(ports: &[Candidate], lost_gbps: Option<f64>) -> Vec<Decision> {
    let is_open = |port: &&Candidate| port.unfit.is_none() && port.passed_over.is_none();
    // NCCL or UCX settings that exclude every port are ignored, as a mistake or for other nodes.
    let heeds_settings = ports.iter().any(|port| {
        port.unfit.is_none() && port.named_by.is_some()
            || is_open(&port) && port.left_out_by.is_none()
    });
    let is_in_pool = |port: &&Candidate| !heeds_settings || port.left_out_by.is_none();
    let mut groups = BTreeMap::<_, Group>::new();
    for port in ports.iter().filter(is_open).filter(is_in_pool) {
        groups.entry(port.kind()).or_insert(Group(Vec::new())).0.push(port);
    }
    let (live, dead): (Vec<_>, Vec<_>) = groups.values().partition(|it| it.live().next().is_some());
    let live = live.into_iter().rev().max_by_key(|group| group.weight());
    let dead = dead.into_iter().filter(|group| group.cards() > 0);
    let dead = dead.rev().max_by_key(|group| (group.cards(), !group.leader().is_ethernet()));
    let is_slower_than_lost = |group: &&Group| {
        group.live().all(|port| !port.was_rail)
            && group.leader().rate_gbps.zip(lost_gbps).is_some_and(|(own, lost)| own < lost)
    };
    let main = match (live, dead) {
        (Some(live), Some(dead)) if dead.is_fabric_beside(live) => Some(dead),
        _ => live.or(dead),
    };
    let main = main.filter(|group| !is_slower_than_lost(group));
    // A down InfiniBand card beside Ethernet rails may be the real fabric, so it gets flagged.
    let rival = dead.filter(|dead| {
        main.is_some_and(|main| {
            let (own, other) = (dead.leader(), main.leader());
            !own.is_ethernet() && other.is_ethernet() && dead.cards() >= main.cards()
        })
    });
    let decide = |port: &Candidate| {
        let other = |why: &str| Decision::Other { why: why.into(), may_be_fabric: false };
        let rail = |why: &str, basis| Decision::Rail { why: why.into(), basis };
        match (port.unfit, port.is_configured, &port.named_by, port.passed_over, &port.left_out_by)
        {
            (Some(why), ..) => other(why),
            (_, Some(true), ..) => rail("the configuration lists it", Basis::Configured),
            (_, Some(false), ..) => other("the configuration does not list it"),
            (_, _, Some(setting), ..) => rail(&format!("{setting} names it"), Basis::Named),
            (.., Some(why), _) => other(why),
            (.., Some(settings)) if heeds_settings => other(&format!("left out by {settings}")),
            _ => match by_likeness(port, main) {
                Ok((why, basis)) => rail(why, basis),
                Err(why) => {
                    let may_be_fabric = rival.is_some_and(|it| std::ptr::eq(it.leader(), port));
                    Decision::Other { why: why.into(), may_be_fabric }
                }
            },
        }
    };
    let decisions: Vec<Decision> = ports.iter().map(decide).collect();
    let rails = ports.iter().zip(&decisions).filter(|(_, it)| matches!(it, Decision::Rail { .. }));
    let rails: Vec<&Candidate> = rails.map(|(port, _)| port).collect();
    let or_turned_off = |(port, decision)| turned_off(port, &rails).unwrap_or(decision);
    ports.iter().zip(decisions).map(or_turned_off).collect()
}

/// Counts a port without RoCE as a rail, if RoCE seems to be off by mistake. Matching a configured
/// pattern such as `mlx5_*` is not enough: so does a management NIC, or a physical function in
/// switchdev mode.
fn turned_off(port: &Candidate, rails: &[&Candidate]) -> Option<Decision> {
    let is_similar = |rail: &&Candidate| {
        (rail.kind(), rail.rate_gbps, rail.netdev_mtu)
            == (port.kind(), port.rate_gbps, port.netdev_mtu)
    };
    let has_similar = rails.iter().any(is_similar);
    let (why, basis) = match (port.is_configured, &port.named_by) {
        _ if !port.may_be_turned_off => return None,
        (Some(false), _) => return None,
        (Some(true), _) if has_similar || port.was_rail || rails.is_empty() => {
            ("the configuration lists it".into(), Basis::Configured)
        }
        (_, Some(setting)) => (format!("{setting} names it"), Basis::Named),
        _ if port.passed_over.is_some() || port.left_out_by.is_some() => return None,
        _ if port.was_rail => ("it was a rail earlier".into(), Basis::Likeness),
        _ if has_similar => {
            ("it has the card model, rate and MTU of a rail".into(), Basis::Likeness)
        }
        _ => return None,
    };
    Some(Decision::Rail { why, basis })
}

fn by_likeness(
    port: &Candidate,
    main: Option<&Group>,
) -> Result<(&'static str, Basis), &'static str> {
    const NEVER_UP: &str = "it has never been seen active";
    let Some(main) = main else {
        let slower = "it is slower than the rails that are gone";
        return Err(if port.is_active { slower } else { NEVER_UP });
    };
    let leader = main.leader();
    let is_member = main.0.iter().any(|member| std::ptr::eq(*member, port));
    let has_same_rate = port.rate_gbps.is_some() && port.rate_gbps == leader.rate_gbps;
    let has_same_mtu = port.netdev_mtu == leader.netdev_mtu;
    let why = match (is_member, port.is_live()) {
        _ if port.transport != leader.transport => {
            return Err("its link layer differs from that of the rails");
        }
        (true, true) if has_same_rate || has_same_mtu || port.was_rail => {
            "its card model has the most bandwidth here"
        }
        (true, true) => return Err("both its rate and its MTU differ from those of the rails"),
        (true, false) if !leader.is_live() && port.is_set_up() => {
            "its card model seems meant for jobs, although no port of that model is up"
        }
        (true, false) if port.is_ethernet() && port.has_address && has_same_mtu => {
            "it has an address, and the card model and MTU of the active rails"
        }
        (false, true) if has_same_rate && has_same_mtu && port.driver == leader.driver => {
            "it has the driver, rate and MTU of the other rails"
        }
        (false, true) if port.was_rail && port.model == leader.model && !port.is_ethernet() => {
            "it was a rail earlier"
        }
        (false, true) => return Err("its card model differs from that of the rails"),
        (_, false) if port.is_waiting => return Err("no subnet manager has ever activated it"),
        (_, false) => return Err(NEVER_UP),
    };
    let is_plain_nic = leader.is_ethernet()
        && !leader.has_jumbo_frames()
        && leader.rate_gbps.map_or(!leader.is_live(), |rate| rate < FAST_GBPS)
        && leader.driver.as_deref() != Some("rdma_rxe")
        && main.cards() < FABRIC_CARDS;
    Ok((why, if is_plain_nic { Basis::Guessed } else { Basis::Likeness }))
}

#[cfg(test)]
mod tests;
