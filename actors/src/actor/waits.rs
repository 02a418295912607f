//! Passing the waits of the operation at the head of a lane, without ever blocking.

use std::task::Waker;

use fencework_devices::{StreamId, Streams};

use crate::fence::Watch;
use crate::mailbox::Operation;
use crate::timeline::{Counter, Point, Points, TimelineRef};
use crate::{Error, Fence};

/// What holds a lane.
#[derive(Clone)]
pub(super) enum Blocker {
    /// The point has no event yet.
    Unissued(Point),
    Incomplete(Point),
    Host(Fence),
}

impl Blocker {
    #[inline]
    fn counter(&self) -> Result<(&Counter, u64), &Fence> {
        match self {
            Self::Unissued(Point { timeline, value }) => Ok((
                timeline.events.as_ref().map_or(&timeline.completed, |events| &events.issued),
                *value,
            )),
            Self::Incomplete(point) => Ok((&point.timeline.completed, point.value)),
            Self::Host(fence) => Err(fence),
        }
    }

    #[inline]
    pub fn is_gone(&self) -> bool {
        self.counter().map_or_else(Fence::is_resolved, |(counter, value)| counter.get() >= value)
    }

    /// Has `waker` woken when the blocker may be gone. Look again afterwards.
    pub fn watch(&self, waker: &Waker) -> Watch {
        match self.counter() {
            // The counter is certain to get there, so the ticket need never be withdrawn.
            Ok((counter, value)) => {
                counter.watch(value, waker);
                Watch::default()
            }
            Err(fence) => Watch::new(fence, waker),
        }
    }
}

/// A lane's progress through waits.
pub(super) struct Waiter {
    own: TimelineRef,
    stream: StreamId,
    /// How many of the head's own waits have been passed.
    passed: usize,
    /// What the stream has already been told to wait for.
    awaited: Points,
    /// Whether the stream has work with no event after it. Such work is marked before the stream
    /// is told to wait, or whoever needs that work would wait too.
    pub has_unmarked_work: bool,
}

impl Waiter {
    pub fn new(own: TimelineRef, stream: StreamId) -> Self {
        Self { own, stream, passed: 0, awaited: Points::default(), has_unmarked_work: false }
    }

    /// On success, whatever the stream does next follows all that `operation` must follow.
    /// Without `streams`, that is because all of it has completed.
    #[inline(always)]
    pub fn pass(
        &mut self,
        operation: &Operation<'_>,
        mut streams: Option<&mut (dyn Streams + '_)>,
    ) -> Result<(), Blocker> {
        let mut in_order = Some(self.own);
        if let Some(extras) = &operation.header().extras {
            // These come first, so that the stream is told nothing while the operation is gated.
            if let Some(fence) = extras.host_waits.iter().find(|fence| !fence.is_resolved()) {
                fence.demand();
                return Err(Blocker::Host(fence.clone()));
            }
            if extras.touches_host {
                (streams, in_order) = (None, None);
            }
        }
        // Last first: an output's readers tend to end before an input's writer, and looking at them
        // meanwhile takes a cache miss off the critical path.
        for wait in operation.waits[..operation.waits.len() - self.passed].iter().rev() {
            if Some(wait.point.timeline) != in_order && !wait.point.is_complete() {
                self.follow(wait.point, streams.as_deref_mut())?;
            }
            self.passed += 1;
        }
        for access in operation.accesses {
            // SAFETY: the waits just passed include the placement of each first use.
            for &point in unsafe { access.inherited() } {
                if Some(point.timeline) != in_order && !point.is_complete() {
                    self.follow(point, streams.as_deref_mut())?;
                }
            }
        }
        Ok(())
    }

    /// The head has been issued.
    #[inline]
    pub fn advance(&mut self) {
        self.passed = 0;
    }

    fn follow(
        &mut self,
        point: Point,
        streams: Option<&mut (dyn Streams + '_)>,
    ) -> Result<(), Blocker> {
        point.timeline.demand(point.value);
        let (Some(streams), Some(events)) = (streams, &point.timeline.events) else {
            return Err(Blocker::Incomplete(point));
        };
        if self
            .awaited
            .iter()
            .any(|known| known.timeline == point.timeline && known.value >= point.value)
        {
            return Ok(());
        }
        if events.issued.get() < point.value || self.has_unmarked_work {
            return Err(Blocker::Unissued(point));
        }
        // With no event, or one that the driver refuses since its GPU is lost, completion will do.
        let (value, event) = events.covering(point.value).ok_or(Blocker::Incomplete(point))?;
        streams.wait(self.stream, &event).map_err(|_| Blocker::Incomplete(point))?;
        // The list only saves repeated waits, so it is kept short enough to search.
        if self.awaited.len() == Points::SEARCHED_MAX {
            self.awaited.clear();
        }
        self.awaited.add(Point { value, ..point });
        Ok(())
    }
}

/// Something that an issued operation of the lane `own` follows, and that is not yet published.
///
/// # Safety
/// The operation's waits have been passed, and it has not completed.
pub(super) unsafe fn first_incomplete(
    operation: &Operation<'_>,
    own: TimelineRef,
) -> Option<Point> {
    // SAFETY: the same contract.
    let earlier = unsafe { operation.inherited() };
    let mut points = operation.waits.iter().map(|wait| wait.point).chain(earlier);
    points.find(|point| point.timeline != own && !point.is_complete())
}

/// The first failure known so far among what `operation` reads, or was told to follow.
#[inline]
pub(super) fn failed_input(operation: &Operation<'_>) -> Option<Error> {
    let host_waits = || {
        operation
            .header()
            .extras
            .as_ref()?
            .host_waits
            .iter()
            .find_map(|fence| fence.outcome()?.err())
    };
    operation.waits.iter().find_map(|wait| wait.failure()).or_else(host_waits)
}
