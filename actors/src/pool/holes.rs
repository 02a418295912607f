//! An arena's runs of free pieces, ordered for best fit.

use std::collections::BTreeSet;
use std::ops::Range;

use super::pieces::PieceId;

/// Each power of two is cut into this many bits' worth of bins, which keeps their trees shallow.
const BIN_BITS: u32 = 3;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Hole {
    pub bytes: u64,
    pub start: u64,
    pub first: PieceId,
}

impl Hole {
    pub fn range(&self) -> Range<u64> {
        self.start..self.start + self.bytes
    }
}

#[derive(Default)]
pub(super) struct Holes {
    bins: Vec<BTreeSet<Hole>>,
    /// A bit for each bin that is not empty.
    in_use: [u64; 1 << BIN_BITS],
}

fn bin_of(bytes: u64) -> usize {
    let shift = bytes.max(1 << BIN_BITS).ilog2() - BIN_BITS;
    ((u64::from(shift) << BIN_BITS) + (bytes >> shift)) as usize
}

impl Holes {
    pub fn insert(&mut self, hole: Hole) {
        let bin = bin_of(hole.bytes);
        if self.bins.len() <= bin {
            self.bins.resize_with(bin + 1, BTreeSet::new);
        }
        self.bins[bin].insert(hole);
        self.in_use[bin / 64] |= 1 << (bin % 64);
    }

    pub fn remove(&mut self, hole: Hole) {
        let bin = bin_of(hole.bytes);
        assert!(self.bins[bin].remove(&hole), "a hole is listed");
        self.in_use[bin / 64] &= !(u64::from(self.bins[bin].is_empty()) << (bin % 64));
    }

    fn first_in_use(&self, from: usize) -> Option<usize> {
        (from / 64..self.in_use.len()).find_map(|word| {
            let bits = self.in_use[word]
                & if word == from / 64 { u64::MAX << (from % 64) } else { u64::MAX };
            (bits != 0).then(|| word * 64 + bits.trailing_zeros() as usize)
        })
    }

    /// The holes of at least `bytes`, smallest first, and then lowest.
    pub fn fitting(&self, bytes: u64) -> impl Iterator<Item = Hole> {
        let bins = std::iter::successors(self.first_in_use(bin_of(bytes)), |bin| {
            self.first_in_use(bin + 1)
        });
        bins.flat_map(move |bin| self.bins[bin].range(Hole { bytes, start: 0, first: 0 }..))
            .copied()
    }

    /// The hole that has just this range.
    pub fn exactly(&self, range: Range<u64>) -> Option<Hole> {
        let lowest = Hole { bytes: range.end - range.start, start: range.start, first: 0 };
        let next = self.bins.get(bin_of(lowest.bytes))?.range(lowest..).next()?;
        (next.range() == range).then_some(*next)
    }

    pub fn largest(&self) -> u64 {
        self.bins.iter().rev().find_map(BTreeSet::last).map_or(0, |hole| hole.bytes)
    }
}
