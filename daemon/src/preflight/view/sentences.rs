//! The sentences about a run that the text and the page share. Each view escapes them itself.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use rdma_health_probes::verbs::traffic::RemoteAccess;

use super::figures::{Tally, count, grouped, host_or_rank};
use crate::preflight::results::{Link, LinkError, LinkResult, Pairs, Run, RunFinding, Step};
use crate::report::Status;
use crate::text::shell_word;
use crate::units::hostlist::{self, Hostlist};

/// How many items are named of a list that is too long to show.
const NAMED: usize = 8;
const LONGEST_LIST_BYTES: usize = 100;

/// The run's size, as in `200 ranks, 8 rails, 1,600 links in 2.1 s`.
pub fn size(run: &Run, tally: &Tally) -> String {
    let (ranks, rails) = (count(run.ranks.len(), "rank"), count(run.rails.len(), "rail"));
    format!("{ranks}, {rails}, {} in {:.1} s", count(tally.links(), "link"), run.seconds)
}

/// A suffix for the heading when the run's status `warn` would hide that something is unknown.
pub fn hidden_unknown(run: &Run) -> Option<&'static str> {
    let is_unknown = |found: &RunFinding| found.finding.status() == Status::Unknown;
    let has_unknown = run.findings.iter().any(is_unknown)
        || run.ranks.iter().any(|it| it.status == Status::Unknown);
    (run.status == Status::Warn && has_unknown).then_some(" AND UNKNOWN")
}

/// Counts the ranks by status, as in `198 ok, 2 fail`, unless all have the run's status.
pub fn rank_statuses(run: &Run) -> Option<String> {
    let with = |status| run.ranks.iter().filter(|rank| rank.status == status).count();
    let statuses = [Status::Ok, Status::Warn, Status::Fail, Status::Unknown];
    let counts = statuses.map(|status| (with(status), status.as_str()));
    run.ranks.iter().any(|rank| rank.status != run.status).then(|| list_counts(&counts))
}

fn list_counts(counts: &[(usize, &str)]) -> String {
    let counts = counts.iter().filter(|(number, _)| *number > 0);
    counts.map(|(number, what)| format!("{} {what}", grouped(*number))).join(", ")
}

/// Says what the tests of the links proved, and what they left open.
pub fn coverage(run: &Run, tally: &Tally) -> Vec<String> {
    let mut sentences = Vec::new();
    if tally.ok > 0 && tally.ok == tally.links() {
        sentences.push(proved(run, tally));
    } else if tally.links() > 0 {
        let counts = [(tally.ok, "passed"), (tally.fail, "failed"), (tally.unknown, "unknown")];
        sentences.push(format!("Links: {}.", list_counts(&counts)));
    }
    if tally.ok == tally.within_host && tally.fail == 0 {
        sentences.push("The fabric was not tested: no traffic went between two hosts.".into());
    }
    if run.crossings.passed > 0 {
        let counts = [(run.crossings.passed, "passed"), (run.crossings.failed, "failed")];
        sentences.push(format!("Links across rails: {}.", list_counts(&counts)));
    }
    sentences.extend(sockets(run));
    if tally.alone > 0 {
        sentences.push(alone(run, tally));
    }
    sentences.extend(floor(run, tally));
    sentences.extend(flows(run));
    if tally.lossy > 0 {
        sentences.push(format!("{} passed, but lost packets.", count(tally.lossy, "link")));
    }
    if tally.slow > 0 {
        sentences.push(format!("{} passed, but slowly.", count(tally.slow, "link")));
    }
    if tally.retried > 0 {
        let which = examples(run, |link| link.result == LinkResult::Ok && link.retried.is_some());
        let links = count(tally.retried, "link");
        sentences.push(format!("{links} passed only when tried again: {which}."));
    }
    let unknown =
        run.links.iter().filter(|it| it.result == LinkResult::Unknown && it.from != it.to);
    for (error, number) in unknown.counts_by(|link| link.error).into_iter().sorted() {
        let which = examples(run, |it| it.result == LinkResult::Unknown && it.error == error);
        let why = link_error(error);
        sentences.push(format!("{} unknown ({why}): {which}.", count(number, "link")));
    }
    sentences.extend(run.gpus.as_deref().and_then(super::gpus::sentence));
    sentences
}

/// Says how many flows the links that passed had, and how many of their packets were lost.
fn flows(run: &Run) -> Option<String> {
    let links = run.links.iter().filter(|it| it.result == LinkResult::Ok && it.from != it.to);
    let links = links.filter(|it| it.flows.tried > 0 && !run.ends_of(it)[0].sends_datagrams);
    let flows = match links.clone().map(|it| usize::from(it.flows.tried)).minmax().into_option()? {
        (least, most) if least == most => count(most, "flow"),
        (least, most) => format!("{least} to {most} flows"),
    };
    let sum =
        |of: fn(&Link) -> [u16; 2]| grouped(links.clone().flat_map(of).map(usize::from).sum());
    let (lost, sent) = (sum(|it| it.packets.lost), sum(|it| it.packets.sent));
    let uncounted = match links.clone().filter(|it| it.packets.sent.contains(&0)).count() {
        0 => String::new(),
        some => format!(" On {}, they could not be counted both ways.", count(some, "link")),
    };
    Some(format!("Links passed on {flows} each, and lost {lost} of {sent} packets.{uncounted}"))
}

fn proved(run: &Run, tally: &Tally) -> String {
    let who = match run.pairs {
        _ if tally.alone > 0 || run.status != Status::Ok => "Each link that was tried",
        Pairs::Ring if run.has_switches() => "Each link, inside the switches and between them,",
        Pairs::Ring => "Each port and its neighbours on the rail",
        Pairs::All => "All pairs of ports on each rail",
    };
    let by_datagram = run.ends.iter().filter(|end| end.sends_datagrams).count();
    let all_offer = |can_write, can_read| {
        run.ends.iter().all(|end| end.srd == Some(RemoteAccess { can_write, can_read }))
    };
    let memory = match by_datagram {
        0 => ", and wrote and read remote memory",
        _ if all_offer(true, true) => " over SRD, and wrote and read remote memory",
        _ if all_offer(false, true) => " over SRD, and read remote memory",
        _ if all_offer(false, false) => " over SRD",
        _ if by_datagram == run.ends.len() && run.ends.iter().all(|end| end.srd.is_none()) => {
            " as datagrams"
        }
        _ => " and, where its devices can, wrote and read remote memory",
    };
    let libraries: BTreeSet<_> = run.ends.iter().map(|end| end.port.library.to_string()).collect();
    format!(
        "{who} passed small and full-MTU messages{memory}, with every byte intact. Ports and GIDs were chosen as {} would choose them.",
        libraries.iter().join(" or ")
    )
}

/// Says on which interfaces the libraries' sockets connected, if they did on every rank.
fn sockets(run: &Run) -> Option<String> {
    let has_passed = run.sockets.iter().all(|it| it.reached && it.status == Status::Ok);
    let interfaces = short_list(run.sockets.iter().flat_map(|it| &it.interface));
    (has_passed && !run.sockets.is_empty())
        .then(|| format!("The job's TCP sockets connected between neighbours, on {interfaces}."))
}

/// Says that the floor was met. In a run that is ok, only shared uplinks excuse a link below it.
fn floor(run: &Run, tally: &Tally) -> Option<String> {
    let floor = run.min_gbps.filter(|_| run.status == Status::Ok && tally.ok > 0)?;
    let is_below = |link: &&Link| link.gbps.into_iter().chain(link.gbps_back).any(|it| it < floor);
    let except = match run.links.iter().filter(is_below).count() {
        0 => String::new(),
        shared => format!(", except for {} that shared uplinks with others", grouped(shared)),
    };
    Some(format!("Each measured link carried at least {floor} Gb/s both ways{except}."))
}

fn alone(run: &Run, tally: &Tally) -> String {
    let ports = run.links.iter().filter(|link| link.from == link.to).map(|it| run.ends_of(it)[0]);
    let hosts = short_list(ports.clone().map(|end| host_or_rank(run, end)));
    let devices = short_list(ports.map(|end| &end.port.device));
    let outcome = match tally.alone_ok {
        0 => "none passed a test with itself".into(),
        1 if tally.alone == 1 => "it passed a test with itself".into(),
        all if all == tally.alone => "each passed a test with itself".into(),
        some => format!("{} passed a test with itself", grouped(some)),
    };
    format!("{} had no partner ({devices} on {hosts}), and {outcome}.", count(tally.alone, "port"))
}

/// Names the first two links that are `wanted`, leaving out links from a port to itself.
fn examples(run: &Run, wanted: impl Fn(&Link) -> bool) -> String {
    let mut links = run.links.iter().filter(|link| link.from != link.to && wanted(link));
    let name = |link| {
        let [from, to] = run.ends_of(link);
        let rail = &run.rails[from.rail as usize];
        format!("{} to {} on {rail}", host_or_rank(run, from), host_or_rank(run, to))
    };
    let named = links.by_ref().take(2).map(name).join(", ");
    named + if links.next().is_some() { " and more" } else { "" }
}

pub const fn link_error(error: Option<LinkError>) -> &'static str {
    match error {
        Some(LinkError::NoAnswer) => "no answer",
        Some(LinkError::Refused) => "refused",
        Some(LinkError::WrongBytes) => "wrong bytes",
        Some(LinkError::DeadFlows) => "some flows are dead",
        Some(LinkError::ClassDropped) => "a traffic class is dropped",
        Some(LinkError::HostBusy) => "a host was too busy to judge its speed",
        Some(LinkError::AwayFromCard) => "an end was too far from its card to judge its speed",
        Some(LinkError::NotTested) => "an end could not take part",
        None => "no reason given",
    }
}

pub const fn step(step: Step) -> &'static str {
    match step {
        Step::Connect => "connecting",
        Step::Small => "a small message",
        Step::FullMtu => "a full-MTU message",
        Step::Write => "a remote write",
        Step::Read => "a remote read",
    }
}

/// Folds names into a hostlist. If that is longer than about a line, gives its start and a count.
pub fn short_list(names: impl IntoIterator<Item: Into<String>>) -> String {
    let names: BTreeSet<String> = names.into_iter().map(Into::into).collect();
    let whole = hostlist::fold(&names);
    if whole.len() <= LONGEST_LIST_BYTES || names.len() <= NAMED {
        return whole;
    }
    let start = hostlist::fold(names.iter().take(NAMED));
    format!("{start} and {} more", grouped(names.len() - NAMED))
}

/// A finding's switch, or else its hosts, or its ranks where those are not known.
pub fn place(found: &RunFinding) -> Option<String> {
    if let Some(switch) = &found.switch {
        return Some(format!("{}, rail {}", switch.name, switch.rail));
    }
    if !found.hosts.is_empty() {
        return Some(short_list(&found.hosts));
    }
    let ranks = &found.ranks;
    let mut runs = ranks.chunk_by(|a, b| a + 1 == *b);
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let named = runs.by_ref().take(NAMED).map(range).join(",");
    let more = match runs.map(<[u32]>::len).sum() {
        0 => String::new(),
        more => format!(" and {} more", grouped(more)),
    };
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    (!ranks.is_empty()).then(|| format!("{noun} {named}{more}"))
}

/// The scheduler's option that leaves the bad hosts out, as one word for a shell. There is none
/// where no host would be left, or where a name would be read as a list of other hosts.
pub fn exclude(run: &Run) -> Option<String> {
    let bad: BTreeSet<&str> = run.bad_hosts.iter().map(String::as_str).collect();
    let mut hosts = run.ranks.iter().filter_map(|rank| rank.host.as_deref());
    let is_one_name = |name: &&str| Hostlist::parse(name).is_ok_and(|it| it.iter().eq([*name]));
    (!bad.is_empty() && bad.iter().all(is_one_name) && hosts.any(|host| !bad.contains(host)))
        .then(|| format!("--exclude={}", shell_word(&hostlist::fold(&bad))))
}

/// Picks at most `most` findings, in their order, and a sentence that counts the rest. It takes one
/// of each code in turn, so that many findings with one code do not hide another code.
pub fn choose<'a>(
    findings: &[&'a RunFinding],
    most: usize,
) -> (Vec<&'a RunFinding>, Option<String>) {
    let mut seen = BTreeMap::new();
    let mut turns = Vec::new();
    for (at, found) in findings.iter().enumerate() {
        let earlier = seen.entry((&found.finding.code, found.finding.grade())).or_insert(0);
        turns.push((*earlier, at));
        *earlier += 1;
    }
    let mut order: Vec<usize> = turns.into_iter().sorted().map(|(_, at)| at).collect();
    let rest = order.split_off(most.min(order.len()));
    order.sort_unstable();
    let codes = rest.iter().counts_by(|&at| &findings[at].finding.code);
    let named =
        codes.iter().sorted().take(NAMED).map(|(code, n)| format!("{} {code}", grouped(*n)));
    let kinds = named.chain((codes.len() > NAMED).then(|| "others".into())).join(", ");
    let rest = (!rest.is_empty()).then(|| format!("Not shown: {kinds}. --json has every finding."));
    (order.into_iter().map(|at| findings[at]).collect(), rest)
}
