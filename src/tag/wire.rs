//! The kinds of the tag protocol's frames, and what the words of each one's header mean.

use crate::am::Protocol;

/// `offset` is the tag and `ticket` the identity. Bulk if it is longer than a frame.
pub(super) const EAGER: u8 = Protocol::Tag as u8;
/// As `EAGER`, but the payload is the sender's id for the message, its length, and its address.
pub(super) const READY_TO_SEND: u8 = EAGER + 1;
/// `context` is the sender's id, `ticket` the receiver's, and `offset` the bytes wanted. A payload is the
/// RDMA address and key of the receiver's buffer.
pub(super) const CLEAR_TO_SEND: u8 = EAGER + 2;
/// Bulk, or placed. `ticket` is the receiver's id.
pub(super) const DATA: u8 = EAGER + 3;
/// The sender gave the message up before it was asked for. `ticket` is the receiver's id. If the sender knows of
/// a lost rank, `offset` is that rank plus one, and the payload says what became of it.
pub(super) const WITHDRAWN: u8 = EAGER + 4;
/// `offset` is the credit that comes back.
pub(super) const CREDIT: u8 = EAGER + 5;
/// As `DATA`, but the socket reads the sender's pages in place, and `context` is the sender's id. The receiver acknowledges
/// it by a `CLEAR_TO_SEND` for no bytes. The sender may have given the message up and reused its memory meanwhile, so
/// the data is valid only once an empty `DATA` answers that.
pub(super) const ZERO_COPY_DATA: u8 = EAGER + 6;
/// The payload is part of a subset's description, and `op` is 1 for the last. `ticket` identifies the query.
pub(super) const SUBSET_QUERY: u8 = EAGER + 7;
/// The answer to `SUBSET_QUERY`. `context` is the subset's id.
pub(super) const SUBSET_ID: u8 = EAGER + 8;
/// Asks the receiver to drop an announced message unless it is matched. `ticket` is the sender's id. If `op` is 1,
/// it is for any message whose serial number is `offset`, and `ticket` only names the answer.
pub(super) const CANCEL: u8 = EAGER + 9;
/// The answer to `CANCEL`, with its `ticket`. `op` is 1 if the message was dropped.
pub(super) const CANCELLED: u8 = EAGER + 10;
/// Asks for the data of a message that may be buffered, and that no receive has matched. `ticket` is the sender's id.
pub(super) const UNMATCHED: u8 = EAGER + 14;
/// The answer to `UNMATCHED`, with its `ticket`. It is empty if the sender has given the message up.
pub(super) const UNMATCHED_DATA: u8 = EAGER + 15;
/// As `DATA`, from a sender in GPU memory, but more follows. `offset` is its place in the message.
pub(super) const DATA_PART: u8 = EAGER + 16;
/// A receiver in GPU memory asks for one piece. `context` is the sender's id, `offset` the receiver's, and `ticket` the
/// piece's number. The payload is its start and length, and then an RDMA address and key or zeroes.
pub(super) const ASK: u8 = DATA_PART + 1;
/// Bulk. The answer to an `ASK` with no key, with its `ticket`.
pub(super) const PIECE: u8 = DATA_PART + 2;
/// The answer to an `ASK` with a key, with its `ticket`.
pub(super) const WRITTEN: u8 = DATA_PART + 3;
/// The answer to an `ASK`, with its words, if the sender has given the message up. `gpu` has the kinds after this one.
pub(super) const GONE: u8 = DATA_PART + 4;
