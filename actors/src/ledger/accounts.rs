//! The admission of new buffers.
//!
//! A request that fits the pool's headroom is admitted on the spot, and reaches the pool only with
//! the buffer's first use, when the stream that needs it is known. Any other request is put to the
//! actor, which answers without waiting for any fence. The choice between the two affects where the
//! buffer goes, so it is never made on a headroom that is out of date and too small.

use std::panic::Location;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crossbeam_utils::CachePadded;
use fencework_devices::{MemoryKind, host};
use fencework_topology::Space;

use super::buffers::State;
use super::ranges::Ranges;
use super::{DeviceState, LedgerGuard};
use crate::mailbox::{Mode, Registering, Request, SlotRef};
use crate::pool::{ALIGNMENT, Geometry, Need, Room};
use crate::queue::Kept;
use crate::timeline::Point;
use crate::{Error, Fence, Result};

/// The callers' figures for one kind of memory.
#[derive(Default)]
pub(super) struct Account {
    pub live: u64,
    pub peak_live: u64,
    /// The charges of all that the pool has been or will be asked for.
    pub promised: Room,
    /// A stale copy of the pool's.
    budget: Room,
}

/// What the actor publishes about a pool.
#[derive(Default)]
pub(crate) struct PoolReport {
    /// Or why the device has no such pool. It is set before the device is first used.
    pub geometry: OnceLock<Result<Geometry>>,
    pub figures: CachePadded<PoolFigures>,
}

#[derive(Default)]
pub(crate) struct PoolFigures {
    /// The pool's headroom plus the charges of all that it has been asked for, in bytes and in
    /// pages. They never fall while a request could be admitted by them, so a stale copy is safe.
    pub budget: [AtomicU64; 2],
    pub reserved: AtomicU64,
    pub peak_reserved: AtomicU64,
    pub largest_free: AtomicU64,
}

/// Why the actor gave a buffer no memory.
pub(super) struct Refusal {
    cause: Error,
    /// The last uses of chunks that the pool must give back first, if there are such.
    retry_after: Option<Fence>,
}

fn fence_of(points: &[Point]) -> Fence {
    Fence::all(points.iter().map(|point| Fence::point(point.timeline.to_arc(), point.value)))
}

impl DeviceState {
    #[inline]
    pub fn geometry(&self, kind: MemoryKind) -> Option<&Geometry> {
        self.pools.get(kind as usize)?.geometry.get()?.as_ref().ok()
    }

    /// Makes the record of an unwritten buffer, and returns its key.
    #[inline]
    #[track_caller]
    pub fn allocate(
        &self,
        kind: MemoryKind,
        elements: usize,
        element_bytes: usize,
    ) -> Result<usize> {
        self.home.check_caller()?;
        if let Some(tracer) = &self.home.tracer {
            tracer.make_room_for(self.index);
        }
        let wanted = elements as u128 * element_bytes as u128;
        match self.try_allocate(kind, wanted) {
            Err(refusal) => self.allocate_without_loans(refusal, kind, wanted),
            key => key,
        }
    }

    #[inline]
    #[track_caller]
    pub(super) fn try_allocate(&self, kind: MemoryKind, wanted: u128) -> Result<usize> {
        let Some(geometry) = self.geometry(kind) else { return Err(self.no_such_pool(kind)) };
        let padded = wanted.next_multiple_of(ALIGNMENT.into());
        let mut has_caught_up = false;
        loop {
            let mut ledger = self.lock();
            ledger.check_open()?;
            let account = &mut ledger.buffers.accounts[kind as usize];
            if padded > (geometry.capacity - account.live).into() {
                Self::catch_up(ledger)?;
                return Err(self.out_of_memory(kind, wanted, None));
            }
            let (bytes, promised) =
                (padded as u64, account.promised.plus(geometry.charge(padded as u64)));
            let is_admitted = self.admits(account, kind, promised) || bytes == 0;
            if !is_admitted && !std::mem::replace(&mut has_caught_up, true) {
                Self::catch_up(ledger)?;
                continue;
            }
            account.promised = promised;
            let key = ledger.buffers.add(kind, wanted as u64, bytes, Location::caller());
            if is_admitted {
                ledger.buffers.accounts[kind as usize].note_peak();
                return Ok(key);
            }
            match self.ask_actor(ledger, key)? {
                Ok(key) => return Ok(key),
                Err(Refusal { retry_after: Some(uses), .. }) => uses.settle(None)?,
                Err(refusal) => return Err(self.out_of_memory(kind, wanted, Some(refusal.cause))),
            }
        }
    }

    /// Whether the pool has headroom for all that would then be `promised`.
    #[inline]
    pub(super) fn admits(&self, account: &mut Account, kind: MemoryKind, promised: Room) -> bool {
        account.budget.covers(promised) || {
            let budget = &self.pools[kind as usize].figures.budget;
            let [bytes, pages] = budget.each_ref().map(|part| part.load(Relaxed));
            account.budget = Room { bytes, pages };
            account.budget.covers(promised)
        }
    }

    /// Waits until the pools have seen every request so far.
    #[cold]
    #[track_caller]
    pub(super) fn catch_up(mut ledger: LedgerGuard<'_>) -> Result<()> {
        ledger.report_open_gates();
        let handled = ledger.lanes.requests_handled();
        drop(ledger);
        handled.settle(None)
    }

    #[cold]
    #[track_caller]
    fn ask_actor(&self, mut ledger: LedgerGuard<'_>, key: usize) -> Result<Result<usize, Refusal>> {
        // Those admitted earlier go first, while their headroom is still there.
        ledger.place_admitted(Some(key));
        let placed = ledger.place(key, Need::ASKED);
        self.await_answer(ledger, key, placed)
    }

    /// The outer error is the wait's, and the inner one is the pool's. A refused buffer is released.
    #[track_caller]
    pub(super) fn await_answer(
        &self,
        ledger: LedgerGuard<'_>,
        key: usize,
        (slot, at): (SlotRef, Point),
    ) -> Result<Result<usize, Refusal>> {
        Self::catch_up(ledger)?;
        // SAFETY: the placement has been published, and only we could free the buffer.
        let placement = unsafe { slot.get() };
        if let Some(cause) = placement.failure.clone() {
            let uses = &placement.inherited;
            let retry_after = (!uses.is_empty()).then(|| fence_of(uses));
            self.release(key);
            return Ok(Err(Refusal { cause, retry_after }));
        }
        let buffers = &mut self.lock().buffers;
        buffers.allocations[key].state = State::Placed { slot, at, is_answered: true };
        buffers.accounts[buffers.allocations[key].kind as usize].note_peak();
        Ok(Ok(key))
    }

    /// Places a new buffer, and learns whether it has got its pages. That takes the actor's answer,
    /// and the moves that bring them. A gated move is not awaited, and needs no new memory.
    #[track_caller]
    pub fn await_pages(&self, key: usize) -> Result<()> {
        let mut ledger = self.lock();
        ledger.check_open()?;
        if ledger.buffers.allocations[key].bytes == 0 {
            return Ok(());
        }
        let (slot, _) = ledger.place(key, Need::ADMITTED);
        // A host device's actor runs the kernels too, so a needless wait for it would be a long one.
        let is_real_host = self.space == Space::Host && self.home.engine.get().is_none();
        if is_real_host && !host::may_refuse_memory() {
            return Ok(());
        }
        Self::catch_up(ledger)?;
        // SAFETY: the placement has been published, and our caller holds the buffer.
        let placement = unsafe { slot.get() };
        let ungated =
            placement.moves.iter().map(|planned| planned.point).filter(|point| !point.is_gated());
        fence_of(&Vec::from_iter(ungated)).settle(None)?;
        let site = Location::caller();
        placement.lack().map_or(Ok(()), |cause| Err(cause.or_at(site)))
    }

    /// Makes the record of a buffer over memory that `owner` keeps valid, and returns its key. As in
    /// any buffer, offsets count from an aligned address, which here is the one before `address`.
    #[track_caller]
    pub fn register(&self, address: u64, bytes: u64, owner: Kept) -> Result<usize> {
        let (mut ledger, key, placed) = self.add_registered(address, bytes, owner, true)?;
        if bytes > 0 {
            ledger.buffers.allocations[key].ranges =
                Ranges::written(address % ALIGNMENT..address % ALIGNMENT + bytes);
        }
        let site = Location::caller();
        let refused = |Refusal { cause, .. }| {
            cause
                .within(format_args!("device {} cannot register {bytes} bytes", self.index))
                .or_at(site)
        };
        self.await_answer(ledger, key, placed)?.map_err(refused)
    }

    /// As `register`, for memory that the device can use as it is. Its uses wait for the actor, and this does not.
    #[track_caller]
    pub fn adopt(&self, address: u64, bytes: u64, owner: Kept) -> Result<usize> {
        let (mut ledger, key, (_, placed)) = self.add_registered(address, bytes, owner, false)?;
        if bytes > 0 {
            let start = address % ALIGNMENT;
            ledger.buffers.allocations[key].ranges.note(
                start..start + bytes,
                Mode::Overwrite,
                placed,
            );
        }
        Ok(key)
    }

    #[track_caller]
    fn add_registered(
        &self,
        address: u64,
        bytes: u64,
        owner: Kept,
        must_lock: bool,
    ) -> Result<(LedgerGuard<'_>, usize, (SlotRef, Point))> {
        self.home.check_caller()?;
        let (mut ledger, site) = (self.lock(), Location::caller());
        ledger.check_open()?;
        let key = ledger.buffers.add(MemoryKind::Registered, bytes, bytes, site);
        let placed = ledger.place_with(key, |slot, _| {
            Request::Register(Box::new(Registering {
                slot,
                address,
                bytes,
                owner,
                site,
                must_lock,
            }))
        });
        Ok((ledger, key, placed))
    }

    /// Sends the pool every buffer that has not been used yet.
    #[track_caller]
    pub fn place_admitted(&self) -> Result<()> {
        self.home.check_caller()?;
        let mut ledger = self.lock();
        ledger.check_open().map(|()| ledger.place_admitted(None))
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

    #[track_caller]
    pub fn trim(&self) -> Result<Fence> {
        self.home.check_caller()?;
        let mut ledger = self.lock();
        ledger.check_open()?;
        ledger.report_open_gates();
        let uses = ledger.buffers.ungated_uses();
        Ok(ledger.lanes.request_trim(uses))
    }
}

impl Account {
    #[inline]
    fn note_peak(&mut self) {
        self.peak_live = self.peak_live.max(self.live);
    }
}
