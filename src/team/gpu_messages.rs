//! Messages on raw buffers in GPU memory: the program's, and those of collectives.

use farside_windows::Layout;

use super::buffers::Bytes;
use super::raw_messages::{Request, filter, numbered_address};
use super::{CollectiveCall, Context, Posts, Team};
use crate::rma::Buffer;
use crate::rma::gpu::is_on_gpu;
use crate::tag::{self, Address, Filter, GpuBuffer};
use crate::{Error, ErrorKind, Result};

/// What a rank with buffers in GPU memory adds to its identity in a round of posts.
const BY_MESSAGES: u64 = u64::from_le_bytes(*b"messages");

/// When a send is complete.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendMode {
    /// Once its buffer may be used again.
    #[default]
    Standard,
    /// Once a receive has matched it as well.
    Synchronous,
}

/// Like [`start_send`](crate::raw::start_send), from the bytes of a layout in one GPU's memory. Any receive matches it.
/// It fails if the buffer is in host memory.
///
/// # Safety
/// The work that writes the bytes must be complete, and they must stay readable until the request is complete or dropped.
#[track_caller]
pub unsafe fn start_send_gpu(
    team: &Team,
    rank: usize,
    tag: u32,
    from: Buffer<'_>,
    mode: SendMode,
) -> Result<Request> {
    let synchronous = mode == SendMode::Synchronous;
    let (to, id) = numbered_address(team, rank, tag)?;
    // SAFETY: the caller's contract is the same.
    let buffer = unsafe { GpuBuffer::new(from.base, from.layout) }?;
    team.worker().make_room(to.peer)?;
    let inner = team.context().runtime.tags.start_gpu_send(to, buffer, synchronous)?;
    Ok(Request::of_send(team, inner, (to, Some(id)), synchronous))
}

/// Like [`start_receive`](crate::raw::start_receive), into the bytes of a layout in one GPU's memory. It matches any send.
/// It fails if the buffer is in host memory.
///
/// # Safety
/// The bytes must stay writable, and no other work may use them, until the request is complete or dropped.
pub unsafe fn start_receive_gpu(
    team: &Team,
    rank: Option<usize>,
    tag: Option<u32>,
    into: Buffer<'_>,
) -> Result<Request> {
    // SAFETY: the caller's contract is the same.
    unsafe { start_filtered(team, filter(team, rank, tag)?, into) }
}

/// # Safety
/// As for [`start_receive_gpu`].
pub(super) unsafe fn start_filtered(team: &Team, filter: Filter, into: Buffer<'_>) -> Result<Request> {
    // SAFETY: the caller's contract is the same.
    let buffer = unsafe { GpuBuffer::new(into.base, into.layout) }?;
    let capacity = buffer.len();
    Ok(Request::new(team, Some(team.context().runtime.tags.start_gpu_receive(filter, buffer)?), capacity))
}

/// The messages of a collective call that has buffers in GPU memory.
impl<'a> CollectiveCall<'a> {
    /// `None` for bytes in host memory. It fails if a local step on the GPU has, so that wrong data goes nowhere.
    fn gpu_buffer(&self, bytes: Bytes) -> Result<Option<GpuBuffer>> {
        self.context.check_not_broken()?;
        // SAFETY: the bytes last for the call, whose schedule drops the request.
        let buffer = || unsafe { GpuBuffer::new(bytes.start(), &Layout::contiguous(bytes.len())) };
        is_on_gpu(bytes.start()).then(buffer).transpose().map_err(|error| self.abandon(error))
    }

    /// Like [`start_send`](Self::start_send), from either memory.
    #[cold]
    pub fn start_gpu_send(&mut self, to: usize, data: Bytes) -> Result<Option<tag::Request<'a>>> {
        let (Context { runtime, id, members, .. }, identity) = (self.context, self.message_identity());
        let Some(buffer) = self.gpu_buffer(data)? else { return self.start_send(to, identity, data) };
        let (peer, tag) = (members.world_rank(to)?, self.state.calls);
        let address = Address { peer, context: id | 1, tag, identity, may_zero_copy: false };
        runtime.tags.start_gpu_send(address, buffer, false).map_err(|error| self.abandon(error))
    }

    /// Like [`start_receive`](Self::start_receive), into either memory.
    #[cold]
    pub fn start_gpu_receive(&self, from: usize, into: Bytes) -> Result<tag::Request<'a>> {
        let Context { runtime, id, members, .. } = self.context;
        let Some(buffer) = self.gpu_buffer(into)? else { return self.start_receive(from, into) };
        let filter =
            Filter { context: id | 1, source: Some(members.world_rank(from)?), tag: Some(self.state.calls) };
        runtime.tags.start_gpu_receive(filter, buffer).map_err(|error| self.abandon(error))
    }

    /// Takes the first round of a call that would go by posts, which lie in host memory, under another identity. The
    /// other ranks then see a mismatch, and so ranks with host buffers need no round of their own to learn of this one.
    #[cold]
    pub async fn ask_for_messages(&mut self, posts: &Posts) -> Result<()> {
        let identity = self.identity;
        self.identity = identity.with(BY_MESSAGES);
        self.post(posts, Bytes::EMPTY).await;
        self.identity = identity;
        self.check_posts(posts).await.and(Err(self.mismatch()))
    }

    /// Whether the error of a round of posts, which every rank checks, only means that some
    /// [asked for messages](Self::ask_for_messages).
    #[cold]
    pub fn must_go_by_messages(&self, posts: &Posts, error: &Error) -> bool {
        let identities = [self.identity, self.identity.with(BY_MESSAGES)];
        error.kind() == ErrorKind::Mismatch
            && self
                .others()
                .all(|rank| identities.iter().any(|&identity| self.has_posted_as(posts, rank, identity)))
    }
}
