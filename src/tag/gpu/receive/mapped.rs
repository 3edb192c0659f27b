//! Receiving from a GPU of the same host: mapping what the sender offers, and copying from it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use farside_windows::Layout;

use super::super::engine::Shared;
use super::super::{ASK_MAPPED, GpuBuffer, MappedPiece, UNMAPPED};
use super::{Purpose, Receive, Receives, Source};
use crate::am::{Data, Header};
use crate::cuda::ipc::warn_of_refusal;
use crate::cuda::kernels::Packing::Unpack;
use crate::cuda::kernels::RowCopy;
use crate::cuda::{Address, Device, release, stream_waits};

/// A longer copy takes far more time than starting it.
const LONGEST_BATCHED: usize = 32 << 20;

/// A whole message that is to be copied within one GPU.
pub(super) struct Batched {
    buffer: Arc<GpuBuffer>,
    row: RowCopy,
    ticket: u64,
    source: Source,
}

/// An allocation of a peer's as one device has it: the peer, the allocation's address there, and the device's here.
pub(super) type MappingKey = (usize, Address, usize);

fn address_of(device: &Arc<Device>) -> usize {
    Arc::as_ptr(device).addr()
}

impl Receives {
    pub(super) fn ask_mapped(
        &mut self,
        shared: &Shared<'_>,
        ticket: u64,
        range: Range<usize>,
        allows_in_place: bool,
    ) {
        let Some(Receive { buffer, peer, id, .. }) = self.matched.get(&ticket) else { return };
        let device = address_of(&buffer.device);
        if self.unmappable.contains(&(*peer, device, false)) {
            return self.wanted.push_back((ticket, range));
        }
        let op = (allows_in_place && !self.unmappable.contains(&(*peer, device, true))).into();
        let header = Header { kind: ASK_MAPPED, op, context: *id, offset: ticket, ..Header::default() };
        // If the sender is lost, the receive's wait says so.
        _ = shared.tags.worker.send_now(
            *peer,
            header,
            Data::of(&[range.start, range.len(), device].map(|word| word as u64)),
        );
    }

    pub(in crate::tag::gpu) fn copy_mapped(
        &mut self,
        shared: &Shared<'_>,
        peer: usize,
        [number, ticket]: [u64; 2],
        piece: MappedPiece,
    ) {
        let (range, is_in_place) =
            (piece.start as usize..piece.start.saturating_add(piece.len) as usize, piece.is_in_place == 1);
        let source = Source::Mapped { peer, number, is_in_place };
        let is_wanted = |receive: &&Receive| receive.peer == peer && range.end <= receive.buffer.len();
        let Some(buffer) = self.matched.get(&ticket).filter(is_wanted).map(|receive| receive.buffer.clone())
        else {
            return source.release(shared);
        };
        let may_batch = is_in_place && piece.gpu == buffer.device.uuid && range.len() <= LONGEST_BATCHED;
        match self.map(shared, peer, &buffer.device, &piece) {
            // The kernel is fast only in units of 16 bytes.
            Some(from)
                if let Some(offset) = buffer.layout.as_contiguous().filter(|_| may_batch)
                    && let to = buffer.base.wrapping_add_signed(offset as i64) + piece.start
                    && (from | to | piece.len).is_multiple_of(16) =>
            {
                if self.batch.first().is_some_and(|first| !Arc::ptr_eq(&first.buffer.device, &buffer.device))
                {
                    self.start_batch(shared);
                }
                let row = RowCopy { from, to, run: range.len(), count: 1, from_stride: 0, to_stride: 0 };
                self.batch.push(Batched { buffer, row, ticket, source });
            }
            Some(from) => self.start(shared, buffer, (from, range), Purpose::Receive { ticket }, source),
            None => {
                source.release(shared);
                if is_in_place {
                    self.ask_mapped(shared, ticket, range, false)
                } else {
                    self.wanted.push_back((ticket, range))
                }
            }
        }
    }

    /// The address that a device has for a piece. `None` if the piece must come another way.
    fn map(
        &mut self,
        shared: &Shared<'_>,
        peer: usize,
        device: &Arc<Device>,
        piece: &MappedPiece,
    ) -> Option<Address> {
        let worker = &shared.tags.worker;
        if piece.address == 0 || peer == worker.rank {
            return (piece.address != 0).then_some(piece.address);
        }
        let (allocation, offset) = piece.export.split();
        let key = (peer, piece.address.wrapping_sub(offset), address_of(device));
        match self.mappings.get(&key) {
            Some((known, mapping)) if *known == allocation => return Some(mapping.address + offset),
            Some(_) => {
                // The peer has reset its GPU, and the driver maps nothing new at that address until the old is closed.
                self.close_mappings(shared, |other| *other == key);
                release::collect();
            }
            None if self.unmappable.contains(&(peer, key.2, piece.is_in_place == 1)) => return None,
            None => {}
        }
        match device.import(allocation, worker.settings.gpu_mappings) {
            Ok(mapping) => {
                Some(self.mappings.entry(key).or_insert((allocation, mapping?)).1.address + offset)
            }
            Err(why) => {
                self.unmappable.insert((peer, key.2, piece.is_in_place == 1));
                if piece.is_in_place == 0 {
                    warn_of_refusal(worker.rank, peer, &why);
                }
                None
            }
        }
    }

    pub(super) fn close_mappings(&mut self, shared: &Shared<'_>, is_closed: impl Fn(&MappingKey) -> bool) {
        self.start_batch(shared);
        self.await_pieces(|_| true);
        self.mappings.retain(|key, _| !is_closed(key));
    }

    pub(in crate::tag::gpu) fn unmap(&mut self, shared: &Shared<'_>, peer: usize, address: Address) {
        self.close_mappings(shared, |key| (key.0, key.1) == (peer, address));
        // That makes room for another, if the bound on mappings was what refused it.
        self.unmappable.retain(|&(_, _, is_in_place)| !is_in_place);
        let (worker, answer) = (
            Arc::downgrade(&shared.tags.worker),
            Header { kind: UNMAPPED, offset: address, ..Header::default() },
        );
        release::defer_call(move || {
            _ = worker.upgrade().map(|worker| worker.send_now(peer, answer, Data::NONE))
        });
        shared.engine.needs_to_collect.store(true, Relaxed);
    }

    pub(in crate::tag::gpu) fn start_batch(&mut self, shared: &Shared<'_>) {
        let mut batch = std::mem::take(&mut self.batch);
        // While a queue is open, a kernel of the application's may fill the GPU and wait for these messages.
        let together =
            batch.first().filter(|_| batch.len() > 1 && !stream_waits::may_be_open()).map(|first| {
                // SAFETY: as in `start`.
                unsafe { first.buffer.device.start_copies(batch.iter().map(|each| each.row)) }.map(Arc::new)
            });
        for Batched { buffer, row, ticket, source } in batch.drain(..) {
            let to = (row.to, &Layout::contiguous(row.run), 0);
            // SAFETY: as in `start`.
            let alone =
                || unsafe { buffer.device.start_piece(Unpack, to, (row.from, row.run)) }.map(Arc::new);
            let started = together.clone().unwrap_or_else(alone);
            self.follow(shared, (buffer, row.run), Purpose::Receive { ticket }, source, started);
        }
        self.batch = batch;
    }
}
