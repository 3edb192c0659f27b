//! Collectives in safe code that own their buffers, and are started and not waited for.

use std::sync::Arc;

use bytemuck::Pod;
use parking_lot::Mutex;

use super::blocks::{Blocks, one_for_each_rank};
use super::call::Collective;
use super::reduction::Reduction;
use super::typed::in_place;
use super::uneven::{Parts, allgather_parts, exchange_parts};
use super::{neutral, refuse};
use crate::endpoint::Worker;
use crate::request::{Operation, already_taken};
use crate::team::buffers::zeroed_vec;
use crate::team::started::CollectiveRequest;
use crate::team::{CollectiveCall, Identity};
use crate::{Element, Op, Result, Started, Team};

/// Each of these starts the collective of the same name, and returns a [request](Started) for its result. It waits for no
/// other rank. Where that call changes a slice, this takes a vector, and the request gives it back.
///
/// A team's collectives take place in the order of their starts, and one that is not started waits for those that are.
/// A rank may start a call that another makes without starting it, except for a barrier.
///
/// ```
/// # farside::testing::run(3, |world| {
/// let total = world.start_allreduce_value(world.rank() + 1, farside::Op::Sum)?;
/// let ranks = world.start_allgather(vec![world.rank()])?;
/// // Work that needs neither result goes here.
/// assert_eq!((total.wait()?, ranks.wait()?), (6, vec![0, 1, 2]));
/// # Ok(()) });
/// ```
impl Team {
    /// Starts a [`barrier`](Self::barrier). Every rank must start it.
    pub fn start_barrier(&self) -> Result<Started<'static, ()>> {
        // SAFETY: it has no buffers.
        Ok(unsafe { self.start_with(Collective::barrier().named("start_barrier"), ()) })
    }

    /// Starts a [`broadcast`](Self::broadcast).
    pub fn start_broadcast<T: Pod + Send>(
        &self,
        root: usize,
        mut data: Vec<T>,
    ) -> Result<Started<'static, Vec<T>>> {
        let call = Collective::broadcast(root, data.as_mut_ptr().cast(), size_of_val(&data[..]));
        // SAFETY: the vector is the call's buffer, and any bytes are a `T`.
        Ok(unsafe { self.start_with(call.named("start_broadcast").with_type::<T>(), data) })
    }

    /// Starts a [`reduce`](Self::reduce).
    pub fn start_reduce<T: Element + Send>(
        &self,
        root: usize,
        data: Vec<T>,
        op: Op,
    ) -> Result<Started<'static, Vec<T>>> {
        Ok(self.start_in_place("start_reduce", data, op, |from, into, count, reduction| {
            Collective::reduce(root, from, into, count, reduction)
        }))
    }

    /// Starts an [`allreduce`](Self::allreduce).
    pub fn start_allreduce<T: Element + Send>(
        &self,
        data: Vec<T>,
        op: Op,
    ) -> Result<Started<'static, Vec<T>>> {
        Ok(self.start_in_place("start_allreduce", data, op, Collective::allreduce))
    }

    /// Starts an [`allreduce_value`](Self::allreduce_value).
    pub fn start_allreduce_value<T: Element + Send>(&self, value: T, op: Op) -> Result<Started<'static, T>> {
        Ok(self
            .start_in_place("start_allreduce_value", vec![value], op, Collective::allreduce)
            .map(|values| values[0]))
    }

    /// Starts a [`scan`](Self::scan).
    pub fn start_scan<T: Element + Send>(&self, data: Vec<T>, op: Op) -> Result<Started<'static, Vec<T>>> {
        Ok(self.start_in_place("start_scan", data, op, Collective::scan))
    }

    /// Starts an [`exclusive_scan`](Self::exclusive_scan).
    pub fn start_exclusive_scan<T: Element + Send>(
        &self,
        data: Vec<T>,
        op: Op,
    ) -> Result<Started<'static, Vec<T>>> {
        let started = self.start_in_place("start_exclusive_scan", data, op, Collective::exclusive_scan);
        Ok(if self.rank() == 0 { started.map(move |data| vec![neutral(op); data.len()]) } else { started })
    }

    /// Starts a [`gather`](Self::gather).
    pub fn start_gather<T: Pod + Send>(
        &self,
        root: usize,
        data: Vec<T>,
    ) -> Result<Started<'static, Option<Vec<T>>>> {
        let (len, is_root) = (size_of_val(&data[..]), self.rank() == root);
        let all = zeroed_vec(data.len().saturating_mul(if is_root { self.size() } else { 0 }));
        let mut all: Vec<T> =
            self.refuse_together(const { Identity::new("gather").named("start_gather") }, all)?;
        let call =
            Collective::gather(root, data.as_ptr().cast(), len, all.as_mut_ptr().cast(), Blocks::Even(len));
        // SAFETY: the vectors are the call's buffers.
        Ok(unsafe { self.start_between(call.named("start_gather"), data, all) }
            .map(move |all| is_root.then_some(all)))
    }

    /// Starts a [`scatter`](Self::scatter).
    pub fn start_scatter<T: Pod + Send>(
        &self,
        root: usize,
        data: Vec<T>,
        mut into: Vec<T>,
    ) -> Result<Started<'static, Vec<T>>> {
        let len = self.part_len(if self.rank() == root { &data[..] } else { &[] });
        let blocks = Blocks::Even(
            self.refuse_together(const { Identity::new("scatter").named("start_scatter") }, len)?,
        );
        let call = Collective::scatter(
            root,
            data.as_ptr().cast(),
            blocks,
            into.as_mut_ptr().cast(),
            size_of_val(&into[..]),
        );
        // SAFETY: the vectors are the call's buffers.
        Ok(unsafe { self.start_between(call.named("start_scatter"), data, into) })
    }

    /// Starts an [`allgather`](Self::allgather).
    pub fn start_allgather<T: Pod + Send>(&self, data: Vec<T>) -> Result<Started<'static, Vec<T>>> {
        let (len, all) = (size_of_val(&data[..]), zeroed_vec(data.len().saturating_mul(self.size())));
        let mut all: Vec<T> =
            self.refuse_together(const { Identity::new("allgather").named("start_allgather") }, all)?;
        let call =
            Collective::allgather(data.as_ptr().cast(), len, all.as_mut_ptr().cast(), Blocks::Even(len));
        // SAFETY: the vectors are the call's buffers.
        Ok(unsafe { self.start_between(call.named("start_allgather"), data, all) })
    }

    /// Starts an [`alltoall`](Self::alltoall).
    pub fn start_alltoall<T: Pod + Send>(&self, data: Vec<T>) -> Result<Started<'static, Vec<T>>> {
        let identity = const { Identity::new("alltoall").named("start_alltoall") };
        let blocks = Blocks::Even(self.refuse_together(identity, self.part_len(&data))?);
        let mut all: Vec<T> = self.refuse_together(identity, zeroed_vec(data.len()))?;
        let call = Collective::alltoall(data.as_ptr().cast(), blocks, all.as_mut_ptr().cast(), blocks);
        // SAFETY: the vectors are the call's buffers.
        Ok(unsafe { self.start_between(call.named("start_alltoall"), data, all) })
    }

    /// Starts a [`gather_uneven`](Self::gather_uneven).
    pub fn start_gather_uneven<T: Pod + Send>(
        &self,
        root: usize,
        data: Vec<T>,
    ) -> Result<Started<'static, Option<Vec<Vec<T>>>>> {
        let identity = const { Identity::new("gather_uneven").named("start_gather_uneven") };
        self.refuse_together(identity, self.world_rank(root))?;
        let (mut parts, is_root) = (vec![Vec::new(); self.size()], self.rank() == root);
        parts[root] = data;
        Ok(self.start_exchange(identity.with(root as u64), parts).map(move |parts| is_root.then_some(parts)))
    }

    /// Starts a [`scatter_uneven`](Self::scatter_uneven).
    pub fn start_scatter_uneven<T: Pod + Send>(
        &self,
        root: usize,
        parts: Vec<Vec<T>>,
    ) -> Result<Started<'static, Vec<T>>> {
        let identity = const { Identity::new("scatter_uneven").named("start_scatter_uneven") };
        let parts = if self.rank() == root { parts } else { vec![Vec::new(); self.size()] };
        self.refuse_together(
            identity,
            self.world_rank(root).and(one_for_each_rank(parts.len(), "parts", self.size())),
        )?;
        Ok(self
            .start_exchange(identity.with(root as u64), parts)
            .map(move |mut parts| parts.swap_remove(root)))
    }

    /// Starts an [`allgather_uneven`](Self::allgather_uneven).
    pub fn start_allgather_uneven<T: Pod + Send>(
        &self,
        data: Vec<T>,
    ) -> Result<Started<'static, Vec<Vec<T>>>> {
        let identity =
            const { Identity::new("allgather_uneven").named("start_allgather_uneven") }.with_type::<T>();
        // SAFETY: the schedule owns its data.
        Ok(unsafe { self.start_parts(identity, async move |call| allgather_parts(call, &data).await) })
    }

    /// Starts an [`alltoall_uneven`](Self::alltoall_uneven).
    pub fn start_alltoall_uneven<T: Pod + Send>(
        &self,
        parts: Vec<Vec<T>>,
    ) -> Result<Started<'static, Vec<Vec<T>>>> {
        let identity = const { Identity::new("alltoall_uneven").named("start_alltoall_uneven") };
        self.refuse_together(identity, one_for_each_rank(parts.len(), "parts", self.size()))?;
        Ok(self.start_exchange(identity, parts))
    }

    fn start_exchange<T: Pod + Send>(
        &self,
        identity: Identity,
        parts: Parts<T>,
    ) -> Started<'static, Parts<T>> {
        let schedule = async move |call: &mut CollectiveCall<'_>| {
            exchange_parts(call, &Vec::from_iter(parts.iter().map(Vec::as_slice))).await
        };
        // SAFETY: the schedule owns its data.
        unsafe { self.start_parts(identity.with_type::<T>(), schedule) }
    }

    /// # Safety
    /// The schedule must be fit to be advanced on any thread.
    unsafe fn start_parts<T: Pod + Send>(
        &self,
        identity: Identity,
        schedule: impl AsyncFnOnce(&mut CollectiveCall<'_>) -> Result<Parts<T>> + 'static,
    ) -> Started<'static, Parts<T>> {
        let result = Arc::new(Mutex::new(Vec::new()));
        let shared = result.clone();
        let schedule = async move |call: &mut CollectiveCall<'_>| {
            schedule(call).await.map(|parts| *shared.lock() = parts)
        };
        // SAFETY: the schedule borrows nothing, and the caller vouches for the rest.
        let request = unsafe { CollectiveRequest::start(self, identity, false, schedule) };
        self.own(request, result).map(|result| std::mem::take(&mut *result.lock()))
    }

    fn start_in_place<T: Element + Send>(
        &self,
        name: &'static str,
        mut data: Vec<T>,
        op: Op,
        call: impl FnOnce(*const u8, *mut u8, usize, Reduction<'static>) -> Collective<'static>,
    ) -> Started<'static, Vec<T>> {
        let call = in_place(&mut data, op, call).named(name);
        // SAFETY: the vector is the call's buffer, and any bytes are a `T`.
        unsafe { self.start_with(call, data) }
    }

    /// # Safety
    /// The call must read only `from`'s elements, and write only `into`'s.
    unsafe fn start_between<T: Pod + Send>(
        &self,
        call: Collective<'static>,
        from: Vec<T>,
        into: Vec<T>,
    ) -> Started<'static, Vec<T>> {
        // SAFETY: the caller vouches for the buffers, and any bytes are a `T`.
        unsafe { self.start_with(call.with_type::<T>(), (from, into)) }.map(|(_, into)| into)
    }

    /// # Safety
    /// `buffers` must own all the memory that the call uses, on the heap.
    pub(super) unsafe fn start_with<B: Send + 'static>(
        &self,
        call: Collective<'static>,
        buffers: B,
    ) -> Started<'static, B> {
        // SAFETY: the buffers are kept, untouched, until the call has ended.
        self.own(unsafe { call.start(self) }, buffers)
    }

    fn own<B: Send + 'static>(&self, request: CollectiveRequest, buffers: B) -> Started<'static, B> {
        Started::new(Owning {
            worker: self.context().runtime.worker.clone(),
            running: Some((request, buffers)),
        })
    }

    /// Like [`fail_together`](super::fail_together), but it does not wait for the other ranks.
    fn refuse_together<T>(&self, identity: Identity, checked: Result<T>) -> Result<T> {
        checked.map_err(|error| {
            let cause = error.clone();
            // SAFETY: the schedule borrows nothing.
            let request = unsafe {
                CollectiveRequest::start(self, identity, false, async move |call| {
                    Err(refuse(call, cause).await)
                })
            };
            request.detach(Box::new(()));
            error.within(format_args!("`{}`", identity.name))
        })
    }
}

struct Owning<B: Send + 'static> {
    worker: Arc<Worker>,
    /// `None` once the buffers have been given back.
    running: Option<(CollectiveRequest, B)>,
}

impl<B: Send> Operation<B> for Owning<B> {
    fn worker(&self) -> &Arc<Worker> {
        &self.worker
    }

    fn test(&mut self) -> Option<Result<B>> {
        matches!(self.running.as_ref()?.0.test(), Ok(true) | Err(_)).then(|| self.wait())
    }

    fn wait(&mut self) -> Result<B> {
        let running = self.running.take().ok_or_else(already_taken)?;
        running.0.wait()?;
        Ok(running.1)
    }
}

impl<B: Send> Drop for Owning<B> {
    fn drop(&mut self) {
        if let Some((request, buffers)) = self.running.take() {
            request.detach(Box::new(buffers));
        }
    }
}
