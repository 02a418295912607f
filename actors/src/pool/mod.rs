//! A device's pool: one range of addresses, backed by pages as it grows.
//!
//! It sees allocations and frees in submission order, and never waits. A freed block can be given
//! away at once, together with its fence. The pool makes no call of its own: it is handed a
//! function that maps pages.

mod holes;
mod parked;
#[cfg(test)]
mod tests;

use holes::Holes;
use parked::{Freed, Parked};

use crate::timeline::{Points, TimelineRef};
use crate::{Error, ErrorKind, Result};

/// Of every block, on every backend. It is what CUDA's own allocator gives.
pub(crate) const ALIGNMENT: u64 = 256;

/// The latest frees are kept out of the search trees, since the next request often has their size.
const RECENT_MAX: usize = 8;
/// The pool never maps less, capacity allowing, so a small job maps once.
const MAPPED_BYTES_MIN: u64 = 8 << 20;
/// To spare a buffer a wait, the pool grows past the peak of live bytes by twice that buffer's
/// size, which keeps a pipeline of three stages full, or by this fraction of the peak if that is more.
const ALLOWANCE_DIVISOR: u64 = 16;
/// How many unsuitable ranges a search for a *better* block passes before it gives up.
const SEARCH_STEPS: usize = 64;

/// Who a block is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    /// The caller has admitted the buffer alone, and will never learn what it inherits. So the block
    /// must bring no new gate. Its first user is this stream, if that stream's own pending blocks
    /// are fit for it.
    Admitted(Option<TimelineRef>),
    /// The caller waits for the answer, and takes note of any gates.
    Asked,
}

pub(crate) struct Block {
    pub offset: u64,
    /// What the block's first uses must follow.
    pub inherited: Points,
}

pub(crate) struct Pool {
    capacity: u64,
    page_bytes: u64,
    mapped: u64,
    /// Everything from here on is free, with no fence. An allocation raises it by at most its size.
    frontier: u64,
    live: u64,
    peak_live: u64,
    frees: u64,
    recent: Vec<Freed>,
    holes: Holes,
    parked: Parked,
}

/// Backs `(offset, bytes)` of the range with memory.
type Map<'a> = &'a mut dyn FnMut(u64, u64) -> Result<()>;

impl Pool {
    pub fn new(capacity: u64, page_bytes: u64) -> Self {
        Self {
            capacity,
            page_bytes,
            mapped: 0,
            frontier: 0,
            live: 0,
            peak_live: 0,
            frees: 0,
            recent: Vec::with_capacity(RECENT_MAX),
            holes: Holes::default(),
            parked: Parked::default(),
        }
    }

    /// Requests that add up to this much fit in whatever order they come, and none is gated.
    pub fn headroom(&self) -> u64 {
        self.capacity - self.frontier
    }

    pub fn mapped_bytes(&self) -> u64 {
        self.mapped
    }

    #[inline]
    pub fn free(&mut self, offset: u64, bytes: u64, uses: Points) {
        if self.recent.len() == RECENT_MAX {
            let oldest = self.recent.remove(0);
            self.park(oldest);
        }
        self.live -= bytes;
        self.frees += 1;
        self.recent.push(Freed { range: offset..offset + bytes, uses, number: self.frees });
    }

    /// Finds `bytes`, a positive multiple of [`ALIGNMENT`].
    #[inline]
    pub fn allocate(&mut self, bytes: u64, need: Need, map: Map<'_>) -> Result<Block> {
        let is_ready = |freed: &Freed| {
            freed
                .uses
                .iter()
                .all(|point| need == Need::Admitted(Some(point.timeline)) || point.is_complete())
        };
        let is_match =
            |freed: &Freed| freed.range.end - freed.range.start == bytes && is_ready(freed);
        let block = match self.recent.iter().rposition(is_match) {
            Some(index) => {
                let Freed { range, uses, .. } = self.recent.remove(index);
                Block { offset: range.start, inherited: uses }
            }
            None => self.search(bytes, need, &is_ready, map)?,
        };
        self.live += bytes;
        self.peak_live = self.peak_live.max(self.live);
        Ok(block)
    }

    /// The policy, from the best kind of block to the worst.
    fn search(
        &mut self,
        bytes: u64,
        need: Need,
        is_ready: &dyn Fn(&Freed) -> bool,
        map: Map<'_>,
    ) -> Result<Block> {
        while let Some(freed) = self.recent.pop() {
            self.park(freed);
        }
        self.lower_frontier();
        let is_ungated =
            |freed: &Freed| is_ready(freed) || !freed.uses.iter().any(|point| point.is_gated());
        let frees = self.frees;
        let ungated_of_age = |pool: &Self, age: u64| {
            let is_old = |freed: &Freed| {
                is_ready(freed) || (freed.number + age <= frees && is_ungated(freed))
            };
            pool.best_fit(bytes, &is_old, SEARCH_STEPS)
        };
        let peak = self.peak_live.max(self.live + bytes);
        let allowance = (peak + (2 * bytes).max(peak / ALLOWANCE_DIVISOR))
            .max(self.mapped)
            .max(MAPPED_BYTES_MIN);
        let mut refusal = None;
        let mut grow = |pool: &mut Self, accept: &dyn Fn(&Freed) -> bool, limit: u64| {
            let offset = pool.top_fit(accept);
            let fits = offset + bytes <= limit.min(pool.capacity);
            (fits
                && pool
                    .map_through(offset + bytes, map)
                    .map_err(|error| refusal = Some(error))
                    .is_ok())
            .then_some(offset)
        };
        let offset = (self.best_fit(bytes, is_ready, SEARCH_STEPS))
            .or_else(|| grow(self, is_ready, allowance))
            .or_else(|| [1024, 64, 4].into_iter().find_map(|age| ungated_of_age(self, age)))
            .or_else(|| self.best_fit(bytes, &is_ungated, usize::MAX))
            .or_else(|| grow(self, &is_ungated, u64::MAX))
            .or_else(|| self.best_fit(bytes, &|_| true, usize::MAX).filter(|_| need == Need::Asked))
            .or_else(|| (need == Need::Asked).then(|| grow(self, &|_| true, u64::MAX))?);
        match offset {
            Some(offset) => Ok(self.take(offset, bytes)),
            None => Err(refusal.unwrap_or_else(|| self.fragmented())),
        }
    }

    /// The smallest hole with `bytes` in a row whose fences are all acceptable.
    fn best_fit(
        &self,
        bytes: u64,
        accept: &dyn Fn(&Freed) -> bool,
        mut steps: usize,
    ) -> Option<u64> {
        for hole in self.holes.fitting(bytes) {
            let mut start = hole.start;
            for freed in self.parked.within(hole.clone()) {
                if freed.range.start >= start + bytes || start + bytes > hole.end {
                    break;
                }
                if !accept(freed) {
                    start = freed.range.end;
                    steps = steps.checked_sub(1)?;
                }
            }
            if start + bytes <= hole.end {
                return Some(start);
            }
        }
        None
    }

    /// Where the acceptable free memory that reaches the frontier starts.
    fn top_fit(&self, accept: &dyn Fn(&Freed) -> bool) -> u64 {
        let Some(top) = self.holes.ending_at(self.frontier) else { return self.frontier };
        let last_refused = self.parked.within(top.clone()).rfind(|freed| !accept(freed));
        last_refused.map_or(top.start, |freed| freed.range.end)
    }

    /// Gives callers back the headroom of what is free at the top.
    fn lower_frontier(&mut self) {
        let lower = self.top_fit(&|freed| freed.uses.iter().all(|point| point.is_complete()));
        if lower < self.frontier {
            self.holes.carve(lower..self.frontier);
            self.parked.take(lower..self.frontier);
            self.frontier = lower;
        }
    }

    fn map_through(&mut self, end: u64, map: Map<'_>) -> Result<()> {
        if end > self.mapped {
            let [generous, needed] = [end.max(MAPPED_BYTES_MIN).min(self.capacity), end]
                .map(|end| end.next_multiple_of(self.page_bytes));
            let mut extend = |to: u64| map(self.mapped, to - self.mapped).map(|()| to);
            self.mapped = extend(generous)
                .or_else(|error| if needed < generous { extend(needed) } else { Err(error) })?;
        }
        Ok(())
    }

    fn take(&mut self, offset: u64, bytes: u64) -> Block {
        let recycled = offset..self.frontier.min(offset + bytes);
        if !recycled.is_empty() {
            self.holes.carve(recycled.clone());
        }
        self.frontier = self.frontier.max(offset + bytes);
        Block { offset, inherited: self.parked.take(recycled) }
    }

    fn park(&mut self, freed: Freed) {
        self.holes.add(freed.range.clone());
        self.parked.add(freed);
    }

    fn fragmented(&self) -> Error {
        let largest = self.holes.largest().max(self.capacity - self.top_fit(&|_| true));
        Error::new(
            ErrorKind::OutOfMemory,
            format_args!("the largest free range has {largest} bytes"),
        )
    }
}
