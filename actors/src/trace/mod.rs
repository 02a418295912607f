//! One record of what happened, from which come the trace, the summary and `fencework report`.
//!
//! Turn it on with `FENCEWORK_TRACE=out.json` and `FENCEWORK_TIMING=1`, or with
//! [`Builder::trace`](crate::Builder::trace) and [`Builder::timing`](crate::Builder::timing).

mod chrome;
mod digest;
mod lane;
mod scribe;

use std::borrow::Cow;
use std::cell::Cell;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub use chrome::FORMAT;
use crossbeam_utils::CachePadded;
pub use digest::{Activity, Allocations, Digest, Pool, TimeSpent, Total};
use fencework_topology::Topology;
pub(crate) use lane::LaneTrace;
use parking_lot::{Condvar, Mutex};
use scribe::Scribe;

use crate::error::{Site, guarded};
use crate::fence::Run;
use crate::ledger::Class;
use crate::mailbox::prefetch_for_write;
use crate::sim::Engine;
use crate::{Error, MemoryKind, Result};

/// With so many events of one device the scribe is woken, and with twice as many that device's work waits for it.
const BATCH_EVENTS: usize = 8 << 10;
/// A crash loses the events of about this long.
const FLUSH_TIME: Duration = Duration::from_millis(50);

/// An operation: its lane's timeline, by its id, and its value there.
pub(crate) type Place = (u64, u64);

/// Times are nanoseconds since the runtime started.
pub(crate) enum Event {
    /// A lane, by its timeline's id, gets a name: from its actor, or from the user, which may come first and counts for more.
    Role(u64, &'static str),
    Lane(u64, Cow<'static, str>),
    /// A lane's last operation has ended.
    Closed(u64),
    Span(Span),
    /// A report, and its time.
    Stall(Box<str>, u64),
    /// The second waited for the first.
    Wait(Place, Place),
    /// What an invocation submitted to one lane: the first operation, and the last one's value.
    Scope(&'static str, Place, u64),
    /// An invocation or a wait, on a thread of the program.
    Caller {
        thread: u64,
        name: &'static str,
        site: Site,
        is_wait: bool,
        times: [u64; 2],
    },
    Allocated {
        key: usize,
        kind: MemoryKind,
        bytes: u64,
        site: Site,
        time: u64,
    },
    Labelled {
        key: usize,
        label: Cow<'static, str>,
        time: u64,
    },
    Freed {
        key: usize,
        time: u64,
    },
    Reserved {
        kind: MemoryKind,
        bytes: u64,
        time: u64,
    },
}

#[derive(Clone, Copy)]
pub(crate) struct Span {
    place: Place,
    name: &'static str,
    site: Site,
    class: Class,
    /// The second device of a copy.
    other: Option<u16>,
    has_failed: bool,
    bytes: u64,
    times: [u64; 2],
    /// Since when its lane had been waiting for other work, if it had.
    due: u64,
}

#[derive(Default)]
struct Queue {
    events: Mutex<Vec<Event>>,
    taken: Condvar,
}

pub(crate) struct Tracer {
    started: Instant,
    is_simulated: bool,
    /// Has the clock of a simulation.
    pub engine: OnceLock<Weak<Engine>>,
    /// Two for each device: its actor's, and its callers'.
    queues: Vec<CachePadded<Queue>>,
    /// Whether it has been told to end.
    is_over: Mutex<bool>,
    calls: Condvar,
    scribe: Mutex<Option<JoinHandle<Result<()>>>>,
}

/// One queue of the record.
#[derive(Clone)]
pub(crate) struct Track {
    tracer: Arc<Tracer>,
    queue: usize,
}

impl Tracer {
    /// `rank` is the process's, in a job.
    pub fn start(
        file: Option<&Path>,
        has_summary: bool,
        topology: &Topology,
        rank: Option<usize>,
        is_simulated: bool,
    ) -> Result<Arc<Self>> {
        let (started, scribe) =
            (Instant::now(), Scribe::new(file, has_summary, topology, rank, is_simulated)?);
        let queues = (0..2 * topology.devices().len()).map(|_| CachePadded::default()).collect();
        let (engine, is_over, calls, thread) = Default::default();
        let tracer = Arc::new(Self {
            started,
            is_simulated,
            engine,
            queues,
            is_over,
            calls,
            scribe: thread,
        });
        let own = Arc::clone(&tracer);
        let thread = crate::threads::spawn("trace", move || {
            let served = guarded(|| own.serve(scribe));
            *own.is_over.lock() = true;
            served
        });
        *tracer.scribe.lock() = Some(thread?);
        Ok(tracer)
    }

    pub fn actor_track(self: &Arc<Self>, device: usize) -> Track {
        Track { tracer: Arc::clone(self), queue: 2 * device }
    }

    pub fn caller_track(self: &Arc<Self>, device: usize) -> Track {
        Track { tracer: Arc::clone(self), queue: 2 * device + 1 }
    }

    /// A caller is about to add to the device's record, under a lock.
    pub fn make_room_for(&self, device: usize) {
        self.make_room(2 * device + 1);
    }

    #[inline]
    pub fn now(&self) -> u64 {
        let time = match self.is_simulated {
            false => self.started.elapsed(),
            true => self
                .engine
                .get()
                .and_then(Weak::upgrade)
                .map(|engine| engine.world.lock().now())
                .unwrap_or_default(),
        };
        time.as_secs() * 1_000_000_000 + u64::from(time.subsec_nanos())
    }

    /// An invocation or a wait of this thread has ended now. An invocation has submitted `runs`.
    pub fn note_caller(&self, name: &'static str, site: Site, runs: Option<&[Run]>, start: u64) {
        static THREADS: AtomicU64 = AtomicU64::new(0);
        thread_local! {
            static THREAD: Cell<u64> = Cell::new(THREADS.fetch_add(1, Relaxed));
        }
        let (thread, is_wait, times) = (THREAD.get(), runs.is_none(), [start, self.now()]);
        let is_full = self.push(1, |events| {
            events.push(Event::Caller { thread, name, site, is_wait, times });
            // Inside a recording, the runs are of no lane.
            let runs = runs.unwrap_or_default().iter().filter(|run| run.timeline.has_operations);
            events
                .extend(runs.map(|run| Event::Scope(name, (run.timeline.id, run.first), run.last)));
        });
        is_full.then(|| self.make_room(1));
    }

    /// Whether the queue is full. It never blocks.
    #[inline(always)]
    fn push(&self, queue: usize, add: impl FnOnce(&mut Vec<Event>)) -> bool {
        let mut queue = self.queues[queue].events.lock();
        let before = queue.len();
        add(&mut queue);
        // The scribe's core has had these lines last.
        let ahead = queue.as_ptr_range().end.wrapping_add(8).cast::<u8>();
        [ahead, ahead.wrapping_add(64)].into_iter().for_each(prefetch_for_write);
        let after = queue.len();
        drop(queue);
        if before < BATCH_EVENTS && after >= BATCH_EVENTS {
            let _is_over = self.is_over.lock();
            self.calls.notify_one();
        }
        after >= 2 * BATCH_EVENTS
    }

    /// Keeps the record's memory bounded where the disk is slower than the work.
    fn make_room(&self, queue: usize) {
        let Queue { events, taken } = &*self.queues[queue];
        let mut events = events.lock();
        while events.len() >= 2 * BATCH_EVENTS {
            // Once it is over, nobody takes them.
            if taken.wait_for(&mut events, FLUSH_TIME).timed_out() && *self.is_over.lock() {
                events.clear();
            }
        }
    }

    fn serve(&self, mut scribe: Scribe) -> Result<()> {
        let mut batches = Vec::from_iter(self.queues.iter().map(|_| Vec::new()));
        let mut is_behind = false;
        loop {
            let is_over = {
                let mut is_over = self.is_over.lock();
                if !*is_over && !is_behind {
                    self.calls.wait_for(&mut is_over, FLUSH_TIME);
                }
                *is_over
            };
            for (queue, batch) in self.queues.iter().zip(&mut batches) {
                std::mem::swap(&mut *queue.events.lock(), batch);
                queue.taken.notify_all();
            }
            scribe.take(&mut batches);
            if is_over {
                return scribe.finish();
            }
            is_behind = self.queues.iter().any(|queue| queue.events.lock().len() >= BATCH_EVENTS);
        }
    }

    /// Ends the file and prints the summary, the first time.
    ///
    /// # Errors
    /// If the file could not be written.
    pub fn finish(&self) -> Result<()> {
        *self.is_over.lock() = true;
        self.calls.notify_one();
        let scribe = self.scribe.lock().take();
        scribe.map_or(Ok(()), |scribe| scribe.join().map_err(Error::from_panic)?)
    }
}

impl Track {
    /// Makes an event of the present time.
    #[cold]
    pub fn note(&self, event: impl FnOnce(u64) -> Event) {
        let event = event(self.tracer.now());
        self.tracer.push(self.queue, |events| events.push(event));
    }
}

impl std::fmt::Debug for Tracer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Tracer")
    }
}
