//! What every handle knows of its runtime, and which threads may use one.

use std::cell::Cell;
use std::mem::DropGuard;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once, OnceLock, Weak};
use std::time::Duration;

use crate::ledger::FailureAllowance;
use crate::runtime::Core;
use crate::sim::Engine;
use crate::trace::Tracer;
use crate::{Error, ErrorKind, Result};

/// Rises in a forked child, which inherits handles and locks but none of the threads.
static FORKS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static IS_ACTOR: Cell<bool> = const { Cell::new(false) };
}

/// One for each runtime. Its address is the runtime's identity.
pub(crate) struct Home {
    pub stall_timeout: Duration,
    pub stall_report_after: Duration,
    /// What a waiting thread must run, since a simulation has no threads of its own.
    pub engine: OnceLock<Weak<Engine>>,
    pub core: OnceLock<Weak<Core>>,
    pub tracer: Option<Arc<Tracer>>,
    pub failure_allowance: FailureAllowance,
    forks: u64,
}

impl Home {
    pub fn new(stall_timeout: Duration) -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static WATCH_FORKS: Once = Once::new();
        // SAFETY: the handler only adds to an atomic, which is allowed after a fork.
        WATCH_FORKS.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self {
            stall_timeout,
            stall_report_after: Duration::from_secs(120),
            engine: OnceLock::new(),
            core: OnceLock::new(),
            tracer: None,
            failure_allowance: FailureAllowance::default(),
            forks: FORKS.load(Ordering::Relaxed),
        }
    }

    #[inline]
    pub fn engine(&self) -> Option<Arc<Engine>> {
        self.engine.get()?.upgrade()
    }

    /// Drops a failure that a fence held. That can happen under a ledger's lock, and the user's
    /// error may own a buffer, whose drop takes that lock. So the helper thread drops those.
    pub fn discard(&self, failure: Error) {
        if failure.user_error().is_some()
            && !self.is_forked()
            && let Some(core) = self.core.get().and_then(Weak::upgrade)
        {
            core.helper.drop_later(failure, std::panic::Location::caller());
        }
    }

    #[inline]
    pub fn is_forked(&self) -> bool {
        FORKS.load(Ordering::Relaxed) != self.forks
    }

    #[inline]
    #[track_caller]
    pub fn check_process(&self) -> Result<()> {
        if self.is_forked() {
            let why =
                "this process was forked, and a runtime works only in the process that made it";
            return Err(Error::here(ErrorKind::Forked, why));
        }
        Ok(())
    }

    /// Guards each call that may block.
    #[inline]
    #[track_caller]
    pub fn check_caller(&self) -> Result<()> {
        self.check_process()?;
        check_not_actor()
    }
}

#[inline]
#[track_caller]
pub(crate) fn check_not_actor() -> Result<()> {
    if is_actor_thread() {
        let why =
            "a kernel or closure runs on its device's actor, where it cannot submit work or wait";
        return Err(Error::here(ErrorKind::InvalidUse, why));
    }
    Ok(())
}

#[inline]
pub(crate) fn is_actor_thread() -> bool {
    IS_ACTOR.get()
}

/// Runs `work` with this thread counted as an actor's.
pub(crate) fn as_actor<R>(work: impl FnOnce() -> R) -> R {
    let _restore = DropGuard::new(IS_ACTOR.replace(true), |was_actor| IS_ACTOR.set(was_actor));
    work()
}
