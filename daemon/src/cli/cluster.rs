//! `rdma-health cluster`: compares the reports of many hosts.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use rustls::pki_types::ServerName;

use crate::cluster::{self, target, view};
use crate::error::Failure;
use crate::http::{DEFAULT_PORT, tls};
use crate::kubernetes;
use crate::text::stdout;
use crate::units::duration;
use crate::units::time::{SINCE_HELP, parse_since};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A hostlist (head,n[004-008], with an optional :port), a URL, a saved report or a
    /// directory of reports. If a file or directory has the name of a host, the file is read:
    /// write NAME:10791 for the host
    #[arg(required_unless_present = "selector", value_name = "TARGET")]
    targets: Vec<String>,
    /// Also ask the nodes of a Kubernetes cluster, or those that a label selector matches. They
    /// are listed with the service account in a pod, and with kubectl elsewhere
    #[arg(
        long = "kubernetes-nodes", value_name = "SELECTOR", num_args = 0..=1,
        require_equals = true, default_missing_value = ""
    )]
    selector: Option<String>,
    /// The port on which the Kubernetes nodes answer
    #[arg(
        long = "kubernetes-port", value_name = "PORT", requires = "selector",
        default_value_t = DEFAULT_PORT, value_parser = clap::value_parser!(u16).range(1..)
    )]
    port: u16,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[arg(
        long, value_name = "TIME", value_parser = parse_since, allow_hyphen_values = true,
        help = format!("Also list what has changed on the hosts since this time. {SINCE_HELP}")
    )]
    since: Option<SystemTime>,
    #[command(flatten)]
    fetch: FetchArgs,
}

/// The options that `cluster` shares with `explain --cluster`.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Reaching the hosts")]
pub struct FetchArgs {
    /// How long one host may take to answer
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = duration::positive)]
    timeout: Duration,
    /// How many hosts are asked at once
    #[arg(long, value_name = "N", default_value = "128")]
    parallel: NonZeroUsize,
    /// List the reports that are older than this, and turn a status of ok into unknown if there
    /// are any [default: list reports older than 1h, and keep the status]
    #[arg(long, value_name = "DURATION", value_parser = duration::positive)]
    max_age: Option<Duration>,
    #[command(flatten)]
    tls: TlsArgs,
    /// The user for basic authentication
    #[arg(long = "auth.user", value_name = "NAME", requires = "password_file")]
    user: Option<String>,
    /// The file whose first line is that user's password
    #[arg(long = "auth.password-file", value_name = "FILE", requires = "user")]
    password_file: Option<PathBuf>,
}

#[derive(Debug, clap::Args)]
struct TlsArgs {
    /// Use HTTPS for the hosts of a hostlist; any other --tls option implies it
    #[arg(long = "tls")]
    enabled: bool,
    /// The certificates to trust, in PEM [default: the system's]
    #[arg(long = "tls.ca-file", value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// A client certificate, in PEM
    #[arg(long = "tls.cert-file", value_name = "FILE", requires = "key_file")]
    cert_file: Option<PathBuf>,
    /// The client certificate's key, in PEM
    #[arg(long = "tls.key-file", value_name = "FILE", requires = "cert_file")]
    key_file: Option<PathBuf>,
    /// The name in the hosts' certificates, if they all have the same [default: each host's own]
    #[arg(long = "tls.server-name", value_name = "NAME", value_parser = tls::server_name)]
    server_name: Option<ServerName<'static>>,
}

impl FetchArgs {
    pub fn into_options(self, since: Option<SystemTime>) -> cluster::Options {
        let Self { timeout, parallel, max_age, tls, user, password_file } = self;
        let TlsArgs { enabled, ca_file, cert_file, key_file, server_name } = tls;
        let tls = tls::Options { enabled, ca_file, identity: cert_file.zip(key_file), server_name };
        let credentials = user.zip(password_file);
        cluster::Options { timeout, parallel, max_age, since, tls, credentials }
    }
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let options = args.fetch.into_options(args.since);
    let mut targets = target::parse(&args.targets, options.tls.wanted()).map_err(Failure::Usage)?;
    if let Some(selector) = &args.selector {
        let nodes = kubernetes::addresses(selector).map_err(Failure::Other)?;
        if nodes.is_empty() {
            return Err(Failure::Other(format!("no node of the cluster matches {selector:?}")));
        }
        targets.add_named(nodes, args.port, options.tls.wanted());
    }
    let survey = cluster::survey(targets, &options, &mut |_| {})?;
    stdout::print_either(args.json, &survey, view::text::text)?;
    Ok(survey.status.exit_code().into())
}
