//! Operations that move data: fills, copies, uploads and reads.

use std::borrow::Cow;
use std::sync::Arc;

use fencework_devices::Transfer;
use fencework_topology::{Route, Space};
use parking_lot::Mutex;

use crate::ledger::{Call, Class};
use crate::mailbox::Mode;
use crate::queue::wrong_device;
use crate::readback::Readback;
use crate::work::{End, Issue, Progress, Work};
use crate::{Element, Error, ErrorKind, Fence, Queue, Result, View};

/// Operations that move data.
impl Queue {
    /// Sets every element of `target` to `value`.
    ///
    /// # Errors
    /// See [`Queue`].
    #[track_caller]
    pub fn fill<T: Element>(&self, value: T, target: &mut View<T>) -> Result<Fence> {
        self.submit(Call::new("fill", Class::Compute, &[target.used(Mode::Overwrite)]), Fill(value))
    }

    /// Copies `data` into `target`. A `Vec` moves in, and a slice is copied by this call, so it may
    /// be changed right afterwards.
    ///
    /// # Errors
    /// [`LengthMismatch`](ErrorKind::LengthMismatch), or see [`Queue`].
    #[track_caller]
    pub fn write<'a, T: Element>(
        &self,
        data: impl Into<Cow<'a, [T]>>,
        target: &mut View<T>,
    ) -> Result<Fence> {
        let data = data.into();
        check_lengths("write", data.len(), target.len())?;
        let uses = [target.used(Mode::Overwrite)];
        let call =
            Call { staged_bytes: target.region.bytes, ..Call::new("write", Class::CopyIn, &uses) };
        let motion = Motion::new(Space::Host, self.handle.state.space, Route::Direct);
        self.submit(call, Upload { data: data.into_owned(), motion })
    }

    /// Starts to read `source` into a new `Vec`. The result is what the buffer holds at this point
    /// in the order of submission, whatever is written to it later.
    ///
    /// # Errors
    /// See [`Queue`].
    #[track_caller]
    pub fn read<T: Element>(&self, source: &View<T>) -> Result<Readback<T>> {
        let uses = [source.used(Mode::Read)];
        let call =
            Call { staged_bytes: source.region.bytes, ..Call::new("read", Class::CopyOut, &uses) };
        let motion = Motion::new(self.handle.state.space, Space::Host, Route::Direct);
        let result = Arc::default();
        let download =
            Download { data: Vec::new(), len: source.len(), result: Arc::clone(&result), motion };
        Ok(Readback::new(self.submit(call, download)?, result))
    }

    /// Copies `source`, which may be on any device, into `target`, which is on this one.
    ///
    /// A copy from a GPU to a host device is run by the GPU. So a stream for it must be the GPU's.
    ///
    /// # Errors
    /// [`LengthMismatch`](ErrorKind::LengthMismatch), or see [`Queue`].
    #[track_caller]
    pub fn copy<T: Element>(&self, source: &View<T>, target: &mut View<T>) -> Result<Fence> {
        let (here, from, to) =
            (&*self.handle.state, source.region.device(), target.region.device());
        check_lengths("copy", source.len(), target.len())?;
        let (class, runner, other) = match (from.space, to.space) {
            _ if std::ptr::eq(from, to) => (Class::Compute, to, None),
            (Space::Gpu(_), Space::Host) => (Class::CopyOut, from, Some(to)),
            (Space::Host, Space::Gpu(_)) => (Class::CopyIn, to, Some(from)),
            _ => (Class::Peer, to, Some(from)),
        };
        if !std::ptr::eq(here, runner) {
            if !std::ptr::eq(here, to) {
                return Err(wrong_device("copy", "target", here, to));
            }
            if self.is_stream() {
                let why = "a copy from a GPU to a host device is run by the GPU, and cannot be put on the host device's stream";
                return Err(Error::here(ErrorKind::WrongDevice, why));
            }
        }
        if !Arc::ptr_eq(&from.home, &to.home) {
            return Err(wrong_device("copy", "source", to, from));
        }
        let route = self.handle.owner.core.topology.route(from.index, to.index);
        let uses = [source.used(Mode::Read), target.used(Mode::Overwrite)];
        let touches_host = matches!(class, Class::CopyIn | Class::CopyOut);
        let call = Call { other, touches_host, ..Call::new("copy", class, &uses) };
        let motion = Motion::new(from.space, to.space, route);
        match route {
            Route::Staged if !touches_host => self.submit_on(runner, call, Staged(motion)),
            _ => self.submit_on(runner, call, motion),
        }
    }
}

#[inline]
#[track_caller]
fn check_lengths(name: &str, source: usize, target: usize) -> Result<()> {
    if source != target {
        let why = format!("`{name}` has a source of {source} elements and a target of {target}");
        return Err(Error::here(ErrorKind::LengthMismatch, why));
    }
    Ok(())
}

struct Fill<T>(T);

impl<T: Element> Work for Fill<T> {
    fn issue(&mut self, issue: &mut Issue<'_>) -> Result<Progress> {
        let (at, bytes) = issue.arguments.next_range();
        if bytes == 0 {
            return Ok(Progress::Done);
        }
        // SAFETY: the range is a whole number of `T`, which this operation alone may use.
        let started =
            unsafe { issue.backend.fill(issue.stream, at, bytes, bytemuck::bytes_of(&self.0)) };
        issue.started(
            started.map(|started| if started { Progress::Done } else { Progress::Starved }),
        )
    }
}

/// A transfer that may take several pieces. By itself, it is a copy between its two arguments.
struct Motion {
    from: Space,
    to: Space,
    route: Route,
    moved: u64,
}

impl Motion {
    #[inline]
    fn new(from: Space, to: Space, route: Route) -> Self {
        Self { from, to, route, moved: 0 }
    }

    /// # Safety
    /// The two ranges are distinct, the same at each call, and ours until the operation completes.
    #[inline]
    unsafe fn step(
        &mut self,
        issue: &mut Issue<'_>,
        from: u64,
        to: u64,
        bytes: u64,
    ) -> Result<Progress> {
        if bytes == 0 {
            return Ok(Progress::Done);
        }
        let Self { route, moved, .. } = *self;
        let (from, to, bytes) = ((self.from, from + moved), (self.to, to + moved), bytes - moved);
        // SAFETY: the same contract.
        let piece = unsafe {
            issue
                .backend
                .copy(issue.stream, Transfer { from, to, bytes, route, continues: moved > 0 })
        };
        issue.started(piece.map(|piece| match piece {
            0 => Progress::Starved,
            _ if piece == bytes => Progress::Done,
            _ => {
                self.moved += piece;
                Progress::Partial
            }
        }))
    }
}

impl Work for Motion {
    fn issue(&mut self, issue: &mut Issue<'_>) -> Result<Progress> {
        let ((from, bytes), (to, _)) = (issue.arguments.next_range(), issue.arguments.next_range());
        // SAFETY: one was borrowed shared and the other exclusively, with equal lengths.
        unsafe { self.step(issue, from, to, bytes) }
    }
}

/// A copy between GPUs whose first leg runs on the source's, and may be lost with it.
struct Staged(Motion);

impl Work for Staged {
    const MUST_FINISH: bool = true;

    fn issue(&mut self, issue: &mut Issue<'_>) -> Result<Progress> {
        self.0.issue(issue)
    }

    fn finish(self, end: End<'_>) -> Result<()> {
        end.backend
            .cuda()
            .map_or(Ok(()), |cuda| cuda.check_source(self.0.from))
            .map_err(Error::from_backend)
    }
}

struct Upload<T> {
    data: Vec<T>,
    motion: Motion,
}

impl<T: Element> Work for Upload<T> {
    fn issue(&mut self, issue: &mut Issue<'_>) -> Result<Progress> {
        let (to, bytes) = issue.arguments.next_range();
        // SAFETY: `data` is ours, and as long as the target.
        unsafe { self.motion.step(issue, self.data.as_ptr() as u64, to, bytes) }
    }
}

struct Download<T> {
    data: Vec<T>,
    len: usize,
    result: Arc<Mutex<Vec<T>>>,
    motion: Motion,
}

impl<T: Element> Work for Download<T> {
    fn issue(&mut self, issue: &mut Issue<'_>) -> Result<Progress> {
        let (from, bytes) = issue.arguments.next_range();
        let reserved = self.data.try_reserve_exact(self.len);
        reserved.map_err(|_| {
            Error::new(
                ErrorKind::OutOfMemory,
                format_args!("the host has no room for {bytes} bytes"),
            )
        })?;
        // SAFETY: `data` is ours, with room for the source. Reserving again has not moved it.
        unsafe { self.motion.step(issue, from, self.data.as_mut_ptr() as u64, bytes) }
    }

    fn finish(mut self, end: End<'_>) -> Result<()> {
        if end.failure.is_none() {
            // SAFETY: every piece has landed, and any bytes are a valid `T`.
            unsafe { self.data.set_len(self.len) };
            *self.result.lock() = self.data;
        }
        Ok(())
    }
}
