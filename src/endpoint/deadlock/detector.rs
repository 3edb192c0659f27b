//! One long wait's part in finding out whether it can ever end.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::wait_graph::{WaitGraph, WaitNode};
use super::{BlockedWait, DEADLOCK, QUERY, State, clip, threads};
use crate::Result;
use crate::endpoint::{Awaited, Data, Wait, Worker};
use crate::transport::Header;

/// The pause between checks starts at the first of these after any new answer, and doubles up to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LAST_PAUSE: Duration = Duration::from_secs(1);
/// A wait for any of more than this many running ranks sends no queries, since those would connect it to all.
const MAX_ASKED: usize = 16;
const RANKS_DESCRIBED: usize = 8;

pub(in crate::endpoint) struct Detector<'a> {
    worker: &'a Worker,
    id: u64,
    /// How long the wait will have lasted at the next check.
    due: Duration,
    pause: Duration,
    updates_seen: u64,
}

impl<'a> Detector<'a> {
    /// `description` completes the words "rank N waits for".
    pub fn new(worker: &'a Worker, description: String) -> Self {
        let thread = threads::current();
        let mut state = worker.deadlocks.state.lock();
        let id = state.next_number();
        state.waits.insert(
            id,
            BlockedWait { thread, description, queries: Default::default(), waits_for: None, deadlock: None },
        );
        state.forget_snapshot();
        Self { worker, id, due: Duration::ZERO, pause: FIRST_PAUSE, updates_seen: 0 }
    }

    pub fn is_due(&mut self, waited: Duration) -> bool {
        let updates = self.worker.deadlocks.updates.load(Relaxed);
        if std::mem::replace(&mut self.updates_seen, updates) != updates {
            self.pause = FIRST_PAUSE;
        } else if waited < self.due {
            return false;
        }
        self.due = waited + self.pause;
        self.pause = LAST_PAUSE.min(self.pause * 2);
        true
    }

    /// Says whether the wait is `done`, and fails if it never can be.
    pub fn check(&self, wait: Wait<'_>, done: &mut dyn FnMut() -> bool) -> Result<bool> {
        let Some(peers) = self.callers(wait.awaited) else { return Ok(false) };
        let (failure, waits_for) = self.with_own(|own| {
            let repeated = |peer: &usize| own.queries.get(peer).filter(|query| query.is_repeated);
            let left = peers.iter().find_map(|peer| repeated(peer)?.left.clone());
            let need = |peer: &usize| Some((*peer, repeated(peer)?.serial)).filter(|need| need.1 != 0);
            (own.deadlock.clone().or(left), peers.iter().map(need).collect::<Option<Vec<_>>>())
        });
        // A message that was sent before those answers may have ended the wait since it last checked.
        if done() {
            return Ok(true);
        }
        if let Some(error) = failure {
            return Err(error);
        }
        // A rank that takes no snapshot never counts as blocked, so no deadlock includes it.
        if self.worker.settings.deadlock_check {
            self.take_snapshot();
        }
        self.with_own(|own| own.waits_for = waits_for);
        let warning = self.find_cycle(&mut self.worker.deadlocks.state.lock());
        if let Some(text) = warning {
            crate::warning::warn(&text);
        }
        for peer in peers {
            self.ask(peer, wait);
        }
        Ok(false)
    }

    fn with_own<T: Default>(&self, work: impl FnOnce(&mut BlockedWait) -> T) -> T {
        self.worker.deadlocks.state.lock().waits.get_mut(&self.id).map(work).unwrap_or_default()
    }

    /// The ranks of which one must make a call for the wait to end, or `None` if it needs no call.
    fn callers(&self, awaited: Awaited<'_>) -> Option<Vec<usize>> {
        match awaited {
            Awaited::Call(peer) | Awaited::Collective { peer, .. } => Some(vec![peer]),
            Awaited::Anyone(members) => {
                let ranks = (0..members.len()).filter_map(|rank| members.world_rank(rank).ok());
                let is_running =
                    |&rank: &usize| self.worker.peer_status.wait_error(Awaited::Call(rank), true).is_none();
                let running = Vec::from_iter(ranks.filter(is_running).take(MAX_ASKED + 1));
                (running.len() <= MAX_ASKED).then_some(running)
            }
            _ => None,
        }
    }

    fn ask(&self, peer: usize, wait: Wait<'_>) {
        let context = match wait.awaited {
            Awaited::Collective { context, .. } => Some(context),
            Awaited::Call(_) => wait.context,
            _ => None,
        };
        let (op, context) = (context.is_some().into(), context.unwrap_or(0));
        // A stopped rank gets only one query, so that they do not pile up.
        if !self
            .with_own(|own| std::mem::replace(&mut own.queries.entry(peer).or_default().is_unanswered, true))
        {
            let header = Header { kind: QUERY, op, context, ticket: self.id, ..Header::default() };
            // If the peer is lost, the wait is about to say so.
            let _ = self.worker.send_now(peer, header, Data::NONE);
        }
    }

    /// Gives this rank's state a serial once its other threads have been seen twice in the same sleep.
    fn take_snapshot(&self) {
        let waits = |state: &State| Vec::from_iter(state.waits.iter().map(|(&id, wait)| (id, wait.thread)));
        let before = waits(&self.worker.deadlocks.state.lock());
        let blocked: Option<Vec<_>> = before.iter().map(|wait| wait.1).collect();
        let snapshot = blocked
            .filter(|_| !self.worker.tasks.has_unawaited())
            .and_then(|blocked| threads::snapshot(&blocked));
        let mut state = self.worker.deadlocks.state.lock();
        if snapshot.is_none() || waits(&state) != before {
            state.forget_snapshot();
        } else if snapshot != state.snapshot {
            (state.snapshot, state.serial) = (snapshot, 0);
        } else if state.serial == 0 {
            state.serial = state.next_number();
        }
    }

    /// Adds this rank to the wait graph. If that closes a cycle, it fails the waits of every rank in the cycle, or
    /// returns a warning if a signal could still end one.
    fn find_cycle(&self, state: &mut State) -> Option<String> {
        let (rank, serial) = (self.worker.rank, state.serial);
        let waits_for: Option<Vec<_>> = state.waits.values().map(|wait| wait.waits_for.clone()).collect();
        let (waits_for, is_certain) =
            (waits_for.filter(|_| serial != 0)?.concat(), state.snapshot.as_ref()?.is_certain);
        if state.graph.of(rank).is_none_or(|own| own.serial != serial || own.waits_for != waits_for) {
            let descriptions = Vec::from_iter(state.waits.values().map(|wait| wait.description.as_str()));
            let description = format!("rank {rank} waits for {}", descriptions.join(", and for "));
            let version = state.next_number();
            state.graph.insert(WaitNode { rank, serial, version, is_certain, waits_for, description });
        }
        let (cycle, true) = state.graph.reachable_from(rank, serial) else { return None };
        let mut descriptions =
            Vec::from_iter(cycle.iter().take(RANKS_DESCRIBED).map(|node| node.description.clone()));
        descriptions.extend(
            (cycle.len() > RANKS_DESCRIBED)
                .then(|| format!("{} more wait too", cycle.len() - RANKS_DESCRIBED)),
        );
        let descriptions = descriptions.join("; ");
        if let Some(first) = cycle.iter().filter(|node| !node.is_certain).map(|node| node.rank).min() {
            return (first == rank && std::mem::replace(&mut state.warned, serial) != serial).then(|| {
                format!(
                    "this may be a deadlock: {descriptions}. The job goes on waiting, since a signal handler could wake \
                     a thread of rank {rank}"
                )
            });
        }
        let text =
            format!("this is a deadlock: {descriptions}. No thread is left that could make a matching call");
        for node in &cycle[1..] {
            let header = Header { kind: DEADLOCK, offset: node.serial, ..Header::default() };
            let _ = self.worker.send_now(node.rank, header, Data::of(clip(&text)));
        }
        state.fail_waits(serial, &text);
        self.worker.deadlocks.updates.fetch_add(1, Relaxed);
        None
    }
}

impl Drop for Detector<'_> {
    fn drop(&mut self) {
        let mut state = self.worker.deadlocks.state.lock();
        state.waits.remove(&self.id);
        state.forget_snapshot();
        if state.waits.is_empty() {
            state.graph = WaitGraph::default();
        }
    }
}
