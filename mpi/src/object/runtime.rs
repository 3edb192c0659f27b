//! The job, which `MPI_Init` and sessions share.
//!
//! A process can join its job only once, and a new session may follow the last one. So a process that has used
//! sessions leaves the job when it exits, and any other in `MPI_Finalize`.

use std::{
    io::Write,
    process, ptr,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::*},
    },
    thread::{self, ThreadId},
};

use farside::Team;
use farside_shmem::SharedJob;
use parking_lot::Mutex;

use crate::{
    ffi::{
        constants::*,
        error::{Result, ensure, mpi_error},
        export::catch_panic,
        handle::Handle,
    },
    object::{
        comm, completed, datatype,
        group::Group,
        info::{Info, MEMORY_KINDS, memory_kinds},
    },
};

/// What the first `MPI_Init` or `MPI_Session_init` sets up, and what stays as it is from then on.
pub struct Runtime {
    pub world: Team,
    /// A team of this rank alone, separate from `MPI_COMM_SELF`. One thread wakes another through it.
    pub private: Team,
    pub thread_level: i32,
    main_thread: ThreadId,
}

impl Runtime {
    pub fn is_on_main_thread(&self) -> bool {
        self.main_thread == thread::current().id()
    }
}

pub static RUNTIME: OnceLock<Runtime> = OnceLock::new();
static HAS_LEFT: AtomicBool = AtomicBool::new(false);
/// Whether `MPI_Init` has been called, and whether `MPI_Finalize` has.
pub static INITIALIZED: AtomicBool = AtomicBool::new(false);
pub static FINALIZED: AtomicBool = AtomicBool::new(false);

static MEMBERSHIP: Mutex<Membership> = Mutex::new(Membership { job: None, users: 0, awaits_exit: false });

struct Membership {
    job: Option<SharedJob>,
    /// The open sessions, and one more between `MPI_Init` and `MPI_Finalize`.
    users: usize,
    awaits_exit: bool,
}

impl Membership {
    fn join(&mut self, thread_level: i32) -> Result<()> {
        ensure!(
            !HAS_LEFT.load(Acquire),
            MPI_ERR_OTHER,
            "this rank left its job in MPI_Finalize: start the first session before that"
        );
        if self.job.is_none() {
            let job = SharedJob::join()?;
            let world = job.world().clone();
            let private = world.subset(&[world.rank()], comm::INTERNAL_TAG)?;
            datatype::define_predefined()?;
            completed::define();
            Handle::define(MPI_GROUP_EMPTY, Group::default());
            RUNTIME.get_or_init(|| Runtime {
                world,
                private,
                thread_level,
                main_thread: thread::current().id(),
            });
            Handle::define(MPI_INFO_ENV, launch_info());
            self.job = Some(job);
        }
        self.users += 1;
        Ok(())
    }

    fn leave_if_unused(&mut self) -> Result<()> {
        let Some(job) = self.job.take_if(|_| self.users == 0 && !self.awaits_exit) else { return Ok(()) };
        let finished = job.finish();
        HAS_LEFT.store(true, Release);
        Ok(finished?)
    }
}

pub fn current() -> Result<&'static Runtime> {
    ensure!(!HAS_LEFT.load(Acquire), MPI_ERR_OTHER, "MPI_Finalize has already been called");
    RUNTIME.get().ok_or_else(|| mpi_error!(MPI_ERR_OTHER, "MPI is not running: call MPI_Init first"))
}

/// Like [`current`], for what only `MPI_Init` gives and a session does not.
pub fn with_world() -> Result<&'static Runtime> {
    let runtime = current()?;
    ensure!(!FINALIZED.load(Acquire), MPI_ERR_OTHER, "MPI_Finalize has already been called");
    ensure!(INITIALIZED.load(Acquire), MPI_ERR_OTHER, "a session has no MPI_COMM_WORLD: call MPI_Init first");
    Ok(runtime)
}

pub fn start(thread_level: i32) -> Result<()> {
    let mut membership = MEMBERSHIP.lock();
    ensure!(
        !INITIALIZED.load(Acquire),
        MPI_ERR_OTHER,
        "MPI has already been initialised, which can be done only once"
    );
    membership.join(thread_level)?;
    let world = &current()?.world;
    comm::define_predefined(world.clone(), world.subset(&[world.rank()], comm::INTERNAL_TAG)?);
    INITIALIZED.store(true, Release);
    Ok(())
}

pub fn finish() -> Result<()> {
    with_world()?;
    comm::delete_predefined_attributes()?;
    let finished = release();
    FINALIZED.store(true, Release);
    // After a failure the communicators stay, so that their error handlers can be called.
    finished?;
    comm::remove_predefined()
}

/// Keeps the job for a session, until its [`release`].
pub fn start_session() -> Result<()> {
    static PROCESS: OnceLock<u32> = OnceLock::new();

    extern "C" fn leave_at_exit() {
        // A child of `fork` inherits this handler, and is no rank.
        if PROCESS.get() == Some(&process::id()) {
            let left = catch_panic(|| {
                let mut membership = MEMBERSHIP.lock();
                membership.awaits_exit = false;
                membership.leave_if_unused()
            });
            // No call is left to return an error from, and the launcher reports a rank that has failed.
            drop(left);
        }
    }

    let mut membership = MEMBERSHIP.lock();
    membership.join(MPI_THREAD_MULTIPLE)?;
    if PROCESS.set(process::id()).is_ok() {
        // SAFETY: the C library runs the handler before it unloads this library.
        membership.awaits_exit = unsafe { libc::atexit(leave_at_exit) } == 0;
    }
    Ok(())
}

/// Ends one use of the job.
pub fn release() -> Result<()> {
    let mut membership = MEMBERSHIP.lock();
    membership.users -= 1;
    membership.leave_if_unused()
}

/// Ends this process, and with it the job. The C library's buffers are written first.
pub fn abort(status: i32, why: &str) -> ! {
    // SAFETY: a null stream stands for all of them.
    unsafe { libc::fflush(ptr::null_mut()) };
    farside::raw::report_failure(why);
    let who = RUNTIME.get().map_or(String::new(), |runtime| format!("rank {}: ", runtime.world.rank()));
    // If standard error is closed, the message cannot be given at all.
    let _ = std::io::stderr().write_all(format!("farside: {who}{why}\n").as_bytes());
    // A launcher ends the other ranks only if the status is not zero.
    let status = if status as u8 == 0 { 1 } else { status };
    // Exit handlers are skipped, because they may call MPI.
    farside::raw::exit(status)
}

/// The contents of `MPI_INFO_ENV`.
pub fn launch_info() -> Info {
    let mut words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    let mut pairs =
        vec![("command", words.next().unwrap_or_default()), ("argv", Vec::from_iter(words).join(" "))];
    pairs.push((MEMORY_KINDS, memory_kinds(None)));
    // Before the job is joined, only the launcher knows its size.
    let size = RUNTIME.get().map(|runtime| runtime.world.size().to_string());
    pairs.extend(size.or_else(|| std::env::var("FARSIDE_SIZE").ok()).map(|size| ("maxprocs", size)));
    pairs.extend(std::env::current_dir().map(|directory| ("wdir", directory.display().to_string())));
    Info::from_pairs(pairs)
}
