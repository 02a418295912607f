//! Buffers that have been dropped, and whose uses may not have completed.
//!
//! Whether a free is gated is decided here and not by the actor, which lags behind. So a signal from
//! the program takes effect at its own place in the order of submission.

use std::sync::Arc;
use std::task::{Wake, Waker};

use fencework_devices::MemoryKind;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::fence::Watch;
use crate::mailbox::SlotRef;
use crate::timeline::{Point, Points};

/// Slots are checked and handed back in batches of at least this many.
const SLOT_BATCH: usize = 64;

pub(super) struct Leaving {
    pub slot: SlotRef,
    pub kind: MemoryKind,
    pub bytes: u64,
    pub uses: Points,
}

struct GatedFree {
    /// It is on one of the gates that hold the free.
    _watch: Watch,
    kind: MemoryKind,
    uses: Points,
}

/// Lists a gated free to be looked at again, once the gate that it watches may have opened.
struct Reminder {
    number: u64,
    reminded: Arc<Mutex<Vec<u64>>>,
}

impl Wake for Reminder {
    fn wake(self: Arc<Self>) {
        self.reminded.lock().push(self.number);
    }
}

#[derive(Default)]
pub(super) struct Frees {
    leaving: Vec<Leaving>,
    sweep_at: usize,
    /// By number.
    gated: FxHashMap<u64, GatedFree>,
    /// The numbers of those whose gate may have opened. A signal adds them before it returns.
    reminded: Arc<Mutex<Vec<u64>>>,
    numbers: u64,
}

impl Frees {
    /// Returns the free's number, if it is gated. Slots that no work names any more go to `vacant`.
    #[inline]
    pub fn add(&mut self, leaving: Leaving, vacant: &mut Vec<SlotRef>) -> Option<u64> {
        if self.leaving.len() >= self.sweep_at {
            self.leaving.retain(|Leaving { slot, uses, .. }| {
                let is_over = uses.iter().all(Point::is_complete);
                vacant.extend(is_over.then_some(*slot));
                !is_over
            });
            self.sweep_at = 2 * self.leaving.len() + SLOT_BATCH;
        }
        let may_be_gated = leaving.kind != MemoryKind::Registered
            && leaving.uses.iter().any(|point| point.timeline.gates.may_hold());
        let number = may_be_gated.then(|| {
            self.numbers += 1;
            self.watch(self.numbers, leaving.kind, leaving.uses.clone()).then_some(self.numbers)
        });
        self.leaving.push(leaving);
        number.flatten()
    }

    /// Whether a gate holds the uses.
    #[cold]
    fn watch(&mut self, number: u64, kind: MemoryKind, uses: Points) -> bool {
        let mut found = None;
        let mut note = |gate: &crate::timeline::Gate| found.replace(gate.fence.clone()).is_none();
        uses.iter().any(|point| point.timeline.gates.find(point.value, &mut note));
        let Some(gate) = found else { return false };
        let reminder =
            Waker::from(Arc::new(Reminder { number, reminded: Arc::clone(&self.reminded) }));
        let watch = Watch::new(&gate, &reminder);
        if gate.is_resolved() {
            reminder.wake();
        }
        self.gated.insert(number, GatedFree { _watch: watch, kind, uses });
        true
    }

    /// Shows `report` the kind and the number of each free that has ceased to be gated.
    #[inline]
    pub fn take_ungated(&mut self, report: impl FnMut(MemoryKind, u64)) {
        if !self.gated.is_empty() {
            self.sweep_gated(report);
        }
    }

    #[cold]
    fn sweep_gated(&mut self, mut report: impl FnMut(MemoryKind, u64)) {
        let mut numbers = std::mem::take(&mut *self.reminded.lock());
        numbers.sort_unstable();
        numbers.dedup();
        for number in numbers {
            let Some(GatedFree { kind, uses, .. }) = self.gated.remove(&number) else { continue };
            if !self.watch(number, kind, uses) {
                report(kind, number);
            }
        }
    }

    pub fn pending_bytes(&self, kind: MemoryKind) -> u64 {
        let is_pending = |leaving: &&Leaving| {
            leaving.kind == kind && !leaving.uses.iter().all(Point::is_complete)
        };
        self.leaving.iter().filter(is_pending).map(|leaving| leaving.bytes).sum()
    }

    /// The uses of all frees that wait for no semaphore.
    pub fn ungated_uses(&self) -> Points {
        let mut uses = Points::default();
        for leaving in
            self.leaving.iter().filter(|leaving| !leaving.uses.iter().any(Point::is_gated))
        {
            uses.add_all(&leaving.uses);
        }
        uses
    }
}
