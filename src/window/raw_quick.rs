//! The raw window's mapped path alone, for bindings whose entry points should need no stack frame.

use farside_atomics::{ElementType, Op};

use super::raw::RawWindow;
use crate::memory::Span;
use crate::rma::AtomicOp;
use crate::rma::gpu::{is_on_gpu, may_have_gpu_memory};

/// Each `try_` method completes its operation at once through a mapping, or else does nothing and says so. It never
/// waits or fails. The caller then makes the full call, which has the other paths and reports mistakes.
impl RawWindow {
    #[inline(always)]
    fn open_offset(&self, rank: usize, displacement: usize) -> Option<usize> {
        self.epochs.is_open(rank).then(|| displacement.checked_mul(self.rma().extent(rank).unit))?
    }

    /// Makes a [`put`](Self::put) if that takes only a copy, and no question to the GPU's driver.
    ///
    /// # Safety
    /// `from` must be readable for `len` bytes.
    #[inline(always)]
    #[must_use]
    pub unsafe fn try_put(&self, rank: usize, displacement: usize, from: *const u8, len: usize) -> bool {
        let Some(offset) = self.open_offset(rank, displacement) else { return false };
        // SAFETY: the caller vouches for the bytes.
        !may_have_gpu_memory() && self.rma().put_mapped(rank, offset, unsafe { Span::new(from, len) })
    }

    /// Makes a [`get`](Self::get) if that takes only a copy, and no question to the GPU's driver.
    ///
    /// # Safety
    /// `into` must be writable for `len` bytes.
    #[inline(always)]
    #[must_use]
    pub unsafe fn try_get(&self, rank: usize, displacement: usize, into: *mut u8, len: usize) -> bool {
        let Some(offset) = self.open_offset(rank, displacement) else { return false };
        // SAFETY: the caller vouches for the bytes.
        !may_have_gpu_memory() && unsafe { self.rma().get_mapped(rank, offset, into, len) }
    }

    /// Makes a [`fetch_update`](Self::fetch_update) if nothing is in its way, and gives the old bits.
    #[inline(always)]
    #[must_use]
    pub fn try_fetch_update(
        &self,
        rank: usize,
        displacement: usize,
        (ty, op): (ElementType, Op),
        operand: u64,
    ) -> Option<u64> {
        self.try_update(rank, displacement, ty, AtomicOp::Combine(op, operand))
    }

    /// Starts a [`fetch_update`](Self::fetch_update) with [`Op::Sum`] and no result, if nothing is in its way.
    ///
    /// In a burst of these the last few are held back, so that their cache misses overlap. They still come before
    /// the window's next atomic operation, flush or synchronisation, and need none. Unlike the full call, it is not
    /// ordered before a later signal.
    #[inline(always)]
    #[must_use]
    pub fn try_add(&self, rank: usize, displacement: usize, ty: ElementType, operand: u64) -> bool {
        let Some(offset) = self.open_offset(rank, displacement) else { return false };
        self.rma().add_mapped(rank, offset, ty, operand)
    }

    #[inline(always)]
    fn try_update(&self, rank: usize, displacement: usize, ty: ElementType, word: AtomicOp) -> Option<u64> {
        let offset = self.open_offset(rank, displacement).filter(|_| self.rma().is_drained())?;
        self.rma().update_mapped(rank, offset, ty, word)
    }

    /// Makes a [`compare_swap`](Self::compare_swap) if nothing is in its way, and gives the old bits.
    #[inline(always)]
    #[must_use]
    pub fn try_compare_swap(
        &self,
        rank: usize,
        displacement: usize,
        ty: ElementType,
        expected: u64,
        new: u64,
    ) -> Option<u64> {
        self.try_update(rank, displacement, ty, AtomicOp::CompareSwap { expected, new })
    }

    /// Makes an [`accumulate`](Self::accumulate) of `count` adjacent elements, if they are few and nothing is in its
    /// way. The old values go to `result` unless that is null.
    ///
    /// # Safety
    /// `operand` must be readable for `count` elements, unless the operation is [`Op::NoOp`], and a non-null `result`
    /// writable for as many. They must not overlap the target.
    #[inline(always)]
    #[must_use]
    pub unsafe fn try_accumulate(
        &self,
        rank: usize,
        displacement: usize,
        count: usize,
        (ty, op): (ElementType, Op),
        operand: *const u8,
        result: *mut u8,
    ) -> bool {
        let (Some(offset), Some(len)) = (self.open_offset(rank, displacement), count.checked_mul(ty.size()))
        else {
            return false;
        };
        let is_on_host = (op == Op::NoOp || !is_on_gpu(operand)) && (result.is_null() || !is_on_gpu(result));
        is_on_host
            && self.rma().end_burst()
            // SAFETY: the caller vouches for the buffers.
            && unsafe { self.rma().combine_mapped((rank, offset, len), (ty, op), (operand, result)) }
    }

    /// Whether [waiting](Self::wait_for) for a new [`ticket`](Self::ticket) to `rank` would succeed at once, so that
    /// there is no need for one.
    #[inline(always)]
    #[must_use]
    #[doc(hidden)]
    pub fn is_complete_locally(&self, rank: usize) -> bool {
        self.rma().is_complete_locally(rank)
    }

    /// Makes a [`flush`](Self::flush) if that takes only a processor's fence.
    #[inline(always)]
    #[must_use]
    pub fn try_flush(&self, rank: usize) -> bool {
        self.is_locked(rank) && self.rma().end_burst() && self.rma().flush_mapped(rank)
    }
}
