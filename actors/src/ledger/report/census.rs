//! Counts a device's like buffers, for the errors that list them.
//!
//! Taking a census looks at every buffer, and a program may be refused again and again. So a census
//! is kept up to date for a while after each refusal. A program that is not refused has none.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use fencework_devices::MemoryKind;
use slab::Slab;

use crate::error::Site;
use crate::ledger::buffers::Allocation;

/// What like buffers have in common.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Likeness {
    pub bytes: u64,
    pub site: Site,
    pub label: Option<String>,
}

/// The buffers of one kind.
#[derive(Default)]
pub(super) struct Tally {
    pub buffers: u64,
    counts: HashMap<Likeness, u64>,
    /// Each group after its bytes in all.
    ranking: BTreeSet<(Reverse<u64>, Likeness)>,
}

impl Tally {
    fn add(&mut self, buffer: &Allocation, change: i64) {
        if buffer.bytes == 0 {
            return;
        }
        let label = buffer.label.as_deref().map(ToString::to_string);
        let likeness = Likeness { bytes: buffer.bytes, site: buffer.site, label };
        let old_count = self.counts.remove(&likeness).unwrap_or(0);
        let new_count = old_count.strict_add_signed(change);
        self.buffers = self.buffers.strict_add_signed(change);
        self.ranking.remove(&(Reverse(old_count * buffer.bytes), likeness.clone()));
        if new_count > 0 {
            self.ranking.insert((Reverse(new_count * buffer.bytes), likeness.clone()));
            self.counts.insert(likeness, new_count);
        }
    }

    /// Each group with its count, from the one with most bytes down.
    pub fn groups(&self) -> impl Iterator<Item = (&Likeness, u64)> {
        self.ranking.iter().map(|(Reverse(total), likeness)| (likeness, total / likeness.bytes))
    }
}

struct Tallies {
    by_kind: [Tally; MemoryKind::COUNT],
    /// After so many more changes, keeping them has cost as much as counting afresh would.
    changes_left: usize,
}

#[derive(Default)]
pub(in crate::ledger) struct Census(Option<Box<Tallies>>);

impl Census {
    pub(super) fn tally(&mut self, buffers: &Slab<Allocation>, kind: MemoryKind) -> &Tally {
        let tallies = self.0.get_or_insert_with(|| {
            let mut by_kind = <[Tally; MemoryKind::COUNT]>::default();
            for (_, buffer) in buffers {
                by_kind[buffer.kind as usize].add(buffer, 1);
            }
            Box::new(Tallies { by_kind, changes_left: 0 })
        });
        tallies.changes_left = buffers.capacity();
        &tallies.by_kind[kind as usize]
    }

    #[inline]
    pub fn add(&mut self, buffer: &Allocation) {
        if self.0.is_some() {
            self.change(buffer, 1);
        }
    }

    #[inline]
    pub fn remove(&mut self, buffer: &Allocation) {
        if self.0.is_some() {
            self.change(buffer, -1);
        }
    }

    #[cold]
    fn change(&mut self, buffer: &Allocation, change: i64) {
        match &mut self.0 {
            Some(tallies) if tallies.changes_left > 0 => {
                tallies.changes_left -= 1;
                tallies.by_kind[buffer.kind as usize].add(buffer, change);
            }
            _ => self.0 = None,
        }
    }
}
