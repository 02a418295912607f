//! Sequences of memory, module, stream and cuBLAS calls, for probes that watch each call's effect.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, mem, ptr};

use anyhow::{Result, ensure};
use fencework::cudarc::cublas::sys::{self as blas, cublasHandle_t, cublasOperation_t};
use fencework::cudarc::driver::sys::{self, CUmemAccessDesc, CUmemAllocationProp};
use fencework::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};

use crate::gpu::{Gpu, launch_spin};

const BYTES: usize = 2 << 20;
pub const PORTABLE_AND_MAPPED: u32 =
    sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;

/// Makes each call that it is given exactly once, and notes what it sees.
pub trait Observer {
    /// Returns the call's result code, which is zero for success in the driver and in cuBLAS.
    fn observe(&mut self, name: &'static str, call: impl FnOnce() -> u32) -> Result<u32>;
}

/// A call that the driver or cuBLAS has refused. The rest of its sequence is not made.
#[derive(Debug)]
pub struct Refused(&'static str, u32);

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} failed with code {}", self.0, self.1)
    }
}

/// Makes a call through the observer, and leaves the sequence if it fails.
macro_rules! observe {
    ($observer:ident, $module:ident::$function:ident($($argument:expr),*)) => {
        observe!($observer, stringify!($function), $module::$function($($argument),*))
    };
    ($observer:ident, $name:expr, $call:expr) => {{
        let status = $observer.observe($name, || $call as u32)?;
        ensure!(status == 0, Refused($name, status));
    }};
}

/// Calls that need each other's results. They put work only on the bystander's stream.
type Sequence<O> = fn(&Gpu, &Bystander, &mut O) -> Result<()>;

pub fn sequences<O: Observer>() -> [Sequence<O>; 6] {
    [device_memory, virtual_memory, host_memory, modules, streams, cublas]
}

/// A second stream and some memory, which the sequences use while the GPU's own stream is watched.
pub struct Bystander {
    pub stream: Arc<CudaStream>,
    matrices: CudaSlice<f32>,
}

impl Bystander {
    const WIDTH: i32 = 256;
    const ELEMENTS: usize = (Self::WIDTH * Self::WIDTH) as usize;

    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let stream = context.new_stream()?;
        let matrices = stream.alloc_zeros(2 * Self::ELEMENTS)?;
        stream.synchronize()?;
        Ok(Self { stream, matrices })
    }

    /// Squares a matrix.
    ///
    /// # Safety
    /// The handle is live, and bound to the stream.
    pub unsafe fn multiply(&self, handle: cublasHandle_t) -> blas::cublasStatus_t {
        let plain = cublasOperation_t::CUBLAS_OP_N;
        let n = Self::WIDTH;
        let factor = self.matrices.device_ptr(&self.stream).0 as *mut f32;
        let product = factor.wrapping_add(Self::ELEMENTS);
        // SAFETY: the slice holds both matrices.
        unsafe {
            blas::cublasSgemm_v2(
                handle, plain, plain, n, n, n, &1.0, factor, n, factor, n, &0.0, product, n,
            )
        }
    }
}

/// The properties of the first GPU's own pages, and its access to them.
pub fn page_settings() -> (CUmemAllocationProp, CUmemAccessDesc) {
    // SAFETY: zero is valid in each field. It means "none", and the first GPU as a location's number.
    let mut properties: CUmemAllocationProp = unsafe { mem::zeroed() };
    properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    (properties, CUmemAccessDesc { location: properties.location, flags })
}

fn device_memory(_: &Gpu, _: &Bystander, observer: &mut impl Observer) -> Result<()> {
    let mut address = 0;
    // SAFETY: nothing uses the memory.
    unsafe {
        observe!(observer, sys::cuMemGetInfo_v2(&mut 0, &mut 0));
        observe!(observer, sys::cuMemAlloc_v2(&mut address, BYTES));
        observe!(observer, sys::cuMemFree_v2(address));
    }
    Ok(())
}

fn virtual_memory(_: &Gpu, _: &Bystander, observer: &mut impl Observer) -> Result<()> {
    let (properties, access) = page_settings();
    let mut address = 0;
    let mut page = 0;
    // SAFETY: nothing uses the memory, and each call follows those that it needs.
    unsafe {
        observe!(observer, sys::cuMemAddressReserve(&mut address, BYTES, 0, 0, 0));
        observe!(observer, sys::cuMemCreate(&mut page, BYTES, &properties, 0));
        observe!(observer, sys::cuMemMap(address, BYTES, 0, page, 0));
        observe!(observer, sys::cuMemSetAccess(address, BYTES, &access, 1));
        observe!(observer, sys::cuMemUnmap(address, BYTES));
        observe!(observer, sys::cuMemRelease(page));
        observe!(observer, sys::cuMemAddressFree(address, BYTES));
    }
    Ok(())
}

fn host_memory(_: &Gpu, _: &Bystander, observer: &mut impl Observer) -> Result<()> {
    let mut pinned = ptr::null_mut();
    // It is never freed, since it stays registered if the driver refuses to unregister it.
    let own = vec![1u8; BYTES].leak().as_mut_ptr().cast();
    // SAFETY: nothing uses either range, and the second lasts as long as the process.
    unsafe {
        observe!(observer, sys::cuMemHostAlloc(&mut pinned, BYTES, sys::CU_MEMHOSTALLOC_PORTABLE));
        observe!(observer, sys::cuMemFreeHost(pinned));
        observe!(observer, sys::cuMemHostRegister_v2(own, BYTES, PORTABLE_AND_MAPPED));
        observe!(observer, sys::cuMemHostUnregister(own));
    }
    Ok(())
}

fn modules(gpu: &Gpu, bystander: &Bystander, observer: &mut impl Observer) -> Result<()> {
    let stream = &bystander.stream;
    let mut module = ptr::null_mut();
    let mut function = ptr::null_mut();
    // SAFETY: the image is NVRTC's, and the module is unloaded only after its kernel has ended.
    unsafe {
        observe!(observer, sys::cuModuleLoadData(&mut module, gpu.image.as_ptr().cast()));
        observe!(observer, sys::cuModuleGetFunction(&mut function, module, c"spin".as_ptr()));
        observe!(observer, "cuLaunchKernel", launch_spin(function, stream, Duration::ZERO));
        observe!(observer, sys::cuStreamSynchronize(stream.cu_stream()));
        observe!(observer, sys::cuModuleUnload(module));
    }
    Ok(())
}

fn streams(_: &Gpu, _: &Bystander, observer: &mut impl Observer) -> Result<()> {
    let non_blocking = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
    let untimed = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
    let mut stream = ptr::null_mut();
    let mut event = ptr::null_mut();
    // SAFETY: each handle is used only between its making and its end.
    unsafe {
        observe!(observer, sys::cuStreamCreate(&mut stream, non_blocking));
        observe!(observer, sys::cuEventCreate(&mut event, untimed));
        observe!(observer, sys::cuEventRecord(event, stream));
        observe!(observer, sys::cuEventSynchronize(event));
        observe!(observer, sys::cuEventQuery(event));
        observe!(observer, sys::cuEventDestroy_v2(event));
        observe!(observer, sys::cuStreamDestroy_v2(stream));
        observe!(observer, sys::cuCtxSynchronize());
    }
    Ok(())
}

fn cublas(_: &Gpu, bystander: &Bystander, observer: &mut impl Observer) -> Result<()> {
    let mut handle = ptr::null_mut();
    // SAFETY: the handle is used only between its making and its end, and on the bystander's stream.
    unsafe {
        observe!(observer, blas::cublasCreate_v2(&mut handle));
        observe!(observer, blas::cublasSetStream_v2(handle, bystander.stream.cu_stream().cast()));
        observe!(observer, "cublasSgemm_v2", bystander.multiply(handle));
        observe!(observer, blas::cublasDestroy_v2(handle));
    }
    Ok(bystander.stream.synchronize()?)
}
