//! Agreeing on a link. Both ends run the same steps, and go on to the next transport if either one fails.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use socket2::Socket;

use super::dial::call_over_tcp;
use super::handshake::Purpose;
use super::message::{WireupMessage, swap};
use crate::endpoint::control::{Command, Topic};
use crate::endpoint::{Route, Worker, links};
use crate::memory::Process;
use crate::settings::Transport;
use crate::transport::shm::{self, Neighbour};
use crate::transport::verbs::{self, Connection, Verbs};
use crate::transport::{Receiver, Sender, tcp};
use crate::{Error, ErrorKind};

/// A step's result, or the reason why the transport is of no use.
type Step<T> = Result<T, String>;
type Link = (Sender, Receiver, Route);

/// Agrees on a link over a new control connection, and then hands that connection to the helper thread.
pub(super) fn negotiate(worker: &Worker, peer: usize, socket: Socket, dialed: bool) {
    let negotiation = Negotiation { worker, socket: &socket, peer, dialed };
    worker.commands.push(match negotiation.peers_host().and_then(|host| negotiation.run().map(|()| host)) {
        Ok(host) => Command::Adopt { peer, socket, host },
        Err(cause) => Command::Lost { peer, why: format!("went away while connecting: {cause}") },
    });
}

struct Negotiation<'a> {
    worker: &'a Worker,
    socket: &'a Socket,
    peer: usize,
    /// Whether this end made the call.
    dialed: bool,
}

impl Negotiation<'_> {
    /// The name of the peer's host. Only the end that dialed has looked up its address.
    fn peers_host(&self) -> io::Result<String> {
        let own = self.worker.wireup.name();
        if self.socket.local_addr()?.is_unix() {
            return Ok(own.into());
        }
        let theirs = swap(self.socket, Ok((own.as_bytes(), &[])))?.map_err(io::Error::other)?;
        Ok(String::from_utf8_lossy(&theirs.bytes).into())
    }

    /// Installs the best link that works, or fails the endpoint. An error means that the control connection broke.
    fn run(&self) -> io::Result<()> {
        let Self { worker, peer, .. } = *self;
        let (mut reasons, mut no_rdma) = (Vec::new(), None);
        for transport in Transport::ALL {
            let allowed = worker.settings.allows(transport);
            let outcome = match transport {
                _ if !allowed => self
                    .attempt::<()>(Err("FARSIDE_TRANSPORTS leaves it out".into()), |_, _| Err(String::new())),
                Transport::Shm => {
                    self.attempt(self.offer_shm(), |receiver, message| self.accept_shm(receiver, message))
                }
                Transport::Verbs => self.attempt_verbs(),
                Transport::Tcp => self.attempt(self.offer_tcp(), |socket, _| self.accept_tcp(socket)),
            }?;
            match outcome {
                Ok((sender, receiver, route)) => {
                    if let (Transport::Tcp, Some(reason)) = (transport, no_rdma) {
                        worker.warn_once(
                            Topic::NoRdma,
                            format!("TCP is used instead of RDMA to rank {peer}: {reason}"),
                        );
                    }
                    links::install(worker, peer, sender, receiver, route);
                    return Ok(());
                }
                Err(reason) if allowed => {
                    reasons.push(format!("{transport}: {reason}"));
                    if transport == Transport::Verbs && Verbs::is_expected(&worker.settings) {
                        no_rdma = Some(reason);
                    }
                }
                Err(_) => {}
            }
        }
        let message = format!(
            "no transport connects rank {} on {} with rank {peer} on {} ({}). Allow another in FARSIDE_TRANSPORTS",
            worker.rank,
            worker.wireup.published.name,
            worker.wireup.address_of(peer).map_or_else(|_| "its host".into(), |published| published.name),
            reasons.join("; ")
        );
        worker
            .commands
            .push(Command::Unusable { peer, error: Error::caused_by(ErrorKind::PeerFailed, peer, message) });
        Ok(())
    }

    /// Swaps offers, lets `accept` make the link from our half and theirs, and checks that both ends succeeded.
    fn attempt<H>(
        &self,
        offer: Step<Offer<'_, H>>,
        accept: impl FnOnce(H, WireupMessage) -> Step<Link>,
    ) -> io::Result<Step<Link>> {
        let theirs = |reason| format!("at rank {}, {reason}", self.peer);
        let ours =
            offer.as_ref().map(|offer| (&offer.bytes[..], &offer.descriptors[..])).map_err(String::as_str);
        let link = match (swap(self.socket, ours)?, offer) {
            (Ok(message), Ok(offer)) => accept(offer.half, message),
            (_, Err(reason)) => return Ok(Err(reason)),
            (Err(reason), _) => return Ok(Err(theirs(reason))),
        };
        self.agree(link)
    }

    /// Tells the peer whether our end of a link works, and gives the link only if both ends do.
    fn agree(&self, link: Step<Link>) -> io::Result<Step<Link>> {
        let theirs = |reason| format!("at rank {}, {reason}", self.peer);
        let answer = swap(self.socket, link.as_ref().map(|_| (&[][..], &[][..])).map_err(String::as_str))?;
        Ok(link.and_then(|link| answer.map(|_| link).map_err(theirs)))
    }

    fn offer_shm(&self) -> Step<Offer<'_, shm::Receiver>> {
        if !self.socket.local_addr().is_ok_and(|address| address.is_unix()) {
            return Err("the ranks are on different hosts, or cannot pass descriptors".into());
        }
        let worker = self.worker;
        let half = shm::Receiver::new(&worker.arena).map_err(|error| error.to_string())?;
        let [process, address, value] = worker.wireup.cookie.describe();
        let bytes = bytemuck::bytes_of(&[half.offset(), process, address, value]).to_vec();
        Ok(Offer { half, bytes, descriptors: vec![worker.arena.file(), worker.own.doorbell()] })
    }

    fn accept_shm(&self, receiver: shm::Receiver, message: WireupMessage) -> Step<Link> {
        let [ring, cookie @ ..]: [u64; 4] =
            bytemuck::try_pod_read_unaligned(&message.bytes).map_err(|_| "a garbled offer")?;
        let [arena, doorbell]: [OwnedFd; 2] = message
            .descriptors
            .try_into()
            .map_err(|_| "its descriptors did not arrive: raise the limit (ulimit -n)")?;
        let settings = &self.worker.settings;
        let process =
            (settings.cross_memory && settings.shortcuts).then(|| Process::prove(cookie).ok()).flatten();
        let neighbour =
            Arc::new(Neighbour::new(arena, doorbell, process).map_err(|error| error.to_string())?);
        let (sender, receiver) =
            shm::link(receiver, neighbour.clone(), ring, self.worker.rank.cmp(&self.peer))
                .map_err(|error| error.to_string())?;
        let route = Route { transport: Transport::Shm, neighbour: Some(neighbour), connection: None };
        Ok((Sender::Shm(sender), Receiver::Shm(receiver), route))
    }

    /// The ends agree on a port. A further one may be on a network that does not reach the peer's, so the first is tried
    /// after it.
    fn attempt_verbs(&self) -> io::Result<Step<Link>> {
        let Self { worker, peer, .. } = *self;
        let ours = worker.verbs.ports_for_links(worker.size, worker.local_size).map(|ports| [ports as u8]);
        let theirs =
            swap(self.socket, ours.as_ref().map(|ports| (&ports[..], &[][..])).map_err(String::as_str))?;
        let ports = match (ours, theirs) {
            (Ok([ours]), Ok(theirs)) => theirs.bytes.first().map_or(1, |&theirs| theirs.clamp(1, ours)),
            (Err(reason), _) => return Ok(Err(reason)),
            (_, Err(reason)) => return Ok(Err(format!("at rank {peer}, {reason}"))),
        };
        // This gives a rank's two neighbours in a ring different ports.
        let port = worker.rank.midpoint(peer) % usize::from(ports);
        match self.join_queue_pairs(port)? {
            Err(why) if port > 0 => {
                tracing::debug!(peer, port, "links keep to the first port: {why}");
                worker.verbs.keep_to_first_port();
                self.join_queue_pairs(0)
            }
            joined => Ok(joined),
        }
    }

    /// Joining two queue pairs sends no packet. So once both are ready, each end tries the path, and nothing is
    /// entrusted to it before both have said that it works.
    fn join_queue_pairs(&self, port: usize) -> io::Result<Step<Link>> {
        let half = self.worker.queue_pair_on(port);
        let offer = half.map(|half| Offer { bytes: half.address(), half, descriptors: Vec::new() });
        let joined = self.attempt(offer, |half, message| {
            let connection = half.connect(&message.bytes)?;
            let (sender, receiver) = verbs::link(&connection);
            let route = Route { transport: Transport::Verbs, neighbour: None, connection: Some(connection) };
            Ok((Sender::Verbs(sender), Receiver::Verbs(receiver), route))
        })?;
        let Ok(link) = joined else { return Ok(joined) };
        let proven = link.2.connection.as_deref().map_or(Ok(()), Connection::check_path);
        self.agree(proven.map(|()| link))
    }

    /// Data has a socket of its own, so that a full one does not hold up notices or look like a cut link.
    fn offer_tcp(&self) -> Step<Offer<'_, Option<Socket>>> {
        let known = self.socket.peer_addr().ok().and_then(|address| address.as_socket());
        let half =
            self.dialed.then(|| call_over_tcp(self.worker, self.peer, known, Purpose::Data)).transpose()?;
        Ok(Offer { half: half.flatten(), bytes: Vec::new(), descriptors: Vec::new() })
    }

    fn accept_tcp(&self, dialed: Option<Socket>) -> Step<Link> {
        let socket = dialed.or_else(|| self.worker.wireup.data_sockets.lock().remove(&self.peer));
        let socket = socket.ok_or("its call did not arrive")?;
        // The timeout has covered the handshake. Now it would end a link that is full because its reader is stopped.
        let link = socket.set_tcp_user_timeout(None).and_then(|()| tcp::link(socket));
        let (sender, receiver) = link.map_err(|error| error.to_string())?;
        let route = Route { transport: Transport::Tcp, neighbour: None, connection: None };
        Ok((Sender::Tcp(sender), Receiver::Tcp(receiver), route))
    }
}

/// Our half of a link, and what the other end needs to know of it.
struct Offer<'a, H> {
    half: H,
    bytes: Vec<u8>,
    descriptors: Vec<BorrowedFd<'a>>,
}
