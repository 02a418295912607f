//! Starting and stopping a set of devices.

mod budgets;
mod builder;
mod core;
mod detect;
mod exit;
mod helper;
mod lifetime;
mod plan;
mod unseen;

use std::fmt;
use std::sync::Arc;

use fencework_topology::Topology;

pub(crate) use self::core::Core;
pub use builder::Builder;
#[cfg(feature = "mpi")]
pub(crate) use exit::install_after_mpi;
pub(crate) use exit::print;
pub(crate) use helper::Helper;
pub(crate) use lifetime::Owner;

use crate::batch::ConstantCopies;
use crate::sim::{Simulation, Simulator};
use crate::{Device, Error, ErrorKind, Fence, Result, Semaphore, invoke};

/// A set of devices, each with an actor on a thread of its own.
///
/// It can be started, used and stopped on plain threads, inside tokio and inside an actix system.
/// Clones share the devices. They run until [`shutdown`](Self::shutdown), or until the last
/// `Runtime`, [`Device`], [`Stream`](crate::Stream) or [`Buffer`](crate::Buffer) is dropped, which
/// does the same and prints any failure that nobody has seen. When that last handle is a buffer,
/// this happens in the background, since dropping a buffer never blocks, and the process waits for
/// it when it exits.
#[derive(Clone)]
pub struct Runtime {
    /// It is dropped first, since a runtime whose last handle is a buffer stops only in the background.
    pub(crate) constants: Arc<ConstantCopies>,
    devices: Arc<[Device]>,
    owner: Arc<Owner>,
}

impl Runtime {
    /// Starts `devices` host devices, which run kernels' host bodies on the CPU.
    ///
    /// # Errors
    /// As for [`Builder::build`].
    #[track_caller]
    pub fn host(devices: usize) -> Result<Self> {
        Self::builder().host(devices).build()
    }

    /// Starts one device on each GPU that the process can see.
    ///
    /// # Errors
    /// [`Unavailable`](ErrorKind::Unavailable) if there is none, or the driver is missing or broken.
    #[track_caller]
    pub fn cuda() -> Result<Self> {
        Self::builder().all_gpus().build()
    }

    /// Starts on every GPU or, where there is none, on one host device, and says which on standard
    /// error. [`Builder::detect`] has the rules.
    ///
    /// # Errors
    /// As for [`Builder::build`].
    #[track_caller]
    pub fn from_env() -> Result<Self> {
        Self::builder().detect(None).build()
    }

    /// Starts a [simulation](crate::sim) of `topology`, under the hostile schedule that `seed` picks.
    ///
    /// # Errors
    /// As for [`Builder::build`].
    #[track_caller]
    pub fn simulated(topology: &Topology, seed: u64) -> Result<Self> {
        Self::builder().simulated(Simulation::new(topology, seed)).build()
    }

    /// Chooses devices and limits.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// The device with this index.
    ///
    /// # Errors
    /// [`OutOfBounds`](ErrorKind::OutOfBounds) if there is none.
    #[track_caller]
    pub fn device(&self, index: usize) -> Result<Device> {
        let Some(device) = self.devices.get(index) else {
            let why = format!("there is no device {index} in a runtime of {}", self.devices.len());
            return Err(Error::here(ErrorKind::OutOfBounds, why));
        };
        Ok(device.clone())
    }

    /// All devices, by index. There is at least one.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// The hardware behind the devices, and the routes between them.
    pub fn topology(&self) -> &Topology {
        &self.owner.core.topology
    }

    /// The clock and the faults of a simulated runtime.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) for any other.
    #[track_caller]
    pub fn simulator(&self) -> Result<Simulator> {
        match self.owner.engine.clone() {
            Some(engine) => Ok(Simulator { runtime: self.clone(), engine }),
            None => Err(Error::here(ErrorKind::Unsupported, "the runtime is not simulated")),
        }
    }

    /// A semaphore that starts at `value`.
    #[track_caller]
    pub fn semaphore(&self, value: u64) -> Semaphore {
        self.owner.core.semaphore(value)
    }

    /// Runs `function` now, on this thread, and returns its results with one fence for every
    /// operation that it submitted, on any device. Nothing is waited for.
    ///
    /// The results are ordinary values. A buffer among them may be fresh, an input, a part of one
    /// or a shared `Arc<Buffer>`: whichever it is, it is freed once, after its last use anywhere.
    ///
    /// Invocations nest. Work that `function` hands to other threads is not part of it.
    ///
    /// ```
    /// # fn main() -> fencework::Result<()> {
    /// let rt = fencework::Runtime::host(2)?;
    /// let (d0, d1) = (rt.device(0)?, rt.device(1)?);
    /// let x = d0.upload(vec![1u32, 2, 3])?;
    /// let (moved, done) = rt.invoke("move", move || d1.fetch(&x))?;
    /// done.wait()?;
    /// assert_eq!(moved.read()?.wait()?, [1, 2, 3]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The function's own. What it had submitted by then still runs.
    #[track_caller]
    pub fn invoke<R>(
        &self,
        name: &'static str,
        function: impl FnOnce() -> Result<R>,
    ) -> Result<(R, Fence)> {
        self.invoke_after(name, Fence::default(), function)
    }

    /// As [`invoke`](Self::invoke), but each of the function's operations also waits for `fence`,
    /// and is skipped if that fails.
    ///
    /// # Errors
    /// The function's own, or [`WrongDevice`](ErrorKind::WrongDevice) for another runtime's fence.
    #[track_caller]
    pub fn invoke_after<R>(
        &self,
        name: &'static str,
        fence: impl Into<Fence>,
        function: impl FnOnce() -> Result<R>,
    ) -> Result<(R, Fence)> {
        invoke::Invocation::begin(&self.owner.core.home, name, fence.into())?.end(function())
    }

    /// Refuses new work, blocks until all that was submitted has completed and all kept values
    /// have been dropped, releases the devices' memory and ends the threads.
    ///
    /// Work that still waits for a semaphore once nothing else can move fails with
    /// [`ShutDown`](ErrorKind::ShutDown). Handles that outlive this return errors, and may be dropped.
    ///
    /// # Errors
    /// A failure that no wait, poll or await has returned. Its text lists any further ones.
    #[track_caller]
    pub fn shutdown(self) -> Result<()> {
        self.owner.shut_down()
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Runtime").field(&self.devices).finish()
    }
}
