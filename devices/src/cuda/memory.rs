//! A reserved range of GPU addresses, backed with pages on request.

use cudarc::driver::sys::{
    self, CUdevice_attribute, CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags,
    CUmemAllocationProp, CUmemAllocationType, CUmemLocation, CUmemLocationType,
};

use super::status::{driver, driver_get};
use crate::{Error, Result};

/// Every call needs the owning GPU's context to be current.
pub(super) struct AddressRange {
    pub base: u64,
    pub page_bytes: u64,
    reserved_bytes: usize,
    properties: CUmemAllocationProp,
    /// A new mapping is inaccessible until each GPU that uses it has been named.
    access: Vec<CUmemAccessDesc>,
    /// Unmapping must cover whole mappings.
    mappings: Vec<(u64, usize)>,
}

impl AddressRange {
    /// `readers` are the GPUs that use the range directly, its owner among them.
    pub fn reserve(gpu: usize, readers: &[usize], capacity: u64) -> Result<Self> {
        let virtual_memory =
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED;
        let minimum = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        // SAFETY: zero is valid for each field of the properties, and means "none" to the driver.
        // The calls take plain values.
        unsafe {
            let handle = driver_get!(cuDeviceGet(gpu as i32))?;
            if driver_get!(cuDeviceGetAttribute(virtual_memory, handle))? == 0 {
                return Err(Error::Unavailable(format!(
                    "GPU {gpu} lacks virtual memory management"
                )));
            }
            let mut properties: CUmemAllocationProp = std::mem::zeroed();
            properties.type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            properties.location = location(gpu);
            let page_bytes = driver_get!(cuMemGetAllocationGranularity(&properties, minimum))?;
            let reserved_bytes = (capacity as usize).max(1).next_multiple_of(page_bytes);
            let base = driver_get!(cuMemAddressReserve(reserved_bytes, 0, 0, 0))?;
            let access =
                readers.iter().map(|&gpu| CUmemAccessDesc { location: location(gpu), flags });
            let (access, page_bytes) = (access.collect(), page_bytes as u64);
            Ok(Self { base, page_bytes, reserved_bytes, properties, access, mappings: Vec::new() })
        }
    }

    pub fn map(&mut self, offset: u64, bytes: u64) -> Result<()> {
        assert!(offset + bytes <= self.reserved_bytes as u64, "mapping past the reserved range");
        let (address, bytes) = (self.base + offset, bytes as usize);
        // SAFETY: the pages lie in our range, and the driver refuses any that are mapped already.
        unsafe {
            let memory = driver_get!(cuMemCreate(bytes, &self.properties, 0))?;
            let mapped = driver!(cuMemMap(address, bytes, 0, memory, 0));
            // From here the mapping alone keeps the memory.
            sys::cuMemRelease(memory);
            mapped?;
            driver!(cuMemSetAccess(address, bytes, self.access.as_ptr(), self.access.len()))
                .inspect_err(|_| _ = sys::cuMemUnmap(address, bytes))?;
        }
        self.mappings.push((address, bytes));
        Ok(())
    }
}

impl Drop for AddressRange {
    fn drop(&mut self) {
        // SAFETY: these are our own mappings, and by the contract all work on them has completed.
        unsafe {
            for &(address, bytes) in &self.mappings {
                sys::cuMemUnmap(address, bytes);
            }
            sys::cuMemAddressFree(self.base, self.reserved_bytes);
        }
    }
}

fn location(gpu: usize) -> CUmemLocation {
    let fields = [CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as u32, gpu as u32];
    // SAFETY: every version of `cuda.h` lays this out as the kind and then the ordinal. Only the
    // second field's name differs between the bindings.
    unsafe { std::mem::transmute::<[u32; 2], CUmemLocation>(fields) }
}
