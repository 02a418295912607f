//! How much memory each device may have, where the builder does not say.
//!
//! All that can lie in the host's memory has a fixed share of it. So the defaults together fit the
//! machine, and what fits in one pool does not depend on what the others hold.

use std::collections::HashMap;

use fencework_devices::host;
use fencework_topology::{DeviceInfo, Space, Topology};

use super::Builder;
use crate::actor::{Budgets, Capacity};
use crate::pool::CAPACITY_MAX;
use crate::setup::variable;
use crate::{Error, ErrorKind, MemoryKind, Result};

/// The variables in which torchrun, Open MPI, MPICH and Slurm say how many processes a machine has.
const LOCAL_SIZE_VARIABLES: [&str; 4] = [
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
];
/// A job whose launcher does not say is taken to have up to this many processes on each machine.
const USUAL_LOCAL_SIZE: u64 = 8;
/// A GPU's pool reserves addresses for two and a half times its capacity. So with this fraction of
/// a limit on addresses, the pools leave half of them to the rest of the process.
const ADDRESS_LIMIT_DIVISOR: u64 = 5;

/// Sixteenths of the process's memory, which its devices share evenly. One is left to the program.
struct Sixteenths {
    host_devices: u64,
    pinned: u64,
    host_visible: u64,
    managed: u64,
    unsaved: u64,
}

const WITH_HOST_DEVICES: Sixteenths =
    Sixteenths { host_devices: 8, pinned: 3, host_visible: 1, managed: 1, unsaved: 2 };
const WITH_GPUS_ONLY: Sixteenths =
    Sixteenths { host_devices: 0, pinned: 8, host_visible: 2, managed: 3, unsaved: 2 };

/// The default limits of a runtime's devices, and the builder's choices that replace them.
pub(super) struct Budgeting<'a> {
    builder: &'a Builder,
    devices: &'a [DeviceInfo],
    shares: Sixteenths,
    process_bytes: u64,
}

impl<'a> Budgeting<'a> {
    pub fn new(topology: &'a Topology, builder: &'a Builder) -> Self {
        let devices = topology.devices();
        let has_host_devices = devices.iter().any(|info| info.space == Space::Host);
        let shares = if has_host_devices { WITH_HOST_DEVICES } else { WITH_GPUS_ONLY };
        // Stacks, libraries and the allocator's arenas count against such a limit too.
        let within_limit = host::process_limit().map_or(u64::MAX, |limit| limit / 2);
        Self { builder, devices, shares, process_bytes: machine_share(builder).min(within_limit) }
    }

    fn each_devices_part(&self, sixteenths: u64) -> u64 {
        self.process_bytes / 16 * sixteenths / self.devices.len() as u64
    }

    /// Each device's capacity, where all of its memory is free.
    pub fn device_capacities(&self) -> Result<Vec<u64>> {
        let mut sharers = HashMap::new();
        for info in self.devices {
            *sharers.entry(info.space).or_insert(0) += 1;
        }
        let chosen = self.builder.capacities[MemoryKind::Device as usize];
        let capacity = |info: &DeviceInfo| match chosen {
            Some(capacity) if capacity > info.memory_bytes && info.space != Space::Host => {
                let why = format!(
                    "a capacity of {capacity} bytes is more than the {} of {}",
                    info.memory_bytes, info.name
                );
                Err(Error::new(ErrorKind::InvalidUse, why))
            }
            Some(capacity) => Ok(capacity),
            None => Ok((self.shared_bytes(info) / sharers[&info.space]).min(CAPACITY_MAX)),
        };
        self.devices.iter().map(capacity).collect()
    }

    /// What the devices have together whose memory is that of `info`.
    fn shared_bytes(&self, info: &DeviceInfo) -> u64 {
        if info.space == Space::Host && self.builder.simulation.is_none() {
            self.process_bytes / 16 * self.shares.host_devices
        } else {
            info.memory_bytes
        }
    }

    /// The most that a device on a GPU takes by default, however much is free there.
    pub fn gpu_capacity_max(&self) -> u64 {
        let on_gpus = self.devices.iter().filter(|info| info.space != Space::Host).count() as u64;
        host::address_limit().map_or(u64::MAX, |limit| limit / ADDRESS_LIMIT_DIVISOR / on_gpus)
    }

    pub fn pools(&self) -> Budgets {
        let capacity = |kind: MemoryKind| match self.builder.capacities[kind as usize] {
            Some(bytes) => Capacity::Exactly(bytes),
            None if self.builder.simulation.is_some() => self.simulated_default(kind),
            None => self.real_default(kind),
        };
        Budgets {
            capacities: MemoryKind::POOLED.map(capacity),
            release_threshold: self.builder.release_threshold,
        }
    }

    fn real_default(&self, kind: MemoryKind) -> Capacity {
        let part = |sixteenths| self.each_devices_part(sixteenths);
        match kind {
            MemoryKind::Pinned => Capacity::Exactly(part(self.shares.pinned)),
            MemoryKind::HostVisible => Capacity::BackendsUpTo(part(self.shares.host_visible)),
            MemoryKind::Managed => Capacity::BackendsUpTo(part(self.shares.managed)),
            _ => Capacity::BackendsUpTo(CAPACITY_MAX),
        }
    }

    /// It is the same on every machine, as all else in a simulation is.
    fn simulated_default(&self, kind: MemoryKind) -> Capacity {
        let largest = self.devices.iter().map(|info| info.memory_bytes).max().unwrap_or(0);
        match kind {
            MemoryKind::Pinned => Capacity::Exactly(largest.saturating_mul(4).min(CAPACITY_MAX)),
            MemoryKind::HostVisible | MemoryKind::Managed => Capacity::BackendsUpTo(largest / 2),
            _ => Capacity::BackendsUpTo(CAPACITY_MAX),
        }
    }

    /// How many bytes of each device's checkpoints may wait for the disk.
    pub fn unsaved_bytes(&self) -> u64 {
        self.builder.unsaved_bytes_max.unwrap_or(self.each_devices_part(self.shares.unsaved))
    }
}

/// This process's part of the memory, beside the other processes of its job.
fn machine_share(builder: &Builder) -> u64 {
    let memory_bytes = host::describe().memory_bytes;
    // Launchers may be nested, and the inner one then has the larger number.
    let lists = LOCAL_SIZE_VARIABLES.into_iter().filter_map(variable);
    if let Some(processes) = lists.filter_map(|list| largest_count(&list)).max() {
        return memory_bytes / processes.max(1);
    }
    // A launcher that does not say, such as a Kubernetes operator, gives each its own cgroup.
    let guess = builder.job.as_ref().map_or(1, |job| USUAL_LOCAL_SIZE.min(job.size as u64));
    memory_bytes.min(host::physical_bytes() / guess)
}

/// Slurm lists every machine's count, as in `4(x2),3`.
fn largest_count(list: &str) -> Option<u64> {
    list.split(',').filter_map(|entry| entry.split('(').next()?.parse().ok()).max()
}
