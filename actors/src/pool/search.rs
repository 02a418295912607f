//! The placement policy, from the best kind of block to the worst.

use super::gated::GatedIndex;
use super::geometry::{Growth, segment_start};
use super::holes::Hole;
use super::layout::{Layout, Source, Spot};
use super::pieces::{Arena, Piece, PieceId};
use super::{Gated, Need};

/// Blocks below this size are small, and below this tiny.
const LARGE_BYTES_MIN: u64 = 1 << 20;
const SMALL_BYTES_MIN: u64 = 64 << 10;
/// An ungated free is taken to have completed once so many more have followed it. That only guides
/// the choice of a block, whose first uses still wait for whatever is pending.
pub(super) const SETTLED_AGE: u64 = 1024;
/// The same for a tiny request, whose transfer has little to hide, and should be quick to place.
const TINY_SETTLED_AGE: u64 = 16;
/// The older a free is, the sooner its uses are likely to complete.
const AGES: [u64; 6] = [256, 64, 16, 4, 2, 1];
/// The pool grows to this size before it makes any buffer wait for another stream.
const ALLOWANCE_BYTES_MIN: u64 = 1 << 20;
/// To spare a buffer a wait, the pool grows past the peak of live bytes by twice that buffer's
/// size, which keeps a pipeline of three stages full, or by this fraction of the peak if that is more.
const ALLOWANCE_DIVISOR: u64 = 20;
/// How many unsuitable pieces a search for a *better* block passes before it gives up.
pub(super) const SEARCH_STEPS: usize = 64;
/// Pages are what a pool over half full runs out of, so it compares this many holes by their pages.
const TIGHT_CHOICES: usize = 16;

#[derive(Clone, Copy)]
struct Search<'a> {
    layout: &'a Layout,
    need: Need,
    arena: usize,
    bytes: u64,
    pages_max: u64,
    /// Of another stream's free.
    age_min: u64,
    takes_any: bool,
    steps: usize,
}

impl Layout {
    pub(super) fn search(&self, bytes: u64, need: Need, pages_max: u64) -> Option<Spot> {
        let (capacity, whole_pages, is_asked) =
            (self.geometry.capacity, self.geometry.whole_pages, need.gated == Gated::Any);
        let peak = self.peak_live.max(self.live + bytes);
        let slack = (2 * bytes).max(peak / ALLOWANCE_DIVISOR).max(u64::from(need.slack_kib) << 10);
        let allowance = (peak + slack).max(ALLOWANCE_BYTES_MIN);
        let settled_age = if bytes < SMALL_BYTES_MIN { TINY_SETTLED_AGE } else { SETTLED_AGE };

        let arena = self.arena_for(bytes);
        let anyhow = Search {
            layout: self,
            need,
            arena,
            bytes,
            pages_max,
            age_min: 0,
            takes_any: false,
            steps: usize::MAX,
        };
        let by_moving = Search { pages_max: pages_max.min(whole_pages), ..anyhow };
        // A pool of less than a page has no pages to move, and keeps to its capacity while it can.
        let ungated = Search { pages_max: pages_max.min(whole_pages.max(1)), ..anyhow };
        let aged = |age_min| Search { age_min, steps: SEARCH_STEPS, ..ungated };
        let (gated, gated_anyhow) =
            (Search { takes_any: true, ..ungated }, Search { takes_any: true, ..anyhow });
        (aged(settled_age).best_fit())
            .or_else(|| aged(settled_age).grow(allowance.min(capacity)))
            .or_else(|| {
                AGES.into_iter()
                    .filter(|&age| age < settled_age)
                    .find_map(|age| aged(age).best_fit())
            })
            .or_else(|| ungated.any_fit())
            .or_else(|| ungated.grow(capacity))
            .or_else(|| by_moving.grow(u64::MAX))
            .or_else(|| by_moving.on_whole_pages())
            .or_else(|| is_asked.then(|| gated.best_fit().or_else(|| gated.grow(capacity)))?)
            .or_else(|| anyhow.in_any_arena())
            .or_else(|| {
                is_asked.then(|| gated_anyhow.in_any_arena().or_else(|| anyhow.by_evicting()))?
            })
    }

    /// A block that is small, but not tiny, also takes a better fit in a sliver between large ones,
    /// whose pages are taken anyway.
    fn arena_for(&self, bytes: u64) -> usize {
        let best_fit = |arena: usize| {
            self.pieces.arenas[arena]
                .holes
                .fitting(bytes)
                .next()
                .map_or(u64::MAX, |hole| hole.bytes)
        };
        let fills_sliver =
            || bytes >= SMALL_BYTES_MIN && best_fit(0) < best_fit(1).min(self.geometry.page_bytes);
        usize::from(bytes < LARGE_BYTES_MIN && self.geometry.is_segregated() && !fills_sliver())
    }
}

impl<'a> Search<'a> {
    fn arena(&self) -> &'a Arena {
        &self.layout.pieces.arenas[self.arena]
    }

    fn accepts(&self, piece: &Piece) -> bool {
        let is_own = self.need.is_user_of(&piece.past);
        match piece.past.gated {
            Some(_) => self.takes_any || (is_own && self.need.gated == Gated::Own),
            None => is_own || piece.number == 0 || piece.number + self.age_min <= self.layout.frees,
        }
    }

    fn spot(&self, start: u64, source: Source) -> Option<Spot> {
        let range = start..start + self.bytes;
        (self.layout.tenants.occupied_with(&range) <= self.pages_max).then(|| Spot {
            range,
            source,
            evicted: Vec::new(),
        })
    }

    /// The lowest place in a hole, from `start` on, that has only acceptable pieces.
    fn lowest_in(&self, hole: Hole, mut start: u64, steps: &mut usize) -> Option<(u64, Source)> {
        let (pieces, mut near) = (&self.layout.pieces, hole.first);
        for id in pieces.upward(hole.first) {
            let piece = &pieces[id];
            if start + self.bytes > hole.range().end || *steps == 0 {
                return None;
            }
            if piece.range.end > start && !self.accepts(piece) {
                (start, near, *steps) = (piece.range.end, id, *steps - 1);
            } else if piece.range.end >= start + self.bytes {
                return Some((start, Source::Hole { first: hole.first, near }));
            }
        }
        None
    }

    /// The lowest piece of the acceptable ones at a hole's end, as far down as `floor`.
    fn acceptable_end(&self, hole: Hole, floor: u64) -> Option<PieceId> {
        let pieces = &self.layout.pieces;
        pieces
            .downward(hole)
            .take_while(|&id| pieces[id].range.end > floor && self.accepts(&pieces[id]))
            .last()
    }

    fn highest_in(&self, hole: Hole) -> Option<Spot> {
        let start = hole.range().end - self.bytes;
        let near = self
            .acceptable_end(hole, start)
            .filter(|&id| self.layout.pieces[id].range.start <= start)?;
        self.spot(start, Source::Hole { first: hole.first, near })
    }

    /// In the smallest hole that has a place. In a tight pool, at whichever end of a few such holes
    /// shares most pages with other blocks.
    fn best_fit(&self) -> Option<Spot> {
        let (layout, mut steps) = (self.layout, self.steps);
        let is_tight = layout.peak_live > layout.geometry.capacity / 2;
        let (mut best, mut choices) = (None::<Spot>, TIGHT_CHOICES);
        for hole in self.arena().holes.fitting(self.bytes) {
            if let Some((start, source)) = self.lowest_in(hole, hole.start, &mut steps) {
                let lowest = self.spot(start, source);
                if lowest.is_some() && !is_tight {
                    return lowest;
                }
                let highest = (hole.range().end != self.arena().fresh.start)
                    .then(|| self.highest_in(hole))
                    .flatten();
                best = [best, lowest, highest]
                    .into_iter()
                    .flatten()
                    .min_by_key(|spot| layout.tenants.occupied_with(&spot.range));
                *(if best.is_some() { &mut choices } else { &mut steps }) -= 1;
            }
            if steps == 0 || choices == 0 {
                break;
            }
        }
        best
    }

    /// As `best_fit`, for a search that takes frees of any age, however many gated ones it must pass.
    fn any_fit(&self) -> Option<Spot> {
        match &self.arena().gated_index {
            Some(index) if self.layout.has_many_gated() && !self.takes_any => {
                self.indexed_fit(index)
            }
            _ => self.best_fit(),
        }
    }

    /// At either end of a gated piece of the request's own stream, or of an ungated run.
    fn indexed_fit(&self, index: &GatedIndex) -> Option<Spot> {
        let user = self.need.user.filter(|_| self.need.gated == Gated::Own);
        let own = user.and_then(|user| index.gated_piece(user, self.bytes));
        let ranges = own.into_iter().chain(index.ungated_runs(self.bytes));
        let mut starts = ranges.flat_map(|range| [range.start, range.end - self.bytes]);
        starts.find_map(|start| self.spot(start, index.source(start)))
    }

    /// In addresses that have never been used, and the acceptable free ones just below them.
    fn grow(&self, footprint_max: u64) -> Option<Spot> {
        let (layout, fresh) = (self.layout, &self.arena().fresh);
        let floor = fresh.start.saturating_sub(self.bytes);
        let near =
            layout.pieces.top_hole(self.arena).and_then(|top| self.acceptable_end(top, floor));
        let start = near.map_or(fresh.start, |near| layout.pieces[near].range.start.max(floor));
        let (start, near, growth) = match start + self.bytes <= fresh.end {
            true => (start, near, start + self.bytes - fresh.start),
            false => (self.next_segment()?, None, self.bytes),
        };
        (layout.footprint + growth <= footprint_max)
            .then(|| self.spot(start, Source::Fresh { arena: self.arena, near }))?
    }

    fn next_segment(&self) -> Option<u64> {
        let geometry = self.layout.geometry;
        // A search that must do with the pages at hand can have no further chunk.
        if geometry.growth == Growth::Chunks && self.pages_max < geometry.pages_max {
            return None;
        }
        self.layout.next_segment(self.bytes).map(|(segment, _)| segment_start(segment))
    }

    /// From the start of a page, on no gated piece. No place touches fewer pages.
    fn on_whole_pages(&self) -> Option<Spot> {
        let (page_bytes, fresh) = (self.layout.geometry.page_bytes, &self.arena().fresh);
        let search = Self { takes_any: false, need: Need::ADMITTED, ..*self };
        let in_hole = self.arena().holes.fitting(self.bytes).take(SEARCH_STEPS).find_map(|hole| {
            let start = hole.start.next_multiple_of(page_bytes);
            search.lowest_in(hole, start, &mut 1).filter(|(found, _)| *found == start)
        });
        let in_fresh = || {
            let start = Some(fresh.start.next_multiple_of(page_bytes))
                .filter(|start| start + self.bytes <= fresh.end);
            Some((
                start.or_else(|| self.next_segment())?,
                Source::Fresh { arena: self.arena, near: None },
            ))
        };
        in_hole.or_else(in_fresh).and_then(|(start, source)| self.spot(start, source))
    }

    fn in_any_arena(&self) -> Option<Spot> {
        let arenas = [self.arena, 1 - self.arena]
            .into_iter()
            .take(1 + usize::from(self.layout.geometry.is_segregated()));
        arenas.map(|arena| Self { arena, ..*self }).find_map(|search| {
            search.any_fit().or_else(|| search.grow(u64::MAX)).or_else(|| search.on_whole_pages())
        })
    }

    /// On pages that must first leave gated frees. The block has its pages to itself, since any
    /// neighbour would wait for those gates too.
    fn by_evicting(&self) -> Option<Spot> {
        let (layout, geometry) = (self.layout, self.layout.geometry);
        if !geometry.can_move() || !layout.has_gated() {
            return None;
        }
        let bytes = self.bytes.next_multiple_of(geometry.page_bytes);
        let spot = Self { bytes, pages_max: u64::MAX, ..*self }.on_whole_pages()?;
        let shortfall =
            layout.tenants.occupied_with(&spot.range).saturating_sub(self.pages_max) as usize;
        let free_pages = layout.pieces.arenas.iter().enumerate().flat_map(|(number, arena)| {
            // A page that the fresh addresses start in is free to its end.
            let reach = |end: u64| {
                if end == arena.fresh.start {
                    end.next_multiple_of(geometry.page_bytes)
                } else {
                    end
                }
            };
            layout.holes_with_whole_pages(number).map(|hole| hole.range()).flat_map(move |hole| {
                geometry.pages(&hole).filter(move |&page| {
                    hole.start <= page && page + geometry.page_bytes <= reach(hole.end)
                })
            })
        });
        let evicted = Vec::from_iter(
            free_pages.filter(|&page| layout.tenants.counts.get(page) > 0).take(shortfall),
        );
        (evicted.len() == shortfall).then_some(Spot { evicted, ..spot })
    }
}
