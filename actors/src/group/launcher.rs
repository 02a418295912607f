//! What launchers tell a process, through its environment, about its place among several.

use std::sync::Once;

use crate::setup::variable;
use crate::{Error, ErrorKind, Result};

/// The names of the variables that one launcher sets.
#[derive(Clone, Copy)]
pub(super) struct Launcher {
    pub name: &'static str,
    /// It tells this launcher from others that use the same `rank` or `size`, or from a stray copy of those.
    sign: Option<&'static str>,
    rank: &'static str,
    size: Option<&'static str>,
    local_rank: Option<&'static str>,
    /// Whether MPI can start in its processes.
    pub starts_mpi: bool,
    /// Whether programs start it inside another launcher's job, to run a single process by itself.
    may_start_alone: bool,
    /// What tells its job from others that share a folder or a store. Each is the same on all nodes, which
    /// neither an outer launcher's variables nor torchrun's count of restarts are.
    identity: &'static [&'static str],
}

const PLAIN: Launcher = Launcher {
    name: "a launcher",
    sign: None,
    rank: "RANK",
    size: Some("WORLD_SIZE"),
    local_rank: Some("LOCAL_RANK"),
    starts_mpi: false,
    may_start_alone: false,
    identity: &[],
};

const fn of_mpi(
    name: &'static str,
    rank: &'static str,
    size: Option<&'static str>,
    local_rank: Option<&'static str>,
) -> Launcher {
    Launcher { name, rank, size, local_rank, starts_mpi: true, ..PLAIN }
}

/// A launcher that starts one process on each machine, and expects that one to start the others.
const fn of_machines(name: &'static str, rank: &'static str, size: &'static str) -> Launcher {
    Launcher { name, rank, size: Some(size), local_rank: None, ..PLAIN }
}

/// One may run inside another, so the inner ones come first.
const LAUNCHERS: [Launcher; 20] = [
    Launcher {
        name: "torchrun",
        sign: Some("TORCHELASTIC_RUN_ID"),
        may_start_alone: true,
        identity: &["TORCHELASTIC_RUN_ID"],
        ..PLAIN
    },
    Launcher {
        sign: Some("OMPI_COMM_WORLD_SIZE"),
        may_start_alone: true,
        identity: &["PMIX_NAMESPACE"],
        ..of_mpi(
            "mpirun",
            "OMPI_COMM_WORLD_RANK",
            Some("OMPI_COMM_WORLD_SIZE"),
            Some("OMPI_COMM_WORLD_LOCAL_RANK"),
        )
    },
    // Hydra, which MPICH and Intel MPI use.
    Launcher {
        sign: Some("MPI_LOCALRANKID"),
        may_start_alone: true,
        ..of_mpi("mpiexec", "PMI_RANK", Some("PMI_SIZE"), Some("MPI_LOCALRANKID"))
    },
    Launcher { sign: Some("LOCAL_RANK"), may_start_alone: true, ..PLAIN },
    of_mpi(
        "mpirun_rsh",
        "MV2_COMM_WORLD_RANK",
        Some("MV2_COMM_WORLD_SIZE"),
        Some("MV2_COMM_WORLD_LOCAL_RANK"),
    ),
    Launcher {
        name: "horovodrun",
        rank: "HOROVOD_RANK",
        size: Some("HOROVOD_SIZE"),
        local_rank: Some("HOROVOD_LOCAL_RANK"),
        ..PLAIN
    },
    Launcher {
        identity: &["FLUX_JOB_ID"],
        ..of_mpi("flux", "FLUX_TASK_RANK", Some("FLUX_JOB_SIZE"), Some("FLUX_TASK_LOCAL_ID"))
    },
    of_mpi(
        "jsrun",
        "JSM_NAMESPACE_RANK",
        Some("JSM_NAMESPACE_SIZE"),
        Some("JSM_NAMESPACE_LOCAL_RANK"),
    ),
    // A batch script has a rank and a count of tasks too, and is one process. Only a step has this size.
    Launcher {
        sign: Some("SLURM_STEP_NUM_TASKS"),
        identity: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
        ..of_mpi("srun", "SLURM_PROCID", Some("SLURM_STEP_NUM_TASKS"), Some("SLURM_LOCALID"))
    },
    of_mpi("a PMI launcher", "PMI_RANK", Some("PMI_SIZE"), Some("PMI_LOCAL_RANK")),
    of_mpi("poe", "MP_CHILD", Some("MP_PROCS"), None),
    // Kubeflow's PyTorchJob, among others, sets no local rank.
    PLAIN,
    of_machines("Kubeflow Trainer", "PET_NODE_RANK", "PET_NNODES"),
    of_machines("PaddlePaddle's launcher", "PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
    of_machines("SkyPilot", "SKYPILOT_NODE_RANK", "SKYPILOT_NUM_NODES"),
    of_machines("AWS Batch", "AWS_BATCH_JOB_NODE_INDEX", "AWS_BATCH_JOB_NUM_NODES"),
    // These do not say how many processes there are.
    of_mpi("Cray PALS", "PALS_RANKID", None, Some("PALS_LOCAL_RANKID")),
    of_mpi("aprun", "ALPS_APP_PE", None, None),
    of_mpi("a PMIx launcher", "PMIX_RANK", None, None),
    of_mpi("a PMI launcher", "PMI_ID", None, None),
];

/// A process's place among several.
pub(super) struct Place {
    pub launcher: Launcher,
    pub rank: usize,
    pub size: usize,
    pub local_rank: Option<usize>,
}

impl Launcher {
    pub fn identity(&self) -> String {
        Vec::from_iter(self.identity.iter().filter_map(|name| variable(name))).join("-")
    }

    fn has_started_this_process(&self) -> bool {
        variable(self.rank).is_some() && self.sign.or(self.size).and_then(variable).is_some()
    }

    fn number(&self, name: &str) -> Result<usize> {
        let value = variable(name).unwrap_or_default();
        value.parse().map_err(|_| {
            let why = format!("under {}, {name} must be a number, and is {value:?}", self.name);
            Error::new(ErrorKind::InvalidUse, why)
        })
    }

    fn place(self, size: &str) -> Result<Place> {
        let rank = self.number(self.rank)?;
        let size = self.number(size)?;
        // A program may give the local rank that its launcher lacks.
        let mut names = self.local_rank.into_iter().chain(PLAIN.local_rank);
        let local_rank = names.find(|name| variable(name).is_some());
        let local_rank = local_rank.map(|name| self.number(name)).transpose()?;
        Ok(Place { launcher: self, rank, size, local_rank })
    }

    /// A variable that numbers this process, and says that it is not the first.
    fn later_rank(&self) -> Option<&'static str> {
        [self.rank].into_iter().chain(self.local_rank).find(|name| exceeds(name, 0))
    }

    fn size_of_several(&self) -> Option<&'static str> {
        self.size.filter(|name| exceeds(name, 1))
    }
}

fn exceeds(name: &str, limit: usize) -> bool {
    variable(name).and_then(|value| value.parse::<usize>().ok()).is_some_and(|value| value > limit)
}

fn setting(name: &str) -> String {
    format!("{name}={}", variable(name).unwrap_or_default())
}

/// This process's place, if a launcher has started it as one of several.
///
/// # Errors
/// If the variables make no sense, or mark the process as one of several and do not give its place.
pub(super) fn place() -> Result<Option<Place>> {
    let mut has_size_of_one = false;
    for launcher in LAUNCHERS.into_iter().filter(Launcher::has_started_this_process) {
        let Some(size) = launcher.size else { continue };
        let place = launcher.place(size)?;
        if place.size != 1 || place.rank != 0 {
            return Ok(Some(place));
        }
        if launcher.may_start_alone {
            return Ok(None);
        }
        has_size_of_one = true;
    }
    for launcher in LAUNCHERS {
        let size = launcher.size_of_several().filter(|_| launcher.sign.is_none());
        // With no size to go by, even the first rank may have partners.
        let may_have_partners =
            launcher.size.is_none() && !has_size_of_one && variable(launcher.rank).is_some();
        let mark = launcher.later_rank().or(size).or(may_have_partners.then_some(launcher.rank));
        if let Some(mark) = mark {
            let why = format!(
                "{} marks this process as one of several, but its rank or their number is missing; set RANK, WORLD_SIZE and LOCAL_RANK, to 0, 1 and 0 if it is to run alone",
                setting(mark)
            );
            return Err(Error::new(ErrorKind::InvalidUse, why));
        }
    }
    Ok(None)
}

/// Whether MPI would find this process's partners.
pub(super) fn can_start_mpi() -> bool {
    LAUNCHERS.iter().any(|launcher| launcher.starts_mpi && variable(launcher.rank).is_some())
}

/// A setting by which any launcher, even an outer one, marks this process as one of several.
pub(crate) fn mark_of_several() -> Option<String> {
    let mark = |launcher: &Launcher| launcher.size_of_several().or_else(|| launcher.later_rank());
    LAUNCHERS.iter().find_map(mark).map(setting)
}

/// For a runtime that is in no job. It prints one line in a process's life, at most.
pub(crate) fn warn_if_one_of_several() {
    static LOOKED: Once = Once::new();
    LOOKED.call_once(|| {
        if let Some(mark) = mark_of_several() {
            crate::runtime::print(format_args!(
                "this runtime is in no job, so it works alone, though {mark} marks its process as one of several; see `Builder::join`"
            ));
        }
    });
}
