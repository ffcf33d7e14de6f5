//! Runs a whole campaign against fake ranks.

use std::net::Ipv6Addr;
use std::sync::Arc;
use std::time::Duration;

use rdma_health_probes::verbs::traffic::{
    BulkBuffer, OpenEnd, Peer, Queue, Received, Sent, Stage, TransferError,
};

use super::*;
use crate::preflight::campaign::Scope;
use crate::preflight::campaign::tests::world::World;
use crate::preflight::protocol::Response;
use crate::preflight::rank::run_commands;
use crate::preflight::results::{LinkResult, Pairs};

const DEAD_PORT: u16 = 21;

/// A fake port whose LID is 10 * rank + port index. Its queues identify their port and link.
#[derive(Default)]
struct FakePort {
    peers: Vec<u16>,
}

impl FakePort {
    fn run(&mut self, lid: u16, task: Task) -> Outcome {
        let silence = |peer: &u16| {
            [lid, *peer].contains(&DEAD_PORT).then_some((Stage::Small, TransferError::Silence))
        };
        match task {
            Task::Describe => Outcome::Described(Address {
                gid: Ipv6Addr::LOCALHOST,
                lid,
                mtu: 4096,
                is_reliable: true,
                srd: None,
                follows_labels: true,
            }),
            Task::Open { links, .. } => {
                let queue = |link| Queue { number: lid.into(), link, ..Queue::default() };
                let end = |link| OpenEnd { queue: queue(link), ..OpenEnd::default() };
                Outcome::Opened((0..links.len() as u8).map(end).collect())
            }
            Task::Connect { peers } => {
                let peers = peers.into_iter().map(Option::unwrap);
                let check = |Peer { address, end: OpenEnd { queue, .. }, .. }: &Peer| {
                    assert_eq!(
                        (u32::from(address.lid), address.lid % 10),
                        (queue.number, lid % 10)
                    );
                };
                self.peers = peers.inspect(check).map(|peer| peer.address.lid).collect();
                Outcome::Connected(vec![Ok(1); self.peers.len()])
            }
            Task::Exchange { .. } => {
                let sent = |peer| Sent { error: silence(peer), ..Sent::default() };
                Outcome::Exchanged(self.peers.iter().map(sent).collect())
            }
            Task::Burst { chosen } => Outcome::BurstSent(chosen),
            Task::Inspect => {
                let received = |peer| Received { error: silence(peer), ..Received::default() };
                Outcome::Inspected(self.peers.iter().map(received).collect(), None)
            }
            Task::RegisterBulk => Outcome::Bulk {
                buffer: Ok(BulkBuffer { address: 0, key: lid.into() }),
                is_away_from_card: false,
            },
            Task::Measure { link, flows, peer } => {
                assert_eq!(flows, 1);
                assert_eq!(peer.key, u32::from(self.peers[link]));
                Outcome::Measured {
                    latency_seconds: None,
                    gbps: 300.0 + f32::from(self.peers[link]),
                }
            }
            Task::Gauge => Outcome::CpuShare(1.0),
        }
    }
}

async fn fake_rank(coordinator: Arc<Coordinator>, rank: u32) {
    let mut ports: [FakePort; 2] = Default::default();
    let send = async |request| {
        Ok(Response {
            message: coordinator.respond(rank, request, true).await,
            poll_again_ms: None,
        })
    };
    let work = async |command| {
        let Command::Work(tasks) = command else { panic!("{command:?}") };
        let run = |(index, task): (u8, Task)| {
            Ok(ports[usize::from(index)].run(rank as u16 * 10 + u16::from(index), task))
        };
        CommandResult::Done(tasks.into_iter().map(run).collect())
    };
    run_commands(coordinator.heartbeat(), send, work).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn each_outcome_is_recorded_for_the_link_that_had_it() {
    let coordinator = Arc::new(Coordinator::new(5, Duration::from_secs(60)));
    let mut campaign = Campaign::new(
        World::new(5, 2).ranks,
        Scope { pairs: Pairs::All, with_bandwidth: true, ..Scope::default() },
    );
    let ranks = tokio::task::LocalSet::new();
    (0..5).for_each(|rank| drop(ranks.spawn_local(fake_rank(coordinator.clone(), rank))));
    ranks.run_until(run(&coordinator, &mut campaign)).await;
    let run = campaign.conclude(&[], None, None);
    assert_eq!((run.links.len(), &run.bad_hosts[..]), (20, &["n00002".to_owned()][..]));
    for link in &run.links {
        let [from, to] = run.ends_of(link).map(|it| it.rank as u16 * 10 + u16::from(it.port_index));
        let expected = match [from, to].contains(&DEAD_PORT) {
            true => (LinkResult::Fail, [None; 2]),
            false => (LinkResult::Ok, [to, from].map(|lid| Some(300.0 + f32::from(lid)))),
        };
        assert_eq!((link.result, [link.gbps, link.gbps_back]), expected);
    }
}
