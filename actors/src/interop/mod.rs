//! Memory and streams of other libraries, used without a copy.

pub mod dlpack;
mod loan;
mod streams;

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, DevicePtrMut};
use fencework_topology::Space;
use parking_lot::Mutex;

use crate::graph::recording;
use crate::ledger::{Call, Class, DeviceState};
use crate::mailbox::Mode;
use crate::pool::ALIGNMENT;
use crate::work::Nothing;
use crate::{
    Backend, Buffer, Element, Error, ErrorKind, Fence, MemoryKind, Queue, Refused, Result, View,
};

#[track_caller]
fn check_not_recording() -> Result<()> {
    if recording::is_active() {
        let why = "a graph cannot hold another library's memory or streams; do this around the replay, and pass the buffer among its arguments";
        return Err(Error::here(ErrorKind::InvalidUse, why));
    }
    Ok(())
}

/// The owner of an adopted slice.
struct Adopted<T>(Option<CudaSlice<T>>, Arc<DeviceState>);

impl<T> Drop for Adopted<T> {
    /// A free may wait for the GPU, and must not while a collective is launched on only some of its ranks.
    fn drop(&mut self) {
        if let Some(slice) = self.0.take() {
            let _turn = self.1.communicating.lock();
            drop(slice);
        }
    }
}

/// Other libraries' memory.
impl Queue {
    /// A buffer over `len` written elements that are already in this device's own memory: its GPU's, or the
    /// host's for any other device. They do not count toward its capacity. Every use of the buffer waits for
    /// the fences given to [`after`](Self::after). This call waits for nothing.
    ///
    /// `owner` is dropped exactly once, on a helper thread: after the buffer's drop and its last use on any
    /// device, or else at shutdown.
    ///
    /// # Safety
    /// The elements stay valid until then. Meanwhile nothing else writes them, or reads what fencework writes,
    /// unless it is ordered by a [fence](View::fence). On a GPU they belong to its primary context.
    ///
    /// # Errors
    /// [`InvalidUse`](ErrorKind::InvalidUse) if `address` is null or not aligned, or while a graph is recorded. The error
    /// comes with `owner`.
    #[track_caller]
    pub unsafe fn adopt<T: Element, M: Send + 'static>(
        &self,
        address: u64,
        len: usize,
        owner: M,
    ) -> Result<Buffer<T>, Refused<M>> {
        let (owner, state) = (Arc::new(Mutex::new(Some(owner))), &self.handle.state);
        let bytes = len
            .checked_mul(size_of::<T>())
            .map(|bytes| bytes as u64)
            .filter(|&bytes| address.checked_add(bytes).is_some());
        let is_possible =
            address.is_multiple_of(align_of::<T>() as u64) && (address > 0 || len == 0);
        let key = match bytes.filter(|_| is_possible) {
            Some(bytes) => match check_not_recording() {
                Ok(()) => state.adopt(address, bytes, Arc::clone(&owner) as _),
                Err(refusal) => Err(refusal),
            },
            None => Err(Error::here(
                ErrorKind::InvalidUse,
                format_args!("{len} of {} cannot lie at {address:#x}", std::any::type_name::<T>()),
            )),
        };
        let refuse = |error| Refused {
            error,
            value: owner.lock().take().expect("nothing has used the memory"),
        };
        let mut buffer = Buffer::whole(
            &self.handle,
            key.map_err(refuse)?,
            MemoryKind::Device,
            address % ALIGNMENT,
            len,
        );
        buffer.region.is_foreign = true;
        if !self.terms.after.is_empty() {
            self.order(&buffer, Mode::Update).map_err(refuse)?;
        }
        Ok(buffer)
    }

    /// As [`adopt`](Self::adopt), for a slice of cudarc's. Uses of the buffer follow its earlier ones.
    ///
    /// # Errors
    /// [`WrongDevice`](ErrorKind::WrongDevice) unless the slice is on this device's GPU. The error comes with the slice.
    #[track_caller]
    pub fn adopt_cuda<T: Element>(
        &self,
        mut slice: CudaSlice<T>,
    ) -> Result<Buffer<T>, Refused<CudaSlice<T>>> {
        let stream = Arc::clone(slice.stream());
        // The stream then waits for the slice's uses on cudarc's other streams.
        let (len, address) = (slice.len(), slice.device_ptr_mut(&stream).0);
        match self.follow(&stream) {
            // SAFETY: the slice owns its memory, and nothing else can reach the slice.
            Ok(ready) => unsafe {
                let owner = Adopted(Some(slice), Arc::clone(&self.handle.state));
                self.after(ready).adopt(address, len, owner).map_err(
                    |Refused { error, mut value }| Refused {
                        error,
                        value: value.0.take().expect("it has not been dropped"),
                    },
                )
            },
            Err(error) => Err(Refused { error, value: slice }),
        }
    }

    /// Lends `function` a view of some memory of cudarc's, which `stream` is using. What it submits follows
    /// that stream's earlier work, and the stream's later work follows it. So the memory is handed back as
    /// soon as that has been [issued](Fence::hold).
    ///
    /// # Errors
    /// The function's own, [`WrongDevice`](ErrorKind::WrongDevice) unless the stream is of this device's GPU, or a
    /// failure of the work that is known by then. The fence has any later one. After an error of the function, a panic or a stall, uses
    /// that wait for a signal are [cancelled](Fence::cancel), and it returns once the others have completed.
    #[track_caller]
    pub fn borrow_cuda<T: Element, R>(
        &self,
        stream: &Arc<CudaStream>,
        slice: &mut CudaSlice<T>,
        function: impl FnOnce(&mut View<T>) -> Result<R>,
    ) -> Result<(R, Fence)> {
        self.check_gpu_of(slice.stream())?;
        self.check_may_follow(stream)?;
        // Its guard tells cudarc's other streams, so it must outlast the hand-back.
        let (len, (address, _guard)) = (slice.len(), slice.device_ptr_mut(stream));
        // SAFETY: the slice is borrowed until its stream follows every use.
        let buffer = unsafe { self.after(self.follow(stream)?).adopt(address, len, ()) }?;
        loan::lend_to(buffer, function, |fence| fence.hold(stream))
    }

    /// As [`borrow_cuda`](Self::borrow_cuda), on a host or simulated device. It returns once the work has completed.
    /// Nothing touches the elements afterwards, even if it returns an error.
    ///
    /// ```
    /// # fn main() -> fencework::Result<()> {
    /// let (device, mut mine) = (fencework::Runtime::host(1)?.device(0)?, [1, 2, 3]);
    /// device.borrow_host(&mut mine, |view| device.fill(7, &mut view.slice_mut(1..)?))?;
    /// assert_eq!(mine, [1, 7, 7]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The function's own, those of [`Fence::wait`], or [`Unsupported`](ErrorKind::Unsupported) on a CUDA device.
    #[track_caller]
    pub fn borrow_host<T: Element, R>(
        &self,
        elements: &mut [T],
        function: impl FnOnce(&mut View<T>) -> Result<R>,
    ) -> Result<R> {
        if self.backend() == Backend::Cuda {
            return Err(Error::here(
                ErrorKind::Unsupported,
                "a GPU cannot borrow the host's memory; `register` it",
            ));
        }
        // SAFETY: they are borrowed until every use has completed.
        let buffer = unsafe { self.adopt(elements.as_mut_ptr() as u64, elements.len(), ()) }?;
        loan::lend_to(buffer, function, Fence::wait).map(|(result, _)| result)
    }

    /// An empty operation on `view`, which holds up no kernel or copy of anything else.
    #[track_caller]
    fn order<T: Element>(&self, view: &View<T>, mode: Mode) -> Result<Fence> {
        self.submit(Call::new("hand-over", Class::Foreign, &[view.used(mode)]), Nothing)
    }

    #[track_caller]
    fn check_gpu_of(&self, stream: &CudaStream) -> Result<()> {
        let (gpu, index) = (stream.context().ordinal(), self.handle.state.index);
        if self.backend() != Backend::Cuda || self.handle.state.space != Space::Gpu(gpu) {
            return Err(Error::here(
                ErrorKind::WrongDevice,
                format_args!(
                    "cudarc's stream or slice is of GPU {gpu}, and device {index} is not on that GPU"
                ),
            ));
        }
        if !stream.context().is_primary() {
            return Err(Error::here(
                ErrorKind::WrongDevice,
                "the stream is not of its GPU's primary context",
            ));
        }
        Ok(())
    }
}

impl<T: Element> View<T> {
    /// A fence for every use so far of these elements, on any device. It has the failure of
    /// whatever last wrote or read each part.
    ///
    /// A graph's [recording](crate::Runtime::record) fails if it asks this of an argument or of a buffer that it has made.
    #[track_caller]
    pub fn fence(&self) -> Fence {
        recording::note_fence_of(&self.region);
        Fence::all(self.region.device().last_uses(&self.region))
    }
}
