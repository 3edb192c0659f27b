//! Other processes' stream-ordered pools, and the allocations in them that are mapped here.
//!
//! NVIDIA's cuda-python reports that the driver counts imports badly.
//! A second import of an allocation gives the same address, which the first free unmaps.
//! A second import of a pool gives the same handle with another reference, and none can be dropped while the pool has an
//! allocation mapped. So the counts are kept here.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUmemoryPool, CUresult};
use parking_lot::Mutex;

use super::driver::DriverResult;
use super::ipc::Import;
use super::memory::Address;
use super::shareable::{AS_DESCRIPTOR, as_handle, first_failure};
use crate::Result;

#[derive(Default)]
struct Pool {
    references: usize,
    /// How many imports each mapped allocation has.
    allocations: BTreeMap<Address, usize>,
}

/// By handle. It is locked over the driver's calls, so that no import gets an address that is about to be freed.
static POOLS: Mutex<BTreeMap<usize, Pool>> = Mutex::new(BTreeMap::new());

/// Maps an allocation of the pool that has this descriptor. `access` is a `CUmemAccessDesc`.
pub(super) fn import(descriptor: &OwnedFd, mut allocation: [u8; 64], access: &[i32; 3]) -> Result<Import> {
    let (pools, mut handle, mut start) = (&mut *POOLS.lock(), null_mut(), 0);
    // SAFETY: the driver checks what it is given, and each call writes at most one word.
    let mapped = unsafe {
        sys::cuMemPoolImportFromShareableHandle(&mut handle, as_handle(descriptor), AS_DESCRIPTOR, 0)
            .or_cannot("map a peer's pool")?;
        sys::cuMemPoolSetAccess(handle, access.as_ptr().cast(), 1).result().and_then(|()| {
            sys::cuMemPoolImportPointer(&mut start, handle, allocation.as_mut_ptr().cast()).result()
        })
    };
    let handle = handle as usize;
    let pool = pools.entry(handle).or_default();
    pool.references += 1;
    if let Err(error) = mapped.or_cannot("map a peer's pooled memory") {
        destroy_if_unused(pools, handle);
        return Err(error);
    }
    *pool.allocations.entry(start).or_default() += 1;
    Ok(Import { start, close: Box::new(move || close(handle, start)) })
}

fn close(handle: usize, start: Address) -> CUresult {
    let pools = &mut *POOLS.lock();
    let allocations = &mut pools.entry(handle).or_default().allocations;
    if let Some(imports @ 2..) = allocations.remove(&start) {
        allocations.insert(start, imports - 1);
        return CUresult::CUDA_SUCCESS;
    }
    // SAFETY: we imported it, and its last user has gone.
    first_failure([unsafe { sys::cuMemFree_v2(start) }, destroy_if_unused(pools, handle)])
}

fn destroy_if_unused(pools: &mut BTreeMap<usize, Pool>, handle: usize) -> CUresult {
    let is_unused = pools.get(&handle).is_some_and(|pool| pool.allocations.is_empty());
    let references = is_unused.then(|| pools.remove(&handle)).flatten().map_or(0, |pool| pool.references);
    // SAFETY: each reference is one of ours.
    first_failure((0..references).map(|_| unsafe { sys::cuMemPoolDestroy(handle as CUmemoryPool) }))
}
