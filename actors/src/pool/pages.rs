//! Puts memory behind the addresses that the layout has chosen.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::ops::Range;
use std::task::Waker;

use fencework_devices::Memory;

use super::geometry::{Geometry, Growth, PageTable, segment_of, within_segment};
use super::layout::{Layout, Spot};
use super::moves::{Move, Moves, PlannedMove};
use crate::timeline::{Points, TimelineSource};
use crate::{Error, Result};

pub(super) struct Pages {
    pub memory: Box<dyn Memory>,
    geometry: Geometry,
    /// Each segment's first address.
    bases: Vec<u64>,
    /// These two are as they will be once all moves have been made.
    is_mapped: PageTable<bool>,
    pub mapped: u64,
    pub held_bytes: u64,
    /// How many frees there had been when a page last left, or all, if one has failed to come.
    disturbed_at: u64,
    /// For each page that a pending move names, the last such move.
    last_moves: HashMap<u64, PlannedMove>,
    moves: Moves,
}

impl Pages {
    pub fn new(memory: Box<dyn Memory>, geometry: Geometry, timelines: TimelineSource) -> Self {
        Self {
            memory,
            geometry,
            bases: Vec::new(),
            is_mapped: PageTable::new(geometry),
            mapped: 0,
            held_bytes: 0,
            disturbed_at: 0,
            last_moves: HashMap::new(),
            moves: Moves::new(timelines),
        }
    }

    #[inline]
    pub fn address(&self, offset: u64) -> u64 {
        self.bases[segment_of(offset)] + within_segment(offset)
    }

    #[inline]
    pub fn is_moving(&self) -> bool {
        !self.last_moves.is_empty()
    }

    /// The block of a free whose number is above this still has all its pages.
    #[inline]
    pub fn intact_after(&self) -> u64 {
        if self.is_moving() { u64::MAX } else { self.disturbed_at }
    }

    /// Sees to it that the spot will have pages, and returns the moves that bring them. On failure,
    /// it holds no more memory than before.
    #[inline]
    pub fn back(&mut self, spot: &Spot, layout: &Layout) -> Result<Box<[PlannedMove]>> {
        if self.is_mapped.count_default(&spot.range) == 0
            && !self.is_moving()
            && spot.evicted.is_empty()
        {
            return Ok(Box::default());
        }
        if self.geometry.growth == Growth::Chunks {
            return self.add_chunk(spot, layout).map(|()| Box::default());
        }
        let provided = self.provide(spot, layout);
        self.held_bytes = self.memory.held_bytes();
        provided?;
        // A later move of a line does not stand for an earlier one, which may fail alone.
        let mut moves = Vec::from_iter(self.moves_of(self.geometry.pages(&spot.range)));
        moves.sort_unstable_by_key(|planned| (planned.point.timeline.id, planned.point.value));
        moves.dedup_by_key(|planned| planned.point);
        Ok(moves.into_iter().cloned().collect())
    }

    /// Takes the chunk that the spot starts.
    #[cold]
    fn add_chunk(&mut self, spot: &Spot, layout: &Layout) -> Result<()> {
        let bytes = layout.new_segment_bytes(&spot.range).expect("a chunk has all its pages");
        let base = self.memory.reserve(bytes).map_err(Error::from_backend)?;
        if let Err(refusal) = self.memory.map(base, bytes) {
            self.memory.unreserve(base);
            return Err(Error::from_backend(refusal));
        }
        let chunk = spot.range.start..spot.range.start + bytes;
        let segment = segment_of(chunk.start);
        self.bases.resize(self.bases.len().max(segment + 1), 0);
        self.bases[segment] = base;
        self.note(&Vec::from_iter(self.geometry.pages(&chunk)), true);
        self.held_bytes += bytes;
        Ok(())
    }

    /// Gives back a chunk whose last uses have completed.
    pub fn release_chunk(&mut self, chunk: &Range<u64>) -> Result<()> {
        let base = self.address(chunk.start);
        let bytes = chunk.end - chunk.start;
        self.note(&Vec::from_iter(self.geometry.pages(chunk)), false);
        self.held_bytes -= bytes;
        // SAFETY: as stated, and the layout has forgotten the chunk.
        unsafe { self.memory.unmap(base, bytes) }.map_err(Error::from_backend)?;
        self.memory.unreserve(base);
        Ok(())
    }

    #[cold]
    fn provide(&mut self, spot: &Spot, layout: &Layout) -> Result<()> {
        if segment_of(spot.range.start) == self.bases.len() {
            self.bases.push(
                self.memory.reserve(self.geometry.segment_bytes()).map_err(Error::from_backend)?,
            );
        }
        let mut missing = Vec::from_iter(
            self.geometry.pages(&spot.range).filter(|&page| !self.is_mapped.get(page)),
        );
        // Addresses that a page has yet to leave come last, since nothing can be mapped there now.
        missing.sort_by_key(|page| self.last_moves.contains_key(page));
        let behind_gates = missing.split_off(missing.len().saturating_sub(spot.evicted.len()));

        let needed = layout.tenants.occupied_with(&spot.range) - spot.evicted.len() as u64;
        let affordable = self.geometry.whole_pages.max(needed).saturating_sub(self.mapped);
        let mut new = missing.len().min(affordable as usize);
        let mut idle = self.idle_pages(missing.len() - new, &spot.range, layout);
        if let Err(refusal) = self.map_now(&missing[..new]) {
            idle = self.idle_pages(missing.len(), &spot.range, layout);
            new = (!idle.is_empty()).then(|| missing.len() - idle.len()).ok_or(refusal)?;
            self.map_now(&missing[..new])?;
        }
        missing.retain(|&page| !self.is_mapped.get(page));
        self.schedule(Move { from: idle, to: missing }, false, layout);
        self.schedule(Move { from: spot.evicted.clone(), to: behind_gates }, true, layout);
        Ok(())
    }

    /// Up to `count` mapped pages with no tenant, outside `except`. Those whose uses have completed
    /// come first.
    fn idle_pages(&self, count: usize, except: &Range<u64>, layout: &Layout) -> Vec<u64> {
        let is_idle = |page: u64| {
            layout.tenants.counts.get(page) == 0
                && (page + self.geometry.page_bytes <= except.start || except.end <= page)
        };
        let mut candidates =
            self.is_mapped.descending().filter(|&(page, is_mapped)| is_mapped && is_idle(page));
        let (mut quiet, mut busy, pending) =
            (Vec::new(), Vec::new(), LazyCell::new(|| layout.pending()));
        while self.geometry.can_move()
            && quiet.len() < count
            && let Some((page, _)) = candidates.next()
        {
            let list = if self.last_uses(&[page], &pending).keep_pending() {
                &mut busy
            } else {
                &mut quiet
            };
            list.push(page);
        }
        quiet.into_iter().chain(busy).take(count).collect()
    }

    fn moves_of(&self, pages: impl IntoIterator<Item = u64>) -> impl Iterator<Item = &PlannedMove> {
        pages.into_iter().filter_map(|page| self.last_moves.get(&page))
    }

    /// What must complete before these pages are unmapped.
    fn last_uses(&self, pages: &[u64], pending: &[(Range<u64>, &Points)]) -> Points {
        let mut uses = Points::default();
        for earlier in self.moves_of(pages.iter().copied()) {
            uses.add(earlier.point);
        }
        for page in pages.iter().map(|&page| self.geometry.page(page)) {
            let later = &pending[pending.partition_point(|(range, _)| range.end <= page.start)..];
            later
                .iter()
                .take_while(|(range, _)| range.start < page.end)
                .for_each(|(_, points)| uses.add_all(points));
        }
        uses
    }

    fn schedule(&mut self, action: Move, is_gated: bool, layout: &Layout) {
        if action.from.is_empty() && action.to.is_empty() {
            return;
        }
        let mut waits = self.last_uses(&action.from, &layout.pending());
        for earlier in self.moves_of(action.to.iter().copied()) {
            waits.add(earlier.point);
        }
        self.disturbed_at = self.disturbed_at.max(layout.frees);
        self.note(&action.from, false);
        self.note(&action.to, true);
        let pages = [&action.from[..], &action.to].concat();
        let planned = self.moves.push(waits, action, is_gated);
        self.last_moves.extend(pages.into_iter().map(|page| (page, planned.clone())));
    }

    pub fn make_moves(&mut self, waker: &Waker) -> Result<u64> {
        let (mut made, mut outcome) = (0, Ok(()));
        while let Some((PlannedMove { point, failure }, Move { from, to })) =
            self.moves.pop_due(waker)
        {
            outcome = outcome.and(self.unmap(&from));
            let mapped = self.map(&to);
            self.memory.release_spares();
            let mut is_last = |page: &u64| {
                self.last_moves.get(page).is_some_and(|last| last.point == point)
                    && self.last_moves.remove(page).is_some()
            };
            from.iter().for_each(|page| _ = is_last(page));
            let settled = Vec::from_iter(to.into_iter().filter(is_last));
            if let Err(refusal) = mapped {
                self.note(&settled, false);
                self.disturbed_at = u64::MAX;
                failure.get_or_init(|| refusal);
            }
            self.held_bytes = self.memory.held_bytes();
            point.timeline.completed.advance(point.value);
            made += 1;
        }
        outcome.map(|()| made)
    }

    pub fn release_down_to(&mut self, bytes: u64, layout: &Layout) -> Result<Points> {
        let excess = self.mapped.saturating_sub(bytes / self.geometry.page_bytes);
        let idle = self.idle_pages(excess as usize, &(0..0), layout);
        let pending = if idle.is_empty() { Vec::new() } else { layout.pending() };
        let (busy, quiet): (Vec<_>, Vec<_>) =
            idle.into_iter().partition(|&page| self.last_uses(&[page], &pending).keep_pending());
        if !quiet.is_empty() {
            self.note(&quiet, false);
            self.disturbed_at = self.disturbed_at.max(layout.frees);
            self.unmap(&quiet)?;
            self.memory.release_spares();
            self.held_bytes = self.memory.held_bytes();
        }
        Ok(self.last_uses(&busy, &pending))
    }

    fn note(&mut self, pages: &[u64], is_mapped: bool) {
        for &page in pages {
            let was_mapped = std::mem::replace(
                &mut self.is_mapped.edit(&self.geometry.page(page))[0],
                is_mapped,
            );
            self.mapped = self.mapped + u64::from(is_mapped) - u64::from(was_mapped);
        }
    }

    /// Maps those of `pages` that no move names.
    fn map_now(&mut self, pages: &[u64]) -> Result<()> {
        let pages = Vec::from_iter(
            pages.iter().copied().filter(|page| !self.last_moves.contains_key(page)),
        );
        self.map(&pages).map(|()| self.note(&pages, true))
    }

    /// The address and the bytes of each run of neighbours among `pages`.
    fn runs(&self, pages: &[u64]) -> Vec<(u64, u64)> {
        let (mut pages, page_bytes) = (pages.to_vec(), self.geometry.page_bytes);
        pages.sort_unstable();
        let runs = pages.chunk_by(|page, next| page + page_bytes == *next);
        runs.map(|run| (self.address(run[0]), run.len() as u64 * page_bytes)).collect()
    }

    /// Maps all of them, or none.
    fn map(&mut self, pages: &[u64]) -> Result<()> {
        let runs = self.runs(pages);
        for (index, &(address, bytes)) in runs.iter().enumerate() {
            if let Err(refusal) = self.memory.map(address, bytes) {
                for &(address, bytes) in &runs[..index] {
                    // SAFETY: nothing has been told of these pages.
                    _ = unsafe { self.memory.unmap(address, bytes) };
                }
                self.memory.release_spares();
                return Err(Error::from_backend(refusal));
            }
        }
        Ok(())
    }

    /// Their last uses have completed.
    fn unmap(&mut self, pages: &[u64]) -> Result<()> {
        let runs = self.runs(pages);
        // SAFETY: as stated, and a page with no tenant gets no further use.
        let unmap = |(address, bytes)| unsafe { self.memory.unmap(address, bytes) };
        runs.into_iter().try_for_each(unmap).map_err(Error::from_backend)
    }
}
