//! Loading and launching kernels.

use std::ffi::{CStr, c_void};
use std::ptr;

use cudarc::driver::sys::{self, CUfunction, CUfunction_attribute, CUjit_option, CUmodule};

use super::backend::CudaBackend;
use super::compile::text;
use super::status::{driver, driver_get};
use crate::{Error, Result, StreamId};

/// A kernel loaded on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Function(usize);

/// The shape of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dimensions {
    /// Blocks along each axis.
    pub grid: [u32; 3],
    /// Threads of a block along each axis.
    pub block: [u32; 3],
    /// Dynamic shared memory for each block.
    pub shared_bytes: u32,
}

struct Loaded {
    module: CUmodule,
    function: CUfunction,
    /// The dynamic shared memory that has been asked for. A kernel must opt in to more than 48 KiB
    /// in all, and its static share is unknown here.
    shared_bytes: u32,
}

/// By function. One that has been unloaded leaves a gap for the next.
#[derive(Default)]
pub(super) struct Kernels(Vec<Option<Loaded>>);

impl Kernels {
    fn add(&mut self, loaded: Loaded) -> Function {
        let index = self.0.iter().position(Option::is_none).unwrap_or(self.0.len());
        self.0.resize_with(self.0.len().max(index + 1), || None);
        self.0[index] = Some(loaded);
        Function(index)
    }
}

impl CudaBackend {
    /// Loads the kernel `name` from PTX or a cubin. The driver may wait for the GPU to go idle.
    ///
    /// # Safety
    /// A binary image is whole, since the driver is not told its length.
    pub unsafe fn load(&mut self, image: &[u8], name: &str) -> Result<Function> {
        // PTX must end in NUL, and a cubin be aligned.
        let mut aligned = vec![0u64; image.len() / 8 + 1];
        let mut log = [0u8; 4096];
        let mut options = [
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ];
        let mut values = [log.as_mut_ptr().cast::<c_void>(), (log.len() - 1) as *mut c_void];
        let symbol = text(name)?;
        // SAFETY: `aligned` is longer than the image, and the log longer than its stated size.
        unsafe {
            ptr::copy_nonoverlapping(image.as_ptr(), aligned.as_mut_ptr().cast(), image.len());
            let (image, options, values) =
                (aligned.as_ptr(), options.as_mut_ptr(), values.as_mut_ptr());
            let module = driver_get!(cuModuleLoadDataEx(image.cast(), 2, options, values));
            let log = CStr::from_ptr(log.as_ptr().cast()).to_string_lossy();
            let module = module.map_err(|error| reword(error, "the module does not load", &log))?;
            let function =
                driver_get!(cuModuleGetFunction(module, symbol.as_ptr())).map_err(|error| {
                    sys::cuModuleUnload(module);
                    reword(error, &format!("the module has no kernel `{name}`"), "")
                })?;
            Ok(self.kernels.add(Loaded { module, function, shared_bytes: 0 }))
        }
    }

    /// Unloads a kernel. The driver may wait for the GPU to go idle.
    ///
    /// # Safety
    /// `function` is of this device. Its launches have completed, and it is not used again.
    pub unsafe fn unload(&mut self, function: Function) {
        let loaded = self.kernels.0[function.0].take().expect("it is loaded");
        // SAFETY: the same contract.
        unsafe { sys::cuModuleUnload(loaded.module) };
    }

    /// Starts a kernel. The parameters have been copied on return.
    ///
    /// # Safety
    /// `function` is of this device, no dimension is zero, and `parameters` point to values of the
    /// kernel's parameter types. The kernel touches only memory that is ready for it.
    pub unsafe fn launch(
        &mut self,
        stream: StreamId,
        function: Function,
        dimensions: &Dimensions,
        parameters: &mut [*mut c_void],
    ) -> Result<()> {
        let Dimensions { grid: [x, y, z], block: [bx, by, bz], shared_bytes } = *dimensions;
        let stream = self.stream(stream)?.owned.0;
        let loaded = self.kernels.0[function.0].as_mut().expect("it is loaded");
        let (function, parameters) = (loaded.function, parameters.as_mut_ptr());
        // SAFETY: the handles are live, and the caller vouches for the rest.
        unsafe {
            if shared_bytes > loaded.shared_bytes {
                let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                driver!(cuFuncSetAttribute(function, limit, shared_bytes as i32))?;
                loaded.shared_bytes = shared_bytes;
            }
            let extra = ptr::null_mut();
            driver!(cuLaunchKernel(
                function,
                x,
                y,
                z,
                bx,
                by,
                bz,
                shared_bytes,
                stream,
                parameters,
                extra
            ))
        }
    }
}

fn reword(error: Error, summary: &str, log: &str) -> Error {
    match error {
        Error::Compile(cause) => {
            Error::Compile(format!("{summary}: {cause}\n{log}").trim_end().into())
        }
        other => other,
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        for Loaded { module, .. } in self.0.drain(..).flatten() {
            // SAFETY: the module is live, and by the contract its kernels have completed.
            unsafe { sys::cuModuleUnload(module) };
        }
    }
}
