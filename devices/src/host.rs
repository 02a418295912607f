//! The host backend: ordinary memory, and work that runs within the call.

use std::{io, ptr, slice};

use fencework_topology::{DeviceInfo, Space};

use crate::{Backend, Error, Result, StreamId, Transfer};

/// The usual granularity of a GPU, so that a job's memory reads the same on both backends.
pub(crate) const PAGE_BYTES: u64 = 2 << 20;

/// Describes a host device of this machine.
pub fn describe() -> DeviceInfo {
    // SAFETY: `sysconf` has no preconditions.
    let (pages, page_bytes) =
        unsafe { (libc::sysconf(libc::_SC_PHYS_PAGES), libc::sysconf(libc::_SC_PAGESIZE)) };
    DeviceInfo::new("host", Space::Host, pages as u64 * page_bytes as u64)
}

/// A device whose memory is a reserved range of the process's address space.
#[derive(Debug)]
pub struct HostBackend {
    base: *mut libc::c_void,
    reserved_bytes: usize,
    capacity: u64,
}

impl HostBackend {
    /// Reserves addresses for `capacity` bytes, and takes no memory yet.
    pub fn open(capacity: u64) -> Result<Self> {
        let pages = capacity.div_ceil(PAGE_BYTES).max(1);
        let reserved_bytes = pages.saturating_mul(PAGE_BYTES) as usize;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping at an address of the kernel's choice aliases nothing.
        let base =
            unsafe { libc::mmap(ptr::null_mut(), reserved_bytes, libc::PROT_NONE, flags, -1, 0) };
        if base == libc::MAP_FAILED {
            return Err(refused("reserve addresses for", capacity));
        }
        Ok(Self { base, reserved_bytes, capacity })
    }
}

fn refused(action: &str, bytes: u64) -> Error {
    let cause = io::Error::last_os_error();
    Error::OutOfMemory(format!("the system refused to {action} {bytes} bytes: {cause}"))
}

impl Backend for HostBackend {
    fn base(&self) -> u64 {
        self.base as u64
    }

    fn capacity(&self) -> u64 {
        self.capacity
    }

    fn page_bytes(&self) -> u64 {
        PAGE_BYTES
    }

    fn map(&mut self, offset: u64, bytes: u64) -> Result<()> {
        assert!(offset + bytes <= self.reserved_bytes as u64, "mapping past the reserved range");
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the pages lie within our own mapping, as just asserted.
        match unsafe { libc::mprotect(self.base.add(offset as usize), bytes as usize, access) } {
            0 => Ok(()),
            _ => Err(refused("provide", bytes)),
        }
    }

    unsafe fn copy(&mut self, _: StreamId, transfer: Transfer) -> Result<u64> {
        let Transfer { from: (_, from), to: (_, to), bytes, .. } = transfer;
        // SAFETY: the caller promises valid ranges that do not overlap.
        unsafe { ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes as usize) };
        Ok(bytes)
    }

    unsafe fn fill(&mut self, _: StreamId, at: u64, bytes: u64, pattern: &[u8]) -> Result<bool> {
        // SAFETY: the caller promises sole use of a mapped range.
        repeat(pattern, unsafe { slice::from_raw_parts_mut(at as *mut u8, bytes as usize) });
        Ok(true)
    }
}

impl Drop for HostBackend {
    fn drop(&mut self) {
        // SAFETY: this is our own mapping, and by the contract all work on it has completed.
        unsafe { libc::munmap(self.base, self.reserved_bytes) };
    }
}

/// Fills `target`, whose length is a positive multiple of the pattern's.
pub(crate) fn repeat(pattern: &[u8], target: &mut [u8]) {
    /// The seed stops doubling here, so that it stays in the first-level cache.
    const SEED_BYTES_MAX: usize = 8 << 10;
    if pattern.iter().all(|&byte| byte == pattern[0]) {
        return target.fill(pattern[0]);
    }
    target[..pattern.len()].copy_from_slice(pattern);
    let (mut seed, mut filled) = (pattern.len(), pattern.len());
    while filled < target.len() {
        let step = seed.min(target.len() - filled);
        target.copy_within(..step, filled);
        filled += step;
        if seed < SEED_BYTES_MAX {
            seed = filled;
        }
    }
}
