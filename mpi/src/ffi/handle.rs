//! Handles, and the table that says which of them are live.
//!
//! A handle is a slot number under a generation, so a freed, mistyped or made-up one is refused
//! without being followed. The ABI's predefined handles are slots of generation zero.

use std::{
    marker::PhantomData,
    mem::ManuallyDrop,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicPtr, AtomicUsize, Ordering::*},
    },
};

use parking_lot::Mutex;

use crate::{
    ffi::{
        argument::{Argument, Out},
        constants::*,
        error::{MpiError, Result, ensure, mpi_error},
    },
    object::runtime,
};

/// The table is zero pages until they are touched, so only live handles cost memory.
const SLOTS: usize = 1 << 22;
/// The ABI reserves the values under this one.
const PREDEFINED: usize = 4096;
const GENERATION: usize = 1 << 32;
const KIND_SHIFT: u32 = 56;

struct Slot {
    /// The live handle with its kind in the top byte, or zero.
    key: AtomicUsize,
    /// An `Arc` of the kind in `key`.
    object: AtomicPtr<()>,
}

static TABLE: [Slot; SLOTS] =
    [const { Slot { key: AtomicUsize::new(0), object: AtomicPtr::new(ptr::null_mut()) } }; SLOTS];

/// The next handle of each slot that was freed, and the first slot that was never used.
static FREE_SLOTS: Mutex<(Vec<usize>, usize)> = Mutex::new((Vec::new(), PREDEFINED + 1));

/// A handle outside the ABI's reserved values that no object is given unless it is [defined](Handle::define) so.
pub const RESERVED: usize = GENERATION + PREDEFINED;

/// The next handle of a slot that has no live one. Dropping it frees the slot.
pub struct Vacancy(usize);

impl Vacancy {
    pub fn new() -> Result<Self> {
        let (freed, unused) = &mut *FREE_SLOTS.lock();
        if let Some(value) = freed.pop() {
            return Ok(Self(value));
        }
        ensure!(*unused < SLOTS, MPI_ERR_NO_MEM, "{SLOTS} handles are live, which is the limit: free some");
        *unused += 1;
        Ok(Self(GENERATION + *unused - 1))
    }

    pub fn to_int(&self) -> i32 {
        (self.0 % SLOTS) as i32
    }

    #[inline]
    pub fn fill<T: Object>(self, object: Arc<T>) -> Handle<T> {
        Handle::define(ManuallyDrop::new(self).0, object)
    }
}

impl Drop for Vacancy {
    fn drop(&mut self) {
        FREE_SLOTS.lock().0.push(self.0);
    }
}

/// A kind of object that C holds by handle.
pub trait Object: Sized + 'static {
    /// The kind's name in messages.
    const NAME: &str;
    /// The handle's type in C.
    const C_NAME: &str;
    /// The kind's null handle.
    const NULL: usize;
    /// The error class of a bad handle. No two kinds share one, so it also tags the kind.
    const CLASS: i32;

    /// The object of a handle that has the slot of [`RESERVED`], and other bits in place of its generation.
    fn of_reserved_slot<'a>(_: Handle<Self>) -> Option<&'a Self> {
        None
    }
}

#[repr(transparent)]
pub struct Handle<T>(pub usize, PhantomData<fn() -> T>);

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T> Copy for Handle<T> {}
impl<T> Argument for Handle<T> {}

impl<T: Object> Handle<T> {
    pub const NULL: Self = Self::from_value(T::NULL);
    const TAG: usize = (T::CLASS as usize) << KIND_SHIFT;

    pub const fn from_value(value: usize) -> Self {
        Self(value, PhantomData)
    }

    pub fn new(object: impl Into<Arc<T>>) -> Result<Self> {
        Ok(Vacancy::new()?.fill(object.into()))
    }

    /// Makes `value` a handle of `object`.
    pub fn define(value: usize, object: impl Into<Arc<T>>) -> Self {
        let handle = Self::from_value(value);
        handle.slot().object.store(Arc::into_raw(object.into()).cast_mut().cast(), Relaxed);
        handle.slot().key.store(value ^ Self::TAG, Release);
        handle
    }

    #[inline(always)]
    fn slot(self) -> &'static Slot {
        &TABLE[self.0 % SLOTS]
    }

    pub fn is_null(self) -> bool {
        self.0 == T::NULL
    }

    /// A handle with the slot of [`RESERVED`] that carries `bits`, if they fit.
    #[inline(always)]
    pub fn carrying(bits: u64) -> Option<Self> {
        Some(Self::from_value((bits as usize).checked_mul(SLOTS)? + PREDEFINED))
    }

    /// The inverse of [`carrying`](Self::carrying).
    #[inline(always)]
    pub fn reserved_bits(self) -> Option<u64> {
        (self.0 % SLOTS == PREDEFINED).then_some((self.0 / SLOTS) as u64)
    }

    pub fn is_predefined(self) -> bool {
        self.0 < PREDEFINED
    }

    /// The object, for the length of the current call.
    #[inline(always)]
    pub fn find<'a>(self) -> Option<&'a T> {
        let slot = self.slot();
        if slot.key.load(Acquire) != self.0 ^ Self::TAG {
            return self.reserved_bits().and_then(|_| T::of_reserved_slot(self));
        }
        // SAFETY: the key says that the slot holds a `T`. MPI forbids freeing a handle that a call uses.
        unsafe {
            let object = slot.object.load(Relaxed).cast::<T>();
            std::hint::assert_unchecked(!object.is_null());
            object.as_ref()
        }
    }

    /// The object, for the length of the current call.
    #[inline(always)]
    pub fn get<'a>(self) -> Result<&'a T> {
        self.find().ok_or_else(|| self.invalid())
    }

    /// The object, for longer than its handle may live.
    pub fn share(self) -> Result<Arc<T>> {
        self.get()?;
        // SAFETY: the slot holds an `Arc<T>`, whose count this leaves in place.
        let held = ManuallyDrop::new(unsafe { Arc::from_raw(self.slot().object.load(Relaxed).cast::<T>()) });
        Ok(Arc::clone(&held))
    }

    /// The object, if the program may free it.
    pub fn get_to_free<'a>(self) -> Result<&'a T> {
        let object = self.get()?;
        ensure!(!self.is_predefined(), T::CLASS, "a predefined {} cannot be freed", T::NAME);
        Ok(object)
    }

    /// Ends the handle's life.
    pub fn remove(self) -> Result<Arc<T>> {
        Ok(self.vacate()?.0)
    }

    /// Ends the handle's life, and gives its slot to the caller unless that is a predefined one.
    #[inline]
    pub fn vacate(self) -> Result<(Arc<T>, Option<Vacancy>)> {
        self.get()?;
        let slot = self.slot();
        slot.key.compare_exchange(self.0 ^ Self::TAG, 0, AcqRel, Relaxed).map_err(|_| self.invalid())?;
        // SAFETY: the slot held an `Arc<T>`, and clearing the key made its count ours.
        let object = unsafe { Arc::from_raw(slot.object.load(Relaxed).cast::<T>()) };
        Ok((object, (!self.is_predefined()).then(|| Vacancy((self.0 + GENERATION) % (1 << KIND_SHIFT)))))
    }

    /// Ends the life of a handle whose kind is never [shared](Self::share).
    pub fn take(self) -> Result<T> {
        Arc::into_inner(self.remove()?).ok_or_else(|| self.invalid())
    }

    #[cold]
    #[inline(never)]
    pub fn invalid(self) -> MpiError {
        let name = T::NAME;
        match runtime::with_world() {
            _ if self.is_null() => mpi_error!(T::CLASS, "the {name} is the null handle"),
            Err(error) if self.is_predefined() => error,
            _ => mpi_error!(T::CLASS, "{:#x} is no {name}: it was freed, or never created", self.0),
        }
    }

    pub fn to_int(self) -> i32 {
        (self.0 % SLOTS) as i32
    }

    pub fn from_int(int: i32) -> Self {
        let slot = Self::from_value(int as usize);
        let key = slot.slot().key.load(Acquire);
        if key >> KIND_SHIFT == T::CLASS as usize { Self::from_value(key ^ Self::TAG) } else { slot }
    }
}

impl<T: Object> Out<Handle<T>> {
    /// Hands a new object to the caller.
    pub fn create(self, object: impl Into<Arc<T>>) -> Result<()> {
        self.give(Handle::new(object)?)
    }

    /// Frees the caller's handle and sets it to null.
    pub fn free(self) -> Result<()> {
        self.get().get_to_free()?;
        self.get().remove()?;
        self.give(Handle::NULL)
    }
}
