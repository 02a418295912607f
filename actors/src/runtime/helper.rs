//! The thread that runs users' destructors, where they cannot stall an actor.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use crate::Error;
use crate::error::{Site, caught};

thread_local! {
    static IS_HELPER: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn is_helper_thread() -> bool {
    IS_HELPER.get()
}

enum Job {
    Drop(Box<dyn Send>, Site),
    Finish,
}

#[derive(Clone)]
pub(crate) struct Helper {
    jobs: Sender<Job>,
    /// Whether there has been a job since the last `catch_up`.
    is_behind: Arc<AtomicBool>,
}

/// The helper's own end.
pub(super) struct Jobs(Receiver<Job>);

impl Helper {
    pub(super) fn new() -> (Self, Jobs) {
        let (jobs, receiver) = channel();
        (Self { jobs, is_behind: Arc::default() }, Jobs(receiver))
    }

    /// `site` submitted the operation that held `value`.
    pub fn drop_later(&self, value: impl Send + 'static, site: Site) {
        // The helper outlives all work, so this does not fail.
        _ = self.jobs.send(Job::Drop(Box::new(value), site));
        self.is_behind.store(true, Ordering::Relaxed);
    }

    /// Waits up to `patience` for the values given so far to be dropped.
    #[inline]
    pub fn catch_up(&self, patience: Duration) {
        if self.is_behind.load(Ordering::Relaxed) && !is_helper_thread() {
            let (marker, dropped) = channel::<()>();
            self.drop_later(marker, std::panic::Location::caller());
            self.is_behind.store(false, Ordering::Relaxed);
            _ = dropped.recv_timeout(patience);
        }
    }

    pub(super) fn finish(&self) {
        _ = self.jobs.send(Job::Finish);
    }
}

impl Jobs {
    /// Returns the first destructor's panic. Each has been printed when it happened.
    pub fn run(self) -> Option<Error> {
        IS_HELPER.set(true);
        let mut first_panic = None;
        while let Ok(Job::Drop(value, site)) = self.0.recv() {
            if let Err(panic) = caught(|| drop(value)) {
                first_panic.get_or_insert(
                    panic.within("the destructor of a value that an operation held").or_at(site),
                );
            }
        }
        first_panic
    }
}
