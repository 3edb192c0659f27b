//! A rank's own part of a GPU window, as cudarc sees it.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};
use farside_windows::wording::Count;

use super::Path;
use crate::error::bail;
use crate::raw::RawWindow;
use crate::{Passive, Remote, Result, Window};

/// Elements of this rank's part of a GPU window. Pass `&slice` as a kernel's argument, or to any copy.
///
/// Nothing tracks the work that uses it. Synchronise that work's stream before an epoch, a barrier or a host call
/// that depends on it, or order both on one [`Queue`](super::Queue). A race may tear values, and nothing worse.
#[derive(Clone, Copy, Debug)]
pub struct Slice<'a, T> {
    address: CUdeviceptr,
    len: usize,
    default_stream: &'a Arc<CudaStream>,
    element: PhantomData<T>,
}

impl<T> Slice<'_, T> {
    /// Some of its elements.
    pub fn part(&self, range: Range<usize>) -> Result<Self> {
        if range.start > range.end || range.end > self.len {
            bail!(OutOfBounds, "{range:?} is not a part of a slice of {}", Count(self.len, "element"));
        }
        let address = self.address + (range.start * size_of::<T>()) as u64;
        Ok(Self { address, len: range.len(), ..*self })
    }
}

impl<T> DeviceSlice<T> for Slice<'_, T> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.default_stream
    }
}

impl<T> DevicePtr<T> for Slice<'_, T> {
    fn device_ptr<'a>(&'a self, _: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        (self.address, SyncOnDrop::Record(None))
    }
}

impl<T> DevicePtrMut<T> for Slice<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.device_ptr(stream)
    }
}

// SAFETY: the argument is a device pointer, which the builder borrows until the launch.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b Slice<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, slice: &'b Slice<'_, T>) -> &mut Self {
        self.arg(&slice.address)
    }
}

impl<T: Pod> Remote<T> {
    /// This rank's part of a window in GPU memory.
    pub fn gpu_slice(&self) -> Result<Slice<'_, T>> {
        self.core.check_not_poisoned()?;
        let local = &self.rma().local;
        let Some(default_stream) = local.device.as_ref().and_then(|part| part.device.default_stream.get())
        else {
            bail!(Unsupported, "the window is in host memory. Make it with `WindowOptions::gpu`");
        };
        let (base, size) = local.range();
        Ok(Slice { address: base as u64, len: size / size_of::<T>(), default_stream, element: PhantomData })
    }

    /// How a rank's part of a window in GPU memory is reached. Finding out may take a round trip.
    #[track_caller]
    pub fn gpu_path(&self, rank: usize) -> Result<Path> {
        self.rma().gpu_path(rank)
    }
}

impl RawWindow {
    /// How a rank's part of a window in GPU memory is reached. Finding out may take a round trip.
    #[track_caller]
    pub fn gpu_path(&self, rank: usize) -> Result<Path> {
        self.rma().gpu_path(rank)
    }
}

impl<T: Pod> Window<T> {
    /// This rank's part of a window in GPU memory.
    pub fn gpu_slice(&self) -> Result<Slice<'_, T>> {
        self.remote.gpu_slice()
    }
}

impl<T: Pod> Passive<T> {
    /// This rank's part of a window in GPU memory. Hold this rank's lock while work uses it.
    pub fn gpu_slice(&self) -> Result<Slice<'_, T>> {
        self.remote.gpu_slice()
    }
}
