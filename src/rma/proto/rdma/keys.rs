//! The address and key by which RDMA names each rank's part of a window. They are fetched on first use.
//!
//! Small windows share a heap segment, which is registered whole. So one key serves every window's block in it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::dynamic;
use crate::Result;
use crate::am::Header;
use crate::endpoint::Worker;
use crate::rma::proto::am;
use crate::rma::rank_table::RankTable;
use crate::rma::window::Target;
use crate::rma::{LocalWindow, WindowHeader, wire};
use crate::transport::verbs::RemoteAddress;

/// The values of a `KEY` request's `op`: the key of data outside the heap, of the window's block in the heap, or of the
/// attached region that has the address `offset`. They are for the port at which the asker's link ends.
const DATA: u8 = 0;
const BLOCK: u8 = 1;
pub(super) const ATTACHED: u8 = 2;
/// The key of the data on the port `offset`.
const ON_PORT: u8 = 3;
/// As `BLOCK`, for the first port.
const BLOCK_ON_FIRST: u8 = 4;

/// The target's port that a key is for.
#[derive(Clone, Copy)]
pub(super) enum Port {
    OfLink,
    /// Atomics come to this one.
    First,
}

const UNKNOWN: u32 = 0;
const REFUSED: u32 = 1;
const KNOWN: u32 = 2;

/// The reply to `KEY`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(in crate::rma) struct KeyReply {
    pub(super) address: u64,
    /// Of the attached region, or of the heap segment if the key is for all of that. Otherwise zero.
    pub(super) len: u64,
    key: u32,
    is_registered: u32,
}

impl KeyReply {
    pub(super) fn new(base: Option<RemoteAddress>, len: usize) -> Self {
        let RemoteAddress { address, key } = base.unwrap_or(RemoteAddress { address: 0, key: 0 });
        Self { address, len: len as u64, key, is_registered: base.is_some().into() }
    }

    pub(super) fn base(self) -> Option<RemoteAddress> {
        (self.is_registered != 0).then_some(RemoteAddress { address: self.address, key: self.key })
    }
}

/// `state` is written last, and publishes the other two.
struct Entry {
    address: AtomicU64,
    key: AtomicU32,
    state: AtomicU32,
}

pub(super) struct KeyTable(RankTable<Entry>);

impl KeyTable {
    pub fn new(ranks: usize) -> Self {
        // SAFETY: an entry is atomic integers alone.
        Self(unsafe { RankTable::new(ranks) })
    }

    /// `None` if the rank has not been asked, and `Some(None)` if RDMA cannot reach its memory.
    #[inline]
    pub fn get(&self, rank: usize) -> Option<Option<RemoteAddress>> {
        let Entry { address, key, state } = self.0.get(rank)?;
        match state.load(Acquire) {
            UNKNOWN => None,
            REFUSED => Some(None),
            _ => Some(Some(RemoteAddress { address: address.load(Relaxed), key: key.load(Relaxed) })),
        }
    }

    /// A target's answer never changes, so threads that ask at once store the same.
    fn set(&self, rank: usize, base: Option<RemoteAddress>) {
        let entry = self.0.entry(rank);
        if let Some(RemoteAddress { address, key }) = base {
            entry.address.store(address, Relaxed);
            entry.key.store(key, Relaxed);
        }
        entry.state.store(if base.is_some() { KNOWN } else { REFUSED }, Release);
    }
}

/// One window's keys.
pub(in crate::rma) struct Keys {
    pub(super) data: KeyTable,
    /// By `Port`, and only for the ranks whose segment has no key.
    blocks: [KeyTable; 2],
    /// By rank and port.
    on_ports: Mutex<FxHashMap<(usize, u8), Option<RemoteAddress>>>,
}

impl Keys {
    pub fn new(ranks: usize) -> Self {
        Self {
            data: KeyTable::new(ranks),
            blocks: [(); 2].map(|()| KeyTable::new(ranks)),
            on_ports: Mutex::default(),
        }
    }
}

/// Whether RDMA can reach a range of the target's part. The first call may have the target register it.
#[inline]
#[track_caller]
pub(in crate::rma) fn has_key(target: Target<'_>, offset: usize, len: usize) -> Result<bool> {
    match target.window.rdma_keys.data.get(target.rank) {
        Some(known) => Ok(known.is_some()),
        None if target.window.local.is_dynamic() => dynamic::has_key(target, offset, len),
        None => find_data(target),
    }
}

/// Whether the key that a window lacks may be had without asking.
pub(super) fn may_be_known(target: Target<'_>) -> bool {
    let local = &target.window.local;
    local.is_dynamic()
        || (local.is_in_heap() && local.segment.rdma.keys[Port::OfLink as usize].get(target.rank).is_some())
}

#[track_caller]
pub(super) fn ask(target: Target<'_>, op: u8, offset: usize) -> Result<KeyReply> {
    am::ask(target, Header { kind: wire::KEY, op, offset: offset as u64, ..Header::default() })
}

#[cold]
#[track_caller]
fn find_data(target: Target<'_>) -> Result<bool> {
    let base = if target.window.local.is_in_heap() {
        find_block(target, Port::OfLink)?.map(|block| block.offset(size_of::<WindowHeader>()))
    } else {
        ask(target, DATA, 0)?.base()
    };
    target.window.rdma_keys.data.set(target.rank, base);
    Ok(base.is_some())
}

/// Where the window's block starts in the target's heap, if RDMA can reach that.
#[track_caller]
pub(super) fn find_block(target: Target<'_>, port: Port) -> Result<Option<RemoteAddress>> {
    let (local, blocks) = (&target.window.local, &target.window.rdma_keys.blocks[port as usize]);
    let segments = &local.segment.rdma.keys[port as usize];
    loop {
        if let Some(segment) = segments.get(target.rank) {
            return Ok(segment.map(|segment| segment.offset(local.block)));
        }
        if let Some(block) = blocks.get(target.rank) {
            return Ok(block);
        }
        let reply = ask(target, [BLOCK, BLOCK_ON_FIRST][port as usize], 0)?;
        (if reply.len > 0 { segments } else { blocks }).set(target.rank, reply.base());
    }
}

/// Where the target's data starts for one of its ports, if RDMA can reach it there.
#[track_caller]
pub(super) fn on_port(target: Target<'_>, port: u8) -> Result<Option<RemoteAddress>> {
    let known = &target.window.rdma_keys.on_ports;
    if let Some(&base) = known.lock().get(&(target.rank, port)) {
        return Ok(base);
    }
    let base = ask(target, ON_PORT, port.into())?.base();
    known.lock().insert((target.rank, port), base);
    Ok(base)
}

/// The same for the first port, whose key for a known heap segment needs no asking.
#[track_caller]
pub(super) fn on_first_port(target: Target<'_>) -> Result<Option<RemoteAddress>> {
    if !target.window.local.is_in_heap() {
        return on_port(target, 0);
    }
    Ok(find_block(target, Port::First)?.map(|block| block.offset(size_of::<WindowHeader>())))
}

/// Answers `KEY`. Where a registration is refused, messages go on working.
pub(in crate::rma) fn serve_key(
    worker: &Worker,
    window: &LocalWindow,
    from: usize,
    header: &Header,
) -> KeyReply {
    let port = match header.op {
        BLOCK_ON_FIRST => 0,
        ON_PORT => header.offset as u8,
        _ => worker.rdma(from).map_or(0, |link| link.ports[0]),
    };
    let Some(adapter) = worker.verbs.for_exposing().and(worker.verbs.adapters().get(usize::from(port)))
    else {
        return KeyReply::default();
    };
    let (own, segment) = (|| window.exposure.remote_on(adapter), || window.segment.rdma.remote(adapter));
    match header.op {
        ATTACHED => dynamic::serve_key(adapter, window, from, header.offset as usize),
        ON_PORT => KeyReply::new(own().map(|start| start.offset(window.exposure_offset())), 0),
        BLOCK | BLOCK_ON_FIRST if let Some(base) = segment() => {
            KeyReply::new(Some(base), window.segment.own.0.len())
        }
        _ if window.is_in_heap() == (header.op != DATA) => KeyReply::new(own(), 0),
        _ => KeyReply::default(),
    }
}
