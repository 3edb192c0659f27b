//! Gathers items into a batch for each rank. A sealed batch is sent as one message.

use std::collections::VecDeque;
use std::fmt;

use bytemuck::Pod;
use farside_windows::wording::Count;

use crate::settings::format_size;
use crate::{Error, ErrorKind, Result};

/// The bytes in a batch: its share of `ALL_BATCHES_BYTES`, within these bounds.
const BATCH_BYTES: [usize; 2] = [1 << 10, 32 << 10];
const ALL_BATCHES_BYTES: usize = 4 << 20;
/// The empty batches that are kept for reuse.
const POOL_SIZE: usize = 16;

/// Takes the items that a handler of an [`Exchange`](crate::Exchange) sends.
pub struct Outbox<T> {
    rank: usize,
    /// The items in a full batch.
    pub(super) capacity: usize,
    /// A batch for each rank, which has no memory while it is empty.
    filling: Vec<Vec<T>>,
    /// The ranks whose batches have been begun since the last [`seal_all`](Self::seal_all), and a flag for each rank.
    begun: Vec<usize>,
    is_begun: Vec<bool>,
    /// Sealed batches for other ranks, and for this one.
    outgoing: VecDeque<(usize, Vec<T>)>,
    own: VecDeque<Vec<T>>,
    /// The bytes in `outgoing` and `own`.
    spilled: usize,
    pub(super) spill_limit: usize,
    pool: Vec<Vec<T>>,
    /// A failed `send` ends the run even if the handler ignores it, since an item has been lost.
    pub(super) send_error: Option<Error>,
}

impl<T: Pod> Outbox<T> {
    pub(super) fn new(rank: usize, ranks: usize, spill_limit: usize) -> Self {
        let batch_bytes = (ALL_BATCHES_BYTES / ranks).clamp(BATCH_BYTES[0], BATCH_BYTES[1]);
        Self {
            rank,
            capacity: (batch_bytes / size_of::<T>()).max(1),
            filling: vec![Vec::new(); ranks],
            begun: Vec::new(),
            is_begun: vec![false; ranks],
            outgoing: VecDeque::new(),
            own: VecDeque::new(),
            spilled: 0,
            spill_limit,
            pool: Vec::new(),
            send_error: None,
        }
    }

    /// Sends an item to a rank, which may be this one. It never waits.
    #[inline]
    pub fn send(&mut self, rank: usize, item: T) -> Result<()> {
        match self.filling.get_mut(rank) {
            Some(batch) if batch.len() < batch.capacity() => {
                batch.push(item);
                Ok(())
            }
            _ => self.begin_batch(rank, item, self.spill_limit),
        }
    }

    /// Takes up to `count` items, but stops once a batch is waiting. Returns whether there may be more.
    #[inline]
    pub(super) fn pull_items(
        &mut self,
        items: &mut impl Iterator<Item = (usize, T)>,
        count: usize,
    ) -> Result<bool> {
        for _ in 0..count {
            let Some((rank, item)) = items.next() else { return Ok(false) };
            match self.filling.get_mut(rank) {
                Some(batch) if batch.len() < batch.capacity() => batch.push(item),
                _ => {
                    self.begin_batch(rank, item, usize::MAX)?;
                    if self.has_sealed() {
                        break;
                    }
                }
            }
        }
        Ok(true)
    }

    /// Adds elements for a rank, in as many batches as they need, whatever the spill limit.
    #[inline]
    pub(super) fn extend(&mut self, rank: usize, mut elements: &[T]) -> Result<()> {
        loop {
            if let Some(batch) = self.filling.get_mut(rank) {
                let (fitting, rest) = elements.split_at(elements.len().min(batch.capacity() - batch.len()));
                batch.extend_from_slice(fitting);
                elements = rest;
            }
            let Some((&first, rest)) = elements.split_first() else { return Ok(()) };
            self.begin_batch(rank, first, usize::MAX)?;
            elements = rest;
        }
    }

    #[inline]
    pub(super) fn check_spill_limit(&mut self) -> Result<()> {
        if self.spilled > self.spill_limit { Err(self.over_spill_limit()) } else { Ok(()) }
    }

    #[cold]
    fn over_spill_limit(&mut self) -> Error {
        let message = format!(
            "the handlers on rank {} have sent more than {} that no rank has taken yet. Send less for each item, or \
             pass the work to another run as its items, or raise `Exchange::spill_limit`",
            self.rank,
            format_size(self.spill_limit as u64)
        );
        self.send_error.get_or_insert(Error::new(ErrorKind::Limit, message)).clone()
    }

    #[inline(never)]
    fn begin_batch(&mut self, rank: usize, item: T, limit: usize) -> Result<()> {
        let ranks = self.filling.len();
        let Some(full) = self.filling.get(rank) else {
            let message =
                format!("an item was sent to rank {rank}, but the team has {}", Count(ranks, "rank"));
            return Err(self.send_error.get_or_insert(Error::new(ErrorKind::InvalidRank, message)).clone());
        };
        if !full.is_empty() && self.spilled + size_of_val(&full[..]) > limit {
            return Err(self.over_spill_limit());
        }
        self.seal(rank);
        if !std::mem::replace(&mut self.is_begun[rank], true) {
            self.begun.push(rank);
        }
        self.filling[rank] = self.pool.pop().unwrap_or_else(|| Vec::with_capacity(self.capacity));
        self.filling[rank].push(item);
        Ok(())
    }

    fn seal(&mut self, rank: usize) {
        let batch = std::mem::take(&mut self.filling[rank]);
        self.spilled += size_of_val(&batch[..]);
        match batch.len() {
            0 => {}
            _ if rank == self.rank => self.own.push_back(batch),
            _ => self.outgoing.push_back((rank, batch)),
        }
    }

    /// Seals the batches that are not full, and returns whether there were any.
    pub(super) fn seal_all(&mut self) -> bool {
        let any = !self.begun.is_empty();
        while let Some(rank) = self.begun.pop() {
            self.is_begun[rank] = false;
            self.seal(rank);
        }
        any
    }

    pub(super) fn has_sealed(&self) -> bool {
        self.spilled > 0
    }

    pub(super) fn has_outgoing(&self) -> bool {
        !self.outgoing.is_empty()
    }

    pub(super) fn is_half_full(&self) -> bool {
        self.spilled > self.spill_limit / 2
    }

    pub(super) fn take_outgoing(&mut self) -> Option<(usize, Vec<T>)> {
        self.outgoing.pop_front().inspect(|(_, batch)| self.spilled -= size_of_val(&batch[..]))
    }

    pub(super) fn take_own(&mut self) -> Option<Vec<T>> {
        self.own.pop_front().inspect(|batch| self.spilled -= size_of_val(&batch[..]))
    }

    pub(super) fn recycle(&mut self, mut batch: Vec<T>) {
        if self.pool.len() < POOL_SIZE && batch.capacity() > 0 {
            batch.clear();
            self.pool.push(batch);
        }
    }

    /// Drops every item.
    pub(super) fn clear(&mut self) {
        *self = Self::new(self.rank, self.filling.len(), self.spill_limit);
    }
}

impl<T> fmt::Debug for Outbox<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox").field("spilled", &self.spilled).finish_non_exhaustive()
    }
}
