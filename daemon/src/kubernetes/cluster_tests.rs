//! Tests the cap with many nodes, each a thread, that share a fake API server.

use std::sync::Mutex;
use std::time::Duration;

use super::cap::Cap;
use super::daemon::DaemonVerdict;
use super::fixtures::patched;
use super::node::{Condition, Mark, Node};
use super::review::{NodeAccess, Policy, review};

const NODES: usize = 60;
const CAP: usize = 10;

struct Cluster {
    nodes: Vec<Node>,
    peak: usize,
    /// The share of requests that are refused, and of writes whose answer is lost.
    error_rate: f64,
}

impl Cluster {
    fn new(mark: Mark, error_rate: f64) -> Mutex<Self> {
        let nodes = (0..NODES).map(|number| patched(number, &Node::default(), mark)).collect();
        Mutex::new(Self { nodes, peak: 0, error_rate })
    }

    fn tainted(&self) -> usize {
        self.nodes.iter().filter(|node| node.taint().is_some()).count()
    }
}

struct BrokenNode<'a> {
    cluster: &'a Mutex<Cluster>,
    number: usize,
}

impl BrokenNode<'_> {
    fn request<T>(&self, serve: impl FnOnce(&mut Cluster) -> T) -> Result<T, String> {
        // The random delay lets other nodes' requests fall between any two requests of this node.
        std::thread::sleep(Duration::from_micros(fastrand::u64(..500)));
        let mut cluster = self.cluster.lock().unwrap();
        if fastrand::f64() < cluster.error_rate {
            return Err("429 Too Many Requests".into());
        }
        let answer = serve(&mut cluster);
        cluster.peak = cluster.peak.max(cluster.tainted());
        if fastrand::f64() < cluster.error_rate { Err("no answer".into()) } else { Ok(answer) }
    }

    fn review(&mut self, rounds: usize) {
        let mut policy = Policy { enforced: vec!["all".into()], cap: Cap::new(CAP) };
        for _ in 0..rounds {
            review(self, &mut policy).unwrap_err();
        }
    }
}

impl NodeAccess for BrokenNode<'_> {
    fn ask(&mut self, _: Option<&str>, _: bool) -> DaemonVerdict {
        DaemonVerdict::Broken("memlock_low: Pods can pin 8 MiB.".into())
    }

    fn node(&mut self) -> Result<Node, String> {
        self.request(|cluster| cluster.nodes[self.number].clone())
    }

    fn set_condition(&mut self, _: Condition) -> Result<(), String> {
        self.request(|_| ())
    }

    fn set_mark(&mut self, mark: Mark) -> Result<(), String> {
        let number = self.number;
        self.request(|it| it.nodes[number] = patched(number, &it.nodes[number], mark))
    }

    fn other_marked_nodes(&mut self) -> Result<Vec<Node>, String> {
        self.request(|cluster| {
            let mut others = cluster.nodes.clone();
            others.remove(self.number);
            others.retain(Node::is_marked);
            others
        })
    }

    fn pause(&mut self) {}
}

fn review_in_turn(cluster: &Mutex<Cluster>) {
    (0..NODES).for_each(|number| BrokenNode { cluster, number }.review(1));
}

#[test]
fn nodes_that_fail_together_never_exceed_the_cap_and_then_fill_it() {
    for error_rate in [0.0, 0.1, 0.3] {
        let cluster = &Cluster::new(Mark::None, error_rate);
        std::thread::scope(|scope| {
            for number in 0..NODES {
                scope.spawn(move || BrokenNode { cluster, number }.review(4));
            }
        });
        cluster.lock().unwrap().error_rate = 0.0;
        // The first round clears leftover claim labels, so the second can fill the cap with taints.
        review_in_turn(cluster);
        review_in_turn(cluster);
        let cluster = cluster.lock().unwrap();
        assert_eq!((cluster.peak, cluster.tainted()), (CAP, CAP), "{error_rate}");
    }
}

#[test]
fn a_cap_that_is_exceeded_is_regained_in_one_round() {
    let cluster = Cluster::new(Mark::Taint("memlock_low"), 0.0);
    review_in_turn(&cluster);
    assert_eq!(cluster.lock().unwrap().tainted(), CAP);
}
