//! Where the owner publishes a buffer's address.
//!
//! A caller names a buffer before its actor has placed it. So operations carry a slot, which the
//! actor fills and then publishes by advancing its memory timeline. The block may be promised to a
//! new buffer as soon as it is freed, but the slot stays until the free's fence has completed,
//! since held operations still name it.

use std::cell::UnsafeCell;
use std::ptr::NonNull;

use crate::Error;
use crate::pool::{PieceId, PlannedMove};
use crate::timeline::Points;

const SLOTS_IN_CHUNK: usize = 64;

#[derive(Default)]
pub(crate) struct Placement {
    pub address: u64,
    pub piece: PieceId,
    /// Counts the device's placements.
    pub number: u64,
    /// The uses of the block's earlier owners, which every first use of a range must follow.
    pub inherited: Points,
    /// Those of them that bring the block's pages.
    pub moves: Box<[PlannedMove]>,
    /// Why there is no block.
    pub failure: Option<Error>,
}

impl Placement {
    pub fn failed(cause: Error) -> Self {
        Self { failure: Some(cause), ..Self::default() }
    }

    #[inline]
    pub fn may_lack(&self) -> bool {
        self.failure.is_some() || !self.moves.is_empty()
    }

    /// Why the buffer has no memory. Its moves have been made.
    #[cold]
    pub fn lack(&self) -> Option<Error> {
        let failed_move = || self.moves.iter().find_map(|planned| planned.failure.get().cloned());
        self.failure.clone().or_else(failed_move)
    }
}

/// A slot of a [`SlotStore`]. Like a `TimelineRef`, it is stored only inside its runtime.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct SlotRef(NonNull<UnsafeCell<Placement>>);

// SAFETY: the contracts of `get` and `set` order every access.
unsafe impl Send for SlotRef {}

impl SlotRef {
    /// # Safety
    /// The slot's placement has been published, and its free has not completed.
    #[inline]
    pub unsafe fn get<'a>(self) -> &'a Placement {
        // SAFETY: nothing writes the slot in that time.
        unsafe { &*self.0.as_ref().get() }
    }

    /// # Safety
    /// The caller is the owner's actor, and is handling this slot's request to be placed, or else
    /// nothing but the caller uses the slot.
    #[inline]
    pub unsafe fn set(self, placement: Placement) {
        // SAFETY: the last buffer's users have completed, and the next one's wait for publication.
        unsafe { *self.0.as_ref().get() = placement };
    }
}

/// Owns a device's slots, at addresses that never change.
#[derive(Default)]
pub(crate) struct SlotStore {
    chunks: Vec<Vec<UnsafeCell<Placement>>>,
    pub vacant: Vec<SlotRef>,
}

impl SlotStore {
    pub fn with_room(slots: usize) -> Self {
        let mut store = Self::default();
        store.grow(slots);
        store
    }

    #[inline]
    pub fn take(&mut self) -> SlotRef {
        loop {
            if let Some(slot) = self.vacant.pop() {
                return slot;
            }
            self.grow(SLOTS_IN_CHUNK);
        }
    }

    #[cold]
    fn grow(&mut self, slots: usize) {
        let chunk: Vec<_> = (0..slots).map(|_| UnsafeCell::default()).collect();
        self.vacant.extend(chunk.iter().rev().map(|slot| SlotRef(NonNull::from(slot))));
        self.chunks.push(chunk);
    }
}
