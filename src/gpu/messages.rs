//! Tag messages and collectives on buffers in GPU memory.

use bytemuck::Pod;
use farside_windows::Layout;

use super::data::{Data, DataMut, SyncedBuffer};
use crate::collective::fail_together;
use crate::collective::gpu::runs_on_gpu;
use crate::error::bail;
use crate::raw::{self, Buffer, Collective, Reduction};
use crate::settings::format_size;
use crate::tag::Received;
use crate::team::Identity;
use crate::{Element, Op, Result, Status, Team};

/// How much of a reduction is on the host at once, if the GPU does not have its type.
const CHUNK_BYTES: usize = 4 << 20;

/// Each of these calls first waits for the work that is queued on its buffer's stream.
impl Team {
    /// A [`send`](Self::send) from GPU memory, which any receive matches.
    #[track_caller]
    pub fn send_gpu<T: Pod>(&self, rank: usize, tag: u32, data: &impl Data<T>) -> Result<()> {
        let data = SyncedBuffer::to_read(data)?;
        if data.bytes() == 0 {
            return self.send::<T>(rank, tag, &[]);
        }
        let layout = &Layout::contiguous(data.bytes());
        // SAFETY: the buffer is borrowed until the request has been dropped.
        unsafe { raw::start_send_gpu(self, rank, tag, data.at(0, layout), raw::SendMode::Standard) }?
            .wait()
            .map(drop)
    }

    /// A [`receive`](Self::receive) into GPU memory, which matches any send.
    #[track_caller]
    pub fn receive_gpu<T: Pod>(
        &self,
        rank: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
        buffer: &mut impl DataMut<T>,
    ) -> Result<Status> {
        let buffer = SyncedBuffer::to_write(buffer)?;
        if buffer.bytes() == 0 {
            return self.receive::<T>(rank, tag, &mut []);
        }
        let layout = &Layout::contiguous(buffer.bytes());
        // SAFETY: the buffer is borrowed until the request has been dropped, and any bytes are a `T`.
        let request = unsafe { raw::start_receive_gpu(self, rank.into(), tag.into(), buffer.at(0, layout)) }?;
        request.wait()?.check_received::<T>(self)
    }

    /// A [`broadcast`](Self::broadcast) of GPU memory. Every rank must make this call, and not the host's.
    #[track_caller]
    pub fn broadcast_gpu<T: Pod>(&self, root: usize, data: &mut impl DataMut<T>) -> Result<()> {
        let data = agree(self, const { Identity::new("broadcast_gpu") }, data)?;
        // SAFETY: the buffer is borrowed for the call, and any bytes are a `T`.
        unsafe {
            Collective::broadcast(root, data.start.cast(), data.bytes()).with_type::<T>().on_gpu().run(self)
        }
    }

    /// An [`allreduce`](Self::allreduce) of GPU memory. Every rank must make this call, and not the host's.
    #[track_caller]
    pub fn allreduce_gpu<T: Element>(&self, data: &mut impl DataMut<T>, op: Op) -> Result<()> {
        let call = const { Identity::new("allreduce_gpu") };
        let data = agree(self, call, data)?;
        let (start, reduction) = (data.start.cast::<u8>(), Reduction::predefined(T::TYPE, op));
        let step = if runs_on_gpu(T::TYPE, op) { data.len } else { CHUNK_BYTES / size_of::<T>() };
        // An empty buffer has one empty chunk, so that the collective still checks its arguments.
        for first in (0..data.len.max(1)).step_by(step.max(1)) {
            let (chunk, count) = (start.wrapping_add(first * size_of::<T>()), step.min(data.len - first));
            let call = Collective::allreduce(chunk, chunk, count, reduction).with_type::<T>().with(op as u64);
            // SAFETY: the chunk is in the buffer, which is borrowed for the call.
            unsafe { call.named("allreduce_gpu").on_gpu().run(self) }?;
        }
        Ok(())
    }
}

/// What this rank has received into GPU memory so far, in all its teams. It shows which paths messages take.
///
/// ```no_run
/// # fn report(world: &farside::Team) {
/// let received = farside::gpu::received(world);
/// println!("{} bytes went through the host", received.staged);
/// # }
/// ```
pub fn received(team: &Team) -> Received {
    team.context().runtime.tags.received_on_gpu()
}

/// Gives `body` a copy of a whole buffer, and writes that back unless it fails. So any collective works on GPU
/// memory: `through_host(&mut sums, |sums| world.scan(sums, Op::Sum))`.
///
/// It first waits for the work that is queued on the buffer's stream.
pub fn through_host<T: Pod, R>(
    buffer: &mut impl DataMut<T>,
    body: impl FnOnce(&mut [T]) -> Result<R>,
) -> Result<R> {
    let buffer = SyncedBuffer::to_write(buffer)?;
    let mut values = host_buffer(buffer.len)?;
    buffer.download(&mut values)?;
    let value = body(&mut values)?;
    buffer.upload(&values).map(|()| value)
}

/// Collective. If the ranks' lengths differ, it fails before any buffer has changed.
#[track_caller]
fn agree<T>(team: &Team, call: Identity, data: &mut impl DataMut<T>) -> Result<SyncedBuffer<T>> {
    let buffer = fail_together(team, call, SyncedBuffer::to_write(data))?;
    team.context().enter(call.with(buffer.len as u64))?.barrier().map(|()| buffer)
}

fn host_buffer<T: Pod>(len: usize) -> Result<Vec<T>> {
    let Ok(values) = bytemuck::try_zeroed_vec(len) else {
        let size = format_size((len * size_of::<T>()) as u64);
        bail!(
            OutOfMemory,
            "cannot allocate {size} on the host for a GPU buffer. Move the data in smaller parts"
        );
    };
    Ok(values)
}

impl<T: Pod> SyncedBuffer<T> {
    fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }

    fn download(&self, values: &mut [T]) -> Result<()> {
        assert!(values.len() <= self.len);
        let layout = &Layout::contiguous(size_of_val(values));
        // SAFETY: the range is in the buffer, and any bytes are a `T`.
        unsafe { raw::copy(self.at(0, layout), Buffer { base: values.as_mut_ptr().cast(), layout }) }
    }

    fn upload(&self, values: &[T]) -> Result<()> {
        assert!(values.len() <= self.len);
        let layout = &Layout::contiguous(size_of_val(values));
        // SAFETY: the range is in the buffer, and the values are only read.
        unsafe { raw::copy(Buffer { base: values.as_ptr().cast_mut().cast(), layout }, self.at(0, layout)) }
    }
}
