use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;

use crate::{Fence, FenceFuture, Result};

/// Data on its way from a device to the host. Wait for it, or await it.
///
/// # Cancel safety
/// Dropping it, or its future, discards the data and nothing else.
#[must_use = "a read is useful only if its data is taken"]
pub struct Readback<T> {
    fence: Fence,
    result: Arc<Mutex<Vec<T>>>,
}

impl<T> Readback<T> {
    pub(crate) fn new(fence: Fence, result: Arc<Mutex<Vec<T>>>) -> Self {
        Self { fence, result }
    }

    /// Blocks until the data has arrived.
    ///
    /// # Errors
    /// As for [`Fence::wait`]: above all, the failure that poisoned the source.
    #[track_caller]
    pub fn wait(self) -> Result<Vec<T>> {
        self.fence.wait().map(|()| std::mem::take(&mut *self.result.lock()))
    }

    /// The read's fence, to poll or to wait for with a timeout. Once it has resolved,
    /// [`wait`](Self::wait) does not block.
    pub fn fence(&self) -> &Fence {
        &self.fence
    }
}

impl<T> IntoFuture for Readback<T> {
    type Output = Result<Vec<T>>;
    type IntoFuture = ReadbackFuture<T>;

    fn into_future(self) -> ReadbackFuture<T> {
        ReadbackFuture { fence: self.fence.into_future(), result: self.result }
    }
}

/// The future of a [`Readback`].
#[must_use = "futures do nothing unless awaited"]
pub struct ReadbackFuture<T> {
    fence: FenceFuture,
    result: Arc<Mutex<Vec<T>>>,
}

impl<T> Future for ReadbackFuture<T> {
    type Output = Result<Vec<T>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.fence)
            .poll(context)
            .map_ok(|()| std::mem::take(&mut *self.result.lock()))
    }
}

impl<T> fmt::Debug for Readback<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Readback").field(&self.fence).finish()
    }
}

impl<T> fmt::Debug for ReadbackFuture<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ReadbackFuture").field(&self.fence).finish()
    }
}
