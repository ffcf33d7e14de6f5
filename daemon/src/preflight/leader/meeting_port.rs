//! The TCP port on which rank 0 waits for the other ranks, and why they may not have come.

use std::sync::Arc;

use itertools::Itertools;

use crate::error::Failure;
use crate::preflight::campaign::RendezvousError;
use crate::preflight::protocol::{Arrival, Coordinator, Listener, listen};
use crate::preflight::rendezvous::Rendezvous;

pub struct MeetingPort<'a> {
    listener: &'a Listener,
    /// The port's number, or why the other ranks cannot join.
    number: Result<u16, String>,
}

impl<'a> MeetingPort<'a> {
    /// Starts to listen. It is fatal if another program holds the port, as the other ranks reach
    /// that program and then refuse to start the job.
    pub fn open(listener: &'a Arc<Listener>, rendezvous: &Rendezvous) -> Result<Self, Failure> {
        let with = |number| Ok(Self { listener, number });
        if rendezvous.error.is_some() || rendezvous.ranks == 1 {
            return with(rendezvous.error.clone().map_or(Ok(0), Err));
        }
        let socket = match listen(rendezvous.listen_on, &rendezvous.ports, false) {
            Ok(socket) => socket,
            Err(error) => {
                let ports = rendezvous.ports.iter().join(", ");
                let why = format!("rank 0 cannot listen on port {ports}: {error}");
                let is_taken = error.kind() == std::io::ErrorKind::AddrInUse;
                return if is_taken { Err(Failure::Other(why)) } else { with(Err(why)) };
            }
        };
        let port = socket.local_addr()?.port();
        tokio::spawn(listener.clone().serve(socket));
        if let Ok(socket) = listen(rendezvous.listen_on, rendezvous.keyed_port.as_slice(), false) {
            tokio::spawn(listener.clone().serve(socket));
        }
        if let Some(port) = rendezvous.callback_port {
            tokio::spawn(listener.clone().call_back(rendezvous.expected_hosts.clone(), port));
        }
        with(Ok(port))
    }

    pub const fn is_closed(&self) -> bool {
        self.number.is_err()
    }

    /// A rank that never joined is to blame only if a connection from another host has shown that
    /// the port is open. `hosts` has the host of each rank, if the launcher tells them.
    pub fn error(&self, coordinator: &Coordinator, hosts: &[String]) -> Option<RendezvousError> {
        let port = match &self.number {
            Ok(port) => *port,
            Err(why) => return Some(RendezvousError::NoPort(why.clone())),
        };
        let (presence, others) = (|rank| coordinator.presence(rank), 1..coordinator.ranks());
        if let Some(rank) =
            others.clone().find(|&it| presence(it).never_joined() && presence(it).lacks_secret)
        {
            return Some(RendezvousError::Munge { rank, host: hosts.get(rank as usize).cloned() });
        }
        let remote = others.filter(|&it| hosts.get(it as usize).is_none_or(|it| *it != hosts[0]));
        let came = |how| remote.clone().filter(move |&rank| presence(rank).arrival == Some(how));
        let is_open =
            self.listener.has_foreign_visitor() || came(Arrival::FromAnotherHost).count() > 0;
        if !is_open && remote.clone().any(|rank| presence(rank).never_joined()) {
            return Some(RendezvousError::NobodyJoined { port, wait: coordinator.timeout });
        }
        let ranks: Vec<_> = came(Arrival::CalledBack).collect();
        let only = is_open.then(|| ranks.clone());
        (!ranks.is_empty()).then_some(RendezvousError::CalledBack { port, only })
    }
}
