//! A queue on raw windows and a stream of the driver's, for interfaces in other languages.

use std::fmt;
use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use farside_windows::wording::Count;

use super::Handle;
use super::operations::Place;
use super::proxy::QueueState;
use super::queue_core::{QueueCore, is_capturing};
use crate::cuda::Address;
use crate::error::bail;
use crate::raw::RawWindow;
use crate::rma::gpu::is_on_gpu;
use crate::{Cmp, Result, Signal};

/// A [`Queue`](super::Queue) on [`RawWindow`]s, which stays open until it is [closed](Self::close) or dropped.
///
/// Its operations need no epoch and take no lock. Positions are displacements in the target's units, and a signal is an
/// aligned `u64` in a window. The application may capture the stream by itself, and launch that graph while the queue
/// is open.
pub struct RawQueue {
    core: QueueCore<'static>,
    windows: Vec<&'static RawWindow>,
}

// SAFETY: the driver lets any thread use a stream, and nothing else in it belongs to a thread.
unsafe impl Send for RawQueue {}

impl RawQueue {
    /// Opens a queue for these windows, and maps every rank's part that it can. This rank's part of at least one must be
    /// on a GPU, which is the queue's.
    ///
    /// # Safety
    /// The stream must be in the context of the first such part. It and the windows must stay where they are until the
    /// queue is closed or dropped.
    #[track_caller]
    pub unsafe fn open(stream: CUstream, windows: &[&RawWindow]) -> Result<Self> {
        let Some(device) =
            windows.iter().find_map(|window| Some(&window.rma().local.device.as_ref()?.device))
        else {
            bail!(InvalidArgument, "a queue needs a window whose part on this rank is in GPU memory");
        };
        // SAFETY: the caller vouches that the stream is alive.
        unsafe { device.check_stream(stream) }?;
        if is_capturing(device, stream)? {
            bail!(Unsupported, "a queue cannot be opened during a capture. Open it first");
        }
        // SAFETY: the caller vouches for the stream, and for the windows for as long as the queue uses them.
        let (core, windows) = unsafe {
            let windows = Vec::from_iter(windows.iter().map(|&window| &*std::ptr::from_ref(window)));
            (QueueCore::open(Arc::new(QueueState::new(device)?), stream)?, windows)
        };
        for window in &windows {
            (0..window.team().size()).try_for_each(|rank| core.map(window.rma(), rank))?;
        }
        core.allows_capture.set(true);
        Ok(Self { core, windows })
    }

    /// Whether the queue was opened for that window.
    pub fn has(&self, window: &RawWindow) -> bool {
        self.find(window).is_ok()
    }

    /// A handle through which a kernel reaches every rank's part of a window, as a `farside::Window<T>` or as
    /// `farside::Signals`. There, positions count elements of `T`, whatever the window's unit is.
    #[track_caller]
    pub fn handle(&self, window: &RawWindow) -> Result<Handle<'_>> {
        let window = self.find(window)?;
        self.core.window_handle(window.rma(), window.team(), &mut (0..window.team().size()))
    }

    /// Queues a copy of `len` bytes to a rank's window.
    ///
    /// # Safety
    /// The source must be on the queue's GPU, and stay allocated for as long as this can run or be replayed.
    #[track_caller]
    pub unsafe fn put(
        &self,
        window: &RawWindow,
        rank: usize,
        displacement: usize,
        from: *const u8,
        len: usize,
    ) -> Result<()> {
        // SAFETY: the caller's contract is the same.
        unsafe { self.core.put(self.place(window, rank, displacement, len)?, on_gpu(from, len)?, len, None) }
    }

    /// Queues a copy of `len` bytes from a rank's window.
    ///
    /// # Safety
    /// As for [`put`](Self::put).
    #[track_caller]
    pub unsafe fn get(
        &self,
        window: &RawWindow,
        rank: usize,
        displacement: usize,
        into: *mut u8,
        len: usize,
    ) -> Result<()> {
        // SAFETY: the caller's contract is the same.
        unsafe { self.core.get(self.place(window, rank, displacement, len)?, on_gpu(into, len)?, len) }
    }

    /// Changes a signal of a rank's, after all that is queued before it.
    #[track_caller]
    pub fn signal(&self, window: &RawWindow, rank: usize, displacement: usize, signal: Signal) -> Result<()> {
        self.core.signal(self.signal_place(window, rank, displacement)?, signal)
    }

    /// Holds the stream until a signal in this rank's part, which must be on the queue's GPU, compares with `value`.
    #[track_caller]
    pub fn wait_until(&self, window: &RawWindow, displacement: usize, cmp: Cmp, value: u64) -> Result<()> {
        self.core.wait_until(self.signal_place(window, window.team().rank(), displacement)?, cmp, value)
    }

    /// Returns the error of a queued operation or a kernel's call that has failed, without waiting for the stream.
    pub fn check(&self) -> Result<()> {
        self.core.check()
    }

    /// Waits for the stream, and returns the queue's first failure. Dropping the queue instead cancels its waits.
    pub fn close(mut self) -> Result<()> {
        self.core.close()
    }

    fn find(&self, window: &RawWindow) -> Result<&'static RawWindow> {
        let Some(found) = self.windows.iter().find(|known| std::ptr::eq(**known, window)) else {
            bail!(InvalidArgument, "the window was not among those that the queue was made for");
        };
        Ok(found)
    }

    fn place(
        &self,
        window: &RawWindow,
        rank: usize,
        displacement: usize,
        len: usize,
    ) -> Result<Place<'static>> {
        let window = self.find(window)?;
        let (offset, size) = (displacement.saturating_mul(window.unit_of(rank)?), window.size_of(rank)?);
        if offset.checked_add(len).is_none_or(|end| end > size) {
            let len = Count(len, "byte");
            bail!(
                OutOfBounds,
                "{len} at offset {offset} {} not fit in rank {rank}'s window of {size}",
                len.does()
            );
        }
        Ok(Place { rma: window.rma(), team: window.team(), rank, offset })
    }

    #[track_caller]
    fn signal_place(&self, window: &RawWindow, rank: usize, displacement: usize) -> Result<Place<'static>> {
        let place = self.place(window, rank, displacement, size_of::<u64>())?;
        let base = match place.rma.gpu_mapping(rank)? {
            _ if rank == window.team().rank() => window.base() as Address,
            mapped => mapped.map_or(0, |part| part.base),
        };
        if !(base | place.offset as u64).is_multiple_of(8) {
            bail!(
                Misaligned,
                "a signal and its window must be at multiples of 8 bytes, and its offset is {}",
                place.offset
            );
        }
        Ok(place)
    }
}

fn on_gpu(buffer: *const u8, len: usize) -> Result<Address> {
    if len > 0 && !is_on_gpu(buffer) {
        bail!(InvalidArgument, "a queue's buffers must be in GPU memory, and {buffer:p} is not");
    }
    Ok(buffer as Address)
}

impl fmt::Debug for RawQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RawQueue").field("stream", &self.core.stream).finish_non_exhaustive()
    }
}
