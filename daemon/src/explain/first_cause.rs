//! Orders what the ranks said, and decides whether a rank's death came first. Pure.
//!
//! A death and a timeout can each cause the other. Peers time out on a rank that has died, and a
//! rank whose transfer failed may crash, or be killed with the rest of the job.

use std::cmp::Ordering;

use super::entry::Match;
use super::messages::{Cause, Death, Level, Role, Step};
use super::nccl_info::NcclInfo;

/// Hosts and containers may log in different time zones, so times that are further apart than
/// this say nothing about the order.
const COMPARABLE_SECONDS: u64 = 20 * 60;

/// A job that has lost a port fails within this time. PyTorch waits half an hour at the most.
const LONGEST_WAIT_SECONDS: i64 = 40 * 60;

/// Orders two messages by their times where those can be compared, since a log may be several
/// ranks' files put end to end. Otherwise their lines decide.
pub fn order(a: &Match, b: &Match) -> Ordering {
    let seconds = a.time.zip(b.time).and_then(|(a, b)| a.seconds_after(b));
    let by_time = seconds.filter(|it| (2..COMPARABLE_SECONDS).contains(&it.unsigned_abs()));
    by_time.map_or((a.line, a.arrival).cmp(&(b.line, b.arrival)), |seconds| seconds.cmp(&0))
}

/// Turns into notes the errors of an earlier attempt, a port's event that lies far back, and the
/// connections that closed as the job shut down.
pub fn set_aside_what_was_outlived(matches: &mut Vec<Match>, nccl: &NcclInfo) {
    let errors = || matches.iter().filter(|entry| entry.level == Level::Error);
    // What precedes the first start-up may be another rank's file, and so says nothing.
    let earlier = nccl.starts.as_ref().filter(|at| errors().any(|it| it.last_line > at.end));
    let was_earlier =
        |it: &Match| earlier.is_some_and(|at| at.contains(&it.line) && at.contains(&it.last_line));
    let first_time = errors().filter(|it| !was_earlier(it)).find_map(|it| it.time);
    let is_orderly_end = nccl.has_shut_down && errors().all(|it| it.role == Role::PeerEnded);
    for entry in matches.iter_mut() {
        let is_error = entry.level == Level::Error;
        let is_earlier_attempt = was_earlier(entry);
        let age = first_time.zip(entry.time).and_then(|(error, event)| error.seconds_after(event));
        if (is_error && (is_earlier_attempt || is_orderly_end))
            || (entry.is_port_event() && (is_earlier_attempt || age > Some(LONGEST_WAIT_SECONDS)))
        {
            (entry.level, entry.role) = (Level::Context, Role::Outlived);
            entry.proves += " The job went on after that.";
        }
    }
    matches.retain(|entry| entry.role != Role::Outlived || entry.is_listed);
}

/// Drops the unlisted errors if a known one says more. Otherwise, those that are only notes count
/// as the failure that the job has reported.
pub fn weigh_unlisted(matches: &mut Vec<Match>) {
    let is_error = |entry: &&Match| entry.level == Level::Error && entry.death().is_none();
    if matches.iter().filter(is_error).any(|entry| entry.is_listed && !entry.follows_something()) {
        matches.retain(|entry| entry.is_listed || entry.cause != Cause::Undetermined);
    } else if matches.iter().filter(is_error).any(|entry| !entry.is_listed) {
        let unlisted = matches.iter_mut().filter(|entry| !entry.is_listed);
        unlisted.for_each(|entry| entry.level = Level::Error);
    } else {
        matches.retain(|entry| entry.is_listed);
    }
}

/// Drops the deaths that only followed from something else. If one came first, the errors that
/// wait for a peer become its consequences.
pub fn weigh_deaths(matches: &mut Vec<Match>) {
    let came_first: Vec<_> = matches.iter().map(|entry| is_first_death(entry, matches)).collect();
    let mut came_first = came_first.into_iter();
    matches.retain(|entry| came_first.next() == Some(true) || entry.death().is_none());
    // A launcher's "exit code 1" adds nothing to a line that says why the rank ended, except
    // perhaps the host.
    let Some(clearest) = matches.iter().filter_map(Match::death).min() else { return };
    let is_placed = matches.iter().any(|it| it.death() == Some(clearest) && !it.hosts.is_empty());
    matches.retain_mut(|entry| {
        if entry.death() != Some(Death::Exit) || clearest == Death::Exit {
            return true;
        }
        entry.level = Level::Context;
        !is_placed && !entry.hosts.is_empty()
    });
    for entry in matches.iter_mut().filter(|entry| waits_for_a_peer(entry)) {
        entry.role = Role::Consequence;
        entry.cause = Cause::Undetermined;
        entry.proves = "This is what the peers of a rank report when it has ended.".into();
    }
}

fn waits_for_a_peer(entry: &Match) -> bool {
    entry.death().is_none() && entry.level == Level::Error && entry.may_follow_a_death()
}

fn is_first_death(entry: &Match, all: &[Match]) -> bool {
    let Some(death) = entry.death() else { return false };
    let earlier = || all.iter().filter(|other| order(other, entry).is_lt());
    let is_own_failure = |other: &Match| match other.level {
        _ if other.death().is_some() || other.role == Role::Consequence => false,
        Level::Error => !other.may_follow_a_death(),
        // A port that went down, or memory that could not be pinned, can end in a crash too.
        Level::Warning => {
            death != Death::OutOfMemory
                && other.role == Role::Ordinary
                && matches!(other.step, Step::Port | Step::Mr)
        }
        Level::Context => false,
    };
    if death != Death::Hardware && earlier().any(is_own_failure) {
        return false;
    }
    // A closed connection is seen at once, and often printed before the death that it shows.
    let mut timeouts = earlier().filter(|it| waits_for_a_peer(it) && it.role != Role::PeerEnded);
    let is_elsewhere = |other: &Match| {
        !entry.hosts.is_empty() && !other.hosts.is_empty() && entry.hosts.is_disjoint(&other.hosts)
    };
    let has_symptoms = all.iter().any(waits_for_a_peer);
    // No death takes a port down, so the timeouts after that have a cause of their own.
    let mut lost_ports = all.iter().filter(|it| it.is_port_event() && it.cause == Cause::Link);
    let first_symptom = all.iter().find(|it| waits_for_a_peer(it) && it.role != Role::PeerEnded);
    if first_symptom.is_some_and(|symptom| lost_ports.any(|port| order(port, symptom).is_lt())) {
        return false;
    }
    // Without the exception, a fault that the job survived would pass for the cause of its end.
    let would_mislead = all.iter().any(|it| it.level == Level::Warning && it.explains_no_error());
    match death {
        // These may be reported only when the step ends, and no failed transfer leads to them.
        Death::Hardware | Death::OutOfMemory => true,
        Death::Crash => timeouts.all(is_elsewhere),
        Death::Exception => (has_symptoms || would_mislead) && timeouts.all(is_elsewhere),
        Death::Kill => timeouts.next().is_none() && !earlier().any(|it| it.death().is_some()),
        Death::ListedKill => {
            let says_more = |other| other != Death::ListedKill && other != Death::Exit;
            timeouts.next().is_none() && !all.iter().filter_map(Match::death).any(says_more)
        }
        Death::Exit => has_symptoms && !earlier().any(waits_for_a_peer),
    }
}
