//! Borrowed parts of a buffer.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use super::{Region, View};
use crate::launch::{AsView, AsViewMut};
use crate::{Element, Error, ErrorKind, Result};

/// A borrowed part of a buffer, to read. It dereferences to a [`View`].
pub struct Slice<'a, T> {
    region: Region,
    borrow: PhantomData<&'a View<T>>,
}

/// An exclusively borrowed part of a buffer, to write. It dereferences to a [`View`].
pub struct SliceMut<'a, T> {
    region: Region,
    borrow: PhantomData<&'a mut View<T>>,
}

/// An argument that is written in full and not read. See [`View::write_only`].
pub struct WriteOnly<'a, T>(pub(crate) &'a mut View<T>);

/// # Safety
/// The result is not used once the parts' borrows end.
#[track_caller]
unsafe fn joined<'a>(mut parts: impl Iterator<Item = &'a Region>) -> Result<Region> {
    let Some(first) = parts.next() else {
        return Err(Error::here(ErrorKind::InvalidUse, "there are no parts to join"));
    };
    // SAFETY: the same contract.
    let mut whole = unsafe { first.alias() };
    for part in parts {
        whole.extend(part)?;
    }
    Ok(whole)
}

impl<'a, T: Element> Slice<'a, T> {
    /// # Safety
    /// The region is borrowed for `'a`.
    #[inline]
    pub(super) unsafe fn new(region: Region) -> Self {
        Self { region, borrow: PhantomData }
    }

    /// Neighbouring parts of one buffer, given in order, as a whole. See
    /// [`Buffer::split`](crate::Buffer::split).
    ///
    /// # Errors
    /// [`InvalidUse`](ErrorKind::InvalidUse) if there are none, or they are not neighbours.
    #[track_caller]
    pub fn join<P: AsView<Element = T> + ?Sized + 'a>(
        parts: impl IntoIterator<Item = &'a P>,
    ) -> Result<Self> {
        // SAFETY: each part is borrowed for `'a`.
        Ok(unsafe { Self::new(joined(parts.into_iter().map(|part| &part.view().region))?) })
    }
}

impl<'a, T: Element> SliceMut<'a, T> {
    /// # Safety
    /// The region is borrowed exclusively for `'a`.
    #[inline]
    pub(super) unsafe fn new(region: Region) -> Self {
        Self { region, borrow: PhantomData }
    }

    /// As [`Slice::join`], to write.
    ///
    /// # Errors
    /// As for [`Slice::join`].
    #[track_caller]
    pub fn join<P: AsViewMut<Element = T> + ?Sized + 'a>(
        parts: impl IntoIterator<Item = &'a mut P>,
    ) -> Result<Self> {
        // SAFETY: each part is borrowed exclusively for `'a`.
        Ok(unsafe { Self::new(joined(parts.into_iter().map(|part| &P::view(part).region))?) })
    }
}

impl<T> Clone for Slice<'_, T> {
    fn clone(&self) -> Self {
        // SAFETY: the copy has the same lifetime.
        Self { region: unsafe { self.region.alias() }, borrow: PhantomData }
    }
}

impl<T> Deref for Slice<'_, T> {
    type Target = View<T>;

    #[inline]
    fn deref(&self) -> &View<T> {
        View::of(&self.region)
    }
}

impl<T> Deref for SliceMut<'_, T> {
    type Target = View<T>;

    #[inline]
    fn deref(&self) -> &View<T> {
        View::of(&self.region)
    }
}

impl<T> DerefMut for SliceMut<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut View<T> {
        View::of_mut(&mut self.region)
    }
}

macro_rules! debug_as_view {
    ($($name:ident: $this:ident => $view:expr),*) => {$(
        impl<T: Element> fmt::Debug for $name<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let $this = self;
                View::fmt($view, f)
            }
        }
    )*};
}

debug_as_view!(Slice: this => this, SliceMut: this => this, WriteOnly: this => this.0);
