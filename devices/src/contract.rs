//! What every backend does for its actor.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fencework_topology::{Route, Space};

use crate::cuda::CudaBackend;
use crate::sim::SimBackend;
use crate::{Memory, MemoryKind, Registration, Result};

/// Real streams of one device. CUDA has eight hardware queues by default, and streams beyond
/// those wait for each other.
pub const STREAMS_MAX: usize = 8;

/// A real stream of one device, below [`STREAMS_MAX`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamId(pub usize);

impl StreamId {
    /// In place of a stream, for work on host memory alone. All that it follows has completed, and
    /// so has the work itself once the backend says that it has started.
    pub const HOST: Self = Self(STREAMS_MAX);
}

/// A position in a stream. Any device of the same backend may wait for it, and its owner does not
/// record it again while a clone exists.
#[derive(Clone, Debug)]
pub struct Event {
    pub(crate) handle: Arc<usize>,
    pub(crate) stream: StreamId,
    /// Counts the records on `stream`, so one event's completion proves that of the earlier ones.
    pub(crate) sequence: u64,
}

/// A moment in a stream, which is [read](Streams::read) once.
#[derive(Clone, Copy, Debug)]
pub struct Stamp(pub(crate) u64);

/// Where a range of memory lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// Host memory that no GPU can reach.
    Pageable,
    /// Host memory that every GPU can.
    Pinned,
    /// On the GPU with this ordinal.
    Gpu(usize),
}

impl Side {
    /// Of a buffer of this kind, on a device whose memory is `space`.
    #[inline]
    pub fn of(space: Space, kind: MemoryKind) -> Self {
        match space {
            Space::Gpu(_) if kind.is_on_host() => Self::Pinned,
            Space::Gpu(ordinal) => Self::Gpu(ordinal),
            _ => Self::Pageable,
        }
    }
}

/// A copy between two ranges, each on the host or on a GPU, which for one of them is the backend's.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// The source's side and first address.
    pub from: (Side, u64),
    /// The destination's side and first address.
    pub to: (Side, u64),
    /// The length, which is not zero.
    pub bytes: u64,
    /// Matters only between two GPU devices. It is never relayed, since that is two transfers.
    pub route: Route,
    /// The bytes before these, if this is the rest of a transfer that has been started in part.
    pub moved: u64,
}

/// One device, as its actor sees it. It stays on the thread that opened it.
///
/// Work on one stream takes effect in the order of the calls. A backend is dropped only once all
/// work on every device has completed.
pub trait Backend {
    /// The bytes of device memory that it may use.
    fn capacity(&self) -> u64;

    /// The bytes of each of the two managed kinds that it may use by default.
    fn managed_capacity(&self) -> u64 {
        self.capacity()
    }

    /// The memory for the pool of one of the [pooled](MemoryKind::POOLED) kinds. It holds nothing yet.
    fn open_memory(&mut self, kind: MemoryKind) -> Result<Box<dyn Memory>>;

    /// Lets the device use a range of the program's memory, which holds data and is not empty.
    ///
    /// # Safety
    /// The range is writable, and stays so until the result is dropped, which follows all work on it.
    unsafe fn register(&mut self, address: u64, bytes: u64) -> Result<Registration>;

    /// Starts a transfer, or one piece of it, and returns how many bytes that is. Zero means that
    /// staging memory is full, or that the host is still copying: ask again, or
    /// [`abandon`](Self::abandon) it.
    ///
    /// The bytes of a pageable source have been read on return. A host destination has been written
    /// once a query reports a later event of `stream` as complete. If both ranges are on the host,
    /// all that the copy follows has completed.
    ///
    /// # Safety
    /// The ranges are mapped, do not overlap, and see no conflicting use until the copy completes.
    unsafe fn copy(&mut self, stream: StreamId, transfer: Transfer) -> Result<u64>;

    /// A transfer into `target` that [`copy`](Self::copy) put off will not be asked for again. On
    /// return, its source is not being read.
    fn abandon(&mut self, _target: Range<u64>) {}

    /// Starts to repeat `pattern` over a range, or returns `false`, and must then be asked again.
    /// If the range is on the host, all that the fill follows has completed.
    ///
    /// # Safety
    /// The range is mapped, aligned for the pattern's type, a positive multiple of the pattern's
    /// length, and sees no other use until the fill completes.
    unsafe fn fill(
        &mut self,
        stream: StreamId,
        at: (Side, u64),
        bytes: u64,
        pattern: &[u8],
    ) -> Result<bool>;

    /// The device's streams, or `None` if all work has completed when its call returns.
    fn streams(&mut self) -> Option<&mut dyn Streams> {
        None
    }

    /// What only a simulated device needs to be told.
    fn simulated(&mut self) -> Option<&mut SimBackend> {
        None
    }

    /// What only a CUDA device can do.
    fn cuda(&mut self) -> Option<&mut CudaBackend> {
        None
    }
}

/// The ordering calls of a backend whose work completes later. Only `quiesce` blocks.
pub trait Streams {
    /// Marks the present end of `stream`.
    fn record(&mut self, stream: StreamId) -> Result<Event>;

    /// Makes later work on `stream` follow `event`, which may be another device's.
    fn wait(&mut self, stream: StreamId, event: &Event) -> Result<()>;

    /// Whether the work before one of this device's events has completed.
    fn query(&mut self, event: &Event) -> Result<bool>;

    /// Takes back one of this device's events, for a later record.
    fn recycle(&mut self, event: Event);

    /// Notes when the device reaches the present end of `stream`.
    fn stamp(&mut self, stream: StreamId) -> Result<Stamp>;

    /// When that was, after `start` or on a virtual clock. A later event of its stream has completed.
    fn read(&mut self, stamp: Stamp, start: Instant) -> Result<Duration>;

    /// Gives up on the device: on return, none of its work touches any memory again.
    fn quiesce(&mut self);
}
