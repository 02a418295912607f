//! Schedules work and memory across the GPUs of a training job. Drop a buffer at any time, never
//! synchronise, know what fits, and test on a laptop.
//!
//! ```
//! use fencework::{Runtime, kernel};
//!
//! kernel! {
//!     fn scale(k: f32, x: &mut [f32]);
//!     host { x.iter_mut().for_each(|v| *v *= k) }
//!     unsafe cuda(threads = x.len()) "if (tid < x_len) x[tid] *= k;"
//! }
//!
//! fn main() -> fencework::Result<()> {
//!     let rt = Runtime::host(2)?; // or Runtime::cuda(), or Runtime::from_env()
//!     let (d0, d1) = (rt.device(0)?, rt.device(1)?);
//!     let a = d0.upload(vec![1.0f32, 2.0, 3.0])?;
//!     let mut b = d1.zeros::<f32>(3)?;
//!     d1.copy(&a, &mut b)?;
//!     drop(a); // returns at once; the memory is reused only after the copy
//!     scale(&d1, 0.5, &mut b)?;
//!     assert_eq!(b.read()?.wait()?, [0.5, 1.0, 1.5]);
//!     rt.shutdown()
//! }
//! ```
//!
//! Start with [`Runtime`], [`Device`], [`Buffer`] and [`Fence`]. The operations are on [`Queue`],
//! which a device dereferences to, and [`kernel!`] defines your own. [`Stream`] and [`Semaphore`]
//! give finer control, a [`Graph`] replays a whole step, a [`Group`] has the collectives, and a
//! [`batch::Pipeline`] splits a batch among all devices.
//!
//! # Promises
//!
//! 1. **Order.** Results are those of running every accepted operation one at a time, in the order
//!    submitted. One that waits for a later signal takes effect when that comes. Whatever does not
//!    conflict may overlap.
//! 2. **Drop is safe.** Dropping a buffer never blocks, and its memory is reused only after every
//!    use on every device.
//! 3. **Memory is predictable.** How far the host has run ahead of the devices does not change what
//!    fits. If the pages that live buffers touch fit, allocation succeeds.
//! 4. **Every fence resolves**, with success, or with the first cause and its line. A failure
//!    reaches what depends on it and nothing else, and none goes unreported.
//! 5. **Nothing is hidden**: no device-wide synchronisation, and no silent change of backend.

#[cfg(not(all(unix, target_pointer_width = "64")))]
compile_error!("fencework needs a 64-bit Unix");

mod actor;
pub mod batch;
mod buffer;
mod counters;
mod device;
mod element;
mod error;
mod feed;
mod fence;
mod file;
pub mod graph;
mod group;
mod home;
mod interop;
mod invoke;
mod launch;
mod ledger;
mod mailbox;
mod mapping;
mod pacing;
pub mod packing;
mod pool;
mod queue;
mod readback;
mod runtime;
mod semaphore;
pub mod setup;
pub mod sim;
mod stall;
mod sync;
mod threads;
mod timeline;
pub mod trace;
mod transfer;
mod work;

pub use buffer::{Buffer, Refused, Slice, SliceMut, View, WriteOnly};
pub use counters::Counters;
pub use device::{Backend, Device};
pub use element::{Element, Float};
pub use error::{BoxError, Error, ErrorKind, Result};
pub use feed::{Feed, Feeder};
pub use fence::{Fence, FenceFuture};
pub use fencework_devices::MemoryKind;
pub use fencework_devices::collective::Reduction;
pub use fencework_devices::cuda::CudaCall;
pub use fencework_topology as topology;
#[doc(inline)]
pub use fencework_topology::user_file;
pub use file::Checkpoint;
pub use graph::{Graph, Variable};
pub use group::{Group, Job, Message, Reducible};
pub use half::{bf16, f16};
pub use interop::dlpack;
pub use launch::{
    Arguments, AsView, AsViewMut, CudaKernel, CudaMut, CudaRef, Extent, Grid, Scalar, Value,
};
pub use ledger::MemoryStats;
pub use mapping::{Mapped, Mapping, MappingFuture};
pub use queue::{Queue, Stream};
pub use readback::{Readback, ReadbackFuture};
pub use runtime::{Builder, Runtime};
pub use semaphore::Semaphore;
pub use {bytemuck, cudarc};

/// What `kernel!` expands to. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use crate::graph::value_for_clauses;
    pub use crate::launch::{
        Parameter, Passing, Source, launch_cuda, launch_host, no_body, takes_cuda_body, unmet,
    };
}

/// Each of these breaks a promise, and so must not compile.
///
/// A buffer cannot be read and written by two arguments of one operation:
/// ```compile_fail,E0502
/// fn alias(device: &fencework::Device, mut x: fencework::Buffer<u8>) {
///     device.host((&x, &mut x), |_| {});
/// }
/// ```
/// It cannot be used after its drop, even through a slice:
/// ```compile_fail,E0505
/// fn dangle(x: fencework::Buffer<u8>) {
///     let part = x.slice(..).unwrap();
///     drop(x);
///     part.read();
/// }
/// ```
/// A shared one cannot be written:
/// ```compile_fail,E0596
/// fn write(device: &fencework::Device, mut x: std::sync::Arc<fencework::Buffer<u8>>) {
///     device.fill(1, &mut x);
/// }
/// ```
/// A closure cannot keep its slices:
/// ```compile_fail,E0521
/// fn escape(device: &fencework::Device, x: fencework::Buffer<u8>, out: std::sync::mpsc::Sender<&'static [u8]>) {
///     device.host(&x, move |x| out.send(x).unwrap());
/// }
/// ```
/// A mapped buffer cannot be written by an operation:
/// ```compile_fail,E0502
/// fn race(device: &fencework::Device, mut x: fencework::Buffer<u8>) {
///     let mapped = x.map().unwrap().wait().unwrap();
///     device.fill(1, &mut x);
///     drop(mapped);
/// }
/// ```
/// A view cannot be swapped out from under its owner:
/// ```compile_fail,E0277
/// fn swap(a: &mut fencework::View<u8>, b: &mut fencework::View<u8>) {
///     std::mem::swap(a, b);
/// }
/// ```
#[cfg(doctest)]
mod must_not_compile {}
