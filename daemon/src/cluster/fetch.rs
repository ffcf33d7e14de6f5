//! Asks the hosts for their reports: a bounded number at once, each with a deadline.

use std::io::IsTerminal;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use rustix::process::{Resource, getrlimit};
use tokio::task::JoinSet;

use super::Survey;
use super::builder::SurveyBuilder;
use super::client::Client;
use super::target::{Target, Targets};
use crate::error::Failure;
use crate::http::tls;
use crate::report::Report;

pub struct Options {
    /// How long one host may take to answer.
    pub timeout: Duration,
    pub parallel: NonZeroUsize,
    pub max_age: Option<Duration>,
    /// If set, the survey lists the hosts' events from this time on.
    pub since: Option<SystemTime>,
    pub tls: tls::Options,
    /// The user and the password file for basic authentication.
    pub credentials: Option<(String, PathBuf)>,
}

/// Reads and compares the targets' reports. `visit` sees each report once, as it arrives.
pub fn survey(
    Targets { list: targets, passed_over }: Targets,
    options: &Options,
    visit: &mut dyn FnMut(&Report),
) -> Result<Survey, Failure> {
    let mut builder = SurveyBuilder::new(targets.len(), options.since);
    fetch(&targets, options, &mut |index, answer| match answer {
        Ok(report) => {
            visit(&report);
            builder.add(index, report);
        }
        Err(reason) => builder.add_unread(index, reason),
    })?;
    let label = |index: usize| targets[index].label();
    let mut survey = builder.finish(label, SystemTime::now(), options.max_age);
    survey.gaps.passed_over = passed_over.iter().map(|file| file.display().to_string()).collect();
    Ok(survey)
}

/// Hands each target's index to `take`, with its report or the reason why there is none.
pub fn fetch(
    targets: &[Target],
    options: &Options,
    take: &mut dyn FnMut(usize, Result<Report, String>),
) -> Result<(), Failure> {
    let client = Arc::new(Client::new(options, targets).map_err(Failure::Usage)?);
    let read = |(index, target): (usize, &Target)| {
        let (client, target, timeout) = (Arc::clone(&client), target.clone(), options.timeout);
        async move {
            let late = |_| Err(format!("no answer within {}", humantime::format_duration(timeout)));
            (index, tokio::time::timeout(timeout, client.read(&target)).await.unwrap_or_else(late))
        }
    };
    // Running out of descriptors would make healthy hosts look unreachable. A host may need two:
    // for its name lookup, and to connect.
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let at_once = (descriptors.saturating_sub(16) / 2).clamp(1, options.parallel.get() as u64);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let finished = runtime.block_on(async {
        let mut waiting = targets.iter().enumerate().map(read);
        let mut running: JoinSet<_> = waiting.by_ref().take(at_once as usize).collect();
        let mut progress = ProgressBar::new(targets.len());
        while let Some(answer) = running.join_next().await {
            let (index, answer) = answer?;
            take(index, answer);
            running.extend(waiting.next());
            progress.iter_mut().for_each(ProgressBar::advance);
        }
        std::io::Result::Ok(())
    });
    // Dropping the runtime would wait for name lookups that have outlived their deadline.
    runtime.shutdown_background();
    Ok(finished?)
}

/// A progress bar on standard error, which is erased when it is dropped.
struct ProgressBar {
    done: usize,
    total: usize,
    drawn_at: Instant,
}

impl ProgressBar {
    const WIDTH: usize = 40;
    const REDRAW_AFTER: Duration = Duration::from_millis(100);

    /// Returns `None` if standard error is not a terminal.
    fn new(total: usize) -> Option<Self> {
        let new = || Self { done: 0, total, drawn_at: Instant::now() };
        std::io::stderr().is_terminal().then(new).inspect(Self::draw)
    }

    fn advance(&mut self) {
        self.done += 1;
        // Each of the last answers is drawn, so the bar is exact while it waits for slow hosts.
        if self.total - self.done < 100 || self.drawn_at.elapsed() >= Self::REDRAW_AFTER {
            self.draw();
            self.drawn_at = Instant::now();
        }
    }

    fn draw(&self) {
        let bar = "#".repeat(Self::WIDTH * self.done / self.total);
        eprint!("\r[{bar:<width$}] {}/{}", self.done, self.total, width = Self::WIDTH);
    }
}

impl Drop for ProgressBar {
    fn drop(&mut self) {
        eprint!("\r\x1b[K");
    }
}
