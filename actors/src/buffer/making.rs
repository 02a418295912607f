//! The calls that give a new buffer.

use std::borrow::Cow;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::pool::ALIGNMENT;
use crate::{Buffer, Element, Fence, MemoryKind, Queue, Refused, Result, View};

/// Operations that make a buffer.
impl Queue {
    /// An unwritten buffer of `len` elements. This queues no work, and belongs to no stream. An
    /// operation that reads a part which nothing has written is refused. Near the capacity it waits for the device's
    /// actor, and so for a closure that is running, but for no fence.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if it does not fit beside the live buffers.
    /// Dropped buffers do not count, even while their work is still running.
    #[inline]
    #[track_caller]
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        self.alloc_in(MemoryKind::Device, len)
    }

    /// As [`alloc`](Self::alloc), in the device's pool of any kind. Near its capacity, a managed
    /// kind may also wait for the work of dropped buffers, unless that waits for a semaphore.
    ///
    /// # Errors
    /// Also [`Unsupported`](crate::ErrorKind::Unsupported) if the device [lacks](crate::Device::supports) the kind.
    #[inline]
    #[track_caller]
    pub fn alloc_in<T: Element>(&self, kind: MemoryKind, len: usize) -> Result<Buffer<T>> {
        Buffer::new(&self.handle, kind, len)
    }

    /// A buffer over memory that the program owns, such as a `Vec` or a writable mapping of a file,
    /// with no copy. On CUDA its pages are locked, which takes about as long as copying them once. It waits for
    /// the device's actor.
    ///
    /// `owner` is dropped exactly once, on a helper thread: after the buffer's drop and its last use
    /// on any device, or else at shutdown. The memory is unlocked by then, and may be registered again.
    ///
    /// ```
    /// # fn main() -> fencework::Result<()> {
    /// let device = fencework::Runtime::host(1)?.device(0)?;
    /// let table = device.register(vec![1u16, 2, 3])?;
    /// assert_eq!(device.fetch(&table.slice(1..)?)?.read()?.wait()?, [2, 3]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If the device lacks the kind, or the driver refuses the memory. The error comes with `owner`.
    #[track_caller]
    pub fn register<T, M>(&self, owner: M) -> Result<Buffer<T>, Refused<M>>
    where
        T: Element,
        M: AsMut<[T]> + Send + 'static,
    {
        // The memory may be inside the value, which therefore stays where it is from here on.
        let owner = Arc::new(Mutex::new(Some(owner)));
        let (address, len) = crate::transfer::locate(&owner);
        match self.handle.state.register(
            address,
            (len * size_of::<T>()) as u64,
            Arc::clone(&owner) as _,
        ) {
            Ok(key) => Ok(Buffer::whole(
                &self.handle,
                key,
                MemoryKind::Registered,
                address % ALIGNMENT,
                len,
            )),
            Err(error) => {
                Err(Refused { error, value: owner.lock().take().expect("nothing else has had it") })
            }
        }
    }

    /// A buffer of `len` zeros.
    ///
    /// # Errors
    /// As for [`alloc`](Self::alloc) and [`fill`](Self::fill).
    #[track_caller]
    pub fn zeros<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        self.full(T::zeroed(), len)
    }

    /// A buffer of `len` copies of `value`.
    ///
    /// # Errors
    /// As for [`alloc`](Self::alloc) and [`fill`](Self::fill).
    #[track_caller]
    pub fn full<T: Element>(&self, value: T, len: usize) -> Result<Buffer<T>> {
        let mut buffer = self.alloc(len)?;
        self.fill(value, &mut buffer).map(|_: Fence| buffer)
    }

    /// A buffer that holds `data`. A `Vec` moves in, and a slice is copied by this call.
    ///
    /// # Errors
    /// As for [`alloc`](Self::alloc) and [`write`](Self::write).
    #[track_caller]
    pub fn upload<'a, T: Element>(&self, data: impl Into<Cow<'a, [T]>>) -> Result<Buffer<T>> {
        let data = data.into();
        let mut buffer = self.alloc(data.len())?;
        self.write(data, &mut buffer).map(|_: Fence| buffer)
    }

    /// A buffer on this device that holds a copy of `source`, which may be on any device.
    ///
    /// # Errors
    /// As for [`alloc`](Self::alloc) and [`copy`](Self::copy).
    #[track_caller]
    pub fn fetch<T: Element>(&self, source: &View<T>) -> Result<Buffer<T>> {
        self.fetch_in(MemoryKind::Device, source)
    }

    /// As [`fetch`](Self::fetch), into any kind of memory.
    ///
    /// # Errors
    /// As for [`alloc_in`](Self::alloc_in) and [`copy`](Self::copy).
    #[track_caller]
    pub fn fetch_in<T: Element>(&self, kind: MemoryKind, source: &View<T>) -> Result<Buffer<T>> {
        let mut buffer = self.alloc_in(kind, source.len())?;
        self.copy(source, &mut buffer).map(|_: Fence| buffer)
    }

    /// As [`fetch_in`](Self::fetch_in), for a caller that then gives up `source`. If the driver has
    /// no pages for the new buffer, this call fails, where that one would return it poisoned.
    #[track_caller]
    pub(crate) fn fetch_for_move<T: Element>(
        &self,
        kind: MemoryKind,
        source: &View<T>,
    ) -> Result<Buffer<T>> {
        let mut buffer = self.alloc_in(kind, source.len())?;
        self.handle.state.await_pages(buffer.region.key)?;
        self.copy(source, &mut buffer).map(|_: Fence| buffer)
    }
}
