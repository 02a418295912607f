//! Devices and their primary contexts.

use std::ffi::{CString, c_char, c_int};

use crate::machine::*;

entry_points! {
    fn cuInit(machine, _flags: u32) {
        const NO_DEVICE: Status = 100;
        match (machine.config.init_status, machine.gpus.len()) {
            (0, 0) => return Err(NO_DEVICE),
            (0, _) => machine.is_initialized = true,
            (status, _) => return Err(status),
        }
        Ok(())
    }

    fn cuDeviceGetCount(machine, count: *mut c_int) {
        *count = machine.gpus.len() as c_int;
        Ok(())
    }

    fn cuDeviceGet(machine, device: *mut c_int, ordinal: c_int) {
        machine.device(ordinal).map(|_| *device = ordinal)
    }

    fn cuDeviceGetName(machine, name: *mut c_char, length: c_int, device: c_int) {
        machine.device(device).map(|_| _ = libc::strncpy(name, c"Stand-in GPU".as_ptr(), length as usize))
    }

    fn cuDeviceGetPCIBusId(machine, text: *mut c_char, length: c_int, device: c_int) {
        let id = CString::new(crate::bus_id(machine.hardware.visible[machine.device(device)?])).expect("it has no NUL");
        libc::strncpy(text, id.as_ptr(), length as usize);
        Ok(())
    }

    fn cuDeviceTotalMem_v2(machine, bytes: *mut u64, device: c_int) {
        machine.device(device).map(|_| *bytes = machine.config.memory_bytes)
    }

    fn cuDeviceGetAttribute(machine, value: *mut c_int, attribute: u32, device: c_int) {
        machine.device(device)?;
        *value = match attribute {
            // An H100's multiprocessors and copy engines.
            16 => 132,
            40 => 3,
            // It has no time limit for kernels, the default compute mode, and no access to pageable memory.
            17 | 20 | 88 => 0,
            // It has unified addresses.
            41 => 1,
            // Compute capability 9.0.
            75 => 9,
            76 => 0,
            // Managed memory with concurrent access, and registered memory at the host's pointers.
            83 | 89 | 91 | 99 => machine.config.shared_addresses.into(),
            // Virtual memory management, but no stream-ordered pools.
            102 => machine.config.virtual_memory.into(),
            115 => 0,
            _ => return Err(machine.refuse(INVALID_VALUE, format_args!("the stand-in lacks attribute {attribute}"))),
        };
        Ok(())
    }

    fn cuDeviceCanAccessPeer(machine, can: *mut c_int, device: c_int, peer: c_int) {
        *can = c_int::from(machine.are_peers(machine.device(device)?, machine.device(peer)?));
        Ok(())
    }

    fn cuDevicePrimaryCtxRetain(machine, context: *mut Handle, device: c_int) {
        let gpu = machine.alive(machine.device(device)?)?;
        machine.gpus[gpu].retained += 1;
        *context = gpu + 1;
        Ok(())
    }

    fn cuDevicePrimaryCtxRelease_v2(machine, device: c_int) {
        let gpu = machine.device(device)?;
        machine.require(machine.gpus[gpu].retained > 0, INVALID_CONTEXT, "the context is not retained")?;
        machine.gpus[gpu].retained -= 1;
        Ok(())
    }

    fn cuCtxGetCurrent(_machine, context: *mut Handle) {
        *context = CURRENT.get();
        Ok(())
    }

    fn cuCtxSetCurrent(machine, context: Handle) {
        machine.require(context <= machine.gpus.len(), INVALID_CONTEXT, "no such context").map(|()| CURRENT.set(context))
    }

    fn cuCtxSynchronize(machine) {
        let gpu = machine.current()?;
        machine.synchronize_gpu(gpu)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetErrorString(status: Status, text: *mut *const c_char) -> Status {
    *text = match status {
        INVALID_VALUE => c"invalid argument",
        OUT_OF_MEMORY => c"out of memory",
        ILLEGAL_ADDRESS => c"illegal memory access",
        LAUNCH_FAILED => c"launch failure",
        803 => c"the driver's library and kernel module do not match",
        _ => c"an error of the stand-in",
    }
    .as_ptr();
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetErrorName(status: Status, text: *mut *const c_char) -> Status {
    cuGetErrorString(status, text)
}
