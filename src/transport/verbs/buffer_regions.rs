//! Registrations of borrowed buffers that outlast one call.
//!
//! With implicit on-demand paging, one region stands for the whole address space, and the kernel keeps the adapter's view
//! of it right. It never has remote rights. Otherwise a registration is cached for as long as the kernel reports no change
//! to its pages. The least recently used goes when the cache is full, and all go when a registration is refused.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::adapter::Adapter;
use super::memlock::Memlock;
use super::registration::Registration;
use super::sys::Access;
use crate::Result;
use crate::memory::{MAX_WATCHES, UnmapMonitor, Watch};

#[derive(Default)]
pub(super) struct BufferRegions {
    /// By the adapter's index and the rights. `None` where the driver has refused.
    implicit: Mutex<Vec<Implicit>>,
    /// The least recently used is first.
    cached: Mutex<Vec<Cached>>,
    /// Started on first use, with the most bytes to cache.
    monitor: OnceLock<Option<(UnmapMonitor, usize)>>,
}

type Implicit = ((usize, Access), Option<Arc<Registration>>);

struct Cached {
    adapter: usize,
    access: Access,
    region: Arc<Registration>,
    watch: Watch,
}

impl Cached {
    fn serves(&self, adapter: &Adapter, start: *const u8, len: usize, access: Access) -> bool {
        let range = self.region.local();
        let has_rights = access == self.access
            || access == Access::Source
            || (access, self.access) == (Access::Sink, Access::PeerSink);
        self.adapter == adapter.index
            && has_rights
            && start.addr().checked_sub(range.start.addr()).is_some_and(|offset| offset + len <= range.len)
    }
}

impl BufferRegions {
    /// A registration that holds a buffer.
    ///
    /// # Safety
    /// The buffer allows `access` for as long as the result is used.
    pub unsafe fn get(
        &self,
        adapter: &Adapter,
        start: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Arc<Registration>> {
        if let Some(region) =
            self.implicit(adapter, access).or_else(|| self.find(adapter, start, len, access))
        {
            return Ok(region);
        }
        // The watch comes first, so that no change after the pinning is missed.
        let watch =
            self.make_room(adapter, len).and_then(|monitor| monitor.watch(start.addr()..start.addr() + len));
        // SAFETY: by the contract. Later, only a call that borrows the same pages again uses a key or gives one away.
        let region = Arc::new(unsafe { adapter.registrar.register_relaxed(start, len, access) }?);
        if let Some(watch) = watch {
            self.cached.lock().push(Cached { adapter: adapter.index, access, region: region.clone(), watch });
        }
        Ok(region)
    }

    /// A fault in a writable region asks for a writable page, so sources have a region of their own.
    fn implicit(&self, adapter: &Adapter, access: Access) -> Option<Arc<Registration>> {
        let is_usable =
            adapter.options.on_demand && adapter.registrar.domain.device.limits.implicit_on_demand;
        if !is_usable || !matches!(access, Access::Source | Access::Sink) {
            return None;
        }
        let (mut regions, key) = (self.implicit.lock(), (adapter.index, access));
        if let Some((_, region)) = regions.iter().find(|(known, _)| *known == key) {
            return region.clone();
        }
        let region = adapter.registrar.register_implicit(access == Access::Sink).ok().map(Arc::new);
        regions.push((key, region.clone()));
        region
    }

    fn find(
        &self,
        adapter: &Adapter,
        start: *const u8,
        len: usize,
        access: Access,
    ) -> Option<Arc<Registration>> {
        let mut cached = self.cached.lock();
        let index = cached.iter().rposition(|entry| entry.serves(adapter, start, len, access))?;
        let entry = cached.remove(index);
        let region = entry.watch.is_intact().then(|| entry.region.clone())?;
        cached.push(entry);
        Some(region)
    }

    /// Evicts until `len` more bytes fit. `None` if they will not be cached.
    fn make_room(&self, adapter: &Adapter, len: usize) -> Option<&UnmapMonitor> {
        let start = || {
            let may_pin = adapter.options.pinned().min(Memlock::now().limit.unwrap_or(usize::MAX));
            let most = adapter.options.cache.min(may_pin / 4);
            let monitor = (most > 0).then(UnmapMonitor::start)?;
            let refused =
                |cause: &_| tracing::debug!("no registration is cached, for lack of userfaultfd: {cause}");
            monitor.inspect_err(refused).ok().map(|monitor| (monitor, most))
        };
        let (monitor, most) = self.monitor.get_or_init(start).as_ref()?;
        let room = most.checked_sub(len)?;
        self.release_unmapped();
        let mut cached = self.cached.lock();
        let mut bytes: usize = cached.iter().map(|entry| entry.region.local().len).sum();
        while bytes > room || cached.len() >= MAX_WATCHES {
            bytes -= cached.remove(0).region.local().len;
        }
        Some(monitor)
    }

    fn monitor(&self) -> Option<&UnmapMonitor> {
        self.monitor.get()?.as_ref().map(|(monitor, _)| monitor)
    }

    /// Readable while [`release_unmapped`](Self::release_unmapped) has work.
    pub fn unmappings(&self) -> Option<BorrowedFd<'_>> {
        self.monitor().map(UnmapMonitor::changes)
    }

    /// Unpins the pages that the program has given up.
    pub fn release_unmapped(&self) {
        self.monitor().inspect(|monitor| monitor.take_changes());
        self.cached.lock().retain(|entry| !entry.watch.has_changed());
    }

    /// Returns whether anything was cached. A registration that a transfer still uses lasts until that ends.
    pub fn clear(&self) -> bool {
        !std::mem::take(&mut *self.cached.lock()).is_empty()
    }

    pub fn close(&self) {
        self.monitor().inspect(|monitor| monitor.stop());
        self.clear();
        self.implicit.lock().clear();
    }
}
