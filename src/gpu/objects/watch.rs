//! Calls off kernels' waits whose signal cannot come, and turns a refused call into the queue's error.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use farside_windows::wording::{AllRanks, Count};

use super::{Object, Objects};
use crate::error::bail;
use crate::gpu::proxy::{SignalSource, back_off};
use crate::gpu::ring::Watch;
use crate::{Error, Result};

/// Only a failure depends on how soon a wait is noticed.
const WATCH_INTERVAL: Duration = Duration::from_millis(1);

/// A long wait of a kernel's.
struct LongWait<'w, 'o> {
    watch: &'w Watch,
    object: &'o Object<'o>,
    mark: u64,
}

impl LongWait<'_, '_> {
    fn is_over(&self) -> bool {
        self.watch.wait.load(Acquire) != self.mark
    }

    fn source(&self) -> &SignalSource {
        match self.object {
            Object::Window { source, .. } => source,
            Object::Halo(halo) => halo.source(self.mark as u32),
        }
    }
}

impl Objects<'_> {
    /// Runs until the queue fails or is closing.
    pub fn watch(&self) -> Result<()> {
        let mut objects = Vec::new();
        loop {
            let is_last_round = self.must_stop();
            self.refresh(&mut objects);
            self.check_violation(&objects)?;
            if is_last_round {
                return Ok(());
            }
            self.long_waits(&objects).try_for_each(|wait| self.follow(wait))?;
            std::thread::park_timeout(WATCH_INTERVAL);
        }
    }

    fn must_stop(&self) -> bool {
        let has_violation = self.state.ring.pinned().violation.kind.load(Acquire) != 0;
        has_violation || self.is_closing() || self.state.failure().is_some()
    }

    fn long_waits<'w, 'o>(&'w self, objects: &'o [Object<'o>]) -> impl Iterator<Item = LongWait<'w, 'o>> {
        let watches = self.state.ring.pinned().watches[1..].iter().zip(objects);
        let waits = watches.map(|(watch, object)| LongWait { watch, object, mark: watch.wait.load(Acquire) });
        waits.filter(|wait| wait.mark != 0)
    }

    /// Waits beside one wait, which gives it the time limit. Any other is called off as soon as its sender is lost.
    fn follow(&self, wait: LongWait<'_, '_>) -> Result<()> {
        let (source, mut objects, mut hopeless) = (wait.source(), Vec::new(), None);
        let outcome = source.wait_until(|| {
            self.refresh(&mut objects);
            hopeless = self
                .long_waits(&objects)
                .filter(|other| !std::ptr::eq(other.watch, wait.watch))
                .find_map(|other| Some((other.watch, other.mark, other.source().failure()?)));
            hopeless.is_some() || wait.is_over() || !std::ptr::eq(wait.source(), source) || self.must_stop()
        });
        match (outcome, hopeless) {
            (Err(error), _) => self.call_off(wait.watch, wait.mark, error),
            (_, Some((watch, mark, error))) => self.call_off(watch, mark, error),
            _ => Ok(()),
        }
    }

    /// The signal may have come just before its sender died, so the kernel checks it once more, and decides.
    fn call_off(&self, watch: &Watch, mark: u64, error: Error) -> Result<()> {
        watch.cancelled.store(mark, Release);
        let mut started = None;
        while watch.wait.load(Acquire) == mark && !self.must_stop() {
            back_off(&mut started);
        }
        if self.state.is_poisoned() { Err(error) } else { Ok(()) }
    }

    /// The codes are those of `ViolationKind` in `wait.cuh`.
    fn check_violation(&self, objects: &[Object<'_>]) -> Result<()> {
        let violation = &self.state.ring.pinned().violation;
        let kind = violation.kind.load(Acquire);
        let [object, rank, index, count, size] = violation.details.each_ref().map(|word| word.load(Relaxed));
        let window = match objects.get((object as usize).wrapping_sub(1)) {
            Some(Object::Window { rma, .. }) => Some(rma),
            _ => None,
        };
        match (kind, window) {
            (0, _) => Ok(()),
            (1, Some(rma)) if rma.peer(rank as usize).is_ok() => {
                bail!(InvalidRank, "a kernel used rank {rank}, which was not named when its handle was made")
            }
            (1, Some(rma)) => {
                let (rank, ranks) = (rank as i64, rma.local.members.len());
                bail!(InvalidRank, "a kernel used rank {rank}, and the window has {}", AllRanks(ranks))
            }
            (2, Some(rma)) => {
                let len = rma.extent(rank as usize).size as u64 / size.max(1);
                let count = Count(count as usize, "element");
                bail!(
                    OutOfBounds,
                    "a kernel's {count} at index {index} {} not fit in rank {rank}'s window of {len}",
                    count.does()
                )
            }
            (3, _) => bail!(
                InvalidArgument,
                "a kernel can read and wait only for signals on its own GPU. Make them with `Gpu::signals`"
            ),
            (4, _) => bail!(
                Unsupported,
                "a kernel applied a bitwise or logical operation to a floating-point element"
            ),
            (5, _) => bail!(
                InvalidArgument,
                "a kernel's put_signal needs a window and signals of one queue, whose teams have the same ranks in the \
                 same order"
            ),
            (6, _) => bail!(
                InvalidArgument,
                "a kernel gave a halo {count} fields with elements of {size} bytes, and it was made for others"
            ),
            (7, _) if index == 0 => {
                bail!(Epoch, "on the GPU, a halo exchange began before the last one had finished")
            }
            (7, _) => bail!(Epoch, "on the GPU, a halo exchange finished that had not begun"),
            _ => bail!(
                InvalidArgument,
                "a kernel used a handle that is not of this queue, or not of its parameter's type"
            ),
        }
    }
}
