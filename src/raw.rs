//! Windows and messages on raw memory, for language bindings and for programs that need MPI's freedom.

pub use farside_atomics::ElementType;
pub use farside_windows::{Layout, LayoutError, LockMode};

pub use crate::collective::raw::{
    Blocks, Collective, Reduction, allgather, allreduce, alltoall, broadcast, exclusive_scan, gather, reduce,
    reduce_scatter, scan, scatter,
};
pub use crate::rma::Buffer;
pub use crate::rma::gpu::{has_gpu, is_on_gpu};
pub use crate::settings::manual::{Setting, settings};
pub use crate::team::claim::Claim;
pub use crate::team::gpu_messages::{SendMode, start_receive_gpu, start_send_gpu};
pub use crate::team::raw_messages::{
    Request, receive, receive_truncating, send, start_receive, start_send, wait_with,
};
pub use crate::team::recovery::revoke_alone;
pub use crate::team::started::CollectiveRequest;
pub use crate::window::allocation::Allocation;
pub use crate::window::raw::{RawWindow, Ticket};
// These serve the insides of the C libraries, and are no part of Farside's API.
#[doc(hidden)]
pub use crate::{
    rma::gpu::may_have_gpu_memory,
    tag::{CompletionHints, SendId},
    team::raw_messages::{cancel_send, send_or_start},
    team::recovery::revoke_with_parent,
    threads::spawn_thread,
};
#[doc(hidden)]
pub use farside_windows::wording;

#[doc(hidden)]
pub mod races {
    //! What the C libraries tell the race checker. No part of Farside's API.

    pub use crate::race::binding::*;

    /// Has the team's race checker, if it is on, take this process for a C program.
    pub fn attach(team: &crate::Team, locator: Locator) {
        team.context()
            .runtime
            .races
            .iter()
            .for_each(|checker| crate::race::binding::attach(checker, locator));
    }
}

/// Copies between two buffers of equal length, each in host or GPU memory, and returns when that is done.
///
/// # Safety
/// `from` must be readable and `to` writable, and they must not overlap.
pub unsafe fn copy(from: Buffer<'_>, to: Buffer<'_>) -> crate::Result<()> {
    let (source, room) = (from.layout.len(), to.layout.len());
    if source != room {
        crate::error::bail!(InvalidArgument, "cannot copy {source} bytes to {room}; they must be equal");
    }
    // SAFETY: the caller's contract is the same.
    unsafe { crate::rma::gpu::copy(from, to) }
}

/// Tells `farside run` or [`launch`](crate::launch) why this rank is about to [`exit`], so that the other ranks'
/// errors give that cause. It waits for no other rank, and under another launcher it does nothing.
pub fn report_failure(why: &str) {
    crate::bootstrap::native::report_failure(why);
}

/// Ends this process with `status` and without exit handlers, once the launcher has taken what it printed.
pub fn exit(status: i32) -> ! {
    crate::bootstrap::flush_output::flush();
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(status) }
}
