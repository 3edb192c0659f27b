//! Making a connection: joining a queue pair to its peer's, and trying the path between them.

use std::sync::Arc;

use super::adapter::Adapter;
use super::address::Address;
use super::connection::Connection;
use super::sys::{Action, QueuePair};

/// A queue pair that waits to learn its peer's address.
pub(crate) struct Unconnected {
    pair: QueuePair,
    address: Address,
    adapter: Arc<Adapter>,
}

impl Unconnected {
    /// `first` is the rank's first adapter.
    pub fn new(adapter: &Arc<Adapter>, first: &Adapter) -> Result<Self, String> {
        let pair = adapter.new_queue_pair().map_err(|error| error.to_string())?;
        let (port, limits) = (&adapter.port, &adapter.registrar.domain.device.limits);
        let address = Address {
            fabric: port.fabric,
            lid: port.lid,
            needs_global_route: port.needs_global_route,
            mtu: adapter.options.mtu.map_or(port.mtu, |mtu| mtu.min(port.mtu)),
            max_message_size: port.max_message_size.min(1 << 30) as u32,
            gids: adapter.gids.clone(),
            queue_pair: pair.number(),
            // With a random first sequence number, a late packet for an earlier queue pair of this number is rejected.
            send_psn: getrandom::u32().unwrap_or(0) >> 8,
            reads_issued: limits.reads_issued,
            reads_served: limits.reads_served,
            has_atomics: limits.atomics,
            port: adapter.index as u8,
            is_in_atomic_domain: adapter.index == 0
                || (adapter.has_global_atomics() && first.has_global_atomics()),
            flush_word: adapter.flush_word.registration.remote(),
        };
        Ok(Self { pair, address, adapter: adapter.clone() })
    }

    /// What the peer must pass to its own [`connect`](Self::connect).
    pub fn address(&self) -> Vec<u8> {
        self.address.encode()
    }

    /// Joins the queue pair to itself, so that the adapter works on its own rank's memory.
    pub fn connect_to_self(self) -> Result<Arc<Connection>, String> {
        let address = self.address();
        let connection = self.connect(&address)?;
        connection.check_path().map(|()| connection)
    }

    pub fn connect(self, peer: &[u8]) -> Result<Arc<Connection>, String> {
        let Self { pair, address, adapter } = self;
        let peer = Address::decode(peer).ok_or("a garbled offer")?;
        let path = address.path_to(&peer)?;
        let route = match path.global {
            Some((index, gid)) => format!("from GID {index} of {} to {}", adapter.port, gid.to_canonical()),
            None => format!("from {} to LID {}", adapter.port, path.lid),
        };
        pair.connect(&path, adapter.path_options)
            .map_err(|cause| format!("there is no path {route}: {cause}. {ROUTE_REMEDY}"))?;
        tracing::debug!(mtu = path.mtu, "connected a queue pair {route}");

        let (number, status) = (pair.number(), adapter.add_connection(pair)?);
        Ok(Arc::new(Connection {
            adapter,
            has_atomics: address.has_atomics && peer.has_atomics,
            reaches_atomic_domain: address.has_atomics && peer.has_atomics && peer.is_in_atomic_domain,
            ports: [address.port, peer.port],
            number,
            status,
            route,
            flush_word: peer.flush_word,
            max_message_size: address.max_message_size.min(peer.max_message_size) as usize,
            flushed_at: 0.into(),
            has_ordered_writes: false.into(),
        }))
    }
}

const ROUTE_REMEDY: &str = "Check the network, or set FARSIDE_VERBS_DEVICE or FARSIDE_VERBS_GID";

impl Connection {
    /// Blocks until a read has been to the peer and back, which takes seconds if the path is broken.
    pub fn check_path(&self) -> Result<(), String> {
        let mut request_id = None;
        self.poll_until(|| {
            // SAFETY: the result goes to the scratch word.
            request_id = request_id
                .or_else(|| unsafe { self.access_word(Action::Read(self.flush_word), std::ptr::null_mut()) });
            request_id.is_some_and(|request_id| self.has_completed(request_id))
        });
        self.failure().map_or(Ok(()), |why| Err(format!("{why}, on the path {}. {ROUTE_REMEDY}", self.route)))
    }
}
