//! Tag messages on raw memory.

use std::fmt;

use farside_windows::Layout;
use farside_windows::wording::Count;

use super::messages::ElementHash;
use super::{Status, Team};
use crate::endpoint::{Awaited, Wait};
use crate::error::bail;
use crate::memory::Span;
use crate::rma::{self, Buffer};
use crate::tag::{self, Address, CompletionHints, Envelope, Filter, SendId};
use crate::{Error, ErrorKind, Result};

/// A send or receive in progress. Dropping it gives the transfer up if that is not complete, and ends the loan of
/// its buffer either way.
pub struct Request {
    /// `None` for a send that was complete at once. It borrows from `team`, and so is declared and dropped first.
    inner: Option<tag::Request<'static>>,
    capacity: usize,
    /// The receiver of a synchronous send, while races are checked.
    watched_peer: Option<u32>,
    id: Option<SendId>,
    pub(super) team: Team,
}

impl Request {
    #[inline(always)]
    pub(super) fn new(team: &Team, inner: Option<tag::Request<'_>>, capacity: usize) -> Self {
        // SAFETY: it borrows the runtime, which the team keeps at its address for longer.
        let inner =
            unsafe { std::mem::transmute::<Option<tag::Request<'_>>, Option<tag::Request<'static>>>(inner) };
        Self { inner, capacity, watched_peer: None, id: None, team: team.clone() }
    }

    #[inline]
    pub(super) fn of_send(
        team: &Team,
        inner: Option<tag::Request<'_>>,
        (to, id): (Address, Option<SendId>),
        synchronous: bool,
    ) -> Self {
        let is_watched = synchronous && team.context().runtime.races.is_some();
        Self { watched_peer: is_watched.then_some(to.peer as u32), id, ..Self::new(team, inner, 0) }
    }

    /// Gives back what says that the request is complete.
    #[inline]
    fn completed<T>(&self, outcome: T) -> T {
        if let (Some(peer), Some(races)) = (self.watched_peer, &self.team.context().runtime.races) {
            races.after_synchronous_send(peer as usize);
        }
        outcome
    }

    /// Waits until the buffer can be used again. A send's status means nothing.
    #[track_caller]
    pub fn wait(&self) -> Result<Status> {
        let Some(inner) = &self.inner else { return Ok(Status::default()) };
        conclude(&self.team, self.completed(wait(&self.team, inner)?), self.capacity)
    }

    /// Waits until the other side has made its call, or else until `stop` is true, and returns whether it has.
    #[track_caller]
    pub fn wait_for_match(&self, mut stop: impl FnMut() -> bool) -> Result<bool> {
        let (Some(inner), context) = (&self.inner, self.team.context()) else { return Ok(true) };
        let wait = inner.awaits(&context.members).on(context.id);
        self.team.worker().wait_until(wait, || inner.is_matched() || stop()).map(|()| inner.is_matched())
    }

    /// Makes some progress, and gives the status if the request is complete.
    pub fn test(&self) -> Result<Option<Status>> {
        let Some(inner) = &self.inner else { return Ok(Some(Status::default())) };
        let (context, was_matched) = (self.team.context(), inner.is_matched());
        // Once matched, the request depends on that sender alone, so another rank's loss must not end it.
        let has_advanced = || inner.is_complete() || inner.is_matched() != was_matched;
        self.team.worker().test(inner.awaits(&context.members).on(context.id), has_advanced)?;
        inner
            .outcome()
            .map(|outcome| conclude(&self.team, self.completed(outcome?), self.capacity))
            .transpose()
    }

    /// Has the message copied on from `packed`, which is this receive's buffer, to the front of `to`. That happens as
    /// soon as it is all there, with no further call on the request. Only the first such call counts.
    ///
    /// # Safety
    /// `to` must stay writable until the request is complete or dropped, and not overlap the receive's buffer.
    #[doc(hidden)]
    pub unsafe fn unpack_on_arrival(&self, packed: *const u8, to: Buffer<'_>) -> Result<()> {
        let Some(inner) = &self.inner else { return Ok(()) };
        let (layout, most) = (to.layout.clone(), self.capacity.min(to.layout.len()));
        let addresses = [packed.expose_provenance(), to.base.expose_provenance()];
        inner.on_arrival(Box::new(move |len| {
            let ([from, to], len) = (addresses.map(std::ptr::with_exposed_provenance_mut), len.min(most));
            let front = layout.prefix(len)?;
            // SAFETY: both buffers are lent until the request is complete, and hold `len` bytes.
            unsafe { rma::gpu::copy(Buffer::new(from, &Layout::contiguous(len)), Buffer::new(to, &front)) }
        }))
    }

    /// Has `waker` woken when this receive's message is all there, with no further call on the request. Any thread may do
    /// that, so the waker must not wait or call Farside. It takes the place of
    /// [`unpack_on_arrival`](Self::unpack_on_arrival): only the first call of either counts.
    #[doc(hidden)]
    pub fn wake_on_arrival(&self, waker: std::task::Waker) -> Result<()> {
        let Some(inner) = &self.inner else { return Ok(()) };
        inner.on_arrival(Box::new(move |_| {
            waker.wake_by_ref();
            Ok(())
        }))
    }

    /// Has `label` added to `hints` when the transfer ends. A later call changes the label, but not the set.
    #[doc(hidden)]
    pub fn watch(&self, hints: &'static CompletionHints, label: usize) {
        self.inner.iter().for_each(|inner| inner.watch(hints, label));
    }

    /// What arrived, or `None` until it has. Unlike [`test`](Self::test), it also describes a truncated message.
    #[inline(always)]
    pub fn status(&self) -> Option<Status> {
        let Some(inner) = &self.inner else { return Some(Status::default()) };
        Some(status(&self.team, self.completed(inner.envelope()?)))
    }

    pub(super) fn is_complete(&self) -> bool {
        self.inner.as_ref().is_none_or(tag::Request::is_complete)
    }

    /// Withdraws a receive that no message has matched, and returns whether it was one. If so, drop the request.
    pub fn cancel(&self) -> bool {
        self.inner.as_ref().is_some_and(tag::Request::cancel)
    }

    /// Withdraws a send that no receive has matched, even if it is complete, and returns whether it was one. It waits
    /// for the receiver's runtime to answer, but for no call of the receiver's program. If it was, drop the request.
    /// Call it before 33 million further sends to that rank, or it may withdraw one of those.
    #[track_caller]
    pub fn cancel_send(&self) -> Result<bool> {
        match (&self.inner, self.id) {
            (Some(inner), _) if inner.cancel_send(self.team.context().id)? => Ok(true),
            (_, Some(id)) => cancel_send(&self.team, id),
            (_, None) => Ok(false),
        }
    }

    /// What names a send once its request is gone.
    #[doc(hidden)]
    pub fn send_id(&self) -> Option<SendId> {
        self.id
    }
}

/// Like [`Request::cancel_send`], for a send on any team of the job.
#[doc(hidden)]
#[track_caller]
pub fn cancel_send(team: &Team, send: SendId) -> Result<bool> {
    if send.peer() >= team.worker().size {
        bail!(InvalidArgument, "{send:?} is not that of a send of this job");
    }
    team.context().runtime.tags.cancel_numbered(send)
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("status", &self.status()).finish_non_exhaustive()
    }
}

/// Makes progress, sleeping when there is none, until `ready` gives a value: a wait for any of several requests.
/// `ready` should test them, which is also how it learns that one has failed.
#[track_caller]
pub fn wait_with<T>(team: &Team, ready: impl FnMut() -> Option<T>) -> Result<T> {
    team.worker().wait(Wait::new("one of several requests", Awaited::Unknown), ready)
}

/// Starts sending `len` bytes. A `synchronous` send is complete only once a receive has matched it.
///
/// # Safety
/// The bytes must stay readable until the request is complete or dropped.
#[inline]
#[track_caller]
pub unsafe fn start_send(
    team: &Team,
    rank: usize,
    tag: u32,
    from: *const u8,
    len: usize,
    synchronous: bool,
) -> Result<Request> {
    let (to, id) = numbered_address(team, rank, tag)?;
    // SAFETY: the caller's contract is the same.
    unsafe { start_send_to(team, (to, Some(id)), Span::new(from, len), synchronous) }
}

/// # Safety
/// As for [`start_send`].
#[inline]
#[track_caller]
pub(super) unsafe fn start_send_to(
    team: &Team,
    (to, id): (Address, Option<SendId>),
    data: Span<'_>,
    synchronous: bool,
) -> Result<Request> {
    // SAFETY: the caller's contract is the same.
    let inner = unsafe { team.context().runtime.tags.start_send(to, data, synchronous) }?;
    Ok(Request::of_send(team, inner, (to, id), synchronous))
}

/// Like [`start_send`] for a send that is not synchronous, but one that is complete at once makes no request, and has
/// only its id.
///
/// # Safety
/// As for that.
#[doc(hidden)]
#[inline(always)]
#[track_caller]
pub unsafe fn send_or_start(
    team: &Team,
    rank: usize,
    tag: u32,
    from: *const u8,
    len: usize,
) -> Result<(SendId, Option<Request>)> {
    let (to, id) = numbered_address(team, rank, tag)?;
    // SAFETY: the caller's contract is the same.
    let inner = unsafe { team.context().runtime.tags.start_send(to, Span::new(from, len), false) }?;
    Ok((id, inner.is_some().then(|| Request::of_send(team, inner, (to, Some(id)), false))))
}

/// Sends `len` bytes, and returns once they can be changed.
///
/// # Safety
/// The bytes must be readable.
#[inline]
#[track_caller]
pub unsafe fn send(team: &Team, rank: usize, tag: u32, from: *const u8, len: usize) -> Result<()> {
    // SAFETY: the caller vouches for the bytes.
    send_to(team, address(team, rank, tag, ElementHash::UNKNOWN)?, unsafe { Span::new(from, len) })
}

#[inline(always)]
#[track_caller]
pub(super) fn send_to(team: &Team, to: Address, data: Span<'_>) -> Result<()> {
    // SAFETY: the request is dropped before this returns.
    match unsafe { team.context().runtime.tags.start_send(to, data, false) }? {
        Some(request) => wait(team, &request).map(drop),
        None => Ok(()),
    }
}

/// Starts receiving at most `capacity` bytes. `None` matches any rank, or any tag.
///
/// # Safety
/// The bytes must stay writable until the request is complete or dropped.
#[inline(always)]
pub unsafe fn start_receive(
    team: &Team,
    rank: Option<usize>,
    tag: Option<u32>,
    into: *mut u8,
    capacity: usize,
) -> Result<Request> {
    // SAFETY: the caller's contract is the same.
    let inner =
        unsafe { team.context().runtime.tags.start_receive(filter(team, rank, tag)?, into, capacity) };
    Ok(Request::new(team, Some(inner), capacity))
}

/// Receives at most `capacity` bytes. `None` matches any rank, or any tag.
///
/// # Safety
/// The bytes must be writable.
#[inline]
#[track_caller]
pub unsafe fn receive(
    team: &Team,
    rank: Option<usize>,
    tag: Option<u32>,
    into: *mut u8,
    capacity: usize,
) -> Result<Status> {
    // SAFETY: the caller's contract is the same.
    conclude(team, unsafe { receive_envelope(team, rank, tag, into, capacity) }?, capacity)
}

/// Like [`receive`], but a longer message is no error: its start fills the buffer, and the status has its whole length.
///
/// # Safety
/// The bytes must be writable.
#[inline]
#[track_caller]
pub unsafe fn receive_truncating(
    team: &Team,
    rank: Option<usize>,
    tag: Option<u32>,
    into: *mut u8,
    capacity: usize,
) -> Result<Status> {
    // SAFETY: the caller's contract is the same.
    Ok(status(team, unsafe { receive_envelope(team, rank, tag, into, capacity) }?))
}

#[inline(always)]
#[track_caller]
unsafe fn receive_envelope(
    team: &Team,
    rank: Option<usize>,
    tag: Option<u32>,
    into: *mut u8,
    capacity: usize,
) -> Result<Envelope> {
    let (tags, filter) = (&team.context().runtime.tags, filter(team, rank, tag)?);
    // SAFETY: the caller vouches for the bytes.
    if let Some(envelope) = unsafe { tags.try_receive(filter, into, capacity) } {
        return Ok(envelope);
    }
    let slot = tag::Slot::default();
    // SAFETY: as above, and the request is dropped before this returns.
    wait(team, &unsafe { tags.start_receive_in(&slot, filter, into, capacity) })
}

#[inline(always)]
pub(super) fn address(team: &Team, rank: usize, tag: u32, element: ElementHash) -> Result<Address> {
    team.context().check_not_revoked()?;
    let peer = team.world_rank(rank)?;
    let clock = team.context().runtime.races.as_ref().map_or(0, |races| races.before_send(peer));
    Ok(Address {
        peer,
        context: team.context().id,
        tag: tag.into(),
        identity: u64::from(clock) << 32 | u64::from(element.0),
        may_zero_copy: true,
    })
}

#[inline(always)]
pub(super) fn numbered_address(team: &Team, rank: usize, tag: u32) -> Result<(Address, SendId)> {
    let mut to = address(team, rank, tag, ElementHash::UNKNOWN)?;
    let id = team.context().runtime.tags.number(&mut to);
    Ok((to, id))
}

#[inline(always)]
pub(super) fn filter(team: &Team, rank: Option<usize>, tag: Option<u32>) -> Result<Filter> {
    team.context().check_not_revoked()?;
    team.context().runtime.races.iter().for_each(|races| races.before_receive());
    let source = rank.map(|rank| team.world_rank(rank)).transpose()?;
    Ok(Filter { context: team.context().id, source, tag: tag.map(u64::from) })
}

#[inline]
#[track_caller]
fn wait(team: &Team, request: &tag::Request<'_>) -> Result<Envelope> {
    let (worker, members) = (team.worker(), &team.context().members);
    loop {
        if let Some(outcome) = request.outcome() {
            return outcome;
        }
        // Once a receive is matched, only its sender's runtime matters, which outlasts the sender's program.
        let (was_matched, wait) = (request.is_matched(), request.awaits(members).on(team.context().id));
        worker.wait_until(wait, || if was_matched { request.is_complete() } else { request.is_matched() })?;
    }
}

#[inline]
fn conclude(team: &Team, envelope: Envelope, capacity: usize) -> Result<Status> {
    let Envelope { source, tag, len, .. } = envelope;
    if len > capacity {
        let message = format!(
            "rank {source} sent {} with tag {tag}, but the buffer holds {capacity}, so the rest was dropped. \
             Probe first to learn a message's length",
            Count(len, "byte")
        );
        return Err(Error::caused_by(ErrorKind::Truncated, source, message));
    }
    Ok(status(team, envelope))
}

#[inline(always)]
pub(super) fn status(team: &Team, envelope: Envelope) -> Status {
    if let (clock @ 1.., Some(races)) = ((envelope.identity >> 32) as u32, &team.context().runtime.races) {
        races.after_receive(envelope.source, clock);
    }
    let source = team.context().members.team_rank(envelope.source).unwrap_or_default();
    Status {
        source,
        tag: envelope.tag as u32,
        bytes: envelope.len,
        element: envelope.serial().map_or(ElementHash(envelope.identity as u32), |_| ElementHash::UNKNOWN),
    }
}
