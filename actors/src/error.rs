//! Errors: their kinds, their causes, and the lines that they blame.

use std::fmt;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// The result of a call to fencework.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error, as closures return it.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The line of the user's program that made a call.
pub(crate) type Site = &'static Location<'static>;

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is on another device, or belongs to another runtime.
    WrongDevice,
    /// A range or an index is out of bounds.
    OutOfBounds,
    /// Two lengths that must be equal are not.
    LengthMismatch,
    /// An operation would read memory that nothing has written.
    Unwritten,
    /// A condition in a kernel's `require` is false.
    Requirement,
    /// Another misuse, which the message names.
    InvalidUse,
    /// The device has no room for a buffer.
    OutOfMemory,
    /// A file cannot be read or written.
    Io,
    /// The kernel or closure has no body for this device's backend, or the device lacks a kind of memory.
    Unsupported,
    /// CUDA C does not compile, or a module does not load.
    Compile,
    /// There is no GPU, or the driver or a library is missing or broken.
    Unavailable,
    /// A driver call failed. The device goes on working.
    Driver,
    /// The device has faulted, and fails all its work from now on.
    DeviceLost,
    /// A host body, a closure or a destructor panicked.
    Panic,
    /// The user's own code returned an error or failed a semaphore.
    User,
    /// A semaphore was dropped before it reached the value that is awaited.
    Abandoned,
    /// The time given to a wait ran out. The work goes on.
    Timeout,
    /// The call cannot go on until someone signals a semaphore, or its ranks wait for each other. The work stays queued.
    Stalled,
    /// The ranks of a group disagree on an operation. The group goes on, unless that was a message
    /// between processes.
    RankMismatch,
    /// A rank in another process had failed, and so has the operation that it was a part of.
    RankFailed,
    /// The group has been aborted: by a rank, or since one has left or did not come in time.
    Aborted,
    /// A simulation has found a race, a use after free or a read of unwritten memory.
    Hazard,
    /// A simulation was asked for leaks, and has found a buffer that is still alive.
    Leak,
    /// The runtime has shut down.
    ShutDown,
    /// The handle was made before a `fork`, and this is the child.
    Forked,
    /// The operation was [cancelled](crate::Fence::cancel) before it was issued.
    Cancelled,
}

/// What went wrong, and at which line of the program.
///
/// All that depends on a failed operation fails with that operation's error, so the error names
/// the first cause. Clones are cheap.
#[derive(Clone)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
    site: Option<Site>,
    /// Follows the line.
    postscript: String,
    cause: Option<Arc<dyn std::error::Error + Send + Sync>>,
    /// Whether the user has been given this error. Shutdown reports those that were not.
    seen: AtomicBool,
    /// Whether it is one rank's failure, which the other ranks' operations take as it is.
    passed_on: AtomicBool,
}

impl Error {
    /// Wraps the user's own error, so that it can leave an invocation.
    #[track_caller]
    pub fn user(cause: impl Into<BoxError>) -> Self {
        Self::from_boxed(cause.into()).or_at(Location::caller())
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The line that made the call, or that submitted the operation which failed first.
    pub fn site(&self) -> Option<&'static Location<'static>> {
        self.0.site
    }

    /// The user's own error, if that is what failed. It can be downcast.
    pub fn user_error(&self) -> Option<&(dyn std::error::Error + Send + Sync + 'static)> {
        self.0.cause.as_deref()
    }

    /// An error that has no line yet.
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let (message, seen) = (message.to_string(), AtomicBool::new(false));
        Self(Arc::new(Details {
            kind,
            message,
            site: None,
            postscript: String::new(),
            cause: None,
            seen,
            passed_on: AtomicBool::new(false),
        }))
    }

    /// An error at the line that called into the library.
    #[cold]
    #[track_caller]
    pub(crate) fn here(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self::new(kind, message).or_at(Location::caller())
    }

    /// Our own errors keep their kind when they pass through a user's closure.
    #[cold]
    pub(crate) fn from_boxed(cause: BoxError) -> Self {
        let cause = match cause.downcast::<Self>() {
            Ok(ours) => return *ours,
            Err(cause) => cause,
        };
        match cause.downcast::<fencework_devices::Error>() {
            Ok(backend) => Self::from_backend(*backend),
            Err(cause) => {
                Self::new(ErrorKind::User, &cause).edited(|new| new.cause = Some(cause.into()))
            }
        }
    }

    #[cold]
    pub(crate) fn from_backend(error: fencework_devices::Error) -> Self {
        use fencework_devices::Error as Backend;
        let kind = match error {
            Backend::NoGpu(_) | Backend::Unavailable(_) => ErrorKind::Unavailable,
            Backend::Unsupported(_) => ErrorKind::Unsupported,
            Backend::OutOfMemory(_) => ErrorKind::OutOfMemory,
            Backend::Compile(_) => ErrorKind::Compile,
            Backend::Call(_) => ErrorKind::Driver,
            Backend::Hazard(_) => ErrorKind::Hazard,
            Backend::Lost(_) => ErrorKind::DeviceLost,
        };
        Self::new(kind, error)
    }

    #[cold]
    pub(crate) fn from_panic(payload: Box<dyn std::any::Any + Send>) -> Self {
        let text = payload.downcast_ref::<&str>().copied();
        let text = text.or(payload.downcast_ref::<String>().map(String::as_str));
        Self::new(ErrorKind::Panic, format_args!("panicked: {}", text.unwrap_or("with no message")))
    }

    /// A new, unseen error with `context` before the message.
    #[cold]
    pub(crate) fn within(&self, context: impl fmt::Display) -> Self {
        self.edited(|new| new.message = format!("{context}: {}", new.message))
    }

    /// A [summary](Self::summary) has the text of this many failures.
    pub(crate) const LISTED_MAX: usize = 10;

    /// The first of `failures`, which also tells of the others.
    pub(crate) fn summary(failures: Vec<Self>) -> Option<Self> {
        Self::summary_with_count(&failures, 0)
    }

    /// As [`summary`](Self::summary), where there were `unlisted` further failures.
    pub(crate) fn summary_with_count(failures: &[Self], unlisted: u64) -> Option<Self> {
        let (first, others) = failures.split_first()?;
        let (listed, counted) = others.split_at(others.len().min(Self::LISTED_MAX - 1));
        let mut postscript: String =
            listed.iter().map(|other| format!("\nand also: {other}")).collect();
        let more = unlisted + counted.len() as u64;
        if more > 0 {
            postscript += &format!("\nand {more} more");
        }
        Some(first.edited(|new| new.postscript += &postscript))
    }

    /// A new, unseen error with further lines at its end.
    #[cold]
    pub(crate) fn followed_by(&self, lines: String) -> Self {
        self.edited(|new| new.postscript = lines)
    }

    /// A new, unseen error that has a line.
    #[cold]
    pub(crate) fn or_at(&self, site: Site) -> Self {
        // A function that is passed by name, as to `map_err`, is called from the standard library.
        let site = Some(site).filter(|site| !site.file().ends_with("core/src/ops/function.rs"));
        self.edited(|new| new.site = new.site.or(site))
    }

    /// A new, unseen error with this line in place of its own.
    #[cold]
    pub(crate) fn at(&self, site: Site) -> Self {
        self.edited(|new| new.site = Some(site))
    }

    fn edited(&self, edit: impl FnOnce(&mut Details)) -> Self {
        let Details { kind, message, site, postscript, cause, .. } = &*self.0;
        let (message, cause, seen) = (message.clone(), cause.clone(), AtomicBool::new(false));
        let mut details = Details {
            kind: *kind,
            message,
            site: *site,
            postscript: postscript.clone(),
            cause,
            seen,
            passed_on: AtomicBool::new(false),
        };
        edit(&mut details);
        Self(Arc::new(details))
    }

    pub(crate) fn mark_seen(&self) {
        self.0.seen.store(true, Ordering::Relaxed);
    }

    pub(crate) fn passed_on(&self) -> Self {
        self.0.passed_on.store(true, Ordering::Relaxed);
        self.clone()
    }

    pub(crate) fn is_passed_on(&self) -> bool {
        self.0.passed_on.load(Ordering::Relaxed)
    }

    pub(crate) fn is_seen(&self) -> bool {
        self.0.seen.load(Ordering::Relaxed)
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// It is the same for an error and its clones.
    pub(crate) fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// Whether a clone of this error exists.
    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

/// Runs a user's or a vendor's code, and makes an error of its panic.
#[inline]
pub(crate) fn caught<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(Error::from_panic)
}

/// As [`caught`], for code that may also return an error.
#[inline]
pub(crate) fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    caught(work)?
}

/// So that `?` works on files inside an invocation.
impl From<std::io::Error> for Error {
    #[track_caller]
    fn from(error: std::io::Error) -> Self {
        Self::user(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        self.0.site.map_or(Ok(()), |site| write!(f, " (at {site})"))?;
        f.write_str(&self.0.postscript)
    }
}

/// As readable as `Display`, since `main` and `unwrap` print this one.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for Error {
    /// The message already holds the user's error, so the chain goes on from that one's source.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.cause.as_ref()?.source()
    }
}
