//! Says why work has not completed, by following its waits to their root.
//!
//! Operations are read where they lie in their lanes, so this costs them nothing, and needs no
//! help from an actor, which may be the one that is stuck.

mod chain;
mod deadlock;
mod watch;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crossbeam_utils::CachePadded;
pub(crate) use deadlock::{Sleepers, StallCheck, Waiter};
use parking_lot::Mutex;
pub(crate) use watch::{Watchdog, announce};

use crate::timeline::Timeline;
use crate::{Fence, Runtime};

/// What an actor is doing: an operation, by its lane and value, or something else.
#[derive(Default)]
pub(crate) struct Doing(CachePadded<AtomicU64>);

impl Doing {
    const VALUE_BITS: u32 = 40;

    /// To be added to a value of this lane.
    pub fn lane(index: usize) -> u64 {
        (index as u64) << Self::VALUE_BITS
    }

    /// Zero for no operation.
    #[inline(always)]
    pub fn set(&self, operation: u64) {
        self.0.store(operation, Relaxed);
    }

    fn get(&self) -> Option<(usize, u64)> {
        let operation = self.0.load(Relaxed);
        (operation > 0)
            .then_some(((operation >> Self::VALUE_BITS) as usize, operation % Self::lane(1)))
    }
}

/// Signals that streams have been told to make: a semaphore's id, its value, and the operation.
#[derive(Default)]
pub(crate) struct Signals(Mutex<Vec<(u64, u64, Fence)>>);

impl Signals {
    pub fn note(&self, semaphore: &Timeline, value: u64, operation: &Fence) {
        let signals = &mut *self.0.lock();
        if signals.len() == signals.capacity() {
            signals.retain(|(.., operation)| !operation.is_resolved());
            signals.reserve(signals.len());
        }
        signals.push((semaphore.id, value, operation.clone()));
    }

    fn reaching(&self, semaphore: &Timeline, value: u64) -> Option<Fence> {
        let signals = self.0.lock();
        let reaches = |(id, to, operation): &&(u64, u64, Fence)| {
            *id == semaphore.id && *to >= value && !operation.is_resolved()
        };
        signals.iter().find(reaches).map(|(.., operation)| operation.clone())
    }
}

impl Fence {
    /// Why it has not resolved: the chain of waits from it to their root, with each one's line. It is
    /// empty for a fence that has. This waits for nothing, and works while an actor is stuck.
    ///
    /// ```
    /// # fn main() -> fencework::Result<()> {
    /// let rt = fencework::Runtime::host(1)?;
    /// let (device, forgotten) = (rt.device(0)?, rt.semaphore(0));
    /// let read = device.after(forgotten.at(1)).zeros::<u8>(1)?.read()?;
    /// assert!(read.fence().explain().contains("nobody has signalled"));
    /// # forgotten.signal(1) }
    /// ```
    pub fn explain(&self) -> String {
        let Some(run) = self.pending_part() else { return String::new() };
        let core = run
            .timeline
            .home
            .core
            .get()
            .and_then(|core| core.upgrade())
            .filter(|core| !core.home.is_forked());
        core.map(|core| chain::Scene::new(&core).explain(&run.timeline, run.last))
            .unwrap_or_default()
    }
}

impl Runtime {
    /// What every unfinished operation waits for, down to the root, and what last completed on its stream.
    /// It is empty if all work has completed. See [`Fence::explain`].
    pub fn stall_report(&self) -> String {
        chain::report(&self.devices()[0].handle.owner.core)
    }
}
