//! Runs one test on every backend.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::Once;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;
use std::{env, io, mem, process, thread};

use fencework::cudarc::driver::{CudaContext, CudaStream};
use fencework::sim::Simulation;
use fencework::topology::{Space, Topology};
use fencework::{Builder, Device, Fence, MemoryKind, Queue, Result, Runtime, Semaphore};

use crate::standin::{self, Config, MemoryLimits, StandIn};

/// Set to run the CUDA targets on the machine's own driver, in place of the stand-in.
pub const REAL_DRIVER_VARIABLE: &str = "TEST_REAL_DRIVER";
/// Set to change the seed of the stand-in's schedule.
pub const SEED_VARIABLE: &str = "TEST_SEED";
/// A test that takes longer than this has hung. The GPU bundle's runner gives up on one sooner.
const DEADLINE: Duration = Duration::from_secs(300);

/// The memory of a simulated or stand-in GPU.
pub const GPU_BYTES: u64 = 5 << 30;

/// What a test that also runs on real GPUs may take. The GPU bundle's runner has the same numbers.
const REAL_GPU_LIMITS: MemoryLimits =
    MemoryLimits { device_bytes: 16 << 30, pinned_bytes: 4 << 30, managed_bytes: 0 };
/// What a test of managed memory may take of it. Asking for more than a GPU has free can hang the GPU.
const MANAGED_BYTES_MAX: u64 = 256 << 20;
/// The capacity of each managed pool in such a test. All of these tests together must fit the limit too.
const MANAGED_POOL_BYTES: u64 = 8 << 20;

/// Where a test runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Host devices.
    Host,
    /// A GPU for each device, with peer access.
    Cuda,
    /// GPUs without peer access.
    CudaStaged,
    /// All devices on one GPU, which runs everything in the order of the calls.
    CudaShared,
    /// A hostile simulation of this shape.
    Sim(Shape),
}

impl Target {
    /// Whether devices run CUDA bodies.
    pub fn is_cuda(self) -> bool {
        matches!(self, Self::Cuda | Self::CudaStaged | Self::CudaShared)
    }
}

/// The built-in topologies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is the `Topology` of that name")]
pub enum Shape {
    Switched,
    Ring,
    TwoIslands,
    NoPeerAccess,
}

impl Shape {
    /// All of them.
    pub const ALL: [Self; 4] = [Self::Switched, Self::Ring, Self::TwoIslands, Self::NoPeerAccess];

    /// So many GPUs of this shape.
    pub fn topology(self, gpus: usize) -> Topology {
        let make =
            [Topology::switched, Topology::ring, Topology::two_islands, Topology::no_peer_access];
        make[self as usize](gpus, GPU_BYTES)
    }
}

/// Ends the process if it lives past its time.
pub struct Watchdog(#[expect(dead_code, reason = "dropping it calls the watchdog off")] Sender<()>);

impl Watchdog {
    /// `describe` names what hung.
    pub fn new(time: Duration, describe: impl FnOnce() -> String + Send + 'static) -> Self {
        let (alive, ended) = channel();
        thread::spawn(move || {
            if ended.recv_timeout(time) == Err(RecvTimeoutError::Timeout) {
                _ = writeln!(io::stderr(), "{} has hung for {time:?}", describe());
                process::abort();
            }
        });
        Self(alive)
    }
}

/// One run of one test. When it is dropped, the stand-in must have nothing to complain of.
pub struct Lab {
    /// Where it runs.
    pub target: Target,
    standin: Option<StandIn>,
    seed: u64,
    /// In place of the target's own shape.
    machine: Option<Topology>,
    limits: Option<MemoryLimits>,
    watchdog: Option<Watchdog>,
}

impl Lab {
    /// Waits until the target is free.
    pub fn new(target: Target) -> Self {
        Self::watched(target, None)
    }

    /// As [`new`](Self::new), for a test in the module with this path.
    ///
    /// The behaviour tests also run on real GPUs, so their memory is limited on CUDA targets. Only
    /// modules whose names start with `managed` may take managed memory, since the GPU bundle
    /// runs those apart.
    pub fn for_module(target: Target, path: &str) -> Self {
        let limits = match path.strip_prefix("behaviour::") {
            Some(module) if target.is_cuda() && module.starts_with("managed") => {
                Some(MemoryLimits { managed_bytes: MANAGED_BYTES_MAX, ..REAL_GPU_LIMITS })
            }
            Some(_) if target.is_cuda() => Some(REAL_GPU_LIMITS),
            _ => None,
        };
        Self::watched(target, limits)
    }

    fn watched(target: Target, limits: Option<MemoryLimits>) -> Self {
        let seed =
            env::var(SEED_VARIABLE).map_or(1, |seed| seed.parse().expect("the seed is a number"));
        let name = thread::current().name().unwrap_or("a test").to_owned();
        let mut lab = Self::limited(target, seed, limits);
        lab.watchdog = Some(Watchdog::new(DEADLINE, move || name));
        lab
    }

    /// For a caller that has a deadline of its own, and asks for the complaints itself.
    pub fn seeded(target: Target, seed: u64) -> Self {
        Self::limited(target, seed, None)
    }

    fn limited(target: Target, seed: u64, limits: Option<MemoryLimits>) -> Self {
        let standin = if !target.is_cuda() {
            None
        } else if env::var_os(REAL_DRIVER_VARIABLE).is_some() {
            retain_primary_contexts();
            None
        } else {
            Some(StandIn::start(Config {
                seed: (target != Target::CudaShared).then_some(seed),
                peer_access: target != Target::CudaStaged,
                memory_bytes: GPU_BYTES,
                limits,
                ..standin::config()
            }))
        };
        Self { target, standin, seed, machine: None, limits, watchdog: None }
    }

    /// As [`seeded`](Self::seeded), on the machine of a topology file: on the stand-in for a CUDA
    /// target, and otherwise simulated. For an odd seed, only NVLink gives peer access.
    pub fn on_machine(target: Target, file: &Path, seed: u64) -> Self {
        let mut machine =
            Topology::read(file).expect("it describes a machine").with_memory(GPU_BYTES);
        let (wired, pcie_peer_access) = (machine.clone(), seed.is_multiple_of(2));
        machine.retain_links(|from, to| pcie_peer_access || !wired.connection(from, to).is_pcie());
        let standin = target.is_cuda().then(|| {
            let (topology, seed, peer_access) =
                (Some(file.into()), Some(seed), target != Target::CudaStaged);
            StandIn::start(Config {
                topology,
                seed,
                peer_access,
                pcie_peer_access,
                memory_bytes: GPU_BYTES,
                ..standin::config()
            })
        });
        Self { target, standin, seed, machine: Some(machine), limits: None, watchdog: None }
    }

    /// Whether devices run CUDA bodies.
    pub fn is_cuda(&self) -> bool {
        self.target.is_cuda()
    }

    /// What the stand-in, if there is one, complains of. Every runtime must have stopped.
    pub fn complaints(&self) -> Vec<String> {
        self.standin.iter().flat_map(StandIn::complaints).collect()
    }

    /// A runtime whose last handle was a buffer stops in the background.
    pub fn wait_until_stopped(&self) {
        let is_stopping =
            || self.complaints().first().is_some_and(|first| first.starts_with("leaked"));
        (0..1000)
            .take_while(|_| is_stopping())
            .for_each(|_| thread::sleep(Duration::from_millis(5)));
    }

    /// The stand-in, for a test that runs nowhere else.
    pub fn standin(&self) -> &StandIn {
        assert!(
            self.limits.is_none(),
            "a behaviour test also runs on real GPUs: move it to tests/standin"
        );
        self.standin.as_ref().expect("this test needs the stand-in")
    }

    /// A builder with `devices` devices of the target.
    pub fn builder(&self, devices: usize) -> Builder {
        let builder = match self.limits {
            Some(limits) => builder_within(limits, devices.max(1) as u64),
            None => Runtime::builder(),
        };
        let in_turn = || {
            let gpus = fencework_devices::cuda::gpus().expect("there is a GPU").len();
            (0..gpus).cycle().take(devices)
        };
        if let Some(machine) = &self.machine {
            let mut gpus = Vec::from_iter(0..machine.devices().len());
            fastrand::Rng::with_seed(self.seed).shuffle(&mut gpus);
            gpus.truncate(devices);
            return match self.is_cuda() {
                true => builder.gpus(gpus),
                false => builder.simulated(Simulation::new(&machine.select(&gpus), self.seed)),
            };
        }
        match self.target {
            Target::Host => builder.host(devices),
            Target::Cuda => builder.gpus(in_turn()),
            // The stand-in has no peer access of itself; a real machine is told to do without.
            Target::CudaStaged => builder.gpus(in_turn()).peer_access(self.standin.is_some()),
            Target::Sim(shape) => {
                builder.simulated(Simulation::new(&shape.topology(devices), self.seed))
            }
            Target::CudaShared => builder.gpus(vec![0; devices]),
        }
    }

    /// A runtime with default settings, and its devices.
    pub fn start<const N: usize>(&self) -> Result<(Runtime, [Device; N])> {
        self.start_with(|builder| builder)
    }

    /// A runtime with other settings, and its devices.
    pub fn start_with<const N: usize>(
        &self,
        set: impl FnOnce(Builder) -> Builder,
    ) -> Result<(Runtime, [Device; N])> {
        let runtime = set(self.builder(N)).build()?;
        let devices = std::array::from_fn(|index| runtime.devices()[index].clone());
        Ok((runtime, devices))
    }
}

/// A builder whose devices together stay within the limits.
fn builder_within(limits: MemoryLimits, devices: u64) -> Builder {
    let device_bytes = GPU_BYTES.min(limits.device_bytes / devices);
    // The other half is left for staging and registered memory, which are in no pool.
    let pinned_bytes = limits.pinned_bytes / 2 / devices;
    let managed_bytes = MANAGED_POOL_BYTES.min(limits.managed_bytes / 2 / devices);
    Runtime::builder()
        .capacity(device_bytes)
        .capacity_in(MemoryKind::Pinned, pinned_bytes)
        .capacity_in(MemoryKind::HostVisible, managed_bytes)
        .capacity_in(MemoryKind::Managed, managed_bytes)
}

/// Keeps every GPU's primary context for the life of the process. Its last release would reset it,
/// and each test would then pay for a new one.
fn retain_primary_contexts() {
    static RETAINED: Once = Once::new();
    let retain = || {
        for gpu in fencework_devices::cuda::gpus().expect("there is a GPU") {
            mem::forget(CudaContext::new(gpu.ordinal()).expect("the GPU opens"));
        }
    };
    // Retaining a context also makes it current, which must not happen on the test's own thread.
    RETAINED.call_once(|| thread::spawn(retain).join().expect("the contexts are retained"));
}

impl Drop for Lab {
    fn drop(&mut self) {
        if self.watchdog.is_some() && !thread::panicking() {
            self.wait_until_stopped();
            assert_eq!(self.complaints(), [""; 0], "with {SEED_VARIABLE}={}", self.seed);
        }
    }
}

/// Keeps a stream from running anything further, so that no test depends on timing.
pub struct Hold(Semaphore);

impl Hold {
    /// Holds `queue`'s stream, or its device's compute stream.
    #[track_caller]
    pub fn new(runtime: &Runtime, queue: &Queue) -> Result<Self> {
        let gate = runtime.semaphore(0);
        queue.after(gate.at(1)).barrier()?;
        Ok(Self(gate))
    }

    /// What the stream waits for.
    pub fn fence(&self) -> Fence {
        self.0.at(1)
    }

    /// Lets it run.
    pub fn open(self) -> Result<()> {
        self.0.signal(1)
    }
}

/// A stream of another library's, on the GPU of `device`.
pub fn foreign_stream(device: &Device) -> Arc<CudaStream> {
    let Space::Gpu(gpu) = device.info().space else { panic!("the device is on a GPU") };
    let context = CudaContext::new(gpu).expect("the GPU has a context");
    // SAFETY: there is one stream. Tracking waits for unrecorded events, which would hide such a wait of ours.
    unsafe { context.disable_event_tracking() };
    context.new_stream().expect("a stream can be made")
}

/// A folder of the outside data that lies beside the checkout, where it does.
pub fn shared_data(name: &str) -> Option<PathBuf> {
    Some(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/data").join(name))
        .filter(|folder| folder.is_dir())
}

/// One of the project's own topology files.
pub fn machine_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../topology/machines").join(name)
}

/// The project's own topology files, and then those of the outside data that describe a machine.
pub fn machine_files() -> Vec<PathBuf> {
    let outside = ["topology/nccl-xml", "topology/smi"].map(shared_data);
    if outside.contains(&None) {
        skip("the outside topology files are absent, so it uses only the project's own");
    }
    let folders = [machine_file("")].into_iter().chain(outside.into_iter().flatten());
    let files = folders.flat_map(|folder| {
        BTreeSet::from_iter(
            folder.read_dir().expect("it is a folder").flatten().map(|entry| entry.path()),
        )
    });
    files.filter(|file| Topology::read(file).is_ok()).collect()
}

/// Says that a test did not run, where the test harness cannot swallow it.
pub fn skip(reason: &str) {
    _ = writeln!(
        io::stderr(),
        "SKIPPED {}: {reason}",
        thread::current().name().unwrap_or("a test")
    );
}

/// Makes a test of each named function, `fn(&Lab) -> Result<()>`, on each of the given targets.
#[macro_export]
macro_rules! on_targets {
    ($targets:tt: $($test:ident),* $(,)?) => {$($crate::on_targets!(@one $test $targets);)*};
    (@one $test:ident [$($name:ident $target:ident $(($shape:ident))?),*]) => {
        mod $test {$(
            #[test]
            fn $name() {
                let target = $crate::lab::Target::$target$(($crate::lab::Shape::$shape))?;
                super::$test(&$crate::lab::Lab::for_module(target, module_path!())).unwrap();
            }
        )*}
    };
}

/// See [`on_targets!`].
#[macro_export]
macro_rules! on_every_backend {
    ($($tests:tt)*) => {
        $crate::on_targets!([
            host Host, cuda Cuda, cuda_staged CudaStaged, cuda_shared CudaShared, sim_switched Sim(Switched),
            sim_ring Sim(Ring), sim_islands Sim(TwoIslands), sim_unlinked Sim(NoPeerAccess)
        ]: $($tests)*);
    };
}

/// See [`on_targets!`].
#[macro_export]
macro_rules! on_cuda {
    ($($tests:tt)*) => {
        $crate::on_targets!([cuda Cuda]: $($tests)*);
    };
}

/// Asserts that a result is an error of this kind, whose text holds each of these parts.
#[macro_export]
macro_rules! assert_fails {
    ($result:expr, $kind:ident $(, $part:expr)* $(,)?) => {{
        let error = fencework::Error::from($result.err().expect(concat!(stringify!($result), " must fail")));
        assert_eq!(error.kind(), fencework::ErrorKind::$kind, "{error}");
        $(assert!(error.to_string().contains(&*$part), "{:?} is not in: {error}", $part);)*
        error
    }};
}
