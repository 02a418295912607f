//! Page-locked host memory.
//!
//! `cuMemHostAlloc` chooses its own addresses, and frees only whole allocations. So the pinned pool
//! lies in addresses of our own, and locks them page by page.

use std::collections::HashMap;
use std::sync::Arc;

use cudarc::driver::{CudaContext, sys};

use crate::cuda::status::driver;
use crate::host::HostMemory;
use crate::memory::pages;
use crate::{Growth, Memory, MemoryKind, Result};

/// A range that every GPU can reach.
pub(super) struct Locked {
    address: u64,
    context: Arc<CudaContext>,
}

impl Locked {
    /// # Safety
    /// The range is writable, and stays so until the result is dropped.
    pub unsafe fn new(context: &Arc<CudaContext>, address: u64, bytes: u64) -> Result<Self> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the same contract.
        unsafe { driver!(cuMemHostRegister_v2(address as *mut _, bytes as usize, flags)) }?;
        Ok(Self { address, context: Arc::clone(context) })
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        _ = crate::cuda::context::bind(&self.context);
        // SAFETY: we registered it, and by the contract all work on it has completed.
        unsafe { sys::cuMemHostUnregister(self.address as *mut _) };
    }
}

pub(super) struct Pinned {
    /// By address. They are unlocked before their memory goes.
    locked: HashMap<u64, Locked>,
    memory: HostMemory,
    context: Arc<CudaContext>,
}

impl Pinned {
    pub fn new(context: &Arc<CudaContext>) -> Self {
        Self {
            locked: HashMap::new(),
            memory: HostMemory::new(MemoryKind::Pinned),
            context: Arc::clone(context),
        }
    }
}

impl Memory for Pinned {
    fn page_bytes(&self) -> u64 {
        self.memory.page_bytes()
    }

    fn growth(&self) -> Growth {
        Growth::Pages
    }

    fn held_bytes(&self) -> u64 {
        self.memory.held_bytes()
    }

    fn reserve(&mut self, bytes: u64) -> Result<u64> {
        self.memory.reserve(bytes)
    }

    fn map(&mut self, address: u64, bytes: u64) -> Result<()> {
        self.memory.map(address, bytes)?;
        for page in pages(address, bytes, self.page_bytes()) {
            // SAFETY: the page is mapped until `unmap` has unlocked it, and nothing uses it yet.
            unsafe {
                match Locked::new(&self.context, page, self.page_bytes()) {
                    Ok(locked) => _ = self.locked.insert(page, locked),
                    Err(refusal) => return self.unmap(address, bytes).and(Err(refusal)),
                }
            }
        }
        Ok(())
    }

    unsafe fn unmap(&mut self, address: u64, bytes: u64) -> Result<()> {
        pages(address, bytes, self.page_bytes()).for_each(|page| drop(self.locked.remove(&page)));
        // SAFETY: the same contract.
        unsafe { self.memory.unmap(address, bytes) }
    }
}
