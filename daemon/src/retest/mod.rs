//! `rdma-health retest`: tests each suspected or blamed host again, against healthy peers.
//!
//! The hosts' reports say whom to test, [`plan`] chooses the peers, and `preflight` runs over ssh.
//! Its ranks tell their own daemons, so the outcome is read from the reports again.

mod plan;
#[cfg(test)]
mod tests;
pub mod view;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use self::plan::Node;
use self::view::{Outcome, Summary, Tested};
use crate::cluster;
use crate::cluster::target::Target;
use crate::cluster::view::{Hosts, Unread};
use crate::error::Failure;
use crate::preflight::rendezvous::Overrides;
use crate::preflight::results::Run;
use crate::preflight::switches::SwitchNames;
use crate::preflight::{self, ssh};
use crate::report::Status;

pub struct Options {
    pub fetch: cluster::Options,
    pub remote: ssh::Remote,
    /// How long a rank may be late or silent.
    pub run_timeout: Option<Duration>,
    pub is_dry_run: bool,
}

/// The hosts that gave a report, and the target of each.
struct Fleet<'a> {
    nodes: Vec<Node>,
    targets: Vec<Target>,
    options: &'a Options,
}

/// `show` is called for each host as soon as it has been tested.
pub fn run(
    targets: Vec<Target>,
    options: &Options,
    mut show: impl FnMut(&Tested) -> Result<(), Failure>,
) -> Result<Summary, Failure> {
    let (mut fleet, unread) = Fleet::read(targets, options)?;
    let (subjects, mut tested) = (plan::subjects(&fleet.nodes), Vec::new());
    if !subjects.is_empty() {
        fleet.place(&ssh::switches());
        let launcher = ssh::Launcher::new(options.remote.clone())?;
        let before = Vec::from_iter(subjects.iter().map(|&at| fleet.nodes[at].blames.clone()));
        for (subject, before) in subjects.into_iter().zip(before) {
            if launcher.is_interrupted() {
                return Err(Failure::Other("told to stop before every host was tested".into()));
            }
            tested.push(Tested { before, ..fleet.test(subject, &launcher)? });
            tested.last().map_or(Ok(()), &mut show)?;
        }
    }
    let statuses = tested.iter().map(|it| it.outcome.status());
    let has_gaps = (!unread.is_empty()).then_some(Status::Unknown);
    let status = statuses.chain(has_gaps).fold(Status::Ok, Status::worst);
    Ok(Summary { schema: 1, status, read: fleet.nodes.len(), tested, unread })
}

fn host_name(target: &Target) -> String {
    match target {
        Target::Daemon(address) => address.host.trim_matches(['[', ']']).into(),
        Target::File(_) => target.label(),
    }
}

impl<'a> Fleet<'a> {
    fn read(targets: Vec<Target>, options: &'a Options) -> Result<(Self, Vec<Unread>), Failure> {
        let (mut nodes, mut unread) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
        cluster::fetch(&targets, &options.fetch, &mut |index, answer| {
            let name = host_name(&targets[index]);
            match answer {
                Ok(report) => {
                    drop(nodes.insert(index, Node::new(name, Default::default(), &report)))
                }
                Err(why) => unread.entry(why).or_default().push(targets[index].label()),
            }
        })?;
        let targets = nodes.keys().map(|&index| targets[index].clone()).collect();
        let unread =
            unread.into_iter().map(|(reason, hosts)| Unread { hosts: Hosts(hosts), reason });
        Ok((Self { nodes: nodes.into_values().collect(), targets, options }, unread.collect()))
    }

    fn place(&mut self, switches: &HashMap<String, SwitchNames>) {
        for node in &mut self.nodes {
            node.switches = switches.get(&node.name).cloned().unwrap_or_default();
        }
    }

    fn test(&mut self, subject: usize, launcher: &ssh::Launcher) -> Result<Tested, Failure> {
        let mut tested = Tested { host: self.nodes[subject].name.clone(), ..Tested::default() };
        // It has passed meanwhile, as the peer of another host.
        if self.nodes[subject].blames.is_empty() {
            return Ok(Tested { outcome: Outcome::Cleared, ..tested });
        }
        tested.after = self.nodes[subject].blames.clone();
        let Some(retest) = plan::retest(&self.nodes, subject) else {
            return Ok(Tested { outcome: Outcome::NoPeer, ..tested });
        };
        tested.peers = Hosts(retest.hosts[1..].iter().map(|it| it.name.clone()).collect());
        if self.options.is_dry_run {
            return Ok(Tested { outcome: Outcome::Planned, ..tested });
        }
        let options = preflight::Options {
            scope: retest.scope,
            gpu: retest.with_gpu,
            overrides: Overrides { timeout: self.options.run_timeout, ..Overrides::default() },
            ..preflight::Options::default()
        };
        let run = launcher.test(&options, &retest.hosts)?;
        // A peer that ssh cannot reach would only hold up the next run too.
        for (&at, rank) in retest.nodes.iter().zip(&run.ranks) {
            self.nodes[at].is_fit &= rank.receipt.is_some();
        }
        let unread = self.read_again(&retest.nodes)?;
        tested.after = self.nodes[subject].blames.clone();
        tested.obstacle = unread.or_else(|| obstacle(&run));
        tested.outcome = Outcome::of(&tested.after, &run, tested.obstacle.is_some());
        Ok(Tested { findings: run.findings, ..tested })
    }

    /// Updates the nodes' blames. Returns why the first one's could not be read, if so.
    fn read_again(&mut self, nodes: &[usize]) -> Result<Option<String>, Failure> {
        let targets = Vec::from_iter(nodes.iter().map(|&at| self.targets[at].clone()));
        let mut unread = None;
        cluster::fetch(&targets, &self.options.fetch, &mut |index, answer| match answer {
            Ok(report) => self.nodes[nodes[index]].blames = report.blames,
            Err(why) if index == 0 => {
                unread = Some(format!("its report was not read again: {why}"))
            }
            Err(_) => {}
        })?;
        Ok(unread)
    }
}

/// Why the daemon of the run's first host cannot have taken the run as proof.
fn obstacle(run: &Run) -> Option<String> {
    match run.ranks.first()?.receipt.as_ref()? {
        Ok(receipt) if receipt.trusted => None,
        Ok(_) => {
            Some("ssh logs in as a user who is neither root nor in preflight.trusted_users".into())
        }
        Err(why) => Some(format!("its daemon was not told: {why}")),
    }
}
