//! Serves the memory lane: allocations and frees in submission order, whatever streams are held.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use fencework_devices::Backend;

use super::scheduler::Context;
use crate::Error;
use crate::error::{Site, caught};
use crate::ledger::PoolReport;
use crate::mailbox::{Arrival, Placement, Reader, Request, SlotRef};
use crate::pool::{Block, Need, Pool};
use crate::timeline::{Points, Timeline};

/// Slots are checked and handed back in batches of at least this many.
const SLOT_BATCH: usize = 64;

pub(super) struct MemoryLane {
    timeline: Arc<Timeline>,
    pub reader: Reader,
    pool: Pool,
    base: u64,
    /// All the bytes asked for, wrapping.
    asked: u64,
    /// Slots of freed buffers, with the uses that may still name them.
    leaving: Vec<(SlotRef, Points)>,
    sweep_at: usize,
}

impl MemoryLane {
    pub fn new(arrival: Arrival, backend: &dyn Backend, report: &PoolReport) -> Self {
        report.capacity.store(backend.capacity(), Ordering::Relaxed);
        let lane = Self {
            timeline: arrival.timeline,
            reader: arrival.reader,
            pool: Pool::new(backend.capacity(), backend.page_bytes()),
            base: backend.base(),
            asked: 0,
            leaving: Vec::new(),
            sweep_at: SLOT_BATCH,
        };
        lane.publish(report);
        lane
    }

    /// Handles the requests that have come, and returns how many.
    #[inline]
    pub fn serve(&mut self, context: &mut Context, report: &PoolReport) -> u64 {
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
                Request::Place { slot, bytes, need, site } => {
                    self.place(slot, bytes, need, site, context)
                }
                Request::Free { slot, uses } => self.free(slot, uses, context, report),
                Request::Load(load) => load.run(&mut *context.backend),
            }
        }
        let served = self.reader.taken() - before;
        if served > 0 {
            self.publish(report);
        }
        served
    }

    fn publish(&self, report: &PoolReport) {
        report.budget.store(self.asked.wrapping_add(self.pool.headroom()), Ordering::Relaxed);
        report.mapped_bytes.store(self.pool.mapped_bytes(), Ordering::Relaxed);
        self.timeline.completed.advance(self.reader.taken());
    }

    /// The pool's own panic is caught here, so that the slot is filled whatever happens.
    fn place(&mut self, slot: SlotRef, bytes: u64, need: Need, site: Site, context: &mut Context) {
        self.asked = self.asked.wrapping_add(bytes);
        let number = self.reader.taken();
        let mut map =
            |offset, bytes| context.backend.map(offset, bytes).map_err(Error::from_backend);
        let block = caught(|| self.pool.allocate(bytes, need, &mut map));
        let placement = match block
            .inspect_err(|panic| _ = context.fault.get_or_insert(panic.within("its pool")))
            .and_then(|block| block)
        {
            Ok(Block { offset, inherited }) => {
                Placement { address: self.base + offset, bytes, number, inherited, failure: None }
            }
            Err(error) => Placement { failure: Some(error), ..Placement::default() },
        };
        if let Some(simulated) = context.simulated().filter(|_| placement.failure.is_none()) {
            simulated.placed(placement.address..placement.address + bytes, number, site);
        }
        // SAFETY: we are the owner's actor, and this is the slot's request.
        unsafe { slot.set(placement) };
    }

    fn free(
        &mut self,
        slot: SlotRef,
        mut uses: Points,
        context: &mut Context,
        report: &PoolReport,
    ) {
        // SAFETY: we placed it, and this is its free.
        let placement = unsafe { slot.get() };
        // Any use has followed the earlier owners. With none, their fence passes on.
        if uses.is_empty() {
            uses.clone_from(&placement.inherited);
        }
        if placement.failure.is_none() {
            self.pool.free(placement.address - self.base, placement.bytes, uses.clone());
            if let Some(simulated) = context.simulated() {
                simulated.freed(placement.address);
            }
        }
        self.leaving.push((slot, uses));
        if self.leaving.len() >= self.sweep_at {
            let mut vacated = report.vacated.lock();
            self.leaving.retain(|(slot, uses)| {
                let is_over = uses.iter().all(|point| point.is_complete());
                if is_over {
                    vacated.push(*slot);
                }
                !is_over
            });
            self.sweep_at = 2 * self.leaving.len() + SLOT_BATCH;
        }
    }
}
