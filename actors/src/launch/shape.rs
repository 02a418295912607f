//! Arguments on the actor's side: how addresses become slices, cudarc pointers or parameters.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::slice;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::{CudaMut, CudaRef};
use crate::Element;
use crate::graph::Passed;
use crate::work::Addresses;

mod sealed {
    pub trait Sealed {}

    impl<T: crate::Element> Sealed for T {}
    impl Sealed for bool {}
}

/// A value that a kernel can take: any [`Element`], or a `bool`.
pub trait Scalar:
    sealed::Sealed + bytemuck::NoUninit + bytemuck::CheckedBitPattern + Send + Sync
{
    /// The type's name in CUDA C.
    const CUDA_TYPE: &'static str;
}

impl<T: Element> Scalar for T {
    const CUDA_TYPE: &'static str = <T as Element>::CUDA_TYPE;
}

impl Scalar for bool {
    const CUDA_TYPE: &'static str = "bool";
}

/// Each method takes the addresses of the buffers that were declared with the shape, in order.
pub trait Shape: Send + 'static {
    type Host<'x>;
    type Cuda<'x>;

    /// # Safety
    /// The addresses are host memory that, for `'x`, may be used as declared.
    unsafe fn host<'x>(&self, addresses: &mut Addresses<'_>) -> Self::Host<'x>;

    fn cuda<'x>(
        &self,
        addresses: &mut Addresses<'_>,
        stream: &'x Arc<CudaStream>,
    ) -> Self::Cuda<'x>;

    fn parameters(&self, addresses: &mut Addresses<'_>, parameters: &mut Parameters);
}

/// The list that the driver takes: a pointer to each of a kernel's parameters. It lives from one
/// launch to the next, and a scalar is pointed to where it lies in its message.
#[derive(Default)]
pub struct Parameters {
    pointers: Vec<*mut c_void>,
    /// Each buffer's address and length.
    words: Vec<u64>,
    /// Whether each buffer's length follows its pointer, as `kernel!` has it.
    has_lengths: bool,
}

impl Parameters {
    /// The list is valid while `self` and `shape` are untouched.
    #[inline]
    pub(super) fn list(
        &mut self,
        shape: &impl Shape,
        addresses: &mut Addresses<'_>,
        has_lengths: bool,
    ) -> &mut [*mut c_void] {
        self.pointers.clear();
        self.words.clear();
        // All at once, since the words must not move once they are pointed to.
        self.words.reserve(2 * addresses.len());
        self.has_lengths = has_lengths;
        shape.parameters(addresses, self);
        &mut self.pointers
    }

    #[inline]
    fn push_word(&mut self, word: u64) {
        self.pointers.push(self.words.as_mut_ptr().wrapping_add(self.words.len()).cast());
        self.words.push(word);
    }

    #[inline]
    fn push_buffer<T>(&mut self, addresses: &mut Addresses<'_>) {
        let (address, len) = next::<T>(addresses);
        self.push_word(address);
        if self.has_lengths {
            self.push_word(len as u64);
        }
    }
}

#[inline]
fn next<T>(addresses: &mut Addresses<'_>) -> (u64, usize) {
    let (address, bytes) = addresses.next_range();
    (address, bytes as usize / size_of::<T>())
}

pub struct Reads<T>(pub(super) PhantomData<T>);
pub struct Writes<T>(pub(super) PhantomData<T>);

macro_rules! buffer_shapes {
    ($($shape:ident: $host:ty, $from_raw_parts:ident, $cuda:ident;)*) => {$(
        impl<T: Element> Shape for $shape<T> {
            type Host<'x> = $host;
            type Cuda<'x> = $cuda<'x, T>;

            #[inline(always)]
            unsafe fn host<'x>(&self, addresses: &mut Addresses<'_>) -> Self::Host<'x> {
                let (address, len) = next::<T>(addresses);
                // SAFETY: a view is aligned, a pool's pages are initialised, and any bytes are a `T`.
                unsafe { slice::$from_raw_parts(address as *mut T, len) }
            }

            fn cuda<'x>(&self, addresses: &mut Addresses<'_>, stream: &'x Arc<CudaStream>) -> Self::Cuda<'x> {
                let (address, len) = next::<T>(addresses);
                $cuda::new(address, len, stream)
            }

            #[inline]
            fn parameters(&self, addresses: &mut Addresses<'_>, parameters: &mut Parameters) {
                parameters.push_buffer::<T>(addresses);
            }
        }
    )*};
}

buffer_shapes! {
    Reads: &'x [T], from_raw_parts, CudaRef;
    Writes: &'x mut [T], from_raw_parts_mut, CudaMut;
}

impl<T: Scalar> Shape for Passed<T> {
    type Host<'x> = T;
    type Cuda<'x> = T;

    #[inline(always)]
    unsafe fn host<'x>(&self, addresses: &mut Addresses<'_>) -> Self::Host<'x> {
        self.read(addresses.values)
    }

    fn cuda(&self, addresses: &mut Addresses<'_>, _: &Arc<CudaStream>) -> T {
        self.read(addresses.values)
    }

    #[inline]
    fn parameters(&self, addresses: &mut Addresses<'_>, parameters: &mut Parameters) {
        parameters.pointers.push(self.bytes(addresses.values).as_ptr().cast_mut().cast());
    }
}

macro_rules! list_shapes {
    ($([$($generics:tt)*] $list:ty => $host:ty, $cuda:ty, |$this:ident, $each:ident| $map:expr;)*) => {$(
        impl<S: Shape, $($generics)*> Shape for $list {
            type Host<'x> = $host;
            type Cuda<'x> = $cuda;

            #[inline(always)]
            unsafe fn host<'x>(&self, addresses: &mut Addresses<'_>) -> Self::Host<'x> {
                // SAFETY: the same contract.
                let ($this, $each) = (self, |shape: &S| unsafe { shape.host(addresses) });
                $map
            }

            fn cuda<'x>(&self, addresses: &mut Addresses<'_>, stream: &'x Arc<CudaStream>) -> Self::Cuda<'x> {
                let ($this, $each) = (self, |shape: &S| shape.cuda(addresses, stream));
                $map
            }

            fn parameters(&self, addresses: &mut Addresses<'_>, parameters: &mut Parameters) {
                self.iter().for_each(|shape| shape.parameters(addresses, parameters));
            }
        }
    )*};
}

list_shapes! {
    [] Vec<S> => Vec<S::Host<'x>>, Vec<S::Cuda<'x>>, |list, each| list.iter().map(each).collect();
    [const N: usize] [S; N] => [S::Host<'x>; N], [S::Cuda<'x>; N], |list, each| list.each_ref().map(each);
}

macro_rules! for_each_tuple {
    ($rule:ident) => { $crate::launch::for_each_tuple!($rule: A B C D E F G H I J K L); };
    ($rule:ident:) => { $rule!(); };
    ($rule:ident: $first:ident $($rest:ident)*) => {
        $rule!($first $($rest)*);
        $crate::launch::for_each_tuple!($rule: $($rest)*);
    };
}

pub(crate) use for_each_tuple;

macro_rules! tuple_shape {
    ($($name:ident)*) => {
        #[allow(non_snake_case, unused_variables, clippy::unused_unit, reason = "one rule for all lengths")]
        impl<$($name: Shape),*> Shape for ($($name,)*) {
            type Host<'x> = ($($name::Host<'x>,)*);
            type Cuda<'x> = ($($name::Cuda<'x>,)*);

            #[inline(always)]
            unsafe fn host<'x>(&self, addresses: &mut Addresses<'_>) -> Self::Host<'x> {
                let ($($name,)*) = self;
                // SAFETY: the same contract.
                ($(unsafe { $name.host(addresses) },)*)
            }

            fn cuda<'x>(&self, addresses: &mut Addresses<'_>, stream: &'x Arc<CudaStream>) -> Self::Cuda<'x> {
                let ($($name,)*) = self;
                ($($name.cuda(addresses, stream),)*)
            }

            #[inline]
            fn parameters(&self, addresses: &mut Addresses<'_>, parameters: &mut Parameters) {
                let ($($name,)*) = self;
                $($name.parameters(addresses, parameters);)*
            }
        }
    };
}

for_each_tuple!(tuple_shape);
