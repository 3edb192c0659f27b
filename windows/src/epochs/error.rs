//! What a refused call is told.

use std::fmt;

/// An epoch that is open on a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Epoch {
    /// A fence that operations have followed.
    Fence,
    /// From start to complete.
    Start,
    /// From post to wait.
    Post,
    /// A lock on this rank.
    Lock(usize),
    /// A shared lock on every rank.
    LockAll,
}

impl Epoch {
    fn closing_call(self) -> &'static str {
        match self {
            Self::Fence => "fence",
            Self::Start => "complete",
            Self::Post => "wait",
            Self::Lock(_) => "unlock",
            Self::LockAll => "unlock-all",
        }
    }

    fn opening_call(self) -> &'static str {
        match self {
            Self::Fence => "fence",
            Self::Start => "start",
            Self::Post => "post",
            Self::Lock(_) => "lock",
            Self::LockAll => "lock-all",
        }
    }
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fence => f.write_str("a fence epoch with operations in it"),
            Self::Start => f.write_str("an access epoch"),
            Self::Post => f.write_str("an exposure epoch"),
            Self::Lock(target) => write!(f, "a lock epoch on rank {target}"),
            Self::LockAll => f.write_str("a lock-all epoch"),
        }
    }
}

/// A call that the epoch rules do not allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum EpochError {
    /// The window has no such rank.
    #[error("rank {rank} is out of range; the window has {}", crate::wording::AllRanks(*ranks))]
    NoSuchRank {
        /// The rank that was named.
        rank: usize,
        /// How many the window has.
        ranks: usize,
    },
    /// An operation came outside any epoch that covers its target.
    #[error(
        "cannot access rank {target}: no open epoch covers it; first call fence, lock-all, lock on that rank, \
         or start with a group that includes it"
    )]
    NoAccess {
        /// The operation's target.
        target: usize,
    },
    /// The call cannot be made inside an epoch that is open.
    #[error("cannot {call} while {open} is open; first call {}", open.closing_call())]
    StillOpen {
        /// What was asked.
        call: &'static str,
        /// What stands in the way.
        open: Epoch,
    },
    /// The call would open an epoch on a window that has none.
    #[error("cannot {call}: the window was made always open, and has no epochs; use a flush or a fence")]
    AlwaysOpen {
        /// What was asked.
        call: &'static str,
    },
    /// The call would close an epoch that is not open.
    #[error("cannot {} without {needed}; first call {}", needed.closing_call(), needed.opening_call())]
    NotOpen {
        /// The epoch that the call closes.
        needed: Epoch,
    },
    /// A flush, or another call that needs a lock, came without one.
    #[error(
        "this call needs a lock on {}, and none is held; first call lock or lock-all",
        target.map_or("some rank".into(), |rank| format!("rank {rank}"))
    )]
    NotPassive {
        /// The rank that was named, if any.
        target: Option<usize>,
    },
}
