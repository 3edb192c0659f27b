//! Makes the real device look like another, and raises asynchronous events. It works as `fault_injection.rs` does.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io::{PipeWriter, Write};
use std::mem::transmute;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, OnceLock};

use ibverbs_sys as ffi;

use crate::fault_injection::{LAST_CONNECTED, real, real_of_version};

/// Its value is one of:
/// - `no-shared-queue`: the device has no shared receive queues.
/// - `omni-path`: it accepts any inline size, and grants none.
/// - `small-inline`: it refuses inline sizes over 64.
/// - `broadcom`: it has that vendor's number.
/// - `two-ports`: it has a second port, which is the first under another number.
/// - `two-ports-one-cut`: the same, and the second has no route to any peer.
/// - `held-posts`: a thread can be kept in the driver's function that posts, by [`HOLDS_NEXT_POST`].
/// - `on-demand`: it has implicit on-demand paging, which reaches only [`ON_DEMAND_PAGES`].
/// - `global-atomics`: it says that its atomics are atomic with the processor's, which Soft-RoCE's are not.
/// - `global-atomics-on-0`: it says so only to rank 0.
pub const FAKE: &str = "FARSIDE_TEST_DEVICE";

/// What each queue pair was asked to be.
pub static CREATED: Mutex<Vec<QueuePairRequest>> = Mutex::new(Vec::new());
/// The start and the length of the memory that is pinned in place of the whole address space.
pub static ON_DEMAND_PAGES: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
static EVENTS: Mutex<Option<PipeWriter>> = Mutex::new(None);

#[derive(Clone, Copy, Debug)]
pub struct QueuePairRequest {
    pub sends: u32,
    pub inline_bytes: u32,
    pub shares_receives: bool,
}

fn is(kind: &str) -> bool {
    std::env::var(FAKE).is_ok_and(|fake| fake == kind)
}

fn has_two_ports() -> bool {
    is("two-ports") || is("two-ports-one-cut")
}

/// Whether a port reaches no peer.
pub fn is_cut(port: u8) -> bool {
    is("two-ports-one-cut") && port == 2
}

type Post =
    unsafe extern "C" fn(*mut ffi::ibv_qp, *mut ffi::ibv_send_wr, *mut *mut ffi::ibv_send_wr) -> c_int;
static REAL_POST: OnceLock<Post> = OnceLock::new();
/// Set by a post that is held, which goes on once this is cleared.
pub static POST_IS_HELD: AtomicBool = AtomicBool::new(false);
thread_local!(pub static HOLDS_NEXT_POST: Cell<bool> = const { Cell::new(false) });

unsafe extern "C" fn held_post(
    pair: *mut ffi::ibv_qp,
    chain: *mut ffi::ibv_send_wr,
    refused: *mut *mut ffi::ibv_send_wr,
) -> c_int {
    if HOLDS_NEXT_POST.take() {
        POST_IS_HELD.store(true, SeqCst);
        crate::support::eventually(|| !POST_IS_HELD.load(SeqCst));
    }
    // SAFETY: the real function's contract is ours.
    unsafe { REAL_POST.wait()(pair, chain, refused) }
}

/// The device's own number for a port.
pub fn real_port(port: u8) -> u8 {
    if has_two_ports() { port.min(1) } else { port }
}

/// What the device registers in place of what was asked for.
pub fn real_region(start: usize, len: usize, access: u32) -> (usize, usize, u32) {
    let on_demand = ffi::ibv_access_flags::IBV_ACCESS_ON_DEMAND.0;
    if is("on-demand") && (start, len) == (0, usize::MAX) && access & on_demand != 0 {
        return (ON_DEMAND_PAGES[0].load(SeqCst), ON_DEMAND_PAGES[1].load(SeqCst), access & !on_demand);
    }
    (start, len, access)
}

/// Replaces the driver's `query_device_ex`, which `verbs.h` puts 13 words before the context.
///
/// # Safety
/// The context is open.
unsafe fn claim_on_demand_paging(context: *mut c_void) {
    type Query =
        unsafe extern "C" fn(*mut c_void, *const c_void, *mut ffi::ibv_device_attr_ex, usize) -> c_int;
    static REAL: Mutex<Option<Query>> = Mutex::new(None);
    unsafe extern "C" fn query(
        context: *mut c_void,
        input: *const c_void,
        attr: *mut ffi::ibv_device_attr_ex,
        size: usize,
    ) -> c_int {
        // SAFETY: the real function's contract is ours, and the caller's structure reaches to these fields.
        unsafe {
            let status = REAL.lock().unwrap().unwrap()(context, input, attr, size);
            assert!(status == 0 && (*attr).orig_attr.max_qp > 0);
            (*attr).odp_caps.general_caps = (ffi::IBV_ODP_SUPPORT | ffi::IBV_ODP_SUPPORT_IMPLICIT).into();
            (*attr).odp_caps.per_transport_caps.rc_odp_caps =
                ffi::IBV_ODP_SUPPORT_WRITE | ffi::IBV_ODP_SUPPORT_READ;
            status
        }
    }
    // SAFETY: by the contract.
    let real = unsafe { context.cast::<Query>().sub(13).replace(query) };
    REAL.lock().unwrap().get_or_insert(real);
}

/// From now on, the device's asynchronous events are those of [`raise`]. No queue can be made after this, because the
/// library passes the descriptor for events to the kernel. The helper thread sees the change when it next wakes.
///
/// # Safety
/// The connection that was made last must be alive.
pub unsafe fn divert_events() {
    let (reader, writer) = std::io::pipe().unwrap();
    *EVENTS.lock().unwrap() = Some(writer);
    // SAFETY: by the contract, the queue pair and its context are live. The copy keeps the real file open.
    unsafe {
        let events = (*(*LAST_CONNECTED.load(SeqCst)).context).async_fd;
        assert_eq!(libc::fcntl(reader.as_raw_fd(), libc::F_SETFL, libc::O_NONBLOCK), 0);
        assert!(libc::dup(events) >= 0 && libc::dup2(reader.as_raw_fd(), events) == events);
    }
}

/// Sends an event as the kernel would. `subject` is a port's number or a queue pair's address.
pub fn raise(event: ffi::ibv_event_type, subject: usize) {
    let record = [&(subject as u64).to_ne_bytes()[..], &event.to_ne_bytes(), &[0; 4]].concat();
    EVENTS.lock().unwrap().as_mut().unwrap().write_all(&record).unwrap();
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_async_event(event: *mut c_void) {
    type Acknowledge = unsafe extern "C" fn(*mut c_void);
    // Destroying a queue pair waits until the library's count of events is the kernel's.
    if EVENTS.lock().unwrap().is_none() {
        // SAFETY: that is the real function's type, and its contract is ours.
        unsafe { transmute::<*mut c_void, Acknowledge>(real(c"ibv_ack_async_event"))(event) }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_device(context: *mut c_void, attr: &mut ffi::ibv_device_attr) -> c_int {
    type Query = unsafe extern "C" fn(*mut c_void, &mut ffi::ibv_device_attr) -> c_int;
    // SAFETY: that is the real function's type, and its contract is ours.
    let status = unsafe { transmute::<*mut c_void, Query>(real(c"ibv_query_device"))(context, attr) };
    if is("no-shared-queue") {
        (attr.max_srq, attr.max_srq_wr) = (0, 0);
    } else if is("broadcom") {
        attr.vendor_id = 0x14e4;
    } else if has_two_ports() {
        attr.phys_port_cnt = 2;
    } else if is("held-posts") {
        // SAFETY: the context is open, and has no queue pair yet.
        let post = unsafe { &mut (*context.cast::<ffi::ibv_context>()).ops.post_send };
        REAL_POST.get_or_init(|| post.unwrap());
        *post = Some(held_post);
    } else if is("on-demand") {
        // SAFETY: the context has just been queried.
        unsafe { claim_on_demand_paging(context) };
    } else if is("global-atomics")
        || (is("global-atomics-on-0") && std::env::var("FARSIDE_RANK").unwrap() == "0")
    {
        attr.atomic_cap = ffi::IBV_ATOMIC_GLOB;
    }
    status
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_ex(
    context: *mut c_void,
    port: u32,
    index: u32,
    entry: *mut c_void,
    flags: u32,
    size: usize,
) -> c_int {
    type Query = unsafe extern "C" fn(*mut c_void, u32, u32, *mut c_void, u32, usize) -> c_int;
    let query = real_of_version(c"_ibv_query_gid_ex", c"IBVERBS_1.11");
    // SAFETY: that is the real function's type, and its contract is ours.
    unsafe {
        transmute::<*mut c_void, Query>(query)(
            context,
            real_port(port as u8).into(),
            index,
            entry,
            flags,
            size,
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_qp(domain: *mut c_void, attr: &mut ffi::ibv_qp_init_attr) -> *mut c_void {
    type Create = unsafe extern "C" fn(*mut c_void, &mut ffi::ibv_qp_init_attr) -> *mut c_void;
    let inline_bytes = attr.cap.max_inline_data;
    CREATED.lock().unwrap().push(QueuePairRequest {
        sends: attr.cap.max_send_wr,
        inline_bytes,
        shares_receives: !attr.srq.is_null(),
    });
    let granted = |size| if is("omni-path") { 0 } else { size };
    // SAFETY: that is the real function's type, and its contract is ours.
    unsafe {
        if is("small-inline") && inline_bytes > 64 {
            *libc::__errno_location() = libc::EINVAL;
            return std::ptr::null_mut();
        }
        attr.cap.max_inline_data = granted(inline_bytes);
        let pair = transmute::<*mut c_void, Create>(real(c"ibv_create_qp"))(domain, attr);
        attr.cap.max_inline_data = granted(attr.cap.max_inline_data);
        pair
    }
}
