//! Queue pairs beside the links. An adapter's atomics exclude only each other, so all must come to their owner's first
//! port. A rank of the same host, or one whose link ends at another port, makes a queue pair to that one for them.
//!
//! The queue pairs for stripes are made by the same request.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::stripes;
use crate::Result;
use crate::am::{Data, Header, ReplyBuffer, Request};
use crate::rma::window::Target;
use crate::rma::{Rma, wire};
use crate::transport::verbs::{Connection, MAX_ADDRESS_LEN};

/// The `op` of a `CONNECT` for atomics. Any other is the port for a stripe.
const FOR_ATOMICS: u8 = u8::MAX;

/// The reply to `CONNECT` is the length of an address in two bytes, and then that address. A length of zero refuses.
type Reply = [u8; 2 + MAX_ADDRESS_LEN];

#[derive(Default)]
pub(super) struct AtomicConnections {
    /// For this rank's atomics. `None` inside if there can be none, so that they go as messages.
    outgoing: OnceLock<Option<Arc<Connection>>>,
    connecting: Mutex<()>,
    /// For the peer's atomics.
    incoming: Mutex<Option<Arc<Connection>>>,
}

impl AtomicConnections {
    /// Ends the peer's access to this rank's memory, and ours to its.
    pub fn close(&self) {
        *self.incoming.lock() = None;
        if let Some(Some(outgoing)) = self.outgoing.get() {
            outgoing.close("the rank has been lost");
        }
    }
}

/// The link to the target, if atomics can go on it.
#[inline]
pub(super) fn link_for_atomics(target: Target<'_>) -> Option<&Connection> {
    target.worker().rdma(target.peer).map(Arc::as_ref).filter(|link| link.reaches_atomic_domain)
}

/// The connection for the atomics of a target that has no [link for them](link_for_atomics). It is made on first use.
#[inline]
#[track_caller]
pub(super) fn for_atomics(target: Target<'_>) -> Result<Option<&Connection>> {
    let (worker, state) = (target.worker(), &target.state().rdma.atomic_connections);
    if target.peer == worker.rank {
        return Ok(worker.verbs.loopback());
    }
    let is_neighbour = || worker.route(target.peer).is_some_and(|route| route.neighbour.is_some());
    if state.outgoing.get().is_none() && (is_neighbour() || worker.rdma(target.peer).is_some()) {
        let _one_thread = state.connecting.lock();
        if state.outgoing.get().is_none() {
            let _ = state.outgoing.set(connect(target, [0, FOR_ATOMICS])?);
        }
    }
    Ok(state.outgoing.get().and_then(Option::as_deref))
}

/// Joins one of this rank's ports to one of the target's.
#[cold]
#[track_caller]
pub(super) fn connect(target: Target<'_>, [own_port, port]: [u8; 2]) -> Result<Option<Arc<Connection>>> {
    let Ok(half) = target.worker().queue_pair_on(own_port.into()) else { return Ok(None) };
    let (window, address, mut reply) = (target.window, half.address(), [0; size_of::<Reply>()]);
    let header = Header { kind: wire::CONNECT, op: port, context: window.local.id, ..Header::default() };
    let into = ReplyBuffer::Bytes { to: reply.as_mut_ptr(), len: reply.len() };
    let (_muted, loan) = (window.mute(), window.loan(target.rank));
    window.outstanding.note_contact(target.rank);
    window.layer.am.request(target.peer, Request::new(header, Data::of(&address), Some(into)))?;
    let answered = window.wait_for(target.completion_point());
    std::mem::forget(loan);
    answered?;
    let theirs = reply[2..].get(..u16::from_ne_bytes([reply[0], reply[1]]).into()).unwrap_or_default();
    let connection = half.connect(theirs).and_then(|connection| connection.check_path().map(|()| connection));
    Ok(connection
        .inspect_err(|why| {
            tracing::debug!(peer = target.peer, port, "a further queue pair cannot be used: {why}")
        })
        .ok())
}

/// Joins a new queue pair to the peer's at `address`.
pub(in crate::rma) fn serve_connect(layer: &Rma, from: usize, port: u8, address: &[u8]) -> Reply {
    let (mut reply, verbs, state) =
        ([0; size_of::<Reply>()], &layer.worker.verbs, &layer.peers.get(from).rdma);
    let is_allowed = verbs.for_exposing().is_some()
        && (port == FOR_ATOMICS || verbs.stripe_connections.fetch_add(1, Relaxed) < stripes::MAX_CONNECTIONS);
    let make = || layer.worker.queue_pair_on(if port == FOR_ATOMICS { 0 } else { port.into() }).ok();
    let Some(half) = is_allowed.then(make).flatten() else { return reply };
    let ours = half.address();
    if let Ok(connection) = half.connect(address) {
        match port {
            FOR_ATOMICS => *state.atomic_connections.incoming.lock() = Some(connection),
            _ => state.stripes.incoming.lock().push(connection),
        }
        reply[..2].copy_from_slice(&(ours.len() as u16).to_ne_bytes());
        reply[2..][..ours.len()].copy_from_slice(&ours);
    }
    reply
}
