//! Queue pairs between ranks of one host, which carry nothing but the atomics of windows in the adapter's domain.
//!
//! A neighbour's adapter may be another than the owner's, so it cannot run those on its own mapping of the window.
//!
//! The queue pairs for stripes are made by the same request, whose `op` is then the further port.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::stripes;
use crate::Result;
use crate::am::{Data, Header, ReplyBuffer, Request};
use crate::endpoint::Worker;
use crate::rma::window::Target;
use crate::rma::{Rma, wire};
use crate::transport::verbs::{Connection, MAX_ADDRESS_LEN, Unconnected};

/// The reply to `CONNECT` is the length of an address in two bytes, and then that address. A length of zero refuses.
type Reply = [u8; 2 + MAX_ADDRESS_LEN];

#[derive(Default)]
pub(super) struct NeighbourConnections {
    /// For this rank's atomics. `None` inside if there can be none, so that they go as messages.
    outgoing: OnceLock<Option<Arc<Connection>>>,
    connecting: Mutex<()>,
    /// For the neighbour's atomics.
    incoming: Mutex<Option<Arc<Connection>>>,
}

impl NeighbourConnections {
    /// Ends the neighbour's access to this rank's memory, and ours to its.
    pub fn close(&self) {
        *self.incoming.lock() = None;
        if let Some(Some(outgoing)) = self.outgoing.get() {
            outgoing.close("the rank has been lost");
        }
    }
}

/// The connection to the adapter of this rank itself or of a neighbour, which is made on first use.
#[inline]
#[track_caller]
pub(super) fn connection(target: Target<'_>) -> Result<Option<&Connection>> {
    let (worker, state) = (target.worker(), &target.state().rdma.neighbour);
    if target.peer == worker.rank {
        return Ok(worker.verbs.loopback());
    }
    if state.outgoing.get().is_none()
        && worker.route(target.peer).is_some_and(|route| route.neighbour.is_some())
    {
        let _one_thread = state.connecting.lock();
        if state.outgoing.get().is_none() {
            let _ = state.outgoing.set(connect(target, 0)?);
        }
    }
    Ok(state.outgoing.get().and_then(Option::as_deref))
}

fn queue_pair(worker: &Worker, port: u8) -> Option<Unconnected> {
    if port == 0 {
        return worker.verbs.queue_pair().ok();
    }
    let half = worker.verbs.queue_pair_on(port.into(), worker.local_size);
    worker.own.wake_helper();
    half.ok()
}

#[cold]
#[track_caller]
pub(super) fn connect(target: Target<'_>, port: u8) -> Result<Option<Arc<Connection>>> {
    let Some(half) = queue_pair(target.worker(), port) else { return Ok(None) };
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
    let is_allowed = match port {
        // A window in the adapter's domain has made the loopback.
        0 => verbs.loopback().is_some(),
        _ => {
            verbs.for_exposing().is_some()
                && verbs.stripe_connections.fetch_add(1, Relaxed) < stripes::MAX_CONNECTIONS
        }
    };
    let Some(half) = is_allowed.then(|| queue_pair(&layer.worker, port)).flatten() else { return reply };
    let ours = half.address();
    if let Ok(connection) = half.connect(address) {
        match port {
            0 => *state.neighbour.incoming.lock() = Some(connection),
            _ => state.stripes.incoming.lock().push(connection),
        }
        reply[..2].copy_from_slice(&(ours.len() as u16).to_ne_bytes());
        reply[2..][..ours.len()].copy_from_slice(&ours);
    }
    reply
}
