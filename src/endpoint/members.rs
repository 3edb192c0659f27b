//! Sets of ranks, and tables that cost memory only for the ranks in use.

use std::sync::OnceLock;

use farside_windows::wording::AllRanks;
use rustc_hash::FxHashMap;

use crate::Result;
use crate::error::bail;

/// The ranks of a team, and what each is called in the whole job.
pub(crate) enum Members {
    World(usize),
    Listed { world_ranks: Box<[usize]>, team_ranks: FxHashMap<usize, usize> },
}

impl Members {
    pub fn listed(world_ranks: impl IntoIterator<Item = usize>) -> Self {
        let world_ranks: Box<[usize]> = world_ranks.into_iter().collect();
        Self::Listed { team_ranks: world_ranks.iter().copied().zip(0..).collect(), world_ranks }
    }

    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::World(size) => *size,
            Self::Listed { world_ranks, .. } => world_ranks.len(),
        }
    }

    #[inline]
    pub fn world_rank(&self, rank: usize) -> Result<usize> {
        match self {
            Self::World(size) if rank < *size => Ok(rank),
            Self::Listed { world_ranks, .. } if rank < world_ranks.len() => Ok(world_ranks[rank]),
            _ => self.no_such_rank(rank),
        }
    }

    #[inline]
    pub fn team_rank(&self, world_rank: usize) -> Option<usize> {
        match self {
            Self::World(size) => (world_rank < *size).then_some(world_rank),
            Self::Listed { team_ranks, .. } => team_ranks.get(&world_rank).copied(),
        }
    }

    #[cold]
    fn no_such_rank(&self, rank: usize) -> Result<usize> {
        bail!(InvalidRank, "there is no rank {rank}: the team has {}", AllRanks(self.len()))
    }
}

/// A value for each rank of the job, made on first use.
pub(crate) struct PerPeer<T>(Box<[OnceLock<Box<T>>]>);

impl<T: Default> PerPeer<T> {
    pub fn new(ranks: usize) -> Self {
        Self((0..ranks).map(|_| OnceLock::new()).collect())
    }

    #[inline]
    pub fn get(&self, rank: usize) -> &T {
        self.0[rank].get_or_init(Box::default)
    }

    /// The ranks whose value has been made.
    pub fn used(&self) -> impl Iterator<Item = (usize, &T)> {
        self.0.iter().enumerate().filter_map(|(rank, value)| Some((rank, &**value.get()?)))
    }
}
