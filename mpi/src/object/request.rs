//! Requests: what each kind waits for.

use std::{
    cell::RefCell,
    sync::{
        Arc,
        atomic::{
            AtomicUsize,
            Ordering::{Acquire, Relaxed},
            fence,
        },
    },
};

use farside::{
    ErrorKind, Team,
    raw::{self, Ticket},
};
use parking_lot::{Mutex, MutexGuard};

use crate::{
    ffi::{
        argument::Out,
        constants::*,
        error::{MpiError, Result},
        handle::{Handle, Object, Vacancy},
        status::Status,
    },
    object::{
        collective::Call,
        completed::{self, COMPLETE},
        compound::Compound,
        datatype::Staged,
        errhandler::ErrorScope,
        generalised::Generalised,
        partitioned::Sender,
        runtime,
        window::Win,
    },
};

/// Starts a persistent request's operation.
pub type StartFn = Box<dyn Fn() -> Result<Work> + Send>;

/// A thread keeps up to this many ended requests, with their slots, for its next ones.
const MAX_SPARE: usize = 256;

thread_local!(static SPARE: RefCell<Vec<Spare>> = const { RefCell::new(Vec::new()) });

/// A request with no work that nothing else refers to, and a handle for it.
struct Spare {
    request: Arc<Request>,
    vacancy: Vacancy,
}

impl Spare {
    #[inline(always)]
    fn take() -> Result<Self> {
        SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten().map_or_else(Self::new, Ok)
    }

    #[cold]
    fn new() -> Result<Self> {
        Ok(Self { request: Arc::new(Request::new((), None, None)), vacancy: Vacancy::new()? })
    }

    #[inline(always)]
    fn keep(self) {
        let _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            if spare.len() < MAX_SPARE {
                spare.push(self);
            }
        });
    }
}

/// Like [`Arc::get_mut`], without the atomic update by which that excludes weak references.
#[inline(always)]
fn sole(request: &mut Arc<Request>) -> Option<&mut Request> {
    let is_sole = Arc::strong_count(request) == 1;
    fence(Acquire);
    // SAFETY: no weak reference to a request is ever made, and the fence follows the release of every other strong one.
    is_sole.then(|| unsafe { &mut *Arc::as_ptr(request).cast_mut() })
}

pub struct Request {
    /// The object whose error handler a failure invokes.
    pub scope: ErrorScope,
    /// `None` for a persistent request that is not active.
    work: Mutex<Option<Work>>,
    /// How many threads want the lock of `work`, to cancel or test it. A thread in a wait then releases the lock.
    lock_waiters: AtomicUsize,
    pub start_fn: Option<Mutex<StartFn>>,
    /// Its index in the last array that it was seen in, which tells whether it is in one twice.
    pub last_index: AtomicUsize,
    pub extension: Option<Box<Extension>>,
}

/// What the calls on one kind of request need beside its work.
pub enum Extension {
    Generalised(Generalised),
    PartitionedSend(Arc<Sender>),
    PartitionedReceive,
}

impl Object for Request {
    const NAME: &str = "request";
    const C_NAME: &str = "MPI_Request";
    const NULL: usize = MPI_REQUEST_NULL;
    const CLASS: i32 = MPI_ERR_REQUEST;

    fn of_reserved_slot<'a>(handle: Handle<Self>) -> Option<&'a Self> {
        completed::request_of(handle)
    }
}

/// How an operation ended. A failed one has a status too.
#[derive(Clone)]
pub struct Outcome {
    pub status: Status,
    pub error: Option<MpiError>,
    /// Every rank that could match this receive has called `MPI_Finalize`. That fails a wait for it, and not
    /// a test: the program may yet cancel it.
    pub has_no_sender: bool,
}

/// An operation in progress. A core request comes before the memory that it borrows, to be dropped first.
pub enum Work {
    Done(Outcome),
    Send {
        request: raw::Request,
        _data: Staged,
    },
    /// `first_source` is the team's number for the communicator's rank 0.
    Receive {
        request: raw::Request,
        room: Staged,
        first_source: usize,
    },
    /// A send that is complete, and may yet be cancelled.
    Sent(raw::SendId),
    OneSided(Handle<Win>, Ticket),
    Compound(Box<dyn Compound>),
    Collective {
        request: raw::CollectiveRequest,
        call: Arc<dyn Call>,
    },
}

impl Outcome {
    #[inline]
    pub fn of(status: Status, result: Result<()>) -> Self {
        Self { status, error: result.err(), has_no_sender: false }
    }

    pub fn is_rank_failure(&self) -> bool {
        !self.has_no_sender && self.error.as_ref().is_some_and(|error| error.class() == MPI_ERR_PROC_ABORTED)
    }
}

impl Work {
    pub fn done(status: Status) -> Self {
        Self::Done(Outcome::of(status, Ok(())))
    }

    /// Starts a collective call that has been [filled](Call::fill).
    #[inline]
    pub fn collective(team: &Team, call: Arc<dyn Call>) -> Self {
        // SAFETY: the work keeps the call at its address for longer than the request, and the program lends its
        // buffers until that is complete. MPI lets the program's operation run on any thread that is in a call.
        Self::Collective { request: unsafe { call.describe().unsynchronised().start(team) }, call }
    }

    /// The status, if the work is a message that has succeeded and left nothing to deliver. This makes no progress.
    #[inline(always)]
    pub fn settled(&self) -> Option<Status> {
        match self {
            Self::Send { request, .. } => request.status().map(|_| Status::EMPTY),
            Self::Sent(_) => Some(Status::EMPTY),
            Self::Receive { request, room, first_source } => {
                let arrived = request.status()?;
                (arrived.bytes <= room.len && room.original().is_none())
                    .then(|| Status::of(arrived, *first_source))
            }
            _ => None,
        }
    }

    pub fn send_id(&self) -> Option<raw::SendId> {
        match self {
            Self::Send { request, .. } => request.send_id(),
            Self::Sent(id) => Some(*id),
            _ => None,
        }
    }

    /// The outcome, which there always is if the caller `waits`.
    pub fn advance(&mut self, waits: bool) -> Option<Outcome> {
        let step =
            |request: &raw::Request| if waits { Some(request.wait()) } else { request.test().transpose() };
        let plain = |result: farside::Result<()>| Outcome::of(Status::EMPTY, result.map_err(MpiError::from));
        let outcome = match self {
            Self::Done(outcome) => return Some(outcome.clone()),
            Self::Sent(_) => return Some(plain(Ok(()))),
            Self::Send { request, .. } => plain(step(request)?.map(drop)),
            Self::Receive { request, room, first_source } => {
                // Asked first, since another thread may match it between the test and the question.
                let is_unmatched = !waits && matches!(request.wait_for_match(|| true), Ok(false));
                let stepped = step(request)?;
                let has_no_sender = is_unmatched
                    && stepped.as_ref().is_err_and(|error| error.kind() == ErrorKind::PeerFailed)
                    && runtime::current().is_ok_and(|runtime| !runtime.world.has_lost_a_rank());
                let (result, mut delivered) = (stepped.map(drop).map_err(MpiError::from), Ok(()));
                if has_no_sender {
                    return Some(Outcome { has_no_sender, ..Outcome::of(Status::EMPTY, result) });
                }
                let status = request.status().map_or(Status::EMPTY, |mut arrived| {
                    arrived.bytes = arrived.bytes.min(room.len);
                    delivered = room.deliver(arrived.bytes);
                    Status::of(arrived, *first_source)
                });
                Outcome::of(status, result.and(delivered))
            }
            Self::Compound(work) => match work.advance(waits)? {
                outcome if outcome.has_no_sender => return Some(outcome),
                outcome => outcome,
            },
            // Freeing a window completes everything on it.
            Self::OneSided(win, ticket) => plain(match win.find() {
                Some(win) if waits => win.raw.wait_for(*ticket),
                Some(win) => win.raw.test_for(*ticket).map(|done| done.then_some(())).transpose()?,
                None => Ok(()),
            }),
            Self::Collective { request, call } => {
                let ended = if waits {
                    request.wait()
                } else {
                    request.test().map(|done| done.then_some(())).transpose()?
                };
                Outcome::of(Status::EMPTY, ended.map_err(MpiError::from).and_then(|()| call.deliver()))
            }
        };
        *self = self
            .send_id()
            .filter(|_| outcome.error.is_none())
            .map_or_else(|| Self::Done(outcome.clone()), Self::Sent);
        Some(outcome)
    }

    /// False if there is no outcome until progress is made, or a failure is looked for.
    pub fn may_be_complete(&self) -> bool {
        match self {
            Self::Send { request, .. } | Self::Receive { request, .. } => request.status().is_some(),
            Self::Collective { request, .. } => request.is_complete(),
            Self::Done(_) | Self::Sent(_) | Self::Compound(_) | Self::OneSided(..) => true,
        }
    }

    /// Has `label` added to `hints` when a message that the work waits for ends.
    pub fn watch(&self, hints: &'static raw::CompletionHints, label: usize) {
        match self {
            Self::Send { request, .. } | Self::Receive { request, .. } => request.watch(hints, label),
            Self::Done(_)
            | Self::Sent(_)
            | Self::Compound(_)
            | Self::OneSided(..)
            | Self::Collective { .. } => {}
        }
    }

    /// Prepares the work to complete with no further call, because its request is being freed.
    pub fn detached(mut self) -> Result<Self> {
        if let Self::Compound(work) = &mut self {
            work.detach()?;
        }
        let Self::Receive { request, room, .. } = self else { return Ok(self) };
        if let Some(items) = room.original() {
            // SAFETY: the program lends its buffer until the message has come, and the room is kept as long.
            unsafe { request.unpack_on_arrival(room.start, items.buffer()) }?;
        }
        // Like a send, it has nothing left to deliver.
        Ok(Self::Send { request, _data: room })
    }

    /// Waits until the outcome depends on no other rank's program, and returns false if `stop` came first.
    pub fn wait_for_match(&mut self, mut stop: impl FnMut() -> bool) -> bool {
        if let Self::Compound(work) = self {
            return work.wait_for_match(&mut stop);
        }
        let (Self::Send { request, .. } | Self::Receive { request, .. }) = self else { return true };
        request.wait_for_match(stop).unwrap_or_else(|error| {
            *self = Self::Done(Outcome::of(Status::EMPTY, Err(error.into())));
            true
        })
    }
}

impl Request {
    pub fn new(scope: impl Into<ErrorScope>, work: Option<Work>, start_fn: Option<StartFn>) -> Self {
        let (work, start_fn) = (Mutex::new(work), start_fn.map(Mutex::new));
        Self {
            scope: scope.into(),
            work,
            lock_waiters: AtomicUsize::new(0),
            start_fn,
            last_index: AtomicUsize::new(0),
            extension: None,
        }
    }

    pub fn with(self, extension: Extension) -> Self {
        Self { extension: Some(Box::new(extension)), ..self }
    }

    #[inline]
    pub fn generalised(&self) -> Option<&Generalised> {
        if let Extension::Generalised(generalised) = self.extension.as_deref()? {
            Some(generalised)
        } else {
            None
        }
    }

    /// The outcome to give the program. That of a generalised request comes from its callback.
    pub fn queried(&self, outcome: Outcome) -> Outcome {
        match self.generalised() {
            Some(generalised) => generalised.query(outcome),
            None => outcome,
        }
    }

    pub fn persistent(scope: impl Into<ErrorScope>, start_fn: StartFn) -> Self {
        Self::new(scope, None, Some(start_fn))
    }

    #[inline]
    pub fn work(&self) -> MutexGuard<'_, Option<Work>> {
        self.work.try_lock().unwrap_or_else(|| {
            self.lock_waiters.fetch_add(1, Relaxed);
            let work = self.work.lock();
            self.lock_waiters.fetch_sub(1, Relaxed);
            work
        })
    }

    pub fn is_active(&self) -> bool {
        self.work().is_some()
    }

    pub fn advance(&self, work: &mut Option<Work>, waits: bool) -> Option<Outcome> {
        let outcome = work.as_mut().unwrap_or(&mut Work::done(Status::EMPTY)).advance(waits)?;
        Some(Outcome { error: outcome.error.map(|error| error.on(self.scope.clone())), ..outcome })
    }

    /// Like [`test`](Self::test), but a receive with no possible sender has an outcome too.
    pub fn check(&self) -> Option<Outcome> {
        self.advance(&mut self.work(), false)
    }

    pub fn test(&self) -> Option<Outcome> {
        self.check().filter(|outcome| !outcome.has_no_sender)
    }

    /// Gives `None` if `stop` is true while another rank's call is still awaited.
    #[inline(always)]
    pub fn wait_unless(&self, stop: impl Fn() -> bool) -> Option<Outcome> {
        let work = self.work();
        match work.as_ref().and_then(
            #[inline(always)]
            |work| work.settled(),
        ) {
            Some(status) => Some(Outcome::of(status, Ok(()))),
            None => self.wait_for_unsettled(work, stop),
        }
    }

    fn wait_for_unsettled(
        &self,
        mut work: MutexGuard<'_, Option<Work>>,
        stop: impl Fn() -> bool,
    ) -> Option<Outcome> {
        let settled = |work: &Option<Work>| Some(Outcome::of(work.as_ref()?.settled()?, Ok(())));
        let pauses = || self.lock_waiters.load(Relaxed) > 0 || stop();
        while work.as_mut().is_some_and(|work| !work.wait_for_match(pauses)) {
            if stop() {
                return None;
            }
            MutexGuard::unlocked_fair(&mut work, std::thread::yield_now);
        }
        settled(&work).or_else(|| self.advance(&mut work, true))
    }
}

impl Out<Handle<Request>> {
    /// Hands the caller a request for `work`, which was started on `scope`.
    pub fn start(self, scope: impl Into<ErrorScope>, work: Work) -> Result<()> {
        self.start_inlined(scope, work)
    }

    /// [`start`](Self::start) for a caller that has just built the work, which is then written once, in place.
    #[inline(always)]
    pub fn start_inlined(self, scope: impl Into<ErrorScope>, work: Work) -> Result<()> {
        let Spare { mut request, vacancy } = Spare::take()?;
        if let Some(request) = sole(&mut request) {
            request.scope = scope.into();
            request.work.get_mut().get_or_insert(work);
        }
        self.give(vacancy.fill(request))
    }

    /// Hands the caller a request that is complete, with an empty status.
    #[inline]
    pub fn complete(self) -> Result<()> {
        self.give(COMPLETE)
    }

    /// Frees the caller's request, and sets its handle to null.
    #[inline]
    pub fn release(self) -> Result<()> {
        if completed::is_one(self.get()) {
            completed::forget(self.get());
        } else if let (mut request, Some(vacancy)) = self.get().vacate()?
            && let Some(Request { work, start_fn: None, extension: None, .. }) = sole(&mut request)
        {
            *work.get_mut() = None;
            Spare { request, vacancy }.keep();
        }
        self.give(Handle::NULL)
    }
}
