//! Mapping another process's device memory.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once, Weak};

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::{self, CUresult};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::context::Context;
use super::driver::DriverResult;
use super::memory::Address;
use super::{Device, pointer, release, stream_waits};
use crate::error::bail;
use crate::{Error, Result};

/// Identifies one allocation. A later allocation at the same address has another handle.
type Handle = [u8; 64];

/// All that another process needs to find an address of ours.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Export {
    handle: Handle,
    offset: u64,
}

// SAFETY: bytes and an integer, with no padding.
unsafe impl Zeroable for Export {}
// SAFETY: as above.
unsafe impl Pod for Export {}

impl Export {
    /// The export of the allocation's start, and this one's offset from there.
    pub fn split(self) -> (Self, u64) {
        (Self { offset: 0, ..self }, self.offset)
    }

    /// The export of an address that lies further on in the same allocation.
    pub fn plus(self, bytes: u64) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }
}

/// Tells the user, once, that a peer's memory could not be mapped.
pub fn warn_of_refusal(rank: usize, peer: usize, why: &Error) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        crate::warning::warn(&format!("rank {rank} reaches rank {peer}'s GPU through host memory: {why}"));
    });
}

/// The allocations that are open in one context.
#[derive(Default)]
pub(super) struct Imports {
    in_use: Mutex<FxHashMap<Handle, Weak<Opened>>>,
    /// The number of open allocations, including those whose close is deferred.
    open: Arc<AtomicUsize>,
}

/// Memory that has just been mapped, and the call that unmaps it.
pub(super) struct Import {
    pub start: Address,
    pub close: Box<dyn FnOnce() -> CUresult + Send + Sync>,
}

pub(super) struct Opened {
    context: Arc<Context>,
    start: Address,
    close: Option<Box<dyn FnOnce() -> CUresult + Send + Sync>>,
    open: Arc<AtomicUsize>,
}

/// Keeps an allocation of another process mapped.
pub struct Mapping {
    pub address: Address,
    _opened: Arc<Opened>,
}

impl Mapping {
    pub(super) fn new(opened: Arc<Opened>, offset: u64) -> Self {
        Self { address: opened.start + offset, _opened: opened }
    }
}

impl Device {
    pub fn export(&self, address: Address) -> Result<Export> {
        if !pointer::is_plain(address) {
            bail!(Unsupported, "only memory from cuMemAlloc has an IPC handle");
        }
        let _current = self.enter()?;
        let (start, mut handle) = (pointer::allocation_at(address)?.0, [0; 64]);
        // SAFETY: the call writes a handle of 64 bytes.
        unsafe { sys::cuIpcGetMemHandle(handle.as_mut_ptr().cast(), start) }
            .or_cannot("export GPU memory")?;
        Ok(Export { handle, offset: address - start })
    }

    /// Maps an export, and fails if more than `limit` allocations would be open. Opening one may wait for the device,
    /// so this returns `None` if the allocation is not open yet and a stream is waiting.
    pub fn import(&self, Export { handle, offset }: Export, limit: usize) -> Result<Option<Mapping>> {
        let open = || {
            let (mut start, raw) = (0, sys::CUipcMemHandle { reserved: bytemuck::cast(handle) });
            let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
            // SAFETY: the driver checks the handle, and writes one address.
            unsafe { sys::cuIpcOpenMemHandle_v2(&mut start, raw, flags) }
                .or_cannot("map a peer's GPU memory")?;
            // SAFETY: we opened it, and this is called once nothing uses it.
            Ok(Import { start, close: Box::new(move || unsafe { sys::cuIpcCloseMemHandle(start) }) })
        };
        let mut imports = self.imports.in_use.lock();
        imports.retain(|_, opened| opened.strong_count() > 0);
        let opened = match imports.get(&handle).and_then(Weak::upgrade) {
            Some(opened) => opened,
            None => {
                let Some(opened) = self.open_import(limit, open)? else { return Ok(None) };
                imports.insert(handle, Arc::downgrade(&opened));
                opened
            }
        };
        Ok(Some(Mapping::new(opened, offset)))
    }

    /// Calls `open` in the context, and counts what it has mapped. `None` if a stream is waiting.
    pub(super) fn open_import(
        &self,
        limit: usize,
        open: impl FnOnce() -> Result<Import>,
    ) -> Result<Option<Arc<Opened>>> {
        let (_current, count) = (self.enter()?, &self.imports.open);
        let check_limit = || match count.load(Relaxed) >= limit {
            true => bail!(Limit, "{limit} allocations are mapped already. Raise FARSIDE_GPU_MAPPINGS"),
            false => Ok(()),
        };
        check_limit()?;
        // Only one thread at a time gets in here, so this second check is exact.
        let opened = stream_waits::unless_waiting(|| {
            check_limit()?;
            let Import { start, close } = open()?;
            count.fetch_add(1, Relaxed);
            Ok(Arc::new(Opened {
                context: self.context.clone(),
                start,
                close: Some(close),
                open: count.clone(),
            }))
        });
        opened.transpose()
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        let open = self.open.clone();
        if let Some(close) = self.close.take() {
            release::defer(&self.context, close);
        }
        release::defer_call(move || _ = open.fetch_sub(1, Relaxed));
    }
}
