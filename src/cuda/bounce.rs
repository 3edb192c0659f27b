//! The bounce buffers that messages from and to GPU memory go through, and the streams that fill and empty them.
//!
//! Nothing here waits for the GPU unless its name says so, so one thread can keep many pieces in flight.

use std::sync::{Arc, OnceLock};

use farside_windows::{Allocator, Block, Layout, Walk};
use parking_lot::Mutex;

use super::context::Context;
use super::ipc::Export;
use super::kernels::{Packing, RowCopy};
use super::memory::{Address, DeviceMemory, PinnedMemory};
use super::stream::{Event, Stream};
use super::{Device, stream_waits};
use crate::Result;

const PINNED_BYTES: usize = 2 << 20;
const GPU_BYTES: usize = 8 << 20;

/// One context's buffers and stream for one direction. Sends and receives share none, so neither waits for the other.
pub struct Bounce {
    pub pinned: Arc<BounceBuffer>,
    /// Made on first use, and `None` if that failed.
    on_gpu: OnceLock<Option<Arc<BounceBuffer>>>,
    stream: Stream,
}

/// Memory that is handed out in slots.
pub struct BounceBuffer {
    pub address: Address,
    pub len: usize,
    /// Set if the memory is on the GPU, and other processes can map it.
    pub export: Option<Export>,
    memory: Memory,
    allocator: Mutex<Allocator>,
}

enum Memory {
    Pinned { _memory: PinnedMemory },
    OnGpu { _memory: DeviceMemory },
}

/// Room for one piece. It must be dropped only once the GPU and the adapter are done with it.
pub struct Slot {
    pub buffer: Arc<BounceBuffer>,
    block: Block,
}

impl Bounce {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        let memory = PinnedMemory::in_context(context, PINNED_BYTES)?;
        let pinned =
            BounceBuffer::new(memory.address(), PINNED_BYTES, None, Memory::Pinned { _memory: memory });
        Ok(Self { pinned, on_gpu: OnceLock::new(), stream: Stream::new(context)? })
    }

    /// Waits for all pieces that have been started. If that fails, the context is lost and so is their work.
    pub fn await_pieces(&self) {
        _ = self.stream.synchronize();
    }
}

impl BounceBuffer {
    fn new(address: Address, len: usize, export: Option<Export>, memory: Memory) -> Arc<Self> {
        let mut allocator = Allocator::new();
        allocator.add_segment(0, len);
        Arc::new(Self { address, len, export, memory, allocator: allocator.into() })
    }

    pub fn is_on_gpu(&self) -> bool {
        matches!(self.memory, Memory::OnGpu { .. })
    }

    /// `None` until earlier slots have been dropped.
    pub fn take(self: &Arc<Self>, len: usize) -> Option<Slot> {
        self.allocator.lock().allocate(len).map(|block| Slot { buffer: self.clone(), block })
    }
}

impl Slot {
    pub fn address(&self) -> Address {
        self.buffer.address + self.block.offset as u64
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.buffer.allocator.lock().free(self.block);
    }
}

impl Device {
    /// The side that packs for sends, or the one that unpacks for receives.
    pub fn bounce(&self, packing: Packing) -> &Bounce {
        &self.bounce[packing as usize]
    }

    /// A side's buffer in GPU memory. `None` if there is no memory for it, or it is not made yet and a stream is waiting.
    pub fn gpu_bounce_buffer(&self, packing: Packing) -> Option<Arc<BounceBuffer>> {
        let allocate = || {
            let memory = DeviceMemory::new(&self.context, GPU_BYTES)
                .inspect_err(|error| tracing::warn!("messages go through host memory: {error}"))
                .ok()?;
            let (address, export) = (memory.address(), self.export(memory.address()).ok());
            Some(BounceBuffer::new(address, GPU_BYTES, export, Memory::OnGpu { _memory: memory }))
        };
        let buffer = &self.bounce(packing).on_gpu;
        buffer.get().or_else(|| stream_waits::unless_waiting(|| buffer.get_or_init(allocate)))?.clone()
    }

    /// Starts copying between `len` packed bytes and a layout's bytes from `position` on. After an error nothing is
    /// under way.
    ///
    /// # Safety
    /// The GPU must be able to reach both until the event is reached, and they must not overlap.
    pub unsafe fn start_piece(
        &self,
        packing: Packing,
        (base, layout, position): (Address, &Layout, usize),
        packed: (Address, usize),
    ) -> Result<Event> {
        let (_current, bounce) = (self.enter()?, self.bounce(packing));
        let spread = (base, &mut layout.cursor_at(position));
        // SAFETY: the caller's contract is the same.
        let started = unsafe { self.kernels.move_packed(bounce.stream.raw(), packing, spread, packed) };
        started.and_then(|()| bounce.stream.record()).inspect_err(|_| bounce.await_pieces())
    }

    /// Starts copies within this GPU for receives, many to a launch. After an error nothing is under way.
    ///
    /// # Safety
    /// The GPU must be able to reach every row until the event is reached.
    pub unsafe fn start_copies(&self, rows: impl Iterator<Item = RowCopy>) -> Result<Event> {
        let (_current, bounce) = (self.enter()?, self.bounce(Packing::Unpack));
        // SAFETY: the caller's contract is the same.
        let started = unsafe { self.kernels.copy_rows(bounce.stream.raw(), 0, |list| rows.for_each(list)) };
        started.and_then(|()| bounce.stream.record()).inspect_err(|_| bounce.await_pieces())
    }
}
