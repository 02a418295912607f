//! The fences of free ranges that may still be in use. They are kept apart from the holes, so that
//! merging a range with its neighbours does not spread its fence to them.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::timeline::Points;

#[derive(Clone)]
pub(super) struct Freed {
    pub range: Range<u64>,
    pub uses: Points,
    /// Counts the frees. The older one is, the sooner its fence is likely to complete.
    pub number: u64,
}

#[derive(Default)]
pub(super) struct Parked {
    by_start: BTreeMap<u64, Freed>,
    /// Completed fences are swept out whenever the map has doubled.
    sweep_at: usize,
}

impl Parked {
    pub fn add(&mut self, mut freed: Freed) {
        if freed.uses.keep_pending() {
            self.by_start.insert(freed.range.start, freed);
        }
        if self.by_start.len() > self.sweep_at {
            self.by_start.retain(|_, freed| freed.uses.keep_pending());
            self.sweep_at = 2 * self.by_start.len() + 16;
        }
    }

    /// The fenced parts of a hole, in order.
    pub fn within(&self, hole: Range<u64>) -> impl DoubleEndedIterator<Item = &Freed> {
        self.by_start.range(hole).map(|(_, freed)| freed)
    }

    /// Removes the fences of `range`, which starts at no fenced part's middle, and returns them.
    pub fn take(&mut self, range: Range<u64>) -> Points {
        let mut inherited = Points::default();
        while let Some(start) = self.by_start.range(range.clone()).next().map(|(&start, _)| start) {
            let mut freed = self.by_start.remove(&start).expect("it was just found");
            inherited.add_all(&freed.uses);
            if freed.range.end > range.end {
                freed.range.start = range.end;
                self.by_start.insert(range.end, freed);
            }
        }
        inherited
    }
}
