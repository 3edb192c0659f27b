//! A collective call as a value, which can be run or started.

use std::fmt;

use farside_windows::wording::Count;

use super::allgather::allgather;
use super::alltoall::{exchange, exchange_in_place, exchange_with_neighbours, only};
use super::blocks::{Blocks, one_for_each_rank};
use super::broadcast::broadcast;
use super::reduce::{Receivers, reduce};
use super::reduction::Reduction;
use super::refuse;
use super::scan::scan;
use crate::error::bail;
use crate::race::Flow;
use crate::team::buffers::Bytes;
use crate::team::started::CollectiveRequest;
use crate::team::{CollectiveCall, Identity};
use crate::{Result, Team};

/// A collective call with its arguments, to be [run](Self::run) or [started](Self::start) any number of times. Each
/// rank may do either. The arguments mean what they do in the function of the same name in [`raw`](crate::raw).
///
/// ```
/// # farside::testing::run(3, |world| {
/// use farside::Op;
/// use farside::raw::{Collective, ElementType, Reduction};
///
/// let (own, mut total) = (world.rank() as u64 + 1, 0u64);
/// let sum = Reduction::predefined(ElementType::U64, Op::Sum);
/// let call = Collective::allreduce((&raw const own).cast(), (&raw mut total).cast(), 1, sum);
/// // SAFETY: both numbers are left alone until the request is complete.
/// let request = unsafe { call.start(world) };
/// request.wait()?;
/// assert_eq!(total, 6);
/// # Ok(()) });
/// ```
#[derive(Clone, Copy)]
#[must_use = "it does nothing until it is run or started"]
pub struct Collective<'a> {
    identity: Identity,
    pub(super) synchronises: bool,
    pub(super) is_on_gpu: bool,
    pub(super) from: *const u8,
    pub(super) into: *mut u8,
    pub(super) kind: Kind<'a>,
}

#[derive(Clone, Copy)]
pub(super) enum Kind<'a> {
    Barrier,
    Broadcast {
        root: usize,
        len: usize,
    },
    /// With no root, every rank is given the result.
    Reduce {
        root: Option<usize>,
        count: usize,
        reduction: Reduction<'a>,
    },
    ReduceScatter {
        counts: &'a [usize],
        reduction: Reduction<'a>,
    },
    Scan {
        is_exclusive: bool,
        count: usize,
        reduction: Reduction<'a>,
    },
    Gather {
        root: usize,
        len: usize,
        blocks: Blocks<'a>,
    },
    Scatter {
        root: usize,
        len: usize,
        blocks: Blocks<'a>,
    },
    Allgather {
        len: usize,
        blocks: Blocks<'a>,
    },
    Alltoall {
        sent: Blocks<'a>,
        received: Blocks<'a>,
    },
    Neighbours {
        sent: Blocks<'a>,
        destinations: &'a [Option<usize>],
        received: Blocks<'a>,
        sources: &'a [Option<usize>],
    },
}

impl<'a> Collective<'a> {
    #[inline]
    fn new(identity: Identity, from: *const u8, into: *mut u8, kind: Kind<'a>) -> Self {
        Self { identity, synchronises: true, is_on_gpu: false, from, into, kind }
    }

    /// Ends once every rank has made it. It does not match [`Team::barrier`].
    #[inline]
    pub fn barrier() -> Self {
        Self::new(
            const { Identity::new("barrier").with(0) },
            std::ptr::null(),
            std::ptr::null_mut(),
            Kind::Barrier,
        )
    }

    /// See [`broadcast`](super::raw::broadcast).
    #[inline]
    pub fn broadcast(root: usize, data: *mut u8, len: usize) -> Self {
        Self::new(
            const { Identity::new("broadcast") }.with(root as u64),
            data,
            data,
            Kind::Broadcast { root, len },
        )
    }

    /// See [`reduce`](super::raw::reduce).
    #[inline]
    pub fn reduce(
        root: usize,
        from: *const u8,
        into: *mut u8,
        count: usize,
        reduction: Reduction<'a>,
    ) -> Self {
        let kind = Kind::Reduce { root: Some(root), count, reduction };
        Self::new(const { Identity::new("reduce") }.with(root as u64), from, into, kind)
    }

    /// See [`allreduce`](super::raw::allreduce).
    #[inline]
    pub fn allreduce(from: *const u8, into: *mut u8, count: usize, reduction: Reduction<'a>) -> Self {
        Self::new(
            const { Identity::new("allreduce") },
            from,
            into,
            Kind::Reduce { root: None, count, reduction },
        )
    }

    /// See [`reduce_scatter`](super::raw::reduce_scatter).
    #[inline]
    pub fn reduce_scatter(
        from: *const u8,
        into: *mut u8,
        counts: &'a [usize],
        reduction: Reduction<'a>,
    ) -> Self {
        Self::new(
            const { Identity::new("reduce_scatter") },
            from,
            into,
            Kind::ReduceScatter { counts, reduction },
        )
    }

    /// See [`scan`](super::raw::scan).
    #[inline]
    pub fn scan(from: *const u8, into: *mut u8, count: usize, reduction: Reduction<'a>) -> Self {
        Self::new(
            const { Identity::new("scan") },
            from,
            into,
            Kind::Scan { is_exclusive: false, count, reduction },
        )
    }

    /// See [`exclusive_scan`](super::raw::exclusive_scan).
    #[inline]
    pub fn exclusive_scan(from: *const u8, into: *mut u8, count: usize, reduction: Reduction<'a>) -> Self {
        let kind = Kind::Scan { is_exclusive: true, count, reduction };
        Self::new(const { Identity::new("exclusive_scan") }, from, into, kind)
    }

    /// See [`gather`](super::raw::gather).
    #[inline]
    pub fn gather(root: usize, from: *const u8, len: usize, into: *mut u8, blocks: Blocks<'a>) -> Self {
        Self::new(
            const { Identity::new("gather") }.with(root as u64),
            from,
            into,
            Kind::Gather { root, len, blocks },
        )
    }

    /// See [`scatter`](super::raw::scatter).
    #[inline]
    pub fn scatter(root: usize, from: *const u8, blocks: Blocks<'a>, into: *mut u8, len: usize) -> Self {
        let kind = Kind::Scatter { root, len, blocks };
        Self::new(const { Identity::new("scatter") }.with(root as u64), from, into, kind)
    }

    /// See [`allgather`](super::raw::allgather).
    #[inline]
    pub fn allgather(from: *const u8, len: usize, into: *mut u8, blocks: Blocks<'a>) -> Self {
        Self::new(const { Identity::new("allgather") }, from, into, Kind::Allgather { len, blocks })
    }

    /// See [`alltoall`](super::raw::alltoall).
    #[inline]
    pub fn alltoall(from: *const u8, sent: Blocks<'a>, into: *mut u8, received: Blocks<'a>) -> Self {
        Self::new(const { Identity::new("alltoall") }, from, into, Kind::Alltoall { sent, received })
    }

    /// Sends block `i` of `from` to `destinations[i]`, and receives block `i` of `into` from `sources[i]`. `None` skips
    /// its block. A rank may be in a list twice, and its blocks then match in order.
    ///
    /// The blocks of `from` must be readable, and those of `into` writable and apart from all others. A block whose two
    /// ends differ in length is found only as it arrives, and fails the team's later calls too.
    #[inline]
    pub fn neighbour_alltoall(
        from: *const u8,
        sent: Blocks<'a>,
        destinations: &'a [Option<usize>],
        into: *mut u8,
        received: Blocks<'a>,
        sources: &'a [Option<usize>],
    ) -> Self {
        let kind = Kind::Neighbours { sent, destinations, received, sources };
        Self::new(const { Identity::new("neighbour_alltoall") }, from, into, kind)
    }

    /// Lets the call end on a rank as soon as that rank's part is done, as MPI does. All ranks must ask for it, or none.
    /// In an alltoall, they must then also agree on whether the blocks are [even](Blocks::Even).
    ///
    /// A rank still never succeeds with data from a call that differs from its own. But a mismatch may then go
    /// unnoticed by ranks that only send, may change the buffers, and may fail the team's later calls.
    #[inline]
    pub fn unsynchronised(self) -> Self {
        let word = if self.synchronises { !self.identity.word } else { self.identity.word };
        Self { synchronises: false, identity: Identity { word, ..self.identity }, ..self }
    }

    /// Lets this rank's buffers be in GPU memory, once the work that writes them is complete. Each rank chooses by itself.
    /// It is for every call but a barrier.
    ///
    /// Long data goes from GPU to GPU, and so does the arithmetic of a predefined operation on integers or real numbers.
    /// Anything else runs on a copy in host memory. `docs/gpu.md` has the lengths.
    #[inline]
    pub fn on_gpu(self) -> Self {
        Self { is_on_gpu: cfg!(feature = "cuda"), ..self }
    }

    /// Adds an argument that must be the same on every rank.
    #[inline]
    pub(crate) fn with(self, argument: u64) -> Self {
        Self { identity: self.identity.with(argument), ..self }
    }

    /// Gives errors the name of the call that the program made.
    #[inline]
    pub(crate) fn named(self, name: &'static str) -> Self {
        Self { identity: self.identity.named(name), ..self }
    }

    /// Adds an element type that must be the same on every rank.
    #[inline]
    pub(crate) fn with_type<T>(self) -> Self {
        Self { identity: self.identity.with_type::<T>(), ..self }
    }

    /// Makes the call, after the team's started ones. Collective.
    ///
    /// # Safety
    /// The buffers must be as the function of the same name asks.
    #[track_caller]
    pub unsafe fn run(self, team: &Team) -> Result<()> {
        let mut call = team.context().enter_with(self.identity, || self.flow(team))?;
        // SAFETY: the caller's contract is the same.
        call.run(async |call| unsafe { self.schedule(call) }.await)
    }

    /// Starts the call, and waits for nothing. Collective. Every error comes from the request, that of a bad argument too.
    ///
    /// A team's calls go on in the order of their starts, whenever the rank waits or tests for anything. The library's
    /// helper thread advances them too, unless they have a [custom](Reduction::custom) operation or are
    /// [on a GPU](Self::on_gpu).
    ///
    /// # Safety
    /// The buffers must be as the function of the same name asks. They and all that `self` borrows must stay so until
    /// the request is complete or dropped. A custom operation must be fit to run on any of the program's threads, and
    /// must not use this team.
    pub unsafe fn start(self, team: &Team) -> CollectiveRequest {
        let calls_program = match self.kind {
            // The helper thread must never block in the driver.
            _ if self.is_on_gpu => true,
            Kind::Reduce { reduction, .. }
            | Kind::ReduceScatter { reduction, .. }
            | Kind::Scan { reduction, .. } => reduction.is_custom(),
            _ => false,
        };
        // SAFETY: the caller's contract is the same.
        unsafe {
            CollectiveRequest::start_with(
                team,
                self.identity,
                calls_program,
                self.flow(team),
                async move |call| self.schedule(call).await,
            )
        }
    }

    /// The order that the call promises, for the race checker.
    #[inline]
    fn flow(&self, team: &Team) -> Flow {
        match self.kind {
            _ if self.synchronises => Flow::AllToAll,
            Kind::Broadcast { root, .. } | Kind::Scatter { root, .. } => {
                Flow::FromRoot { is_root: root == team.rank() }
            }
            Kind::Reduce { root: Some(root), .. } | Kind::Gather { root, .. } => {
                Flow::ToRoot { is_root: root == team.rank() }
            }
            _ => Flow::AllToAll,
        }
    }

    /// What this rank alone can tell of its arguments.
    #[inline]
    fn check(&self, call: &CollectiveCall<'_>) -> Result<()> {
        let (rank, ranks) = (call.rank(), call.size());
        let exists = |rank| call.context.members.world_rank(rank).map(drop);
        match self.kind {
            Kind::Barrier => Ok(()),
            Kind::Broadcast { root, .. } => exists(root),
            Kind::Reduce { root, count, reduction } => {
                root.map_or(Ok(()), exists)?;
                reduction.check(count).map(drop)
            }
            Kind::ReduceScatter { counts, reduction } => {
                one_for_each_rank(counts.len(), "counts", ranks)?;
                reduction
                    .check(counts.iter().fold(0, |total: usize, &count| total.saturating_add(count)))
                    .map(drop)
            }
            Kind::Scan { count, reduction, .. } => reduction.check(count).map(drop),
            Kind::Gather { root, blocks, .. } | Kind::Scatter { root, blocks, .. } => {
                if rank == root {
                    blocks.check(ranks)
                } else {
                    exists(root)
                }
            }
            Kind::Allgather { len, blocks } => {
                blocks.check(ranks)?;
                let own = blocks.len_of(rank);
                if own != len {
                    bail!(
                        InvalidArgument,
                        "this rank gives {}, but its own block has {own}",
                        Count(len, "byte")
                    );
                }
                Ok(())
            }
            Kind::Alltoall { sent, received } => sent.check(ranks).and_then(|()| received.check(ranks)),
            Kind::Neighbours { sent, destinations, received, sources } => {
                sent.check(destinations.len())?;
                received.check(sources.len())?;
                destinations.iter().chain(sources).flatten().copied().try_for_each(exists)
            }
        }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    pub(super) async unsafe fn schedule(&self, call: &mut CollectiveCall<'_>) -> Result<()> {
        if let Err(error) = self.check(call) {
            return Err(refuse(call, error).await);
        }
        #[cfg(feature = "cuda")]
        if self.is_on_gpu {
            // SAFETY: the caller's contract is the same.
            return unsafe { self.schedule_on_gpu(call) }.await;
        }
        call.synchronises = self.synchronises;
        let rank = call.rank();
        // SAFETY: the caller vouches for each buffer, at the length that the arguments give it.
        let (from, into) =
            (|len| unsafe { Bytes::new(self.from, len) }, |len| unsafe { Bytes::new(self.into, len) });
        // SAFETY: as above.
        let blocks_of = |base: *const u8, blocks| unsafe { Blocks::at(blocks, base) };
        let on_root = |root, blocks| if rank == root { blocks } else { Blocks::Even(0) };
        match self.kind {
            Kind::Barrier => call.meet().await,
            Kind::Broadcast { root, len } => broadcast(call, root, into(len)).await,
            Kind::Reduce { root, count, reduction } => {
                let len = count * reduction.size();
                let into = into(if root.is_none_or(|root| root == rank) { len } else { 0 });
                reduce(call, from(len), into, root.map_or(Receivers::All, Receivers::Root), reduction).await
            }
            Kind::ReduceScatter { counts, reduction } => {
                let mut starts = vec![0; counts.len() + 1];
                (0..counts.len())
                    .for_each(|rank| starts[rank + 1] = starts[rank] + counts[rank] * reduction.size());
                starts.iter().for_each(|&start| call.require_same(start));
                let (from, into) = (from(starts[counts.len()]), into(starts[rank + 1] - starts[rank]));
                reduce(call, from, into, Receivers::Blocks(&|rank| starts[rank]), reduction).await
            }
            Kind::Scan { is_exclusive, count, reduction } => {
                let len = count * reduction.size();
                scan(call, from(len), into(len), is_exclusive, reduction).await
            }
            Kind::Gather { root, len, blocks } => {
                exchange(call, &only(root, from(len)), &blocks_of(self.into, on_root(root, blocks)), false)
                    .await
            }
            Kind::Scatter { root, len, blocks } => {
                exchange(call, &blocks_of(self.from, on_root(root, blocks)), &only(root, into(len)), false)
                    .await
            }
            Kind::Allgather { len, blocks } => {
                allgather(call, from(len), &blocks_of(self.into, blocks)).await
            }
            Kind::Alltoall { sent, received } => {
                let are_even = matches!((sent, received), (Blocks::Even(_), Blocks::Even(_)));
                let (sent, received) = (blocks_of(self.from, sent), blocks_of(self.into, received));
                match self.from == self.into {
                    true => exchange_in_place(call, &sent, &received, are_even).await,
                    false => exchange(call, &sent, &received, are_even).await,
                }
            }
            Kind::Neighbours { sent, destinations, received, sources } => {
                let (sent, received) = (blocks_of(self.from, sent), blocks_of(self.into, received));
                exchange_with_neighbours(call, (&sent, destinations), (&received, sources)).await
            }
        }
    }
}

impl fmt::Debug for Collective<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Collective").field("call", &self.identity.name).finish_non_exhaustive()
    }
}
