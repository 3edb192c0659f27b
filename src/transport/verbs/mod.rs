//! RDMA over InfiniBand and RoCE. `docs/rdma.md` describes it from outside.
//!
//! A rank opens its list of [`Adapter`]s on first use. An adapter is one port. Each peer gets one [`Connection`] for its
//! link, on one of them, which carries both messages and RDMA. Further connections carry stripes of long transfers, and
//! atomics, which must all come to the first port.

mod access;
mod adapter;
mod address;
mod buffer_regions;
mod completions;
mod connect;
mod connection;
mod counters;
mod credits;
pub(crate) mod diagnostics;
mod discovery;
mod events;
mod lazy_region;
mod link;
mod link_set;
mod memlock;
mod messages;
mod pool;
mod posting;
mod queue_sizes;
mod receive_buffers;
mod region_table;
mod registration;
mod result_slots;
mod ring;
mod selection;
mod send_queue;
mod sys;
mod topology;
mod work_requests;

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

pub(crate) use adapter::Adapter;
pub(crate) use address::MAX_ADDRESS_LEN;
pub(crate) use connect::Unconnected;
pub(crate) use connection::{CANCEL_GRACE_PERIOD, Connection};
pub use counters::Work;
pub(crate) use lazy_region::LazyRegion;
pub(crate) use link::{Receiver, Sender, link};
pub(crate) use link_set::LinkSet;
#[cfg(feature = "cuda")]
pub(crate) use region_table::GpuMemory;
use region_table::RegionTable;
pub(crate) use region_table::{Exposure, IN_PLACE_FROM};
pub(crate) use registration::Registration;
pub(crate) use selection::Port;
pub(crate) use send_queue::SHORT_WRITE;
pub(crate) use sys::{Access, Action, RemoteAddress};
pub(crate) use topology::host_has_device;
pub(crate) use work_requests::{Direction, Piece};

use crate::Result;
use crate::settings::{Settings, Transport, VerbsSettings};

/// The most ports that one rank uses.
const MAX_PORTS: usize = 8;
/// A larger job keeps its links to one port, since the queue pairs for atomics could double what a rank pins.
const MAX_SPREAD_RANKS: usize = 1024;

/// A rank's RDMA state: its adapters, and the memory that is exposed to them.
pub(crate) struct Verbs {
    /// Whether the host and the settings allow RDMA shortcuts.
    may_expose: bool,
    settings: VerbsSettings,
    /// This rank's index among the ranks of its host.
    local_rank: usize,
    regions: Arc<RegionTable>,
    adapters: OnceLock<Result<Vec<Arc<Adapter>>>>,
    /// How many of the host's best ports this rank has to itself, or else one.
    own_ports: OnceLock<usize>,
    /// The first adapter and those of the further ports, once a link or a stripe has needed them.
    all_adapters: OnceLock<Vec<Arc<Adapter>>>,
    /// Set once a link has failed to connect on a further port.
    keeps_to_first_port: AtomicBool,
    /// How many queue pairs on further ports have been asked for.
    pub stripe_connections: AtomicUsize,
    loopback: OnceLock<Result<Arc<Connection>, String>>,
}

impl Verbs {
    /// Opens no device. `warn` is called for each refused registration that has a fallback.
    pub fn new(
        settings: &Settings,
        local_rank: usize,
        warn: impl Fn(String) + Send + Sync + 'static,
    ) -> Self {
        Self {
            may_expose: settings.shortcuts
                && settings.allows(Transport::Verbs)
                && Self::is_expected(settings),
            settings: settings.verbs.clone(),
            local_rank,
            regions: RegionTable::new(warn),
            adapters: OnceLock::new(),
            own_ports: OnceLock::new(),
            all_adapters: OnceLock::new(),
            keeps_to_first_port: false.into(),
            stripe_connections: 0.into(),
            loopback: OnceLock::new(),
        }
    }

    /// Whether the user would expect RDMA between hosts, and so should be warned if TCP is used instead.
    pub fn is_expected(settings: &Settings) -> bool {
        settings.transports_chosen || settings.verbs.device.is_some() || host_has_device()
    }

    /// The open adapters. The list is empty until the first queue pair is made.
    #[inline]
    pub fn adapters(&self) -> &[Arc<Adapter>] {
        match self.adapters.get() {
            Some(Ok(first)) => self.all_adapters.get().unwrap_or(first),
            _ => &[],
        }
    }

    /// The first adapter, if it is open.
    #[inline]
    pub fn opened(&self) -> Option<&Adapter> {
        self.adapters().first().map(Arc::as_ref)
    }

    /// That adapter, if peers may be given keys to this rank's memory.
    pub fn for_exposing(&self) -> Option<&Adapter> {
        self.opened().filter(|_| self.may_expose)
    }

    /// Polls every adapter, and returns whether anything has completed or failed since the last call.
    #[inline]
    pub fn poll(&self) -> bool {
        self.adapters().iter().fold(false, |any, adapter| adapter.poll() | any)
    }

    /// Makes a queue pair on the first port, or says why it cannot.
    pub fn queue_pair(&self) -> Result<Unconnected, String> {
        self.open().and_then(|first| Unconnected::new(first, first))
    }

    /// Over how many ports this rank would spread its new links, or why it has none.
    pub fn ports_for_links(&self, size: usize, local_size: usize) -> Result<usize, String> {
        // Only a link to the first port can have many atomics under way.
        let has_atomic_windows = self.loopback.get().is_some();
        let spreads =
            size <= MAX_SPREAD_RANKS && !has_atomic_windows && !self.keeps_to_first_port.load(Relaxed);
        self.open().map(|_| if spreads { self.own_ports(local_size) } else { 1 })
    }

    /// Has later links use the first port.
    pub fn keep_to_first_port(&self) {
        self.keeps_to_first_port.store(true, Relaxed);
    }

    fn open(&self) -> Result<&Arc<Adapter>, String> {
        let open = || Ok(vec![Adapter::open(0, &self.settings, self.local_rank, self.regions.clone())?]);
        self.adapters.get_or_init(open).as_ref().map(|first| &first[0]).map_err(ToString::to_string)
    }

    /// How many ports this rank uses. The host's `local_size` ranks take its best ports in turn, and each has at least one.
    pub fn own_ports(&self, local_size: usize) -> usize {
        *self.own_ports.get_or_init(|| {
            let ports = discovery::PortList::discover().ports;
            let equals =
                selection::best_ports(&ports, self.settings.device.as_deref()).map_or(0, |best| best.len());
            (self.local_rank..equals).step_by(local_size).count().clamp(1, MAX_PORTS)
        })
    }

    /// Makes a queue pair on this rank's port number `port`.
    pub fn queue_pair_on(&self, port: usize, local_size: usize) -> Result<Unconnected, String> {
        let first = self.open()?;
        let all = self.all_adapters.get_or_init(|| {
            let open = |index| {
                Adapter::open(
                    index,
                    &self.settings,
                    self.local_rank + index * local_size,
                    self.regions.clone(),
                )
                .ok()
            };
            std::iter::once(first.clone()).chain((1..self.own_ports(local_size)).map_while(open)).collect()
        });
        Unconnected::new(all.get(port).ok_or("this rank has no such port")?, first)
    }

    /// Whether peers can be given atomics of the adapter that exclude the processor's.
    pub fn has_global_atomics(&self) -> bool {
        self.may_expose && self.open().is_ok_and(|first| first.has_global_atomics())
    }

    /// Lets peers reach this memory by RDMA, and lets transfers use it with no copy. It is registered on first use:
    /// as part of `within` if that can be registered, and otherwise by itself.
    ///
    /// # Safety
    /// The same pages stay at these addresses until the exposure ends, and peers may access them meanwhile.
    pub unsafe fn expose(
        &self,
        start: *mut u8,
        len: usize,
        within: Option<Arc<LazyRegion>>,
    ) -> Option<Exposure> {
        // SAFETY: the contract is the same.
        (self.may_expose && len > 0).then(|| unsafe { self.regions.add(start, len, None, within) })
    }

    /// Like [`expose`](Self::expose), for memory on a GPU.
    ///
    /// # Safety
    /// As for `expose`.
    #[cfg(feature = "cuda")]
    pub unsafe fn expose_gpu(&self, start: *mut u8, len: usize, gpu: Arc<dyn GpuMemory>) -> Option<Exposure> {
        // SAFETY: the contract is the same.
        (self.may_expose && len > 0).then(|| unsafe { self.regions.add(start, len, Some(gpu), None) })
    }

    /// Connects the adapter to itself, and returns whether it can then do atomics on this rank's memory.
    pub fn prepare_atomics(&self) -> bool {
        let connect = || self.queue_pair()?.connect_to_self();
        self.may_expose && self.loopback.get_or_init(connect).as_ref().is_ok_and(|own| own.has_atomics)
    }

    /// The connection that [`prepare_atomics`](Self::prepare_atomics) made.
    #[inline]
    pub fn loopback(&self) -> Option<&Connection> {
        self.loopback.get()?.as_deref().ok()
    }

    /// Readable while [`release_unmapped`](Self::release_unmapped) has work.
    pub fn unmappings(&self) -> Option<BorrowedFd<'_>> {
        self.regions.buffers.unmappings()
    }

    /// Drops the cached registrations of buffers that the program has unmapped.
    pub fn release_unmapped(&self) {
        self.regions.buffers.release_unmapped();
    }

    pub fn close(&self) {
        self.regions.buffers.close();
        self.loopback().inspect(|own| own.discard());
    }
}

/// Whether the host has an RDMA device. If not, it says that the calling test is skipped, or fails that test if
/// `FARSIDE_TEST_NO_SKIPS` is set.
#[cfg(all(test, feature = "verbs"))]
fn tests_have_device() -> bool {
    if host_has_device() {
        return true;
    }
    let why = "this host has no RDMA device";
    assert!(std::env::var_os("FARSIDE_TEST_NO_SKIPS").is_none(), "{why}");
    // The harness would capture `eprintln!`.
    let line = format!("skipped {}: {why}\n", std::thread::current().name().unwrap_or("a test"));
    std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).unwrap();
    false
}
