//! One rank from start to end, as rank 0 or as one of the others.

use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::door::{self, Door};
use super::drivers::Drivers;
use super::hub::Hub;
use super::lead::{Plan, lead};
use super::line::{Parting, Remote};
use super::meeting::Meeting;
use super::wire::{self, Answer, Ending, Hello, Order};
use super::{Args, member, output};
use crate::commands::cli::Failure;
use crate::model::preflight::Examination;
use crate::model::report::Status;

/// A rank that is told to stop stays this long, so that rank 0 does not take it for the one that
/// died. Open MPI kills it after a second.
const LINGER: Duration = Duration::from_millis(700);

/// A rank's own work.
struct Hands {
    examining: Option<JoinHandle<Examination>>,
    examination: Examination,
    drivers: Drivers,
}

impl Hands {
    async fn examination(&mut self) -> &Examination {
        if let Some(examining) = &mut self.examining {
            // One that panicked has been logged, and leaves this rank unknown.
            self.examination = examining.await.unwrap_or_default();
            self.examining = None;
        }
        &self.examination
    }

    async fn carry_out(&mut self, order: Order) -> Answer {
        match order {
            Order::Examine => Answer::Examined(self.examination().await.clone()),
            Order::Work(tasks) => {
                Answer::Done(self.drivers.work(&self.examination.ports, &tasks).await)
            }
        }
    }
}

pub async fn take_part(
    args: &Args,
    meeting: &Meeting,
    examining: JoinHandle<Examination>,
    drivers: Drivers,
) -> Result<Ending, Failure> {
    let mut stop = signal(SignalKind::terminate())?;
    let mut hands =
        Hands { examining: Some(examining), examination: Examination::default(), drivers };
    let ending = match meeting.rank {
        0 => as_rank_0(args, meeting, &mut hands, &mut stop).await,
        _ => as_another(args, meeting, &mut hands, &mut stop).await,
    };
    hands.drivers.end().await;
    // The command must not start after a signal that was meant to end it.
    let is_stopped = timeout(Duration::ZERO, stop.recv()).await.is_ok();
    ending.map(|ending| Ending { may_start: ending.may_start && !is_stopped, ..ending })
}

async fn as_rank_0(
    args: &Args,
    meeting: &Meeting,
    hands: &mut Hands,
    stop: &mut Signal,
) -> Result<Ending, Failure> {
    args.output.clear_bad_hosts();
    let hub = Arc::new(Hub::new(meeting.ranks, args.timeout));
    hub.admit(Hello { rank: 0, process: u64::from_ne_bytes(wire::random()?) });
    let nofile = getrlimit(Resource::Nofile);
    let door = Door::new(hub.clone(), meeting.key.clone(), nofile.current.unwrap_or(u64::MAX));
    if meeting.ranks > 1 {
        let listener = door::listen(meeting.listen_on, &meeting.ports).map_err(|error| {
            let ports: Vec<_> = meeting.ports.iter().map(u16::to_string).collect();
            Failure::Other(format!("rank 0 cannot listen on port {}: {error}", ports.join(", ")))
        })?;
        tokio::spawn(door.clone().serve(listener));
    }
    // Only now, since the examination is of the job's own limit. It is put back for the command.
    let use_all_descriptors = || {
        if setrlimit(Resource::Nofile, Rlimit { current: nofile.maximum, ..nofile }).is_ok() {
            door.widen(nofile.maximum.unwrap_or(u64::MAX));
        }
    };
    let direct = async {
        let expected_hosts = &meeting.expected_hosts;
        let plan = Plan { pairs: args.pairs, with_bandwidth: args.bandwidth, expected_hosts };
        let stopped = async { stop.recv().await.unwrap_or_default() };
        let (run, is_whole) = lead(&hub, plan, stopped, use_all_descriptors).await;
        let ending =
            Ending { status: run.status, may_start: is_whole && run.status != Status::Fail };
        // Before the others hear of it: a launcher may kill all ranks once one has exited.
        let (output, is_stdout_free) = (args.output.clone(), args.command.is_empty());
        let _ = tokio::task::spawn_blocking(move || output.write(&run, is_stdout_free)).await;
        let _ = timeout(if is_whole { args.timeout } else { LINGER }, hub.end(ending)).await;
        ending
    };
    let obey = async {
        let _ = member::obey(&*hub, async |order| hands.carry_out(order).await).await;
        std::future::pending().await
    };
    let ending = tokio::select! { ending = direct => ending, never = obey => never };
    setrlimit(Resource::Nofile, nofile).map_err(std::io::Error::from)?;
    Ok(ending)
}

async fn as_another(
    args: &Args,
    meeting: &Meeting,
    hands: &mut Hands,
    stop: &mut Signal,
) -> Result<Ending, Failure> {
    let process = u64::from_ne_bytes(wire::random()?);
    let ending = {
        let mut obey = std::pin::pin!(async {
            let line = Remote::find(meeting, process, args.timeout).await?;
            member::obey(line, async |order| hands.carry_out(order).await).await
        });
        tokio::select! {
            ending = &mut obey => ending,
            _ = stop.recv() => {
                let told = timeout(LINGER, obey).await.ok().and_then(Result::ok);
                return Ok(Ending { status: told.map_or(Status::Unknown, |it| it.status), may_start: false });
            }
        }
    };
    let time = humantime::format_duration(args.timeout);
    let lead = meeting.hosts.first().map_or(String::new(), |host| format!(" on {host}"));
    let why = match ending {
        Ok(ending) => return Ok(ending),
        Err(Parting::NotFound(why)) => format!("rank 0{lead} was not found within {time}: {why}"),
        Err(Parting::Ended) => format!("rank 0{lead} ended before the run did"),
        Err(Parting::Silent) => format!("rank 0{lead} gave no sign for {time}"),
        Err(Parting::Refused(why)) => format!("rank 0{lead} refused this rank: {why}"),
    };
    // Nobody else will say what this rank has found.
    let Examination { host, findings, .. } = hands.examination().await;
    let own = findings.iter().filter(|finding| finding.status() == Status::Fail).take(1);
    let own = own.map(|finding| format!("{}: {}", finding.code, finding.summary));
    for line in [format!("rank_missing: {why}")].into_iter().chain(own) {
        output::complain(&format!("rank {} on {host}: FAIL {line}", meeting.rank));
    }
    Ok(Ending { status: Status::Fail, may_start: false })
}
