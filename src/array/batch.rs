//! Operations on many scattered elements.

use std::ptr::{null, null_mut};

use bytemuck::Pod;
use farside_atomics::Bits;
use farside_windows::wording::Count;

use super::Array;
use super::placement::Placement;
use crate::error::bail;
use crate::rma::RmaWindow;
use crate::rma::batch::{Action, Batch};
use crate::{Element, Op, Result};

mod sealed {
    #[expect(unnameable_types)]
    pub trait Sealed: Copy + Ord {
        #[doc(hidden)]
        fn widen(self) -> usize;

        /// False only if all `indices` are below `len`. The loop vectorises, in lanes no wider than an index.
        #[doc(hidden)]
        fn may_exceed(indices: &[Self], len: usize) -> bool;
    }
}

/// A global index in a batch: `u32`, `u64` or `usize`. This trait is sealed.
pub trait ArrayIndex: sealed::Sealed {}

macro_rules! indices {
    ($($index:ty),*) => {$(
        impl ArrayIndex for $index {}

        impl sealed::Sealed for $index {
            #[inline(always)]
            fn widen(self) -> usize {
                self as usize
            }

            #[inline]
            fn may_exceed(indices: &[Self], len: usize) -> bool {
                // An index that is too large has its highest bit set, or makes `last - index` negative.
                let last = (len.min(Self::MAX as usize / 2) as Self).wrapping_sub(1);
                indices.iter().fold(0, |signs, &index| signs | index | last.wrapping_sub(index)).cast_signed() < 0
                    || len == 0
            }
        }
    )*};
}

indices!(u32, u64, usize);

/// Batches. Each goes straight to the memory of ranks on this host, and through a bounded buffer for each other
/// rank. Results are in the order of `indices`, and entries with the same index take effect in that order.
///
/// An index out of range is an error that names it, and nothing is written, not even a result.
impl<T: Pod> Array<T> {
    /// Fills each element of `results` from the matching index.
    #[track_caller]
    pub fn gather<I: ArrayIndex>(&self, indices: &[I], results: &mut [T]) -> Result<()> {
        self.check_batch(indices, &[results.len()])?;
        if size_of::<T>() > Batch::MAX_SIZE {
            for (index, result) in indices.iter().zip(results) {
                self.get_range(index.widen(), std::slice::from_mut(result))?;
            }
            return Ok(());
        }
        // SAFETY: the indices are checked, each has a result, and any bytes are a `T`.
        unsafe { self.run(Action::Read, indices, (null(), 0), results.as_mut_ptr()) }
    }

    /// Writes each of `values` at the matching index.
    #[track_caller]
    pub fn scatter<I: ArrayIndex>(&self, indices: &[I], values: &[T]) -> Result<()> {
        self.check_batch(indices, &[values.len()])?;
        if size_of::<T>() > Batch::MAX_SIZE {
            for (index, value) in indices.iter().zip(values) {
                self.put_range(index.widen(), std::slice::from_ref(value))?;
            }
            return Ok(());
        }
        // SAFETY: the indices are checked, and each has a value.
        unsafe { self.run(Action::Write, indices, (values.as_ptr(), 1), null_mut()) }
    }

    fn check_batch<I: ArrayIndex>(&self, indices: &[I], lens: &[usize]) -> Result<()> {
        if let Some(len) = lens.iter().find(|&&len| len != indices.len()) {
            bail!(
                InvalidArgument,
                "a batch of {} indices needs as many values or results, not {len}",
                indices.len()
            );
        }
        let len = self.len();
        if I::may_exceed(indices, len)
            && let Some(at) = indices.iter().position(|index| index.widen() >= len)
        {
            let index = indices[at].widen();
            bail!(
                OutOfBounds,
                "index {index}, entry {at} of the batch, is out of range for an array of {}",
                Count(len, "element")
            );
        }
        Ok(())
    }

    /// # Safety
    /// The indices must be in range, and an atomic action must be of type `T`. The operands, which are the given
    /// number of elements apart, and `results` unless it is null, must have an element for each index.
    #[track_caller]
    unsafe fn run<I: ArrayIndex>(
        &self,
        action: Action,
        indices: &[I],
        (operands, step): (*const T, usize),
        results: *mut T,
    ) -> Result<()> {
        let (operands, size) = (operands.cast(), size_of::<T>());
        let batch = Batch { action, size, operands, stride: step * size, results: results.cast() };
        // SAFETY: the window is lock-free, and every rank's part of it holds what the placement puts there.
        unsafe { run_placed(self.window()?.rma(), &self.placement, batch, indices) }
    }
}

/// Runs a batch. It is not generic over the element type, so that its loops are compiled once for all types.
///
/// # Safety
/// As for [`RmaWindow::batch`], of the places that the indices have.
#[track_caller]
unsafe fn run_placed<I: ArrayIndex>(
    rma: &RmaWindow,
    placement: &Placement,
    batch: Batch,
    indices: &[I],
) -> Result<()> {
    // SAFETY: the caller's contract is the same.
    unsafe {
        match placement.as_block_cyclic() {
            Some(axis) if let Some(locate) = axis.locate_in_blocks() => {
                rma.batch(batch, indices, move |index: I| locate(index.widen()))
            }
            Some(axis) => rma.batch(
                batch,
                indices,
                #[inline(always)]
                move |index: I| axis.locate(index.widen()),
            ),
            None => rma.batch(
                batch,
                indices,
                #[inline(always)]
                move |index: I| placement.locate(index.widen()),
            ),
        }
    }
}

/// Batches that are atomic element by element.
impl<T: Element> Array<T> {
    /// Combines one `value` into the element at each index.
    #[track_caller]
    pub fn update_all<I: ArrayIndex>(&self, indices: &[I], value: T, op: Op) -> Result<()> {
        self.check_batch(indices, &[])?;
        // SAFETY: the indices are checked, and share the value.
        unsafe { self.combine(op, indices, (&value, 0), null_mut()) }
    }

    /// Combines each of `values` into the element at the matching index.
    #[track_caller]
    pub fn update_each<I: ArrayIndex>(&self, indices: &[I], values: &[T], op: Op) -> Result<()> {
        self.check_batch(indices, &[values.len()])?;
        // SAFETY: the indices are checked, and each has a value.
        unsafe { self.combine(op, indices, (values.as_ptr(), 1), null_mut()) }
    }

    /// An [`update_each`](Self::update_each) that leaves the old values in `previous`.
    #[track_caller]
    pub fn fetch_update_each<I: ArrayIndex>(
        &self,
        indices: &[I],
        values: &[T],
        previous: &mut [T],
        op: Op,
    ) -> Result<()> {
        self.check_batch(indices, &[values.len(), previous.len()])?;
        // SAFETY: the indices are checked, and each has a value and a result.
        unsafe { self.combine(op, indices, (values.as_ptr(), 1), previous.as_mut_ptr()) }
    }

    /// Writes each of `new` at the matching index if the element there has the bits of `expected`, and leaves the
    /// old values in `previous` either way.
    #[track_caller]
    pub fn compare_swap_each<I: ArrayIndex>(
        &self,
        indices: &[I],
        expected: T,
        new: &[T],
        previous: &mut [T],
    ) -> Result<()> {
        self.check_batch(indices, &[new.len(), previous.len()])?;
        let action = Action::CompareSwap(T::TYPE, expected.to_word());
        // SAFETY: the indices are checked, and each has a value and a result.
        unsafe { self.run(action, indices, (new.as_ptr(), 1), previous.as_mut_ptr()) }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    #[track_caller]
    unsafe fn combine<I: ArrayIndex>(
        &self,
        op: Op,
        indices: &[I],
        operands: (*const T, usize),
        results: *mut T,
    ) -> Result<()> {
        check_op::<T>(op)?;
        // SAFETY: the caller's contract is the same.
        unsafe { self.run(Action::Combine(T::TYPE, op), indices, operands, results) }
    }
}

pub(crate) fn check_op<T: Element>(op: Op) -> Result<()> {
    if !T::TYPE.supports(op) {
        bail!(InvalidArgument, "the operation `{op}` is not defined for {}", T::TYPE);
    }
    Ok(())
}
