//! Requests that were complete at once. They have no object of their own: all share one slot, and the handle of a send
//! carries that send's id, for `MPI_Cancel`.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use farside::raw::SendId;
use parking_lot::Mutex;

use crate::{
    ffi::{
        handle::{self, Handle, Vacancy},
        status::Status,
    },
    object::request::{Request, Work},
};

/// The handle of those that cannot be cancelled.
pub const COMPLETE: Handle<Request> = Handle::from_value(handle::RESERVED);

/// What has happened to handles that have not been freed yet.
struct Notes {
    cancelled: BTreeSet<usize>,
    /// An integer has no room for a send's id, so a handle that is converted to one borrows a slot's number.
    slots: BTreeMap<usize, Vacancy>,
    /// The inverse.
    handles: BTreeMap<i32, usize>,
}

static NOTES: Mutex<Notes> =
    Mutex::new(Notes { cancelled: BTreeSet::new(), slots: BTreeMap::new(), handles: BTreeMap::new() });
/// Whether there are any, which saves the lock.
static HAS_NOTES: AtomicBool = AtomicBool::new(false);

fn change_notes<R>(change: impl FnOnce(&mut Notes) -> R) -> R {
    let mut notes = NOTES.lock();
    let result = change(&mut notes);
    HAS_NOTES.store(!(notes.cancelled.is_empty() && notes.slots.is_empty()), Relaxed);
    result
}

pub fn define() {
    Handle::define(COMPLETE.0, Request::new((), Some(Work::done(Status::EMPTY)), None));
}

#[inline(always)]
pub fn of_send(id: SendId) -> Handle<Request> {
    Handle::carrying(id.to_bits()).unwrap_or(COMPLETE)
}

#[inline(always)]
pub fn is_one(handle: Handle<Request>) -> bool {
    handle.reserved_bits().is_some()
}

/// Whether it is one that has its empty status, and can be freed with no [`forget`].
#[inline(always)]
pub fn is_plain(handle: Handle<Request>) -> bool {
    is_one(handle) && !HAS_NOTES.load(Relaxed)
}

/// The object that the handle shares with all of the same status.
#[inline(never)]
pub fn request_of<'a>(handle: Handle<Request>) -> Option<&'a Request> {
    static CANCELLED: LazyLock<Handle<Request>> = LazyLock::new(|| {
        Handle::new(Request::new((), Some(Work::done(Status::CANCELLED)), None)).unwrap_or(Handle::NULL)
    });
    // `COMPLETE` gets here only before `define`.
    send_of(handle)?;
    let is_cancelled = !is_plain(handle) && NOTES.lock().cancelled.contains(&handle.0);
    if is_cancelled { CANCELLED.find() } else { COMPLETE.find() }
}

pub fn send_of(handle: Handle<Request>) -> Option<SendId> {
    handle.reserved_bits().filter(|_| handle.0 != COMPLETE.0).map(SendId::from_bits)
}

pub fn mark_cancelled(handle: Handle<Request>) {
    change_notes(|notes| notes.cancelled.insert(handle.0));
}

/// Converts any request's handle.
pub fn to_int(handle: Handle<Request>) -> i32 {
    let borrow_slot = |notes: &mut Notes| {
        let int = match notes.slots.entry(handle.0) {
            Entry::Occupied(slot) => slot.get().to_int(),
            Entry::Vacant(entry) => entry.insert(Vacancy::new().ok()?).to_int(),
        };
        notes.handles.insert(int, handle.0);
        Some(int)
    };
    send_of(handle).and_then(|_| change_notes(borrow_slot)).unwrap_or(handle.to_int())
}

/// The inverse of [`to_int`].
pub fn from_int(int: i32) -> Handle<Request> {
    let borrower = HAS_NOTES.load(Relaxed).then(|| NOTES.lock().handles.get(&int).copied()).flatten();
    borrower.map_or_else(|| Handle::from_int(int), Handle::from_value)
}

#[inline]
pub fn forget(handle: Handle<Request>) {
    if !is_plain(handle) {
        change_notes(|notes| {
            notes.cancelled.remove(&handle.0);
            notes.slots.remove(&handle.0).map(|slot| notes.handles.remove(&slot.to_int()))
        });
    }
}
