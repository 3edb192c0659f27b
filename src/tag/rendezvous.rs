//! The rendezvous: the sender announces a message, and sends its data when the receiver asks.

use super::matching::{Announced, Envelope, Offer, Posted, State, is_collective};
use super::pieces::ON_GPU;
use super::rendezvous_rdma::{self, Placement};
use super::request::{Direction, Request};
use super::slot::{Completer, Outcome, OwnedSlot, SlotRef};
use super::wire::{CLEAR_TO_SEND, DATA, READY_TO_SEND, WITHDRAWN, ZERO_COPY_DATA};
use super::{Address, EAGER_LIMIT, Tags, rendezvous_cma};
use crate::am::{Data, Header};
use crate::endpoint::Members;
use crate::memory::Span;
use crate::{Error, Result};

impl Tags {
    #[inline(never)]
    pub(super) unsafe fn announce(&self, to: Address, header: Header, data: Span<'_>) -> Result<Request<'_>> {
        let Address { peer, may_zero_copy, .. } = to;
        let slot = SlotRef::Owned(OwnedSlot::new());
        // SAFETY: the request withdraws both when it is dropped, and the caller vouches for the span until then.
        let (lent, completer) = unsafe { (Span::new(data.as_ptr(), data.len()), Completer::new(&slot)) };
        let id = self.state.lock().announce(peer, lent, completer, may_zero_copy);
        let request = Request::new(self, slot, Direction::Send { peer, id });
        self.worker.send_now(
            peer,
            Header { kind: READY_TO_SEND, ..header },
            Data::of(&[id, data.len() as u64, data.as_ptr().expose_provenance() as u64]),
        )?;
        Ok(request)
    }

    pub(super) fn clear_to_send(&self, state: &mut State, posted: Posted, envelope: Envelope, offer: Offer) {
        let Some(posted) = self.match_unmatched(state, posted, envelope, offer.id) else { return };
        if posted.into.addr() == ON_GPU {
            return self.gpu.fetch(state, posted, envelope, offer);
        }
        let len = envelope.len.min(posted.capacity);
        // Data in GPU memory comes in frames.
        let direct = if offer.address == ON_GPU { 0 } else { len };
        let from = (envelope.source, offer.address);
        // Collectives are no quicker for attaching.
        let is_swapping = state.is_sending() && !is_collective(posted.filter.context);
        // SAFETY: a posted buffer is writable until it is withdrawn, which takes the lock that we hold.
        let is_pulled = unsafe { rendezvous_cma::pull(&self.worker, is_swapping, from, posted.into, direct) };
        let wanted = if is_pulled { 0 } else { len as u64 };
        // SAFETY: a request that is dropped before its data has come revokes the placement.
        let placement = unsafe {
            Placement::new(&self.worker, envelope.source, posted.into, direct.min(wanted as usize))
        };
        let words = placement.as_ref().map(|placement| placement.words);
        let ticket = state.expect(posted, envelope, placement);
        let header =
            Header { kind: CLEAR_TO_SEND, context: offer.id, offset: wanted, ticket, ..Header::default() };
        // If the sender is lost, the receive's wait says so.
        let _ = self.worker.send_now(envelope.source, header, Data::of(words.as_slice()));
        // An empty message's envelope is all of it, so its receive need not wait for the answer.
        if envelope.len == 0 {
            state.arrived(ticket);
        }
    }

    pub(super) fn send_data(
        &self,
        state: &mut State,
        from: usize,
        clear_to_send: &Header,
        place: Option<[u64; 2]>,
    ) {
        if let Some(buffer) =
            state.announced_mut(clear_to_send.context, from).and_then(|send| send.gpu.as_ref())
        {
            return self.gpu.serve_whole(buffer, from, clear_to_send);
        }
        let header =
            Header { kind: DATA, flags: Header::BULK, ticket: clear_to_send.ticket, ..Header::default() };
        // Zero copy moves work to the receiver, which gains nothing if both ranks are receiving.
        if clear_to_send.offset >= Header::UNCOPIED_FROM as u64
            && self.is_over_tcp(from)
            && !state.is_receiving()
            && let Some(data) = state.lend_announced(clear_to_send.context, from)
        {
            let flags = Header::BULK | Header::UNCOPIED;
            let header = Header { kind: ZERO_COPY_DATA, flags, context: clear_to_send.context, ..header };
            return self.worker.reply(
                from,
                header,
                Data::Lent(data.part(0, clear_to_send.offset as usize), None),
            );
        }
        let Some(Announced { data, completer, .. }) = state.take_announced(clear_to_send.context, from)
        else {
            // A program often gives its sends up because a rank died, which the receiver may not know yet.
            let loss = self.worker.peer_status.member_to_blame(&Members::World(self.worker.size));
            let offset = loss.as_ref().and_then(Error::rank).map_or(0, |rank| rank as u64 + 1);
            let text = loss.map(|loss| loss.to_string()).unwrap_or_default();
            let text = &text.as_bytes()[..text.len().min(EAGER_LIMIT)];
            return self.worker.reply(
                from,
                Header { kind: WITHDRAWN, flags: 0, offset, ..header },
                Data::of(text),
            );
        };
        let header = place.map_or(header, |words| rendezvous_rdma::placed(header, words));
        if let Ok(ticket) =
            self.worker.send(from, header, Data::Lent(data.part(0, clear_to_send.offset as usize), None))
        {
            completer.complete(Outcome::Sent { ticket });
        }
    }
}
