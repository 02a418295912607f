//! The callers' side of a device: what has been submitted, and to which buffers.
//!
//! One lock guards a device's ledger. Looking up an operation's hazards, taking its place in a
//! lane, noting its accesses and enqueuing it happen in one hold of that lock, which defines the
//! order of submission.
//!
//! `docs/architecture.md` has the order of all locks.

mod accounts;
mod buffers;
mod closed;
mod forgetting;
mod frees;
mod lanes;
mod loans;
mod ranges;
mod recorded;
mod report;
mod submit;
mod uses;
mod usual;

use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, OnceLock, Weak};

use crossbeam_utils::CachePadded;
use fencework_topology::Space;
use parking_lot::{Mutex, MutexGuard};

use accounts::PoolReport;
use buffers::Buffers;
pub(crate) use forgetting::{FailureAllowance, forget_failures};
use lanes::Lanes;
pub(crate) use lanes::{Class, Limits};
use loans::Loans;
pub(crate) use ranges::Ranges;
pub use report::MemoryStats;
pub(crate) use submit::{Call, Terms, foreign_argument, ordinal_buffer, unwritten};
pub use submit::{Use, Uses};
pub(crate) use uses::PendingUse;

use crate::counters::Traffic;
use crate::home::Home;
use crate::mailbox::{Bell, Busy, Reader};
use crate::mapping::Holdings;
use crate::stall::Doing;
use crate::timeline::{Timeline, TimelineSource, Wait};
use crate::{Error, ErrorKind, Fence, MemoryKind, Result};

/// What a device's callers and its actor share.
pub(crate) struct DeviceState {
    pub index: usize,
    pub space: Space,
    pub home: Arc<Home>,
    pub bell: Arc<Bell>,
    /// By kind.
    pub pools: [PoolReport; MemoryKind::POOLED.len()],
    pub timelines: TimelineSource,
    pub trims: Arc<Timeline>,
    pub holdings: OnceLock<Weak<Holdings>>,
    pub loans: Loans,
    pub doing: Doing,
    pub traffic: CachePadded<Traffic>,
    /// Held by a GPU's actor for each turn, and by whoever must keep it from the driver.
    pub turn: CachePadded<Mutex<()>>,
    /// Held while NCCL runs a call of several ranks, of which this is one.
    pub communicating: Mutex<()>,
    ledger: CachePadded<Mutex<Ledger>>,
}

pub(crate) struct Ledger {
    lanes: Lanes,
    buffers: Buffers,
    is_closed: bool,
    /// What recordings have been given to write, by key.
    withheld: Vec<(usize, Range<u64>)>,
    /// Scratch space for the operation being submitted.
    waits: Vec<Wait>,
}

/// A held ledger. The lanes that it wrote to while they were parked are rung after the unlock.
pub(crate) struct LedgerGuard<'a> {
    device: &'a DeviceState,
    ledger: std::mem::ManuallyDrop<MutexGuard<'a, Ledger>>,
}

impl DeviceState {
    pub fn new(
        index: usize,
        space: Space,
        home: &Arc<Home>,
        busy: &Arc<Busy>,
        limits: Limits,
        has_events: bool,
    ) -> Self {
        let (bell, trims) = (Arc::new(Bell::new(busy)), Arc::new(Timeline::new(home)));
        let ledger = Ledger {
            lanes: Lanes::new(home, &bell, &trims, limits, has_events),
            buffers: Buffers::new(home.tracer.as_ref().map(|tracer| tracer.caller_track(index))),
            is_closed: false,
            withheld: Vec::new(),
            waits: Vec::new(),
        };
        let (home, ledger) = (Arc::clone(home), CachePadded::new(Mutex::new(ledger)));
        let (pools, timelines, holdings) =
            (Default::default(), TimelineSource::new(&home), OnceLock::new());
        let (loans, turn, communicating) = Default::default();
        Self {
            index,
            space,
            home,
            bell,
            pools,
            timelines,
            trims,
            holdings,
            loans,
            doing: Doing::default(),
            traffic: CachePadded::default(),
            turn,
            communicating,
            ledger,
        }
    }

    #[inline]
    pub fn lock(&self) -> LedgerGuard<'_> {
        LedgerGuard { device: self, ledger: std::mem::ManuallyDrop::new(self.ledger.lock()) }
    }

    #[track_caller]
    pub fn check_open(&self) -> Result<()> {
        self.home.check_process()?;
        self.lock().check_open()
    }

    /// How many have been submitted, and how many have completed.
    pub fn operations(&self) -> (u64, u64) {
        if self.home.is_forked() { (0, 0) } else { self.lock().lanes.operations() }
    }

    /// Takes a lane for a user's stream.
    #[track_caller]
    pub fn open_stream(&self) -> Result<usize> {
        self.home.check_process()?;
        let mut ledger = self.lock();
        ledger.check_open()?;
        Ok(ledger.lanes.open_stream())
    }

    #[track_caller]
    pub fn room(&self, lane: Option<usize>, operations: usize, staged_bytes: u64) -> Result<Fence> {
        self.home.check_process()?;
        let Some(rooms) = self.lock().lanes.room(lane, operations as u64, staged_bytes) else {
            return Err(Error::here(
                ErrorKind::InvalidUse,
                format_args!("{operations} operations are more than the queue depth"),
            ));
        };
        Ok(Fence::all(rooms))
    }

    #[track_caller]
    pub fn open_group_lane(&self, is_simulated: bool) -> Result<usize> {
        let mut ledger = self.lock();
        ledger.check_open()?;
        Ok(ledger.lanes.open_for_group(is_simulated))
    }

    pub fn close_group_lane(&self, lane: usize) {
        if !self.home.is_forked() {
            self.lock().lanes.close_for_group(lane);
        }
    }

    pub fn close_stream(&self, lane: usize) {
        if !self.home.is_forked() {
            self.lock().lanes.close_stream(lane);
        }
    }

    /// The actor stops watching a lane whose `reader` has taken every message, unless more came.
    pub fn park(&self, lane: usize, reader: &mut Reader) -> bool {
        self.lock().lanes.park(lane, reader)
    }

    /// Refuses further work, and returns each lane's timeline with its last value.
    pub fn close(&self) -> Vec<(Arc<Timeline>, u64)> {
        let mut ledger = self.lock();
        ledger.is_closed = true;
        ledger.lanes.close()
    }
}

impl Ledger {
    pub fn lane_count(&self) -> usize {
        self.lanes.all().len()
    }

    pub fn lane(&self, index: usize) -> &lanes::Lane {
        &self.lanes.all()[index]
    }

    #[inline]
    #[track_caller]
    fn check_open(&self) -> Result<()> {
        if self.is_closed {
            return Err(Error::here(ErrorKind::ShutDown, "the runtime has shut down"));
        }
        Ok(())
    }
}

impl LedgerGuard<'_> {
    /// Neither rings while the other is held.
    #[inline(always)]
    fn unlock_with(self, other: Option<Self>) {
        if let Some(mut other) = other {
            let (bell, lanes) = (&other.device.bell, other.lanes.take_rings());
            drop((other, self));
            lanes.into_iter().for_each(|lane| bell.ring(lane));
        }
    }
}

impl Deref for LedgerGuard<'_> {
    type Target = Ledger;

    #[inline]
    fn deref(&self) -> &Ledger {
        &self.ledger
    }
}

impl DerefMut for LedgerGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Ledger {
        &mut self.ledger
    }
}

impl Drop for LedgerGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let ledger = unsafe { std::mem::ManuallyDrop::take(&mut self.ledger) };
        if !ledger.lanes.to_ring.is_empty() {
            unlock_and_ring(ledger, &self.device.bell);
        }
    }
}

#[cold]
fn unlock_and_ring(mut ledger: MutexGuard<'_, Ledger>, bell: &Bell) {
    let lanes = ledger.lanes.take_rings();
    drop(ledger);
    lanes.into_iter().for_each(|lane| bell.ring(lane));
}
