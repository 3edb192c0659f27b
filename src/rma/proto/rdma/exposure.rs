//! Letting RDMA reach this rank's memory.

use std::sync::{Arc, OnceLock};

use super::keys::KeyTable;
use crate::Result;
use crate::endpoint::Worker;
use crate::memory::Mapping;
use crate::rma::{LocalWindow, Memory, WindowHeader};
use crate::transport::verbs::{self, Adapter, IN_PLACE_FROM, LazyRegion, RemoteAddress};

/// RDMA's access to a heap segment that windows share, in both directions.
pub(crate) struct SegmentExposure {
    /// This rank's part. Unset if the segment is one window's own.
    region: OnceLock<Arc<LazyRegion>>,
    /// Where the peers' parts start, by `Port`.
    pub(super) keys: [KeyTable; 2],
}

impl SegmentExposure {
    pub fn new(ranks: usize) -> Self {
        Self { region: OnceLock::new(), keys: [(); 2].map(|()| KeyTable::new(ranks)) }
    }

    /// Lets the segment be registered whole.
    ///
    /// # Safety
    /// `own` must outlive this, be open to peers, and lose pages only where [`with_state`](Self::with_state) allows.
    pub unsafe fn share(&self, own: &Mapping) {
        // SAFETY: the caller's contract is the same.
        self.region.get_or_init(|| Arc::new(unsafe { LazyRegion::new(own.base(), own.len()) }));
    }

    /// Tells `body` whether the segment is registered. The adapter would go on using pages that were then taken from it.
    pub fn with_state<T>(&self, body: impl FnOnce(bool) -> T) -> T {
        match self.region.get() {
            Some(region) => region.with_state(body),
            None => body(false),
        }
    }

    /// A refusal is not warned of, since each window can still be registered by itself.
    pub(super) fn remote(&self, adapter: &Adapter) -> Option<RemoteAddress> {
        self.region.get()?.remote(adapter).ok()
    }
}

/// While this lives, RDMA may reach some memory, which is registered on first use. The default reaches none.
#[derive(Default)]
pub(crate) struct Exposure(Option<verbs::Exposure>);

impl Exposure {
    /// For a window's memory, if it is of a kind that stays put. In the heap, that starts with the window's header.
    ///
    /// # Safety
    /// The memory must be open to peers until the exposure is closed or dropped.
    pub unsafe fn of_window(worker: &Worker, window: &LocalWindow) -> Self {
        let (base, size) = window.range();
        // SAFETY: the caller's contract is the same.
        Self(unsafe {
            match (&window.memory, &window.device) {
                (Memory::Contiguous { .. } | Memory::Dynamic(_), _) => None,
                (Memory::Heap { .. }, _) => {
                    // The adapter's atomics take the whole word of an element.
                    let (header, size) = (size_of::<WindowHeader>(), size.next_multiple_of(size_of::<u64>()));
                    worker.verbs.expose(
                        base.sub(header),
                        header + size,
                        window.segment.rdma.region.get().cloned(),
                    )
                }
                #[cfg(feature = "cuda")]
                (_, Some(region)) => worker.verbs.expose_gpu(base, size, region.clone()),
                _ => worker.verbs.expose(base, size, None),
            }
        })
    }

    /// For a buffer, if it is long enough that the adapter would move it with no copy.
    ///
    /// # Safety
    /// The same pages must stay at these addresses until the exposure is dropped.
    pub unsafe fn of_buffer(worker: &Worker, base: *mut u8, len: usize) -> Self {
        // SAFETY: the caller's contract is the same.
        Self((len >= IN_PLACE_FROM).then(|| unsafe { worker.verbs.expose(base, len, None) }).flatten())
    }

    /// Whether the adapter takes the program's memory as a window.
    ///
    /// # Safety
    /// The memory must be open to peers.
    pub unsafe fn can_register(worker: &Worker, base: *mut u8, len: usize) -> bool {
        // SAFETY: the caller's contract is the same.
        Self(unsafe { worker.verbs.expose(base, len, None) }).register(worker).is_ok()
    }

    /// Registers the memory now, if RDMA is in use for it.
    pub fn register(&self, worker: &Worker) -> Result<()> {
        self.remote(worker).transpose().map(drop)
    }

    pub(super) fn remote(&self, worker: &Worker) -> Option<Result<RemoteAddress>> {
        self.0.as_ref()?.remote(worker.verbs.opened()?)
    }

    /// The same for any of this rank's ports.
    pub(super) fn remote_on(&self, adapter: &Adapter) -> Option<RemoteAddress> {
        self.0.as_ref()?.remote(adapter)?.ok()
    }

    pub(in crate::rma) fn close(&self) {
        self.0.as_ref().inspect(|exposure| exposure.close());
    }
}

impl LocalWindow {
    /// Where the data starts in the window's exposure.
    pub(super) fn exposure_offset(&self) -> usize {
        if self.is_in_heap() { size_of::<WindowHeader>() } else { 0 }
    }
}
