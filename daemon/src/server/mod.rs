//! The daemon. One thread runs the cycles, and another answers requests from the last report.

mod announcements;
mod bind;
mod connection;
mod inbox;
mod limiter;
pub mod metrics;
mod notices;
pub mod page;
mod pool;
mod query;
mod reload;
mod reply;
mod routes;
mod snapshot;
mod watchdog;
mod web;
mod worker;

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use rdma_health_probes::Roots;
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};

use crate::error::Failure;
use crate::node::cycle::Collector;
use crate::node::reader::Heartbeat;
use crate::node::rules::Question;
pub use bind::ListenAddress;
use connection::Server;
pub use reload::LoadConfig;
use reload::Reloader;
use web::WebAuth;
pub use web::WebConfig;
use worker::{CycleRequest, Worker};

pub struct Options {
    pub addresses: Vec<ListenAddress>,
    pub socket: Option<PathBuf>,
    /// A user besides root who may ask for a new cycle on the socket.
    pub fresh_uid: Option<u32>,
    pub web_config: Option<PathBuf>,
    pub roots: Roots,
}

/// `load` reads the configuration: at the start, and again on each SIGHUP.
pub fn run(options: Options, load: Arc<LoadConfig>) -> Result<(), Failure> {
    rdma_health_probes::process::use_one_heap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(serve(options, load));
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    // Do not wait for blocking tasks: a user lookup or a file read may never return.
    runtime.shutdown_background();
    outcome
}

async fn serve(options: Options, load: Arc<LoadConfig>) -> Result<(), Failure> {
    // Handle SIGHUP first, so that one during a slow start is queued and does not kill us.
    let hangup = signal(SignalKind::hangup())?;
    let config = Arc::new(load().map_err(Failure::Usage)?);
    let auth = WebAuth::new(options.web_config).map_err(Failure::Usage)?;
    // These handlers come after the files are read, so that SIGTERM and SIGINT still kill a start
    // that hangs on a file.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let cannot_listen = |place: &dyn std::fmt::Display, error| {
        Failure::Other(format!("cannot listen on {place}: {error}"))
    };
    let tcp = options.addresses.iter().map(|at| bind::tcp(at).map_err(|e| cannot_listen(at, e)));
    let tcp = tcp.collect::<Result<Vec<_>, _>>()?;
    let (socket, _socket_file) = match &options.socket {
        Some(path) => Some(bind::unix(path).await.map_err(|e| cannot_listen(&path.display(), e))?),
        None => None,
    }
    .unzip();
    let scheme = if auth.uses_tls() { "https" } else { "http" };
    for listener in &tcp {
        log::info!("listening on {scheme}://{}", listener.local_addr()?);
    }
    if let Some(path) = &options.socket {
        log::info!("listening on {}", path.display());
    }

    let listener = options.roots.sysfs_is_live().then(announcements::Listener::open);
    let (watch, watched) = tokio::sync::watch::channel(Default::default());
    let heartbeat = Heartbeat::default();
    let mut collector = Collector::new(config.clone(), options.roots, Some(heartbeat.clone()));
    let user_cache = Arc::new(Mutex::new(collector.user_cache()));
    let parser = query::QueryParser::new(user_cache.clone(), options.fresh_uid);
    let (worker, died) = Worker::start(config, heartbeat, move |request| {
        if let Some(config) = request.reloaded {
            collector.reconfigure(config);
            *user_cache.lock() = collector.user_cache();
        }
        let CycleRequest { fresh, announced, deliveries, .. } = request;
        let (observation, happenings) =
            collector.cycle(fresh, announced, &Question::default(), deliveries);
        watch.send_replace(observation.facts.hardware.interfaces.indexes.clone());
        (observation, happenings)
    })?;
    if let Some(listener) = listener {
        tokio::spawn(announcements::follow(listener, watched, worker.clone()));
    }

    let reloader = Arc::new(Reloader::new(load));
    let server = Server::new(routes::router(worker.clone(), parser, reloader.clone()), auth);
    let mut tasks = tokio::task::JoinSet::new();
    for listener in tcp {
        tasks.spawn(server.clone().serve_tcp(listener));
    }
    if let Some(listener) = socket {
        tasks.spawn(server.serve_socket(listener));
    }
    let outcome = tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        () = reloader.follow(hangup, &worker) => Err(Failure::Other("signals no longer arrive".into())),
        _ = died => Err(Failure::Other("the cycle has died".into())),
        _ = tasks.join_next() => Err(Failure::Other("a listener has died".into())),
        Err(error) = watchdog::feed(&worker) => Err(error.into()),
    };
    worker.close_journal();
    outcome
}
