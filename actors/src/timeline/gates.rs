//! Which points depend, however indirectly, on a signal that has not come.
//!
//! Such work may be held for as long as the user likes, so nothing unrelated may be put behind it:
//! neither a transfer on the same timeline, nor a new buffer in the memory that it uses.

use std::collections::{BTreeMap, VecDeque};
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
    fn source(&self) -> usize {
        self.fence.identity().0
    }

    /// Whether `other`, of the same source, is open by the time that this one is.
    fn implies(&self, other: &Self) -> bool {
        self.fence.identity().1 >= other.fence.identity().1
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

/// The closed gates of one operation: the last to open of each source. It is boxed, since it is
/// nearly always empty, and even an empty tree is slow to drop.
#[derive(Default)]
#[expect(clippy::box_collection, reason = "see above")]
pub(crate) struct GateSet(Option<Box<BTreeMap<usize, Gate>>>);

impl GateSet {
    pub fn add(&mut self, gate: Gate) {
        if !self.implies(&gate) {
            self.0.get_or_insert_default().insert(gate.source(), gate);
        }
    }

    pub fn implies(&self, gate: &Gate) -> bool {
        self.0
            .as_ref()
            .and_then(|gates| gates.get(&gate.source()))
            .is_some_and(|known| known.implies(gate))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Gate> {
        self.0.iter().flat_map(|gates| gates.values())
    }
}

/// The gates of one stream's timeline. A gate holds every value from the one that it was added at.
#[derive(Default)]
pub(crate) struct Gates {
    any: AtomicBool,
    lists: Mutex<Lists>,
}

#[derive(Default)]
struct Lists {
    /// Along each list, both our values and the source's rise.
    by_source: BTreeMap<usize, VecDeque<(u64, Gate)>>,
    /// Additions until open gates are next swept out.
    credit: usize,
}

impl Lists {
    fn sweep(&mut self) {
        self.by_source.retain(|_, list| {
            while list.front().is_some_and(|(_, gate)| gate.fence.is_resolved()) {
                list.pop_front();
            }
            !list.is_empty()
        });
        self.credit = self.by_source.len();
    }
}

impl Gates {
    /// `false` proves that no point is gated.
    #[inline]
    pub fn may_hold(&self) -> bool {
        self.any.load(Ordering::Acquire)
    }

    pub fn add(&self, from: u64, gates: &GateSet) {
        let mut lists = self.lists.lock();
        match lists.credit.checked_sub(1) {
            Some(credit) => lists.credit = credit,
            None => lists.sweep(),
        }
        for gate in gates.iter() {
            let list = lists.by_source.entry(gate.source()).or_default();
            if !list.back().is_some_and(|(_, last)| last.implies(gate)) {
                list.push_back((from, gate.clone()));
            }
        }
        self.any.store(true, Ordering::Release);
    }

    /// Adds the closed gates that hold `value` to `set`.
    #[inline]
    pub fn collect(&self, value: u64, through: Option<Site>, set: &mut GateSet) {
        self.find(value, |Gate { fence, through: earlier }| {
            set.add(Gate { fence: fence.clone(), through: through.or(*earlier) });
            false
        });
    }

    /// Whether a closed gate that holds `value` is one that `is_wanted`.
    #[inline]
    pub fn find(&self, value: u64, mut is_wanted: impl FnMut(&Gate) -> bool) -> bool {
        self.may_hold() && self.find_closed(value, &mut is_wanted)
    }

    #[cold]
    fn find_closed(&self, value: u64, is_wanted: &mut dyn FnMut(&Gate) -> bool) -> bool {
        let (mut lists, mut has_open) = (self.lists.lock(), false);
        let is_found = lists.by_source.values().any(|list| {
            let Some(latest) = list.partition_point(|(from, _)| *from <= value).checked_sub(1)
            else {
                return false;
            };
            let is_open = list[latest].1.fence.is_resolved();
            has_open |= is_open;
            !is_open && is_wanted(&list[latest].1)
        });
        if has_open {
            lists.sweep();
            self.any.store(!lists.by_source.is_empty(), Ordering::Release);
        }
        is_found
    }

    /// A gate may hold this very timeline, so shutdown breaks the cycle.
    pub fn clear(&self) {
        let lists = std::mem::take(&mut *self.lists.lock());
        drop(lists);
    }
}
