//! The one error type of the library.

use std::{any::Any, fmt, io, num, ops::Deref, sync::Arc};

use farside_windows::LayoutError;

/// The result of a Farside call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The cause of an [`Error`], for programs to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A rank that the team does not have.
    InvalidRank,
    /// A range or index outside the target's memory.
    OutOfBounds,
    /// An atomic operation at an address that its type does not allow.
    Misaligned,
    /// An argument that no call could accept, such as buffers of different lengths.
    InvalidArgument,
    /// A call outside its epoch, or synchronisation calls in an order that is not allowed.
    Epoch,
    /// Ranks disagree on a collective call or on its arguments.
    Mismatch,
    /// A message is longer than the buffer that receives it.
    Truncated,
    /// Memory could not be allocated, pinned or registered.
    OutOfMemory,
    /// A rank that the call depends on died, left or cannot be reached. See [`Error::rank`].
    PeerFailed,
    /// The holder of a lock died or left. [`Error::rank`] names it. The lock was not taken, and can be.
    LockAbandoned,
    /// An earlier synchronisation failed, so peers may still be accessing the window.
    Poisoned,
    /// A wait can never end: the rank that it waits for has dropped the window or team, or waits for this one.
    Deadlock,
    /// A wait outlasted `FARSIDE_TIMEOUT`.
    Timeout,
    /// A documented limit would be passed.
    Limit,
    /// A `FARSIDE_` variable has a value that makes no sense.
    Setting,
    /// The job could not be started or joined.
    Launch,
    /// A rank of a job that this process launched has failed. See [`Error::rank`].
    JobFailed,
    /// The host, the build or the window cannot do what was asked.
    Unsupported,
    /// The operating system or a driver refused a call.
    System,
    /// An error of the application's own, from [`Error::other`].
    Other,
    /// A [`GlobalPtr`](crate::GlobalPtr) whose allocation has been freed, or that is not of this heap.
    StalePointer,
    /// The team has been [revoked](crate::Team::revoke). [`Error::rank`] names a rank that did so.
    Revoked,
    /// Both copies of a part of a [checkpoint](crate::Checkpoint) are gone.
    DataLost,
    /// The race checker has reported a race. The job ran to its end.
    DataRace,
}

/// What went wrong, where, and what to do about it.
///
/// `Debug` prints the same sentence as `Display`, and then any sources, so that an error returned from `main` is readable.
/// The sentence may change from release to release, so match on [`kind`](Self::kind).
///
/// `?` converts errors of input and output, of number parsing and conversion, and boxed ones. For any other, use
/// [`Error::other`].
///
/// ```
/// # use farside::{ErrorKind, Symmetric};
/// # farside::testing::run(1, |world| {
/// let table = Symmetric::<u32>::zeroed(world, "4".parse()?)?;
/// let error = table.put(0, 3, &[1, 2]).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::OutOfBounds);
/// # Ok(()) });
/// ```
#[derive(Clone)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    rank: Option<usize>,
    message: String,
    source: Option<Box<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, rank: None, message: message.into(), source: None }))
    }

    /// An error that another rank caused, given by its rank in the whole job.
    #[cold]
    pub(crate) fn caused_by(kind: ErrorKind, rank: usize, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, rank: Some(rank), message: message.into(), source: None }))
    }

    /// A refused system call. `action` completes the words "cannot ...".
    #[cold]
    pub(crate) fn system(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let remedy = match cause.raw_os_error() {
            Some(libc::EMFILE) => {
                let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
                format!(". The limit on descriptors is {}: raise it (ulimit -n)", limit.unwrap_or(u64::MAX))
            }
            _ => String::new(),
        };
        Self::new(ErrorKind::System, format!("cannot {action}: {cause}{remedy}"))
    }

    /// The same error, after words that say what it has stopped.
    #[cold]
    pub(crate) fn within(&self, what: impl fmt::Display) -> Self {
        let message = format!("{what}: {self}");
        Self(Arc::new(Details { kind: self.kind(), rank: self.rank(), message, source: None }))
    }

    /// Wraps an application's error or message, so that a rank can return it. An `Error` stays as it is.
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        let error = error.into();
        // One of ours that has been through a box keeps its kind and rank.
        if let Some(ours) = error.downcast_ref::<Self>() {
            return ours.clone();
        }
        let message = error.to_string();
        Self(Arc::new(Details { kind: ErrorKind::Other, rank: None, message, source: Some(error) }))
    }

    /// The cause.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The rank at fault, counted in the whole job, when another rank is the cause.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank
    }

    /// The value that was given to [`Error::other`].
    pub fn get_ref(&self) -> Option<&(dyn std::error::Error + Send + Sync + 'static)> {
        self.0.source.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&with_sources(self))
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        // The wrapped error's text is this one's, so the chain goes on with its cause.
        self.get_ref()?.source()
    }
}

/// An error that a rank's body can return to [`try_launch`](crate::try_launch).
///
/// Any type has it that converts from an [`Error`] and is a [`std::error::Error`], or is `BOXED` and dereferences to a
/// `dyn Error`, as `Box<dyn Error>` and `anyhow::Error` do. The compiler works out which.
pub trait RankError<const BOXED: bool>: From<Error> + sealed::AsError<BOXED> {}

impl<E: From<Error> + sealed::AsError<BOXED>, const BOXED: bool> RankError<BOXED> for E {}

#[expect(unnameable_types, reason = "that is what seals it")]
mod sealed {
    pub trait AsError<const BOXED: bool> {
        /// The start of the chain of sources.
        fn as_error(&self) -> &(dyn std::error::Error + 'static);
    }
}

impl<E: std::error::Error + 'static> sealed::AsError<false> for E {
    fn as_error(&self) -> &(dyn std::error::Error + 'static) {
        self
    }
}

impl<E: Deref<Target: DynError>> sealed::AsError<true> for E {
    fn as_error(&self) -> &(dyn std::error::Error + 'static) {
        (**self).upcast()
    }
}

/// `dyn Error`, with or without `Send` and `Sync`.
trait DynError {
    fn upcast(&self) -> &(dyn std::error::Error + 'static);
}

macro_rules! dyn_errors {
    ($($error:ty),*) => {$(
        impl DynError for $error {
            fn upcast(&self) -> &(dyn std::error::Error + 'static) {
                self
            }
        }
    )*};
}

dyn_errors!(dyn std::error::Error, dyn std::error::Error + Send, dyn std::error::Error + Send + Sync);

/// The text of an error and of its chain of sources, on one line.
pub(crate) fn with_sources(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for source in std::iter::successors(error.source(), |source| source.source()) {
        // Many errors end with their source's text already.
        let source = source.to_string();
        if !text.ends_with(&source) {
            text = format!("{text}: {source}");
        }
    }
    text
}

/// The message of a panic that has been caught.
pub(crate) fn panic_text(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    text.unwrap_or("no message")
}

macro_rules! others {
    ($($error:ty),*) => {$(
        impl From<$error> for Error {
            fn from(error: $error) -> Self {
                Self::other(error)
            }
        }
    )*};
}

others!(
    io::Error,
    num::ParseFloatError,
    num::ParseIntError,
    num::TryFromIntError,
    Box<dyn std::error::Error + Send + Sync>
);

impl From<LayoutError> for Error {
    fn from(error: LayoutError) -> Self {
        Self::new(ErrorKind::OutOfBounds, error.to_string())
    }
}

/// Returns an [`Error`] of the given kind, with a formatted message.
macro_rules! bail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::Error::new($crate::ErrorKind::$kind, format!($($message)+)))
    };
}
pub(crate) use bail;
