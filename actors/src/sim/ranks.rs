//! Keeps a true clock still while any thread of [`Runtime::ranks`](crate::Runtime::ranks) is not
//! waiting, since the program takes no time.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Wake, Waker};

use super::Engine;

thread_local! {
    static OWN: RefCell<Option<Arc<Rank>>> = const { RefCell::new(None) };
}

/// It counts among its engine's running ranks from its making to its drop, except while it waits.
pub(crate) struct RankThread {
    rank: Arc<Rank>,
    /// Once it has been entered: the rank that its thread was before, in another runtime.
    outer: Option<Option<Arc<Rank>>>,
}

struct Rank {
    engine: Arc<Engine>,
    is_running: AtomicBool,
}

impl Rank {
    fn set(&self, is_running: bool) {
        if self.is_running.swap(is_running, SeqCst) != is_running {
            self.engine.running_ranks.fetch_add(if is_running { 1 } else { -1 }, SeqCst);
        }
    }
}

impl RankThread {
    pub fn new(engine: &Arc<Engine>) -> Self {
        let rank = Rank { engine: Arc::clone(engine), is_running: AtomicBool::new(false) };
        rank.set(true);
        Self { rank: Arc::new(rank), outer: None }
    }

    /// It is this thread.
    pub fn enter(mut self) -> Self {
        // A destructor may run ranks after the thread's own variables have gone.
        self.outer = OWN.try_with(|own| own.replace(Some(Arc::clone(&self.rank)))).ok();
        self
    }
}

impl Drop for RankThread {
    fn drop(&mut self) {
        if let Some(outer) = self.outer.take() {
            OWN.set(outer);
        }
        self.rank.set(false);
        self.rank.engine.wake_waiters();
    }
}

/// One wait of a rank's thread.
pub(crate) struct RankWait(Arc<Waking>);

/// Whoever resolves the fence counts the rank at once, before the clock can move on.
struct Waking {
    rank: Arc<Rank>,
    thread: Waker,
}

impl Wake for Waking {
    fn wake(self: Arc<Self>) {
        self.rank.set(true);
        self.thread.wake_by_ref();
    }
}

impl RankWait {
    /// `None` on any other thread, or with no true clock.
    pub fn new(thread: &Waker) -> Option<Self> {
        let rank = OWN.try_with(|own| own.borrow().clone()).ok()??;
        rank.engine.is_timed.then(|| Self(Arc::new(Waking { rank, thread: thread.clone() })))
    }

    /// In place of the thread's own, to watch the fence with.
    pub fn waker(&self) -> Waker {
        Waker::from(Arc::clone(&self.0))
    }

    pub fn pause_unless(&self, is_resolved: impl Fn() -> bool) {
        if !is_resolved() {
            self.0.rank.set(false);
            is_resolved().then(|| self.0.rank.set(true));
        }
    }
}

impl Drop for RankWait {
    fn drop(&mut self) {
        self.0.rank.set(true);
    }
}
