//! Puts, gets and accumulates with a layout at each end.

use farside_atomics::{ElementType, Op};
use farside_windows::wording::Count;
use farside_windows::{Layout, Row, Walk, zip_rows};

use super::{AtomicShape, Place};
use crate::Result;
use crate::error::bail;
use crate::memory::Span;
use crate::rma::op::{Action, Direction};
use crate::rma::proto::{am, rdma, shm};
use crate::rma::select::{Access, CONTIGUOUS, Kind, Path};
use crate::rma::window::Target;
use crate::rma::{AtomicDomain, Buffer, RmaOp, RmaWindow};

impl RmaWindow {
    /// Combines a short run through the mapping, and returns false if anything at all is in the way.
    #[inline]
    pub fn accumulate_mapped(
        &self,
        rank: usize,
        offset: usize,
        operation: (ElementType, Op),
        operand: Span<'_>,
    ) -> bool {
        // SAFETY: the span is readable, and there is no result.
        unsafe {
            self.combine_mapped(
                (rank, offset, operand.len()),
                operation,
                (operand.as_ptr(), std::ptr::null_mut()),
            )
        }
    }

    /// Like [`accumulate_mapped`](Self::accumulate_mapped), for `len` bytes, with an operand and a result that are each
    /// null if unused.
    ///
    /// # Safety
    /// The buffers that are used must be valid for `len` bytes.
    #[inline(always)]
    pub unsafe fn combine_mapped(
        &self,
        run @ (rank, offset, len): (usize, usize, usize),
        operation: (ElementType, Op),
        buffers: (*const u8, *mut u8),
    ) -> bool {
        let Some(address) = self.mappings.cached(rank, offset, len) else { return false };
        // SAFETY: the range is in the window, and the caller vouches for the buffers.
        unsafe { shm::try_accumulate(self, run, address, operation, buffers) }
    }

    /// Like [`submit`](Self::submit), but asks the driver whether the buffers are on a GPU.
    ///
    /// # Safety
    /// As for `submit`.
    #[inline]
    #[track_caller]
    pub unsafe fn submit_any_memory(&self, op: RmaOp<'_>) -> Result<()> {
        #[cfg(feature = "cuda")]
        if [op.operand, op.result].iter().flatten().any(|buffer| crate::rma::gpu::is_on_gpu(buffer.lowest()))
        {
            // SAFETY: the caller's contract is the same.
            return unsafe { self.submit_gpu_buffers(op) };
        }
        // SAFETY: the caller's contract is the same.
        unsafe { self.submit(op) }
    }

    /// Starts an operation whose buffers are in host memory.
    ///
    /// # Safety
    /// The buffers must stay valid until the operation is complete locally.
    #[track_caller]
    pub unsafe fn submit(&self, op: RmaOp<'_>) -> Result<()> {
        let (target, access) = (self.target(op.rank)?, access_of(op));
        let place = check(target, op)?;
        // SAFETY: the operation has been checked, and the caller vouches for its buffers.
        unsafe {
            if let Some(watch) = &self.watch {
                crate::rma::watched::watch_layout(watch, target.peer, op);
            }
            if let Some((direction, origin)) = op.as_copy()
                && access.is_contiguous_copy()
            {
                let offset = op.offset.wrapping_add_signed(op.target.span().start);
                return self.copy_run(direction, (op.rank, offset), origin.lowest(), access.len);
            }
            match (target.choose(&access, place)?, op.as_copy(), op.action) {
                (Path::Shm(base), Some((direction, origin)), _) => {
                    shm::copy_layout(direction, base, op.target, origin)
                }
                (Path::Shm(base), ..) => shm::accumulate(target, op, base)?,
                #[cfg(feature = "cuda")]
                (Path::CudaIpc(base), ..) => crate::rma::proto::cuda_ipc::apply(target, op, base)?,
                (Path::Rdma, Some((direction, origin)), _) => {
                    rdma::copy_layout(target, direction, op, origin)?
                }
                (Path::Split, Some((direction, origin)), _) => {
                    self.copy_each_run(target, direction, op, origin)?
                }
                (Path::Split, _, Action::Combine(ty, combine)) => self.update_each(op, ty, combine)?,
                _ => am::send_rows(target, op)?,
            }
        }
        Ok(())
    }

    /// The runs are collected first, because a wait inside a closure would not know the caller's line.
    #[track_caller]
    unsafe fn copy_each_run(
        &self,
        target: Target<'_>,
        direction: Direction,
        op: RmaOp<'_>,
        origin: Buffer<'_>,
    ) -> Result<()> {
        let mut rows = Vec::new();
        zip_rows(op.target, origin.layout, |there, here| rows.push((there, here)));
        if !matches!(rows[..], [] | [(Row { count: 1, .. }, _)]) {
            am::check_rows_at_target(target, op)?;
        }
        for (there, here) in rows {
            for index in 0..there.count as isize {
                let offset = op.offset.wrapping_add_signed(there.offset + index * there.stride);
                let local = origin.base.wrapping_offset(here.offset + index * here.stride);
                // SAFETY: the caller vouches for the buffer.
                unsafe { self.copy_run(direction, (op.rank, offset), local, here.run) }?;
            }
        }
        Ok(())
    }
}

#[inline]
pub(super) fn access_of(op: RmaOp<'_>) -> Access {
    let runs = |layout: &Layout| if layout.as_contiguous().is_some() { CONTIGUOUS } else { layout.granule() };
    Access {
        kind: match op.action {
            Action::Put => Kind::Put,
            Action::Get => Kind::Get,
            Action::Combine(..) => Kind::Accumulate { fetches: op.result.is_some() },
        },
        len: op.target.len(),
        origin_runs: op.operand.or(op.result).map_or(CONTIGUOUS, |buffer| runs(buffer.layout)),
        target_runs: runs(op.target),
        gpu_buffer: None,
    }
}

/// Checks all that can be wrong with an operation.
#[inline]
#[track_caller]
pub(super) fn check(target: Target<'_>, op: RmaOp<'_>) -> Result<Place> {
    let RmaOp { rank, offset, target: layout, action, operand, result } = op;
    let mut atomics = None;
    if let Action::Combine(ty, combine) = action {
        check_accumulate(target.window.domain, op, ty, combine)?;
        atomics = Some(AtomicShape { ty, op: Some(combine), alignment: layout.alignment() });
    }
    if let Some(other) =
        [operand, result].into_iter().flatten().find(|buffer| buffer.layout.len() != layout.len())
    {
        bail!(
            InvalidArgument,
            "the origin has {} and the target {}; they must be equal",
            Count(other.layout.len(), "byte"),
            layout.len()
        );
    }
    let span = layout.span();
    let start = offset.checked_add_signed(span.start);
    let Some(start) = start.filter(|&start| isize::try_from(start).is_ok() || span.is_empty()) else {
        bail!(
            OutOfBounds,
            "a layout that starts {} bytes from offset {offset} is outside rank {rank}'s window",
            span.start
        );
    };
    let lowest = target.resolve(start, span.len().saturating_sub(action.trailing_padding()))?;
    Ok(Place {
        offset,
        mapping: lowest.map(|lowest| lowest.wrapping_offset(span.start.wrapping_neg())),
        atomics,
    })
}

#[inline]
fn check_accumulate(domain: AtomicDomain, op: RmaOp<'_>, ty: ElementType, combine: Op) -> Result<()> {
    let size = ty.size();
    if !ty.supports(combine) || (domain == AtomicDomain::LockFree && !ty.is_word()) {
        bail!(InvalidArgument, "the operation `{combine}` is not defined for {ty} on this window");
    }
    if op.action.has_operand() && op.operand.is_none() {
        bail!(InvalidArgument, "the operation `{combine}` needs an operand");
    }
    if !op.target.granule().is_multiple_of(size) {
        bail!(InvalidArgument, "the target's runs must hold whole elements of {ty}, which has {size} bytes");
    }
    let is_aligned = || op.target.is_empty() || (op.offset | op.target.alignment()) & (size - 1) == 0;
    match domain {
        AtomicDomain::LockFree if !is_aligned() => {
            bail!(Misaligned, "on this window every {ty} needs an offset that is a multiple of {size}")
        }
        AtomicDomain::Nic if rdma::is_adapters_type(ty) => {
            let is_whole = |buffer: &Buffer<'_>| buffer.layout.granule().is_multiple_of(size);
            if ![op.operand, op.result].iter().flatten().all(is_whole) {
                bail!(Misaligned, "on this window the origin's runs must hold whole elements of {ty}");
            }
            Ok(())
        }
        _ => Ok(()),
    }
}
