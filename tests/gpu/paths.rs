//! Which GPU and which path each rank gets, and what happens when a faster path is refused.

use cudarc::driver::sys::{CUmemAttach_flags, CUresult};
use cudarc::driver::{DevicePtr, result};
use farside::gpu::{Gpu, Path};
use farside::raw::{self, RawWindow};
use farside::{Result, Symmetric, Team, WindowOptions};

use crate::driver::{
    check_skipped_on_a_device, count, fail, skipped_on_a_device, skipped_without_managed_memory,
    virtual_memory,
};
use crate::jobs::{job, linked, over_tcp};

/// Checks that the other rank can be reached, and says how.
fn path_to_other(window: &Symmetric<u64>) -> Result<Path> {
    let (rank, other) = (window.team().rank(), 1 - window.team().rank());
    window.put(other, 0, &[rank as u64 + 1])?;
    window.barrier()?;
    assert_eq!(window.load(rank, 0)?, other as u64 + 1);
    window.gpu_path(other)
}

fn assert_staged(path: Path, words: &str) {
    assert!(matches!(&path, Path::Staged { why, .. } if why.contains(words)), "{path}");
}

#[test]
fn ranks_take_the_visible_gpus_of_their_host_in_turn() {
    if skipped_on_a_device() {
        return;
    }
    let job = linked(5, "access").env("CUDA_VISIBLE_DEVICES", "3,1").hosts(&[0, 1, 0, 0, 1]);
    job.env("FARSIDE_TRANSPORTS", "shm,tcp").env("FARSIDE_INTERFACE", "lo").run(|world| {
        let name = Gpu::open(world)?.context().name()?;
        assert_eq!(name, format!("Stand-in GPU {}", [3, 3, 1, 3, 1][world.rank()]));
        Ok(())
    });
}

#[test]
fn ranks_on_one_gpu_map_each_other_and_others_are_staged() {
    job(2).env("CUDA_VISIBLE_DEVICES", "0").run(|world| {
        let window = Gpu::open(world)?.symmetric(world, 1)?;
        assert_eq!([path_to_other(&window)?, window.gpu_path(world.rank())?], [Path::Ipc, Path::Own]);
        Ok(())
    });
    over_tcp(2).run(|world| {
        assert_staged(path_to_other(&Gpu::open(world)?.symmetric(world, 1)?)?, "share no memory");
        Ok(())
    });
}

#[test]
fn staging_takes_over_with_one_warning_when_ipc_is_refused() {
    if skipped_on_a_device() {
        return;
    }
    let refusals = [
        (linked(2, "none"), "PEER_ACCESS_UNSUPPORTED"),
        (job(2).env("STAND_IN_FAIL", "cuIpcGetMemHandle=801"), "cannot export"),
        (job(2).env("STAND_IN_FAIL", "cuIpcOpenMemHandle_v2=2"), "cannot map"),
    ];
    for (job, words) in refusals {
        let body = |world: &Team| {
            let gpu = Gpu::open(world)?;
            for _ in 0..2 {
                assert_staged(path_to_other(&gpu.symmetric(world, 1)?)?, words);
            }
            Ok(())
        };
        job.run_and_check(body, |outcome| {
            assert!(
                outcome.failure().is_none() && outcome.output_of(0).matches(words).count() == 1,
                "{outcome}"
            );
        });
    }
}

#[test]
fn mappings_are_shared_within_a_segment_and_bounded() {
    job(2).env("CUDA_VISIBLE_DEVICES", "0").env("FARSIDE_GPU_MAPPINGS", "1").run(|world| {
        let gpu = Gpu::open(world)?;
        let small = [gpu.symmetric(world, 1)?, gpu.symmetric(world, 1)?];
        assert_eq!([path_to_other(&small[0])?, path_to_other(&small[1])?], [Path::Ipc, Path::Ipc]);
        assert_staged(path_to_other(&gpu.symmetric(world, 1 << 19)?)?, "FARSIDE_GPU_MAPPINGS");
        // While a queue is open, a mapping that is no longer used cannot be closed, and so still counts.
        gpu.on_stream(&gpu.context().new_stream()?, |_| {
            drop(small);
            assert_staged(path_to_other(&gpu.symmetric(world, 1 << 19)?)?, "FARSIDE_GPU_MAPPINGS");
            Ok(())
        })?;
        assert_eq!(path_to_other(&gpu.symmetric(world, 1 << 19)?)?, Path::Ipc);
        Ok(())
    });
}

/// Makes a window over 1,024 bytes at `base`, and exchanges `value` through it.
pub fn exchange_over(world: &Team, base: u64, value: u64) -> Result<()> {
    let (other, mut seen) = (1 - world.rank(), [0u64; 2]);
    // SAFETY: the caller frees the memory after the window, and each fence ends the loans before it.
    unsafe {
        let window = RawWindow::over(world, base as *mut u8, 1024, 8, &WindowOptions::new())?;
        window.fence(true)?;
        window.put(other, 127, (&raw const value).cast(), 8)?;
        window.fence(true)?;
        window.get(other, 127, (&raw mut seen[0]).cast(), 8)?;
        window.fence(false)?;
        window.free()?;
        if raw::is_on_gpu(base as *const u8) {
            result::memcpy_dtoh_sync(&mut seen[1..], base + 1016)?;
        } else {
            seen[1] = (base as *const u64).add(127).read();
        }
    }
    assert_eq!(seen, [value; 2]);
    Ok(())
}

#[test]
fn a_mapping_does_not_outlive_its_memory_when_an_address_comes_back() {
    job(2).run(|world| {
        let _gpu = Gpu::open(world)?;
        for round in 1..=5 {
            // SAFETY: the memory is freed once, after its window.
            unsafe {
                let base = result::malloc_sync(4096)?;
                exchange_over(world, base + 512, round)?;
                result::free_sync(base)?;
            }
        }
        if !check_skipped_on_a_device() {
            assert_eq!([count("cuIpcOpenMemHandle_v2"), count("imported bytes")], [5, 0]);
        }
        Ok(())
    });
}

#[test]
fn a_window_over_managed_memory_is_staged() {
    if skipped_without_managed_memory() {
        return;
    }
    job(2).run(|world| {
        let _gpu = Gpu::open(world)?;
        // SAFETY: the memory is left to the end of the process.
        let managed = unsafe { result::malloc_managed(1024, CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL) }?;
        exchange_over(world, managed, 2)?;
        assert!(check_skipped_on_a_device() || count("cuIpcOpenMemHandle_v2") == 0);
        Ok(())
    });
}

#[test]
fn windows_over_pooled_virtual_and_mixed_memory_are_staged() {
    job(2).run(|world| {
        let stream = Gpu::open(world)?.context().new_stream()?;
        let (pooled, mut on_host) = (stream.alloc_zeros::<u8>(1024)?, [0u64; 128]);
        stream.synchronize()?;
        // SAFETY: the memory is left to the end of the process.
        let plain = unsafe { result::malloc_sync(1024) }?;
        exchange_over(world, pooled.device_ptr(&stream).0, 1)?;
        exchange_over(world, virtual_memory(stream.context(), false)?, 4)?;
        exchange_over(world, [plain, on_host.as_mut_ptr() as u64][world.rank()], 3)?;
        if !check_skipped_on_a_device() {
            assert_eq!(count("cuIpcOpenMemHandle_v2"), 0);
        }
        Ok(())
    });
}

#[test]
fn a_link_that_is_mapped_one_way_only_still_carries_a_halo() {
    if skipped_on_a_device() {
        return;
    }
    job(2).run(|world| {
        let gpu = Gpu::open(world)?;
        if world.rank() == 0 {
            fail("cuIpcOpenMemHandle_v2", CUresult::CUDA_ERROR_INVALID_HANDLE, 0, i64::MAX);
        }
        crate::halo::compare(&gpu, &farside::Grid::new(world, [6, 5], [true; 2])?, 1, true, 1)
    });
}

#[test]
fn memory_that_a_peer_has_mapped_is_not_freed_when_the_job_ends() {
    job(2).run(|world| {
        let inner = farside::init_with(world.rank(), 2, |bytes| world.allgather_uneven(bytes))?;
        let gpu = Gpu::open(inner.world())?;
        let window = gpu.symmetric(inner.world(), 1)?;
        path_to_other(&window)?;
        inner.finish()?;
        let _kept_by_rank_1 = (world.rank() == 1).then_some((window, gpu));
        assert!(check_skipped_on_a_device() || count("device bytes") > 0);
        world.barrier()
    });
}
