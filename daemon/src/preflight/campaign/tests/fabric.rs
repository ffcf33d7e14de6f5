//! The switches of a made-up fabric, and their planted faults.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use rdma_health_probes::verbs::traffic::Stage;

use super::world::{Port, World};
use crate::preflight::campaign::flows::FlowResults;
use crate::preflight::link_flows::{Flows, Packets};

/// A switch's level, counted down from the core at 0 to a leaf at 2, and its number in that level.
pub type Switch = (usize, u32);
pub const CORE: Switch = (0, 0);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    Switch(Switch),
    Uplinks(Switch),
}

#[derive(Clone, Copy, Debug)]
pub enum Harm {
    Stops(Stage),
    /// One of this many ways is dead. A hash of its two ports decides which way a link takes.
    OneWayOf(u64),
    /// One of this many ways is dead, and a hash of its ports and label decides for each flow.
    OneFlowOf(u64),
    /// Links lose this share of their packets.
    Loses(f32),
    /// Links carry this share of their rate.
    Slows(f32),
}

#[derive(Default)]
pub struct Fabric {
    /// For each rank, the number of its switch at each level.
    pub places: Vec<[u32; 3]>,
    /// The faults, by their rail and part.
    pub faults: HashMap<(u32, Part), Harm>,
    pub has_loss: bool,
    /// The share of their rate that all links between leaves carry by design.
    pub oversubscribed: Option<f32>,
}

pub fn name((level, number): Switch) -> String {
    format!("{}{number}", ["core", "spine", "leaf"][level])
}

fn takes_dead_way(flow: impl Hash, ways: u64) -> bool {
    let mut hasher = DefaultHasher::new();
    flow.hash(&mut hasher);
    hasher.finish().is_multiple_of(ways)
}

impl Fabric {
    fn harms(&self, [(a, rail), (b, _)]: [Port; 2]) -> Vec<(Part, Harm)> {
        let (Some(a), Some(b)) = (self.places.get(a as usize), self.places.get(b as usize)) else {
            return Vec::new();
        };
        let turn = (0..3).rfind(|&level| a[level] == b[level]).unwrap();
        let left = (turn + 1..3).flat_map(|level| [(level, a[level]), (level, b[level])]);
        let parts = left.flat_map(|it| [Part::Switch(it), Part::Uplinks(it)]);
        let parts = parts.chain([Part::Switch((turn, a[turn]))]);
        parts.filter_map(|part| Some((part, *self.faults.get(&(rail, part))?))).collect()
    }

    pub fn stop(&self, ports: [Port; 2]) -> Option<Stage> {
        let stop = |(part, harm): (Part, Harm)| match harm {
            Harm::Stops(stage) => Some(stage),
            Harm::OneWayOf(ways) => takes_dead_way((part, ports), ways).then_some(Stage::Small),
            _ => None,
        };
        self.harms(ports).into_iter().filter_map(stop).min()
    }

    /// The dead flows of a link, and what it loses of a burst. Without a fault that loses packets,
    /// none are counted.
    pub fn flows(&self, ports: [Port; 2], burst: u16, random: &mut fastrand::Rng) -> FlowResults {
        let mut flows = Flows { tried: 16, dead: 0, first_label: 16, has_known_ports: true };
        let mut packets =
            Packets { sent: [if self.has_loss { burst } else { 0 }; 2], lost: [0; 2] };
        for (part, harm) in self.harms(ports) {
            match harm {
                Harm::OneFlowOf(ways) => {
                    let dead = (0..16).filter(|flow| takes_dead_way((part, ports, flow), ways));
                    dead.for_each(|flow| flows.dead |= 1 << flow);
                }
                Harm::Loses(share) => {
                    let lost =
                        |sent: u16| (0..sent).filter(|_| random.f32() < share).count() as u16;
                    packets.lost = packets.sent.map(lost);
                }
                _ => {}
            }
        }
        FlowResults { flows, packets, ..FlowResults::default() }
    }

    pub fn share(&self, ports: [Port; 2]) -> f32 {
        let [a, b] = ports.map(|(rank, _)| self.places.get(rank as usize));
        let slowed = |(_, harm)| if let Harm::Slows(share) = harm { Some(share) } else { None };
        let by_design = self.oversubscribed.filter(|_| a != b).unwrap_or(1.0);
        self.harms(ports).into_iter().filter_map(slowed).fold(1.0, f32::min) * by_design
    }

    pub fn behind(&self, (level, number): Switch) -> Vec<u32> {
        (0..).zip(&self.places).filter(|(_, it)| it[level] == number).map(|it| it.0).collect()
    }
}

impl World {
    /// Makes leaves with these numbers of hosts. The order of the hosts' names ignores the leaves.
    pub fn with_leaves(sizes: &[u32], leaves_per_spine: u32, rails: u32) -> Self {
        let leaves = (0..).zip(sizes).flat_map(|(leaf, &size)| (0..size).map(move |_| leaf));
        let mut places = Vec::from_iter(leaves.map(|leaf| [0, leaf / leaves_per_spine, leaf]));
        fastrand::Rng::with_seed(places.len() as u64).shuffle(&mut places);
        let mut world = Self::new(places.len() as u32, rails);
        for (examination, place) in world.ranks.iter_mut().flatten().zip(&places) {
            examination.switches =
                Vec::from_iter(place.iter().copied().enumerate().map(name)).into();
        }
        world.fabric.places = places;
        world
    }
}
