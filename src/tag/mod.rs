//! Two-sided messages, matched by context, source and tag. Ranks are counted in the whole job.
//!
//! A short message is eager: it goes at once, if the sender has credit for it. Any other takes a rendezvous: the sender
//! sends its envelope, and the data when the receiver asks. So what a receiver buffers is bounded, and a later message can still be matched.

mod cancel;
mod contexts;
mod credit;
#[cfg_attr(not(feature = "cuda"), path = "gpu/absent.rs")]
mod gpu;
mod handler;
mod hints;
mod ids;
mod matching;
mod pieces;
mod queue;
mod reassembly;
mod rendezvous;
mod rendezvous_cma;
mod rendezvous_rdma;
mod request;
mod slot;
mod subsets;
mod wire;

use std::sync::Arc;

pub use self::hints::CompletionHints;
pub use cancel::SendId;
use credit::Credit;
pub(crate) use gpu::GpuBuffer;
use gpu::GpuMessages;
#[cfg(feature = "cuda")]
pub use gpu::Received;
use ids::Ids;
pub(crate) use ids::Kind;
use matching::{Body, Posted, State, Unexpected};
pub(crate) use matching::{Envelope, Filter};
use pieces::ON_GPU;
use reassembly::LONG_EAGER_LIMIT;
use rendezvous_rdma::{MAY_BE_BUFFERED, Placement, Unmatched};
use request::Direction;
pub(crate) use request::Request;
pub(crate) use slot::Slot;
use slot::{Completer, Outcome, OwnedSlot, SlotRef};
use subsets::Subsets;
use wire::*;

use crate::am::{Data, Header};
use crate::endpoint::{FutexMutex, PerPeer, Worker};
use crate::memory::Span;
use crate::{Result, Transport};

const EAGER_LIMIT: usize = 32 << 10;

/// Where a message goes, and what its receiver learns of it.
#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub peer: usize,
    pub context: u64,
    pub tag: u64,
    /// For collectives to check. That of a program's message may hold a [serial number](Envelope::serial).
    pub identity: u64,
    /// The search for deadlocks gives a collective's transfer one round trip, and a `ZERO_COPY_DATA` takes two.
    pub may_zero_copy: bool,
}

pub(crate) struct Tags {
    worker: Arc<Worker>,
    state: FutexMutex<State>,
    credit: PerPeer<Credit>,
    /// A receiver returns credit once it owes this much. A sender may exceed its budget by as much, so that credit
    /// which has not come back yet never reduces the budget.
    credit_batch: usize,
    pub ids: Ids,
    subsets: Subsets,
    unmatched: Unmatched,
    gpu: GpuMessages,
}

impl Tags {
    pub fn new(worker: Arc<Worker>) -> Self {
        let tags = Self {
            credit: PerPeer::new(worker.size),
            credit_batch: worker.settings.eager_budget / 4,
            ids: Ids::new(worker.rank, worker.size),
            state: FutexMutex::default(),
            subsets: Subsets::default(),
            unmatched: Unmatched::default(),
            gpu: GpuMessages::default(),
            worker,
        };
        // The world's messages may come before its team is made.
        tags.open(0);
        tags
    }

    /// Starts a send. Gives `None` if the data is reusable already, which a `synchronous` send's is only once
    /// a receive has matched it.
    ///
    /// # Safety
    /// The data must stay readable until the request is complete or dropped.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn start_send(
        &self,
        to: Address,
        data: Span<'_>,
        synchronous: bool,
    ) -> Result<Option<Request<'_>>> {
        self.worker.make_room(to.peer)?;
        // SAFETY: the caller's contract is the same.
        unsafe { self.start_send_at_once(to, data, synchronous) }
    }

    /// Like [`start_send`](Self::start_send), but it does not wait for room in the peer's queue.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub unsafe fn start_send_at_once(
        &self,
        to: Address,
        data: Span<'_>,
        synchronous: bool,
    ) -> Result<Option<Request<'_>>> {
        let Address { peer, context, tag, identity, .. } = to;
        let header = Header { kind: EAGER, context, offset: tag, ticket: identity, ..Header::default() };
        let is_long = data.len() > EAGER_LIMIT;
        let may_go = !is_long || (data.len() <= LONG_EAGER_LIMIT && self.is_over_tcp(peer));
        if !synchronous && may_go && (self.spend(peer, data.len()) || self.poll_and_spend(peer, data.len())) {
            if !is_long && self.goes_in_place(peer, data) {
                // SAFETY: the caller's contract is the same.
                return unsafe { self.announce(to, Header { op: MAY_BE_BUFFERED, ..header }, data) }
                    .map(Some);
            }
            let flags = if is_long { Header::BULK } else { 0 };
            return self.worker.send_now(peer, Header { flags, ..header }, Data::Copied(data)).map(|_| None);
        }
        // SAFETY: the caller's contract is the same.
        unsafe { self.announce(to, header, data) }.map(Some)
    }

    /// Receives a whole short message from a neighbour, if it is the next frame and comes within about a microsecond. Otherwise does nothing,
    /// and the caller must go on to a receive that polls.
    ///
    /// # Safety
    /// `into` must be writable for `capacity` bytes.
    #[inline]
    pub unsafe fn try_receive(&self, filter: Filter, into: *mut u8, capacity: usize) -> Option<Envelope> {
        let mut interception = self.worker.intercept()?;
        let state = self.state.lock();
        if !state.are_queues_empty(filter) {
            return None;
        }
        let intercepted = interception.watch(|source, header, bytes| {
            let envelope = Envelope { source, tag: header.offset, identity: header.ticket, len: bytes.len() };
            let is_whole = header.kind == EAGER && !header.has(Header::BULK) && bytes.len() <= capacity;
            (is_whole && header.context == filter.context && filter.admits(&envelope)).then(|| {
                // SAFETY: the caller vouches for the buffer, and the bytes fit.
                unsafe { Span::of(bytes).copy_to(into) };
                envelope
            })
        });
        let envelope = intercepted.taken?;
        self.refund(envelope);
        drop((state, interception));
        if intercepted.needs_poll {
            // Without this poll, a stream of messages from one sender would starve the other links.
            self.worker.poll();
        }
        Some(envelope)
    }

    /// Starts a receive. Of a longer message it takes `capacity` bytes.
    ///
    /// # Safety
    /// `into` must stay writable for `capacity` bytes until the request is complete or dropped.
    #[inline(always)]
    pub unsafe fn start_receive(&self, filter: Filter, into: *mut u8, capacity: usize) -> Request<'_> {
        // SAFETY: the caller's contract is the same, and a request that is leaked keeps its slot.
        unsafe { self.post(SlotRef::Owned(OwnedSlot::new()), filter, into, capacity) }
    }

    /// Like [`start_receive`](Self::start_receive), with no allocation.
    ///
    /// # Safety
    /// As for that. The slot must be new, and the request must not be leaked.
    #[inline(always)]
    pub unsafe fn start_receive_in<'a>(
        &'a self,
        slot: &'a Slot,
        filter: Filter,
        into: *mut u8,
        capacity: usize,
    ) -> Request<'a> {
        // SAFETY: the caller's contract is the same.
        unsafe { self.post(SlotRef::Lent(slot), filter, into, capacity) }
    }

    #[inline(always)]
    unsafe fn post<'a>(
        &'a self,
        slot: SlotRef<'a>,
        filter: Filter,
        into: *mut u8,
        capacity: usize,
    ) -> Request<'a> {
        // SAFETY: the request withdraws the completer when it is dropped.
        let posted = Posted { filter, into, capacity, completer: unsafe { Completer::new(&slot) } };
        let mut state = self.state.lock();
        if let Some((posted, message)) = state.post(posted) {
            self.receive_waiting(&mut state, posted, message);
        }
        drop(state);
        Request::new(self, slot, Direction::Receive(filter))
    }

    #[inline(never)]
    fn receive_waiting(&self, state: &mut State, posted: Posted, Unexpected { envelope, body }: Unexpected) {
        match body {
            Body::Eager(bytes) => self.fill(posted, envelope, &bytes),
            Body::Announced(offer) => self.clear_to_send(state, posted, envelope, offer),
        }
    }

    /// The first waiting message that a receive with this filter would take.
    pub fn peek(&self, filter: Filter) -> Option<Envelope> {
        self.state.lock().peek(filter)
    }

    /// Moves the first waiting message that the filter admits to a context of its own.
    pub fn claim(&self, filter: Filter, context: u64) -> Option<Envelope> {
        let mut state = self.state.lock();
        let mut message = state.take_unexpected(filter)?;
        let envelope = message.envelope;
        // It is matched, so its sender can no longer cancel it.
        message.envelope.identity ^= u64::from(envelope.serial().unwrap_or(0));
        state.set_aside(context, message);
        Some(envelope)
    }

    /// The caller holds the state's lock.
    fn drop_message(&self, Unexpected { envelope, body }: Unexpected) {
        match body {
            Body::Eager(_) => self.refund(envelope),
            Body::Announced(offer) => self.forget_unmatched(envelope.source, offer.id),
        }
    }

    fn keep(&self, state: &mut State, context: u64, envelope: Envelope, body: Body) {
        if let Some(unwanted) = state.keep(context, Unexpected { envelope, body }) {
            self.drop_message(unwanted);
        }
    }

    fn is_over_tcp(&self, peer: usize) -> bool {
        self.worker.route(peer).is_some_and(|route| route.transport == Transport::Tcp)
    }

    #[inline(always)]
    fn deliver(
        &self,
        state: &mut State,
        context: u64,
        envelope: Envelope,
        bytes: impl AsRef<[u8]> + Into<Box<[u8]>>,
    ) {
        match state.take_posted(context, &envelope) {
            Some(posted) => self.fill(posted, envelope, bytes.as_ref()),
            None => self.keep(state, context, envelope, Body::Eager(bytes.into())),
        }
    }

    /// Completes a receive from an eager message. The caller holds the state's lock.
    #[inline(always)]
    fn fill(&self, posted: Posted, envelope: Envelope, bytes: &[u8]) {
        if posted.into.addr() == ON_GPU {
            self.gpu.fill(posted, envelope, bytes);
            return self.refund(envelope);
        }
        // SAFETY: a posted buffer is writable until it is withdrawn, which takes the lock that we hold.
        unsafe { Span::of(bytes).part(0, posted.capacity).copy_to(posted.into) };
        posted.completer.complete(Outcome::Received(envelope));
        self.refund(envelope);
    }
}
