//! The segments of freed large windows, kept for later ones. Their pages go back to the kernel, but their mappings
//! stay, here and in the neighbours.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::memory::Arena;
use crate::rma::HeapSegment;

/// These bound the address space that is kept. Beside the page faults of a longer segment, mapping it costs nothing.
const MOST: usize = 4;
pub(super) const LONGEST: usize = 64 << 20;

/// Every rank keeps an identical one. The key is the window that had the segment last, and they are in its order.
#[derive(Default)]
pub(super) struct SpareSegments(Vec<(u64, Arc<HeapSegment>)>);

impl SpareSegments {
    /// The oldest segment that has `len` bytes, and no more than twice that, with its key.
    pub fn take(&mut self, len: usize) -> Option<(u64, Arc<HeapSegment>)> {
        let fits = |segment: &HeapSegment| (len..=len.saturating_mul(2)).contains(&segment.own.0.len());
        let at = self.0.iter().position(|(_, segment)| fits(segment))?;
        Some(self.0.remove(at))
    }

    /// Adds a zeroed segment.
    pub fn add(&mut self, key: u64, segment: Arc<HeapSegment>) {
        self.0.insert(self.0.partition_point(|spare| spare.0 < key), (key, segment));
        if self.0.len() > MOST {
            self.0.remove(0);
        }
    }
}

/// A segment that one window has now, and another may have later. It is empty once it has been taken back.
#[derive(Clone)]
pub(crate) struct Reusable(Arc<Mutex<Option<Arc<HeapSegment>>>>);

impl Reusable {
    pub(super) fn new(segment: Arc<HeapSegment>) -> Self {
        Self(Arc::new(Mutex::new(Some(segment))))
    }

    /// Zeroes the segment and takes it back.
    ///
    /// # Safety
    /// The segment must lie in `arena`, and no rank may access the window any more.
    pub(super) unsafe fn take_back(&self, arena: &Arena) -> Option<Arc<HeapSegment>> {
        // SAFETY: the caller vouches for the segment.
        self.0.lock().take().inspect(|segment| unsafe { arena.clear(&segment.own.0, 0..segment.own.0.len()) })
    }
}

/// Part of a window. It frees the pages when the window goes, which may be long before a collective call takes the
/// segment back.
pub(crate) struct FreePages(pub Reusable);

impl Drop for FreePages {
    fn drop(&mut self) {
        if let Some(segment) = &*self.0.0.lock() {
            // SAFETY: the segment is still this window's, and whatever accesses a window keeps it alive.
            unsafe { segment.own.0.discard(0, segment.own.0.len()) };
        }
    }
}
