//! What GPU operations cost between two ranks, beside the driver's own copy. `tests/gpu/bundle` packs it.
//!
//! It fails if a large put or a message from a window falls under 90% of `cuMemcpy` between the same buffers, or if a
//! halo step makes the host wait. With `--brief` it does little work and does not judge the speed.
//!
//! `--part kernels` measures puts from kernels and replayed halo steps instead. `--part nccl` and `--part nvshmem` measure
//! that step beside those libraries.

mod gpu;

use std::time::{Duration, Instant};

use farside::gpu::cudarc::driver::{CudaStream, DevicePtr, result, sys};
use farside::gpu::{Gpu, Halo, Path, received};
use farside::raw::{self, Buffer, Layout};
use farside::{Cmp, Error, ErrorKind, Grid, Result, Signal, Symmetric, Team};

const TARGET: f64 = 0.9;
const MESSAGE_BYTES: usize = 4 << 20;
/// How many messages are under way at once, as copies are when `cuMemcpy` is called in a loop.
const MESSAGES_AT_ONCE: usize = 16;

fn main() -> Result<()> {
    let is_brief = std::env::args().any(|argument| argument == "--brief");
    let (len, side, rounds) = if is_brief { (1 << 20, 16, 4) } else { (512 << 20, 2048, 50) };
    let part = std::env::args().skip_while(|argument| argument != "--part").nth(1);
    farside::launch(2, |world| {
        let gpu = match Gpu::open(world) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                return report(world, "skipped: no GPU", error);
            }
            opened => opened?,
        };
        if let Some(part) = &part {
            return gpu::run(part, &gpu, world, gpu::Size { bytes: len, side, rounds, is_judged: !is_brief });
        }
        let window = gpu.symmetric::<u8>(world, len)?;
        report(world, "device", gpu.context().name()?)?;
        report(world, "path to rank 1", window.gpu_path(1)?)?;
        let puts = large_puts(&gpu, &window, rounds)?;
        let messages = messages(&gpu, world, if is_brief { 1 } else { rounds })?;
        small_operations(&gpu, world, rounds)?;
        halo_steps(&gpu, world, side, rounds)?;
        match [("large puts", puts), ("messages", messages)]
            .into_iter()
            .find(|(_, share)| share.is_some_and(|share| share < TARGET))
        {
            Some((what, _)) if !is_brief => Err(Error::other(format!("{what} missed their target"))),
            _ => Ok(()),
        }
    })
}

fn report(world: &Team, what: &str, value: impl std::fmt::Display) -> Result<()> {
    if world.rank() == 0 {
        println!("{what:<42}{value}");
    }
    Ok(())
}

/// The time of one round. `run` does as many as it is told, and is warmed up first.
fn time(rounds: u32, mut run: impl FnMut(u32) -> Result<()>) -> Result<Duration> {
    run(2)?;
    let started = Instant::now();
    run(rounds)?;
    Ok(started.elapsed() / rounds)
}

/// Gives rank 0 the slower put's share of the driver's speed, if the driver can copy to rank 1 at all.
fn large_puts(gpu: &Gpu, window: &Symmetric<u8>, rounds: u32) -> Result<Option<f64>> {
    let (world, len, stream) = (window.team(), window.len(), gpu.context().new_stream()?);
    let handle = handle_of_rank_1(window, &stream)?;
    let source = gpu.symmetric::<u8>(world, len)?;
    let (source, mut share) = (source.gpu_slice()?, None);
    if world.rank() == 0 {
        let speed = |time: Duration| format!("{:.1} GB/s", len as f64 / time.as_secs_f64() / 1e9);
        let put = time(rounds, |rounds| {
            (0..rounds).try_for_each(|_| window.put_gpu(1, 0, &source)).and_then(|()| window.flush(1))
        })?;
        let queued = time(rounds, |rounds| {
            gpu.on_stream(&stream, |queue| (0..rounds).try_for_each(|_| queue.put(window, 1, 0, &source)))
        })?;
        report(world, &format!("put of {} MiB", len >> 20), speed(put))?;
        report(world, "the same on a stream", speed(queued))?;
        if let Some(handle) = handle {
            let plain = plain_copy(gpu, handle, source.device_ptr(&stream).0, len, rounds)?;
            let ratio = *share.insert(plain.as_secs_f64() / put.max(queued).as_secs_f64());
            report(world, "cuMemcpy between the same buffers", speed(plain))?;
            report(world, "the slower put's share of that", format!("{ratio:.2} (target {TARGET})"))?;
        } else {
            report(
                world,
                "the target for large puts",
                "skipped in part: cuMemcpy cannot reach rank 1's GPU",
            )?;
        }
    }
    world.barrier().map(|()| share)
}

/// Collective. The handle with which rank 0 can map rank 1's part, if it can.
fn handle_of_rank_1(window: &Symmetric<u8>, stream: &CudaStream) -> Result<Option<sys::CUipcMemHandle>> {
    // The window has a segment to itself, or the start of one, so its address can be exported.
    let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
    // SAFETY: the call writes one handle.
    let exported = unsafe { sys::cuIpcGetMemHandle(&mut handle, window.gpu_slice()?.device_ptr(stream).0) };
    window.team().broadcast(1, &mut handle.reserved)?;
    Ok((exported.result().is_ok() && window.gpu_path(1)? == Path::Ipc).then_some(handle))
}

/// Gives rank 0 the share of the driver's speed that messages from a window get, if the driver can copy to rank 1 at all.
fn messages(gpu: &Gpu, world: &Team, rounds: u32) -> Result<Option<f64>> {
    let (stream, layout) = (gpu.context().new_stream()?, &Layout::contiguous(MESSAGE_BYTES));
    let (window, pooled) =
        (gpu.symmetric::<u8>(world, MESSAGE_BYTES)?, stream.alloc_zeros::<u8>(MESSAGE_BYTES)?);
    let (in_window, in_pool) = (window.gpu_slice()?.device_ptr(&stream).0, pooled.device_ptr(&stream).0);
    // SAFETY: the memory is left to the end of the process, since a peer may keep it mapped.
    let in_plain = unsafe { result::malloc_sync(MESSAGE_BYTES) }?;
    stream.synchronize()?;
    // The driver's copies come first, since those to a buffer that a message has used each wait for the GPU.
    let plain = handle_of_rank_1(&window, &stream)?.filter(|_| world.rank() == 0);
    let copies = rounds * MESSAGES_AT_ONCE as u32;
    let plain = plain.map(|handle| plain_copy(gpu, handle, in_window, MESSAGE_BYTES, copies)).transpose()?;
    let speed = |time: Duration| format!("{:.1} GB/s", MESSAGE_BYTES as f64 / time.as_secs_f64() / 1e9);
    world.barrier()?;

    let mut shares = Vec::new();
    for (what, address, at_once) in [
        ("messages of 4 MiB from a window", in_window, MESSAGES_AT_ONCE),
        ("the same, one at a time", in_window, 1),
        ("messages of 4 MiB from cuMemAlloc", in_plain, MESSAGES_AT_ONCE),
        ("messages of 4 MiB from a pool", in_pool, MESSAGES_AT_ONCE),
    ] {
        let buffer = Buffer::new(address as *mut u8, layout);
        // SAFETY: the buffer outlives the requests, and every message has the same bytes.
        let start = |_| unsafe {
            match world.rank() {
                0 => raw::start_send_gpu(world, 1, 0, buffer, raw::SendMode::Standard),
                _ => raw::start_receive_gpu(world, Some(0), Some(0), buffer),
            }
        };
        let burst = |_| {
            let requests = (0..at_once).map(start).collect::<Result<Vec<_>>>()?;
            requests.iter().try_for_each(|request| request.wait().map(drop))
        };
        let each = time(rounds, |rounds| (0..rounds).try_for_each(burst))? / at_once as u32;
        shares.push(plain.map(|plain| plain.as_secs_f64() / each.as_secs_f64()));
        let share = shares.last().copied().flatten().map(|share| format!(", {share:.2} of cuMemcpy"));
        report(world, what, speed(each) + &share.unwrap_or_default())?;
    }
    let baseline = plain.map(|plain| format!("{} (target {TARGET} for the first)", speed(plain)));
    report(
        world,
        "cuMemcpy of 4 MiB",
        baseline.unwrap_or("skipped in part: it cannot reach rank 1's GPU".into()),
    )?;
    let received = received(world);
    let bytes = world.allgather(&[received.in_place, received.ipc, received.rdma, received.staged])?;
    report(world, "bytes in place, by IPC, by RDMA, staged", format!("{:?}", &bytes[4..]))?;
    Ok(shares[0])
}

fn plain_copy(
    gpu: &Gpu,
    handle: sys::CUipcMemHandle,
    from: u64,
    len: usize,
    rounds: u32,
) -> Result<Duration> {
    let (mut to, lazy_peer_access) = (0, 1);
    // SAFETY: both buffers hold `len` bytes, and the mapping is closed before its owner can free it.
    unsafe {
        sys::cuIpcOpenMemHandle_v2(&mut to, handle, lazy_peer_access).result()?;
        let each = time(rounds, |rounds| {
            (0..rounds).try_for_each(|_| sys::cuMemcpy(to, from, len).result())?;
            Ok(gpu.context().synchronize()?)
        });
        sys::cuIpcCloseMemHandle(to).result()?;
        each
    }
}

fn small_operations(gpu: &Gpu, world: &Team, rounds: u32) -> Result<()> {
    let (words, signals) = (gpu.symmetric::<u64>(world, 1)?, gpu.signals(world, 1)?);
    if world.rank() == 0 {
        let put =
            time(rounds, |rounds| (0..rounds).try_for_each(|_| words.put(1, 0, &[1]).and(words.flush(1))))?;
        let add = time(rounds, |rounds| (0..rounds).try_for_each(|_| words.fetch_add(1, 0, 1).map(drop)))?;
        report(world, "8-byte put and flush from the host", format!("{put:.1?}"))?;
        report(world, "fetch-add from the host", format!("{add:.1?}"))?;
    }
    world.barrier()?;
    let (stream, mut sent) = (gpu.context().new_stream()?, 0);
    let exchange = time(rounds, |rounds| {
        gpu.on_stream(&stream, |queue| {
            (0..rounds).try_for_each(|_| {
                sent += 1;
                queue.signal(&signals, world.rank() ^ 1, 0, Signal::Set(sent))?;
                queue.wait_until(&signals, 0, Cmp::Ge, sent)
            })
        })
    })?;
    report(world, "exchange of signals between streams", format!("{exchange:.1?}"))
}

fn halo_steps(gpu: &Gpu, world: &Team, side: usize, rounds: u32) -> Result<()> {
    let (mut halo, go) = (Halo::new(gpu, &Grid::new(world, [side; 2], [true; 2])?)?, gpu.signals(world, 1)?);
    let stream = gpu.context().new_stream()?;
    let mut field = stream.alloc_zeros::<f64>(halo.field_len())?;
    let step = time(rounds, |rounds| {
        gpu.on_stream(&stream, |queue| (0..rounds).try_for_each(|_| halo.exchange(queue, &mut [&mut field])))
    })?;
    report(world, &format!("halo step of {side} x {side} f64"), format!("{step:.1?}"))?;

    // The stream is held while these steps are queued. A call that waited for it would hang until FARSIDE_TIMEOUT.
    let queueing = gpu.on_stream(&stream, |queue| {
        queue.wait_until(&go, 0, Cmp::Eq, 1)?;
        let each = time(10, |rounds| (0..rounds).try_for_each(|_| halo.exchange(queue, &mut [&mut field])))?;
        go.signal(world.rank(), 0, Signal::Set(1)).map(|()| each)
    })?;
    report(world, "the host's part, with the stream held", format!("{queueing:.1?}, so it never waited"))
}
