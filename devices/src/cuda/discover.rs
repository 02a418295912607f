//! Finds out which GPUs there are, and how they are linked.

use std::collections::BTreeSet;
use std::ffi::CStr;

use cudarc::driver::sys::{CUdevice, CUdevice_attribute as Attribute};
use fencework_topology::{Detected, DeviceInfo, Space, Topology};

use super::library::require_driver;
use super::memory::has_virtual_memory;
use super::nvlinks::far_ends;
use super::probe::{Contexts, working_links};
use super::status::{driver, driver_get};
use crate::host::sysfs;
use crate::{Error, Result};

/// The driver's limit for a GPU that is on no NVSwitch. The nearest are kept.
const PEERS_MAX: usize = 8;

/// A GPU that this process can see.
#[derive(Clone, Debug)]
pub struct Gpu {
    /// Its name, ordinal, memory and bus id.
    pub info: DeviceInfo,
    /// Its compute capability, as 90 for `sm_90`.
    pub architecture: u32,
    has_virtual_memory: bool,
    handle: CUdevice,
}

/// Starts the driver and lists its GPUs by ordinal. It makes no context.
///
/// # Errors
/// [`Error::NoGpu`] if there is no driver or it has no GPU, and another error if it is broken.
pub fn gpus() -> Result<Vec<Gpu>> {
    require_driver()?;
    // SAFETY: the driver is loaded, and is initialised before the count is asked.
    let count = unsafe { driver!(cuInit(0)).and_then(|()| driver_get!(cuDeviceGetCount())) };
    match count {
        Ok(0) | Err(Error::NoGpu(_)) => Err(Error::NoGpu("the CUDA driver found no GPU".into())),
        Ok(count) => (0..count).map(describe).collect(),
        Err(error) => Err(Error::Unavailable(format!("the CUDA driver is broken: {error}"))),
    }
}

/// The newest CUDA that the driver runs, such as `12.8`.
pub fn driver_version() -> Result<String> {
    require_driver()?;
    // SAFETY: the driver is loaded, and this call needs no more.
    unsafe { driver_get!(cuDriverGetVersion()) }
        .map(|version| format!("{}.{}", version / 1000, version % 1000 / 10))
}

fn describe(ordinal: i32) -> Result<Gpu> {
    let (mut name, mut bus_id) = ([0u8; 256], [0u8; 32]);
    // SAFETY: the driver is initialised, and each array is longer than the length given.
    unsafe {
        let handle = driver_get!(cuDeviceGet(ordinal))?;
        driver!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, handle))?;
        let name = CStr::from_ptr(name.as_ptr().cast()).to_string_lossy();
        let memory_bytes = driver_get!(cuDeviceTotalMem_v2(handle))? as u64;
        let attribute = |which| driver_get!(cuDeviceGetAttribute(which, handle));
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let mut info = DeviceInfo::new(name, Space::Gpu(ordinal as usize), memory_bytes);
        // A GPU that is part of the CPU's chip may have none.
        info.bus_id = driver!(cuDeviceGetPCIBusId(bus_id.as_mut_ptr().cast(), 31, handle))
            .ok()
            .map(|()| CStr::from_ptr(bus_id.as_ptr().cast()).to_string_lossy().into());
        let has_virtual_memory = has_virtual_memory(ordinal as usize)?;
        Ok(Gpu { info, architecture: (major * 10 + minor) as u32, has_virtual_memory, handle })
    }
}

/// How some GPUs are linked.
pub struct Survey {
    /// A device for each GPU, in the order given. Each of its links has carried a pattern.
    pub topology: Topology,
    /// Making a context takes a large part of a second, so these are kept until the devices open.
    _contexts: Contexts,
}

impl Survey {
    /// Asks the driver, NVML and Linux about distinct GPUs. Without `peer_access`, none is linked.
    pub fn new(gpus: &[&Gpu], peer_access: bool) -> Result<Self> {
        let nvlinks = far_ends(&Vec::from_iter(gpus.iter().map(|gpu| gpu.info.bus_id.as_deref())));
        let detected = gpus.iter().zip(nvlinks).map(|(gpu, nvlinks)| Detected {
            info: gpu.info.clone(),
            architecture: gpu.architecture,
            nvlinks,
        });
        let mut topology = Topology::discover(&sysfs(), &Vec::from_iter(detected));
        let mut offered = Vec::new();
        for (owner, reader) in (0..gpus.len()).flat_map(|a| (0..gpus.len()).map(move |b| (a, b))) {
            if peer_access && owner != reader && can_read(gpus[reader], gpus[owner])? {
                offered.push((owner, reader));
            }
        }
        offered.sort_by_key(|&(owner, reader)| topology.connection(owner, reader));
        let mut peers = vec![BTreeSet::new(); gpus.len()];
        offered.retain(|&(a, b)| {
            let has_room = |gpu: usize, peer| {
                topology.devices()[gpu].nvswitch_links > 0
                    || peers[gpu].len() < PEERS_MAX
                    || peers[gpu].contains(&peer)
            };
            let is_kept = has_room(a, b) && has_room(b, a);
            is_kept.then(|| (peers[a].insert(b), peers[b].insert(a))).is_some()
        });
        let ordinals =
            |(owner, reader): (usize, usize)| (gpus[owner].ordinal(), gpus[reader].ordinal());
        let (working, _contexts) =
            working_links(&Vec::from_iter(offered.into_iter().map(ordinals)))?;
        topology.retain_links(|owner, reader| working.contains(&ordinals((owner, reader))));
        Ok(Self { topology, _contexts })
    }
}

impl Gpu {
    /// Its number among the GPUs that `CUDA_VISIBLE_DEVICES` leaves.
    pub fn ordinal(&self) -> usize {
        let Space::Gpu(ordinal) = self.info.space else { unreachable!("a GPU has a GPU's memory") };
        ordinal
    }
}

/// Whether `reader` can reach the memory of `owner` directly. Without virtual memory it may not: that
/// would take peer access for the whole context, which slows every other library's allocations.
pub fn can_read(reader: &Gpu, owner: &Gpu) -> Result<bool> {
    // SAFETY: a `Gpu` exists only once the driver is initialised.
    let peer = || unsafe { driver_get!(cuDeviceCanAccessPeer(reader.handle, owner.handle)) };
    Ok(reader.has_virtual_memory && owner.has_virtual_memory && peer()? != 0)
}
