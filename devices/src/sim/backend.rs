//! One simulated device.
//!
//! Its data moves, and its host bodies run, when they are issued. That is an order which the waits
//! allow, if they are right, and the checker does not depend on it to find those that are missing.
//! Only completion follows the virtual clock.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};
use std::sync::Arc;

use parking_lot::Mutex;

use super::world::{Label, Unit};
use super::{Fault, Launch, Snapshot, World};
use crate::host::{HostBackend, PAGE_BYTES};
use crate::{Backend, Error, Event, Result, STREAMS_MAX, StreamId, Streams, Transfer};

/// Without data, each device has this many made-up addresses, above any that the process has.
const ADDRESS_BITS: u32 = 48;

/// A range that an operation uses.
#[derive(Clone, Debug)]
pub struct Touch {
    /// Its addresses.
    pub range: Range<u64>,
    /// The number that the buffer was placed with.
    pub buffer: u64,
    /// Whether the operation reads what is there.
    pub reads: bool,
    /// Whether it writes.
    pub writes: bool,
}

/// A device of a [`World`].
pub struct SimBackend {
    world: Arc<Mutex<World>>,
    index: usize,
    capacity: u64,
    memory: Option<HostBackend>,
    /// The operation that is being issued.
    current: Launch,
    /// Its write-only ranges.
    outputs: Vec<Range<u64>>,
}

impl SimBackend {
    /// Opens device `index`. Without data, it has addresses and no memory behind them.
    pub fn open(
        world: &Arc<Mutex<World>>,
        index: usize,
        capacity: u64,
        has_data: bool,
    ) -> Result<Self> {
        if capacity >> ADDRESS_BITS > 0 {
            return Err(Error::OutOfMemory(format!(
                "a simulated device has under 2^{ADDRESS_BITS} bytes"
            )));
        }
        let (memory, current) = (
            has_data.then(|| HostBackend::open(capacity)).transpose()?,
            Launch { name: "", device: index, bytes: 0 },
        );
        Ok(Self { world: Arc::clone(world), index, capacity, memory, current, outputs: Vec::new() })
    }

    /// The pool has given `range` to a buffer. `number` rises from each buffer to the next.
    pub fn placed(&mut self, range: Range<u64>, number: u64, site: &'static Location<'static>) {
        self.world.lock().devices[self.index]
            .buffers
            .insert(range.start, (range.end - range.start, number, site));
    }

    /// The buffer at `address` has been returned to the pool.
    pub fn freed(&mut self, address: u64) {
        assert!(
            self.world.lock().devices[self.index].buffers.remove(&address).is_some(),
            "a buffer was freed twice"
        );
    }

    /// An operation is about to be issued.
    ///
    /// # Errors
    /// [`Error::Hazard`] if the stream's waits do not make it safe.
    ///
    /// # Panics
    /// If [`Fault::ActorPanics`] is armed.
    pub fn begin(
        &mut self,
        stream: StreamId,
        name: &'static str,
        site: &'static Location<'static>,
        touches: impl Iterator<Item = Touch>,
    ) -> Result<()> {
        let (world, stream) = (&mut *self.world.lock(), self.index * STREAMS_MAX + stream.0);
        if take_fault(&mut world.devices[self.index].faults, |fault| fault == Fault::ActorPanics)
            .is_some()
        {
            resume_unwind(Box::new("an injected fault in the actor"));
        }
        world.check_alive(self.index)?;
        (self.current.name, self.current.bytes) = (name, 0);
        self.outputs.clear();
        world.order.begin();
        for Touch { range, buffer, reads, writes } in touches {
            self.current.bytes += range.end - range.start;
            self.outputs.extend((!reads && self.memory.is_some()).then(|| range.clone()));
            for is_write in [(reads, false), (writes, true)]
                .into_iter()
                .filter_map(|(does, kind)| does.then_some(kind))
            {
                let checked = world.order.access(
                    stream,
                    range.clone(),
                    is_write,
                    buffer,
                    &Label { name, site },
                );
                checked.map_err(|hazard| Error::Hazard(hazard.to_string()))?;
            }
        }
        Ok(())
    }

    /// The operation that has begun is a host body. Returns whether to run it.
    ///
    /// # Safety
    /// Its write-only ranges are mapped, and are its own to write.
    ///
    /// # Errors
    /// If [`Fault::KernelFails`] is armed for it.
    ///
    /// # Panics
    /// If [`Fault::KernelPanics`] is.
    pub unsafe fn launch(&mut self, stream: StreamId) -> Result<bool> {
        // The cost is the user's code, which may look at the clock, so it runs unlocked.
        let costs = self.world.lock().costs.clone();
        let cost =
            costs.map(|costs| catch_unwind(AssertUnwindSafe(|| costs(&self.current)))).transpose();
        let cost = cost
            .map_err(|_| Error::Call("the simulation's cost function panicked".into()))?
            .unwrap_or_default();
        let (world, own) = (&mut *self.world.lock(), self.current.name);
        let is_ours = |fault| matches!(fault, Fault::KernelFails(name) | Fault::KernelPanics(name) | Fault::KernelCrashes(name) if name == own);
        let device = &mut world.devices[self.index];
        let start = device.stream_ends[stream.0].max(world.now);
        match take_fault(&mut device.faults, is_ours) {
            Some(Fault::KernelFails(_)) => {
                return Err(Error::Call("an injected fault has refused the launch".into()));
            }
            Some(Fault::KernelPanics(_)) => {
                resume_unwind(Box::new("an injected fault in the kernel"))
            }
            Some(_) => world.lose(self.index, start),
            None => {}
        }
        world.occupy(self.index, stream.0, &[(self.index, Unit::Compute)], cost);
        // A body that does not write all that it promised to must not get away with old contents.
        // These bytes are NaN in every float.
        for output in &self.outputs {
            // SAFETY: promised by the caller.
            unsafe {
                (output.start as *mut u8).write_bytes(0xff, (output.end - output.start) as usize)
            };
        }
        Ok(self.memory.is_some())
    }
}

fn take_fault(faults: &mut Vec<Fault>, is_due: impl Fn(Fault) -> bool) -> Option<Fault> {
    Some(faults.remove(faults.iter().position(|&fault| is_due(fault))?))
}

impl Backend for SimBackend {
    fn base(&self) -> u64 {
        self.memory.as_ref().map_or((self.index as u64 + 1) << ADDRESS_BITS, Backend::base)
    }

    fn capacity(&self) -> u64 {
        self.capacity
    }

    fn page_bytes(&self) -> u64 {
        PAGE_BYTES
    }

    fn map(&mut self, offset: u64, bytes: u64) -> Result<()> {
        let world = &mut *self.world.lock();
        let (total, gpu) =
            (world.topology.devices()[self.index].memory_bytes, world.devices[self.index].gpu);
        let gpu = &mut world.devices[gpu];
        if (gpu.mapped_bytes + bytes).saturating_add(gpu.taken_bytes)
            > total.next_multiple_of(PAGE_BYTES)
        {
            return Err(Error::OutOfMemory(format!(
                "the GPU refused {bytes} bytes, since others hold its memory"
            )));
        }
        self.memory.as_mut().map_or(Ok(()), |memory| memory.map(offset, bytes))?;
        gpu.mapped_bytes += bytes;
        Ok(())
    }

    unsafe fn copy(&mut self, stream: StreamId, transfer: Transfer) -> Result<u64> {
        self.world.lock().occupy_with_copy(self.index, stream.0, &transfer);
        let Transfer { to: (_, to), bytes, .. } = transfer;
        // SAFETY: the same contract. An address that is not made up is that of a read's result.
        unsafe {
            match &mut self.memory {
                Some(memory) => return memory.copy(stream, transfer),
                None if to >> ADDRESS_BITS == 0 => (to as *mut u8).write_bytes(0, bytes as usize),
                None => {}
            }
        }
        Ok(bytes)
    }

    unsafe fn fill(
        &mut self,
        stream: StreamId,
        at: u64,
        bytes: u64,
        pattern: &[u8],
    ) -> Result<bool> {
        let world = &mut *self.world.lock();
        world.occupy(
            self.index,
            stream.0,
            &[(self.index, Unit::Compute)],
            world.memory_time(self.index, bytes),
        );
        // SAFETY: the same contract.
        self.memory
            .as_mut()
            .map_or(Ok(true), |memory| unsafe { memory.fill(stream, at, bytes, pattern) })
    }

    fn streams(&mut self) -> Option<&mut dyn Streams> {
        Some(self)
    }

    fn simulated(&mut self) -> Option<&mut SimBackend> {
        Some(self)
    }
}

/// An event's handle is its time, and its stream is counted through all devices.
fn decode(event: &Event) -> (u64, Snapshot) {
    (*event.handle as u64, Snapshot { stream: event.stream.0, call: event.sequence })
}

impl Streams for SimBackend {
    fn record(&mut self, stream: StreamId) -> Result<Event> {
        let world = &mut *self.world.lock();
        world.check_alive(self.index)?;
        let time = world.devices[self.index].stream_ends[stream.0].max(world.now);
        world.alarm(time, self.index);
        let Snapshot { stream, call } = world.order.record(self.index * STREAMS_MAX + stream.0);
        Ok(Event { handle: Arc::new(time as usize), stream: StreamId(stream), sequence: call })
    }

    fn wait(&mut self, stream: StreamId, event: &Event) -> Result<()> {
        let (world, (time, snapshot)) = (&mut *self.world.lock(), decode(event));
        world.check_alive(self.index)?;
        world.order.wait(self.index * STREAMS_MAX + stream.0, snapshot);
        let end = &mut world.devices[self.index].stream_ends[stream.0];
        *end = time.max(*end);
        Ok(())
    }

    fn query(&mut self, event: &Event) -> Result<bool> {
        let (world, (time, snapshot)) = (&mut *self.world.lock(), decode(event));
        world.check_alive(self.index)?;
        if time <= world.now {
            world.order.observe(snapshot);
        }
        Ok(time <= world.now)
    }

    fn recycle(&mut self, _: Event) {}

    fn quiesce(&mut self) {
        let order = &mut self.world.lock().order;
        (0..STREAMS_MAX)
            .for_each(|stream| order.observe(order.record(self.index * STREAMS_MAX + stream)));
    }
}
