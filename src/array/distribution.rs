//! An array's shape, and how its elements are divided among the ranks.

use farside_windows::wording::Count;

use super::axis::Axis;
use super::placement::Placement;
use crate::collective::fail_together;
use crate::error::bail;
use crate::team::Identity;
use crate::{Result, Team};

/// The length of an [`Array`](crate::Array), and which rank has each element.
///
/// [`Grid::distribution`](crate::Grid::distribution) makes one too.
///
/// ```
/// # use farside::{Array, Distribution};
/// # farside::testing::run(2, |world| {
/// let blocks = Array::<u8>::zeroed(world, Distribution::block(10))?;
/// let dealt = Array::<u8>::zeroed(world, Distribution::cyclic(10))?;
/// assert_eq!((blocks.owner(3)?, dealt.owner(3)?), (0, 1));
/// # Ok(()) });
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Distribution(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Block { len: usize },
    BlockCyclic { len: usize, block: usize },
    Blocks2d { shape: [usize; 2], grid: Option<[usize; 2]> },
    BlockCyclic2d { shape: [usize; 2], block: [usize; 2], grid: Option<[usize; 2]> },
    // A `Distribution` is `Copy`, so these two hold one rank's block, and the ranks exchange theirs to place it.
    Uneven { own_len: usize },
    Grid { ranks: [usize; 3], rank: usize, own_shape: [usize; 3] },
}

impl Distribution {
    /// Each rank in turn has the next `len / ranks` elements, rounded up. So the last ranks may have fewer, or none.
    pub fn block(len: usize) -> Self {
        Self(Kind::Block { len })
    }

    /// Each rank in turn has the next `own_len` elements. Each gives its own number, which may be zero.
    ///
    /// ```
    /// # use farside::{Array, Distribution};
    /// # farside::testing::run(3, |world| {
    /// let array = Array::<f32>::zeroed(world, Distribution::uneven(10 * world.rank()))?;
    /// assert_eq!((array.len(), array.locate(12)?), (30, (2, 2)));
    /// # Ok(()) });
    /// ```
    pub fn uneven(own_len: usize) -> Self {
        Self(Kind::Uneven { own_len })
    }

    /// Rank `i % ranks` has element `i`.
    pub fn cyclic(len: usize) -> Self {
        Self::block_cyclic(len, 1)
    }

    /// Blocks of `block` elements are dealt out to the ranks in turn.
    pub fn block_cyclic(len: usize, block: usize) -> Self {
        Self(Kind::BlockCyclic { len, block })
    }

    /// A matrix of `[rows, columns]`, cut into a rectangle for each rank, as near square as the rank count allows.
    /// An element's global index is `row * columns + column`.
    pub fn blocks_2d(shape: [usize; 2]) -> Self {
        Self(Kind::Blocks2d { shape, grid: None })
    }

    /// Like [`blocks_2d`](Self::blocks_2d), on a grid of `[rows, columns]` of ranks, which are numbered row by row.
    pub fn blocks_2d_on(shape: [usize; 2], grid: [usize; 2]) -> Self {
        Self(Kind::Blocks2d { shape, grid: Some(grid) })
    }

    /// A matrix of `[rows, columns]`, cut into tiles of the shape `block`. Rows of tiles are dealt out in turn to the
    /// rows of a grid of ranks, and columns to its columns, as in ScaLAPACK. The grid is that of
    /// [`blocks_2d`](Self::blocks_2d).
    pub fn block_cyclic_2d(shape: [usize; 2], block: [usize; 2]) -> Self {
        Self(Kind::BlockCyclic2d { shape, block, grid: None })
    }

    /// Like [`block_cyclic_2d`](Self::block_cyclic_2d), on a grid of `[rows, columns]` of ranks, which are numbered
    /// row by row.
    pub fn block_cyclic_2d_on(shape: [usize; 2], block: [usize; 2], grid: [usize; 2]) -> Self {
        Self(Kind::BlockCyclic2d { shape, block, grid: Some(grid) })
    }

    /// One block for each rank of a grid, of which the caller's has `own_shape`.
    pub(crate) fn of_grid(ranks: [usize; 3], rank: usize, own_shape: [usize; 3]) -> Self {
        Self(Kind::Grid { ranks, rank, own_shape })
    }

    /// Works out where the elements are on a team. Collective. It fails on every rank or on none.
    #[track_caller]
    pub(crate) fn place(self, team: &Team, call: Identity) -> Result<Placement> {
        let ranks = team.size();
        let placed = match self.0 {
            Kind::Block { len } => place_evenly([1, len], None, [1, ranks], ranks),
            Kind::BlockCyclic { len, block } => place_evenly([1, len], Some([1, block]), [1, ranks], ranks),
            Kind::Blocks2d { shape, grid } => {
                place_evenly(shape, None, grid.unwrap_or_else(|| squarest_grid(shape, ranks)), ranks)
            }
            Kind::BlockCyclic2d { shape, block, grid } => {
                place_evenly(shape, Some(block), grid.unwrap_or_else(|| squarest_grid(shape, ranks)), ranks)
            }
            Kind::Uneven { own_len } => return place_unevenly(team, call, [1, 1, ranks], [1, 1, own_len]),
            Kind::Grid { ranks, rank, own_shape } => {
                fail_together(team, call, check_grid_team(team, ranks.iter().product(), rank))?;
                return place_unevenly(team, call, ranks, own_shape);
            }
        };
        let placement = fail_together(team, call, placed)?;
        team.context().enter(placement.identify(call))?.barrier()?;
        Ok(placement)
    }
}

/// With no `block`, each rank has one.
fn place_evenly(
    shape: [usize; 2],
    block: Option<[usize; 2]>,
    grid: [usize; 2],
    ranks: usize,
) -> Result<Placement> {
    let [down, across] = grid;
    if block.is_some_and(|block| block.contains(&0)) {
        bail!(InvalidArgument, "a block needs at least one element");
    }
    if down.checked_mul(across) != Some(ranks) {
        bail!(
            InvalidArgument,
            "a grid of {down} by {across} does not have the team's {}",
            Count(ranks, "rank")
        );
    }
    check_len(shape)?;
    let [rows, columns] = [0, 1].map(|axis| {
        let block = block.map_or(shape[axis].div_ceil(grid[axis]), |block| block[axis]);
        Axis::block_cyclic(shape[axis], block, grid[axis])
    });
    Ok(Placement::new(rows, columns))
}

/// Collective. Every rank checks the same shapes, so all come to the same outcome.
#[track_caller]
fn place_unevenly(team: &Team, call: Identity, grid: [usize; 3], own_shape: [usize; 3]) -> Result<Placement> {
    let mut call = team.context().enter(grid.iter().fold(call, |call, &ranks| call.with(ranks as u64)))?;
    call.barrier()?;
    let (shapes, strides) = (call.allgather(own_shape)?, [grid[1] * grid[2], grid[2], 1]);
    let len_at = |axis: usize, place: usize| shapes[place * strides[axis]][axis];
    let expected = |rank: usize| [0, 1, 2].map(|axis| len_at(axis, rank / strides[axis] % grid[axis]));
    if let Some(rank) = (0..team.size()).find(|&rank| shapes[rank] != expected(rank)) {
        bail!(Mismatch, "rank {rank}'s distribution was made from another grid than the other ranks'");
    }
    let cuts = [0, 1, 2].map(|axis| {
        let mut cuts = vec![0usize];
        (0..grid[axis]).for_each(|place| cuts.push(cuts[place].saturating_add(len_at(axis, place))));
        cuts
    });
    let lens = [0, 1, 2].map(|axis| cuts[axis][grid[axis]]);
    check_len([lens[0].saturating_mul(lens[1]), lens[2]])?;
    let [planes, rows, columns] = cuts;
    Ok(Placement::new(Axis::uneven(planes, rows), Axis::uneven(vec![0, 1], columns)))
}

fn check_grid_team(team: &Team, ranks: usize, rank: usize) -> Result<()> {
    if (team.size(), team.rank()) != (ranks, rank) {
        bail!(
            InvalidArgument,
            "the distribution was made by rank {rank} of a grid of {ranks}, and given to rank {} of a team of {}. \
             Use the grid's team",
            team.rank(),
            team.size()
        );
    }
    Ok(())
}

fn check_len([rows, columns]: [usize; 2]) -> Result<()> {
    if rows.max(1).saturating_mul(columns.max(1)) > Placement::MAX_LEN {
        bail!(OutOfMemory, "cannot allocate {rows} by {columns} elements: no cluster has that much memory");
    }
    Ok(())
}

/// The grid whose rectangles have the shortest edges. Of equals, the one with the longest rows.
fn squarest_grid([rows, columns]: [usize; 2], ranks: usize) -> [usize; 2] {
    let grids =
        (1..=ranks).filter(|&across| ranks.is_multiple_of(across)).map(|across| [ranks / across, across]);
    let edges = |&[down, across]: &[usize; 2]| rows as u128 * across as u128 + columns as u128 * down as u128;
    grids.min_by_key(edges).unwrap_or([1, 1])
}
