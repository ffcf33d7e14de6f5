//! The fan-out: a bounded number of hosts in flight, each with a deadline.

use std::io::IsTerminal;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use rustix::process::{Resource, getrlimit};
use tokio::task::JoinSet;

use super::client::{self, Client};
use super::summary::Tally;
use super::target::{self, Target, Targets};
use crate::cluster::view::Survey;
use crate::error::Failure;
use crate::http::tls;
use crate::report::Report;
use crate::units::duration;

/// How hosts are reached.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Reaching the hosts")]
pub struct Options {
    /// How long one host may take
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = duration::positive)]
    timeout: Duration,
    /// How many hosts are asked at once
    #[arg(long, value_name = "N", default_value = "128")]
    parallel: NonZeroUsize,
    /// Reports older than this are named, and make the status unknown
    /// [default: those older than 1h are named, and change no status]
    #[arg(long, value_name = "DURATION", value_parser = duration::positive)]
    max_age: Option<Duration>,
    #[command(flatten)]
    tls: tls::Options,
    /// The user for basic authentication
    #[arg(long = "auth.user", value_name = "NAME", requires = "password_file")]
    user: Option<String>,
    /// The file whose first line is that user's password
    #[arg(long = "auth.password-file", value_name = "FILE", requires = "user")]
    password_file: Option<PathBuf>,
}

impl Options {
    pub(super) const fn uses_tls(&self) -> bool {
        self.tls.wanted()
    }

    fn client(&self, targets: &[Target]) -> Result<Client, String> {
        let credentials = self.user.as_deref().zip(self.password_file.as_deref());
        Ok(Client {
            tls: targets.iter().any(Target::uses_tls).then(|| self.tls.connector()).transpose()?,
            server_name: self.tls.server_name.clone(),
            authorization: credentials
                .map(|(user, file)| client::authorization(user, file))
                .transpose()?,
        })
    }

    /// Running out of descriptors here would make healthy hosts look unreachable.
    /// A host may need two: one to look its name up, and one to connect.
    fn in_flight(&self) -> usize {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        (descriptors.saturating_sub(16) / 2).clamp(1, self.parallel.get() as u64) as usize
    }
}

/// Refuses targets that a survey would refuse, and asks none.
pub fn check_targets(words: &[String], options: &Options) -> Result<(), Failure> {
    targets(words, options).map(drop)
}

pub fn targets(words: &[String], options: &Options) -> Result<Targets, Failure> {
    target::parse(words, options.uses_tls()).map_err(Failure::Usage)
}

/// `visit` sees each report once, in the order in which the hosts answer.
pub fn survey_visiting(
    words: &[String],
    options: &Options,
    visit: &mut dyn FnMut(&Report),
) -> Result<Survey, Failure> {
    survey_since(targets(words, options)?, options, None, visit)
}

/// With `since`, the survey has the hosts' events from then on.
pub fn survey_since(
    Targets { list: targets, passed_over }: Targets,
    options: &Options,
    since: Option<SystemTime>,
    visit: &mut dyn FnMut(&Report),
) -> Result<Survey, Failure> {
    let client = options.client(&targets).map_err(Failure::Usage)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let tally = runtime.block_on(read_all(&targets, Arc::new(client), options, since, visit));
    // A name lookup that outlived its deadline is not waited for.
    runtime.shutdown_background();
    let label = |index: usize| targets[index].label();
    let mut survey = tally?.finish(label, SystemTime::now(), options.max_age);
    survey.caveats.passed_over = passed_over.iter().map(|it| it.display().to_string()).collect();
    Ok(survey)
}

async fn read_all(
    targets: &[Target],
    client: Arc<Client>,
    options: &Options,
    since: Option<SystemTime>,
    visit: &mut dyn FnMut(&Report),
) -> std::io::Result<Tally> {
    let start = |(index, target): (usize, &Target)| {
        let (client, target, timeout) = (Arc::clone(&client), target.clone(), options.timeout);
        async move {
            let late = |_| Err(format!("no answer within {}", humantime::format_duration(timeout)));
            (index, tokio::time::timeout(timeout, client.read(&target)).await.unwrap_or_else(late))
        }
    };
    let mut waiting = targets.iter().enumerate().map(start);
    let mut running: JoinSet<_> = waiting.by_ref().take(options.in_flight()).collect();
    let mut tally = Tally::new(targets.len(), since);
    let mut progress = Progress::new(targets.len());
    while let Some(finished) = running.join_next().await {
        match finished? {
            (index, Ok(report)) => {
                visit(&report);
                tally.add(index, report);
            }
            (index, Err(reason)) => tally.add_unread(index, reason),
        }
        running.extend(waiting.next());
        progress.advance();
    }
    Ok(tally)
}

/// A bar on standard error, if that is a terminal. It leaves nothing behind.
struct Progress {
    done: usize,
    total: usize,
    /// `None` where nothing is drawn.
    drawn_at: Option<Instant>,
}

impl Progress {
    const WIDTH: usize = 40;
    const PAUSE: Duration = Duration::from_millis(100);

    fn new(total: usize) -> Self {
        let mut progress = Self { done: 0, total, drawn_at: None };
        if std::io::stderr().is_terminal() {
            progress.draw();
        }
        progress
    }

    fn advance(&mut self) {
        self.done += 1;
        // The last few are each drawn, for they may be all that a long wait is about.
        let nearly_done = self.total - self.done < 100;
        if self.drawn_at.is_some_and(|then| nearly_done || then.elapsed() >= Self::PAUSE) {
            self.draw();
        }
    }

    fn draw(&mut self) {
        let bar = "#".repeat(Self::WIDTH * self.done / self.total);
        eprint!("\r[{bar:<width$}] {}/{}", self.done, self.total, width = Self::WIDTH);
        self.drawn_at = Some(Instant::now());
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.drawn_at.is_some() {
            eprint!("\r\x1b[K");
        }
    }
}
