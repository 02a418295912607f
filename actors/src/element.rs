//! What buffers hold.

use half::{bf16, f16};

/// A type that buffers can hold and kernels can take: the integers, and floats of 16 to 64 bits.
///
/// A `#[repr(C)]` struct of the user's can implement it too. Its size must not be zero, nor its
/// alignment above 256.
///
/// ```
/// use fencework::bytemuck::{Pod, Zeroable};
///
/// #[derive(Clone, Copy)]
/// #[repr(C)]
/// struct Point(f32, f32);
///
/// // SAFETY: it is two floats, with no padding. With bytemuck as a dependency, these can be derived.
/// unsafe impl Zeroable for Point {}
/// unsafe impl Pod for Point {}
///
/// impl fencework::Element for Point {
///     const CUDA_TYPE: &'static str = "Point";
/// }
/// ```
pub trait Element: bytemuck::Pod + Send + Sync {
    /// The type's name in CUDA C. For a struct, a kernel's `uses` list supplies the definition. A
    /// kernel does not compile if the two differ in size, or if this is anything but a name.
    const CUDA_TYPE: &'static str;
}

/// A floating-point element, for the host bodies of generic kernels.
pub trait Float: Element + PartialOrd {
    /// The nearest value to `value`.
    fn from_f32(value: f32) -> Self;
    /// The nearest `f32`.
    fn to_f32(self) -> f32;
}

macro_rules! elements {
    ($($rust:ty => $cuda:literal,)*) => {$(
        impl Element for $rust {
            const CUDA_TYPE: &'static str = $cuda;
        }
        crate::launch::scalar_argument!($rust);
    )*};
}

elements! {
    i8 => "signed char",
    u8 => "unsigned char",
    i16 => "short",
    u16 => "unsigned short",
    i32 => "int",
    u32 => "unsigned int",
    i64 => "long long",
    u64 => "unsigned long long",
    isize => "long",
    usize => "size_t",
    f16 => "f16",
    bf16 => "bf16",
    f32 => "float",
    f64 => "double",
}

macro_rules! floats {
    ($($rust:ty: $from:expr, $to:expr;)*) => {$(
        impl Float for $rust {
            #[inline]
            fn from_f32(value: f32) -> Self {
                $from(value)
            }

            #[inline]
            fn to_f32(self) -> f32 {
                $to(self)
            }
        }
    )*};
}

floats! {
    f16: f16::from_f32, f32::from;
    bf16: bf16::from_f32, f32::from;
    f32: f32::from, f32::from;
    f64: f64::from, |wide| wide as f32;
}
