//! Going on after ranks have died: revoke, agree and shrink. The model is MPI's User Level Fault Mitigation (ULFM).

use std::sync::Arc;

use farside_windows::Vote;

use super::Team;
use crate::agreement::Ballot;
use crate::endpoint::{REVOKE_ALONE, Tie, Worker};
use crate::error::bail;
use crate::request::Operation;
use crate::tag::{Kind, Tags};
use crate::{Error, ErrorKind, Result, Started};

/// The bits of a vote's `any`: which call the voter made, and whether it knew the team to be revoked.
const AGREE: u64 = 1;
const SHRINK: u64 = 2;
const REVOKED: u64 = 4;

/// The outcome of [`Team::agree`]. It is the same on every rank that survives.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Agreement {
    /// The bits that were set in the flags of every rank that took part.
    pub flags: u64,
    /// The team's ranks that are lost, in ascending order. They include each rank that took no part.
    pub lost: Vec<usize>,
    /// Whether every rank had [acknowledged](Team::acknowledge_losses) all of them before the call.
    pub is_acknowledged: bool,
}

/// The ranks that a team has lost, in the order in which this rank learnt of them.
#[derive(Default)]
pub(super) struct Losses {
    ranks: Vec<usize>,
    /// How many of them, from the first, are acknowledged.
    acknowledged: usize,
}

impl Losses {
    fn add(&mut self, ranks: impl IntoIterator<Item = usize>) {
        let known = rustc_hash::FxHashSet::from_iter(self.ranks.iter().copied());
        self.ranks.extend(ranks.into_iter().filter(|rank| !known.contains(rank)));
    }
}

/// These calls work on a team that has lost ranks or is revoked, and while more ranks die.
/// [`launch_recovering`](crate::launch_recovering) makes them for you.
///
/// ```
/// # farside::testing::TestJob::new(3).keep_going().run(|world| {
/// if world.rank() == 1 {
///     std::process::exit(9);
/// }
/// if world.barrier().is_err() {
///     world.revoke();
/// }
/// let team = world.shrink()?;
/// assert_eq!((team.size(), world.lost_ranks()), (2, vec![1]));
/// team.barrier()
/// # });
/// ```
impl Team {
    /// Ends the use of the team on all its ranks, so that none goes on waiting for one that has left for recovery. One
    /// rank's call is enough, and it does not wait.
    ///
    /// Once the news has reached a rank, its waits and later calls on the team fail with
    /// [`Revoked`](ErrorKind::Revoked). So do those on all that was made from it: windows, arrays, halos, services, maps
    /// and other teams, except a team from [`shrink`](Self::shrink). A rank can still access its own part of an open
    /// window, and lock its own state of a service or map.
    pub fn revoke(&self) {
        self.worker().revoke(self.context().id);
    }

    /// Whether this rank knows that the team is [revoked](Self::revoke).
    pub fn is_revoked(&self) -> bool {
        self.context().check_not_revoked().is_err()
    }

    /// The ranks of the team that this rank knows to be lost. Other ranks may know of more or fewer. A later call gives
    /// the same list, with any further losses at its end.
    pub fn lost_ranks(&self) -> Vec<usize> {
        let mut losses = self.0.losses.lock();
        losses.add(self.worker().peer_status.lost_members(&self.context().members));
        losses.ranks.clone()
    }

    /// Acknowledges the first `count` of the [lost ranks](Self::lost_ranks), and returns how many are acknowledged.
    /// Receives and probes for a message from any rank no longer fail because of those.
    pub fn acknowledge_losses(&self, count: usize) -> usize {
        let known = self.lost_ranks().len();
        let mut losses = self.0.losses.lock();
        losses.acknowledged = losses.acknowledged.max(count.min(known));
        let peers = losses.ranks[..losses.acknowledged].iter().flat_map(|&rank| self.world_rank(rank));
        self.worker().peer_status.acknowledge(self.context().id, peers);
        losses.acknowledged
    }

    /// Gives every surviving rank the same answer: the bitwise AND of the ranks' `flags`, and who is lost. Collective
    /// among the live ranks. A rank that finishes without calling it counts as lost.
    ///
    /// Calls to `agree` and [`shrink`](Self::shrink) must be in the same order on all ranks. Their order among the
    /// team's other collectives does not matter, so ranks that left those at different points can meet here.
    #[track_caller]
    pub fn agree(&self, flags: u64) -> Result<Agreement> {
        self.vote_to_agree(flags).wait()
    }

    /// Starts an [`agree`](Self::agree). Several may be under way, and are decided in the order of their starts.
    ///
    /// ```
    /// # farside::testing::run(3, |world| {
    /// let started = world.start_agree(!(1 << world.rank()))?;
    /// world.barrier()?;
    /// assert_eq!(started.wait()?.flags, !0b111);
    /// # Ok(()) });
    /// ```
    pub fn start_agree(&self, flags: u64) -> Result<Started<'static, Agreement>> {
        self.vote_to_agree(flags).start()
    }

    /// Like [`agree`](Self::agree), for the highest of the ranks' numbers. Also gives whether any rank is lost.
    #[track_caller]
    pub(crate) fn agree_on_highest(&self, what: &'static str, number: u64) -> Result<(u64, bool)> {
        let vote = Vote { highest: number, any: AGREE, ..Vote::default() };
        self.vote(what, vote, |_, decision| Ok((decision.highest, !decision.lost.is_empty()))).wait()
    }

    /// Makes a team of the ranks that are not lost, in the same order. Collective among the live ranks, as
    /// [`agree`](Self::agree) is. A rank that dies during the call may be in the new team, whose calls then fail.
    ///
    /// The new team is not revoked with this one, nor with any that this one was made from.
    ///
    /// If this team has lost a rank or is revoked, the memory of its windows comes back once the survivors have dropped
    /// them all. They need not drop the team.
    #[track_caller]
    pub fn shrink(&self) -> Result<Self> {
        self.vote_to_shrink().wait()
    }

    /// Starts a [`shrink`](Self::shrink). A rank that drops the request is still in the other ranks' new team.
    pub fn start_shrink(&self) -> Result<Started<'static, Self>> {
        self.vote_to_shrink().start()
    }

    fn vote_to_agree(&self, flags: u64) -> Voting<Agreement> {
        self.vote("agree", Vote { all: flags, any: AGREE, ..Vote::default() }, |_, decision| {
            let is_acknowledged = decision.lost.is_subset(&decision.acknowledged);
            Ok(Agreement { flags: decision.all, lost: Vec::from_iter(decision.lost), is_acknowledged })
        })
    }

    fn vote_to_shrink(&self) -> Voting<Self> {
        // SAFETY: the guard is dropped before the clone of this team that keeps the runtime alive.
        let tags: &'static Tags = unsafe { &*Arc::as_ptr(&self.context().runtime.tags) };
        let (creation_guard, id) = (tags.creation_guard(), tags.ids.fresh(Kind::Collective));
        let vote = Vote { highest: id, any: SHRINK, ..Vote::default() };
        Voting {
            _creation_guard: Some(Box::new(creation_guard)),
            ..self.vote("shrink", vote, Self::survivors)
        }
    }

    fn vote<T>(&self, what: &'static str, vote: Vote, conclude: fn(&Self, Vote) -> Result<T>) -> Voting<T> {
        Voting { _creation_guard: None, ballot: self.cast(vote), team: self.clone(), what, conclude }
    }

    fn cast(&self, mut vote: Vote) -> Arc<Ballot> {
        let (context, losses) = (self.context(), self.0.losses.lock());
        vote.acknowledged = losses.ranks[..losses.acknowledged].iter().copied().collect();
        drop(losses);
        vote.any |= if self.is_revoked() { REVOKED } else { 0 };
        context.runtime.agreements.cast(context.id, &context.members, vote)
    }

    /// Checks that a decision holds for this rank, and notes its losses.
    fn accept(&self, what: &str, decision: Vote) -> Result<Vote> {
        if decision.lost.contains(&self.rank()) {
            let own = self.worker().rank;
            let message = format!("`{what}` has left rank {own} out, because another rank cannot reach it");
            return Err(Error::caused_by(ErrorKind::PeerFailed, own, message));
        }
        if decision.any & (AGREE | SHRINK) == AGREE | SHRINK {
            bail!(
                Mismatch,
                "some ranks called `agree` and others `shrink`. Every rank must make these calls in the same order"
            );
        }
        self.0.losses.lock().add(decision.lost.iter().copied().filter(|&lost| lost < self.size()));
        Ok(decision)
    }

    /// The team that a shrink has decided on.
    fn survivors(&self, decision: Vote) -> Result<Self> {
        let (survivors, rank) =
            self.select(&Vec::from_iter((0..self.size()).filter(|rank| !decision.lost.contains(rank))))?;
        let team = self.unrelated(decision.highest, survivors, rank);
        // The notice that other voters have heard is still on its way here, and says how far the revocation reaches.
        if decision.any & REVOKED != 0 && !self.is_revoked() {
            revoke_alone(self);
        }
        if self.is_revoked() || team.size() < self.size() {
            self.context().release_lost_memory();
            self.heap().seal(self.context());
        }
        for peer in decision.lost.iter().flat_map(|&rank| self.world_rank(rank)) {
            self.worker().report_shrunk_past(peer, rank == 0);
        }
        if rank == 0 && !decision.lost.is_empty() && self.context().runtime.races.is_some() {
            crate::warning::warn("a rank was lost, so races are not checked from there on");
        }
        Ok(team)
    }
}

/// Like [`Team::revoke`], but with MPI's rule: the teams that were made from `team` go on working, except those that
/// serve its own calls and objects.
pub fn revoke_alone(team: &Team) {
    team.worker().revoke(team.context().id | REVOKE_ALONE);
}

/// Has even [`revoke_alone`] reach `team` from the team that it was made from. This is for a team that serves one of its
/// parent's calls or objects. Each of its ranks must call it.
pub fn revoke_with_parent(team: &Team) {
    team.worker().set_tie(team.context().id, Tie::Owned);
}

/// An agree or a shrink in progress.
struct Voting<T> {
    /// Keeps the messages for a shrink's new team. It borrows from `team`, and so is declared and dropped first.
    _creation_guard: Option<Box<dyn Send>>,
    team: Team,
    what: &'static str,
    ballot: Arc<Ballot>,
    conclude: fn(&Team, Vote) -> Result<T>,
}

impl<T: 'static> Voting<T> {
    fn start(self) -> Result<Started<'static, T>> {
        let worker = self.team.worker();
        worker.peer_status.check(worker.rank)?;
        worker.add_task(self.ballot.clone());
        Ok(Started::new(self))
    }

    fn end(&self, decision: Vote) -> Result<T> {
        (self.conclude)(&self.team, self.team.accept(self.what, decision)?)
    }
}

impl<T: 'static> Operation<T> for Voting<T> {
    fn worker(&self) -> &Arc<Worker> {
        &self.team.context().runtime.worker
    }

    fn test(&mut self) -> Option<Result<T>> {
        let decision = self.team.context().runtime.agreements.test(self.what, &self.ballot).transpose()?;
        Some(decision.and_then(|decision| self.end(decision)))
    }

    fn wait(&mut self) -> Result<T> {
        self.end(self.team.context().runtime.agreements.wait(self.what, &self.ballot)?)
    }
}
