//! Cartesian, graph and distributed-graph topologies. Ranks are never reordered.

use farside::raw::wording::Count;

use crate::{
    ffi::{
        argument::{Array, Integer},
        constants::*,
        error::{Result, ensure, mpi_error},
        handle::Handle,
    },
    object::comm::Comm,
};

#[derive(Clone)]
pub enum Topology {
    Cartesian(Grid),
    Graph(Graph),
    DistributedGraph { sources: Edges, destinations: Edges },
}

/// A graph that every rank knows in full.
#[derive(Clone)]
pub struct Graph {
    /// Where each node's neighbours end in `edges`.
    pub ends: Vec<i32>,
    pub edges: Vec<i32>,
}

#[derive(Clone)]
pub struct Grid {
    pub sides: Vec<i32>,
    pub periodic: Vec<i32>,
}

#[derive(Clone)]
pub struct Edges {
    /// `MPI_PROC_NULL` may be among them, as it is on the border of a grid.
    pub ranks: Vec<i32>,
    pub weights: Option<Vec<i32>>,
}

impl Grid {
    pub fn of<'a>(comm: Handle<Comm>) -> Result<&'a Self> {
        match &comm.get()?.topology {
            Some(Topology::Cartesian(grid)) => Ok(grid),
            _ => Err(mpi_error!(MPI_ERR_TOPOLOGY, "the communicator has no Cartesian topology")),
        }
    }

    pub fn coordinates(&self, rank: usize) -> Vec<i32> {
        let coordinate =
            |axis: usize| rank as i32 / self.sides[axis + 1..].iter().product::<i32>() % self.sides[axis];
        (0..self.sides.len()).map(coordinate).collect()
    }

    /// The rank at these coordinates, unless one is past an edge that does not wrap.
    pub fn rank(&self, coordinates: &[i64]) -> Option<i32> {
        self.sides.iter().zip(&self.periodic).zip(coordinates).try_fold(
            0,
            |rank, ((&side, &periodic), &at)| {
                let wrapped = at.rem_euclid(side.into());
                (periodic != 0 || wrapped == at).then_some(rank * side + wrapped as i32)
            },
        )
    }

    /// The rank that is `steps` along `axis` from these coordinates.
    pub fn shifted(&self, from: &[i32], axis: usize, steps: i64) -> Option<i32> {
        let mut at = Vec::from_iter(from.iter().map(|&at| i64::from(at)));
        at[axis] += steps;
        self.rank(&at)
    }

    pub fn give(&self, values: &[i32], room: i32, list: Array<i32>) -> Result<()> {
        let axes = self.sides.len();
        ensure!(
            room.count()? >= axes,
            MPI_ERR_ARG,
            "there is room for {room} dimensions, and the grid has {axes}"
        );
        list.write(values)
    }
}

impl Graph {
    pub fn of<'a>(comm: Handle<Comm>) -> Result<&'a Self> {
        match &comm.get()?.topology {
            Some(Topology::Graph(graph)) => Ok(graph),
            _ => Err(mpi_error!(MPI_ERR_TOPOLOGY, "the communicator has no topology from MPI_Graph_create")),
        }
    }

    pub fn read(comm: &Comm, nodes: i32, ends: Array<i32>, edges: Array<i32>) -> Result<Self> {
        let size = comm.intra()?.size();
        ensure!(
            nodes as usize <= size,
            MPI_ERR_ARG,
            "a graph of {nodes} nodes does not fit on {}",
            Count(size, "rank")
        );
        let ends = ends.read(nodes)?.to_vec();
        let rises = [0].iter().chain(&ends).is_sorted();
        ensure!(
            rises,
            MPI_ERR_ARG,
            "the index holds running totals of the nodes' degrees, so it cannot fall"
        );
        let edges = edges.read(ends.last().copied().unwrap_or(0))?.to_vec();
        match edges.iter().find(|node| !(0..nodes).contains(node)) {
            Some(node) => Err(mpi_error!(MPI_ERR_RANK, "an edge leads to node {node} in a graph of {nodes}")),
            None => Ok(Self { ends, edges }),
        }
    }

    pub fn neighbours(&self, node: usize) -> &[i32] {
        let start = node.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        &self.edges[start as usize..self.ends[node] as usize]
    }
}

impl Edges {
    pub fn read(comm: &Comm, degree: i32, ranks: Array<i32>, weights: Array<i32>) -> Result<Self> {
        let ranks = ranks.read(degree)?.to_vec();
        ranks
            .iter()
            .filter(|&&rank| rank != MPI_PROC_NULL)
            .try_for_each(|&rank| comm.peer(rank).map(drop))?;
        let weights = match weights.address() {
            MPI_UNWEIGHTED => None,
            MPI_WEIGHTS_EMPTY => {
                ensure!(degree == 0, MPI_ERR_ARG, "{degree} edges cannot have MPI_WEIGHTS_EMPTY");
                Some(Vec::new())
            }
            _ => Some(weights.read(degree)?.to_vec()),
        };
        Ok(Self { ranks, weights })
    }

    pub fn give(&self, room: i32, ranks: Array<i32>, weights: Array<i32>) -> Result<()> {
        let len = room.count()?.min(self.ranks.len());
        ranks.write(&self.ranks[..len])?;
        match &self.weights {
            Some(held) if !matches!(weights.address(), MPI_UNWEIGHTED | MPI_WEIGHTS_EMPTY) => {
                weights.write(&held[..len])
            }
            _ => Ok(()),
        }
    }
}
