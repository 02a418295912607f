//! The free ranges of a pool, merged with their neighbours and ordered for best fit.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

#[derive(Default)]
pub(super) struct Holes {
    /// Start to end.
    by_start: BTreeMap<u64, u64>,
    /// Length and start.
    by_length: BTreeSet<(u64, u64)>,
}

impl Holes {
    pub fn add(&mut self, mut range: Range<u64>) {
        if let Some(before) = self.ending_at(range.start) {
            range.start = before.start;
            self.remove(before);
        }
        if let Some(&end) = self.by_start.get(&range.end) {
            self.remove(range.end..end);
            range.end = end;
        }
        self.insert(range);
    }

    /// Takes `range`, which lies within one hole.
    pub fn carve(&mut self, range: Range<u64>) {
        let hole = self.by_start.range(..=range.start).next_back();
        let (&start, &end) = hole.filter(|(_, end)| **end >= range.end).expect("the range is free");
        self.remove(start..end);
        self.insert(start..range.start);
        self.insert(range.end..end);
    }

    /// The holes of at least `bytes`, smallest first.
    pub fn fitting(&self, bytes: u64) -> impl Iterator<Item = Range<u64>> {
        self.by_length.range((bytes, 0)..).map(|&(length, start)| start..start + length)
    }

    pub fn ending_at(&self, end: u64) -> Option<Range<u64>> {
        let (&start, &found) = self.by_start.range(..end).next_back()?;
        assert!(found <= end, "a range was freed twice");
        (found == end).then_some(start..end)
    }

    pub fn largest(&self) -> u64 {
        self.by_length.last().map_or(0, |&(length, _)| length)
    }

    fn insert(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.by_length.insert((range.end - range.start, range.start));
            self.by_start.insert(range.start, range.end);
        }
    }

    fn remove(&mut self, range: Range<u64>) {
        self.by_length.remove(&(range.end - range.start, range.start));
        self.by_start.remove(&range.start);
    }
}
