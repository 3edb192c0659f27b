//! A send or receive in progress.

use std::mem::ManuallyDrop;

use super::slot::{Outcome, SlotRef, Unpack};
use super::{CANCEL, CompletionHints, Envelope, Filter, Placement, Tags};
use crate::Result;
use crate::am::{Data, Header};
use crate::endpoint::{Awaited, FutexGuard, Members, Wait};

pub(super) enum Direction {
    Send { peer: usize, id: u64 },
    Receive(Filter),
}

/// Dropping it ends the loan of its buffer at once, and gives the transfer up if that is not complete.
pub(crate) struct Request<'a> {
    tags: &'a Tags,
    /// Taken only by `drop`.
    slot: ManuallyDrop<SlotRef<'a>>,
    direction: Direction,
}

impl<'a> Request<'a> {
    #[inline(always)]
    pub(super) fn new(tags: &'a Tags, slot: SlotRef<'a>, direction: Direction) -> Self {
        Self { tags, slot: ManuallyDrop::new(slot), direction }
    }

    /// The result, if the request is complete.
    #[inline]
    pub fn outcome(&self) -> Option<Result<Envelope>> {
        match self.slot.outcome()? {
            Outcome::Withdrawn(error) => Some(Err(error.clone())),
            _ => self.envelope().map(Ok),
        }
    }

    /// The message's envelope, if the request has succeeded. A send's is empty.
    #[inline(always)]
    pub fn envelope(&self) -> Option<Envelope> {
        match (self.slot.outcome()?, &self.direction) {
            (Outcome::Received(envelope), _) => Some(*envelope),
            (Outcome::Sent { ticket }, Direction::Send { peer, .. }) => {
                self.tags.worker.has_sent(*peer, *ticket).then(Envelope::default)
            }
            (Outcome::Cancelled, _) => Some(Envelope::default()),
            _ => None,
        }
    }

    /// Whether there is an [`outcome`](Self::outcome).
    #[inline]
    pub fn is_complete(&self) -> bool {
        match (self.slot.outcome(), &self.direction) {
            (Some(Outcome::Sent { ticket }), Direction::Send { peer, .. }) => {
                self.tags.worker.has_sent(*peer, *ticket)
            }
            (outcome, _) => outcome.is_some(),
        }
    }

    #[inline]
    pub fn is_matched(&self) -> bool {
        self.slot.outcome().is_some() || self.slot.match_made().is_some()
    }

    /// What the request waits for, in a team of these members.
    #[inline]
    pub fn awaits<'m>(&self, members: &'m Members) -> Wait<'m> {
        match (&self.direction, self.slot.match_made()) {
            (Direction::Send { peer, .. }, _) => Wait::new("a receive", Awaited::Call(*peer)),
            (_, Some((source, _))) => Wait::new("the rest of a message", Awaited::Service(source)),
            (Direction::Receive(filter), None) => Wait::for_message(filter.source, members),
        }
    }

    /// Withdraws a receive that no message has matched, and returns whether it was one.
    pub fn cancel(&self) -> bool {
        matches!(self.direction, Direction::Receive(filter) if self.tags.state.lock().unpost(filter.context, &self.slot))
    }

    /// Withdraws a send in `context` that no receive has matched, and returns whether it was one. That takes a round trip.
    #[track_caller]
    pub fn cancel_send(&self, context: u64) -> Result<bool> {
        let Direction::Send { id, .. } = self.direction else { return Ok(false) };
        self.ask_to_cancel(Header { kind: CANCEL, context, ticket: id, ..Header::default() })
    }

    #[track_caller]
    pub(super) fn ask_to_cancel(&self, header: Header) -> Result<bool> {
        if let (&Direction::Send { peer, .. }, false) = (&self.direction, self.is_matched()) {
            let worker = &self.tags.worker;
            worker.send_now(peer, header, Data::NONE)?;
            worker.wait_until(Wait::new("the cancelling of a send", Awaited::Service(peer)), || {
                self.is_matched()
            })?;
        }
        Ok(matches!(self.slot.outcome(), Some(Outcome::Cancelled)))
    }

    /// Has `unpack` run once the message is all there, before any later one is received.
    pub fn on_arrival(&self, unpack: Unpack) -> Result<()> {
        let _nothing_arrives = self.tags.state.lock();
        if let Some(Outcome::Received(envelope)) = self.slot.outcome() {
            return unpack(envelope.len);
        }
        self.slot.unpack.get_or_init(|| unpack);
        Ok(())
    }

    pub fn watch(&self, hints: &'static CompletionHints, label: usize) {
        self.slot.watch(hints, label);
    }

    #[cold]
    fn abort(&self) {
        let mut state = self.tags.state.lock();
        match (&self.direction, self.slot.match_made()) {
            (&Direction::Send { peer, id }, _) => {
                if state.take_announced(id, peer).is_none_or(|send| send.is_lent) {
                    self.tags.worker.end_loans(peer);
                }
            }
            (_, Some((source, id))) => {
                if state.is_placing(id) {
                    let revoke = || Placement::revoke(&self.tags.worker, source, || self.is_complete());
                    FutexGuard::unlocked(&mut state, revoke);
                }
                state.stop_expecting(id);
            }
            (Direction::Receive(filter), None) => _ = state.unpost(filter.context, &self.slot),
        }
        drop(state);
        self.tags.abort_gpu_transfer(&self.slot);
    }
}

impl Drop for Request<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.is_complete() {
            self.abort();
        }
        // SAFETY: the request is not used again.
        unsafe { ManuallyDrop::take(&mut self.slot) }.recycle();
    }
}
