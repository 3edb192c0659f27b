//! Collectives. Each call checks its arguments and gives a `Call`, which the blocking form runs and the others start.

mod blocks;
mod direct;
mod movement;
mod neighbour;
mod reduce;
mod reduce_inter;

use farside::raw::Collective;
use farside::raw::wording::AllRanks;

use crate::{
    ffi::{
        argument::Array,
        constants::*,
        error::{Result, ensure},
    },
    object::{comm::Comm, datatype::Staged},
};

/// A displacement is an `int`, or an `MPI_Aint` in the `_c` form: as wide as a count in both.
type Places<Count> = Array<Count>;

/// Exports the blocking, non-blocking and persistent forms of each collective. Its body gives a `Call`, and `$comm` is
/// the `&Comm` there. An `inter` body takes its place on an intercommunicator.
macro_rules! collectives {
    (@with_call $comm:ident = $handle:ident, {$($body:tt)*} $({$($inter:tt)*})?, $call:ident => $use:expr) => {{
        let $comm = $handle.get()?;
        $(if $comm.is_inter() {
            let $call = { $($inter)* }?;
            return $use;
        })?
        let $call: Result<_> = { $($body)* };
        let $call = $call?;
        $use
    }};
    ($(
        $(#[$form:ident])?
        fn $name:ident | $immediate:ident | $persistent:ident ($($argument:ident: $type:ty),*; $comm:ident)
        $body:tt $(inter $inter:tt)?
    )*) => {
        $crate::ffi::export::export!($(
            #[on(handle)]
            $(#[$form])?
            fn $name($($argument: $type,)* handle: $crate::ffi::handle::Handle<Comm>) {
                collectives!(@with_call $comm = handle, $body $($inter)?, call => call.run(&$comm.team))
            }

            #[on(handle)]
            $(#[$form])?
            fn $immediate(
                $($argument: $type,)*
                handle: $crate::ffi::handle::Handle<Comm>,
                request: $crate::ffi::argument::Out<$crate::ffi::handle::Handle<$crate::object::request::Request>>
            ) {
                collectives!(@with_call $comm = handle, $body $($inter)?, call =>
                    $crate::object::collective::start(std::sync::Arc::new(call), handle, request))
            }

            #[on(handle)]
            $(#[$form])?
            fn $persistent(
                $($argument: $type,)*
                handle: $crate::ffi::handle::Handle<Comm>,
                info: $crate::ffi::handle::Handle<$crate::object::info::Info>,
                request: $crate::ffi::argument::Out<$crate::ffi::handle::Handle<$crate::object::request::Request>>
            ) {
                collectives!(@with_call $comm = handle, $body $($inter)?, call =>
                    $crate::object::collective::make_persistent(std::sync::Arc::new(call), handle, info, request))
            }
        )*);
    };
}
use collectives;

/// Tells a call if any of its buffers has stayed in GPU memory.
#[inline(always)]
fn for_buffers<'a, const N: usize>(call: Collective<'a>, buffers: [&Staged; N]) -> Collective<'a> {
    if buffers.iter().any(|buffer| buffer.on_gpu().is_some()) { call.on_gpu() } else { call }
}

#[inline]
fn is_in_place(buffer: *mut u8) -> bool {
    buffer.addr() == MPI_IN_PLACE
}

/// The root's number, and whether it is the caller.
#[inline]
fn root_of(comm: &Comm, root: i32) -> Result<(usize, bool)> {
    let size = comm.intra()?.size();
    ensure!(
        (root as usize) < size,
        MPI_ERR_ROOT,
        "the root is {root}: the communicator has {}",
        AllRanks(size)
    );
    Ok((root as usize, root as usize == comm.rank()))
}
