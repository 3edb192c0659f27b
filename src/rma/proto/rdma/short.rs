//! The quick form of short puts, gets and atomics: a cache of `select`'s answer for the ranks that RDMA has reached.
//!
//! Each function returns false having done nothing if anything is in the way, and the general form then takes over.

use std::ptr::from_ref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};

use farside_atomics::ElementType;

use super::{Destination, Update};
use crate::am::Requests;
use crate::memory::Span;
use crate::rma::completion::number_thread;
use crate::rma::rank_table::RankTable;
use crate::rma::{AtomicDomain, RmaWindow};
use crate::transport::verbs::{Connection, RemoteAddress, SHORT_WRITE};

/// The pointers are into the window's layer, which keeps them for as long as it lives. `connection` is written last, and
/// publishes the rest.
struct Entry {
    connection: AtomicPtr<Connection>,
    requests: AtomicPtr<Requests>,
    last_loan: AtomicPtr<AtomicU64>,
    address: AtomicU64,
    size: AtomicUsize,
    key: AtomicU32,
}

pub(in crate::rma) struct KnownTargets(RankTable<Entry>);

impl KnownTargets {
    pub fn new(ranks: usize) -> Self {
        // SAFETY: an entry is atomics alone.
        Self(unsafe { RankTable::new(ranks) })
    }
}

/// Enters the start of a target's part. It never changes, so threads that do this at once store the same.
#[inline]
pub(super) fn remember(Destination { target, connection, remote }: Destination<'_>) {
    let (window, entry) = (target.window, target.window.rdma_targets.0.entry(target.rank));
    if entry.connection.load(Relaxed).is_null() && window.gpu.is_none() && target.peer != window.holder {
        window.outstanding.note_operation(target.rank);
        entry.requests.store(from_ref(target.requests()).cast_mut(), Relaxed);
        entry.last_loan.store(from_ref(&target.state().rdma.last_loan).cast_mut(), Relaxed);
        entry.address.store(remote.address, Relaxed);
        entry.size.store(window.extent(target.rank).size, Relaxed);
        entry.key.store(remote.key, Relaxed);
        entry.connection.store(from_ref(connection).cast_mut(), Release);
    }
}

/// A lost rank needs no test here, since its connection takes no requests.
#[inline(always)]
fn find(
    window: &RmaWindow,
    rank: usize,
    offset: usize,
    len: usize,
) -> Option<(&Connection, RemoteAddress, &Entry)> {
    let entry = window.rdma_targets.0.get(rank)?;
    // SAFETY: see `Entry`.
    let (connection, requests) =
        unsafe { (entry.connection.load(Acquire).as_ref()?, &*entry.requests.load(Relaxed)) };
    let is_clear = (1..=SHORT_WRITE).contains(&len)
        && offset.checked_add(len)? <= entry.size.load(Relaxed)
        && window.mappings.may_skip_observers(rank)
        && window.local.state.team_revoked.get().is_none()
        && !requests.hold_rdma_back();
    is_clear.then(|| {
        number_thread();
        (
            connection,
            RemoteAddress { address: entry.address.load(Relaxed), key: entry.key.load(Relaxed) },
            entry,
        )
    })
}

impl Entry {
    #[inline(always)]
    fn note_loan(&self, ticket: u64) {
        // SAFETY: see `Entry`.
        unsafe { &*self.last_loan.load(Relaxed) }.fetch_max(ticket, Release);
    }
}

/// The source is reusable when this returns.
#[inline(always)]
pub(in crate::rma) fn put_short(window: &RmaWindow, rank: usize, offset: usize, from: Span<'_>) -> bool {
    let Some((connection, base, _)) = find(window, rank, offset, from.len()) else { return false };
    let Some(needs_poll) = connection.write_short(base.offset(offset), from) else { return false };
    if needs_poll {
        window.worker().poll_later();
    }
    true
}

/// # Safety
/// `to` must stay writable for `len` bytes until the get is complete locally.
#[inline(always)]
pub(in crate::rma) unsafe fn get_short(
    window: &RmaWindow,
    rank: usize,
    offset: usize,
    to: *mut u8,
    len: usize,
) -> bool {
    let Some((connection, base, entry)) = find(window, rank, offset, len) else { return false };
    // SAFETY: the caller vouches for the buffer until local completion, which waits for the ticket.
    unsafe { connection.read_short(base.offset(offset), to, len) }
        .map(|ticket| entry.note_loan(ticket))
        .is_some()
}

/// # Safety
/// A non-null `result` must stay writable for one element until the update is complete locally.
#[inline(always)]
pub(in crate::rma) unsafe fn update_short(window: &RmaWindow, rank: usize, update: Update) -> bool {
    let Update { offset, ty, result, .. } = update;
    let is_word =
        matches!(ty, ElementType::U64 | ElementType::I64) && offset.is_multiple_of(size_of::<u64>());
    if window.domain == AtomicDomain::Nic
        && is_word
        && let Some((connection, base, entry)) = find(window, rank, offset, size_of::<u64>())
        && connection.reaches_atomic_domain
        && let Some(action) = update.single_request(base)
        // SAFETY: the caller vouches for the result until local completion, which waits for the ticket.
        && let Some(ticket) = unsafe { connection.access_word(action, result) }
    {
        if !result.is_null() {
            entry.note_loan(ticket);
        }
        return true;
    }
    false
}
