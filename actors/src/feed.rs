//! Batches that a data loader writes straight into pinned memory.

use std::collections::VecDeque;
use std::fmt;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use crate::{Buffer, Device, Element, Error, ErrorKind, MemoryKind, Queue, Result};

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
        let ((send_full, full), (send_back, returned)) = (channel(), channel());
        let site = std::panic::Location::caller();
        Ok((
            Feeder { device: self.device(), unused, returned, full: send_full, site },
            Feed { queue: self.clone(), full, returned: send_back, refused: None },
        ))
    }
}

/// A pinned buffer and how many of its elements are the batch, or why the loader has no batch.
type Filled<T> = Result<(Buffer<T>, usize)>;

/// The loader's end of a [`feed`](Queue::feed). Dropping it ends the batches.
pub struct Feeder<T> {
    device: Device,
    unused: VecDeque<Buffer<T>>,
    returned: Receiver<Buffer<T>>,
    full: Sender<Filled<T>>,
    site: crate::error::Site,
}

impl<T: Element> Feeder<T> {
    /// Blocks until a pinned buffer is free, has `fill` write a batch into it, and sends that.
    /// `fill` returns the batch's length, which may be short. The result is `false`, with nothing
    /// sent, once the other end has been dropped or the runtime has shut down.
    ///
    /// # Errors
    /// That of `fill`, or [`OutOfBounds`](ErrorKind::OutOfBounds) if it returns too great a length.
    /// The training loop gets the same error in place of a batch, and so never takes a loader's
    /// failure for the end of its data.
    #[track_caller]
    pub fn send(&mut self, fill: impl FnOnce(&mut [T]) -> Result<usize>) -> Result<bool> {
        let Some(mut pinned) = self.next_unused() else { return Ok(false) };
        match fill_in(&mut pinned, fill) {
            Ok(len) => Ok(self.full.send(Ok((pinned, len))).is_ok()),
            Err(error) => {
                self.unused.push_front(pinned);
                _ = self.full.send(Err(error.clone()));
                Err(error)
            }
        }
    }

    fn next_unused(&mut self) -> Option<Buffer<T>> {
        /// Nothing tells a channel of a shutdown.
        const LOOK_INTERVAL: Duration = Duration::from_millis(100);
        while self.device.handle.state.check_open().is_ok() {
            match self.returned.recv_timeout(if self.unused.is_empty() {
                LOOK_INTERVAL
            } else {
                Duration::ZERO
            }) {
                Ok(returned) => self.unused.push_back(returned),
                Err(RecvTimeoutError::Timeout) if self.unused.is_empty() => {}
                Err(RecvTimeoutError::Timeout) => return self.unused.pop_front(),
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        None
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
            _ =
                self.full
                    .send(Err(Error::new(ErrorKind::Panic, "the loader of a feed panicked")
                        .or_at(self.site)));
        }
    }
}

/// The training loop's end of a [`feed`](Queue::feed). Taking a batch blocks until the loader has
/// sent it. If the device has no room for one, that is an error, and the batch comes next time.
pub struct Feed<T> {
    queue: Queue,
    full: Receiver<Filled<T>>,
    returned: Sender<Buffer<T>>,
    refused: Option<Filled<T>>,
}

impl<T: Element> Iterator for Feed<T> {
    type Item = Result<Buffer<T>>;

    #[track_caller]
    fn next(&mut self) -> Option<Self::Item> {
        let (pinned, len) = match self.refused.take().or_else(|| self.full.recv().ok())? {
            Ok(filled) => filled,
            Err(error) => return Some(Err(error)),
        };
        let filled = pinned.slice(..len).expect("the loader's end has checked it");
        let batch = self.queue.fetch_for_move(MemoryKind::Device, &filled);
        match &batch {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.refused = Some(Ok((pinned, len)))
            }
            _ => _ = self.returned.send(pinned),
        }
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
