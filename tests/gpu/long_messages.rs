//! Messages that are too long to go eagerly, on each path.

use std::time::Duration;

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use farside::gpu::{Gpu, Received, received};
use farside::raw::{self, Buffer, Layout};
use farside::testing::TestJob;
use farside::{Cmp, ErrorKind, Result, Signal, Team};

use crate::driver::{check_skipped_on_a_device, count, fail, is_real, skipped_on_a_device, virtual_memory};
use crate::jobs::{job, linked, neighbours, over_tcp, values_of};

/// In words. It is more than any bounce buffer holds, and no whole number of pieces.
pub const LONG: usize = (9 << 17) + 3;
/// In words. It is one piece.
const MEDIUM: usize = 40_000;

/// The one count that has grown, and by how much.
pub fn path_since(world: &Team, before: Received) -> (&'static str, usize) {
    let counts = |all: Received| {
        [("in place", all.in_place), ("ipc", all.ipc), ("rdma", all.rdma), ("staged", all.staged)]
    };
    let grown = counts(received(world)).into_iter().zip(counts(before)).filter(|(now, then)| now != then);
    let [((path, now), (_, then))] = Vec::from_iter(grown)[..] else {
        panic!("{before:?}, then {:?}", received(world))
    };
    (path, (now - then) as usize)
}

/// Jobs with the path of their messages. On a device their ranks share one GPU, so that this holds there too.
pub fn jobs_and_paths(ranks: usize) -> Vec<(TestJob, &'static str)> {
    let mut jobs = vec![
        (job(ranks), "ipc"),
        (job(ranks).env("FARSIDE_GPU_MAPPINGS", "0"), "staged"),
        (job(ranks).env("FARSIDE_SHORTCUTS", "off"), "staged"),
        (over_tcp(ranks), "staged"),
    ];
    if is_real() {
        return Vec::from_iter(
            jobs.into_iter().map(|(job, path)| (job.env("CUDA_VISIBLE_DEVICES", "0"), path)),
        );
    }
    jobs.extend([(linked(ranks, "access"), "ipc"), (linked(ranks, "none"), "staged")]);
    jobs
}

pub fn on_one_gpu(ranks: usize) -> TestJob {
    job(ranks).env("CUDA_VISIBLE_DEVICES", "0")
}

fn address<T>(slice: &CudaSlice<T>, stream: &CudaStream) -> Result<*mut u8> {
    stream.synchronize()?;
    Ok(slice.device_ptr(stream).0 as *mut u8)
}

/// Sends between each kind of buffer, and gives the path between GPUs. cudarc's buffers come from a pool.
pub fn exchange_every_way(world: &Team, len: usize) -> Result<&'static str> {
    let (stream, first) = (Gpu::open(world)?.context().new_stream()?, values_of(0, len));
    if world.rank() == 0 {
        let data = stream.clone_htod(&first)?;
        (0..3).try_for_each(|_| world.send_gpu(1, 7, &data))?;
        return world.send(1, 7, &first).map(|()| "");
    }
    let (mut buffer, before) = (stream.alloc_zeros::<u64>(len + 1)?, received(world));
    assert_eq!(world.receive_gpu(None, 7, &mut buffer)?.count::<u64>(), len);
    let (path, bytes) = path_since(world, before);
    assert!(bytes == 8 * len && stream.clone_dtoh(&buffer)? == [&first[..], &[0]].concat());

    let (mut cut, half) = (stream.alloc_zeros::<u64>(len)?, len / 2);
    assert_eq!(world.receive_gpu(0, 7, &mut cut.slice_mut(..half)).unwrap_err().kind(), ErrorKind::Truncated);
    assert!(stream.clone_dtoh(&cut)? == [&first[..half], &vec![0; len - half]].concat());

    let mut on_host = vec![0; len];
    world.receive(0, 7, &mut on_host)?;
    world.receive_gpu(0, None, &mut cut)?;
    assert!(on_host == first && stream.clone_dtoh(&cut)? == first);
    Ok(path)
}

#[test]
fn long_messages_take_the_fastest_path_between_any_buffers() {
    for (job, expected) in jobs_and_paths(2) {
        job.run(|world| {
            let path = exchange_every_way(world, LONG)?;
            assert!(world.rank() == 0 || path == expected, "{path}, and not {expected}");
            Ok(())
        });
    }
}

#[test]
fn the_host_holds_only_a_bounded_part_of_a_message() {
    fn peak_bytes() -> usize {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
    }
    over_tcp(2).run(|world| {
        let (stream, len) = (Gpu::open(world)?.context().new_stream()?, 48 << 20);
        let (mut buffer, mut before) = (stream.alloc_zeros::<u8>(len)?, 0);
        // The first message starts threads and connections.
        for len in [1 << 20, len] {
            stream.synchronize()?;
            before = peak_bytes();
            match world.rank() {
                0 => world.send_gpu(1, 0, &buffer.slice(..len))?,
                _ => _ = world.receive_gpu(0, 0, &mut buffer)?,
            }
        }
        assert!(peak_bytes() - before < len / 4, "{} bytes more", peak_bytes() - before);
        Ok(())
    });
}

#[test]
fn many_messages_at_once_from_every_rank_and_to_itself_all_arrive() {
    for (job, _) in jobs_and_paths(3) {
        job.run(|world| {
            let (stream, mut pending) = (Gpu::open(world)?.context().new_stream()?, Vec::new());
            let lens = [1, MEDIUM, 3000, LONG / 4, MEDIUM + 1];
            let data = stream.clone_htod(&values_of(world.rank(), LONG / 4))?;
            let mut sends = Vec::new();
            for (tag, peer) in (0..lens.len()).flat_map(|tag| (0..world.size()).map(move |peer| (tag, peer)))
            {
                let (room, layout) =
                    (stream.alloc_zeros::<u64>(lens[tag])?, &Layout::contiguous(8 * lens[tag]));
                let [from, into] =
                    [address(&data, &stream)?, address(&room, &stream)?].map(|at| Buffer::new(at, layout));
                // SAFETY: both buffers outlive their requests.
                unsafe {
                    sends.push(raw::start_send_gpu(
                        world,
                        peer,
                        tag as u32,
                        from,
                        if tag == 0 { raw::SendMode::Synchronous } else { raw::SendMode::Standard },
                    )?);
                    pending.push((
                        raw::start_receive_gpu(world, Some(peer), Some(tag as u32), into)?,
                        room,
                        peer,
                    ));
                }
            }
            for (request, room, peer) in pending.iter().rev() {
                assert_eq!(request.wait()?.source, *peer);
                assert!(stream.clone_dtoh(room)? == values_of(*peer, room.len()));
            }
            sends.iter().try_for_each(|request| request.wait().map(drop))
        });
    }
}

#[test]
fn layouts_are_packed_by_few_kernels() {
    const STRUCTS: usize = 20_000;
    // Each has 16 bytes in each of 20,000 places: a vector, an array of structures, and a list with no pattern.
    let layouts = || {
        let places =
            (0..STRUCTS as isize).map(|index| 40 * (index * 7 % STRUCTS as isize) + index * index % 23);
        [
            Layout::strided(16, &[(STRUCTS, 40)]).unwrap(),
            Layout::indexed([(0, 4), (24, 8), (8, 4)]).unwrap().repeat(STRUCTS, 40).unwrap(),
            Layout::indexed(places.map(|place| (place, 16))).unwrap(),
        ]
    };
    for job in [on_one_gpu(2), over_tcp(2)] {
        job.run(|world| {
            let (stream, layouts) = (Gpu::open(world)?.context().new_stream()?, layouts());
            let mut source = Vec::from_iter((0..40 * STRUCTS).map(|index| (index % 251) as u8));
            for (index, most_launches) in [1, 1, 50].into_iter().enumerate() {
                let buffer = if world.rank() == 0 {
                    stream.clone_htod(&source)?
                } else {
                    stream.alloc_zeros(source.len())?
                };
                let (base, before) =
                    (address(&buffer, &stream)?, (!is_real()).then(|| count("cuLaunchKernel")));
                // SAFETY: the buffer holds the layout, and outlives the request.
                unsafe {
                    match world.rank() {
                        0 => raw::start_send_gpu(
                            world,
                            1,
                            0,
                            Buffer::new(base, &layouts[index]),
                            raw::SendMode::Standard,
                        ),
                        _ => raw::start_receive_gpu(
                            world,
                            None,
                            None,
                            Buffer::new(base, &layouts[(index + 1) % 3]),
                        ),
                    }
                }?
                .wait()?;
                let most = if world.rank() == 0 { most_launches } else { [1, 50, 1][index] };
                assert!(before.is_none_or(|before| (1..=most).contains(&(count("cuLaunchKernel") - before))));
                let mut expected = vec![0; source.len()];
                let (from, to) = (source.as_mut_ptr(), expected.as_mut_ptr());
                // SAFETY: both vectors hold their layouts.
                unsafe {
                    raw::copy(Buffer::new(from, &layouts[index]), Buffer::new(to, &layouts[(index + 1) % 3]))
                }?;
                assert!(world.rank() == 0 || stream.clone_dtoh(&buffer)? == expected, "layout {index}");
            }
            check_skipped_on_a_device();
            Ok(())
        });
    }
}

#[test]
fn a_message_from_a_window_is_copied_in_place_and_the_memory_is_still_freed() {
    on_one_gpu(2).run(|world| {
        let (gpu, (left, right)) = (Gpu::open(world)?, neighbours(world));
        let stream = gpu.context().new_stream()?;
        let mut buffer = stream.alloc_zeros::<u64>(LONG)?;
        let mut held = Vec::new();
        for round in 0..8 {
            let (window, before) = (gpu.symmetric::<u64>(world, LONG)?, received(world));
            window.put(world.rank(), 0, &values_of(world.rank() + round, LONG))?;
            for sender in 0..2 {
                match world.rank() == sender {
                    true => world.send_gpu(right, 0, &window.gpu_slice()?.part(1..LONG)?)?,
                    false => _ = world.receive_gpu(left, 0, &mut buffer)?,
                }
            }
            assert_eq!(path_since(world, before), ("in place", 8 * (LONG - 1)));
            assert!(stream.clone_dtoh(&buffer.slice(..LONG - 1))? == values_of(left + round, LONG)[1..]);
            held.extend((!is_real()).then(|| count("device bytes") + count("imported bytes")));
        }
        // A segment goes back to the driver within a few rounds, once the peer has closed it.
        assert!(check_skipped_on_a_device() || held[7] - held[0] <= 5 * 8 * LONG as i64, "{held:?}");
        world.barrier()
    });
}

#[test]
fn the_programs_own_memory_is_copied_in_place_only_if_it_promises_to_keep_that() {
    for (setting, expected) in [("off", "ipc"), ("on", "in place")] {
        on_one_gpu(2).env("FARSIDE_GPU_SEND_IN_PLACE", setting).run(|world| {
            let (stream, before) = (Gpu::open(world)?.context().new_stream()?, received(world));
            // SAFETY: the memory is written before it is read, and is never freed.
            let mut buffer = std::mem::ManuallyDrop::new(unsafe {
                stream.upgrade_device_ptr::<u64>(cudarc::driver::result::malloc_sync(8 * MEDIUM)?, MEDIUM)
            });
            stream.memcpy_htod(&values_of(world.rank(), MEDIUM), &mut *buffer)?;
            if world.rank() == 0 {
                return world.send_gpu(1, 0, &*buffer);
            }
            world.receive_gpu(0, 0, &mut *buffer)?;
            assert_eq!(path_since(world, before), (expected, 8 * MEDIUM));
            assert!(stream.clone_dtoh(&*buffer)? == values_of(0, MEDIUM));
            Ok(())
        });
    }
}

#[test]
fn virtual_memory_goes_from_gpu_to_gpu() {
    on_one_gpu(2).env("FARSIDE_GPU_SEND_IN_PLACE", "on").run(|world| {
        let (stream, before) = (Gpu::open(world)?.context().new_stream()?, received(world));
        let address = virtual_memory(stream.context(), false)?;
        // SAFETY: the memory is written before it is read, and is never freed.
        let mut buffer =
            std::mem::ManuallyDrop::new(unsafe { stream.upgrade_device_ptr::<u64>(address, MEDIUM) });
        stream.memcpy_htod(&values_of(world.rank(), MEDIUM), &mut *buffer)?;
        if world.rank() == 0 {
            return world.send_gpu(1, 0, &*buffer);
        }
        world.receive_gpu(0, 0, &mut *buffer)?;
        assert_eq!(path_since(world, before), ("ipc", 8 * MEDIUM));
        assert!(stream.clone_dtoh(&*buffer)? == values_of(0, MEDIUM));
        Ok(())
    });
}

#[test]
fn a_message_moves_with_no_further_call_of_either_rank_and_behind_a_waiting_stream() {
    for job in [on_one_gpu(2), over_tcp(2)] {
        job.run(|world| {
            let gpu = Gpu::open(world)?;
            let ([stream, held], go) =
                ([gpu.context().new_stream()?, gpu.context().new_stream()?], gpu.signals(world, 1)?);
            let layout = &Layout::contiguous(8 * LONG);
            for is_held in [true, false] {
                let data = stream.clone_htod(&values_of(world.rank(), LONG))?;
                let buffer = Buffer::new(address(&data, &stream)?, layout);
                let transfer = || {
                    // SAFETY: the buffer outlives the request.
                    let request = unsafe {
                        match world.rank() {
                            0 => raw::start_send_gpu(world, 1, 0, buffer, raw::SendMode::Standard),
                            _ => raw::start_receive_gpu(world, None, None, buffer),
                        }
                    }?;
                    while request.status().is_none() {
                        std::thread::sleep(Duration::from_millis(5));
                    }
                    Ok(())
                };
                match is_held {
                    false => transfer()?,
                    true => gpu.on_stream(&held, |queue| {
                        queue.wait_until(&go, 0, Cmp::Eq, 1)?;
                        transfer().and_then(|()| go.signal(world.rank(), 0, Signal::Set(1)))
                    })?,
                }
                assert!(stream.clone_dtoh(&data)? == values_of(0, LONG));
            }
            world.barrier()
        });
    }
}

#[test]
fn a_message_that_is_given_up_at_either_end_leaves_later_ones_intact() {
    for job in [on_one_gpu(2), over_tcp(2)] {
        job.run(|world| {
            let (stream, layout) = (Gpu::open(world)?.context().new_stream()?, &Layout::contiguous(8 * LONG));
            for (quitter, polls) in
                [0, 1].into_iter().flat_map(|quitter| [0, 20, 400].map(|polls| (quitter, polls)))
            {
                let data = stream.clone_htod(&values_of(world.rank(), LONG))?;
                let buffer = Buffer::new(address(&data, &stream)?, layout);
                // SAFETY: the buffer outlives the request.
                let request = unsafe {
                    match world.rank() {
                        0 => raw::start_send_gpu(world, 1, 0, buffer, raw::SendMode::Standard),
                        _ => world
                            .probe(0, 0)
                            .and_then(|_| raw::start_receive_gpu(world, None, Some(0), buffer)),
                    }
                }?;
                if world.rank() == quitter {
                    (0..polls).for_each(|_| _ = request.test());
                    // The stand-in fails the context if the GPU uses the buffer after this.
                    drop((request, data));
                    stream.synchronize()?;
                } else {
                    match request.wait() {
                        Ok(_) => assert!(stream.clone_dtoh(&data)? == values_of(0, LONG)),
                        Err(error) => assert!(
                            quitter == 0 && error.to_string().contains("gave a message up"),
                            "{error}"
                        ),
                    }
                }
                world.barrier()?;
            }
            exchange_every_way(world, LONG).map(drop)
        });
    }
}

#[test]
fn a_burst_of_messages_from_a_window_shares_launches() {
    on_one_gpu(2).run(|world| {
        let (gpu, room) = (Gpu::open(world)?, 40_000);
        let (window, stream) = (gpu.symmetric::<u8>(world, 40 * room)?, gpu.context().new_stream()?);
        let base = window.gpu_slice()?.device_ptr(&stream).0 as *mut u8;
        // More than a launch holds, with gaps between them. A few are not aligned, and so are copied alone.
        let place = |index: usize| {
            (index * room + index / 37, Layout::contiguous(32_784 + 16 * index + index % 20 / 19))
        };
        let places = Vec::from_iter((0..40).map(place));
        let mut expected = vec![0; window.len()];
        // Whether messages are offered together depends on when the receiver looks.
        for round in 1..=250 {
            let sent = Vec::from_iter((0..window.len()).map(|at| (at % 251 + round) as u8));
            if world.rank() == 0 {
                window.put(0, 0, &sent)?;
            }
            let launches = (!is_real()).then(|| count("cuLaunchKernel"));
            // SAFETY: the window outlives the requests, and their ranges are apart.
            let start = |(offset, layout): &(usize, Layout)| unsafe {
                match (world.rank(), Buffer::new(base.add(*offset), layout)) {
                    (0, buffer) => raw::start_send_gpu(world, 1, 0, buffer, raw::SendMode::Standard),
                    (_, buffer) => raw::start_receive_gpu(world, Some(0), Some(0), buffer),
                }
            };
            let requests = places.iter().map(start).collect::<Result<Vec<_>>>()?;
            requests.iter().try_for_each(|request| request.wait().map(drop))?;
            let has_launched = launches.map_or(round == 20, |before| count("cuLaunchKernel") > before);
            if world.rank() == 1 {
                for (offset, layout) in &places {
                    expected[*offset..][..layout.len()].copy_from_slice(&sent[*offset..][..layout.len()]);
                }
                assert!(stream.clone_dtoh(&window.gpu_slice()?)? == expected);
            }
            if world.allgather(&[u8::from(has_launched)])?[1] == 1 {
                return Ok(());
            }
        }
        panic!("every message had a copy of its own");
    });
}

#[test]
fn a_refusal_of_the_driver_fails_that_message_alone() {
    if skipped_on_a_device() {
        return;
    }
    for job in [job(2), over_tcp(2)] {
        job.run(|world| {
            let stream = Gpu::open(world)?.context().new_stream()?;
            let mut buffer = stream.alloc_zeros::<u64>(LONG)?;
            for (victim, function) in
                [0, 1].into_iter().flat_map(|rank| [(rank, "cuMemcpyAsync"), (rank, "cuEventQuery")])
            {
                fail(function, CUresult::CUDA_ERROR_UNKNOWN, 2, (world.rank() == victim).into());
                let outcome = match world.rank() {
                    0 => world.send_gpu(1, 0, &buffer),
                    _ => world.receive_gpu(0, 0, &mut buffer).map(drop),
                };
                let said = outcome.err().map(|error| error.to_string()).unwrap_or_default();
                assert_eq!(said.contains("CUDA_ERROR_UNKNOWN"), world.rank() == victim, "{function}: {said}");
                assert_eq!(
                    said.contains("gave a message up"),
                    (victim, world.rank()) == (0, 1),
                    "{function}: {said}"
                );
            }
            exchange_every_way(world, LONG).map(drop)
        });
    }
}

#[test]
fn a_buffer_in_host_memory_is_refused() {
    job(1).run(|world| {
        let (_gpu, mut word, layout) = (Gpu::open(world)?, 0u64, &Layout::contiguous(8));
        // SAFETY: the word outlives the call.
        let refused = unsafe {
            raw::start_send_gpu(
                world,
                0,
                0,
                Buffer::new((&raw mut word).cast(), layout),
                raw::SendMode::Standard,
            )
        };
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidArgument);
        Ok(())
    });
}
