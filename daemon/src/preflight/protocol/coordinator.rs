//! Rank 0's record of each rank: its current command, its result, and when it was last heard from.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout, timeout_at};

use super::{Command, CommandResult, Decision, Hello, HelloReply, Request, ServerMessage, VERSION};
use crate::preflight::campaign::RankMissing;

const SILENCE_CHECK_INTERVAL: Duration = Duration::from_millis(100);
const MAX_HEARTBEAT: Duration = Duration::from_secs(5);

/// How a rank's first connection came about.
#[derive(Clone, Copy, PartialEq)]
pub enum Arrival {
    FromThisHost,
    FromAnotherHost,
    /// Rank 0 connected to the rank.
    CalledBack,
}

#[derive(Clone, Copy, Default)]
pub struct Presence {
    pub arrival: Option<Arrival>,
    pub missing: Option<RankMissing>,
    /// A process with this rank said that it lacks the MUNGE secret. Another user can forge that
    /// notice, so it counts only if the rank never joins.
    pub lacks_secret: bool,
    /// The rank's protocol version, if it is not ours. Such a rank only tells its host's name.
    pub other_version: Option<u16>,
}

impl Presence {
    pub const fn never_joined(self) -> bool {
        matches!(self.missing, Some(RankMissing::NeverJoined(_)))
    }
}

#[derive(Default)]
struct RankState {
    presence: Presence,
    process: Option<u64>,
    /// The time from the coordinator's start to the rank's latest request.
    last_heard: Duration,
    command_number: u32,
    /// The latest command, which is sent with every response until the rank acknowledges it.
    command: Option<Command>,
    is_awaited: bool,
    result: Option<CommandResult>,
}

#[derive(Default)]
struct State {
    ranks: Vec<RankState>,
    /// How many ranks have `is_awaited` set.
    awaited: usize,
    decision: Option<Decision>,
}

pub struct Coordinator {
    state: Mutex<State>,
    /// One per rank. It wakes the rank's pending long poll when there is a message for the rank.
    wakers: Vec<Notify>,
    all_answered: Notify,
    started: Instant,
    pub timeout: Duration,
    /// Whether this process has started all the ranks over ssh. Otherwise it is rank 0.
    is_over_ssh: bool,
}

/// The longest time for which either side of a connection stays quiet.
pub fn heartbeat(timeout: Duration) -> Duration {
    (timeout / 4).min(MAX_HEARTBEAT)
}

impl Coordinator {
    pub fn new(ranks: u32, timeout: Duration) -> Self {
        let (ranks, wakers) = (0..ranks).map(|_| (RankState::default(), Notify::new())).unzip();
        let state = Mutex::new(State { ranks, ..State::default() });
        Self {
            state,
            wakers,
            all_answered: Notify::new(),
            started: Instant::now(),
            timeout,
            is_over_ssh: false,
        }
    }

    pub fn for_ssh(ranks: u32, timeout: Duration) -> Self {
        Self { is_over_ssh: true, ..Self::new(ranks, timeout) }
    }

    const fn is_this_process(&self, rank: u32) -> bool {
        rank == 0 && !self.is_over_ssh
    }

    pub const fn ranks(&self) -> u32 {
        self.wakers.len() as u32
    }

    pub fn heartbeat(&self) -> Duration {
        heartbeat(self.timeout)
    }

    pub fn awaited(&self) -> usize {
        self.state.lock().awaited
    }

    pub fn presence(&self, rank: u32) -> Presence {
        self.state.lock().ranks[rank as usize].presence
    }

    /// Changes one rank's state, and keeps the count of awaited ranks. No missing rank is awaited.
    fn update<T>(
        &self,
        rank: u32,
        change: impl FnOnce(&mut RankState, Option<Decision>) -> T,
    ) -> T {
        let State { ranks, awaited, decision } = &mut *self.state.lock();
        let rank = &mut ranks[rank as usize];
        let was_awaited = rank.is_awaited;
        let value = change(rank, *decision);
        rank.is_awaited &= rank.presence.missing.is_none();
        *awaited = *awaited + usize::from(rank.is_awaited) - usize::from(was_awaited);
        if was_awaited && *awaited == 0 {
            self.all_answered.notify_one();
        }
        value
    }

    pub fn admit(
        &self,
        Hello { rank, process }: Hello,
        version: u16,
        arrival: Arrival,
    ) -> HelloReply {
        if rank >= self.ranks() {
            return HelloReply::Refused(format!("the run has only {} ranks", self.ranks()));
        }
        self.update(rank, |rank, _| {
            // Another user may be able to forge a rank of release 0.1.0, which lacks the MUNGE
            // secret. A rank of our own version therefore takes its place, and is examined anew.
            if version == VERSION && rank.presence.other_version.is_some() {
                let (command, command_number) = (Some(Command::Examine), rank.command_number);
                *rank =
                    RankState { command, command_number, is_awaited: true, ..Default::default() };
            }
            if rank.presence.missing.is_some() {
                return HelloReply::Refused("the run has gone on without it".into());
            }
            if *rank.process.get_or_insert(process) != process {
                return HelloReply::Refused("another process has that rank".into());
            }
            rank.last_heard = self.started.elapsed();
            rank.presence.arrival.get_or_insert(arrival);
            rank.presence.other_version = (version != VERSION).then_some(version);
            HelloReply::Admitted { heartbeat_ms: self.heartbeat().as_millis() as u32 }
        })
    }

    /// Whether a connection of the given version still speaks for `rank`.
    pub fn has_version(&self, rank: u32, version: u16) -> bool {
        self.presence(rank).other_version.unwrap_or(VERSION) == version
    }

    pub fn note_missing_secret(&self, rank: u32) {
        if rank < self.ranks() {
            self.update(rank, |rank, _| rank.presence.lacks_secret = true);
        }
    }

    /// Answers an admitted rank's request. With `may_hold`, an idle rank's request is held until
    /// there is a message for it, or for one heartbeat.
    pub async fn respond(&self, rank: u32, request: Request, may_hold: bool) -> ServerMessage {
        self.update(rank, |rank, decision| {
            if request.last_command == rank.command_number {
                rank.command = None;
                if rank.is_awaited && decision.is_none() && request.result.is_some() {
                    (rank.result, rank.is_awaited) = (request.result, false);
                }
            }
        });
        let until = Instant::now() + self.heartbeat();
        loop {
            let message = self.update(rank, |rank, decision| {
                rank.last_heard = self.started.elapsed();
                let is_held = may_hold && !rank.is_awaited && Instant::now() < until;
                match (decision, rank.command.clone()) {
                    (Some(decision), _) => Some(ServerMessage::End(decision)),
                    (_, Some(command)) => {
                        Some(ServerMessage::Command(rank.command_number, command))
                    }
                    _ => (!is_held).then_some(ServerMessage::Nothing),
                }
            });
            match message {
                Some(message) => return message,
                None => drop(timeout_at(until, self.wakers[rank as usize].notified()).await),
            }
        }
    }

    /// Records that a rank has left. It counts as missing if the run had no decision by then.
    pub fn disconnect(&self, rank: u32) {
        self.update(rank, |rank, decision| {
            if decision.is_none() {
                rank.presence.missing.get_or_insert(RankMissing::Ended);
            }
            rank.is_awaited = false;
        });
    }

    /// A rank of another version is sent no command but `Examine`, as it would not understand it.
    pub fn send(&self, rank: u32, command: Command) {
        self.update(rank, |rank, _| {
            if rank.presence.other_version.is_some() && command != Command::Examine {
                return;
            }
            rank.command_number += 1;
            (rank.command, rank.result, rank.is_awaited) = (Some(command), None, true);
        });
        self.wakers[rank as usize].notify_one();
    }

    /// Waits until each rank that has a command has answered, or has been marked as missing.
    pub async fn wait_for_results(&self) {
        while self.awaited() > 0 {
            if timeout(SILENCE_CHECK_INTERVAL, self.all_answered.notified()).await.is_err() {
                self.mark_silent_ranks(self.timeout);
            }
        }
    }

    /// Marks each rank that has been silent for `wait` as missing.
    pub fn mark_silent_ranks(&self, wait: Duration) {
        let now = self.started.elapsed();
        for rank in (0..self.ranks()).filter(|&rank| !self.is_this_process(rank)) {
            self.update(rank, |rank, _| {
                if now.saturating_sub(rank.last_heard) >= wait {
                    rank.presence.missing.get_or_insert(match rank.process {
                        Some(_) => RankMissing::Silent(wait),
                        None if self.is_over_ssh => RankMissing::NotStarted(None),
                        None => RankMissing::NeverJoined(wait),
                    });
                }
            });
        }
    }

    pub fn mark_missing(&self, rank: u32, how: RankMissing) {
        self.update(rank, |rank, _| rank.presence.missing = rank.presence.missing.or(Some(how)));
    }

    pub fn take_result(&self, rank: u32) -> Option<CommandResult> {
        self.update(rank, |rank, _| rank.result.take())
    }

    /// Publishes the decision, and waits until every other rank that joined has received it.
    pub async fn announce(&self, decision: Decision) {
        self.state.lock().decision = Some(decision);
        for (number, waker) in (0..).zip(&self.wakers) {
            let is_other = !self.is_this_process(number);
            self.update(number, |rank, _| rank.is_awaited = is_other && rank.process.is_some());
            waker.notify_one();
        }
        self.wait_for_results().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::preflight::protocol::FIRST_VERSION;

    #[tokio::test]
    async fn a_rank_of_our_version_takes_the_place_of_another_version_and_not_the_reverse() {
        let coordinator = Coordinator::new(2, Duration::from_secs(60));
        let is_admitted = |process, version| {
            let hello = Hello { rank: 1, process };
            let reply = coordinator.admit(hello, version, Arrival::FromAnotherHost);
            matches!(reply, HelloReply::Admitted { .. })
        };
        coordinator.send(1, Command::Examine);
        assert!(is_admitted(7, FIRST_VERSION));
        coordinator.disconnect(1);
        assert!(is_admitted(8, VERSION));
        assert!(coordinator.presence(1).missing.is_none() && coordinator.awaited() == 1);
        let message = coordinator.respond(1, Request::default(), false).await;
        assert_eq!(message, ServerMessage::Command(1, Command::Examine));
        assert!(!is_admitted(7, FIRST_VERSION) && coordinator.has_version(1, VERSION));
    }
}
