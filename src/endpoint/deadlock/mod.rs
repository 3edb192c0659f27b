//! Finding the waits that can never end although every rank lives. Only long waits pay for this.
//!
//! A long wait queries the ranks that it depends on for their status. It fails if one has left its window or team, or
//! if the answers form a cycle. A query follows all earlier messages on its link. An answer counts only once it has
//! been repeated, because by then a transfer that needed a round trip of its own has ended too.

mod detector;
mod threads;
mod wait_graph;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

pub(super) use detector::Detector;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use threads::{Thread, ThreadSnapshot};
use wait_graph::WaitGraph;

use super::{Data, Members, Protocol, Worker};
use crate::transport::{Handled, Header};
use crate::{Error, ErrorKind};

/// `ticket` names the wait. `context` is its window or team, if `op` is 1.
const QUERY: u8 = Protocol::Shutdown as u8 + 2;
/// `offset` is the serial of the sender's blocked state, or zero. The payload is nodes of the wait graph.
const STATUS: u8 = QUERY + 1;
/// The sender has left the context. The payload says why, and `offset` is the dead rank at fault if `op` is 1.
const LEFT: u8 = QUERY + 2;
/// The receiver's state `offset` is part of a deadlock, which the payload describes.
const DEADLOCK: u8 = QUERY + 3;

/// How many departures are kept. A wait on an older one ends as a deadlock, or when this rank finishes.
const KEPT_DEPARTURES: usize = 1024;
const MAX_TEXT: usize = 4000;

#[derive(Default)]
pub(super) struct Deadlocks {
    state: Mutex<State>,
    /// Incremented whenever an answer gives the detectors something new to check.
    updates: AtomicU64,
}

#[derive(Default)]
struct State {
    /// Numbers waits, serials and versions, from 1.
    last_number: u64,
    waits: BTreeMap<u64, BlockedWait>,
    /// The other threads, when they were last seen all parked.
    snapshot: Option<ThreadSnapshot>,
    /// Names the state in which every thread is blocked or parked. Zero while that is not known.
    serial: u64,
    /// The latest serial for which a possible deadlock has been warned of.
    warned: u64,
    graph: WaitGraph,
    left: VecDeque<(u64, Departure)>,
    /// Each rank's latest query about a context, to be answered again when we leave that.
    peer_queries: FxHashMap<usize, Header>,
}

pub(super) enum Departure {
    Dropped(Arc<Members>),
    Failed(Error),
}

struct BlockedWait {
    thread: Option<Thread>,
    description: String,
    queries: FxHashMap<usize, Query>,
    /// The blocked states of the ranks that the wait depends on. Set once all that they sent before those has arrived.
    waits_for: Option<Vec<(usize, u64)>>,
    deadlock: Option<Error>,
}

#[derive(Default)]
struct Query {
    is_unanswered: bool,
    serial: u64,
    left: Option<Error>,
    is_repeated: bool,
}

impl State {
    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    fn forget_snapshot(&mut self) {
        (self.snapshot, self.serial) = (None, 0);
    }

    /// Fails the waits that began before state `serial`. That state may have been forgotten since: a thread of wireup
    /// counts as running, and may be what delivered the message.
    fn fail_waits(&mut self, serial: u64, text: &str) {
        let error = Error::new(ErrorKind::Deadlock, text);
        self.waits.range_mut(..serial).for_each(|(_, wait)| wait.deadlock = Some(error.clone()));
    }
}

impl Deadlocks {
    /// Notes that this rank has left a window or team, and tells the ranks that have asked about it.
    pub fn note_departure(&self, worker: &Worker, context: u64, how: Departure) {
        let mut state = self.state.lock();
        if state.left.len() == KEPT_DEPARTURES {
            state.left.pop_front();
        }
        state.left.push_back((context, how));
        let askers: Vec<_> = state.peer_queries.extract_if(|_, query| query.context == context).collect();
        for (peer, query) in askers {
            answer_query(worker, &mut state, peer, &query, true);
        }
    }

    pub fn forget_departure(&self, context: u64) {
        self.state.lock().left.retain(|left| left.0 != context);
    }

    pub fn handle(&self, worker: &Worker, from: usize, header: &Header, bytes: &[u8]) -> Handled {
        let state = &mut *self.state.lock();
        let text = || String::from_utf8_lossy(bytes);
        let (mut is_new, serial, left) = match header.kind {
            QUERY => {
                answer_query(worker, state, from, header, false);
                return Handled::Done;
            }
            DEADLOCK => {
                state.fail_waits(header.offset, &text());
                self.updates.fetch_add(1, Relaxed);
                return Handled::Done;
            }
            STATUS => {
                let Some(nodes) = wait_graph::decode(bytes, worker.size) else { return Handled::Garbled };
                let others = nodes.into_iter().filter(|node| node.rank != worker.rank);
                (others.fold(false, |is_new, node| state.graph.insert(node) | is_new), header.offset, None)
            }
            LEFT if header.op == 1 && header.offset < worker.size as u64 => {
                worker.peer_status.hear_of_loss(header.offset as usize, &text());
                (true, 0, Some(Error::caused_by(ErrorKind::PeerFailed, header.offset as usize, text())))
            }
            LEFT => (true, 0, Some(Error::caused_by(ErrorKind::Deadlock, from, text()))),
            _ => return Handled::Garbled,
        };
        if let Some(query) = state.waits.get_mut(&header.ticket).and_then(|wait| wait.queries.get_mut(&from))
        {
            // An answer with no query has made no round trip, so it cannot count as a repeat.
            let was_asked = header.context == 0;
            let is_same = query.serial == serial && query.left.is_some() == left.is_some();
            is_new |= serial != 0 && !(is_same && query.is_repeated);
            let is_unanswered = query.is_unanswered && !was_asked;
            *query = Query { is_unanswered, serial, left, is_repeated: is_same && was_asked };
            self.updates.fetch_add(is_new.into(), Relaxed);
        }
        Handled::Done
    }
}

/// An answer that is given `again`, with no new query, has 1 as its `context`.
fn answer_query(worker: &Worker, state: &mut State, to: usize, query: &Header, again: bool) {
    let header = Header { ticket: query.ticket, context: again.into(), ..Header::default() };
    let has_context = query.op == 1;
    let Some((_, how)) = state.left.iter().find(|left| has_context && left.0 == query.context) else {
        if has_context {
            state.peer_queries.insert(to, *query);
        }
        let nodes = wait_graph::encode(&state.graph.reachable_from(worker.rank, state.serial).0);
        return worker.reply(to, Header { kind: STATUS, offset: state.serial, ..header }, Data::of(&nodes));
    };
    let rank = worker.rank;
    let cause = match how {
        // A program often drops a team because a member died. That death is then the cause to report.
        Departure::Dropped(members) => worker.peer_status.member_to_blame(members),
        Departure::Failed(cause) => Some(cause.clone()),
    };
    let text = match &cause {
        Some(cause) => format!("rank {rank} has given this window or team up: {cause}"),
        None => format!(
            "rank {rank} has dropped this window or team without making the matching call. Every rank must \
             make the same calls in the same order"
        ),
    };
    let dead = cause.as_ref().filter(|cause| cause.kind() == ErrorKind::PeerFailed).and_then(Error::rank);
    let header = Header { kind: LEFT, op: dead.is_some().into(), offset: dead.unwrap_or(0) as u64, ..header };
    worker.reply(to, header, Data::of(clip(&text)));
}

fn clip(text: &str) -> &[u8] {
    &text.as_bytes()[..text.floor_char_boundary(MAX_TEXT)]
}
