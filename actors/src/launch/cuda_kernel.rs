//! Kernels on a CUDA device: compiling, loading and launching them.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::panic::Location;
use std::sync::{Arc, LazyLock, OnceLock};

use fencework_devices::cuda::{self, Dimensions, Function};
use parking_lot::{Mutex, RwLock};

use super::shape::{Parameters, Shape};
use super::{Arguments, Grid, Source};
use crate::error::caught;
use crate::ledger::{Call, Class, DeviceState, Uses};
use crate::mailbox::Request;
use crate::queue::wrong_device;
use crate::work::{Issue, Progress, Work};
use crate::{Backend, Device, Error, Fence, Queue, Result};

/// A kernel from PTX or a cubin, loaded on one device.
///
/// Once its clones, its launches and the graphs that hold it are gone, the device's next
/// [`load_kernel`](Device::load_kernel) unloads it.
#[derive(Clone)]
pub struct CudaKernel {
    device: Arc<DeviceState>,
    module: Arc<Module>,
    name: &'static str,
}

/// Keeps a kernel loaded. Unloading waits for the GPU, so its drop leaves that to the next load.
struct Module {
    function: Function,
    unused: Arc<Mutex<Vec<Function>>>,
}

impl Drop for Module {
    fn drop(&mut self) {
        self.unused.lock().push(self.function);
    }
}

impl std::fmt::Debug for CudaKernel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "CudaKernel({} on device {})", self.name, self.device.index)
    }
}

impl Device {
    /// Loads the kernel `name` from PTX text, a cubin or a fatbin. It blocks until that is done,
    /// and the driver may first let the GPU go idle, so load kernels before the work starts.
    ///
    /// # Safety
    /// A binary image is whole, since the driver is not told its length.
    ///
    /// # Errors
    /// [`Compile`](crate::ErrorKind::Compile) if the image is invalid, is for another GPU or lacks the
    /// kernel, and [`Unsupported`](crate::ErrorKind::Unsupported) on a device that is not CUDA's.
    #[track_caller]
    pub unsafe fn load_kernel(&self, image: impl AsRef<[u8]>, name: &str) -> Result<CudaKernel> {
        if self.backend() != Backend::Cuda {
            return Err(super::no_body(self, name));
        }
        let device = Arc::clone(&self.handle.state);
        device.home.check_caller()?;
        let unused = Arc::clone(&self.handle.kernels.unused);
        let unloaded = std::mem::take(&mut *unused.lock());
        let function = load(&device, image.as_ref().into(), name.into(), unloaded)?;
        Ok(CudaKernel { device, module: Arc::new(Module { function, unused }), name: intern(name) })
    }
}

/// Operations, errors and traces carry names without counting references, so each distinct name is
/// kept for good. A program that makes up names without end gets one name for all beyond a limit.
fn intern(name: &str) -> &'static str {
    const NAME_BYTES_MAX: usize = 256 << 10;
    static NAMES: LazyLock<Mutex<(HashSet<&'static str>, usize)>> = LazyLock::new(Mutex::default);
    let (names, bytes) = &mut *NAMES.lock();
    if let Some(known) = names.get(name) {
        return known;
    }
    if *bytes + name.len() > NAME_BYTES_MAX {
        return "loaded kernel";
    }
    *bytes += name.len();
    let kept = &*String::leak(name.into());
    names.insert(kept);
    kept
}

impl Queue {
    /// Launches a loaded kernel. Each buffer among the [`arguments`](Arguments) is passed as one
    /// pointer, and each value as itself, in order.
    ///
    /// ```no_run
    /// # use fencework::{Grid, Runtime};
    /// # fn main() -> Result<(), fencework::BoxError> {
    /// let device = Runtime::cuda()?.device(0)?;
    /// // extern "C" __global__ void scale(float k, float *x, int n)
    /// let scale = unsafe { device.load_kernel(std::fs::read("scale.ptx")?, "scale") }?;
    /// let mut x = device.upload(vec![1.0f32; 1000])?;
    /// unsafe { device.launch(&scale, Grid::threads(1000), (0.5f32, &mut x, 1000i32)) }?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Safety
    /// The arguments match the kernel's parameters, and it uses each buffer only within its length
    /// and as declared.
    ///
    /// # Errors
    /// If the grid is beyond CUDA's limits, the kernel is another device's, or see [`Queue`].
    #[track_caller]
    pub unsafe fn launch(
        &self,
        kernel: &CudaKernel,
        grid: Grid,
        arguments: impl Arguments,
    ) -> Result<Fence> {
        if !Arc::ptr_eq(&kernel.device, &self.handle.state) {
            return Err(wrong_device(kernel.name, "code", &self.handle.state, &kernel.device));
        }
        let module = Arc::clone(&kernel.module);
        self.launch_function::<false>(kernel.name, module.function, module, grid, arguments)
    }

    /// The operation holds `module` until it has completed.
    #[inline(always)]
    #[track_caller]
    pub(super) fn launch_function<const LENGTHS: bool>(
        &self,
        name: &'static str,
        function: Function,
        module: impl Send + 'static,
        grid: Grid,
        arguments: impl Arguments,
    ) -> Result<Fence> {
        let (dimensions, mut uses) = (grid.dimensions(name)?, Uses::new());
        let shape = arguments.declare(&mut uses);
        self.submit(
            Call::new(name, Class::Compute, &uses),
            Launch::<_, _, LENGTHS> { function, dimensions, shape, _module: module },
        )
    }
}

thread_local! {
    static PARAMETERS: RefCell<Parameters> = RefCell::default();
}

struct Launch<S, M, const LENGTHS: bool> {
    function: Function,
    dimensions: Option<Dimensions>,
    shape: S,
    _module: M,
}

impl<S: Shape, M: Send + 'static, const LENGTHS: bool> Work for Launch<S, M, LENGTHS> {
    const REPEATS: bool = true;

    fn issue(&mut self, issue: &mut Issue<'_>) -> Result<Progress> {
        let Some(dimensions) = &self.dimensions else { return Ok(Progress::Done) };
        let launched = PARAMETERS.with_borrow_mut(|parameters| {
            let list = parameters.list(&self.shape, &mut issue.arguments, LENGTHS);
            // SAFETY: the function is this device's, and the user vouched for the kernel.
            unsafe {
                Issue::cuda(issue.backend).launch(issue.stream, self.function, dimensions, list)
            }
        });
        issue.started(launched.map(|()| Progress::Done))
    }
}

/// A request to the actor to load a kernel, and its answer.
pub(crate) struct Load {
    image: Arc<[u8]>,
    symbol: String,
    /// The kernels to unload first.
    unloaded: Vec<Function>,
    answer: OnceLock<Result<Function>>,
}

impl Load {
    pub fn run(&self, backend: &mut dyn fencework_devices::Backend) {
        let answer = caught(|| {
            let cuda = Issue::cuda(backend);
            for &function in &self.unloaded {
                // SAFETY: each launch has held its module until it completed.
                unsafe { cuda.unload(function) };
            }
            // SAFETY: the image is NVRTC's, or the user has vouched for it.
            unsafe { cuda.load(&self.image, &self.symbol) }
        });
        self.answer.get_or_init(|| answer?.map_err(Error::from_backend));
    }
}

#[track_caller]
fn load(
    device: &DeviceState,
    image: Arc<[u8]>,
    symbol: String,
    unloaded: Vec<Function>,
) -> Result<Function> {
    let load = Arc::new(Load { image, symbol, unloaded, answer: OnceLock::new() });
    let site = Location::caller();
    device.request(Request::Load(Arc::clone(&load)))?.settle(None)?;
    load.answer.get().expect("the actor has answered").clone().map_err(|error| error.or_at(site))
}

/// The kernels that one device has loaded.
#[derive(Default)]
pub(crate) struct KernelCache {
    /// Those of `kernel!`, by the address of their source's function. Two such functions share an
    /// address only if they write the same source.
    compiled: RwLock<HashMap<usize, Function>>,
    /// Those of `load_kernel` that nothing can launch any more.
    unused: Arc<Mutex<Vec<Function>>>,
}

impl Queue {
    /// Compiles and loads a kernel on its first use. Compiling is the caller's job, since it takes
    /// long enough to starve a GPU whose actor did it.
    #[inline]
    #[track_caller]
    pub(super) fn function_of(
        &self,
        source: fn() -> Source,
        architecture: u32,
    ) -> Result<Function> {
        self.handle.state.home.check_caller()?;
        let known = self.handle.kernels.compiled.read().get(&(source as usize)).copied();
        match known {
            Some(function) => Ok(function),
            None => self.compile_and_load(source, architecture),
        }
    }

    #[cold]
    #[track_caller]
    fn compile_and_load(&self, source_of: fn() -> Source, architecture: u32) -> Result<Function> {
        /// Shared by all devices and runtimes. The lock is held while compiling, so that threads
        /// which start together compile each kernel once.
        type Image = Arc<Mutex<Option<Arc<[u8]>>>>;
        static IMAGES: LazyLock<Mutex<HashMap<(String, u32), Image>>> =
            LazyLock::new(Mutex::default);
        let (source, site) = (source_of(), Location::caller());
        source.check_type_names().map_err(|error| error.or_at(site))?;
        let text = source.to_string();
        let entry = Arc::clone(IMAGES.lock().entry((text.clone(), architecture)).or_default());
        let image = match &mut *entry.lock() {
            Some(image) => Arc::clone(image),
            unmade => {
                tracing::debug!(kernel = source.name, architecture, "compiling");
                let image = cuda::compile(source.name, &text, architecture);
                let blame = |error| {
                    Error::from_backend(error).within(format_args!("`{}`", source.name)).or_at(site)
                };
                Arc::clone(unmade.insert(image.map_err(blame)?.into()))
            }
        };
        let function =
            load(&self.handle.state, image, source.symbol(), Vec::new()).map_err(|error| {
                match error.kind() {
                    crate::ErrorKind::Compile => error
                        .within("NVRTC may be of a later major version of CUDA than the driver"),
                    _ => error,
                }
            })?;
        self.handle.kernels.compiled.write().insert(source_of as usize, function);
        Ok(function)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_so_many_names_are_kept() {
        let first = super::intern("first");
        let names = (0..10_000).map(|number| super::intern(&format!("{number:0100}")));
        assert!(std::collections::HashSet::<_>::from_iter(names).len() < 3000);
        assert!(std::ptr::eq(super::intern("first"), first) && first == "first");
    }
}
