//! Puts and gets on an open window, in safe code. `atomics.rs` has the atomic operations.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;
use farside_windows::wording::Count;

use super::core::Core;
use super::{Pattern, Signal, Signals};
use crate::Result;
use crate::error::bail;
use crate::memory::Span;
use crate::rma::{RmaOp, RmaWindow, complete_mapped_gets};

/// The operations on a window while it is open. [`Symmetric`](crate::Symmetric) and [`Epoch`](crate::Epoch)
/// dereference to it.
///
/// Positions are indices of elements. Every call here is complete *locally* when it returns: a source can be
/// changed, and a result has arrived. A put has reached its target only after a [`flush`](Self::flush), a signal
/// that follows it, or the end of its epoch. Puts that race may tear a value; atomic operations do not.
///
/// ```
/// # farside::testing::run(2, |world| {
/// let window = farside::Symmetric::<u32>::zeroed(world, 4)?;
/// let (other, mut copy) = (1 - world.rank(), [0; 4]);
/// window.put(other, 1, &[7, 8])?;
/// window.flush(other)?;
/// window.get(other, 0, &mut copy)?;
/// assert_eq!(copy, [0, 7, 8, 0]);
/// # window.barrier() });
/// ```
pub struct Remote<T> {
    pub(crate) core: Core,
    /// The only ranks that may be accessed, if not all may.
    pub(super) group: Option<Vec<usize>>,
    element: PhantomData<T>,
}

impl<T: Pod> Remote<T> {
    pub(super) fn new(core: Core) -> Self {
        Self { core, group: None, element: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn rma(&self) -> &RmaWindow {
        &self.core.rma
    }

    /// The number of elements in a rank's part of the window.
    pub fn len_of(&self, rank: usize) -> Result<usize> {
        self.rma().peer(rank).map(|_| self.rma().extent(rank).size / size_of::<T>())
    }

    /// An index as a byte offset, for the mapped path. It is out of bounds whenever [`check`](Self::check) would fail.
    #[inline(always)]
    pub(super) fn offset(&self, rank: usize, index: usize) -> usize {
        // Inlined, the search would be unrolled into every put and get.
        #[inline(never)]
        fn contains(group: &[usize], rank: usize) -> bool {
            group.contains(&rank)
        }
        let allowed = self.group.as_ref().is_none_or(|group| contains(group, rank));
        if allowed { index.saturating_mul(size_of::<T>()) } else { usize::MAX }
    }

    /// Checks access to `count` elements, and returns the offset of the first.
    pub(crate) fn check(&self, rank: usize, index: usize, count: usize) -> Result<usize> {
        let len = self.len_of(rank)?;
        if let Some(group) = self.group.as_ref().filter(|group| !group.contains(&rank)) {
            bail!(Epoch, "rank {rank} cannot be accessed in this epoch, whose targets are {group:?}");
        }
        if index.checked_add(count).is_none_or(|end| end > len) {
            let count = Count(count, "element");
            bail!(
                OutOfBounds,
                "{count} at index {index} {} not fit in rank {rank}'s window of {len}",
                count.does()
            );
        }
        Ok(index * size_of::<T>())
    }

    /// Checks access to a pattern that must have `count` elements.
    pub(crate) fn check_pattern(&self, rank: usize, target: &Pattern<T>, count: usize) -> Result<()> {
        if target.len() != count {
            bail!(
                InvalidArgument,
                "the origin has {} and the target {}; they must be equal",
                Count(count, "element"),
                target.len()
            );
        }
        self.check(rank, target.end().saturating_sub(1), target.end().min(1)).map(drop)
    }

    /// Copies `data` to a rank's window, from `index` on.
    #[inline(always)]
    #[track_caller]
    pub fn put(&self, rank: usize, index: usize, data: &[T]) -> Result<()> {
        if self.rma().put_mapped(rank, self.offset(rank, index), Span::of(data)) {
            return Ok(());
        }
        self.put_unmapped(rank, index, data)
    }

    #[inline(never)]
    #[track_caller]
    fn put_unmapped(&self, rank: usize, index: usize, data: &[T]) -> Result<()> {
        if self.rma().put_short(rank, self.offset(rank, index), Span::of(data)) {
            return Ok(());
        }
        // SAFETY: the loan ends before the borrow does.
        self.rma()
            .loan(rank)
            .end(unsafe { self.rma().put(rank, self.check(rank, index, data.len())?, Span::of(data)) })
    }

    /// Fills `buffer` from a rank's window, from `index` on.
    #[inline(always)]
    #[track_caller]
    pub fn get(&self, rank: usize, index: usize, buffer: &mut [T]) -> Result<()> {
        // SAFETY: the slice is writable, and any bytes are a `T`.
        if unsafe {
            self.rma().get_mapped(
                rank,
                self.offset(rank, index),
                buffer.as_mut_ptr().cast(),
                size_of_val(buffer),
            )
        } {
            complete_mapped_gets();
            return Ok(());
        }
        self.get_unmapped(rank, index, buffer)
    }

    #[inline(never)]
    #[track_caller]
    fn get_unmapped(&self, rank: usize, index: usize, buffer: &mut [T]) -> Result<()> {
        let (rma, to, len) = (self.rma(), buffer.as_mut_ptr().cast(), size_of_val(buffer));
        // SAFETY: any bytes are a `T`, and the loan ends before the borrow does.
        if unsafe { rma.get_short(rank, self.offset(rank, index), to, len) } {
            return rma.loan(rank).end(Ok(()));
        }
        let offset = self.check(rank, index, buffer.len())?;
        // SAFETY: as above.
        rma.loan(rank).end(unsafe { rma.get(rank, offset, to, len) })
    }

    /// A [`get`](Self::get) of one element. Unlike [`load`](Self::load), it takes any type, and is not atomic.
    #[inline]
    #[track_caller]
    pub fn get_value(&self, rank: usize, index: usize) -> Result<T> {
        let mut value = T::zeroed();
        self.get(rank, index, std::slice::from_mut(&mut value))?;
        Ok(value)
    }

    /// Copies the elements that `source` picks from `data` to those that `target` picks in a rank's window.
    ///
    /// ```
    /// # use farside::{Pattern, Window};
    /// # farside::testing::run(1, |world| {
    /// // Two rows of three are read row by row, and written column by column.
    /// let (source, target) = (Pattern::contiguous(0, 6)?, Pattern::strided(0, &[(2, 1), (3, 2)])?);
    /// let mut transposed = Window::<u8>::zeroed(world, 6)?;
    /// transposed.fence(|epoch| epoch.put_strided(0, &target, &[1, 2, 3, 4, 5, 6], &source))?;
    /// assert_eq!(transposed.local()?, [1, 4, 2, 5, 3, 6]);
    /// # Ok(()) });
    /// ```
    #[track_caller]
    pub fn put_strided(
        &self,
        rank: usize,
        target: &Pattern<T>,
        data: &[T],
        source: &Pattern<T>,
    ) -> Result<()> {
        // SAFETY: the loan ends before the borrow does.
        self.rma().loan(rank).end(unsafe { self.lend_put(rank, target, data, source) })
    }

    /// Copies the elements that `target` picks in a rank's window to those that `destination` picks in `buffer`.
    #[track_caller]
    pub fn get_strided(
        &self,
        rank: usize,
        target: &Pattern<T>,
        buffer: &mut [T],
        destination: &Pattern<T>,
    ) -> Result<()> {
        // SAFETY: the loan ends before the borrow does.
        self.rma().loan(rank).end(unsafe { self.lend_get(rank, target, buffer, destination) })
    }

    /// # Safety
    /// `data` must stay borrowed until local completion.
    #[track_caller]
    pub(super) unsafe fn lend_put(
        &self,
        rank: usize,
        target: &Pattern<T>,
        data: &[T],
        source: &Pattern<T>,
    ) -> Result<()> {
        self.check_pattern(rank, target, source.len())?;
        // SAFETY: the pattern lies in the slice, which a put only reads.
        unsafe {
            self.rma().submit(RmaOp::put(
                (rank, 0, &target.layout),
                source.in_slice(data.as_ptr().cast_mut(), data.len())?,
            ))
        }
    }

    /// # Safety
    /// `buffer` must stay borrowed until local completion.
    #[track_caller]
    pub(super) unsafe fn lend_get(
        &self,
        rank: usize,
        target: &Pattern<T>,
        buffer: &mut [T],
        destination: &Pattern<T>,
    ) -> Result<()> {
        self.check_pattern(rank, target, destination.len())?;
        // SAFETY: the pattern lies in the slice, and any bytes are a `T`.
        unsafe {
            self.rma().submit(RmaOp::get(
                (rank, 0, &target.layout),
                destination.in_slice(buffer.as_mut_ptr(), buffer.len())?,
            ))
        }
    }

    /// Copies each element of `data` to the matching index of a rank's window.
    #[track_caller]
    pub fn put_indexed(&self, rank: usize, indices: &[usize], data: &[T]) -> Result<()> {
        self.put_strided(rank, &Pattern::indexed(indices)?, data, &Pattern::contiguous(0, data.len())?)
    }

    /// Fills each element of `buffer` from the matching index of a rank's window.
    #[track_caller]
    pub fn get_indexed(&self, rank: usize, indices: &[usize], buffer: &mut [T]) -> Result<()> {
        self.get_strided(rank, &Pattern::indexed(indices)?, buffer, &Pattern::contiguous(0, buffer.len())?)
    }

    /// A [`put`](Self::put), and then a change to one of that rank's signals. A rank that sees the change sees the data.
    #[inline]
    #[track_caller]
    pub fn put_signal(
        &self,
        rank: usize,
        index: usize,
        data: &[T],
        signals: &Signals,
        which: usize,
        signal: Signal,
    ) -> Result<()> {
        let signalled = signals.locate(self.rma().peer(rank)?, which)?;
        self.put(rank, index, data)?;
        signals.signal(signalled, which, signal)
    }

    /// Waits until `rank` has the data of all earlier operations.
    #[inline(always)]
    #[track_caller]
    pub fn flush(&self, rank: usize) -> Result<()> {
        self.rma().flush(rank)
    }

    /// Waits until every rank has the data of all earlier operations.
    #[track_caller]
    pub fn flush_all(&self) -> Result<()> {
        self.rma().flush_all()
    }

    /// Keeps later puts and updates on this window from reaching a rank before earlier ones do, without waiting.
    #[inline]
    pub fn order(&self) {
        self.rma().order();
    }
}

impl<T> Remote<T> {
    /// `Debug` for this and for each face, under its own name.
    pub(super) fn describe(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = self.core.rma.local.range().1 / size_of::<T>();
        f.debug_struct(name).field("team", &self.core.team).field("len", &len).finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Remote<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe("Remote", f)
    }
}
