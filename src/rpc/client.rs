//! A rank's handle to a service, on serialized values. The typed service and the map stand on it.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;

use super::burst::{Appended, Bursts};
use super::channel::{Channel, Queued, Registration, Sequel, State};
use super::outbox::Outbox;
use super::server::{Dispatch, Server, Serving, closed, reply_from, write_call};
use super::slots::Reply;
use super::wire::{self, ShortRecord, encode};
use crate::endpoint::{Awaited, Wait, Worker};
use crate::request::Operation;
use crate::team::Identity;
use crate::threads::{ask_for_short_slices, spawn_thread};
use crate::wave::Wave;
use crate::{Result, Started, Team};

/// The most memory that a thread keeps for serializing its calls.
const MAX_SCRATCH: usize = 128 << 10;
/// A sender runs a few more batches than it sends, so that its senders are not kept waiting.
const BATCHES_IN_A_TURN: usize = 4;

thread_local!(static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });

pub(crate) struct Client<S> {
    server: Arc<Server<S>>,
    /// A team of the service's own, whose context names its messages.
    team: Team,
    bursts: Bursts,
}

impl<S: Send + 'static> Client<S> {
    /// Collective.
    #[track_caller]
    pub fn new(team: &Team, identity: Identity, state: S, dispatch: Box<dyn Dispatch<S>>) -> Result<Self> {
        team.context().enter(identity)?.barrier()?;
        let team = team.private_duplicate()?;
        let channel = Arc::new(Channel::new(&team));
        let server = Arc::new(Server::new(channel.clone(), state, dispatch));
        let router = team.context().runtime.services.clone();
        router.upgrade().ok_or_else(closed)?.add(channel.id, Box::new(Registration(channel.clone())));
        let spawned = spawn_thread("farside-service", {
            let server = server.clone();
            move || {
                ask_for_short_slices();
                server.serve_until_closed();
                router.upgrade().inspect(|router| router.remove(server.channel.id));
            }
        });
        let spawned = spawned.map(|handle| _ = channel.thread.set(handle.thread().clone()));
        // No rank calls before every rank is ready.
        let ready = team.context().enter(identity).and_then(|mut call| call.share_failure(spawned)?);
        // Ranks on which this has succeeded close the service once all have dropped a client, so one is dropped here too.
        let client = Self { server, team, bursts: Bursts::default() };
        ready.inspect_err(|_| channel.close()).and(Ok(client))
    }
}

impl<S> Client<S> {
    pub fn team(&self) -> &Team {
        &self.team
    }

    fn channel(&self) -> &Channel {
        &self.server.channel
    }

    pub fn set_spill_limit(&self, bytes: usize) {
        self.channel().state.lock().spill_limit = bytes;
    }

    pub fn lock_state<T>(&self, body: impl FnOnce(&mut S) -> T) -> Result<T> {
        self.server.check_not_held()?;
        Ok(self.server.with_state(body))
    }

    /// Queues the record that `write` gives. It is written outside the channel's lock, since that runs the program's code.
    #[inline]
    fn queue(
        &self,
        rank: usize,
        sequel: Sequel<'_>,
        write: impl FnOnce(&mut Vec<u8>) -> Result<()>,
    ) -> Result<Queued> {
        self.server.check_not_held()?;
        let mut record = SCRATCH.try_with(Cell::take).unwrap_or_default();
        write(&mut record)?;
        let queued = self.channel().queue(rank, &mut record, sequel)?;
        if record.capacity() <= MAX_SCRATCH {
            let _ = SCRATCH.try_with(|scratch| scratch.set(record));
        }
        Ok(queued)
    }

    /// After each full batch, a sender takes its turn at running calls, and waits if it is too far ahead.
    #[inline(never)]
    #[track_caller]
    fn keep_pace(&self, serving: &Serving<'_, S>, rank: usize) -> Result<()> {
        let channel = self.channel();
        channel.worker.poll();
        for _ in 0..BATCHES_IN_A_TURN {
            serving.run_one();
        }
        let wait =
            Wait::new("the end of earlier remote calls", Awaited::Service(self.team.world_rank(rank)?));
        serving.wait(channel, wait, channel.watch(|state| (!state.queues.is_full(rank)).then_some(())))
    }

    #[inline]
    #[track_caller]
    pub fn send(&self, rank: usize, arguments: &impl Serialize) -> Result<()> {
        let mut short = ShortRecord::new();
        if let Some(buffers) = self.bursts.own()
            && !self.server.is_held()
            && let Some(record) = short.write(arguments)
        {
            match buffers.append(rank, record) {
                Appended::Yes => return Ok(()),
                Appended::Late => {
                    self.channel().queue_late(rank, buffers);
                    return Ok(());
                }
                Appended::No => {}
            }
        }
        self.send_locking(rank, &|to| encode(to, arguments))
    }

    #[inline(never)]
    #[track_caller]
    fn send_locking(&self, rank: usize, write: wire::Body<'_>) -> Result<()> {
        let sequel = Sequel::Sends(self.bursts.note_send(self.team.size()));
        match self.queue(rank, sequel, |to| wire::write_record(to, false, write))? {
            Queued::Quietly => Ok(()),
            _ => self.keep_pace(&self.server.serving(), rank),
        }
    }

    /// The calls before one that fails are still made.
    #[inline]
    #[track_caller]
    pub fn send_each<A: Serialize>(&self, calls: impl IntoIterator<Item = (usize, A)>) -> Result<()> {
        self.server.check_not_held()?;
        let (mut outbox, mut outcome) = (Outbox::new(self.team.size()), Ok(()));
        for (rank, arguments) in calls {
            if !outbox.try_add(rank, &arguments)
                && let Err(error) = self.add(&mut outbox, rank, &move |to| encode(to, &arguments))
            {
                outcome = Err(error);
                break;
            }
        }
        outcome.and(self.drain(&mut outbox))
    }

    #[inline(never)]
    #[track_caller]
    fn add(&self, outbox: &mut Outbox, rank: usize, write: wire::Body<'_>) -> Result<()> {
        self.team.world_rank(rank)?;
        let mut serving = None;
        outbox.add(rank, write, &mut |rank, records| {
            serving.get_or_insert_with(|| self.server.serving());
            self.channel().queue(rank, records, Sequel::Sends(None)).map(drop)
        })?;
        match serving {
            Some(serving) => self.keep_pace(&serving, rank),
            None => Ok(()),
        }
    }

    #[track_caller]
    fn drain(&self, outbox: &mut Outbox) -> Result<()> {
        let (serving, mut ranks) = (self.server.serving(), Vec::new());
        let mut outcome = outbox.drain(&mut |rank, records| {
            self.channel().queue(rank, records, Sequel::Sends(None)).map(|_| ranks.push(rank))
        });
        for rank in ranks {
            outcome = outcome.and(self.keep_pace(&serving, rank));
        }
        outcome
    }

    #[track_caller]
    pub fn call(&self, rank: usize, write: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<Reply> {
        // A call to this rank would otherwise wake the service's thread.
        let (serving, mut slot) = ((rank == self.team.rank()).then(|| self.server.serving()), 0);
        self.queue(rank, Sequel::Reply(&mut slot), |to| write_call(to, write))?;
        if serving.is_none()
            && let Some(reply) = self.channel().intercept_reply(rank, slot)
        {
            return reply;
        }
        let serving = serving.unwrap_or_else(|| self.server.serving());
        Call { client: self, rank, slot: Some(slot) }.wait_for_reply(&serving)
    }

    /// `read` takes the value from the reply.
    #[track_caller]
    pub fn start_call<'a, T: 'a>(
        &'a self,
        rank: usize,
        write: impl FnOnce(&mut Vec<u8>) -> Result<()>,
        read: fn(&[u8]) -> Result<T>,
    ) -> Result<Started<'a, T>>
    where
        S: Send,
    {
        let mut slot = 0;
        let queued = self.queue(rank, Sequel::Reply(&mut slot), |to| write_call(to, write))?;
        let call = Call { client: self, rank, slot: Some(slot) };
        if queued != Queued::Quietly {
            self.keep_pace(&self.server.serving(), rank)?;
        }
        Ok(Started::new(StartedCall { call, read }))
    }

    /// Waits for calls of this rank to be run. Those to a rank that dies are dropped, which ends the wait too.
    #[track_caller]
    fn wait_for_own_calls<T>(
        &self,
        serving: &Serving<'_, S>,
        ready: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<T> {
        let channel = self.channel();
        channel.worker.revocations.check(channel.id)?;
        if channel.is_closed.load(Relaxed) {
            return Err(closed());
        }
        serving.wait(
            channel,
            Wait::new("the end of its remote calls", Awaited::Unknown),
            channel.watch(ready),
        )
    }

    /// It waits for neither handlers' calls nor other threads' later ones, since those may never end.
    #[track_caller]
    pub fn flush(&self) -> Result<()> {
        self.server.check_not_held()?;
        let (channel, serving, mut marks) = (self.channel(), self.server.serving(), None);
        let failure = self.wait_for_own_calls(&serving, |state| {
            let marks = marks.get_or_insert_with(|| {
                channel.collect_buffers(state);
                state.queues.marks()
            });
            while marks.pop_if(|mark| state.queues.has_passed(mark)).is_some() {}
            marks.is_empty().then(|| state.failure.take())
        })?;
        failure.map_or(Ok(()), Err)
    }

    #[track_caller]
    pub fn barrier(&self, name: &'static str) -> Result<()> {
        self.server.check_not_held()?;
        let mut call = self.team.context().enter(const { Identity::new("barrier") }.named(name).with(1))?;
        let has_failure = self.run_waves(name).map_err(|error| call.abandon(error))?;
        if !has_failure {
            return Ok(());
        }
        let mut state = self.channel().state.lock();
        let failure = state.failure.take().or(state.overflow.take());
        drop(state);
        call.share_failure(failure.map_or(Ok(()), Err))?
    }

    /// In each wave, a rank waits until its calls have been run, and then says whether its handlers have made any since
    /// the last wave. If no rank's have, there was a moment between the two waves at which no call was left anywhere.
    ///
    /// Returns whether some rank has a failure to report.
    #[track_caller]
    fn run_waves(&self, call: &'static str) -> Result<bool> {
        let (channel, serving, mut count_before) = (self.channel(), self.server.serving(), None);
        channel.collect_buffers(&mut channel.state.lock());
        loop {
            let is_idle =
                |state: &mut State| (state.queues.unfinished == 0).then_some(state.queues.onward_count);
            let count = Some(self.wait_for_own_calls(&serving, is_idle)?);
            let has_called = std::mem::replace(&mut count_before, count) != count;
            let own = [has_called, channel.state.lock().has_failure()].map(u64::from);
            let mut wave = Wave::new(&self.team, call, own);
            let [callers, failures] = loop {
                match wave.advance()? {
                    Some(sums) => break sums,
                    None => serving.wait(channel, wave.waiting()?, || wave.can_advance().then_some(()))?,
                }
            };
            if callers == 0 {
                return Ok(failures > 0);
            }
        }
    }
}

impl<S> Drop for Client<S> {
    fn drop(&mut self) {
        let (context, channel) = (self.team.context(), self.server.channel.clone());
        context.runtime.agreements.release(context.id, &context.members, move |_| channel.close());
    }
}

/// A call that awaits its reply.
struct Call<'a, S> {
    client: &'a Client<S>,
    rank: usize,
    /// `None` once the reply has been taken.
    slot: Option<u32>,
}

impl<S> Call<'_, S> {
    #[track_caller]
    fn wait_for_reply(&mut self, serving: &Serving<'_, S>) -> Result<Reply> {
        let (channel, wait) = (self.client.channel(), reply_from(self.client.team.world_rank(self.rank)?));
        let reply = serving.wait(channel, wait, channel.watch(|state| state.slots.take(self.slot?)))?;
        self.slot = None;
        reply
    }

    /// It runs no handler, since an executor's thread may be testing.
    fn test(&mut self) -> Result<Option<Reply>> {
        self.client.server.check_not_held()?;
        let (channel, wait) = (self.client.channel(), reply_from(self.client.team.world_rank(self.rank)?));
        let mut reply = None;
        channel.worker.test(wait.on(channel.id), || {
            reply = self.slot.and_then(|slot| channel.state.lock().slots.take(slot));
            reply.is_some()
        })?;
        if reply.is_some() {
            self.slot = None;
        } else if channel.has_work(0) {
            channel.wake_thread_unless_served();
        }
        reply.transpose()
    }
}

impl<S> Drop for Call<'_, S> {
    #[inline]
    fn drop(&mut self) {
        if let Some(slot) = self.slot {
            self.client.channel().state.lock().slots.abandon(slot);
        }
    }
}

struct StartedCall<'a, S, T> {
    call: Call<'a, S>,
    read: fn(&[u8]) -> Result<T>,
}

impl<S: Send, T> Operation<T> for StartedCall<'_, S, T> {
    fn worker(&self) -> &Arc<Worker> {
        &self.call.client.channel().worker
    }

    fn test(&mut self) -> Option<Result<T>> {
        Some(self.call.test().transpose()?.and_then(|reply| (self.read)(&reply)))
    }

    fn wait(&mut self) -> Result<T> {
        let server = &self.call.client.server;
        server.check_not_held()?;
        (self.read)(&self.call.wait_for_reply(&server.serving())?)
    }
}
