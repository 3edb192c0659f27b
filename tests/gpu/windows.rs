//! Transfers and synchronisation, between any mix of host and GPU memory.

use cudarc::driver::CudaContext;
use farside::gpu::Gpu;
use farside::{Cmp, ErrorKind, Op, Passive, Pattern, Signal, Signals, Symmetric, Window, WindowOptions};

use crate::driver::{add, add_kernel, count, skipped_on_a_device, skipped_without_managed_memory};
use crate::jobs::{job, neighbours, on_every_path, values_of};

#[test]
fn puts_and_gets_work_between_any_mix_of_host_and_gpu_memory() {
    on_every_path(3, |world, gpu| {
        let ((left, right), stream) = (neighbours(world), gpu.context().new_stream()?);
        // The longest transfer wraps around the staging buffers, and ends inside one.
        for (options, len) in [WindowOptions::new().gpu(gpu), WindowOptions::new()]
            .into_iter()
            .flat_map(|options| [0, 1, 300_001].map(|len| (options.clone(), len)))
        {
            let window = Symmetric::<u64>::with_options(world, 2 * len + 1, &options)?;
            let (own, lefts) = (values_of(world.rank(), len), values_of(left, len));
            window.put(right, 1, &own)?;
            window.put_gpu(right, 1 + len, &stream.clone_htod(&own)?)?;
            window.barrier()?;

            let mut on_host = vec![9; 2 * len + 1];
            window.get(world.rank(), 0, &mut on_host)?;
            assert!(on_host == [&[0], &lefts[..], &lefts].concat());
            window.get(right, 0, &mut on_host)?;
            assert!(on_host == [&[0], &own[..], &own].concat());
            // The stream runs the fill late, and it must not overwrite the get's data.
            let mut on_gpu = stream.alloc_zeros::<u64>(2 * len + 1)?;
            window.get_gpu(right, 0, &mut on_gpu)?;
            assert!(stream.clone_dtoh(&on_gpu)? == on_host);
            window.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn strided_transfers_touch_only_their_elements() {
    on_every_path(2, |world, gpu| {
        let (other, stream) = (1 - world.rank(), gpu.context().new_stream()?);
        let data = Vec::from_iter((0..4000u32).map(|index| [(index % 251) as u8, 1, world.rank() as u8]));
        let scattered = Vec::from_iter((0..120).map(|index| index * 37 % 997));
        let patterns = [
            Pattern::strided(5, &[(120, 8)])?,
            Pattern::strided(1, &[(4, 240), (5, 30), (6, 1)])?,
            Pattern::indexed(&scattered)?,
            Pattern::contiguous(16, 120)?,
        ];
        for (index, target) in patterns.iter().enumerate() {
            let source = &patterns[(index + 1) % patterns.len()];
            let model = Symmetric::<[u8; 3]>::zeroed(world, 1000)?;
            let [mut expected, mut seen] = [(); 2].map(|()| vec![[0; 3]; 1000]);
            model.put_strided(other, target, &data, source)?;
            model.get(other, 0, &mut expected)?;
            let mut fetched = vec![[0; 3]; 1000];
            model.get_strided(other, target, &mut fetched, source)?;

            for from_gpu in [false, true] {
                let window = gpu.symmetric::<[u8; 3]>(world, 1000)?;
                seen.fill([0; 3]);
                if from_gpu {
                    window.put_strided_gpu(other, target, &stream.clone_htod(&data)?, source)?;
                    let mut buffer = stream.alloc_zeros(1000)?;
                    window.get_strided_gpu(other, target, &mut buffer, source)?;
                    seen = stream.clone_dtoh(&buffer)?;
                } else {
                    window.put_strided(other, target, &data, source)?;
                    window.get_strided(other, target, &mut seen, source)?;
                }
                assert!(seen == fetched, "pattern {index}");
                window.get(other, 0, &mut seen)?;
                assert!(seen == expected, "pattern {index}");
            }
        }
        Ok(())
    });
}

#[test]
fn a_kernel_sees_what_a_fence_or_pscw_delivered() {
    on_every_path(3, |world, gpu| {
        let ((left, right), stream) = (neighbours(world), gpu.context().new_stream()?);
        let kernel = add_kernel(gpu.context());
        let mut window = Window::<u64>::with_options(world, 4, &WindowOptions::new().gpu(gpu))?;
        window.fence(|epoch| epoch.put(right, 0, &values_of(world.rank(), 2)))?;
        add(&stream, &kernel, window.gpu_slice()?.part(0..2)?, 100)?;
        stream.synchronize()?;
        window.pscw(&[left], &[right], |epoch| epoch.put_gpu(right, 2, &epoch.gpu_slice()?.part(0..2)?))?;
        let expected =
            [values_of(left, 2), values_of(right, 2)].concat().into_iter().map(|value| value + 100);
        assert_eq!(stream.clone_dtoh(&window.gpu_slice()?)?, Vec::from_iter(expected));
        Ok(())
    });
}

#[test]
fn an_exclusive_lock_guards_gpu_memory() {
    on_every_path(3, |world, gpu| {
        let total = Passive::<u64>::with_options(world, 1, &WindowOptions::new().gpu(gpu))?;
        let stream = gpu.context().new_stream()?;
        for _ in 0..10 {
            total.lock_exclusive(0, |target| {
                let mut seen = stream.alloc_zeros::<u64>(1)?;
                target.get_gpu(0, &mut seen)?;
                target.put(0, &[stream.clone_dtoh(&seen)?[0] + 1])
            })?;
        }
        world.barrier()?;
        assert_eq!(total.lock_shared(0, |target| target.load(0))?, 30);
        Ok(())
    });
}

#[test]
fn a_signal_never_overtakes_data_on_its_way_to_a_gpu() {
    on_every_path(2, |world, gpu| {
        let (other, len, stream) = (1 - world.rank(), 40_000, gpu.context().new_stream()?);
        for arrived in [gpu.signals(world, 1)?, Signals::new(world, 1)?] {
            let inbox = gpu.symmetric::<u64>(world, 2 * len)?;
            for round in 1..=6 {
                let half = round as usize % 2 * len;
                let (data, signal) = (vec![round; len], Signal::Add(1));
                match round % 3 {
                    0 => inbox.put_signal_gpu(other, half, &stream.clone_htod(&data)?, &arrived, 0, signal),
                    _ => inbox.put_signal(other, half, &data, &arrived, 0, signal),
                }?;
                arrived.wait_until(0, Cmp::Ge, round)?;
                let seen = stream.clone_dtoh(&inbox.gpu_slice()?.part(half..half + len)?)?;
                assert!(seen.iter().all(|&value| value == round));
            }
        }
        Ok(())
    });
}

#[test]
fn windows_start_zeroed_in_memory_that_others_have_used_and_may_be_uneven() {
    job(3).run(|world| {
        let gpu = Gpu::open(world)?;
        let (options, stream) = (WindowOptions::new().gpu(&gpu).uneven(true), gpu.context().new_stream()?);
        let (_keeps_the_segment, kernel) = (gpu.symmetric::<u8>(world, 1)?, add_kernel(gpu.context()));
        for _ in 0..4 {
            let window = Symmetric::<u64>::with_options(world, 100 * world.rank(), &options)?;
            stream.synchronize()?;
            assert_eq!(stream.clone_dtoh(&window.gpu_slice()?)?, vec![0; 100 * world.rank()]);
            assert_eq!(window.put(1, 100, &[1]).unwrap_err().kind(), ErrorKind::OutOfBounds);
            if world.rank() > 0 {
                // This kernel has not run yet when the window is dropped.
                add(&stream, &kernel, window.gpu_slice()?, 7)?;
            }
            drop(window);
            world.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn bad_calls_are_refused_and_write_nothing() {
    job(2).run(|world| {
        let gpu = Gpu::open(world)?;
        let (options, stream) = (WindowOptions::new().gpu(&gpu), gpu.context().new_stream()?);
        let (window, mut ones) = (gpu.symmetric::<f64>(world, 4)?, stream.clone_htod(&[1.0; 4])?);
        let far = Pattern::strided(0, &[(4, 2)])?;
        let refusals = [
            (window.put_gpu(2, 0, &ones), ErrorKind::InvalidRank),
            (window.put_gpu(0, 1, &ones), ErrorKind::OutOfBounds),
            (window.get_gpu(0, usize::MAX, &mut ones), ErrorKind::OutOfBounds),
            (window.put_strided_gpu(0, &Pattern::contiguous(0, 4)?, &ones, &far), ErrorKind::OutOfBounds),
            (window.accumulate_gpu(0, 0, &ones, Op::Xor), ErrorKind::InvalidArgument),
            (
                window.get_accumulate_gpu(0, 0, &window.gpu_slice()?.part(0..3)?, &mut ones, Op::Sum),
                ErrorKind::InvalidArgument,
            ),
            (
                window.put_signal_gpu(0, 0, &ones, &Signals::new(world, 1)?, 1, Signal::Add(1)),
                ErrorKind::OutOfBounds,
            ),
            (window.gpu_slice()?.part(3..5).map(drop), ErrorKind::OutOfBounds),
            (Symmetric::<u8>::zeroed(world, 1)?.gpu_slice().map(drop), ErrorKind::Unsupported),
            (Window::<u8>::with_options(world, 1, &options)?.local().map(drop), ErrorKind::Unsupported),
            (Window::<u8>::with_options(world, 1, &options)?.local_mut().map(drop), ErrorKind::Unsupported),
            (Passive::<u8>::with_options(world, 1, &options)?.lock_local(|_| Ok(())), ErrorKind::Unsupported),
            (
                Window::<u8>::with_options(world, 1, &options.clone().pinned(true)).map(drop),
                ErrorKind::Unsupported,
            ),
            (gpu.symmetric::<u8>(world, 1 << 50).map(drop), ErrorKind::OutOfMemory),
            (gpu.symmetric::<u8>(world, 1 + world.rank()).map(drop), ErrorKind::Mismatch),
            (
                Window::<u8>::with_options(world, 1, &[options, WindowOptions::new()][world.rank()])
                    .map(drop),
                ErrorKind::Mismatch,
            ),
        ];
        for (index, (outcome, kind)) in refusals.into_iter().enumerate() {
            assert_eq!(outcome.map_err(|error| error.kind()), Err(kind), "refusal {index}");
        }
        window.barrier()?;
        assert_eq!(stream.clone_dtoh(&window.gpu_slice()?)?, [0.0; 4]);
        Ok(())
    });
}

#[test]
fn windows_live_in_the_applications_context_and_take_buffers_from_another() {
    job(2).run(|world| {
        let own = CudaContext::new_non_primary(0, 0)?;
        let (gpu, other) = (Gpu::in_context(world, &own)?, 1 - world.rank());
        let window = gpu.symmetric::<u64>(world, 3)?;
        let primary = CudaContext::new(0)?;
        window.put_gpu(other, 0, &primary.new_stream()?.clone_htod(&values_of(world.rank(), 3))?)?;
        window.barrier()?;
        assert_eq!(
            cudarc::driver::result::ctx::get_current()?,
            Some(primary.cu_ctx()),
            "ours is current no longer"
        );
        let stream = own.new_stream()?;
        add(&stream, &add_kernel(&own), window.gpu_slice()?, 0)?;
        assert_eq!(stream.clone_dtoh(&window.gpu_slice()?)?, values_of(other, 3));
        Ok(())
    });
}

#[test]
fn managed_memory_and_a_windows_own_elements_are_buffers_too() {
    if skipped_without_managed_memory() {
        return;
    }
    job(1).run(|world| {
        let gpu = Gpu::open(world)?;
        let window = gpu.symmetric::<u64>(world, 4)?;
        // SAFETY: the elements are written before they are read.
        let mut managed = unsafe { gpu.context().alloc_unified::<u64>(3, true) }?;
        managed.as_mut_slice()?.copy_from_slice(&[1, 2, 3]);
        window.put_gpu(0, 0, &managed)?;
        // The driver forbids a copy that overlaps itself, and safe code can ask for one.
        window.put_gpu(0, 0, &window.gpu_slice()?)?;
        window.get_gpu(0, 1, &mut managed)?;
        assert_eq!(managed.as_slice()?, [2, 3, 0]);
        Ok(())
    });
}

#[test]
fn a_dropped_windows_memory_is_free_for_the_next() {
    if skipped_on_a_device() {
        return;
    }
    job(2).run(|world| {
        let gpu = Gpu::open(world)?;
        let first = gpu.symmetric::<u8>(world, 4 << 20)?;
        first.put(1 - world.rank(), 0, &[1])?;
        drop(first);
        let _second = gpu.symmetric::<u8>(world, 6 << 20)?;
        assert_eq!(count("device bytes"), 6 << 20);
        Ok(())
    });
}
