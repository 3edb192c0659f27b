//! A queue pair to one peer: posting to it, waiting for it, and closing it. It carries the link's messages
//! (`messages.rs`) and RDMA (`access.rs`) alike, so whatever is posted after a write arrives after it.
//!
//! Locks are taken in this order: the adapter's, a send queue's, the pool's.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::adapter::Adapter;
use super::messages::Received;
use super::posting::{LockedQueue, Posting};
use super::send_queue::SendQueue;
use super::sys::RemoteAddress;

/// How long an abandoned transfer may take to end by itself, before its connection is closed to stop it.
pub(crate) const CANCEL_GRACE_PERIOD: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_micros(50);

/// The state of a connection that the adapter updates, and that can be used without the adapter's lock.
pub(super) struct ConnectionStatus {
    pub sending: Posting,
    pub completed: AtomicU64,
    /// Why the connection failed. It is set once the device no longer touches any of the connection's buffers.
    pub failure: OnceLock<String>,
    pub received: Received,
}

/// A connected queue pair. No method waits for room in the send queue: it posts what fits, and its caller polls and
/// calls again. A failed connection posts nothing. Methods that post return the id of a signalled work request, which
/// [`has_completed`] takes.
///
/// [`has_completed`]: Self::has_completed
pub(crate) struct Connection {
    pub adapter: Arc<Adapter>,
    /// Whether the adapters at both ends have atomics.
    pub has_atomics: bool,
    /// Whether it has atomics, which exclude those that come to the peer's first port.
    pub reaches_atomic_domain: bool,
    /// The place of each end's port among its rank's, with this end first.
    pub ports: [u8; 2],
    pub(super) number: u32,
    pub(super) status: Arc<ConnectionStatus>,
    pub(super) route: String,
    pub(super) flush_word: RemoteAddress,
    pub(super) max_message_size: usize,
    /// The request whose completion leaves nothing to flush: zero before any RDMA, and the maximum after a write.
    pub(super) flushed_at: AtomicU64,
    /// Whether `order` has followed a write, and no fence has followed that.
    pub(super) has_ordered_writes: AtomicBool,
}

impl Connection {
    #[inline]
    pub fn has_completed(&self, request_id: u64) -> bool {
        self.status.completed.load(Acquire) >= request_id
    }

    #[inline]
    pub fn failure(&self) -> Option<&str> {
        self.status.failure.get().map(String::as_str)
    }

    /// Ends the chain that `build` adds, and returns the queue with the id of the last request, or `None` if it added
    /// none. `build` returns whether somebody will wait for their completion.
    #[inline]
    pub(super) fn add_chain(
        &self,
        build: impl FnOnce(&mut SendQueue) -> bool,
    ) -> Option<(LockedQueue<'_>, u64)> {
        let on_unwind = CloseOnUnwind(self);
        let mut queue = self.status.sending.lock();
        let before = queue.added;
        let wait = !queue.is_closed() && build(&mut queue);
        std::mem::forget(on_unwind);
        if queue.added == before {
            return None;
        }
        let last = queue.added;
        self.note_accesses(&queue);
        queue.end_chain(wait);
        Some((queue, last))
    }

    /// Brings [`flushed_at`](Self::flushed_at) up to date with the locked queue.
    #[inline(always)]
    pub(super) fn note_accesses(&self, queue: &SendQueue) {
        let is_covered = queue.last_round_trip == queue.last_access;
        self.flushed_at.store(if is_covered { queue.last_access } else { u64::MAX }, Release);
    }

    /// Posts the chain that `build` adds. See [`add_chain`](Self::add_chain).
    ///
    /// # Safety
    /// As for [`Posting::post`].
    pub(super) unsafe fn post(&self, build: impl FnOnce(&mut SendQueue) -> bool) -> Option<u64> {
        let (queue, last) = self.add_chain(build)?;
        // SAFETY: by the contract.
        self.close_if_refused(unsafe { self.status.sending.post(queue) });
        Some(last)
    }

    #[inline(always)]
    pub(super) fn close_if_refused(&self, posted: io::Result<()>) {
        if let Err(cause) = posted {
            self.close_after(cause);
        }
    }

    #[cold]
    fn close_after(&self, cause: io::Error) {
        self.close(&format!("{} refused a work request: {cause}", self.adapter.port));
    }

    /// Waits a short while for all operations to reach the peer's memory, and returns whether they did.
    pub fn linger(&self) -> bool {
        let (deadline, mut request_id) = (Instant::now() + CANCEL_GRACE_PERIOD, None);
        let mut has_flushed = || {
            request_id = request_id.or_else(|| self.flush());
            request_id.is_some_and(|request_id| self.has_completed(request_id))
        };
        self.poll_until(|| has_flushed() || Instant::now() > deadline);
        has_flushed() || self.failure().is_some()
    }

    /// Returns once the device no longer touches the buffers of the requests up to `request_id`. A posted request cannot be
    /// cancelled, so if those do not complete within [`CANCEL_GRACE_PERIOD`], this closes the connection.
    #[cold]
    pub fn settle(&self, request_id: u64) {
        let deadline = Instant::now() + CANCEL_GRACE_PERIOD;
        self.poll_until(|| self.has_completed(request_id) || Instant::now() > deadline);
        if !self.has_completed(request_id) {
            self.close("the RDMA connection was cut to stop a transfer that had been given up");
        }
    }

    /// Handles completions until `done` or a failure. It leaves the adapter's progress flag set for the polling thread.
    pub(super) fn poll_until(&self, mut done: impl FnMut() -> bool) {
        while !done() && self.failure().is_none() {
            self.adapter.handle_completions(&mut self.adapter.state.lock());
            if !done() {
                std::thread::sleep(POLL_INTERVAL);
            }
        }
    }

    /// Destroys the queue pair. From then on neither end's adapter touches memory on its behalf.
    pub fn close(&self, why: &str) {
        let mut state = self.adapter.state.lock();
        // After a failure, the queue pair number may belong to another connection.
        if self.failure().is_none() {
            self.adapter.fail(&mut state, self.number, why.into());
        }
    }

    /// Closes the connection, and releases the receive buffers whose messages have not been read.
    pub fn discard(&self) {
        self.close("the RDMA connection is closed");
        self.discard_unread();
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.discard();
    }
}

/// Closes the connection if a post unwinds. Requests that point into the caller's buffers may by then be built or
/// posted, and the caller has no request id to wait for.
struct CloseOnUnwind<'a>(&'a Connection);

impl Drop for CloseOnUnwind<'_> {
    #[cold]
    fn drop(&mut self) {
        self.0.close("the RDMA connection was closed, because a post panicked");
    }
}

#[cfg(all(test, feature = "verbs"))]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

    use super::super::region_table::RegionTable;
    use super::super::{Direction, Piece, Unconnected, tests_have_device};
    use super::*;
    use crate::settings::VerbsSettings;

    #[test]
    fn a_post_that_unwinds_never_writes_to_its_callers_buffer() {
        if !tests_have_device() {
            return;
        }
        let adapter = Adapter::open(0, &VerbsSettings::default(), 0, RegionTable::new(drop)).unwrap();
        let connection = Unconnected::new(&adapter, &adapter).and_then(Unconnected::connect_to_self).unwrap();
        let mut word = [7u8; 8];
        let piece = Piece { local: word.as_mut_ptr(), remote: connection.flush_word, len: word.len() };
        // SAFETY: the word outlives the connection's last use.
        let unwound = catch_unwind(AssertUnwindSafe(|| unsafe {
            connection.post(|queue| {
                queue.add_copied(Direction::Read, &mut &mut [piece][..]);
                resume_unwind(Box::new(()))
            })
        }));
        assert!(unwound.is_err() && connection.check_path().unwrap_err().contains("a post panicked"));
        assert_eq!(word, [7; 8]);
    }
}
