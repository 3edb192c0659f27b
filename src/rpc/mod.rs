//! Remote calls. Only arguments and results travel: every rank registers the handler itself.
//!
//! | Module | Job |
//! |---|---|
//! | `client` | Makes calls, and waits for them |
//! | `server` | Runs the calls that have arrived |
//! | `channel` | Sends and receives the messages |
//! | `queues` | Aggregates calls and bounds them, with no I/O |
//! | `burst`, `outbox` | Gather a thread's calls without the channel's lock |
//! | `intercept` | Shortens a round trip between neighbours |
//! | `wire`, `format` | Write and read records, and the values in them |

mod burst;
mod channel;
mod client;
mod format;
mod intercept;
mod outbox;
mod queues;
mod server;
mod slots;
pub(crate) mod wire;

use std::fmt;
use std::marker::PhantomData;

pub(crate) use client::Client;
pub(crate) use queues::batch_bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
pub(crate) use server::{Dispatch, Running};
use wire::{decode_all, encode};

use crate::team::Identity;
use crate::{Result, Started, Team};

/// A handler that every rank of a team offers to all, with state `S`, arguments `A` and results `R`.
///
/// A rank runs one call at a time, with no help from its program: on a thread of the service, or on a thread of the
/// program that is in one of the service's methods. So a thread must hold no lock that the handler takes while it uses
/// the service. One thread's calls to one rank are run in the order in which they were made.
///
/// A rank that drops the service goes on serving until every live rank has. Calls that nobody has waited for may then be
/// lost, so end with a [`barrier`](Self::barrier).
///
/// ```
/// # farside::testing::run(3, |world| {
/// let log = farside::Service::new(world, Vec::new(), |context, line: String| {
///     context.state().push(line);
///     Ok(context.state().len())
/// })?;
/// let place = log.call(0, &format!("rank {} is here", world.rank()))?;
/// assert!((1..=3).contains(&place));
///
/// log.barrier()?;
/// assert_eq!(log.lock_state(|lines| lines.len())?, if world.rank() == 0 { 3 } else { 0 });
/// # Ok(()) });
/// ```
pub struct Service<S, A, R = ()> {
    client: Client<S>,
    signature: PhantomData<fn(A) -> R>,
}

impl<S, A, R> Service<S, A, R>
where
    S: Send + 'static,
    A: Serialize + DeserializeOwned + 'static,
    R: Serialize + DeserializeOwned + 'static,
{
    /// Registers this rank's state and handler. Collective: `A` and `R` must be the same on all ranks.
    ///
    /// If the handler fails or panics, its caller gets an error with the text, and the service goes on. The handler may
    /// use windows and other services, but should make no collective call, and wait for nothing that a program must do.
    #[track_caller]
    pub fn new(
        team: &Team,
        state: S,
        handler: impl Fn(&mut CallContext<'_, S, A, R>, A) -> Result<R> + Send + Sync + 'static,
    ) -> Result<Self> {
        let identity = const { Identity::new("Service::new") }.with_type::<A>().with_type::<R>();
        let dispatch = Typed { handler, signature: PhantomData };
        Ok(Self { client: Client::new(team, identity, state, Box::new(dispatch))?, signature: PhantomData })
    }

    /// Sets how many bytes of calls that handlers have sent may be queued on this rank. The default is 64 MiB.
    /// See [`CallContext::send`].
    #[must_use]
    pub fn spill_limit(self, bytes: usize) -> Self {
        self.client.set_spill_limit(bytes);
        self
    }

    /// Calls the handler of a rank, which may be this one, and waits for its result.
    #[track_caller]
    pub fn call(&self, rank: usize, arguments: &A) -> Result<R> {
        decode_all(&self.client.call(rank, |to| encode(to, arguments))?)
    }

    /// Starts a [`call`](Self::call). It is aggregated and may wait as a [`send`](Self::send) is and does.
    #[track_caller]
    pub fn start_call(&self, rank: usize, arguments: &A) -> Result<Started<'_, R>> {
        self.client.start_call(rank, |to| encode(to, arguments), decode_all)
    }

    /// Calls the handler of a rank, and throws its result away. The next [`flush`](Self::flush) or
    /// [`barrier`](Self::barrier) reports if it has failed.
    ///
    /// Calls are aggregated while earlier ones are on their way, and leave with no further help from the program.
    /// This waits only if the rank has fallen several batches behind.
    #[inline]
    #[track_caller]
    pub fn send(&self, rank: usize, arguments: &A) -> Result<()> {
        self.client.send(rank, arguments)
    }

    /// A [`send`](Self::send) for each rank and its arguments, which is faster because only full batches leave
    /// before the iterator ends. That is consumed only as fast as the calls are run.
    #[track_caller]
    pub fn send_each(&self, calls: impl IntoIterator<Item = (usize, A)>) -> Result<()> {
        self.client.send_each(calls)
    }

    /// Waits until the calls that this rank's program has made have been run, though not the calls that those have sent on.
    /// Fails if one that was sent since the last flush or barrier has.
    #[track_caller]
    pub fn flush(&self) -> Result<()> {
        self.client.flush()
    }

    /// Waits until the calls of all ranks have been run, and all that those have made in turn. Collective.
    ///
    /// If a call that was sent has failed, and no flush has said so, it fails on every rank. The service can still be used.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.client.barrier("Service::barrier")
    }

    /// Gives `body` this rank's state. No call is run here meanwhile, so `body` cannot use the service.
    pub fn lock_state<T>(&self, body: impl FnOnce(&mut S) -> T) -> Result<T> {
        self.client.lock_state(body)
    }
}

impl<S, A, R> fmt::Debug for Service<S, A, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Service").field("team", self.client.team()).finish_non_exhaustive()
    }
}

/// A service's handler, with the reading of its arguments and the writing of its results.
struct Typed<H, A, R> {
    handler: H,
    signature: PhantomData<fn(A) -> R>,
}

impl<S, A: DeserializeOwned, R: Serialize, H> Dispatch<S> for Typed<H, A, R>
where
    H: Fn(&mut CallContext<'_, S, A, R>, A) -> Result<R> + Send + Sync,
{
    fn run(&self, running: Running<'_, S>, arguments: &[u8], reply: Option<&mut Vec<u8>>) -> Result<()> {
        let result =
            (self.handler)(&mut CallContext { running, signature: PhantomData }, decode_all(arguments)?)?;
        reply.map_or(Ok(()), |reply| encode(reply, &result))
    }

    fn run_short(&self, running: Running<'_, S>, records: &mut &[u8]) -> Result<()> {
        let mut context = CallContext { running, signature: PhantomData };
        while let Some((arguments, rest)) = wire::read_short(records) {
            *records = rest;
            (self.handler)(&mut context, arguments)?;
        }
        Ok(())
    }
}

/// What the handler of a [`Service`] has while it runs: the state, and the means to call on.
///
/// ```
/// # farside::testing::run(3, |world| {
/// // Each rank adds its own number to what the ranks after it say.
/// let sum = farside::Service::new(world, 10 * world.rank(), |context, (): ()| {
///     let next = context.rank() + 1;
///     let rest = if next < context.size() { context.call(next, &())? } else { 0 };
///     Ok(*context.state() + rest)
/// })?;
/// assert_eq!(sum.call(0, &())?, 30);
/// # sum.barrier() });
/// ```
pub struct CallContext<'a, S, A, R = ()> {
    running: Running<'a, S>,
    signature: PhantomData<fn(A) -> R>,
}

impl<S, A: Serialize, R: DeserializeOwned> CallContext<'_, S, A, R> {
    /// This rank's state.
    #[inline]
    pub fn state(&mut self) -> &mut S {
        self.running.state()
    }

    /// The rank whose program or handler made the call.
    pub fn caller(&self) -> usize {
        self.running.caller()
    }

    /// The rank that runs the call.
    pub fn rank(&self) -> usize {
        self.running.rank()
    }

    /// The number of ranks in the service's team.
    pub fn size(&self) -> usize {
        self.running.size()
    }

    /// Like [`Service::send`], but it never waits. Instead, a rank whose handlers' calls pile up stops running the
    /// calls that cause them, which slows their senders down in turn.
    ///
    /// That holds for three calls in a row. Longer chains are queued up to the [spill limit](Service::spill_limit). Past
    /// that, the rank drops its handlers' calls until the next barrier, which fails with
    /// [`Limit`](crate::ErrorKind::Limit).
    #[inline]
    pub fn send(&mut self, rank: usize, arguments: &A) -> Result<()> {
        self.running.send(rank, arguments)
    }

    /// Like [`Service::call`]. The call may overtake earlier sends, and other handlers' calls may use the state
    /// while this one waits. At most 64 handlers can wait in a chain, each for the next.
    #[track_caller]
    pub fn call(&mut self, rank: usize, arguments: &A) -> Result<R> {
        decode_all(&self.running.call(rank, |to| encode(to, arguments))?)
    }
}

impl<S, A, R> fmt::Debug for CallContext<'_, S, A, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CallContext").field("caller", &self.running.caller()).finish_non_exhaustive()
    }
}
