//! Memory registration. Every registration is made by a [`Registrar`], which counts it against the caps.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{
    buffer_regions::BufferRegions,
    counters::Work,
    memlock::Memlock,
    sys::{Access, LocalRange, MemoryRegion, ProtectionDomain, RemoteAddress},
    topology,
};
use crate::observe::Pinned;
use crate::settings::{Transport, format_size};
use crate::{Error, ErrorKind, Result};

/// An amount of registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    pub regions: usize,
    pub bytes: usize,
}

impl Usage {
    /// The usage after one more region of `bytes`, or a message that names the cap which it would exceed.
    fn with(self, bytes: usize, cap: Self) -> Result<Self, String> {
        let after = Self { regions: self.regions + 1, bytes: self.bytes.saturating_add(bytes) };
        if after.regions > cap.regions {
            Err(format!("all {} registrations are in use. Raise FARSIDE_VERBS_REGIONS", cap.regions))
        } else if after.bytes > cap.bytes {
            let (cap, used) = (format_size(cap.bytes as u64), format_size(self.bytes as u64));
            Err(format!(
                "the cap on pinned memory is {cap}, and {used} is in use. Raise FARSIDE_VERBS_PINNED"
            ))
        } else {
            Ok(after)
        }
    }
}

/// Registers memory in one adapter's protection domain.
pub(crate) struct Registrar {
    pub domain: Arc<ProtectionDomain>,
    /// Its regions give way to any that would be refused, whatever their port: the limit is the process's.
    cache: Weak<BufferRegions>,
    cap: Usage,
    used: Mutex<Usage>,
    made: AtomicU64,
    refused: AtomicU64,
}

impl Registrar {
    pub fn new(domain: Arc<ProtectionDomain>, cap: Usage, cache: Weak<BufferRegions>) -> Arc<Self> {
        Arc::new(Self { domain, cache, cap, used: Mutex::default(), made: 0.into(), refused: 0.into() })
    }

    /// Returns `work` with the counts of registrations filled in.
    pub fn count(&self, work: Work) -> Work {
        let Usage { regions, bytes } = *self.used.lock();
        let (registrations, refusals) = (self.made.load(Relaxed), self.refused.load(Relaxed));
        Work { registrations, refusals, regions, pinned_bytes: bytes, ..work }
    }

    /// # Safety
    /// Whoever learns a key may do to the bytes what `access` allows, until the result is dropped.
    pub unsafe fn register(
        self: &Arc<Self>,
        start: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Registration> {
        self.register_counted(start, len, |bytes| {
            // SAFETY: by the contract.
            unsafe { MemoryRegion::new(&self.domain, start, len, access) }
                .map_err(|cause| self.diagnose(&cause, bytes))
        })
    }

    /// Like [`register`](Self::register), but the adapter's writes may reach the memory in any order. So nobody may poll it,
    /// and whatever shows that they are done must go to another region.
    ///
    /// # Safety
    /// As for `register`.
    pub unsafe fn register_relaxed(
        self: &Arc<Self>,
        start: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Registration> {
        self.register_counted(start, len, |bytes| {
            // SAFETY: by the contract.
            unsafe { MemoryRegion::relaxed(&self.domain, start, len, access) }
                .map_err(|cause| self.diagnose(&cause, bytes))
        })
    }

    /// Registers the whole address space for this rank's own work requests, which pins nothing. It has only a key.
    pub fn register_implicit(self: &Arc<Self>, is_writable: bool) -> Result<Registration> {
        self.register_counted(std::ptr::null(), 0, |_| {
            MemoryRegion::implicit(&self.domain, is_writable).map_err(|cause| cause.to_string())
        })
    }

    /// Registers a window on a GPU through its dma-buf, or else as peer memory.
    ///
    /// # Safety
    /// As for [`register`](Self::register). The dma-buf must hold the range at its offset.
    pub unsafe fn register_gpu(
        self: &Arc<Self>,
        start: *const u8,
        len: usize,
        dma_buf: Option<(OwnedFd, u64)>,
    ) -> Result<Registration> {
        // SAFETY: by the contract.
        self.register_counted(start, len, |_| unsafe {
            let first = match &dma_buf {
                Some((file, offset)) => MemoryRegion::of_dma_buf(&self.domain, (file.as_fd(), *offset), start, len),
                None => Err(io::Error::other("the GPU's driver gave none")),
            };
            first.or_else(|first| {
                MemoryRegion::new(&self.domain, start, len, Access::Window).map_err(|second| {
                    format!(
                        "it takes GPU memory neither as a dma-buf ({first}) nor as peer memory ({second}). Use NVIDIA's \
                         open kernel modules, or load nvidia-peermem"
                    )
                })
            })
        })
    }

    /// Checks the range against the caps, and then registers it with `make`, which is told how many bytes it will pin.
    fn register_counted(
        self: &Arc<Self>,
        start: *const u8,
        len: usize,
        make: impl Fn(usize) -> Result<MemoryRegion, String>,
    ) -> Result<Registration> {
        let bytes = whole_pages(start.addr(), len, rustix::param::page_size());
        let refused = |reason: String| {
            self.refused.fetch_add(1, Relaxed);
            let message =
                format!("cannot pin {} for {}: {reason}", format_size(bytes as u64), self.domain.device.name);
            Error::new(ErrorKind::OutOfMemory, message)
        };
        let attempt = || {
            let usage = {
                let mut used = self.used.lock();
                *used = used.with(bytes, self.cap)?;
                UsageGuard { registrar: self.clone(), bytes }
            };
            Ok((usage, make(bytes)?))
        };
        let clear_cache = || self.cache.upgrade().is_some_and(|cache| cache.clear());
        let (usage, region) = attempt()
            .or_else(|reason| if clear_cache() { attempt() } else { Err(reason) })
            .map_err(refused)?;
        self.made.fetch_add(1, Relaxed);
        Ok(Registration {
            region,
            start: start.expose_provenance(),
            len,
            _usage: usage,
            _counted: Pinned::new(Transport::Verbs, bytes),
        })
    }

    /// Explains why the driver refused a request that needs about `need` bytes of pinned memory.
    pub fn diagnose(&self, cause: &io::Error, need: usize) -> String {
        Memlock::now().diagnose(cause, need, &topology::versions(&self.domain.device))
    }
}

/// The kernel pins, and charges for, every page that a range touches.
fn whole_pages(start: usize, len: usize, page: usize) -> usize {
    (start % page + len).next_multiple_of(page)
}

/// Subtracts one registration from its registrar's usage when dropped.
struct UsageGuard {
    registrar: Arc<Registrar>,
    bytes: usize,
}

impl Drop for UsageGuard {
    fn drop(&mut self) {
        let mut used = self.registrar.used.lock();
        *used = Usage { regions: used.regions - 1, bytes: used.bytes - self.bytes };
    }
}

/// Registered memory. Dropping it revokes its keys and unpins it.
pub(crate) struct Registration {
    region: MemoryRegion,
    start: usize,
    len: usize,
    _usage: UsageGuard,
    _counted: Pinned,
}

impl Registration {
    pub fn local(&self) -> LocalRange {
        let start = std::ptr::with_exposed_provenance(self.start);
        LocalRange { start, len: self.len, key: self.region.local_key() }
    }

    /// The address and key with which a peer reaches the first byte.
    pub fn remote(&self) -> RemoteAddress {
        RemoteAddress { address: self.start as u64, key: self.region.remote_key() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cap_refuses_with_the_setting_that_raises_it() {
        let cap = Usage { regions: 2, bytes: 1 << 20 };
        let one = Usage::default().with(1 << 19, cap).unwrap();
        assert!(one.with((1 << 19) + 1, cap).unwrap_err().contains("FARSIDE_VERBS_PINNED"));
        assert_eq!(one.with(1 << 19, cap), Ok(cap));
        assert!(one.with(1, cap).unwrap().with(1, cap).unwrap_err().contains("FARSIDE_VERBS_REGIONS"));
    }

    #[test]
    fn a_range_is_charged_for_every_page_that_it_touches() {
        assert_eq!(
            [(4096, 4096), (4095, 2), (1, 1)].map(|(at, len)| whole_pages(at, len, 4096)),
            [4096, 8192, 4096]
        );
    }
}
