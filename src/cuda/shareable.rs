//! Sharing pooled and virtual memory with another process. `cuIpcGetMemHandle` refuses both. The driver exports them as
//! file descriptors instead, and only if their creator asked for that handle type.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::{self, CUmemAllocationHandleType, CUresult};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Resource, getrlimit};

use super::driver::DriverResult;
use super::ipc::{Import, Mapping};
use super::memory::Address;
use super::{Device, imported_pools, pointer};
use crate::error::bail;
use crate::{Error, Result};

pub(super) const AS_DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
/// A range of virtual memory may span many physical allocations, and each keeps a descriptor open.
const MAX_ALLOCATIONS: usize = 128;

/// All that another process needs to find a range of ours, for as long as its descriptors are open here.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Shareable {
    /// A pool's descriptor, or one for each physical allocation.
    descriptors: [RawFd; MAX_ALLOCATIONS],
    /// The length of each physical allocation. All are zero for a pool.
    lens: [u64; MAX_ALLOCATIONS],
    /// Names an allocation within a pool.
    in_pool: [u8; 64],
    /// Of the range, in the first allocation.
    offset: u64,
}

/// Gives this process a copy of one of the exporter's descriptors.
pub type CopyDescriptor<'a> = &'a dyn Fn(RawFd) -> Result<OwnedFd>;

impl Device {
    /// Exports a range of pooled or virtual memory. The descriptors must stay open while peers may import it.
    pub fn export_shareable(&self, address: Address, len: usize) -> Result<(Shareable, Vec<OwnedFd>)> {
        let _current = self.enter()?;
        let (mut export, mut descriptors) = (Shareable::zeroed(), Vec::new());
        let start = pointer::allocation_at(address)?.0;
        export.offset = address - start;
        if let Some(pool) = pointer::pool_of(address) {
            // SAFETY: the first call writes a descriptor, and the second 64 bytes.
            unsafe {
                descriptors.push(new_descriptor("a pool, which needs that in its `handleTypes`", |to| {
                    sys::cuMemPoolExportToShareableHandle(to, pool, AS_DESCRIPTOR, 0)
                })?);
                sys::cuMemPoolExportPointer(export.in_pool.as_mut_ptr().cast(), start)
                    .or_cannot("export pooled memory")?;
            }
        } else {
            let mut next = start;
            while next < address + len as u64 {
                let Some(piece_len) = export.lens.get_mut(descriptors.len()) else {
                    bail!(Limit, "it spans more than {MAX_ALLOCATIONS} allocations from cuMemCreate");
                };
                *piece_len = pointer::allocation_at(next)?.1 as u64;
                descriptors.push(export_physical(next)?);
                next += *piece_len;
            }
        }
        export.descriptors.iter_mut().zip(&descriptors).for_each(|(to, open)| *to = open.as_raw_fd());
        Ok((export, descriptors))
    }

    /// Like [`import`](Self::import).
    pub fn import_shareable(
        &self,
        export: &Shareable,
        copy: CopyDescriptor<'_>,
        limit: usize,
    ) -> Result<Option<Mapping>> {
        // The words of a `CUmemAccessDesc`, whose fields cudarc names differently in each CUDA version.
        let (on_a_gpu, read_and_write) = (1, 3);
        let access = [on_a_gpu, self.context.device(), read_and_write];
        let opened = self.open_import(limit, || match export.lens[0] {
            0 => imported_pools::import(&copy(export.descriptors[0])?, export.in_pool, &access),
            _ => import_virtual(export, copy, &access),
        })?;
        Ok(opened.map(|opened| Mapping::new(opened, export.offset)))
    }
}

/// # Safety
/// If `export` succeeds, it must have written a new descriptor to its argument.
unsafe fn new_descriptor(what: &str, export: impl FnOnce(*mut c_void) -> CUresult) -> Result<OwnedFd> {
    let mut descriptor: RawFd = -1;
    export((&raw mut descriptor).cast()).or_cannot(format_args!("get a file descriptor for {what}"))?;
    // SAFETY: the caller vouches for it.
    let owned = unsafe { OwnedFd::from_raw_fd(descriptor) };
    // New descriptors take the lowest free number, so this leaves half of them for sockets and the program.
    if getrlimit(Resource::Nofile).current.is_some_and(|limit| descriptor as u64 >= limit / 2) {
        bail!(Limit, "sharing it would leave too few file descriptors. Raise `ulimit -n`");
    }
    // A child that inherited it would keep the memory allocated.
    fcntl_setfd(&owned, FdFlags::CLOEXEC)
        .map_err(|cause| Error::system("keep a descriptor from children", cause))?;
    Ok(owned)
}

fn export_physical(address: Address) -> Result<OwnedFd> {
    let mut physical = 0;
    // SAFETY: the first call writes a handle, which is released once, and the second a descriptor.
    unsafe {
        sys::cuMemRetainAllocationHandle(&mut physical, address as *mut c_void)
            .or_cannot("export memory that is neither plain, pooled nor virtual")?;
        let descriptor = new_descriptor("virtual memory, which needs that in `requestedHandleTypes`", |to| {
            sys::cuMemExportToShareableHandle(to, physical, AS_DESCRIPTOR, 0)
        });
        sys::cuMemRelease(physical);
        descriptor
    }
}

/// The driver takes a descriptor's number in place of a pointer.
pub(super) fn as_handle(descriptor: &OwnedFd) -> *mut c_void {
    std::ptr::without_provenance_mut(descriptor.as_raw_fd() as usize)
}

fn import_virtual(export: &Shareable, copy: CopyDescriptor<'_>, access: &[i32; 3]) -> Result<Import> {
    let pieces = export.descriptors.iter().zip(export.lens).take_while(|&(_, len)| len > 0);
    let total = pieces.clone().fold(0u64, |sum, (_, len)| sum.saturating_add(len)) as usize;
    let (mut start, mut mapped) = (0, Vec::new());
    // SAFETY: the call writes one address.
    unsafe { sys::cuMemAddressReserve(&mut start, total, 0, 0, 0) }
        .or_cannot("reserve addresses on the GPU")?;
    let map_all = || {
        let mut next = start;
        for (&descriptor, len) in pieces {
            let (descriptor, mut physical) = (copy(descriptor)?, 0);
            // SAFETY: the range is reserved, and a mapping keeps its memory after the handle is released.
            unsafe {
                sys::cuMemImportFromShareableHandle(&mut physical, as_handle(&descriptor), AS_DESCRIPTOR)
                    .or_cannot("open a peer's virtual memory")?;
                let outcome = sys::cuMemMap(next, len as usize, 0, physical, 0);
                sys::cuMemRelease(physical);
                outcome.or_cannot("map a peer's virtual memory")?;
            }
            mapped.push((next, len as usize));
            next += len;
        }
        // SAFETY: the whole range is mapped.
        unsafe { sys::cuMemSetAccess(start, total, access.as_ptr().cast(), 1) }
            .or_cannot("reach a peer's virtual memory from this GPU")
    };
    let outcome = { map_all }();
    // SAFETY: the ranges are ours, and this is called once nothing uses them.
    let close = move || unsafe {
        let unmapped = first_failure(mapped.into_iter().map(|(piece, len)| sys::cuMemUnmap(piece, len)));
        first_failure([unmapped, sys::cuMemAddressFree(start, total)])
    };
    match outcome {
        Ok(()) => Ok(Import { start, close: Box::new(close) }),
        Err(error) => {
            close();
            Err(error)
        }
    }
}

/// It takes every result, so each call is made.
pub(super) fn first_failure(results: impl IntoIterator<Item = CUresult>) -> CUresult {
    let success = CUresult::CUDA_SUCCESS;
    results.into_iter().fold(success, |first, next| if first == success { next } else { first })
}
