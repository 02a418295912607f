//! The user's view of timelines.

mod alarm;
mod combine;
mod combined;
mod future;
mod gating;
mod waiting;

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use combined::{Combined, Rule, Walk};
pub use future::FenceFuture;
use smallvec::SmallVec;
pub(crate) use waiting::Watch;

use crate::graph::recording;
use crate::home::Home;
use crate::sim::Engine;
use crate::timeline::{Claim, Timeline};
use crate::{Error, ErrorKind, Result};

/// The outcome of an operation, of several, or of a semaphore's reaching a value.
///
/// Every fence resolves, once and for good: with success, or with the first cause of failure. It
/// may be waited for, awaited, polled, passed to [`after`](crate::Queue::after) or ignored.
/// Dropping one cancels nothing. The default fence has already succeeded.
///
/// ```
/// # use fencework::{Fence, Runtime};
/// # fn main() -> fencework::Result<()> {
/// let rt = Runtime::host(2)?;
/// let (d0, d1) = (rt.device(0)?, rt.device(1)?);
/// let (mut a, mut b) = (d0.alloc::<f32>(1024)?, d1.alloc::<f32>(1024)?);
/// let both = Fence::all([d0.fill(1.0, &mut a)?, d1.fill(2.0, &mut b)?]);
/// both.wait()?;
/// assert!(matches!(both.poll(), Some(Ok(()))));
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
pub struct Fence(Shape);

#[derive(Clone, Default)]
enum Shape {
    #[default]
    Done,
    One(Run),
    Many(Arc<Combined>),
}

/// Consecutive values of one timeline. It fails if any of them does.
#[derive(Clone)]
pub(crate) struct Run {
    /// It is a claim on the value `first`.
    pub timeline: Claim,
    pub first: u64,
    pub last: u64,
    /// Whether an invocation only waits for these, so that cancelling it spares them.
    pub is_followed: bool,
}

impl Run {
    #[inline]
    fn outcome(&self) -> Option<Result<()>> {
        let outcome = || self.timeline.failure(self.first, self.last).map_or(Ok(()), Err);
        (self.timeline.completed.get() >= self.last).then(outcome)
    }
}

/// One of the things that must all resolve for a fence to succeed.
enum Member<'a> {
    Run(&'a Run),
    Choice(&'a Arc<Combined>),
}

impl Member<'_> {
    fn to_fence(&self) -> Fence {
        Fence(match *self {
            Self::Run(run) => Shape::One(run.clone()),
            Self::Choice(choice) => Shape::Many(Arc::clone(choice)),
        })
    }
}

/// What an operation makes of a fence that it is to follow.
pub(crate) enum Part<'a> {
    /// Operations of a stream, which a device can wait for.
    Stream(&'a Run),
    /// A semaphore's value or a choice, which the actor waits for.
    Host(Fence),
}

impl Fence {
    /// Blocks until the fence resolves.
    ///
    /// # Errors
    /// The first failure among the fence's operations and all that they depend on. It is
    /// [`InvalidUse`](ErrorKind::InvalidUse) to wait inside a kernel, a closure or a recording, and
    /// [`Forked`](ErrorKind::Forked) in a child process. The wait gives up
    /// as [`Stalled`](ErrorKind::Stalled) if it has lasted for the
    /// [stall timeout](crate::Builder::stall_timeout) only because a full device gave a buffer
    /// memory that is held behind a semaphore or, in a simulation, behind any semaphore. So does a
    /// wait for ranks whose operations, or the memory that those need, wait for each other.
    #[inline]
    #[track_caller]
    pub fn wait(&self) -> Result<()> {
        recording::check_may_wait()?;
        self.block(None).map(|outcome| self.report(outcome))?
    }

    /// Blocks until the fence resolves, or `timeout` has passed.
    ///
    /// # Errors
    /// As for [`wait`](Self::wait), or [`Timeout`](ErrorKind::Timeout), which changes nothing.
    #[track_caller]
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        recording::check_may_wait()?;
        self.block(Some(timeout)).map(|outcome| self.report(outcome))?
    }

    /// As [`wait_timeout`](Self::wait_timeout), until `deadline`.
    ///
    /// # Errors
    /// As for [`wait_timeout`](Self::wait_timeout).
    #[track_caller]
    pub fn wait_until(&self, deadline: Instant) -> Result<()> {
        self.wait_timeout(deadline.saturating_duration_since(Instant::now()))
    }

    /// The outcome, or `None` while the fence is unresolved. This never blocks.
    ///
    /// # Errors
    /// The fence's failure. While a graph is recorded or after a `fork`, it is a refusal, which says nothing of the fence.
    #[track_caller]
    pub fn poll(&self) -> Option<Result<()>> {
        self.look(self.identity(), None)
    }

    /// Has those of its operations skipped that have not been issued, such as the rest of an
    /// [invocation](crate::Runtime::invoke). They fail with [`Cancelled`](ErrorKind::Cancelled), poison what they
    /// were to write, and still complete only after what they wait for. A collective fails on every rank. It
    /// spares what an invocation was told to follow, and the members of a [choice](Self::any) among several.
    #[track_caller]
    pub fn cancel(&self) {
        let cause = Error::here(ErrorKind::Cancelled, "it was cancelled");
        cause.passed_on().mark_seen();
        self.for_each_member(&mut |member| {
            if let Member::Run(Run { timeline, first, last, is_followed: false }) = member
                && timeline.has_operations
                && !timeline.home.is_forked()
            {
                timeline.cancel(*first..=*last, &cause);
            }
        });
    }

    /// A poll by `poller`, which a simulation wakes when it should look again.
    #[inline]
    #[track_caller]
    fn look(&self, poller: (usize, u64), waker: Option<&Waker>) -> Option<Result<()>> {
        if let Err(refusal) =
            self.home().map_or(Ok(()), |home| home.check_process()).and(recording::check_may_wait())
        {
            return Some(Err(refusal));
        }
        self.demand();
        if !self.is_resolved() {
            self.for_each_simulation(|engine| engine.nudge(poller, waker));
        }
        self.outcome().map(|outcome| self.report(outcome))
    }

    /// A fence that succeeds once all of `fences` have, and fails if one does. That may show only
    /// once the later ones of the same stream have ended.
    pub fn all(fences: impl IntoIterator<Item = impl Into<Fence>>) -> Self {
        combine::all(&SmallVec::<Self, 4>::from_iter(fences.into_iter().map(Into::into)))
    }

    /// A fence with the outcome of the first of `fences` that is seen to resolve. With none, it
    /// has succeeded, and with one, it is that fence.
    pub fn any(fences: impl IntoIterator<Item = impl Into<Fence>>) -> Self {
        combine::any(&SmallVec::<Self, 4>::from_iter(fences.into_iter().map(Into::into)))
    }

    /// The fence of a stream's operation `value`.
    #[inline]
    pub(crate) fn claimed(claim: Claim, value: u64) -> Self {
        Self(Shape::One(Run { timeline: claim, first: value, last: value, is_followed: false }))
    }

    /// The fence of a point. If the timeline is a stream's, the point's failure may be forgotten.
    pub(crate) fn point(timeline: Arc<Timeline>, value: u64) -> Self {
        Self::claimed(timeline.into(), value)
    }

    /// A fence that follows the point, and has none of its failures.
    pub(crate) fn completion(timeline: impl Into<Claim>, value: u64) -> Self {
        let timeline = timeline.into();
        Self(Shape::One(Run { timeline, first: value + 1, last: value, is_followed: true }))
    }

    /// A fence that follows this one operation, and has none of its failures.
    pub(crate) fn ending(&self) -> Self {
        let Shape::One(run) = &self.0 else { unreachable!("an operation's fence is one point") };
        Self::completion(run.timeline.clone(), run.last)
    }

    pub(crate) fn for_invocation(name: &'static str, after: Self, runs: Vec<Run>) -> Self {
        combine::invocation(name, after, runs)
    }

    /// Whether this is the default fence.
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        matches!(self.0, Shape::Done)
    }

    pub(crate) fn is_resolved(&self) -> bool {
        self.outcome().is_some()
    }

    /// The outcome, without counting a failure as seen.
    #[inline]
    pub(crate) fn outcome(&self) -> Option<Result<()>> {
        match &self.0 {
            Shape::Done => Some(Ok(())),
            Shape::One(run) => run.outcome(),
            Shape::Many(combined) => combined.outcome(),
        }
    }

    /// Hands an outcome to the user.
    #[inline]
    fn report(&self, outcome: Result<()>) -> Result<()> {
        outcome.map_err(|error| {
            error.mark_seen();
            match &self.0 {
                Shape::Many(combined) => match combined.invocation {
                    Some(name) => crate::invoke::in_invocation(name, &error),
                    None => error,
                },
                _ => error,
            }
        })
    }

    fn as_combined(&self) -> Option<&Arc<Combined>> {
        if let Shape::Many(combined) = &self.0 { Some(combined) } else { None }
    }

    /// Visits its runs, at any depth.
    #[inline]
    fn for_each_run(&self, visit: &mut impl FnMut(&Run)) {
        match &self.0 {
            Shape::Done => {}
            Shape::One(run) => visit(run),
            Shape::Many(combined) => {
                for node in combined.below(|_| true).iter().chain([combined]) {
                    node.runs.iter().for_each(&mut *visit);
                }
            }
        }
    }

    /// Visits its members through any depth of `all`, and not those of a choice.
    fn for_each_member(&self, visit: &mut impl FnMut(Member<'_>)) {
        let is_all = |node: &Combined| node.rule == Rule::All;
        match &self.0 {
            Shape::Done => {}
            Shape::One(run) => visit(Member::Run(run)),
            Shape::Many(choice) if !is_all(choice) => visit(Member::Choice(choice)),
            Shape::Many(all) => {
                for node in all.below(is_all).iter().chain([all]) {
                    for choice in node.inner().iter().filter(|member| !is_all(member)) {
                        visit(Member::Choice(choice));
                    }
                    for run in &node.runs {
                        visit(Member::Run(run));
                    }
                }
            }
        }
    }

    /// The last of its parts that it still waits for.
    pub(crate) fn pending_part(&self) -> Option<Run> {
        match &self.0 {
            _ if self.is_resolved() => None,
            Shape::Done => None,
            Shape::One(run) => Some(run.clone()),
            Shape::Many(combined) => {
                let nodes =
                    Walk::default().from(vec![Arc::clone(combined)], Combined::is_undecided);
                let runs = nodes.iter().flat_map(|node| &node.runs);
                runs.rev().find(|run| run.outcome().is_none()).cloned()
            }
        }
    }

    /// A kernel that polls is inside its simulation already.
    #[inline]
    fn for_each_simulation(&self, mut visit: impl FnMut(&Engine)) {
        let mut last = std::ptr::null();
        self.for_each_run(&mut |run| {
            let home = &run.timeline.home;
            if std::mem::replace(&mut last, Arc::as_ptr(home)) != Arc::as_ptr(home)
                && let Some(engine) = home.engine().filter(|_| !crate::home::is_actor_thread())
            {
                visit(&engine);
            }
        });
    }

    #[inline]
    pub(crate) fn demand(&self) {
        self.for_each_run(&mut |run| run.timeline.demand(run.last));
    }

    #[inline]
    fn home(&self) -> Option<&Arc<Home>> {
        match &self.0 {
            Shape::Done => None,
            Shape::One(run) => Some(&run.timeline.home),
            Shape::Many(combined) => Some(&combined.home),
        }
    }

    /// Visits what an operation of the runtime `home` must wait for, to follow this fence.
    ///
    /// # Errors
    /// If the fence still depends on another runtime, whose shutdown ours could not wait for.
    #[track_caller]
    pub(crate) fn for_each_part(
        &self,
        home: &Arc<Home>,
        visit: &mut impl FnMut(Part<'_>),
    ) -> Result<()> {
        let mut is_ours = true;
        self.for_each_member(&mut |member| match member {
            Member::Run(run)
                if run.timeline.semaphore.is_none() && Arc::ptr_eq(&run.timeline.home, home) =>
            {
                visit(Part::Stream(run));
            }
            member => {
                let fence = member.to_fence();
                match fence.outcome() {
                    Some(Ok(())) => return,
                    Some(Err(_)) => {}
                    None => fence
                        .for_each_run(&mut |run| is_ours &= Arc::ptr_eq(&run.timeline.home, home)),
                }
                visit(Part::Host(fence));
            }
        });
        if !is_ours {
            let why = "work cannot wait for an unresolved fence of another runtime";
            return Err(Error::here(ErrorKind::WrongDevice, why));
        }
        Ok(())
    }

    /// The values of `timeline` that it waits for, and its other parts. It is `None` if a choice
    /// among several has any of those values.
    pub(crate) fn split_by(
        &self,
        timeline: &Arc<Timeline>,
    ) -> Option<(Vec<RangeInclusive<u64>>, Vec<Self>)> {
        let (mut runs, mut others, mut is_mixed) = (Vec::new(), Vec::new(), false);
        self.for_each_member(&mut |member| match member {
            Member::Run(run) if Arc::ptr_eq(&run.timeline, timeline) => {
                runs.push(run.first..=run.last);
            }
            member => {
                let other = member.to_fence();
                other.for_each_run(&mut |run| is_mixed |= Arc::ptr_eq(&run.timeline, timeline));
                others.push(other);
            }
        });
        (!is_mixed).then_some((runs, others))
    }

    /// What it waits on, and for which value.
    pub(crate) fn identity(&self) -> (usize, u64) {
        match &self.0 {
            Shape::Done => (0, 0),
            Shape::One(run) => (run.timeline.id as usize, run.last),
            Shape::Many(combined) => (!Arc::as_ptr(combined).addr(), 0),
        }
    }
}

impl From<&Fence> for Fence {
    fn from(fence: &Fence) -> Self {
        fence.clone()
    }
}

impl fmt::Debug for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.outcome() {
            None => f.write_str("Fence(pending)"),
            Some(Ok(())) => f.write_str("Fence(succeeded)"),
            Some(Err(error)) => write!(f, "Fence(failed: {error})"),
        }
    }
}
