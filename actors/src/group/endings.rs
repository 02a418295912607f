//! How the operations of one order have ended: a group's collectives, or one rank's exchanges.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::Error;
use crate::home::Home;
use crate::timeline::Timeline;

/// Every rank reads an operation's outcome before it arrives at the next. So only the latest failure is
/// kept, however many there have been.
pub(super) struct Endings {
    /// It reaches an operation's number when that has ended, and records no failure itself.
    pub timeline: Arc<Timeline>,
    /// The highest number that has failed, which spares a success the lock.
    failed_max: AtomicU64,
    failures: Mutex<Failures>,
}

#[derive(Default)]
struct Failures {
    /// The number and the cause of the latest operation that failed by itself.
    latest: Option<(u64, Error)>,
    /// The number from which all operations fail, and their cause.
    rest: Option<(u64, Error)>,
}

impl Endings {
    pub fn new(home: &Arc<Home>) -> Self {
        Self {
            timeline: Arc::new(Timeline::new(home)),
            failed_max: AtomicU64::new(0),
            failures: Mutex::default(),
        }
    }

    /// The number of the last operation that has ended.
    #[inline]
    pub fn last(&self) -> u64 {
        self.timeline.completed.get()
    }

    /// Only one thread at a time may end operations.
    #[inline]
    pub fn end(&self, number: u64, failure: Option<Error>) {
        if let Some(cause) = failure {
            self.failures.lock().latest = Some((number, cause));
            self.failed_max.store(number, Ordering::Release);
        }
        self.timeline.completed.advance(number);
    }

    /// Ends every operation that has not ended, whether or not it has been submitted.
    pub fn fail_the_rest(&self, cause: &Error) {
        self.failures.lock().rest = Some((self.last() + 1, cause.clone()));
        self.failed_max.store(u64::MAX, Ordering::Release);
        self.timeline.completed.advance(u64::MAX);
    }

    /// The failure of an operation that has ended, for a rank that has not gone on to the next.
    #[inline]
    pub fn failure(&self, number: u64) -> Option<Error> {
        if number > self.failed_max.load(Ordering::Acquire) {
            return None;
        }
        let failures = self.failures.lock();
        let own = failures.latest.as_ref().filter(|(failed, _)| *failed == number);
        let shared = failures.rest.as_ref().filter(|(first, _)| *first <= number);
        own.or(shared).map(|(_, cause)| cause.clone())
    }
}
