//! A rising number that threads and tasks can sleep on.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::task::Waker;

use crate::sync::{AtomicU64, Mutex};
use crossbeam_utils::CachePadded;
use smallvec::SmallVec;

/// Names a sleeper: the value that it wants, and a number of its own.
pub(crate) type Ticket = (u64, u64);

/// The writer stores `value` and then loads `wanted`; a sleeper stores `wanted` and then loads
/// `value`. All four are sequentially consistent, so one of the two sees the other.
pub(crate) struct Counter {
    value: CachePadded<AtomicU64>,
    /// The least value that a sleeper wants.
    wanted: AtomicU64,
    sleepers: Mutex<Sleepers>,
}

#[derive(Default)]
struct Sleepers {
    wakers: BTreeMap<Ticket, Waker>,
    tickets: u64,
}

impl Counter {
    pub fn new(value: u64) -> Self {
        let (value, wanted) = (CachePadded::new(AtomicU64::new(value)), AtomicU64::new(u64::MAX));
        Self { value, wanted, sleepers: Mutex::default() }
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.value.load(Ordering::Acquire)
    }

    /// Only one thread at a time may call this.
    #[inline]
    pub fn advance(&self, value: u64) {
        self.store(value);
        self.wake(value);
    }

    /// The first half of `advance`, for a writer that must unlock before it runs wakers.
    #[inline]
    pub fn store(&self, value: u64) {
        self.value.store(value, Ordering::SeqCst);
    }

    #[inline]
    pub fn wake(&self, value: u64) {
        if value >= self.wanted.load(Ordering::SeqCst) {
            self.wake_sleepers(value);
        }
    }

    #[cold]
    fn wake_sleepers(&self, value: u64) {
        let mut due = SmallVec::<Waker, 2>::new();
        let mut sleepers = self.sleepers.lock();
        while let Some(first) = sleepers.wakers.first_entry().filter(|first| first.key().0 <= value)
        {
            due.push(first.remove());
        }
        self.publish_wanted(&sleepers);
        drop(sleepers);
        for waker in due {
            // A waker is an executor's code. Its panic has been printed, and must not cost the
            // other sleepers their wake-up.
            _ = crate::error::caught(|| waker.wake());
        }
    }

    /// Has `waker` woken when the counter reaches `value`, or returns `None` if it already has.
    pub fn watch(&self, value: u64, waker: &Waker) -> Option<Ticket> {
        let waker = waker.clone();
        let mut sleepers = self.sleepers.lock();
        sleepers.tickets += 1;
        let ticket = (value, sleepers.tickets);
        sleepers.wakers.insert(ticket, waker);
        self.publish_wanted(&sleepers);
        drop(sleepers);
        if self.value.load(Ordering::SeqCst) >= value {
            self.forget(ticket);
            return None;
        }
        Some(ticket)
    }

    pub fn forget(&self, ticket: Ticket) {
        let mut sleepers = self.sleepers.lock();
        let waker = sleepers.wakers.remove(&ticket);
        self.publish_wanted(&sleepers);
        drop(sleepers);
        drop(waker);
    }

    fn publish_wanted(&self, sleepers: &Sleepers) {
        let least = sleepers.wakers.first_key_value().map_or(u64::MAX, |(ticket, _)| ticket.0);
        self.wanted.store(least, Ordering::SeqCst);
    }
}
