//! Measures the process's memory, for the tests and soaks that look for growth.

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use anyhow::{Context, Result};

/// The system's allocator, with counts. A test program makes it its `#[global_allocator]`.
pub struct Counting;

static TAKEN_BYTES: AtomicI64 = AtomicI64::new(0);
static LIVE_BYTES: AtomicI64 = AtomicI64::new(0);

impl Counting {
    /// The bytes of all allocations so far.
    pub fn taken_bytes() -> i64 {
        TAKEN_BYTES.load(Relaxed)
    }

    /// The bytes of the allocations that have not been freed.
    pub fn live_bytes() -> i64 {
        LIVE_BYTES.load(Relaxed)
    }
}

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        TAKEN_BYTES.fetch_add(layout.size() as i64, Relaxed);
        LIVE_BYTES.fetch_add(layout.size() as i64, Relaxed);
        // SAFETY: the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size() as i64, Relaxed);
        // SAFETY: the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The process's resident memory, as Linux reports it.
pub fn resident_kib() -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line =
        status.lines().find_map(|line| line.strip_prefix("VmRSS:")).context("there is no VmRSS")?;
    Ok(line.trim_end_matches("kB").trim().parse()?)
}
