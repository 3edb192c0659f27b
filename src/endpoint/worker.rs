//! The worker: the one object through which the layers above send, poll and wait.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::thread::JoinHandle;
use std::time::Instant;

use rustix::event::{EventfdFlags, eventfd};

use super::control::{Command, Commands, Topic};
use super::deadlock::{Deadlocks, Departure};
use super::endpoints::Endpoints;
use super::observer::{self, Observer};
use super::peer_status::PeerStatus;
use super::progress::futures::{self, Wakers};
use super::progress::{self, Activity, Interception, ProgressTask, Tasks, helper, wait};
use super::receivers::Receivers;
use super::revocations::{Revocations, Tie};
use super::shutdown::{Shutdown, WorkerHandler};
use super::wireup::{self, Wireup};
use super::{Awaited, Data, Handler, Members, ProgressCallback, Protocol, Route, Wait, links};
use crate::bootstrap::Bootstrap;
use crate::memory::Arena;
use crate::observe::{self, Operation, Trace};
use crate::settings::{Settings, Transport};
use crate::transport::Header;
use crate::transport::shm::{self, Neighbour};
use crate::transport::verbs::{Connection, Unconnected, Verbs};
use crate::{Counters, Error, Result};

/// This rank's connection to the job. Ranks are counted in the whole job throughout.
pub(crate) struct Worker {
    pub rank: usize,
    pub size: usize,
    /// How many ranks run on this host.
    pub local_size: usize,
    /// This rank's place among them, which chooses its GPU.
    #[cfg(feature = "cuda")]
    pub local_rank: usize,
    /// Whether the ranks on this host outnumber its cores.
    pub crowded: bool,
    /// Whether operations are counted, traced or checked for races.
    pub is_observed: bool,
    pub settings: Settings,
    pub arena: Arena,
    pub peer_status: PeerStatus,
    pub revocations: Revocations,
    /// This rank as its neighbours see it.
    pub own: Arc<Neighbour>,
    pub verbs: Verbs,
    pub(super) endpoints: Endpoints,
    pub(super) receivers: Receivers,
    pub(super) activity: Activity,
    pub(super) tasks: Tasks,
    pub(super) wakers: Wakers,
    pub(super) wireup: Wireup,
    pub(super) commands: Commands,
    pub(super) deadlocks: Deadlocks,
    pub(super) shutdown: Shutdown,
    pub(super) observer: Observer,
    this: Weak<Self>,
}

impl Worker {
    /// Publishes this rank's address. Nothing is answered before [`start`](Self::start).
    pub fn new(bootstrap: Bootstrap<'_>, settings: Settings) -> Result<Arc<Self>> {
        let arena = Arena::new()?;
        arena.carve(Neighbour::MAILBOX)?;
        let failed = |cause| Error::system("make the runtime's descriptors", cause);
        let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|cause| failed(cause.into()))?;
        let own =
            Arc::new(Neighbour::new(arena.file().try_clone_to_owned().map_err(failed)?, doorbell, None)?);
        shm::lease::take(arena.file(), settings.shortcuts)
            .map_err(|cause| Error::system("lock this rank's shared memory file", cause))?;
        let (rank, size) = (bootstrap.rank(), bootstrap.size());
        let local_rank = bootstrap.local_rank();
        let (local_size, crowded) = (bootstrap.local_size(), bootstrap.oversubscribed());
        observe::log::install(rank, settings.log);
        tracing::info!(rank, size, local_size, crowded, launcher = bootstrap.launcher(), "joined the job");
        let job = bytemuck::pod_read_unaligned(&hmac_sha256::HMAC::mac(b"trace", bootstrap.secret())[..8]);
        let trace = settings.trace.as_ref().map(|path| Trace::open(path.as_ref(), job, rank)).transpose()?;
        let receivers = Receivers::new().map_err(failed)?;
        let wireup = Wireup::new(bootstrap, &settings)?;
        Ok(Arc::new_cyclic(|this: &Weak<Self>| Self {
            verbs: Verbs::new(&settings, local_rank, {
                let this = this.clone();
                move |message| _ = this.upgrade().map(|worker| worker.warn_once(Topic::Registration, message))
            }),
            rank,
            size,
            local_size,
            #[cfg(feature = "cuda")]
            local_rank,
            crowded,
            is_observed: settings.counters || settings.check_races || trace.is_some(),
            endpoints: Endpoints::new(size, settings.queue_depth),
            receivers,
            activity: Activity::new(own.clone()),
            tasks: Tasks::default(),
            wakers: Wakers::default(),
            wireup,
            commands: Commands::new(own.clone()),
            deadlocks: Deadlocks::default(),
            shutdown: Shutdown::new(size),
            observer: Observer::new(trace),
            settings,
            arena,
            peer_status: PeerStatus::default(),
            revocations: Revocations::default(),
            own,
            this: this.clone(),
        }))
    }

    /// Names the handler of a protocol's messages.
    pub fn register(&self, protocol: Protocol, handler: Arc<dyn Handler>) {
        self.receivers.lock().register(protocol, handler);
    }

    /// Lets a test wrap or replace the handlers, which are indexed by the top three bits of a kind.
    #[cfg(test)]
    pub fn edit_handlers<T>(&self, edit: impl FnOnce(&mut [Option<Arc<dyn Handler>>; 8]) -> T) -> T {
        edit(self.receivers.lock().handler_slots())
    }

    /// Starts answering peers. Every handler must have been registered.
    pub fn start(&self) -> Result<()> {
        self.register(Protocol::Shutdown, Arc::new(WorkerHandler(self.this.clone())));
        helper::start(self).map(|helper| self.shutdown.set_helper(helper))
    }

    /// Serves the other ranks until all have finished or died, and then leaves.
    #[track_caller]
    pub fn finish(&self) -> Result<()> {
        self.shutdown.finish(self)
    }

    /// Tells the launcher and the other ranks why this one fails, and leaves without waiting for them.
    pub fn fail(&self, why: &str) {
        self.shutdown.fail(self, why);
    }

    /// Takes this rank out of the job, from any thread. `why` completes the words "rank N".
    pub fn leave_job(&self, why: String) {
        self.commands.push(Command::LeaveJob { why });
    }

    /// The identity of this rank's host.
    pub fn host(&self) -> &str {
        self.wireup.host()
    }

    /// Has rank 0 print a warning, unless some rank has already had one on this topic.
    pub(super) fn warn_once(&self, topic: Topic, message: String) {
        let text = format!("rank {} on {}: {message}", self.rank, self.wireup.name());
        self.commands.push(Command::Warn { topic, text });
    }

    /// Runs `work` on a thread that takes none of the application's signals. If it panics, the rank leaves the job,
    /// since somebody would otherwise wait for that work for ever.
    pub(super) fn spawn(
        &self,
        name: &'static str,
        work: impl FnOnce(&Self) + Send + 'static,
    ) -> Result<JoinHandle<()>> {
        let this = self.this.upgrade();
        crate::threads::spawn_thread(name, move || {
            let Some(worker) = this else { return };
            if let Err(payload) = catch_unwind(AssertUnwindSafe(|| work(&worker))) {
                // Dropping the payload could panic again.
                std::mem::forget(payload);
                links::end_peer_access(&worker);
                worker.leave_job(format!("has left the job, because its thread {name} panicked"));
            }
        })
    }
}

/// Sending.
impl Worker {
    /// Sends a message without waiting, and returns a ticket for [`has_sent`](Self::has_sent). It may be held
    /// back for coalescing until somebody polls. Callers other than handlers [`make_room`](Self::make_room) first.
    #[inline]
    pub fn send(&self, peer: usize, header: Header, data: Data<'_>) -> Result<u64> {
        self.transmit(peer, header, data, false)
    }

    /// Like [`send`](Self::send), for a message that the peer may be waiting for.
    #[inline]
    pub fn send_now(&self, peer: usize, header: Header, data: Data<'_>) -> Result<u64> {
        self.transmit(peer, header, data, true)
    }

    /// Sends from a handler. If the peer is lost, nobody waits for the message.
    #[inline]
    pub fn reply(&self, peer: usize, header: Header, data: Data<'_>) {
        let _ = self.send(peer, header, data);
    }

    fn transmit(&self, peer: usize, header: Header, data: Data<'_>, urgent: bool) -> Result<u64> {
        if self.is_observed {
            observer::before_send(self, peer, header.kind);
        }
        let (ticket, had_link) = self.endpoints.send(peer, header, data, urgent, &self.activity)?;
        if !had_link {
            wireup::connect(self, peer);
        }
        Ok(ticket)
    }

    /// Waits until the peer's queue is within its bounds.
    #[inline]
    #[track_caller]
    pub fn make_room(&self, peer: usize) -> Result<()> {
        if self.endpoints.get(peer).is_full() { self.wait_for_room(peer) } else { Ok(()) }
    }

    #[cold]
    #[track_caller]
    fn wait_for_room(&self, peer: usize) -> Result<()> {
        let endpoint = self.endpoints.get(peer);
        self.wait_until(Wait::new("room in the send queue", Awaited::Service(peer)), || !endpoint.is_full())
    }

    /// Whether the message with this ticket, and so every earlier one, no longer reads its data.
    #[inline]
    pub fn has_sent(&self, peer: usize, ticket: u64) -> bool {
        self.endpoints.get(peer).has_sent(ticket)
    }

    /// Copies all data that is lent to the peer's queue, so that its owners can reuse it. The messages still go.
    pub fn end_loans(&self, peer: usize) {
        if let Err(why) = self.endpoints.end_loans(peer) {
            self.commands.push(Command::Lost { peer, why: why.into() });
        }
    }

    /// How the peer is reached, if its link is up.
    #[inline]
    pub fn route(&self, peer: usize) -> Option<&Route> {
        self.endpoints.get(peer).route()
    }

    /// The queue pair to the peer, if its link is up and RDMA may be used on it.
    #[inline]
    pub fn rdma(&self, peer: usize) -> Option<&Arc<Connection>> {
        self.route(peer)?.connection.as_ref().filter(|_| self.settings.shortcuts)
    }

    /// Makes a queue pair on this rank's port number `port`, or says why it cannot.
    pub fn queue_pair_on(&self, port: usize) -> Result<Unconnected, String> {
        if port == 0 {
            return self.verbs.queue_pair();
        }
        let half = self.verbs.queue_pair_on(port, self.local_size);
        // The helper thread must watch that port too.
        self.own.wake_helper();
        half
    }

    /// Whether a lost peer may still have this rank's GPU memory open. Leaving the job does not close that, so only
    /// the end of its process is proof, which takes leave to attach to it.
    pub fn may_hold_gpu_memory(&self, peer: usize) -> bool {
        let neighbour = self.route(peer).and_then(|route| route.neighbour.as_ref());
        neighbour.is_some_and(|neighbour| !neighbour.process.is_some_and(|process| process.has_ended()))
    }

    /// Starts connecting to the peer, unless that has been done. [`route`](Self::route) tells when the link is up.
    pub fn connect(&self, peer: usize) {
        wireup::connect(self, peer);
    }

    /// The peer's shared memory, if we may use it. Finding out may take a connection.
    #[inline]
    #[track_caller]
    pub fn neighbour(&self, peer: usize) -> Result<Option<&Neighbour>> {
        if let Some(route) = self.route(peer) {
            return Ok(route.neighbour.as_deref());
        }
        if peer == self.rank {
            return Ok(Some(&self.own));
        }
        if !self.settings.allows(Transport::Shm) {
            return Ok(None);
        }
        wireup::connect(self, peer);
        let route = self.wait(Wait::new("a connection", Awaited::Service(peer)), || self.route(peer))?;
        Ok(route.neighbour.as_deref())
    }
}

/// Progress.
impl Worker {
    /// Moves what can be moved without waiting, and returns whether there was anything.
    #[inline]
    pub fn poll(&self) -> bool {
        progress::poll(self)
    }

    /// Sends what has been held back for coalescing.
    #[inline]
    pub fn push(&self) {
        progress::poll_links(self, None);
    }

    /// Makes sure that some thread runs the callback soon, even if no caller polls again.
    #[cold]
    pub fn do_later(&self, callback: Arc<dyn ProgressCallback>) {
        self.endpoints.add_callback(callback, &self.activity);
    }

    /// Has every poll advance the task until it is finished, and the helper if no caller polls.
    pub fn add_task(&self, task: Arc<dyn ProgressTask>) {
        self.tasks.add(task, &self.activity);
    }

    /// The error that [`test`](Self::test) would give now, unless the wait turned out to be over.
    #[inline]
    pub fn failure_of(&self, wait: Wait<'_>) -> Option<Error> {
        wait::failure_of(self, wait)
    }

    /// Keeps the handlers from running, unless something other than the rings needs attention.
    #[inline]
    pub fn intercept(&self) -> Option<Interception<'_>> {
        Interception::begin(self)
    }

    /// Makes progress until `ready` gives a value.
    #[inline]
    #[track_caller]
    pub fn wait<T>(&self, wait: Wait<'_>, mut ready: impl FnMut() -> Option<T>) -> Result<T> {
        let mut value = ready();
        loop {
            match value {
                Some(value) => return Ok(value),
                None => wait::block(self, wait, &mut || {
                    value = ready();
                    value.is_some()
                })?,
            }
        }
    }

    /// Makes progress until `done` is true.
    #[inline]
    #[track_caller]
    pub fn wait_until(&self, wait: Wait<'_>, mut done: impl FnMut() -> bool) -> Result<()> {
        if done() { Ok(()) } else { wait::block(self, wait, &mut done) }
    }

    /// One step of a wait whose loop is the application's: polls, and says whether `done` is true.
    #[inline]
    pub fn test(&self, wait: Wait<'_>, done: impl FnMut() -> bool) -> Result<bool> {
        wait::test(self, wait, done)
    }

    /// One step of a wait whose loop is an executor's. `test` makes progress, and `since` is when the future was first
    /// pending. The waker is woken once `test` may have something new to say.
    #[inline]
    pub fn poll_future<T>(
        &self,
        since: &mut Option<Instant>,
        waker: &Waker,
        test: impl FnMut() -> Option<Result<T>>,
    ) -> Poll<Result<T>> {
        futures::poll(self, since, waker, test)
    }

    /// Has the waits of this rank's threads look at their conditions again, after a change that no message made.
    #[inline]
    pub fn wake_callers(&self) {
        self.activity.wake_callers();
    }
}

/// Telling the ranks that wait for this one on a window or team that no call will come.
impl Worker {
    /// Notes that this rank has dropped a window or team.
    pub fn drop_context(&self, context: u64, members: Arc<Members>) {
        self.deadlocks.note_departure(self, context, Departure::Dropped(members));
    }

    /// Notes that this rank will make no more calls on a window, and why.
    pub fn leave_context(&self, context: u64, cause: &Error) {
        self.deadlocks.note_departure(self, context, Departure::Failed(cause.clone()));
    }

    /// Takes [`leave_context`](Self::leave_context) back.
    pub fn reenter_context(&self, context: u64) {
        self.deadlocks.forget_departure(context);
    }

    /// Tells the other members of a collective context that they would wait in vain, because of `rank`.
    pub fn report_deserted(&self, context: u64, rank: usize) {
        self.commands.push(Command::Deserted { context, rank });
    }
}

/// Recovery.
impl Worker {
    /// Revokes a team here at once, and on the other ranks soon. Its id may have `REVOKE_ALONE` added.
    pub fn revoke(&self, team: u64) {
        links::note_revoked(self, team, self.rank);
        self.commands.push(Command::Revoke { team });
    }

    /// Says how a context belongs to the team that it is [attached](Revocations::attach) to, which may be revoked already.
    pub fn set_tie(&self, context: u64, tie: Tie) {
        self.revocations.set_tie(context, tie);
        if self.revocations.check(context).is_err() {
            links::report_revocations(self);
        }
    }

    /// Tells the launcher that this rank goes on without `lost`. If that is not our launcher, the rank that `speaks` for
    /// the survivors tells the user.
    pub fn report_shrunk_past(&self, lost: usize, speaks: bool) {
        if !self.wireup.directory.report_shrunk_past(lost) && speaks {
            let cause = self.peer_status.check(lost).err().map(|cause| format!(": {cause}"));
            crate::warning::warn(&format!(
                "the job goes on without rank {lost}{}",
                cause.unwrap_or_default()
            ));
        }
    }

    /// Tells the launcher that the ranks have agreed that all their work is done.
    pub fn report_work_is_done(&self) {
        self.wireup.directory.report_work_is_done();
    }
}

/// Counters.
impl Worker {
    /// Counts an operation on a peer's window. Call it only if operations are observed.
    pub fn count(&self, peer: usize, operation: Operation) {
        observer::record(self, peer, operation);
    }

    /// Call it at most once, before the worker starts.
    pub fn observe_sends(&self, observer: Weak<dyn super::SendObserver>) {
        self.observer.sends.get_or_init(|| observer);
    }

    pub fn counters(&self, transport: Transport) -> Counters {
        observer::counters(self, transport)
    }
}
