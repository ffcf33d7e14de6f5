//! `rdma-health serve`, over loopback and its socket.

mod daemon;
mod events;
mod history;
mod lifecycle;
mod limits;
mod logging;
mod notices;
mod rails;
mod reload;
mod routes;
mod tls;
