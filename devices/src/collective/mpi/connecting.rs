//! Starting and ending MPI, and making a group's communicator.
//!
//! Making one blocks until all members have come, and in Open MPI it holds up every later one meanwhile.
//! So the members first meet by messages, which they can stop waiting for.

use std::collections::HashSet;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Barrier, Mutex, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use mpi::ffi::{self, MPI_Comm};
use mpi::{Threading, environment};

use crate::{Error, Result};

const PAUSE: Duration = Duration::from_millis(1);
/// A note says that its sender is ready to make a communicator, or takes that back.
const READY: c_int = 0;
const WITHDRAWN: c_int = 1;

/// Communicators are numbered from 1, as they begin to connect.
static NUMBERED: AtomicU64 = AtomicU64::new(0);
/// The highest number of one that was given up, and of one that all of the job's processes connected.
static GIVEN_UP: AtomicU64 = AtomicU64::new(0);
static CONNECTED_BY_ALL: AtomicU64 = AtomicU64::new(0);

/// Whether no communicator has been given up since all processes were last known to be in step.
fn is_in_step() -> bool {
    GIVEN_UP.load(Ordering::Relaxed) < CONNECTED_BY_ALL.load(Ordering::Relaxed).max(1)
}

/// Gives a communicator its number.
pub(super) fn next_number() -> u64 {
    NUMBERED.fetch_add(1, Ordering::Relaxed) + 1
}

pub(super) fn note_given_up(number: u64) {
    GIVEN_UP.fetch_max(number, Ordering::Relaxed);
}

/// How many communicators have calls under way, or `ENDED` once the process has begun to end MPI.
static USES: AtomicU64 = AtomicU64::new(0);
const ENDED: u64 = u64::MAX;

/// Keeps the process from ending MPI while calls are under way.
pub(super) struct Use(());

impl Use {
    pub fn begin() -> Result<Self> {
        USES.try_update(Ordering::SeqCst, Ordering::SeqCst, |uses| uses.checked_add(1))
            .map(|_| Self(()))
            .map_err(|_| Error::Unavailable("the process is exiting, and has ended MPI".into()))
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        USES.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Starts MPI, unless the program has. It ends when the process exits, on the thread that started it.
pub fn initialize() -> Result<()> {
    static ENDING: Barrier = Barrier::new(2);
    extern "C" fn at_exit() {
        // Ending MPI waits for the others. After a failure, or with a call under way, the process just exits,
        // so that its launcher ends them.
        if is_in_step()
            && USES.compare_exchange(0, ENDED, Ordering::SeqCst, Ordering::SeqCst).is_ok()
        {
            // A thread that still waits for a group to form must make no further call.
            std::mem::forget(LOBBY.lock());
            ENDING.wait();
            ENDING.wait();
        }
    }
    static THREADING: Mutex<Option<Threading>> = Mutex::new(None);
    let mut threading = THREADING.lock().unwrap_or_else(PoisonError::into_inner);
    if threading.is_none() {
        let (report, reported) = mpsc::channel();
        let own = move || {
            let universe = mpi::initialize_with_threading(Threading::Multiple);
            // SAFETY: the handler only waits for this thread.
            universe.iter().for_each(|_| _ = unsafe { libc::atexit(at_exit) });
            _ = report.send(environment::threading_support());
            if universe.is_some() {
                ENDING.wait();
                drop(universe);
                ENDING.wait();
            }
        };
        thread::Builder::new()
            .name("fencework-mpi".into())
            .spawn(own)
            .map_err(|why| Error::Unavailable(format!("cannot start a thread for MPI: {why}")))?;
        *threading = reported.recv().ok();
    }
    match *threading {
        Some(Threading::Multiple) => Ok(()),
        _ => Err(Error::Unavailable("MPI must run with MPI_THREAD_MULTIPLE".into())),
    }
}

/// Where this process meets the others.
struct Lobby {
    /// Of all processes. It keeps our notes apart from the program's own messages.
    communicator: MPI_Comm,
    rank: c_int,
    /// The key of each group, with each process that is ready to make it.
    ready: HashSet<(u64, c_int)>,
}

// SAFETY: MPI runs with `MPI_THREAD_MULTIPLE`.
unsafe impl Send for Lobby {}

static LOBBY: Mutex<Option<Lobby>> = Mutex::new(None);

impl Lobby {
    /// The first use blocks until every process has come, as the start of MPI does.
    fn with<T>(job_size: usize, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let mut lobby = LOBBY.lock().unwrap_or_else(PoisonError::into_inner);
        let mut has_ended = 0;
        // SAFETY: this may be asked at any time.
        unsafe { call!(MPI_Finalized(&mut has_ended)) }?;
        if has_ended != 0 {
            return Err(Error::Unavailable("the program has ended MPI".into()));
        }
        match &mut *lobby {
            Some(lobby) => work(lobby),
            None => work(lobby.insert(Self::open(job_size)?)),
        }
    }

    fn open(job_size: usize) -> Result<Self> {
        let mut found = 0;
        let mut rank = 0;
        // SAFETY: MPI has started.
        unsafe {
            call!(MPI_Comm_size(ffi::RSMPI_COMM_WORLD, &mut found))?;
            call!(MPI_Comm_rank(ffi::RSMPI_COMM_WORLD, &mut rank))?;
        }
        if found as usize != job_size {
            let why = format!(
                "the launcher has started {job_size} processes, but MPI sees {found}; use this MPI's own mpirun, or srun --mpi=pmix"
            );
            return Err(Error::Unavailable(why));
        }
        let communicator = create(&Vec::from_iter(0..found), 0)?;
        Ok(Self { communicator, rank, ready: HashSet::new() })
    }

    fn tell(&self, process: c_int, key: u64, note: c_int) -> Result<()> {
        let key = std::ptr::from_ref(&key).cast();
        // SAFETY: the call has read the key when it returns.
        unsafe { call!(MPI_Send(key, 1, ffi::RSMPI_UINT64_T, process, note, self.communicator)) }
    }

    /// Takes in all notes that have come, for whichever group.
    fn read_notes(&mut self) -> Result<()> {
        loop {
            let mut status = MaybeUninit::<ffi::MPI_Status>::uninit();
            let mut has_come = 0;
            let mut key = 0u64;
            // SAFETY: the probe fills the status if it finds a note, and each note is one key.
            let status = unsafe {
                call!(MPI_Iprobe(
                    ffi::RSMPI_ANY_SOURCE,
                    ffi::RSMPI_ANY_TAG,
                    self.communicator,
                    &mut has_come,
                    status.as_mut_ptr()
                ))?;
                if has_come == 0 {
                    return Ok(());
                }
                let status = status.assume_init();
                call!(MPI_Recv(
                    std::ptr::from_mut(&mut key).cast(),
                    1,
                    ffi::RSMPI_UINT64_T,
                    status.MPI_SOURCE,
                    status.MPI_TAG,
                    self.communicator,
                    ffi::RSMPI_STATUS_IGNORE
                ))?;
                status
            };
            if status.MPI_TAG == READY {
                self.ready.insert((key, status.MPI_SOURCE));
            } else {
                self.ready.remove(&(key, status.MPI_SOURCE));
            }
        }
    }

    /// Whether all these processes are ready. If so, their notes are used up.
    fn take_ready(&mut self, key: u64, processes: &[c_int]) -> Result<bool> {
        self.read_notes()?;
        let are_ready = processes.iter().all(|&process| self.ready.contains(&(key, process)));
        if are_ready {
            for &process in processes {
                self.ready.remove(&(key, process));
            }
        }
        Ok(are_ready)
    }
}

/// Whether all `members` have come within `patience`. The others tell the first, which answers once all have.
fn meet(members: &[c_int], job_size: usize, key: u64, patience: Duration) -> Result<bool> {
    let start = Instant::now();
    let (first, others) = members.split_at(1);
    let is_first = Lobby::with(job_size, |lobby| Ok(lobby.rank == first[0]))?;
    let partners = if is_first { others } else { first };
    let tell_partners = |note| {
        Lobby::with(job_size, |lobby| {
            partners.iter().try_for_each(|&partner| lobby.tell(partner, key, note))
        })
    };
    if !is_first {
        tell_partners(READY)?;
    }
    while !Lobby::with(job_size, |lobby| lobby.take_ready(key, partners))? {
        if start.elapsed() > patience {
            return tell_partners(WITHDRAWN).map(|()| false);
        }
        thread::sleep(PAUSE);
    }
    if is_first {
        tell_partners(READY)?;
    }
    Ok(true)
}

/// Blocks until all `members` have called it with the same `tag`.
fn create(members: &[c_int], tag: c_int) -> Result<MPI_Comm> {
    // SAFETY: MPI has started, and each handle is made before it is used.
    unsafe {
        let mut world = ffi::RSMPI_GROUP_NULL;
        let mut group = ffi::RSMPI_GROUP_NULL;
        let mut communicator = ffi::RSMPI_COMM_NULL;
        call!(MPI_Comm_group(ffi::RSMPI_COMM_WORLD, &mut world))?;
        call!(MPI_Group_incl(world, members.len() as c_int, members.as_ptr(), &mut group))?;
        call!(MPI_Comm_create_group(ffi::RSMPI_COMM_WORLD, group, tag, &mut communicator))?;
        call!(MPI_Group_free(&mut group)).and(call!(MPI_Group_free(&mut world)))?;
        call!(MPI_Comm_set_errhandler(communicator, ffi::RSMPI_ERRORS_RETURN))?;
        Ok(communicator)
    }
}

/// A group's tag, from its key. Every MPI has tags of 15 bits.
pub(super) fn tag_of(key: u64) -> c_int {
    (key % (1 << 15)) as c_int
}

/// Makes communicator `number`, unless some of its `members` do not come within `patience`.
pub(super) fn connect(
    number: u64,
    members: &[usize],
    job_size: usize,
    key: u64,
    patience: Duration,
) -> Result<Option<MPI_Comm>> {
    initialize()?;
    let members = Vec::from_iter(members.iter().map(|&member| member as c_int));
    if !meet(&members, job_size, key, patience)? {
        note_given_up(number);
        return Ok(None);
    }
    let communicator = create(&members, tag_of(key))?;
    if members.len() == job_size {
        CONNECTED_BY_ALL.fetch_max(number, Ordering::Relaxed);
    }
    Ok(Some(communicator))
}
