//! The first GPU, with a stream and a kernel for the probes to launch.

use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fencework::cudarc::driver::sys::{self, CUfunction, CUgraph, CUresult, CUstreamCaptureMode};
use fencework::cudarc::driver::{CudaContext, CudaFunction, CudaStream};
use fencework::cudarc::nvrtc::Ptx;
use fencework_devices::cuda;
use fencework_integration::kernels::SPIN_SOURCE;

/// Opens the first GPU's primary context, and makes it current.
pub fn open_context() -> Result<Arc<CudaContext>> {
    // This gives an error for a missing driver, where cudarc would panic.
    cuda::gpus()?;
    let context = CudaContext::new(0)?;
    // SAFETY: each probe orders its own work. Tracking would add calls to those that are measured.
    unsafe { context.disable_event_tracking() };
    Ok(context)
}

pub struct Gpu {
    pub context: Arc<CudaContext>,
    pub stream: Arc<CudaStream>,
    /// The compiled [`SPIN_SOURCE`].
    pub image: Vec<u8>,
    spin: CudaFunction,
}

impl Gpu {
    /// The kernel has run once when this returns, so no probe pays for loading it.
    pub fn open() -> Result<Self> {
        let context = open_context()?;
        let image = cuda::compile("spin", SPIN_SOURCE, cuda::gpus()?[0].architecture)?;
        let spin = context.load_module(Ptx::from_binary(image.clone()))?.load_function("spin")?;
        let gpu = Self { stream: context.new_stream()?, context, image, spin };
        gpu.spin(Duration::ZERO)?;
        gpu.stream.synchronize()?;
        Ok(gpu)
    }

    /// Launches a kernel that runs for this long.
    pub fn spin(&self, time: Duration) -> Result<()> {
        // SAFETY: the function is the spinning kernel, in the stream's context.
        Ok(unsafe { launch_spin(self.spin.cu_function(), &self.stream, time) }.result()?)
    }

    /// Captures the stream's work during `body`, in thread-local mode. It gives the driver's answer
    /// to the capture's end, and the graph if that is a success.
    pub fn capture(&self, body: impl FnOnce() -> Result<()>) -> Result<(CUresult, CUgraph)> {
        let stream = self.stream.cu_stream();
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        let mut graph = ptr::null_mut();
        // SAFETY: the stream is live.
        unsafe { sys::cuStreamBeginCapture_v2(stream, mode) }.result()?;
        let outcome = body();
        // SAFETY: this thread began the capture.
        let status = unsafe { sys::cuStreamEndCapture(stream, &mut graph) };
        outcome.map(|()| (status, graph))
    }
}

/// Launches one thread of `function`.
///
/// # Safety
/// `function` is the kernel of [`SPIN_SOURCE`], loaded in the stream's context.
pub unsafe fn launch_spin(function: CUfunction, stream: &CudaStream, time: Duration) -> CUresult {
    let mut nanoseconds = time.as_nanos() as u64;
    let mut parameters = [ptr::from_mut(&mut nanoseconds).cast()];
    let parameters = parameters.as_mut_ptr();
    let stream = stream.cu_stream();
    // SAFETY: the one parameter is the kernel's, and the driver copies it.
    unsafe {
        sys::cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, parameters, ptr::null_mut())
    }
}
