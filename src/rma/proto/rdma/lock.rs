//! Taking and releasing a window's lock with the adapter's atomics. [`Claim`] has the protocol.

use bytemuck::Zeroable;
use farside_windows::{Claim, LockMode, LockSnapshot};

use super::keys::Port;
use super::{further_pairs, keys, round_trip};
use crate::Result;
use crate::rma::WindowHeader;
use crate::rma::window::Target;
use crate::transport::verbs::{Action, Connection, RemoteAddress};

/// A sharer's compare-swap fails if another sharer has changed the same word. After this many, the owner is asked.
const ATTEMPTS: usize = 4;

/// The lock on a target's part, as RDMA reaches it.
#[derive(Clone, Copy)]
pub(in crate::rma) struct RemoteLock<'a> {
    target: Target<'a>,
    connection: &'a Connection,
    start: RemoteAddress,
}

impl<'a> RemoteLock<'a> {
    /// `None` unless both adapters have atomics, and the target has registered the lock.
    #[track_caller]
    pub fn of(target: Target<'a>) -> Result<Option<Self>> {
        let (connection, block) = match target.worker().rdma(target.peer).filter(|link| link.has_atomics) {
            None => return Ok(None),
            Some(link) if link.reaches_atomic_domain => {
                (Some(&**link), keys::find_block(target, Port::OfLink)?)
            }
            Some(_) => (further_pairs::for_atomics(target)?, keys::find_block(target, Port::First)?),
        };
        let in_block = std::mem::offset_of!(WindowHeader, lock);
        let usable = connection.filter(|connection| connection.has_atomics).zip(block);
        Ok(usable.map(|(connection, block)| Self { target, connection, start: block.offset(in_block) }))
    }

    /// Makes a claim if the lock seems to be free, and says whether it holds. One that does not must be withdrawn too.
    #[track_caller]
    pub fn claim(self, mode: LockMode) -> Result<Option<(Claim, bool)>> {
        let mut seen = LockSnapshot::zeroed();
        for _ in 0..ATTEMPTS {
            let Some(claim) = Claim::propose(&seen, self.target.window.holder, mode) else { break };
            let (at, expected) = (self.word(claim), seen[claim.word]);
            let old =
                self.step(Action::CompareSwap { at, expected, new: expected + claim.bits }, &mut seen)?;
            if old == expected {
                return Ok(Some((claim, claim.holds(&seen))));
            }
        }
        Ok(None)
    }

    /// The epoch's operations must have been flushed. Returns whether the owner must be told. After an error the claim
    /// may still stand.
    #[track_caller]
    pub fn withdraw(self, claim: Claim) -> Result<bool> {
        let mut seen = LockSnapshot::zeroed();
        self.step(Action::FetchAdd { at: self.word(claim), addend: claim.bits.wrapping_neg() }, &mut seen)?;
        Ok(Claim::is_awaited(&seen))
    }

    fn word(self, claim: Claim) -> RemoteAddress {
        self.start.offset(claim.word * size_of::<u64>())
    }

    /// Runs an atomic and then reads the lock, in one round trip. Returns the atomic's old value.
    #[track_caller]
    fn step(self, action: Action, seen: &mut LockSnapshot) -> Result<u64> {
        let mut old = 0u64;
        let (old_at, seen) = (&raw mut old, std::ptr::from_mut(bytemuck::bytes_of_mut(seen)));
        round_trip(self.target, self.connection, "a window's lock", |ticket| {
            // SAFETY: the adapter is done with both buffers when `round_trip` returns or unwinds.
            let posted = unsafe { self.connection.update_then_read(action, old_at, self.start, seen) };
            posted.inspect(|&posted| *ticket = posted).is_some()
        })?;
        Ok(old)
    }
}
