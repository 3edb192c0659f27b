//! The sender's side of messages from GPU memory: it packs what is asked for into bounce buffers, and passes that on.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Zeroable;
use rustc_hash::FxHashMap;

use super::engine::Shared;
use super::{GpuBuffer, MAPPED, MappedPiece, PIECE_BYTES, UNMAP};
use crate::Error;
use crate::am::{Data, Header};
use crate::cuda::ipc::Export;
use crate::cuda::kernels::Packing::Pack;
use crate::cuda::{Address, Event, Segment, Slot};
use crate::endpoint::bounce_rdma::{BufferKey, SlotWrite};
use crate::memory::Span;
use crate::tag::slot::Outcome;
use crate::tag::{DATA, DATA_PART, GONE, PIECE, WRITTEN, rendezvous_rdma};

/// A copy within a GPU takes less time than starting it unless it has about this length.
const MAPPED_PIECE_BYTES: usize = 2 << 20;
/// How many jobs that find no room are passed over, so that one slow peer or path does not hold the others up.
const MAX_PASSED_OVER: usize = 8;

/// A range of a message that its receiver has asked for.
#[derive(Clone)]
pub(super) struct Job {
    pub buffer: Arc<GpuBuffer>,
    pub peer: usize,
    /// Its `context` is our id for the message.
    pub ask: Header,
    pub range: Range<usize>,
    pub way: Way,
}

#[derive(Clone, Copy)]
pub(super) enum Way {
    /// In frames, and the last of them ends the message.
    Whole,
    /// One piece, by RDMA to this address and key or else in frames.
    Piece(Option<[u64; 2]>),
    /// In GPU memory, for the receiver's device at this address.
    Mapped { device: u64 },
}

/// A piece that the GPU is packing.
struct Packed {
    job: Job,
    is_last: bool,
    slot: Slot,
    registration: Option<BufferKey>,
    event: Event,
}

/// A piece that the adapter is writing.
struct Write {
    peer: usize,
    number: u64,
    slot: SlotWrite,
}

#[derive(Default)]
pub(super) struct Sends {
    waiting: VecDeque<Job>,
    packing: VecDeque<Packed>,
    writing: Vec<Write>,
    /// The slots that receivers copy from, by peer and number.
    offered: FxHashMap<(usize, u64), Slot>,
    last_number: u64,
    /// The heap's segments that peers may have mapped, by peer and address. CUDA forbids freeing those, so any that are
    /// left when the job ends go with the process.
    lent: ManuallyDrop<FxHashMap<(usize, Address), Arc<Segment>>>,
}

impl Sends {
    pub fn is_busy(&self) -> bool {
        !(self.waiting.is_empty() && self.packing.is_empty() && self.writing.is_empty())
    }

    pub fn add(&mut self, shared: &mut Shared<'_>, job: Job) {
        if job.range.is_empty() {
            // The receiver has all that it wants, or has given up.
            self.withdraw(shared, job.buffer.request);
            return finish(shared, &job, Data::NONE);
        }
        if !self.offer_in_place(shared, &job) {
            self.waiting.push_back(job);
        }
    }

    /// Lets the receiver copy from the buffer itself, if that cannot be freed while the receiver has it mapped.
    fn offer_in_place(&mut self, shared: &Shared<'_>, job: &Job) -> bool {
        let (Job { buffer, peer, .. }, worker) = (job, &shared.tags.worker);
        let is_wanted = matches!(job.way, Way::Mapped { .. }) && job.ask.op == 1 && *peer != worker.rank;
        let Some(offset) = buffer.layout.as_contiguous().filter(|_| is_wanted) else { return false };
        let address = buffer.base.wrapping_add_signed(offset as i64) + job.range.start as u64;
        let export = match buffer.device.segment_at(address) {
            Some(segment) => segment.export(&buffer.device, address).inspect(|_| {
                self.lent.entry((*peer, segment.address())).or_insert_with(|| {
                    let (worker, peer) = (Arc::downgrade(worker), *peer);
                    let unmap = Header { kind: UNMAP, offset: segment.address(), ..Header::default() };
                    segment.when_unused(move || {
                        _ = worker.upgrade().map(|worker| worker.send_now(peer, unmap, Data::NONE))
                    });
                    segment.clone()
                });
            }),
            None if worker.settings.gpu_send_in_place => buffer.device.export(address).ok(),
            None => None,
        };
        export.inspect(|&export| offer(shared, job, 0, (address, export), true)).is_some()
    }

    pub fn taken(&mut self, peer: usize, number: u64) {
        self.offered.remove(&(peer, number));
    }

    pub fn unmapped(&mut self, shared: &Shared<'_>, peer: usize, address: Address) {
        self.lent.remove(&(peer, address));
        shared.engine.needs_to_collect.store(true, Relaxed);
    }

    pub fn peer_lost(&mut self, shared: &Shared<'_>, peer: usize) {
        self.waiting.retain(|job| job.peer != peer);
        self.offered.retain(|&(holder, _), _| holder != peer);
        if !shared.tags.worker.may_hold_gpu_memory(peer) {
            self.lent.retain(|&(holder, _), _| holder != peer);
        }
    }

    /// Returns once the GPU no longer reads a request's buffer. The pieces that it has read still go.
    pub fn withdraw(&mut self, shared: &Shared<'_>, request: usize) {
        self.waiting.retain(|job| {
            let is_withdrawn = job.buffer.request == request;
            if is_withdrawn {
                refuse(shared, job);
            }
            !is_withdrawn
        });
        if let Some(Packed { job, .. }) =
            self.packing.iter().rfind(|packed| packed.job.buffer.request == request)
        {
            job.buffer.device.bounce(Pack).await_pieces();
        }
    }

    fn fail(&mut self, shared: &Shared<'_>, job: &Job, error: Error) {
        let send = shared.tags.state.lock().take_announced(job.ask.context, job.peer);
        if let Some(send) = send {
            self.withdraw(shared, job.buffer.request);
            let _nothing_arrives = shared.tags.state.lock();
            send.completer.complete(Outcome::Withdrawn(error));
        }
        refuse(shared, job);
    }

    /// Returns whether anything has happened.
    pub fn advance(&mut self, shared: &mut Shared<'_>) -> bool {
        let mut has_moved = false;
        while let Some(outcome) = self.packing.front().and_then(|packed| packed.event.outcome())
            && let Some(packed) = self.packing.pop_front()
        {
            match outcome {
                Ok(()) => self.pass_on(shared, packed),
                Err(error) => self.fail(shared, &packed.job, error),
            }
            has_moved = true;
        }
        let writes = self.writing.len();
        self.writing.retain_mut(|write| !write.advance(shared));
        has_moved |= self.writing.len() < writes;

        let mut index = 0;
        while index < MAX_PASSED_OVER
            && let Some(mut job) = self.waiting.remove(index)
        {
            let is_started = self.start_piece(shared, &mut job);
            if !job.range.is_empty() {
                self.waiting.insert(index.min(self.waiting.len()), job);
            }
            index += usize::from(!is_started);
            has_moved |= is_started;
        }
        has_moved
    }

    /// Takes the next piece off the job's range, and returns false if there is no room for it.
    fn start_piece(&mut self, shared: &mut Shared<'_>, job: &mut Job) -> bool {
        let device = &job.buffer.device;
        let (mut bounce, mut most, mut registration) =
            (device.bounce(Pack).pinned.clone(), PIECE_BYTES, None);
        match job.way {
            Way::Whole | Way::Piece(None) => {}
            Way::Piece(Some(_)) => {
                if let Some(registered) =
                    shared.exposures.register(&shared.tags.worker, job.peer, device, Pack)
                {
                    (bounce, registration) = (registered.0, Some(registered.1));
                }
            }
            Way::Mapped { device: theirs } => {
                // A process cannot map its own memory, so only the same context reaches that.
                let is_own = job.peer == shared.tags.worker.rank;
                let on_gpu =
                    (!is_own || theirs == Arc::as_ptr(device) as u64).then(|| device.gpu_bounce_buffer(Pack));
                let Some(on_gpu) = on_gpu.flatten().filter(|buffer| is_own || buffer.export.is_some()) else {
                    offer(shared, job, 0, (0, Export::zeroed()), false);
                    job.range = 0..0;
                    return true;
                };
                (bounce, most) = (on_gpu, MAPPED_PIECE_BYTES);
            }
        }
        let (start, len) = (job.range.start, job.range.len().min(most));
        let Some(slot) = bounce.take(len) else { return false };
        let from = (job.buffer.base, &job.buffer.layout, start);
        // SAFETY: the slot is kept until the event is reached, and a request that is dropped waits in `withdraw`.
        match unsafe { device.start_piece(Pack, from, (slot.address(), len)) } {
            Ok(event) => {
                job.range.start += len;
                let (is_last, job) = (job.range.is_empty(), Job { range: start..start + len, ..job.clone() });
                self.packing.push_back(Packed { job, is_last, slot, registration, event });
            }
            Err(error) => {
                self.fail(shared, job, error);
                job.range = 0..0;
            }
        }
        true
    }

    fn pass_on(&mut self, shared: &Shared<'_>, Packed { job, is_last, slot, registration, .. }: Packed) {
        let (Job { peer, ask, .. }, address, len) = (job.clone(), slot.address(), job.range.len());
        // SAFETY: only a pinned slot goes in frames, and it is kept until the link has taken them.
        let lend = |slot| Data::Lent(unsafe { Span::new(address as *const u8, len) }, Some(Arc::new(slot)));
        let (kind, offset) = match (job.way, registration) {
            (Way::Mapped { .. }, _) => {
                let export =
                    slot.buffer.export.unwrap_or(Export::zeroed()).plus(address - slot.buffer.address);
                if shared.tags.worker.peer_status.check(peer).is_ok() {
                    self.last_number += 1;
                    self.offered.insert((peer, self.last_number), slot);
                    offer(shared, &job, self.last_number, (address, export), false);
                }
                return;
            }
            (Way::Piece(Some(place)), Some(key)) => {
                return self.writing.push(Write {
                    peer,
                    number: ask.ticket,
                    slot: SlotWrite::new(slot, len, key, place),
                });
            }
            (Way::Piece(Some(place)), None) => {
                let header = Header { kind: WRITTEN, ticket: ask.ticket, ..Header::default() };
                _ = shared.tags.worker.send_now(peer, rendezvous_rdma::placed(header, place), lend(slot));
                return;
            }
            (Way::Piece(None), _) => (PIECE, 0),
            (Way::Whole, _) if is_last => return finish(shared, &job, lend(slot)),
            (Way::Whole, _) => (DATA_PART, job.range.start as u64),
        };
        let header = Header { kind, flags: Header::BULK, offset, ticket: ask.ticket, ..Header::default() };
        // If the receiver is lost, the send's wait says so.
        _ = shared.tags.worker.send_now(peer, header, lend(slot));
    }
}

impl Write {
    /// Returns whether the adapter is done with the slot.
    fn advance(&mut self, shared: &Shared<'_>) -> bool {
        let outcome = self.slot.advance(&shared.tags.worker, self.peer);
        if outcome == Some(true) {
            let header = Header { kind: WRITTEN, ticket: self.number, ..Header::default() };
            _ = shared.tags.worker.send_now(self.peer, header, Data::NONE);
        }
        outcome.is_some()
    }
}

fn offer(
    shared: &Shared<'_>,
    job: &Job,
    number: u64,
    (address, export): (Address, Export),
    is_in_place: bool,
) {
    let (start, len) = (job.range.start as u64, job.range.len() as u64);
    let piece = MappedPiece {
        start,
        len,
        address,
        is_in_place: is_in_place.into(),
        export,
        gpu: job.buffer.device.uuid,
    };
    let header = Header { kind: MAPPED, offset: job.ask.offset, ticket: number, ..Header::default() };
    _ = shared.tags.worker.send_now(job.peer, header, Data::of(&[piece]));
}

/// Ends a message with its last `DATA`, unless the send has been given up.
fn finish(shared: &Shared<'_>, job: &Job, data: Data<'_>) {
    let (tags, mut state) = (shared.tags, shared.tags.state.lock());
    let Some(send) = state.take_announced(job.ask.context, job.peer) else {
        return tags.send_data(&mut state, job.peer, &job.ask, None);
    };
    // The receiver may finish its program as soon as it has the data, which would fail a wait for this send.
    send.completer.complete(Outcome::Sent { ticket: 0 });
    let (offset, ticket) = (job.range.start as u64, job.ask.ticket);
    _ = tags.worker.send_now(
        job.peer,
        Header { kind: DATA, flags: Header::BULK, offset, ticket, ..Header::default() },
        data,
    );
}

/// Tells the receiver that a job's data will not come.
fn refuse(shared: &Shared<'_>, job: &Job) {
    match job.way {
        Way::Whole => {
            let mut state = shared.tags.state.lock();
            if state.announced_mut(job.ask.context, job.peer).is_none() {
                shared.tags.send_data(&mut state, job.peer, &job.ask, None);
            }
        }
        _ => _ = shared.tags.worker.send_now(job.peer, Header { kind: GONE, ..job.ask }, Data::NONE),
    }
}
