//! Where operations enter: each is checked, gets its path from `select`, is shown to the observers, and goes to that
//! path's protocol.
//!
//! A `*_mapped` call is the inlined form. It tries `select`'s answer for a mapped rank, which [`Mappings`] caches, and
//! returns having done nothing if there is none. The cache is empty while anything observes.
//!
//! [`Mappings`]: super::proto::shm::Mappings

mod atomic;
mod contiguous;
#[cfg(feature = "cuda")]
mod gpu_buffers;
mod layout;

#[cfg(feature = "cuda")]
pub(crate) use gpu_buffers::StreamOp;

use farside_atomics::{ElementType, Op};
use farside_windows::wording::Count;

use super::gpu::find_mapping;
use super::proto::{cma, rdma};
use super::select::{Abilities, Access, Kind, Path, TargetMemory, select};
use super::window::Target;
use super::{AtomicDomain, Memory, RmaWindow};
use crate::Result;
use crate::error::bail;
use crate::observe::Operation;

impl RmaWindow {
    /// Checks the rank and the range, and returns its address if it can be mapped.
    #[inline]
    #[track_caller]
    pub fn resolve(&self, rank: usize, offset: usize, len: usize) -> Result<Option<*mut u8>> {
        self.target(rank)?.resolve(offset, len)
    }

    fn memory(&self) -> TargetMemory {
        match self.local.memory {
            _ if self.gpu.is_some() => TargetMemory::Gpu,
            Memory::Heap { .. } | Memory::Contiguous { .. } => TargetMemory::Shared,
            Memory::Private { .. } => TargetMemory::Private,
            Memory::Dynamic(_) => TargetMemory::Dynamic,
        }
    }
}

/// Where an operation that has been checked starts at its target.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub offset: usize,
    /// The address of `offset`, if the operation's range is mapped here.
    pub mapping: Option<*mut u8>,
    pub atomics: Option<AtomicShape>,
}

/// What decides whether a GPU has atomics for an operation.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only a GPU asks"))]
pub(super) struct AtomicShape {
    pub ty: ElementType,
    /// `None` for an operation on one element, all of which a GPU has.
    pub op: Option<Op>,
    /// What the offsets of all runs are multiples of.
    pub alignment: usize,
}

impl Target<'_> {
    /// Checks a range and that the target is alive, and returns the range's address if it can be mapped.
    #[inline]
    #[track_caller]
    pub(super) fn resolve(self, offset: usize, len: usize) -> Result<Option<*mut u8>> {
        let Self { window, rank, peer } = self;
        if let Some(address) = window.mappings.range(rank, offset, len)
            && window.mappings.header(rank).is_some()
        {
            return Ok(Some(address));
        }
        self.check_bounds(offset, len)?;
        window.check_not_revoked()?;
        self.check_team()?;
        window.worker().peer_status.check(peer)?;
        window.mappings.map_on_first_use(self)?;
        Ok(window.mappings.range(rank, offset, len))
    }

    #[inline]
    fn check_bounds(self, offset: usize, len: usize) -> Result<()> {
        let (rank, size) = (self.rank, self.window.extent(self.rank).size);
        if len > 0 && offset.checked_add(len).is_none_or(|end| end > size) {
            let (len, size) = (Count(len, "byte"), Count(size, "byte"));
            bail!(
                OutOfBounds,
                "{len} at offset {offset} {} not fit in rank {rank}'s window of {size}",
                len.does()
            );
        }
        Ok(())
    }

    /// Chooses the path of an operation that has been checked. Every operation that is not inlined passes here.
    #[inline(always)]
    #[track_caller]
    pub(super) fn choose(self, access: &Access, place: Place) -> Result<Path> {
        let (memory, domain) = (self.window.memory(), self.window.domain);
        let abilities = self.abilities(access, place, memory)?;
        let mut path = select(access, memory, domain, &abilities);
        // Asking for the key makes the target pin its memory, so that waits until RDMA has been chosen.
        if path == Path::Rdma && !rdma::has_key(self, place.offset, access.len)? {
            path = select(access, memory, domain, &Abilities { rdma: None, ..abilities });
        }
        if self.worker().is_observed {
            self.observe(access, path);
        }
        Ok(path)
    }

    #[inline(always)]
    #[track_caller]
    fn abilities(self, access: &Access, place: Place, memory: TargetMemory) -> Result<Abilities> {
        let mut abilities = Abilities {
            mapping: place.mapping,
            is_header_mapped: self.window.mappings.header(self.rank).is_some(),
            has_pending_messages: !self.requests().are_all_complete(),
            ..Abilities::default()
        };
        if self.window.domain == AtomicDomain::Nic && access.kind == Kind::Atomic {
            abilities.rdma = rdma::atomic_ability(self, place.offset, access.len)?;
        } else if place.mapping.is_none() {
            match memory {
                TargetMemory::Gpu => abilities.gpu_mapping = find_mapping(self, place.offset, place.atomics)?,
                TargetMemory::Private | TargetMemory::Dynamic => {
                    abilities.cma = cma::ability(self, access, place.offset)
                }
                TargetMemory::Shared => {}
            }
            // Asking counts a detour, so an operation that RDMA can never carry does not ask.
            let is_global_atomic = || {
                self.window.local.has_global_atomics
                    && access.kind == Kind::Atomic
                    && place.atomics.is_some_and(|shape| AtomicDomain::Global.is_lock_free(shape.ty))
                    && place.offset.is_multiple_of(access.len)
            };
            if matches!(access.kind, Kind::Put | Kind::Get) {
                abilities.rdma = rdma::ability(self);
            } else if is_global_atomic() && self.worker().rdma(self.peer).is_some() {
                abilities.rdma = rdma::atomic_ability(self, place.offset, access.len)?;
            }
        }
        Ok(abilities)
    }

    /// The one point at which the counters and the timeline see an operation.
    #[cold]
    fn observe(self, access: &Access, path: Path) {
        let name = match access.kind {
            Kind::Put => "put",
            Kind::Get => "get",
            Kind::Atomic | Kind::Signal => "atomic",
            Kind::Accumulate { .. } => "accumulate",
        };
        let path_name = match path {
            Path::Shm(_) => "shm",
            Path::Cma => "cma",
            Path::Rdma => "rdma",
            Path::CudaIpc(_) => "cuda_ipc",
            Path::Am => "am",
            // Each piece passes here by itself.
            Path::Staged | Path::Split => return,
        };
        let operation = Operation { name, bytes: access.len, path: path_name, is_fallback: path == Path::Am };
        self.worker().count(self.peer, operation);
    }
}
