//! Long puts and gets, split over all the ports of a rank that has several to itself.
//!
//! Nothing orders one queue pair against another. So the link is flushed before the stripes start, and those on further
//! ports have reached their memory when the call returns. Whatever orders or flushes the link then covers them too.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::{Destination, further_pairs, keys};
use crate::rma::op::Direction;
use crate::rma::window::Target;
use crate::transport::verbs::{self, Access, Connection, Piece, Registration};
use crate::{Error, ErrorKind, Result};

/// A shorter stripe would not pay for the wait.
const SHORTEST_STRIPE: usize = 1 << 20;
pub(super) const STRIPED_FROM: usize = 2 * SHORTEST_STRIPE;
const STRIPE_ALIGNMENT: usize = 4096;
/// The most queue pairs on further ports that a rank makes or accepts. With more peers than that, they use the links.
pub(super) const MAX_CONNECTIONS: usize = 128;

/// The queue pairs to one peer on the ports that its link is not on.
#[derive(Default)]
pub(super) struct StripeConnections {
    /// Only the ports that both ranks have, and that reach each other.
    outgoing: OnceLock<Vec<Arc<Connection>>>,
    connecting: Mutex<()>,
    pub incoming: Mutex<Vec<Arc<Connection>>>,
}

impl StripeConnections {
    /// Ends the peer's access to this rank's memory, and ours to its.
    pub fn close(&self) {
        self.incoming.lock().clear();
        for connection in self.outgoing.get().into_iter().flatten() {
            connection.close("the rank has been lost");
        }
    }
}

#[track_caller]
fn connections<'a>(target: Target<'a>, link: &Connection) -> Result<&'a [Arc<Connection>]> {
    let (worker, state) = (target.worker(), &target.state().rdma.stripes);
    let _one_thread = state.connecting.lock();
    if state.outgoing.get().is_none() {
        let mut made = Vec::new();
        for index in 0..worker.verbs.own_ports(worker.local_size) as u8 - 1 {
            if worker.verbs.stripe_connections.fetch_add(1, Relaxed) < MAX_CONNECTIONS {
                let ports = link.ports.map(|taken| index + u8::from(index >= taken));
                made.extend(further_pairs::connect(target, ports)?);
            }
        }
        let _ = state.outgoing.set(made);
    }
    Ok(state.outgoing.get().map_or(&[][..], Vec::as_slice))
}

/// A stripe on a further port. However it is dropped, the adapter is then done with its memory.
struct Stripe<'a> {
    connection: &'a Connection,
    link: &'a Connection,
    region: Option<Arc<Registration>>,
    unposted: Option<Piece>,
    /// The request whose completion shows that the stripe has arrived.
    flush: Option<u64>,
}

impl Stripe<'_> {
    /// Posts what fits, and returns whether the stripe has arrived or failed.
    ///
    /// # Safety
    /// The piece stays valid until the stripe is dropped.
    unsafe fn advance(&mut self, direction: verbs::Direction) -> bool {
        if let Some(piece) = self.unposted {
            let mut left = &mut [piece][..];
            // SAFETY: by the contract.
            unsafe { self.connection.transfer(direction, &mut left, self.region.as_ref(), &mut 0) };
            self.unposted = left.first().copied();
        }
        if self.unposted.is_none() && self.flush.is_none() {
            self.flush = self.connection.flush();
        }
        self.has_arrived() || self.connection.failure().is_some()
    }

    fn has_arrived(&self) -> bool {
        self.flush.is_some_and(|flush| self.connection.has_completed(flush))
    }
}

impl Drop for Stripe<'_> {
    fn drop(&mut self) {
        if self.has_arrived() {
            return;
        }
        if !self.connection.linger() {
            self.connection.close("the RDMA connection was cut to stop a transfer that had been given up");
        }
        // Nobody knows how much has arrived, so the peer fails as it would with its link.
        self.connection.failure().inspect(|why| self.link.close(why));
    }
}

/// # Safety
/// The buffer must stay valid until the operation is complete locally.
#[cold]
#[track_caller]
pub(super) unsafe fn copy(
    to: Destination<'_>,
    direction: Direction,
    offset: usize,
    local: *mut u8,
    len: usize,
) -> Result<()> {
    let (target, mut ports) = (to.target, Vec::new());
    let all = if target.window.gpu.is_none() { connections(target, to.connection)? } else { &[] };
    // A transfer that is too short for all the ports uses other ones for each peer.
    for connection in all.iter().cycle().skip(target.peer % all.len().max(1)).take(all.len()) {
        if ports.len() + 1 < len / SHORTEST_STRIPE {
            ports.extend(
                keys::on_port(target, connection.ports[1])?.map(|base| (&**connection, base.offset(offset))),
            );
        }
    }
    if ports.is_empty() {
        // SAFETY: the contract is the same.
        return unsafe { to.copy(direction, local, len) };
    }
    let (verb, access) = match direction {
        Direction::Put => (verbs::Direction::Write, Access::Source),
        Direction::Get => (verbs::Direction::Read, Access::Sink),
    };
    let each = len / (ports.len() + 1) / STRIPE_ALIGNMENT * STRIPE_ALIGNMENT;
    let first = len - each * ports.len();
    target.window.revoke_on_timeout(super::flush(target))?;
    let mut stripes = Vec::new();
    for ((connection, remote), start) in ports.into_iter().zip((first..).step_by(each)) {
        let piece = Piece { local: local.wrapping_add(start), remote: remote.offset(start), len: each };
        // SAFETY: the caller vouches for the buffer, and the stripes are dropped before this returns.
        unsafe {
            let region = connection.adapter.region_for(piece.local, each, access);
            let mut stripe =
                Stripe { connection, link: to.connection, region, unposted: Some(piece), flush: None };
            stripe.advance(verb);
            stripes.push(stripe);
        }
    }
    // SAFETY: as above.
    unsafe { to.copy(direction, local, first) }?;
    // SAFETY: as above.
    let advance = || stripes.iter_mut().fold(true, |all, stripe| unsafe { stripe.advance(verb) } & all);
    let wait = target.wait("a transfer over several ports").for_adapter();
    target.window.revoke_on_timeout(target.worker().wait_until(wait, advance))?;
    let Some(failed) = stripes.iter().find(|stripe| !stripe.has_arrived()) else { return Ok(()) };
    let (peer, why) = (target.peer, failed.connection.failure().unwrap_or_default());
    Err(Error::caused_by(
        ErrorKind::PeerFailed,
        peer,
        format!("cannot reach the adapter of rank {peer}: {why}"),
    ))
}
