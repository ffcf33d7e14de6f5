//! A rank that was started over ssh. It gets its commands on its standard input.

use std::io::{self, Write};
use std::time::Duration;

use rdma_health_probes::{Roots, signals};
use serde::Serialize;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::lines::{Greeting, encode};
use crate::config::Config;
use crate::error::Failure;
use crate::preflight::protocol::{Disconnect, Response, VERSION, heartbeat};
use crate::preflight::rank::{RankSetup, RankWork, run_commands};
use crate::preflight::results::Library;

/// The hidden command that calls [`serve`].
pub const COMMAND: &str = "ssh-rank";

fn print(message: &impl Serialize) -> io::Result<()> {
    io::stdout().write_all(encode(message)?.as_bytes())
}

/// Takes part in one run. It ends with the run, with the connection, or after `wait` of silence.
pub fn serve(
    config: Config,
    roots: Roots,
    library: Option<Library>,
    wait: Duration,
) -> Result<(), Failure> {
    signals::keep_exit_statuses();
    print(&Greeting { rdma_health_protocol: VERSION })?;
    let ((sender, mut responses), (is_open, closed)) = (mpsc::channel(1), oneshot::channel::<()>());
    std::thread::Builder::new().spawn(move || {
        let _is_open = is_open;
        let lines = io::stdin().lines().map_while(Result::ok);
        let mut messages = lines.filter_map(|line| serde_json::from_str::<Response>(&line).ok());
        let _ = messages.try_for_each(|response| sender.blocking_send(response));
    })?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let setup = RankSetup { library, switches: None, wait, is_private: true, has_command: false };
    let served = runtime.block_on(async {
        let mut work = RankWork::start(config, roots, setup)?;
        let interruptions = work.interruptions.clone();
        let send = async |request| {
            print(&request).map_err(|_| Disconnect::Ended)?;
            let response = timeout(wait, responses.recv()).await.map_err(|_| Disconnect::Silent)?;
            response.ok_or(Disconnect::Ended)
        };
        let commands = run_commands(heartbeat(wait), send, async |it| work.run(it).await);
        tokio::select! { _ = interruptions.unless_terminated(commands) => {}, _ = closed => {} }
        work.finish().await;
        Ok(())
    });
    runtime.shutdown_background();
    served
}
