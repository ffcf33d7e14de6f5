//! The TCP connections by which ranks find each other before any RDMA, and keep in touch.

use crate::explain::meanings::*;
use crate::explain::messages::{Message, Stack, Step, phrase};

#[rustfmt::skip]
pub const ALL: &[Message] = {
    use {Stack::*, Step::{Socket, Transfer}};
    &[
        phrase(Nccl, Socket, "NET/IB : No IP interface found").says(NO_INTERFACE),
        phrase(Nccl, Socket, "no socket interface found").says(NO_INTERFACE),
        phrase(Nccl, Socket, "NET/Socket : no interface found").says(NO_INTERFACE),
        phrase(Nccl, Socket, "No usable listening interface found").says(NO_INTERFACE),
        phrase(Nccl, Socket, "No interface found in the same subnet").says(NO_INTERFACE),
        // The names begin with `socket`, or with `ncclOsSocket` from NCCL 2.29.
        phrase(Nccl, Socket, "ocketStartConnect").unless(&["retrying"]),
        phrase(Nccl, Socket, "ocketPollConnect").unless(&["retrying"]),
        phrase(Nccl, Socket, "No route to host, retrying").says(NO_TCP_PATH).warning().at_any_log_level(),
        phrase(Nccl, Socket, "Connection timed out, retrying (").says(NO_TCP_PATH).warning().at_any_log_level(),
        phrase(Nccl, Socket, "Net : Connect to ").with("failed"),
        phrase(Nccl, Socket, "Call to connect failed"),
        phrase(Nccl, Socket, "Call to bind failed").says(CANNOT_LISTEN),
        phrase(Nccl, Socket, "Call to socket failed").says(NO_INTERFACE),
        phrase(Nccl, Socket, "Socket creation failed").with("WARN").says(NO_INTERFACE),
        phrase(Nccl, Socket, "Call to recv ").with("failed"),
        phrase(Nccl, Socket, "Call to send to ").with("failed"),
        phrase(Nccl, Socket, "Connection closed by remote peer").says(PEER_ENDED),
        phrase(Nccl, Socket, "remote process exited or there was a").says(FOLLOWS),

        phrase(Gloo, Socket, "connectFullMesh failed").says(NO_MESH),
        phrase(Gloo, Socket, "Unable to find address").with("gloo").says(NO_INTERFACE),
        phrase(Gloo, Socket, "Unable to find interface for: ").says(NO_INTERFACE),
        phrase(Gloo, Socket, "ss1.ss_family == ss2.ss_family").says(SOCKETS_OF_TWO_KINDS),
        phrase(Gloo, Socket, "Using the loopback address as fallback").says(LOOPBACK).context(),
        phrase(Gloo, Socket, "] connect [").with("gloo"),
        phrase(Gloo, Socket, "failed to connect, willRetry=0"),
        phrase(Gloo, Socket, "timed out connecting: ").with("gloo").says(NO_MESH),
        phrase(Gloo, Socket, "] Read error [").with("gloo"),
        phrase(Gloo, Socket, "Connection closed by peer").with("gloo").says(PEER_ENDED),
        phrase(Gloo, Transfer, "Timed out waiting ").with("operation to complete").says(COLLECTIVE_TIMED_OUT),

        phrase(Pytorch, Socket, "client socket has timed out after").says(NO_RENDEZVOUS),
        phrase(Pytorch, Socket, "failed to connect to any network address").says(NO_RENDEZVOUS),
        phrase(Pytorch, Socket, "seconds waiting for clients").says(NO_RENDEZVOUS),
        // torchrun logs the same words without an exception, when another agent already listens.
        phrase(Pytorch, Socket, "failed to listen on any local network").with("Error: ").says(CANNOT_LISTEN),
        phrase(Pytorch, Socket, "retrieving ncclUniqueId from").says(COLLECTIVE_TIMED_OUT),
        phrase(Pytorch, Transfer, "Watchdog caught collective operation timeout").says(COLLECTIVE_TIMED_OUT),
        phrase(Nvshmem, Transfer, "DeepEP timeout check failed").says(COLLECTIVE_TIMED_OUT),
        phrase(Nvshmem, Transfer, "DeepEP error: CPU recv timeout").says(COLLECTIVE_TIMED_OUT),

        phrase(OpenMpi, Socket, "connect() to ").with("btl_tcp"),
        phrase(OpenMpi, Socket, "Unable to connect to the peer "),
        phrase(OpenMpi, Socket, "failed to TCP connect to a peer MPI").says(NO_MESH),
        phrase(OpenMpi, Socket, "unable to complete a TCP connection").says(NO_MESH),
        phrase(OpenMpi, Socket, "detected an inbound MPI TCP connection").says(SHARED_ADDRESS),
        phrase(OpenMpi, Socket, "received unexpected process identifier").says(SHARED_ADDRESS),
        phrase(OpenMpi, Socket, "An invalid value was given for btl_tcp_if").says(NO_INTERFACE).warning(),
        phrase(OpenMpi, Socket, "mca_btl_tcp_frag_recv: readv failed"),
        phrase(OpenMpi, Socket, "peer process has unexpectedly disconnected").says(PEER_ENDED),

        phrase(Ucx, Socket, "connect(fd=").with("failed"),
        phrase(Ucx, Transfer, "Connection reset by remote peer").says(PEER_ENDED),
    ]
};
