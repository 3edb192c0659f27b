//! Messages from and to GPU memory. `absent.rs` takes the place of this in a build without the feature `cuda`.
//!
//! They are matched like any other. A short one is copied to the host and sent eagerly. For a longer one, a receiver on
//! a GPU chooses the path and asks for the data:
//!
//! - Between GPUs of one host, the sender offers ranges of GPU memory, which the receiver maps and copies from.
//! - Otherwise the receiver asks for one piece for each slot that it has free, in GPU memory if its adapter can write there.
//!
//! It then clears the sender for no bytes, and the usual answer ends the message. A receiver on the host clears the
//! sender as it does any other, and gets the data in parts.
//!
//! Handlers must not call the driver, so they only leave [`Notice`]s for the [`Engine`].

mod engine;
mod receive;
mod send;

use std::sync::{Arc, OnceLock};

use bytemuck::{Pod, Zeroable};
use engine::{Engine, Notice};
use farside_windows::Layout;
pub use receive::Received;
use receive::{Receive, Upload};
use send::{Job, Way};

use super::matching::{Offer, Posted, State};
use super::pieces::ON_GPU;
use super::request::Direction;
use super::slot::{Completer, OwnedSlot, SlotRef};
use super::{
    Address, EAGER, EAGER_LIMIT, Envelope, Filter, GONE, LONG_EAGER_LIMIT, PIECE, READY_TO_SEND, Request,
    Slot, Tags, WRITTEN,
};
use crate::Result;
use crate::am::{Data, Handled, Header, Payload};
use crate::cuda::ipc::Export;
use crate::cuda::{self, Device, Task};
use crate::error::bail;
use crate::memory::Span;

/// As `ASK`, for a range of any length, which is answered by `MAPPED`s. The payload is the range's start and length, and
/// the address of the receiver's [`Device`]. `op` is 1 if the sender may offer its buffer itself.
const ASK_MAPPED: u8 = GONE + 1;
/// The payload is a [`MappedPiece`]. `offset` is the receiver's id, and `ticket` the sender's number for the piece.
const MAPPED: u8 = GONE + 2;
/// The answer to `MAPPED`, with its `ticket`: the receiver no longer reads the piece.
const TAKEN: u8 = GONE + 3;
/// The sender wants to free its allocation at the address in `offset`.
const UNMAP: u8 = GONE + 4;
/// The answer to `UNMAP`, with its `offset`.
const UNMAPPED: u8 = GONE + 5;

/// The most that one `ASK` is for, or one `DATA_PART` holds.
const PIECE_BYTES: usize = 512 << 10;

/// A range of a message that lies packed in the sender's GPU memory.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct MappedPiece {
    start: u64,
    len: u64,
    /// In the sender's address space. Zero if it has no such memory, and the range must be asked for in pieces.
    address: u64,
    /// 1 if this is the sender's own buffer, and 0 if it is a bounce buffer.
    is_in_place: u64,
    export: Export,
    gpu: cuda::Uuid,
}

/// The bytes of a layout in one GPU's memory.
pub(crate) struct GpuBuffer {
    device: Arc<Device>,
    base: cuda::Address,
    layout: Layout,
    /// The address of its request's slot, by which that withdraws it.
    request: usize,
}

impl GpuBuffer {
    /// # Safety
    /// The bytes must stay valid until the request that is given this is complete or dropped.
    pub unsafe fn new(base: *mut u8, layout: &Layout) -> Result<Self> {
        let lowest = base.wrapping_offset(layout.span().start);
        let Some(device) = Device::owning(lowest as cuda::Address)? else {
            bail!(InvalidArgument, "the buffer at {lowest:p} is not in GPU memory");
        };
        Ok(Self { device, base: base as cuda::Address, layout: layout.clone(), request: 0 })
    }

    pub fn len(&self) -> usize {
        self.layout.len()
    }

    fn lend_to(self, slot: &Slot) -> Arc<Self> {
        // Peers keep the device's bounce buffer mapped, so that must last as long as the process.
        self.device.make_permanent();
        Arc::new(Self { request: std::ptr::from_ref(slot).addr(), ..self })
    }

    fn download(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(self.len());
        let mut drain = |piece: *mut u8, len: usize| {
            // SAFETY: a piece holds `len` bytes.
            unsafe { Span::new(piece, len) }.append_to(&mut bytes);
            Ok(())
        };
        let mut staging = self.device.mapped_staging.lock();
        // SAFETY: the creator vouches for the buffer.
        unsafe { staging.run(Task::Read, (self.base, &self.layout), None, Some(&mut drain)) }?;
        Ok(bytes)
    }
}

/// Empty until this rank first lends GPU memory to a message.
#[derive(Default)]
pub(super) struct GpuMessages(OnceLock<Arc<Engine>>);

/// The handlers' calls, which hold the state's lock.
impl GpuMessages {
    fn notify(&self, notice: Notice) {
        self.0.get().into_iter().zip([notice]).for_each(|(engine, notice)| engine.notify(notice));
    }

    fn serve(
        &self,
        buffer: &Arc<GpuBuffer>,
        peer: usize,
        ask: &Header,
        [start, len]: [u64; 2],
        way: Way,
    ) -> Handled {
        if len == 0 || start.saturating_add(len) > buffer.len() as u64 {
            return Handled::Garbled;
        }
        let range = start as usize..(start + len) as usize;
        self.notify(Notice::Asked(Job { buffer: buffer.clone(), peer, ask: *ask, range, way }));
        Handled::Done
    }

    /// Answers an `ASK`.
    pub fn serve_piece(
        &self,
        buffer: &Arc<GpuBuffer>,
        peer: usize,
        ask: &Header,
        range: [u64; 2],
        place: Option<[u64; 2]>,
    ) -> Handled {
        if range[1] > PIECE_BYTES as u64 {
            return Handled::Garbled;
        }
        self.serve(buffer, peer, ask, range, Way::Piece(place))
    }

    /// Answers a `CLEAR_TO_SEND`.
    #[cold]
    pub fn serve_whole(&self, buffer: &Arc<GpuBuffer>, peer: usize, ask: &Header) {
        let range = 0..buffer.len().min(ask.offset as usize);
        self.notify(Notice::Asked(Job { buffer: buffer.clone(), peer, ask: *ask, range, way: Way::Whole }));
    }

    /// Completes a receive from an eager message, once the GPU has that.
    #[cold]
    pub fn fill(&self, posted: Posted, envelope: Envelope, bytes: &[u8]) {
        let Some((engine, buffer)) = self.take_posted(&posted) else { return };
        // The receive no longer depends on the sender.
        posted.completer.note_match(engine.worker.rank, 0);
        let bytes = bytes[..bytes.len().min(buffer.len())].to_vec();
        engine.notify(Notice::Eager(Upload { buffer, bytes, completer: posted.completer, envelope }));
    }

    /// Fetches the data of an announced message.
    #[cold]
    pub fn fetch(&self, state: &mut State, posted: Posted, envelope: Envelope, offer: Offer) {
        let Some((engine, buffer)) = self.take_posted(&posted) else { return };
        let len = envelope.len.min(buffer.len());
        // With no capacity, no `DATA` can land at the buffer's stand-in address.
        let ticket = state.expect(Posted { capacity: 0, ..posted }, envelope, None);
        let receive = Receive { buffer, peer: envelope.source, id: offer.id, left: len };
        engine.notify(Notice::Matched { ticket, receive, is_from_gpu: offer.address == ON_GPU });
    }

    fn take_posted(&self, posted: &Posted) -> Option<(&Arc<Engine>, Arc<GpuBuffer>)> {
        let engine = self.0.get()?;
        Some((engine, engine.inbox.lock().posted.remove(&posted.completer.address())?))
    }

    pub fn peer_lost(&self, peer: usize) {
        self.notify(Notice::Lost(peer));
    }
}

impl Drop for GpuMessages {
    fn drop(&mut self) {
        self.0.get().inspect(|engine| engine.close());
    }
}

impl Tags {
    fn engine(self: &Arc<Self>) -> Result<&Arc<Engine>> {
        let engine = self.gpu.0.get_or_init(|| Engine::new(self));
        // Mappings that peers have asked us to close are closed only on a calling thread.
        if !crate::threads::is_ours() && engine.take_need_to_collect() {
            cuda::release::collect();
        }
        engine.start_thread().map(|()| engine)
    }

    /// Like [`start_send_at_once`](Self::start_send_at_once), from GPU memory.
    pub fn start_gpu_send(
        self: &Arc<Self>,
        to: Address,
        buffer: GpuBuffer,
        synchronous: bool,
    ) -> Result<Option<Request<'_>>> {
        let (Address { peer, context, tag, identity, .. }, len) = (to, buffer.len());
        let header = Header { kind: EAGER, context, offset: tag, ticket: identity, ..Header::default() };
        if !synchronous && (len <= EAGER_LIMIT || (len <= LONG_EAGER_LIMIT && self.is_over_tcp(peer))) {
            let (bytes, flags) = (buffer.download()?, if len > EAGER_LIMIT { Header::BULK } else { 0 });
            if self.spend(peer, len) || self.poll_and_spend(peer, len) {
                return self
                    .worker
                    .send_now(peer, Header { flags, ..header }, Data::of(&bytes))
                    .map(|_| None);
            }
        }
        self.engine()?;
        let slot = SlotRef::Owned(OwnedSlot::new());
        // SAFETY: the request withdraws the completer when it is dropped.
        let (buffer, completer) = (buffer.lend_to(&slot), unsafe { Completer::new(&slot) });
        let mut state = self.state.lock();
        let id = state.announce(peer, Span::EMPTY, completer, false);
        state.announced_mut(id, peer).into_iter().for_each(|send| send.gpu = Some(buffer.clone()));
        drop(state);
        let (request, words) =
            (Request::new(self, slot, Direction::Send { peer, id }), [id, len as u64, ON_GPU as u64]);
        self.worker.send_now(peer, Header { kind: READY_TO_SEND, ..header }, Data::of(&words))?;
        Ok(Some(request))
    }

    /// Like [`start_receive`](Self::start_receive), into GPU memory.
    pub fn start_gpu_receive(self: &Arc<Self>, filter: Filter, buffer: GpuBuffer) -> Result<Request<'_>> {
        let (engine, slot, capacity) = (self.engine()?, SlotRef::Owned(OwnedSlot::new()), buffer.len());
        let buffer = buffer.lend_to(&slot);
        engine.inbox.lock().posted.insert(buffer.request, buffer);
        // SAFETY: nothing is written at this address, and a request that is leaked keeps its slot.
        Ok(unsafe { self.post(slot, filter, std::ptr::without_provenance_mut(ON_GPU), capacity) })
    }

    /// What this rank has received into GPU memory.
    pub fn received_on_gpu(&self) -> Received {
        self.gpu.0.get().map(|engine| engine.received()).unwrap_or_default()
    }

    /// Returns once the GPU no longer uses the buffer of a request, if it has one. The request has left the state.
    pub(super) fn abort_gpu_transfer(&self, slot: &Slot) {
        self.gpu.0.get().inspect(|engine| engine.abort(self, std::ptr::from_ref(slot).addr()));
    }

    pub(super) fn handle_gpu_frame(
        &self,
        state: &mut State,
        peer: usize,
        header: &Header,
        payload: &mut Payload<'_>,
    ) -> Handled {
        let (Some(engine), Header { kind, ticket: number, offset, .. }) = (self.gpu.0.get(), *header) else {
            return Handled::Garbled;
        };
        engine.notify(match (kind, header.has(Header::BULK)) {
            (ASK_MAPPED, false) => {
                let Some([start, len, device]) = payload.words() else { return Handled::Garbled };
                match state.announced_mut(header.context, peer).map(|send| &send.gpu) {
                    Some(Some(buffer)) => {
                        return self.gpu.serve(buffer, peer, header, [start, len], Way::Mapped { device });
                    }
                    Some(None) => return Handled::Garbled,
                    None => self.worker.reply(peer, Header { kind: GONE, ..*header }, Data::NONE),
                }
                return Handled::Done;
            }
            (PIECE, true) => {
                let inbox = engine.inbox.lock();
                let Some(&(address, len)) = inbox.landings.get(&(peer, number)) else {
                    return Handled::Garbled;
                };
                if offset.saturating_add(header.len.into()) > len as u64 {
                    return Handled::Garbled;
                }
                // SAFETY: the range lies in a pinned slot, which is kept for as long as it is listed.
                unsafe { payload.land((address + offset) as *mut u8) };
                if !(header.is_last() && payload.is_complete()) {
                    return Handled::Done;
                }
                Notice::Landed { peer, number }
            }
            (WRITTEN, false) => Notice::Landed { peer, number },
            (GONE, false) => Notice::Gone { peer, number, ticket: offset },
            (MAPPED, false) => match bytemuck::try_pod_read_unaligned(payload.bytes()) {
                Ok(piece) => Notice::Mapped { peer, number, ticket: offset, piece },
                Err(_) => return Handled::Garbled,
            },
            (TAKEN, false) => Notice::Taken { peer, number },
            (UNMAP, false) => Notice::Unmap { peer, address: offset },
            (UNMAPPED, false) => Notice::Unmapped { peer, address: offset },
            _ => return Handled::Garbled,
        });
        Handled::Done
    }
}
