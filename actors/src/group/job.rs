//! A job of several processes: which one this is, and how they find each other.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{env, fmt};

use fencework_devices::cuda::nccl::{self, Id, Nccl};
use fencework_topology::Space;

use super::launcher::{self, Launcher, Place};
use super::rendezvous::{self, Board, Rendezvous, fixed_hash};
use super::roll::Roll;
use super::worker::Connect;
use crate::{BoxError, Error, ErrorKind, Result};

/// Names a folder that all processes share.
const FOLDER_VARIABLE: &str = "FENCEWORK_RENDEZVOUS";

type Function = dyn Fn(&str, Option<&[u8]>) -> Result<Vec<u8>, BoxError> + Send + Sync;

#[derive(Clone)]
enum Way {
    Board(Board),
    Function(Arc<Function>),
    Mpi,
    /// The program's own `ncclComm_t`.
    Nccl(usize),
    None(Launcher),
}

/// This process's place among several that each have one device.
///
/// [`Runtime::from_env`](crate::Runtime::from_env) finds it under `torchrun`, `mpirun`, `srun` and other common
/// launchers. With your own, make one and pass it to [`Builder::join`](crate::Builder::join). For each group,
/// its first rank has 128 bytes that the others need, and a job has a way to pass those on.
#[derive(Clone)]
pub struct Job {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// Some launchers do not say.
    local_rank: Option<usize>,
    way: Way,
    identity: String,
}

impl Job {
    /// Process `rank` of `size`, which pass the bytes through files in a `folder` that all can write.
    /// Files of an earlier attempt do no harm, but two jobs at once need two folders.
    pub fn with_folder(rank: usize, size: usize, folder: impl Into<PathBuf>) -> Self {
        Self {
            rank,
            size,
            local_rank: Some(rank),
            way: Way::Board(Board::Folder(folder.into())),
            identity: String::new(),
        }
    }

    /// The same, through a `function`. It gets a key, and on one rank also the bytes, and returns on
    /// each rank the bytes of that key. It may block, and is called from several threads. Keys recur
    /// from one attempt to the next, so it must keep attempts apart itself.
    pub fn with_function(
        rank: usize,
        size: usize,
        function: impl Fn(&str, Option<&[u8]>) -> Result<Vec<u8>, BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self { way: Way::Function(Arc::new(function)), ..Self::with_folder(rank, size, "") }
    }

    /// Process `rank` of `size`, whose world is a communicator of NCCL's that the program already has. Give the
    /// builder that communicator's GPU. The world has every collective, but no messages and no subgroups, which
    /// would need further communicators.
    ///
    /// # Safety
    /// `communicator` is a connected `ncclComm_t` of that rank and size, from the library that fencework loads, and
    /// outlasts the runtime. The program makes no call on it while a collective is pending. If the group is
    /// aborted, so is the communicator, which must then be neither used nor destroyed. If it is a blocking
    /// one, a call that blocks outlasts the group's timeout.
    pub unsafe fn with_nccl(rank: usize, size: usize, communicator: *mut std::ffi::c_void) -> Self {
        Self { way: Way::Nccl(communicator as usize), ..Self::with_folder(rank, size, "") }
    }

    /// Its number among the processes of its machine, by which [`detect`](crate::Builder::detect) picks its GPU.
    /// That is its rank by default, which is right on one machine.
    #[must_use]
    pub fn local_rank(self, local_rank: usize) -> Self {
        Self { local_rank: Some(local_rank), ..self }
    }

    pub(super) fn has_one_communicator(&self) -> bool {
        matches!(self.way, Way::Nccl(_))
    }

    /// The job that a launcher has started this process in, if that has other processes.
    ///
    /// # Errors
    /// [`InvalidUse`](ErrorKind::InvalidUse) if the launcher's variables make no sense, or mark this process
    /// as one of several and do not give its rank and their number.
    pub fn from_env() -> Result<Option<Self>> {
        let get = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
        let Some(Place { launcher, rank, size, local_rank }) = launcher::place()? else {
            return Ok(None);
        };
        let store = get("MASTER_ADDR").zip(get("MASTER_PORT").and_then(|port| port.parse().ok()));
        let way = match (
            get(FOLDER_VARIABLE),
            store.filter(|_| get("TORCHELASTIC_USE_AGENT_STORE").as_deref() == Some("True")),
        ) {
            (Some(folder), _) => Way::Board(Board::Folder(folder.into())),
            (_, Some((host, port))) => Way::Board(Board::Store(host, port)),
            _ if launcher.starts_mpi && cfg!(feature = "mpi") => Way::Mpi,
            _ => Way::None(launcher),
        };
        Ok(Some(Self { rank, size, local_rank, way, identity: launcher.identity() }))
    }

    /// This process's number, from zero.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many processes there are.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Each runtime of a process has groups of its own.
    pub(super) fn numbered(self) -> Self {
        static RUNTIMES: AtomicU64 = AtomicU64::new(0);
        let identity = self.identity.replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
        Self {
            identity: format!("fencework-{identity}-{}", RUNTIMES.fetch_add(1, Ordering::Relaxed)),
            ..self
        }
    }

    /// How `rank` of the `members` connects to the others, from a device whose memory is `space`.
    pub(super) fn connection(
        &self,
        space: Space,
        key: String,
        members: &[usize],
        rank: usize,
    ) -> Result<Connect> {
        let (job, members, key) =
            (self.clone(), members.to_vec(), format!("{}-{key}", self.identity));
        let Space::Gpu(gpu) = space else {
            let is_mpi = cfg!(feature = "mpi") && launcher::can_start_mpi();
            if !is_mpi || matches!(self.way, Way::Board(Board::Store(..))) {
                let why = "host devices in several processes need MPI: build with fencework's feature `mpi` and start with mpirun, or run one process with several host devices";
                return Err(Error::new(ErrorKind::Unsupported, why));
            }
            return Ok(Box::new(move |link| {
                let patience = link.patience;
                link.patiently(move || rendezvous::mpi(&members, job.size, &key, patience))
                    .map(|mpi| mpi as _)
            }));
        };
        if let Way::Nccl(handle) = self.way {
            return Ok(Box::new(move |_| {
                Ok(Box::new(
                    // SAFETY: promised to `with_nccl`. Only the world's collectives ever connect.
                    unsafe { Nccl::borrow(handle, members.len(), gpu) }
                        .map_err(Error::from_backend)?,
                ))
            }));
        }
        if let Way::None(launcher) = self.way {
            let or =
                if launcher.starts_mpi { ", or build with fencework's feature `mpi`" } else { "" };
            let why = format!(
                "under {}, the processes have no way to find each other: set {FOLDER_VARIABLE} to a folder that all share{or}",
                launcher.name
            );
            return Err(Error::new(ErrorKind::Unsupported, why));
        }
        nccl::require().map_err(Error::from_backend)?;
        Ok(Box::new(move |link| {
            let (size, patience, way) = (members.len(), link.patience, job.way.clone());
            let id = link.patiently(move || {
                let own = (rank == 0).then(Id::new).transpose().map_err(Error::from_backend)?;
                let meeting = Rendezvous {
                    key: &key,
                    own: own.as_ref().map(|id| &id.0[..]),
                    rank,
                    size,
                    patience,
                };
                let bytes = match &job.way {
                    Way::Board(Board::Store(host, port)) => meeting.in_store(host, *port),
                    Way::Board(Board::Folder(folder)) => meeting.in_folder(folder),
                    Way::Function(function) => {
                        function(&key, meeting.own).map_err(Error::from_boxed)
                    }
                    _ => meeting.through_mpi(&members, job.size),
                };
                let wrong = |bytes: Vec<u8>| {
                    Error::new(
                        ErrorKind::InvalidUse,
                        format_args!(
                            "the rendezvous gave {} bytes in place of NCCL's 128",
                            bytes.len()
                        ),
                    )
                };
                bytes?.try_into().map(Id).map_err(wrong)
            })?;
            if let Way::Board(board) = way {
                let key = format!("fencework-roll-{:016x}", fixed_hash(id.0));
                link.roll.get_or_init(|| Roll { board, key, rank, size, pause: link.roll_pause });
            }
            Ok(Box::new(Nccl::connect(id, size, &[(gpu, rank)]).map_err(Error::from_backend)?))
        }))
    }

    /// The ordinal of this process's GPU, among so many that it can see.
    pub(crate) fn gpu_among(&self, visible: usize) -> Result<usize> {
        // A launcher that binds GPUs to tasks shows each just its own.
        if visible == 1 {
            return Ok(0);
        }
        let why = match self.local_rank {
            None => format!(
                "this is rank {} of {}, and its launcher does not say which of its machine's {visible} GPUs it is to use; set LOCAL_RANK, or start one process for each GPU with torchrun, or show each only its own",
                self.rank, self.size
            ),
            Some(local_rank)
                if local_rank >= visible
                    && env::var_os(super::registry::SHARING_VARIABLE).is_none() =>
            {
                format!(
                    "this is process {local_rank} of its machine, which has {visible} GPUs; start one process for each GPU"
                )
            }
            Some(local_rank) => return Ok(local_rank % visible),
        };
        Err(Error::new(ErrorKind::InvalidUse, why))
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Job(rank {} of {})", self.rank, self.size)
    }
}
