//! A stream of our own that waits for no other, and events that say how far it has got.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys::{self, CUevent, CUresult, CUstream};
use parking_lot::Mutex;

use super::context::Context;
use super::driver::DriverResult;
use super::release;
use crate::Result;

pub(super) struct Stream(Arc<Shared>);

struct Shared {
    context: Arc<Context>,
    raw: usize,
    /// The events that no [`Event`] is using.
    spare: Mutex<Vec<usize>>,
}

/// The end of the work that a stream had been given at some moment.
pub struct Event {
    stream: Arc<Shared>,
    raw: usize,
    /// Saves a query for each further piece that shares the event.
    is_reached: AtomicBool,
}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let _current = context.enter()?;
        let (mut raw, mut highest_priority) = (null_mut(), 0);
        let non_blocking = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: each call writes only the integers or the handle that it is given.
        unsafe {
            // Peers wait for this work, so it goes ahead of the application's.
            sys::cuCtxGetStreamPriorityRange(&mut 0, &mut highest_priority)
                .or_cannot("read the streams' priorities")?;
            sys::cuStreamCreateWithPriority(&mut raw, non_blocking, highest_priority)
                .or_cannot("create a stream")?;
        }
        Ok(Self(Arc::new(Shared { context: context.clone(), raw: raw as usize, spare: Mutex::default() })))
    }

    pub fn raw(&self) -> CUstream {
        self.0.raw as CUstream
    }

    pub fn synchronize(&self) -> Result<()> {
        let _current = self.0.context.enter()?;
        // SAFETY: the stream is ours.
        unsafe { sys::cuStreamSynchronize(self.raw()) }.or_cannot("complete a transfer on the GPU")
    }

    /// The context must be current.
    pub fn record(&self) -> Result<Event> {
        let mut raw = self.0.spare.lock().pop().unwrap_or(0) as CUevent;
        if raw.is_null() {
            // SAFETY: the call writes one handle.
            unsafe { sys::cuEventCreate(&mut raw, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32) }
                .or_cannot("create an event")?;
        }
        let event = Event { stream: self.0.clone(), raw: raw as usize, is_reached: false.into() };
        // SAFETY: both are ours.
        unsafe { sys::cuEventRecord(raw, self.raw()) }.or_cannot("record an event").map(|()| event)
    }
}

impl Event {
    /// `None` while the work is under way.
    pub fn outcome(&self) -> Option<Result<()>> {
        if self.is_reached.load(Relaxed) {
            return Some(Ok(()));
        }
        // SAFETY: the event is ours, and its context is alive.
        let query = |_current| unsafe { sys::cuEventQuery(self.raw as CUevent) };
        match self.stream.context.enter().map(query) {
            Ok(CUresult::CUDA_ERROR_NOT_READY) => None,
            queried => {
                let outcome = queried.and_then(|result| result.or_cannot("complete a transfer on the GPU"));
                self.is_reached.store(outcome.is_ok(), Relaxed);
                Some(outcome)
            }
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.stream.spare.lock().push(self.raw);
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        for event in self.spare.get_mut().drain(..) {
            // SAFETY: we made it.
            release::defer(&self.context, move || unsafe { sys::cuEventDestroy_v2(event as CUevent) });
        }
        let stream = self.raw;
        // SAFETY: we made it.
        release::defer(&self.context, move || unsafe { sys::cuStreamDestroy_v2(stream as CUstream) });
    }
}
