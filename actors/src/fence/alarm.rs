//! Wakes a future at a time, whatever its executor. Only a future that may stall needs that, so the
//! one thread behind it exists only while there is such a future.

use std::collections::BTreeMap;
use std::task::Waker;
use std::thread;
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};

struct Alarms {
    due: BTreeMap<(Instant, u64), Waker>,
    made: u64,
    has_thread: bool,
}

static ALARMS: Mutex<Alarms> =
    Mutex::new(Alarms { due: BTreeMap::new(), made: 0, has_thread: false });
static CHANGED: Condvar = Condvar::new();

/// Dropping it calls it off.
pub(super) struct Alarm((Instant, u64));

impl Alarm {
    pub fn new(time: Instant, waker: Waker) -> Self {
        let mut alarms = ALARMS.lock();
        alarms.made += 1;
        let key = (time, alarms.made);
        alarms.due.insert(key, waker);
        alarms.has_thread = alarms.has_thread
            || thread::Builder::new().name("fencework-alarm".into()).spawn(ring).is_ok();
        CHANGED.notify_one();
        Self(key)
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        let waker = ALARMS.lock().due.remove(&self.0);
        CHANGED.notify_one();
        drop(waker);
    }
}

fn ring() {
    let mut alarms = ALARMS.lock();
    while let Some(first) = alarms.due.first_entry() {
        let time = first.key().0;
        if time <= Instant::now() {
            let waker = first.remove();
            MutexGuard::unlocked(&mut alarms, || _ = crate::error::caught(|| waker.wake()));
        } else {
            CHANGED.wait_until(&mut alarms, time);
        }
    }
    alarms.has_thread = false;
}
