//! Operations as RDMA, and what completes them. This folder is the only part of `rma` that knows verbs.
//!
//! A queue pair keeps RDMA in order with later messages. Earlier messages are completed before RDMA is posted.

mod atomics;
mod copy;
mod dynamic;
mod exposure;
mod further_pairs;
#[cfg(feature = "cuda")]
mod gpudirect;
mod keys;
mod lock;
mod short;
mod stripes;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

pub(crate) use atomics::prepare_nic_atomics;
pub(in crate::rma) use atomics::{
    UPDATES_IN_A_BATCH, Update, atomic_ability, is_adapters_type, serve_atomic, update,
};
pub(in crate::rma) use copy::{copy, copy_layout};
pub(in crate::rma) use dynamic::{DynamicKeys, serve_revocation};
pub(crate) use exposure::{Exposure, SegmentExposure};
pub(in crate::rma) use further_pairs::serve_connect;
#[cfg(feature = "cuda")]
pub(in crate::rma) use gpudirect::{copy_registered, is_registered};
pub(in crate::rma) use keys::{Keys, has_key, serve_key};
pub(in crate::rma) use lock::RemoteLock;
pub(in crate::rma) use short::{KnownTargets, get_short, put_short, update_short};

use crate::endpoint::Worker;
use crate::error::bail;
use crate::rma::select;
use crate::rma::window::Target;
use crate::transport::verbs::{Connection, RemoteAddress};
use crate::{Error, ErrorKind, Result};

/// A short operation follows earlier messages as a message, and is then itself the reason for the next to do so. To
/// get back to RDMA, the operation after this many waits for the messages to complete.
const MAX_DETOURS: usize = 64;

#[derive(Default)]
pub(in crate::rma) struct PeerState {
    /// The connection's ticket for the last operation that borrows its buffer.
    last_loan: AtomicU64,
    /// The operations that have found messages in their way since RDMA last waited for those.
    detours: AtomicUsize,
    served_atomic: atomics::ServedAtomic,
    atomic_connections: further_pairs::AtomicConnections,
    stripes: stripes::StripeConnections,
}

impl PeerState {
    /// Destroys the queue pairs that a lost peer has apart from its link.
    pub fn close(&self) {
        self.atomic_connections.close();
        self.stripes.close();
    }
}

/// `None` unless there is a queue pair to the target, and the target has not refused to register its part.
#[inline]
pub(in crate::rma) fn ability(target: Target<'_>) -> Option<select::Rdma> {
    target.worker().rdma(target.peer)?;
    let prefers_messages = match target.window.rdma_keys.data.get(target.rank) {
        // Asking for the key waits for earlier messages anyway.
        None if !keys::may_be_known(target) => false,
        Some(None) => return None,
        _ => {
            target.requests().hold_rdma_back()
                && target.state().rdma.detours.fetch_add(1, Relaxed) + 1 < MAX_DETOURS
        }
    };
    Some(select::Rdma { prefers_messages })
}

/// A place in a target's part, at which RDMA can be posted now.
#[derive(Clone, Copy)]
struct Destination<'a> {
    target: Target<'a>,
    connection: &'a Connection,
    remote: RemoteAddress,
}

impl<'a> Destination<'a> {
    /// Waits for the messages that RDMA must not overtake.
    #[inline]
    #[track_caller]
    fn new(target: Target<'a>, offset: usize) -> Result<Self> {
        let (connection, base) =
            (target.worker().rdma(target.peer), target.window.rdma_keys.data.get(target.rank));
        let (Some(connection), Some(Some(base))) = (connection, base) else {
            bail!(System, "the RDMA connection to rank {} has gone", target.rank);
        };
        await_messages(target)?;
        short::remember(Self { target, connection, remote: base });
        Ok(Self { target, connection, remote: base.offset(offset) })
    }

    /// Calls `post` until it returns true. `post` sets its argument to the ticket that ends the loan of its buffers.
    #[inline]
    #[track_caller]
    fn post(self, mut post: impl FnMut(&mut u64) -> bool) -> Result<()> {
        let (target, last_loan) = (self.target, &self.target.state().rdma.last_loan);
        target.window.outstanding.note_operation(target.rank);
        target.window.revoke_on_timeout(target.worker().wait_until(
            target.wait("room in the RDMA queue").for_adapter(),
            || {
                let mut ticket = 0;
                let is_done = post(&mut ticket);
                if ticket > 0 {
                    last_loan.fetch_max(ticket, Release);
                }
                is_done
            },
        ))
    }
}

/// Waits for the messages that RDMA must not overtake.
#[inline]
#[track_caller]
fn await_messages(target: Target<'_>) -> Result<()> {
    if target.requests().hold_rdma_back() {
        target.state().rdma.detours.store(0, Relaxed);
        target.window.flush_unmapped(target.rank)?;
    }
    Ok(())
}

/// Completes what has gone by the link, which a request on another queue pair could overtake.
#[track_caller]
fn await_link(target: Target<'_>) -> Result<()> {
    await_messages(target)?;
    target.window.revoke_on_timeout(flush(target))
}

/// Calls `post` until it returns true, and waits for the last ticket that it has set. However this ends, the adapter
/// is then done with the buffers. After an error, either the connection is closed or `post` has not returned true.
#[track_caller]
fn round_trip(
    target: Target<'_>,
    connection: &Connection,
    what: &'static str,
    mut post: impl FnMut(&mut u64) -> bool,
) -> Result<()> {
    /// Nobody would learn what the requests did, and one may have taken a lock.
    struct CloseOnUnwind<'a>([&'a Connection; 2]);
    impl Drop for CloseOnUnwind<'_> {
        fn drop(&mut self) {
            for connection in self.0 {
                connection.close("the RDMA connection was closed, because a wait for an atomic panicked");
            }
        }
    }

    let (worker, link) = (target.worker(), target.worker().rdma(target.peer));
    let guard = CloseOnUnwind([connection, link.map_or(connection, Arc::as_ref)]);
    let (mut ticket, mut is_posted) = (0, false);
    // The failure of a link fails the wait, but nothing else watches any other queue pair.
    let is_watched = link.is_some_and(|link| std::ptr::eq(&**link, connection));
    let waited = worker.wait_until(target.wait(what).for_adapter(), || {
        is_posted = is_posted || post(&mut ticket);
        (is_posted && connection.has_completed(ticket)) || (!is_watched && connection.failure().is_some())
    });
    if !connection.has_completed(ticket) {
        connection.settle(ticket);
    }
    std::mem::forget(guard);
    if is_posted && connection.has_completed(ticket) {
        return Ok(());
    }
    // Nobody knows what the requests have done, so the peer fails as it would with its link.
    link.zip(connection.failure()).inspect(|(link, why)| link.close(why));
    waited.and_then(|()| worker.peer_status.check(target.peer))?;
    let (peer, why) = (target.peer, connection.failure().unwrap_or_default());
    Err(Error::caused_by(
        ErrorKind::PeerFailed,
        peer,
        format!("cannot reach the adapter of rank {peer}: {why}"),
    ))
}

/// The connection to a peer, if it has carried RDMA.
#[inline]
fn used_connection(worker: &Worker, peer: usize) -> Option<&Connection> {
    worker.rdma(peer).map(Arc::as_ref).filter(|connection| connection.has_accessed())
}

#[inline]
fn unflushed_connection(target: Target<'_>) -> Option<&Connection> {
    used_connection(target.worker(), target.peer).filter(|connection| !connection.is_flushed())
}

/// The ticket for [`has_completed`] that ends the loans of all operations so far.
#[inline]
pub(in crate::rma) fn last_loan(target: Target<'_>) -> u64 {
    target.state().rdma.last_loan.load(Acquire)
}

#[inline]
pub(in crate::rma) fn has_completed(worker: &Worker, peer: usize, ticket: u64) -> bool {
    ticket == 0 || used_connection(worker, peer).is_some_and(|connection| connection.has_completed(ticket))
}

#[inline]
pub(in crate::rma) fn needs_flush(target: Target<'_>) -> bool {
    unflushed_connection(target).is_some()
}

#[inline]
pub(in crate::rma) fn start_flush(target: Target<'_>) {
    unflushed_connection(target).and_then(Connection::flush);
}

/// Waits until the target's memory has all earlier writes.
#[inline]
#[track_caller]
pub(in crate::rma) fn flush(target: Target<'_>) -> Result<()> {
    let Some(connection) = unflushed_connection(target) else { return Ok(()) };
    let mut ticket = None;
    target.worker().wait_until(target.wait("the completion of RDMA").for_adapter(), || {
        ticket = ticket.or_else(|| connection.flush());
        ticket.is_some_and(|ticket| connection.has_completed(ticket))
            || target.window.outstanding.is_revoked()
    })
}

/// Keeps later RDMA from overtaking earlier RDMA.
pub(in crate::rma) fn order(target: Target<'_>) {
    used_connection(target.worker(), target.peer).inspect(|connection| connection.order());
}

/// Returns once the adapter has no more use for any buffer, even if that takes breaking the connection.
pub(in crate::rma) fn end_loans(target: Target<'_>) {
    used_connection(target.worker(), target.peer).inspect(|connection| connection.settle(last_loan(target)));
}

/// Gives unflushed RDMA a short time to arrive, and returns whether it did.
pub(in crate::rma) fn linger(target: Target<'_>) -> bool {
    used_connection(target.worker(), target.peer).is_none_or(Connection::linger)
}
