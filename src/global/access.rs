//! Copies and atomics through a pointer.
//!
//! Every atomic is on a whole 64-bit word, whatever the element's size, because a cast pointer could otherwise race two
//! widths on one address.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use farside_atomics::{Bits, combine_word};
use farside_windows::wording::Count;

use super::table::Pinned;
use super::{GlobalHeap, GlobalPtr, element_size};
use crate::array::check_op;
use crate::error::bail;
use crate::memory::Span;
use crate::rma::AtomicOp;
use crate::{Element, Op, Result};

const WORD: usize = size_of::<u64>();

/// Copies. An index counts elements from the start of the allocation, and is checked against its end.
impl GlobalHeap {
    /// Copies `data` to an allocation, from `index` on.
    #[track_caller]
    pub fn put<T: Pod>(&self, pointer: GlobalPtr<T>, index: usize, data: &[T]) -> Result<()> {
        let (rma, (pinned, offset)) = (self.table.window.rma(), self.pin(pointer, index, data.len())?);
        let mut outcome = Ok(());
        if !rma.put_mapped(pinned.rank, offset, Span::of(data)) {
            // SAFETY: the loan ends before the borrow does.
            outcome = rma.loan(pinned.rank).end(unsafe { rma.put(pinned.rank, offset, Span::of(data)) });
        }
        // The end of the pin must not overtake the data.
        rma.order();
        rma.watch_as_complete(pinned.rank);
        outcome
    }

    /// Fills `buffer` from an allocation, from `index` on.
    #[track_caller]
    pub fn get<T: Pod>(&self, pointer: GlobalPtr<T>, index: usize, buffer: &mut [T]) -> Result<()> {
        let (rma, (pinned, offset)) = (self.table.window.rma(), self.pin(pointer, index, buffer.len())?);
        let (loan, to, len) = (rma.loan(pinned.rank), buffer.as_mut_ptr().cast(), size_of_val(buffer));
        // SAFETY: any bytes are a `T`, and the loan ends before the borrow does.
        loan.end(unsafe {
            if rma.get_mapped(pinned.rank, offset, to, len) {
                Ok(())
            } else {
                rma.get(pinned.rank, offset, to, len)
            }
        })
    }

    /// A [`get`](Self::get) of one element.
    #[track_caller]
    pub fn get_value<T: Pod>(&self, pointer: GlobalPtr<T>, index: usize) -> Result<T> {
        let mut value = T::zeroed();
        self.get(pointer, index, std::slice::from_mut(&mut value))?;
        Ok(value)
    }

    /// Pins an allocation, checks access to `count` elements, and gives the first one's offset in the window.
    #[inline]
    #[track_caller]
    fn pin<T>(&self, pointer: GlobalPtr<T>, index: usize, count: usize) -> Result<(Pinned<'_>, usize)> {
        let (size, pinned) = (element_size::<T>()?, self.table.pin(pointer.cast())?);
        let (len, start) = (pinned.len / size, pinned.offset);
        if index.checked_add(count).is_none_or(|end| end > len) {
            let count = Count(count, "element");
            bail!(OutOfBounds, "{count} at index {index} {} not fit in an allocation of {len}", count.does());
        }
        Ok((pinned, start + index * size))
    }
}

/// Atomic operations on one element, which has reached its allocation when they return. The first four take any type
/// of 1, 2, 4 or 8 bytes, such as a [`GlobalPtr`].
impl GlobalHeap {
    /// Reads an element.
    #[track_caller]
    pub fn load<T: Pod>(&self, pointer: GlobalPtr<T>, index: usize) -> Result<T> {
        self.change(pointer, index, false, |_| None)
    }

    /// Writes an element.
    #[track_caller]
    pub fn store<T: Pod>(&self, pointer: GlobalPtr<T>, index: usize, value: T) -> Result<()> {
        self.swap(pointer, index, value).map(drop)
    }

    /// Writes an element, and returns its old value.
    #[track_caller]
    pub fn swap<T: Pod>(&self, pointer: GlobalPtr<T>, index: usize, value: T) -> Result<T> {
        match bytemuck::try_cast(value) {
            Ok(word) => self.on_word(pointer.cast::<u64>(), index, AtomicOp::Combine(Op::Replace, word)),
            Err(_) => self.change(pointer, index, true, |_| Some(value)),
        }
    }

    /// Writes `new` if the element has the bits of `expected`, and returns its old value either way.
    #[track_caller]
    pub fn compare_swap<T: Pod>(
        &self,
        pointer: GlobalPtr<T>,
        index: usize,
        expected: T,
        new: T,
    ) -> Result<T> {
        match bytemuck::try_cast::<_, [u64; 2]>([expected, new]) {
            Ok([expected, new]) => {
                self.on_word(pointer.cast::<u64>(), index, AtomicOp::CompareSwap { expected, new })
            }
            Err(_) => self
                .change(pointer, index, true, |old| (bytes_of(&old) == bytes_of(&expected)).then_some(new)),
        }
    }

    /// Adds to an element, and returns its old value. Integers wrap.
    #[track_caller]
    pub fn fetch_add<T: Element>(&self, pointer: GlobalPtr<T>, index: usize, value: T) -> Result<T> {
        self.fetch_update(pointer, index, value, Op::Sum)
    }

    /// Combines `value` into an element, and returns its old value.
    #[track_caller]
    pub fn fetch_update<T: Element>(
        &self,
        pointer: GlobalPtr<T>,
        index: usize,
        value: T,
        op: Op,
    ) -> Result<T> {
        check_op::<T>(op)?;
        if size_of::<T>() == WORD {
            return self.on_word(pointer, index, AtomicOp::Combine(op, value.to_word()));
        }
        self.change(pointer, index, true, |mut element| {
            // SAFETY: `element` is of that type.
            unsafe { combine_word(T::TYPE, op, (&raw mut element).cast(), value.to_word()) };
            Some(element)
        })
    }

    /// One atomic on an element of 64 bits, whose old bits it returns as an `R`.
    #[inline]
    #[track_caller]
    fn on_word<T: Element, R: Pod>(&self, pointer: GlobalPtr<T>, index: usize, op: AtomicOp) -> Result<R> {
        let (rma, (pinned, offset)) = (self.table.window.rma(), self.pin(pointer, index, 1)?);
        let mut previous = 0u64;
        match rma.update_mapped(pinned.rank, offset, T::TYPE, op) {
            Some(word) => previous = word,
            None => {
                let (loan, result) = (rma.loan(pinned.rank), (&raw mut previous).cast());
                // SAFETY: the result holds any element, and the loan ends before its borrow does.
                loan.end(unsafe { rma.update(pinned.rank, offset, T::TYPE, op, result) })?;
            }
        }
        Ok(bytemuck::cast(previous))
    }

    /// Gives an element the value that `change` makes of it, if any, by compare-swaps on the word that holds it.
    #[track_caller]
    fn change<T: Pod>(
        &self,
        pointer: GlobalPtr<T>,
        index: usize,
        writes: bool,
        change: impl Fn(T) -> Option<T>,
    ) -> Result<T> {
        if !matches!(size_of::<T>(), 1 | 2 | 4 | 8) {
            bail!(
                InvalidArgument,
                "an atomic needs an element of 1, 2, 4 or 8 bytes, and not of {}",
                size_of::<T>()
            );
        }
        let (window, (pinned, offset)) = (&self.table.window, self.pin(pointer, index, 1)?);
        let within = offset % WORD..offset % WORD + size_of::<T>();
        let _watched = window.rma().watch_in_word(pinned.rank, offset, size_of::<T>(), writes);
        let mut seen = window.load(pinned.rank, offset / WORD)?;
        loop {
            let mut bytes = seen.to_ne_bytes();
            let old = pod_read_unaligned(&bytes[within.clone()]);
            let Some(new) = change(old) else { return Ok(old) };
            bytes[within.clone()].copy_from_slice(bytes_of(&new));
            match window.compare_swap(pinned.rank, offset / WORD, seen, u64::from_ne_bytes(bytes))? {
                previous if previous == seen => return Ok(old),
                previous => seen = previous,
            }
        }
    }
}
