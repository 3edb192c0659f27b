//! Ordering, signals and waits on a raw window, for programs that synchronise through its memory.

use farside_atomics::{ElementType, Op};

use super::Signal;
use super::raw::RawWindow;
use crate::Result;
use crate::endpoint::{Awaited, Wait};
use crate::error::bail;
use crate::rma::AtomicOp;

/// These are meant for a window that is [always open](crate::WindowOptions::always_open).
///
/// ```
/// # use std::sync::atomic::{AtomicU64, Ordering};
/// # use farside::{Signal, WindowOptions, raw::RawWindow};
/// # farside::testing::run(2, |world| {
/// let window = RawWindow::allocate(world, 16, 8, &WindowOptions::new().always_open(true))?;
/// let (other, data) = (1 - world.rank(), 7u64.to_ne_bytes());
/// // SAFETY: the data outlives the window.
/// unsafe { window.put(other, 1, data.as_ptr(), 8)? };
/// window.signal(other, 0, Signal::Add(1))?;
/// // SAFETY: the window has two aligned words.
/// let [signal, inbox] = unsafe { &*window.base().cast::<[AtomicU64; 2]>() };
/// window.wait_until(|| signal.load(Ordering::Acquire) == 1)?;
/// assert_eq!(inbox.load(Ordering::Relaxed), 7);
/// window.free()
/// # });
/// ```
impl RawWindow {
    /// Keeps this thread's later operations, on any window, from overtaking its earlier puts and updates to the same rank
    /// on this one, or its earlier stores through a mapping. It need not complete them.
    #[inline]
    #[track_caller]
    pub fn order(&self) -> Result<()> {
        self.rma().drain()?;
        self.rma().order_before_other_windows()
    }

    /// Starts an atomic change of an aligned `u64`, which wakes the rank's [waits](Self::wait_until). It never overtakes
    /// an earlier put or update from this thread to that rank, on any window.
    #[track_caller]
    pub fn signal(&self, rank: usize, displacement: usize, signal: Signal) -> Result<()> {
        let (offset, size) = (self.offset(rank, displacement)?, ElementType::U64.size());
        if !offset.is_multiple_of(size) {
            bail!(Misaligned, "a signal needs an offset that is a multiple of {size}, and not {offset}");
        }
        self.rma().drain()?;
        let word = match signal {
            Signal::Set(value) => AtomicOp::Combine(Op::Replace, value),
            Signal::Add(value) => AtomicOp::Combine(Op::Sum, value),
        };
        self.rma().signal(rank, offset, word)
    }

    /// Makes a rank on this host look again at what it [waits](Self::wait_until) for. It does nothing for another rank.
    #[track_caller]
    #[doc(hidden)]
    pub fn wake(&self, rank: usize) -> Result<()> {
        let neighbour = self.rma().worker().neighbour(self.rma().peer(rank)?)?;
        neighbour.inspect(|neighbour| neighbour.mailbox().waiters.wake());
        Ok(())
    }

    /// Makes progress until `done`, which looks at this rank's memory, is true. Fails if any rank of the team dies.
    ///
    /// A long wait sleeps. A message or a [signal](Self::signal) ends the sleep. A write that needs neither is seen after
    /// at most an eighth of the time waited, or 20 ms, unless its origin calls [`wake`](Self::wake).
    #[inline]
    #[track_caller]
    pub fn wait_until(&self, done: impl FnMut() -> bool) -> Result<()> {
        self.rma().worker().wait_until(self.for_a_write(), done).inspect(|()| self.note_wait())
    }

    /// Makes some progress, and says whether [`wait_until`](Self::wait_until) would return at once.
    #[inline]
    pub fn test_until(&self, done: impl FnMut() -> bool) -> Result<bool> {
        self.rma().worker().test(self.for_a_write(), done).inspect(|_| self.note_wait())
    }

    #[inline]
    fn note_wait(&self) {
        self.rma().watch.iter().for_each(|watch| watch.after_wait_for_any_word());
    }

    #[inline]
    fn for_a_write(&self) -> Wait<'_> {
        Wait::new("a write to its memory", Awaited::Anyone(&self.rma().local.members)).on(self.rma().local.id)
    }
}
