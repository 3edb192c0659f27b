//! Collective calls that have been started and not awaited. A team's run one at a time, in the order of their starts.

use std::collections::VecDeque;
use std::fmt;
use std::future::ready;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::task::Waker;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::context::{Blocker, advance};
use super::{CollectiveCall, Context, Identity, Team};
use crate::endpoint::{FutexGuard, FutexMutex, ProgressTask};
use crate::race::{Flow, Meeting};
use crate::transport::Polled;
use crate::{Error, ErrorKind, Result, threads};

type Schedule<'a> = Pin<Box<dyn Future<Output = Result<()>> + 'a>>;

/// A team's unfinished calls. They are numbered from 1.
#[derive(Default)]
pub(super) struct Queue {
    state: FutexMutex<State>,
    /// The numbers of the latest call that was started, and that has ended. Both change under the lock.
    started: AtomicU64,
    ended: AtomicU64,
    /// Whether any call has ever failed.
    has_failed: AtomicBool,
    /// The threads that are waiting for a call.
    waiters: AtomicUsize,
}

#[derive(Default)]
struct State {
    calls: VecDeque<Call>,
    /// By number, until the request is dropped.
    failures: FxHashMap<u64, Error>,
    is_known_to_worker: bool,
}

struct Call {
    schedule: Schedule<'static>,
    /// The request's team keeps it alive, or the one in `detached`.
    context: &'static Context,
    name: &'static str,
    /// Whether the schedule runs code of the program's, which the library's own threads must not.
    calls_program: bool,
    waker: Option<Waker>,
    detached: Option<(Box<dyn Send>, Team)>,
}

// SAFETY: whoever starts a call vouches that its memory and its operation can be used from any thread. The lock guard
// in its schedule is parking_lot's, which any thread may release.
unsafe impl Send for Call {}

/// What the oldest call is waiting for.
#[derive(Clone, Copy, PartialEq)]
struct Head {
    number: u64,
    name: &'static str,
    blocker: Blocker,
}

impl Queue {
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.ended.load(Acquire) < self.started.load(Relaxed)
    }

    /// Waits until every call has ended.
    #[track_caller]
    pub fn drain(&self, context: &Context) {
        self.wait_for(context, self.started.load(Relaxed));
    }

    #[track_caller]
    fn wait_for(&self, context: &Context, number: u64) {
        while self.ended.load(Acquire) < number
            && let Some(head) = self.advance().filter(|head| head.number <= number)
        {
            self.waiters.fetch_add(1, Relaxed);
            let wait = context.wait_for(head.name, head.blocker);
            let waited = context.worker().wait_until(wait, || self.advance() != Some(head));
            self.waiters.fetch_sub(1, Relaxed);
            waited.unwrap_or_else(|error| self.fail(head.number, error));
        }
    }

    fn advance(&self) -> Option<Head> {
        self.advance_locked(self.state.lock(), true)
    }

    /// Takes the calls as far as they go without waiting. Gives `None` if none is left that it may advance.
    fn advance_locked(&self, mut state: FutexGuard<'_, State>, may_call_program: bool) -> Option<Head> {
        let mut leftovers = SmallVec::<[_; 1]>::new();
        let head = loop {
            let number = self.ended.load(Relaxed) + 1;
            let Some(call) = state.calls.front_mut().filter(|call| may_call_program || !call.calls_program)
            else {
                break None;
            };
            let Some(outcome) = call.advance() else {
                break Some(Head { number, name: call.name, blocker: call.context.blocker() });
            };
            let Some(Call { schedule, waker, detached, .. }) = state.calls.pop_front() else { break None };
            drop(schedule);
            if let (Err(error), None) = (outcome, &detached) {
                state.failures.insert(number, error);
                self.has_failed.store(true, Relaxed);
            }
            self.ended.store(number, Release);
            if waker.is_some() || detached.is_some() {
                leftovers.push((waker, detached));
            }
        };
        // Wakers and destructors are the program's code, which may start another call.
        drop(state);
        leftovers.into_iter().for_each(|(waker, _detached)| waker.into_iter().for_each(Waker::wake));
        head
    }

    /// The call with this number, unless it has ended.
    fn find<'s>(&self, state: &'s mut State, number: u64) -> Option<&'s mut Call> {
        state.calls.get_mut(number.checked_sub(self.ended.load(Relaxed) + 1)? as usize)
    }

    /// Gives a call up unless it has ended, which ends the loan of its memory.
    #[cold]
    fn fail(&self, number: u64, error: Error) {
        let mut state = self.state.lock();
        if let Some(call) = self.find(&mut state, number) {
            call.schedule = Box::pin(ready(Err(call.context.abandon(error))));
            call.calls_program = false;
        }
        self.advance_locked(state, !threads::is_ours());
    }
}

impl Call {
    fn advance(&mut self) -> Option<Result<()>> {
        catch_unwind(AssertUnwindSafe(|| advance(self.schedule.as_mut()))).unwrap_or_else(|payload| {
            // Dropping the payload could panic again.
            std::mem::forget(payload);
            let message = format!("the operation of `{}` panicked", self.name);
            Some(Err(self.context.abandon(Error::new(ErrorKind::Poisoned, message))))
        })
    }
}

impl ProgressTask for Queue {
    fn advance(&self) -> Option<Polled> {
        let Some(mut state) = self.state.try_lock() else { return Some(Polled::Stalled) };
        let Some(&Call { context, name, calls_program, .. }) = state.calls.front() else {
            state.is_known_to_worker = false;
            return None;
        };
        let is_our_thread = threads::is_ours();
        if calls_program && is_our_thread {
            let wakers = Vec::from_iter(state.calls.iter().filter_map(|call| call.waker.clone()));
            drop(state);
            wakers.into_iter().for_each(Waker::wake);
            return Some(Polled::Stalled);
        }
        let before = Head { number: self.ended.load(Relaxed) + 1, name, blocker: context.blocker() };
        // The peer may have done its part just before it died or finished, so failures are looked for first.
        let failure = context.worker().failure_of(context.wait_for(name, before.blocker));
        if self.advance_locked(state, !is_our_thread) != Some(before) {
            return Some(Polled::Moved);
        }
        let Some(error) = failure.filter(|_| !self.is_awaited()) else { return Some(Polled::Stalled) };
        self.fail(before.number, error);
        Some(Polled::Moved)
    }

    fn is_awaited(&self) -> bool {
        self.waiters.load(Relaxed) > 0 || !self.is_busy()
    }
}

/// A collective call in progress, from [`Collective::start`](crate::raw::Collective::start).
///
/// Dropping it ends the loan of its buffers. If the call is not complete by then, the team's unfinished and later
/// collective calls fail, on every rank. [`detach`](Self::detach) lets it go on instead.
#[must_use = "dropping it gives the call up"]
pub struct CollectiveRequest {
    team: Team,
    /// Zero once the call is detached.
    number: u64,
    /// Where the race checker finds the order that the call gives.
    meeting: Option<Meeting>,
}

impl CollectiveRequest {
    /// # Safety
    /// All that `schedule` borrows must stay valid, and usable from any thread, until the request is complete or
    /// dropped. If it `calls_program`, that is any thread but the library's own.
    #[inline]
    pub(crate) unsafe fn start(
        team: &Team,
        identity: Identity,
        calls_program: bool,
        schedule: impl AsyncFnOnce(&mut CollectiveCall<'_>) -> Result<()>,
    ) -> Self {
        // SAFETY: the caller's contract is the same.
        unsafe { Self::start_with(team, identity, calls_program, Flow::AllToAll, schedule) }
    }

    /// Like [`start`](Self::start), for a call that may order fewer ranks.
    ///
    /// # Safety
    /// As for that.
    #[inline]
    pub(crate) unsafe fn start_with(
        team: &Team,
        identity: Identity,
        calls_program: bool,
        flow: Flow,
        schedule: impl AsyncFnOnce(&mut CollectiveCall<'_>) -> Result<()>,
    ) -> Self {
        // SAFETY: the request keeps the team until it has taken the schedule out of the queue.
        let context: &'static Context = unsafe { &*std::ptr::from_ref(team.context()) };
        let schedule: Schedule<'_> = Box::pin(async move {
            let mut call = context.enter_started(identity)?;
            let outcome = schedule(&mut call).await;
            call.check_not_concurrent().and(outcome)
        });
        // SAFETY: the caller vouches for the borrows.
        let schedule = unsafe { std::mem::transmute::<Schedule<'_>, Schedule<'static>>(schedule) };
        let call =
            Call { schedule, context, name: identity.name, calls_program, waker: None, detached: None };
        Self::enqueue(team, call, flow)
    }

    fn enqueue(team: &Team, call: Call, flow: Flow) -> Self {
        let Context { runtime, id, members, .. } = team.context();
        let meeting = runtime.races.as_ref().and_then(|races| races.enter_collective(*id, members, flow));
        let queue = team.context().started.get_or_init(Arc::default);
        let mut state = queue.state.lock();
        let number = queue.started.load(Relaxed) + 1;
        state.calls.push_back(call);
        queue.started.store(number, Relaxed);
        let is_new_to_worker = !std::mem::replace(&mut state.is_known_to_worker, true);
        queue.advance_locked(state, !threads::is_ours());
        if is_new_to_worker {
            team.worker().add_task(queue.clone());
        }
        Self { team: team.clone(), number, meeting }
    }

    #[inline]
    fn queue(&self) -> &Queue {
        self.team.context().started.get_or_init(Arc::default)
    }

    /// Whether the call has ended, by success or failure. This makes no progress.
    #[inline]
    pub fn is_complete(&self) -> bool {
        self.queue().ended.load(Acquire) >= self.number
    }

    /// Waits until the call has ended. The buffers can then be used again, after an error too.
    #[track_caller]
    pub fn wait(&self) -> Result<()> {
        self.queue().wait_for(self.team.context(), self.number);
        self.outcome()
    }

    /// Makes some progress, and says whether the call has ended. After an error it has.
    pub fn test(&self) -> Result<bool> {
        let (queue, context) = (self.queue(), self.team.context());
        if !self.is_complete()
            && let Some(head) = queue.advance().filter(|head| head.number <= self.number)
        {
            let wait = context.wait_for(head.name, head.blocker);
            if let Err(error) = context.worker().test(wait, || queue.advance() != Some(head)) {
                queue.fail(head.number, error);
            }
        }
        if self.is_complete() { self.outcome().map(|()| true) } else { Ok(false) }
    }

    /// Has `waker` woken, on any thread, once the call has ended or needs a [`test`](Self::test) to go on. It replaces
    /// an earlier one. A call that has ended already wakes nothing, so test it afterwards.
    #[doc(hidden)]
    pub fn set_waker(&self, waker: &Waker) {
        let (queue, mut waker) = (self.queue(), Some(waker.clone()));
        if let Some(call) = queue.find(&mut queue.state.lock(), self.number) {
            std::mem::swap(&mut call.waker, &mut waker);
        }
    }

    /// Lets the call go on with nobody waiting for it. `buffers` is dropped once it has ended, on any thread.
    /// The rank must not leave the job before then, which any later blocking collective on the team makes sure of.
    pub fn detach(mut self, buffers: Box<dyn Send>) {
        let (number, mut detached) = (self.number, Some((buffers, self.team.clone())));
        if let Some(call) = self.queue().find(&mut self.queue().state.lock(), number) {
            call.detached = detached.take();
        }
        if detached.is_none() {
            self.number = 0;
        }
    }

    #[inline]
    fn outcome(&self) -> Result<()> {
        if let (Some(meeting), Some(races)) = (self.meeting, &self.team.context().runtime.races) {
            races.leave_collective(meeting);
        }
        let queue = self.queue();
        if !queue.has_failed.load(Relaxed) {
            return Ok(());
        }
        queue.state.lock().failures.get(&self.number).cloned().map_or(Ok(()), Err)
    }

    #[cold]
    fn give_up(&self) {
        let (queue, rank) = (self.queue(), self.team.worker().rank);
        let message = format!("rank {rank} dropped the request of a collective call that was not complete");
        queue.fail(self.number, Error::new(ErrorKind::Poisoned, message));
        // Behind earlier calls, its place in the queue outlasts this request.
        let mut state = queue.state.lock();
        if let Some(call) = queue.find(&mut state, self.number) {
            call.detached = Some((Box::new(()), self.team.clone()));
        }
    }
}

impl Drop for CollectiveRequest {
    #[inline]
    fn drop(&mut self) {
        if !self.is_complete() {
            self.give_up();
        }
        if self.queue().has_failed.load(Relaxed) {
            self.queue().state.lock().failures.remove(&self.number);
        }
    }
}

impl fmt::Debug for CollectiveRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CollectiveRequest").field("is_complete", &self.is_complete()).finish_non_exhaustive()
    }
}
