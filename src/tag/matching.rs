//! The queues in which messages and receives wait for each other.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::GpuBuffer;
use super::contexts::Contexts;
use super::queue::{Key, Keyed, Queue};
use super::reassembly::Reassembly;
use super::rendezvous_rdma::Placement;
use super::slot::{Completer, Outcome, Slot};
use crate::Error;
use crate::am::{Handled, Header, Payload};
use crate::memory::Span;

/// A team has an even context for its program's messages, and the next for its collectives.
pub(super) fn is_collective(context: u64) -> bool {
    context & 1 == 1
}

/// The even context, under which the team that has `context` is known.
fn team_of(context: u64) -> u64 {
    context & !1
}

/// Which messages a receive takes. `None` matches anything.
#[derive(Clone, Copy)]
pub(crate) struct Filter {
    pub context: u64,
    pub source: Option<usize>,
    pub tag: Option<u64>,
}

impl Filter {
    #[inline]
    pub(super) fn admits(&self, envelope: &Envelope) -> bool {
        self.source.is_none_or(|source| source == envelope.source)
            && self.tag.is_none_or(|tag| tag == envelope.tag)
    }

    #[inline]
    fn key(&self) -> Key {
        Key::Pattern(self.source, self.tag)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Envelope {
    pub source: usize,
    pub tag: u64,
    pub identity: u64,
    /// The bytes that were sent, which may be more than were taken.
    pub len: usize,
}

impl Envelope {
    /// The keys of the filters that admit it.
    #[inline]
    fn keys(&self) -> [Key; 4] {
        let (source, tag) = (Some(self.source), Some(self.tag));
        [
            Key::Pattern(source, tag),
            Key::Pattern(source, None),
            Key::Pattern(None, tag),
            Key::Pattern(None, None),
        ]
    }
}

pub(super) struct Posted {
    pub filter: Filter,
    pub into: *mut u8,
    pub capacity: usize,
    pub completer: Completer,
}

// SAFETY: the buffer is lent to whichever thread holds the state's lock.
unsafe impl Send for Posted {}

impl Keyed for Posted {
    fn keys(&self) -> impl IntoIterator<Item = Key> {
        [self.filter.key(), Key::Slot(self.completer.address())]
    }
}

pub(super) struct Unexpected {
    pub envelope: Envelope,
    pub body: Body,
}

impl Keyed for Unexpected {
    fn keys(&self) -> impl IntoIterator<Item = Key> {
        self.envelope.keys().into_iter().chain(self.offer_key()).chain(self.serial_key())
    }
}

impl Unexpected {
    fn serial_key(&self) -> Option<Key> {
        Some(Key::Serial(self.envelope.source, self.envelope.serial()?))
    }

    fn offer_key(&self) -> Option<Key> {
        let Body::Announced(offer) = &self.body else { return None };
        Some(Key::Offer(self.envelope.source, offer.id))
    }
}

pub(super) enum Body {
    Eager(Box<[u8]>),
    Announced(Offer),
}

/// A message whose data is still with its sender.
pub(super) struct Offer {
    pub id: u64,
    /// In the sender's address space.
    pub address: usize,
}

/// A send whose data the receiver has yet to take.
pub(super) struct Announced {
    peer: usize,
    pub data: Span<'static>,
    pub completer: Completer,
    may_zero_copy: bool,
    /// Whether the data has been lent to the endpoint for a zero-copy send.
    pub is_lent: bool,
    /// Set, in place of `data`, if that is in GPU memory.
    pub gpu: Option<Arc<GpuBuffer>>,
}

/// Both in order of arrival. Nothing in one matches anything in the other.
#[derive(Default)]
struct Queues {
    posted: Queue<Posted>,
    unexpected: Queue<Unexpected>,
}

#[derive(Default)]
pub(super) struct State {
    pub contexts: Contexts,
    /// By context.
    queues: FxHashMap<u64, Queues>,
    announced: FxHashMap<u64, Announced>,
    /// Our receives that have asked for their data.
    expected: FxHashMap<u64, (Posted, Envelope, Option<Placement>)>,
    last_id: u64,
    /// By sender.
    pub reassemblies: FxHashMap<usize, Reassembly>,
}

impl State {
    /// Queues a receive, or gives it back with the waiting message that it takes.
    #[inline(always)]
    pub fn post(&mut self, posted: Posted) -> Option<(Posted, Unexpected)> {
        let (filter, queues) = (posted.filter, self.queues.entry(posted.filter.context).or_default());
        if !queues.unexpected.is_empty()
            && let Some(message) =
                queues.unexpected.take(|message| filter.admits(&message.envelope), || [filter.key()])
        {
            return Some((posted, message));
        }
        queues.posted.push(posted);
        None
    }

    #[inline(always)]
    pub fn take_posted(&mut self, context: u64, envelope: &Envelope) -> Option<Posted> {
        self.queues
            .get_mut(&context)?
            .posted
            .take(|posted| posted.filter.admits(envelope), || envelope.keys())
    }

    /// The receive that [`take_posted`](Self::take_posted) would give.
    pub fn find_posted(&mut self, context: u64, envelope: &Envelope) -> Option<&Posted> {
        self.queues.get_mut(&context)?.posted.find(|posted| posted.filter.admits(envelope), &envelope.keys())
    }

    /// Whether a new receive would get the next message that it admits: no receive is posted, and no message waits.
    #[inline]
    pub fn are_queues_empty(&self, filter: Filter) -> bool {
        self.queues
            .get(&filter.context)
            .is_none_or(|queues| queues.posted.is_empty() && queues.unexpected.is_empty())
    }

    /// Withdraws a receive that no message has matched, and returns whether it was one.
    pub fn unpost(&mut self, context: u64, slot: &Slot) -> bool {
        let Some(Queues { posted, .. }) = self.queues.get_mut(&context) else { return false };
        posted
            .take(|posted| posted.completer.is_for(slot), || [Key::Slot(std::ptr::from_ref(slot).addr())])
            .is_some()
    }

    /// Queues an unexpected message, or gives it back if its context is closed.
    pub fn keep(&mut self, context: u64, message: Unexpected) -> Option<Unexpected> {
        match self.queues.get_mut(&context) {
            Some(queues) => queues.unexpected.push(message),
            None if self.contexts.admit(team_of(context)) => self.set_aside(context, message),
            None => return Some(message),
        }
        None
    }

    pub fn set_aside(&mut self, context: u64, message: Unexpected) {
        self.queues.entry(context).or_default().unexpected.push(message);
    }

    #[inline]
    pub fn take_unexpected(&mut self, filter: Filter) -> Option<Unexpected> {
        let queue = &mut self.queues.get_mut(&filter.context)?.unexpected;
        queue.take(|message| filter.admits(&message.envelope), || [filter.key()])
    }

    /// Drops an announced message that no receive has matched, and returns whether none ever will.
    pub fn retract(&mut self, context: u64, source: usize, id: u64) -> bool {
        let key = Key::Offer(source, id);
        match self.queues.get_mut(&context) {
            Some(queues) => {
                queues.unexpected.take(|message| message.offer_key() == Some(key), || [key]).is_some()
            }
            None => !self.contexts.admit(team_of(context)),
        }
    }

    /// Takes the waiting message with a serial number, whatever its team.
    pub fn take_numbered(&mut self, source: usize, serial: u32) -> Option<Unexpected> {
        let key = Key::Serial(source, serial);
        let mut of_programs = self.queues.iter_mut().filter(|&(&context, _)| !is_collective(context));
        of_programs.find_map(|(_, queues)| {
            queues.unexpected.take(|message| message.serial_key() == Some(key), || [key])
        })
    }

    /// Handles the receiver's answer to a `CANCEL`.
    pub fn finish_cancel(&mut self, id: u64, peer: usize, is_retracted: bool) {
        match self.announced.get(&id).filter(|send| send.peer == peer) {
            Some(send) if send.is_lent || !is_retracted => send.completer.note_match(peer, id),
            Some(_) => self
                .announced
                .remove(&id)
                .into_iter()
                .for_each(|send| send.completer.complete(Outcome::Cancelled)),
            None => {}
        }
    }

    pub fn peek(&mut self, filter: Filter) -> Option<Envelope> {
        let queue = &mut self.queues.get_mut(&filter.context)?.unexpected;
        Some(queue.find(|message| filter.admits(&message.envelope), &[filter.key()])?.envelope)
    }

    pub fn forget(&mut self, context: u64) -> impl Iterator<Item = Unexpected> + use<> {
        self.queues.remove(&context).unwrap_or_default().unexpected.into_entries()
    }

    /// Keeps a send until it is asked for, and returns its id.
    pub fn announce(
        &mut self,
        peer: usize,
        data: Span<'static>,
        completer: Completer,
        may_zero_copy: bool,
    ) -> u64 {
        self.last_id += 1;
        self.announced.insert(
            self.last_id,
            Announced { peer, data, completer, may_zero_copy, is_lent: false, gpu: None },
        );
        self.last_id
    }

    pub fn lend_announced(&mut self, id: u64, peer: usize) -> Option<Span<'static>> {
        let send = self.announced.get_mut(&id).filter(|send| send.peer == peer && send.may_zero_copy)?;
        send.is_lent = true;
        Some(send.data)
    }

    pub fn announced_mut(&mut self, id: u64, peer: usize) -> Option<&mut Announced> {
        self.announced.get_mut(&id).filter(|send| send.peer == peer)
    }

    pub fn take_announced(&mut self, id: u64, peer: usize) -> Option<Announced> {
        self.announced.get(&id).filter(|send| send.peer == peer)?;
        self.announced.remove(&id)
    }

    /// Keeps a matched receive until its data comes, and returns its id.
    pub fn expect(&mut self, posted: Posted, envelope: Envelope, placement: Option<Placement>) -> u64 {
        self.last_id += 1;
        posted.completer.note_match(envelope.source, self.last_id);
        self.expected.insert(self.last_id, (posted, envelope, placement));
        self.last_id
    }

    /// Whether any announced send waits to be asked for its data.
    pub fn is_sending(&self) -> bool {
        !self.announced.is_empty()
    }

    /// Whether any matched receive waits for its data.
    pub fn is_receiving(&self) -> bool {
        !self.expected.is_empty()
    }

    pub fn take_expected(&mut self, id: u64) -> Option<Posted> {
        self.expected.remove(&id).map(|(posted, ..)| posted)
    }

    /// Lets the rest of a matched message be thrown away.
    pub fn stop_expecting(&mut self, id: u64) {
        self.expected.remove(&id);
    }

    pub fn land(&mut self, header: &Header, payload: &mut Payload<'_>) -> Handled {
        let Some((posted, ..)) = self.expected.get(&header.ticket) else { return Handled::Done };
        if header.offset.saturating_add(header.len.into()) > posted.capacity as u64 {
            return Handled::Garbled;
        }
        // SAFETY: the range lies in the buffer, which is writable until it is withdrawn from here.
        unsafe { payload.land(posted.into.add(header.offset as usize)) };
        Handled::Done
    }

    /// Whether the sender of a matched message may write the buffer itself.
    pub fn is_placing(&self, id: u64) -> bool {
        self.expected.get(&id).is_some_and(|(.., placement)| placement.is_some())
    }

    /// Completes a receive whose data is all there.
    pub fn arrived(&mut self, id: u64) {
        if let Some((posted, envelope, placement)) = self.expected.remove(&id) {
            drop(placement);
            posted.completer.complete(Outcome::Received(envelope));
        }
    }

    pub fn withdrawn(&mut self, id: u64, error: Error) {
        if let Some((posted, _, placement)) = self.expected.remove(&id) {
            drop(placement);
            posted.completer.complete(Outcome::Withdrawn(error));
        }
    }
}
