//! Faults in libibverbs. The test binary defines some of its functions, so Farside calls these, and they call the
//! real ones. The library itself has no hook for tests.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use ibverbs_sys as ffi;

use crate::fake_device::{is_cut, real_port, real_region};

/// While set, registration fails as it does when a driver is out of memory.
pub static REFUSE_REGISTRATION: AtomicBool = AtomicBool::new(false);
/// The length and the access flags of each registration that was asked for.
pub static REGISTRATIONS: Mutex<Vec<(usize, u32)>> = Mutex::new(Vec::new());
/// What each change of a queue pair's state asked for.
pub static MODIFIED: Mutex<Vec<ffi::ibv_qp_attr>> = Mutex::new(Vec::new());
pub static LAST_CONNECTED: AtomicPtr<ffi::ibv_qp> = AtomicPtr::new(std::ptr::null_mut());
/// How many queue pairs have been destroyed.
pub static DESTROYED: AtomicUsize = AtomicUsize::new(0);

/// Its value is `slow`, `port-down`, `no-route` or `black-hole`, a colon, and the rank whose connections have that fault.
pub const CONNECT_FAULT: &str = "FARSIDE_TEST_CONNECT";

/// Once set, connections no longer have the fault of [`CONNECT_FAULT`].
pub static CONNECT_FAULT_OFF: AtomicBool = AtomicBool::new(false);

fn connect_fault() -> Option<String> {
    let [fault, rank] = [CONNECT_FAULT, "FARSIDE_RANK"].map(|name| std::env::var(name).unwrap_or_default());
    fault.strip_suffix(&format!(":{rank}")).filter(|_| !CONNECT_FAULT_OFF.load(SeqCst)).map(str::to_owned)
}

pub fn real(name: &CStr) -> *mut c_void {
    real_of_version(name, c"IBVERBS_1.1")
}

pub fn real_of_version(name: &CStr, version: &CStr) -> *mut c_void {
    // SAFETY: both are C strings.
    let function = unsafe { libc::dlvsym(libc::RTLD_NEXT, name.as_ptr(), version.as_ptr()) };
    assert!(!function.is_null(), "libibverbs has no {name:?}");
    function
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova2(
    domain: *mut c_void,
    start: usize,
    len: usize,
    _address: u64,
    access: u32,
) -> *mut c_void {
    type Register = unsafe extern "C" fn(*mut c_void, usize, usize, u64, u32) -> *mut c_void;
    REGISTRATIONS.lock().unwrap().push((len, access));
    let (start, len, access) = real_region(start, len, access);
    let register = real_of_version(c"ibv_reg_mr_iova2", c"IBVERBS_1.8");
    // SAFETY: that is the real function's type, and its contract is ours.
    unsafe {
        if REFUSE_REGISTRATION.load(SeqCst) {
            *libc::__errno_location() = libc::ENOMEM;
            return std::ptr::null_mut();
        }
        std::mem::transmute::<*mut c_void, Register>(register)(domain, start, len, start as u64, access)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_modify_qp(
    pair: *mut ffi::ibv_qp,
    attr: &mut ffi::ibv_qp_attr,
    mask: c_int,
) -> c_int {
    type Modify = unsafe extern "C" fn(*mut ffi::ibv_qp, &mut ffi::ibv_qp_attr, c_int) -> c_int;
    MODIFIED.lock().unwrap().push(*attr);
    if is_cut(attr.ah_attr.port_num) {
        return libc::ENETUNREACH;
    }
    (attr.port_num, attr.ah_attr.port_num) = (real_port(attr.port_num), real_port(attr.ah_attr.port_num));
    if attr.qp_state == ffi::ibv_qp_state::IBV_QPS_RTR {
        LAST_CONNECTED.store(pair, SeqCst);
        match connect_fault().as_deref() {
            Some("slow") => std::thread::sleep(Duration::from_secs(1)),
            Some("no-route") => return libc::ENETUNREACH,
            // No queue pair has this number, so the device drops the packets.
            Some("black-hole") => attr.dest_qp_num = 0xff_fffe,
            _ => {}
        }
    }
    // SAFETY: that is the real function's type, and its contract is ours.
    unsafe { std::mem::transmute::<*mut c_void, Modify>(real(c"ibv_modify_qp"))(pair, attr, mask) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_qp(pair: *mut ffi::ibv_qp) -> c_int {
    type Destroy = unsafe extern "C" fn(*mut ffi::ibv_qp) -> c_int;
    // SAFETY: that is the real function's type, and its contract is ours.
    let status = unsafe { std::mem::transmute::<*mut c_void, Destroy>(real(c"ibv_destroy_qp"))(pair) };
    DESTROYED.fetch_add((status == 0).into(), SeqCst);
    status
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_port(context: *mut c_void, port: u8, attr: &mut ffi::ibv_port_attr) -> c_int {
    type Query = unsafe extern "C" fn(*mut c_void, u8, &mut ffi::ibv_port_attr) -> c_int;
    // SAFETY: that is the real function's type, and its contract is ours.
    let status = unsafe {
        std::mem::transmute::<*mut c_void, Query>(real(c"ibv_query_port"))(context, real_port(port), attr)
    };
    if connect_fault().as_deref() == Some("port-down") {
        attr.state = ffi::ibv_port_state::IBV_PORT_DOWN;
    }
    status
}

/// Puts the queue pair that was connected last into the error state, as a fault in the adapter would.
///
/// # Safety
/// Its connection must be alive.
pub unsafe fn break_last_connection() {
    let mut attr = ffi::ibv_qp_attr { qp_state: ffi::ibv_qp_state::IBV_QPS_ERR, ..Default::default() };
    let mask = ffi::ibv_qp_attr_mask::IBV_QP_STATE.0 as c_int;
    // SAFETY: by the contract.
    assert_eq!(unsafe { ibv_modify_qp(LAST_CONNECTED.load(SeqCst), &mut attr, mask) }, 0);
}

/// Hides completions until the next attempt to register memory, so that transfers use up the pool of buffers.
///
/// # Safety
/// The connection that was made last must be alive.
pub unsafe fn hold_completions_until_a_registration() {
    type Poll = unsafe extern "C" fn(*mut ffi::ibv_cq, c_int, *mut ffi::ibv_wc) -> c_int;
    /// The driver's own function, and how many registrations there had been.
    static BEFORE: OnceLock<(Poll, usize)> = OnceLock::new();
    unsafe extern "C" fn poll(queue: *mut ffi::ibv_cq, room: c_int, into: *mut ffi::ibv_wc) -> c_int {
        let &(real, registrations) = BEFORE.wait();
        if REGISTRATIONS.lock().unwrap().len() == registrations {
            0
        } else {
            // SAFETY: the real function's contract is ours.
            unsafe { real(queue, room, into) }
        }
    }
    // SAFETY: by the contract, the queue pair and its context are live.
    unsafe {
        let entry = &raw mut (*(*LAST_CONNECTED.load(SeqCst)).context).ops.poll_cq;
        BEFORE.get_or_init(|| (entry.read().unwrap(), REGISTRATIONS.lock().unwrap().len()));
        entry.write_volatile(Some(poll));
    }
}
