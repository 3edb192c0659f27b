//! Cancelling a send that has left its sender. The message carries a serial number, by which its receiver finds it among
//! those that no receive has matched.

use std::sync::atomic::Ordering::Relaxed;

use super::matching::{Body, Envelope, State, Unexpected};
use super::request::{Direction, Request};
use super::slot::{Completer, OwnedSlot, SlotRef};
use super::wire::{CANCEL, CANCELLED};
use super::{Address, Tags};
use crate::Result;
use crate::am::{Data, Header};
use crate::memory::Span;

/// The bits of a serial number that a [`SendId`] keeps. The rest are taken to be the latest that fit.
const KEPT_BITS: u32 = 25;

/// Names a send, so that it can be [cancelled](crate::raw::cancel_send) even though it was complete at once. After 33
/// million further sends to the same rank, it names one of those.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendId(u64);

impl SendId {
    /// It is never zero, and has at most 42 bits in a job of under 131,072 ranks.
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// The inverse of [`to_bits`](Self::to_bits).
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    pub(crate) fn peer(self) -> usize {
        ((self.0 >> KEPT_BITS) as usize).wrapping_sub(1)
    }
}

impl Envelope {
    /// The low half of a program's message's identity is odd if it is the hash of a type, and else twice a serial number.
    /// Zero is no number.
    pub fn serial(&self) -> Option<u32> {
        Some(self.identity as u32).filter(|&low| low != 0 && low % 2 == 0)
    }
}

impl Tags {
    /// Gives a message of no type its serial number.
    #[inline(always)]
    pub fn number(&self, to: &mut Address) -> SendId {
        let count = self.credit.get(to.peer).numbered.fetch_add(1, Relaxed).wrapping_add(1);
        to.identity |= u64::from(count << 1);
        SendId((to.peer as u64 + 1) << KEPT_BITS | u64::from(count % (1 << KEPT_BITS)))
    }

    /// Has the receiver drop a message unless a receive has matched it, and returns whether it did.
    #[track_caller]
    pub fn cancel_numbered(&self, send: SendId) -> Result<bool> {
        let (peer, slot) = (send.peer(), SlotRef::Owned(OwnedSlot::new()));
        let latest = self.credit.get(peer).numbered.load(Relaxed);
        let serial = latest.wrapping_sub(latest.wrapping_sub(send.0 as u32) % (1 << KEPT_BITS)) << 1;
        // The answer is awaited as an announced send's would be, by one that is never announced.
        // SAFETY: the request withdraws the completer when it is dropped.
        let id = self.state.lock().announce(peer, Span::EMPTY, unsafe { Completer::new(&slot) }, false);
        let header = Header { kind: CANCEL, op: 1, offset: serial.into(), ticket: id, ..Header::default() };
        Request::new(self, slot, Direction::Send { peer, id }).ask_to_cancel(header)
    }

    /// Answers a `CANCEL`.
    pub(super) fn handle_cancel(&self, state: &mut State, from: usize, header: &Header) {
        let answer = |ticket, is_dropped: bool| {
            let header = Header { kind: CANCELLED, op: is_dropped.into(), ticket, ..Header::default() };
            self.worker.reply(from, header, Data::NONE);
        };
        if header.op == 0 {
            let may_retract = !self.has_asked_for(from, header.ticket);
            return answer(header.ticket, may_retract && state.retract(header.context, from, header.ticket));
        }
        let message = state.take_numbered(from, header.offset as u32);
        if let Some(Unexpected { body: Body::Announced(offer), .. }) = &message {
            answer(offer.id, true);
        }
        answer(header.ticket, message.map(|message| self.drop_message(message)).is_some());
    }
}
