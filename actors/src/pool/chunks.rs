//! How a pool grows and shrinks whose addresses the driver chooses, as it does for managed memory.
//!
//! Each segment is a chunk, which is taken whole when a request finds no room in the others. The
//! chunks together stay within the capacity. Those that hold no buffer are given back only for a
//! request that needs their share of it, since a GPU may drain its work to free one.

use std::ops::Range;

use super::geometry::{Growth, segment_of, segment_start};
use super::holes::Hole;
use super::layout::Layout;
use super::{ALIGNMENT, Block, Gated, Need, Pool};
use crate::Result;
use crate::timeline::Points;

/// A new chunk adds at least this fraction to the others, which keeps them few.
const GROWTH_DIVISOR: u64 = 8;

impl Layout {
    /// The sum of the chunks.
    fn chunk_bytes(&self) -> u64 {
        self.segments.iter().sum()
    }

    /// The length of a new chunk for a request, if one fits. It is a multiple of the request, so
    /// that buffers of one size leave no gaps.
    pub(super) fn next_chunk_bytes(&self, bytes: u64) -> Option<u64> {
        let held = self.chunk_bytes();
        let room = (self.geometry.capacity - held) / ALIGNMENT * ALIGNMENT;
        let wanted = (held / GROWTH_DIVISOR).max(self.geometry.page_bytes).next_multiple_of(bytes);
        (bytes <= room).then(|| wanted.min(room))
    }

    fn chunk(&self, segment: usize) -> Range<u64> {
        segment_start(segment)..segment_start(segment) + self.segments[segment]
    }

    /// The hole in each chunk that has no buffer and no gated free, if the capacity without those
    /// chunks has room for `bytes`.
    fn chunks_in_the_way(&self, bytes: u64) -> Vec<Hole> {
        let arena = &self.pieces.arenas[0];
        let mut idle = Vec::new();
        let mut kept_bytes = self.chunk_bytes();
        for segment in 0..self.segments.len() {
            let chunk = self.chunk(segment);
            let is_latest = chunk.end == arena.fresh.end;
            let used_end = if is_latest { arena.fresh.start } else { chunk.end };
            let hole = arena.holes.exactly(chunk.start..used_end);
            if let Some(hole) = hole.filter(|hole| self.tenants.are_absent(&hole.range())) {
                idle.push(hole);
                kept_bytes -= self.segments[segment];
            }
        }
        if kept_bytes + bytes <= self.geometry.capacity { idle } else { Vec::new() }
    }

    fn uses_of(&self, holes: &[Hole]) -> Points {
        let mut uses = Points::default();
        for id in holes.iter().flat_map(|hole| self.pieces.upward(hole.first)) {
            uses.add_all(&self.pieces[id].past.uses);
        }
        uses
    }

    /// Forgets the chunk that `hole` fills, and returns its offsets.
    fn remove_chunk(&mut self, hole: Hole) -> Range<u64> {
        let segment = segment_of(hole.start);
        let chunk = self.chunk(segment);
        self.pieces.remove_hole(hole);
        if chunk.end == self.pieces.arenas[0].fresh.end {
            self.pieces.restart(0, 0..0);
        }
        self.footprint -= hole.bytes;
        self.segments[segment] = 0;
        chunk
    }
}

impl Pool {
    /// Serves a caller that waits for the answer, and can ask again. Giving back idle chunks comes
    /// before taking a gated block, and it is all of them or none, so that timing does not show.
    #[cold]
    pub(super) fn allocate_in_chunks(&mut self, bytes: u64, need: Need) -> Result<Block> {
        let refusal = match self.allocate_anew(bytes, Need { gated: Gated::None, ..need }) {
            Ok(block) => return Ok(block),
            Err(refusal) => refusal,
        };
        let idle = self.layout.chunks_in_the_way(bytes);
        if self.layout.uses_of(&idle).keep_pending() {
            return Err(refusal);
        }
        for hole in idle {
            let chunk = self.layout.remove_chunk(hole);
            self.pages.release_chunk(&chunk)?;
        }
        self.allocate_anew(bytes, need)
    }

    /// If there are any, the request that has just been refused should be made again once they
    /// have completed. None is gated.
    pub fn uses_in_the_way(&self, bytes: u64) -> Points {
        match self.layout.geometry.growth {
            Growth::Chunks => self.layout.uses_of(&self.layout.chunks_in_the_way(bytes)),
            Growth::Pages | Growth::Whole => Points::default(),
        }
    }
}
