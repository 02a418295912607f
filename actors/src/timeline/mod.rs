//! Timelines: what has completed, what has failed, and what is gated.
//!
//! The n-th operation of a stream is the point n of that stream's timeline. A point completes only
//! after every point that it waited for, whether it succeeded or not. Reuse of memory rests on that.

mod cancellations;
mod claim;
mod counter;
mod events;
mod failures;
mod gates;
mod reminders;
mod source;

use std::cmp::Reverse;
use std::ops::{Deref, RangeInclusive};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use smallvec::SmallVec;

use cancellations::Cancellations;
pub(crate) use claim::{Claim, Claims};
pub(crate) use counter::{Counter, Ticket};
pub(crate) use events::Events;
use failures::Failures;
pub(crate) use gates::{Gate, GateSet, Gates};
pub(crate) use reminders::Reminders;
pub(crate) use source::TimelineSource;

use crate::Error;
use crate::error::Site;
use crate::home::Home;

pub(crate) struct Timeline {
    pub completed: Counter,
    /// Rises from each timeline to the next. Unlike an address, it sorts the same in every run.
    pub id: u64,
    /// Present where work completes after it is issued.
    pub events: Option<Box<Events>>,
    /// Whether it is a stream's.
    pub has_operations: bool,
    pub gates: Gates,
    pub home: Arc<Home>,
    /// Where the semaphore was made, if this is one.
    pub semaphore: Option<Site>,
    pub failures: Failures,
    pub cancellations: Cancellations,
}

impl Timeline {
    pub fn new(home: &Arc<Home>) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Self {
            completed: Counter::new(0),
            id: MADE.fetch_add(1, Ordering::Relaxed),
            events: None,
            has_operations: false,
            gates: Gates::default(),
            home: Arc::clone(home),
            semaphore: None,
            failures: Failures::default(),
            cancellations: Cancellations::default(),
        }
    }

    pub fn for_stream(home: &Arc<Home>, has_events: bool) -> Self {
        let mut timeline = Self::new(home);
        timeline.events = has_events.then(Box::default);
        timeline.has_operations = true;
        timeline
    }

    pub fn for_semaphore(home: &Arc<Home>, value: u64, site: Site) -> Self {
        let mut timeline = Self::new(home);
        timeline.completed = Counter::new(value);
        timeline.semaphore = Some(site);
        timeline
    }

    /// Fails the values `first..=last`. This comes before they are published as issued or complete.
    pub fn fail(&self, first: u64, last: u64, cause: Error) {
        if self.failures.add(first, last, cause) && self.has_operations {
            self.home.failure_allowance.spend();
        }
    }

    /// The earliest failure among the values `first..=last`.
    #[inline]
    pub fn failure(&self, first: u64, last: u64) -> Option<Error> {
        if self.failures.may_have_from(first) { self.failures.earliest(first, last) } else { None }
    }

    /// Has these operations skipped, unless they have been issued.
    pub fn cancel(&self, values: RangeInclusive<u64>, cause: &Error) {
        self.cancellations.add(values, cause, self.completed.get());
    }

    /// Says that someone will wait for `value`, so that its owner marks it with an event promptly.
    #[inline]
    pub fn demand(&self, value: u64) {
        if let Some(events) = &self.events {
            events.demand(value);
        }
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        for cause in self.failures.take_causes() {
            self.home.discard(cause);
        }
    }
}

/// A stream's timeline, named without counting references.
///
/// A runtime keeps its streams' timelines until it is dropped itself, and a `TimelineRef` is stored
/// only in that runtime's ledgers, mailboxes and actors. Users' fences hold an `Arc` instead.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) struct TimelineRef(NonNull<Timeline>);

// SAFETY: it stands for `&Timeline`, and `Timeline` is `Sync`.
unsafe impl Send for TimelineRef {}
// SAFETY: as above.
unsafe impl Sync for TimelineRef {}

impl TimelineRef {
    /// # Safety
    /// The timeline outlives every copy of the result.
    #[inline]
    pub unsafe fn new(timeline: &Arc<Timeline>) -> Self {
        // SAFETY: an `Arc`'s pointer is not null.
        Self(unsafe { NonNull::new_unchecked(Arc::as_ptr(timeline).cast_mut()) })
    }

    #[inline]
    pub fn to_arc(self) -> Arc<Timeline> {
        // SAFETY: the pointer is that of an `Arc` which is still alive.
        unsafe {
            Arc::increment_strong_count(self.0.as_ptr());
            Arc::from_raw(self.0.as_ptr())
        }
    }
}

impl Deref for TimelineRef {
    type Target = Timeline;

    #[inline]
    fn deref(&self) -> &Timeline {
        // SAFETY: promised to `new`.
        unsafe { self.0.as_ref() }
    }
}

/// One operation of one stream.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) struct Point {
    pub timeline: TimelineRef,
    pub value: u64,
}

impl Point {
    #[inline]
    pub fn is_complete(&self) -> bool {
        self.timeline.completed.get() >= self.value
    }

    pub fn is_gated(&self) -> bool {
        self.timeline.gates.find(self.value, |_| true)
    }
}

/// The latest point on each of some timelines. Among many, a timeline may also have earlier ones.
#[derive(Clone, Default, PartialEq, Eq, Debug)]
pub(crate) struct Points(SmallVec<Point, 2>);

impl Points {
    /// A longer list is not searched for each new point, which would take quadratic time.
    pub const SEARCHED_MAX: usize = 32;

    #[inline]
    pub fn add(&mut self, point: Point) {
        if self.0.len() > Self::SEARCHED_MAX {
            return self.add_to_many(point);
        }
        match self.0.iter_mut().find(|known| known.timeline == point.timeline) {
            Some(known) => known.value = known.value.max(point.value),
            None => self.0.push(point),
        }
    }

    #[cold]
    fn add_to_many(&mut self, point: Point) {
        if self.0.len() == self.0.capacity() {
            self.0.sort_by_key(|known| (known.timeline.id, Reverse(known.value)));
            self.0.dedup_by_key(|known| known.timeline);
            self.0.reserve(self.0.len());
        }
        self.0.push(point);
    }

    #[inline]
    pub fn add_all(&mut self, points: &[Point]) {
        points.iter().for_each(|&point| self.add(point));
    }

    #[inline]
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Forgets the points that have completed, and says whether any is left.
    pub fn keep_pending(&mut self) -> bool {
        self.0.retain(|point| !point.is_complete());
        !self.0.is_empty()
    }
}

impl Deref for Points {
    type Target = [Point];

    #[inline]
    fn deref(&self) -> &[Point] {
        &self.0
    }
}

/// A point that an operation follows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wait {
    pub point: Point,
    /// How many values, ending with the point's, pass their failure on. It is zero where only the
    /// order matters. So a range is poisoned exactly while its last writer is a failed operation.
    pub inputs: u64,
}

impl Wait {
    #[inline]
    pub fn order(point: Point) -> Self {
        Self { point, inputs: 0 }
    }

    #[inline]
    pub fn failure(&self) -> Option<Error> {
        let Point { timeline, value } = self.point;
        if self.inputs == 0 { None } else { timeline.failure(self.first_input(), value) }
    }

    #[inline]
    pub fn first_input(&self) -> u64 {
        self.point.value + 1 - self.inputs
    }
}

#[cfg(test)]
pub(crate) fn test_timeline() -> TimelineRef {
    let home = Arc::new(Home::new(std::time::Duration::MAX));
    // SAFETY: it is leaked.
    unsafe { TimelineRef::new(Box::leak(Box::new(Arc::new(Timeline::new(&home))))) }
}
