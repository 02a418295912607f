//! Models of the hand-written atomic protocols. They compile the library's own source files against
//! loom's primitives, and try every interleaving.
//!
//! The other atomics are no protocols of their own. A timeline's highest failure, its `gates.any` and a
//! slot are published by a counter or a ledger's lock, and event demands, the pool's budget and the
//! count of actors on a core are hints that may be stale.

#![allow(dead_code, reason = "the models use only part of each file")]

#[path = "../../src/mailbox/bell.rs"]
mod bell;
#[path = "../../src/timeline/counter.rs"]
mod counter;
#[path = "../../src/mailbox/ring.rs"]
mod ring;
mod sync;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Wake, Waker};

use loom::cell::UnsafeCell;
use loom::thread;

// What those files use of the rest of the library.
struct Arrival;

mod error {
    pub fn caught(work: impl FnOnce()) -> Option<()> {
        work();
        Some(())
    }
}

/// Counts its wake-ups, outside loom's sight so that it orders nothing.
#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Relaxed);
    }
}

/// Plain data, which loom checks for races.
#[derive(Default)]
struct Plain(UnsafeCell<u64>);

// SAFETY: loom panics on any access that is not ordered.
unsafe impl Sync for Plain {}

impl Plain {
    fn set(&self, value: u64) {
        // SAFETY: as above.
        self.0.with_mut(|data| unsafe { *data = value });
    }

    fn get(&self) -> u64 {
        // SAFETY: as above.
        self.0.with(|data| unsafe { *data })
    }
}

#[test]
fn a_sleeper_sees_its_value_or_is_woken() {
    loom::model(|| {
        let counter = Arc::new(counter::Counter::new(0));
        let sleepers = [1, 2].map(|value| {
            let (counter, wakes) = (Arc::clone(&counter), Arc::<Wakes>::default());
            thread::spawn(move || (counter.watch(value, &Waker::from(Arc::clone(&wakes))), wakes))
        });
        counter.advance(1);
        let [first, second] = sleepers.map(|sleeper| sleeper.join().unwrap());
        assert!(first.0.is_none() || first.1.0.load(Relaxed) == 1);
        assert!(second.0.is_some() && second.1.0.load(Relaxed) == 0);
        counter.advance(2);
        assert_eq!(second.1.0.load(Relaxed), 1);
    });
}

#[test]
fn a_sleeper_that_leaves_costs_no_other_its_wake_up() {
    loom::model(|| {
        let (counter, wakes) = (Arc::new(counter::Counter::new(0)), Arc::<Wakes>::default());
        let leaving = counter.watch(1, Waker::noop()).unwrap();
        counter.watch(2, &Waker::from(Arc::clone(&wakes))).unwrap();
        let shared = Arc::clone(&counter);
        let leaver = thread::spawn(move || shared.forget(leaving));
        counter.advance(2);
        leaver.join().unwrap();
        assert_eq!(wakes.0.load(Relaxed), 1);
    });
}

#[test]
fn a_counter_publishes_the_work_before_it() {
    loom::model(|| {
        let shared = Arc::new((counter::Counter::new(0), Plain::default()));
        let theirs = Arc::clone(&shared);
        let actor = thread::spawn(move || {
            theirs.1.set(7);
            theirs.0.advance(1);
        });
        assert!(shared.0.get() == 0 || shared.1.get() == 7);
        actor.join().unwrap();
    });
}

#[test]
fn a_record_is_whole_when_it_is_seen_and_its_segment_is_reused_only_after_it() {
    const RECORDS: usize = 4;
    loom::model(|| {
        let (mut writer, mut reader) = ring::ring(0);
        // Each record fills a segment, and each segment has a cell that stands for its bytes.
        let cells =
            Arc::new(([(); RECORDS].map(|()| Plain::default()), std::sync::Mutex::new(Vec::new())));
        let cell_of = |cells: &(_, std::sync::Mutex<Vec<usize>>), record: *mut u8| {
            let mut known = cells.1.lock().unwrap();
            known.push(record.addr());
            known.iter().position(|&address| address == record.addr()).unwrap()
        };
        let theirs = Arc::clone(&cells);
        let caller = thread::spawn(move || {
            for number in 0..RECORDS as u64 {
                let record = writer.reserve(32_000);
                theirs.0[cell_of(&theirs, record)].set(number);
                // SAFETY: within the room reserved.
                unsafe { writer.publish(record.add(32_000)) };
            }
        });
        for _ in 0..3 {
            reader.refresh();
            if let Some(record) = reader.peek() {
                let index = cells
                    .1
                    .lock()
                    .unwrap()
                    .iter()
                    .position(|&address| address == record.addr())
                    .unwrap();
                assert_eq!(cells.0[index].get(), reader.taken());
                // SAFETY: each call follows the one that its contract names.
                unsafe {
                    reader.take();
                    reader.oldest();
                    reader.release();
                }
            }
        }
        caller.join().unwrap();
    });
}

#[test]
fn a_ring_is_collected_or_wakes_the_actor() {
    loom::model(|| {
        let (busy, wakes) = (Arc::default(), Arc::<Wakes>::default());
        let (bell, waker) = (Arc::new(bell::Bell::new(&busy)), Waker::from(Arc::clone(&wakes)));
        bell.connect(move || waker.wake_by_ref());
        bell.ring(1);
        let theirs = Arc::clone(&bell);
        let caller = thread::spawn(move || theirs.ring(2));
        let mut rung = Vec::new();
        loop {
            let mut mail = bell::Mail::default();
            bell.collect(&mut mail);
            rung.append(&mut mail.rung);
            if bell.try_sleep() {
                break;
            }
        }
        caller.join().unwrap();
        assert!(matches!((&rung[..], wakes.0.load(Relaxed)), ([1, 2], 1) | ([1], 2)));
    });
}
