//! The host backend: ordinary memory, and work that runs within the call.

mod addresses;
mod limits;
mod memory;

use std::{ptr, slice};

use fencework_topology::{DeviceInfo, Space};
pub(crate) use limits::sysfs;
pub use limits::{address_limit, may_refuse_memory, physical_bytes, process_limit};
pub(crate) use memory::HostMemory;

use crate::{Backend, Memory, MemoryKind, Registration, Result, Side, StreamId, Transfer};

/// Describes a host device of this machine. In a cgroup, its memory is what the group may use.
pub fn describe() -> DeviceInfo {
    DeviceInfo::new("host", Space::Host, limits::memory_bytes())
}

/// A device whose memory is the process's own.
#[derive(Debug)]
pub struct HostBackend {
    capacity: u64,
}

impl HostBackend {
    /// A device that may use `capacity` bytes.
    pub fn new(capacity: u64) -> Self {
        Self { capacity }
    }
}

impl Backend for HostBackend {
    fn capacity(&self) -> u64 {
        self.capacity
    }

    fn open_memory(&mut self, kind: MemoryKind) -> Result<Box<dyn Memory>> {
        Ok(Box::new(HostMemory::new(kind)))
    }

    unsafe fn register(&mut self, _: u64, _: u64) -> Result<Registration> {
        Ok(Box::new(()))
    }

    unsafe fn copy(&mut self, _: StreamId, transfer: Transfer) -> Result<u64> {
        let Transfer { from: (_, from), to: (_, to), bytes, .. } = transfer;
        // SAFETY: the caller promises valid ranges that do not overlap.
        unsafe { ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes as usize) };
        Ok(bytes)
    }

    unsafe fn fill(
        &mut self,
        _: StreamId,
        (_, at): (Side, u64),
        bytes: u64,
        pattern: &[u8],
    ) -> Result<bool> {
        // SAFETY: the caller promises sole use of a mapped range.
        repeat(pattern, unsafe { slice::from_raw_parts_mut(at as *mut u8, bytes as usize) });
        Ok(true)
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
