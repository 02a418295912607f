//! MPI, for host devices in several processes.

macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        match ffi::$function($($argument),*) {
            0 => Ok(()),
            code => Err(Error::Call(format!("{} failed with MPI error {code}", stringify!($function)))),
        }
    };
}

mod connecting;

use std::collections::{BTreeMap, VecDeque};
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};
use std::{ptr, thread};

pub use connecting::initialize;
use half::{bf16, f16};
use mpi::ffi::{self, MPI_Comm, MPI_Request};

use super::{Call, Communicator, Ends, Number, Reduction, Verb, host};
use crate::{Error, Result};

/// MPI counts in an `int`.
const PIECE_BYTES: u64 = 1 << 30;

/// How long a rank that gives up still joins the others, if they turn out to have begun a call that blocks.
const PARTING_TIME: Duration = Duration::from_secs(1);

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
    number: u64,
    /// Of all its messages. MPI may reuse a communicator's context while a stray message is on its way to it.
    tag: c_int,
    requests: Vec<MPI_Request>,
    /// By peer: the target and the size of each receive whose message has not been seen yet.
    unposted: BTreeMap<usize, VecDeque<(u64, u64)>>,
    /// Reductions and broadcasts that wait for the barrier among the `requests`.
    blocking: Vec<Call>,
    scratch: Vec<u8>,
    /// Copies of the messages under way, with where each receive is to land. MPI cannot take one
    /// back, so it is never given memory that an abort would release.
    staged: Vec<(Vec<u8>, Option<u64>)>,
    /// It is present while calls are under way.
    in_use: Option<connecting::Use>,
    is_closed: bool,
}

// SAFETY: MPI runs with `MPI_THREAD_MULTIPLE`.
unsafe impl Send for Mpi {}

impl Mpi {
    /// Blocks until all `members`, which are ranks of the job, have called it with the same `key`. It returns
    /// `None` if they have not within `patience`.
    pub fn connect(
        members: &[usize],
        job_size: usize,
        key: u64,
        patience: Duration,
    ) -> Result<Option<Self>> {
        let number = connecting::next_number();
        let Some(communicator) = connecting::connect(number, members, job_size, key, patience)?
        else {
            return Ok(None);
        };
        let mut rank = 0;
        // SAFETY: the communicator has just been made.
        unsafe { call!(MPI_Comm_rank(communicator, &mut rank)) }?;
        Ok(Some(Self {
            communicator,
            rank: rank as usize,
            size: members.len(),
            number,
            tag: connecting::tag_of(key),
            requests: Vec::new(),
            unposted: BTreeMap::new(),
            blocking: Vec::new(),
            scratch: Vec::new(),
            staged: Vec::new(),
            in_use: None,
            is_closed: false,
        }))
    }

    /// # Safety
    /// As for [`Communicator::start`].
    unsafe fn send(&mut self, peer: usize, source: u64, bytes: u64) -> Result<()> {
        // SAFETY: the caller vouches for the memory, and the copy is kept until the request has ended.
        unsafe {
            let staged = std::slice::from_raw_parts(source as *const u8, bytes as usize).to_vec();
            let copy = staged.as_ptr().cast();
            self.staged.push((staged, None));
            let mut request = ffi::RSMPI_REQUEST_NULL;
            call!(MPI_Isend(
                copy,
                bytes as c_int,
                ffi::RSMPI_UINT8_T,
                peer as c_int,
                self.tag,
                self.communicator,
                &mut request
            ))?;
            self.requests.push(request);
        }
        Ok(())
    }

    /// The size of the next message from `peer`, if that has begun to come.
    fn probe(&self, peer: usize) -> Result<Option<u64>> {
        let mut status = MaybeUninit::uninit();
        let mut has_come = 0;
        let mut bytes = 0;
        // SAFETY: the first call fills the status if it finds a message.
        unsafe {
            call!(MPI_Iprobe(
                peer as c_int,
                self.tag,
                self.communicator,
                &mut has_come,
                status.as_mut_ptr()
            ))?;
            if has_come == 0 {
                return Ok(None);
            }
            call!(MPI_Get_count(status.as_ptr(), ffi::RSMPI_UINT8_T, &mut bytes))?;
        }
        Ok(Some(bytes as u64))
    }

    /// Posts each receive whose message has come and has the right size. Open MPI writes all of a message
    /// that is too long, past the end of its receive, so none is posted before its message has been measured.
    fn post_receives(&mut self) -> Result<()> {
        for (peer, mut receives) in std::mem::take(&mut self.unposted) {
            while let Some(&(target, bytes)) = receives.front()
                && self.probe(peer)? == Some(bytes)
            {
                self.receive(peer, target, bytes)?;
                receives.pop_front();
            }
            if !receives.is_empty() {
                self.unposted.insert(peer, receives);
            }
        }
        Ok(())
    }

    /// The next message from `peer` has this size.
    fn receive(&mut self, peer: usize, target: u64, bytes: u64) -> Result<()> {
        let mut landing = target as *mut u8;
        if !self.scratch.as_ptr_range().contains(&landing.cast_const()) {
            let mut staged = vec![0u8; bytes as usize];
            landing = staged.as_mut_ptr();
            self.staged.push((staged, Some(target)));
        }
        // SAFETY: the memory is ours, is as long as the message, and is kept until the request has ended.
        unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            call!(MPI_Irecv(
                landing.cast(),
                bytes as c_int,
                ffi::RSMPI_UINT8_T,
                peer as c_int,
                self.tag,
                self.communicator,
                &mut request
            ))?;
            self.requests.push(request);
        }
        Ok(())
    }

    /// Reductions and broadcasts block, which is faster and needs no copy. Nothing can stop such a call, so
    /// they wait for a barrier, which a rank that has given up never joins.
    fn put_off(&mut self, call: Call) -> Result<()> {
        if self.blocking.is_empty() {
            // SAFETY: the communicator is ours.
            unsafe {
                let mut request = ffi::RSMPI_REQUEST_NULL;
                call!(MPI_Ibarrier(self.communicator, &mut request))?;
                self.requests.push(request);
            }
        }
        self.blocking.push(call);
        Ok(())
    }

    /// # Safety
    /// As for [`Communicator::start`].
    unsafe fn call_and_wait(&self, Call { verb, ends, bytes }: Call) -> Result<()> {
        let target = ends.receive as *mut u8;
        // SAFETY: the caller vouches for the memory.
        unsafe {
            match verb {
                Verb::AllReduce(how) => self.reduce(how, None, ends, bytes),
                Verb::Reduce(how, root) => self.reduce(how, Some(root), ends, bytes),
                Verb::Broadcast(root) => {
                    if root == self.rank && ends.send != ends.receive {
                        ptr::copy_nonoverlapping(ends.send as *const u8, target, bytes as usize);
                    }
                    let byte = ffi::RSMPI_UINT8_T;
                    call!(MPI_Bcast(
                        target.cast(),
                        bytes as c_int,
                        byte,
                        root as c_int,
                        self.communicator
                    ))
                }
                _ => unreachable!("it says that it has no shares, and messages do not block"),
            }
        }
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
        self.in_use = Some(connecting::Use::begin()?);
        for &(_, Call { verb, ends, bytes }) in calls {
            for at in (0..bytes).step_by(PIECE_BYTES as usize) {
                let ends = Ends { send: ends.send + at, receive: ends.receive + at };
                let bytes = PIECE_BYTES.min(bytes - at);
                match verb {
                    // SAFETY: the same contract.
                    Verb::Send(peer) => unsafe { self.send(peer, ends.send, bytes) }?,
                    Verb::Receive(peer) => {
                        self.unposted.entry(peer).or_default().push_back((ends.receive, bytes));
                    }
                    _ => self.put_off(Call { verb, ends, bytes })?,
                }
            }
        }
        Ok(())
    }

    fn is_started(&mut self) -> Result<bool> {
        Ok(true)
    }

    fn is_done(&mut self) -> Result<bool> {
        self.post_receives()?;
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
        if is_done == 0 || !self.unposted.is_empty() {
            return Ok(false);
        }
        self.requests.clear();
        for (staged, target) in self.staged.drain(..) {
            if let Some(at) = target {
                // SAFETY: the memory is still the call's own.
                unsafe { ptr::copy_nonoverlapping(staged.as_ptr(), at as *mut u8, staged.len()) };
            }
        }
        for call in std::mem::take(&mut self.blocking) {
            // SAFETY: as above.
            unsafe { self.call_and_wait(call) }?;
        }
        self.in_use = None;
        Ok(true)
    }

    fn scratch(&mut self, bytes: usize) -> Result<*mut u8> {
        self.scratch.resize(bytes, 0);
        Ok(self.scratch.as_mut_ptr())
    }

    fn has_shares(&self) -> bool {
        false
    }

    fn close(mut self: Box<Self>) {
        let Ok(_in_use) = connecting::Use::begin() else { return };
        // SAFETY: it is ours, and has no call under way.
        self.is_closed = unsafe { call!(MPI_Comm_free(&mut self.communicator)) }.is_ok();
    }
}

/// MPI cannot take a call back, so the communicator is left as it is, with any memory that a call may touch.
impl Drop for Mpi {
    fn drop(&mut self) {
        if self.is_closed {
            return;
        }
        connecting::note_given_up(self.number);
        let start = Instant::now();
        while !self.blocking.is_empty()
            && start.elapsed() < PARTING_TIME
            && self.is_done() == Ok(false)
        {
            thread::yield_now();
        }
        if !self.requests.is_empty() {
            std::mem::forget((std::mem::take(&mut self.scratch), std::mem::take(&mut self.staged)));
        }
    }
}
