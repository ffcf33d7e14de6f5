//! `rdma-health explain`: names the cause of a failed job from its log.
//!
//! `lines` streams the log, `recognise` finds the `messages` in it, `reason` says what each one
//! proves, `scan` folds the repeats, and `conclude` weighs them against the cluster's reports.

mod conclude;
mod lines;
mod messages;
mod reason;
mod recognise;
mod render;
mod scan;

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

pub use conclude::{Conclusion, Explanation, conclude};
pub use scan::{Match, Scan, scan};

use crate::commands::cli::{self, Failure};
use crate::commands::cluster;
use crate::present::cluster::Caveats;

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
}

pub fn run(args: &Args) -> Result<ExitCode, Failure> {
    let path = args.file.as_deref().filter(|&path| path != Path::new("-"));
    let name = path.map_or_else(|| "standard input".into(), Path::to_string_lossy);
    let log = open(path).map_err(|error| Failure::Usage(format!("{name}: {error}")))?;
    // Before the log, so that a wrong target is refused at once.
    let survey = (!args.cluster.is_empty())
        .then(|| cluster::survey_with_caveats(&args.cluster, &args.options));
    let (summary, caveats) = survey.transpose()?.map(|it| (it.summary, it.caveats)).unzip();
    let caveats = caveats.unwrap_or_default();
    let scan = scan(log).map_err(|error| Failure::Other(format!("{name}: {error}")))?;
    if scan.lines == 0 && args.file.is_none() && summary.is_some() {
        return Err(Failure::Usage(format!("{name} is empty: name a log, before --cluster")));
    }
    let explanation = conclude(scan, summary);
    if args.json {
        cli::print_json(&Printed { explanation: &explanation, caveats: &caveats })?;
    } else {
        cli::print(&render::text(&explanation, &caveats))?;
    }
    Ok(explanation.status.exit_code().into())
}

/// Refuses what would otherwise be read to its end and pronounced clean.
fn open(path: Option<&Path>) -> std::io::Result<impl BufRead + use<>> {
    const NOT_TEXT: [(&[u8], &str); 6] = [
        (b"\x1f\x8b", "compressed: pipe it through zcat"),
        (b"\x28\xb5\x2f\xfd", "compressed: pipe it through zstdcat"),
        (b"\xfd7zXZ", "compressed: pipe it through xzcat"),
        (b"BZh91AY", "compressed: pipe it through bzcat"),
        (b"\xff\xfe", "UTF-16: pipe it through iconv -f UTF-16 -t UTF-8"),
        (b"\xfe\xff", "UTF-16: pipe it through iconv -f UTF-16 -t UTF-8"),
    ];
    let source: Box<dyn Read> = match path {
        Some(path) => Box::new(File::open(path)?),
        None if std::io::IsTerminal::is_terminal(&std::io::stdin()) => {
            return Err(std::io::Error::other("it is a terminal: name a log, before --cluster"));
        }
        None => Box::new(std::io::stdin()),
    };
    let mut log = BufReader::with_capacity(64 << 10, source);
    let start = log.fill_buf()?;
    match NOT_TEXT.iter().find(|(magic, _)| start.starts_with(magic)) {
        Some((_, advice)) => Err(std::io::Error::other(format!("it is {advice}"))),
        None => Ok(log),
    }
}

#[cfg(test)]
mod tests;
