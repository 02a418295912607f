//! Each kind of memory, on a GPU.

mod managed;
pub(super) mod paged;
mod pinned;
mod whole;

use cudarc::driver::sys::CUdevice_attribute as Attribute;

use super::CudaBackend;
use super::status::{driver, driver_get};
use crate::{Error, Memory, MemoryKind, Registration, Result};

const VIRTUAL_MEMORY: Attribute =
    Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED;

fn has(gpu: usize, attribute: Attribute) -> Result<bool> {
    // SAFETY: the driver is initialised, and the calls take plain values.
    unsafe {
        Ok(driver_get!(cuDeviceGetAttribute(attribute, driver_get!(cuDeviceGet(gpu as i32))?))?
            != 0)
    }
}

pub(super) fn has_virtual_memory(gpu: usize) -> Result<bool> {
    has(gpu, VIRTUAL_MEMORY)
}

/// What is free on the GPU whose context is current.
pub(super) fn free_bytes() -> Result<u64> {
    let mut free = 0;
    // SAFETY: the call only writes the two numbers.
    unsafe { driver!(cuMemGetInfo_v2(&mut free, &mut 0)) }?;
    Ok(free as u64)
}

impl CudaBackend {
    fn require_kind(&self, kind: MemoryKind) -> Result<()> {
        let (attribute, lack) = match kind {
            MemoryKind::Device => return Ok(()),
            MemoryKind::Pinned | MemoryKind::Registered => (
                Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
                "cannot reach page-locked memory at the host's addresses",
            ),
            // Without this, the host faults if it touches managed memory while any kernel runs.
            MemoryKind::HostVisible | MemoryKind::Managed => (
                Attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS,
                "cannot share managed memory with the host while it runs",
            ),
        };
        match has(self.context.ordinal(), attribute)? {
            true => Ok(()),
            false => {
                Err(Error::Unsupported(format!("it has no {kind} memory, since its GPU {lack}")))
            }
        }
    }

    pub(super) fn memory_of(&self, kind: MemoryKind) -> Result<Box<dyn Memory>> {
        self.require_kind(kind)?;
        Ok(match kind {
            MemoryKind::Device if has_virtual_memory(self.context.ordinal())? => {
                Box::new(paged::Paged::new(&self.context, &self.readers)?)
            }
            MemoryKind::Pinned => Box::new(pinned::Pinned::new(&self.context)),
            MemoryKind::Device => Box::new(whole::Whole::new(&self.context)),
            MemoryKind::HostVisible | MemoryKind::Managed => {
                let may_oversubscribe = self.oversubscribable.contains(&kind);
                Box::new(managed::Managed::new(&self.context, kind, may_oversubscribe))
            }
            MemoryKind::Registered => unreachable!("registered memory has no pool"),
        })
    }

    pub(super) unsafe fn lock_pages(&self, address: u64, bytes: u64) -> Result<Registration> {
        self.require_kind(MemoryKind::Registered)?;
        // SAFETY: the caller vouches for the range.
        Ok(Box::new(unsafe { pinned::Locked::new(&self.context, address, bytes) }?))
    }
}
