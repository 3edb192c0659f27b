//! Ranks laid out over an array.

use std::array;
use std::ops::Range;

use farside_windows::wording::Count;

use super::geometry::pad_to_3d;
use super::partition::{balanced, even_cuts, given_cuts};
use crate::error::bail;
use crate::team::Identity;
use crate::{Distribution, Result, Team};

/// An array of cells in `D` dimensions, cut into one block for each rank of a team. `D` is 1, 2 or 3.
///
/// Axes are listed outermost first, so cells and ranks that differ in the last axis are numbered consecutively.
///
/// ```
/// # use farside::Grid;
/// # farside::testing::run(4, |world| {
/// let grid = Grid::new(world, [100, 100], [false, true])?;
/// assert_eq!(grid.ranks(), [2, 2]);
/// assert_eq!(grid.block_of(1)?, [0..50, 50..100]);
/// let my_row = grid.along([false, true])?;
/// assert_eq!(my_row.rank(), grid.coordinates()[1]);
/// # Ok(()) });
/// ```
#[derive(Clone, Debug)]
pub struct Grid<const D: usize> {
    team: Team,
    /// Along each axis, where each block begins and where the last ends. No block is empty.
    pub(super) cuts: [Vec<usize>; D],
    periodic: [bool; D],
}

impl<const D: usize> Grid<D> {
    /// Cuts `cells` into nearly equal blocks, with the least area between them. Collective.
    #[track_caller]
    pub fn new(team: &Team, cells: [usize; D], periodic: [bool; D]) -> Result<Self> {
        Self::cut("Grid::new", team, cells, periodic, [0; D])
    }

    /// Like [`new`](Self::new), with this many `ranks` along each axis. A zero leaves that axis to be chosen.
    #[track_caller]
    pub fn with_ranks(
        team: &Team,
        cells: [usize; D],
        periodic: [bool; D],
        ranks: [usize; D],
    ) -> Result<Self> {
        Self::cut("Grid::with_ranks", team, cells, periodic, ranks)
    }

    #[track_caller]
    fn cut(
        name: &'static str,
        team: &Team,
        cells: [usize; D],
        periodic: [bool; D],
        ranks: [usize; D],
    ) -> Result<Self> {
        Self::agree(team, const { Identity::new("Grid::new") }.named(name), &[&cells, &ranks], periodic)?;
        let Some(chosen) = balanced(team.size(), cells, ranks) else {
            let wish = if ranks == [0; D] { String::new() } else { format!(" of shape {ranks:?}") };
            bail!(
                InvalidArgument,
                "{} cannot form a grid{wish} over {cells:?} cells: the ranks along the axes must multiply \
                 to that number, and each needs a cell",
                Count(team.size(), "rank")
            );
        };
        let cuts = array::from_fn(|axis| even_cuts(cells[axis], chosen[axis]));
        Ok(Self { team: team.clone(), cuts, periodic })
    }

    /// Makes a grid whose blocks have the given lengths along each axis. Collective.
    #[track_caller]
    pub fn with_blocks(team: &Team, lengths: [&[usize]; D], periodic: [bool; D]) -> Result<Self> {
        Self::agree(team, const { Identity::new("Grid::with_blocks") }, &lengths, periodic)?;
        let shape = lengths.map(<[usize]>::len);
        if shape.into_iter().fold(1, usize::saturating_mul) != team.size() {
            bail!(
                InvalidArgument,
                "{shape:?} blocks are not one for each rank: the team has {}",
                Count(team.size(), "rank")
            );
        }
        let cuts = lengths.map(|lengths| given_cuts(lengths).unwrap_or_default());
        if let Some(axis) = cuts.iter().position(Vec::is_empty) {
            bail!(
                InvalidArgument,
                "the blocks along axis {axis} have lengths {:?}: each needs a cell, and the sum must fit a usize",
                lengths[axis]
            );
        }
        Ok(Self { team: team.clone(), cuts, periodic })
    }

    /// Checks that all ranks gave the same arguments, so that later checks accept or refuse them on every rank.
    #[track_caller]
    fn agree(team: &Team, call: Identity, lists: &[&[usize]], periodic: [bool; D]) -> Result<()> {
        const { assert!(D >= 1 && D <= 3, "a grid has 1, 2 or 3 dimensions") };
        team.context().enter(describe(call, lists.iter().copied(), &periodic))?.barrier()
    }

    /// Adds this grid to the arguments of a collective call.
    pub(super) fn identify(&self, call: Identity) -> Identity {
        describe(call, self.cuts.iter().map(Vec::as_slice), &self.periodic)
    }

    /// The team, for collectives over the whole grid. Ranks have the same numbers in both.
    pub fn team(&self) -> &Team {
        &self.team
    }

    /// The number of cells along each axis.
    pub fn cells(&self) -> [usize; D] {
        array::from_fn(|axis| self.cuts[axis][self.ranks()[axis]])
    }

    /// The number of ranks along each axis.
    pub fn ranks(&self) -> [usize; D] {
        self.cuts.each_ref().map(|cuts| cuts.len() - 1)
    }

    /// Which axes wrap around.
    pub fn periodic(&self) -> [bool; D] {
        self.periodic
    }

    /// The caller's position among the ranks.
    pub fn coordinates(&self) -> [usize; D] {
        self.place(self.team.rank())
    }

    /// A rank's position among the ranks.
    pub fn coordinates_of(&self, rank: usize) -> Result<[usize; D]> {
        self.team.world_rank(rank).map(|_| self.place(rank))
    }

    /// The rank at a position, or `None` if that is outside the grid.
    pub fn rank_at(&self, coordinates: [usize; D]) -> Option<usize> {
        let mut axes = coordinates.into_iter().zip(self.ranks());
        axes.try_fold(0, |rank, (at, count)| (at < count).then(|| rank * count + at))
    }

    /// The rank that is `offset` blocks from the caller, or `None` past the end of an axis that is not periodic.
    pub fn neighbour(&self, offset: [isize; D]) -> Option<usize> {
        let mut at = self.coordinates();
        for axis in 0..D {
            at[axis] = self.shifted(axis, at[axis], offset[axis])?;
        }
        self.rank_at(at)
    }

    /// The cells that the caller owns.
    pub fn block(&self) -> [Range<usize>; D] {
        self.block_at(self.coordinates())
    }

    /// The cells that a rank owns.
    pub fn block_of(&self, rank: usize) -> Result<[Range<usize>; D]> {
        Ok(self.block_at(self.coordinates_of(rank)?))
    }

    /// The distribution that gives each rank its [`block`](Self::block), for use on the grid's team. Cells are
    /// numbered with the last axis contiguous, and an [`Array`](crate::Array)'s columns are that axis.
    ///
    /// ```
    /// # use farside::{Array, Grid};
    /// # farside::testing::run(3, |world| {
    /// let grid = Grid::new(world, [100, 8], [false; 2])?;
    /// let array = Array::<f64>::zeroed(world, grid.distribution())?;
    /// assert_eq!(array.patch_of(1)?, Some([34..67, 0..8]));
    /// # Ok(()) });
    /// ```
    pub fn distribution(&self) -> Distribution {
        let own_shape = self.block().map(|cells| cells.len());
        Distribution::of_grid(pad_to_3d(self.ranks()), self.team.rank(), pad_to_3d(own_shape))
    }

    /// Makes a team of the ranks that differ from the caller only along the marked axes, such as its row.
    /// They must all call it, and keep their order.
    pub fn along(&self, axes: [bool; D]) -> Result<Team> {
        let own = self.coordinates();
        let is_member = |&rank: &usize| (0..D).all(|axis| axes[axis] || self.place(rank)[axis] == own[axis]);
        self.team.subset(&(0..self.team.size()).filter(is_member).collect::<Vec<_>>(), u32::MAX)
    }

    pub(super) fn shifted(&self, axis: usize, from: usize, by: isize) -> Option<usize> {
        let (count, to) = (self.ranks()[axis] as i128, from as i128 + by as i128);
        (self.periodic[axis] || (0..count).contains(&to)).then(|| to.rem_euclid(count) as usize)
    }

    pub(super) fn place(&self, mut rank: usize) -> [usize; D] {
        let mut at = self.ranks();
        for count in at.iter_mut().rev() {
            (*count, rank) = (rank % *count, rank / *count);
        }
        at
    }

    fn block_at(&self, at: [usize; D]) -> [Range<usize>; D] {
        array::from_fn(|axis| self.cuts[axis][at[axis]]..self.cuts[axis][at[axis] + 1])
    }
}

fn describe<'a>(call: Identity, lists: impl Iterator<Item = &'a [usize]>, flags: &[bool]) -> Identity {
    let numbers = lists.flat_map(|list| list.iter().copied().chain([list.len()]));
    numbers.chain(flags.iter().map(|&flag| flag.into())).fold(call, |call, number| call.with(number as u64))
}
