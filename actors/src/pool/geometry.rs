//! A pool's sizes, and how its offsets divide into segments and pages.
//!
//! A segment is one reserved range of addresses. An offset is a segment's number, and then
//! `SEGMENT_BITS` of position within it.

use std::ops::Range;

pub(super) use fencework_devices::Growth;

/// Of every block, on every backend. It is what CUDA's own allocator gives.
pub(crate) const ALIGNMENT: u64 = 256;
/// 64 TiB, which is half of a process's addresses.
pub(crate) const CAPACITY_MAX: u64 = 1 << 46;

const SEGMENT_BITS: u32 = 48;
/// A pool of fewer pages than this cannot spare one for small blocks alone.
const SEGREGATED_PAGES_MIN: u64 = 16;

pub(super) fn segment_of(offset: u64) -> usize {
    (offset >> SEGMENT_BITS) as usize
}

pub(super) fn segment_start(segment: usize) -> u64 {
    (segment as u64) << SEGMENT_BITS
}

pub(super) fn within_segment(offset: u64) -> u64 {
    offset & ((1 << SEGMENT_BITS) - 1)
}

/// An amount of a pool, counted in two ways. Sums wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Room {
    /// Of addresses that have never been used.
    pub bytes: u64,
    /// Of pages that no buffer touches.
    pub pages: u64,
}

impl Room {
    #[inline]
    pub fn plus(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.wrapping_add(other.bytes),
            pages: self.pages.wrapping_add(other.pages),
        }
    }

    #[inline]
    pub fn minus(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.wrapping_sub(other.bytes),
            pages: self.pages.wrapping_sub(other.pages),
        }
    }

    /// Whether `wanted` is within this, by either count.
    #[inline]
    pub fn covers(self, wanted: Self) -> bool {
        let left = self.minus(wanted);
        left.bytes.cast_signed() >= 0 || left.pages.cast_signed() >= 0
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Geometry {
    pub capacity: u64,
    pub page_bytes: u64,
    pub growth: Growth,
    /// The pages that lie wholly within the capacity. A part of a further one is a last resort.
    /// Chunks are limited by their bytes, so a pool of those has no limit on its pages.
    pub(super) whole_pages: u64,
    pub(super) pages_max: u64,
    page_bits: u32,
}

impl Geometry {
    pub fn new(capacity: u64, page_bytes: u64, growth: Growth) -> Self {
        assert!(page_bytes.is_power_of_two() && capacity <= CAPACITY_MAX);
        let (whole_pages, pages_max) = match growth {
            Growth::Pages | Growth::Whole => (capacity / page_bytes, capacity.div_ceil(page_bytes)),
            Growth::Chunks => (u64::MAX, u64::MAX),
        };
        Self { capacity, page_bytes, growth, whole_pages, pages_max, page_bits: page_bytes.ilog2() }
    }

    #[inline]
    pub fn can_move(&self) -> bool {
        self.growth == Growth::Pages
    }

    /// The most that a block can take of a pool's headroom, wherever it lands.
    #[inline]
    pub fn charge(&self, bytes: u64) -> Room {
        let pages = if bytes == 0 {
            0
        } else {
            ((bytes - ALIGNMENT + self.page_bytes - 1) >> self.page_bits) + 1
        };
        // A block that starts a chunk also ends the last one, whose rest is shorter than the block.
        Room { bytes: bytes << u32::from(self.growth == Growth::Chunks), pages }
    }

    pub(super) fn is_segregated(&self) -> bool {
        self.can_move() && self.whole_pages >= SEGREGATED_PAGES_MIN
    }

    /// Of a pool that has no chunks. Addresses cost nothing, and one range serves best fit better than two.
    pub(super) fn segment_bytes(&self) -> u64 {
        (self.pages_max + if self.can_move() { self.pages_max.div_ceil(4) } else { 0 })
            * self.page_bytes
    }

    /// The offset of each page that `range` touches.
    pub(super) fn pages(&self, range: &Range<u64>) -> impl DoubleEndedIterator<Item = u64> + use<> {
        let bits = self.page_bits;
        (range.start >> bits..((range.end - 1) >> bits) + 1).map(move |page| page << bits)
    }

    pub(super) fn page(&self, offset: u64) -> Range<u64> {
        offset..offset + self.page_bytes
    }
}

/// A value for each page, which is the default until it is set.
pub(super) struct PageTable<T> {
    segments: Vec<Vec<T>>,
    page_bits: u32,
}

impl<T: Copy + Default> PageTable<T> {
    pub fn new(geometry: Geometry) -> Self {
        Self { segments: Vec::new(), page_bits: geometry.page_bits }
    }

    #[inline]
    pub fn indices(&self, range: &Range<u64>) -> Range<usize> {
        let [first, last] =
            [range.start, range.end - 1].map(|at| (within_segment(at) >> self.page_bits) as usize);
        first..last + 1
    }

    /// How many of the pages that `range` touches still have, or have again, the default.
    #[inline]
    pub fn count_default(&self, range: &Range<u64>) -> u64
    where
        T: PartialEq,
    {
        let (wanted, pages) = (
            self.indices(range),
            self.segments.get(segment_of(range.start)).map_or(&[][..], Vec::as_slice),
        );
        let known = &pages[wanted.start.min(pages.len())..wanted.end.min(pages.len())];
        (wanted.len() - known.iter().filter(|&&value| value != T::default()).count()) as u64
    }

    pub fn get(&self, offset: u64) -> T {
        let index = self.indices(&(offset..offset + 1)).start;
        self.segments
            .get(segment_of(offset))
            .and_then(|pages| pages.get(index))
            .copied()
            .unwrap_or_default()
    }

    /// The pages that `range` touches.
    #[inline(always)]
    pub fn edit(&mut self, range: &Range<u64>) -> &mut [T] {
        let (indices, segment) = (self.indices(range), segment_of(range.start));
        if self.segments.get(segment).is_none_or(|pages| pages.len() < indices.end) {
            self.lengthen(segment, indices.end);
        }
        &mut self.segments[segment][indices]
    }

    #[cold]
    fn lengthen(&mut self, segment: usize, pages: usize) {
        self.segments.resize(self.segments.len().max(segment + 1), Vec::new());
        self.segments[segment].resize(pages, T::default());
    }

    /// Each page that has ever been set, with its offset, from the highest down.
    pub fn descending(&self) -> impl Iterator<Item = (u64, T)> {
        self.segments.iter().enumerate().rev().flat_map(move |(segment, pages)| {
            let offset =
                move |index: usize| segment_start(segment) + ((index as u64) << self.page_bits);
            pages.iter().enumerate().rev().map(move |(index, &value)| (offset(index), value))
        })
    }
}
