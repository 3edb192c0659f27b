//! Striped locks that make a vectorised accumulate and a one-word atomic exclude each other.

use std::iter;

use crate::atomic::AtomicU32;
use crate::atomic::Ordering::{Acquire, Relaxed, Release};

const COUNT: usize = u16::BITS as usize;
const FREE: u32 = 0;

/// [`FREE`], or the holder's rank plus one.
#[derive(Debug, Default)]
#[repr(C, align(64))]
struct Stripe(AtomicU32);

/// Sixteen locks over one rank's part of a window, in shared memory. All zeroes is all free.
///
/// Each records its holder, so that a waiter can tell whether it waits for a dead rank. They are not
/// re-entrant: a rank's threads exclude each other too. Ranks must be below `u32::MAX`.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Stripes([Stripe; COUNT]);

impl Stripes {
    /// The window is cut into blocks of this many bytes, which take the stripes in turn.
    pub const BLOCK: usize = 65536;

    /// The stripes that cover `len` bytes at `offset`, one bit each.
    #[inline]
    pub fn mask(offset: usize, len: usize) -> u16 {
        let Some(last) = len.checked_sub(1) else { return 0 };
        let further_blocks = (offset % Self::BLOCK).saturating_add(last) / Self::BLOCK;
        let from_zero = u16::MAX >> (COUNT - 1).saturating_sub(further_blocks);
        from_zero.rotate_left(index_of(offset) as u32)
    }

    /// Takes the stripe that covers the byte at `offset`, if it is free.
    #[inline]
    pub fn try_lock_one(&self, offset: usize, rank: usize) -> bool {
        self.claim(index_of(offset), rank).is_ok()
    }

    /// Releases what [`try_lock_one`](Self::try_lock_one) took.
    #[inline]
    pub fn unlock_one(&self, offset: usize) {
        self.0[index_of(offset)].0.store(FREE, Release);
    }

    /// Takes every stripe in `mask`, or takes none and returns the rank that holds one of them.
    #[inline(always)]
    pub fn try_lock(&self, mask: u16, rank: usize) -> Result<(), usize> {
        // All callers take stripes in ascending order, so two never make each other fail.
        for index in indices(mask) {
            if let Err(holder) = self.claim(index, rank) {
                self.unlock(mask & ((1 << index) - 1));
                return Err(holder);
            }
        }
        Ok(())
    }

    /// Releases what [`try_lock`](Self::try_lock) took.
    #[inline(always)]
    pub fn unlock(&self, mask: u16) {
        for index in indices(mask) {
            self.0[index].0.store(FREE, Release);
        }
    }

    /// Frees the stripes that a dead rank holds. Any number of survivors may do so at once.
    pub fn break_locks_of(&self, rank: usize) {
        for Stripe(word) in &self.0 {
            // This fails on a stripe that is not the dead rank's, or that another survivor has freed.
            // The news of the death showed us the rank's last writes, and we pass them on to the next holder.
            let _ = word.compare_exchange(holder_word(rank), FREE, Release, Relaxed);
        }
    }

    #[inline(always)]
    fn claim(&self, index: usize, rank: usize) -> Result<(), usize> {
        match self.0[index].0.compare_exchange(FREE, holder_word(rank), Acquire, Relaxed) {
            Ok(_) => Ok(()),
            Err(holder) => Err(holder as usize - 1),
        }
    }
}

#[inline]
fn holder_word(rank: usize) -> u32 {
    debug_assert!(rank < u32::MAX as usize);
    rank as u32 + 1
}

#[inline]
fn index_of(offset: usize) -> usize {
    offset / Stripes::BLOCK % COUNT
}

#[inline]
fn indices(mut mask: u16) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let lowest = mask.trailing_zeros() as usize;
        mask &= mask.checked_sub(1)?;
        Some(lowest)
    })
}
