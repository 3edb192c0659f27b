//! The windows whose pages come on first touch. The kernel counts those pages as free, so a check of free memory
//! must count them itself.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::param::page_size;

#[derive(Default)]
pub(crate) struct Promised(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// The addresses of each promise, by its number.
    ranges: FxHashMap<u64, Range<usize>>,
    made: u64,
    bytes: usize,
}

/// Counts a range as promised for as long as it lives.
pub(crate) struct Promise(Arc<Mutex<State>>, u64);

impl Drop for Promise {
    fn drop(&mut self) {
        let state = &mut *self.0.lock();
        state.bytes -= state.ranges.remove(&self.1).map_or(0, |range| range.len());
    }
}

impl Promised {
    /// `start` must be the start of a page.
    pub fn add(&self, start: *mut u8, len: usize) -> Promise {
        let state = &mut *self.0.lock();
        (state.made, state.bytes) = (state.made + 1, state.bytes + len);
        state.ranges.insert(state.made, start.addr()..start.addr() + len);
        Promise(self.0.clone(), state.made)
    }

    /// A bound on [`untouched`](Self::untouched) that takes no system call.
    pub fn at_most(&self) -> usize {
        self.0.lock().bytes
    }

    /// The promised bytes that have no page yet. A range that has all its pages is forgotten.
    pub fn untouched(&self) -> usize {
        let (State { ranges, bytes, .. }, mut total) = (&mut *self.0.lock(), 0);
        ranges.retain(|_, range| {
            let absent = absent_pages(range.clone()) * page_size();
            total += absent;
            *bytes -= if absent == 0 { range.len() } else { 0 };
            absent > 0
        });
        total
    }
}

fn absent_pages(range: Range<usize>) -> usize {
    let (mut flags, page) = ([0u8; 4096], page_size());
    let step = flags.len() * page;
    let absent_from = |start: usize| {
        let pages = step.min(range.end - start).div_ceil(page);
        // SAFETY: the call only writes one flag for each page, and fails if the range is not mapped.
        match unsafe { libc::mincore(start as *mut _, pages * page, flags.as_mut_ptr()) } {
            0 => flags[..pages].iter().filter(|&&flag| flag & 1 == 0).count(),
            _ => pages,
        }
    };
    range.clone().step_by(step).map(absent_from).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Arena;

    #[test]
    fn a_promise_counts_until_its_pages_are_touched_or_it_is_dropped() {
        let (arena, promised, page) = (Arena::new().unwrap(), Promised::default(), page_size());
        let [long, short] = [5000, 2].map(|pages| arena.carve(pages * page).unwrap());
        let [first, _second] = [&long, &short].map(|mapping| promised.add(mapping.base(), mapping.len()));
        assert_eq!((promised.at_most(), promised.untouched()), (5002 * page, 5002 * page));
        short.populate(2 * page).unwrap();
        // SAFETY: the byte is in the mapping.
        unsafe { long.base().add(4500 * page).write(1) };
        let untouched = promised.untouched();
        assert!((4400 * page..5000 * page).contains(&untouched), "{untouched}");
        assert_eq!(promised.at_most(), 5000 * page);
        drop(first);
        assert_eq!((promised.at_most(), promised.untouched()), (0, 0));
    }
}
