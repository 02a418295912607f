//! Awaiting a fence, on any executor and with no thread of its own.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use super::{Fence, Watch};
use crate::Result;

/// The future of a [`Fence`].
///
/// # Cancel safety
/// Dropping it loses nothing. The work goes on, and a failure is still reported at shutdown.
#[must_use = "futures do nothing unless awaited"]
pub struct FenceFuture {
    fence: Fence,
    watch: Option<(Waker, Watch)>,
}

impl Future for FenceFuture {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let waker = context.waker();
        let mut outcome = self.fence.poll();
        if outcome.is_none()
            && !self.watch.as_ref().is_some_and(|(known, _)| known.will_wake(waker))
        {
            self.watch = Some((waker.clone(), Watch::new(&self.fence, waker)));
            outcome = self.fence.poll();
        }
        outcome.map_or(Poll::Pending, Poll::Ready)
    }
}

impl IntoFuture for Fence {
    type Output = Result<()>;
    type IntoFuture = FenceFuture;

    fn into_future(self) -> FenceFuture {
        FenceFuture { fence: self, watch: None }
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
