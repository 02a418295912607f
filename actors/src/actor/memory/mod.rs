//! Serves the memory lane: allocations and frees in submission order, whatever streams are held.

mod registry;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use fencework_devices::{Backend, Growth, MemoryKind};
use registry::Registry;

use super::scheduler::Context;
use crate::error::{Site, caught};
use crate::ledger::DeviceState;
use crate::mailbox::{Arrival, LaneWaker, MEMORY_LANE, Placement, Reader, Request, SlotRef};
use crate::mapping::Holdings;
use crate::pool::{Block, Deferred, Gated, Need, Past, Pool, Room};
use crate::timeline::{Points, Timeline};
use crate::trace::Event;
use crate::{Error, ErrorKind, Result};

/// How much memory a device's pools may take and keep.
#[derive(Clone, Copy)]
pub(crate) struct Budgets {
    /// By kind.
    pub capacities: [Capacity; MemoryKind::POOLED.len()],
    pub release_threshold: u64,
}

/// The most bytes that a pool may have live.
#[derive(Clone, Copy)]
pub(crate) enum Capacity {
    Exactly(u64),
    /// What the backend offers for the kind, but no more than this.
    BackendsUpTo(u64),
}

impl Budgets {
    fn capacity(&self, kind: MemoryKind, backend: &dyn Backend) -> u64 {
        match self.capacities[kind as usize] {
            Capacity::Exactly(bytes) => bytes,
            Capacity::BackendsUpTo(most) if kind.is_managed() => {
                backend.managed_capacity().min(most)
            }
            Capacity::BackendsUpTo(most) => backend.capacity().min(most),
        }
    }
}

/// A pool, and what is published of it.
struct Served {
    pool: Pool,
    kind: MemoryKind,
    /// The charges of all that it has been asked for.
    asked: Room,
    has_changed: bool,
    /// The uses that keep it above the release threshold.
    excess: Deferred<()>,
}

pub(super) struct MemoryLane {
    timeline: Arc<Timeline>,
    pub reader: Reader,
    /// By kind.
    pools: [Option<Served>; MemoryKind::POOLED.len()],
    is_moving: bool,
    registry: Registry,
    trims: VecDeque<Deferred<()>>,
    release_threshold: u64,
    holdings: Option<Arc<Holdings>>,
    waker: Waker,
    device: Arc<DeviceState>,
}

impl MemoryLane {
    /// # Errors
    /// If a kind of memory that the device has cannot be opened.
    pub fn new(
        arrival: Arrival,
        backend: &mut dyn Backend,
        device: &Arc<DeviceState>,
        budgets: Budgets,
    ) -> Result<Self> {
        let pools = MemoryKind::POOLED.map(|kind| {
            let capacity = budgets.capacity(kind, backend);
            let memory = backend.open_memory(kind).map_err(Error::from_backend);
            let pool = memory.map(|memory| Pool::new(memory, capacity, device.timelines.clone()));
            device.pools[kind as usize]
                .geometry
                .get_or_init(|| pool.as_ref().map(Pool::geometry).map_err(Error::clone));
            pool.map(|pool| Served {
                pool,
                kind,
                asked: Room::default(),
                has_changed: true,
                excess: Deferred::new(Points::default(), ()),
            })
        });
        if let Some(cause) = pools
            .iter()
            .filter_map(|pool| pool.as_ref().err())
            .find(|cause| cause.kind() != ErrorKind::Unsupported)
        {
            return Err(cause.clone());
        }
        if device
            .geometry(MemoryKind::Device)
            .is_some_and(|geometry| geometry.growth == Growth::Whole)
        {
            tracing::warn!(
                "device {} lacks virtual memory, so its pool takes its whole capacity, and cannot move pages",
                device.index
            );
        }
        let holdings = Arc::default();
        device.holdings.get_or_init(|| Arc::downgrade(&holdings));
        let mut lane = Self {
            timeline: arrival.timeline,
            reader: arrival.reader,
            pools: pools.map(Result::ok),
            is_moving: false,
            registry: Registry::default(),
            trims: VecDeque::new(),
            release_threshold: budgets.release_threshold,
            holdings: Some(holdings),
            waker: Waker::from(Arc::new(LaneWaker {
                bell: Arc::clone(&device.bell),
                lane: MEMORY_LANE,
            })),
            device: Arc::clone(device),
        };
        lane.publish();
        Ok(lane)
    }

    /// Handles the requests that have come and the moves that are due, and returns how many.
    #[inline]
    pub fn serve(&mut self, context: &mut Context) -> u64 {
        self.reader.refresh();
        let before = self.reader.taken();
        while let Some(record) = self.reader.peek() {
            // SAFETY: this lane holds only requests, and each is moved out once.
            let request = unsafe {
                let request = record.cast::<Request>().read();
                self.reader.take();
                self.reader.oldest();
                self.reader.release();
                request
            };
            match request {
                Request::Place { slot, kind, bytes, need, site } => {
                    self.place(slot, kind, bytes, need, site, context)
                }
                Request::Free { slot, kind, past } => self.free(slot, kind, past, context),
                Request::Ungate { kind, number } => self.pool(kind).pool.ungate(number),
                Request::Register(request) => {
                    self.registry.register(*request, self.reader.taken(), context)
                }
                Request::Trim(uses) => self.trims.push_back(Deferred::new(uses, ())),
                Request::Load(load) => load.run(&mut *context.backend),
            }
        }
        let steps = self.reader.taken() - before
            + if self.is_moving { self.make_moves(context) } else { 0 };
        if steps > 0 {
            self.publish();
        }
        steps
    }

    #[inline]
    fn pool(&mut self, kind: MemoryKind) -> &mut Served {
        let served = self.pools[kind as usize]
            .as_mut()
            .expect("callers ask only for the pools that there are");
        served.has_changed = true;
        served
    }

    #[inline(never)]
    fn publish(&mut self) {
        for Served { pool, kind, asked, has_changed, .. } in self.pools.iter_mut().flatten() {
            if std::mem::take(has_changed) {
                let (figures, budget) =
                    (&self.device.pools[*kind as usize].figures, asked.plus(pool.headroom()));
                figures.budget[0].store(budget.bytes, Relaxed);
                figures.budget[1].store(budget.pages, Relaxed);
                figures.largest_free.store(pool.largest_free(), Relaxed);
                let (kind, bytes) = (*kind, pool.reserved_bytes());
                if let Some(tracer) = self
                    .device
                    .home
                    .tracer
                    .as_ref()
                    .filter(|_| figures.reserved.load(Relaxed) != bytes)
                {
                    tracer.actor_track(self.device.index).note(|time| Event::Reserved {
                        kind,
                        bytes,
                        time,
                    });
                }
                figures.reserved.store(bytes, Relaxed);
                figures
                    .peak_reserved
                    .store(figures.peak_reserved.load(Relaxed).max(pool.reserved_bytes()), Relaxed);
            }
        }
        self.timeline.completed.advance(self.reader.taken());
    }

    /// The pool's own panic is caught here, so that the slot is filled whatever happens.
    #[inline(never)]
    fn place(
        &mut self,
        slot: SlotRef,
        kind: MemoryKind,
        bytes: u64,
        need: Need,
        site: Site,
        context: &mut Context,
    ) {
        let (number, served) = (self.reader.taken(), self.pool(kind));
        served.asked = served.asked.plus(served.pool.geometry().charge(bytes));
        let block = caught(|| served.pool.allocate(bytes, need));
        self.is_moving |= served.pool.is_moving();
        let block =
            block.inspect_err(|panic| _ = context.fault.get_or_insert(panic.within("its pool")));
        let placement = match block.and_then(|block| block) {
            Ok(Block { piece, bytes, address, inherited, moves }) => {
                if let Some(simulated) = context.simulated() {
                    simulated.placed(address..address + bytes, number, site);
                }
                Placement { address, piece, number, inherited, moves, failure: None }
            }
            // A caller that waits for the answer adds the report itself. It asks again after
            // whatever the refusal inherits.
            Err(error) if need.gated == Gated::Any => {
                let inherited = caught(|| self.pool(kind).pool.uses_in_the_way(bytes));
                Placement { inherited: inherited.unwrap_or_default(), ..Placement::failed(error) }
            }
            Err(error) => {
                let error = error.within(format_args!(
                    "no {kind} memory for the {bytes} bytes allocated at {site}"
                ));
                Placement::failed(error.followed_by(self.device.describe_memory(kind)))
            }
        };
        // SAFETY: we are the owner's actor, and this is the slot's request.
        unsafe { slot.set(placement) };
    }

    #[inline(never)]
    fn free(&mut self, slot: SlotRef, kind: MemoryKind, mut past: Past, context: &mut Context) {
        // SAFETY: we placed it, and this is its free.
        let Placement { address, piece, number, inherited, failure: None, .. } =
            (unsafe { slot.get() })
        else {
            return;
        };
        // Any use has followed the earlier owners. With none, their fence passes on.
        if past.uses.is_empty() {
            past.uses.clone_from(inherited);
        }
        let address = match kind {
            MemoryKind::Registered => self.registry.free(*number, past.uses),
            _ => {
                self.pool(kind).pool.free(*piece, past);
                Some(*address)
            }
        };
        if let (Some(simulated), Some(address)) = (context.simulated(), address) {
            simulated.freed(address);
        }
    }

    #[cold]
    fn make_moves(&mut self, context: &mut Context) -> u64 {
        let mut made = 0;
        for served in self.pools.iter_mut().flatten() {
            served.has_changed = true;
            made += served.pool.make_moves(&self.waker).unwrap_or_else(|fault| {
                context.fault.get_or_insert(fault);
                1
            });
        }
        self.is_moving = self.pools.iter().flatten().any(|served| served.pool.is_moving());
        made
    }

    /// Gives back what is no longer needed. The bell rings when there may be more.
    pub fn tidy(&mut self, context: &mut Context, is_idle: bool) {
        let mut trimmed = 0;
        while self.trims.front_mut().is_some_and(|trim| trim.is_due(&self.waker)) {
            self.trims.pop_front();
            trimmed += 1;
        }
        self.registry.release(&self.waker, trimmed > 0);
        let mut has_released = false;
        for served in self.pools.iter_mut().flatten() {
            let kept = if trimmed > 0 { 0 } else { self.release_threshold };
            let mut is_due = trimmed > 0 || is_idle;
            while is_due && served.pool.reserved_bytes() > kept && context.lost.is_none() {
                let uses = served
                    .pool
                    .release_down_to(kept)
                    .map_err(|fault| context.fault.get_or_insert(fault));
                (served.has_changed, has_released) = (true, true);
                let uses = uses.ok().filter(|uses| trimmed == 0 && !uses.is_empty());
                is_due = uses.is_some_and(|uses| {
                    served.excess.renew(uses);
                    served.excess.is_due(&self.waker)
                });
            }
        }
        if has_released {
            self.publish();
        }
        if trimmed > 0 {
            self.device.trims.completed.advance(self.device.trims.completed.get() + trimmed);
        }
    }
}

impl Drop for MemoryLane {
    fn drop(&mut self) {
        let mappable = self.pools[1..].iter_mut().filter_map(Option::take);
        let memories = Vec::from_iter(mappable.map(|served| served.pool.into_memory()));
        if let Some(holdings) = self.holdings.take() {
            holdings.hand_over((memories, self.registry.take_all()));
        }
        self.pools[0] = None;
        self.device.pools.iter().for_each(|pool| pool.figures.reserved.store(0, Relaxed));
    }
}
