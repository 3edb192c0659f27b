//! The control channel: who has died, who has finished, and when the job is over. The helper thread runs it.
//!
//! Each rank keeps a connection to the next live rank, so some live rank watches each, and the connections span
//! the job. Notices are passed on over all of them. The kernel keeps a stopped process's connections up, so such a
//! rank is not taken for dead.
//!
//! [`Finish`] finds out when the job is over.

mod channel;
mod commands;
mod finish;
#[cfg(test)]
mod fuzz;
mod lost_writers;
mod notice;
mod wake_requests;

use std::collections::{BTreeMap, BTreeSet};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use channel::Channel;
pub(super) use commands::{Command, Commands};
use finish::Finish;
use lost_writers::LostWriters;
use notice::Notice;
pub(super) use notice::Topic;
use rustix::event::{Timespec, epoll};
use socket2::Socket;
pub(super) use wake_requests::WakeRequests;

use rustc_hash::{FxHashMap, FxHashSet};

use super::progress::helper;
use super::{PeerAccess, Worker, links, wireup};
use crate::bootstrap::Event;
use crate::{Error, ErrorKind, Result};

/// How long a rank whose connection has closed stays a suspect. The launcher or the rank usually gives the cause by then.
const SUSPECT_TIME: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_millis(10);

/// Epoll keys, beside the ranks of the channels.
const DOORBELL: u64 = u64::MAX;
const LAUNCHER: u64 = u64::MAX - 1;
const LISTENERS: u64 = u64::MAX - 2;

pub(super) struct Control {
    events: OwnedFd,
    listeners: Vec<Socket>,
    channels: FxHashMap<usize, Channel>,
    /// The names of the hosts of all ranks that have had a channel.
    hosts: FxHashMap<usize, String>,
    /// Every notice that has been broadcast, which a new channel is sent first.
    history: Vec<Notice>,
    dead: BTreeSet<usize>,
    /// The ranks that are dead or have said that they finished.
    gone: BTreeSet<usize>,
    /// The teams whose revocation has been broadcast.
    revoked: FxHashSet<u64>,
    /// The ranks that seem dead, with when and why to declare them so.
    suspects: BTreeMap<usize, (Instant, String)>,
    lost_writers: LostWriters,
    finish: Finish,
    retry_at: Option<Instant>,
    over: bool,
}

impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

impl Control {
    pub fn new(worker: &Worker) -> Result<Self> {
        let failed = |cause| Error::system("watch the control channel", cause);
        let control = Self {
            events: epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed)?,
            listeners: worker.wireup.take_listeners(),
            channels: FxHashMap::default(),
            hosts: FxHashMap::from_iter([(worker.rank, worker.wireup.name().into())]),
            history: Vec::new(),
            dead: BTreeSet::new(),
            gone: BTreeSet::new(),
            revoked: FxHashSet::default(),
            suspects: BTreeMap::new(),
            lost_writers: LostWriters::default(),
            finish: Finish::new(worker.rank, worker.size),
            retry_at: None,
            over: false,
        };
        let listeners = control.listeners.iter().map(|listener| (listener.as_fd(), LISTENERS));
        let launcher = worker.wireup.directory.events_fd().map(|fd| (fd, LAUNCHER));
        for (fd, key) in listeners.chain(launcher).chain([(worker.own.doorbell(), DOORBELL)]) {
            control.watch(fd, key).map_err(failed)?;
        }
        control.watch_successor(worker);
        Ok(control)
    }

    fn watch(&self, fd: BorrowedFd<'_>, key: u64) -> rustix::io::Result<()> {
        epoll::add(&self.events, fd, epoll::EventData::new_u64(key), epoll::EventFlags::IN)
    }

    fn watch_successor(&self, worker: &Worker) {
        let mut others = (1..worker.size).map(|step| (worker.rank + step) % worker.size);
        if let Some(successor) = others.find(|rank| !self.dead.contains(rank)) {
            wireup::connect(worker, successor);
        }
    }

    /// When [`serve`](Self::serve) has work even if no descriptor is ready.
    pub fn deadline(&self) -> Option<Instant> {
        let timers = [self.finish.deadline(), self.retry_at, self.lost_writers.deadline()];
        self.suspects.values().map(|suspect| suspect.0).chain(timers.into_iter().flatten()).min()
    }

    /// Does what is due, without waiting. Returns false once the helper should stop.
    pub fn serve(&mut self, worker: &Worker) -> bool {
        let mut events = [MaybeUninit::uninit(); 64];
        let ready = epoll::wait(&self.events, &mut events, Some(&Timespec::default()));
        let keys: Vec<u64> =
            ready.iter().flat_map(|(ready, _)| ready.iter()).map(|event| event.data.u64()).collect();
        if keys.is_empty() && self.deadline().is_none() {
            return true;
        }
        for key in keys {
            match key {
                DOORBELL => drop(rustix::io::read(worker.own.doorbell(), &mut [0; 8])),
                LAUNCHER => self.read_launcher(worker),
                LISTENERS => self.listeners.iter().for_each(|listener| wireup::accept_from(worker, listener)),
                peer => self.read(worker, peer as usize),
            }
        }
        let commands = worker.commands.take();
        let mut running = true;
        for command in commands {
            running &= self.execute(worker, command);
        }
        self.run_timers(worker);
        self.pass_token(worker);
        let unflushed = self.channels.values().filter(|channel| !channel.outbox.flush()).count();
        self.retry_at = (unflushed > 0).then(|| Instant::now() + RETRY);
        running
    }

    fn read_launcher(&mut self, worker: &Worker) {
        let directory = &worker.wireup.directory;
        while let Some(event) = directory.next_event() {
            match event {
                Event::Ended { rank, how } if rank < worker.size => {
                    // If the rank gave a cause itself, that is in its channel by now, and comes first.
                    self.read(worker, rank);
                    self.handle_notice(worker, Notice::Dead { rank, why: how });
                }
                Event::Ended { .. } => {}
                Event::Connection(socket) => wireup::answer(worker, socket.into()),
                Event::LauncherGone => {
                    let _ = directory.events_fd().map(|fd| epoll::delete(&self.events, fd));
                    return self.handle_notice(
                        worker,
                        Notice::Dead { rank: worker.rank, why: "lost its launcher".into() },
                    );
                }
            }
        }
    }

    fn read(&mut self, worker: &Worker, peer: usize) {
        match self.channels.get_mut(&peer).map(|channel| channel.read(worker.size)) {
            Some(Ok(notices)) => notices.into_iter().for_each(|notice| self.receive(worker, peer, notice)),
            Some(Err(cause)) if cause.kind() == std::io::ErrorKind::TimedOut => {
                let limit = worker.settings.link_timeout;
                let why = format!(
                    "cannot be reached: its host has not answered for {limit:?} (FARSIDE_LINK_TIMEOUT)"
                );
                self.suspect(peer, why);
            }
            Some(Err(cause)) => self.suspect(peer, format!("is gone: {cause}")),
            None => {}
        }
    }

    /// Handles a notice from a peer. Some are for this rank alone.
    fn receive(&mut self, worker: &Worker, peer: usize, notice: Notice) {
        match notice {
            Notice::Token { announce_within_ms } => self.finish.receive_token(
                peer,
                Duration::from_millis(announce_within_ms.into()),
                Instant::now(),
            ),
            Notice::Wake => {
                if !helper::take_over(worker) {
                    self.channels.get(&peer).inspect(|channel| channel.outbox.queue(&Notice::WokenInVain));
                }
            }
            Notice::WokenInVain => worker.commands.wake_requests.note_needless(peer),
            notice => self.handle_notice(worker, notice),
        }
    }

    fn suspect(&mut self, peer: usize, why: String) {
        self.hang_up(peer);
        if !self.dead.contains(&peer) {
            self.suspects.entry(peer).or_insert((Instant::now() + SUSPECT_TIME, why));
        }
    }

    fn lose(&mut self, worker: &Worker, peer: usize, error: Error) {
        if links::lose(worker, peer, error) != PeerAccess::Ended {
            self.lost_writers.add(peer);
        }
    }

    fn hang_up(&mut self, peer: usize) {
        if let Some(channel) = self.channels.remove(&peer) {
            // A forked child may hold the socket open, so closing it would neither leave the epoll set nor hang up.
            let _ = epoll::delete(&self.events, &channel.outbox.socket);
            let _ = channel.outbox.socket.shutdown(std::net::Shutdown::Both);
        }
    }

    /// Returns false if the helper must stop.
    fn execute(&mut self, worker: &Worker, command: Command) -> bool {
        match command {
            Command::Adopt { peer, .. } if self.dead.contains(&peer) => {}
            Command::Adopt { peer, socket, host } => {
                self.hosts.insert(peer, host);
                let watched = self.watch(socket.as_fd(), peer as u64).map_err(std::io::Error::from);
                match watched.and_then(|()| Channel::new(socket)) {
                    Ok(channel) => {
                        self.history.iter().for_each(|notice| channel.outbox.queue(notice));
                        worker.commands.wake_requests.add_peer(peer, &channel.outbox);
                        self.channels.insert(peer, channel);
                    }
                    Err(cause) => self.suspect(peer, format!("cannot be watched: {cause}")),
                }
            }
            Command::Lost { peer, why } => {
                self.read(worker, peer);
                self.suspects.entry(peer).or_insert((Instant::now() + SUSPECT_TIME, why));
            }
            Command::Unusable { peer, error } => self.lose(worker, peer, error),
            Command::Deserted { context, rank } => {
                self.handle_notice(worker, Notice::Deserted { context, rank })
            }
            Command::Revoke { team } => {
                self.handle_notice(worker, Notice::Revoked { team, rank: worker.rank })
            }
            Command::Warn { topic, text } => self.handle_notice(worker, Notice::Warning { topic, text }),
            Command::LeaveJob { why } => {
                let notice = self.death_notice(worker, worker.rank, why);
                self.broadcast(notice.clone());
                self.channels.values().for_each(|channel| _ = channel.outbox.flush());
                self.handle_notice(worker, notice);
            }
            Command::Finish => {
                self.finish.note_own_finish(Instant::now());
                self.finish.distant_parent().inspect(|&parent| wireup::connect(worker, parent));
            }
            Command::Stop { failure } => {
                if let Some(why) = failure {
                    self.broadcast(self.death_notice(worker, worker.rank, format!("failed: {why}")));
                }
                return false;
            }
        }
        true
    }

    fn run_timers(&mut self, worker: &Worker) {
        let now = Instant::now();
        let overdue: Vec<_> = self.suspects.extract_if(.., |_, suspect| suspect.0 <= now).collect();
        for (rank, (_, why)) in overdue {
            self.handle_notice(worker, self.death_notice(worker, rank, why));
        }
        self.lost_writers.check(worker, now);
        for ranks in self.finish.take_due(now) {
            self.handle_notice(worker, Notice::Finished { first: ranks.start, last: ranks.end - 1 });
        }
    }

    /// In a job of several hosts, the notice names the dead rank's host.
    fn death_notice(&self, worker: &Worker, rank: usize, why: String) -> Notice {
        match self.hosts.get(&rank).filter(|_| worker.local_size < worker.size) {
            Some(host) => Notice::Dead { rank, why: format!("on {host} {why}") },
            None => Notice::Dead { rank, why },
        }
    }

    fn pass_token(&mut self, worker: &Worker) {
        if !self.finish.has_token() {
            return;
        }
        let Some(parent) = self.finish.parent() else { return self.handle_notice(worker, Notice::Over) };
        if let Some(channel) = self.channels.get(&parent) {
            let announce_within_ms = self.finish.pass_token(Instant::now()).as_millis() as u16;
            channel.outbox.queue(&Notice::Token { announce_within_ms });
        }
    }

    /// Acts on a notice and passes it on, unless it is known already.
    fn handle_notice(&mut self, worker: &Worker, notice: Notice) {
        match &notice {
            _ if self.over => return,
            Notice::Over => {
                self.over = true;
                worker.shutdown.note_job_over();
            }
            Notice::Dead { rank, why } if *rank == worker.rank => {
                let message = format!("this rank has been cut off from the job: rank {rank} {why}");
                let error = Error::caused_by(ErrorKind::PeerFailed, *rank, message);
                links::own_rank_first(worker).for_each(|peer| self.lose(worker, peer, error.clone()));
                return self.disconnect(worker);
            }
            Notice::Dead { rank, why } if self.dead.insert(*rank) => {
                tracing::info!(rank = worker.rank, "rank {rank} {why}");
                worker.observer.remark(&format!("rank {rank} {why}"));
                self.gone.insert(*rank);
                self.finish.note_death(Instant::now());
                self.hang_up(*rank);
                self.lose(
                    worker,
                    *rank,
                    Error::caused_by(ErrorKind::PeerFailed, *rank, format!("rank {rank} {why}")),
                );
                self.watch_successor(worker);
            }
            Notice::Finished { first, last } if (*first..=*last).any(|rank| !self.gone.contains(&rank)) => {
                let new = (*first..=*last).filter(|&rank| self.gone.insert(rank));
                new.for_each(|rank| links::note_finished(worker, rank));
            }
            Notice::Deserted { context, rank } if !self.history.contains(&notice) => {
                worker.peer_status.desert(*context, *rank)
            }
            Notice::Revoked { team, rank } if self.revoked.insert(*team) => {
                links::note_revoked(worker, *team, *rank)
            }
            Notice::Warning { topic, text } if !self.has_warned(*topic) => {
                if worker.rank == 0 {
                    crate::warning::warn(text);
                }
            }
            _ => return,
        }
        self.broadcast(notice);
        worker.activity.wake_callers();
        if self.gone.len() == worker.size {
            self.handle_notice(worker, Notice::Over);
        }
    }

    fn has_warned(&self, of: Topic) -> bool {
        self.history.iter().any(|notice| matches!(notice, Notice::Warning { topic, .. } if *topic == of))
    }

    /// Closes every channel, once the other ranks count this one dead.
    fn disconnect(&mut self, worker: &Worker) {
        self.over = true;
        worker.shutdown.note_job_over();
        while let Some(&peer) = self.channels.keys().min() {
            self.hang_up(peer);
        }
    }

    fn broadcast(&mut self, notice: Notice) {
        self.channels.values().for_each(|channel| channel.outbox.queue(&notice));
        self.history.push(notice);
    }
}
