//! Collectives in safe code, where ranks have different numbers of elements. The lengths go first.

use bytemuck::Pod;

use super::allgather::allgather;
use super::alltoall::exchange;
use super::blocks::one_for_each_rank;
use super::{fail_together, refuse, with_root};
use crate::team::buffers::{Bytes, zeroed_vec};
use crate::team::{CollectiveCall, Identity};
use crate::{Result, Team};

/// Collectives in which each rank's part may have any length, which its receivers need not know.
impl Team {
    /// Gives the root each rank's `data`, and the others `None`.
    #[track_caller]
    pub fn gather_uneven<T: Pod>(&self, root: usize, data: &[T]) -> Result<Option<Vec<Vec<T>>>> {
        let identity = with_root(self, const { Identity::new("gather_uneven") }, root)?;
        let parts = self.exchange_parts(identity, &|rank| if rank == root { data } else { &[] })?;
        Ok((self.rank() == root).then_some(parts))
    }

    /// Gives each rank its one of the root's `parts`. The other ranks' `parts` are not looked at.
    #[track_caller]
    pub fn scatter_uneven<T: Pod>(&self, root: usize, parts: &[impl AsRef<[T]>]) -> Result<Vec<T>> {
        let identity = with_root(self, const { Identity::new("scatter_uneven") }, root)?;
        let is_root = self.rank() == root;
        if is_root {
            fail_together(self, identity, one_for_each_rank(parts.len(), "parts", self.size()))?;
        }
        let part = |rank: usize| if is_root { parts[rank].as_ref() } else { &[] };
        Ok(self.exchange_parts(identity, &part)?.swap_remove(root))
    }

    /// Gives every rank each rank's `data`.
    #[track_caller]
    pub fn allgather_uneven<T: Pod>(&self, data: &[T]) -> Result<Vec<Vec<T>>> {
        self.allgather_uneven_in("allgather_uneven", data)
    }

    #[track_caller]
    pub(crate) fn allgather_uneven_in<T: Pod>(&self, call: &'static str, data: &[T]) -> Result<Vec<Vec<T>>> {
        let identity = const { Identity::new("allgather_uneven") }.named(call).with_type::<T>();
        self.context().enter(identity)?.run(async |call| allgather_parts(call, data).await)
    }

    /// Sends each rank its one of `parts`, and gives the part that each rank sent here.
    #[track_caller]
    pub fn alltoall_uneven<T: Pod>(&self, parts: &[impl AsRef<[T]>]) -> Result<Vec<Vec<T>>> {
        let identity = const { Identity::new("alltoall_uneven") };
        fail_together(self, identity, one_for_each_rank(parts.len(), "parts", self.size()))?;
        self.exchange_parts(identity, &|rank| parts[rank].as_ref())
    }

    #[track_caller]
    pub(crate) fn exchange_parts<'a, T: Pod>(
        &self,
        identity: Identity,
        part: &dyn Fn(usize) -> &'a [T],
    ) -> Result<Vec<Vec<T>>> {
        // `as_ref` is the application's code and may give another slice each time, so it is called once for each rank.
        let sent = Vec::from_iter((0..self.size()).map(part));
        self.context().enter(identity.with_type::<T>())?.run(async |call| exchange_parts(call, &sent).await)
    }
}

/// A part for each rank.
pub(super) type Parts<T> = Vec<Vec<T>>;

pub(super) async fn allgather_parts<T: Pod>(call: &mut CollectiveCall<'_>, data: &[T]) -> Result<Parts<T>> {
    let (identity, own_len, mut lens) = (call.identity, [data.len()], vec![0usize; call.size()]);
    // SAFETY: all three are left alone while a step uses them.
    let (len, into, own) =
        unsafe { (Bytes::source(&own_len), Bytes::destination(&mut lens), Bytes::source(data)) };
    allgather(call, len, &|rank| into.block(rank, len.len())).await?;
    let (parts, blocks) = make_room(call, identity, &lens).await?;
    allgather(call, own, &|rank| blocks[rank]).await?;
    Ok(parts)
}

pub(super) async fn exchange_parts<T: Pod>(call: &mut CollectiveCall<'_>, sent: &[&[T]]) -> Result<Parts<T>> {
    let sent_lens = Vec::from_iter(sent.iter().map(|part| part.len()));
    let (identity, mut lens) = (call.identity, vec![0usize; call.size()]);
    // SAFETY: both are left alone until the exchange has ended.
    let (from, into) = unsafe { (Bytes::source(&sent_lens), Bytes::destination(&mut lens)) };
    let word = |words: Bytes| move |rank| words.block(rank, size_of::<usize>());
    exchange(call, &word(from), &word(into), false).await?;
    let (parts, blocks) = make_room(call, identity, &lens).await?;
    // SAFETY: the parts are borrowed for the call.
    let to = |rank: usize| unsafe { Bytes::source(sent[rank]) };
    exchange(call, &to, &|rank| blocks[rank], false).await?;
    Ok(parts)
}

/// Begins the call that moves the parts, and gives them with their bytes. They must be left alone until it has ended.
async fn make_room<T: Pod>(
    call: &mut CollectiveCall<'_>,
    identity: Identity,
    lens: &[usize],
) -> Result<(Parts<T>, Vec<Bytes>)> {
    call.begin_next(identity.with(1));
    let mut parts = match lens.iter().map(|&len| zeroed_vec(len)).collect::<Result<Parts<T>>>() {
        Ok(parts) => parts,
        Err(error) => return Err(refuse(call, error).await),
    };
    // SAFETY: the elements stay where they are when `parts` moves, and any bytes are a `T`.
    let blocks = Vec::from_iter(parts.iter_mut().map(|part| unsafe { Bytes::destination(part) }));
    Ok((parts, blocks))
}
