//! Collective operations on a whole array.

use bytemuck::Pod;
use farside_atomics::combine;
use farside_windows::wording::Count;

use super::{Array, Distribution};
use crate::collective::neutral;
use crate::error::bail;
use crate::team::Identity;
use crate::{Element, Op, Result};

/// A reduction keeps this many partial results, so that it vectorises. A power of two.
const LANES: usize = 1 << 10;
/// The indices that a redistribution gathers at a time.
const GATHER_CHUNK: usize = 1 << 17;

impl<T: Element> Array<T> {
    /// Combines all elements, after a [`barrier`](Self::barrier), and gives every rank the same bits. Collective.
    ///
    /// An empty array gives the value that changes nothing under `op`, such as 0 for a sum.
    #[track_caller]
    pub fn reduce(&self, op: Op) -> Result<T> {
        let (window, rank) = (self.window()?, self.team.rank());
        let len = self.placement.part(rank).len();
        window.barrier_in("Array::reduce")?;
        let fold = |totals: &mut [T], values: &[T]| {
            let (count, no_results) = (totals.len().min(values.len()), std::ptr::null_mut());
            // SAFETY: both slices hold `count` elements.
            unsafe {
                combine(T::TYPE, op, totals.as_mut_ptr().cast(), values.as_ptr().cast(), no_results, count)
            }
        };
        let (mut totals, mut values) = ([neutral::<T>(op); LANES], [T::zeroed(); LANES]);
        for start in (0..len).step_by(LANES) {
            let values = &mut values[..LANES.min(len - start)];
            window.get(rank, start, values)?;
            fold(&mut totals, values);
        }
        for half in (0..LANES.ilog2()).rev().map(|bit| 1 << bit) {
            let (lower, upper) = totals.split_at_mut(half);
            fold(lower, upper);
        }
        self.team.allreduce_in("Array::reduce", &mut totals[..1], op).map(|()| totals[0])
    }
}

impl<T: Pod> Array<T> {
    /// Copies the array, after a [`barrier`](Self::barrier), to a new one of the same length that is spread
    /// another way. Collective.
    #[track_caller]
    pub fn redistribute(&self, distribution: Distribution) -> Result<Self> {
        let call = const { Identity::new("redistribute") };
        self.barrier_in(call.name)?;
        let placement = distribution.place(&self.team, call)?;
        if placement.len() != self.len() {
            bail!(
                InvalidArgument,
                "the array has {}, but the new distribution has {}",
                Count(self.len(), "element"),
                placement.len()
            );
        }
        let mut copy = Self::allocate(call.name, &self.team, distribution, placement.clone())?;
        let part = placement.part(self.team.rank());
        copy.with_local(|local| {
            if let Some(start) = part.start.filter(|_| !local.is_empty()) {
                return self.get_range(start, local);
            }
            let mut indices = Vec::new();
            for (chunk, elements) in local.chunks_mut(GATHER_CHUNK).enumerate() {
                indices.clear();
                indices.extend((0..elements.len()).map(|index| part.global(chunk * GATHER_CHUNK + index)));
                self.gather(&indices, elements)?;
            }
            Ok(())
        })?;
        Ok(copy)
    }
}
