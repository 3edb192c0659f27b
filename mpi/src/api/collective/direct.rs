//! Collectives in which each block goes straight to its rank: among neighbours, and between an intercommunicator's
//! two groups.

use farside::raw::wording::AllRanks;
use farside::raw::{self, Collective};

use super::{blocks::Blocks, for_buffers};
use crate::{
    ffi::{
        constants::*,
        error::{Result, ensure, mpi_error},
    },
    object::{collective::Call, comm::Comm, topology::Topology},
};

/// The ranks of the team that a call receives from and sends to, in the order of their blocks. `None` is `MPI_PROC_NULL`.
#[derive(Default)]
pub struct Peers {
    pub sources: Vec<Option<usize>>,
    pub destinations: Vec<Option<usize>>,
    /// On a grid, both neighbours along an axis may be one rank. What it sends backwards comes first, and belongs in
    /// the block of the neighbour ahead.
    swaps_source_pairs: bool,
}

impl Peers {
    pub fn neighbours(comm: &Comm) -> Result<Self> {
        let list = |ranks: &[i32]| Vec::from_iter(ranks.iter().map(|&rank| usize::try_from(rank).ok()));
        let both_ways =
            |peers: Vec<_>| Self { sources: peers.clone(), destinations: peers, ..Self::default() };
        Ok(match &comm.topology {
            Some(Topology::Cartesian(grid)) => {
                let here = grid.coordinates(comm.rank());
                let along =
                    |axis| [-1, 1].map(|step| grid.shifted(&here, axis, step).map(|rank| rank as usize));
                Self { swaps_source_pairs: true, ..both_ways((0..here.len()).flat_map(along).collect()) }
            }
            Some(Topology::Graph(graph)) => both_ways(list(graph.neighbours(comm.rank()))),
            Some(Topology::DistributedGraph { sources, destinations }) => Self {
                sources: list(&sources.ranks),
                destinations: list(&destinations.ranks),
                ..Self::default()
            },
            None => {
                return Err(mpi_error!(
                    MPI_ERR_TOPOLOGY,
                    "the communicator has no topology, and so no neighbours"
                ));
            }
        })
    }

    /// Every rank of the other group, both ways.
    pub fn remote(comm: &Comm) -> Self {
        let peers = Vec::from_iter(comm.remote.clone().map(Some));
        Self { sources: peers.clone(), destinations: peers, ..Self::default() }
    }

    /// From the root to every rank of the other group. The rest of the root's group has no peers.
    pub fn from_root(comm: &Comm, root: i32) -> Result<Self> {
        let ranks = comm.remote.len();
        Ok(match root {
            MPI_ROOT => Self { sources: Vec::new(), ..Self::remote(comm) },
            MPI_PROC_NULL => Self::default(),
            _ => {
                ensure!(
                    (root as usize) < ranks,
                    MPI_ERR_ROOT,
                    "the root is {root}: the other group has {}",
                    AllRanks(ranks)
                );
                Self { sources: vec![Some(comm.peer(root)?)], ..Self::default() }
            }
        })
    }

    pub fn to_root(comm: &Comm, root: i32) -> Result<Self> {
        let Self { sources, destinations, .. } = Self::from_root(comm, root)?;
        Ok(Self { sources: destinations, destinations: sources, ..Self::default() })
    }

    /// Sends every destination the same block. Each closure takes a number of blocks, and is not called for none.
    pub fn allgather(self, sent: impl MakeBlocks, received: impl MakeBlocks) -> Result<Direct> {
        let blocks = if self.destinations.is_empty() { Blocks::none() } else { sent(1) };
        self.with_sent(blocks?, |_| 0, received)
    }

    /// Sends every destination a block of its own.
    pub fn alltoall(self, sent: impl MakeBlocks, received: impl MakeBlocks) -> Result<Direct> {
        let blocks =
            if self.destinations.is_empty() { Blocks::none() } else { sent(self.destinations.len()) };
        self.with_sent(blocks?, |place| place, received)
    }

    fn with_sent(
        self,
        sent: Blocks,
        block_of: fn(usize) -> usize,
        received: impl MakeBlocks,
    ) -> Result<Direct> {
        let Self { sources, destinations, swaps_source_pairs } = self;
        let received = if sources.is_empty() { Blocks::none() } else { received(sources.len()) };
        let order = (0..sources.len()).map(|place| place ^ usize::from(swaps_source_pairs));
        Ok(Direct {
            sent: Side::new(
                sent,
                destinations.iter().enumerate().map(|(place, rank)| (block_of(place), *rank)),
            ),
            received: Side::new(received?, order.map(|place| (place, sources[place]))),
        })
    }
}

pub trait MakeBlocks: FnOnce(usize) -> Result<Blocks> {}
impl<F: FnOnce(usize) -> Result<Blocks>> MakeBlocks for F {}

/// The blocks that go one way, listed in the order in which they match.
struct Side {
    blocks: Blocks,
    lengths: Vec<usize>,
    displacements: Vec<isize>,
    ranks: Vec<Option<usize>>,
}

impl Side {
    fn new(blocks: Blocks, routes: impl Iterator<Item = (usize, Option<usize>)>) -> Self {
        let ((displacements, lengths), ranks) =
            routes.map(|(block, rank)| (blocks.extent_of(block), rank)).unzip();
        Self { blocks, lengths, displacements, ranks }
    }

    fn shape(&self) -> raw::Blocks<'_> {
        raw::Blocks::Uneven { lengths: &self.lengths, displacements: &self.displacements }
    }
}

pub struct Direct {
    sent: Side,
    received: Side,
}

impl Direct {
    pub fn received(&self) -> &Blocks {
        &self.received.blocks
    }
}

impl Call for Direct {
    fn fill(&self) -> Result<()> {
        // All blocks are unpacked, so one that nothing is sent to must hold what the program had there.
        if self.received.ranks.contains(&None) {
            self.received.blocks.fill()?;
        }
        self.sent.blocks.fill()
    }

    fn describe(&self) -> Collective<'_> {
        let Self { sent, received } = self;
        let (from, into) = (sent.blocks.start(), received.blocks.start());
        let call = Collective::neighbour_alltoall(
            from,
            sent.shape(),
            &sent.ranks,
            into,
            received.shape(),
            &received.ranks,
        );
        for_buffers(call, [sent.blocks.memory(), received.blocks.memory()])
    }

    fn deliver(&self) -> Result<()> {
        self.received.blocks.deliver()
    }
}
