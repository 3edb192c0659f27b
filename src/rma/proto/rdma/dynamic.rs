//! Puts and gets on a dynamic window.
//!
//! An origin asks for the key of each attached region that it uses, and the owner notes who has it. RDMA with a key that
//! is no longer valid would break the connection. So a detach first has those ranks give the key up, and their later
//! operations go as messages, which the owner refuses.
//!
//! A rank that is stopped cannot answer, and may be waiting for the owner to continue it. So the detach goes on without
//! it after a while. The request stays first in that rank's queue, and a correct program does not use the region again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::keys::{self, KeyReply};
use super::{Destination, await_messages};
use crate::am::{Data, Header, ReplyBuffer, Request};
use crate::endpoint::{Awaited, Wait};
use crate::rma::op::Direction;
use crate::rma::proto::am;
use crate::rma::target::ServeError;
use crate::rma::window::Target;
use crate::rma::{LocalWindow, Rma, wire};
use crate::transport::verbs::{Adapter, CANCEL_GRACE_PERIOD, LazyRegion, RemoteAddress};
use crate::{ErrorKind, Result};

/// The keys of one dynamic window. Ranks are counted in the whole job.
#[derive(Default)]
pub(in crate::rma) struct DynamicKeys {
    /// This rank's regions whose keys have been asked for, by their start.
    exposed: Mutex<FxHashMap<usize, ExposedRegion>>,
    known: Mutex<KnownRegions>,
}

pub(in crate::rma) struct ExposedRegion {
    start: usize,
    region: LazyRegion,
    holders: FxHashSet<usize>,
}

#[derive(Default)]
struct KnownRegions {
    /// By owner and start. An operation keeps a clone until it has posted all its work requests.
    regions: BTreeMap<(usize, usize), Arc<PeerRegion>>,
    /// The regions that have been detached while an operation was being posted, by owner.
    leaving: FxHashMap<usize, Arc<PeerRegion>>,
    revocations: u64,
}

struct PeerRegion {
    end: usize,
    /// `None` if the owner could not register it.
    key: Option<u32>,
}

impl DynamicKeys {
    /// The known region that has the address.
    fn find(&self, peer: usize, address: usize) -> Option<Arc<PeerRegion>> {
        let known = self.known.lock();
        let (_, region) = known.regions.range((peer, 0)..=(peer, address)).next_back()?;
        (address < region.end).then(|| region.clone())
    }

    /// Stops giving out the key of a region that has been detached. The caller must [revoke](ExposedRegion::revoke) it.
    pub fn withdraw(&self, start: usize) -> Option<ExposedRegion> {
        self.exposed.lock().remove(&start)
    }

    /// Deregisters every region, once no rank uses the window.
    pub fn close(&self) {
        self.exposed.lock().clear();
    }
}

impl PeerRegion {
    fn key_for(&self, address: usize, len: usize) -> Option<u32> {
        self.key.filter(|_| len <= self.end - address)
    }
}

/// Whether a range lies in one region that RDMA can reach.
#[track_caller]
pub(super) fn has_key(target: Target<'_>, address: usize, len: usize) -> Result<bool> {
    let state = &target.window.local.state;
    if let Some(region) = state.dynamic_keys.find(target.peer, address) {
        return Ok(region.key_for(address, len).is_some());
    }
    let revocations = state.dynamic_keys.known.lock().revocations;
    let reply = match keys::ask(target, keys::ATTACHED, address) {
        // That is the refusal of an earlier operation, which its own completion must report.
        Err(error) if error.kind() == ErrorKind::OutOfBounds => {
            state.pending_error.set(error);
            return Ok(false);
        }
        reply => reply?,
    };
    let (start, end) = (reply.address as usize, reply.address.saturating_add(reply.len) as usize);
    let mut known = state.dynamic_keys.known.lock();
    // A revocation may have come between the reply and here.
    if !(start..end).contains(&address) || known.revocations != revocations {
        return Ok(false);
    }
    let region = || Arc::new(PeerRegion { end, key: reply.base().map(|base| base.key) });
    let region = known.regions.entry((target.peer, start)).or_insert_with(region);
    Ok(address < region.end && region.key_for(address, len).is_some())
}

/// # Safety
/// The buffer must stay valid until the operation is complete locally.
#[track_caller]
pub(super) unsafe fn copy(
    target: Target<'_>,
    direction: Direction,
    address: usize,
    local: *mut u8,
    len: usize,
) -> Result<()> {
    // A revocation holds up the owner's later messages while the region is in use, so this wait comes first.
    await_messages(target)?;
    let region = target.window.local.state.dynamic_keys.find(target.peer, address);
    let key = region.as_ref().and_then(|region| region.key_for(address, len));
    // SAFETY: the caller vouches for the buffer, and the owner keeps the range registered while we have `region`.
    unsafe {
        if let (Some(key), Some(connection)) = (key, target.worker().rdma(target.peer)) {
            let remote = RemoteAddress { address: address as u64, key };
            return Destination { target, connection, remote }.copy(direction, local, len);
        }
        drop(region);
        match direction {
            Direction::Put => am::put(target, address, local, len),
            Direction::Get => am::get(target, address, local, len),
        }
    }
}

pub(super) fn serve_key(adapter: &Adapter, window: &LocalWindow, from: usize, address: usize) -> KeyReply {
    let Some(range) = window.attached_at(address) else { return KeyReply::default() };
    let mut exposed = window.state.dynamic_keys.exposed.lock();
    let ExposedRegion { region, holders, .. } = exposed.entry(range.start).or_insert_with(|| ExposedRegion {
        start: range.start,
        // SAFETY: attached memory is open to peers until it is detached or the window is retired. Both drop the region.
        region: unsafe { LazyRegion::new(std::ptr::with_exposed_provenance_mut(range.start), range.len()) },
        holders: FxHashSet::default(),
    });
    holders.insert(from);
    let register =
        || region.remote(adapter).inspect_err(|error| adapter.warn_of_unreachable_window(error)).ok();
    let is_on_host = window.gpu_at(std::ptr::without_provenance(address)).is_none();
    let mut reply = KeyReply::new(is_on_host.then(register).flatten(), range.len());
    reply.address = range.start as u64;
    reply
}

/// Forgets a region of the sender's. The reply follows this rank's RDMA to that region on their queue pair.
pub(in crate::rma) fn serve_revocation(
    window: &LocalWindow,
    from: usize,
    start: usize,
) -> Result<(), ServeError> {
    let known = &mut *window.state.dynamic_keys.known.lock();
    known.revocations += 1;
    let region = known.leaving.remove(&from).or_else(|| known.regions.remove(&(from, start)));
    match region.map(Arc::try_unwrap) {
        Some(Err(in_use)) => {
            known.leaving.insert(from, in_use);
            Err(ServeError::Busy)
        }
        _ => Ok(()),
    }
}

impl ExposedRegion {
    /// Gives the ranks that have the key a while to give it up, and deregisters the region even if some have not.
    #[track_caller]
    pub fn revoke(self, layer: &Rma, window: u64) -> Result<()> {
        let header = Header {
            kind: wire::REVOKE_KEY,
            context: window,
            offset: self.start as u64,
            ..Header::default()
        };
        let mut sent = Vec::new();
        for &peer in &self.holders {
            let request = Request::new(header, Data::NONE, Some(ReplyBuffer::Discard));
            // This fails only for a lost peer, whose queue pair is gone.
            let number = layer.am.request(peer, Request { may_be_overtaken: true, ..request });
            sent.extend(number.map(|number| (peer, number)));
        }
        let deadline = Instant::now() + CANCEL_GRACE_PERIOD;
        for (peer, number) in sent {
            let wait = Wait::new("the end of RDMA to detached memory", Awaited::Service(peer));
            let is_over = || layer.am.requests(peer).is_complete(number) || Instant::now() > deadline;
            match layer.worker.wait_until(wait, is_over) {
                Err(error) if error.kind() == ErrorKind::Timeout => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }
}
