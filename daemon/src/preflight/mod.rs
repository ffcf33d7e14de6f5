//! `preflight`: each rank examines itself as the job, and rank 0 has the ranks pass traffic.
//!
//! A rank finds the others through [`rendezvous`], and talks to rank 0 in the [`protocol`]. Every
//! [`rank`] runs rank 0's commands: it has to [`examine`] itself, and then to drive its ports. Rank
//! 0 is also the [`leader`]. It asks the [`campaign`] which links to test and whom to blame, and
//! writes the [`results`] through a [`view`]. Each host's daemon is told its [`outcome`]. Without a
//! launcher, the ranks can be started over [`ssh`].

pub(crate) mod campaign;
mod card;
pub mod examine;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod leader;
mod link_flows;
pub(crate) mod outcome;
pub mod output;
mod protocol;
mod rank;
pub mod rendezvous;
pub mod results;
mod slurm_requeue;
mod sockets;
pub mod ssh;
pub mod switches;
pub mod view;

use rdma_health_probes::{Roots, signals};

pub use self::campaign::Scope;
use self::protocol::{Decision, RunKey};
use self::rank::{RankSetup, RankWork};
use self::results::Library;
use crate::config::Config;
use crate::error::Failure;

#[derive(Default)]
pub struct Options {
    pub scope: Scope,
    pub gpu: bool,
    pub library: Option<Library>,
    /// This rank's switches, if they were given.
    pub switches: Option<switches::SwitchNames>,
    pub outputs: output::Outputs,
    pub overrides: rendezvous::Overrides,
    /// Whether the caller will go on to start the job's command, if the decision allows.
    pub has_command: bool,
    /// If the job is to be requeued after a failure, the most times that it is started.
    pub requeue: Option<u32>,
}

/// Takes part in a run as one rank. `load` may fail, so it is called only after rank 0 has emptied
/// the list of bad hosts that an earlier run left.
pub fn run(
    options: &Options,
    load: impl FnOnce() -> Result<(Config, Roots), Failure>,
) -> Result<Decision, Failure> {
    signals::keep_exit_statuses();
    // Only rank 0 empties the list. A late rank would erase what rank 0 has written by then.
    let on_rank_0 = || options.outputs.clear_host_lists(None);
    let rendezvous = rendezvous::find(&options.overrides, on_rank_0).map_err(Failure::Usage)?;
    if let Some(why) = rendezvous.error.clone().filter(|_| !options.has_command) {
        return Err(Failure::Usage(why));
    }
    let (config, roots) = load()?;
    let key = match rendezvous.has_munge {
        true => RunKey::with_munge(&rendezvous.key, rendezvous.timeout / 4),
        false => RunKey::plain(&rendezvous.key),
    };
    let setup = RankSetup {
        library: options.library,
        switches: options.switches.clone(),
        wait: rendezvous.timeout,
        is_private: rendezvous.is_key_secret || key.has_munge(),
        has_command: options.has_command,
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let decision = runtime.block_on(async {
        let mut work = RankWork::start(config, roots, setup)?;
        let decision = match rendezvous.rank {
            0 => leader::run(options, &rendezvous, key, &mut work).await,
            _ => rank::follow(options, &rendezvous, key, &mut work).await,
        };
        let is_terminated = work.finish().await;
        decision.map(|it| Decision { may_start: it.may_start && !is_terminated, ..it })
    });
    // Dropping the runtime would wait for its threads, and a name lookup may still hang in one.
    runtime.shutdown_background();
    decision
}
