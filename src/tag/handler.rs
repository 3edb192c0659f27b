//! What the tag protocol does with each frame that arrives.

use super::matching::{Body, Envelope, Offer};
use super::rendezvous_rdma::MAY_BE_BUFFERED;
use super::wire::*;
use super::{EAGER_LIMIT, Tags};
use crate::am::{Data, Handled, Handler, Header, Payload};
use crate::{Error, ErrorKind};

impl Handler for Tags {
    fn handle(&self, from: usize, header: &Header, payload: &mut Payload<'_>) -> Handled {
        let envelope = |len| Envelope { source: from, tag: header.offset, identity: header.ticket, len };
        let mut state = self.state.lock();
        match (header.kind, header.has(Header::BULK)) {
            (EAGER, false) => {
                self.deliver(&mut state, header.context, envelope(payload.bytes().len()), payload.bytes())
            }
            (EAGER, true) => return self.handle_long_eager(&mut state, from, header, payload),
            (READY_TO_SEND, false) => {
                let Some([id, len, address]) = payload.words() else { return Handled::Garbled };
                let (envelope, offer) = (envelope(len as usize), Offer { id, address: address as usize });
                if header.op == MAY_BE_BUFFERED && envelope.len > EAGER_LIMIT {
                    return Handled::Garbled;
                }
                let posted = state.take_posted(header.context, &envelope);
                match (header.op, &posted) {
                    (MAY_BE_BUFFERED, Some(_)) => self.refund(envelope),
                    (MAY_BE_BUFFERED, None) => self.ask_for_unmatched(envelope, id),
                    _ => {}
                }
                match posted {
                    Some(posted) => self.clear_to_send(&mut state, posted, envelope, offer),
                    None => self.keep(&mut state, header.context, envelope, Body::Announced(offer)),
                }
            }
            (CLEAR_TO_SEND, false) => {
                let place = payload
                    .words()
                    .filter(|_| self.worker.route(from).is_some_and(|route| route.connection.is_some()));
                self.send_data(&mut state, from, header, place);
            }
            (DATA, false) if header.has(Header::PLACED) => state.arrived(header.ticket),
            (DATA | ZERO_COPY_DATA, true) => match state.land(header, payload) {
                Handled::Done if !(header.is_last() && payload.is_complete()) => {}
                Handled::Done if header.kind == DATA => state.arrived(header.ticket),
                Handled::Done => {
                    let Header { context, ticket, .. } = *header;
                    self.worker.reply(
                        from,
                        Header { kind: CLEAR_TO_SEND, context, ticket, ..Header::default() },
                        Data::NONE,
                    );
                }
                handled => return handled,
            },
            (WITHDRAWN, false) => {
                let mut message = format!("rank {from} gave a message up before it was received");
                let dead = (header.offset as usize).checked_sub(1).filter(|&rank| rank < self.worker.size);
                if let Some(dead) = dead {
                    message = format!("{message}, after {}", String::from_utf8_lossy(payload.bytes()));
                    self.worker.peer_status.hear_of_loss(dead, &message);
                }
                state.withdrawn(
                    header.ticket,
                    Error::caused_by(ErrorKind::PeerFailed, dead.unwrap_or(from), message),
                );
            }
            (CANCEL, false) => self.handle_cancel(&mut state, from, header),
            (CANCELLED, false) => state.finish_cancel(header.ticket, from, header.op == 1),
            (UNMATCHED, false) => self.send_unmatched(&mut state, from, header.ticket),
            (UNMATCHED_DATA, false) => {
                self.receive_unmatched(&mut state, from, header.ticket, payload.bytes())
            }
            (CREDIT, false) => self.repay(from, header.offset as usize),
            (SUBSET_QUERY | SUBSET_ID, false) => {
                return self.handle_subset_message(from, header, payload.bytes());
            }
            _ => return self.handle_piece(&mut state, from, header, payload),
        }
        Handled::Done
    }

    /// Requests need nothing here: their waits find the loss in the worker's peer status.
    fn peer_lost(&self, rank: usize) {
        self.requery_after_loss(rank);
        self.gpu.peer_lost(rank);
    }

    fn contexts_revoked(&self) {
        self.close_revoked();
    }
}
