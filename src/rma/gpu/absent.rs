//! What takes the place of `gpu` in a build without the feature `cuda`, where none of this rank's memory is on a GPU.

use std::sync::Arc;

use farside_atomics::ElementType;
use farside_windows::Row;

use super::op::Action;
use super::select::GpuMapping;
use super::submit::AtomicShape;
use super::window::Target;
use super::{AtomicOp, Buffer};
use crate::Result;

pub(crate) enum GpuRegion {}

#[derive(Default)]
pub(crate) struct Routes(());

/// Whether an address is in GPU memory, managed memory included. Always false without the feature `cuda`.
#[inline(always)]
pub fn is_on_gpu(_address: *const u8) -> bool {
    false
}

/// False if [`is_on_gpu`] is known to be false for every address, as it always is without the feature `cuda`.
#[inline(always)]
pub fn may_have_gpu_memory() -> bool {
    false
}

/// Whether this process can use a GPU. Always false without the feature `cuda`.
pub fn has_gpu() -> bool {
    false
}

pub(crate) unsafe fn copy(from: Buffer<'_>, to: Buffer<'_>) -> Result<()> {
    // SAFETY: the caller's contract is the same.
    unsafe { from.copy_on_host(to) };
    Ok(())
}

pub(super) fn find_mapping(_: Target<'_>, _: usize, _: Option<AtomicShape>) -> Result<Option<GpuMapping>> {
    Ok(None)
}

impl GpuRegion {
    pub fn over(_: *mut u8, _: usize) -> Result<Option<Arc<Self>>> {
        Ok(None)
    }

    pub fn for_attachment(_: *mut u8) -> Result<Option<Arc<Self>>> {
        Ok(None)
    }

    pub fn base(&self) -> *mut u8 {
        match *self {}
    }

    pub fn is_on_gpu_of(&self, _: &Self) -> bool {
        match *self {}
    }

    pub fn is_owned(&self) -> bool {
        match *self {}
    }

    pub unsafe fn read_word(&self, _: usize) -> Result<u64> {
        match *self {}
    }

    pub(super) fn flush_rdma_writes(&self) -> Result<()> {
        match *self {}
    }

    pub(super) fn await_shortcuts(&self) -> bool {
        match *self {}
    }

    pub(super) fn describe(&self) -> Vec<u8> {
        match *self {}
    }

    pub(super) unsafe fn write(&self, _: *mut u8, _: &[u8], _: bool) -> Result<()> {
        match *self {}
    }

    pub(super) unsafe fn read(&self, _: *mut u8, _: usize) -> Result<Vec<u8>> {
        match *self {}
    }

    pub(super) unsafe fn update(&self, _: *mut u8, _: ElementType, _: AtomicOp) -> Result<u64> {
        match *self {}
    }

    pub(super) unsafe fn apply(
        &self,
        _: Action,
        _: impl Iterator<Item = Row>,
        _: &[u8],
        _: &mut [u8],
    ) -> Result<()> {
        match *self {}
    }
}

impl Routes {
    pub fn close(&self, closed: impl FnOnce()) {
        closed();
    }
}
