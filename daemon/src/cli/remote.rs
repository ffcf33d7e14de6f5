//! The options that say how ranks are started over ssh, and the hidden command of such a rank.

use std::time::Duration;

use super::paths::PathArgs;
use crate::config::Config;
use crate::error::Failure;
use crate::preflight::results::Library;
use crate::preflight::ssh::{self, Remote};

/// A command as a shell would split it.
#[derive(Clone, Debug)]
struct Words(Vec<String>);

fn words(text: &str) -> Result<Words, &'static str> {
    let words = shlex::split(text).filter(|words| !words.is_empty());
    words.map(Words).ok_or("expected a command, with its quotes closed")
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Starting ranks over ssh")]
pub struct SshArgs {
    /// The ssh command, such as "ssh -l root -p 2222". It must log in without a question
    #[arg(long, value_name = "COMMAND", default_value = "ssh", value_parser = words)]
    ssh: Words,
    /// How to start rdma-health on a host, such as "sudo /opt/bin/rdma-health"
    #[arg(long, value_name = "COMMAND", default_value = "rdma-health", value_parser = words)]
    remote_program: Words,
}

impl SshArgs {
    pub fn into_remote(self, rank_options: Vec<String>) -> Remote {
        Remote { ssh: self.ssh.0, program: self.remote_program.0, rank_options }
    }
}

#[derive(Debug, clap::Args)]
pub struct RankArgs {
    #[arg(long, value_parser = crate::units::duration::second_to_day)]
    timeout: Duration,
    #[arg(long, value_enum)]
    library: Option<Library>,
    #[command(flatten)]
    paths: PathArgs,
}

pub fn serve_rank(args: &RankArgs, config: Config) -> Result<(), Failure> {
    ssh::rank::serve(config, args.paths.roots()?, args.library, args.timeout)
}
