//! The calls that start, wait for, test, cancel and free requests.

mod detached;
mod generalised;
mod search;
mod status;

use std::sync::atomic::Ordering::Relaxed;

use farside::raw;

use self::search::{Active, Completed, Requests, active, all_active, test_all};
use crate::{
    ffi::{
        argument::{Array, Integer, Out},
        constants::*,
        error::{MpiError, Result, ensure, mpi_error},
        export::export,
        handle::Handle,
        status::Status,
    },
    object::{
        completed,
        request::{Outcome, Request, Work},
        runtime,
    },
};

impl Active<'_> {
    /// Frees the request, or makes a persistent one inactive.
    #[inline]
    fn retire(&self) -> Result<()> {
        match self.request.start_fn {
            Some(_) => drop(self.request.work().take()),
            None => self.place.release()?,
        }
        Ok(())
    }

    /// Retires the request, and gives the outcome for the program.
    #[inline]
    fn conclude(&self, mut outcome: Outcome) -> Result<Outcome> {
        if let Some(generalised) = self.request.generalised() {
            outcome = generalised.query(outcome);
            outcome.error = generalised.free().err().or(outcome.error);
        }
        self.retire().and(Ok(outcome))
    }

    #[inline]
    fn finish(&self, outcome: Outcome, status: Array<Status>) -> Result<()> {
        let outcome = self.conclude(outcome)?;
        outcome.status.store(status, 0);
        outcome.error.map_or(Ok(()), Err)
    }
}

/// Whether every handle is null or live, and no request is there twice.
#[inline]
fn are_distinct(handles: &[Handle<Request>]) -> bool {
    handles.iter().enumerate().filter(|(_, handle)| !handle.is_null() && !completed::is_one(**handle)).all(
        |(index, handle)| {
            handle.find().is_some_and(|request| {
                let earlier = request.last_index.load(Relaxed);
                request.last_index.store(index, Relaxed);
                earlier >= index || handles[earlier].0 != handle.0
            })
        },
    )
}

/// Waits for each request in turn and finishes it, until one fails or is generalised, or a rank is lost.
/// Returns how many that were.
#[inline]
fn finish_in_turn(count: i32, requests: Requests, statuses: Array<Status>) -> Result<usize> {
    let (world, len) = (&runtime::current()?.world, count.count()?);
    if !are_distinct(requests.read(count)?) {
        return Ok(0);
    }
    for (index, place) in (0..len).filter_map(|index| Some((index, requests.at(index)?))) {
        let mut status = Status::EMPTY;
        if completed::is_plain(place.get()) {
            place.set(Handle::NULL);
        } else if !place.get().is_null() {
            let request = place.get().get()?;
            match request.wait_unless(|| world.has_lost_a_rank()) {
                Some(outcome @ Outcome { error: None, .. }) if request.generalised().is_none() => {
                    status = outcome.status
                }
                _ => return Ok(index),
            }
            Active { index, place, request }.retire()?;
        }
        status.store_as_success(statuses, index);
    }
    Ok(len)
}

/// Waits until all are complete, or one has failed by a death: the rest may depend on the dead rank.
fn wait_all<'a>(active: &[Active<'a>]) -> Result<Completed<'a>> {
    let world = &runtime::current()?.world;
    // Waiting for one at a time lets a long wait report which rank it waits for.
    let wait_for =
        |&one: &Active<'a>| Some((one.index, one, one.request.wait_unless(|| world.has_lost_a_rank())?));
    if let Some(ended) = active.iter().map(wait_for).collect() {
        return Ok(ended);
    }
    let is_over = |ended: &Completed| {
        ended.len() == active.len() || ended.iter().any(|(_, _, outcome)| outcome.is_rank_failure())
    };
    Ok(raw::wait_with(world, || Some(test_all(active)).filter(is_over))?)
}

fn finish_several(function: &str, ended: Completed, statuses: Array<Status>) -> Result<()> {
    // A request that is listed twice would be freed while it is still in use.
    let mut handles = Vec::from_iter(ended.iter().map(|(_, one, _)| one.place.get().0));
    handles.retain(|&handle| !completed::is_one(Handle::from_value(handle)));
    handles.sort_unstable();
    ensure!(
        handles.windows(2).all(|pair| pair[0] != pair[1]),
        MPI_ERR_REQUEST,
        "a request is in the array twice"
    );
    let outcomes = ended.into_iter().map(|(position, one, outcome)| Ok((position, one.conclude(outcome)?)));
    store_outcomes(function, outcomes.collect::<Result<_>>()?, statuses)
}

/// Stores each outcome at its position. If any has failed, every status gets its error.
fn store_outcomes(function: &str, outcomes: Vec<(usize, Outcome)>, statuses: Array<Status>) -> Result<()> {
    let first_error = outcomes.iter().find_map(|(_, outcome)| outcome.error.clone());
    for (position, Outcome { status, error, .. }) in outcomes {
        status.store(statuses, position);
        if let (Some(place), Some(_)) = (statuses.at(position), &first_error) {
            place.set(status.with_error(error.map_or(MPI_SUCCESS, |error| error.into_code(function))));
        }
    }
    first_error.map_or(Ok(()), |error: MpiError| Err(error.with_class(MPI_ERR_IN_STATUS)))
}

/// Gives a status for each request after the `finished` ones. Those that have not ended, after another's failure, are
/// pending.
fn finish_all(
    function: &str,
    (finished, count): (usize, i32),
    active: &[Active],
    ended: Completed,
    statuses: Array<Status>,
) -> Result<()> {
    (finished..count.count()?).for_each(|index| Status::EMPTY.store_as_success(statuses, index));
    if ended.iter().any(|(_, _, outcome)| outcome.error.is_some()) {
        let places = active.iter().filter_map(|one| statuses.at(one.index));
        places.for_each(|place| place.set(Status::EMPTY.with_error(MPI_ERR_PENDING)));
    }
    finish_several(function, ended, statuses)
}

/// Completes one request if any is ready. `flag` says whether that is so, or none is active.
fn any(
    waits: bool,
    count: i32,
    requests: Requests,
    index: Out<i32>,
    status: Array<Status>,
    flag: Option<Out<i32>>,
) -> Result<()> {
    index.set(MPI_UNDEFINED);
    let ended = search::find_completed(count, requests, waits, 1)?;
    flag.inspect(|flag| flag.set(ended.as_ref().is_none_or(|ended| !ended.is_empty()).into()));
    let Some(mut ended) = ended else {
        Status::store_empty(status);
        return Ok(());
    };
    let Some((_, one, outcome)) = ended.pop() else { return Ok(()) };
    index.set(one.index as i32);
    one.finish(outcome, status)
}

fn some(
    waits: bool,
    count: i32,
    requests: Requests,
    done: Out<i32>,
    indices: Array<i32>,
    statuses: Array<Status>,
) -> Result<()> {
    let Some(ended) = search::find_completed(count, requests, waits, usize::MAX)? else {
        return done.give(MPI_UNDEFINED);
    };
    indices.write(&Vec::from_iter(ended.iter().map(|(_, one, _)| one.index as i32)))?;
    done.set(ended.len() as i32);
    finish_several(if waits { "Waitsome" } else { "Testsome" }, ended, statuses)
}

fn start(request: Handle<Request>) -> Result<()> {
    let request = request.get()?;
    let start_fn = request
        .start_fn
        .as_ref()
        .ok_or_else(|| mpi_error!(MPI_ERR_REQUEST, "the request is not persistent"))?;
    let mut work = request.work();
    ensure!(work.is_none(), MPI_ERR_REQUEST, "the request is active: wait for it before starting it again");
    *work = Some(start_fn.lock()().map_err(|error| error.on(request.scope.clone()))?);
    Ok(())
}

export!(
    #[on(())]
    fn Wait(request: Out<Handle<Request>>, status: Array<Status>) {
        if completed::is_plain(request.get()) {
            Status::EMPTY.store(status, 0);
            return request.give(Handle::NULL);
        }
        let found = (!request.get().is_null()).then(|| request.get().get()).transpose()?;
        let Some(found) = found.filter(|found| found.start_fn.is_none() || found.is_active()) else {
            Status::store_empty(status);
            return Ok(());
        };
        let one = Active { index: 0, place: request, request: found };
        one.request.wait_unless(|| false).map_or(Ok(()), |outcome| one.finish(outcome, status))
    }

    #[on(())]
    fn Test(request: Out<Handle<Request>>, flag: Out<i32>, status: Array<Status>) {
        let Some(one) = active(request, 0)? else {
            Status::store_empty(status);
            return flag.give(true);
        };
        let outcome = one.request.test();
        flag.set(outcome.is_some().into());
        outcome.map_or(Ok(()), |outcome| one.finish(outcome, status))
    }

    #[on(())]
    fn Waitall(count: i32, requests: Requests, statuses: Array<Status>) {
        let finished = finish_in_turn(count, requests, statuses)?;
        if finished == count as usize {
            return Ok(());
        }
        let active = all_active(count, requests)?;
        finish_all("Waitall", (finished, count), &active, wait_all(&active)?, statuses)
    }

    #[on(())]
    fn Testall(count: i32, requests: Requests, flag: Out<i32>, statuses: Array<Status>) {
        let active = all_active(count, requests)?;
        let ended = test_all(&active);
        flag.set((ended.len() == active.len()).into());
        // A failure does not wait for the rest, which may depend on it.
        if ended.len() == active.len() || ended.iter().any(|(_, _, outcome)| outcome.error.is_some()) {
            finish_all("Testall", (0, count), &active, ended, statuses)?;
        }
        Ok(())
    }

    #[on(())]
    fn Waitany(count: i32, requests: Requests, index: Out<i32>, status: Array<Status>) {
        any(true, count, requests, index, status, None)
    }

    #[on(())]
    fn Testany(count: i32, requests: Requests, index: Out<i32>, flag: Out<i32>, status: Array<Status>) {
        any(false, count, requests, index, status, Some(flag))
    }

    #[on(())]
    fn Waitsome(
        count: i32,
        requests: Requests,
        done: Out<i32>,
        indices: Array<i32>,
        statuses: Array<Status>,
    ) {
        some(true, count, requests, done, indices, statuses)
    }

    #[on(())]
    fn Testsome(
        count: i32,
        requests: Requests,
        done: Out<i32>,
        indices: Array<i32>,
        statuses: Array<Status>,
    ) {
        some(false, count, requests, done, indices, statuses)
    }

    #[on(())]
    fn Start(request: Out<Handle<Request>>) {
        start(request.get())
    }

    #[on(())]
    fn Startall(count: i32, requests: Requests) {
        requests.read(count)?.iter().copied().try_for_each(start)
    }

    // Only a send or receive that nothing has matched is cancelled. Anything else completes, as the standard allows.
    #[on(())]
    fn Cancel(request: Out<Handle<Request>>) {
        // If the receiver is lost, nothing is withdrawn.
        let cancel_send =
            |id| Result::<_>::Ok(raw::cancel_send(&runtime::current()?.world, id).unwrap_or(false));
        if let Some(id) = completed::send_of(request.get()) {
            if cancel_send(id)? {
                completed::mark_cancelled(request.get());
            }
            return Ok(());
        }
        // Shared, because a thread that waits for the request frees it as soon as it is cancelled.
        let request = request.get().share()?;
        if let Some(generalised) = request.generalised() {
            return generalised.cancel();
        }
        let mut work = request.work();
        let is_cancelled = match &*work {
            Some(Work::Receive { request, .. }) => request.cancel(),
            // If the receiver is lost, the call that completes the request says so.
            Some(Work::Send { request, .. }) => request.cancel_send().unwrap_or(false),
            Some(Work::Sent(id)) => cancel_send(*id)?,
            _ => false,
        };
        if is_cancelled {
            *work = Some(Work::done(Status::CANCELLED));
        }
        Ok(())
    }

    #[on(())]
    fn Request_free(request: Out<Handle<Request>>) {
        let (handle, held) = (request.get(), request.get().share()?);
        if let Some(callbacks) = held.generalised() {
            request.set(Handle::NULL);
            return generalised::release(handle, callbacks);
        }
        if held.test().is_none() {
            let work = held.work().take();
            work.map(Work::detached).transpose()?.into_iter().for_each(detached::keep_until_complete);
        }
        drop(held);
        request.release()
    }
);
