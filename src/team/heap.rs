//! A team's symmetric heap. Every rank runs the same allocator, so a block has the same place on all.
//!
//! The allocator changes only inside the team's collective calls. A dropped window is merely noted, until such a call
//! learns that every rank has dropped it.

mod freed;
mod spare;

use std::sync::Arc;

use farside_windows::{Allocator, Block};
pub(super) use freed::FreedBlocks;
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use spare::{FreePages, Reusable, SpareSegments};

use super::contiguous::ContiguousPool;
use super::dropped::Dropped;
use super::{CollectiveCall, Context, SharedSegment, Team};
use crate::memory::{Arena, huge_page_size};
use crate::rma::{HeapSegment, WindowHeader};
use crate::{Error, ErrorKind, Result};

/// Blocks up to this length share segments. A longer one has its own, whose pages go when it does.
const POOLED_UP_TO: usize = 1 << 20;
/// What precedes a block in a segment of its own, so that its data starts at a multiple of 4 KiB, as large buffers
/// nearly do. A processor stalls a load that follows a store with the same low 12 address bits.
const LEAD: usize = 4096 - size_of::<WindowHeader>();
const FIRST_SEGMENT: usize = 256 << 10;
const LARGEST_SEGMENT: usize = 16 << 20;

#[derive(Default)]
pub(crate) struct Heap {
    state: Mutex<HeapState>,
    /// The windows that this rank has dropped and not reported. Kept outside `state`, since `Drop` must not wait
    /// for a collective.
    dropped: Mutex<Vec<u64>>,
    usage: Mutex<Usage>,
}

#[derive(Default)]
struct Usage {
    /// The number of [`HeapUser`]s.
    users: usize,
    has_had_user: bool,
    /// Set once the team can make no more windows, so that the heap closes with its last user.
    is_sealed: bool,
    is_closed: bool,
}

/// Keeps a team's heap open, for a window that lives or is being made.
pub(crate) struct HeapUser(Team);

impl HeapUser {
    pub fn new(team: &Team) -> Result<Self> {
        let mut usage = team.heap().usage.lock();
        if usage.is_sealed {
            team.context().check_not_revoked()?;
            let what = "cannot make a window on a team that has lost a rank. Use the team that `shrink` gave";
            let loss = team.worker().peer_status.lost_member(&team.context().members);
            return Err(
                loss.map_or_else(|| Error::new(ErrorKind::PeerFailed, what), |loss| loss.within(what))
            );
        }
        (usage.users, usage.has_had_user) = (usage.users + 1, true);
        Ok(Self(team.clone()))
    }

    pub fn heap(&self) -> &Heap {
        self.0.heap()
    }
}

impl Clone for HeapUser {
    fn clone(&self) -> Self {
        self.heap().usage.lock().users += 1;
        Self(self.0.clone())
    }
}

impl Drop for HeapUser {
    fn drop(&mut self) {
        self.heap().change_usage(self.0.context(), |usage| usage.users -= 1);
    }
}

#[derive(Default)]
struct HeapState {
    allocator: Allocator,
    pool: Vec<Arc<HeapSegment>>,
    /// Each window that has not been reclaimed.
    windows: FxHashMap<u64, Home>,
    /// Those of them that this rank has reported as dropped.
    reported: FxHashSet<u64>,
    contiguous: ContiguousPool,
    spare: SpareSegments,
    freed: FreedBlocks,
}

/// What the heap gets back when a window is reclaimed.
enum Home {
    Block(Block),
    Segment(Reusable),
    /// The window's segment goes with it.
    Nothing,
}

/// What a window asks of its block, apart from the length.
#[derive(Clone, Copy)]
pub(crate) struct Placement {
    /// Of the data after the block's header.
    pub alignment: usize,
    pub is_pinned: bool,
    pub has_huge_pages: bool,
}

/// A zeroed block for one window.
pub(crate) struct Place {
    pub region: Arc<HeapSegment>,
    pub offset: usize,
    /// Whether the region holds nothing else.
    pub is_dedicated: bool,
    grew_pool: bool,
    reusable: Option<Reusable>,
    /// The key that the region had among the spare segments, if it was one.
    spare_key: Option<u64>,
}

impl Place {
    fn new(region: Arc<HeapSegment>, offset: usize, is_dedicated: bool) -> Self {
        Self { region, offset, is_dedicated, grew_pool: false, reusable: None, spare_key: None }
    }

    /// What the window must keep, for its pages to be freed with it.
    pub fn page_owner(&self) -> impl Send + Sync + use<> {
        self.reusable.clone().map(FreePages)
    }
}

/// The size of the segment that an allocator gets when it has no room for `len` bytes.
pub(super) fn next_segment_size(allocator: &Allocator, len: usize) -> usize {
    allocator.capacity().clamp(FIRST_SEGMENT, LARGEST_SEGMENT).max(len.next_power_of_two())
}

impl Heap {
    /// Takes a block for `window` from the segments that there are.
    pub fn place_in_pool(&self, window: u64, len: usize) -> Option<Place> {
        let state = &mut *self.state.lock();
        let block = (len <= POOLED_UP_TO).then(|| state.allocator.allocate(len))??;
        state.windows.insert(window, Home::Block(block));
        let region = state.pool[block.segment as usize].clone();
        Some(Place::new(region, block.offset, false))
    }

    /// Whether a block would have a segment of its own.
    pub fn is_large(len: usize) -> bool {
        len > POOLED_UP_TO
    }

    /// Takes a block for `window`, adding a segment if need be.
    fn place(&self, context: &Context, window: u64, len: usize, is_pinned: bool) -> Result<Place> {
        let new_region =
            |len| Ok(Arc::new(HeapSegment::new(context.worker().arena.carve(len)?, context.members.len())));
        if is_pinned || Self::is_large(len) {
            let (state, len) = (&mut *self.state.lock(), LEAD.saturating_add(len));
            let is_reusable = !is_pinned && len <= spare::LONGEST;
            let (spare_key, spare) = is_reusable.then(|| state.spare.take(len)).flatten().unzip();
            let region: Result<_> = spare.map_or_else(|| new_region(len), Ok);
            let place = Place::new(region?, LEAD, true);
            let reusable = is_reusable.then(|| Reusable::new(place.region.clone()));
            state.windows.insert(window, reusable.clone().map_or(Home::Nothing, Home::Segment));
            return Ok(Place { reusable, spare_key, ..place });
        }
        let mut grew_pool = false;
        loop {
            if let Some(place) = self.place_in_pool(window, len) {
                return Ok(Place { grew_pool, ..place });
            }
            let state = &mut *self.state.lock();
            let size = next_segment_size(&state.allocator, len);
            let segment: Arc<HeapSegment> = new_region(size)?;
            // SAFETY: a segment drops its exposure first, and `reclaim` asks that before it frees pages.
            unsafe { segment.rdma.share(&segment.own.0) };
            state.pool.push(segment);
            state.allocator.add_segment(state.pool.len() as u32 - 1, size);
            grew_pool = true;
        }
    }

    /// Takes a block for `window` as [`place`](Self::place) does, but as `placement` asks.
    pub fn place_as(
        &self,
        context: &Context,
        window: u64,
        len: usize,
        placement: Placement,
    ) -> Result<Place> {
        let Placement { alignment, is_pinned, has_huge_pages } = placement;
        let (header, page, arena) =
            (size_of::<WindowHeader>(), rustix::param::page_size(), &context.worker().arena);
        let (mapping, offset) = if has_huge_pages && alignment <= huge_page_size() {
            let offset = alignment.max(page) - header;
            (arena.carve_huge(len.saturating_add(offset))?, offset)
        } else if alignment > LEAD + header {
            // The offset must be the same on every rank, so it is the segment that moves.
            (arena.carve_aligned(len.saturating_add(page - header), alignment)?, page - header)
        } else {
            let padded = len.saturating_add(alignment.saturating_sub(Allocator::GRANULE));
            let place = self.place(context, window, padded, is_pinned)?;
            return Ok(Place {
                offset: (place.offset + header).next_multiple_of(alignment) - header,
                ..place
            });
        };
        self.state.lock().windows.insert(window, Home::Nothing);
        Ok(Place::new(Arc::new(HeapSegment::new(mapping, context.members.len())), offset, true))
    }

    /// Takes `len` bytes that all ranks map, for a contiguous window.
    #[track_caller]
    pub fn place_contiguous(
        &self,
        call: &mut CollectiveCall<'_>,
        window: u64,
        len: usize,
    ) -> Result<(*mut u8, Arc<SharedSegment>)> {
        self.state.lock().contiguous.take(call, window, len)
    }

    /// Undoes [`place_contiguous`](Self::place_contiguous), if that was called, for a window that no rank gets.
    pub fn undo_contiguous(&self, call: &CollectiveCall<'_>, window: u64) {
        // SAFETY: no rank has had the window.
        unsafe { self.state.lock().contiguous.give_back(call, window) };
    }

    /// Undoes the latest placement, which no peer has used and some may not have made.
    pub fn undo(&self, arena: &Arena, window: u64, place: &Place) {
        let state = &mut *self.state.lock();
        match (state.windows.remove(&window), place.spare_key) {
            (Some(Home::Block(block)), _) => state.allocator.free(block),
            (Some(Home::Segment(used)), Some(key)) => {
                // SAFETY: no rank has had the window.
                if let Some(segment) = unsafe { used.take_back(arena) } {
                    state.spare.add(key, segment)
                }
            }
            _ => {}
        }
        if place.grew_pool {
            state.pool.pop();
            state.allocator.remove_segment(state.pool.len() as u32);
        }
    }

    pub fn note_dropped(&self, window: u64) {
        self.dropped.lock().push(window);
    }

    pub fn dropped(&self) -> Dropped {
        Dropped(self.dropped.lock().clone())
    }

    /// Frees the windows that every rank has dropped, given the folded summaries.
    #[track_caller]
    pub fn reclaim(&self, call: &mut CollectiveCall<'_>, dropped: Dropped, summary: [u64; 3]) -> Result<()> {
        if summary[0] == 0 {
            return Ok(());
        }
        let (state, runtime) = (&mut *self.state.lock(), &call.context.runtime);
        state.reported.extend(self.dropped.lock().drain(..dropped.0.len()));
        for window in dropped.by_all(call, summary, |window| state.reported.contains(&window))? {
            state.reported.remove(&window);
            runtime.rma.retire(window);
            // SAFETY: no rank has a handle any more, and messages for the window are refused.
            unsafe {
                state.contiguous.give_back(call, window);
                match state.windows.remove(&window) {
                    Some(Home::Block(block)) => {
                        let segment = |index: usize| &state.pool[index].own.0;
                        let clear = |index: usize, range: std::ops::Range<usize>| {
                            state.pool[index].rdma.with_state(|is_registered| match is_registered {
                                true => segment(index).base().add(range.start).write_bytes(0, range.len()),
                                false => runtime.worker.arena.clear(segment(index), range),
                            })
                        };
                        state.freed.free(&mut state.allocator, segment(block.segment as usize), block, clear);
                    }
                    Some(Home::Segment(used))
                        if let Some(segment) = used.take_back(&runtime.worker.arena) =>
                    {
                        state.spare.add(window, segment)
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    /// Called when the team's collectives have stopped working, so that none will reclaim a window any more.
    pub fn seal(&self, context: &Context) {
        self.change_usage(context, |usage| usage.is_sealed = true);
    }

    /// Called when this rank has dropped the team and all its windows.
    pub fn close(&mut self, context: &Context) {
        // A call that failed may have reclaimed the windows on some ranks only. The others need this rank's vote.
        if self.usage.get_mut().has_had_user {
            self.seal(context);
        }
    }

    /// Closes a sealed heap that has no user. Its windows are retired once every live rank has done so.
    fn change_usage(&self, context: &Context, change: impl FnOnce(&mut Usage)) {
        let mut usage = self.usage.lock();
        change(&mut usage);
        if !usage.is_sealed || usage.users > 0 || std::mem::replace(&mut usage.is_closed, true) {
            return;
        }
        drop(usage);
        let windows = Vec::from_iter(std::mem::take(&mut *self.state.lock()).windows.into_keys());
        let (rma, members) = (context.runtime.rma.clone(), context.members.clone());
        context.runtime.agreements.release(context.id, &context.members, move |decision| {
            rma.retire_after(
                decision.lost.iter().flat_map(|&rank| members.world_rank(rank)).collect(),
                windows,
            )
        });
    }
}
