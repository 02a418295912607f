//! Batches that a data loader writes straight into pinned memory.

use std::collections::VecDeque;
use std::fmt;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use crate::error::Site;
use crate::{Backend, Buffer, Device, Element, Error, ErrorKind, Fence, MemoryKind, Queue, Result};

/// Nothing tells a channel of a shutdown, so an end that waits looks for one this often.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// A failure takes no buffer, so this is what holds back a loader that keeps failing.
const UNTAKEN_FAILURES_MAX: usize = 1024;

/// Feeding a device.
impl Queue {
    /// Sets aside `ahead` pinned buffers of `len` elements, and returns the two ends of a channel
    /// of batches. A loader's thread fills the buffers in turn. The training loop takes each batch as
    /// a buffer on this device, whose copy has been started.
    ///
    /// The loader is never more than `ahead` batches ahead of those copies. Device memory is taken
    /// only as batches are, on the training loop's thread, so the loader's pace does not change what
    /// fits. To have a copy overlap a step, take the next batch before submitting that step.
    ///
    /// ```
    /// # fn main() -> fencework::Result<()> {
    /// let device = fencework::Runtime::host(1)?.device(0)?;
    /// let (mut feeder, batches) = device.feed::<u32>(4, 2)?;
    /// let loader = std::thread::spawn(move || {
    ///     for number in 0..10 {
    ///         let is_wanted = feeder.send(|batch| {
    ///             batch.fill(number);
    ///             Ok(batch.len())
    ///         })?;
    ///         if !is_wanted { break }
    ///     }
    ///     fencework::Result::Ok(())
    /// });
    /// for (number, batch) in (0..).zip(batches) {
    ///     assert_eq!(batch?.read()?.wait()?, [number; 4]);
    /// }
    /// loader.join().unwrap()
    /// # }
    /// ```
    ///
    /// # Errors
    /// [`InvalidUse`](ErrorKind::InvalidUse) if `len` or `ahead` is zero, or as for [`alloc_in`](Self::alloc_in).
    #[track_caller]
    pub fn feed<T: Element>(&self, len: usize, ahead: usize) -> Result<(Feeder<T>, Feed<T>)> {
        self.handle.state.check_open()?;
        if len == 0 || ahead == 0 {
            return Err(Error::here(
                ErrorKind::InvalidUse,
                "a feed needs room for at least one batch, of at least one element",
            ));
        }
        // A batch that can never fit would be offered for ever.
        self.handle.state.check_within_capacity(len, size_of::<T>())?;
        let mut unused = VecDeque::new();
        for _ in 0..ahead {
            unused.push_back(self.alloc_in(MemoryKind::Pinned, len)?.labelled("feed"));
        }
        let (send_full, full) = channel();
        let (send_taken, taken) = channel();
        let feeder = Feeder {
            device: self.device(),
            unused,
            untaken_failures: 0,
            taken,
            full: send_full,
            site: std::panic::Location::caller(),
        };
        let feed = Feed {
            queue: self.clone(),
            full,
            taken: send_taken,
            refused: None,
            copies: VecDeque::new(),
            ahead,
            is_shut_down: false,
        };
        Ok((feeder, feed))
    }
}

/// A pinned buffer, and how many of its elements are the batch.
struct Filled<T> {
    pinned: Buffer<T>,
    len: usize,
}

/// What the training loop has taken from the channel.
enum Taken<T> {
    /// The batch in this buffer, whose copy has been submitted.
    Batch(Buffer<T>),
    Failure,
}

/// The loader's end of a [`feed`](Queue::feed). Dropping it ends the batches.
pub struct Feeder<T> {
    device: Device,
    unused: VecDeque<Buffer<T>>,
    untaken_failures: usize,
    taken: Receiver<Taken<T>>,
    full: Sender<Result<Filled<T>>>,
    site: Site,
}

impl<T: Element> Feeder<T> {
    /// Blocks until a pinned buffer is free, has `fill` write a batch into it, and sends that.
    /// `fill` returns the batch's length, which may be short. The result is `false`, with nothing
    /// sent, once the other end has been dropped or the runtime has shut down.
    ///
    /// # Errors
    /// That of `fill`, or [`OutOfBounds`](ErrorKind::OutOfBounds) if it returns too great a length.
    /// The training loop gets the same error in place of a batch, and so never takes a loader's
    /// failure for the end of its data. This call also blocks while that loop has 1,024 of them to take.
    #[track_caller]
    pub fn send(&mut self, fill: impl FnOnce(&mut [T]) -> Result<usize>) -> Result<bool> {
        match self.wait_for_room() {
            Ok(true) => {}
            Ok(false) => return Ok(false),
            // The loader now stops, and that must not look like the end of its data.
            Err(shut_down) => {
                self.send_failure(shut_down);
                return Ok(false);
            }
        }
        // The buffer stays here until it is full, so that a caught panic of `fill` does not lose it.
        match fill_in(&mut self.unused[0], fill) {
            Ok(len) => {
                let pinned = self.unused.pop_front().expect("it has just been filled");
                Ok(self.full.send(Ok(Filled { pinned, len })).is_ok())
            }
            Err(error) => {
                self.send_failure(error.clone());
                Err(error)
            }
        }
    }

    /// Returns `false` if the other end has been dropped.
    #[track_caller]
    fn wait_for_room(&mut self) -> Result<bool> {
        loop {
            self.device.handle.state.check_open()?;
            let has_room = !self.unused.is_empty() && self.untaken_failures < UNTAKEN_FAILURES_MAX;
            match self.taken.recv_timeout(if has_room { Duration::ZERO } else { LOOK_INTERVAL }) {
                Ok(Taken::Batch(pinned)) => self.unused.push_back(pinned),
                Ok(Taken::Failure) => self.untaken_failures -= 1,
                Err(RecvTimeoutError::Timeout) if has_room => return Ok(true),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(false),
            }
        }
    }

    /// Only a loader that goes on after a shutdown can be beyond the limit, and it has told of that.
    fn send_failure(&mut self, error: Error) {
        if self.untaken_failures <= UNTAKEN_FAILURES_MAX {
            self.untaken_failures += 1;
            _ = self.full.send(Err(error));
        }
    }
}

#[track_caller]
fn fill_in<T: Element>(
    pinned: &mut Buffer<T>,
    fill: impl FnOnce(&mut [T]) -> Result<usize>,
) -> Result<usize> {
    let len = fill(&mut pinned.map_write_only()?.wait()?)?;
    pinned.slice(..len).map(|batch| batch.len())
}

impl<T> Drop for Feeder<T> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let error = Error::new(ErrorKind::Panic, "the loader of a feed panicked");
            _ = self.full.send(Err(error.or_at(self.site)));
        }
    }
}

/// The training loop's end of a [`feed`](Queue::feed). Taking a batch blocks until the loader has
/// sent it. If the device or its stream has no room for one, that is an error, and the batch comes next time.
/// A shutdown before the loader's end is an error too, and is the last item.
pub struct Feed<T> {
    queue: Queue,
    full: Receiver<Result<Filled<T>>>,
    taken: Sender<Taken<T>>,
    refused: Option<Filled<T>>,
    /// In a simulation, these are the copies of the last `ahead` batches.
    copies: VecDeque<Fence>,
    ahead: usize,
    is_shut_down: bool,
}

impl<T: Element> Feed<T> {
    /// Waits for the loader's next batch or failure. `None` once the loader has ended.
    #[track_caller]
    fn receive(&mut self) -> Option<Result<Filled<T>>> {
        let mut patience = Duration::ZERO;
        loop {
            match self.full.recv_timeout(patience) {
                Ok(Ok(filled)) => return Some(Ok(filled)),
                Ok(Err(error)) => {
                    _ = self.taken.send(Taken::Failure);
                    return Some(Err(error));
                }
                Err(RecvTimeoutError::Disconnected) => return None,
                Err(RecvTimeoutError::Timeout) => {}
            }
            if let Err(shut_down) = self.queue.handle.state.check_open() {
                return Some(Err(shut_down));
            }
            // The loader's next buffer is free once this copy has ended. A rank's thread holds a
            // simulation's clock unless it waits for a fence, so the copy would never end.
            let needed = self.copies.front().filter(|_| self.copies.len() == self.ahead);
            patience = match needed.filter(|copy| !copy.is_resolved()) {
                Some(copy) => {
                    _ = copy.settle(Some(LOOK_INTERVAL));
                    Duration::ZERO
                }
                None => LOOK_INTERVAL,
            };
        }
    }

    /// Submits a batch's copy. A refusal that may pass keeps the batch for the next call.
    #[track_caller]
    fn fetch(&mut self, filled: Filled<T>) -> Result<Buffer<T>> {
        use ErrorKind::{InvalidUse, OutOfMemory, Stalled};
        let elements = filled.pinned.slice(..filled.len).expect("the loader's end has checked it");
        let batch = self.queue.fetch_for_move(MemoryKind::Device, &elements);
        if let Err(error) = &batch
            && matches!(error.kind(), OutOfMemory | Stalled | InvalidUse)
        {
            self.refused = Some(filled);
            return batch;
        }
        if self.queue.backend() == Backend::Simulated {
            if self.copies.len() == self.ahead {
                self.copies.pop_front();
            }
            self.copies.push_back(filled.pinned.fence());
        }
        _ = self.taken.send(Taken::Batch(filled.pinned));
        batch
    }
}

impl<T: Element> Iterator for Feed<T> {
    type Item = Result<Buffer<T>>;

    #[track_caller]
    fn next(&mut self) -> Option<Self::Item> {
        if self.is_shut_down {
            return None;
        }
        let filled = match self.refused.take() {
            Some(filled) => Ok(filled),
            None => self.receive()?,
        };
        let batch = match filled {
            Ok(filled) => self.fetch(filled),
            Err(error) => Err(error),
        };
        // A loader's own failure may have this kind too, from another runtime.
        let ends = |error: &Error| matches!(error.kind(), ErrorKind::ShutDown | ErrorKind::Forked);
        self.is_shut_down =
            batch.as_ref().is_err_and(ends) && self.queue.handle.state.check_open().is_err();
        Some(batch)
    }
}

impl<T> fmt::Debug for Feeder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Feeder(made at {})", self.site)
    }
}

impl<T> fmt::Debug for Feed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Feed").field(&self.queue).finish()
    }
}
