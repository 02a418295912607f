//! Buffers that have been dropped, and whose uses may not have completed.
//!
//! Whether a free is gated is decided here and not by the actor, which lags behind. So a signal from
//! the program takes effect at its own place in the order of submission.

use std::task::Waker;

use fencework_devices::MemoryKind;
use rustc_hash::FxHashMap;

use crate::Fence;
use crate::fence::Watch;
use crate::mailbox::SlotRef;
use crate::timeline::{Gate, Point, Points, Reminders};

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
    leaving: Leaving,
}

/// Any number of frees may be gated, for any time. So they are kept apart, where no call scans them.
#[derive(Default)]
pub(super) struct Frees {
    ungated: Vec<Leaving>,
    sweep_at: usize,
    /// By number.
    gated: FxHashMap<u64, GatedFree>,
    /// By kind.
    gated_bytes: [u64; MemoryKind::COUNT],
    /// The numbers of those whose gate may have opened. A signal adds them before it returns.
    reminders: Reminders,
    /// The frees that have ceased to be gated, and whose pools have yet to be told.
    unreported: Vec<(MemoryKind, u64)>,
    numbers: u64,
}

/// One of the gates that hold these uses.
#[cold]
fn gate_of(uses: &Points) -> Option<Fence> {
    let mut found = None;
    let mut note = |gate: &Gate| found.replace(gate.fence.clone()).is_none();
    uses.iter().any(|point| point.timeline.gates.find(point.value, &mut note));
    found
}

impl Frees {
    /// Returns the free's number, if it is gated. Slots that no work names any more go to `vacant`.
    #[inline]
    pub fn add(&mut self, leaving: Leaving, vacant: &mut Vec<SlotRef>) -> Option<u64> {
        if self.ungated.len() >= self.sweep_at {
            self.sweep_completed(vacant);
        }
        let may_be_gated = leaving.uses.iter().any(|point| point.timeline.gates.may_hold());
        if may_be_gated && let Some(gate) = gate_of(&leaving.uses) {
            self.numbers += 1;
            self.watch(self.numbers, leaving, &gate);
            return Some(self.numbers);
        }
        self.ungated.push(leaving);
        None
    }

    fn sweep_completed(&mut self, vacant: &mut Vec<SlotRef>) {
        self.ungated.retain(|Leaving { slot, uses, .. }| {
            let is_over = uses.iter().all(Point::is_complete);
            vacant.extend(is_over.then_some(*slot));
            !is_over
        });
        self.sweep_at = 2 * self.ungated.len() + SLOT_BATCH;
    }

    #[cold]
    fn watch(&mut self, number: u64, leaving: Leaving, gate: &Fence) {
        let watch = Watch::new(gate, &self.reminders.waker(number, Waker::noop()));
        if gate.is_resolved() {
            self.reminders.add(number);
        }
        self.gated_bytes[leaving.kind as usize] += leaving.bytes;
        self.gated.insert(number, GatedFree { _watch: watch, leaving });
    }

    /// Shows `report` the kind and the number of each free to a pool that has ceased to be gated.
    #[inline]
    pub fn take_ungated(&mut self, mut report: impl FnMut(MemoryKind, u64)) {
        if self.gated.is_empty() && self.unreported.is_empty() {
            return;
        }
        self.sweep_gated();
        for (kind, number) in self.unreported.drain(..) {
            report(kind, number);
        }
    }

    #[cold]
    fn sweep_gated(&mut self) {
        for number in self.reminders.take() {
            let Some(GatedFree { leaving, .. }) = self.gated.remove(&number) else { continue };
            self.gated_bytes[leaving.kind as usize] -= leaving.bytes;
            let next_gate = gate_of(&leaving.uses);
            if let Some(gate) = next_gate {
                self.watch(number, leaving, &gate);
                continue;
            }
            if leaving.kind != MemoryKind::Registered {
                self.unreported.push((leaving.kind, number));
            }
            self.ungated.push(leaving);
        }
    }

    /// What dropped buffers hold whose uses have not completed. Spent slots go to `vacant`.
    pub fn pending_bytes(&mut self, kind: MemoryKind, vacant: &mut Vec<SlotRef>) -> u64 {
        self.sweep_gated();
        self.sweep_completed(vacant);
        let ungated = self.ungated.iter().filter(|leaving| leaving.kind == kind);
        self.gated_bytes[kind as usize] + ungated.map(|leaving| leaving.bytes).sum::<u64>()
    }

    /// The uses of all frees that wait for no semaphore. Spent slots go to `vacant`.
    pub fn ungated_uses(&mut self, vacant: &mut Vec<SlotRef>) -> Points {
        self.sweep_completed(vacant);
        let mut uses = Points::default();
        for leaving in &self.ungated {
            uses.add_all(&leaving.uses);
        }
        uses
    }
}
