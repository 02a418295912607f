//! The actor's end of one stream's lane: issuing its operations in order, and completing them.
//!
//! An operation is *issued* when the backend has been given it, *finished* when the device has
//! done it, and *completed* when that is published. On the host the three are one moment.

mod deferred;

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use fencework_devices::{Event, StreamId, Streams};

use super::scheduler::Context;
use super::waits::{self, Blocker, Waiter};
use crate::error::guarded;
use crate::fence::Watch;
use crate::mailbox::{Arrival, Mode, Operation, Placement, Reader};
use crate::stall::Doing;
use crate::timeline::{Point, Timeline, TimelineRef, Wait};
use crate::trace::{LaneTrace, Track};
use crate::work::{Addresses, End, Issue, Progress};
use crate::{Error, Result};

/// A launch blocks when the driver's queue is full, which is reported to be near 1,000 entries.
const IN_FLIGHT_MAX: u64 = 512;
/// Kernels between two events, at most. A waiter is never tied to more later work than this.
const UNMARKED_MAX: u64 = 64;

pub(super) struct Lane {
    timeline: Arc<Timeline>,
    reader: Reader,
    stream: StreamId,
    marks_each: bool,
    waiter: Waiter,
    blocker: Option<Blocker>,
    held_failure: Option<Error>,
    /// The latest value that the backend has been given only a part of.
    begun: u64,
    /// The values up to which operations have an event, are finished, and are completed.
    marked: u64,
    finished: u64,
    completed: u64,
    /// Events that are not known to be complete, with the last value that each covers. The timeline
    /// has the same list, for other lanes.
    marks: VecDeque<(u64, Event)>,
    /// The latest value that someone waits for, and how far the lane had issued at its last poll.
    demanded: u64,
    polled: u64,
    is_starved: bool,
    /// What keeps the oldest finished operation from completing.
    unpublished: Option<Point>,
    waker: Waker,
    watch: Watch,
    /// With an operation's value, what its actor is [`Doing`] while it runs that.
    doing: u64,
    trace: Option<Box<LaneTrace>>,
    /// Whether anything has happened since the last rest.
    pub has_moved: bool,
    /// Whether the bell will ring when the lane can issue again.
    pub is_armed: bool,
    pub is_watched: bool,
}

impl Lane {
    pub fn new(arrival: Arrival, index: usize, waker: Waker, track: Option<Track>) -> Self {
        let Arrival { timeline, reader, stream, marks_each, role } = arrival;
        Self {
            doing: Doing::lane(index),
            trace: track.map(|track| Box::new(LaneTrace::new(track, &timeline, stream, role))),
            // SAFETY: the lane holds the timeline.
            waiter: Waiter::new(unsafe { TimelineRef::new(&timeline) }, stream),
            timeline,
            reader,
            stream,
            marks_each,
            blocker: None,
            held_failure: None,
            begun: 0,
            marked: 0,
            finished: 0,
            completed: 0,
            marks: VecDeque::new(),
            demanded: 0,
            polled: 0,
            is_starved: false,
            unpublished: None,
            waker,
            watch: Watch::default(),
            has_moved: false,
            is_armed: true,
            is_watched: false,
        }
    }

    #[inline]
    fn issued(&self) -> u64 {
        self.reader.taken()
    }

    /// Whether the lane waits for its device, which must be polled.
    pub fn is_in_flight(&self) -> bool {
        self.completed < self.issued() || !self.marks.is_empty() || self.is_starved
    }

    #[inline]
    pub fn is_held(&self) -> bool {
        self.blocker.is_some()
    }

    /// Issues up to `budget` operations, completes what it can, and returns how many steps that was.
    #[inline]
    pub fn advance(&mut self, context: &mut Context, budget: u64) -> u64 {
        let mut steps = 0;
        if self.blocker.as_ref().is_none_or(Blocker::is_gone) {
            self.blocker = None;
            self.reader.refresh();
            steps = match &mut self.trace {
                None => self.issue_some::<false>(context, budget),
                Some(trace) => {
                    trace.just_ended = None;
                    self.issue_some::<true>(context, budget)
                }
            };
        }
        if self.timeline.events.is_some() {
            steps += self.follow_device(context, steps == 0);
        }
        if steps > 0 {
            (self.has_moved, self.is_armed) = (true, false);
        }
        steps
    }

    #[inline(always)]
    fn issue_some<const IS_TRACED: bool>(&mut self, context: &mut Context, budget: u64) -> u64 {
        let mut steps = 0;
        while steps < budget && self.issue_next::<IS_TRACED>(context) {
            steps += 1;
        }
        context.device.doing.set(0);
        steps
    }

    /// Shows `visit` the trace, with the device's streams if their clock is the lane's.
    #[inline(always)]
    fn traced<const IS_TRACED: bool>(
        &mut self,
        context: &mut Context,
        visit: impl FnOnce(&mut LaneTrace, &Timeline, Option<&mut dyn Streams>),
    ) {
        if IS_TRACED && let Some(trace) = &mut self.trace {
            let has_clock = self.timeline.events.is_some() && context.lost.is_none();
            visit(trace, &self.timeline, if has_clock { context.backend.streams() } else { None });
        }
    }

    /// Whether it issued something.
    #[inline(always)]
    fn issue_next<const IS_TRACED: bool>(&mut self, context: &mut Context) -> bool {
        let Some(record) = self.reader.peek() else { return false };
        // SAFETY: this lane holds only operations, and this one has not completed.
        let operation = unsafe { Operation::at(record) };
        let is_deferred = self.timeline.events.is_some();
        if is_deferred && self.issued() - self.completed >= IN_FLIGHT_MAX {
            return false;
        }
        let streams =
            if is_deferred && context.lost.is_none() { context.backend.streams() } else { None };
        self.waiter.has_unmarked_work = self.marked < self.issued();
        if let Err(blocker) = self.waiter.pass(&operation, streams) {
            (self.blocker, self.is_armed) = (Some(blocker), false);
            self.traced::<IS_TRACED>(context, |trace, _, _| trace.hold());
            return false;
        }
        context.device.doing.set(self.doing + self.issued() + 1);
        self.traced::<IS_TRACED>(context, |trace, own, streams| {
            trace.begin(&operation, own, streams)
        });
        if self.timeline.cancellations.may_include(self.issued() + 1) {
            self.look_for_cancellation();
        }
        let outcome = match self.held_failure.take() {
            None => self.run(&operation, context),
            Some(failure) => Err(failure),
        };
        let was_starved =
            std::mem::replace(&mut self.is_starved, matches!(outcome, Ok(Progress::Starved)));
        match outcome {
            Ok(Progress::Done) => {}
            Ok(Progress::Partial) => {
                self.begun = self.issued() + 1;
                if is_deferred {
                    self.mark(context);
                }
                return true;
            }
            Ok(Progress::Starved) => return self.starve(&operation, context),
            Err(error) => {
                if !operation.may_fail(&error) {
                    self.held_failure = Some(error);
                    return self.starve(&operation, context);
                }
                if was_starved {
                    Self::abandon(&operation, context);
                }
                if !self.fail_head(&operation, error) {
                    return false;
                }
            }
        }
        self.traced::<IS_TRACED>(context, |trace, _, streams| trace.end(streams));
        self.waiter.advance();
        // SAFETY: `peek` returned it.
        unsafe { self.reader.take() };
        if !is_deferred {
            self.complete::<IS_TRACED>(operation, context);
        } else if self.marks_each
            || self.issued() - self.marked >= UNMARKED_MAX
            || self.take_demands()
        {
            self.mark(context);
        }
        true
    }

    #[cold]
    #[inline(never)]
    fn look_for_cancellation(&mut self) {
        if self.begun <= self.issued() && self.held_failure.is_none() {
            self.held_failure = self.timeline.cancellations.cause(self.issued() + 1);
        }
    }

    /// The head cannot go on for now. Returns `false`.
    #[inline(never)]
    fn starve(&mut self, operation: &Operation<'_>, context: &mut Context) -> bool {
        self.begun = self.issued() + 1;
        if let Some(point) = operation.awaited() {
            (self.blocker, self.is_starved, self.is_armed) =
                (Some(Blocker::Incomplete(point)), false, false);
        }
        self.mark_rest(context);
        false
    }

    /// The operation has failed while the backend had put off a piece of it.
    #[cold]
    fn abandon(operation: &Operation<'_>, context: &mut Context) {
        // SAFETY: it has been run before, so its buffers have memory.
        let mut arguments = unsafe { Addresses::new(operation.accesses) };
        for access in operation.accesses {
            let (address, bytes) = arguments.next_range();
            if access.mode != Mode::Read {
                context.backend.abandon(address..address + bytes);
            }
        }
    }

    /// Returns `false` if it holds the failure back, while an input from another stream may yet
    /// fail. That would be the first cause, as when a copy finds its source's GPU faulted.
    #[cold]
    fn fail_head(&mut self, operation: &Operation<'_>, error: Error) -> bool {
        let is_foreign =
            |wait: &&Wait| wait.inputs > 0 && !std::ptr::eq(&*wait.point.timeline, &*self.timeline);
        let undecided =
            operation.waits.iter().filter(is_foreign).find(|wait| !wait.point.is_complete());
        match undecided.filter(|_| waits::failed_input(operation).is_none()) {
            Some(wait) => {
                (self.blocker, self.is_armed) = (Some(Blocker::Incomplete(wait.point)), false);
                self.held_failure = Some(error);
                false
            }
            None => {
                // An input may have failed, and completed, since the last look.
                let cause = waits::failed_input(operation).unwrap_or(error);
                self.timeline.fail(self.issued() + 1, self.issued() + 1, cause);
                true
            }
        }
    }

    /// Hands the work to the backend, unless it is to be skipped. Its waits have been passed.
    #[inline(always)]
    fn run(&self, operation: &Operation<'_>, context: &mut Context) -> Result<Progress> {
        // A checkpoint whose parts have reached the host outlives its device.
        let needs_device = || self.stream != StreamId::HOST || !operation.accesses.is_empty();
        let lost = || context.lost.as_ref().filter(|_| needs_device()).cloned();
        if let Some(cause) = waits::failed_input(operation).or_else(lost) {
            return Err(cause);
        }
        let slots = || operation.accesses.iter().flat_map(|access| access.slot);
        // SAFETY: a placement precedes every use, and the free waits for this operation.
        let placements = || slots().map(|slot| unsafe { slot.get() });
        let lack =
            placements().any(Placement::may_lack).then(|| placements().find_map(Placement::lack));
        let outcome = match lack.flatten() {
            Some(cause) => Err(cause.within("a buffer got no memory")),
            None => {
                // SAFETY: as above, and none has failed.
                let arguments = unsafe { Addresses::new(operation.accesses) };
                let Context { backend, fault, is_simulated, .. } = context;
                let mut issue =
                    Issue { backend: &mut **backend, stream: self.stream, arguments, fault };
                if *is_simulated {
                    let header = operation.header();
                    issue.simulate(header.name, header.site, operation.is_body(), |issue| {
                        operation.issue(issue)
                    })
                } else {
                    guarded(|| operation.issue(&mut issue))
                }
            }
        };
        outcome.map_err(|error| match error.is_passed_on() {
            true => error,
            false => context.blame(&error, operation.header().name, operation.header().site),
        })
    }

    /// Publishes the oldest operation, which has finished, and whose waits have completed.
    #[inline(always)]
    fn complete<const IS_TRACED: bool>(&mut self, operation: Operation<'_>, context: &mut Context) {
        let value = self.completed + 1;
        self.traced::<IS_TRACED>(context, |trace, own, streams| {
            trace.complete(&operation, own, value, streams)
        });
        if operation.needs_finish() {
            self.finish(operation, value, context);
        }
        // SAFETY: it was taken, and is not used again.
        unsafe {
            self.reader.oldest();
            self.reader.release();
        }
        self.completed = value;
        self.timeline.completed.advance(value);
    }

    fn finish(&self, operation: Operation<'_>, value: u64, context: &mut Context) {
        let (name, site) = (operation.header().name, operation.header().site);
        let failure = self.timeline.failure(value, value);
        let end = End {
            failure: failure.as_ref(),
            site,
            helper: &context.helper,
            backend: &mut *context.backend,
        };
        // SAFETY: `complete` only releases the record after this.
        if let (Err(error), None) = (guarded(|| unsafe { operation.finish(end) }), &failure) {
            self.timeline.fail(value, value, context.blame(&error, name, site));
        }
    }

    /// The lane has been quiet for a while: arranges for the bell to ring when it can issue again.
    pub fn arm(&mut self, context: &mut Context, park: impl FnOnce(&mut Reader) -> bool) {
        self.mark_rest(context);
        if self.is_armed {
            return;
        }
        if self
            .unpublished
            .is_some_and(|point| point.timeline.completed.watch(point.value, &self.waker).is_none())
        {
            return;
        }
        self.reader.refresh();
        let has_head = self.reader.peek().is_some();
        self.is_armed = match &self.blocker {
            Some(blocker) => {
                self.watch = blocker.watch(&self.waker);
                !blocker.is_gone()
            }
            // A head that is not held waits for the device, or for its turn.
            None if has_head => self.is_starved || self.issued() - self.completed >= IN_FLIGHT_MAX,
            None => park(&mut self.reader),
        };
    }
}
