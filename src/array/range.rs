//! Ranges and rectangular patches, which may span ranks. Each rank's share goes as a few strided transfers.

use std::ops::Range;

use bytemuck::Pod;
use farside_windows::wording::Count;

use super::Array;
use super::batch::check_op;
use crate::error::bail;
use crate::raw::ElementType;
use crate::rma::{Buffer, Loans, RmaOp};
use crate::{Element, Op, Pattern, Result};

/// Rows, then columns.
pub(super) type Patch = [Range<usize>; 2];

#[derive(Clone, Copy)]
pub(super) enum Transfer {
    Get,
    Put,
    Update(ElementType, Op),
}

/// Ranges of global indices, and patches of `[rows, columns]` whose buffers are in row order.
impl<T: Pod> Array<T> {
    /// Fills `buffer` from the array, from index `start` on.
    #[track_caller]
    pub fn get_range(&self, start: usize, buffer: &mut [T]) -> Result<()> {
        // SAFETY: the patches cover just the buffer, and any bytes are a `T`.
        unsafe { self.transfer(Transfer::Get, &self.range(start, buffer.len())?, buffer.as_mut_ptr()) }
    }

    /// Copies `data` to the array, from index `start` on.
    #[track_caller]
    pub fn put_range(&self, start: usize, data: &[T]) -> Result<()> {
        // SAFETY: the patches cover just the data, which is only read.
        unsafe { self.transfer(Transfer::Put, &self.range(start, data.len())?, data.as_ptr().cast_mut()) }
    }

    /// Fills `buffer` from a patch.
    #[track_caller]
    pub fn get_patch(&self, patch: [Range<usize>; 2], buffer: &mut [T]) -> Result<()> {
        // SAFETY: as in `get_range`.
        unsafe { self.transfer(Transfer::Get, &self.patch(patch, buffer.len())?, buffer.as_mut_ptr()) }
    }

    /// Copies `data` to a patch.
    #[track_caller]
    pub fn put_patch(&self, patch: [Range<usize>; 2], data: &[T]) -> Result<()> {
        // SAFETY: as in `put_range`.
        unsafe { self.transfer(Transfer::Put, &self.patch(patch, data.len())?, data.as_ptr().cast_mut()) }
    }

    /// Checks a range, and cuts it into the rest of its first row, whole rows, and the start of its last.
    pub(super) fn range(&self, start: usize, len: usize) -> Result<[Patch; 3]> {
        let Some(end) = start.checked_add(len).filter(|&end| end <= self.len()) else {
            let len = Count(len, "element");
            bail!(OutOfBounds, "{len} at index {start} {} not fit in an array of {}", len.does(), self.len());
        };
        let width = self.shape()[1].max(1);
        let first = start.next_multiple_of(width).min(end);
        let last = first + (end - first) / width * width;
        let within_row =
            |from: usize, to: usize| [from / width..from / width + 1, from % width..from % width + to - from];
        Ok([within_row(start, first), [first / width..last / width, 0..width], within_row(last, end)])
    }

    pub(super) fn patch(&self, patch: Patch, len: usize) -> Result<[Patch; 1]> {
        let ([rows, columns], [height, width]) = (&patch, self.shape());
        if rows.start > rows.end || rows.end > height || columns.start > columns.end || columns.end > width {
            bail!(
                OutOfBounds,
                "rows {rows:?} and columns {columns:?} are no patch of an array of {height} by {width}"
            );
        }
        if rows.len() * columns.len() != len {
            bail!(
                InvalidArgument,
                "the patch has {} by {} elements, but the buffer has {len}",
                rows.len(),
                columns.len()
            );
        }
        Ok([patch])
    }

    /// # Safety
    /// `buffer` must hold the patches, one after another, and be writable for a get.
    #[track_caller]
    unsafe fn transfer(&self, transfer: Transfer, patches: &[Patch], buffer: *mut T) -> Result<()> {
        let mut loans = Loans::new(self.window()?.rma());
        // SAFETY: the caller vouches for the buffer, and its loans end before this returns.
        let started = unsafe { self.start_all(&loans, transfer, patches, buffer) };
        started.and(loans.end())
    }

    /// # Safety
    /// As for [`transfer`](Self::transfer), and `buffer` must stay lent until local completion.
    #[track_caller]
    pub(super) unsafe fn start_all(
        &self,
        loans: &Loans<'_>,
        transfer: Transfer,
        patches: &[Patch],
        mut buffer: *mut T,
    ) -> Result<()> {
        for patch in patches.iter().filter(|[rows, columns]| !rows.is_empty() && !columns.is_empty()) {
            // SAFETY: the caller vouches for the buffer.
            unsafe { self.start(loans, transfer, patch, buffer) }?;
            buffer = buffer.wrapping_add(patch[0].len() * patch[1].len());
        }
        Ok(())
    }

    /// # Safety
    /// `buffer` must hold the patch, and stay lent until local completion.
    #[track_caller]
    unsafe fn start(
        &self,
        loans: &Loans<'_>,
        transfer: Transfer,
        [rows, columns]: &Patch,
        buffer: *mut T,
    ) -> Result<()> {
        let (rma, placement, width) = (self.window()?.rma(), &self.placement, columns.len());
        for down in placement.rows.runs(rows.clone()) {
            for across in placement.columns.runs(columns.clone()) {
                let rank = placement.rank(down.place, across.place);
                let part_width = placement.part(rank).shape[1];
                let offset = (down.local * part_width + across.local) * size_of::<T>();
                let target = Pattern::<T>::strided(
                    0,
                    &[(down.count * down.len, part_width), (across.count * across.len, 1)],
                )?;
                let ours = Pattern::<T>::strided(
                    0,
                    &[
                        (down.count, down.stride * width),
                        (down.len, width),
                        (across.count, across.stride),
                        (across.len, 1),
                    ],
                )?;
                let first =
                    buffer.wrapping_add((down.global - rows.start) * width + across.global - columns.start);
                let (target, ours) = (&target.layout, Buffer { base: first.cast(), layout: &ours.layout });
                let _starting = loans.starting(rank);
                // SAFETY: these elements are in the patch, for which the caller vouches.
                unsafe {
                    match transfer {
                        Transfer::Get => rma.submit(RmaOp::get((rank, offset, target), ours)),
                        Transfer::Put => rma.submit(RmaOp::put((rank, offset, target), ours)),
                        Transfer::Update(ty, op) => {
                            rma.submit(RmaOp::accumulate((rank, offset, target), (ty, op), Some(ours), None))
                        }
                    }
                }?;
            }
        }
        Ok(())
    }
}

/// Ranges and patches that are atomic element by element.
impl<T: Element> Array<T> {
    /// Combines `data` into the array, from index `start` on.
    #[track_caller]
    pub fn accumulate_range(&self, start: usize, data: &[T], op: Op) -> Result<()> {
        check_op::<T>(op)?;
        // SAFETY: as in `put_range`.
        unsafe {
            self.transfer(
                Transfer::Update(T::TYPE, op),
                &self.range(start, data.len())?,
                data.as_ptr().cast_mut(),
            )
        }
    }

    /// Combines `data` into a patch.
    #[track_caller]
    pub fn accumulate_patch(&self, patch: [Range<usize>; 2], data: &[T], op: Op) -> Result<()> {
        check_op::<T>(op)?;
        // SAFETY: as in `put_range`.
        unsafe {
            self.transfer(
                Transfer::Update(T::TYPE, op),
                &self.patch(patch, data.len())?,
                data.as_ptr().cast_mut(),
            )
        }
    }
}
