//! Finds the operations that use a buffer, for a caller that gives its memory to someone else.

use std::sync::Arc;

use super::buffers::State;
use super::{Class, DeviceState};
use crate::Fence;
use crate::buffer::Region;
use crate::mailbox::Mode;
use crate::timeline::{Point, Timeline};

/// An operation that had not completed when it was found.
pub(crate) struct PendingUse {
    pub device: usize,
    pub lane: usize,
    pub timeline: Arc<Timeline>,
    pub value: u64,
    pub is_collective: bool,
}

impl PendingUse {
    /// A fence for its completion, without its failure.
    pub fn ending(&self) -> Fence {
        Fence::completion(Arc::clone(&self.timeline), self.value)
    }

    /// Whether a closed gate keeps the operation from being issued. A rank's part in a collective
    /// is issued without waiting for the other ranks, so their gate does not count.
    pub fn is_held_back(&self) -> bool {
        self.timeline
            .gates
            .find(self.value, |gate| !self.is_collective || !gate.fence.is_group_gate())
    }
}

impl DeviceState {
    /// A fence for each operation that last wrote or read a part of the region.
    pub fn last_uses(&self, region: &Region) -> Vec<Fence> {
        if self.home.is_forked() || region.bytes == 0 {
            return Vec::new();
        }
        let ledger = &mut *self.lock();
        let mut waits = Vec::new();
        ledger.buffers.allocations[region.key].ranges.hazards(
            region.range(),
            Mode::Update,
            &mut waits,
        );
        // The claims are made under the lock, before anything can forget these operations' failures.
        let fence_of = |Point { timeline, value }| {
            Fence::claimed(ledger.lanes.claims.add(timeline.to_arc(), value..=value), value)
        };
        waits.iter().map(|wait| wait.point).map(fence_of).collect()
    }

    /// Every operation on the buffer `key` that has not completed, among those of the runtime's
    /// `devices`. The caller owns the buffer, so no further one can be submitted.
    pub fn pending_uses(&self, key: usize, devices: &[Arc<Self>]) -> Vec<PendingUse> {
        let State::Placed { slot, .. } = self.lock().buffers.allocations[key].state else {
            return Vec::new();
        };
        let mut uses = Vec::new();
        for device in devices {
            let ledger = device.lock();
            let lanes = ledger.lanes.all().iter().enumerate();
            for (index, lane) in lanes.filter(|(_, lane)| lane.timeline.has_operations) {
                lane.for_each_pending(|value, operation| {
                    if operation.accesses.iter().any(|access| access.slot == Some(slot)) {
                        uses.push(PendingUse {
                            device: device.index,
                            lane: index,
                            timeline: Arc::clone(&lane.timeline),
                            value,
                            is_collective: operation.header().class == Class::Collective,
                        });
                    }
                });
            }
        }
        uses
    }
}
