//! Taking and releasing memory.

use cudarc::driver::sys::{CUmemAccessDesc, CUmemAllocationProp, CUmemLocation};

use crate::machine::*;
use crate::memory::{GRANULARITY, Mapping, Pages, holding, host_pointer};

const NOT_SUPPORTED: Status = 801;
const ALREADY_REGISTERED: Status = 712;
const NOT_REGISTERED: Status = 713;

impl Machine {
    fn require_granular(&mut self, values: &[u64]) -> Outcome {
        let holds = values.iter().all(|&value| value > 0 && value.is_multiple_of(GRANULARITY));
        self.require(
            holds,
            INVALID_VALUE,
            "a size or an address is not a positive multiple of the granularity",
        )
    }

    unsafe fn located(&mut self, location: &CUmemLocation) -> Outcome<usize> {
        let [kind, ordinal] = *std::ptr::from_ref(location).cast::<[i32; 2]>();
        self.require(kind == 1, INVALID_VALUE, "the location is not a device")?;
        self.device(ordinal)
    }

    /// Reports each kind of memory of which the process has taken more than it may.
    fn check_limits(&mut self) {
        let Some(limits) = self.config.limits else { return };
        let kinds = [
            ("device", self.memory.device_bytes(), limits.device_bytes),
            ("pinned", self.memory.pinned_bytes(), limits.pinned_bytes),
            ("managed", self.memory.managed_bytes_ever, limits.managed_bytes),
        ];
        for (kind, taken, limit) in kinds {
            if taken > limit {
                self.violate(format_args!(
                    "the process has taken {taken} bytes of {kind} memory, and its limit is {limit}"
                ));
            }
        }
    }

    fn whole_mappings(&mut self, address: u64, bytes: u64) -> Outcome<Vec<u64>> {
        let starts = self.memory.whole_mappings(address, bytes);
        starts.ok_or_else(|| self.refuse(INVALID_VALUE, "the range is not one of whole mappings"))
    }

    /// The host takes memory away. Work that still uses it would fault, so that runs first.
    fn take_away(&mut self, address: u64, bytes: u64) {
        if let Err(user) = self.order.release(address..address + bytes) {
            self.violate(format_args!(
                "{user} uses this memory, and is not known to have completed"
            ));
            (0..self.gpus.len()).for_each(|gpu| _ = self.synchronize_gpu(gpu));
        }
    }

    fn unmap(&mut self, address: u64, bytes: u64) -> Outcome {
        let starts = self.whole_mappings(address, bytes)?;
        self.take_away(address, bytes);
        // Contents are kept by address, so a page that moves loses them. No client relies on them.
        unsafe { libc::madvise(host_pointer(address).cast(), bytes as usize, libc::MADV_DONTNEED) };
        for mapping in
            starts.iter().filter_map(|start| self.memory.mappings.remove(start)).collect::<Vec<_>>()
        {
            self.memory.release(mapping.physical);
        }
        Ok(())
    }
}

entry_points! {
    fn cuMemGetInfo_v2(machine, free: *mut u64, total: *mut u64) {
        machine.current().map(|gpu| (*free, *total) = (machine.memory.free_bytes(gpu), machine.config.memory_bytes))
    }

    fn cuMemGetAllocationGranularity(machine, granularity: *mut u64, properties: &CUmemAllocationProp, _option: u32) {
        machine.located(&properties.location).map(|_| *granularity = GRANULARITY)
    }

    fn cuMemAddressReserve(machine, address: *mut u64, bytes: u64, _alignment: u64, _hint: u64, _flags: u64) {
        machine.require(machine.config.virtual_memory, NOT_SUPPORTED, "the GPU lacks virtual memory")?;
        machine.require_granular(&[bytes])?;
        machine.memory.reserve(bytes).map(|reserved| *address = reserved)
    }

    fn cuMemAddressFree(machine, address: u64, bytes: u64) {
        let is_whole = machine.memory.reservations.get(&address).is_some_and(|pages| pages.bytes() == bytes);
        let is_unmapped = machine.memory.mappings.range(address..address + bytes).next().is_none();
        machine.require(is_whole && is_unmapped, INVALID_VALUE, "the range is not a whole, unmapped reservation")?;
        machine.memory.reservations.remove(&address);
        Ok(())
    }

    fn cuMemCreate(machine, handle: *mut Handle, bytes: u64, properties: &CUmemAllocationProp, _flags: u64) {
        machine.require_granular(&[bytes])?;
        machine.require(properties.type_ as u32 == 1, INVALID_VALUE, "the allocation is not of the pinned type")?;
        let gpu = machine.located(&properties.location)?;
        *handle = machine.memory.create(machine.alive(gpu)?, bytes)? + FIRST_HANDLE;
        machine.check_limits();
        Ok(())
    }

    fn cuMemRelease(machine, handle: Handle) {
        machine.index(handle, |machine| &machine.memory.physical).map(|physical| machine.memory.release(physical))
    }

    fn cuMemMap(machine, address: u64, bytes: u64, offset: u64, handle: Handle, _flags: u64) {
        machine.require_granular(&[address, bytes])?;
        let (physical, end) = (machine.index(handle, |machine| &machine.memory.physical)?, address + bytes);
        let memory = &machine.memory;
        let is_reserved = holding(&memory.reservations, address, Pages::bytes).is_some_and(|(_, limit)| end <= limit);
        let is_unmapped = memory.mappings.range(..end).next_back().is_none_or(|(start, last)| start + last.bytes <= address);
        let is_whole = offset == 0 && bytes == memory.physical[physical].bytes;
        let why = "a whole allocation must be mapped, to a reserved range that is not mapped yet";
        machine.require(is_reserved && is_unmapped && is_whole, INVALID_VALUE, why)?;
        machine.memory.physical[physical].references += 1;
        machine.memory.mappings.insert(address, Mapping { bytes, physical, access: Vec::new() });
        Ok(())
    }

    fn cuMemSetAccess(machine, address: u64, bytes: u64, list: *const CUmemAccessDesc, count: usize) {
        for start in machine.whole_mappings(address, bytes)? {
            let owner = machine.memory.physical[machine.memory.mappings[&start].physical].gpu;
            for access in std::slice::from_raw_parts(list, count) {
                let gpu = machine.located(&access.location)?;
                machine.require(gpu == owner || machine.are_peers(gpu, owner), INVALID_DEVICE, "the GPU is not a peer")?;
                machine.memory.mappings.entry(start).and_modify(|mapping| mapping.access.push(gpu));
            }
        }
        Ok(())
    }

    fn cuMemUnmap(machine, address: u64, bytes: u64) {
        machine.unmap(address, bytes)
    }

    fn cuMemAlloc_v2(machine, address: *mut u64, bytes: u64) {
        let gpu = machine.current()?;
        machine.require(bytes > 0, INVALID_VALUE, "no bytes")?;
        let physical = machine.memory.create(gpu, bytes)?;
        *address = machine.memory.reserve(bytes)?;
        machine.memory.mappings.insert(*address, Mapping { bytes, physical, access: vec![gpu] });
        machine.check_limits();
        Ok(())
    }

    fn cuMemFree_v2(machine, address: u64) {
        // On a lost GPU the memory goes with the context, which no test outlives.
        _ = machine.current().and_then(|gpu| machine.synchronize_gpu(gpu));
        if let Some(pages) = machine.memory.managed.remove(&address) {
            machine.take_away(address, pages.bytes());
            return Ok(());
        }
        machine.unmap(address, machine.memory.reservations.get(&address).map_or(0, Pages::bytes))?;
        machine.memory.reservations.remove(&address);
        Ok(())
    }

    fn cuMemHostAlloc(machine, address: *mut u64, bytes: u64, flags: u32) {
        machine.current()?;
        machine.require(flags & 1 == 1, INVALID_VALUE, "the stand-in has only portable pinned memory")?;
        let pages = Pages::new(bytes)?;
        *address = pages.address();
        machine.memory.pinned.insert(*address, pages);
        machine.check_limits();
        Ok(())
    }

    fn cuMemAllocManaged(machine, address: *mut u64, bytes: u64, flags: u32) {
        machine.current()?;
        machine.require(machine.config.shared_addresses, NOT_SUPPORTED, "the host could not touch it while kernels run")?;
        machine.require(bytes > 0 && flags == 1, INVALID_VALUE, "no bytes, or not attached globally")?;
        let pages = Pages::new(bytes)?;
        *address = pages.address();
        machine.memory.managed.insert(*address, pages);
        machine.memory.managed_bytes_ever += bytes;
        machine.check_limits();
        Ok(())
    }

    fn cuMemAdvise(machine, address: u64, bytes: u64, advice: u32, device: i32) {
        let is_valid = machine.memory.is_managed(address, bytes) && (1..=6).contains(&advice) && (device == -1 || machine.device(device).is_ok());
        machine.require(is_valid, INVALID_VALUE, "the range is not managed, or the advice or the device is unknown")
    }

    fn cuMemHostRegister_v2(machine, address: u64, bytes: u64, flags: u32) {
        machine.current()?;
        machine.require(machine.config.shared_addresses, NOT_SUPPORTED, "the host's pointer would be of no use")?;
        machine.require(bytes > 0 && flags == 3, INVALID_VALUE, "no bytes, or not portable and mapped")?;
        let last = machine.memory.registered.range(..address + bytes).next_back();
        if last.is_some_and(|(start, length)| start + length > address) {
            return Err(machine.refuse(ALREADY_REGISTERED, "part of the range is registered already"));
        }
        machine.memory.registered.insert(address, bytes);
        machine.check_limits();
        Ok(())
    }

    fn cuMemHostUnregister(machine, address: u64) {
        let bytes = machine.memory.registered.remove(&address);
        let bytes = bytes.ok_or_else(|| machine.refuse(NOT_REGISTERED, "the memory is not registered"))?;
        machine.take_away(address, bytes);
        Ok(())
    }

    fn cuMemFreeHost(machine, address: u64) {
        let pages = machine.memory.pinned.remove(&address);
        let pages = pages.ok_or_else(|| machine.refuse(INVALID_VALUE, "the memory is not pinned"))?;
        machine.take_away(address, pages.bytes());
        Ok(())
    }
}
