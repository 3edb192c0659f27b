//! The one way to wait: poll, then yield, then sleep, and fail if the wait cannot end.

use std::fmt;
use std::panic::Location;
use std::time::{Duration, Instant};

use super::activity::Beating;
use super::{poll, poll_repeatedly};
use crate::endpoint::control::WakeRequests;
use crate::endpoint::deadlock::Detector;
use crate::endpoint::{Awaited, Members, Worker};
use crate::transport::shm::WaiterFutex;
use crate::{Error, ErrorKind, Result, Transport};

/// Reading the clock costs more than a poll of a ring.
const POLLS_BETWEEN_CHECKS: u32 = 64;
/// A poll of a socket is a system call, so that many would delay the waking of a peer's helper by several round trips.
const SOCKET_POLLS_BETWEEN_CHECKS: u32 = 16;
pub(super) const SPIN: Duration = Duration::from_micros(50);
const YIELD: Duration = Duration::from_millis(2);
/// A plain put wakes nobody, so every sleep has a time limit, which grows with the wait.
pub(super) const SHORTEST_SLEEP: Duration = Duration::from_micros(100);
pub(super) const LONGEST_SLEEP: Duration = Duration::from_millis(20);
/// The longest sleep after traffic, so that a steady stream of messages is recognised as dense.
const SLEEP_IN_TRAFFIC: Duration = Duration::from_micros(500);
/// How long a wait goes on after the loss of a team member that it does not wait for directly.
const GRACE: Duration = Duration::from_millis(500);
/// A wait that lasts this long starts a [`Detector`].
const LONG: Duration = Duration::from_millis(500);

/// What a caller waits for.
#[derive(Clone, Copy)]
pub(crate) struct Wait<'a> {
    /// Completes the words "waiting for".
    pub what: &'a str,
    pub awaited: Awaited<'a>,
    /// The futex that the awaited rank notifies, if not this rank's own.
    pub waiters: Option<&'a WaiterFutex>,
    /// The window or team on which the awaited call must be made.
    pub context: Option<u64>,
    /// Whether a message ends the wait. A message from any rank may come from this rank itself.
    pub is_for_message: bool,
    /// Whether RDMA adapters alone end the wait, so that waking the peer would not help.
    pub is_for_adapter: bool,
    /// Called now and then during a long wait, for details to add to its warning or error. It must not wait.
    pub detail: Option<&'a dyn Fn() -> Option<String>>,
}

impl<'a> Wait<'a> {
    #[inline]
    pub fn new(what: &'a str, awaited: Awaited<'a>) -> Self {
        Self {
            what,
            awaited,
            waiters: None,
            context: None,
            is_for_message: false,
            is_for_adapter: false,
            detail: None,
        }
    }

    /// A wait for a message from `source`, or else from any of the members, this rank included.
    #[inline]
    pub fn for_message(source: Option<usize>, members: &'a Members) -> Self {
        Self {
            is_for_message: true,
            ..Self::new("a message", source.map_or(Awaited::Anyone(members), Awaited::Call))
        }
    }

    /// Fails the wait if this window or team is revoked, or if the awaited rank leaves it.
    #[inline]
    pub fn on(self, context: u64) -> Self {
        Self { context: Some(context), ..self }
    }

    #[inline]
    pub fn for_adapter(self) -> Self {
        Self { is_for_adapter: true, ..self }
    }

    /// The peer whose helper thread could end the wait.
    #[inline]
    fn server(&self) -> Option<usize> {
        match self.awaited {
            Awaited::Service(peer) if !self.is_for_adapter => Some(peer),
            _ => None,
        }
    }

    fn sleep_after(&self, waited: Duration, is_in_traffic: bool) -> Duration {
        let usual = (waited / 8).clamp(SHORTEST_SLEEP, LONGEST_SLEEP);
        match self.awaited {
            _ if is_in_traffic => usual.min(SLEEP_IN_TRAFFIC),
            // The peer in a collective always wakes us, and needless wake-ups are most of a long wait's cost.
            Awaited::Collective { .. } if waited > YIELD => 2 * usual,
            _ => usual,
        }
    }
}

impl fmt::Display for Wait<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.awaited {
            Awaited::Service(peer) | Awaited::Call(peer) | Awaited::Collective { peer, .. } => {
                write!(f, "{} from rank {peer}", self.what)
            }
            Awaited::Anyone(_) => write!(f, "{} from any rank", self.what),
            Awaited::Unknown => f.write_str(self.what),
        }
    }
}

/// One step of a wait whose loop is the application's: polls, and says whether `done` is true.
pub(in crate::endpoint) fn test(
    worker: &Worker,
    wait: Wait<'_>,
    mut done: impl FnMut() -> bool,
) -> Result<bool> {
    if done() {
        return Ok(true);
    }
    let failure = failure_of(worker, wait);
    let moved = poll(worker);
    let is_done = done();
    match wait.server() {
        Some(_) if moved || is_done => WakeRequests::end_idle_tests(),
        Some(peer) => worker.commands.wake_requests.note_idle_test(peer, worker.crowded),
        None => {}
    }
    if is_done {
        return Ok(true);
    }
    if worker.crowded && !moved {
        std::thread::yield_now();
    }
    failure.map_or(Ok(false), Err)
}

/// The error of a wait that has no loop of ours, if it cannot end.
#[inline]
pub(in crate::endpoint) fn failure_of(worker: &Worker, wait: Wait<'_>) -> Option<Error> {
    let cause = cause_of_failure(worker, wait, worker.peer_status.is_unchanged_for(GRACE))?;
    Some(failed(worker, wait, &cause))
}

/// Makes progress until `done` is true.
#[track_caller]
pub(in crate::endpoint) fn block(
    worker: &Worker,
    wait: Wait<'_>,
    done: &mut dyn FnMut() -> bool,
) -> Result<()> {
    let traced = worker.observer.trace().map(|trace| (trace, Instant::now()));
    let outcome = wait_loop(worker, &wait, done);
    if let Some((trace, since)) = traced {
        trace.wait(wait, since, Location::caller());
    }
    outcome
}

#[track_caller]
fn wait_loop(worker: &Worker, &wait: &Wait<'_>, done: &mut dyn FnMut() -> bool) -> Result<()> {
    let (mut started, mut idle_since, mut warned) = (None, None, false);
    let (mut had_traffic, mut has_slept, mut missed_traffic, mut awake_for) = (false, false, false, YIELD);
    let (mut detector, mut detail, at) = (None, None, Location::caller());
    let (mut beating, mut server) = (None, wait.server());
    let route_to_server = server.and_then(|peer| worker.route(peer));
    let polls = match route_to_server.map(|route| route.transport) {
        Some(Transport::Tcp) => SOCKET_POLLS_BETWEEN_CHECKS,
        _ => POLLS_BETWEEN_CHECKS,
    };
    loop {
        for _ in 0..if worker.crowded || has_slept { 1 } else { polls } {
            had_traffic |=
                if wait.is_for_message && !worker.crowded { poll_repeatedly(worker) } else { poll(worker) };
            if done() {
                return Ok(());
            }
        }
        let now = Instant::now();
        let started = *started.get_or_insert(now);
        let waited = now - started;
        server.take_if(|peer| {
            worker.commands.wake_requests.send_if_overdue(*peer, started, now, worker.crowded)
        });
        let failure = cause_of_failure(worker, wait, waited > GRACE);
        if waited > SPIN && is_long(worker, waited) {
            let detector =
                detector.get_or_insert_with(|| Detector::new(worker, format!("{wait}, at {}", place(at))));
            if detector.is_due(waited) {
                detail = wait.detail.and_then(|detail| detail()).or(detail);
                if detector.check(wait, done).map_err(|cause| failed(worker, wait, &cause))? {
                    return Ok(());
                }
            }
        }
        if let Some(cause) = failure.filter(|cause| !may_be_ended_by_own_rank(worker, wait, cause)) {
            // The peer may have done its part just before it died or finished.
            return if done() { Ok(()) } else { Err(failed(worker, wait, &cause)) };
        }
        check_time_limits(worker, wait, detail.as_deref(), waited, &mut warned)?;

        let since = idle_since.get_or_insert(now);
        if std::mem::take(&mut had_traffic) {
            // Staying awake pays only in dense traffic, and not for one message after a silence.
            awake_for = if now - *since < YIELD { YIELD } else { SPIN };
            if has_slept && awake_for == YIELD && !worker.crowded {
                // Neighbours take this rank for one that does not poll until the helper clears its wake-up flag.
                worker.own.alert();
            }
            (*since, has_slept) = (now, false);
        }
        if waited > SPIN && !has_slept && !worker.crowded {
            beating.get_or_insert_with(|| Beating(&worker.activity)).beat();
        }
        let idle = now - *since;
        if (idle < SPIN && !worker.crowded) || (idle < awake_for && worker.activity.try_yield(now)) {
            continue;
        }
        let own_waiters = &worker.own.mailbox().waiters;
        let waiters = wait.waiters.unwrap_or(own_waiters);
        let token = waiters.prepare_sleep();
        // Traffic notifies only this rank's own futex. A caller that sleeps on another checks for traffic afterwards.
        let own_token = (wait.waiters.is_some() && !worker.crowded).then(|| own_waiters.prepare_sleep());
        if done() {
            return Ok(());
        }
        let was_notified = worker.activity.sleep(waiters, token, wait.sleep_after(waited, missed_traffic));
        missed_traffic = own_token.is_some_and(|token| own_waiters.was_notified_since(token));
        (had_traffic, has_slept) = (was_notified || missed_traffic, true);
    }
}

/// Why the wait cannot end: its team is revoked, or it depends on a rank that has died or finished.
#[inline]
fn cause_of_failure(worker: &Worker, wait: Wait<'_>, overdue: bool) -> Option<Error> {
    let context = match wait.awaited {
        Awaited::Collective { context, .. } => Some(context),
        _ => wait.context,
    };
    let revoked = context.and_then(|context| worker.revocations.check(context).err());
    revoked.or_else(|| worker.peer_status.wait_error_in(wait.context, wait.awaited, overdue))
}

/// A program often stops a thread that receives from any rank by a message from its main thread, so such a wait goes
/// on after the other ranks have finished. If that message cannot come either, the detector finds a deadlock.
#[cold]
fn may_be_ended_by_own_rank(worker: &Worker, wait: Wait<'_>, cause: &Error) -> bool {
    wait.is_for_message
        && cause.kind() != ErrorKind::Revoked
        && matches!(wait.awaited, Awaited::Anyone(members) if worker.peer_status.unacknowledged_loss(members, wait.context).is_none())
        && !worker.activity.is_joining_thread()
}

/// With a short timeout or warning time, a wait counts as long sooner, so that its report has the details.
fn is_long(worker: &Worker, waited: Duration) -> bool {
    let reports = [worker.settings.timeout, worker.settings.warn_after];
    waited > LONG || reports.into_iter().flatten().any(|after| 4 * waited > after)
}

#[track_caller]
fn check_time_limits(
    worker: &Worker,
    wait: Wait<'_>,
    detail: Option<&str>,
    waited: Duration,
    warned: &mut bool,
) -> Result<()> {
    let (rank, at) = (worker.rank, Location::caller());
    let description = || {
        let detail = detail.map(|detail| format!(" ({detail})")).unwrap_or_default();
        format!("rank {rank} has waited {waited:.1?} for {wait}{detail}, at {}", place(at))
    };
    if worker.settings.timeout.is_some_and(|limit| waited > limit) {
        let message = format!("{}. Raise FARSIDE_TIMEOUT if the job is only slow", description());
        return Err(match wait.awaited {
            Awaited::Service(peer) | Awaited::Call(peer) | Awaited::Collective { peer, .. } => {
                Error::caused_by(ErrorKind::Timeout, peer, message)
            }
            Awaited::Anyone(_) | Awaited::Unknown => Error::new(ErrorKind::Timeout, message),
        });
    }
    if !*warned && worker.settings.warn_after.is_some_and(|limit| waited > limit) {
        *warned = true;
        crate::warning::warn(&description());
        worker.observer.remark(&description());
    }
    Ok(())
}

#[cold]
fn failed(worker: &Worker, wait: Wait<'_>, cause: &Error) -> Error {
    cause.within(format_args!("rank {} was waiting for {}", worker.rank, wait.what))
}

fn place(at: &Location<'_>) -> String {
    format!("{}:{}", at.file(), at.line())
}
