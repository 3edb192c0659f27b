//! What the driver knows about an address. Nothing is cached: an address can be freed, and come back as another
//! kind of memory.

use std::ptr::null_mut;

use cudarc::driver::sys::{
    self, CUcontext, CUmemorytype, CUpointer_attribute, CUpointer_attribute::*, CUresult,
};

use super::driver::DriverResult;
use super::loaded_driver;
use super::memory::Address;
use crate::Result;

pub(super) struct Owner {
    /// Null for memory from a pool or from the virtual memory calls.
    pub context: CUcontext,
    pub ordinal: i32,
    is_managed: bool,
}

impl Owner {
    /// Whether the memory came from `cuMemAlloc`. `IS_LEGACY_CUDA_IPC_CAPABLE` should say so, but UCX's source reports
    /// drivers in which that attribute is false for all memory.
    fn is_plain(&self) -> bool {
        !self.context.is_null() && !self.is_managed
    }

    /// Whether the synchronous copies to its address are complete when they return.
    pub fn syncs_copies(&self, address: Address) -> bool {
        !self.context.is_null() && has_attribute(address, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
    }
}

/// Whether an address is in device memory, managed memory included.
#[inline]
pub fn is_device_memory(address: Address) -> bool {
    loaded_driver::may_have_driver() && owner_of(address).is_some()
}

/// Has synchronous copies to an address's allocation return only when they are complete. Its context must be current.
pub(super) fn sync_copies(address: Address) -> CUresult {
    // SAFETY: the attribute is an integer.
    unsafe {
        sys::cuPointerSetAttribute(
            std::ptr::from_ref(&1u32).cast(),
            CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
            address,
        )
    }
}

/// Whether an address is in memory from `cuMemAlloc`.
pub(super) fn is_plain(address: Address) -> bool {
    owner_of(address).is_some_and(|owner| owner.is_plain())
}

pub fn is_pooled_or_virtual(address: Address) -> bool {
    owner_of(address).is_some_and(|owner| owner.context.is_null() && !owner.is_managed)
}

/// The start and length of the allocation that has an address. Of virtual memory, that is one physical allocation.
pub(super) fn allocation_at(address: Address) -> Result<(Address, usize)> {
    let (mut start, mut len) = (0, 0);
    // SAFETY: the call writes an address and a length.
    unsafe { sys::cuMemGetAddressRange_v2(&mut start, &mut len, address) }
        .or_cannot("find an allocation's start")?;
    Ok((start, len))
}

/// The stream-ordered pool that an address is from.
pub(super) fn pool_of(address: Address) -> Option<sys::CUmemoryPool> {
    let mut pool: sys::CUmemoryPool = null_mut();
    // SAFETY: the call writes at most one handle.
    unsafe {
        sys::cuPointerGetAttribute((&raw mut pool).cast(), CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, address)
    };
    (!pool.is_null()).then_some(pool)
}

/// Whether the driver lets an adapter register memory that did not come from `cuMemAlloc`.
pub(super) fn is_rdma_capable(address: Address) -> bool {
    owner_of(address).is_some_and(|owner| !owner.is_managed)
        && has_attribute(address, CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE)
}

/// Reads a boolean attribute of device memory. One that the driver refuses is false.
fn has_attribute(address: Address, attribute: CUpointer_attribute) -> bool {
    let mut value = 0u32;
    // SAFETY: the call writes at most one integer.
    let asked = unsafe { sys::cuPointerGetAttribute((&raw mut value).cast(), attribute, address) };
    asked == CUresult::CUDA_SUCCESS && value != 0
}

/// It asks only for attributes that all memory has, since one refusal would make device memory pass for the host's.
#[inline(never)]
pub(super) fn owner_of(address: Address) -> Option<Owner> {
    let get_attributes = loaded_driver::pointer_query()?;
    let (mut memory_type, mut context, mut ordinal, mut is_managed) =
        (0u32, null_mut::<sys::CUctx_st>(), 0, 0u32);
    let mut attributes = [
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CU_POINTER_ATTRIBUTE_CONTEXT,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_IS_MANAGED,
    ];
    let mut values = [
        (&raw mut memory_type).cast(),
        (&raw mut context).cast(),
        (&raw mut ordinal).cast(),
        (&raw mut is_managed).cast(),
    ];
    // SAFETY: each value has its attribute's type. If nobody has started the driver the call fails, and there is
    // no device memory.
    let asked =
        unsafe { get_attributes(values.len() as u32, attributes.as_mut_ptr(), values.as_mut_ptr(), address) };
    let is_device =
        asked == CUresult::CUDA_SUCCESS && memory_type == CUmemorytype::CU_MEMORYTYPE_DEVICE as u32;
    is_device.then_some(Owner { context, ordinal, is_managed: is_managed != 0 })
}
