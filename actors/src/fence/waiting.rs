//! Blocking a thread on a fence: spin, then yield, then sleep.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::{Fence, Member, Run, Shape};
use crate::pacing::{LINGER, Spinner};
use crate::sim::{Halt, RankWait};
use crate::stall::{StallCheck, Waiter};
use crate::timeline::{Events, Ticket, Timeline};
use crate::{Error, ErrorKind, Result, home};

const EXPLAINED_TIMEOUT_MIN: Duration = Duration::from_millis(10);

/// A waker's registrations with the timelines of a fence. Dropping it withdraws them.
#[derive(Default)]
pub(crate) struct Watch(SmallVec<(Arc<Timeline>, Ticket), 1>);

impl Watch {
    /// `waker` is woken whenever a part of `fence` resolves. Look at the fence again afterwards.
    pub fn new(fence: &Fence, waker: &Waker) -> Self {
        let mut tickets = SmallVec::new();
        fence.for_each_run(&mut |run| {
            run.timeline.demand(run.last);
            let ticket = run.timeline.completed.watch(run.last, waker);
            tickets.extend(ticket.map(|ticket| (Arc::clone(&run.timeline), ticket)));
        });
        Self(tickets)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        for (timeline, ticket) in self.0.iter().filter(|(timeline, _)| !timeline.home.is_forked()) {
            timeline.completed.forget(*ticket);
        }
    }
}

struct Unpark(Thread);

impl Unpark {
    fn this_thread() -> Waker {
        Waker::from(Arc::new(Self(thread::current())))
    }
}

thread_local! {
    static WAKER: Waker = Unpark::this_thread();
}

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Release);
    }
}

impl Fence {
    /// The fence's outcome, inside the wait's own.
    #[inline]
    #[track_caller]
    pub(super) fn block(&self, timeout: Option<Duration>) -> Result<Result<()>> {
        home::check_not_actor()?;
        let Some(home) = self.home() else { return Ok(Ok(())) };
        home.check_process()?;
        self.demand();
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let is_simulated = home.engine.get().is_some();
        if timeout == Some(Duration::ZERO) && !self.is_resolved() {
            // It is a poll, and a simulation moves on for one that is repeated.
            self.for_each_simulation(|engine| engine.nudge(self.identity(), None));
        }
        let traced = home
            .tracer
            .as_ref()
            .filter(|_| !self.is_resolved())
            .map(|tracer| (tracer, tracer.now()));
        let outcome = match if is_simulated { self.outcome() } else { self.linger(deadline) } {
            Some(outcome) => Ok(outcome),
            None => self.sleep(timeout.zip(deadline), home.stall_timeout),
        };
        if let Some((tracer, start)) = traced {
            tracer.note_caller("wait", std::panic::Location::caller(), None, start);
        }
        outcome
    }

    /// Waits for the operation's completion, and leaves its failure for others to see.
    ///
    /// # Errors
    /// If `timeout` passes, or the wait stalls.
    #[track_caller]
    pub(crate) fn settle(&self, timeout: Option<Duration>) -> Result<()> {
        self.block(timeout).map(drop)
    }

    /// Blocks until this one operation has one of its stream's `events`, or has completed.
    #[track_caller]
    pub(crate) fn wait_until_issued(&self, events: &Events) -> Result<()> {
        let Shape::One(run) = &self.0 else { unreachable!("an operation's fence is one point") };
        let (patience, waker, start) =
            (run.timeline.home.stall_timeout, Unpark::this_thread(), Instant::now());
        run.timeline.home.check_caller()?;
        self.demand();
        // The counter is certain to get there, so the ticket need never be withdrawn.
        events.issued.watch(run.last, &waker);
        let mut check = StallCheck::new(Waiter::Thread);
        while events.issued.get() < run.last {
            thread::park_timeout(patience.max(LINGER));
            self.demand();
            if start.elapsed() >= patience {
                self.check_not_stalled(&mut check, patience)?;
            }
        }
        Ok(())
    }

    /// The runs that have not completed. A choice among several is waited for.
    #[track_caller]
    pub(crate) fn pending_runs(&self) -> Result<Vec<Run>> {
        let mut runs = Vec::new();
        let mut choices = Vec::new();
        self.for_each_member(&mut |member| match member {
            Member::Run(run) => runs.extend(run.outcome().is_none().then(|| run.clone())),
            Member::Choice(_) => choices.push(member.to_fence()),
        });
        for choice in choices {
            choice.settle(None)?;
        }
        Ok(runs)
    }

    fn linger(&self, deadline: Option<Instant>) -> Option<Result<()>> {
        let mut spinner = Spinner::default();
        loop {
            if let Some(outcome) = self.outcome() {
                return Some(outcome);
            }
            if let Some(now) = spinner.pause(self.distance())
                && (spinner.waited(now) > LINGER
                    || deadline.is_some_and(|deadline| now >= deadline))
            {
                return None;
            }
        }
    }

    /// How many operations must still complete, as far as is cheap to tell. Each look at a counter
    /// costs its writer a cache miss, so a waiter that is far off looks less often.
    #[inline]
    fn distance(&self) -> u64 {
        let run = match &self.0 {
            Shape::Done => None,
            Shape::One(run) => Some(run),
            Shape::Many(combined) => combined.runs.last(),
        };
        run.filter(|run| run.timeline.semaphore.is_none())
            .map_or(0, |run| run.last.saturating_sub(run.timeline.completed.get()))
    }

    #[cold]
    #[track_caller]
    fn sleep(
        &self,
        limit: Option<(Duration, Instant)>,
        stall_timeout: Duration,
    ) -> Result<Result<()>> {
        let (timeout, deadline) = limit.unzip();
        // A destructor may wait after the thread's own waker has gone.
        let waker = WAKER.try_with(Waker::clone).unwrap_or_else(|_| Unpark::this_thread());
        let rank = RankWait::new(&waker);
        let _watch =
            Watch::new(self, &rank.as_ref().map_or_else(|| waker.clone(), RankWait::waker));
        // The watchdog sees only operations, and a thread may wait for a semaphore that none waits for.
        let semaphore =
            self.pending_part().filter(|run| run.timeline.semaphore.is_some() && limit.is_none());
        let mut report = semaphore.and_then(|run| {
            Some((Instant::now().checked_add(run.timeline.home.stall_report_after)?, run))
        });
        let mut check = StallCheck::new(Waiter::Thread);
        let mut stall_check = Instant::now().checked_add(stall_timeout);
        loop {
            rank.iter().for_each(|rank| rank.pause_unless(|| self.is_resolved()));
            let is_late = self.run_simulations(timeout, &waker);
            if let Some(outcome) = self.outcome() {
                return Ok(outcome);
            }
            let now = Instant::now();
            if is_late || deadline.is_some_and(|deadline| now >= deadline) {
                // A brief one is a poll, and an explanation holds up every caller for a moment.
                let error = self.timed_out();
                return Err(if timeout < Some(EXPLAINED_TIMEOUT_MIN) {
                    error
                } else {
                    self.explained(&error)
                });
            }
            if stall_check.is_some_and(|due| now >= due) {
                self.check_not_stalled(&mut check, stall_timeout)?;
                stall_check = now.checked_add(stall_timeout.max(LINGER));
            }
            if let Some((_, Run { timeline, .. })) = report.take_if(|(due, _)| now >= *due) {
                let (site, time) =
                    (std::panic::Location::caller(), timeline.home.stall_report_after);
                crate::stall::announce(
                    &timeline.home,
                    &format!("a wait at {site} has lasted {time:?}: {}", self.explain()),
                );
            }
            match deadline
                .into_iter()
                .chain(stall_check)
                .chain(report.as_ref().map(|(due, _)| *due))
                .min()
            {
                Some(until) => thread::park_timeout(until - now),
                None => thread::park(),
            }
        }
    }

    /// Returns whether `timeout` has passed on a virtual clock.
    fn run_simulations(&self, timeout: Option<Duration>, waker: &Waker) -> bool {
        let mut is_late = false;
        self.for_each_simulation(|engine| {
            // A fence of many parts is looked at only when one has resolved.
            let changed = Arc::new(Flag(AtomicBool::new(true)));
            let _watch = Watch::new(self, &Waker::from(Arc::clone(&changed)));
            let is_done = || changed.0.swap(false, Ordering::Acquire) && self.is_resolved();
            let deadline =
                timeout.and_then(|timeout| engine.world.lock().now().checked_add(timeout));
            is_late |= engine.run_until(is_done, deadline, Some(waker)) == Halt::Deadline;
        });
        is_late
    }

    pub(crate) fn explained(&self, error: &Error) -> Error {
        error.followed_by(format!("\n  {}", self.explain()).trim_end().into())
    }

    #[track_caller]
    fn timed_out(&self) -> Error {
        let cause = self
            .gates()
            .iter()
            .next()
            .map(|gate| format!("; it is held: {gate}"))
            .unwrap_or_default();
        Error::here(ErrorKind::Timeout, format_args!("the fence did not resolve in time{cause}"))
    }

    /// Fails if the wait, which has lasted for `waited`, cannot end.
    #[track_caller]
    pub(super) fn check_not_stalled(&self, check: &mut StallCheck, waited: Duration) -> Result<()> {
        let Some(cause) = self.home().and_then(|home| check.cause(self, home)) else {
            return Ok(());
        };
        let why = format!("stalled for {waited:?}: {cause}");
        Err(self.explained(&Error::here(ErrorKind::Stalled, why)))
    }
}
