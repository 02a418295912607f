//! The moves that lend or give a buffer to another library.

use std::ffi::c_void;
use std::sync::Arc;

use fastrand::Rng;
use fencework::{ErrorKind, MemoryKind, Result};

use super::Player;
use crate::programs::library::FIRST_VALUE_END;
use crate::programs::log::{Action, Entry, Event, Handover, Part, failure, outcome};

/// The start of DLPack's `DLManagedTensorVersioned`, as a consumer declares it.
#[repr(C)]
struct Tensor {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Tensor),
    flags: u64,
    data: *const u64,
}

/// What the other library has made of the elements that it was shown.
enum Sight {
    Read(Vec<u64>),
    /// Its stream is to copy them to the slice of this number.
    Copying(usize),
}

/// A copy that the other library has enqueued. Nobody waits for it until the program's end, so
/// whatever writes or reuses its source meanwhile must wait for the library's stream.
pub(super) struct LateCopy {
    /// Its place in the log.
    entry: usize,
    number: usize,
}

impl Player<'_> {
    /// Only a GPU's library has a stream to lend to.
    pub(super) fn lend(&mut self, random: &mut Rng) -> Option<()> {
        let index = self.pick_for_library(random).filter(|_| !self.libraries.is_empty())?;
        let part = Self::narrow(random, self.owned[index].part.clone());
        if part.range.is_empty() {
            return None;
        }
        self.open_before_blocking(self.allocations[part.allocation].mask);
        match random.bool() {
            true => self.lend_to_read(index, part),
            false => self.lend_to_write(index, part, random.u64(..FIRST_VALUE_END)),
        }
        Some(())
    }

    fn lend_to_read(&mut self, index: usize, part: Part) {
        let device = self.device_of(&part);
        let library = &mut self.libraries[device];
        let stream = Arc::clone(&library.stream);
        let view = self.owned[index].slice(&part);
        // SAFETY: the library reads the elements only by work on that stream.
        let copied =
            unsafe { view.lend(&stream, |lent| library.keep_copy(lent.address(), lent.len())) };
        self.note_sight(Handover::Lend, part, copied.map(Sight::Copying));
    }

    fn lend_to_write(&mut self, index: usize, part: Part, first: u64) {
        let device = self.device_of(&part);
        let library = &self.libraries[device];
        let mut view = self.owned[index].slice_mut(&part);
        // SAFETY: the library writes the elements only by work on its stream.
        let lent = unsafe {
            view.lend_mut(&library.stream, |lent| library.write(first, lent.address(), lent.len()))
        };
        let fence = view.fence();
        let action = Action::Lend(first, part);
        if let Err(error) = &lent
            && error.kind() == ErrorKind::Unwritten
        {
            return self.log.push(Entry::Refused(action, failure(error)));
        }
        let event = Event::Operation { device, stream: None, after: Vec::new(), action };
        self.add_event(event, fence, 0);
        if lent.is_err() {
            self.log.push(Entry::Waited(self.events.len() - 1, outcome(lent)));
        }
    }

    /// The consumer reads the tensor and deletes it at once, on a GPU with its read still queued.
    pub(super) fn give(&mut self, random: &mut Rng) -> Option<()> {
        let index = self.pick_for_library(random)?;
        let (buffer, part) = self.take_buffer(index)?;
        self.allocations[part.allocation].owners -= 1;
        self.open_before_blocking(self.allocations[part.allocation].mask);
        let len = buffer.len();
        let library = self.libraries.get_mut(buffer.device().index());
        let stream = library.as_ref().map_or(-1, |library| library.stream.cu_stream() as i64);
        // SAFETY: the stream outlives the tensor, and the consumer's work is on it.
        let given = unsafe { buffer.into_dlpack(&[len], stream) };
        let sight = given.map_err(Into::into).map(|tensor| {
            let tensor = tensor.cast::<Tensor>().as_ptr();
            // SAFETY: the tensor has `len` elements, and is ours until its deleter is called.
            unsafe {
                let data = (*tensor).data;
                let sight = match library {
                    Some(library) => Sight::Copying(library.keep_copy(data as u64, len)),
                    None => Sight::Read(std::slice::from_raw_parts(data, len).to_vec()),
                };
                ((*tensor).deleter)(tensor);
                sight
            }
        });
        self.note_sight(Handover::Give, part, sight);
        Some(())
    }

    /// An owned buffer that has some elements of its device's own memory.
    fn pick_for_library(&self, random: &mut Rng) -> Option<usize> {
        self.check_has_library()?;
        self.check_may_block()?;
        let is_fit = |&index: &usize| {
            let memory = &self.owned[index].memory;
            memory.kind() == MemoryKind::Device && !memory.is_empty()
        };
        random.choice(Vec::from_iter((0..self.owned.len()).filter(is_fit)))
    }

    fn note_sight(&mut self, handover: Handover, part: Part, sight: Result<Sight>) {
        let (outcome, contents) = match sight {
            Ok(Sight::Read(contents)) => (Ok(()), contents),
            Ok(Sight::Copying(number)) => {
                self.late_copies.push(LateCopy { entry: self.log.entries.len(), number });
                (Ok(()), Vec::new())
            }
            Err(error) if error.kind() == ErrorKind::Unwritten => {
                return self.log.push(Entry::Refused(Action::Read(part), failure(&error)));
            }
            Err(error) => (Err(failure(&error)), Vec::new()),
        };
        self.log.push(Entry::Shown { handover, part, outcome, contents });
    }

    /// Waits for the other library's copies, and logs what they hold.
    pub(super) fn read_late_copies(&mut self) {
        for LateCopy { entry, number } in self.late_copies.drain(..) {
            let Entry::Shown { part, contents, .. } = &mut self.log.entries[entry] else {
                unreachable!("it was logged as one")
            };
            let device = self.allocations[part.allocation].device;
            *contents = self.libraries[device].read(number, part.range.len());
        }
    }
}
