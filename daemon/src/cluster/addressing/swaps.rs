//! Finds the hosts whose ports are in each other's subnets, and words the finding for them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

use itertools::Itertools;

use super::port_label;
use crate::node::rules::arp::FLUSH;
use crate::report::{Code, Finding};

/// One port. `rail` is its place in the order in which a library pairs the hosts' ports.
pub struct Plug<Subnet> {
    pub rail: u32,
    pub subnet: Option<Subnet>,
}

pub struct Swap {
    pub host: usize,
    /// For each port, the port of the same host on whose network it is.
    pub ports: BTreeMap<usize, usize>,
    /// Whether as many hosts are like this one as are the other way round.
    pub is_tied: bool,
}

/// A subnet belongs to the rail on which most hosts have it. In a tie, the earliest host decides.
pub fn find<Subnet: Eq + Hash>(hosts: &[Vec<Plug<Subnet>>]) -> Vec<Swap> {
    fn own_subnets<S: Eq>(ports: &[Plug<S>]) -> impl Iterator<Item = (usize, u32, &S)> {
        let is_alone = |it: &Plug<S>| ports.iter().filter(|p| p.subnet == it.subnet).count() == 1;
        let alone = ports.iter().enumerate().filter(move |(_, it)| is_alone(it));
        alone.filter_map(|(at, it)| Some((at, it.rail, it.subnet.as_ref()?)))
    }
    let mut votes = HashMap::<&Subnet, Vec<(u32, usize)>>::new();
    for (_, rail, subnet) in hosts.iter().flat_map(|ports| own_subnets(ports)) {
        let votes = votes.entry(subnet).or_insert_with(|| Vec::with_capacity(1));
        match votes.iter_mut().find(|it| it.0 == rail) {
            Some((_, count)) => *count += 1,
            None => votes.push((rail, 1)),
        }
    }
    votes.retain(|_, votes| votes.len() > 1);
    votes.values_mut().for_each(|votes| votes.sort_by_key(|it| Reverse(it.1)));
    let swap = |(host, ports): (usize, &Vec<Plug<Subnet>>)| {
        let (mut on, mut is_tied) = (BTreeMap::new(), false);
        for (at, rail, subnet) in own_subnets(ports) {
            let Some(votes) = votes.get(subnet).filter(|it| it[0].0 != rail) else { continue };
            on.extend(ports.iter().position(|it| it.rail == votes[0].0).map(|other| (at, other)));
            is_tied |= votes[0].1 == votes[1].1;
        }
        let ports = cycles(&on);
        (!ports.is_empty()).then_some(Swap { host, ports, is_tied })
    };
    hosts.iter().enumerate().filter_map(swap).collect()
}

/// Keeps the ports that have changed places. A single port on a wrong network is another fault.
pub fn cycles<T: Copy + Ord>(on: &BTreeMap<T, T>) -> BTreeMap<T, T> {
    let comes_back = |start: &T| {
        let steps = std::iter::successors(on.get(start), |at| on.get(at));
        steps.take(on.len()).any(|at| at == start)
    };
    on.iter().filter(|(port, _)| comes_back(port)).map(|(&port, &other)| (port, other)).collect()
}

/// What is known to be crossed.
#[derive(Clone, Copy, PartialEq)]
pub enum Crossed {
    Cables,
    /// The cables may be crossed too.
    Addresses,
    Both,
}

/// A port's name and its interface.
pub type Named<'a> = (String, Option<&'a str>);

/// Each pair is a port, and the port on whose network it is.
pub fn finding(pairs: &[[Named; 2]], crossed: Crossed, is_tied: bool) -> Finding {
    let network = if crossed == Crossed::Addresses { "in the subnet" } else { "on the network" };
    let places = pairs.iter().map(|[(port, netdev), (other, _)]| {
        format!("{} is {network} that its peers have on {other}", port_label(port, *netdev))
    });
    let mut summary = format!("{}.", { places }.join(", and "));
    if is_tied {
        summary += " There is no majority, so either side may be the swapped one.";
    }
    let name = |(port, netdev): &Named| netdev.unwrap_or(port).to_owned();
    let change = |what: &str| match pairs {
        [[a, b], _] => format!("Exchange the {what} of {} and {}", name(a), name(b)),
        _ => {
            let mut moves = pairs.iter().map(|[a, b]| format!("from {} to {}", name(a), name(b)));
            format!("Move the {what} {}", moves.join(", "))
        }
    };
    let mut advice = match crossed {
        Crossed::Cables => format!("{}.", change("cables")),
        Crossed::Both => format!("{}, and their addresses too.", change("cables")),
        Crossed::Addresses => {
            format!("{}, and their cables too if those are crossed.", change("addresses"))
        }
    };
    if pairs.iter().flatten().any(|(_, netdev)| netdev.is_some()) {
        advice += &format!(" Then run `{FLUSH}` on its peers.");
    }
    Finding::new(Code::RailsSwapped, summary).with_advice(advice)
}
