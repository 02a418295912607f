//! Which addresses are taken, and how many pages they touch. `search` chooses among the free ones.

use std::collections::BTreeSet;
use std::mem;
use std::ops::Range;

use smallvec::SmallVec;

use super::geometry::{Geometry, Growth, PageTable, Room, segment_of, segment_start};
use super::holes::Hole;
use super::pieces::{Change, PieceId, Pieces};
use super::search::{SEARCH_STEPS, SETTLED_AGE};
use super::{Need, Past};
use crate::timeline::{Point, Points};

/// The latest frees are kept out of the holes, since the next request often has their size.
const RECENT_MAX: usize = 8;

/// Where a block could go. Nothing has been taken yet.
pub(super) struct Spot {
    pub range: Range<u64>,
    pub source: Source,
    /// Pages that hold only gated frees, and that must move under the block for it to fit.
    pub evicted: Vec<u64>,
}

#[derive(Clone, Copy)]
pub(super) enum Source {
    Recent(usize),
    /// The hole's first piece, and one that starts no later than the block.
    Hole {
        first: PieceId,
        near: PieceId,
    },
    /// It reaches into an arena's fresh addresses, perhaps from a piece below them.
    Fresh {
        arena: usize,
        near: Option<PieceId>,
    },
}

/// Pages that have been evicted. Their addresses return once none of these frees is gated.
#[derive(Default)]
struct Limbo {
    pages: Vec<PieceId>,
    gated: BTreeSet<u64>,
}

/// For each page, how many blocks touch it that are live, or free and gated.
pub(super) struct Tenants {
    pub counts: PageTable<u32>,
    /// The pages that have any.
    pub occupied: u64,
}

impl Tenants {
    #[inline]
    fn add(&mut self, range: &Range<u64>) {
        for count in self.counts.edit(range) {
            self.occupied += u64::from(*count == 0);
            *count += 1;
        }
    }

    #[inline]
    fn remove(&mut self, range: &Range<u64>) {
        for count in self.counts.edit(range) {
            *count -= 1;
            self.occupied -= u64::from(*count == 0);
        }
    }

    pub fn are_absent(&self, range: &Range<u64>) -> bool {
        self.counts.count_default(range) == self.counts.indices(range).len() as u64
    }

    /// How many pages would have one, with a further block in `range`.
    #[inline]
    pub fn occupied_with(&self, range: &Range<u64>) -> u64 {
        self.occupied + self.counts.count_default(range)
    }
}

pub(super) struct Layout {
    pub geometry: Geometry,
    pub pieces: Pieces,
    pub tenants: Tenants,
    /// Each one's length. It is zero for a chunk that has been given back.
    pub segments: Vec<u64>,
    /// All the addresses in them that have ever been used.
    pub footprint: u64,
    pub live: u64,
    pub peak_live: u64,
    pub frees: u64,
    recent: SmallVec<PieceId, RECENT_MAX>,
    /// Each gated piece, after its free's number.
    gated: BTreeSet<(u64, PieceId)>,
    limbo: Vec<Limbo>,
    /// Frees into holes, until the pieces there are next merged.
    credit: usize,
}

impl Layout {
    pub fn new(geometry: Geometry) -> Self {
        Self {
            geometry,
            pieces: Pieces::default(),
            tenants: Tenants { counts: PageTable::new(geometry), occupied: 0 },
            segments: Vec::new(),
            footprint: 0,
            live: 0,
            peak_live: 0,
            frees: 0,
            recent: SmallVec::new(),
            gated: BTreeSet::new(),
            limbo: Vec::new(),
            credit: 0,
        }
    }

    #[inline]
    pub fn headroom(&self) -> Room {
        let Geometry { capacity, page_bytes, whole_pages, .. } = self.geometry;
        // Each of two arenas ends in the middle of a page.
        let bytes =
            if self.geometry.is_segregated() { (whole_pages - 2) * page_bytes } else { capacity };
        let whole = Room { bytes, pages: if self.geometry.can_move() { whole_pages } else { 0 } };
        whole.minus(Room { bytes: self.footprint, pages: self.tenants.occupied })
    }

    #[inline]
    pub fn largest_free(&self) -> u64 {
        let Geometry { capacity, page_bytes, pages_max, growth, .. } = self.geometry;
        let arena = &self.pieces.arenas[0];
        let largest = match growth {
            Growth::Pages if capacity >= page_bytes => {
                pages_max.saturating_sub(self.tenants.occupied) * page_bytes
            }
            Growth::Pages | Growth::Whole => {
                arena.holes.largest().max(capacity.saturating_sub(self.footprint))
            }
            Growth::Chunks => {
                let fresh = arena.fresh.end - arena.fresh.start;
                arena.holes.largest().max(fresh).max(capacity - self.footprint - fresh)
            }
        };
        largest.min(capacity.saturating_sub(self.live))
    }

    /// The number and the length of a further segment for a block of `bytes`, if there can be one.
    pub fn next_segment(&self, bytes: u64) -> Option<(usize, u64)> {
        let length = match self.geometry.growth {
            Growth::Chunks => self.next_chunk_bytes(bytes)?,
            Growth::Whole if !self.segments.is_empty() => return None,
            Growth::Pages | Growth::Whole => self.geometry.segment_bytes(),
        };
        let vacant = self.segments.iter().position(|&length| length == 0);
        Some((vacant.unwrap_or(self.segments.len()), length))
    }

    /// The length of the segment that a block in `range` would be the first in, if it would.
    pub fn new_segment_bytes(&self, range: &Range<u64>) -> Option<u64> {
        if self.segments.get(segment_of(range.start)).is_some_and(|&length| length > 0) {
            return None;
        }
        self.next_segment(range.end - range.start).map(|(_, length)| length)
    }

    /// The latest recent block of this size and user. Only an admitted request has a user, so its
    /// pages are certain to fit.
    #[inline]
    fn find_recent(&self, bytes: u64, need: Need) -> Option<usize> {
        self.recent.iter().rposition(|&id| {
            let piece = &self.pieces[id];
            piece.range.end - piece.range.start == bytes && need.is_user_of(&piece.past)
        })
    }

    /// `find` and `take` in one, if that is a recent block whose free's number is above `after`.
    /// Its offset comes second.
    #[inline]
    pub fn reuse(&mut self, bytes: u64, need: Need, after: u64) -> Option<(PieceId, u64, Points)> {
        let index = self
            .find_recent(bytes, need)
            .filter(|&index| self.pieces[self.recent[index]].number > after)?;
        let id = self.recent.remove(index);
        let range = self.pieces[id].range.clone();
        self.count(&range);
        Some((id, range.start, self.take_uses(id)))
    }

    #[inline]
    fn count(&mut self, range: &Range<u64>) {
        self.live += range.end - range.start;
        self.peak_live = self.peak_live.max(self.live);
        self.tenants.add(range);
    }

    #[inline]
    fn take_uses(&mut self, id: PieceId) -> Points {
        mem::take(&mut self.pieces[id].past.uses)
    }

    /// The best place for a block that leaves at most `pages_max` occupied.
    pub fn find(&mut self, bytes: u64, need: Need, pages_max: u64) -> Option<Spot> {
        if let Some(index) = self.find_recent(bytes, need)
            && let range = self.pieces[self.recent[index]].range.clone()
            && self.tenants.occupied_with(&range) <= pages_max
        {
            return Some(Spot { range, source: Source::Recent(index), evicted: Vec::new() });
        }
        while let Some(id) = self.recent.pop() {
            self.open(id);
        }
        if self.has_many_gated() {
            self.pieces.build_gated_indexes();
        }
        self.search(bytes, need, pages_max)
    }

    pub fn has_gated(&self) -> bool {
        !self.gated.is_empty()
    }

    /// Whether searches use the arenas' indexes. When those are dropped depends on timing, so their
    /// mere presence must not decide.
    pub fn has_many_gated(&self) -> bool {
        self.gated.len() > SEARCH_STEPS
    }

    /// Takes what `find` has just returned. With the block comes what its first uses must follow.
    #[inline]
    pub fn take(&mut self, Spot { range, source, evicted }: Spot) -> (PieceId, Points) {
        self.count(&range);
        let id = match source {
            Source::Recent(index) => self.recent.remove(index),
            Source::Hole { first, near } => self.carve(first, near, range, |_| ()),
            Source::Fresh { arena, near } => self.grow(arena, near, range),
        };
        if !evicted.is_empty() {
            self.evict(evicted);
        }
        (id, self.take_uses(id))
    }

    #[inline]
    pub fn free(&mut self, id: PieceId, past: Past) {
        let (piece, gated) = (&mut self.pieces[id], past.gated);
        (self.live, self.frees) =
            (self.live - (piece.range.end - piece.range.start), self.frees + 1);
        (piece.past, piece.number) = (past, self.frees);
        if let Some(number) = gated {
            self.gated.insert((number, id));
            return self.open(id);
        }
        self.tenants.remove(&piece.range);
        if self.recent.len() == RECENT_MAX {
            let oldest = self.recent.remove(0);
            self.open(oldest);
        }
        self.recent.push(id);
    }

    pub fn ungate(&mut self, number: u64) {
        while let Some(&key) = self.gated.range((number, 0)..=(number, PieceId::MAX)).next() {
            self.gated.remove(&key);
            self.pieces.ungate(key.1);
            self.tenants.remove(&self.pieces[key.1].range);
        }
        for limbo in &mut self.limbo {
            limbo.gated.remove(&number);
        }
        let returned = Vec::from_iter(self.limbo.extract_if(.., |limbo| limbo.gated.is_empty()));
        for id in returned.into_iter().flat_map(|limbo| limbo.pages) {
            self.open(id);
        }
    }

    /// The free ranges whose uses have not completed, in order. It has all that lie on a page with
    /// no live block, and leaves out the many short holes between live ones.
    pub fn pending(&self) -> Vec<(Range<u64>, &Points)> {
        let mut ids = Vec::new();
        for arena in 0..self.pieces.arenas.len() {
            for hole in self.holes_with_whole_pages(arena) {
                ids.extend(self.pieces.upward(hole.first));
            }
        }
        for &id in &self.recent {
            ids.extend(self.pieces.upward(id));
            ids.extend(self.pieces.downward_from(id));
        }
        let pieces = ids.into_iter().map(|id| &self.pieces[id]);
        let pending = pieces.filter(|piece| !piece.past.uses.iter().all(Point::is_complete));
        let mut pending =
            Vec::from_iter(pending.map(|piece| (piece.range.clone(), &piece.past.uses)));
        pending.sort_unstable_by_key(|(range, _)| range.start);
        pending.dedup_by_key(|(range, _)| range.start);
        pending
    }

    /// The holes that may fill a page, shortest first. The top one may, with the fresh addresses.
    pub fn holes_with_whole_pages(&self, arena: usize) -> impl Iterator<Item = Hole> {
        let page_bytes = self.geometry.page_bytes;
        let short_top = self.pieces.top_hole(arena).filter(|top| top.bytes < page_bytes);
        short_top.into_iter().chain(self.pieces.arenas[arena].holes.fitting(page_bytes))
    }

    fn open(&mut self, id: PieceId) {
        self.pieces.open(id);
        self.credit = self.credit.checked_sub(1).unwrap_or_else(|| {
            // No search tells such pieces apart, so it does not matter when they are merged.
            let frees = self.frees;
            self.pieces.merge_blanks(|piece| {
                let is_settled = piece.number == 0 || piece.number + SETTLED_AGE <= frees;
                is_settled && piece.past.gated.is_none() && !piece.past.uses.keep_pending()
            });
            if self.gated.is_empty() {
                self.pieces.drop_gated_indexes();
            }
            self.pieces.all.len() + SETTLED_AGE as usize
        });
    }

    fn grow(&mut self, arena: usize, near: Option<PieceId>, range: Range<u64>) -> PieceId {
        if let Some(length) = self.new_segment_bytes(&range) {
            self.start_segment(arena, segment_of(range.start), length);
        }
        let near = near
            .or(self.extend(arena, range.end))
            .expect("the block starts in a piece, or in fresh addresses");
        let top = self.pieces.top_hole(arena).expect("the block is free");
        self.carve(top.first, near, range, |_| ())
    }

    /// What has memory behind it, of the arena's fresh addresses so far, becomes a hole.
    #[cold]
    fn start_segment(&mut self, arena: usize, segment: usize, length: u64) {
        let fresh = &self.pieces.arenas[arena].fresh;
        let end = match self.geometry.growth {
            Growth::Pages | Growth::Whole => fresh.start.next_multiple_of(self.geometry.page_bytes),
            Growth::Chunks => fresh.end,
        };
        self.extend(arena, end);
        let start = segment_start(segment);
        self.pieces.restart(arena, start..start + length);
        self.segments.resize(self.segments.len().max(segment + 1), 0);
        self.segments[segment] = length;
    }

    fn extend(&mut self, arena: usize, end: u64) -> Option<PieceId> {
        self.footprint += end.saturating_sub(self.pieces.arenas[arena].fresh.start);
        self.pieces.extend(arena, end)
    }

    #[cold]
    fn evict(&mut self, pages: Vec<u64>) {
        let mut limbo = Limbo::default();
        for page in pages {
            let page = self.geometry.page(page);
            if let Some(arena) = self.pieces.arenas.iter().position(|arena| {
                page.contains(&arena.fresh.start) && arena.fresh.start > page.start
            }) {
                self.extend(arena, page.end);
            }
            let mut holes = self
                .pieces
                .arenas
                .iter()
                .flat_map(|arena| arena.holes.fitting(self.geometry.page_bytes));
            let first = holes
                .find(|hole| hole.range().contains(&page.start))
                .expect("the page is free")
                .first;
            drop(holes);
            let id = self.carve(first, first, page, |number| _ = limbo.gated.insert(number));
            // Its age counts from now, since when the pool hears of a signal depends on timing.
            (self.pieces[id].past.user, self.pieces[id].number) = (None, self.frees);
            limbo.pages.push(id);
        }
        self.limbo.push(limbo);
    }

    /// Takes a free range, and shows `taken` the number of each gated free in it.
    fn carve(
        &mut self,
        first: PieceId,
        near: PieceId,
        range: Range<u64>,
        mut taken: impl FnMut(u64),
    ) -> PieceId {
        self.pieces.carve(first, near, range, |change| match change {
            Change::Split { number, back, parts } => {
                self.gated.insert((number, back));
                parts.iter().for_each(|part| self.tenants.add(part));
                self.tenants.remove(&(parts[0].start..parts[1].end));
            }
            Change::Taken { number, id, range } => {
                self.gated.remove(&(number, id));
                self.tenants.remove(&range);
                taken(number);
            }
        })
    }
}
