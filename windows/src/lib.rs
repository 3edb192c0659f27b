//! The parts of Farside's windows that do no I/O: the heap allocator, data layouts, epoch rules, and the
//! lock, fence, post/start/complete/wait and agreement protocols.
//!
//! This crate is an internal of `farside`, which needs one exact version of it. Any release may change anything that
//! `farside` does not export.
//!
//! Nothing here waits for a peer. A call says whether it succeeded, and the runtime decides how to wait and
//! when a peer is dead. [`LockWord`], [`Stripes`], [`PscwCounters`] and [`BarrierSlot`] live in shared memory, where all zeroes is
//! their initial state. Under `--cfg loom` the same code runs on loom's atomics.
#![forbid(unsafe_code)]

mod agreement;
mod allocator;
mod epochs;
mod layout;
pub mod lock;
mod pscw_counters;
mod pscw_messages;
mod shm_barrier;
mod stripes;
pub mod wording;

pub use agreement::{Agreement, AgreementMessage, Vote};
pub use allocator::{Allocator, Block};
pub use epochs::{Access, Epoch, EpochError, Epochs, Ranks};
pub use layout::{Cursor, Entry, Layout, LayoutError, Loop, Row, Runs, Walk, zip_rows};
pub use lock::{Arbiter, Claim, LockMode, LockSnapshot, LockWord, Outcome};
pub use pscw_counters::{PscwConsumed, PscwCounters, PscwNotice, PscwSent};
pub use pscw_messages::PscwMessages;
pub use shm_barrier::{BarrierSlot, ShmBarrier};
pub use stripes::Stripes;

#[cfg(loom)]
use loom::sync::atomic;
#[cfg(not(loom))]
use std::sync::atomic;
