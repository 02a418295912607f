//! Address ranges, physical allocations, mappings and pinned memory.

use std::collections::BTreeMap;
use std::ptr;

use slab::Slab;

use crate::control::Config;
use crate::machine::{OUT_OF_MEMORY, Outcome};
use crate::task::Touch;

pub const GRANULARITY: u64 = 2 << 20;
/// Set in every device address. The CPU faults on such an address, as it would on a real one.
pub const DEVICE_BIT: u64 = 1 << 55;

pub fn host_pointer(address: u64) -> *mut u8 {
    (address & !DEVICE_BIT) as *mut u8
}

/// Pages of the process, which take memory only once they are written.
pub struct Pages {
    start: *mut libc::c_void,
    length: usize,
}

unsafe impl Send for Pages {}

impl Pages {
    /// With room to start at a multiple of the granularity.
    pub fn new(bytes: u64) -> Outcome<Self> {
        let length = bytes.checked_add(GRANULARITY).ok_or(OUT_OF_MEMORY)? as usize;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let start = unsafe {
            libc::mmap(ptr::null_mut(), length, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0)
        };
        if start == libc::MAP_FAILED { Err(OUT_OF_MEMORY) } else { Ok(Self { start, length }) }
    }

    pub fn address(&self) -> u64 {
        (self.start as u64).next_multiple_of(GRANULARITY)
    }

    pub fn bytes(&self) -> u64 {
        self.length as u64 - GRANULARITY
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        unsafe { libc::munmap(self.start, self.length) };
    }
}

pub struct Physical {
    pub gpu: usize,
    pub bytes: u64,
    /// The handle, and each mapping.
    pub references: usize,
}

pub struct Mapping {
    pub bytes: u64,
    pub physical: usize,
    /// The GPUs that have been given access.
    pub access: Vec<usize>,
}

pub struct Memory {
    /// By device address.
    pub reservations: BTreeMap<u64, Pages>,
    pub mappings: BTreeMap<u64, Mapping>,
    pub physical: Slab<Physical>,
    /// By host address.
    pub pinned: BTreeMap<u64, Pages>,
    pub managed: BTreeMap<u64, Pages>,
    /// The bytes of all managed allocations so far, with those that have been freed.
    pub managed_bytes_ever: u64,
    /// The bytes of each.
    pub registered: BTreeMap<u64, u64>,
    /// By GPU: the bytes of its physical allocations.
    used: Vec<u64>,
    pub occupied: u64,
    total: u64,
}

/// The entry of `map` that holds `address`, with its end.
pub fn holding<T>(
    map: &BTreeMap<u64, T>,
    address: u64,
    bytes: impl Fn(&T) -> u64,
) -> Option<(&T, u64)> {
    let (start, entry) = map.range(..=address).next_back()?;
    Some((entry, start + bytes(entry))).filter(|&(_, end)| address < end)
}

impl Memory {
    pub fn new(config: &Config) -> Self {
        let (reservations, mappings, pinned) = Default::default();
        Self {
            reservations,
            mappings,
            physical: Slab::new(),
            pinned,
            managed: BTreeMap::new(),
            managed_bytes_ever: 0,
            registered: BTreeMap::new(),
            used: vec![0; config.gpus],
            occupied: 0,
            total: config.memory_bytes,
        }
    }

    pub fn free_bytes(&self, gpu: usize) -> u64 {
        self.total.saturating_sub(self.used[gpu] + self.occupied)
    }

    /// The bytes of the physical allocations of all GPUs.
    pub fn device_bytes(&self) -> u64 {
        self.used.iter().sum()
    }

    /// The bytes of all pinned and registered ranges.
    pub fn pinned_bytes(&self) -> u64 {
        let allocated = self.pinned.values().map(Pages::bytes);
        allocated.chain(self.registered.values().copied()).sum()
    }

    pub fn reserve(&mut self, bytes: u64) -> Outcome<u64> {
        let pages = Pages::new(bytes)?;
        let address = pages.address() | DEVICE_BIT;
        self.reservations.insert(address, pages);
        Ok(address)
    }

    pub fn create(&mut self, gpu: usize, bytes: u64) -> Outcome<usize> {
        if bytes > self.free_bytes(gpu) {
            return Err(OUT_OF_MEMORY);
        }
        self.used[gpu] += bytes;
        Ok(self.physical.insert(Physical { gpu, bytes, references: 1 }))
    }

    pub fn release(&mut self, physical: usize) {
        self.physical[physical].references -= 1;
        if self.physical[physical].references == 0 {
            let Physical { gpu, bytes, .. } = self.physical.remove(physical);
            self.used[gpu] -= bytes;
        }
    }

    /// The starts of the mappings that cover exactly this range.
    pub fn whole_mappings(&self, address: u64, bytes: u64) -> Option<Vec<u64>> {
        let (mut starts, mut next) = (Vec::new(), address);
        while next < address + bytes {
            starts.push(next);
            next += self.mappings.get(&next)?.bytes;
        }
        (bytes > 0 && next == address + bytes).then_some(starts)
    }

    /// The end of the pinned or registered range that holds `address`.
    pub fn pinned_end(&self, address: u64) -> Option<u64> {
        let allocated = holding(&self.pinned, address, Pages::bytes).map(|(_, end)| end);
        allocated.or_else(|| holding(&self.registered, address, |&bytes| bytes).map(|(_, end)| end))
    }

    /// The GPU whose page is mapped at `address`.
    pub fn owner(&self, address: u64) -> Option<usize> {
        let (start, mapping) = self.mappings.range(..=address).next_back()?;
        (address < start + mapping.bytes).then(|| self.physical[mapping.physical].gpu)
    }

    pub fn is_managed(&self, address: u64, bytes: u64) -> bool {
        holding(&self.managed, address, Pages::bytes).is_some_and(|(_, end)| address + bytes <= end)
    }

    /// Whether a GPU's own calls take the range: as device memory, or as managed memory.
    pub fn is_for_devices(&self, touch: &Touch) -> bool {
        touch.is_on_device() || self.is_managed(touch.address, touch.bytes)
    }

    /// Whether work on `gpu` may make this access.
    pub fn check(&self, touch: &Touch, gpu: usize) -> Result<(), String> {
        let mut next = touch.address;
        while !self.is_for_devices(touch) && next < touch.range().end {
            next = self.pinned_end(next).ok_or_else(|| format!("{next:#x} is pageable"))?;
        }
        while touch.is_on_device() && next < touch.range().end {
            let (mapping, end) = holding(&self.mappings, next, |mapping| mapping.bytes)
                .ok_or_else(|| format!("{next:#x} is not mapped"))?;
            if !mapping.access.contains(&gpu) {
                return Err(format!("GPU {gpu} has not been given access to {next:#x}"));
            }
            next = end;
        }
        Ok(())
    }

    pub fn counts(&self) -> [(&'static str, usize); 6] {
        [
            ("address ranges", self.reservations.len()),
            ("mappings", self.mappings.len()),
            ("physical allocations", self.physical.len()),
            ("pinned allocations", self.pinned.len()),
            ("managed allocations", self.managed.len()),
            ("registrations", self.registered.len()),
        ]
    }
}
