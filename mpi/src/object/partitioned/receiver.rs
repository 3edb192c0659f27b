//! The receiving side of a partitioned message.

use std::sync::Arc;

use farside::raw;

use super::{Channel, PIECE_LEN, Partitions};
use crate::{
    ffi::{error::Result, status::Status},
    object::{
        compound::Compound,
        datatype::Staged,
        request::{Outcome, Work},
    },
};

/// One start of a receive request.
pub struct Receiving {
    /// A receive for each piece. They come before the memory that they borrow, to be dropped first.
    pieces: Vec<Work>,
    /// How many of the first pieces have arrived, and have more to follow.
    whole_pieces: usize,
    is_delivered: Vec<bool>,
    undelivered: usize,
    /// The source and the tag that the program gave.
    envelope: (i32, i32),
    partitions: Arc<Partitions>,
}

impl Receiving {
    pub fn start(partitions: &Arc<Partitions>, channel: &Channel, envelope: (i32, i32)) -> Result<Work> {
        let receive = |piece| {
            let bytes = partitions.piece(piece);
            let mut room = Staged::origin(partitions.run.start.wrapping_add(bytes.start));
            room.len = bytes.len();
            // SAFETY: the piece lies in the run, which is kept for longer than the receive.
            let request = unsafe {
                raw::start_receive(&channel.team, Some(0), Some(channel.tag(piece)), room.start, room.len)
            }?;
            Ok(Work::Receive { request, room, first_source: 0 })
        };
        Ok(Work::Compound(Box::new(Self {
            pieces: (0..=partitions.last_piece()).map(receive).collect::<Result<_>>()?,
            whole_pieces: 0,
            is_delivered: vec![false; partitions.count],
            undelivered: partitions.count,
            envelope,
            partitions: Arc::clone(partitions),
        })))
    }

    pub fn has_arrived(&mut self, partition: i32) -> Result<bool> {
        let index = self.partitions.index(partition)?;
        let pieces = self.partitions.pieces_of(index);
        // Empty partitions arrive with the message's one empty piece.
        for piece in if pieces.is_empty() { 0..1 } else { pieces } {
            let Some(Outcome { error: None, status, .. }) = self.pieces[piece].advance(false) else {
                return Ok(false);
            };
            // What a message that ends early leaves untouched is known only when the request is complete.
            if status.len() < self.partitions.piece(piece).len() {
                return Ok(false);
            }
        }
        // Programs take the request to be complete once all partitions have arrived. An empty piece may follow those.
        let is_last = self.undelivered == 1 && !self.is_delivered[index];
        if is_last && self.pieces[self.partitions.last_piece()].advance(false).is_none() {
            return Ok(false);
        }
        self.deliver(index, usize::MAX).and(Ok(true))
    }

    /// Unpacks what a partition has of the first `len` bytes. The program may then change it, so this happens once.
    fn deliver(&mut self, partition: usize, len: usize) -> Result<()> {
        let is_delivered = std::mem::replace(&mut self.is_delivered[partition], true);
        self.undelivered -= usize::from(!is_delivered);
        let Some((own, packed)) = self.partitions.copies(partition).filter(|_| !is_delivered) else {
            return Ok(());
        };
        packed.copy_to(&own, packed.len().min(len.saturating_sub(self.partitions.partition(partition).start)))
    }

    /// Gives the outcome of the next piece if it is the message's last, or has failed.
    fn take_piece(&mut self, outcome: Outcome) -> Option<Outcome> {
        let goes_on = self.whole_pieces + 1 < self.pieces.len() && outcome.status.len() == PIECE_LEN;
        if goes_on && outcome.error.is_none() {
            self.whole_pieces += 1;
            return None;
        }
        Some(outcome)
    }
}

impl Compound for Receiving {
    fn advance(&mut self, waits: bool) -> Option<Outcome> {
        let last = loop {
            let outcome = self.pieces[self.whole_pieces].advance(waits)?;
            if let Some(last) = self.take_piece(outcome) {
                break last;
            }
        };
        let len = self.whole_pieces * PIECE_LEN + last.status.len();
        let status = Status::new(self.envelope.0, self.envelope.1, len);
        if last.error.is_some() {
            return Some(Outcome { status, ..last });
        }
        Some(Outcome::of(status, (0..self.partitions.count).try_for_each(|index| self.deliver(index, len))))
    }

    fn wait_for_match(&mut self, stop: &mut dyn FnMut() -> bool) -> bool {
        while self.pieces[self.whole_pieces].wait_for_match(&mut *stop) {
            let outcome = self.pieces[self.whole_pieces].advance(true);
            if outcome.is_none_or(|outcome| self.take_piece(outcome).is_some()) {
                return true;
            }
        }
        false
    }
}
