//! The callers' record of each buffer, and the admission of new ones.
//!
//! A request that fits the pool's headroom is admitted on the spot, and reaches the pool only with
//! the buffer's first use, when the stream that needs it is known. Any other request is put to the
//! actor, which answers without waiting for any fence.

use std::mem;
use std::panic::Location;
use std::sync::atomic::Ordering;

use slab::Slab;

use super::ranges::{Ranges, Span};
use super::{DeviceState, Ledger, PoolReport, Use};
use crate::error::Site;
use crate::mailbox::{Request, SlotRef, SlotStore};
use crate::pool::{ALIGNMENT, Need};
use crate::timeline::Point;
use crate::{Error, ErrorKind, Fence, Result};

/// A device's memory, in bytes. Each buffer counts with its size rounded up to 256.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// The most that may be live.
    pub capacity: u64,
    /// What buffers that have not been dropped hold. It does not depend on the device's progress.
    pub live: u64,
    /// The highest that `live` has been.
    pub peak_live: u64,
    /// What the pool has taken from the driver or the system, in whole pages.
    pub reserved: u64,
}

pub(super) struct Allocation {
    pub ranges: Ranges,
    pub state: State,
    pub site: Site,
    /// Of the elements, and of the block, which is padded.
    pub used_bytes: u64,
    bytes: u64,
    /// The buffers that are parts of it.
    owners: usize,
}

#[derive(Clone, Copy)]
pub(super) enum State {
    /// Admitted, and at this index of `unplaced`.
    Unplaced(usize),
    /// Sent to the pool as the request `at`. If `is_answered`, its slot can be read.
    Placed { slot: SlotRef, at: Point, is_answered: bool },
}

#[derive(Default)]
pub(super) struct Buffers {
    pub allocations: Slab<Allocation>,
    unplaced: Vec<usize>,
    slots: SlotStore,
    /// All the bytes that the pool has been or will be asked for, wrapping.
    promised: u64,
    /// A stale copy of the pool's.
    budget: u64,
    live: u64,
    peak_live: u64,
}

impl Buffers {
    /// The argument's slot and span, if it has been used with just this range before.
    #[inline(always)]
    pub fn span(&mut self, argument: &Use<'_>) -> Option<(SlotRef, &mut Span)> {
        let Allocation { state: State::Placed { slot, .. }, ranges, .. } =
            self.allocations.get_mut(argument.region.key)?
        else {
            return None;
        };
        Some((*slot, ranges.exactly(argument.range())?))
    }

    #[inline(always)]
    pub fn is_fresh(&self, argument: &Use<'_>) -> bool {
        matches!(
            self.allocations.get(argument.region.key),
            Some(Allocation { state: State::Unplaced(_), .. })
        )
    }

    fn is_within_budget(&self) -> bool {
        self.budget.wrapping_sub(self.promised).cast_signed() >= 0
    }

    fn unlist(&mut self, index: usize) {
        self.unplaced.swap_remove(index);
        if let Some(&moved) = self.unplaced.get(index) {
            self.allocations[moved].state = State::Unplaced(index);
        }
    }
}

impl Ledger {
    fn place_admitted(&mut self, except: Option<usize>, pool: &PoolReport) {
        for key in self.buffers.unplaced.clone() {
            if Some(key) != except && self.buffers.allocations[key].bytes > 0 {
                self.place(key, Need::Admitted(None), pool);
            }
        }
    }

    /// Asks the pool for the buffer's block, unless that has been done.
    #[inline]
    pub(super) fn place(&mut self, key: usize, need: Need, pool: &PoolReport) -> (SlotRef, Point) {
        let buffers = &mut self.buffers;
        match buffers.allocations[key].state {
            State::Placed { slot, at, .. } => (slot, at),
            State::Unplaced(index) => {
                buffers.unlist(index);
                if buffers.slots.vacant.is_empty() {
                    mem::swap(&mut buffers.slots.vacant, &mut pool.vacated.lock());
                }
                let (slot, allocation) = (buffers.slots.take(), &mut buffers.allocations[key]);
                let at = self.lanes.request(Request::Place {
                    slot,
                    bytes: allocation.bytes,
                    need,
                    site: allocation.site,
                });
                allocation.state = State::Placed { slot, at, is_answered: false };
                (slot, at)
            }
        }
    }
}

impl DeviceState {
    /// Makes the record of an unwritten buffer, and returns its key.
    #[inline]
    #[track_caller]
    pub fn allocate(&self, elements: usize, element_bytes: usize) -> Result<usize> {
        self.home.check_caller()?;
        let wanted = elements as u128 * element_bytes as u128;
        let bytes = wanted.next_multiple_of(ALIGNMENT.into());
        let mut ledger = self.lock();
        ledger.check_open()?;
        let buffers = &mut ledger.buffers;
        if bytes > (self.pool.capacity.load(Ordering::Relaxed) - buffers.live).into() {
            return Err(self.out_of_memory(wanted, buffers.live, None));
        }
        let (bytes, site) = (bytes as u64, Location::caller());
        let state = State::Unplaced(buffers.unplaced.len());
        let key = buffers.allocations.insert(Allocation {
            ranges: Ranges::Unwritten,
            state,
            site,
            used_bytes: wanted as u64,
            bytes,
            owners: 1,
        });
        buffers.unplaced.push(key);
        buffers.live += bytes;
        buffers.promised = buffers.promised.wrapping_add(bytes);
        if !buffers.is_within_budget() {
            buffers.budget = self.pool.budget.load(Ordering::Relaxed);
            if bytes > 0 && !buffers.is_within_budget() {
                return self.ask_actor(ledger, key, wanted);
            }
        }
        buffers.peak_live = buffers.peak_live.max(buffers.live);
        Ok(key)
    }

    #[cold]
    #[track_caller]
    fn ask_actor(
        &self,
        mut ledger: super::LedgerGuard<'_>,
        key: usize,
        wanted: u128,
    ) -> Result<usize> {
        // Those admitted earlier go first, while their headroom is still there.
        ledger.place_admitted(Some(key), &self.pool);
        let (slot, at) = ledger.place(key, Need::Asked, &self.pool);
        let answered = ledger.lanes.requests_handled();
        drop(ledger);
        answered.settle(None)?;
        // SAFETY: the placement has been published, and only we could free the buffer.
        if let Some(cause) = unsafe { slot.get() }.failure.clone() {
            self.release(key);
            return Err(self.out_of_memory(wanted, self.memory().live, Some(cause)));
        }
        let buffers = &mut self.lock().buffers;
        buffers.allocations[key].state = State::Placed { slot, at, is_answered: true };
        buffers.peak_live = buffers.peak_live.max(buffers.live);
        Ok(key)
    }

    #[cold]
    #[track_caller]
    fn out_of_memory(&self, wanted: u128, live: u64, cause: Option<Error>) -> Error {
        let (index, capacity) = (self.index, self.pool.capacity.load(Ordering::Relaxed));
        let padded = wanted.next_multiple_of(ALIGNMENT.into());
        let rounded =
            if padded == wanted { String::new() } else { format!(" ({padded} once aligned)") };
        let summary = format!(
            "device {index} has no room for {wanted} bytes{rounded}, with {live} of its {capacity} bytes live"
        );
        match cause {
            Some(cause) => cause.within(summary).or_at(Location::caller()),
            None => Error::here(ErrorKind::OutOfMemory, summary),
        }
    }

    /// The buffer gains `more` owners, each of which will release it.
    pub fn share(&self, key: usize, more: usize) {
        if !self.home.is_forked() {
            self.lock().buffers.allocations[key].owners += more;
        }
    }

    /// An owner is gone. With the last, the pool is sent the block, and the fence of all its uses.
    #[inline]
    pub fn release(&self, key: usize) {
        if self.home.is_forked() {
            return;
        }
        let mut guard = self.lock();
        let Ledger { buffers, lanes, is_closed, .. } = &mut *guard;
        let allocation = &mut buffers.allocations[key];
        allocation.owners -= 1;
        if allocation.owners > 0 {
            return;
        }
        buffers.live -= allocation.bytes;
        match allocation.state {
            State::Unplaced(index) => {
                buffers.promised = buffers.promised.wrapping_sub(allocation.bytes);
                buffers.unlist(index);
            }
            State::Placed { slot, .. } if !*is_closed => {
                lanes.request(Request::Free { slot, uses: allocation.ranges.uses() });
            }
            State::Placed { .. } => {}
        }
        buffers.allocations.remove(key);
    }

    /// Sends the pool every buffer that has not been used yet.
    #[track_caller]
    pub fn place_admitted(&self) -> Result<()> {
        self.home.check_caller()?;
        let mut ledger = self.lock();
        ledger.check_open().map(|()| ledger.place_admitted(None, &self.pool))
    }

    /// Sends a request to the actor, and returns a fence for its having been handled.
    #[track_caller]
    pub fn request(&self, request: Request) -> Result<Fence> {
        self.home.check_caller()?;
        let mut ledger = self.lock();
        ledger.check_open()?;
        ledger.lanes.request(request);
        Ok(ledger.lanes.requests_handled())
    }

    pub fn memory(&self) -> MemoryStats {
        // In a forked child, the lock may be held by a thread that is not there.
        let ledger = (!self.home.is_forked()).then(|| self.lock());
        let (live, peak_live) =
            ledger.map_or((0, 0), |ledger| (ledger.buffers.live, ledger.buffers.peak_live));
        MemoryStats {
            capacity: self.pool.capacity.load(Ordering::Relaxed),
            live,
            peak_live,
            reserved: self.pool.mapped_bytes.load(Ordering::Relaxed),
        }
    }
}
