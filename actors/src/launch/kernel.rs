//! The `kernel!` macro, and the functions that it expands to.

use super::closure::HostArguments;
use super::{Arguments, Grid, Source};
use crate::{Error, ErrorKind, Fence, Queue, Result};

/// Defines kernels: functions with one signature, and a body for each backend.
///
/// ```
/// use fencework::{Float, Runtime, f16, kernel};
///
/// kernel! {
///     /// Multiplies each element by `k`.
///     pub fn scale(k: f32, x: &mut [f32]);
///     host { x.iter_mut().for_each(|v| *v *= k) }
///     unsafe cuda(threads = x.len()) "if (tid < x_len) x[tid] *= k;"
///
///     fn widen<T: Float>(x: &[T], y: &out [f32]);
///     require(x.len() == y.len());
///     host { y.iter_mut().zip(x).for_each(|(y, x)| *y = x.to_f32()) }
///     unsafe cuda(threads = x.len(), block = 128) "if (tid < x_len) y[tid] = x[tid];"
/// }
///
/// # fn main() -> fencework::Result<()> {
/// let device = Runtime::host(1)?.device(0)?;
/// let (x, mut y) = (device.full(f16::ONE, 3)?, device.alloc(3)?);
/// widen(&device, &x, &mut y)?;
/// scale(&device, 0.5, &mut y)?;
/// assert_eq!(y.read()?.wait()?, [0.5; 3]);
/// # Ok(()) }
/// ```
///
/// The function takes a device, a stream or another [`Queue`](crate::Queue), then its
/// parameters, and returns a `Result<`[`Fence`]`>`.
///
/// | Parameter | The caller passes | The host body has | The CUDA body has |
/// |---|---|---|---|
/// | `k: f32`, or any [`Element`](crate::Element) or `bool` | the value, or a [`Variable`](crate::Variable) | `k` | `float k` |
/// | `x: &[T]`, read | `&View<T>` | `&[T]` | `const T *x`, `size_t x_len` |
/// | `x: &mut [T]`, read and written | `&mut View<T>` | `&mut [T]` | `T *x`, `size_t x_len` |
/// | `x: &out [T]`, written in full | `&mut View<T>` | `&mut [T]` | `T *x`, `size_t x_len` |
///
/// Each generic type is an `Element`, may have one further bound, and has the same name in CUDA C.
///
/// The clauses come in this order, and each is optional:
///
/// - `require(condition, ...);` is checked by the call, on every backend, with each buffer as a
///   view. If one is false, the call returns [`Requirement`](ErrorKind::Requirement).
/// - `host { ... }` runs on a host device's actor. A panic fails the operation.
/// - `unsafe cuda(grid) uses [A, B] "..."` is CUDA C for one thread. The grid is `threads = extent`
///   or `blocks = extent`, then optionally `block = extent` and `shared_bytes = n`; see [`Grid`].
///   `tid` numbers all threads. **Threads are rounded up to whole blocks**, so the body must check
///   its index. `uses` lists `&'static str` constants of shared definitions, such as an
///   `include_str!`, and may be left out.
///
/// CUDA's headers are not at hand. `f16` and `bf16` are types of our own, for storage: they convert
/// to and from `float`, have their `bits`, and have no atomics.
///
/// The first call on a CUDA device compiles the kernel with NVRTC and loads it, and returns any
/// error in doing so.
///
/// # Safety
/// Writing `unsafe cuda` promises that, for any arguments that `require` admits, the body stays
/// within each buffer's length and writes nothing declared `&[T]`.
#[macro_export]
macro_rules! kernel {
    ($(
        $(#[$attribute:meta])*
        $(pub $(($($scope:tt)+))?)? fn $name:ident $(<$($generic:ident $(: $bound:path)?),+>)? ($($parameters:tt)*);
        $(require $conditions:tt;)?
        $(host $host:block)?
        $(unsafe cuda $grid:tt $(uses $uses:tt)? $body:literal)?
    )+) => {$(
        $crate::__kernel! {
            @parse [
                [$(#[$attribute])*] [$(pub $(($($scope)+))?)?] $name [$($($generic $(: $bound)?),+)?]
                [$($conditions)?] [$($host)?] [$(unsafe $grid [$($uses)?] $body)?]
            ] [] $($parameters)*
        }
    )+};
    ($($other:tt)*) => {
        compile_error!(
            "each kernel is `fn name(parameters);`, and then, in this order and each optional: \
             `require(conditions);`, `host { body }` and `unsafe cuda(threads = n) \"body\"`"
        );
    };
}

/// Rewrites each parameter as `(name, type for the caller, argument, CUDA parameter, holder)`, and then
/// writes the function. A CUDA body keeps its `unsafe`, so that a direct call must write that too.
#[doc(hidden)]
#[macro_export]
macro_rules! __kernel {
    (@parse $kernel:tt [$($done:tt)*] $name:ident: &mut [$element:ty] $(, $($rest:tt)*)?) => {
        $crate::__kernel!(@parse $kernel [$($done)* ($name, &mut $crate::View<$element>, $name, Mut, $element, $name)] $($($rest)*)?);
    };
    (@parse $kernel:tt [$($done:tt)*] $name:ident: &out [$element:ty] $(, $($rest:tt)*)?) => {
        $crate::__kernel!(@parse $kernel [$($done)* ($name, &mut $crate::View<$element>, $name.write_only(), Mut, $element, $name)] $($($rest)*)?);
    };
    (@parse $kernel:tt [$($done:tt)*] $name:ident: &[$element:ty] $(, $($rest:tt)*)?) => {
        $crate::__kernel!(@parse $kernel [$($done)* ($name, &$crate::View<$element>, $name, Const, $element, $name)] $($($rest)*)?);
    };
    (@parse $kernel:tt [$($done:tt)*] $name:ident: $scalar:ty $(, $($rest:tt)*)?) => {
        $crate::__kernel!(@parse $kernel [$($done)* ($name, impl Into<$crate::Variable<$scalar>>, variable, Scalar, $scalar, variable)] $($($rest)*)?);
    };
    (@parse [
        [$($attribute:tt)*] [$($visibility:tt)*] $function:ident [$($generic:ident $(: $bound:path)?),*]
        [$(($($condition:expr),+ $(,)?))?] $host:tt $cuda:tt
    ] [$(($name:ident, $outer:ty, $argument:expr, $kind:ident, $inner:ty, $held:ident))*]) => {
        $($attribute)*
        #[inline]
        #[track_caller]
        #[allow(unused_variables, clippy::too_many_arguments)]
        $($visibility)* fn $function<$($generic),*>(queue: &impl AsRef<$crate::Queue>, $($name: $outer),*) -> $crate::Result<$crate::Fence>
        where
            $($generic: $crate::Element $(+ $bound)?),*
        {
            let queue: &$crate::Queue = queue.as_ref();
            let clauses = concat!($($(stringify!($condition), " ",)+)? $crate::__kernel!(@grid $cuda));
            $($crate::__kernel!(@value $kind $held $name $inner, [stringify!($function), stringify!($name), clauses]);)*
            let unmet: Option<&str> = $($(if let false = $condition { Some(stringify!($condition)) } else)+)? { None };
            if let Some(condition) = unmet {
                let lengths = [$((stringify!($name), $crate::__kernel!(@len $kind $name))),*];
                return Err($crate::__private::unmet(stringify!($function), condition, &lengths));
            }
            $crate::__kernel!(@cuda queue $function $cuda [$($generic)*] [$(($name, $argument, $kind, $inner))*]);
            $crate::__kernel!(@host queue $function $host [$($name)*] [$($argument),*])
        }
    };
    (@cuda $queue:ident $function:ident [] $($unused:tt)*) => {};
    (
        @cuda $queue:ident $function:ident
        [unsafe ($size:ident = $extent:expr $(, $option:ident = $value:expr)* $(,)?) [$([$($uses:expr),* $(,)?])?] $body:literal]
        [$($generic:ident)*] [$(($name:ident, $argument:expr, $kind:ident, $inner:ty))*]
    ) => {
        let grid = $crate::Grid::$size($extent)$(.$option($value))*;
        if $crate::__private::takes_cuda_body($queue, stringify!($function), grid)? {
            fn __source<$($generic: $crate::Element),*>() -> $crate::__private::Source { $crate::__private::Source {
                name: stringify!($function),
                generics: vec![$((stringify!($generic), <$generic as $crate::Element>::CUDA_TYPE)),*],
                parameters: vec![$(
                    $crate::__private::Parameter::of::<$inner>(stringify!($name), $crate::__private::Passing::$kind)
                ),*],
                uses: vec![$($(const { $uses }),*)?],
                body: $body,
            }}
            let source = __source::<$($generic),*>;
            let arguments = $crate::__kernel!(@list $($argument),*);
            // SAFETY: the source is written from the same parameters, and its author wrote `unsafe`.
            return unsafe { $crate::__private::launch_cuda($queue, stringify!($function), source, grid, arguments) };
        }
    };
    (@host $queue:ident $function:ident [] $($unused:tt)*) => {
        Err($crate::__private::no_body($queue, stringify!($function)))
    };
    (@host $queue:ident $function:ident [$body:block] [$($name:ident)*] [$($argument:expr),*]) => {
        $crate::__private::launch_host(
            $queue,
            stringify!($function),
            $crate::__kernel!(@list $($argument),*),
            |$crate::__kernel!(@pattern $($name)*)| $body,
        )
    };
    (@grid []) => { "" };
    (@grid [unsafe $grid:tt $($rest:tt)*]) => { stringify!($grid) };
    // The clauses see a plain value, and the operation gets what was passed.
    (@value Scalar $held:ident $name:ident $inner:ty, $names:expr) => {
        let $held: $crate::Variable<$inner> = $name.into();
        let $name = $crate::__private::value_for_clauses(&$held, $names)?;
    };
    (@value $($buffer:tt)*) => {};
    (@len Scalar $name:ident) => { None };
    (@len $kind:ident $name:ident) => { Some($name.len()) };
    // Nested pairs, since a kernel may have more parameters than a tuple can.
    (@list) => { () };
    (@list $first:expr $(, $rest:expr)*) => { ($first, $crate::__kernel!(@list $($rest),*)) };
    (@pattern) => { () };
    (@pattern $first:ident $($rest:ident)*) => { ($first, $crate::__kernel!(@pattern $($rest)*)) };
}

/// Whether the queue runs CUDA bodies. The grid is checked on any backend, so that a laptop finds
/// what a GPU would refuse.
#[inline(always)]
#[track_caller]
pub fn takes_cuda_body(queue: &Queue, name: &str, grid: Grid) -> Result<bool> {
    grid.dimensions(name).map(|_| queue.handle.architecture.is_some())
}

/// Submits a host body.
#[inline]
#[track_caller]
pub fn launch_host<A, F>(
    queue: &Queue,
    name: &'static str,
    arguments: A,
    mut body: F,
) -> Result<Fence>
where
    A: Arguments,
    F: for<'x> FnMut(HostArguments<'x, A>) + Send + 'static,
{
    queue.run_on_host(name, arguments, move |arguments| {
        body(arguments);
        Ok(())
    })
}

/// Submits a CUDA body.
///
/// # Safety
/// The source's parameters are those of `arguments`, and its body uses them as declared.
#[inline]
#[track_caller]
pub unsafe fn launch_cuda(
    queue: &Queue,
    name: &'static str,
    source: fn() -> Source,
    grid: Grid,
    arguments: impl Arguments,
) -> Result<Fence> {
    let Some(architecture) = queue.handle.architecture else { return Err(no_body(queue, name)) };
    let function = queue.function_of(source, architecture)?;
    queue.launch_function::<true>(name, function, (), grid, arguments)
}

/// The error for code that the queue's backend cannot run.
#[cold]
#[track_caller]
pub fn no_body(queue: &Queue, name: &str) -> Error {
    let (backend, index) = (queue.backend(), queue.handle.state.index);
    Error::here(
        ErrorKind::Unsupported,
        format_args!("`{name}` has no body for the {backend} backend, which device {index} uses"),
    )
}

/// The error for a false `require`.
#[cold]
#[track_caller]
pub fn unmet(name: &str, condition: &str, lengths: &[(&str, Option<usize>)]) -> Error {
    let lengths =
        lengths.iter().filter_map(|(buffer, len)| Some(format!("; {buffer}.len() is {}", (*len)?)));
    Error::here(
        ErrorKind::Requirement,
        format_args!("`{name}` requires {condition}{}", lengths.collect::<String>()),
    )
}
