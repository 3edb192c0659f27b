//! Communicators: a team, with MPI's groups, topology, attributes and error handler.

use std::{
    env,
    ops::Range,
    ptr,
    sync::{
        Arc, LazyLock, OnceLock,
        atomic::{AtomicI32, Ordering::Relaxed},
    },
};

use farside::Team;
use farside::raw::wording::AllRanks;
use parking_lot::Mutex;

use crate::{
    ffi::{
        constants::*,
        error::{self, Result, ensure},
        handle::{Handle, Object},
    },
    object::{
        attribute::{self, Attributes, HasAttributes},
        errhandler::{Handler, HasErrhandler},
        group::Group,
        partitioned::Channels,
        send_buffer::SendBuffer,
        session::Session,
        topology::Topology,
    },
};

/// A bit that no tag of the program's has, for the subsets that the library makes for itself.
pub const INTERNAL_TAG: u32 = 1 << 31;

pub struct Comm {
    /// Both groups of an intercommunicator are one team.
    pub team: Team,
    /// The team's ranks that are in the caller's group.
    pub local: Range<usize>,
    /// The team's ranks that messages go to. The same as `local` unless there are two groups.
    pub remote: Range<usize>,
    pub topology: Option<Topology>,
    /// The session that it comes from, unless it comes from `MPI_Init`.
    pub session: Option<Arc<Session>>,
    pub group: OnceLock<Arc<Group>>,
    pub handler: Mutex<Handler>,
    pub attributes: Attributes,
    pub send_buffer: SendBuffer,
    pub channels: Channels,
}

impl Object for Comm {
    const NAME: &str = "communicator";
    const C_NAME: &str = "MPI_Comm";
    const NULL: usize = MPI_COMM_NULL;
    const CLASS: i32 = MPI_ERR_COMM;
}

impl HasErrhandler for Comm {
    fn handler(&self) -> &Mutex<Handler> {
        &self.handler
    }
}

impl HasAttributes for Comm {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn predefined(&self, key: i32) -> Option<Option<usize>> {
        static LAST_CODE: AtomicI32 = AtomicI32::new(0);
        static PROGRAM: LazyLock<Option<i32>> =
            LazyLock::new(|| env::var("FARSIDE_APPNUM").ok()?.parse().ok());
        let value: *const i32 = match key {
            MPI_TAG_UB => &i32::MAX,
            MPI_HOST => &MPI_PROC_NULL,
            MPI_IO => &MPI_ANY_SOURCE,
            MPI_WTIME_IS_GLOBAL => &0,
            MPI_LASTUSEDCODE => {
                LAST_CODE.store(error::CODES.lock().last(), Relaxed);
                LAST_CODE.as_ptr()
            }
            MPI_APPNUM => {
                return Some(PROGRAM.as_ref().map(|number| ptr::from_ref(number).expose_provenance()));
            }
            MPI_UNIVERSE_SIZE => return Some(None),
            _ => return None,
        };
        Some(Some(value.expose_provenance()))
    }
}

/// In the order in which `MPI_Finalize` deletes their attributes.
const PREDEFINED: [Handle<Comm>; 2] = [Handle::from_value(MPI_COMM_SELF), Handle::from_value(MPI_COMM_WORLD)];

pub fn define_predefined(world: Team, alone: Team) {
    Handle::define(
        MPI_COMM_WORLD,
        Comm { attributes: Attributes::named("MPI_COMM_WORLD"), ..Comm::new(world) },
    );
    Handle::define(
        MPI_COMM_SELF,
        Comm { attributes: Attributes::named("MPI_COMM_SELF"), ..Comm::new(alone) },
    );
}

pub fn delete_predefined_attributes() -> Result<()> {
    PREDEFINED.into_iter().try_for_each(attribute::delete_all)
}

pub fn remove_predefined() -> Result<()> {
    PREDEFINED.into_iter().try_for_each(|comm| comm.remove().map(drop))
}

impl Comm {
    pub fn new(team: Team) -> Self {
        let (group, handler, attributes) = Default::default();
        Self {
            local: 0..team.size(),
            remote: 0..team.size(),
            team,
            topology: None,
            session: None,
            send_buffer: SendBuffer::default(),
            channels: Channels::default(),
            group,
            handler,
            attributes,
        }
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.team.rank() - self.local.start
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.local.len()
    }

    #[inline]
    pub fn is_inter(&self) -> bool {
        self.local.start != self.remote.start
    }

    /// The team's number for a rank that the program names.
    #[inline]
    pub fn peer(&self, rank: i32) -> Result<usize> {
        let ranks = self.remote.len();
        ensure!(
            (rank as usize) < ranks,
            MPI_ERR_RANK,
            "there is no rank {rank}: the communicator has {}",
            AllRanks(ranks)
        );
        Ok(self.remote.start + rank as usize)
    }

    /// Refuses an intercommunicator.
    #[inline]
    pub fn intra(&self) -> Result<&Self> {
        ensure!(
            !self.is_inter(),
            MPI_ERR_COMM,
            "this call does not take an intercommunicator: use MPI_Intercomm_merge first"
        );
        Ok(self)
    }

    /// The team, for a collective call that needs one group.
    #[inline]
    pub fn collective(&self) -> Result<&Team> {
        Ok(&self.intra()?.team)
    }

    pub fn group(&self) -> &Arc<Group> {
        self.group.get_or_init(|| {
            Arc::new(Group::of(&self.team, self.local.clone()).in_session(self.session.clone()))
        })
    }

    pub fn remote_group(&self) -> Group {
        Group::of(&self.team, self.remote.clone()).in_session(self.session.clone())
    }

    pub fn inter(&self) -> Result<&Self> {
        ensure!(self.is_inter(), MPI_ERR_COMM, "this call needs an intercommunicator");
        Ok(self)
    }
}
