//! Collectives. Each returns zero, since an error ends the job.
//!
//! A destination is checked to be symmetric. A source is read only by its own PE, so for every unsafe function here it
//! must just be readable.

use farside::{
    Op, Team,
    raw::{self, Blocks, Buffer, ElementType, Layout, Reduction},
};
use farside_windows::wording::Count;

use crate::{
    call::Call,
    completion,
    constants::SHMEM_CTX_DEFAULT,
    region,
    rma::{reach, strided},
};

fn check_destination(call: Call, to: *mut u8, len: usize) {
    if len > 0 {
        region::locate(call, to, len);
    }
}

pub fn sync(call: Call, team: &Team) -> i32 {
    call.check(team.barrier());
    0
}

pub fn barrier(call: Call, team: &Team) {
    completion::quiet(call, SHMEM_CTX_DEFAULT);
    sync(call, team);
}

/// On an active set, the root's destination is left alone.
#[inline(never)]
pub unsafe fn broadcast(
    call: Call,
    team: &Team,
    to: *mut u8,
    from: *const u8,
    elements: (usize, usize),
    root: i32,
    fills_root: bool,
) -> i32 {
    let (len, is_root) = (call.bytes(elements), root as usize == team.rank());
    if root as usize >= team.size() {
        call.fail(format_args!("the root is {root}, but the call is among {}", Count(team.size(), "PE")));
    }
    check_destination(call, to, len);
    let data = if is_root { from.cast_mut() } else { to };
    call.check_buffer(data, len);
    // SAFETY: the destination has been checked, and the root only reads its source.
    unsafe {
        call.check(raw::broadcast(team, root as usize, data, len));
        if is_root && fills_root && data != to {
            to.copy_from(from, len);
        }
    }
    0
}

#[inline(never)]
pub unsafe fn collect_even(
    call: Call,
    team: &Team,
    to: *mut u8,
    from: *const u8,
    elements: (usize, usize),
) -> i32 {
    let len = call.bytes(elements);
    check_destination(call, to, call.bytes((team.size(), len)));
    call.check_buffer(from, len);
    // SAFETY: the destination has been checked, and the caller vouches for the source.
    call.check(unsafe { raw::allgather(team, from, len, to, Blocks::Even(len)) });
    0
}

#[inline(never)]
pub unsafe fn collect(
    call: Call,
    team: &Team,
    to: *mut u8,
    from: *const u8,
    elements: (usize, usize),
) -> i32 {
    let len = call.bytes(elements);
    call.check_buffer(from, len);
    let (lengths, mut total) = (&call.check(team.allgather(&[len])), 0usize);
    let displacements = &Vec::from_iter(lengths.iter().map(|&len| {
        let start = total;
        total = total.saturating_add(len);
        start as isize
    }));
    check_destination(call, to, total);
    // SAFETY: the destination has been checked, and the caller vouches for the source.
    call.check(unsafe { raw::allgather(team, from, len, to, Blocks::Uneven { lengths, displacements }) });
    0
}

#[inline(never)]
pub unsafe fn alltoall(
    call: Call,
    team: &Team,
    (to, to_stride): (*mut u8, isize),
    (from, from_stride): (*const u8, isize),
    (count, size): (usize, usize),
) -> i32 {
    let (blocks, all) = (Blocks::Even(call.bytes((count, size))), (count.saturating_mul(team.size()), size));
    let (received, sent) = (strided(call, all, to_stride), strided(call, all, from_stride));
    check_destination(call, to, reach(&received));
    call.check_buffer(from, sent.len());
    // SAFETY: the destination has been checked, the caller vouches for the source, and `packed` is as long as each.
    unsafe {
        if (to_stride, from_stride) == (1, 1) {
            call.check(raw::alltoall(team, from, blocks, to, blocks));
            return 0;
        }
        let (mut packed, run) = (vec![0u8; sent.len()], Layout::contiguous(sent.len()));
        let packed = Buffer::new(packed.as_mut_ptr(), &run);
        call.check(raw::copy(Buffer::new(from.cast_mut(), &sent), packed));
        call.check(raw::alltoall(team, packed.base, blocks, packed.base, blocks));
        call.check(raw::copy(packed, Buffer::new(to, &received)));
    }
    0
}

#[inline(never)]
pub unsafe fn reduce(
    call: Call,
    team: &Team,
    to: *mut u8,
    from: *const u8,
    count: usize,
    (element, op): (ElementType, Op),
) -> i32 {
    let len = call.bytes((count, element.size()));
    check_destination(call, to, len);
    call.check_buffer(from, len);
    if (1..len).contains(&to.addr().abs_diff(from.addr())) {
        call.fail("the source and the destination overlap. They must be the same array, or apart");
    }
    // SAFETY: the destination has been checked, and the caller vouches for the source.
    call.check(unsafe { raw::allreduce(team, from, to, count, Reduction::predefined(element, op)) });
    0
}
