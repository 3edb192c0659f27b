//! Which elements each rank owns, which others it needs, and who needs its own. Nothing here touches a field.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use farside_windows::wording::Count;
use rustc_hash::FxHashSet;

use super::protocol::{Channel, Channels, Place, SLOT_SPACING};
use crate::array::Placement;
use crate::collective::fail_together;
use crate::error::bail;
use crate::team::Identity;
use crate::{Distribution, Op, Result, Team};

/// The elements of a distributed vector that a rank holds: first those that it owns, then *ghosts*, which are copies of
/// other ranks'. It is to an [`IrregularHalo`](crate::IrregularHalo) what a [`Grid`](crate::Grid) is to a
/// [`Halo`](crate::Halo). A clone is another handle to the same map.
///
/// Owned elements are in their global order. Ghosts are ordered by their owner, and then in the same way.
///
/// ```
/// # use farside::{Distribution, IndexMap};
/// # farside::testing::run(2, |world| {
/// let map = IndexMap::new(world, Distribution::block(10), [9, 0, 7, 9])?;
/// if world.rank() == 0 {
///     assert_eq!((map.owned(), map.ghosts()), (0..5, 5..7));
///     assert_eq!((map.local_index(9), map.global_index(5)), (Some(6), Some(7)));
/// }
/// # Ok(()) });
/// ```
#[derive(Clone)]
pub struct IndexMap(Arc<Shared>);

struct Shared {
    team: Team,
    placement: Placement,
    owned_len: usize,
    /// Each ghost's owner, and its local index there. Sorted.
    ghosts: Vec<(usize, usize)>,
    /// In rank order.
    neighbours: Vec<Neighbour>,
}

/// A rank that owns some of this rank's ghosts, or has ghosts of its elements, or both.
pub(super) struct Neighbour {
    rank: usize,
    /// Where in a field the ghosts of its elements are.
    pub ghosts: Range<usize>,
    /// The local indices of the owned elements of which it has ghosts. They rise.
    pub shared: Vec<usize>,
}

impl IndexMap {
    /// Makes a ghost for each global index in `needed` that another rank owns. Collective.
    ///
    /// Indices may repeat and come in any order, so `needed` can be the columns of the rank's sparse rows.
    #[track_caller]
    pub fn new(
        team: &Team,
        distribution: Distribution,
        needed: impl IntoIterator<Item = usize>,
    ) -> Result<Self> {
        let call = const { Identity::new("IndexMap::new") };
        let placement = distribution.place(team, call)?;
        let ghosts = fail_together(team, call, find_ghosts(&placement, team.rank(), needed))?;
        let mut wanted = vec![Vec::new(); team.size()];
        ghosts.iter().for_each(|&(owner, local)| wanted[owner].push(local));
        let owned_len = placement.part(team.rank()).len();
        let (mut neighbours, mut start) = (Vec::new(), owned_len);
        for (rank, shared) in team.exchange_parts(call, &|rank| &wanted[rank][..])?.into_iter().enumerate() {
            let ghosts = start..start + wanted[rank].len();
            start = ghosts.end;
            // Halos index fields with these, unchecked.
            if !shared.is_sorted_by(|a, b| a < b) || shared.last().is_some_and(|&last| last >= owned_len) {
                bail!(Mismatch, "rank {rank} needs an element that this rank does not own");
            }
            if !ghosts.is_empty() || !shared.is_empty() {
                neighbours.push(Neighbour { rank, ghosts, shared });
            }
        }
        Ok(Self(Arc::new(Shared { team: team.clone(), placement, owned_len, ghosts, neighbours })))
    }

    /// The team that made the map.
    pub fn team(&self) -> &Team {
        &self.0.team
    }

    /// The number of elements in each of this rank's fields, ghosts included.
    #[inline]
    pub fn field_len(&self) -> usize {
        self.0.owned_len + self.0.ghosts.len()
    }

    /// Where in a field the owned elements are.
    pub fn owned(&self) -> Range<usize> {
        0..self.0.owned_len
    }

    /// Where in a field the ghosts are.
    pub fn ghosts(&self) -> Range<usize> {
        self.0.owned_len..self.field_len()
    }

    /// Where in a field an element is, or `None` if this rank neither owns it nor has a ghost of it.
    pub fn local_index(&self, global_index: usize) -> Option<usize> {
        let Shared { team, placement, owned_len, ghosts, .. } = &*self.0;
        match (global_index < placement.len()).then(|| placement.locate(global_index))? {
            (owner, local) if owner == team.rank() => Some(local),
            ghost => ghosts.binary_search(&ghost).ok().map(|ghost| owned_len + ghost),
        }
    }

    /// The inverse of [`local_index`](Self::local_index), or `None` past the end of a field.
    pub fn global_index(&self, local_index: usize) -> Option<usize> {
        let (owner, local) = match local_index.checked_sub(self.0.owned_len) {
            Some(ghost) => *self.0.ghosts.get(ghost)?,
            None => (self.0.team.rank(), local_index),
        };
        Some(self.0.placement.part(owner).global(local))
    }

    #[inline]
    pub(super) fn neighbours(&self) -> &[Neighbour] {
        &self.0.neighbours
    }

    /// Agrees on a channel to each neighbour, in their order. Collective. It fails on every rank or on none.
    #[track_caller]
    pub(super) fn channels<T>(&self, call: Identity) -> Result<Channels> {
        let (team, line) = (self.team(), 64 / size_of::<T>().clamp(1, 64));
        team.context().enter(call.with_type::<T>())?.barrier()?;
        let (mut offers, mut inbox_len) = (vec![[0; 5]; team.size()], 0);
        for (index, Neighbour { rank, ghosts, shared }) in self.neighbours().iter().enumerate() {
            let room = ghosts.len().max(shared.len()).next_multiple_of(line);
            offers[*rank] = [inbox_len, inbox_len + room, ghosts.len(), shared.len(), index * SLOT_SPACING];
            inbox_len += 2 * room;
        }
        let theirs = team.alltoall_in(call.name, &offers)?;
        // Ranks may have passed different maps of one team.
        let fits = |rank: usize| [theirs[rank][3], theirs[rank][2]] == offers[rank][2..4];
        let mut needs = [self.neighbours().len() * SLOT_SPACING, usize::from(!(0..team.size()).all(fits))];
        team.allreduce_in(call.name, &mut needs, Op::Max)?;
        let [slots, 0] = needs else {
            bail!(Mismatch, "the ranks gave `{}` index maps that were not made together", call.name);
        };
        let place = |[even, odd, to_ghosts, to_owners, slot]: [usize; 5]| Place {
            offsets: [even, odd],
            lens: [to_ghosts, to_owners],
            slot,
        };
        let list = self.neighbours().iter().map(|&Neighbour { rank, .. }| Channel {
            rank,
            outgoing: place(theirs[rank]),
            incoming: place(offers[rank]),
        });
        Ok(Channels { list: list.collect(), inbox_len, slots })
    }

    #[inline]
    pub(super) fn check_field(&self, len: usize) -> Result<()> {
        if len != self.field_len() {
            bail!(
                InvalidArgument,
                "the field has {}, but needs {} that this rank owns and then {}",
                Count(len, "element"),
                self.0.owned_len,
                Count(self.0.ghosts.len(), "ghost")
            );
        }
        Ok(())
    }
}

fn find_ghosts(
    placement: &Placement,
    rank: usize,
    needed: impl IntoIterator<Item = usize>,
) -> Result<Vec<(usize, usize)>> {
    let (mut ghosts, len) = (FxHashSet::default(), placement.len());
    for index in needed {
        if index >= len {
            bail!(OutOfBounds, "index {index} is needed, but the distribution has {}", Count(len, "element"));
        }
        ghosts.extend(Some(placement.locate(index)).filter(|&(owner, _)| owner != rank));
    }
    let mut ghosts = Vec::from_iter(ghosts);
    ghosts.sort_unstable();
    Ok(ghosts)
}

impl fmt::Debug for IndexMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct("IndexMap");
        out.field("owned", &self.owned()).field("ghosts", &self.ghosts()).finish_non_exhaustive()
    }
}
