//! A simulated device's memory.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;

use super::World;
use crate::host::HostMemory;
use crate::memory::pages;
use crate::{Error, Growth, Memory, MemoryKind, Result};

/// Without data, addresses are made up from here on, above any that the process has.
pub(super) const FIRST_MADE_UP: u64 = 1 << 57;

pub(super) struct SimMemory {
    world: Arc<Mutex<World>>,
    device: usize,
    kind: MemoryKind,
    /// Never asked for anything, in a simulation without data.
    host: HostMemory,
    has_data: bool,
    mapped: HashSet<u64>,
}

impl SimMemory {
    pub fn new(world: &Arc<Mutex<World>>, device: usize, kind: MemoryKind, has_data: bool) -> Self {
        let (world, host) = (Arc::clone(world), HostMemory::new(kind));
        Self { world, device, kind, host, has_data, mapped: HashSet::new() }
    }
}

impl Memory for SimMemory {
    fn page_bytes(&self) -> u64 {
        self.host.page_bytes()
    }

    fn growth(&self) -> Growth {
        self.host.growth()
    }

    fn held_bytes(&self) -> u64 {
        self.mapped.len() as u64 * self.page_bytes()
    }

    fn reserve(&mut self, bytes: u64) -> Result<u64> {
        if self.has_data {
            return self.host.reserve(bytes);
        }
        let world = &mut *self.world.lock();
        let start = world.next_address.next_multiple_of(self.page_bytes());
        world.next_address = start + bytes;
        Ok(start)
    }

    fn unreserve(&mut self, address: u64) {
        if self.has_data {
            self.host.unreserve(address);
        }
    }

    fn map(&mut self, address: u64, bytes: u64) -> Result<()> {
        let (world, page_bytes) = (&mut *self.world.lock(), self.host.page_bytes());
        let (total, gpu) =
            (world.topology.devices()[self.device].memory_bytes, world.devices[self.device].gpu);
        let (gpu, counted) =
            (&mut world.devices[gpu], if self.kind == MemoryKind::Device { bytes } else { 0 });
        // Pages that have just been unmapped are still ours, whatever others have taken.
        let new = counted.saturating_sub(gpu.spare_bytes);
        if new > 0
            && (gpu.held_bytes + new).saturating_add(gpu.taken_bytes)
                > total.next_multiple_of(page_bytes)
        {
            return Err(Error::OutOfMemory(format!(
                "the GPU refused {bytes} bytes, since others hold its memory"
            )));
        }
        if self.has_data {
            self.host.map(address, bytes)?;
        }
        (gpu.held_bytes, gpu.spare_bytes) =
            (gpu.held_bytes + new, gpu.spare_bytes - (counted - new));
        assert!(
            pages(address, bytes, page_bytes).all(|page| self.mapped.insert(page)),
            "a page was mapped twice"
        );
        world.mapped.insert(address..address + bytes);
        Ok(())
    }

    unsafe fn unmap(&mut self, address: u64, bytes: u64) -> Result<()> {
        let (world, page_bytes) = (&mut *self.world.lock(), self.host.page_bytes());
        world.take_away(address..address + bytes)?;
        let unmapped = pages(address, bytes, page_bytes)
            .filter(|page| self.mapped.remove(page))
            .count() as u64;
        if self.kind == MemoryKind::Device {
            let gpu = world.devices[self.device].gpu;
            world.devices[gpu].spare_bytes += unmapped * page_bytes;
        }
        // SAFETY: the same contract.
        if self.has_data { unsafe { self.host.unmap(address, bytes) } } else { Ok(()) }
    }

    fn release_spares(&mut self) {
        let world = &mut *self.world.lock();
        let gpu = world.devices[self.device].gpu;
        world.devices[gpu].held_bytes -= std::mem::take(&mut world.devices[gpu].spare_bytes);
    }
}

/// A range of the program's own memory, which the simulation may use until this is dropped.
pub(super) struct Adopted(pub Arc<Mutex<World>>, pub std::ops::Range<u64>);

impl Drop for Adopted {
    fn drop(&mut self) {
        let released = self.0.lock().take_away(self.1.clone());
        assert!(released.is_ok() || std::thread::panicking(), "{released:?}");
    }
}
