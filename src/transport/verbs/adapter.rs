//! An open port, with the completion queue and the buffers that all its connections share.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::connection::ConnectionStatus;
use super::counters::Work;
use super::credits::INITIAL_WINDOW;
use super::discovery::PortList;
use super::memlock::Memlock;
use super::pool::{Buffer, Pool, Slab};
use super::posting::Posting;
use super::queue_sizes::QueueSizes;
use super::receive_buffers::{OWN_DEPTH, ReceiveBuffers};
use super::region_table::RegionTable;
use super::registration::{Registrar, Usage};
use super::result_slots::{ResultSlots, SLOT_BYTES};
use super::ring::RingCounts;
use super::selection::{Fabric, Gid, Port, choose_partition, choose_port, offered_gids};
use super::send_queue::{SendQueue, SendResources};
use super::sys::{
    Access, Capacity, CompletionQueue, LocalRange, PathOptions, ProtectionDomain, QueuePair,
    SharedReceiveQueue,
};
use super::topology;
use crate::settings::VerbsSettings;
use crate::{Error, ErrorKind, Result};

const INITIAL_BUFFERS: usize = 32;
const MAX_BUFFERS: usize = 2048;
/// With no shared receive queue, each peer keeps buffers of its own.
const MAX_BUFFERS_UNSHARED: usize = 8192;
/// Devices do not report how much they can send inline, so these are tried in turn. With the first, a write takes 256
/// bytes of an NVIDIA adapter's queue. The others are multiples of 32, which Broadcom's driver needs.
const INLINE_BYTES: [usize; 5] = [220, 96, 64, 32, 0];
/// A bound on what a driver pins for one queue, to judge whether the locked-memory limit made it refuse.
const QUEUE_BYTES: usize = 1 << 20;
const SMALLEST_PAGE: usize = 4096;

pub(crate) struct Adapter {
    /// The adapter's position in its rank's list.
    pub(super) index: usize,
    /// Nothing logs under this lock. A `tracing` subscriber could unwind, and lose completions that had been taken.
    pub(super) state: Mutex<State>,
    /// It follows `state`, so that queue pairs and the receive queue are dropped before the buffers that they use.
    pub(super) resources: Arc<SendResources>,
    pub(super) completions: Arc<CompletionQueue>,
    /// Whether the completion queue has been armed, so that its channel may hold an event.
    pub(super) armed: AtomicBool,
    pub(super) rings: RingCounts,
    /// A registered page. It starts with the word that peers read to flush, and the scratch word that this rank's
    /// flushes read into. Its further cache lines are the result slots.
    pub(super) flush_word: Slab,
    pub(super) registrar: Arc<Registrar>,
    pub(super) port: Port,
    pub(super) gids: Vec<Gid>,
    pub(super) options: VerbsSettings,
    pub(super) regions: Arc<RegionTable>,
    pub(super) path_options: PathOptions,
    /// Set if the device has failed as a whole.
    pub(super) failure: OnceLock<String>,
    /// How many messages the links have delivered.
    pub(super) messages: AtomicU64,
    pub(super) links_polled: AtomicU64,
    partition_index: u16,
    pub(super) sizes: QueueSizes,
    queue_pairs_made: AtomicUsize,
}

pub(super) struct State {
    /// The working connections, by queue pair number.
    pub peers: FxHashMap<u32, PeerQueues>,
    pub receiving: ReceiveBuffers,
    /// The work of the connections that have ended.
    pub past_work: Work,
    /// The queue pairs that owe their peers credits, and whose send queues had no room for the message.
    pub credits_due: FxHashSet<u32>,
    /// The queue pairs that have held writes back since the last poll.
    pub holding_back: Vec<u32>,
    /// The last asynchronous event of the port, in words.
    pub last_port_event: Option<&'static str>,
    /// Whether anything has completed or failed since the last [`Adapter::poll`].
    pub has_progress: bool,
}

/// The queues of one working connection.
pub(super) struct PeerQueues {
    pub pair: QueuePair,
    pub status: Arc<ConnectionStatus>,
    /// The peer's credit window.
    pub window: usize,
    /// The buffers in the queue pair's own receive queue, in the order in which it fills them.
    pub posted: VecDeque<Buffer>,
}

impl Adapter {
    /// Opens the best port as entry `index` of the list of adapters. Equal ports are shared out by `local_rank`.
    pub(super) fn open(
        index: usize,
        options: &VerbsSettings,
        local_rank: usize,
        regions: Arc<RegionTable>,
    ) -> Result<Arc<Self>> {
        let memlock = Memlock::raise();
        let PortList { mut ports, mut devices, problems } = PortList::discover();
        let unusable = |reason| Error::new(ErrorKind::Unsupported, reason);
        let chosen = choose_port(&ports, options.device.as_deref(), local_rank).map_err(|reason| {
            let reason = (problems.is_empty() || !ports.is_empty()).then_some(reason);
            unusable(Vec::from_iter(reason.into_iter().chain(problems)).join("; "))
        })?;
        let (port, device) = (ports.swap_remove(chosen).0, devices.swap_remove(chosen));
        let gids = offered_gids(&port, options.gid).map_err(unusable)?;
        let partition_index =
            choose_partition(&device.partitions(port.number), options.partition).map_err(unusable)?;

        let traffic_class =
            || topology::traffic_class(&device, port.number).filter(|_| port.fabric == Fabric::Roce);
        let path_options = PathOptions {
            service_level: options.service_level,
            traffic_class: options.traffic_class.or_else(traffic_class).unwrap_or(0),
            retries: options.retries,
            retry_after: options.retry_after,
        };

        let limits = &device.limits;
        let has_shared_queue = limits.receive_depth > 0;
        let cap = Usage { regions: options.regions.min(limits.regions), bytes: options.pinned() };
        let largest = QueueSizes {
            send_depth: limits.send_depth,
            receive_depth: if has_shared_queue { limits.receive_depth } else { usize::MAX },
            completions: limits.completions,
            initial_buffers: INITIAL_BUFFERS,
            max_buffers: if has_shared_queue { MAX_BUFFERS } else { MAX_BUFFERS_UNSHARED },
        };
        let sizes = QueueSizes::within(memlock.headroom().min(cap.bytes), largest);

        let domain = ProtectionDomain::new(device.clone())
            .map_err(|cause| Error::system(format!("use {port}"), cause));
        let registrar = Registrar::new(Arc::new(domain?), cap, Arc::downgrade(&regions.buffers));
        let failed = |cause| queue_refused(&registrar, &cause);
        let completions = Arc::new(CompletionQueue::new(device, sizes.completions).map_err(failed)?);
        let flush_word = Slab::new(&registrar, SMALLEST_PAGE, Access::Window)?;
        let results =
            ResultSlots::new(flush_word.registration.local().slice(SLOT_BYTES, SMALLEST_PAGE - SLOT_BYTES));
        let mut pool = Pool::new(registrar.clone(), sizes.initial_buffers, sizes.max_buffers)?;
        let shared = match has_shared_queue
            .then(|| SharedReceiveQueue::new(registrar.domain.clone(), sizes.receive_depth))
        {
            Some(Err(cause)) if cause.kind() == io::ErrorKind::Unsupported => None,
            shared => shared.transpose().map_err(failed)?,
        };
        let mut receiving = ReceiveBuffers::new(shared.map(Arc::new), sizes.receive_depth);
        receiving.fill_shared(&mut pool, sizes.initial_buffers / 2).map_err(failed)?;

        tracing::debug!(%port, ?sizes, ?path_options, "opened an RDMA port");
        let completion_slots = AtomicIsize::new(sizes.completion_slots() as isize);
        let (peers, credits_due) = Default::default();
        Ok(Arc::new(Self {
            index,
            state: Mutex::new(State {
                peers,
                receiving,
                past_work: Work::default(),
                credits_due,
                holding_back: Vec::new(),
                last_port_event: None,
                has_progress: false,
            }),
            resources: Arc::new(SendResources { pool: Mutex::new(pool), results, completion_slots }),
            completions,
            armed: AtomicBool::new(false),
            rings: RingCounts::default(),
            flush_word,
            registrar,
            port,
            gids,
            options: options.clone(),
            regions,
            path_options,
            failure: OnceLock::new(),
            messages: AtomicU64::new(0),
            links_polled: AtomicU64::new(0),
            partition_index,
            sizes,
            queue_pairs_made: AtomicUsize::new(0),
        }))
    }

    pub fn work(&self) -> Work {
        let state = self.state.lock();
        let of_peers = state.peers.values().map(|peer| peer.status.sending.lock().work);
        let (messages, links_polled) = (self.messages.load(Relaxed), self.links_polled.load(Relaxed));
        self.registrar.count(Work { messages, links_polled, ..of_peers.fold(state.past_work, Work::plus) })
    }

    pub(super) fn has_global_atomics(&self) -> bool {
        self.registrar.domain.device.limits.global_atomics
    }

    /// The destination of reads and atomics whose results are not needed.
    pub(super) fn scratch_word(&self) -> LocalRange {
        self.flush_word.registration.local().slice(size_of::<u64>(), size_of::<u64>())
    }

    pub(super) fn new_queue_pair(&self) -> Result<QueuePair> {
        if let Some(why) = self.failure.get() {
            return Err(Error::new(ErrorKind::System, why.clone()));
        }
        let (domain, shared) = (&self.registrar.domain, self.state.lock().receiving.shared.clone());
        let (limits, place) = (&domain.device.limits, (self.port.number, self.partition_index));
        let sends = self.sizes.send_depth_after(self.queue_pairs_made.fetch_add(1, Relaxed));
        let create = |inline: usize| {
            let capacity = Capacity {
                sends,
                receives: OWN_DEPTH.min(limits.send_depth),
                inline_bytes: inline.min(limits.inline_bytes),
            };
            QueuePair::new(domain, shared.as_ref(), &self.completions, place, capacity)
        };
        let [most, fewer @ ..] = INLINE_BYTES;
        let created =
            fewer.into_iter().fold(create(most), |created, inline| created.or_else(|_| create(inline)));
        created.map_err(|cause| queue_refused(&self.registrar, &cause))
    }

    /// Adds a connected queue pair to the adapter, and posts buffers for the first messages of its peer.
    pub(super) fn add_connection(&self, pair: QueuePair) -> Result<Arc<ConnectionStatus>, String> {
        let queue = SendQueue::new(self.resources.clone(), pair.depth, pair.inline_bytes);
        // SAFETY: `fail` closes the queue before it destroys the queue pair, and a connection keeps the adapter alive.
        let sending = unsafe { Posting::new(queue, pair.sending) };
        let (completed, failure, received) = Default::default();
        let status = Arc::new(ConnectionStatus { sending, completed, failure, received });
        let (number, state) = (pair.number(), &mut *self.state.lock());
        let mut peer =
            PeerQueues { pair, status: status.clone(), window: INITIAL_WINDOW, posted: VecDeque::new() };
        let added = state.receiving.add_connection(&mut self.resources.pool.lock(), &mut peer);
        state.peers.insert(number, peer);
        added.map(|()| status).map_err(|cause| {
            self.fail_receiving(state, number, &cause);
            format!("cannot receive on {}: {cause}", self.port)
        })
    }
}

fn queue_refused(registrar: &Registrar, cause: &io::Error) -> Error {
    let (device, why) = (&registrar.domain.device.name, registrar.diagnose(cause, QUEUE_BYTES));
    Error::new(ErrorKind::OutOfMemory, format!("cannot make a queue on {device}: {why}"))
}
