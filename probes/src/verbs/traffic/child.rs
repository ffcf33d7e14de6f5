//! The child that drives one port. It keeps the job's user, limits and capabilities.

use std::io::Write;
use std::time::Duration;

use rustix::process::{Signal, set_parent_process_death_signal};

use super::port::Port;
use super::{Outcome, Task, speed};

/// Runs tasks until the input ends or the parent dies. The kernel then frees all verbs objects.
pub fn perform(setup: &str) {
    let _ = set_parent_process_death_signal(Some(Signal::KILL));
    let mut port = serde_json::from_str(setup).map_err(|it| it.to_string()).and_then(Port::new);
    for line in std::io::stdin().lines().map_while(Result::ok) {
        let task = serde_json::from_str(&line).map_err(|error| error.to_string());
        let port = port.as_mut().map_err(|why| why.clone());
        let outcome = port.and_then(|port| run_task(port, task?)).unwrap_or_else(Outcome::Broken);
        // The leading newline ends any unfinished line that a provider has printed.
        let line = serde_json::to_string(&outcome).unwrap_or_default();
        if writeln!(std::io::stdout(), "\n{line}").is_err() {
            return;
        }
    }
}

fn run_task(port: &mut Port, task: Task) -> Result<Outcome, String> {
    Ok(match task {
        Task::Describe => Outcome::Described(port.address),
        Task::Open { links, with_counters } => Outcome::Opened(port.open(&links, with_counters)?),
        Task::Connect { peers } => Outcome::Connected(port.connect(&peers)),
        Task::Exchange { flows, patience_ms } => {
            Outcome::Exchanged(port.exchange(&flows, Duration::from_millis(patience_ms.into()))?)
        }
        Task::Burst { chosen } => Outcome::BurstSent(port.send_bursts(&chosen)?),
        Task::Inspect => Outcome::Inspected(port.inspect()?, port.counter_rises()),
        Task::RegisterBulk => port.register_bulk(),
        Task::Measure { link, flows, peer } => port.measure(link, flows, peer)?,
        Task::Gauge => Outcome::CpuShare(speed::cpu_share()),
    })
}
