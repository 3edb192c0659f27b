//! Credit, which bounds the bytes of eager messages that may wait at a receiver.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use super::wire::CREDIT;
use super::{Envelope, Tags};
use crate::am::{Data, Header};

/// What a buffered message costs beside its bytes.
const OVERHEAD: usize = 128;

#[derive(Default)]
pub(super) struct Credit {
    /// The bytes that our eager messages may still occupy at the peer.
    spent: AtomicUsize,
    /// The bytes of the peer's eager messages that we have freed and not yet reported. Changed under the state's lock.
    owed: AtomicUsize,
    /// How many of our messages to the peer have had serial numbers. It is here to share the cache line that a send uses.
    pub numbered: AtomicU32,
}

impl Tags {
    #[inline]
    pub(super) fn spend(&self, peer: usize, len: usize) -> bool {
        let limit = self.worker.settings.eager_budget + self.credit_batch;
        let within_limit = |spent| Some(spent + len + OVERHEAD).filter(|&spent| spent <= limit);
        self.credit.get(peer).spent.fetch_update(Relaxed, Relaxed, within_limit).is_ok()
    }

    /// Credit may have come since anybody last polled.
    #[cold]
    pub(super) fn poll_and_spend(&self, peer: usize, len: usize) -> bool {
        self.worker.poll() && self.spend(peer, len)
    }

    #[inline]
    pub(super) fn refund(&self, envelope: Envelope) {
        let owed = &self.credit.get(envelope.source).owed;
        let total = owed.load(Relaxed) + envelope.len + OVERHEAD;
        let due = total >= self.credit_batch;
        owed.store(if due { 0 } else { total }, Relaxed);
        if due {
            let header = Header { kind: CREDIT, offset: total as u64, ..Header::default() };
            // If the sender is lost, it needs no credit.
            let _ = self.worker.send_now(envelope.source, header, Data::NONE);
        }
    }

    /// Takes back credit that a receiver has returned.
    pub(super) fn repay(&self, peer: usize, bytes: usize) {
        let repay = |spent: usize| Some(spent.saturating_sub(bytes));
        let _ = self.credit.get(peer).spent.fetch_update(Relaxed, Relaxed, repay);
    }
}
