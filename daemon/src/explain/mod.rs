//! `rdma-health explain`: names the cause of a failed job from its log.
//!
//! `lines` streams the log, `recognise` finds the `known` messages in it, `reason` says what each
//! one proves, `scan` folds the repeats, and `conclude` weighs them against the cluster's reports.
//! `envelope`, `attachment`, `clean` and `rejoin` undo what was done to the log on its way here.
//! `clues` keeps the ends and times of failed connections, and `join` finds them in the reports.

mod advice;
mod attachment;
mod blame;
mod clean;
mod clues;
mod conclude;
mod ends;
mod envelope;
mod join;
mod known;
mod lines;
mod messages;
mod origin;
mod reason;
mod recognise;
mod rejoin;
mod render;
mod runtimes;
mod scan;
mod search;
mod stamp;
mod statuses;
mod timeline;
mod verdicts;

use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use jiff::tz::TimeZone;

pub use conclude::{Explanation, conclude};
pub use scan::scan;

use crate::cluster;
use crate::cluster::view::Caveats;
use crate::error::Failure;
use crate::text::file_signature;
use crate::text::stdout;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The job's log [default: standard input]
    file: Option<PathBuf>,
    /// Join these hosts' reports, to name the cause. Takes the targets of `cluster`
    #[arg(long, value_name = "TARGET", num_args = 1..)]
    cluster: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: cluster::Options,
}

#[derive(serde::Serialize)]
struct Printed<'a> {
    #[serde(flatten)]
    explanation: &'a Explanation,
    #[serde(flatten)]
    caveats: &'a Caveats,
    connections: &'a [join::Connection],
}

pub fn run(args: &Args) -> Result<ExitCode, Failure> {
    let path = args.file.as_deref().filter(|&path| path != Path::new("-"));
    let name = path.map_or_else(|| "standard input".into(), Path::to_string_lossy);
    let (log, doubt) = open(path).map_err(|error| Failure::Usage(format!("{name}: {error}")))?;
    let has_cluster = !args.cluster.is_empty();
    // Before the log, so that a wrong target is refused at once.
    cluster::check_targets(&args.cluster, &args.options)?;
    let mut clues = clues::Clues::default();
    let (scan, gap) = scan::scan_with_gap(log, has_cluster.then_some(&mut clues))
        .map_err(|error| Failure::Other(format!("{name}: {error}")))?;
    let has_failure = scan.matches.iter().any(|entry| entry.level == messages::Level::Error);
    match doubt.map(|doubt| format!("it is {doubt}")).or(gap) {
        Some(why) if scan.matches.is_empty() => {
            return Err(Failure::Usage(format!("{name}: {why}")));
        }
        Some(why) if !has_failure => eprintln!("rdma-health: not all was searched: {why}"),
        _ => {}
    }
    if scan.lines == 0 && args.file.is_none() && has_cluster {
        return Err(Failure::Usage(format!("{name} is empty: name a log, before --cluster")));
    }
    let zone = &TimeZone::system();
    let mut join = join::Join::new(clues.finish(), zone.clone());
    let mut runtimes = runtimes::LowRuntimes::default();
    let survey = has_cluster.then(|| {
        cluster::survey_visiting(&args.cluster, &args.options, &mut |report| {
            join.visit(report);
            runtimes.visit(report);
        })
    });
    let (summary, caveats) = survey.transpose()?.map(|it| (it.summary, it.caveats)).unzip();
    let (connections, caveats) = (&join.finish()[..], &caveats.unwrap_or_default());
    let reports = summary.map(|summary| conclude::Reports { summary, connections, runtimes, zone });
    let explanation = &conclude::conclude_with(scan, reports);
    if args.json {
        stdout::print_json(&Printed { explanation, caveats, connections })?;
    } else {
        stdout::print(&render::text(explanation, timeline::text(connections, zone), caveats))?;
    }
    Ok(explanation.status.exit_code().into())
}

/// For the fuzz target: the line and the time of each connection that `--cluster` would look up.
#[doc(hidden)]
pub fn connection_times(log: impl BufRead) -> std::io::Result<Vec<(u64, Option<i64>)>> {
    let mut clues = clues::Clues::default();
    scan::scan_with_gap(log, Some(&mut clues))?;
    let seconds = |time: stamp::Stamp| time.seconds(&TimeZone::UTC, 0);
    Ok(clues.finish().iter().map(|clue| (clue.line, clue.time.and_then(seconds))).collect())
}

/// Refuses what is certainly not text. Where it only seems so, also returns what it seems to be.
fn open(path: Option<&Path>) -> std::io::Result<(impl BufRead + use<>, Option<&'static str>)> {
    const SAMPLE_BYTES: u64 = 4096;
    let mut source: Box<dyn Read> = match path {
        Some(path) => Box::new(File::open(path)?),
        None if std::io::IsTerminal::is_terminal(&std::io::stdin()) => {
            return Err(std::io::Error::other("it is a terminal: name a log, before --cluster"));
        }
        None => Box::new(std::io::stdin()),
    };
    let mut start = Vec::new();
    source.by_ref().take(SAMPLE_BYTES).read_to_end(&mut start)?;
    if let Some(advice) = file_signature::of(&start) {
        return Err(std::io::Error::other(format!("it is {advice}")));
    }
    let doubt = file_signature::suspected(&start);
    Ok((BufReader::with_capacity(64 << 10, Cursor::new(start).chain(source)), doubt))
}

#[cfg(test)]
mod tests;
