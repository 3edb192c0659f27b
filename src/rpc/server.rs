//! Running the calls that have arrived, on a caller's thread while one waits in the service, and else on its own.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;
use std::{mem, thread};

use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;

use super::batch_bytes;
use super::channel::{Channel, MAX_DEPTH};
use super::outbox::Outbox;
use super::queues::{Batch, LANES};
use super::slots::Reply;
use super::wire::{self, NO_SLOT, SHORT, encode};
use crate::endpoint::{Awaited, Wait};
use crate::error::{bail, panic_text};
use crate::{Error, ErrorKind, Result};

/// After it has been woken, the service's thread looks for the rank's calls to itself once more, after this long.
const ALERT_TIME: Duration = Duration::from_millis(1);
/// A waiting caller intercepts at most this many batches in a row, since nothing else makes progress meanwhile.
const MAX_INTERCEPTED: usize = 64;

// How many services' states this thread holds. Its address also names the thread.
thread_local!(static STATES_HELD: Cell<usize> = const { Cell::new(0) });

#[inline]
fn this_thread() -> usize {
    STATES_HELD.with(|held| held.as_ptr().addr())
}

/// Runs a service's calls from their serialized arguments.
pub(crate) trait Dispatch<S>: Send + Sync {
    /// Runs one call. If the caller wants a reply, it appends that to the buffer.
    fn run(&self, running: Running<'_, S>, arguments: &[u8], reply: Option<&mut Vec<u8>>) -> Result<()>;

    /// May run the short calls at the front of `records` that want no reply, in one loop. It removes each before running it.
    fn run_short(&self, _running: Running<'_, S>, _records: &mut &[u8]) -> Result<()> {
        Ok(())
    }
}

pub(super) struct Server<S> {
    pub channel: Arc<Channel>,
    dispatch: Box<dyn Dispatch<S>>,
    batch_bytes: usize,
    runner: Mutex<Runner<S>>,
    /// The thread that has locked `runner`, or zero.
    holder: AtomicUsize,
}

/// What only the thread that runs handlers uses.
struct Runner<S> {
    state: S,
    outbox: Outbox,
    /// Buffers that are kept for the next batch: for its replies, and the last batch's own.
    replies: Vec<u8>,
    spare: Vec<u8>,
}

/// The lock on a service's state.
struct Held<'a, S> {
    server: &'a Server<S>,
    runner: MutexGuard<'a, Runner<S>>,
}

impl<'a, S> Held<'a, S> {
    fn new(server: &'a Server<S>, runner: MutexGuard<'a, Runner<S>>) -> Self {
        server.holder.store(this_thread(), Relaxed);
        STATES_HELD.set(STATES_HELD.get() + 1);
        Self { server, runner }
    }
}

impl<S> Drop for Held<'_, S> {
    fn drop(&mut self) {
        STATES_HELD.set(STATES_HELD.get() - 1);
        self.server.holder.store(0, Relaxed);
    }
}

/// While it lives, this thread stands in for the service's own.
pub(super) struct Serving<'a, S>(Option<&'a Server<S>>);

impl<S> Serving<'_, S> {
    #[inline]
    pub fn has_work(&self) -> bool {
        self.0.is_some_and(|server| server.channel.has_work(0) && !server.runner.is_locked())
    }

    /// Runs a batch, if there is one and no other thread has the state. Returns whether another may follow promptly.
    pub fn run_one(&self) -> bool {
        self.0
            .filter(|server| server.channel.has_work(0))
            .and_then(Server::try_lock)
            .is_some_and(|mut held| held.server.run_next(&mut held.runner, 0))
    }

    /// Like [`run_one`](Self::run_one), for a batch that is about to arrive from a neighbour.
    fn run_intercepted(&self) -> bool {
        let Some(Held { server, runner }) = &mut self.0.and_then(Server::try_lock) else { return false };
        server.channel.intercept_batch(&mut runner.spare).is_some_and(|batch| server.run_batch(runner, batch))
    }

    /// Runs calls and makes progress until `ready` gives a value.
    #[track_caller]
    pub fn wait<T>(
        &self,
        channel: &Channel,
        wait: Wait<'_>,
        mut ready: impl FnMut() -> Option<T>,
    ) -> Result<T> {
        let work = |ready: &mut dyn FnMut() -> Option<T>| {
            let mut expects_more = self.run_one();
            for _ in 0..MAX_INTERCEPTED {
                match ready() {
                    None if expects_more => expects_more = self.run_intercepted(),
                    value => return value,
                }
            }
            None
        };
        wait_and_work(channel, wait, &mut ready, || self.has_work(), work)
    }
}

impl<S> Drop for Serving<'_, S> {
    #[inline]
    fn drop(&mut self) {
        if let Some(Server { channel, .. }) = self.0 {
            channel.serving_callers.fetch_sub(1, SeqCst);
            channel.hand_over();
        }
    }
}

/// `work` is given `ready`, and may end the wait with its value.
#[track_caller]
fn wait_and_work<T>(
    channel: &Channel,
    wait: Wait<'_>,
    ready: &mut dyn FnMut() -> Option<T>,
    has_work: impl Fn() -> bool,
    mut work: impl FnMut(&mut dyn FnMut() -> Option<T>) -> Option<T>,
) -> Result<T> {
    let (worker, wait) = (&channel.worker, Wait { is_for_message: true, ..wait.on(channel.id) });
    loop {
        let value = match worker.wait(wait, || ready().map(Some).or_else(|| has_work().then_some(None)))? {
            None if channel.is_closed.load(Relaxed) => return Err(closed()),
            None => work(ready),
            value => value,
        };
        if let Some(value) = value {
            return Ok(value);
        }
        // While there is work, the wait above does not poll. While work keeps coming, it does not notice a death.
        if (has_work() || worker.failure_of(wait).is_some())
            && let Err(error) = worker.test(wait, || false)
        {
            return ready().ok_or(error);
        }
    }
}

#[cold]
pub(super) fn closed() -> Error {
    Error::new(
        ErrorKind::Launch,
        "the service has ended: all ranks have dropped it, or this one has left the job",
    )
}

impl<S> Server<S> {
    pub fn new(channel: Arc<Channel>, state: S, dispatch: Box<dyn Dispatch<S>>) -> Self {
        let outbox = Outbox::new(channel.members.len());
        let runner = Mutex::new(Runner { state, outbox, replies: Vec::new(), spare: Vec::new() });
        let batch_bytes = batch_bytes(channel.members.len());
        Self { channel, dispatch, batch_bytes, runner, holder: AtomicUsize::new(0) }
    }

    /// Whether this thread has the state.
    #[inline]
    pub fn is_held(&self) -> bool {
        self.holder.load(Relaxed) == this_thread()
    }

    /// Fails if this thread has the state, since no call could be run on this rank while it waited.
    #[inline]
    pub fn check_not_held(&self) -> Result<()> {
        if self.is_held() {
            bail!(
                Deadlock,
                "a service or map cannot be used by the thread that has locked its state. Make the call after the \
                 closure has returned, or in a service's handler, through its context"
            );
        }
        Ok(())
    }

    /// Gives `body` the state. The calls that arrive meanwhile are run afterwards, even if it panics.
    pub fn with_state<T>(&self, body: impl FnOnce(&mut S) -> T) -> T {
        struct HandOver<'a>(&'a Channel);

        impl Drop for HandOver<'_> {
            fn drop(&mut self) {
                self.0.hand_over();
            }
        }

        let _after_unlocking = HandOver(&self.channel);
        let mut held = self.lock();
        body(&mut held.runner.state)
    }

    fn lock(&self) -> Held<'_, S> {
        Held::new(self, self.runner.lock())
    }

    fn try_lock(&self) -> Option<Held<'_, S>> {
        self.runner.try_lock().map(|runner| Held::new(self, runner))
    }

    /// A thread that holds another service's state runs no calls, because their handlers may use that service.
    #[inline]
    pub fn serving(&self) -> Serving<'_, S> {
        let server = (STATES_HELD.get() == 0).then_some(self);
        Serving(server.inspect(|server| _ = server.channel.serving_callers.fetch_add(1, SeqCst)))
    }

    /// The body of the service's own thread.
    pub fn serve_until_closed(&self) {
        let channel = &*self.channel;
        // A caller's thread that wakes this one and then serves takes the calls over, and leaves none behind.
        let must_serve = || channel.has_work(0) && channel.serving_callers.load(SeqCst) == 0;
        while !channel.is_closed.load(SeqCst) {
            if must_serve() {
                channel.thread_is_alert.store(true, SeqCst);
                self.run_next(&mut self.lock().runner, 0);
                if !must_serve() {
                    channel.hand_over();
                    thread::park_timeout(ALERT_TIME);
                }
            } else if !channel.thread_is_alert.swap(false, SeqCst) {
                thread::park();
            }
        }
    }

    /// Runs the next batch of at least this depth. Returns what [`run_batch`](Self::run_batch) does.
    fn run_next(&self, runner: &mut Runner<S>, min_depth: usize) -> bool {
        let batch = self.channel.take_to_run(min_depth, mem::take(&mut runner.spare));
        batch.is_some_and(|batch| self.run_batch(runner, batch))
    }

    /// Returns whether the batch looks like one of a series of round trips from another rank's program.
    fn run_batch(&self, runner: &mut Runner<S>, batch: Batch) -> bool {
        let (mut replies, mut records, mut has_failed) =
            (mem::take(&mut runner.replies), &batch.records[..], false);
        let full = self.batch_bytes;
        while let Some((wants_reply, body)) = wire::read_record(&mut records) {
            let (arguments, slot) =
                wants_reply.then(|| wire::split_slot(body)).flatten().unwrap_or((body, NO_SLOT));
            // The state stays as a handler's panic has left it, as it would after an error.
            let outcome = catch_unwind(AssertUnwindSafe(|| match slot {
                NO_SLOT => {
                    self.dispatch.run(Running { server: self, runner, batch: &batch }, arguments, None)?;
                    self.dispatch.run_short(Running { server: self, runner, batch: &batch }, &mut records)
                }
                _ => wire::write_record(&mut replies, false, |to| {
                    self.dispatch.run(
                        Running { server: self, runner, batch: &batch },
                        arguments,
                        Some(to),
                    )?;
                    to.extend(slot.to_le_bytes());
                    Ok(())
                }),
            }));
            let panicked = |panic: Box<_>| Err(Error::other(format!("it panicked: {}", panic_text(&*panic))));
            if let Err(error) = outcome.unwrap_or_else(panicked)
                && (slot != NO_SLOT || !mem::replace(&mut has_failed, true))
            {
                wire::write_error(&mut replies, slot, &error);
            }
            if replies.len() >= full && !records.is_empty() {
                self.channel.reply(&batch, &mut replies, false);
            }
        }
        // The handlers' own calls are queued before the acknowledgement goes, so that a barrier counts them.
        self.queue_outbox(runner, &batch);
        let is_round_trip = !replies.is_empty() && batch.records.len() <= SHORT && batch.lane == 0;
        self.channel.reply(&batch, &mut replies, true);
        replies.shrink_to(2 * full);
        (runner.replies, runner.spare) = (replies, batch.records);
        if runner.spare.capacity() > 4 * full {
            runner.spare = Vec::new();
        }
        is_round_trip && batch.from != self.channel.rank
    }

    #[inline]
    fn queue_outbox(&self, runner: &mut Runner<S>, batch: &Batch) {
        if !runner.outbox.is_empty() {
            // The channel keeps the failure for the next barrier.
            let _ = runner
                .outbox
                .drain(&mut |rank, records| self.channel.queue_onward(rank, onward_lane(batch), records));
        }
    }
}

fn onward_lane(batch: &Batch) -> usize {
    (batch.lane + 1).min(LANES - 1)
}

/// What a handler has while it runs.
pub(crate) struct Running<'a, S> {
    server: &'a Server<S>,
    runner: &'a mut Runner<S>,
    batch: &'a Batch,
}

impl<S> Running<'_, S> {
    #[inline]
    pub fn state(&mut self) -> &mut S {
        &mut self.runner.state
    }

    pub fn caller(&self) -> usize {
        self.batch.from
    }

    pub fn rank(&self) -> usize {
        self.server.channel.rank
    }

    pub fn size(&self) -> usize {
        self.server.channel.members.len()
    }

    #[inline]
    pub fn send(&mut self, rank: usize, arguments: &impl Serialize) -> Result<()> {
        if self.runner.outbox.try_add(rank, arguments) {
            return Ok(());
        }
        self.send_any(rank, &|to| encode(to, arguments))
    }

    #[inline(never)]
    fn send_any(&mut self, rank: usize, write: wire::Body<'_>) -> Result<()> {
        let (channel, lane) = (&*self.server.channel, onward_lane(self.batch));
        channel.members.world_rank(rank)?;
        self.runner.outbox.add(rank, write, &mut |rank, records| channel.queue_onward(rank, lane, records))
    }

    /// While it waits, this rank runs only calls that are deeper than the handler's own. So the stack grows no deeper
    /// than the longest chain of waiting handlers, and the deepest call of the whole job can always be run.
    #[track_caller]
    pub fn call(&mut self, rank: usize, write: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<Reply> {
        let (server, channel, depth) = (self.server, &*self.server.channel, self.batch.depth + 1);
        let peer = channel.members.world_rank(rank)?;
        if depth > MAX_DEPTH {
            bail!(
                Limit,
                "{MAX_DEPTH} handlers wait in a chain, each for the next. Use `send` for longer chains"
            );
        }
        let mut record = Vec::new();
        write_call(&mut record, write)?;
        // The handlers that run meanwhile share the outbox, and may be in another lane.
        server.queue_outbox(self.runner, self.batch);
        let slot = channel.send_nested(rank, onward_lane(self.batch), depth, record)?;
        let ready = &mut channel.watch(|state| state.slots.take(slot));
        let has_work = || channel.has_work(depth) || channel.is_closed.load(Relaxed);
        let waited = wait_and_work(channel, reply_from(peer), ready, has_work, |_| {
            server.run_next(self.runner, depth);
            None
        });
        waited.inspect_err(|_| channel.state.lock().slots.abandon(slot))?
    }
}

/// Appends a call that wants a reply, with room for its slot.
#[inline]
pub(super) fn write_call(to: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<()> {
    wire::write_record(to, true, |to| write(to).map(|()| to.extend(NO_SLOT.to_le_bytes())))
}

pub(super) fn reply_from(peer: usize) -> Wait<'static> {
    Wait::new("the reply to a remote call", Awaited::Service(peer))
}
