//! Where work is submitted, and what it waits for besides its buffers.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::device::DeviceHandle;
use crate::graph::{Action, Body, recording};
use crate::ledger::{Call, Class, DeviceState, Terms};
use crate::mailbox::Payload;
use crate::work::{End, Issue, Nothing, Progress, Work};
use crate::{Backend, Device, Error, ErrorKind, Fence, Result, Semaphore, Variable};

/// Values that operations keep alive.
pub(crate) type Kept = Arc<dyn Send + Sync>;

/// A place to submit operations: a [`Device`] or a [`Stream`], both of which dereference to this,
/// or what [`after`](Self::after) and [`keep`](Self::keep) make of one.
///
/// An operation returns at once, with a [`Fence`]. It takes effect as if all operations ran one at
/// a time, in the order submitted: it waits for earlier ones that write what it reads or that use
/// what it writes, on any device. Its arguments are borrowed for the call alone, and may be dropped
/// right after it. A call waits for earlier work only while its stream is [full](crate::Builder::queue_depth).
/// A kernel's first call on a GPU also compiles it.
///
/// If an operation fails, the ranges that it writes are poisoned. Operations that read them are
/// skipped and fail with the same error, until something overwrites those ranges.
///
/// # Errors
/// Every operation returns misuse at once, and then changes nothing: an argument on the
/// [wrong device](ErrorKind::WrongDevice), a read of [unwritten](ErrorKind::Unwritten) memory, or a
/// call [from inside a kernel](ErrorKind::InvalidUse), [after shutdown](ErrorKind::ShutDown) or
/// [on a stream that stays full](ErrorKind::Stalled).
#[derive(Clone)]
pub struct Queue {
    pub(crate) handle: Arc<DeviceHandle>,
    pub(crate) terms: Terms,
    /// Keeps the lane in `terms` from going to another stream.
    stream: Option<Arc<StreamLease>>,
}

impl Queue {
    pub(crate) fn new(handle: Arc<DeviceHandle>) -> Self {
        Self { handle, terms: Terms::default(), stream: None }
    }

    /// The device that runs this queue's operations.
    pub fn device(&self) -> Device {
        Device::from_handle(Arc::clone(&self.handle))
    }

    /// What runs this queue's operations.
    #[inline]
    pub fn backend(&self) -> Backend {
        self.handle.backend
    }

    /// A queue whose operations also wait for `fence`, and are skipped if it fails. A kernel that
    /// waits holds up the later operations of its stream.
    ///
    /// ```
    /// # fn main() -> fencework::Result<()> {
    /// let rt = fencework::Runtime::host(2)?;
    /// let (d0, d1) = (rt.device(0)?, rt.device(1)?);
    /// let first = d0.host((), |()| print!("one, "))?;
    /// d1.after(&first).host((), |()| println!("two"))?.wait()?;
    /// assert!(first.poll().is_some());
    /// # Ok(()) }
    /// ```
    #[must_use = "only operations on the returned queue wait"]
    pub fn after(&self, fence: impl Into<Fence>) -> Self {
        let (mut queue, fence) = (self.clone(), fence.into());
        let after = &mut queue.terms.after;
        *after = if after.is_empty() { fence } else { Fence::all([std::mem::take(after), fence]) };
        queue
    }

    /// A queue whose operations keep `value` alive until they have ended, in success or failure.
    /// It is then dropped on a helper thread, or with the returned queue if that lives longer.
    #[must_use = "only operations on the returned queue keep the value"]
    pub fn keep(&self, value: impl Send + 'static) -> Self {
        let mut queue = self.clone();
        // The lock is never taken: it makes any `Send` value shareable.
        queue.terms.kept = Some(Arc::new((Mutex::new(value), queue.terms.kept.take())));
        queue
    }

    /// An empty operation on this stream, or on the device's compute stream. Its fence resolves
    /// once the stream's earlier operations have ended, but does not carry their failures.
    ///
    /// # Errors
    /// See [`Queue`].
    #[track_caller]
    pub fn barrier(&self) -> Result<Fence> {
        self.submit(Call::new("barrier", Class::Compute, &[]), Nothing)
    }

    /// Raises `semaphore` to `value` once the earlier operations of this stream, or of the device's
    /// compute stream, have ended. If a fence given to [`after`](Self::after) fails, or this is cancelled,
    /// or the device is lost, the semaphore fails instead.
    ///
    /// # Errors
    /// See [`Queue`]. The fence fails if `value` is then not above the semaphore's.
    #[track_caller]
    pub fn signal(&self, semaphore: &Semaphore, value: impl Into<Variable<u64>>) -> Result<Fence> {
        if !Arc::ptr_eq(&semaphore.0.timeline.home, &self.handle.state.home) {
            return Err(Error::here(
                ErrorKind::WrongDevice,
                "the semaphore belongs to another runtime",
            ));
        }
        let (call, value) = (Call::new("signal", Class::Compute, &[]), value.into());
        if recording::is_active() {
            recording::note_value(value);
            return recording::add(
                self,
                &self.handle.state,
                &call,
                Action::Signal(semaphore.clone()),
            );
        }
        let (value, signals) = (value.plain()?, &self.handle.owner.core.signals);
        self.submit(call, Signal(semaphore.clone(), value))
            .inspect(|fence| signals.note(&semaphore.0.timeline, value, fence))
    }

    /// A fence that resolves once this queue can take `operations` more, with `staged_bytes` of
    /// uploads and reads among them, without blocking. Async code awaits it before it submits. It
    /// reserves nothing, so another thread may take the room first. For a device, it covers the
    /// compute stream and all the copy streams.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// let device = fencework::Runtime::builder().queue_depth(8).build()?.device(0)?;
    /// let mut x = device.alloc::<u8>(4)?;
    /// for round in 0..100 {
    ///     device.room(2, 4)?.await?;
    ///     device.write(&[round; 4], &mut x)?;
    ///     device.host(&mut x, |x| x[0] += 1)?;
    /// }
    /// assert_eq!(x.read()?.await?, [100, 99, 99, 99]);
    /// # Ok::<(), fencework::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`InvalidUse`](ErrorKind::InvalidUse) if `operations` is above the queue depth.
    #[track_caller]
    pub fn room(&self, operations: usize, staged_bytes: u64) -> Result<Fence> {
        self.handle.state.room(self.terms.lane, operations, staged_bytes)
    }

    /// This queue's terms, but on no stream.
    pub(crate) fn off_stream(&self) -> Self {
        Self {
            handle: Arc::clone(&self.handle),
            terms: Terms { lane: None, ..self.terms.clone() },
            stream: None,
        }
    }

    /// This queue, or else one with its terms on the device `handle`.
    pub(crate) fn on(&self, handle: &Arc<DeviceHandle>) -> Self {
        if Arc::ptr_eq(handle, &self.handle) {
            self.clone()
        } else {
            Self { handle: Arc::clone(handle), ..self.off_stream() }
        }
    }

    /// This queue's stream, with no further terms.
    pub(crate) fn bare(&self) -> Self {
        Self { terms: Terms { lane: self.terms.lane, ..Terms::default() }, ..self.clone() }
    }

    /// This queue's stream, with what `other` waits for and keeps.
    pub(crate) fn with_terms_of(&self, other: &Self) -> Self {
        Self { terms: Terms { lane: self.terms.lane, ..other.terms.clone() }, ..self.clone() }
    }

    pub(crate) fn is_stream(&self) -> bool {
        self.stream.is_some()
    }

    #[inline(always)]
    #[track_caller]
    pub(crate) fn submit<W: Work>(&self, call: Call<'_>, work: W) -> Result<Fence> {
        self.submit_on(&self.handle.state, call, work)
    }

    /// `device` is this queue's own, unless the queue is on no stream.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn submit_on<W: Work>(
        &self,
        device: &DeviceState,
        call: Call<'_>,
        work: W,
    ) -> Result<Fence> {
        self.submit_with(device, &self.terms, &call, work)
    }

    #[inline(always)]
    #[track_caller]
    fn submit_with<W: Work>(
        &self,
        device: &DeviceState,
        terms: &Terms,
        call: &Call<'_>,
        work: W,
    ) -> Result<Fence> {
        let work = ManuallyDrop::new(work);
        if self.backend() == Backend::Simulated {
            self.handle.interleave();
        }
        if let Some(lane) = terms.plain_lane(call)
            // SAFETY: the work is not used again if it was sent.
            && let Some((claim, value)) = unsafe { device.submit_usual(call, lane, Payload::of(&work)) }
        {
            return Ok(Fence::claimed(claim, value));
        }
        if recording::is_active() {
            return self.record(device, call, ManuallyDrop::into_inner(work));
        }
        // SAFETY: the work is dropped only if it was not sent.
        let sent = unsafe { device.submit(call, terms, Payload::of(&work)) };
        if sent.is_err() {
            drop(ManuallyDrop::into_inner(work));
        }
        sent
    }

    /// On a group's lane, which this queue is not on.
    #[inline]
    #[track_caller]
    pub(crate) fn submit_in_lane<W: Work>(
        &self,
        lane: usize,
        call: &Call<'_>,
        work: W,
    ) -> Result<Fence> {
        let terms = Terms { lane: Some(lane), ..self.terms.clone() };
        self.submit_with(&self.handle.state, &terms, call, work)
    }

    #[cold]
    #[inline(never)]
    #[track_caller]
    fn record<W: Work>(&self, device: &DeviceState, call: &Call<'_>, work: W) -> Result<Fence> {
        if W::REPEATS {
            return recording::add(self, device, call, Action::Body(Arc::new(Body::new(work)), 0));
        }
        let advice = match call.name {
            "write" => {
                "pass the data in a buffer among its arguments, or freeze it with `constant`"
            }
            _ => "do that before or after the replay",
        };
        Err(Error::here(
            ErrorKind::InvalidUse,
            format_args!("a graph cannot hold `{}`; {advice}", call.name),
        ))
    }
}

#[cold]
#[track_caller]
pub(crate) fn wrong_device(
    name: &str,
    what: &str,
    device: &DeviceState,
    owner: &DeviceState,
) -> Error {
    let whose = if Arc::ptr_eq(&device.home, &owner.home) { "" } else { " of another runtime" };
    let why = format!(
        "`{name}` runs on device {}, but its {what} is on device {}{whose}",
        device.index, owner.index
    );
    Error::here(ErrorKind::WrongDevice, why)
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stream = self.terms.lane;
        f.debug_struct("Queue")
            .field("device", &self.device())
            .field("stream", &stream)
            .finish_non_exhaustive()
    }
}

/// Does nothing on the device, and signals the semaphore on completion.
struct Signal(Semaphore, u64);

impl Work for Signal {
    fn issue(&mut self, _: &mut Issue<'_>) -> Result<Progress> {
        Ok(Progress::Done)
    }

    fn finish(self, end: End<'_>) -> Result<()> {
        let Self(Semaphore(state), value) = self;
        match end.failure {
            None => state.signal(value)?,
            Some(cause) => state.fail(cause.clone()),
        }
        Ok(())
    }
}

/// A sequence of operations on one device, which run in the order submitted.
///
/// It dereferences to a [`Queue`], which has the operations. Buffers order work across streams by
/// themselves, so a stream is needed only to let independent kernels overlap, or to hold some work
/// behind a semaphore without holding up the rest. Dropping one cancels nothing.
#[derive(Clone, Debug)]
pub struct Stream(Queue);

struct StreamLease {
    device: Arc<DeviceState>,
    lane: usize,
}

impl Drop for StreamLease {
    fn drop(&mut self) {
        self.device.close_stream(self.lane);
    }
}

impl Stream {
    /// The stream, with a name for its track in a trace.
    #[must_use]
    pub fn labelled(self, label: impl Into<std::borrow::Cow<'static, str>>) -> Self {
        let state = &self.handle.state;
        if let Some((tracer, lane)) =
            state.home.tracer.as_ref().zip(self.terms.lane).filter(|_| !state.home.is_forked())
        {
            let id = state.lock().lane(lane).timeline.id;
            tracer.actor_track(state.index).note(|_| crate::trace::Event::Lane(id, label.into()));
        }
        self
    }

    #[track_caller]
    pub(crate) fn open(handle: &Arc<DeviceHandle>) -> Result<Self> {
        let lease =
            StreamLease { lane: handle.state.open_stream()?, device: Arc::clone(&handle.state) };
        let terms = Terms { lane: Some(lease.lane), ..Terms::default() };
        Ok(Self(Queue { handle: Arc::clone(handle), terms, stream: Some(Arc::new(lease)) }))
    }
}

impl Deref for Stream {
    type Target = Queue;

    #[inline]
    fn deref(&self) -> &Queue {
        &self.0
    }
}

impl AsRef<Queue> for Queue {
    #[inline]
    fn as_ref(&self) -> &Queue {
        self
    }
}

impl AsRef<Queue> for Stream {
    #[inline]
    fn as_ref(&self) -> &Queue {
        self
    }
}
