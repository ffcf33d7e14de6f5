//! One rank from start to end, as rank 0 or as one of the others.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use rdma_health_probes::signals;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::client::{Parting, Remote};
use super::coordinator::Hub;
use super::interruption::Interruptions;
use super::lead::{Plan, ends_before, lead, roll_call};
use super::listener::{self, Door};
use super::port_workers::Drivers;
use super::rendezvous::Meeting;
use super::run_key::RunKey;
use super::wire::{self, Answer, Ending, Hello, Order};
use super::{Args, member, output};
use crate::error::Failure;
use crate::preflight::results::Examination;
use crate::report::Status;

/// A rank that is told to stop stays this long, so that rank 0 does not take it for the one that
/// died. Open MPI kills it after a second.
const LINGER: Duration = Duration::from_millis(700);
/// How long rank 0 goes on writing its result after it was told to stop.
const TIME_TO_WRITE: Duration = Duration::from_secs(3);

/// A rank's own work.
struct Hands {
    examining: Option<JoinHandle<Examination>>,
    examination: Examination,
    drivers: Drivers,
    interruptions: Interruptions,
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
            Order::Prepare => {
                self.drivers.end().await;
                Answer::Prepared(!self.interruptions.is_terminated().await)
            }
        }
    }
}

pub async fn take_part(
    args: &Args,
    meeting: &Meeting,
    key: RunKey,
    examining: JoinHandle<Examination>,
    drivers: Drivers,
) -> Result<Ending, Failure> {
    let interruptions = Interruptions::watch()?;
    let (examining, examination) = (Some(examining), Examination::default());
    let mut hands = Hands { examining, examination, drivers, interruptions: interruptions.clone() };
    let ending = match meeting.rank {
        0 => as_rank_0(args, meeting, key, &mut hands).await,
        _ => as_another(args, meeting, key, &mut hands).await,
    };
    hands.drivers.end().await;
    // The command must not start after a signal that was meant to end it.
    signals::restore_sigterm();
    let is_terminated = interruptions.is_terminated().await;
    ending.map(|ending| Ending { may_start: ending.may_start && !is_terminated, ..ending })
}

/// Gives the port, or why the other ranks cannot come. A port that another program holds is an
/// error, since the others find that program there and start nothing.
fn open(door: &Arc<Door>, meeting: &Meeting) -> Result<Result<u16, String>, Failure> {
    if let Some(why) = &meeting.obstacle {
        return Ok(Err(why.clone()));
    }
    if meeting.ranks == 1 {
        return Ok(Ok(0));
    }
    let listener = match listener::listen(meeting.listen_on, &meeting.ports, false) {
        Ok(listener) => listener,
        Err(error) => {
            let ports: Vec<_> = meeting.ports.iter().map(u16::to_string).collect();
            let why = format!("rank 0 cannot listen on port {}: {error}", ports.join(", "));
            let is_taken = error.kind() == ErrorKind::AddrInUse;
            return if is_taken { Err(Failure::Other(why)) } else { Ok(Err(why)) };
        }
    };
    let port = listener.local_addr()?.port();
    tokio::spawn(door.clone().serve(listener));
    if let Some(port) = meeting.call_back_port {
        tokio::spawn(door.clone().call_back(meeting.expected_hosts.clone(), port));
    }
    Ok(Ok(port))
}

async fn as_rank_0(
    args: &Args,
    meeting: &Meeting,
    key: RunKey,
    hands: &mut Hands,
) -> Result<Ending, Failure> {
    let hub = Arc::new(Hub::new(meeting.ranks, meeting.patience));
    hub.admit(Hello { rank: 0, process: u64::from_ne_bytes(wire::random()?) }, Default::default());
    let nofile = getrlimit(Resource::Nofile);
    let door = Door::new(hub.clone(), key, nofile.current.unwrap_or(u64::MAX));
    let plan = Plan {
        pairs: args.pairs,
        with_bandwidth: args.bandwidth,
        expected_hosts: &meeting.expected_hosts,
        port: open(&door, meeting)?,
    };
    let interruptions = hands.interruptions.clone();
    let carry_out = async |order| {
        let answer = hands.carry_out(order).await;
        // Only now, since the examination is of the job's own limit. It is put back for the command.
        if matches!(answer, Answer::Examined(_))
            && setrlimit(Resource::Nofile, Rlimit { current: nofile.maximum, ..nofile }).is_ok()
        {
            door.widen(nofile.maximum.unwrap_or(u64::MAX));
        }
        answer
    };
    let obey = async {
        let _ = member::obey(&*hub, carry_out).await;
        std::future::pending().await
    };
    let ending = tokio::select! { ending = direct(args, &hub, plan, &interruptions) => ending, never = obey => never };
    setrlimit(Resource::Nofile, nofile).map_err(std::io::Error::from)?;
    Ok(ending)
}

/// Runs the test, writes its result, and decides for all ranks whether the command starts.
async fn direct(args: &Args, hub: &Hub, plan: Plan<'_>, interruptions: &Interruptions) -> Ending {
    let has_command = !args.command.is_empty();
    let (run, mut may_start) = lead(hub, plan, interruptions).await;
    let mut status = run.status;
    let out_of_time = async {
        interruptions.terminated().await;
        sleep(TIME_TO_WRITE).await;
    };
    // Before the others hear of it: a launcher may kill all ranks once one has exited.
    let is_written = tokio::select! {
        is_written = args.output.write(run, !has_command, hub.patience) => is_written,
        () = out_of_time => false,
    };
    if !is_written && !has_command {
        status = status.worst(Status::Unknown);
    }
    // Last of all, since writing may have taken long.
    if may_start && has_command {
        let mut unready = Some((0, "was told to stop"));
        ends_before(async { unready = roll_call(hub).await }, interruptions.terminated()).await;
        if let Some((rank, why)) = unready {
            output::complain(&format!("no rank starts the command, since rank {rank} {why}"));
            may_start = false;
        }
    }
    let ending = Ending { status, may_start };
    let lingered = async {
        interruptions.terminated().await;
        sleep(LINGER).await;
    };
    let _ = timeout(hub.patience, ends_before(hub.end(ending), lingered)).await;
    ending
}

async fn as_another(
    args: &Args,
    meeting: &Meeting,
    key: RunKey,
    hands: &mut Hands,
) -> Result<Ending, Failure> {
    let (process, interruptions) =
        (u64::from_ne_bytes(wire::random()?), hands.interruptions.clone());
    let ending = {
        let mut obey = std::pin::pin!(async {
            let line = Remote::find(meeting, key, process).await?;
            member::obey(line, async |order| hands.carry_out(order).await).await
        });
        tokio::select! {
            ending = &mut obey => ending,
            () = interruptions.terminated() => {
                let told = timeout(LINGER, obey).await.ok().and_then(Result::ok);
                return Ok(Ending { status: told.map_or(Status::Unknown, |it| it.status), may_start: false });
            }
        }
    };
    let parting = match ending {
        Ok(ending) => return Ok(ending),
        Err(parting) => parting,
    };
    // A rank that slept through the wait cannot tell that the others did not get through.
    let may_start = matches!(parting, Parting::Unreachable(_) | Parting::NoRendezvous(_))
        && !interruptions.was_suspended(meeting.patience);
    let never_met = matches!(parting, Parting::Unreachable(_) | Parting::NotFound(_));
    let time = humantime::format_duration(meeting.patience);
    let lead = meeting.hosts.first().map_or(String::new(), |host| format!(" on {host}"));
    let why = match parting {
        Parting::NoRendezvous(why) => why,
        Parting::Unreachable(why) => format!("rank 0{lead} was not reached within {time}: {why}"),
        Parting::NotFound(why) => format!("rank 0{lead} was not found within {time}: {why}"),
        Parting::Ended => format!("rank 0{lead} ended before the run did"),
        Parting::Silent => format!("rank 0{lead} gave no sign for {time}"),
        Parting::Refused(why) => format!("rank 0{lead} refused this rank: {why}"),
    };
    // Nobody else will say what this rank has found.
    let Examination { host, findings, .. } = hands.examination().await;
    if never_met {
        args.output.clear_bad_hosts(Some(host));
    }
    let own = findings.iter().find(|finding| finding.status() == Status::Fail);
    let grade = if may_start { "UNKNOWN rendezvous_unreachable" } else { "FAIL rank_missing" };
    let own_line = own.map(|finding| format!("FAIL {}: {}", finding.code, finding.summary));
    for line in [format!("{grade}: {why}")].into_iter().chain(own_line) {
        output::complain(&format!("rank {} on {host}: {line}", meeting.rank));
    }
    let status = if may_start && own.is_none() { Status::Unknown } else { Status::Fail };
    Ok(Ending { status, may_start })
}
