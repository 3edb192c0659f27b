//! A queue that finds its oldest matching entry in logarithmic time, wherever that is.
//!
//! Most searches end near the front, and need no index. The entries that a longer search passes over move into one,
//! so none is passed over again.

use std::collections::{BTreeSet, VecDeque};

use rustc_hash::FxHashMap;

/// Passing over this many entries costs less than a look in the index.
const SHORT_SEARCH: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key {
    /// A source and a tag, where `None` is any.
    Pattern(Option<usize>, Option<u64>),
    /// The address of a receive's slot.
    Slot(usize),
    /// The source of an announced message, and its id for that.
    Offer(usize, u64),
    /// The source of a message, and its serial number.
    Serial(usize, u32),
}

pub(super) trait Keyed {
    /// The keys by which a search finds the entry.
    fn keys(&self) -> impl IntoIterator<Item = Key>;
}

pub(super) struct Queue<T> {
    /// Older than all in `recent`, and never empty.
    index: Option<Box<Index<T>>>,
    recent: VecDeque<T>,
}

struct Index<T> {
    /// By serial number, which grows in order of arrival.
    entries: FxHashMap<u64, T>,
    serials: BTreeSet<(Key, u64)>,
    last_serial: u64,
}

enum Position {
    Indexed(u64),
    Recent(usize),
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { index: None, recent: VecDeque::new() }
    }
}

/// A search gives both `matches` and `keys`. An entry must match exactly if it has one of the keys.
impl<T: Keyed> Queue<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.recent.is_empty() && self.index.is_none()
    }

    #[inline(always)]
    pub fn push(&mut self, entry: T) {
        self.recent.push_back(entry);
    }

    pub fn find(&mut self, matches: impl Fn(&T) -> bool, keys: &[Key]) -> Option<&T> {
        match self.locate(matches, keys, 0)? {
            Position::Indexed(serial) => self.index.as_ref()?.entries.get(&serial),
            Position::Recent(at) => self.recent.get(at),
        }
    }

    #[inline(always)]
    pub fn take<const N: usize>(
        &mut self,
        matches: impl Fn(&T) -> bool,
        keys: impl FnOnce() -> [Key; N],
    ) -> Option<T> {
        if self.index.is_none() && self.recent.front().is_none_or(&matches) {
            return self.recent.pop_front();
        }
        self.search_and_take(matches, &keys())
    }

    #[inline(never)]
    fn search_and_take(&mut self, matches: impl Fn(&T) -> bool, keys: &[Key]) -> Option<T> {
        // With no index, `take` has looked at the front.
        match self.locate(matches, keys, usize::from(self.index.is_none()))? {
            Position::Recent(0) => self.recent.pop_front(),
            Position::Recent(at) => self.recent.remove(at),
            Position::Indexed(serial) => self.take_indexed(serial),
        }
    }

    /// In no particular order.
    pub fn into_entries(self) -> impl Iterator<Item = T> {
        self.index.into_iter().flat_map(|index| index.entries.into_values()).chain(self.recent)
    }

    /// The first `skip` recent entries are known not to match.
    #[inline]
    fn locate(&mut self, matches: impl Fn(&T) -> bool, keys: &[Key], skip: usize) -> Option<Position> {
        if let Some(serial) = self.index.as_ref().and_then(|index| index.oldest(keys)) {
            return Some(Position::Indexed(serial));
        }
        let found = self.recent.iter().skip(skip).position(matches).map(|at| at + skip);
        let passed = found.unwrap_or(self.recent.len());
        if passed <= SHORT_SEARCH {
            return found.map(Position::Recent);
        }
        self.move_to_index(passed);
        found.and(Some(Position::Recent(0)))
    }

    #[cold]
    fn move_to_index(&mut self, count: usize) {
        let empty = || Index { entries: FxHashMap::default(), serials: BTreeSet::new(), last_serial: 0 };
        let index = self.index.get_or_insert_with(|| Box::new(empty()));
        for entry in self.recent.drain(..count) {
            index.last_serial += 1;
            let serial = index.last_serial;
            index.serials.extend(entry.keys().into_iter().map(|key| (key, serial)));
            index.entries.insert(serial, entry);
        }
    }

    #[cold]
    fn take_indexed(&mut self, serial: u64) -> Option<T> {
        let index = self.index.as_mut()?;
        let entry = index.entries.remove(&serial)?;
        entry.keys().into_iter().for_each(|key| _ = index.serials.remove(&(key, serial)));
        self.index.take_if(|index| index.entries.is_empty());
        Some(entry)
    }
}

impl<T> Index<T> {
    #[cold]
    fn oldest(&self, keys: &[Key]) -> Option<u64> {
        keys.iter().filter_map(|&key| Some(self.serials.range((key, 0)..=(key, u64::MAX)).next()?.1)).min()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use proptest::prelude::*;

    use super::*;

    /// A tag, and a number of its own.
    #[derive(Clone, Copy, Debug, PartialEq)]
    struct Entry(u64, usize);

    fn key(tag: u64) -> Key {
        Key::Pattern(None, Some(tag))
    }

    impl Keyed for Entry {
        fn keys(&self) -> impl IntoIterator<Item = Key> {
            [key(self.0), Key::Slot(self.1)]
        }
    }

    proptest! {
        #[test]
        fn a_search_finds_what_a_plain_list_does(steps in prop::collection::vec((0..3, 0..40_u64, 0..40_u64), 0..400)) {
            let (mut queue, mut list) = (Queue::default(), Vec::new());
            for (number, (step, tag, other)) in steps.into_iter().enumerate() {
                if step > 0 {
                    queue.push(Entry(tag, number));
                    list.push(Entry(tag, number));
                    continue;
                }
                let (matches, keys) = (|entry: &Entry| entry.0 == tag || entry.0 == other, [key(tag), key(other)]);
                let expected = list.iter().position(matches).map(|at| list.remove(at));
                prop_assert_eq!(queue.find(matches, &keys).copied(), expected);
                prop_assert_eq!(queue.take(matches, || keys), expected);
                prop_assert_eq!(queue.is_empty(), list.is_empty());
            }
            prop_assert_eq!(queue.into_entries().count(), list.len());
        }
    }

    #[test]
    fn taking_entries_in_reverse_looks_at_each_once() {
        let (mut queue, looks) = (Queue::default(), Cell::new(0));
        (0..1000).for_each(|tag| queue.push(Entry(tag, tag as usize)));
        for tag in (0..1000).rev() {
            let matches = |entry: &Entry| (looks.set(looks.get() + 1), entry.0 == tag).1;
            assert_eq!(queue.take(matches, || [key(tag)]), Some(Entry(tag, tag as usize)));
        }
        assert_eq!(looks.get(), 1000);
    }
}
