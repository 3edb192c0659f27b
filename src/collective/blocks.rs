//! Buffers that have a block for each rank.

use farside_windows::wording::Count;

use crate::Result;
use crate::error::bail;
use crate::team::buffers::Bytes;

/// Where each rank's block lies in a buffer, in bytes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Blocks<'a> {
    /// Blocks of this length, side by side in rank order.
    Even(usize),
    /// A length and a place for each rank.
    Uneven {
        /// The bytes in each block.
        lengths: &'a [usize],
        /// How far each block is from the buffer's pointer.
        displacements: &'a [isize],
    },
}

impl Blocks<'_> {
    /// Fails unless there is a block for each of so many ranks.
    #[inline]
    pub(super) fn check(self, ranks: usize) -> Result<()> {
        let total = match self {
            Self::Even(len) => len.checked_mul(ranks),
            Self::Uneven { lengths, displacements } => {
                one_for_each_rank(displacements.len(), "displacements", ranks)?;
                one_for_each_rank(lengths.len(), "counts", ranks)?;
                lengths.iter().try_fold(0, |total: usize, &len| total.checked_add(len))
            }
        };
        if total.is_none_or(|total| total > isize::MAX as usize) {
            bail!(InvalidArgument, "the blocks add up to more than memory holds");
        }
        Ok(())
    }

    #[inline]
    pub(super) fn len_of(self, rank: usize) -> usize {
        match self {
            Self::Even(len) => len,
            Self::Uneven { lengths, .. } => lengths[rank],
        }
    }

    /// # Safety
    /// The blocks from `base` must be valid as [`Bytes::new`] says.
    #[inline]
    pub(super) unsafe fn at(self, base: *const u8) -> impl Fn(usize) -> Bytes {
        // SAFETY: the caller vouches for each block.
        move |rank: usize| unsafe {
            match self {
                Self::Even(len) => Bytes::new(base.wrapping_add(rank * len), len),
                Self::Uneven { lengths, displacements } => {
                    Bytes::new(base.wrapping_offset(displacements[rank]), lengths[rank])
                }
            }
        }
    }
}

pub(super) fn one_for_each_rank(given: usize, what: &str, ranks: usize) -> Result<()> {
    if given != ranks {
        bail!(
            InvalidArgument,
            "each rank needs one of the {what}, but the team has {} and the list has {given}",
            Count(ranks, "rank")
        );
    }
    Ok(())
}
