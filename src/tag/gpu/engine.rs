//! Who moves the pieces of GPU messages: a caller that polls, or else a thread of their own.
//!
//! The helper thread never does, and no caller does while a queue is open. The application may then block in the driver
//! behind a waiting stream and keep other threads out, and the threads that poll must go on to end that wait.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::receive::{Receive, Received, Receives, Upload};
use super::send::{Job, Sends};
use super::{GpuBuffer, MappedPiece};
use crate::cuda::{Address, stream_waits};
use crate::endpoint::bounce_rdma::ExposedBuffers;
use crate::endpoint::{ProgressTask, Worker};
use crate::tag::Tags;
use crate::transport::Polled;
use crate::{Result, threads};

/// The GPU cannot wake a thread, so the engine's own polls at this interval.
const POLL_INTERVAL: Duration = Duration::from_micros(50);
/// While callers do the work, the thread checks at this interval whether they still do.
const TICK: Duration = Duration::from_millis(1);
/// The thread goes on ticking this long with nothing to do, so that callers in a stream of messages need not wake it.
const IDLE_TICKS: u32 = 100;

/// What a handler tells the engine. A `ticket` is the receiver's id of a message, and a `number` that of a piece.
pub(super) enum Notice {
    Asked(Job),
    Taken { peer: usize, number: u64 },
    Unmapped { peer: usize, address: Address },
    Eager(Upload),
    Matched { ticket: u64, receive: Receive, is_from_gpu: bool },
    Mapped { peer: usize, number: u64, ticket: u64, piece: MappedPiece },
    Landed { peer: usize, number: u64 },
    Gone { peer: usize, number: u64, ticket: u64 },
    Unmap { peer: usize, address: Address },
    Lost(usize),
}

/// Locks are taken in this order: `transfers`, the matching state, `inbox`.
pub(super) struct Engine {
    pub worker: Arc<Worker>,
    tags: Weak<Tags>,
    /// Never held over a call to the driver.
    pub inbox: Mutex<Inbox>,
    transfers: Mutex<Transfers>,
    thread: OnceLock<Result<Thread>>,
    /// Whether a caller has advanced the transfers since the thread last looked.
    has_caller: AtomicBool,
    /// Whether releases have been deferred that a peer or the application is waiting for.
    pub needs_to_collect: AtomicBool,
}

#[derive(Default)]
pub(super) struct Inbox {
    notices: VecDeque<Notice>,
    /// The buffers of the receives that no message has matched, by their request.
    pub posted: FxHashMap<usize, Arc<GpuBuffer>>,
    /// The pinned slots that frames may fill, by sender and number.
    pub landings: FxHashMap<(usize, u64), (Address, usize)>,
    /// Whether some transfer waits for anything but a frame.
    is_busy: bool,
    is_known_to_worker: bool,
    is_thread_asleep: bool,
}

#[derive(Default)]
struct Transfers {
    sends: Sends,
    receives: Receives,
    exposures: ExposedBuffers,
}

/// What the sends and the receives both work with.
pub(super) struct Shared<'a> {
    pub tags: &'a Tags,
    pub engine: &'a Engine,
    pub exposures: &'a mut ExposedBuffers,
}

impl Engine {
    pub fn new(tags: &Arc<Tags>) -> Arc<Self> {
        Arc::new(Self {
            worker: tags.worker.clone(),
            tags: Arc::downgrade(tags),
            inbox: Mutex::default(),
            transfers: Mutex::default(),
            thread: OnceLock::new(),
            has_caller: false.into(),
            needs_to_collect: false.into(),
        })
    }

    pub fn start_thread(self: &Arc<Self>) -> Result<()> {
        let start = || {
            let this = self.clone();
            threads::spawn_thread("farside-gpu-msg", move || this.serve())
                .map(|thread| thread.thread().clone())
        };
        self.thread.get_or_init(start).as_ref().map(drop).map_err(Clone::clone)
    }

    /// Lets the thread end, once the tags have gone.
    pub fn close(&self) {
        self.wake_thread();
    }

    fn wake_thread(&self) {
        self.thread.get().into_iter().flatten().for_each(Thread::unpark);
    }

    pub fn take_need_to_collect(&self) -> bool {
        self.needs_to_collect.load(Relaxed) && self.needs_to_collect.swap(false, Relaxed)
    }

    pub fn received(&self) -> Received {
        self.transfers.lock().receives.received
    }

    pub fn notify(self: &Arc<Self>, notice: Notice) {
        let mut inbox = self.inbox.lock();
        inbox.notices.push_back(notice);
        let is_new_to_worker = !std::mem::replace(&mut inbox.is_known_to_worker, true);
        let is_thread_asleep = std::mem::take(&mut inbox.is_thread_asleep);
        drop(inbox);
        if is_new_to_worker {
            self.worker.add_task(self.clone());
        }
        if is_thread_asleep || !may_call_driver() {
            self.wake_thread();
        }
    }

    /// Ends the use of a request's buffer.
    pub fn abort(&self, tags: &Tags, request: usize) {
        self.inbox.lock().posted.remove(&request);
        let Transfers { sends, receives, exposures } = &mut *self.transfers.lock();
        let shared = &mut Shared { tags, engine: self, exposures };
        self.take_notices(shared, sends, receives);
        sends.withdraw(shared, request);
        receives.withdraw(shared, request);
    }

    fn take_notices(&self, shared: &mut Shared<'_>, sends: &mut Sends, receives: &mut Receives) -> bool {
        let mut inbox = self.inbox.lock();
        let notices = std::mem::take(&mut inbox.notices);
        let has_any = !notices.is_empty();
        inbox.is_busy |= has_any;
        drop(inbox);
        for notice in notices {
            match notice {
                Notice::Asked(job) => sends.add(shared, job),
                Notice::Taken { peer, number } => sends.taken(peer, number),
                Notice::Unmapped { peer, address } => sends.unmapped(shared, peer, address),
                Notice::Eager(upload) => receives.add_upload(upload),
                Notice::Matched { ticket, receive, is_from_gpu } => {
                    receives.add(shared, ticket, receive, is_from_gpu)
                }
                Notice::Mapped { peer, number, ticket, piece } => {
                    receives.copy_mapped(shared, peer, [number, ticket], piece)
                }
                Notice::Landed { peer, number } => receives.unpack_landed(shared, peer, number),
                Notice::Gone { peer, number, ticket } => receives.gone(shared, peer, [number, ticket]),
                Notice::Unmap { peer, address } => receives.unmap(shared, peer, address),
                Notice::Lost(peer) => {
                    sends.peer_lost(shared, peer);
                    receives.peer_lost(shared, peer);
                }
            }
        }
        receives.start_batch(shared);
        has_any
    }

    /// Does what can be done without waiting.
    fn advance_transfers(&self, tags: &Tags) -> Polled {
        let Some(mut transfers) = self.transfers.try_lock() else { return Polled::Stalled };
        let Transfers { sends, receives, exposures } = &mut *transfers;
        let shared = &mut Shared { tags, engine: self, exposures };
        let has_moved =
            self.take_notices(shared, sends, receives) | sends.advance(shared) | receives.advance(shared);
        let is_busy = sends.is_busy() || receives.is_busy();
        self.inbox.lock().is_busy = is_busy;
        match (has_moved, is_busy) {
            (true, _) => Polled::Moved,
            (false, true) => Polled::Stalled,
            (false, false) => Polled::Idle,
        }
    }

    fn serve(&self) {
        threads::ask_for_short_slices();
        let mut idle_ticks = 0;
        while let Some(tags) = self.tags.upgrade() {
            let has_caller = self.has_caller.swap(false, Relaxed);
            let polled = if has_caller { Polled::Idle } else { self.advance_transfers(&tags) };
            drop(tags);
            idle_ticks = if has_caller || polled != Polled::Idle { 0 } else { idle_ticks + 1 };
            match polled {
                Polled::Moved => self.worker.wake_callers(),
                Polled::Stalled => thread::park_timeout(POLL_INTERVAL),
                Polled::Idle if idle_ticks > IDLE_TICKS && self.may_sleep() => thread::park(),
                Polled::Idle => thread::park_timeout(TICK),
            }
        }
    }

    fn may_sleep(&self) -> bool {
        let mut inbox = self.inbox.lock();
        inbox.is_thread_asleep = !inbox.has_work();
        inbox.is_thread_asleep
    }
}

impl Inbox {
    fn has_work(&self) -> bool {
        self.is_busy || !self.notices.is_empty()
    }
}

fn may_call_driver() -> bool {
    !threads::is_ours() && !stream_waits::may_be_open()
}

impl ProgressTask for Engine {
    fn advance(&self) -> Option<Polled> {
        let mut inbox = self.inbox.lock();
        if !inbox.has_work() {
            inbox.is_known_to_worker = false;
            return None;
        }
        drop(inbox);
        let tags = self.tags.upgrade()?;
        if !may_call_driver() {
            return Some(Polled::Stalled);
        }
        self.has_caller.store(true, Relaxed);
        Some(self.advance_transfers(&tags))
    }

    fn is_awaited(&self) -> bool {
        !self.inbox.lock().has_work()
    }
}
