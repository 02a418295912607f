//! A pool's addresses, as linked pieces: blocks, and what is left of freed ones.
//!
//! Free neighbours form a hole, but stay separate pieces until their uses are over, so that no fence
//! spreads. The two end pieces of a hole name each other, so a free finds its neighbours at once.

use std::iter::successors;
use std::ops::{Index, IndexMut, Range};

use slab::Slab;

use super::Past;
use super::gated::GatedIndex;
use super::holes::{Hole, Holes};

pub(crate) type PieceId = u32;

#[derive(Clone)]
pub(super) struct Piece {
    pub range: Range<u64>,
    /// Empty while it is live.
    pub past: Past,
    /// Counts the frees.
    pub number: u64,
    pub arena: u8,
    is_in_hole: bool,
    before: Option<PieceId>,
    after: Option<PieceId>,
    other_end: PieceId,
}

/// Addresses that grow upward. Small blocks have an arena of their own, so that a few which live
/// long do not each keep a page of a large one.
#[derive(Default)]
pub(super) struct Arena {
    pub holes: Holes,
    /// What is left of the latest segment, and has never been used.
    pub fresh: Range<u64>,
    /// The piece just below that.
    top: Option<PieceId>,
    pub gated_index: Option<Box<GatedIndex>>,
}

impl Arena {
    fn list(&mut self, hole: Hole) {
        self.holes.insert(hole);
        if let Some(index) = &mut self.gated_index {
            index.holes.insert(hole.start, hole.first);
        }
    }

    fn unlist(&mut self, hole: Hole) {
        self.holes.remove(hole);
        if let Some(index) = &mut self.gated_index {
            index.holes.remove(&hole.start);
        }
    }
}

#[derive(Default)]
pub(super) struct Pieces {
    pub all: Slab<Piece>,
    /// For large blocks, and for small ones.
    pub arenas: [Arena; 2],
}

impl Index<PieceId> for Pieces {
    type Output = Piece;

    #[inline]
    fn index(&self, id: PieceId) -> &Piece {
        &self.all[id as usize]
    }
}

impl IndexMut<PieceId> for Pieces {
    #[inline]
    fn index_mut(&mut self, id: PieceId) -> &mut Piece {
        &mut self.all[id as usize]
    }
}

impl Pieces {
    fn in_hole(&self, id: Option<PieceId>) -> Option<PieceId> {
        id.filter(|&id| self[id].is_in_hole)
    }

    /// From `id` to the end of the hole that it is in, or that starts just above it.
    pub fn upward(&self, id: PieceId) -> impl Iterator<Item = PieceId> {
        successors(Some(id), |&id| self.in_hole(self[id].after))
    }

    /// From the end of a hole to its start.
    pub fn downward(&self, hole: Hole) -> impl Iterator<Item = PieceId> {
        self.downward_from(self[hole.first].other_end)
    }

    /// From `id` to the start of the hole that it is in, or that ends just below it.
    pub fn downward_from(&self, id: PieceId) -> impl Iterator<Item = PieceId> {
        successors(Some(id), |&id| self.in_hole(self[id].before))
    }

    fn hole_from(&self, first: PieceId) -> Hole {
        let start = self[first].range.start;
        Hole { bytes: self[self[first].other_end].range.end - start, start, first }
    }

    /// The hole that reaches an arena's fresh addresses.
    pub fn top_hole(&self, arena: usize) -> Option<Hole> {
        self.in_hole(self.arenas[arena].top).map(|last| self.hole_from(self[last].other_end))
    }

    fn list(&mut self, first: PieceId, last: PieceId) {
        (self[first].other_end, self[last].other_end) = (last, first);
        let (hole, arena) = (self.hole_from(first), self[first].arena);
        self.arenas[usize::from(arena)].list(hole);
    }

    /// Returns the hole's last piece.
    fn unlist(&mut self, first: PieceId) -> PieceId {
        let (hole, arena) = (self.hole_from(first), self[first].arena);
        self.arenas[usize::from(arena)].unlist(hole);
        self[first].other_end
    }

    /// Makes a piece part of a hole.
    pub fn open(&mut self, id: PieceId) {
        assert!(!std::mem::replace(&mut self[id].is_in_hole, true), "a block was freed twice");
        let first = self.in_hole(self[id].before).map(|last| self[last].other_end);
        first.inspect(|&first| _ = self.unlist(first));
        let last = self.in_hole(self[id].after).map(|first| self.unlist(first));
        self.list(first.unwrap_or(id), last.unwrap_or(id));
        self.add_to_index(id);
    }

    /// Gives each arena a [`GatedIndex`], unless it has one.
    pub fn build_gated_indexes(&mut self) {
        for arena in 0..self.arenas.len() {
            if self.arenas[arena].gated_index.is_some() {
                continue;
            }
            let mut index = GatedIndex::default();
            for hole in self.arenas[arena].holes.fitting(0) {
                index.holes.insert(hole.start, hole.first);
                for id in self.upward(hole.first) {
                    index.add(id, &self[id]);
                }
            }
            self.arenas[arena].gated_index = Some(Box::new(index));
        }
    }

    pub fn drop_gated_indexes(&mut self) {
        for arena in &mut self.arenas {
            arena.gated_index = None;
        }
    }

    #[inline]
    fn add_to_index(&mut self, id: PieceId) {
        let piece = &self.all[id as usize];
        if let Some(index) = &mut self.arenas[usize::from(piece.arena)].gated_index {
            index.add(id, piece);
        }
    }

    #[inline]
    fn remove_from_index(&mut self, id: PieceId) {
        let piece = &self.all[id as usize];
        if let Some(index) = &mut self.arenas[usize::from(piece.arena)].gated_index {
            index.remove(&piece.range);
        }
    }

    /// Notes that a piece has been carved out, perhaps from gated ones whose rests lie beside it.
    #[cold]
    fn index_carving(&mut self, id: PieceId) {
        self.remove_from_index(id);
        for neighbour in [self[id].before, self[id].after] {
            if let Some(neighbour) = self.in_hole(neighbour)
                && self[neighbour].past.gated.is_some()
            {
                self.add_to_index(neighbour);
            }
        }
    }

    /// A free piece's uses no longer wait for a semaphore.
    pub fn ungate(&mut self, id: PieceId) {
        self.remove_from_index(id);
        self[id].past.gated = None;
        self.add_to_index(id);
    }

    /// Makes a piece of an arena's fresh addresses up to `end`, if there are any.
    pub fn extend(&mut self, arena: usize, end: u64) -> Option<PieceId> {
        let Arena { fresh, top, .. } = &mut self.arenas[arena];
        let (range, before) = (Some(fresh.start..end).filter(|range| !range.is_empty())?, *top);
        let piece = Piece {
            range,
            past: Past::default(),
            number: 0,
            arena: arena as u8,
            is_in_hole: false,
            before,
            after: None,
            other_end: 0,
        };
        let id = self.all.insert(piece) as PieceId;
        (fresh.start, *top) = (end, Some(id));
        before.inspect(|&before| self[before].after = Some(id));
        self.open(id);
        Some(id)
    }

    /// Forgets a hole that has no neighbours.
    pub fn remove_hole(&mut self, hole: Hole) {
        self.unlist(hole.first);
        for id in Vec::from_iter(self.upward(hole.first)) {
            self.remove_from_index(id);
            self.all.remove(id as usize);
        }
    }

    /// Goes on in a new segment.
    pub fn restart(&mut self, arena: usize, segment: Range<u64>) {
        (self.arenas[arena].fresh, self.arenas[arena].top) = (segment, None);
    }

    fn link(&mut self, id: PieceId, after: Option<PieceId>) {
        self[id].after = after;
        let top = usize::from(self[id].arena);
        match after {
            Some(after) => self[after].before = Some(id),
            None if self[id].range.end == self.arenas[top].fresh.start => {
                self.arenas[top].top = Some(id)
            }
            None => {}
        }
    }

    /// Returns the piece from `at` on.
    fn split(&mut self, id: PieceId, at: u64) -> PieceId {
        let back = Piece { range: at..self[id].range.end, ..self[id].clone() };
        let (after, back) = (back.after, self.all.insert(back) as PieceId);
        self[id].range.end = at;
        self.link(back, after);
        self.link(id, Some(back));
        back
    }

    /// Removes the piece after `id`, whose addresses `id` gains.
    fn absorb_next(&mut self, id: PieceId) -> (PieceId, Piece) {
        let next_id = self[id].after.expect("a piece follows");
        let next = self.all.remove(next_id as usize);
        self[id].range.end = next.range.end;
        self.link(id, next.after);
        (next_id, next)
    }

    /// Takes `range` out of the hole that starts with `first`, as one piece that has all its uses.
    /// `near` is a piece of that hole which starts no later. `report` is told of gated pieces.
    pub fn carve(
        &mut self,
        first: PieceId,
        near: PieceId,
        range: Range<u64>,
        mut report: impl FnMut(Change),
    ) -> PieceId {
        let mut last = self.unlist(first);
        let mut split = |pieces: &mut Self, id: PieceId, at: u64| {
            let back = pieces.split(id, at);
            last = if last == id { back } else { last };
            let (front, end) = (pieces[id].range.clone(), pieces[back].range.end);
            pieces[id]
                .past
                .gated
                .inspect(|&number| report(Change::Split { number, back, parts: [front, at..end] }));
            back
        };
        let holding = |pieces: &Self, from, offset| {
            pieces
                .upward(from)
                .find(|&id| pieces[id].range.end > offset)
                .expect("the range is free")
        };
        let mut id = holding(self, near, range.start);
        if self[id].range.start < range.start {
            id = split(self, id, range.start);
        }
        let end = holding(self, id, range.end - 1);
        if self[end].range.end > range.end {
            split(self, end, range.end);
        }
        let mut taken = |id, piece: &Piece| {
            piece
                .past
                .gated
                .map(|number| report(Change::Taken { number, id, range: piece.range.clone() }))
        };
        taken(id, &self[id]);
        while self[id].range.end < range.end {
            let (next_id, mut next) = self.absorb_next(id);
            taken(next_id, &next);
            // Each piece may name a stream of its own, and adding one searches all the earlier ones.
            next.past.uses.keep_pending();
            self[id].past.uses.add_all(&next.past.uses);
        }
        (self[id].is_in_hole, self[id].past.gated) = (false, None);
        self.in_hole(self[id].before).inspect(|&before| self.list(first, before));
        self.in_hole(self[id].after).inspect(|&after| self.list(after, last));
        if self.arenas[usize::from(self[id].arena)].gated_index.is_some() {
            self.index_carving(id);
        }
        id
    }

    /// Merges the neighbours in each hole that `is_blank`, which may also tidy them.
    pub fn merge_blanks(&mut self, mut is_blank: impl FnMut(&mut Piece) -> bool) {
        for Hole { first, .. } in
            Vec::from_iter(self.arenas.iter().flat_map(|arena| arena.holes.fitting(0)))
        {
            let (mut id, mut was_blank) = (first, is_blank(&mut self[first]));
            while let Some(next) = self.in_hole(self[id].after) {
                let is_next_blank = is_blank(&mut self[next]);
                if was_blank && is_next_blank {
                    self.absorb_next(id);
                } else {
                    (id, was_blank) = (next, is_next_blank);
                }
            }
            (self[first].other_end, self[id].other_end) = (id, first);
        }
    }
}

/// What has become of a gated piece, which is of the free with this number.
pub(super) enum Change {
    Split { number: u64, back: PieceId, parts: [Range<u64>; 2] },
    Taken { number: u64, id: PieceId, range: Range<u64> },
}
