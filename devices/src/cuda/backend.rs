//! One logical device on a GPU: its context, streams and events.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::cublas::CudaBlas;
use cudarc::driver::sys::{self, CUevent, CUevent_flags, CUresult, CUstream, CUstream_flags};
use cudarc::driver::{CudaContext, CudaStream};

use super::capture::Executables;
use super::context::{bind, ignore_others_captures, retain_context};
use super::copier::{Copier, Job};
use super::kernels::Kernels;
use super::library::require_driver;
use super::memory::free_bytes;
use super::staging::Staging;
use super::status::{check, driver, driver_get};
use super::stopwatch::Stopwatch;
use super::transfer::Outbound;
use crate::{
    Backend, Event, Memory, MemoryKind, Registration, Result, STREAMS_MAX, Side, Stamp, StreamId,
    Streams, Transfer,
};

/// Left to the driver by default, for modules, kernels' stacks and libraries' workspaces.
const MARGIN_BYTES_MAX: u64 = 512 << 20;
/// The same, with NCCL. Each communicator takes from half a gibibyte to several, when it first connects.
const NCCL_MARGIN_BYTES_MAX: u64 = 6 << 30;

/// What to open.
#[derive(Clone, Debug)]
pub struct CudaConfig {
    /// The GPU's ordinal.
    pub gpu: usize,
    /// The GPUs that use this device's memory directly, its own among them, each once.
    pub readers: Vec<usize>,
    /// `None` takes an even share of the memory that is free, less a margin.
    pub capacity: Option<u64>,
    /// The most that such a share may be.
    pub default_capacity_max: u64,
    /// The managed kinds that may take more than the GPU has free.
    pub oversubscribable: Vec<MemoryKind>,
    /// How many logical devices share the GPU.
    pub shares: u64,
    /// Whether there are other GPUs or processes to communicate with.
    pub may_use_nccl: bool,
}

/// A logical device on a GPU. Opening it binds the GPU's primary context to the thread for good.
pub struct CudaBackend {
    // Dropped in this order, so that the context outlives all that was made in it.
    pub(super) executables: Executables,
    pub(super) outbound: HashMap<usize, Outbound>,
    /// Copies and fills of host memory alone that are under way, by their targets.
    pub(super) host_jobs: HashMap<u64, Job>,
    pub(super) streams: [Option<Stream>; STREAMS_MAX],
    pub(super) copier: Copier,
    events: Vec<OwnedEvent>,
    stopwatch: Stopwatch,
    spare_events: VecDeque<Arc<usize>>,
    pub(super) kernels: Kernels,
    pub(super) readers: Vec<usize>,
    capacity: u64,
    managed_capacity: u64,
    pub(super) oversubscribable: Vec<MemoryKind>,
    pub(super) context: Arc<CudaContext>,
}

pub(super) struct Stream {
    pub blas: Option<CudaBlas>,
    pub borrowed: Arc<CudaStream>,
    pub staging: Option<Staging>,
    pub records: u64,
    pub owned: OwnedStream,
}

impl CudaBackend {
    /// Opens the device. It takes no device memory yet.
    ///
    /// # Safety
    /// The backend takes its caller's word for the driver's handles. Each event that it is given is of
    /// a CUDA backend that is still open, and is its own unless it is only waited for. Its memories are
    /// given only addresses that they have reserved. No stream that it [lends](Self::call) is used after its drop.
    pub unsafe fn open(config: &CudaConfig) -> Result<Self> {
        require_driver()?;
        let context = retain_context(config.gpu)?;
        ignore_others_captures()?;
        let free = free_bytes()?;
        let (most, fraction) =
            if config.may_use_nccl { (NCCL_MARGIN_BYTES_MAX, 8) } else { (MARGIN_BYTES_MAX, 16) };
        let share = (free - most.min(free / fraction)) / config.shares;
        let capacity = config.capacity.unwrap_or(share.min(config.default_capacity_max));
        Ok(Self {
            executables: Executables::default(),
            outbound: HashMap::new(),
            host_jobs: HashMap::new(),
            streams: Default::default(),
            copier: Copier::default(),
            events: Vec::new(),
            stopwatch: Stopwatch::default(),
            spare_events: VecDeque::new(),
            kernels: Kernels::default(),
            readers: config.readers.clone(),
            capacity,
            // The two managed pools together stay within what is free.
            managed_capacity: capacity.min(share / 2),
            oversubscribable: config.oversubscribable.clone(),
            context,
        })
    }

    /// Makes the stream on first use.
    pub(super) fn stream(&mut self, id: StreamId) -> Result<&mut Stream> {
        Ok(match &mut self.streams[id.0] {
            Some(stream) => stream,
            unmade => {
                let owned = OwnedStream::new()?;
                // SAFETY: the stream is of this context, and outlives the calls that borrow it.
                let borrowed = unsafe { self.context.wrap_borrowed_stream(owned.0) };
                unmade.insert(Stream { blas: None, borrowed, staging: None, records: 0, owned })
            }
        })
    }

    fn unused_event(&mut self) -> Result<Arc<usize>> {
        if let Some(mut spare) = self.spare_events.pop_front() {
            // Another actor may hold a clone, and have yet to issue its wait.
            if Arc::get_mut(&mut spare).is_some() {
                return Ok(spare);
            }
            self.spare_events.push_back(spare);
        }
        let event = OwnedEvent::new()?;
        let handle = Arc::new(event.0 as usize);
        self.events.push(event);
        Ok(handle)
    }
}

impl Backend for CudaBackend {
    fn capacity(&self) -> u64 {
        self.capacity
    }

    fn managed_capacity(&self) -> u64 {
        self.managed_capacity
    }

    fn open_memory(&mut self, kind: MemoryKind) -> Result<Box<dyn Memory>> {
        self.memory_of(kind)
    }

    unsafe fn register(&mut self, address: u64, bytes: u64) -> Result<Registration> {
        // SAFETY: the same contract.
        unsafe { self.lock_pages(address, bytes) }
    }

    fn abandon(&mut self, target: Range<u64>) {
        self.host_jobs.retain(|address, _| !target.contains(address));
        let stagings =
            self.streams.iter_mut().flatten().filter_map(|stream| stream.staging.as_mut());
        stagings.for_each(|staging| staging.cancel_filling(&target));
    }

    unsafe fn copy(&mut self, stream: StreamId, transfer: Transfer) -> Result<u64> {
        // SAFETY: the same contract.
        unsafe { self.start_copy(stream, transfer) }
    }

    unsafe fn fill(
        &mut self,
        stream: StreamId,
        (side, at): (Side, u64),
        bytes: u64,
        pattern: &[u8],
    ) -> Result<bool> {
        // SAFETY: the same contract.
        unsafe {
            match side {
                Side::Gpu(_) => self.stream(stream)?.start_fill(at, bytes, pattern),
                _ => Ok(self.on_host(at, |copier| copier.fill(at, bytes, pattern))),
            }
        }
    }

    fn streams(&mut self) -> Option<&mut dyn Streams> {
        Some(self)
    }

    fn cuda(&mut self) -> Option<&mut CudaBackend> {
        Some(self)
    }
}

impl Streams for CudaBackend {
    fn record(&mut self, id: StreamId) -> Result<Event> {
        let handle = self.unused_event()?;
        let stream = self.stream(id)?;
        // SAFETY: the event and the stream are live, and of this context.
        unsafe { driver!(cuEventRecord(*handle as CUevent, stream.owned.0)) }?;
        stream.records += 1;
        Ok(Event { handle, stream: id, sequence: stream.records })
    }

    fn wait(&mut self, id: StreamId, event: &Event) -> Result<()> {
        let stream = self.stream(id)?.owned.0;
        // SAFETY: an event lives until its backend is dropped, which follows all devices' work.
        unsafe { hold(stream, event) }
    }

    fn query(&mut self, event: &Event) -> Result<bool> {
        // SAFETY: the event is one of ours, and so is live.
        match unsafe { sys::cuEventQuery(*event.handle as CUevent) } {
            CUresult::CUDA_ERROR_NOT_READY => return Ok(false),
            status => check("cuEventQuery", status)?,
        }
        let staging =
            self.streams[event.stream.0].as_mut().and_then(|stream| stream.staging.as_mut());
        Ok(staging.is_none_or(|staging| staging.release(event.sequence, &mut self.copier)))
    }

    fn recycle(&mut self, event: Event) {
        self.spare_events.push_back(event.handle);
    }

    fn stamp(&mut self, id: StreamId) -> Result<Stamp> {
        let stream = self.stream(id)?.owned.0;
        self.stopwatch.stamp(stream)
    }

    fn read(&mut self, stamp: Stamp, start: Instant) -> Result<Duration> {
        self.stopwatch.read(stamp).map(|time| time - start)
    }

    fn quiesce(&mut self) {
        self.host_jobs.clear();
        for stream in self.streams.iter_mut().flatten() {
            stream.owned.synchronize();
            // cudarc would panic when it failed to destroy this.
            std::mem::forget(stream.blas.take());
            stream.staging.iter_mut().for_each(Staging::abandon);
        }
        self.outbound.values().for_each(|outbound| outbound.stream.synchronize());
    }
}

impl Drop for CudaBackend {
    fn drop(&mut self) {
        self.outbound.clear();
        // Releasing another GPU's context has made that one current.
        _ = bind(&self.context);
    }
}

/// Makes later work on any stream follow one of a CUDA backend's events.
///
/// # Safety
/// The stream and the event's backend are live.
pub unsafe fn hold(stream: CUstream, event: &Event) -> Result<()> {
    // SAFETY: the same contract.
    unsafe { driver!(cuStreamWaitEvent(stream, *event.handle as CUevent, 0)) }
}

/// A stream of the context that was current when it was made.
pub(super) struct OwnedStream(pub CUstream);

impl OwnedStream {
    pub fn new() -> Result<Self> {
        // Any other kind would wait for the work that other libraries put on the default stream.
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the call takes plain values.
        unsafe { driver_get!(cuStreamCreate(flags)) }.map(Self)
    }

    /// A failure means that the context is dead, and then its work has stopped too.
    pub fn synchronize(&self) {
        // SAFETY: the stream is live.
        unsafe { sys::cuStreamSynchronize(self.0) };
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        // SAFETY: the stream is live, and this is its last use.
        unsafe { sys::cuStreamDestroy_v2(self.0) };
    }
}

/// An event of the context that was current when it was made.
pub(super) struct OwnedEvent(pub CUevent);

impl OwnedEvent {
    pub fn new() -> Result<Self> {
        Self::with(CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    /// Slower to wait for and to query.
    pub fn timed() -> Result<Self> {
        Self::with(CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn with(flags: CUevent_flags) -> Result<Self> {
        // SAFETY: the call takes plain values.
        unsafe { driver_get!(cuEventCreate(flags as u32)) }.map(Self)
    }
}

impl Drop for OwnedEvent {
    fn drop(&mut self) {
        // SAFETY: the event is live, and this is its last use.
        unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}
