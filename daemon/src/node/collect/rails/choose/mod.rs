//! Tells the ports that jobs are meant to use from the rest. Pure.
//!
//! Never a rail: a function that manages an NVLink switch, and a sub-device for subnet management.
//! A port with raw Ethernet queues alone is one only if its RoCE seems to be off by mistake. Of the
//! rest, the configuration decides; else the libraries' settings; else the main group of ports
//! whose link layer, chip and board are alike:
//!
//! - That is the group with the most bandwidth. A rail that is down keeps its weight.
//! - Another kind of card joins it with the same driver, rate and MTU. A slower storage card does not.
//! - A port that was never active joins it only as RoCE with an address and its like's MTU.
//! - Passed over are virtual functions and subfunctions beside a physical one, usNIC, and the Mellanox
//!   function behind a Hyper-V guest's Ethernet.

use std::collections::{BTreeMap, BTreeSet};

use crate::report::rail::{Basis, Transport};

/// From this rate on, an Ethernet port is too dear to be there for management alone.
const FAST_GBPS: f64 = 100.0;
/// This many cards of a kind are a fabric, whatever state they are in.
const MANY: usize = 4;

/// What bears on whether one port is a rail.
#[derive(Clone, Debug, Default)]
pub struct Candidate {
    /// Why no job can use it.
    pub unfit: Option<&'static str>,
    /// It is unfit only for want of RoCE, which its card may have had.
    pub may_be_turned_off: bool,
    /// Why it is a rail only if it is asked for by name.
    pub aside: Option<&'static str>,
    pub transport: Transport,
    pub card: String,
    pub driver: Option<String>,
    pub model: Option<String>,
    pub pci_id: Option<String>,
    pub board: Option<String>,
    pub is_active: bool,
    /// It has a link, and waits for a subnet manager.
    pub is_waiting: bool,
    /// The best that it has had while active.
    pub rate_gbps: Option<f64>,
    pub netdev_mtu: Option<u32>,
    pub has_address: bool,
    /// It was a rail when it was last active.
    pub was_rail: bool,
    /// Whether the configuration lists it, if that lists any.
    pub is_configured: Option<bool>,
    /// The library's setting that asks for it by name.
    pub named_by: Option<String>,
    /// The settings by which every library that has some leaves it out.
    pub left_out_by: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    Rail { why: String, basis: Basis },
    Other { why: String, may_be_fabric: bool },
}

impl Candidate {
    /// What the ports of one kind of card share.
    fn kind(&self) -> (Transport, [&Option<String>; 4]) {
        (self.transport, [&self.driver, &self.model, &self.pci_id, &self.board])
    }

    fn is_ethernet(&self) -> bool {
        matches!(self.transport, Transport::Roce | Transport::Iwarp)
    }

    fn is_live(&self) -> bool {
        self.is_active || self.was_rail
    }

    fn has_jumbo_frames(&self) -> bool {
        self.netdev_mtu.is_some_and(|mtu| mtu > 1500)
    }

    /// Whether somebody may have meant it to be up. Ethernet drivers register every port, cabled or not.
    fn is_set_up(&self) -> bool {
        let is_unknown = self.netdev_mtu.is_none() && self.transport == Transport::Roce;
        !self.is_ethernet() || self.has_address || self.has_jumbo_frames() || is_unknown
    }
}

/// The ports of one kind of card.
struct Group<'a>(Vec<&'a Candidate>);

impl Group<'_> {
    fn live(&self) -> impl Iterator<Item = &Candidate> {
        self.0.iter().copied().filter(|port| port.is_live())
    }

    /// The fastest of those that are or were up.
    fn leader(&self) -> &Candidate {
        let rate = |port: &&Candidate| port.rate_gbps.unwrap_or(0.0);
        self.live().max_by(|a, b| rate(a).total_cmp(&rate(b))).unwrap_or(self.0[0])
    }

    /// Its bandwidth. Whoever cables InfiniBand, Omni-Path or EFA does so for jobs, so beside
    /// Ethernet that counts as fast whatever its rate, and double.
    fn weight(&self) -> (u64, bool, u64) {
        let (leader, count) = (self.leader(), self.live().count() as u64);
        let rate = leader.rate_gbps.unwrap_or(if leader.is_active { FAST_GBPS } else { 0.0 });
        let weighed = if leader.is_ethernet() { rate } else { 2.0 * rate.max(FAST_GBPS) };
        (weighed as u64 * count, !leader.is_ethernet(), rate as u64)
    }

    /// A spare card may have two ports, so cards are counted.
    fn cards(&self) -> usize {
        let counts = |port: &&&Candidate| port.is_live() || port.is_set_up();
        BTreeSet::from_iter(self.0.iter().filter(counts).map(|port| &port.card)).len()
    }

    /// Whether these ports, of which none was ever up, are the fabric, and `live` only stands beside it.
    fn is_hidden_by(&self, live: &Self) -> bool {
        let (own, other) = (self.leader(), live.leader());
        let is_slow = other.rate_gbps.is_some_and(|rate| rate < FAST_GBPS);
        match self.cards().cmp(&live.cards()) {
            std::cmp::Ordering::Greater if self.cards() >= MANY => true,
            _ if !other.is_ethernet() => false,
            std::cmp::Ordering::Greater => is_slow || !own.is_ethernet(),
            std::cmp::Ordering::Equal => is_slow && !own.is_ethernet() && own.model != other.model,
            std::cmp::Ordering::Less => false,
        }
    }
}

/// `lost_gbps` is the rate of the rails whose devices are gone, so that no lesser port takes their place.
pub fn choose(ports: &[Candidate], lost_gbps: Option<f64>) -> Vec<Place> {
    let is_open = |port: &&Candidate| port.unfit.is_none() && port.aside.is_none();
    // Settings that leave nothing are a mistake, or meant for another kind of node.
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
    let stands_in = |group: &&Group| {
        group.live().all(|port| !port.was_rail)
            && group.leader().rate_gbps.zip(lost_gbps).is_some_and(|(own, lost)| own < lost)
    };
    let main = match (live, dead) {
        (Some(live), Some(dead)) if dead.is_hidden_by(live) => Some(dead),
        _ => live.or(dead),
    };
    let main = main.filter(|group| !stands_in(group));
    // One dead InfiniBand card beside one fast Ethernet card is as often a fault as a spare.
    let rival = dead.filter(|dead| {
        main.is_some_and(|main| {
            let (own, other) = (dead.leader(), main.leader());
            !own.is_ethernet() && other.is_ethernet() && dead.cards() >= main.cards()
        })
    });
    let place = |port: &Candidate| {
        let other = |why: &str| Place::Other { why: why.into(), may_be_fabric: false };
        let rail = |why: &str, basis| Place::Rail { why: why.into(), basis };
        match (port.unfit, port.is_configured, &port.named_by, port.aside, &port.left_out_by) {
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
                    Place::Other { why: why.into(), may_be_fabric }
                }
            },
        }
    };
    let places: Vec<Place> = ports.iter().map(place).collect();
    let rails = ports.iter().zip(&places).filter(|(_, place)| matches!(place, Place::Rail { .. }));
    let rails: Vec<&Candidate> = rails.map(|(port, _)| port).collect();
    let or_turned_off = |(port, place)| turned_off(port, &rails).unwrap_or(place);
    ports.iter().zip(places).map(or_turned_off).collect()
}

/// Takes a port without RoCE for a rail, if something says that it should have some. A pattern
/// such as `mlx5_*` does not: it also matches a management NIC, or the switch below the rails.
fn turned_off(port: &Candidate, rails: &[&Candidate]) -> Option<Place> {
    let is_like = |rail: &&Candidate| {
        (rail.kind(), rail.rate_gbps, rail.netdev_mtu)
            == (port.kind(), port.rate_gbps, port.netdev_mtu)
    };
    let has_like = rails.iter().any(is_like);
    let (why, basis) = match (port.is_configured, &port.named_by) {
        _ if !port.may_be_turned_off => return None,
        (Some(false), _) => return None,
        (Some(true), _) if has_like || port.was_rail || rails.is_empty() => {
            ("the configuration lists it".into(), Basis::Configured)
        }
        (_, Some(setting)) => (format!("{setting} names it"), Basis::Named),
        _ if port.aside.is_some() || port.left_out_by.is_some() => return None,
        _ if port.was_rail => ("it was a rail earlier".into(), Basis::Likeness),
        _ if has_like => ("it is like the ports that have RoCE".into(), Basis::Likeness),
        _ => return None,
    };
    Some(Place::Rail { why, basis })
}

fn by_likeness(
    port: &Candidate,
    main: Option<&Group>,
) -> Result<(&'static str, Basis), &'static str> {
    const NEVER_UP: &str = "it has never been seen active";
    let Some(main) = main else {
        return Err(if port.is_active {
            "it is slower than the rails that are gone"
        } else {
            NEVER_UP
        });
    };
    let leader = main.leader();
    let is_member = main.0.iter().any(|member| std::ptr::eq(*member, port));
    let has_its_rate = port.rate_gbps.is_some() && port.rate_gbps == leader.rate_gbps;
    let has_its_mtu = port.netdev_mtu == leader.netdev_mtu;
    let why = match (is_member, port.is_live()) {
        _ if port.transport != leader.transport => {
            return Err("its link layer is not that of the host's main group of ports");
        }
        (true, true) if has_its_rate || has_its_mtu || port.was_rail => {
            "it is in the host's main group of like ports"
        }
        (true, true) => return Err("both its rate and its MTU differ from those of the rails"),
        (true, false) if !leader.is_live() && port.is_set_up() => {
            "it is in the host's main group of like ports, none of which is up"
        }
        (true, false) if port.is_ethernet() && port.has_address && has_its_mtu => {
            "it has an address, and is like the ports that are up"
        }
        (false, true) if has_its_rate && has_its_mtu && port.driver == leader.driver => {
            "it has the rate of the host's main group of ports"
        }
        (false, true) if port.was_rail && port.model == leader.model && !port.is_ethernet() => {
            "it was a rail earlier"
        }
        (false, true) => {
            return Err("it is another kind of card than the host's main group of ports");
        }
        (_, false) if port.is_waiting => return Err("no subnet manager has ever activated it"),
        (_, false) => return Err(NEVER_UP),
    };
    let is_plain_nic = leader.is_ethernet()
        && !leader.has_jumbo_frames()
        && leader.rate_gbps.map_or(!leader.is_live(), |rate| rate < FAST_GBPS)
        && leader.driver.as_deref() != Some("rdma_rxe")
        && main.cards() < MANY;
    Ok((why, if is_plain_nic { Basis::Guessed } else { Basis::Likeness }))
}

#[cfg(test)]
mod tests;
