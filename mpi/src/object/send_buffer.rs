//! The buffer for buffered sends that the process, a session or a communicator may have.

use std::mem;

use farside::raw::SendId;
use parking_lot::Mutex;

use crate::{
    ffi::{
        constants::*,
        error::{MpiError, Result, ensure, mpi_error},
    },
    object::{comm::Comm, compound::Several, request::Work},
};

pub static PROCESS_BUFFER: SendBuffer = SendBuffer(Mutex::new(None));

/// The program's memory only sets a budget: each send has a copy of its own.
#[derive(Default)]
pub struct SendBuffer(Mutex<Option<Attached>>);

struct Attached {
    address: usize,
    size: usize,
    /// Each send in flight, with its length.
    sends: Vec<(Work, usize)>,
    used: usize,
}

fn not_attached() -> MpiError {
    mpi_error!(MPI_ERR_BUFFER, "no buffer is attached: call MPI_Buffer_attach first")
}

/// Starts a send of `len` bytes on `comm`, if the buffer that applies there has room for it.
pub fn send(comm: &Comm, len: usize, start: impl FnOnce() -> Result<Work>) -> Result<Option<SendId>> {
    let buffers = [Some(&comm.send_buffer), comm.session.as_ref().map(|session| &session.send_buffer)];
    let mut locked = buffers.into_iter().flatten().chain([&PROCESS_BUFFER]).map(|buffer| buffer.0.lock());
    let mut attached = locked.find(|attached| attached.is_some()).ok_or_else(not_attached)?;
    let Attached { size, sends, used, .. } = attached.as_mut().ok_or_else(not_attached)?;
    if *used + len > *size || sends.len().is_power_of_two() {
        sends.retain_mut(|(work, _)| work.advance(false).is_none());
        *used = sends.iter().map(|(_, len)| len).sum();
    }
    ensure!(
        *used + len <= *size,
        MPI_ERR_BUFFER,
        "{len} bytes do not fit: {used} of the buffer's {size} are in use"
    );
    let work = start()?;
    let id = work.send_id();
    sends.push((work, len));
    *used += len;
    Ok(id)
}

impl SendBuffer {
    pub fn attach(&self, address: usize, size: usize) -> Result<()> {
        let mut attached = self.0.lock();
        ensure!(attached.is_none(), MPI_ERR_BUFFER, "a buffer is attached already: detach it first");
        let size = if address == MPI_BUFFER_AUTOMATIC { isize::MAX as usize } else { size };
        *attached = Some(Attached { address, size, sends: Vec::new(), used: 0 });
        Ok(())
    }

    /// Gives the address and size that were attached. Sends in flight must have been [flushed](Self::flush).
    pub fn detach(&self) -> Result<(usize, usize)> {
        let Attached { address, size, .. } = self.0.lock().take().ok_or_else(not_attached)?;
        Ok((address, if address == MPI_BUFFER_AUTOMATIC { 0 } else { size }))
    }

    /// Work that is complete once the sends that are now in flight are.
    pub fn start_flush(&self) -> Work {
        let sends = self.0.lock().as_mut().map_or(Vec::new(), |attached| {
            attached.used = 0;
            mem::take(&mut attached.sends)
        });
        Work::Compound(Box::new(Several::new(sends.into_iter().map(|(work, _)| work).collect())))
    }

    pub fn flush(&self) -> Result<()> {
        self.start_flush().advance(true).and_then(|outcome| outcome.error).map_or(Ok(()), Err)
    }
}
