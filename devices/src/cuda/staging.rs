//! Pinned memory for one stream's transfers. An "async" copy of pageable memory may block, so
//! every byte to or from the host passes through here.

use std::collections::VecDeque;
use std::ptr;

use cudarc::driver::sys;

use super::status::driver_get;
use crate::Result;

const STAGING_BYTES: u64 = 8 << 20;
/// Small enough that the host fills or empties one piece while the GPU moves the others.
pub(super) const PIECE_BYTES_MAX: u64 = 1 << 20;
const PIECE_ALIGNMENT: u64 = 256;

struct Piece {
    /// Its position in the endless sequence of laps around the ring.
    start: u64,
    bytes: u64,
    /// The first event of the stream that follows the piece's copy.
    sequence: u64,
    /// Where a download goes once it has arrived.
    landing: Option<u64>,
}

/// A ring: pieces come back in the order taken, as the stream's events complete.
pub(super) struct Staging {
    base: u64,
    pieces: VecDeque<Piece>,
}

impl Staging {
    pub fn new() -> Result<Self> {
        let (bytes, portable) = (STAGING_BYTES as usize, sys::CU_MEMHOSTALLOC_PORTABLE);
        // SAFETY: the call takes plain values.
        let base = unsafe { driver_get!(cuMemHostAlloc(bytes, portable)) }?;
        Ok(Self { base: base as u64, pieces: VecDeque::new() })
    }

    /// The address of `bytes` that stay taken until event number `sequence` has completed.
    pub fn take(&mut self, bytes: u64, sequence: u64) -> Option<u64> {
        let oldest = self.pieces.front().map_or(0, |piece| piece.start);
        let end = self.pieces.back().map_or(0, |piece| piece.start + piece.bytes);
        let mut start = end.next_multiple_of(PIECE_ALIGNMENT);
        if start % STAGING_BYTES + bytes > STAGING_BYTES {
            start = start.next_multiple_of(STAGING_BYTES);
        }
        if start + bytes > oldest + STAGING_BYTES {
            return None;
        }
        self.pieces.push_back(Piece { start, bytes, sequence, landing: None });
        Some(self.base + start % STAGING_BYTES)
    }

    /// Has the piece just taken copied to `address` when it comes back.
    ///
    /// # Safety
    /// `address` stays valid for that many bytes until then, or until [`abandon`](Self::abandon).
    pub unsafe fn land_at(&mut self, address: u64) {
        self.pieces.back_mut().expect("a piece was just taken").landing = Some(address);
    }

    /// Event number `sequence` has completed.
    pub fn release(&mut self, sequence: u64) {
        while self.pieces.front().is_some_and(|piece| piece.sequence <= sequence) {
            if let Some(Piece { start, bytes, landing: Some(to), .. }) = self.pieces.pop_front() {
                let from = (self.base + start % STAGING_BYTES) as *const u8;
                // SAFETY: the GPU has finished with the piece, and `land_at` vouches for `to`.
                unsafe { ptr::copy_nonoverlapping(from, to as *mut u8, bytes as usize) };
            }
        }
    }

    /// Forgets every piece, so that none lands.
    pub fn abandon(&mut self) {
        self.pieces.clear();
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // SAFETY: this is our own allocation, and by the contract all work on it has completed.
        unsafe { sys::cuMemFreeHost(self.base as *mut _) };
    }
}
