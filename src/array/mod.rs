//! Arrays that are spread over a team and indexed as one.

mod axis;
mod batch;
mod distribution;
mod element;
mod local;
mod placement;
mod range;
mod requests;
mod whole;

use std::fmt;
use std::ops::Range;

use axis::Axis;
pub use batch::ArrayIndex;
pub(crate) use batch::check_op;
use bytemuck::Pod;
pub use distribution::Distribution;
use farside_windows::wording::Count;
pub use local::Local;
pub(crate) use placement::Placement;

use crate::error::bail;
use crate::team::Identity;
use crate::{Domain, Result, Symmetric, Team, WindowOptions};

/// An array spread over a team, which any rank and any of its threads may access at any time by global index.
///
/// Every call is complete *locally* when it returns: a source can be changed, and a result has arrived. Writes have
/// reached their owners after a [`flush`](Self::flush), and every rank sees them after a [`barrier`](Self::barrier).
/// Puts that race may tear a value; atomic operations do not.
///
/// ```
/// # farside::testing::run(3, |world| {
/// use farside::{Array, Distribution, Op};
///
/// let counts = Array::<u64>::zeroed(world, Distribution::cyclic(10))?;
/// counts.update_all(&[7usize, 2, 7], 1, Op::Sum)?;
/// counts.barrier()?;
/// assert_eq!(counts.load(7)?, 6);
/// assert_eq!(counts.reduce(Op::Sum)?, 9);
/// # Ok(()) });
/// ```
pub struct Array<T> {
    /// `None` during `with_local`, and for good if that call poisons the array, since other ranks may then still have
    /// their slices.
    window: Option<Symmetric<T>>,
    placement: Placement,
    distribution: Distribution,
    team: Team,
}

impl<T: Pod> Array<T> {
    /// Allocates an array of zeroes. Collective.
    #[track_caller]
    pub fn zeroed(team: &Team, distribution: Distribution) -> Result<Self> {
        Self::zeroed_in("Array::zeroed", team, distribution)
    }

    /// [`zeroed`](Self::zeroed) as a step of another call, which errors name.
    #[track_caller]
    pub(crate) fn zeroed_in(call: &'static str, team: &Team, distribution: Distribution) -> Result<Self> {
        let placement = distribution.place(team, const { Identity::new("Array::zeroed") }.named(call))?;
        Self::allocate(call, team, distribution, placement)
    }

    #[track_caller]
    fn allocate(
        call: &'static str,
        team: &Team,
        distribution: Distribution,
        placement: Placement,
    ) -> Result<Self> {
        // Rank 0's part is the largest of an even distribution, and a window of equal sizes needs no table of ranks.
        let is_uneven = matches!(placement.columns, Axis::Uneven(_));
        let len = placement.part(if is_uneven { team.rank() } else { 0 }).len();
        let options = WindowOptions::new().domain(Domain::LockFree).uneven(is_uneven);
        let window = Some(Symmetric::zeroed_in(call, team, len, &options)?);
        Ok(Self { window, placement, distribution, team: team.clone() })
    }

    /// The team that made the array.
    pub fn team(&self) -> &Team {
        &self.team
    }

    /// How the array is spread.
    pub fn distribution(&self) -> Distribution {
        self.distribution
    }

    /// The number of elements on all ranks together.
    #[inline]
    pub fn len(&self) -> usize {
        self.placement.len()
    }

    /// Whether the array has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The numbers of rows and columns. An array of one dimension has one row.
    pub fn shape(&self) -> [usize; 2] {
        self.placement.shape()
    }

    /// The rank that has an element.
    #[inline]
    pub fn owner(&self, index: usize) -> Result<usize> {
        self.locate(index).map(|(rank, _)| rank)
    }

    /// The rank that has an element, and its index in that rank's part.
    #[inline]
    pub fn locate(&self, index: usize) -> Result<(usize, usize)> {
        if index >= self.len() {
            bail!(
                OutOfBounds,
                "index {index} is out of range for an array of {}",
                Count(self.len(), "element")
            );
        }
        Ok(self.placement.locate(index))
    }

    /// The inverse of [`locate`](Self::locate).
    pub fn global_index(&self, rank: usize, local_index: usize) -> Result<usize> {
        let len = self.len_of(rank)?;
        if local_index >= len {
            bail!(
                OutOfBounds,
                "local index {local_index} is out of range for rank {rank}'s part of {}",
                Count(len, "element")
            );
        }
        Ok(self.placement.part(rank).global(local_index))
    }

    /// The number of elements in a rank's part.
    pub fn len_of(&self, rank: usize) -> Result<usize> {
        self.team.world_rank(rank).map(|_| self.placement.part(rank).len())
    }

    /// The `[rows, columns]` that a rank has, or `None` if the distribution gives any rank a second block.
    pub fn patch_of(&self, rank: usize) -> Result<Option<[Range<usize>; 2]>> {
        self.team.world_rank(rank).map(|_| self.placement.part(rank).patch())
    }

    /// Waits until the owners have all that this rank has written.
    #[track_caller]
    pub fn flush(&self) -> Result<()> {
        self.window()?.flush_all()
    }

    /// Returns once this rank sees all that any rank did to the array before calling this. Collective.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.barrier_in("Array::barrier")
    }

    /// [`barrier`](Self::barrier) as a step of another call, which errors name.
    #[track_caller]
    pub(crate) fn barrier_in(&self, call: &'static str) -> Result<()> {
        self.window()?.barrier_in(call)
    }

    #[inline(always)]
    fn window(&self) -> Result<&Symmetric<T>> {
        self.window.as_ref().ok_or_else(local::poisoned)
    }
}

impl<T> fmt::Debug for Array<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { distribution, team, .. } = self;
        f.debug_struct("Array")
            .field("distribution", distribution)
            .field("team", team)
            .finish_non_exhaustive()
    }
}
