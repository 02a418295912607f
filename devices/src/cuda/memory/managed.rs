//! Managed memory. The driver chooses its addresses, so each chunk of a pool is one allocation.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use cudarc::driver::{CudaContext, sys};
use parking_lot::Mutex;

use super::free_bytes;
use crate::cuda::library::advise;
use crate::cuda::status::driver_get;
use crate::{Error, Growth, Memory, MemoryKind, Result};

/// The managed bytes that all the process's pools have on one GPU. The driver does not say which of
/// their pages are on the GPU already, so all count as yet to come.
#[derive(Clone, Copy, Default)]
struct Totals {
    all: u64,
    /// Those of the pools that may not oversubscribe the GPU.
    guarded: u64,
}

/// By the GPU's ordinal.
static TOTALS: Mutex<BTreeMap<usize, Totals>> = Mutex::new(BTreeMap::new());

fn check_fit(bytes: u64, managed: u64, free: u64) -> Result<()> {
    if managed + bytes <= free {
        return Ok(());
    }
    Err(Error::OutOfMemory(format!(
        "{bytes} more bytes, beside {managed} of managed memory, exceed the {free} that the GPU has free; \
         to oversubscribe it, set `capacity_in` for the managed kinds"
    )))
}

/// Refuses new device memory that would leave too little free for the managed memory of `gpu`,
/// whose context is current.
pub(super) fn check_room_beside_managed(gpu: usize, bytes: u64) -> Result<()> {
    let guarded = TOTALS.lock().get(&gpu).map_or(0, |totals| totals.guarded);
    if guarded == 0 || bytes == 0 { Ok(()) } else { check_fit(bytes, guarded, free_bytes()?) }
}

/// Counts a chunk among its GPU's managed bytes, until it is dropped.
struct Counted {
    gpu: usize,
    share: Totals,
}

impl Counted {
    fn new(gpu: usize, bytes: u64, may_oversubscribe: bool) -> Result<Self> {
        let free = if may_oversubscribe { u64::MAX } else { free_bytes()? };
        let share = Totals { all: bytes, guarded: if may_oversubscribe { 0 } else { bytes } };
        let mut by_gpu = TOTALS.lock();
        let totals = by_gpu.entry(gpu).or_default();
        check_fit(bytes, totals.all, free)?;
        totals.all += share.all;
        totals.guarded += share.guarded;
        Ok(Self { gpu, share })
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        let mut by_gpu = TOTALS.lock();
        let totals = by_gpu.entry(self.gpu).or_default();
        totals.all -= self.share.all;
        totals.guarded -= self.share.guarded;
    }
}

struct Chunk {
    address: u64,
    counted: Counted,
    context: Arc<CudaContext>,
}

impl Drop for Chunk {
    fn drop(&mut self) {
        _ = crate::cuda::context::bind(&self.context);
        // SAFETY: it is ours, and by the contract all work on it has completed.
        unsafe { sys::cuMemFree_v2(self.address) };
    }
}

pub(super) struct Managed {
    kind: MemoryKind,
    /// More managed memory than a GPU has free can hang it, so only the user may ask for that.
    may_oversubscribe: bool,
    /// By address.
    chunks: HashMap<u64, Chunk>,
    context: Arc<CudaContext>,
}

impl Managed {
    pub fn new(context: &Arc<CudaContext>, kind: MemoryKind, may_oversubscribe: bool) -> Self {
        Self { kind, may_oversubscribe, chunks: HashMap::new(), context: Arc::clone(context) }
    }
}

impl Memory for Managed {
    fn page_bytes(&self) -> u64 {
        self.kind.page_bytes()
    }

    fn growth(&self) -> Growth {
        Growth::Chunks
    }

    fn held_bytes(&self) -> u64 {
        self.chunks.values().map(|chunk| chunk.counted.share.all).sum()
    }

    fn reserve(&mut self, bytes: u64) -> Result<u64> {
        const PREFERRED_LOCATION: u32 = 3;
        const ACCESSED_BY: u32 = 5;
        const CPU: i32 = -1;
        let counted = Counted::new(self.context.ordinal(), bytes, self.may_oversubscribe)?;
        let global = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
        // SAFETY: the call takes plain values.
        let address = unsafe { driver_get!(cuMemAllocManaged(bytes as usize, global)) }?;
        let chunk = Chunk { address, counted, context: Arc::clone(&self.context) };
        if self.kind == MemoryKind::HostVisible {
            advise(address, bytes, PREFERRED_LOCATION, self.context.cu_device())?;
            advise(address, bytes, ACCESSED_BY, CPU)?;
        }
        self.chunks.insert(address, chunk);
        Ok(address)
    }

    fn unreserve(&mut self, address: u64) {
        self.chunks.remove(&address);
    }

    /// The driver takes pages as they are touched.
    fn map(&mut self, _: u64, _: u64) -> Result<()> {
        Ok(())
    }

    /// The pages go with their chunk.
    unsafe fn unmap(&mut self, _: u64, _: u64) -> Result<()> {
        Ok(())
    }
}
