//! Tag messages in safe code.

use std::fmt;
use std::hash::BuildHasher;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use bytemuck::Pod;
use farside_windows::wording::Count;
use rustc_hash::FxBuildHasher;

use super::Team;
use super::raw_messages::{self as raw, Request};
use crate::endpoint::{Awaited, Wait, Worker};
use crate::error::bail;
use crate::memory::Span;
use crate::request::Operation;
use crate::{Result, Started};

/// The envelope of a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The sender's rank in the team.
    pub source: usize,
    /// The tag that it gave.
    pub tag: u32,
    /// The length of the message in bytes. [`count`](Self::count) gives it in elements.
    pub bytes: usize,
    pub(super) element: ElementHash,
}

/// A hash of the name of a message's element type. Statuses are compared without it.
#[derive(Clone, Copy, Debug, Default, Eq)]
pub(super) struct ElementHash(pub u32);

impl ElementHash {
    /// That of a raw message.
    pub const UNKNOWN: Self = Self(0);

    #[inline]
    fn of<T>() -> Self {
        Self(FxBuildHasher.hash_one(std::any::type_name::<T>()) as u32 | 1)
    }
}

impl PartialEq for ElementHash {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Status {
    /// How many whole elements of type `T` the message holds.
    pub fn count<T>(&self) -> usize {
        self.bytes.checked_div(size_of::<T>()).unwrap_or(0)
    }

    /// Fails with [`Mismatch`](crate::ErrorKind::Mismatch) if the message was sent as elements of another type than `T`.
    /// An empty message passes, and so does one from raw or GPU memory.
    ///
    /// With `FARSIDE_CHECK=types`, every receive makes this check. Otherwise it takes the bytes as whatever it is asked for.
    ///
    /// ```
    /// # farside::testing::run(1, |world| {
    /// world.send(0, 0, &[1.5f32])?;
    /// let status = world.receive(0, 0, &mut [0u32])?;
    /// assert!(status.check_type::<u32>().is_err() && status.check_type::<f32>().is_ok());
    /// # Ok(()) });
    /// ```
    pub fn check_type<T>(&self) -> Result<()> {
        if self.bytes > 0 && ![ElementHash::UNKNOWN.0, ElementHash::of::<T>().0].contains(&self.element.0) {
            let (Self { source, tag, .. }, name) = (self, std::any::type_name::<T>());
            bail!(
                Mismatch,
                "rank {source} sent a message with tag {tag} whose elements are not of type {name}"
            );
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn check_received<T>(self, team: &Team) -> Result<Self> {
        if team.worker().settings.check_types {
            self.check_type::<T>()?;
        }
        if !self.bytes.is_multiple_of(size_of::<T>()) {
            let (Self { source, bytes, .. }, name) = (self, std::any::type_name::<T>());
            bail!(
                Mismatch,
                "rank {source} sent {}, which is not a whole number of {name}",
                Count(bytes, "byte")
            );
        }
        Ok(self)
    }
}

/// A send or receive in progress, which owns its buffer. Dropping it before it is complete gives the transfer up.
///
/// It is also a future for what [`wait`](Self::wait) gives. To wait for any or all of several requests, convert it into a
/// [`Started`].
///
/// ```
/// # farside::testing::run(2, |world| {
/// let other = 1 - world.rank();
/// let sending = world.start_send(other, 7, vec![0.5; 3])?;
/// let (received, status) = world.start_receive(other, None, vec![0.0; 10])?.wait()?;
/// sending.wait()?;
/// assert_eq!((received, status.tag), (vec![0.5; 3], 7));
/// # Ok(()) });
/// ```
#[must_use = "dropping it gives the transfer up"]
pub struct Pending<T> {
    /// Declared first, so that it lets go of the buffer before that is freed.
    request: Request,
    buffer: Vec<T>,
    is_receive: bool,
    awaited_since: Option<Instant>,
}

impl<T: Pod> Pending<T> {
    /// Makes some progress, and says whether [`wait`](Self::wait) would return at once.
    pub fn test(&self) -> Result<bool> {
        Ok(self.request.test()?.is_some())
    }

    /// Waits, and gives the buffer back. A receive's is cut to the length of the message. A send's status means
    /// nothing.
    #[track_caller]
    pub fn wait(mut self) -> Result<(Vec<T>, Status)> {
        self.request.wait().and_then(|status| self.take_buffer(status))
    }

    /// Whether the transfer has ended. This makes no progress.
    pub(crate) fn is_complete(&self) -> bool {
        self.request.is_complete()
    }

    /// Call it only once the request is complete.
    fn take_buffer(&mut self, status: Status) -> Result<(Vec<T>, Status)> {
        let status = status.check_received::<T>(&self.request.team)?;
        if self.is_receive {
            self.buffer.truncate(status.count::<T>());
        }
        Ok((std::mem::take(&mut self.buffer), status))
    }
}

// `Pending<T>` is `Unpin` if `T` is, which every plain type is.
impl<T: Pod + Unpin> Future for Pending<T> {
    type Output = Result<(Vec<T>, Status)>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { request, awaited_since, .. } = &mut *self;
        let polled =
            request.team.worker().poll_future(awaited_since, task.waker(), || request.test().transpose());
        polled.map(|status| self.take_buffer(status?))
    }
}

impl<T: Pod + Send> Operation<(Vec<T>, Status)> for Pending<T> {
    fn worker(&self) -> &Arc<Worker> {
        &self.request.team.context().runtime.worker
    }

    fn test(&mut self) -> Option<Result<(Vec<T>, Status)>> {
        Some(self.request.test().transpose()?.and_then(|status| self.take_buffer(status)))
    }

    fn wait(&mut self) -> Result<(Vec<T>, Status)> {
        self.request.wait().and_then(|status| self.take_buffer(status))
    }
}

/// Dropping the request still gives the transfer up.
impl<T: Pod + Send> From<Pending<T>> for Started<'_, (Vec<T>, Status)> {
    fn from(pending: Pending<T>) -> Self {
        Self::new(pending)
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Not the elements, which another thread or an adapter may be writing.
        f.debug_struct("Pending").field("request", &self.request).finish_non_exhaustive()
    }
}

/// Messages from one rank to another are matched in the order in which they were sent.
impl Team {
    /// Sends a message, and returns once `data` can be changed. That may be before or after it is received.
    #[track_caller]
    pub fn send<T: Pod>(&self, rank: usize, tag: u32, data: &[T]) -> Result<()> {
        raw::send_to(self, raw::address(self, rank, tag, ElementHash::of::<T>())?, Span::of(data))
    }

    /// Receives a message into the start of `buffer`. `None` matches any rank, or any tag.
    ///
    /// A longer message fills the buffer, and gives [`Truncated`](crate::ErrorKind::Truncated).
    #[track_caller]
    pub fn receive<T: Pod>(
        &self,
        rank: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
        buffer: &mut [T],
    ) -> Result<Status> {
        // SAFETY: the slice is writable, and any bytes are a `T`.
        unsafe {
            raw::receive(self, rank.into(), tag.into(), buffer.as_mut_ptr().cast(), size_of_val(buffer))
        }?
        .check_received::<T>(self)
    }

    /// Starts a [`send`](Self::send).
    #[track_caller]
    pub fn start_send<T: Pod>(&self, rank: usize, tag: u32, data: Vec<T>) -> Result<Pending<T>> {
        let to = raw::address(self, rank, tag, ElementHash::of::<T>())?;
        // SAFETY: the elements stay where they are until the request is complete or dropped.
        let request = unsafe { raw::start_send_to(self, (to, None), Span::of(&data), false) }?;
        Ok(Pending { request, buffer: data, is_receive: false, awaited_since: None })
    }

    /// Starts a [`receive`](Self::receive).
    pub fn start_receive<T: Pod>(
        &self,
        rank: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
        mut buffer: Vec<T>,
    ) -> Result<Pending<T>> {
        let capacity = size_of_val(&buffer[..]);
        // SAFETY: the elements stay where they are, unread, until the request is complete or dropped.
        let request = unsafe {
            raw::start_receive(self, rank.into(), tag.into(), buffer.as_mut_ptr().cast(), capacity)
        }?;
        Ok(Pending { request, buffer, is_receive: true, awaited_since: None })
    }

    /// Waits for a message that a [`receive`](Self::receive) with these arguments would take, and leaves it there.
    #[track_caller]
    pub fn probe(&self, rank: impl Into<Option<usize>>, tag: impl Into<Option<u32>>) -> Result<Status> {
        let filter = raw::filter(self, rank.into(), tag.into())?;
        let envelope =
            self.worker().wait(self.probing(filter.source), || self.context().runtime.tags.peek(filter))?;
        Ok(raw::status(self, envelope))
    }

    /// Like [`probe`](Self::probe), but gives `None` instead of waiting.
    pub fn try_probe(
        &self,
        rank: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<Option<Status>> {
        let filter = raw::filter(self, rank.into(), tag.into())?;
        // That nothing is there is an answer, even if nothing more can come from a rank that has finished.
        let wait = Wait::new("a message", filter.source.map_or(Awaited::Unknown, Awaited::Service));
        let mut found = None;
        self.worker().test(wait, || {
            found = self.context().runtime.tags.peek(filter);
            found.is_some()
        })?;
        Ok(found.map(|envelope| raw::status(self, envelope)))
    }

    fn probing(&self, source: Option<usize>) -> Wait<'_> {
        Wait::for_message(source, &self.context().members).on(self.context().id)
    }
}
