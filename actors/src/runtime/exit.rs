//! Keeps a failure from being lost when the process exits before its runtime has stopped.
//!
//! That happens when the last handle was a buffer, so that the stop is under way in the background,
//! and when a handle is never dropped.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Once, Weak};
use std::thread::JoinHandle;

use parking_lot::Mutex;

use super::Core;
use crate::{Error, home};

struct Runtime {
    core: Weak<Core>,
    stopping: Option<JoinHandle<()>>,
}

static RUNTIMES: Mutex<Vec<Runtime>> = Mutex::new(Vec::new());
/// The process that they belong to.
static PROCESS: AtomicU32 = AtomicU32::new(0);

/// Hooks run in reverse, and ours must run before the CUDA driver's own. So it is installed again
/// once the driver has started.
pub(super) fn install(has_driver: bool) {
    static HOOKS: [Once; 2] = [const { Once::new() }; 2];
    // SAFETY: the hook is a plain function, which does not unwind.
    HOOKS[usize::from(has_driver)].call_once(|| _ = unsafe { libc::atexit(at_exit) });
}

/// Likewise for MPI, which ends in a hook of its own, and must outlast a stop that is under way.
#[cfg(feature = "mpi")]
pub(crate) fn install_after_mpi() {
    static HOOK: Once = Once::new();
    // SAFETY: as above.
    HOOK.call_once(|| _ = unsafe { libc::atexit(at_exit) });
}

/// Notes a runtime that has started, or that is `stopping` on a thread of its own.
pub(super) fn watch(core: &Arc<Core>, stopping: Option<JoinHandle<()>>) {
    let runtimes = &mut *RUNTIMES.lock();
    if PROCESS.swap(std::process::id(), Ordering::Relaxed) != std::process::id() {
        std::mem::forget(std::mem::take(runtimes));
    }
    runtimes.retain(|runtime| {
        runtime.core.strong_count() > 0
            || runtime.stopping.as_ref().is_some_and(|thread| !thread.is_finished())
    });
    runtimes.push(Runtime { core: Arc::downgrade(core), stopping });
}

extern "C" fn at_exit() {
    // In a forked child, the lock may be held by a thread that is not there.
    if PROCESS.load(Ordering::Relaxed) != std::process::id() {
        return;
    }
    let mut runtimes = std::mem::take(&mut *RUNTIMES.lock());
    // A stop cannot end while one of the threads that it waits for is the one exiting.
    if !home::is_actor_thread() && !super::helper::is_helper_thread() {
        runtimes
            .iter_mut()
            .filter_map(|runtime| runtime.stopping.take())
            .for_each(|thread| _ = thread.join());
    }
    for core in runtimes.iter().filter_map(|runtime| runtime.core.upgrade()) {
        let lanes = core.close();
        print_unseen(core.take_unseen(&lanes).report());
        print_unseen(core.finish_record());
        let pending: u64 = lanes
            .iter()
            .filter(|(timeline, _)| timeline.has_operations)
            .map(|(timeline, last)| last - timeline.completed.get())
            .sum();
        if pending > 0 {
            print(format_args!(
                "the process is exiting with {pending} operations unfinished; `Runtime::shutdown` waits for them"
            ));
        }
    }
}

pub(super) fn print_unseen(failure: Option<Error>) {
    if let Some(failure) = failure {
        print(format_args!("a failure that nobody waited for: {failure}"));
    }
}

/// Unlike `eprintln`, it does not panic when standard error is closed.
pub(crate) fn print(line: std::fmt::Arguments<'_>) {
    use std::io::Write;
    _ = writeln!(std::io::stderr(), "fencework: {line}");
}
