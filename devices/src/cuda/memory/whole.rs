//! The device memory of a GPU that lacks virtual memory management, which is one allocation.

use std::sync::Arc;

use cudarc::driver::{CudaContext, sys};

use super::managed::check_room_beside_managed;
use crate::cuda::status::driver_get;
use crate::{Growth, Memory, MemoryKind, Result};

pub(super) struct Whole {
    address: Option<u64>,
    held_bytes: u64,
    context: Arc<CudaContext>,
}

impl Whole {
    pub fn new(context: &Arc<CudaContext>) -> Self {
        Self { address: None, held_bytes: 0, context: Arc::clone(context) }
    }
}

impl Memory for Whole {
    fn page_bytes(&self) -> u64 {
        MemoryKind::Device.page_bytes()
    }

    fn growth(&self) -> Growth {
        Growth::Whole
    }

    fn held_bytes(&self) -> u64 {
        self.held_bytes
    }

    fn reserve(&mut self, bytes: u64) -> Result<u64> {
        assert!(self.address.is_none(), "a pool that cannot move pages has one range");
        check_room_beside_managed(self.context.ordinal(), bytes)?;
        // SAFETY: the call takes plain values.
        let address = unsafe { driver_get!(cuMemAlloc_v2(bytes as usize)) }?;
        self.held_bytes = bytes;
        Ok(*self.address.insert(address))
    }

    fn map(&mut self, _: u64, _: u64) -> Result<()> {
        Ok(())
    }

    unsafe fn unmap(&mut self, _: u64, _: u64) -> Result<()> {
        unreachable!("a pool that cannot move pages never unmaps")
    }
}

impl Drop for Whole {
    fn drop(&mut self) {
        if let Some(address) = self.address {
            _ = crate::cuda::context::bind(&self.context);
            // SAFETY: it is ours, and by the contract all work on it has completed.
            unsafe { sys::cuMemFree_v2(address) };
        }
    }
}
