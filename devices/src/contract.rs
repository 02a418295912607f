use std::sync::Arc;

use fencework_topology::{Route, Space};

use crate::Result;
use crate::cuda::CudaBackend;
use crate::sim::SimBackend;

/// Real streams of one device. CUDA has eight hardware queues by default, and streams beyond
/// those wait for each other.
pub const STREAMS_MAX: usize = 8;

/// A real stream of one device, below [`STREAMS_MAX`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamId(pub usize);

/// A position in a stream. Any device of the same backend may wait for it, and its owner does not
/// record it again while a clone exists.
#[derive(Clone, Debug)]
pub struct Event {
    pub(crate) handle: Arc<usize>,
    pub(crate) stream: StreamId,
    /// Counts the records on `stream`, so one event's completion proves that of the earlier ones.
    pub(crate) sequence: u64,
}

/// A copy between two ranges, of which at least one is in the backend's own space.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// The source's space and first address.
    pub from: (Space, u64),
    /// The destination's space and first address.
    pub to: (Space, u64),
    /// The length, which is not zero.
    pub bytes: u64,
    /// Matters only between two GPU devices.
    pub route: Route,
    /// Whether this is the rest of a transfer that has been started in part.
    pub continues: bool,
}

/// One device, as its actor sees it. It stays on the thread that opened it.
///
/// Work on one stream takes effect in the order of the calls. Dropping a backend releases its
/// memory, so all work on every device that touches that memory must have completed.
pub trait Backend {
    /// The first address of the reserved range.
    fn base(&self) -> u64;

    /// The bytes that the device may use. The reserved range covers this, rounded up to pages.
    fn capacity(&self) -> u64;

    /// The unit of [`map`](Self::map).
    fn page_bytes(&self) -> u64;

    /// Backs whole, so far unmapped pages of the reserved range with memory. They are usable on
    /// return, by this device and its peers. On failure nothing has changed.
    fn map(&mut self, offset: u64, bytes: u64) -> Result<()>;

    /// Starts a transfer, or one piece of a staged one, and returns how many bytes that is. Zero
    /// means that staging memory is full: a query that finds a later event complete frees it.
    ///
    /// A host source has been read on return. A host destination has been written once a query
    /// reports a later event of `stream` as complete.
    ///
    /// # Safety
    /// The ranges are mapped, do not overlap, and see no conflicting use until the copy completes.
    unsafe fn copy(&mut self, stream: StreamId, transfer: Transfer) -> Result<u64>;

    /// Starts to repeat `pattern` over a range, or returns `false`, having done nothing, when
    /// staging memory is short.
    ///
    /// # Safety
    /// The range is mapped, aligned for the pattern's type, a positive multiple of the pattern's
    /// length, and sees no other use until the fill completes.
    unsafe fn fill(
        &mut self,
        stream: StreamId,
        at: u64,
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

    /// Gives up on the device: on return, none of its work touches any memory again.
    fn quiesce(&mut self);
}
