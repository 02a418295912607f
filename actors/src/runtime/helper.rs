//! The thread that runs users' destructors, where they cannot stall an actor, and that watches for stalls.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::Error;
use crate::error::{Site, caught};
use crate::stall::Watchdog;

thread_local! {
    static IS_HELPER: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn is_helper_thread() -> bool {
    IS_HELPER.get()
}

enum Job {
    Drop(Box<dyn Send>, Site),
    Run(Box<dyn FnOnce() + Send>),
    Finish,
}

#[derive(Clone)]
pub(crate) struct Helper {
    jobs: Sender<Job>,
    /// In a simulation, jobs wait here for `catch_up`, so that none runs in the middle of a turn.
    held: Option<Arc<Mutex<Vec<Job>>>>,
}

/// The helper's own end.
pub(super) struct Jobs(Receiver<Job>);

impl Helper {
    pub(super) fn new(is_simulated: bool) -> (Self, Jobs) {
        let (jobs, receiver) = channel();
        (Self { jobs, held: is_simulated.then(Arc::default) }, Jobs(receiver))
    }

    /// `site` submitted the operation that held `value`.
    pub fn drop_later(&self, value: impl Send + 'static, site: Site) {
        let job = Job::Drop(Box::new(value), site);
        match &self.held {
            Some(held) => held.lock().push(job),
            // The helper outlives all work, so this does not fail.
            None => _ = self.jobs.send(job),
        }
    }

    /// Lets the held values be dropped, and waits up to `patience` for that.
    pub fn catch_up(&self, patience: Duration) {
        let held =
            self.held.as_ref().map(|held| std::mem::take(&mut *held.lock())).unwrap_or_default();
        if !held.is_empty() {
            let (marker, dropped) = channel::<()>();
            let marker = Job::Drop(Box::new(marker), std::panic::Location::caller());
            held.into_iter().chain([marker]).for_each(|job| _ = self.jobs.send(job));
            _ = dropped.recv_timeout(if is_helper_thread() { Duration::ZERO } else { patience });
        }
    }

    /// Has the helper run `work` after its earlier jobs, and waits for that.
    pub(super) fn run(&self, work: impl FnOnce() + Send + 'static) {
        let (running, ended) = channel::<()>();
        _ = self.jobs.send(Job::Run(Box::new(move || {
            work();
            drop(running);
        })));
        _ = ended.recv();
    }

    pub(super) fn finish(&self) {
        self.catch_up(Duration::ZERO);
        _ = self.jobs.send(Job::Finish);
    }
}

impl Jobs {
    /// Returns the first destructor's panic. Each has been printed when it happened.
    pub fn run(self, mut watchdog: Option<Watchdog>) -> Option<Error> {
        IS_HELPER.set(true);
        let (mut first_panic, mut looked) = (None, Instant::now());
        let period = watchdog.as_ref().map_or(Duration::MAX, Watchdog::period);
        loop {
            if looked.elapsed() >= period {
                watchdog.iter_mut().for_each(Watchdog::look);
                looked = Instant::now();
            }
            let (value, site) = match self.0.recv_timeout(period) {
                Ok(Job::Drop(value, site)) => (value, site),
                Ok(Job::Run(work)) => {
                    work();
                    continue;
                }
                Err(RecvTimeoutError::Timeout) => continue,
                _ => break,
            };
            if let Err(panic) = caught(|| drop(value)) {
                first_panic.get_or_insert(
                    panic.within("the destructor of a value that an operation held").or_at(site),
                );
            }
        }
        first_panic
    }
}
