//! What can be passed to a closure or a kernel.

use std::marker::PhantomData;
use std::sync::Arc;

use super::shape::{Reads, Scalar, Shape, Writes};
use crate::graph::{Passed, recording};
use crate::ledger::Uses;
use crate::mailbox::Mode;
use crate::{Buffer, Element, Slice, SliceMut, Variable, View, WriteOnly};

mod sealed {
    pub trait Sealed {}
}

/// A handle that can be read as a [`View`]: a buffer, a shared buffer, a slice or a view.
pub trait AsView: sealed::Sealed {
    /// What it holds.
    type Element: Element;

    /// Its elements.
    fn view(&self) -> &View<Self::Element>;
}

/// A handle that can be written as a [`View`].
pub trait AsViewMut: AsView {}

macro_rules! handles {
    ($($handle:ty),*) => {$(
        impl<T> sealed::Sealed for $handle {}

        impl<T: Element> AsView for $handle {
            type Element = T;

            #[inline]
            fn view(&self) -> &View<T> {
                self
            }
        }
    )*};
}

handles!(View<T>, Buffer<T>, Arc<Buffer<T>>, Slice<'_, T>, SliceMut<'_, T>);

impl<T: Element> AsViewMut for View<T> {}
impl<T: Element> AsViewMut for Buffer<T> {}
impl<T: Element> AsViewMut for SliceMut<'_, T> {}

/// The arguments of a closure or a kernel. How each is borrowed says what is done to it.
///
/// | Argument | Access | `host` closure gets | `cuda` closure gets |
/// |---|---|---|---|
/// | `&buffer`, `&view`, [`Slice`] | read | `&[T]` | [`CudaRef`](crate::CudaRef) |
/// | `&mut buffer`, `&mut view`, [`SliceMut`] | read and write | `&mut [T]` | [`CudaMut`](crate::CudaMut) |
/// | [`buffer.write_only()`](View::write_only) | write all | `&mut [T]` | [`CudaMut`](crate::CudaMut) |
/// | a number, a `bool`, [`Value`], [`Variable`] | none | the value | the value |
/// | a tuple of up to 12, an array, a `Vec` | each one's | the same of each | the same of each |
/// | `&[Buffer<T>]`, `&mut [Buffer<T>]` | each one's | a `Vec` of each | a `Vec` of each |
pub trait Arguments {
    /// What is left of the arguments once the borrows have ended.
    #[doc(hidden)]
    type Shape: Shape;

    /// Lists the buffers, in the order in which the shape takes them.
    #[doc(hidden)]
    fn declare<'a>(&'a self, uses: &mut Uses<'a>) -> Self::Shape;
}

/// Passes an [`Element`] by value, where it is a struct or a generic type. Numbers need no wrapper.
#[derive(Clone, Copy, Debug)]
pub struct Value<T>(pub T);

impl<T: Scalar> Arguments for Value<T> {
    type Shape = Passed<T>;

    #[inline]
    fn declare(&self, _: &mut Uses<'_>) -> Self::Shape {
        Variable::from(self.0).passed()
    }
}

impl<T: Scalar> Arguments for Variable<T> {
    type Shape = Passed<T>;

    #[inline(always)]
    fn declare(&self, _: &mut Uses<'_>) -> Self::Shape {
        if let Some(source) = self.source() {
            recording::note_variable(source);
        }
        self.passed()
    }
}

/// Lets a value be passed to closures and graphs, and returned by graphs.
macro_rules! scalar_argument {
    ($scalar:ty) => {
        impl crate::launch::Arguments for $scalar {
            type Shape = crate::graph::Passed<Self>;

            #[inline(always)]
            fn declare(&self, _: &mut crate::ledger::Uses<'_>) -> Self::Shape {
                crate::Variable::from(*self).passed()
            }
        }

        crate::graph::inputs! {
            [] $scalar => crate::Variable<$scalar>: |this, binder| binder.add_value::<$scalar>((*this).into()), |lender| lender.variable(*this);
        }

        impl crate::graph::Results for $scalar {
            type Plan = Self;

            fn plan(&self, _: &mut crate::graph::Planner<'_>) -> crate::Result<Self> {
                Ok(*self)
            }

            fn make(plan: &Self, _: &mut crate::graph::Maker<'_>) -> Self {
                *plan
            }
        }
    };
}

pub(crate) use scalar_argument;

scalar_argument!(bool);

macro_rules! buffer_arguments {
    ($([$($generics:tt)*] $argument:ty: $mode:ident, $shape:ident<$element:ty>, $this:ident => $view:expr;)*) => {$(
        impl<$($generics)*> Arguments for $argument {
            type Shape = $shape<$element>;

            #[inline(always)]
            fn declare<'a>(&'a self, uses: &mut Uses<'a>) -> Self::Shape {
                let $this = self;
                uses.push($view.used(Mode::$mode));
                $shape(PhantomData)
            }
        }
    )*};
}

buffer_arguments! {
    [H: AsView + ?Sized] &H: Read, Reads<H::Element>, this => H::view(this);
    [H: AsViewMut + ?Sized] &mut H: Update, Writes<H::Element>, this => H::view(this);
    [T: Element] Slice<'_, T>: Read, Reads<T>, this => this;
    [T: Element] SliceMut<'_, T>: Update, Writes<T>, this => this;
    [T: Element] WriteOnly<'_, T>: Overwrite, Writes<T>, this => this.0;
}

macro_rules! list_arguments {
    ($($list:ty: $bound:ident, $mode:ident, $shape:ident;)*) => {$(
        impl<H: $bound> Arguments for $list {
            type Shape = Vec<$shape<H::Element>>;

            fn declare<'a>(&'a self, uses: &mut Uses<'a>) -> Self::Shape {
                uses.extend(self.iter().map(|handle| handle.view().used(Mode::$mode)));
                self.iter().map(|_| $shape(PhantomData)).collect()
            }
        }
    )*};
}

list_arguments! {
    &[H]: AsView, Read, Reads;
    &Vec<H>: AsView, Read, Reads;
    &mut [H]: AsViewMut, Update, Writes;
    &mut Vec<H>: AsViewMut, Update, Writes;
}

impl<A: Arguments> Arguments for Vec<A> {
    type Shape = Vec<A::Shape>;

    fn declare<'a>(&'a self, uses: &mut Uses<'a>) -> Self::Shape {
        self.iter().map(|argument| argument.declare(uses)).collect()
    }
}

impl<A: Arguments, const N: usize> Arguments for [A; N] {
    type Shape = [A::Shape; N];

    #[inline]
    fn declare<'a>(&'a self, uses: &mut Uses<'a>) -> Self::Shape {
        self.each_ref().map(|argument| argument.declare(uses))
    }
}

macro_rules! tuple_arguments {
    ($($name:ident)*) => {
        #[allow(non_snake_case, unused_variables, clippy::unused_unit, reason = "one rule for all lengths")]
        impl<$($name: Arguments),*> Arguments for ($($name,)*) {
            type Shape = ($($name::Shape,)*);

            #[inline(always)]
            fn declare<'a>(&'a self, uses: &mut Uses<'a>) -> Self::Shape {
                let ($($name,)*) = self;
                ($($name.declare(uses),)*)
            }
        }
    };
}

super::shape::for_each_tuple!(tuple_arguments);
