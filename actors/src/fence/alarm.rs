//! Wakes a future at a time, whatever its executor. Only a future that may stall needs that, so the
//! one thread behind it exists only while there is such a future, and for a moment afterwards.

use std::collections::BTreeMap;
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{process, thread};

use parking_lot::{Condvar, Mutex, MutexGuard};

/// A task that awaits one message after another must not start a thread for each.
const IDLE_TIME: Duration = Duration::from_millis(100);

struct Alarms {
    due: BTreeMap<(Instant, u64), Waker>,
    made: u64,
    /// The process in which the thread runs, if it does. A fork does not copy it.
    thread_in: Option<u32>,
}

static ALARMS: Mutex<Alarms> =
    Mutex::new(Alarms { due: BTreeMap::new(), made: 0, thread_in: None });
static CHANGED: Condvar = Condvar::new();

/// Dropping it calls it off.
pub(super) struct Alarm((Instant, u64), u32);

impl Alarm {
    pub fn new(time: Instant, waker: Waker) -> Self {
        let mut alarms = ALARMS.lock();
        alarms.made += 1;
        let key = (time, alarms.made);
        alarms.due.insert(key, waker);
        if alarms.thread_in != Some(process::id()) {
            let spawned = thread::Builder::new().name("fencework-alarm".into()).spawn(ring);
            alarms.thread_in = spawned.is_ok().then(process::id);
        }
        CHANGED.notify_one();
        Self(key, process::id())
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        if self.1 == process::id() {
            let waker = ALARMS.lock().due.remove(&self.0);
            CHANGED.notify_one();
            drop(waker);
        }
    }
}

fn ring() {
    let mut alarms = ALARMS.lock();
    loop {
        let Some(first) = alarms.due.first_entry() else {
            if CHANGED.wait_for(&mut alarms, IDLE_TIME).timed_out() && alarms.due.is_empty() {
                break;
            }
            continue;
        };
        let time = first.key().0;
        if time <= Instant::now() {
            let waker = first.remove();
            MutexGuard::unlocked(&mut alarms, || _ = crate::error::caught(|| waker.wake()));
        } else {
            CHANGED.wait_until(&mut alarms, time);
        }
    }
    alarms.thread_in = None;
}
