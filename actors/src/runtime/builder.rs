//! A runtime's settings.

use std::panic::Location;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::plan::{Choice, Plan};
use super::{Owner, Runtime};
use crate::pool::CAPACITY_MAX;
use crate::setup::Settings;
use crate::sim::Simulation;
use crate::{Device, Error, ErrorKind, Job, MemoryKind, Result};

/// Chooses a [`Runtime`]'s devices and limits. Devices are numbered in the order in which they are
/// added, and GPUs and host devices may be mixed. With none added, there is one host device.
///
/// ```
/// # fn main() -> fencework::Result<()> {
/// let rt = fencework::Runtime::builder().host(4).capacity(64 << 20).build()?;
/// assert_eq!(rt.device(3)?.memory().capacity, 64 << 20);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(super) choices: Vec<Choice>,
    pub(super) simulation: Option<Simulation>,
    /// By kind.
    pub(super) capacities: [Option<u64>; MemoryKind::COUNT],
    pub(super) release_threshold: u64,
    pub(super) peer_access: bool,
    pub(super) queue_depth: u64,
    pub(super) staged_bytes_max: u64,
    pub(super) unsaved_bytes_max: Option<u64>,
    pub(super) stall_timeout: Duration,
    pub(super) group_timeout: Duration,
    pub(super) job: Option<Job>,
    pub(super) trace: Option<PathBuf>,
    pub(super) timing: Option<bool>,
    pub(super) stall_report_after: Option<Duration>,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            choices: Vec::new(),
            simulation: None,
            capacities: [None; MemoryKind::COUNT],
            release_threshold: u64::MAX,
            peer_access: true,
            queue_depth: 4096,
            staged_bytes_max: 256 << 20,
            unsaved_bytes_max: None,
            stall_timeout: Duration::from_secs(60),
            group_timeout: Duration::from_secs(600),
            job: None,
            trace: None,
            timing: None,
            stall_report_after: None,
        }
    }
}

impl Builder {
    fn with(mut self, choice: Choice) -> Self {
        self.choices.push(choice);
        self
    }

    /// Adds `count` host devices.
    pub fn host(self, count: usize) -> Self {
        self.with(Choice::Host(count))
    }

    /// Adds a device on each of these GPUs, by CUDA ordinal. An ordinal may be repeated, for
    /// several devices on one GPU.
    pub fn gpus(self, ordinals: impl IntoIterator<Item = usize>) -> Self {
        self.with(Choice::Gpus(ordinals.into_iter().collect()))
    }

    /// Adds a device on each GPU that the process can see.
    pub fn all_gpus(self) -> Self {
        self.with(Choice::AllGpus)
    }

    /// Adds CUDA devices where there is a GPU and host devices where there is none, and says which
    /// on standard error. With `None` that is every GPU, or one host device. A `count` above the
    /// number of GPUs shares them in turn.
    ///
    /// It never falls back to the host where a GPU was meant: a broken driver is an error, and so
    /// is finding no GPU under `torchrun`, `mpirun` or `srun`, or with GPUs named in
    /// `CUDA_VISIBLE_DEVICES`. `FENCEWORK_BACKEND=host` or `cuda` overrides the choice.
    ///
    /// In a [job](Job) of several processes it adds one device: the GPU of the process's local rank.
    pub fn detect(self, count: impl Into<Option<usize>>) -> Self {
        self.with(Choice::Detect(count.into()))
    }

    /// Simulates the devices. No others can be added.
    pub fn simulated(mut self, simulation: Simulation) -> Self {
        self.simulation = Some(simulation);
        self
    }

    /// The most memory that each device may have live. It takes only what it needs, in whole pages:
    /// a capacity that ends within a page may take all of that page.
    ///
    /// By default, the devices of one GPU evenly share what is free on it, less a margin for
    /// libraries: a sixteenth up to 512 MiB or, among several GPUs, an eighth up to 6 GiB for NCCL. Host
    /// devices evenly share half of the process's memory. That is the machine's, or its cgroup's limit,
    /// divided among the job's processes there, and at most half of what `ulimit -v` or `-d` allows.
    pub fn capacity(self, bytes: u64) -> Self {
        self.capacity_in(MemoryKind::Device, bytes)
    }

    /// As [`capacity`](Self::capacity), for each device's pool of any kind.
    ///
    /// By default, the devices evenly share half of the process's memory as pinned memory, or three
    /// sixteenths beside host devices. A simulated one has four times its own.
    ///
    /// The two managed kinds by default have smaller shares, and together stay within what a GPU has
    /// free. A capacity given here lifts that check, and far more than is free can hang the GPU.
    pub fn capacity_in(mut self, kind: MemoryKind, bytes: u64) -> Self {
        self.capacities[kind as usize] = Some(bytes);
        self
    }

    /// Whenever a device has nothing to do, each of its pools gives back idle pages until it holds
    /// no more than this. By default they keep all, so that a steady step makes no driver memory call.
    pub fn release_threshold(mut self, bytes: u64) -> Self {
        self.release_threshold = bytes;
        self
    }

    /// How many bytes of a device's [checkpoints](crate::Queue::checkpoint) may wait for the disk
    /// before committing a further one blocks. A single one may be larger. By default the devices
    /// evenly share an eighth of the [process's memory](Self::capacity).
    pub fn unsaved_bytes_max(mut self, bytes: u64) -> Self {
        self.unsaved_bytes_max = Some(bytes);
        self
    }

    /// With `false`, every copy between CUDA devices goes through pinned host memory, as it does
    /// between GPUs that have no peer access.
    pub fn peer_access(mut self, is_used: bool) -> Self {
        self.peer_access = is_used;
        self
    }

    /// How many operations a stream holds before a further call blocks. The default is 4,096.
    pub fn queue_depth(mut self, operations: usize) -> Self {
        self.queue_depth = operations as u64;
        self
    }

    /// How many bytes of pending uploads and reads a stream holds before a further one blocks. A
    /// single one may be larger. The default is 256 MiB.
    pub fn staged_bytes_max(mut self, bytes: u64) -> Self {
        self.staged_bytes_max = bytes;
        self
    }

    /// How long a call blocks behind an unsignalled semaphore, for room on a stream or in memory,
    /// or for ranks that wait for each other, before it returns [`Stalled`](ErrorKind::Stalled). A rank
    /// that is only late has the [group timeout](Self::group_timeout). The default is 60 seconds.
    pub fn stall_timeout(mut self, timeout: Duration) -> Self {
        self.stall_timeout = timeout;
        self
    }

    /// How long a rank waits for the others, to connect or in an operation, before it aborts the
    /// group. The wait begins when its own inputs are ready. The default is ten minutes.
    pub fn group_timeout(mut self, timeout: Duration) -> Self {
        self.group_timeout = timeout;
        self
    }

    /// Makes the runtime's one device a rank of `job`'s world. [`detect`](Self::detect) does that by itself
    /// under a launcher that it knows.
    pub fn join(mut self, job: Job) -> Self {
        self.job = Some(job);
        self
    }

    /// Writes a trace that Perfetto and `fencework report` open, in place of the file `FENCEWORK_TRACE`.
    /// In a job, `out.json` becomes `out.rank3.json`, and a process's second runtime writes `out.2.json`.
    pub fn trace(mut self, file: impl Into<PathBuf>) -> Self {
        self.trace = Some(file.into());
        self
    }

    /// Whether to print a summary of times and memory at shutdown, whatever `FENCEWORK_TIMING` says.
    pub fn timing(mut self, is_printed: bool) -> Self {
        self.timing = Some(is_printed);
        self
    }

    /// Once work is pending and none has completed for this long, a [report](Runtime::stall_report) is
    /// printed, and the work goes on. The default is `FENCEWORK_STALL_SECONDS`, or else two minutes.
    pub fn stall_report_after(mut self, time: Duration) -> Self {
        self.stall_report_after = Some(time);
        self
    }

    /// Starts the devices.
    ///
    /// # Errors
    /// [`Unavailable`](ErrorKind::Unavailable) if a GPU or the driver is missing or broken, and
    /// [`InvalidUse`](ErrorKind::InvalidUse) for no devices or over 4,096, a queue depth of zero,
    /// or a capacity above a GPU's memory or 64 TiB, or for registered memory, or for an invalid
    /// `FENCEWORK_` variable. [`Io`](ErrorKind::Io) if the trace cannot be written.
    #[track_caller]
    pub fn build(mut self) -> Result<Runtime> {
        let site = Location::caller();
        let settings = Settings::apply().map_err(|error| error.or_at(site))?;
        self.trace = self.trace.or(settings.trace);
        self.timing.get_or_insert(settings.timing);
        self.stall_report_after = self.stall_report_after.or(settings.stall_report_after);
        if self.queue_depth == 0 {
            return Err(Error::here(ErrorKind::InvalidUse, "the queue depth must be at least 1"));
        }
        if self.capacities[MemoryKind::Registered as usize].is_some() {
            return Err(Error::here(
                ErrorKind::InvalidUse,
                "registered memory is the program's own, and has no capacity",
            ));
        }
        if let Some(bytes) =
            self.capacities.into_iter().flatten().find(|&bytes| bytes > CAPACITY_MAX)
        {
            return Err(Error::here(
                ErrorKind::InvalidUse,
                format_args!("a capacity of {bytes} bytes is more than the most, 64 TiB"),
            ));
        }
        if self.job.is_none()
            && self.choices.iter().any(|choice| matches!(choice, Choice::Detect(_)))
        {
            self.job = Job::from_env().map_err(|error| error.or_at(site))?;
        }
        if let Some(job) =
            self.job.as_ref().filter(|job| job.rank >= job.size || self.simulation.is_some())
        {
            return Err(Error::here(
                ErrorKind::InvalidUse,
                format_args!("{job:?} needs a rank below its size, and real devices"),
            ));
        }
        let owner = match &self.simulation {
            None => Plan::new(&self).and_then(|plan| Owner::start(plan, &self)),
            Some(simulation) if self.choices.is_empty() => Owner::simulate(simulation, &self),
            Some(_) => Err(Error::new(
                ErrorKind::InvalidUse,
                "simulated devices cannot be mixed with others",
            )),
        };
        let owner = Arc::new(owner.map_err(|error| error.or_at(site))?);
        let devices =
            (0..owner.core.devices.len()).map(|index| Device::new(&owner, index)).collect();
        let runtime = Runtime { constants: Arc::default(), devices, owner };
        for device in runtime.devices() {
            tracing::info!(capacity = device.memory().capacity, "started {device:?}");
        }
        Ok(runtime)
    }
}
