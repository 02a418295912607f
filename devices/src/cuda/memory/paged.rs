//! Device memory under virtual memory management.
//!
//! A mapping can only be undone whole, so each page is an allocation of its own.

use std::collections::HashMap;
use std::sync::Arc;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{
    self, CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags,
    CUmemAllocationProp, CUmemAllocationType, CUmemGenericAllocationHandle, CUmemLocation,
    CUmemLocationType,
};

use super::managed::check_room_beside_managed;
use crate::cuda::status::{driver, driver_get};
use crate::memory::pages;
use crate::{Growth, Memory, Result};

pub(in crate::cuda) struct Paged {
    page_bytes: u64,
    /// A new mapping is inaccessible until each GPU that uses it has been named.
    access: Vec<CUmemAccessDesc>,
    reservations: Vec<(u64, usize)>,
    /// By address.
    mapped: HashMap<u64, CUmemGenericAllocationHandle>,
    spares: Vec<CUmemGenericAllocationHandle>,
    context: Arc<CudaContext>,
}

impl Paged {
    /// `readers` are the GPUs that use the memory directly, its owner among them.
    pub fn new(context: &Arc<CudaContext>, readers: &[usize]) -> Result<Self> {
        let minimum = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let properties = properties(context.ordinal());
        // SAFETY: the call takes plain values.
        let page_bytes =
            unsafe { driver_get!(cuMemGetAllocationGranularity(&properties, minimum)) }?;
        Ok(Self {
            page_bytes: page_bytes as u64,
            access: readers
                .iter()
                .map(|&gpu| CUmemAccessDesc { location: location(gpu), flags })
                .collect(),
            reservations: Vec::new(),
            mapped: HashMap::new(),
            spares: Vec::new(),
            context: Arc::clone(context),
        })
    }

    fn map_page(&mut self, address: u64) -> Result<()> {
        let bytes = self.page_bytes as usize;
        // SAFETY: the driver refuses an address that is not reserved, or is mapped already.
        unsafe {
            let page = match self.spares.pop() {
                Some(spare) => spare,
                None => driver_get!(cuMemCreate(bytes, &properties(self.context.ordinal()), 0))?,
            };
            driver!(cuMemMap(address, bytes, 0, page, 0))
                .inspect_err(|_| self.spares.push(page))?;
            self.mapped.insert(address, page);
        }
        Ok(())
    }
}

impl Memory for Paged {
    fn page_bytes(&self) -> u64 {
        self.page_bytes
    }

    fn growth(&self) -> Growth {
        Growth::Pages
    }

    fn held_bytes(&self) -> u64 {
        (self.mapped.len() + self.spares.len()) as u64 * self.page_bytes
    }

    fn reserve(&mut self, bytes: u64) -> Result<u64> {
        // SAFETY: the call takes plain values. The default alignment is the granularity.
        let base = unsafe { driver_get!(cuMemAddressReserve(bytes as usize, 0, 0, 0)) }?;
        self.reservations.push((base, bytes as usize));
        Ok(base)
    }

    fn map(&mut self, address: u64, bytes: u64) -> Result<()> {
        let spare_bytes = self.spares.len() as u64 * self.page_bytes;
        check_room_beside_managed(self.context.ordinal(), bytes.saturating_sub(spare_bytes))?;
        let mapped =
            pages(address, bytes, self.page_bytes).try_for_each(|page| self.map_page(page));
        let (access, count) = (self.access.as_ptr(), self.access.len());
        // SAFETY: the range has just been mapped, and nothing has been told of it.
        unsafe {
            mapped
                .and_then(|()| driver!(cuMemSetAccess(address, bytes as usize, access, count)))
                .inspect_err(|_| {
                    _ = self.unmap(address, bytes);
                    self.release_spares();
                })
        }
    }

    unsafe fn unmap(&mut self, address: u64, bytes: u64) -> Result<()> {
        for page in pages(address, bytes, self.page_bytes) {
            if let Some(handle) = self.mapped.remove(&page) {
                self.spares.push(handle);
                // SAFETY: it is a whole mapping, which the caller says is unused.
                unsafe { driver!(cuMemUnmap(page, self.page_bytes as usize)) }?;
            }
        }
        Ok(())
    }

    fn release_spares(&mut self) {
        // SAFETY: the handles are ours, and this is their last use.
        self.spares.drain(..).for_each(|page| _ = unsafe { sys::cuMemRelease(page) });
    }
}

impl Drop for Paged {
    fn drop(&mut self) {
        _ = crate::cuda::context::bind(&self.context);
        for page in Vec::from_iter(self.mapped.keys().copied()) {
            // SAFETY: by the contract, all work has completed.
            _ = unsafe { self.unmap(page, self.page_bytes) };
        }
        self.release_spares();
        for &(base, bytes) in &self.reservations {
            // SAFETY: it is ours, and has no mapping left.
            unsafe { sys::cuMemAddressFree(base, bytes) };
        }
    }
}

fn properties(gpu: usize) -> CUmemAllocationProp {
    // SAFETY: zero is valid for each field, and means "none" to the driver.
    let mut properties: CUmemAllocationProp = unsafe { std::mem::zeroed() };
    properties.type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = location(gpu);
    properties
}

fn location(gpu: usize) -> CUmemLocation {
    let fields = [CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as u32, gpu as u32];
    // SAFETY: every version of `cuda.h` lays this out as the kind and then the ordinal. Only the
    // second field's name differs between the bindings.
    unsafe { std::mem::transmute::<[u32; 2], CUmemLocation>(fields) }
}
