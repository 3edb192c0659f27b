//! Windows over pooled and virtual memory whose creator asked for a shareable handle.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaStream, result};
use farside::gpu::{Gpu, Path};
use farside::raw::RawWindow;
use farside::{Result, Team, WindowOptions};

use crate::driver::{
    GRANULARITY, check_skipped_on_a_device, count, fail, skipped_on_a_device, virtual_pieces,
};
use crate::jobs::{job, linked, values_of};

/// The address of an allocation in a new pool that can be exported. Both last as long as the process.
fn shareable_pooled(stream: &Arc<CudaStream>, len: usize) -> Result<u64> {
    let (mut properties, mut pool, mut address) = ([0; 22], null_mut(), 0);
    // Pinned memory that can be exported as a descriptor, on this GPU.
    properties[..4].copy_from_slice(&[1, 1, 1, stream.context().cu_device()]);
    stream.context().bind_to_thread()?;
    // SAFETY: the array has the layout of the driver's structure, and each call writes one word.
    unsafe {
        sys::cuMemPoolCreate(&mut pool, properties.as_ptr().cast()).result()?;
        // The first allocation keeps the second from the start of the pool.
        for len in [512, len] {
            sys::cuMemAllocFromPoolAsync(&mut address, len, pool, stream.cu_stream()).result()?;
        }
    }
    Ok(stream.synchronize().map(|()| address)?)
}

/// Fills the other rank's part of a window over `len` bytes, checks this rank's own, and says how the data went.
fn fill(world: &Team, base: u64, len: usize) -> Result<Path> {
    let (other, values, mut seen) = (1 - world.rank(), values_of(world.rank(), len / 8), vec![0u64; len / 8]);
    // SAFETY: the memory outlives the window, and each fence ends the loans before it.
    unsafe {
        let window = RawWindow::over(world, base as *mut u8, len, 1, &WindowOptions::new())?;
        window.fence(true)?;
        window.put(other, 0, values.as_ptr().cast(), len)?;
        window.fence(false)?;
        let path = window.gpu_path(other)?;
        window.free()?;
        result::memcpy_dtoh_sync(&mut seen, base)?;
        assert!(seen == values_of(other, len / 8), "the data are wrong by the path {path}");
        Ok(path)
    }
}

fn assert_staged(path: Path, words: &str) {
    assert!(matches!(&path, Path::Staged { why, .. } if why.contains(words)), "{path}");
}

#[test]
fn a_window_in_a_shareable_pool_is_mapped() {
    job(2).run(|world| {
        let stream = Gpu::open(world)?.context().new_stream()?;
        let base = shareable_pooled(&stream, 1 << 20)?;
        for (offset, len) in [(0, 1 << 20), (4104, 8000)] {
            assert_eq!(fill(world, base + offset, len)?, Path::Ipc);
        }
        assert!(check_skipped_on_a_device() || [count("pools"), count("imported bytes")] == [1, 0]);
        Ok(())
    });
}

#[test]
fn a_window_across_shareable_virtual_allocations_is_mapped() {
    job(2).run(|world| {
        let gpu = Gpu::open(world)?;
        let base = virtual_pieces(gpu.context(), &[true; 4], false)?;
        for (offset, len) in [(GRANULARITY + 4104, 2 * GRANULARITY), (0, 8), (0, 4 * GRANULARITY)] {
            assert_eq!(fill(world, base + offset as u64, len)?, Path::Ipc);
        }
        assert!(
            check_skipped_on_a_device() || [count("physical allocations"), count("reservations")] == [4, 1]
        );
        Ok(())
    });
}

#[test]
fn two_windows_share_one_allocation_and_end_apart() {
    job(2).run(|world| {
        let stream = Gpu::open(world)?.context().new_stream()?;
        for base in [shareable_pooled(&stream, 4096)?, virtual_pieces(stream.context(), &[true], false)?] {
            let (other, value, mut seen) = (1 - world.rank(), base, 0u64);
            // SAFETY: the memory outlives the window, and each fence ends the loans before it.
            unsafe {
                let lasting = RawWindow::over(world, base as *mut u8, 8, 1, &WindowOptions::new())?;
                assert_eq!(lasting.gpu_path(other)?, Path::Ipc);
                assert_eq!(fill(world, base + 1024, 1024)?, Path::Ipc);
                let listed =
                    std::process::Command::new("ls").args(["-l", "/proc/self/fd/"]).output().unwrap().stdout;
                assert!(
                    !["stand-in", "nvidia"]
                        .iter()
                        .any(|file| String::from_utf8_lossy(&listed).contains(file))
                );
                lasting.fence(true)?;
                lasting.put(other, 0, (&raw const value).cast(), 8)?;
                lasting.fence(true)?;
                lasting.get(other, 0, (&raw mut seen).cast(), 8)?;
                lasting.fence(false)?;
                lasting.free()?;
            }
            assert_eq!(seen, value);
        }
        assert!(check_skipped_on_a_device() || [count("pools"), count("imported bytes")] == [1, 0]);
        Ok(())
    });
}

#[test]
fn memory_that_cannot_be_shared_is_staged_and_says_why() {
    job(2).run(|world| {
        let stream = Gpu::open(world)?.context().new_stream()?;
        // SAFETY: the memory is left to the end of the process.
        let in_default_pool = unsafe { result::malloc_async(stream.cu_stream(), 64) }?;
        stream.synchronize()?;
        assert_staged(fill(world, in_default_pool, 64)?, "`handleTypes`");
        let half_shareable = virtual_pieces(stream.context(), &[true, false], false)?;
        assert_staged(fill(world, half_shareable + GRANULARITY as u64 - 8, 16)?, "`requestedHandleTypes`");

        let many = virtual_pieces(stream.context(), &[true; 24], false)?;
        let open = std::fs::read_dir("/proc/self/fd").unwrap().count() as u64;
        let limit = libc::rlimit { rlim_cur: 2 * (open + 12), rlim_max: 2 * (open + 12) };
        // SAFETY: the call reads one structure.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
        assert_staged(fill(world, many, 24 * GRANULARITY)?, "ulimit -n");
        Ok(())
    });
}

#[test]
fn an_import_that_fails_at_any_call_leaves_nothing_mapped() {
    if skipped_on_a_device() {
        return;
    }
    job(2).run(|world| {
        let stream = Gpu::open(world)?.context().new_stream()?;
        let (pooled, pieces) =
            (shareable_pooled(&stream, 64)?, virtual_pieces(stream.context(), &[true; 2], false)?);
        let across = pieces + GRANULARITY as u64 - 8;
        for (base, call, skip) in [
            (pooled, "cuMemPoolImportFromShareableHandle", 0),
            (pooled, "cuMemPoolSetAccess", 0),
            (pooled, "cuMemPoolImportPointer", 0),
            (across, "cuMemAddressReserve", 0),
            (across, "cuMemImportFromShareableHandle", 1),
            (across, "cuMemMap", 1),
            (across, "cuMemSetAccess", 0),
        ] {
            fail(call, CUresult::CUDA_ERROR_UNKNOWN, skip, 1);
            assert_staged(fill(world, base, 16)?, "CUDA_ERROR_UNKNOWN");
            assert_eq!(["pools", "physical allocations", "reservations"].map(count), [1, 2, 1], "{call}");
        }
        Ok(())
    });
}

#[test]
fn shareable_memory_is_mapped_between_gpus_only_with_peer_access() {
    if skipped_on_a_device() {
        return;
    }
    for link in ["none", "access"] {
        linked(2, link).run(|world| {
            let stream = Gpu::open(world)?.context().new_stream()?;
            let has_access = std::env::var("STAND_IN_LINK").unwrap() == "access";
            for base in [shareable_pooled(&stream, 64)?, virtual_pieces(stream.context(), &[true], false)?] {
                assert_eq!(fill(world, base, 64)? == Path::Ipc, has_access);
            }
            Ok(())
        });
    }
}
