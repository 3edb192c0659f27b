//! The receiving halves of a rank's RDMA links. A poll looks only at those that have had a completion, or whose ring is
//! polled, so its cost does not follow their number.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use parking_lot::Mutex;

use super::link::Receiver;
use crate::transport::{Handled, Header, Payload, Polled};

/// The peers whose connections have had a completion since the last poll.
#[derive(Default)]
struct Announced {
    peers: Mutex<Vec<usize>>,
    /// Changed under the lock.
    has_peers: AtomicBool,
}

/// How an adapter tells the set of one link.
pub(super) struct Announcement {
    peer: usize,
    is_made: AtomicBool,
    list: Arc<Announced>,
}

impl Announcement {
    pub fn make(&self) {
        if !self.is_made.swap(true, AcqRel) {
            let mut peers = self.list.peers.lock();
            peers.push(self.peer);
            self.list.has_peers.store(true, Release);
        }
    }
}

struct Link {
    receiver: Receiver,
    announcement: Arc<Announcement>,
    /// Whether the link is in [`LinkSet::due`].
    is_due: bool,
}

#[derive(Default)]
pub(crate) struct LinkSet {
    /// By peer.
    links: Vec<Option<Box<Link>>>,
    /// The peers whose links the next poll looks at.
    due: Vec<usize>,
    announced: Arc<Announced>,
}

impl LinkSet {
    /// Whether there has never been a link.
    #[inline]
    pub fn is_unused(&self) -> bool {
        self.links.is_empty()
    }

    pub fn add(&mut self, peer: usize, receiver: Receiver) {
        let announcement =
            Arc::new(Announcement { peer, is_made: false.into(), list: self.announced.clone() });
        let no_completion_is_handled = receiver.connection.adapter.state.lock();
        let _ = receiver.connection.status.received.announcement.set(announcement.clone());
        drop(no_completion_is_handled);
        self.links.resize_with(self.links.len().max(peer + 1), || None);
        self.links[peer] = Some(Box::new(Link { receiver, announcement, is_due: true }));
        self.due.push(peer);
    }

    pub fn remove(&mut self, peer: usize) {
        self.links.get_mut(peer).map(Option::take);
    }

    /// Delivers frames with their senders. Also returns the peer of a broken link, which the caller removes, and the cause.
    pub fn poll(
        &mut self,
        deliver: &mut dyn FnMut(usize, &Header, &mut Payload<'_>) -> Handled,
    ) -> (Polled, Option<(usize, io::Error)>) {
        if self.announced.has_peers.load(Acquire) {
            self.take_announced();
        }
        let (mut polled, mut broken) = (Polled::Idle, None);
        self.due.retain(|&peer| {
            let Some(link) = &mut self.links[peer] else { return false };
            if broken.is_none() {
                match link.receiver.poll(|header, payload| deliver(peer, header, payload)) {
                    Ok(outcome) => {
                        link.is_due = outcome != Polled::Idle || link.receiver.needs_polling();
                        polled = polled.max(outcome);
                    }
                    Err(cause) => broken = Some((peer, cause)),
                }
            }
            link.is_due
        });
        // The links after a broken one have yet to be polled.
        (if broken.is_some() { polled.max(Polled::Stalled) } else { polled }, broken)
    }

    fn take_announced(&mut self) {
        let mut peers = self.announced.peers.lock();
        self.announced.has_peers.store(false, Release);
        for peer in peers.drain(..) {
            if let Some(link) = &mut self.links[peer] {
                // The swap makes whatever came before a further announcement visible.
                link.announcement.is_made.swap(false, AcqRel);
                self.due.extend((!std::mem::replace(&mut link.is_due, true)).then_some(peer));
            }
        }
    }
}

#[cfg(all(test, feature = "verbs"))]
mod tests {
    use std::time::{Duration, Instant};

    use super::super::region_table::RegionTable;
    use super::super::{Adapter, Unconnected, link, tests_have_device};
    use super::*;
    use crate::memory::Span;
    use crate::settings::VerbsSettings;
    use crate::transport::LinkSender;

    #[test]
    fn a_poll_among_a_thousand_links_looks_only_at_those_with_a_frame() {
        if !tests_have_device() {
            return;
        }
        let adapter = Adapter::open(0, &VerbsSettings::default(), 0, RegionTable::new(drop)).unwrap();
        let (mut set, mut senders) = (LinkSet::default(), Vec::new());
        for peer in 0..1000 {
            let connection =
                Unconnected::new(&adapter, &adapter).and_then(Unconnected::connect_to_self).unwrap();
            let (sender, receiver) = link(&connection);
            set.add(peer, receiver);
            senders.push((sender, connection));
        }
        // Gives the senders of the frames, and the number of links that it has looked at.
        let mut poll = || {
            let (before, mut heard) = (adapter.work().links_polled, Vec::new());
            adapter.poll();
            assert!(set.poll(&mut |peer, _, _| (heard.push(peer), Handled::Done).1).1.is_none());
            (heard, adapter.work().links_polled - before)
        };
        assert_eq!(poll(), (vec![], 1000), "a new link is looked at once");
        let deadline = Instant::now() + Duration::from_secs(60);
        for peer in [0, 517, 999] {
            assert_eq!(poll(), (vec![], 0));
            let (sender, connection) = &mut senders[peer];
            assert!(sender.send(&Header::default(), Span::EMPTY, &mut 0) && sender.push());
            connection.post_deferred();
            let mut polls = std::iter::repeat_with(&mut poll).take_while(|_| Instant::now() < deadline);
            assert_eq!(polls.find(|(heard, _)| !heard.is_empty()), Some((vec![peer], 1)));
            assert!(poll().1 <= 1);
        }
    }
}
