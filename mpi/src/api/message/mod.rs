//! Point-to-point messages. Data with gaps travel packed.

mod buffered;
mod partitioned;
mod probe;

use farside::{Team, raw};

use crate::{
    ffi::{
        argument::{Array, Const, Integer, Out},
        constants::*,
        error::{Result, ensure, mpi_error},
        export::export,
        handle::Handle,
        status::Status,
    },
    object::{
        comm::Comm,
        completed,
        compound::Several,
        datatype::{Items, Staged, Type},
        request::{Request, Work},
        send_buffer,
    },
};

#[inline]
pub fn tag_of(tag: i32) -> Result<u32> {
    u32::try_from(tag).map_err(|_| mpi_error!(MPI_ERR_TAG, "a tag cannot be negative, and is {tag}"))
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// A ready send is one of these too.
    Standard,
    Synchronous,
    Buffered,
}

/// A buffer, a count and a datatype.
type BufferArgs<Count> = (*mut u8, Count, Type);

/// Where a message goes. `rank` is the team's number, or `None` for `MPI_PROC_NULL`.
#[derive(Clone, Copy)]
struct Destination {
    rank: Option<usize>,
    tag: u32,
}

impl Destination {
    #[inline]
    fn new(comm: &Comm, rank: i32, tag: i32) -> Result<Self> {
        Ok(Self { rank: (rank != MPI_PROC_NULL).then(|| comm.peer(rank)).transpose()?, tag: tag_of(tag)? })
    }

    #[inline]
    fn start_staged(self, team: &Team, data: Staged, synchronous: bool) -> Result<Work> {
        let Some(rank) = self.rank else { return Ok(Work::done(Status::EMPTY)) };
        // SAFETY: the data are lent until the work is complete, or belong to it.
        let request = unsafe {
            match data.on_gpu() {
                None => raw::start_send(team, rank, self.tag, data.start, data.len, synchronous),
                Some(buffer) => {
                    let mode = if synchronous { raw::SendMode::Synchronous } else { raw::SendMode::Standard };
                    raw::start_send_gpu(team, rank, self.tag, buffer, mode)
                }
            }
        }?;
        Ok(Work::Send { request, _data: data })
    }

    fn start(self, comm: &Comm, items: Items, mode: Mode) -> Result<Work> {
        let team = &comm.team;
        if mode != Mode::Buffered || self.rank.is_none() {
            return self.start_staged(team, Staged::outgoing(items)?, mode == Mode::Synchronous);
        }
        let id = send_buffer::send(comm, items.len(), || {
            self.start_staged(team, Staged::snapshot(items)?, false)
        })?;
        Ok(id.map_or(Work::done(Status::EMPTY), Work::Sent))
    }

    #[inline(always)]
    fn start_request(
        self,
        scope: Handle<Comm>,
        (buffer, count, datatype): BufferArgs<impl Integer>,
        mode: Mode,
        out: Out<Handle<Request>>,
    ) -> Result<()> {
        let comm = scope.get()?;
        let work = match (self.rank, Items::plain_len(buffer, count, datatype), mode) {
            (Some(rank), Some(len), Mode::Standard) => {
                // SAFETY: the program lends its buffer until the request is complete.
                match unsafe { raw::send_or_start(&comm.team, rank, self.tag, buffer, len) }? {
                    (_, Some(request)) => Work::Send { request, _data: Staged::plain(buffer, len) },
                    (id, None) => return out.give(completed::of_send(id)),
                }
            }
            _ => self.start(comm, Items::new(buffer, count, datatype)?, mode)?,
        };
        match work.settled().and_then(|_| work.send_id()) {
            Some(id) => out.give(completed::of_send(id)),
            None => out.start(scope, work),
        }
    }

    #[inline(always)]
    fn send(
        self,
        comm: &Comm,
        (buffer, count, datatype): BufferArgs<impl Integer>,
        mode: Mode,
    ) -> Result<()> {
        match (self.rank, Items::plain_len(buffer, count, datatype), mode) {
            (Some(rank), Some(len), Mode::Standard) => {
                // SAFETY: the program's buffer holds the items.
                Ok(unsafe { raw::send(&comm.team, rank, self.tag, buffer, len) }?)
            }
            _ => finish(self.start(comm, Items::new(buffer, count, datatype)?, mode)?, None),
        }
    }
}

/// Which messages a receive takes. `None` matches any.
#[derive(Clone, Copy)]
struct Source {
    rank: Option<usize>,
    tag: Option<u32>,
    is_proc_null: bool,
    /// The team's number for the communicator's rank 0.
    first: usize,
}

impl Source {
    #[inline]
    fn new(comm: &Comm, rank: i32, tag: i32) -> Result<Self> {
        Ok(Self {
            rank: (!matches!(rank, MPI_ANY_SOURCE | MPI_PROC_NULL)).then(|| comm.peer(rank)).transpose()?,
            tag: (tag != MPI_ANY_TAG).then(|| tag_of(tag)).transpose()?,
            is_proc_null: rank == MPI_PROC_NULL,
            first: comm.remote.start,
        })
    }

    #[inline(always)]
    fn start_request(
        self,
        scope: Handle<Comm>,
        (buffer, count, datatype): BufferArgs<impl Integer>,
        out: Out<Handle<Request>>,
    ) -> Result<()> {
        let team = &scope.get()?.team;
        let (Some(len), false) = (Items::plain_len(buffer, count, datatype), self.is_proc_null) else {
            return out
                .start(scope, self.start(team, Staged::message(Items::new(buffer, count, datatype)?)?)?);
        };
        // SAFETY: the program lends its buffer until the request is complete.
        let request = unsafe { raw::start_receive(team, self.rank, self.tag, buffer, len) }?;
        out.start_inlined(
            scope,
            Work::Receive { request, room: Staged::plain(buffer, len), first_source: self.first },
        )
    }

    fn start(self, team: &Team, room: Staged) -> Result<Work> {
        if self.is_proc_null {
            return Ok(Work::done(Status::FROM_PROC_NULL));
        }
        // SAFETY: the room is lent until the work is complete, or belongs to it.
        let request = unsafe {
            match room.on_gpu() {
                None => raw::start_receive(team, self.rank, self.tag, room.start, room.len),
                Some(buffer) => raw::start_receive_gpu(team, self.rank, self.tag, buffer),
            }
        }?;
        Ok(Work::Receive { request, room, first_source: self.first })
    }

    #[inline(always)]
    fn receive(
        self,
        team: &Team,
        (buffer, count, datatype): BufferArgs<impl Integer>,
        status: Array<Status>,
    ) -> Result<()> {
        let Some(room) = Items::plain_len(buffer, count, datatype).filter(|_| !self.is_proc_null) else {
            return self.receive_items(team, Items::new(buffer, count, datatype)?, status);
        };
        // SAFETY: the program's buffer has room for the items.
        let mut message = unsafe { raw::receive_truncating(team, self.rank, self.tag, buffer, room) }
            .inspect_err(|_| Status::EMPTY.store(status, 0))?;
        let (source, tag, sent) = (message.source - self.first, message.tag, message.bytes);
        message.bytes = sent.min(room);
        Status::of(message, self.first).store(status, 0);
        ensure!(
            sent <= room,
            MPI_ERR_TRUNCATE,
            "rank {source} sent {sent} bytes with tag {tag}, but the buffer holds {room}, so the rest was dropped. \
             MPI_Probe tells a message's length"
        );
        Ok(())
    }

    fn receive_items(self, team: &Team, items: Items, status: Array<Status>) -> Result<()> {
        finish(self.start(team, Staged::message(items)?)?, Some(status))
    }
}

#[inline]
fn finish(mut work: Work, status: Option<Array<Status>>) -> Result<()> {
    let outcome = work.advance(true);
    outcome.as_ref().zip(status).inspect(|(outcome, status)| outcome.status.store(*status, 0));
    outcome.and_then(|outcome| outcome.error).map_or(Ok(()), Err)
}

fn exchange(
    team: &Team,
    (data, to): (Staged, Destination),
    (room, from): (Items, Source),
    status: Array<Status>,
) -> Result<()> {
    let sending = to.start_staged(team, data, false)?;
    let received = from.receive_items(team, room, status);
    received.and(finish(sending, None))
}

fn start_exchange(
    team: &Team,
    (data, to): (Staged, Destination),
    (room, from): (Items, Source),
) -> Result<Work> {
    let receiving = from.start(team, Staged::message(room)?)?;
    Ok(Work::Compound(Box::new(Several::new(vec![to.start_staged(team, data, false)?, receiving]))))
}

macro_rules! send_calls {
    ($($mode:ident: $blocking:ident $immediate:ident $persistent:ident,)*) => {
        export!($(
            #[on(comm)]
            #[large]
            fn $blocking(
                buffer: Const<*mut u8>, count: Count, datatype: Type, rank: i32, tag: i32, comm: Handle<Comm>
            ) {
                let comm = comm.get()?;
                Destination::new(comm, rank, tag)?.send(comm, (buffer, count, datatype), Mode::$mode)
            }

            #[on(comm)]
            #[large]
            fn $immediate(
                buffer: Const<*mut u8>, count: Count, datatype: Type, rank: i32, tag: i32, comm: Handle<Comm>,
                request: Out<Handle<Request>>
            ) {
                Destination::new(comm.get()?, rank, tag)?.start_request(comm, (buffer, count, datatype), Mode::$mode, request)
            }

            #[on(comm)]
            #[large]
            fn $persistent(
                buffer: Const<*mut u8>, count: Count, datatype: Type, rank: i32, tag: i32, comm: Handle<Comm>,
                request: Out<Handle<Request>>
            ) {
                let (to, kept) = (Destination::new(comm.get()?, rank, tag)?, comm.share()?);
                let items = Items::new(buffer, count, datatype)?;
                let start = move || to.start(&kept, items.clone(), Mode::$mode);
                request.create(Request::persistent(comm, Box::new(start)))
            }
        )*);
    };
}
send_calls! {
    Standard: Send Isend Send_init,
    Standard: Rsend Irsend Rsend_init,
    Synchronous: Ssend Issend Ssend_init,
    Buffered: Bsend Ibsend Bsend_init,
}

export!(
    #[on(comm)]
    #[large]
    fn Recv(
        buffer: *mut u8,
        count: Count,
        datatype: Type,
        rank: i32,
        tag: i32,
        comm: Handle<Comm>,
        status: Array<Status>,
    ) {
        let comm = comm.get()?;
        Source::new(comm, rank, tag)?.receive(&comm.team, (buffer, count, datatype), status)
    }

    #[on(comm)]
    #[large]
    fn Irecv(
        buffer: *mut u8,
        count: Count,
        datatype: Type,
        rank: i32,
        tag: i32,
        comm: Handle<Comm>,
        request: Out<Handle<Request>>,
    ) {
        Source::new(comm.get()?, rank, tag)?.start_request(comm, (buffer, count, datatype), request)
    }

    #[on(comm)]
    #[large]
    fn Recv_init(
        buffer: *mut u8,
        count: Count,
        datatype: Type,
        rank: i32,
        tag: i32,
        comm: Handle<Comm>,
        request: Out<Handle<Request>>,
    ) {
        let (from, items) = (Source::new(comm.get()?, rank, tag)?, Items::new(buffer, count, datatype)?);
        let team = comm.get()?.team.clone();
        request.create(Request::persistent(
            comm,
            Box::new(move || from.start(&team, Staged::message(items.clone())?)),
        ))
    }

    #[on(comm)]
    #[large]
    fn Sendrecv(
        data: Const<*mut u8>,
        data_count: Count,
        data_type: Type,
        to: i32,
        send_tag: i32,
        room: *mut u8,
        room_count: Count,
        room_type: Type,
        from: i32,
        receive_tag: i32,
        comm: Handle<Comm>,
        status: Array<Status>,
    ) {
        let comm = comm.get()?;
        let outward = (
            Staged::outgoing(Items::new(data, data_count, data_type)?)?,
            Destination::new(comm, to, send_tag)?,
        );
        let inward = (Items::new(room, room_count, room_type)?, Source::new(comm, from, receive_tag)?);
        exchange(&comm.team, outward, inward, status)
    }

    #[on(comm)]
    #[large]
    fn Sendrecv_replace(
        buffer: *mut u8,
        count: Count,
        datatype: Type,
        to: i32,
        send_tag: i32,
        from: i32,
        receive_tag: i32,
        comm: Handle<Comm>,
        status: Array<Status>,
    ) {
        let (comm, items) = (comm.get()?, Items::new(buffer, count, datatype)?);
        let outward = (Staged::snapshot(items.clone())?, Destination::new(comm, to, send_tag)?);
        exchange(&comm.team, outward, (items, Source::new(comm, from, receive_tag)?), status)
    }

    #[on(comm)]
    #[large]
    fn Isendrecv(
        data: Const<*mut u8>,
        data_count: Count,
        data_type: Type,
        to: i32,
        send_tag: i32,
        room: *mut u8,
        room_count: Count,
        room_type: Type,
        from: i32,
        receive_tag: i32,
        comm: Handle<Comm>,
        request: Out<Handle<Request>>,
    ) {
        let (scope, comm) = (comm, comm.get()?);
        let outward = (
            Staged::outgoing(Items::new(data, data_count, data_type)?)?,
            Destination::new(comm, to, send_tag)?,
        );
        let inward = (Items::new(room, room_count, room_type)?, Source::new(comm, from, receive_tag)?);
        request.start(scope, start_exchange(&comm.team, outward, inward)?)
    }

    #[on(comm)]
    #[large]
    fn Isendrecv_replace(
        buffer: *mut u8,
        count: Count,
        datatype: Type,
        to: i32,
        send_tag: i32,
        from: i32,
        receive_tag: i32,
        comm: Handle<Comm>,
        request: Out<Handle<Request>>,
    ) {
        let (scope, comm, items) = (comm, comm.get()?, Items::new(buffer, count, datatype)?);
        let outward = (Staged::snapshot(items.clone())?, Destination::new(comm, to, send_tag)?);
        request.start(
            scope,
            start_exchange(&comm.team, outward, (items, Source::new(comm, from, receive_tag)?))?,
        )
    }
);
