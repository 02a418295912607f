//! A device's pool of one kind of memory.
//!
//! It sees allocations and frees in submission order, and never waits. A freed block can be given
//! away at once, together with its fence. It has two layers:
//!
//! - The [`Layout`] chooses addresses, and so decides what fits. It never looks at what has
//!   completed, so it gives the same answers however far the host has run ahead.
//! - [`Pages`] puts memory behind those addresses: new pages up to the capacity, and then idle ones.

mod chunks;
mod gated;
mod geometry;
mod holes;
mod layout;
mod moves;
mod pages;
mod pieces;
mod search;
#[cfg(test)]
mod tests;

use std::task::Waker;

use fencework_devices::{Growth, Memory};
pub(crate) use geometry::{ALIGNMENT, CAPACITY_MAX, Geometry, Room};
use layout::Layout;
pub(crate) use moves::{Deferred, PlannedMove};
use pages::Pages;
pub(crate) use pieces::PieceId;

use crate::timeline::{Points, TimelineSource};
use crate::{Error, ErrorKind, Result};

/// Names a stream as the program sees it. Unlike a lane, it is the same under every schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StreamName(pub u64);

/// Which blocks a buffer may get whose last uses wait for a semaphore.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Gated {
    /// The caller has admitted the buffer alone, and will never learn what it inherits.
    None,
    /// As above, but its first user's own blocks bring it no new gate.
    Own,
    /// The caller waits for the answer, and takes note of any gates.
    Any,
}

/// Who a block is for.
#[derive(Clone, Copy)]
pub(crate) struct Need {
    pub user: Option<StreamName>,
    pub gated: Gated,
    /// To spare it a wait, the pool may grow so many KiB past its peak, if that is more than usual.
    pub slack_kib: u32,
}

impl Need {
    pub const ADMITTED: Self = Self { user: None, gated: Gated::None, slack_kib: 0 };
    pub const ASKED: Self = Self { gated: Gated::Any, ..Self::ADMITTED };

    #[inline]
    fn is_user_of(&self, past: &Past) -> bool {
        self.user.is_some() && self.user == past.user
    }
}

/// What a block brings back to the pool.
#[derive(Clone, Default)]
pub(crate) struct Past {
    /// It may be touched again once these have completed.
    pub uses: Points,
    /// The stream whose later work follows all those uses, if there is one.
    pub user: Option<StreamName>,
    /// A number for [`Pool::ungate`], if the uses wait for a semaphore.
    pub gated: Option<u64>,
}

pub(crate) struct Block {
    pub piece: PieceId,
    pub bytes: u64,
    pub address: u64,
    /// What the block's first uses must follow.
    pub inherited: Points,
    /// Each move that brings it pages. If any fails, the block has no memory.
    pub moves: Box<[PlannedMove]>,
}

pub(crate) struct Pool {
    layout: Layout,
    pages: Pages,
}

impl Pool {
    pub fn new(memory: Box<dyn Memory>, capacity: u64, timelines: TimelineSource) -> Self {
        let geometry = Geometry::new(capacity, memory.page_bytes(), memory.growth());
        Self { layout: Layout::new(geometry), pages: Pages::new(memory, geometry, timelines) }
    }

    pub fn geometry(&self) -> Geometry {
        self.layout.geometry
    }

    /// Requests whose [charges](Geometry::charge) add up to either figure fit in whatever order
    /// they come, and none is gated. An allocation lowers each by no more than its charge.
    #[inline]
    pub fn headroom(&self) -> Room {
        self.layout.headroom()
    }

    /// A request of this size finds addresses and pages.
    pub fn largest_free(&self) -> u64 {
        self.layout.largest_free()
    }

    pub fn reserved_bytes(&self) -> u64 {
        self.pages.held_bytes
    }

    /// Finds `bytes`, a positive multiple of [`ALIGNMENT`]. The block may be longer.
    #[inline]
    pub fn allocate(&mut self, bytes: u64, need: Need) -> Result<Block> {
        if let Some((piece, offset, inherited)) =
            self.layout.reuse(bytes, need, self.pages.intact_after())
        {
            return Ok(Block {
                piece,
                bytes,
                address: self.pages.address(offset),
                inherited,
                moves: Box::default(),
            });
        }
        if need.gated == Gated::Any && self.layout.geometry.growth == Growth::Chunks {
            return self.allocate_in_chunks(bytes, need);
        }
        self.allocate_anew(bytes, need)
    }

    #[inline(never)]
    fn allocate_anew(&mut self, bytes: u64, need: Need) -> Result<Block> {
        let spot = self
            .layout
            .find(bytes, need, self.layout.geometry.pages_max)
            .ok_or_else(|| self.no_room())?;
        let (spot, planned) = match self.pages.back(&spot, &self.layout) {
            Ok(moves) => (spot, moves),
            // Others have taken the memory, so the request must do with the pages that we have.
            Err(refusal) => {
                let spot = self.layout.find(bytes, need, self.pages.mapped).ok_or(refusal)?;
                self.pages.back(&spot, &self.layout).map(|moves| (spot, moves))?
            }
        };
        let (offset, bytes) = (spot.range.start, spot.range.end - spot.range.start);
        let (piece, mut inherited) = self.layout.take(spot);
        let moves = Vec::from_iter(planned.iter().map(|planned| planned.point));
        inherited.add_all(&moves);
        Ok(Block { piece, bytes, address: self.pages.address(offset), inherited, moves: planned })
    }

    #[inline]
    pub fn free(&mut self, piece: PieceId, past: Past) {
        self.layout.free(piece, past);
    }

    /// The free with this number no longer waits for a semaphore.
    pub fn ungate(&mut self, number: u64) {
        self.layout.ungate(number);
    }

    #[inline]
    pub fn is_moving(&self) -> bool {
        self.pages.is_moving()
    }

    /// Makes the moves whose pages have become idle, and returns how many. `waker` is woken when
    /// there may be more.
    pub fn make_moves(&mut self, waker: &Waker) -> Result<u64> {
        self.pages.make_moves(waker)
    }

    /// Gives back idle pages until no more than `bytes` are reserved. It returns the uses that
    /// keep it from getting there.
    pub fn release_down_to(&mut self, bytes: u64) -> Result<Points> {
        self.pages.release_down_to(bytes, &self.layout)
    }

    pub fn into_memory(self) -> Box<dyn Memory> {
        self.pages.memory
    }

    #[cold]
    fn no_room(&self) -> Error {
        let why = match self.layout.geometry.growth {
            Growth::Pages => "the live buffers touch too many pages",
            Growth::Chunks => {
                "no chunk has a free range so long, and those in use leave no room for another"
            }
            Growth::Whole => "no free range is long enough, and this pool cannot move pages",
        };
        Error::new(ErrorKind::OutOfMemory, why)
    }
}
