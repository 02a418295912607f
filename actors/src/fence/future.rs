//! Awaiting a fence, on any executor and with no thread of its own.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use super::alarm::Alarm;
use super::{Fence, Watch};
use crate::Result;
use crate::pacing::LINGER;
use crate::stall::{StallCheck, Waiter};

/// The future of a [`Fence`]. It ends as [`Fence::wait`] does.
///
/// # Cancel safety
/// Dropping it loses nothing. The work goes on, and a failure is still reported at shutdown.
#[must_use = "futures do nothing unless awaited"]
pub struct FenceFuture {
    fence: Fence,
    watch: Option<(Waker, Watch, Option<Alarm>)>,
    /// When to see next whether it has stalled, if it may.
    check_at: Option<Instant>,
    check: StallCheck,
}

impl Future for FenceFuture {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let poller = (std::ptr::from_ref(&*self).addr(), u64::MAX);
        let Self { fence, watch, check_at, check } = &mut *self;
        let waker = context.waker();
        if let Some(outcome) = fence.look(poller, Some(waker)) {
            return Poll::Ready(outcome);
        }
        crate::home::check_not_actor()?;
        let patience = fence.home().map(|home| home.stall_timeout).unwrap_or_default();
        let next_check = || Instant::now().checked_add(patience.max(LINGER));
        if watch.is_none() && fence.home().is_some_and(|home| StallCheck::may_stall(fence, home)) {
            *check_at = next_check();
        } else if check_at.is_some_and(|time| time <= Instant::now()) {
            fence.check_not_stalled(check, patience)?;
            *check_at = next_check();
            *watch = None;
        }
        if !watch.as_ref().is_some_and(|(known, ..)| known.will_wake(waker)) {
            let alarm = check_at.map(|time| Alarm::new(time, waker.clone()));
            *watch = Some((waker.clone(), Watch::new(fence, waker), alarm));
        }
        fence.outcome().map_or(Poll::Pending, |outcome| Poll::Ready(fence.report(outcome)))
    }
}

impl IntoFuture for Fence {
    type Output = Result<()>;
    type IntoFuture = FenceFuture;

    fn into_future(self) -> FenceFuture {
        FenceFuture {
            fence: self,
            watch: None,
            check_at: None,
            check: StallCheck::new(Waiter::Task),
        }
    }
}

impl IntoFuture for &Fence {
    type Output = Result<()>;
    type IntoFuture = FenceFuture;

    fn into_future(self) -> FenceFuture {
        self.clone().into_future()
    }
}

impl std::fmt::Debug for FenceFuture {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.fence.fmt(f)
    }
}
