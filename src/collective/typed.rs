//! Collectives in safe code, where every rank has as many elements.

use bytemuck::Pod;
use farside_atomics::{Bits, ElementType};
use farside_windows::wording::Count;

use super::blocks::Blocks;
use super::call::Collective;
use super::fail_together;
use super::reduction::Reduction;
use crate::error::bail;
use crate::team::Identity;
use crate::team::buffers::zeroed_vec;
use crate::{Element, Op, Result, Team};

/// Collectives. None returns before every rank has called it.
///
/// If the ranks differ in the call, root, operation, element type or length, or one has a bad argument, the call
/// fails on all of them and changes nothing, and the team can be used again.
///
/// A floating-point reduction gives the same bits on every rank, in every run and on every transport.
///
/// ```
/// # farside::testing::run(3, |world| {
/// use farside::Op;
///
/// let total = world.allreduce_value(world.rank() + 1, Op::Sum)?;
/// assert_eq!(total, 6);
/// assert_eq!(world.allgather(&[world.rank() as u8])?, [0, 1, 2]);
/// # Ok(()) });
/// ```
impl Team {
    /// Copies the root's `data` over every other rank's.
    #[track_caller]
    pub fn broadcast<T: Pod>(&self, root: usize, data: &mut [T]) -> Result<()> {
        let call = Collective::broadcast(root, data.as_mut_ptr().cast(), size_of_val(data));
        // SAFETY: the slice is borrowed for the call, and any bytes are a `T`.
        unsafe { call.with_type::<T>().run(self) }
    }

    /// Combines all ranks' `data`, element by element, into the root's. The others' stay as they are.
    #[track_caller]
    pub fn reduce<T: Element>(&self, root: usize, data: &mut [T], op: Op) -> Result<()> {
        self.reduce_in_place(data, op, |from, into, count, reduction| {
            Collective::reduce(root, from, into, count, reduction)
        })
    }

    /// Combines all ranks' `data`, element by element, into every rank's.
    #[track_caller]
    pub fn allreduce<T: Element>(&self, data: &mut [T], op: Op) -> Result<()> {
        self.reduce_in_place(data, op, Collective::allreduce)
    }

    /// [`allreduce`](Self::allreduce) as a part of the program's `call`, which its errors name.
    #[track_caller]
    pub(crate) fn allreduce_in<T: Element>(&self, call: &'static str, data: &mut [T], op: Op) -> Result<()> {
        self.reduce_in_place(data, op, |from, into, count, how| {
            Collective::allreduce(from, into, count, how).named(call)
        })
    }

    /// [`allreduce`](Self::allreduce) of one element.
    #[track_caller]
    pub fn allreduce_value<T: Element>(&self, mut value: T, op: Op) -> Result<T> {
        self.allreduce_in("allreduce_value", std::slice::from_mut(&mut value), op)?;
        Ok(value)
    }

    /// Combines the `data` of all lower ranks into each rank's own.
    #[track_caller]
    pub fn scan<T: Element>(&self, data: &mut [T], op: Op) -> Result<()> {
        self.reduce_in_place(data, op, Collective::scan)
    }

    /// Replaces each rank's `data` with the combination of all lower ranks'. Rank 0 is given the value that
    /// changes nothing under `op`, such as 0 for a sum.
    #[track_caller]
    pub fn exclusive_scan<T: Element>(&self, data: &mut [T], op: Op) -> Result<()> {
        self.reduce_in_place(data, op, Collective::exclusive_scan)?;
        if self.rank() == 0 {
            data.fill(neutral(op));
        }
        Ok(())
    }

    /// Gives the root all ranks' `data`, joined in rank order, and the others `None`.
    #[track_caller]
    pub fn gather<T: Pod>(&self, root: usize, data: &[T]) -> Result<Option<Vec<T>>> {
        let (len, blocks) = (size_of_val(data), if self.rank() == root { self.size() } else { 0 });
        let mut all: Vec<T> = fail_together(
            self,
            const { Identity::new("gather") },
            zeroed_vec(data.len().saturating_mul(blocks)),
        )?;
        let call =
            Collective::gather(root, data.as_ptr().cast(), len, all.as_mut_ptr().cast(), Blocks::Even(len));
        // SAFETY: both are borrowed for the call, and any bytes are a `T`.
        unsafe { call.with_type::<T>().run(self) }?;
        Ok((self.rank() == root).then_some(all))
    }

    /// Cuts the root's `data` into an equal part for each rank, and fills each rank's `into` with its part.
    /// The other ranks' `data` is not looked at.
    #[track_caller]
    pub fn scatter<T: Pod>(&self, root: usize, data: &[T], into: &mut [T]) -> Result<()> {
        let data = if self.rank() == root { data } else { &[] };
        let blocks =
            Blocks::Even(fail_together(self, const { Identity::new("scatter") }, self.part_len(data))?);
        let call = Collective::scatter(
            root,
            data.as_ptr().cast(),
            blocks,
            into.as_mut_ptr().cast(),
            size_of_val(into),
        );
        // SAFETY: as in `gather`.
        unsafe { call.with_type::<T>().run(self) }
    }

    /// Gives every rank all ranks' `data`, joined in rank order.
    #[track_caller]
    pub fn allgather<T: Pod>(&self, data: &[T]) -> Result<Vec<T>> {
        let (identity, len) = (const { Identity::new("allgather") }, size_of_val(data));
        let mut all: Vec<T> =
            fail_together(self, identity, zeroed_vec(data.len().saturating_mul(self.size())))?;
        let call =
            Collective::allgather(data.as_ptr().cast(), len, all.as_mut_ptr().cast(), Blocks::Even(len));
        // SAFETY: as in `gather`.
        unsafe { call.with_type::<T>().run(self) }?;
        Ok(all)
    }

    /// Cuts `data` into an equal part for each rank, and gives each rank the parts meant for it, in rank order.
    #[track_caller]
    pub fn alltoall<T: Pod>(&self, data: &[T]) -> Result<Vec<T>> {
        self.alltoall_in("alltoall", data)
    }

    #[track_caller]
    pub(crate) fn alltoall_in<T: Pod>(&self, name: &'static str, data: &[T]) -> Result<Vec<T>> {
        let identity = const { Identity::new("alltoall") }.named(name);
        let blocks = Blocks::Even(fail_together(self, identity, self.part_len(data))?);
        let mut all: Vec<T> = fail_together(self, identity, zeroed_vec(data.len()))?;
        let call = Collective::alltoall(data.as_ptr().cast(), blocks, all.as_mut_ptr().cast(), blocks);
        // SAFETY: as in `gather`.
        unsafe { call.named(name).with_type::<T>().run(self) }?;
        Ok(all)
    }

    #[inline]
    #[track_caller]
    fn reduce_in_place<T: Element>(
        &self,
        data: &mut [T],
        op: Op,
        call: impl FnOnce(*const u8, *mut u8, usize, Reduction<'static>) -> Collective<'static>,
    ) -> Result<()> {
        // SAFETY: the slice is borrowed for the call, and any bytes are a `T`.
        unsafe { in_place(data, op, call).run(self) }
    }

    /// The bytes in each rank's part of `data`.
    pub(super) fn part_len<T>(&self, data: &[T]) -> Result<usize> {
        let (len, ranks) = (data.len(), self.size());
        if !len.is_multiple_of(ranks) {
            let len = Count(len, "element");
            bail!(
                InvalidArgument,
                "{len} {} not divide among {ranks} ranks. Use the uneven form",
                len.does()
            );
        }
        Ok(size_of_val(data) / ranks)
    }
}

/// A reduction whose result replaces `data`.
#[inline]
pub(super) fn in_place<T: Element>(
    data: &mut [T],
    op: Op,
    call: impl FnOnce(*const u8, *mut u8, usize, Reduction<'static>) -> Collective<'static>,
) -> Collective<'static> {
    let (count, start) = (data.len(), data.as_mut_ptr().cast::<u8>());
    call(start, start, count, Reduction::predefined(T::TYPE, op)).with((T::TYPE as u64) << 8 | op as u64)
}

/// The value that changes nothing under `op`.
pub(crate) fn neutral<T: Element>(op: Op) -> T {
    use ElementType::*;
    let sign = 1 << (8 * size_of::<T>() - 1);
    let [one, least, greatest] = match T::TYPE {
        F32 => [1.0, f32::NEG_INFINITY, f32::INFINITY].map(f32::to_word),
        F64 => [1.0, f64::NEG_INFINITY, f64::INFINITY].map(f64::to_word),
        I8 | I16 | I32 | I64 => [1, sign, sign - 1],
        _ => [1, 0, u64::MAX],
    };
    T::from_word(match op {
        Op::Product | Op::LogicalAnd => one,
        Op::Min => greatest,
        Op::Max => least,
        Op::And => u64::MAX,
        _ => 0,
    })
}
