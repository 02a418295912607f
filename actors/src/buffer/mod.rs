//! Handles to device memory: owned buffers, and borrowed views of them.

mod making;
mod region;
mod slice;
mod view;

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

pub(crate) use region::Region;
pub use slice::{Slice, SliceMut, WriteOnly};
pub use view::View;

use crate::device::DeviceHandle;
use crate::graph::recording;
use crate::{Element, Error, ErrorKind, MemoryKind, Result};

/// Elements on a device, or an owned part of them. It dereferences to a [`View`], as a `Vec` does
/// to a slice. For read-only sharing, use `Arc<Buffer<T>>`.
///
/// It may be dropped at any time and on any thread, and that never blocks. Its memory counts as
/// free at once, and is touched again only after every use on every device.
pub struct Buffer<T> {
    /// Owns a count of the device's handle, and one of the allocation.
    pub(crate) region: Region,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    #[inline]
    #[track_caller]
    pub(crate) fn new(handle: &Arc<DeviceHandle>, kind: MemoryKind, len: usize) -> Result<Self> {
        if recording::is_active() {
            return Self::recorded(handle, kind, len, None);
        }
        let key = handle.state.allocate(kind, len, region::element_bytes::<T>() as usize)?;
        Ok(Self::whole(handle, key, kind, 0, len))
    }

    #[inline]
    pub(crate) fn whole(
        handle: &Arc<DeviceHandle>,
        key: usize,
        kind: MemoryKind,
        offset: u64,
        len: usize,
    ) -> Self {
        let (handle, bytes) =
            (ManuallyDrop::new(Arc::clone(handle)), len as u64 * region::element_bytes::<T>());
        Self::owning(Region { handle, key, kind, is_foreign: false, offset, bytes })
    }

    /// One that belongs to the graph which is being recorded.
    #[track_caller]
    pub(crate) fn recorded(
        handle: &Arc<DeviceHandle>,
        kind: MemoryKind,
        len: usize,
        constant: Option<Arc<[u8]>>,
    ) -> Result<Self> {
        let bytes = len as u128 * u128::from(region::element_bytes::<T>());
        Ok(Self::whole(handle, recording::allocate(handle, kind, bytes, constant)?, kind, 0, len))
    }

    /// A further owner of a region. Only one of them may reach the user.
    pub(crate) fn sharing(region: &Region) -> Self {
        region.device().share(region.key, 1);
        Self::owning(Region { handle: region.handle.clone(), ..*region })
    }

    fn owning(region: Region) -> Self {
        Self { region, element: PhantomData }
    }

    /// The buffer, with a name for out-of-memory errors.
    #[must_use]
    pub fn labelled(self, label: impl Into<Cow<'static, str>>) -> Self {
        self.set_label(label);
        self
    }

    /// Moves the elements to the device's pinned memory, on its copy stream. Their device memory
    /// counts as free at once, and is reused once the copy has ended.
    ///
    /// It waits until it knows that the new buffer has memory, which on a GPU takes an answer from
    /// the device's actor. It does not wait for the copy, or for the buffer's earlier work.
    ///
    /// ```
    /// # fn main() -> fencework::Result<()> {
    /// let device = fencework::Runtime::builder().capacity(1024).build()?.device(0)?;
    /// let parked = device.full(1u8, 1024)?.offload()?;
    /// drop(device.full(2u8, 1024)?);
    /// assert_eq!(parked.prefetch()?.read()?.wait()?, [1; 1024]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`Queue::fetch`](crate::Queue::fetch), and [`OutOfMemory`](ErrorKind::OutOfMemory) if
    /// another process has taken the memory. The error comes with the buffer, whose elements are intact.
    #[track_caller]
    pub fn offload(self) -> Result<Self, Refused<Self>> {
        self.moved_to(MemoryKind::Pinned, "offload")
    }

    /// Moves the elements to the device's own memory, on its copy stream. Call it a step before
    /// they are needed, and the copy overlaps that step.
    ///
    /// # Errors
    /// As for [`offload`](Self::offload).
    #[track_caller]
    pub fn prefetch(self) -> Result<Self, Refused<Self>> {
        self.moved_to(MemoryKind::Device, "prefetch")
    }

    #[track_caller]
    fn moved_to(self, kind: MemoryKind, name: &str) -> Result<Self, Refused<Self>> {
        if self.kind() == kind {
            return Ok(self);
        }
        match self.device().fetch_for_move(kind, &self) {
            Ok(moved) => {
                self.region.device().pass_label(self.region.key, moved.region.key);
                Ok(moved)
            }
            Err(error) => {
                Err(Refused { error: error.within(format_args!("`{name}`")), value: self })
            }
        }
    }

    /// Splits the buffer into owned parts of these lengths, without a copy. Work on one part does
    /// not wait for work on another. [`Slice::join`] and [`SliceMut::join`] use neighbouring parts
    /// as a whole, and the memory is freed with the last part.
    ///
    /// ```
    /// # use fencework::{Runtime, SliceMut};
    /// # fn main() -> fencework::Result<()> {
    /// let device = Runtime::host(1)?.device(0)?;
    /// let mut gradients = device.alloc::<f32>(5)?.split([2, 3])?;
    /// device.fill(0.0, &mut SliceMut::join(&mut gradients)?)?;
    /// device.fill(1.0, &mut gradients[1])?;
    /// assert_eq!(fencework::Slice::join(&gradients)?.read()?.wait()?, [0.0, 0.0, 1.0, 1.0, 1.0]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`LengthMismatch`](ErrorKind::LengthMismatch) unless the lengths add up to the buffer's.
    /// The error comes with the buffer.
    #[track_caller]
    pub fn split(
        self,
        lengths: impl IntoIterator<Item = usize>,
    ) -> Result<Vec<Self>, Refused<Self>> {
        let lengths: Vec<_> = lengths.into_iter().collect();
        let total: u128 = lengths.iter().map(|&length| length as u128).sum();
        if total != self.len() as u128 {
            let why = format!(
                "parts of {total} elements in all cannot be made of a buffer of {}",
                self.len()
            );
            return Err(Refused {
                error: Error::here(ErrorKind::LengthMismatch, why),
                value: self,
            });
        }
        self.region.device().share(self.region.key, lengths.len());
        let mut offset = self.region.offset;
        let parts = lengths.into_iter().map(|length| {
            let (handle, bytes) = (self.region.handle.clone(), (length * size_of::<T>()) as u64);
            offset += bytes;
            Self::owning(Region { handle, offset: offset - bytes, bytes, ..self.region })
        });
        Ok(parts.collect())
    }

    /// Makes one buffer again of neighbouring parts, given in order.
    ///
    /// # Errors
    /// [`InvalidUse`](ErrorKind::InvalidUse) if there are none, or they are not neighbours. The
    /// error comes with the parts.
    #[track_caller]
    pub fn join(mut parts: Vec<Self>) -> Result<Self, Refused<Vec<Self>>> {
        match Slice::join(&parts).map(|whole| whole.region.bytes) {
            Ok(bytes) => {
                let mut whole = parts.swap_remove(0);
                whole.region.bytes = bytes;
                Ok(whole)
            }
            Err(error) => Err(Refused { error, value: parts }),
        }
    }

    /// The same bytes, owned as another element type.
    ///
    /// # Errors
    /// As for [`View::cast`]. The error comes with the buffer.
    #[track_caller]
    pub fn into_cast<U: Element>(self) -> Result<Buffer<U>, Refused<Self>> {
        match self.region.check_cast::<U>() {
            // SAFETY: `self` is not dropped, so its counts pass to the new buffer.
            Ok(()) => Ok(Buffer::owning(unsafe { ManuallyDrop::new(self).region.alias() })),
            Err(error) => Err(Refused { error, value: self }),
        }
    }
}

impl<T> Drop for Buffer<T> {
    #[inline]
    fn drop(&mut self) {
        self.region.device().release(self.region.key);
        // SAFETY: a buffer owns its count of the handle, and the region is not used again.
        DeviceHandle::drop_promptly(unsafe { ManuallyDrop::take(&mut self.region.handle) });
    }
}

impl<T> Deref for Buffer<T> {
    type Target = View<T>;

    #[inline]
    fn deref(&self) -> &View<T> {
        View::of(&self.region)
    }
}

impl<T> DerefMut for Buffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut View<T> {
        View::of_mut(&mut self.region)
    }
}

impl<T: Element> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

/// The error of a call that took `value`, which is handed back untouched. `?` turns it into the
/// plain [`Error`].
#[non_exhaustive]
pub struct Refused<V> {
    /// Why the call was refused.
    pub error: Error,
    /// What the call was given.
    pub value: V,
}

impl<V> From<Refused<V>> for Error {
    fn from(refused: Refused<V>) -> Self {
        refused.error
    }
}

impl<V> fmt::Debug for Refused<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<V> fmt::Display for Refused<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<V> std::error::Error for Refused<V> {}
