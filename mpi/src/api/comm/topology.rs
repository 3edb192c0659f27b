//! The calls that make and query Cartesian topologies.

use farside::raw::wording::Count;

use crate::{
    ffi::{
        argument::{Array, Const, Integer, Out},
        constants::*,
        error::{Result, ensure, mpi_error},
        export::export,
        handle::Handle,
    },
    object::{
        comm::Comm,
        topology::{Grid, Topology},
    },
};

/// `count` falling factors of `product`, with the largest and the smallest as close as can be. Among such lists it
/// takes the one whose smaller factors are largest.
fn balanced_factors(product: i32, count: usize) -> Option<Vec<i32>> {
    let mut divisors = Vec::from_iter((1..=product.isqrt()).filter(|factor| product % factor == 0));
    divisors.reverse();
    let mut best = Vec::new();
    // An `int` has at most 30 prime factors, so any further sides are 1.
    match count.min(31) {
        0 => return (product == 1).then_some(best),
        count => search_factors(&divisors, product, count as u32, &mut Vec::new(), &mut best),
    }
    best.reverse();
    best.resize(count, 1);
    Some(best)
}

/// Tries the ways to add `count` rising factors of `rest` to those `chosen`. `divisors` fall from the square root.
fn search_factors(divisors: &[i32], rest: i32, count: u32, chosen: &mut Vec<i32>, best: &mut Vec<i32>) {
    if count == 1 {
        *best = [chosen, &[rest][..]].concat();
        return;
    }
    let least = chosen.last().copied().unwrap_or(1);
    for &factor in divisors.iter().take_while(|&&factor| factor >= least) {
        if rest % factor != 0 || factor.checked_pow(count).is_none_or(|power| power > rest) {
            continue;
        }
        // To be better, a list needs all its factors under this limit.
        let smallest = chosen.first().copied().unwrap_or(factor);
        let limit = best.last().map(|largest| largest - best[0] + smallest);
        if limit.is_some_and(|limit| (limit - 1).saturating_pow(count - 1) < rest / factor) {
            break;
        }
        chosen.push(factor);
        search_factors(divisors, rest / factor, count - 1, chosen, best);
        chosen.pop();
    }
}

fn cells(sides: &[i32]) -> Option<i32> {
    sides.iter().try_fold(1, |cells: i32, &side| cells.checked_mul(side).filter(|_| side > 0))
}

fn is_in_grid(comm: &Comm, sides: &[i32]) -> Result<bool> {
    let size = comm.intra()?.size();
    let too_many = || mpi_error!(MPI_ERR_DIMS, "a grid of {sides:?} does not fit on {}", Count(size, "rank"));
    Ok(comm.rank() < cells(sides).filter(|&cells| cells as usize <= size).ok_or_else(too_many)? as usize)
}

export!(
    #[on(())]
    fn Dims_create(nodes: i32, n: i32, sides: Array<i32>) {
        let given = sides.read(n)?.to_vec();
        let fixed: Vec<i32> = given.iter().copied().filter(|&side| side != 0).collect();
        let mut chosen = cells(&fixed)
            .filter(|cells| nodes > 0 && nodes % cells == 0)
            .and_then(|cells| balanced_factors(nodes / cells, given.len() - fixed.len()))
            .ok_or_else(|| mpi_error!(MPI_ERR_DIMS, "no grid with the sides {given:?} has {nodes} nodes"))?
            .into_iter();
        let fill = |&side: &i32| if side == 0 { chosen.next().unwrap_or(1) } else { side };
        sides.write(&given.iter().map(fill).collect::<Vec<_>>())
    }

    #[on(comm)]
    fn Cart_create(
        comm: Handle<Comm>,
        n: i32,
        sides: Const<Array<i32>>,
        periodic: Const<Array<i32>>,
        _reorder: i32,
        new: Out<Handle<Comm>>,
    ) {
        let (comm, sides) = (comm.get()?, sides.read(n)?.to_vec());
        let is_member = is_in_grid(comm, &sides)?;
        let grid =
            Grid { sides, periodic: periodic.read(n)?.iter().map(|&wraps| (wraps != 0).into()).collect() };
        let team = comm.collective()?.split(is_member.then_some(0), 0)?;
        comm.derive(team, Some(Topology::Cartesian(grid)), new)
    }

    #[on(comm)]
    fn Cart_map(
        comm: Handle<Comm>,
        n: i32,
        sides: Const<Array<i32>>,
        _periodic: Const<Array<i32>>,
        rank: Out<i32>,
    ) {
        let comm = comm.get()?;
        rank.give(i32::or_undefined(is_in_grid(comm, sides.read(n)?)?.then(|| comm.rank())))
    }

    #[on(comm)]
    fn Cart_sub(comm: Handle<Comm>, kept: Const<Array<i32>>, new: Out<Handle<Comm>>) {
        let (grid, comm) = (Grid::of(comm)?, comm.get()?);
        let kept = kept.read(grid.sides.len() as i32)?;
        let keep = |values: &[i32]| {
            values.iter().zip(kept).filter(|(_, kept)| **kept != 0).map(|(value, _)| *value).collect()
        };
        let corner = grid
            .coordinates(comm.rank())
            .into_iter()
            .zip(kept)
            .map(|(at, &kept)| if kept == 0 { at.into() } else { 0 });
        let color = grid.rank(&corner.collect::<Vec<_>>());
        let team = comm.collective()?.split(color.map(|color| color as _), 0)?;
        comm.derive(
            team,
            Some(Topology::Cartesian(Grid { sides: keep(&grid.sides), periodic: keep(&grid.periodic) })),
            new,
        )
    }

    #[on(comm)]
    fn Cartdim_get(comm: Handle<Comm>, n: Out<i32>) {
        n.give(Grid::of(comm)?.sides.len() as i32)
    }

    #[on(comm)]
    fn Cart_get(
        comm: Handle<Comm>,
        room: i32,
        sides: Array<i32>,
        periodic: Array<i32>,
        coordinates: Array<i32>,
    ) {
        let grid = Grid::of(comm)?;
        grid.give(&grid.sides, room, sides)?;
        grid.give(&grid.periodic, room, periodic)?;
        grid.give(&grid.coordinates(comm.get()?.rank()), room, coordinates)
    }

    #[on(comm)]
    fn Cart_coords(comm: Handle<Comm>, rank: i32, room: i32, coordinates: Array<i32>) {
        let grid = Grid::of(comm)?;
        grid.give(&grid.coordinates(comm.get()?.peer(rank)?), room, coordinates)
    }

    #[on(comm)]
    fn Cart_rank(comm: Handle<Comm>, coordinates: Const<Array<i32>>, rank: Out<i32>) {
        let grid = Grid::of(comm)?;
        let at = coordinates.widened(grid.sides.len() as i32)?;
        rank.give(
            grid.rank(&at)
                .ok_or_else(|| mpi_error!(MPI_ERR_ARG, "{at:?} is outside a grid of {:?}", grid.sides))?,
        )
    }

    #[on(comm)]
    fn Cart_shift(comm: Handle<Comm>, axis: i32, steps: i32, source: Out<i32>, destination: Out<i32>) {
        let grid = Grid::of(comm)?;
        let here = grid.coordinates(comm.get()?.rank());
        ensure!(
            (axis as usize) < here.len(),
            MPI_ERR_DIMS,
            "a grid of {:?} has no direction {axis}",
            grid.sides
        );
        source.set(grid.shifted(&here, axis as usize, -steps.wide()).unwrap_or(MPI_PROC_NULL));
        destination.give(grid.shifted(&here, axis as usize, steps.wide()).unwrap_or(MPI_PROC_NULL))
    }

    #[on(comm)]
    fn Topo_test(comm: Handle<Comm>, kind: Out<i32>) {
        kind.give(match comm.get()?.topology {
            Some(Topology::Cartesian(_)) => MPI_CART,
            Some(Topology::Graph(_)) => MPI_GRAPH,
            Some(Topology::DistributedGraph { .. }) => MPI_DIST_GRAPH,
            None => MPI_UNDEFINED,
        })
    }
);
