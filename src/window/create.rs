//! Creating a window: agreeing on its shape and its place in the heap, or on why there will be none.
//!
//! A rank exposes its window before the round that confirms it, because a peer may leave that round first and
//! use it. When sizes are equal and the heap has room, that is the only round.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;

use super::core::Core;
use super::{Domain, WindowOptions};
use crate::error::bail;
use crate::memory::{Promise, check_available, is_plentiful};
use crate::race::Rules;
use crate::rma::gpu::{GpuRegion, is_on_gpu, may_have_gpu_memory};
use crate::rma::{
    AtomicDomain, AttachedList, Exposure, Extent, Extents, LocalWindow, Memory, RmaWindow, WindowHeader,
    new_table, prepare_nic_atomics,
};
use crate::settings::{Transport, format_size};
use crate::tag::Kind;
use crate::team::{
    CollectiveCall, Context, Heap, HeapUser, Identity, Place, Placement, SharedSegment, fold_max,
};
use crate::{Error, ErrorKind, Result, Team};

/// What the first round learns of any rank: it has no place in the heap yet, or its part is on a GPU.
const UNPLACED: u64 = 1;
const ON_GPU: u64 = 2;
/// It could, or could not, use adapters whose atomics exclude the processor's.
const GLOBAL_ATOMICS: u64 = 4;
const NO_GLOBAL_ATOMICS: u64 = 8;
/// Every window has this alignment. Each higher bit of the first round's flags is an alignment that some rank wants.
const USUAL_ALIGNMENT: usize = farside_windows::Allocator::GRANULE;

/// Where a window's memory comes from.
pub(super) enum Source {
    Heap,
    /// One allocation, with each rank's part straight after the last one's.
    Contiguous,
    /// The caller's, with whatever owns it.
    Given(*mut u8, Option<Arc<dyn Send + Sync>>),
    Dynamic,
    /// On a GPU. A plan for `Heap` or `Given` turns into this, if its options or its address say so.
    Gpu(Arc<GpuRegion>),
}

pub(super) struct Plan<'a> {
    pub team: &'a Team,
    pub identity: Identity,
    /// Whether it is for one of the safe faces.
    pub is_safe: bool,
    pub source: Source,
    pub extent: Extent,
    pub options: &'a WindowOptions,
    /// What the caller has found wrong on this rank. The others must hear of it too.
    pub objection: Result<()>,
}

/// Which of a window's atomics are the RDMA adapter's.
#[derive(Clone, Copy, PartialEq)]
enum AdapterAtomics {
    None,
    /// Those from other hosts, beside the processor's.
    Global,
    Only,
}

/// A window that is exposed here, and may yet be undone.
struct PendingWindow {
    local: Arc<LocalWindow>,
    place: Place,
}

/// Counts against `FARSIDE_HEAP_LIMIT` for as long as it lives.
struct Charge(Arc<AtomicU64>, u64);

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

impl Plan<'_> {
    #[track_caller]
    pub fn create(mut self) -> Result<Core> {
        let heap_user = HeapUser::new(self.team)?;
        // A GPU window is allocated before its first round, so an earlier one must free those that were dropped.
        if self.options.is_for_gpu() {
            self.team.barrier_in(self.identity.name)?;
            self.team.context().runtime.rma.release_kept_gpu_memory();
        }
        if may_have_gpu_memory() {
            // This looks for the driver. The inlined paths do not, and are shut until it is known to be absent.
            is_on_gpu(std::ptr::null());
        }
        let wanted_heap = matches!(self.source, Source::Heap);
        self.objection = self.objection.clone().and_then(|()| self.move_to_gpu());
        let Self { team, extent: Extent { size, unit }, options, .. } = self;
        let source = match self.source {
            _ if wanted_heap => 0,
            Source::Contiguous => 1,
            Source::Dynamic => 3,
            _ => 2,
        };
        let choices = u64::from_le_bytes([
            source,
            options.pinned.into(),
            options.uneven.into(),
            options.domain as u8,
            options.is_for_gpu().into(),
            options.page_aligned.into(),
            (options.always_open && !self.is_safe).into(),
            options.huge_pages.into(),
        ]);
        let mut call = team.context().enter(self.identity.with(choices))?;
        // Whether a part of the program's own memory is on a GPU may differ between ranks.
        let wants_nic = options.domain == Domain::Nic
            || (options.domain == Domain::PreferNic && matches!(source, 0 | 2) && !options.is_for_gpu());
        let worker = team.context().worker();
        let mut atomics = if wants_nic && self.all_have_nic_atomics(&mut call)? {
            AdapterAtomics::Only
        } else if team.size() > 1 && self.suits_adapter() && worker.verbs.has_global_atomics() {
            AdapterAtomics::Global
        } else {
            AdapterAtomics::None
        };
        let (id, heap, tags) = (call.window_id(), team.heap(), &team.context().runtime.tags);
        let _creation_guard = tags.creation_guard();

        let own_alignment = self.alignment();
        let is_simple = self.check().is_ok()
            && !options.pinned
            && !options.huge_pages
            && !matches!(self.source, Source::Contiguous)
            && own_alignment == USUAL_ALIGNMENT;
        let place = is_simple.then(|| heap.place_in_pool(id, self.block_len(size))).flatten();
        let pending = place.and_then(|place| self.expose(id, place, None, false, atomics).ok());
        let dropped = heap.dropped();
        let [drops, first, inverse] = dropped.summary();
        let (size, unit) = (size as u64, unit as u64);
        let flags = [(UNPLACED, pending.is_none()), (ON_GPU, matches!(self.source, Source::Gpu(_)))];
        let flags = flags.into_iter().map(|(flag, is_set)| if is_set { flag } else { 0 }).sum::<u64>()
            | if atomics == AdapterAtomics::Global { GLOBAL_ATOMICS } else { NO_GLOBAL_ATOMICS }
            | own_alignment as u64;
        let mut words =
            [flags, tags.ids.fresh(Kind::Collective), drops, first, inverse, size, !size, unit, !unit];
        let fold = |lower: &mut [u64], higher: &[u64]| {
            lower[0] |= higher[0];
            fold_max(&mut lower[1..], &higher[1..]);
        };
        if let Err(error) = call.combine(&mut words, &fold) {
            // After any other error some ranks may have a window, and use ours.
            return Err(if error.kind() == ErrorKind::Mismatch { self.undo(pending, error) } else { error });
        }
        let [flags, next_id, summary @ .., largest, smallest, largest_unit, smallest_unit] = words;
        call.set_next_window(next_id);
        let (largest, smallest) = (largest as usize, !smallest as usize);
        let is_equal = largest == smallest && largest_unit == !smallest_unit;
        let atomics_differ = flags & GLOBAL_ATOMICS != 0 && flags & NO_GLOBAL_ATOMICS != 0;
        if atomics_differ {
            atomics = AdapterAtomics::None;
        }
        // Blocks of different lengths may have got different places.
        let pending = pending.filter(|pending| {
            let is_valid = flags & UNPLACED == 0
                && !atomics_differ
                && self.block_len(largest) == self.block_len(smallest)
                && (is_equal || options.uneven);
            is_valid || self.withdraw(pending)
        });
        heap.reclaim(&mut call, dropped, summary)?;

        if !is_equal && !options.uneven {
            let unit = self.extent.unit.max(1);
            bail!(
                Mismatch,
                "`{}` was given lengths from {} to {}. Give the same on every rank, or ask for an uneven window",
                self.identity.name,
                smallest / unit,
                largest / unit
            );
        }
        let extents = if is_equal {
            Extents::equal(self.extent)
        } else {
            let all = call.allgather([self.extent.size, self.extent.unit])?;
            Extents::uneven(all.into_iter().map(|[size, unit]| Extent { size, unit }).collect())
        };
        let pending = match pending {
            Some(pending) => pending,
            None => self.grow(&mut call, id, &extents, largest, 1 << flags.ilog2(), atomics)?,
        };
        let Context { runtime, members, rank, .. } = team.context();
        tracing::debug!(rank = runtime.worker.rank, bytes = size, ranks = members.len(), at = %std::panic::Location::caller(), "made a window");
        let context = Context::new(runtime.clone(), id, members.clone(), *rank);
        context.revoke_with(team, crate::endpoint::Tie::Owned);
        let rules = match (self.is_safe, options.always_open) {
            (true, _) => Rules::Safe,
            (false, true) => Rules::AlwaysOpen,
            (false, false) => Rules::Epochs,
        };
        Ok(Core {
            rma: RmaWindow::new(runtime.rma.clone(), pending.local, *rank, extents, flags & ON_GPU != 0)
                .watched(runtime.races.as_ref(), rules),
            context,
            team: team.clone(),
            heap_user,
            poisoned: AtomicBool::new(false),
        })
    }

    fn move_to_gpu(&mut self) -> Result<()> {
        let part = match self.source {
            #[cfg(feature = "cuda")]
            Source::Heap if let Some(gpu) = &self.options.gpu => {
                Some(GpuRegion::allocate(gpu.device(), self.extent.size, self.options.alignment)?)
            }
            Source::Given(base, None) if self.extent.size > 0 => GpuRegion::over(base, self.extent.size)?,
            _ if self.options.is_for_gpu() && !matches!(self.source, Source::Given(..)) => {
                bail!(Unsupported, "a contiguous or dynamic window cannot be in GPU memory")
            }
            _ => None,
        };
        if let Some(part) = part {
            self.source = Source::Gpu(part);
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        self.objection.clone()?;
        let WindowOptions { pinned, huge_pages, domain, alignment, .. } = *self.options;
        if alignment != 0 && !alignment.is_power_of_two() {
            bail!(InvalidArgument, "a window's alignment must be a power of two, and not {alignment}");
        }
        if (pinned || huge_pages || matches!(domain, Domain::LockFree | Domain::Nic))
            && !matches!(self.source, Source::Heap)
        {
            bail!(
                Unsupported,
                "only a window in the host's symmetric heap can be pinned, or have huge pages or another atomic domain"
            );
        }
        Ok(())
    }

    /// The alignment that this rank wants for its part.
    fn alignment(&self) -> usize {
        let applies = matches!(self.source, Source::Heap | Source::Contiguous)
            && self.options.alignment.is_power_of_two();
        if applies { self.options.alignment.max(USUAL_ALIGNMENT) } else { USUAL_ALIGNMENT }
    }

    /// Whether some rank may need the network, and this rank's part is aligned host memory that stays in the window.
    fn suits_adapter(&self) -> bool {
        let worker = self.team.context().worker();
        let all_share_memory = worker.local_size == worker.size && worker.settings.allows(Transport::Shm);
        !all_share_memory
            && match self.source {
                Source::Heap => !self.options.is_for_gpu(),
                Source::Given(base, _) => {
                    self.extent.size == 0 || base.addr().is_multiple_of(size_of::<u64>())
                }
                _ => false,
            }
    }

    /// Whether the adapter's domain is possible on every rank, and better than the processor's for some.
    #[track_caller]
    fn all_have_nic_atomics(&self, call: &mut CollectiveCall<'_>) -> Result<bool> {
        let worker = self.team.context().worker();
        // The adapter rewrites whole words, and the program's memory is not worth failing the window for.
        let takes_memory = || match self.source {
            Source::Given(base, _) => {
                let size = self.extent.size;
                // SAFETY: the memory is about to be opened to peers, and no key is given out.
                size.is_multiple_of(size_of::<u64>()) && unsafe { Exposure::can_register(worker, base, size) }
            }
            _ => true,
        };
        let mut cannot =
            [u64::from(!(self.suits_adapter() && prepare_nic_atomics(worker) && takes_memory()))];
        call.combine(&mut cannot, &fold_max)?;
        Ok(cannot == [0])
    }

    /// The length of the window's block, if the largest rank's data has `size` bytes.
    fn block_len(&self, size: usize) -> usize {
        // A rank that could not allocate on its GPU must still take the same steps as the others.
        let holds_data = matches!(self.source, Source::Heap) && !self.options.is_for_gpu();
        size_of::<WindowHeader>().saturating_add(match self.source {
            Source::Dynamic => size_of::<AttachedList>(),
            _ if holds_data => size,
            _ => 0,
        })
    }

    /// Refuses a large window on every rank if some host cannot hold it, beside the untouched pages of earlier ones.
    /// Returns whether memory is so short that the window's pages must be taken at once. `total` is for all ranks.
    #[track_caller]
    fn check_memory(&self, call: &mut CollectiveCall<'_>, extents: &Extents, total: usize) -> Result<bool> {
        let worker = self.team.context().worker();
        let (promised, is_contiguous) = (&worker.arena.promised, matches!(self.source, Source::Contiguous));
        // If every rank of a host stays within an equal share, they all do together.
        let share = promised.at_most().saturating_add(self.extent.size).saturating_mul(worker.local_size);
        let mut is_short = [u64::from(!is_plentiful(share as u64))];
        // After this round all have freed what was dropped.
        call.combine(&mut is_short, &fold_max)?;
        if is_short == [0] {
            return Ok(false);
        }
        let (own, is_one_host) = (promised.untouched(), worker.local_size == worker.size || is_contiguous);
        let mut all = [own as u64];
        call.combine(&mut all, &|lower, higher| lower[0] = lower[0].saturating_add(higher[0]))?;
        let alike = if extents.are_equal() { worker.local_size.min(self.team.size()) } else { 1 };
        let [new, untouched] = match is_one_host {
            true => [total as u64, all[0]],
            false => [self.extent.size, own].map(|len| len.saturating_mul(alike) as u64),
        };
        let checked = check_available(new.saturating_add(untouched)).map_err(|error| match untouched {
            0 => error,
            _ => error.within(format_args!("earlier windows have yet to touch {}", format_size(untouched))),
        });
        // All look before any takes its share, or one would count another's twice.
        call.share_failure(self.check().and(checked))?.map(|()| true)
    }

    /// The rounds for a window that needs new memory.
    #[track_caller]
    fn grow(
        &self,
        call: &mut CollectiveCall<'_>,
        id: u64,
        extents: &Extents,
        largest: usize,
        alignment: usize,
        atomics: AdapterAtomics,
    ) -> Result<PendingWindow> {
        let context = self.team.context();
        let granule = if self.options.page_aligned { rustix::param::page_size() } else { 1 };
        let padded = |size: usize| size.checked_next_multiple_of(granule).unwrap_or(size);
        let sizes = || (0..self.team.size()).map(|rank| padded(extents.of(rank).size));
        let total = sizes().fold(0, usize::saturating_add);
        let is_contiguous = matches!(self.source, Source::Contiguous);
        let is_short = Heap::is_large(if is_contiguous { total } else { self.block_len(largest) })
            && self.check_memory(call, extents, total)?;
        let mut common = None;
        if is_contiguous {
            let aligned_parts = match self.options.page_aligned {
                _ if alignment == USUAL_ALIGNMENT => 0,
                true => sizes().filter(|&size| size > 0).count(),
                false => 1,
            };
            let len = total.saturating_add(aligned_parts.saturating_mul(alignment));
            let (start, segment) = self.team.heap().place_contiguous(call, id, len)?;
            // Each rank maps the memory at an address of its own, and its part is aligned as it sees that.
            let starts = if aligned_parts > 0 { call.allgather([start.addr()])? } else { Vec::new() };
            let (bases, mut offset, mut to_align) = (new_table(self.team.size()), 0, aligned_parts);
            for (rank, size) in sizes().enumerate() {
                if size > 0 && to_align > 0 {
                    offset += (starts[rank][0] + offset).wrapping_neg() & (alignment - 1);
                    to_align -= 1;
                }
                bases[rank].store(start.wrapping_add(offset), Release);
                offset += size;
            }
            let base = bases[context.rank].load(Relaxed);
            common = Some((Memory::Contiguous { base, size: self.extent.size, bases }, segment));
        }
        let placement = Placement {
            alignment: if is_contiguous { USUAL_ALIGNMENT } else { alignment },
            is_pinned: self.options.pinned,
            has_huge_pages: self.options.huge_pages,
        };
        let place = self
            .check()
            .and_then(|()| self.team.heap().place_as(context, id, self.block_len(largest), placement));
        let pending = place.and_then(|place| self.expose(id, place, common, is_short, atomics));
        match call.share_failure(pending.as_ref().map(drop).map_err(Error::clone))? {
            Ok(()) => pending,
            Err(error) => {
                self.team.heap().undo_contiguous(call, id);
                Err(self.undo(pending.ok(), error))
            }
        }
    }

    /// Readies a place's memory and exposes it, or gives the place back.
    fn expose(
        &self,
        id: u64,
        place: Place,
        common: Option<(Memory, Arc<SharedSegment>)>,
        is_memory_short: bool,
        atomics: AdapterAtomics,
    ) -> Result<PendingWindow> {
        let Context { runtime, members, .. } = self.team.context();
        let size = self.extent.size;
        let undo = || self.team.heap().undo(&runtime.worker.arena, id, &place);
        let charge = (self.claim(&place, is_memory_short).inspect_err(|_| undo())?, place.page_owner());
        let (memory, owner): (_, Option<Arc<dyn Send + Sync>>) = match (&self.source, common) {
            (_, Some((memory, segment))) => (memory, Some(Arc::new((segment, charge)))),
            (Source::Given(base, owner), _) => (Memory::Private { base: *base, size }, owner.clone()),
            (Source::Gpu(part), _) => {
                (Memory::Private { base: part.base(), size }, part.is_owned().then(|| part.clone() as _))
            }
            (Source::Dynamic, _) => (Memory::Dynamic(Mutex::default()), None),
            _ => (Memory::Heap { size }, Some(Arc::new(charge))),
        };
        let on_nic = atomics == AdapterAtomics::Only;
        let mut local = LocalWindow {
            id,
            exposure: Exposure::default(),
            members: members.clone(),
            segment: place.region.clone(),
            block: place.offset,
            memory,
            device: if let Source::Gpu(part) = &self.source { Some(part.clone()) } else { None },
            domain: match self.options.domain {
                _ if on_nic => AtomicDomain::Nic,
                Domain::General | Domain::PreferNic if atomics == AdapterAtomics::Global => {
                    AtomicDomain::Global
                }
                Domain::General | Domain::PreferNic => AtomicDomain::Striped,
                _ => AtomicDomain::LockFree,
            },
            has_global_atomics: atomics == AdapterAtomics::Global,
            scoped_locks: self.is_safe,
            owner,
            state: Default::default(),
        };
        // SAFETY: the memory is open to peers until the window is retired, which closes the exposure.
        local.exposure = unsafe { Exposure::of_window(&runtime.worker, &local) };
        // A pinned window can do without the adapter, and a refusal has been warned of. Its atomics cannot.
        if (on_nic || self.options.pinned)
            && let Err(error) = local.exposure.register(&runtime.worker)
            && on_nic
        {
            undo();
            return Err(error);
        }
        let local = Arc::new(local);
        runtime.rma.expose(local.clone());
        Ok(PendingWindow { local, place })
    }

    fn claim(&self, place: &Place, is_memory_short: bool) -> Result<(Charge, Option<Promise>)> {
        let runtime = &self.team.context().runtime;
        let size = if matches!(self.source, Source::Heap | Source::Contiguous) {
            self.extent.size as u64
        } else {
            0
        };
        let in_use = runtime.heap_in_use.fetch_add(size, Relaxed);
        let charge = Charge(runtime.heap_in_use.clone(), size);
        if let Some(limit) =
            runtime.worker.settings.heap_limit.filter(|&limit| in_use.saturating_add(size) > limit)
        {
            let [size, limit, in_use] = [size, limit, in_use].map(format_size);
            bail!(
                OutOfMemory,
                "cannot allocate {size}: FARSIDE_HEAP_LIMIT is {limit}, and {in_use} is in use"
            );
        }
        let (mapping, len) = (&place.region.own.0, place.offset + self.block_len(self.extent.size));
        if self.options.huge_pages {
            mapping.populate_huge(len)?;
        }
        if self.options.pinned {
            mapping.pin(len)?;
        } else if place.is_dedicated && is_memory_short {
            mapping.populate(len)?;
        } else if place.is_dedicated {
            return Ok((charge, Some(runtime.worker.arena.promised.add(mapping.base(), len))));
        }
        Ok((charge, None))
    }

    /// Always false, for use as a filter.
    fn withdraw(&self, PendingWindow { local, place }: &PendingWindow) -> bool {
        let runtime = &self.team.context().runtime;
        runtime.rma.retire(local.id);
        self.team.heap().undo(&runtime.worker.arena, local.id, place);
        false
    }

    fn undo(&self, pending: Option<PendingWindow>, error: Error) -> Error {
        pending.inspect(|pending| _ = self.withdraw(pending));
        error
    }
}
