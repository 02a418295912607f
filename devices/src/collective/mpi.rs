//! MPI, for host devices in several processes.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Barrier, OnceLock, mpsc};
use std::{ptr, thread};

use half::{bf16, f16};
use mpi::ffi::{self, MPI_Comm, MPI_Request};
use mpi::{Threading, environment};

use super::{Call, Communicator, Ends, Number, Reduction, Verb, host};
use crate::{Error, Result};

/// MPI counts in an `int`.
const PIECE_BYTES: u64 = 1 << 30;

/// MPI cannot take a call back, so after one has been given up, no other is made.
static IS_BROKEN: AtomicBool = AtomicBool::new(false);

/// It also keeps the process from waiting for the others when it exits, so that its launcher ends them.
fn give_up() {
    IS_BROKEN.store(true, Ordering::Relaxed);
}

macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        match ffi::$function($($argument),*) {
            0 => Ok(()),
            code => Err(Error::Call(format!("{} failed with MPI error {code}", stringify!($function)))),
        }
    };
}

/// Starts MPI, unless the program has. It must end on the thread that started it.
fn initialize() -> Result<()> {
    static ENDING: Barrier = Barrier::new(2);
    extern "C" fn at_exit() {
        if !IS_BROKEN.load(Ordering::Relaxed) {
            ENDING.wait();
            ENDING.wait();
        }
    }
    static THREADING: OnceLock<Option<Threading>> = OnceLock::new();
    let threading = THREADING.get_or_init(|| {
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
        thread::Builder::new().name("fencework-mpi".into()).spawn(own).ok()?;
        reported.recv().ok()
    });
    match threading {
        _ if IS_BROKEN.load(Ordering::Relaxed) => {
            Err(Error::Unsupported("MPI cannot go on after a failure; restart the job".into()))
        }
        Some(Threading::Multiple) => Ok(()),
        _ => Err(Error::Unavailable("MPI must run with MPI_THREAD_MULTIPLE".into())),
    }
}

/// `MPI_IN_PLACE`, a macro that the bindings lack. It is 1 in Open MPI, whose handles are pointers,
/// and -1 in MPICH and its kin, whose handles are integers.
fn in_place() -> *const c_void {
    ptr::without_provenance(if size_of::<MPI_Comm>() == size_of::<c_int>() {
        usize::MAX
    } else {
        1
    })
}

/// One rank of a communicator of our own.
pub struct Mpi {
    communicator: MPI_Comm,
    rank: usize,
    size: usize,
    requests: Vec<MPI_Request>,
    scratch: Vec<u8>,
    /// Copies of the messages under way, with where each receive is to land. MPI cannot take one
    /// back, so it is never given memory that an abort would release.
    staged: Vec<(Vec<u8>, Option<u64>)>,
    is_closed: bool,
}

// SAFETY: MPI runs with `MPI_THREAD_MULTIPLE`.
unsafe impl Send for Mpi {}

impl Mpi {
    /// Blocks until all `members`, which are ranks of the job, have called it with the same `tag`.
    pub fn connect(members: &[usize], job_size: usize, tag: u16) -> Result<Self> {
        initialize()?;
        let members = Vec::from_iter(members.iter().map(|&member| member as c_int));
        // SAFETY: MPI has started, and each handle is made before it is used.
        unsafe {
            let (mut world, mut group, mut communicator) =
                (ffi::RSMPI_GROUP_NULL, ffi::RSMPI_GROUP_NULL, ffi::RSMPI_COMM_NULL);
            let (mut found, mut rank) = (0, 0);
            call!(MPI_Comm_size(ffi::RSMPI_COMM_WORLD, &mut found))?;
            if found as usize != job_size {
                let why = format!(
                    "the launcher has started {job_size} processes, but MPI sees {found}; use this MPI's own mpirun, or srun --mpi=pmix"
                );
                return Err(Error::Unavailable(why));
            }
            call!(MPI_Comm_group(ffi::RSMPI_COMM_WORLD, &mut world))?;
            call!(MPI_Group_incl(world, members.len() as c_int, members.as_ptr(), &mut group))?;
            call!(MPI_Comm_create_group(
                ffi::RSMPI_COMM_WORLD,
                group,
                c_int::from(tag >> 1),
                &mut communicator
            ))?;
            call!(MPI_Group_free(&mut group)).and(call!(MPI_Group_free(&mut world)))?;
            call!(MPI_Comm_set_errhandler(communicator, ffi::RSMPI_ERRORS_RETURN))?;
            call!(MPI_Comm_rank(communicator, &mut rank))?;
            let (requests, scratch) = (Vec::new(), Vec::new());
            Ok(Self {
                communicator,
                rank: rank as usize,
                size: members.len(),
                requests,
                scratch,
                staged: Vec::new(),
                is_closed: false,
            })
        }
    }

    /// A reduction or a broadcast blocks, which is faster, since every rank is known to have come.
    ///
    /// # Safety
    /// As for [`Communicator::start`].
    unsafe fn call(&mut self, verb: Verb, ends: Ends, bytes: u64) -> Result<()> {
        let (Self { communicator, rank, .. }, count) = (&*self, bytes as c_int);
        let (communicator, send, receive) =
            (*communicator, ends.send as *const c_void, ends.receive as *mut c_void);
        // SAFETY: the caller vouches for the memory.
        unsafe {
            let (byte, mut request) = (ffi::RSMPI_UINT8_T, ffi::RSMPI_REQUEST_NULL);
            match verb {
                Verb::AllReduce(how) => self.reduce(how, None, ends, bytes)?,
                Verb::Reduce(how, root) => self.reduce(how, Some(root), ends, bytes)?,
                Verb::Broadcast(root) => {
                    if root == *rank && ends.send != ends.receive {
                        ptr::copy_nonoverlapping(send, receive, bytes as usize);
                    }
                    call!(MPI_Bcast(receive, count, byte, root as c_int, communicator))?;
                }
                Verb::Send(peer) => {
                    let staged =
                        std::slice::from_raw_parts(send.cast::<u8>(), bytes as usize).to_vec();
                    let source = staged.as_ptr().cast();
                    self.staged.push((staged, None));
                    call!(MPI_Isend(
                        source,
                        count,
                        byte,
                        peer as c_int,
                        0,
                        communicator,
                        &mut request
                    ))?
                }
                Verb::Receive(peer) => {
                    let mut target = receive;
                    if !self.scratch.as_ptr_range().contains(&receive.cast_const().cast()) {
                        let mut staged = vec![0u8; bytes as usize];
                        target = staged.as_mut_ptr().cast();
                        self.staged.push((staged, Some(ends.receive)));
                    }
                    call!(MPI_Irecv(
                        target,
                        count,
                        byte,
                        peer as c_int,
                        0,
                        communicator,
                        &mut request
                    ))?
                }
                Verb::AllGather | Verb::ReduceScatter(_) => {
                    unreachable!("it says that it has no shares")
                }
            }
            self.requests.push(request);
        }
        Ok(())
    }
}

/// Reductions, to every rank if there is no root.
impl Mpi {
    /// Small types are widened: MPI has no floats of 16 bits, and Open MPI's sums of bytes saturate.
    ///
    /// # Safety
    /// As for [`Communicator::start`].
    unsafe fn reduce(
        &self,
        how: (Number, Reduction),
        root: Option<usize>,
        ends: Ends,
        bytes: u64,
    ) -> Result<()> {
        let (len, is_target) =
            ((bytes / how.0.bytes()) as usize, root.is_none_or(|root| root == self.rank));
        let sums = [ends.receive].into_iter();
        // SAFETY: the target has the sums when this is called.
        let divide =
            || unsafe { host::reduce_among(self.size, how, sums.clone(), sums.clone(), bytes) };
        macro_rules! widened {
            ($narrow:ty, $wide:ty, $number:ident, $back:expr) => {{
                let source = std::slice::from_raw_parts(ends.send as *const $narrow, len);
                let mut wide = Vec::from_iter(source.iter().map(|&value| <$wide>::from(value)));
                let at = wide.as_mut_ptr() as u64;
                // Integers wrap before an average divides them, as in the other engines.
                let is_divided_later = how.1 == Reduction::Avg && Number::$number != Number::F32;
                self.reduce(
                    (Number::$number, if is_divided_later { Reduction::Sum } else { how.1 }),
                    root,
                    Ends { send: at, receive: at },
                    4 * len as u64,
                )?;
                if is_target {
                    let target = std::slice::from_raw_parts_mut(ends.receive as *mut $narrow, len);
                    target
                        .iter_mut()
                        .zip(wide.into_iter().map($back))
                        .for_each(|(target, value)| *target = value);
                    is_divided_later.then(divide);
                }
                return Ok(());
            }};
        }
        // SAFETY: MPI has started, and the caller vouches for the memory.
        unsafe {
            let kind = match how.0 {
                Number::F16 => widened!(f16, f32, F32, f16::from_f32),
                Number::Bf16 => widened!(bf16, f32, F32, bf16::from_f32),
                Number::I8 => widened!(i8, i32, I32, |value| value as i8),
                Number::U8 => widened!(u8, u32, U32, |value| value as u8),
                Number::I32 => ffi::RSMPI_INT32_T,
                Number::U32 => ffi::RSMPI_UINT32_T,
                Number::I64 => ffi::RSMPI_INT64_T,
                Number::U64 => ffi::RSMPI_UINT64_T,
                Number::F32 => ffi::RSMPI_FLOAT,
                Number::F64 => ffi::RSMPI_DOUBLE,
            };
            let operation = match how.1 {
                Reduction::Sum | Reduction::Avg => ffi::RSMPI_SUM,
                Reduction::Product => ffi::RSMPI_PROD,
                Reduction::Max => ffi::RSMPI_MAX,
                Reduction::Min => ffi::RSMPI_MIN,
            };
            let source =
                if is_target && ends.send == ends.receive { in_place() } else { ends.send as _ };
            let (target, count) =
                (if is_target { ends.receive } else { 0 } as *mut c_void, len as c_int);
            match root {
                None => {
                    call!(MPI_Allreduce(source, target, count, kind, operation, self.communicator))
                }
                Some(root) => call!(MPI_Reduce(
                    source,
                    target,
                    count,
                    kind,
                    operation,
                    root as c_int,
                    self.communicator
                )),
            }?;
            if is_target && how.1 == Reduction::Avg {
                divide();
            }
        }
        Ok(())
    }
}

impl Communicator for Mpi {
    unsafe fn start(&mut self, calls: &[(usize, Call)]) -> Result<()> {
        initialize()?;
        for &(_, Call { verb, ends, bytes }) in calls {
            for at in (0..bytes).step_by(PIECE_BYTES as usize) {
                let ends = Ends { send: ends.send + at, receive: ends.receive + at };
                // SAFETY: the same contract.
                unsafe { self.call(verb, ends, PIECE_BYTES.min(bytes - at)) }?;
            }
        }
        Ok(())
    }

    fn is_started(&mut self) -> Result<bool> {
        Ok(true)
    }

    fn is_done(&mut self) -> Result<bool> {
        initialize()?;
        let mut is_done = 0;
        // SAFETY: the requests are ours.
        unsafe {
            call!(MPI_Testall(
                self.requests.len() as c_int,
                self.requests.as_mut_ptr(),
                &mut is_done,
                ffi::RSMPI_STATUSES_IGNORE
            ))
        }?;
        if is_done != 0 {
            self.requests.clear();
            for (staged, target) in self.staged.drain(..) {
                // SAFETY: the memory is still the call's own.
                target.inspect(|&at| unsafe {
                    ptr::copy_nonoverlapping(staged.as_ptr(), at as *mut u8, staged.len())
                });
            }
        }
        Ok(is_done != 0)
    }

    fn scratch(&mut self, bytes: usize) -> Result<*mut u8> {
        self.scratch.resize(bytes, 0);
        Ok(self.scratch.as_mut_ptr())
    }

    fn has_shares(&self) -> bool {
        false
    }

    fn close(mut self: Box<Self>) {
        // SAFETY: it is ours, and has no call under way.
        self.is_closed = initialize()
            .and_then(|()| unsafe { call!(MPI_Comm_free(&mut self.communicator)) })
            .is_ok();
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        if !self.is_closed {
            give_up();
            std::mem::forget((std::mem::take(&mut self.scratch), std::mem::take(&mut self.staged)));
        }
    }
}
