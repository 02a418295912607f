//! Turns a builder's choices into a topology, and a way to open each device.

use std::collections::BTreeMap;

use fencework_devices::Backend;
use fencework_devices::cuda::{self, CudaBackend, CudaConfig, Gpu, Survey};
use fencework_devices::host::{self, HostBackend};
use fencework_topology::Topology;

use super::Builder;
use super::budgets::Budgeting;
use super::detect::{Found, detect};
use crate::actor::confine;
use crate::{Error, ErrorKind, Job, MemoryKind, Result};

/// Each device has a thread.
const DEVICES_MAX: usize = 4096;

#[derive(Clone, Debug)]
pub(super) enum Choice {
    Host(usize),
    Gpus(Vec<usize>),
    AllGpus,
    Detect(Option<usize>),
}

/// How to open one device, on its actor's thread.
pub(super) enum Opening {
    Host {
        capacity: u64,
    },
    /// `neighbours` counts the devices whose nearest CPUs are these same ones.
    Cuda {
        config: CudaConfig,
        architecture: u32,
        cpus: Vec<usize>,
        neighbours: usize,
    },
}

impl Opening {
    pub fn open(&self) -> Result<Box<dyn Backend>> {
        let backend: fencework_devices::Result<Box<dyn Backend>> = match self {
            Self::Host { capacity } => Ok(Box::new(HostBackend::new(*capacity))),
            Self::Cuda { config, cpus, neighbours, .. } => {
                // Pinned memory comes from the node of the thread that first touches it, which is this.
                confine(cpus, *neighbours);
                // SAFETY: only this runtime's actors and pools use it, and all stop before any backend is
                // dropped. A `cuda` closure promises not to keep its stream.
                unsafe { CudaBackend::open(config) }.map(|cuda| Box::new(cuda) as _)
            }
        };
        backend.map_err(Error::from_backend)
    }

    /// The compute capability, if the device runs CUDA kernels.
    pub fn architecture(&self) -> Option<u32> {
        match self {
            Self::Host { .. } => None,
            Self::Cuda { architecture, .. } => Some(*architecture),
        }
    }
}

pub(super) struct Plan {
    pub topology: Topology,
    pub openings: Vec<Opening>,
    pub survey: Survey,
}

impl Plan {
    /// Each device's capacity, where all of its memory is free.
    pub fn capacities(topology: &Topology, builder: &Builder) -> Result<Vec<u64>> {
        check_count(topology.devices().len())?;
        Budgeting::new(topology, builder).device_capacities()
    }

    pub fn new(builder: &Builder) -> Result<Self> {
        let mut chosen = if builder.choices.is_empty() { vec![None] } else { Vec::new() };
        for choice in &builder.choices {
            chosen.extend(resolve(choice, builder.job.as_ref())?);
        }
        if builder.job.as_ref().is_some_and(|job| job.size > 1) && chosen.len() > 1 {
            let why = format!(
                "a process of a job has one device, and not {}; start more processes, or one without a launcher",
                chosen.len()
            );
            return Err(Error::new(ErrorKind::InvalidUse, why));
        }
        let gpus = BTreeMap::from_iter(chosen.iter().flatten().map(|gpu| (gpu.ordinal(), gpu)));
        let survey = Survey::new(&Vec::from_iter(gpus.values().copied()), builder.peer_access)
            .map_err(Error::from_backend)?;
        let (mut machine, ordinals) = (survey.topology.clone(), Vec::from_iter(gpus.into_keys()));
        let host = machine.add_device(host::describe());
        let places = Vec::from_iter(chosen.iter().map(|gpu| {
            gpu.as_ref()
                .map_or(host, |gpu| ordinals.partition_point(|&lower| lower < gpu.ordinal()))
        }));
        let mut topology = machine.select(&places);
        topology.retain_links(|_, _| builder.peer_access);
        let capacities = Self::capacities(&topology, builder)?;
        let budgeting = Budgeting::new(&topology, builder);
        let has_chosen_capacity = |kind: &MemoryKind| builder.capacities[*kind as usize].is_some();
        let opening = |(index, gpu): (usize, &Option<Gpu>)| {
            let Some(gpu) = gpu else { return Opening::Host { capacity: capacities[index] } };
            let (place, cpus) = (places[index], &topology.devices()[index].cpus);
            let readers =
                (0..host).filter(|&reader| reader == place || machine.has_link(place, reader));
            let config = CudaConfig {
                gpu: gpu.ordinal(),
                readers: readers.map(|reader| ordinals[reader]).collect(),
                capacity: builder.capacities[MemoryKind::Device as usize],
                default_capacity_max: budgeting.gpu_capacity_max(),
                oversubscribable: MemoryKind::POOLED
                    .into_iter()
                    .filter(has_chosen_capacity)
                    .collect(),
                shares: places.iter().filter(|&&other| other == place).count() as u64,
                may_use_nccl: ordinals.len() > 1
                    || builder.job.as_ref().is_some_and(|job| job.size > 1),
            };
            let neighbours = topology.devices().iter().filter(|other| other.cpus == *cpus).count();
            Opening::Cuda { config, architecture: gpu.architecture, cpus: cpus.clone(), neighbours }
        };
        let openings = chosen.iter().enumerate().map(opening).collect();
        Ok(Self { topology, openings, survey })
    }
}

fn check_count(count: usize) -> Result<usize> {
    if !(1..=DEVICES_MAX).contains(&count) {
        let why = format!("a runtime needs from 1 to {DEVICES_MAX} devices, not {count}");
        return Err(Error::new(ErrorKind::InvalidUse, why));
    }
    Ok(count)
}

/// The GPU of each device that `choice` adds, or `None` for a host device.
fn resolve(choice: &Choice, job: Option<&Job>) -> Result<Vec<Option<Gpu>>> {
    let visible = || cuda::gpus().map_err(Error::from_backend);
    match choice {
        Choice::Host(0) => Ok(Vec::new()),
        Choice::Host(count) => Ok(vec![None; check_count(*count)?]),
        Choice::AllGpus => Ok(visible()?.into_iter().map(Some).collect()),
        Choice::Gpus(ordinals) => {
            let gpus = visible()?;
            let missing = |ordinal| {
                Error::new(
                    ErrorKind::Unavailable,
                    format_args!("there is no GPU {ordinal} among the {} visible", gpus.len()),
                )
            };
            ordinals
                .iter()
                .map(|&ordinal| {
                    gpus.get(ordinal).cloned().map(Some).ok_or_else(|| missing(ordinal))
                })
                .collect()
        }
        Choice::Detect(count) => {
            let count = count.map(check_count).transpose()?;
            let plural = |count: usize| if count == 1 { "" } else { "s" };
            let say = |what: std::fmt::Arguments<'_>| match job {
                None => super::exit::print(what),
                Some(job) if job.rank == 0 => {
                    super::exit::print(format_args!("{what}, in each of {} processes", job.size))
                }
                Some(_) => {}
            };
            match detect()? {
                Found::Host(reason) => {
                    let count = count.unwrap_or(1);
                    say(format_args!(
                        "running on {count} host device{}, since {reason}",
                        plural(count)
                    ));
                    Ok(vec![None; count])
                }
                Found::Gpus(mut gpus) => {
                    if let Some(job) = job {
                        gpus = vec![gpus.swap_remove(job.gpu_among(gpus.len())?)];
                    }
                    let count = count.unwrap_or(gpus.len());
                    let (used, name) = (count.min(gpus.len()), &gpus[0].info.name);
                    say(format_args!(
                        "running on {count} CUDA device{}, on {used} x {name}",
                        plural(count)
                    ));
                    Ok(gpus.into_iter().map(Some).cycle().take(count).collect())
                }
            }
        }
    }
}
