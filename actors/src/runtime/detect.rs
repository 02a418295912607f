//! Chooses a backend from the machine and the environment.

use fencework_devices::cuda::{self, Gpu};

use crate::group::launcher;
use crate::setup::{variable, wants_gpus};
use crate::{Error, ErrorKind, Job, Result};

const OVERRIDE: &str = "FENCEWORK_BACKEND";

/// A variable that each common launcher sets in the processes that it starts, even in a lone one.
const LAUNCHERS: [(&str, &str); 5] = [
    ("TORCHELASTIC_RUN_ID", "torchrun"),
    ("OMPI_COMM_WORLD_SIZE", "mpirun"),
    ("SLURM_STEP_ID", "srun"),
    ("PMI_RANK", "mpiexec"),
    ("LOCAL_RANK", "a launcher"),
];

pub(super) enum Found {
    Gpus(Vec<Gpu>),
    /// With the reason.
    Host(String),
}

pub(super) fn detect() -> Result<Found> {
    if matches!(Job::from_env(), Ok(None)) {
        launcher::warn_if_one_of_several();
    }
    let gpus = match wants_gpus()? {
        None => cuda::gpus(),
        Some(false) => return Ok(Found::Host(format!("{OVERRIDE}=host"))),
        Some(true) => {
            return cuda::gpus().map(Found::Gpus).map_err(|error| {
                Error::from_backend(error).within(format_args!("{OVERRIDE}=cuda"))
            });
        }
    };
    let problem = match (gpus, sign_of_gpus()) {
        (Ok(gpus), _) => return Ok(Found::Gpus(gpus)),
        (Err(fencework_devices::Error::NoGpu(why)), None) => return Ok(Found::Host(why)),
        (Err(fencework_devices::Error::NoGpu(why)), Some(sign)) => format!("{sign}, but {why}"),
        (Err(broken), _) => broken.to_string(),
    };
    Err(Error::new(
        ErrorKind::Unavailable,
        format_args!("{problem}; to run on the CPU, set {OVERRIDE}=host"),
    ))
}

/// Why this process was meant to have a GPU.
fn sign_of_gpus() -> Option<String> {
    // `-1` is the usual way to hide every GPU, and `NoDevFiles` is Slurm's.
    let named = variable("CUDA_VISIBLE_DEVICES")
        .filter(|list| !list.starts_with('-') && list != "NoDevFiles");
    if let Some(list) = named {
        return Some(format!("CUDA_VISIBLE_DEVICES names GPUs ({list})"));
    }
    match LAUNCHERS.iter().find(|(name, _)| variable(name).is_some()) {
        Some((name, launcher)) => {
            Some(format!("this process was started by {launcher} ({name} is set)"))
        }
        None => launcher::mark_of_several()
            .map(|mark| format!("{mark} marks this process as one of several")),
    }
}
