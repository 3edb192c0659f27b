//! Windows: a raw window, with the attributes, hints and error handler that MPI adds.

mod attachments;
mod hints;

use std::{
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use farside::raw::wording::AllRanks;
use farside::{ErrorKind, raw::RawWindow};
use parking_lot::{Mutex, MutexGuard};

use self::attachments::Attachments;
pub use self::hints::Hints;
use crate::{
    ffi::{
        constants::*,
        error::{Result, ensure, mpi_error},
        handle::Object,
    },
    object::{
        attribute::{Attributes, HasAttributes},
        errhandler::{Handler, HasErrhandler},
        group::Group,
    },
};

pub struct Win {
    pub raw: RawWindow,
    pub group: Arc<Group>,
    // `MPI_Win_get_attr` gives the program pointers to these three fields.
    pub size: isize,
    pub unit: i32,
    pub flavour: i32,
    /// Whether the program can load and store in other ranks' parts.
    pub is_shared: AtomicBool,
    /// Open locks on `MPI_PROC_NULL`, of which the raw window knows nothing.
    pub null_locks: AtomicUsize,
    pub attachments: Mutex<Attachments>,
    pub hints: Hints,
    pub handler: Mutex<Handler>,
    pub attributes: Attributes,
}

impl Object for Win {
    const NAME: &str = "window";
    const C_NAME: &str = "MPI_Win";
    const NULL: usize = MPI_WIN_NULL;
    const CLASS: i32 = MPI_ERR_WIN;
}

impl HasErrhandler for Win {
    fn handler(&self) -> &Mutex<Handler> {
        &self.handler
    }
}

impl HasAttributes for Win {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn predefined(&self, key: i32) -> Option<Option<usize>> {
        Some(Some(match key {
            MPI_WIN_BASE => base_of(&self.raw, self.flavour, self.size).expose_provenance(),
            MPI_WIN_SIZE => ptr::from_ref(&self.size).expose_provenance(),
            MPI_WIN_DISP_UNIT => ptr::from_ref(&self.unit).expose_provenance(),
            MPI_WIN_CREATE_FLAVOR => ptr::from_ref(&self.flavour).expose_provenance(),
            MPI_WIN_MODEL => ptr::from_ref(&MPI_WIN_UNIFIED).expose_provenance(),
            _ => return None,
        }))
    }
}

/// An empty part that the library allocated has no address. Programs take that from MPICH.
pub fn base_of(raw: &RawWindow, flavour: i32, size: isize) -> *mut u8 {
    if size == 0 && flavour != MPI_WIN_FLAVOR_CREATE { ptr::null_mut() } else { raw.base() }
}

impl Win {
    /// A rank that the program names. The raw window refuses one that is too high.
    #[inline(always)]
    pub fn rank(&self, rank: i32) -> Result<usize> {
        usize::try_from(rank).map_err(|_| {
            mpi_error!(
                MPI_ERR_RANK,
                "rank {rank} is out of range; the window has {}",
                AllRanks(self.raw.team().size())
            )
        })
    }

    pub fn attachments(&self) -> Result<MutexGuard<'_, Attachments>> {
        let is_dynamic = self.flavour == MPI_WIN_FLAVOR_DYNAMIC;
        ensure!(is_dynamic, MPI_ERR_RMA_FLAVOR, "only a window from MPI_Win_create_dynamic has attachments");
        Ok(self.attachments.lock())
    }

    /// The address, size and unit of a rank's memory. It is null and empty unless it is mapped here.
    pub fn shared(&self, rank: i32) -> Result<(*mut u8, usize, usize)> {
        let rank = match rank {
            MPI_PROC_NULL => {
                (0..self.raw.team().size()).find(|&rank| self.raw.size_of(rank).is_ok_and(|size| size > 0))
            }
            _ => Some(self.rank(rank)?),
        };
        let rank = rank.unwrap_or(0);
        let (size, unit) = (self.raw.size_of(rank)?, self.raw.unit_of(rank)?);
        let has_address = self.flavour != MPI_WIN_FLAVOR_DYNAMIC && size > 0;
        let Some(base) = has_address.then(|| self.raw.mapped(rank)).transpose()?.flatten() else {
            return Ok((ptr::null_mut(), 0, unit));
        };
        if rank != self.raw.team().rank() {
            self.is_shared.store(true, Relaxed);
            if self.raw.is_locked(rank) {
                self.hold_lock(rank)?;
            }
        }
        Ok((base, size, unit))
    }

    /// Takes a lock-all's lock on `rank` now. That otherwise waits for an operation, which a load or store is not.
    fn hold_lock(&self, rank: usize) -> Result<()> {
        // SAFETY: no byte is read.
        Ok(unsafe { self.raw.put(rank, 0, ptr::dangling(), 0) }?)
    }

    #[cold]
    pub fn count_null_locks(&self, change: isize) {
        _ = self.null_locks.fetch_update(Relaxed, Relaxed, |open| open.checked_add_signed(change));
    }

    /// Passes on the failure of a flush of all ranks, unless its cause is that only `MPI_PROC_NULL` is locked.
    #[cold]
    pub fn filter_flush_error(&self, error: farside::Error) -> Result<()> {
        let is_excused = error.kind() == ErrorKind::Epoch && self.null_locks.load(Relaxed) > 0;
        if is_excused { Ok(()) } else { Err(error.into()) }
    }

    pub fn lock_all(&self, takes_locks: bool) -> Result<()> {
        self.raw.lock_all(takes_locks)?;
        if takes_locks && self.is_shared.load(Relaxed) {
            let held = (0..self.raw.team().size()).try_for_each(|rank| self.hold_lock(rank));
            held.inspect_err(|_| drop(self.raw.unlock_all()))?;
        }
        Ok(())
    }
}
