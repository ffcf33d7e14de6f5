//! A thousand nodes whose ports and switches break and are repaired, while nodes reboot, messages
//! get lost and a user lies. The campaign, the marks, the rules, the plan and the cap are the real
//! ones. The cap is that of Kubernetes, since the other schedulers' are shell scripts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fastrand::Rng;
use itertools::Itertools;
use rdma_health_probes::verbs::traffic::Stage;

use crate::kubernetes::fixtures::Taints;
use crate::node::facts::marks::Marks;
use crate::node::rules::tests::HealthyNode;
use crate::node::state::marks::change::{Change, Delivery, Moment};
use crate::preflight::campaign::tests::fabric::{Harm, Part, name};
use crate::preflight::campaign::tests::world::World;
use crate::preflight::outcome;
use crate::preflight::results::Pairs;
use crate::preflight::switches::SwitchNames;
use crate::report::Code;
use crate::report::code::TrafficTest;
use crate::report::notice::{Notice, PortOutcome, RunOutcome};
use crate::retest::plan::{self, Node};

const NODES: usize = 1000;
const ON_A_LEAF: usize = 20;
const CAP: usize = 5;
const RAILS: [(&str, u32); 2] = [("mlx5_0", 1), ("mlx5_1", 1)];
const USER: u32 = 1000;

struct Site {
    random: Rng,
    now: SystemTime,
    /// The share of notices that never reach a daemon.
    loss: f32,
    broken_ports: BTreeMap<(usize, u32), Stage>,
    broken_switches: Vec<((u32, Part), Harm)>,
    marks: Vec<Marks>,
    rules: HealthyNode,
    taints: Taints,
    /// The nodes that have had a broken port since they were last found in service and unblamed.
    have_been_broken: BTreeSet<usize>,
    drains: usize,
    peak: usize,
}

const fn place(node: usize) -> [u32; 3] {
    [0, (node / ON_A_LEAF / 10) as u32, (node / ON_A_LEAF) as u32]
}

fn switches(node: usize) -> SwitchNames {
    Vec::from_iter(place(node).into_iter().enumerate().map(name)).into()
}

impl Site {
    fn new(seed: u64) -> Self {
        Self {
            random: Rng::with_seed(seed),
            now: UNIX_EPOCH + Duration::from_secs(1_800_000_000),
            loss: 0.15,
            broken_ports: BTreeMap::new(),
            broken_switches: Vec::new(),
            marks: vec![Marks::default(); NODES],
            rules: HealthyNode::new(),
            taints: Taints::new(NODES, CAP),
            have_been_broken: BTreeSet::new(),
            drains: 0,
            peak: 0,
        }
    }

    fn tell(&mut self, node: usize, notice: Notice, uid: u32) {
        if self.random.f32() >= self.loss {
            let moment = Moment { now: self.now, rails: &RAILS, users: Some(&[]) };
            let mut change = Change::new(&mut self.marks[node], &moment);
            change.expire();
            change.apply(Delivery { notice, uid, is_trusted: uid == 0 });
        }
    }

    fn run_preflight(&mut self, nodes: &[usize], pairs: Pairs, uid: u32) {
        let mut world = World { pairs, ..World::new(nodes.len() as u32, 2) };
        for (rank, &node) in nodes.iter().enumerate() {
            world.ranks[rank].as_mut().unwrap().switches = switches(node);
            let broken = self.broken_ports.range((node, 0)..(node + 1, 0));
            world.broken.extend(broken.map(|(port, &stage)| ((rank as u32, port.1), stage)));
        }
        world.fabric.places = nodes.iter().map(|&node| place(node)).collect();
        world.fabric.faults.extend(self.broken_switches.iter().copied());
        if self.random.u8(..20) == 0 {
            world.dying.push(self.random.u32(1..nodes.len() as u32));
        }
        for (rank, outcome) in outcome::of_hosts(&world.run().0) {
            self.tell(nodes[rank as usize], Notice::Run(outcome), uid);
        }
    }

    fn in_service(&self) -> Vec<usize> {
        (0..NODES).filter(|&node| self.taints.of(node).is_none()).collect()
    }

    /// Jobs get neighbours or scattered nodes. One in five is root's.
    fn run_jobs(&mut self) {
        let free = self.in_service();
        for _ in 0..12 {
            let size = [2, 3, 4, 8, 16, 48][self.random.usize(..6)];
            let nodes = match self.random.bool() {
                true => free[self.random.usize(..free.len() - size)..][..size].to_vec(),
                false => self.random.choose_multiple(free.iter().copied(), size),
            };
            let uid = if self.random.u8(..5) == 0 { 0 } else { USER };
            self.run_preflight(&nodes, Pairs::Ring, uid);
        }
    }

    /// The user blames healthy nodes, and says that the blamed ones have passed.
    fn lie(&mut self) {
        let blamed = self.marks.iter().positions(|marks| !marks.blames.is_empty()).collect_vec();
        let victims = [(); 2].map(|()| (self.random.usize(..NODES), vec![Code::PathDead.into()]));
        for (node, faults) in blamed.into_iter().map(|node| (node, Vec::new())).chain(victims) {
            let port = |&(device, port): &(&str, u32)| PortOutcome {
                device: device.into(),
                port,
                passed: vec![TrafficTest::Reach],
                faults: faults.clone(),
                is_conclusive: true,
                ..PortOutcome::default()
            };
            let ports = RAILS.iter().map(port).collect();
            self.tell(
                node,
                Notice::Run(RunOutcome { is_private: true, min_gbps: None, ports }),
                USER,
            );
        }
    }

    fn break_and_repair(&mut self) {
        let random = &mut self.random;
        self.broken_ports.retain(|_, _| random.u8(..12) > 0);
        self.broken_switches.retain(|_| random.u8(..6) > 0);
        for _ in 0..2 {
            let (node, stage) =
                (random.usize(..NODES), [Stage::Small, Stage::Full][random.usize(..2)]);
            self.broken_ports.insert((node, random.u32(..2)), stage);
            self.have_been_broken.insert(node);
        }
        if random.u8(..3) == 0 {
            let level = if random.u8(..5) == 0 { 1 } else { 2 };
            let switch = (level, place(random.usize(..NODES))[level]);
            let part = if random.bool() { Part::Switch(switch) } else { Part::Uplinks(switch) };
            self.broken_switches.push(((random.u32(..2), part), Harm::Stops(Stage::Small)));
        }
        // Every other node is diskless, and forgets everything in a reboot.
        let diskless = self.marks.iter_mut().step_by(2).filter(|marks| !marks.blames.is_empty());
        diskless.filter(|_| random.u8(..6) == 0).for_each(|marks| *marks = Marks::default());
    }

    fn retest(&mut self) {
        let healthy = self.rules.judge(&Marks::default(), None).report;
        let mut nodes =
            (0..NODES).map(|it| Node::new(it.to_string(), switches(it), &healthy)).collect_vec();
        for (node, marks) in nodes.iter_mut().zip(&self.marks) {
            (node.blames, node.is_idle) = (marks.blames.clone(), self.random.u8(..4) == 0);
        }
        for subject in plan::subjects(&nodes) {
            let retest =
                plan::retest(&nodes, subject).filter(|_| !nodes[subject].blames.is_empty());
            let Some(retest) = retest else { continue };
            self.run_preflight(&retest.nodes, retest.scope.pairs, 0);
            retest.nodes.iter().for_each(|&at| nodes[at].blames = self.marks[at].blames.clone());
        }
    }

    fn enforce(&mut self) {
        for node in 0..NODES {
            let was_out = self.taints.of(node).is_some();
            if !was_out && !self.marks[node].blames.iter().any(|blame| blame.confirmed) {
                if self.broken_ports.range((node, 0)..(node + 1, 0)).next().is_none() {
                    self.have_been_broken.remove(&node);
                }
                continue;
            }
            assert!(
                self.have_been_broken.contains(&node),
                "healthy {node}: {:?}",
                self.marks[node]
            );
            let (rules, marks) = (&mut self.rules, &self.marks[node]);
            self.taints.review(node, &mut |reason| rules.judge(marks, reason).verdict);
            let codes = Vec::from_iter(self.taints.of(node).map(|code| code.to_owned().into()));
            self.drains += usize::from(!was_out && !codes.is_empty());
            self.peak = self.peak.max(NODES - self.in_service().len());
            self.tell(node, Notice::Drain { launcher: "hook".into(), codes }, 0);
        }
    }
}

#[test]
fn no_healthy_node_is_drained_the_cap_holds_and_every_repaired_node_returns() {
    for seed in 0..2 {
        let mut site = Site::new(seed);
        for _ in 0..40 {
            site.now += Duration::from_secs(300);
            site.break_and_repair();
            site.run_jobs();
            site.lie();
            site.enforce();
            site.retest();
            site.enforce();
        }
        assert!(site.drains > 2 * CAP, "seed {seed}: only {} drains", site.drains);
        assert_eq!(site.peak, CAP, "seed {seed}");

        (site.broken_ports, site.broken_switches) = Default::default();
        for _ in 0..8 {
            site.retest();
            site.enforce();
        }
        assert_eq!(site.in_service().len(), NODES, "seed {seed}");
        assert_eq!(site.marks.iter().find(|marks| !marks.blames.is_empty()), None, "seed {seed}");
    }
}
