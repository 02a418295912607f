//! Tensors in and out by DLPack 1, without a copy.
//!
//! A `stream` here is the number of Python's `__dlpack__(stream=...)`: -1 for no ordering, 1 for CUDA's legacy
//! default stream, 2 for the per-thread one, or else a stream's handle. On the host it is ignored.

use std::any::TypeId;
use std::ffi::c_void;
use std::fmt;
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::{CudaContext, CudaStream};
use fencework_devices::cuda::KeptContext;
use fencework_topology::Space;

use super::streams::refused;
use crate::mailbox::Mode;
use crate::{
    Backend, Buffer, Element, Error, ErrorKind, MemoryKind, Queue, Refused, Result, bf16, f16,
};

const CPU: i32 = 1;
const CUDA: i32 = 2;
const IS_READ_ONLY: u64 = 1;

/// DLPack's `DLManagedTensorVersioned`, which a capsule named `dltensor_versioned` points to.
#[repr(C)]
#[derive(Debug)]
pub struct ManagedTensor {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    data: *mut c_void,
    /// Its type and its number.
    device: [i32; 2],
    dimensions: i32,
    element: ElementType,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct ElementType {
    code: u8,
    bits: u8,
    lanes: u16,
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { code, bits, lanes } = *self;
        match (code, lanes) {
            (0..=2, 1) => write!(f, "{}{bits}", ["i", "u", "f"][usize::from(code)]),
            (4, 1) => write!(f, "bf{bits}"),
            _ => write!(f, "DLPack's type {code}, with {lanes} of {bits} bits"),
        }
    }
}

fn name_of(device: [i32; 2]) -> String {
    match device {
        [CPU, _] => "the CPU".into(),
        [CUDA, gpu] => format!("GPU {gpu}"),
        [kind, _] => format!("a device of DLPack's type {kind}"),
    }
}

impl ElementType {
    #[track_caller]
    fn of<T: Element>() -> Result<Self> {
        macro_rules! codes {
            ($($code:literal: $($type:ty),+;)+) => { [$($((TypeId::of::<$type>(), $code)),+),+] };
        }
        let codes = codes! { 0: i8, i16, i32, i64, isize; 1: u8, u16, u32, u64, usize; 2: f16, f32, f64; 4: bf16; };
        match codes.into_iter().find(|&(known, _)| known == TypeId::of::<T>()) {
            Some((_, code)) => Ok(Self { code, bits: 8 * size_of::<T>() as u8, lanes: 1 }),
            None => Err(Error::here(
                ErrorKind::Unsupported,
                format_args!("DLPack has no type for {}", std::any::type_name::<T>()),
            )),
        }
    }
}

/// Calls the deleter when it is dropped.
struct Imported(NonNull<ManagedTensor>);

// SAFETY: DLPack lets a deleter be called on any thread.
unsafe impl Send for Imported {}

impl Drop for Imported {
    fn drop(&mut self) {
        // SAFETY: the tensor is ours, and every version has the deleter in this place.
        unsafe { self.0.as_ref().deleter.inspect(|delete| delete(self.0.as_ptr())) };
    }
}

/// The tensor comes first, so that its deleter finds the rest.
#[repr(C)]
struct Exported<T> {
    tensor: ManagedTensor,
    sizes: Vec<i64>,
    buffer: Buffer<T>,
    /// The consumer's, unless it means another stream on each thread.
    stream: Option<Arc<CudaStream>>,
}

/// Strides in elements, for rows that lie end to end.
fn compact_strides(shape: &[i64]) -> Vec<i64> {
    Vec::from_iter(
        (1..=shape.len()).map(|next| {
            shape[next..].iter().fold(1, |stride: i64, &size| stride.saturating_mul(size))
        }),
    )
}

impl Queue {
    fn dlpack_device(&self) -> [i32; 2] {
        match self.handle.state.space {
            Space::Gpu(gpu) if self.backend() == Backend::Cuda => [CUDA, gpu as i32],
            _ => [CPU, 0],
        }
    }

    fn keep_context(&self) -> Option<KeptContext> {
        // SAFETY: the device is on the driver.
        (self.backend() == Backend::Cuda).then(|| unsafe { KeptContext::new() }).flatten()
    }

    /// `None` if there is nothing to order.
    ///
    /// # Safety
    /// `stream` stays valid for as long as the result is used.
    #[track_caller]
    unsafe fn dlpack_stream(&self, stream: i64) -> Result<Option<Arc<CudaStream>>> {
        match (self.dlpack_device(), stream) {
            ([CPU, _], _) | (_, -1) => Ok(None),
            (_, ..=0) => Err(Error::here(
                ErrorKind::InvalidUse,
                format_args!("DLPack has no stream {stream}; the default stream is 1"),
            )),
            // SAFETY: the caller vouches for the handle, and CUDA has the same numbers for its default streams.
            ([_, gpu], _) => Ok(Some(unsafe {
                CudaContext::new(gpu as usize).map_err(refused)?.wrap_borrowed_stream(stream as _)
            })),
        }
    }

    /// [Adopts](Self::adopt) a tensor, whose producer was given `stream`, as a flat buffer. Its deleter is called
    /// exactly once: after the last use, or now if it is refused.
    ///
    /// # Safety
    /// `tensor` is valid and is the caller's to give, and so is `stream`. See also [`adopt`](Self::adopt).
    ///
    /// # Errors
    /// [`WrongDevice`](ErrorKind::WrongDevice) if it is elsewhere, and [`InvalidUse`](ErrorKind::InvalidUse) if it is
    /// of another type or major version, is read-only, or is not contiguous. [`Unsupported`](ErrorKind::Unsupported)
    /// for a `T` that DLPack lacks.
    #[track_caller]
    pub unsafe fn from_dlpack<T: Element>(
        &self,
        tensor: NonNull<ManagedTensor>,
        stream: i64,
    ) -> Result<Buffer<T>> {
        let (_context, site) = (self.keep_context(), std::panic::Location::caller());
        let (owner, invalid) = (Imported(tensor), |why: String| {
            Err(Error::new(ErrorKind::InvalidUse, format_args!("the tensor {why}")).or_at(site))
        });
        // SAFETY: every version starts with its number, and the rest is read only if that is ours.
        let tensor = match unsafe { tensor.cast::<u32>().read() } {
            // SAFETY: as above.
            1 => unsafe { tensor.as_ref() },
            major => return invalid(format!("is of DLPack {major}, and not 1")),
        };
        let list = |sizes: *const i64| match usize::try_from(tensor.dimensions) {
            // SAFETY: each list has a number for each dimension.
            Ok(len @ 1..) if !sizes.is_null() => unsafe { slice::from_raw_parts(sizes, len) },
            _ => &[],
        };
        let (shape, strides, wanted) =
            (list(tensor.shape), list(tensor.strides), ElementType::of::<T>()?);
        if usize::try_from(tensor.dimensions) != Ok(shape.len()) {
            return invalid(format!("has no shape for its {} dimensions", tensor.dimensions));
        }
        let Some(len) =
            shape.iter().try_fold(1usize, |len, &size| len.checked_mul(size.try_into().ok()?))
        else {
            return invalid(format!("has the shape {shape:?}"));
        };
        if tensor.device != self.dlpack_device() {
            let why = format!(
                "the tensor is on {}, and this device is on {}",
                name_of(tensor.device),
                name_of(self.dlpack_device())
            );
            return Err(Error::here(ErrorKind::WrongDevice, why));
        } else if tensor.element != wanted {
            return invalid(format!("is of {}, and not {wanted}", tensor.element));
        } else if tensor.flags & IS_READ_ONLY != 0 {
            return invalid("is read-only".into());
        } else if len > 0
            && strides
                .iter()
                .zip(compact_strides(shape))
                .zip(shape)
                .any(|((&stride, compact), &size)| size > 1 && stride != compact)
        {
            return invalid(format!(
                "is not contiguous: it has the shape {shape:?} and the strides {strides:?}"
            ));
        }
        // SAFETY: the same contract.
        unsafe {
            let ready =
                self.dlpack_stream(stream)?.map(|stream| self.follow(&stream)).transpose()?;
            Ok(self.after(ready.unwrap_or_default()).adopt(
                (tensor.data as u64).wrapping_add(tensor.byte_offset),
                len,
                owner,
            )?)
        }
    }
}

impl<T: Element> Buffer<T> {
    /// Gives the buffer to a consumer, whose `stream` is made to [wait](crate::Fence::hold) for it. With no stream,
    /// this call waits. The deleter drops the buffer, and may be called on any thread.
    ///
    /// # Safety
    /// Until the deleter is called, `stream` is valid and the runtime is not shut down. The consumer's work has
    /// then completed, or is on `stream`, which is not the per-thread one.
    ///
    /// # Errors
    /// [`LengthMismatch`](ErrorKind::LengthMismatch) unless `shape` has its elements,
    /// [`Unsupported`](ErrorKind::Unsupported) for a GPU's buffer that is not in its own memory, or as for
    /// [`hold`](crate::Fence::hold). The error comes with the buffer.
    #[track_caller]
    pub unsafe fn into_dlpack(
        self,
        shape: &[usize],
        stream: i64,
    ) -> Result<NonNull<ManagedTensor>, Refused<Self>> {
        unsafe extern "C" fn delete<T: Element>(tensor: *mut ManagedTensor) {
            // SAFETY: it is the start of the box that was made below.
            let Exported { buffer, stream, .. } =
                *unsafe { Box::from_raw(tensor.cast::<Exported<T>>()) };
            let _context = buffer.device().keep_context();
            // Consumers call this with their work still queued.
            stream.inspect(|stream| _ = buffer.take_back(Mode::Update, stream));
        }
        let (_context, is_per_thread) = (self.device().keep_context(), stream == 2);
        // SAFETY: the same contract.
        let (element, data, stream) = match unsafe { self.ready_for(shape, stream) } {
            Ok((element, data, stream)) => (element, data, stream.filter(|_| !is_per_thread)),
            Err(error) => return Err(Refused { error, value: self }),
        };
        let mut sizes = Vec::from_iter(shape.iter().map(|&size| size as i64));
        sizes.extend(compact_strides(&sizes));
        let tensor = ManagedTensor {
            version: [1, 0],
            context: std::ptr::null_mut(),
            deleter: Some(delete::<T>),
            flags: 0,
            data: if self.is_empty() { 0 } else { data } as _,
            device: self.device().dlpack_device(),
            dimensions: shape.len() as i32,
            element,
            shape: sizes.as_ptr(),
            strides: sizes[shape.len()..].as_ptr(),
            byte_offset: 0,
        };
        Ok(NonNull::from(Box::leak(Box::new(Exported { tensor, sizes, buffer: self, stream })))
            .cast())
    }

    /// # Safety
    /// As for [`into_dlpack`](Self::into_dlpack).
    #[track_caller]
    unsafe fn ready_for(
        &self,
        shape: &[usize],
        stream: i64,
    ) -> Result<(ElementType, u64, Option<Arc<CudaStream>>)> {
        if shape.iter().try_fold(1usize, |len, &size| len.checked_mul(size)) != Some(self.len()) {
            return Err(Error::here(
                ErrorKind::LengthMismatch,
                format_args!("{self:?} does not have the shape {shape:?}"),
            ));
        }
        if self.kind() != MemoryKind::Device && self.device().backend() == Backend::Cuda {
            let why =
                format!("{} memory cannot be given as a GPU's; `fetch` it first", self.kind());
            return Err(Error::here(ErrorKind::Unsupported, why));
        }
        if !self.region.handle.has_data() {
            return Err(Error::here(
                ErrorKind::Unsupported,
                "in a simulation without data, a buffer has no memory to give",
            ));
        }
        // SAFETY: the same contract.
        let (element, stream) =
            (ElementType::of::<T>()?, unsafe { self.device().dlpack_stream(stream) }?);
        let (address, located) = self.locate(Mode::Update)?;
        match &stream {
            Some(stream) => located.hold(stream),
            None => located.wait(),
        }?;
        Ok((element, address.load(Relaxed), stream))
    }
}
