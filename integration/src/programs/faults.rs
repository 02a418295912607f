//! One fault, planted in the middle of a program, and the failures that it excuses.

use fencework::sim::Fault;
use fencework::{ErrorKind, Runtime};

use crate::lab::{GPU_BYTES, Lab, Target};
use crate::standin;

/// What a fault could strike in one call or operation.
#[derive(Clone, Default)]
pub(super) struct Exposure {
    pub devices: Vec<usize>,
    pub kernel: Option<&'static str>,
}

impl Exposure {
    pub fn of_device(device: usize) -> Self {
        Self { devices: vec![device], kernel: None }
    }
}

#[derive(Clone, Debug)]
pub(super) enum Strike {
    Simulated(usize, Fault),
    Driver(standin::Fault),
    MemoryTaken,
    /// Host devices have no driver to fail. Their programs still fail and panic by themselves.
    None,
}

impl Strike {
    pub fn plant(lab: &Lab, runtime: &Runtime, random: &mut fastrand::Rng) -> Self {
        if let Ok(simulator) = runtime.simulator() {
            let device = random.usize(..runtime.devices().len());
            let kernel = ["blend", "stir"][random.usize(..2)];
            let faults = [
                Fault::KernelFails(kernel),
                Fault::KernelPanics(kernel),
                Fault::KernelCrashes(kernel),
                Fault::DeviceLost,
                Fault::ActorPanics,
                Fault::MemoryTaken(GPU_BYTES),
            ];
            let fault = faults[random.usize(..faults.len())];
            simulator.inject(device, fault).expect("the device exists");
            return Self::Simulated(device, fault);
        }
        if !lab.is_cuda() {
            return Self::None;
        }
        if random.u8(..10) == 0 {
            lab.standin().occupy(GPU_BYTES);
            return Self::MemoryTaken;
        }
        // Out of memory, an unknown error and a sticky one, at any call at all.
        let fault = standin::Fault {
            call: None,
            after: random.u64(..60),
            status: [2, 999, 700][random.usize(..3)],
        };
        lab.standin().inject(fault.clone());
        Self::Driver(fault)
    }

    /// Whether it may, by itself, cause a failure of this kind in what is so exposed.
    pub fn excuses(&self, kind: ErrorKind, exposure: &Exposure) -> bool {
        use ErrorKind::{DeviceLost, Driver, OutOfMemory, Panic};
        match *self {
            Self::Simulated(device, fault) => {
                let is_launch_of = |name| exposure.kernel == Some(name);
                let is_its_effect = match fault {
                    Fault::KernelFails(name) => kind == Driver && is_launch_of(name),
                    Fault::KernelPanics(name) => kind == Panic && is_launch_of(name),
                    Fault::MemoryTaken(_) => kind == OutOfMemory,
                    _ => kind == DeviceLost,
                };
                is_its_effect && exposure.devices.contains(&device)
            }
            Self::Driver(ref fault) => {
                [DeviceLost, Driver].contains(&kind) || (kind, fault.status) == (OutOfMemory, 2)
            }
            Self::MemoryTaken => kind == OutOfMemory,
            Self::None => false,
        }
    }

    /// Whether all its failures lie on one GPU, or in copies from it.
    pub fn is_local(&self, target: Target) -> bool {
        !matches!(self, Self::MemoryTaken) && target != Target::CudaShared
    }

    /// Whether it fails exactly one operation, if it strikes.
    pub fn fails_one_kernel(&self) -> bool {
        matches!(self, Self::Simulated(_, Fault::KernelFails(_) | Fault::KernelPanics(_)))
    }

    /// Whether a failure with this text is the only one that it can cause.
    pub fn is_spent_by(&self, text: &str) -> bool {
        let is_passing = matches!(self, Self::Driver(fault) if fault.status != 700);
        self.fails_one_kernel()
            || (is_passing && !text.contains("is lost") && !text.contains("got no memory"))
    }
}
