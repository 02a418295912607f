//! Which points depend, however indirectly, on a signal that has not come.
//!
//! Such work may be held for as long as the user likes, so nothing unrelated may be put behind it:
//! neither a transfer on the same timeline, nor a new buffer in the memory that it uses.

use std::collections::VecDeque;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use crate::Fence;
use crate::error::Site;

/// A semaphore's value, or a choice among several.
#[derive(Clone)]
pub(crate) struct Gate {
    pub fence: Fence,
    /// The allocation that took gated memory, if that is the only reason for this gate.
    pub through: Option<Site>,
}

impl Gate {
    /// Whether `other` is open by the time that this one is.
    fn implies(&self, other: &Self) -> bool {
        let ((source, value), (other_source, other_value)) =
            (self.fence.identity(), other.fence.identity());
        source == other_source && value >= other_value
    }
}

impl fmt::Display for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(site) = self.through {
            write!(
                f,
                "the buffer allocated at {site} found room only in memory whose last user waits for "
            )?;
        }
        self.fence.describe_gate(f)
    }
}

/// The closed gates of one operation, of which none implies another.
#[derive(Default)]
pub(crate) struct GateSet(Vec<Gate>);

impl GateSet {
    pub fn add(&mut self, gate: Gate) {
        if !self.implies(&gate) {
            self.0.retain(|known| !gate.implies(known));
            self.0.push(gate);
        }
    }

    pub fn implies(&self, gate: &Gate) -> bool {
        self.0.iter().any(|known| known.implies(gate))
    }
}

impl std::ops::Deref for GateSet {
    type Target = [Gate];

    fn deref(&self) -> &[Gate] {
        &self.0
    }
}

/// The gates of one stream's timeline. A gate holds every value from the one that it was added at.
#[derive(Default)]
pub(crate) struct Gates {
    any: AtomicBool,
    /// One list for each semaphore. Along a list, both our values and the semaphore's rise.
    lists: Mutex<Vec<VecDeque<(u64, Gate)>>>,
}

impl Gates {
    /// `false` proves that no point is gated.
    #[inline]
    pub fn may_hold(&self) -> bool {
        self.any.load(Ordering::Acquire)
    }

    pub fn add(&self, from: u64, gates: GateSet) {
        let mut lists = self.lists.lock();
        Self::prune(&mut lists);
        for gate in gates.0 {
            let source = gate.fence.identity().0;
            match lists.iter_mut().find(|list| list[0].1.fence.identity().0 == source) {
                Some(list) if list.back().is_some_and(|(_, last)| last.implies(&gate)) => {}
                Some(list) => list.push_back((from, gate)),
                None => lists.push(VecDeque::from([(from, gate)])),
            }
        }
        self.any.store(true, Ordering::Release);
    }

    /// Adds the closed gates that hold `value` to `set`.
    #[inline]
    pub fn collect(&self, value: u64, through: Option<Site>, set: &mut GateSet) {
        if self.may_hold() {
            self.collect_closed(value, through, set);
        }
    }

    #[cold]
    fn collect_closed(&self, value: u64, through: Option<Site>, set: &mut GateSet) {
        let mut lists = self.lists.lock();
        Self::prune(&mut lists);
        self.any.store(!lists.is_empty(), Ordering::Release);
        for list in lists.iter() {
            if let Some(latest) = list.partition_point(|(from, _)| *from <= value).checked_sub(1) {
                let Gate { fence, through: earlier } = list[latest].1.clone();
                set.add(Gate { fence, through: through.or(earlier) });
            }
        }
    }

    /// A gate may hold this very timeline, so shutdown breaks the cycle.
    pub fn clear(&self) {
        let lists = std::mem::take(&mut *self.lists.lock());
        drop(lists);
    }

    fn prune(lists: &mut Vec<VecDeque<(u64, Gate)>>) {
        lists.retain_mut(|list| {
            while list.front().is_some_and(|(_, gate)| gate.fence.is_resolved()) {
                list.pop_front();
            }
            !list.is_empty()
        });
    }
}
