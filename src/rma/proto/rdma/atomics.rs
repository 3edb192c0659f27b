//! Atomics on a window in the adapter's domain.
//!
//! An adapter's atomics exclude only each other, so every one goes through the first adapter of the window's owner: over
//! the link to the owner, over a queue pair for atomics, or over the owner's connection to itself. A rank that has none
//! sends a message, and the owner's handler posts it. Either way a work request is posted once, and never again.
//!
//! Where the adapter's atomics exclude the processor's, other windows use them too, but only from another host.
//!
//! Adapters have only fetch-add and compare-swap of 64 bits. Anything else is a compare-swap loop on the word that
//! holds the element. An element that is wider, or is not aligned, is never the adapter's: the handler locks its stripe.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use farside_atomics::{ElementType, Op};
use smallvec::SmallVec;

use super::{Destination, await_link, further_pairs, keys, round_trip};
use crate::Result;
use crate::am::Header;
use crate::endpoint::Worker;
use crate::error::bail;
use crate::memory::Span;
use crate::rma::select;
use crate::rma::target::ServeError;
use crate::rma::window::Target;
use crate::rma::{AtomicOp, LocalWindow, Rma};
use crate::transport::verbs::{Action, Connection, RemoteAddress};

const WORD: usize = size_of::<u64>();
/// How many compare-swap loops of one accumulate are worth running together.
pub(in crate::rma) const UPDATES_IN_A_BATCH: usize = 32;

/// Whether the adapter's atomics serve aligned elements of this type.
pub(in crate::rma) fn is_adapters_type(ty: ElementType) -> bool {
    ty.is_word() || ty == ElementType::Bool
}

/// An atomic operation on one aligned element.
#[derive(Clone, Copy)]
pub(in crate::rma) struct Update {
    pub offset: usize,
    pub ty: ElementType,
    pub op: AtomicOp,
    /// Where the old value goes, unless this is null.
    pub result: *mut u8,
}

impl Update {
    /// The one work request that does it all, if the adapter has such. `base` is the start of the window's data.
    #[inline]
    pub(super) fn single_request(self, base: RemoteAddress) -> Option<Action> {
        let at = base.offset(self.offset);
        match (self.op, self.ty) {
            _ if self.ty.size() != WORD => None,
            (AtomicOp::Combine(Op::Sum, addend), ElementType::U64 | ElementType::I64) => {
                Some(Action::FetchAdd { at, addend })
            }
            (AtomicOp::Combine(Op::NoOp, _), _) => Some(Action::FetchAdd { at, addend: 0 }),
            (AtomicOp::CompareSwap { expected, new }, _) => Some(Action::CompareSwap { at, expected, new }),
            _ => None,
        }
    }

    /// The element's old value and the new word, if the word that holds the element is `word`.
    fn apply(self, mut word: u64) -> (u64, u64) {
        let element = (&raw mut word).cast::<u8>().wrapping_add(self.offset % WORD);
        // SAFETY: an aligned element lies within its word.
        let previous = unsafe {
            match self.op {
                AtomicOp::Combine(op, operand) => {
                    farside_atomics::combine_word(self.ty, op, element, operand)
                }
                AtomicOp::CompareSwap { expected, new } => {
                    farside_atomics::compare_swap_word(self.ty, element, expected, new)
                }
            }
        };
        (previous, word)
    }

    /// The next work request, given a guess at the word.
    fn request(self, base: RemoteAddress, guess: u64) -> Action {
        self.single_request(base).unwrap_or_else(|| Action::CompareSwap {
            at: base.offset(self.offset - self.offset % WORD),
            expected: guess,
            new: self.apply(guess).1,
        })
    }

    /// The element's old value, if the [request](Self::request) that found the word `seen` has ended the operation.
    fn outcome(self, base: RemoteAddress, guess: u64, seen: u64) -> Option<u64> {
        let (previous, word) = self.apply(seen);
        // An operation that would not change the word took effect when the word was read.
        (seen == guess || word == seen || self.single_request(base).is_some()).then_some(previous)
    }
}

/// The atomic that this rank's handler has posted for one peer. Its message is redelivered until that completes.
#[derive(Default)]
pub(super) struct ServedAtomic {
    /// Zero if there is none.
    ticket: AtomicU64,
    /// The ticket of the message that it was posted for. A message whose window is freed meanwhile never collects it.
    message: AtomicU64,
    guess: AtomicU64,
    seen: AtomicU64,
}

/// Connects the adapter to itself, and returns whether it can then do atomics on this rank's memory.
pub(crate) fn prepare_nic_atomics(worker: &Worker) -> bool {
    worker.verbs.prepare_atomics()
}

/// `None` unless the element is aligned, and some queue pair leads to the target's adapter.
#[inline]
#[track_caller]
pub(in crate::rma) fn atomic_ability(
    target: Target<'_>,
    offset: usize,
    len: usize,
) -> Result<Option<select::Rdma>> {
    let beside_link = Some(select::Rdma { prefers_messages: false });
    Ok(match target.worker().rdma(target.peer) {
        _ if !offset.is_multiple_of(len) => None,
        Some(link) if link.reaches_atomic_domain => super::ability(target),
        _ if further_pairs::for_atomics(target)?.is_none() => None,
        Some(_) => keys::on_first_port(target)?.and(beside_link),
        None => beside_link,
    })
}

/// Starts updates of different elements, all of one type and one kind of operation. Those that are single work
/// requests on the link complete later, and all others before this returns.
///
/// # Safety
/// Each non-null `result` must stay writable for one element until its update is complete locally.
#[track_caller]
pub(in crate::rma) unsafe fn update(target: Target<'_>, updates: &[Update]) -> Result<()> {
    if updates.is_empty() {
        return Ok(());
    }
    if further_pairs::link_for_atomics(target).is_none() {
        let base = match target.worker().rdma(target.peer) {
            Some(_) => keys::on_first_port(target)?,
            None => target.window.rdma_keys.data.get(target.rank).flatten(),
        };
        let (Some(connection), Some(base)) = (further_pairs::for_atomics(target)?, base) else {
            bail!(System, "the RDMA connection to rank {} has gone", target.rank);
        };
        await_link(target)?;
        // The adapter must see this thread's earlier puts, which went through the mapping.
        fence(SeqCst);
        // SAFETY: the caller vouches for the results.
        return unsafe { update_and_wait(target, connection, base, updates) };
    }
    let to = Destination::new(target, 0)?;
    for (index, update) in updates.iter().enumerate() {
        let Some(action) = update.single_request(to.remote) else {
            // SAFETY: as above.
            return unsafe { update_and_wait(target, to.connection, to.remote, &updates[index..]) };
        };
        to.post(|ticket| {
            // SAFETY: the caller vouches for the result until local completion, which waits for the ticket.
            let posted = unsafe { to.connection.access_word(action, update.result) };
            *ticket = posted.filter(|_| !update.result.is_null()).unwrap_or(0);
            posted.is_some()
        })?;
    }
    Ok(())
}

/// Posts a work request for each update, and then again for those whose guess was wrong.
///
/// # Safety
/// Each non-null `result` must be writable for one element.
#[track_caller]
unsafe fn update_and_wait(
    target: Target<'_>,
    connection: &Connection,
    base: RemoteAddress,
    updates: &[Update],
) -> Result<()> {
    // Each has its guess, and the word that the adapter found.
    let mut pending: SmallVec<[_; 1]> =
        updates.iter().map(|&update| (update, 0, AtomicU64::new(0))).collect();
    while !pending.is_empty() {
        let mut unposted = &pending[..];
        round_trip(target, connection, "an atomic of the RDMA adapter", |ticket| {
            while let Some((update, guess, seen)) = unposted.first()
                // SAFETY: the adapter is done with `seen` when `round_trip` returns or unwinds.
                && let Some(posted) = unsafe { connection.access_word(update.request(base, *guess), seen.as_ptr().cast()) }
            {
                (*ticket, unposted) = (posted, &unposted[1..]);
            }
            unposted.is_empty()
        })?;
        pending.retain(|(update, guess, seen)| {
            let outcome = update.outcome(base, *guess, *seen.get_mut());
            if let Some(previous) = outcome.filter(|_| !update.result.is_null()) {
                // SAFETY: the caller vouches for the result.
                unsafe {
                    Span::of(AtomicOp::element_in(&previous.to_ne_bytes(), update.ty)).copy_to(update.result)
                };
            }
            *guess = *seen.get_mut();
            outcome.is_none()
        });
    }
    Ok(())
}

/// Runs a peer's atomic on an aligned element through this rank's adapter, and returns the old value. Until that is
/// done it fails as busy, and must be called again for the same atomic.
pub(in crate::rma) fn serve_atomic(
    layer: &Rma,
    window: &LocalWindow,
    from: usize,
    header: &Header,
    ty: ElementType,
    op: AtomicOp,
) -> Result<u64, ServeError> {
    let loopback =
        layer.worker.verbs.loopback().filter(|_| is_adapters_type(ty)).ok_or(ServeError::Garbled)?;
    let block = window.exposure.remote(&layer.worker).and_then(Result::ok).ok_or(ServeError::Garbled)?;
    let base = block.offset(window.exposure_offset());
    let update = Update { offset: header.offset as usize, ty, op, result: std::ptr::null_mut() };
    let ServedAtomic { ticket, message, guess, seen } = &layer.peers.get(from).rdma.served_atomic;
    let not_done = || Err(loopback.failure().map_or(ServeError::Busy, |why| ServeError::Adapter(why.into())));
    if ticket.load(Relaxed) > 0 {
        if !loopback.has_completed(ticket.load(Relaxed)) {
            return not_done();
        }
        ticket.store(0, Relaxed);
        let seen = seen.load(Acquire);
        if let Some(previous) = update.outcome(base, guess.swap(seen, Relaxed), seen)
            && message.load(Relaxed) == header.ticket
        {
            return Ok(previous);
        }
    }
    // SAFETY: the peer's state outlives the connection's use, which ends before the worker drops its handlers.
    let posted =
        unsafe { loopback.access_word(update.request(base, guess.load(Relaxed)), seen.as_ptr().cast()) };
    ticket.store(posted.unwrap_or(0), Relaxed);
    message.store(header.ticket, Relaxed);
    not_done()
}
