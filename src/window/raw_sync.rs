//! The raw window's synchronisation: MPI's epoch rules around the RMA layer's protocols.

use farside_atomics::opaque;
use farside_windows::{Access, EpochError, LockMode};

use super::raw::RawWindow;
use crate::team::Identity;
use crate::{Error, ErrorKind, Result};

#[cold]
fn refused(error: EpochError) -> Error {
    let kind = if matches!(error, EpochError::NoSuchRank { .. }) {
        ErrorKind::InvalidRank
    } else {
        ErrorKind::Epoch
    };
    Error::new(kind, error.to_string())
}

impl RawWindow {
    /// Does what the first operation to a rank in an epoch needs, or says why there may be none.
    #[cold]
    #[track_caller]
    pub(super) fn open(&self, rank: usize) -> Result<()> {
        if self.epochs.access(rank).map_err(refused)? == Access::NeedsLock {
            let _one_thread = self.locking.lock();
            if self.epochs.access(rank).map_err(refused)? == Access::NeedsLock {
                self.rma().lock(rank, LockMode::Shared)?;
                self.epochs.locked_lazily(rank);
            }
        }
        Ok(())
    }

    /// Completes every rank's operations at their targets, and allows more if it `opens_epoch`. Collective.
    #[track_caller]
    pub fn fence(&self, opens_epoch: bool) -> Result<()> {
        self.epochs.fence(opens_epoch).map_err(refused)?;
        // A window that is always open goes on flushing after a fence.
        self.rma().set_targets_awaited(opens_epoch && !self.is_locked(0));
        self.core.synchronise(const { Identity::new("fence") })
    }

    /// Lets `origins` access this rank's memory, until [`wait`](Self::wait) returns.
    #[track_caller]
    pub fn post(&self, origins: &[usize]) -> Result<()> {
        self.epochs.post(origins).map_err(refused)?;
        self.rma().post(origins)
    }

    /// Waits until `targets` have posted, and allows operations to them.
    #[track_caller]
    pub fn start(&self, targets: &[usize]) -> Result<()> {
        self.epochs.start(targets).map_err(refused)?;
        self.rma().set_targets_awaited(true);
        self.rma().start(targets).inspect_err(|_| drop(self.epochs.complete()))
    }

    /// Closes the epoch that [`start`](Self::start) opened. Its operations are then complete locally.
    #[track_caller]
    pub fn complete(&self) -> Result<()> {
        let targets = self.epochs.complete().map_err(refused)?;
        self.rma().drain()?;
        self.rma().complete(&targets)
    }

    /// Waits until the origins of the [`post`](Self::post) have completed, and their data is here.
    #[track_caller]
    pub fn wait(&self) -> Result<()> {
        let waited = self.rma().await_completion(&self.epochs.exposed_to().map_err(refused)?);
        self.epochs.end_exposure();
        waited
    }

    /// Does what [`wait`](Self::wait) does if that takes no waiting, and says whether it did.
    pub fn test(&self) -> Result<bool> {
        let tested = self.rma().test_completion(&self.epochs.exposed_to().map_err(refused)?);
        if !matches!(tested, Ok(false)) {
            self.epochs.end_exposure();
        }
        tested
    }

    /// Allows operations to `rank`, once its lock is held. With no `mode` the caller promises that no lock
    /// conflicts, and none is taken.
    #[inline]
    #[track_caller]
    pub fn lock(&self, rank: usize, mode: Option<LockMode>) -> Result<()> {
        self.epochs.begin_lock(rank, mode).map_err(refused)?;
        self.rma().set_targets_awaited(false);
        let Some(mode) = mode else { return Ok(()) };
        self.rma().lock(rank, mode).inspect_err(|_| _ = self.epochs.end_lock(rank))
    }

    /// Completes the operations to `rank` there, and releases its lock.
    #[inline]
    #[track_caller]
    pub fn unlock(&self, rank: usize) -> Result<()> {
        let mode = self.epochs.end_lock(rank).map_err(refused)?;
        self.drain_or_abandon(mode.map(|_| rank).as_slice())?;
        match mode {
            Some(mode) => self.rma().unlock(rank, mode),
            None => self.rma().flush(rank).or_else(|error| self.allow_unlock(error)),
        }
    }

    /// A window that a timeout has poisoned can still be unlocked, if none of its operations can be on their way.
    #[cold]
    fn allow_unlock(&self, error: crate::Error) -> Result<()> {
        let is_idle = error.kind() == crate::ErrorKind::Poisoned && self.rma().are_all_mapped();
        if is_idle { Ok(()) } else { Err(error) }
    }

    /// Carries out the deferred atomics. If that fails, the locks are abandoned, so that their next holders get an error.
    #[inline(always)]
    #[track_caller]
    fn drain_or_abandon(&self, locked: &[usize]) -> Result<()> {
        self.rma().drain().inspect_err(|_| locked.iter().for_each(|&rank| self.rma().abandon_lock(rank)))
    }

    /// Allows operations to every rank. If it `takes_locks`, this rank's shared lock is taken now, and another's
    /// when that is first accessed.
    #[track_caller]
    pub fn lock_all(&self, takes_locks: bool) -> Result<()> {
        self.epochs.begin_lock_all(takes_locks).map_err(refused)?;
        self.rma().set_targets_awaited(false);
        self.open(self.team().rank()).inspect_err(|_| drop(self.epochs.end_lock_all()))
    }

    /// Completes all operations at their targets, and releases the locks of [`lock_all`](Self::lock_all).
    #[track_caller]
    pub fn unlock_all(&self) -> Result<()> {
        let locked = self.epochs.end_lock_all().map_err(refused)?;
        self.drain_or_abandon(&locked)?;
        let mut outcome = self.rma().flush_all().or_else(|error| self.allow_unlock(error));
        for rank in locked {
            outcome = outcome.and(self.rma().unlock(rank, LockMode::Shared));
        }
        outcome
    }

    /// Whether a lock or a lock-all covers `rank`.
    #[inline(always)]
    pub fn is_locked(&self, rank: usize) -> bool {
        self.epochs.is_passive(rank)
    }

    #[inline(always)]
    fn check_locked(&self, rank: usize) -> Result<()> {
        if self.is_locked(rank) { Ok(()) } else { self.epochs.check_passive(Some(rank)).map_err(refused) }
    }

    /// Waits until `rank`, which must be locked, has the data of all earlier operations.
    #[inline(always)]
    #[track_caller]
    pub fn flush(&self, rank: usize) -> Result<()> {
        self.check_locked(rank)?;
        self.rma().drain().and(self.rma().flush(rank))
    }

    /// Waits until the buffers of all earlier operations to `rank`, which must be locked, are no longer lent.
    #[inline(always)]
    #[track_caller]
    pub fn flush_local(&self, rank: usize) -> Result<()> {
        self.check_locked(rank)?;
        self.rma().drain().and(self.rma().flush_local(rank))
    }

    /// A [`flush`](Self::flush) of every rank.
    #[track_caller]
    pub fn flush_all(&self) -> Result<()> {
        self.epochs.check_passive(None).map_err(refused)?;
        self.rma().drain().and(self.rma().flush_all())
    }

    /// A [`flush_local`](Self::flush_local) of every rank.
    #[track_caller]
    pub fn flush_local_all(&self) -> Result<()> {
        self.epochs.check_passive(None).map_err(refused)?;
        self.rma().drain().and(self.rma().flush_local_all())
    }

    /// Orders this process's own loads and stores of the window against all operations, and makes some progress,
    /// since callers spin on it.
    pub fn sync(&self) {
        let worker = self.rma().worker();
        if !worker.poll() && worker.crowded {
            std::thread::yield_now();
        }
        opaque::full_fence();
        self.rma().watch.iter().for_each(|watch| watch.sync());
    }

    /// Fails if an epoch is open, which would make [`free`](Self::free) fail too.
    pub fn check_idle(&self) -> Result<()> {
        self.epochs.check_idle().map_err(refused)
    }

    /// Waits until every rank is done with the window, after which nothing accesses its memory. Collective.
    #[track_caller]
    pub fn free(self) -> Result<()> {
        self.close()
    }

    /// Does what [`free`](Self::free) does, but this rank's memory stays until the window is dropped. That is all that
    /// is left to do with it.
    #[doc(hidden)]
    #[track_caller]
    pub fn close(&self) -> Result<()> {
        self.check_idle()?;
        // The others may free their memory as soon as they return.
        self.rma().gpu.iter().for_each(|routes| routes.close(|| ()));
        self.core.synchronise(const { Identity::new("the freeing of a window") })?;
        self.rma().layer.retire(self.core.context.id);
        Ok(())
    }
}

impl Drop for RawWindow {
    fn drop(&mut self) {
        // The caller may free its buffers next, and we must not wait.
        self.rma().revoke_if_lent();
        self.rma().discard_deferred();
        self.core.context.runtime.close_raw_window(self.core.context.id, "dropped a window");
        if self.epochs.check_idle().is_err() {
            let locked =
                (0..self.team().size()).filter(|&rank| matches!(self.epochs.held(rank), Ok(Some(_))));
            let locked = self.epochs.end_lock_all().unwrap_or_else(|_| locked.collect());
            locked.into_iter().for_each(|rank| self.rma().abandon_lock(rank));
        }
    }
}
