//! The receiver's side of messages into GPU memory: it chooses the path, asks for the data, and unpacks it.

mod mapped;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mapped::{Batched, MappingKey};
use rustc_hash::{FxHashMap, FxHashSet};

use super::engine::Shared;
use super::{GpuBuffer, PIECE_BYTES, TAKEN};
use crate::am::{Data, Header};
use crate::cuda::ipc::{Export, Mapping};
use crate::cuda::kernels::Packing::Unpack;
use crate::cuda::{Address, Event, Slot};
use crate::memory::Span;
use crate::tag::slot::{Completer, Outcome};
use crate::tag::{ASK, CLEAR_TO_SEND, Envelope};
use crate::{Error, Result};

/// The bytes of messages that a rank has received into GPU memory, by their path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// Copied once, from the sender's own buffer, through CUDA IPC.
    pub in_place: u64,
    /// Copied from a bounce buffer on the sender's GPU, through CUDA IPC.
    pub ipc: u64,
    /// Written to this GPU by the adapter: GPUDirect RDMA.
    pub rdma: u64,
    /// Copied from pinned host memory.
    pub staged: u64,
}

/// An announced message that a receive has matched.
pub(super) struct Receive {
    pub buffer: Arc<GpuBuffer>,
    pub peer: usize,
    /// The sender's id for it.
    pub id: u64,
    /// The bytes that the buffer does not have yet.
    pub left: usize,
}

/// An eager message that a receive has matched.
pub(super) struct Upload {
    pub buffer: Arc<GpuBuffer>,
    pub bytes: Vec<u8>,
    pub completer: Completer,
    pub envelope: Envelope,
}

/// A piece that has been asked for. Its slot is kept until the answer, even if the receive is given up.
struct Asked {
    ticket: u64,
    range: Range<usize>,
    slot: Slot,
}

/// A piece that the GPU is unpacking.
struct Unpacking {
    buffer: Arc<GpuBuffer>,
    len: usize,
    /// `None` once its receive has been given up.
    purpose: Option<Purpose>,
    source: Source,
    event: Arc<Event>,
}

enum Purpose {
    Upload(Completer, Envelope),
    Receive { ticket: u64 },
}

enum Source {
    Slot(Slot),
    Mapped { peer: usize, number: u64, is_in_place: bool },
}

#[derive(Default)]
pub(super) struct Receives {
    /// By our id for them, their ticket.
    matched: FxHashMap<u64, Receive>,
    uploads: VecDeque<Upload>,
    /// The ranges that are still to be asked for in pieces, with their ticket.
    wanted: VecDeque<(u64, Range<usize>)>,
    /// By sender and number.
    asked: FxHashMap<(usize, u64), Asked>,
    last_number: u64,
    /// Such a copy takes about as long as starting it, so those that are offered together share a launch and an event.
    /// They are all for one device.
    batch: Vec<Batched>,
    unpacking: VecDeque<Unpacking>,
    mappings: FxHashMap<MappingKey, (Export, Mapping)>,
    /// The peers whose memory a device cannot map, and whether that is only so of buffers that they offer in place.
    unmappable: FxHashSet<(usize, usize, bool)>,
    pub received: Received,
}

impl Receives {
    /// Slots that wait for an answer do not count, since a frame brings that.
    pub fn is_busy(&self) -> bool {
        !self.unpacking.is_empty()
    }

    pub fn add_upload(&mut self, upload: Upload) {
        self.uploads.push_back(upload);
    }

    pub fn add(&mut self, shared: &Shared<'_>, ticket: u64, receive: Receive, is_from_gpu: bool) {
        let (worker, range) = (&shared.tags.worker, 0..receive.left);
        let is_near = receive.peer == worker.rank
            || worker.route(receive.peer).is_some_and(|route| route.neighbour.is_some());
        self.matched.insert(ticket, receive);
        match () {
            () if range.is_empty() => self.end(shared, ticket, None),
            () if is_from_gpu && is_near && worker.settings.shortcuts => {
                self.ask_mapped(shared, ticket, range, true)
            }
            () => self.wanted.push_back((ticket, range)),
        }
    }

    fn take_asked(&mut self, shared: &Shared<'_>, peer: usize, number: u64) -> Option<Asked> {
        shared.engine.inbox.lock().landings.remove(&(peer, number));
        self.asked.remove(&(peer, number))
    }

    pub fn unpack_landed(&mut self, shared: &Shared<'_>, peer: usize, number: u64) {
        let Some(Asked { ticket, range, slot }) = self.take_asked(shared, peer, number) else { return };
        let Some(buffer) = self.matched.get(&ticket).map(|receive| receive.buffer.clone()) else { return };
        match if slot.buffer.is_on_gpu() { buffer.device.flush_rdma_writes() } else { Ok(()) } {
            Ok(()) => self.start(
                shared,
                buffer,
                (slot.address(), range),
                Purpose::Receive { ticket },
                Source::Slot(slot),
            ),
            Err(error) => self.end(shared, ticket, Some(error)),
        }
    }

    /// The sender has given a message up. Its answer to being cleared says why.
    pub fn gone(&mut self, shared: &Shared<'_>, peer: usize, [number, ticket]: [u64; 2]) {
        self.take_asked(shared, peer, number);
        if self.matched.get(&ticket).is_some_and(|receive| receive.peer == peer) {
            self.end(shared, ticket, None);
        }
    }

    pub fn peer_lost(&mut self, shared: &Shared<'_>, peer: usize) {
        shared.engine.inbox.lock().landings.retain(|key, _| key.0 != peer);
        self.asked.retain(|key, _| key.0 != peer);
        self.matched.retain(|_, receive| receive.peer != peer);
        self.close_mappings(shared, |key| key.0 == peer);
        shared.engine.needs_to_collect.store(true, Relaxed);
    }

    /// Returns once the GPU no longer writes to a request's buffer.
    pub fn withdraw(&mut self, shared: &Shared<'_>, request: usize) {
        self.uploads.retain(|upload| upload.buffer.request != request);
        self.forget_pieces(shared, request);
        if let Some((&ticket, _)) = self.matched.iter().find(|(_, receive)| receive.buffer.request == request)
        {
            self.end(shared, ticket, None);
        }
    }

    fn await_pieces(&self, is_awaited: impl Fn(&Unpacking) -> bool) {
        let pending =
            self.unpacking.iter().filter(|piece| is_awaited(piece) && piece.event.outcome().is_none());
        pending.for_each(|piece| piece.buffer.device.bounce(Unpack).await_pieces());
    }

    fn forget_pieces(&mut self, shared: &Shared<'_>, request: usize) {
        self.start_batch(shared);
        self.await_pieces(|piece| piece.buffer.request == request);
        self.unpacking
            .iter_mut()
            .filter(|piece| piece.buffer.request == request)
            .for_each(|piece| piece.purpose = None);
    }

    /// Stops writing to a receive's buffer, and clears its sender for no bytes. The answer completes the receive, unless
    /// `failure` does.
    fn end(&mut self, shared: &Shared<'_>, ticket: u64, failure: Option<Error>) {
        let Some(Receive { buffer, peer, id, left }) = self.matched.remove(&ticket) else { return };
        if left > 0 {
            self.forget_pieces(shared, buffer.request);
        }
        if let Some(error) = failure {
            shared.tags.state.lock().withdrawn(ticket, error);
        }
        let header = Header { kind: CLEAR_TO_SEND, context: id, ticket, ..Header::default() };
        _ = shared.tags.worker.send_now(peer, header, Data::NONE);
    }

    fn start(
        &mut self,
        shared: &Shared<'_>,
        buffer: Arc<GpuBuffer>,
        (from, range): (Address, Range<usize>),
        purpose: Purpose,
        source: Source,
    ) {
        let (to, len) = ((buffer.base, &buffer.layout, range.start), range.len());
        // SAFETY: the source is kept until the event is reached, and a request that is dropped waits in `withdraw`.
        let started = unsafe { buffer.device.start_piece(Unpack, to, (from, len)) };
        self.follow(shared, (buffer, len), purpose, source, started.map(Arc::new));
    }

    fn follow(
        &mut self,
        shared: &Shared<'_>,
        (buffer, len): (Arc<GpuBuffer>, usize),
        purpose: Purpose,
        source: Source,
        started: Result<Arc<Event>>,
    ) {
        match started {
            Ok(event) => {
                self.unpacking.push_back(Unpacking { buffer, len, purpose: Some(purpose), source, event })
            }
            Err(error) => {
                source.release(shared);
                self.conclude(shared, purpose, Err(error));
            }
        }
    }

    /// Takes note of a piece's bytes, or of its failure.
    fn conclude(&mut self, shared: &Shared<'_>, purpose: Purpose, outcome: Result<usize>) {
        match (purpose, outcome) {
            (Purpose::Upload(completer, envelope), outcome) => {
                let _nothing_arrives = shared.tags.state.lock();
                completer.complete(outcome.map_or_else(Outcome::Withdrawn, |_| Outcome::Received(envelope)));
            }
            (Purpose::Receive { ticket }, Ok(len)) => {
                let Some(receive) = self.matched.get_mut(&ticket) else { return };
                receive.left = receive.left.saturating_sub(len);
                if receive.left == 0 {
                    self.end(shared, ticket, None);
                }
            }
            (Purpose::Receive { ticket }, Err(error)) => self.end(shared, ticket, Some(error)),
        }
    }

    /// Returns whether anything has happened.
    pub fn advance(&mut self, shared: &mut Shared<'_>) -> bool {
        let mut has_moved = false;
        while let Some(outcome) = self.unpacking.front().and_then(|piece| piece.event.outcome())
            && let Some(Unpacking { len, purpose, source, .. }) = self.unpacking.pop_front()
        {
            *match &source {
                Source::Mapped { is_in_place: true, .. } => &mut self.received.in_place,
                Source::Mapped { .. } => &mut self.received.ipc,
                Source::Slot(slot) if slot.buffer.is_on_gpu() => &mut self.received.rdma,
                Source::Slot(_) => &mut self.received.staged,
            } += len as u64;
            source.release(shared);
            purpose
                .into_iter()
                .for_each(|purpose| self.conclude(shared, purpose, outcome.clone().map(|()| len)));
            has_moved = true;
        }
        while self.start_upload(shared) || self.ask_for_piece(shared) {
            has_moved = true;
        }
        has_moved
    }

    /// Returns false if there is none, or no room for it.
    fn start_upload(&mut self, shared: &Shared<'_>) -> bool {
        let room = |upload: &Upload| upload.buffer.device.bounce(Unpack).pinned.take(upload.bytes.len());
        let Some(slot) = self.uploads.front().and_then(room) else { return false };
        let Some(Upload { buffer, bytes, completer, envelope }) = self.uploads.pop_front() else {
            return false;
        };
        // SAFETY: the slot is pinned host memory, with room for the bytes.
        unsafe { Span::of(&bytes).copy_to(slot.address() as *mut u8) };
        self.start(
            shared,
            buffer,
            (slot.address(), 0..bytes.len()),
            Purpose::Upload(completer, envelope),
            Source::Slot(slot),
        );
        true
    }

    /// Returns false if none is wanted, or there is no room for it.
    fn ask_for_piece(&mut self, shared: &mut Shared<'_>) -> bool {
        let Some((ticket, wanted)) = self.wanted.front().cloned() else { return false };
        let Some(Receive { buffer, peer, id, .. }) = self.matched.get(&ticket) else {
            return self.wanted.pop_front().is_some();
        };
        let range = wanted.start..wanted.end.min(wanted.start + PIECE_BYTES);
        let (bounce, key) =
            match shared.exposures.register(&shared.tags.worker, *peer, &buffer.device, Unpack) {
                Some((bounce, registration)) => (bounce, Some(registration.for_peer())),
                None => (buffer.device.bounce(Unpack).pinned.clone(), None),
            };
        let Some(slot) = bounce.take(range.len()) else { return false };
        self.last_number += 1;
        let place = key.map_or([0; 2], |key| [slot.address(), key.into()]);
        if key.is_none() {
            shared
                .engine
                .inbox
                .lock()
                .landings
                .insert((*peer, self.last_number), (slot.address(), range.len()));
        }
        let header =
            Header { kind: ASK, context: *id, offset: ticket, ticket: self.last_number, ..Header::default() };
        let words = [range.start as u64, range.len() as u64, place[0], place[1]];
        // If the sender is lost, the receive's wait says so.
        let is_sent = shared.tags.worker.send_now(*peer, header, Data::of(&words)).is_ok();
        self.wanted.pop_front();
        if is_sent && range.end < wanted.end {
            self.wanted.push_front((ticket, range.end..wanted.end));
        }
        let peer = *peer;
        self.asked.insert((peer, self.last_number), Asked { ticket, range, slot });
        if !is_sent {
            self.take_asked(shared, peer, self.last_number);
        }
        true
    }
}

impl Source {
    fn release(self, shared: &Shared<'_>) {
        if let Self::Mapped { peer, number: number @ 1.., .. } = self {
            _ = shared.tags.worker.send_now(
                peer,
                Header { kind: TAKEN, ticket: number, ..Header::default() },
                Data::NONE,
            );
        }
    }
}
