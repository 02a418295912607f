//! A range of the process's addresses, and the system calls that put memory behind it.
//!
//! A range is usually reserved by an inaccessible mapping. But `ulimit -v` counts such a mapping in
//! full, and a pool's range is far longer than what it uses. So under that limit the range is only
//! claimed: it lies where the system maps nothing unasked, and has mappings only where it has memory.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::LazyLock;
use std::{io, ptr};

use parking_lot::Mutex;
use rangemap::RangeSet;

use super::address_limit;

const ANONYMOUS: libc::c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
const READ_WRITE: libc::c_int = libc::PROT_READ | libc::PROT_WRITE;

/// The addresses that can still be claimed.
static UNCLAIMED: LazyLock<Mutex<RangeSet<u64>>> =
    LazyLock::new(|| Mutex::new(RangeSet::from_iter(unfrequented())));

/// Addresses far below those that the system hands out. Their start is random, so that two copies
/// of this library in one process do not claim the same ones.
fn unfrequented() -> Option<Range<u64>> {
    let usual = map_anywhere(0, 1, libc::PROT_NONE).ok()?;
    // SAFETY: the mapping has just been made, and nothing uses it.
    unsafe { libc::munmap(usual as *mut _, 1) };
    let eighth = usual / 8;
    let start = eighth + RandomState::new().hash_one(()) % eighth;
    Some(start..4 * eighth)
}

/// A new mapping, which is at `hint` if those addresses are free.
fn map_anywhere(hint: u64, bytes: u64, access: libc::c_int) -> io::Result<u64> {
    let hint = ptr::without_provenance_mut(hint as usize);
    // SAFETY: without `MAP_FIXED`, a new anonymous mapping replaces and aliases nothing.
    let start = unsafe { libc::mmap(hint, bytes as usize, access, ANONYMOUS, -1, 0) };
    if start == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(start as u64) }
}

fn check(has_succeeded: bool) -> io::Result<()> {
    if has_succeeded { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Dropping it gives back the addresses, and the memory behind them.
pub(super) enum Addresses {
    Reserved(Range<u64>),
    Claimed { range: Range<u64>, mapped: RangeSet<u64> },
}

impl Addresses {
    pub fn new(bytes: u64) -> io::Result<Self> {
        if address_limit().is_some()
            && let Some(claimed) = Self::claim(bytes)
        {
            return Ok(claimed);
        }
        let start = map_anywhere(0, bytes, libc::PROT_NONE)?;
        Ok(Self::Reserved(start..start + bytes))
    }

    fn claim(bytes: u64) -> Option<Self> {
        let mut unclaimed = UNCLAIMED.lock();
        let start = unclaimed.iter().find(|free| free.end - free.start >= bytes)?.start;
        let range = start..start + bytes;
        unclaimed.remove(range.clone());
        Some(Self::Claimed { range, mapped: RangeSet::new() })
    }

    pub fn range(&self) -> &Range<u64> {
        let (Self::Reserved(range) | Self::Claimed { range, .. }) = self;
        range
    }

    fn assert_within(&self, address: u64, bytes: u64) {
        let range = self.range();
        assert!(range.start <= address && address + bytes <= range.end, "a page is out of range");
    }

    /// Puts memory behind pages that have none.
    pub fn provide(&mut self, address: u64, bytes: u64) -> io::Result<()> {
        self.assert_within(address, bytes);
        let Self::Claimed { mapped, .. } = self else {
            // SAFETY: the pages lie within our own mapping.
            let status = unsafe { libc::mprotect(address as *mut _, bytes as usize, READ_WRITE) };
            return check(status == 0);
        };
        let start = map_anywhere(address, bytes, READ_WRITE)?;
        if start != address {
            // SAFETY: the mapping has just been made, and nothing uses it.
            unsafe { libc::munmap(start as *mut _, bytes as usize) };
            return Err(io::Error::other("another mapping has taken the pool's addresses"));
        }
        mapped.insert(address..address + bytes);
        Ok(())
    }

    /// Gives back the memory behind pages, if they have any.
    ///
    /// # Safety
    /// Nothing uses the pages.
    pub unsafe fn take_back(&mut self, address: u64, bytes: u64) -> io::Result<()> {
        self.assert_within(address, bytes);
        let Self::Claimed { mapped, .. } = self else {
            let flags = ANONYMOUS | libc::MAP_FIXED;
            // SAFETY: this replaces pages of our own mapping, which nothing uses.
            let start = unsafe {
                libc::mmap(address as *mut _, bytes as usize, libc::PROT_NONE, flags, -1, 0)
            };
            return check(start != libc::MAP_FAILED);
        };
        let pages = address..address + bytes;
        for run in mapped.overlapping(&pages) {
            // SAFETY: we have mapped these pages, and nothing uses them.
            unsafe { unmap(&(run.start.max(pages.start)..run.end.min(pages.end))) }?;
        }
        mapped.remove(pages);
        Ok(())
    }
}

/// # Safety
/// The caller has mapped the range, and nothing uses it.
unsafe fn unmap(range: &Range<u64>) -> io::Result<()> {
    // SAFETY: the same contract.
    check(unsafe { libc::munmap(range.start as *mut _, (range.end - range.start) as usize) } == 0)
}

impl Drop for Addresses {
    fn drop(&mut self) {
        match self {
            // SAFETY: the mapping is ours, and by `Memory`'s contract all work on it has completed.
            Self::Reserved(range) => _ = unsafe { unmap(range) },
            Self::Claimed { range, mapped } => {
                for run in mapped.iter() {
                    // SAFETY: as above.
                    _ = unsafe { unmap(run) };
                }
                UNCLAIMED.lock().insert(range.clone());
            }
        }
    }
}
