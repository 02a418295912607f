//! The calls that give a program the world: all of its ranks to one thread, or a thread to each.

use std::cell::RefCell;
use std::mem::DropGuard;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread;

use super::world::RanksCall;
use super::{Group, Member};
use crate::sim::RankThread;
use crate::{Error, ErrorKind, Queue, Result, Runtime};

thread_local! {
    /// On a rank's thread, it says whether some rank of the same call has failed.
    static CALL_HAS_FAILED: RefCell<Option<Arc<AtomicBool>>> = const { RefCell::new(None) };
}

/// Whether this thread runs a rank's function, in a call of which some rank has failed.
pub(crate) fn is_rank_of_failed_call() -> bool {
    let has_failed = |flag: &Arc<AtomicBool>| flag.load(Relaxed);
    CALL_HAS_FAILED.try_with(|flag| flag.borrow().as_ref().is_some_and(has_failed)) == Ok(true)
}

/// Runs a rank's function on this thread, in the call that `has_failed` belongs to.
fn as_rank<R>(has_failed: &Arc<AtomicBool>, function: impl FnOnce() -> R) -> R {
    // The thread-local is gone if this thread is ending.
    let replace = |flag| CALL_HAS_FAILED.try_with(|own| own.replace(flag)).ok().flatten();
    let _restore =
        DropGuard::new(replace(Some(Arc::clone(has_failed))), |outer| _ = replace(outer));
    function()
}

/// Groups.
impl Runtime {
    /// This process's ranks of the group of all devices: one for each of its own, by index. In a
    /// [job](crate::Job) of several processes, that is one. One thread may drive them all.
    ///
    /// Each call gives the same group, until that is aborted or a call of [`ranks`](Self::ranks) replaces it.
    ///
    /// # Errors
    /// [`Unavailable`](ErrorKind::Unavailable) if the devices need NCCL or MPI, and it is missing.
    /// [`Unsupported`](ErrorKind::Unsupported) if they need MPI, and the feature `mpi` is off.
    #[track_caller]
    pub fn world(&self) -> Result<Vec<Group>> {
        let core = &self.devices()[0].handle.owner.core;
        Ok(core.groups.hand_out_world(core)?.iter().map(|member| self.handle_on(member)).collect())
    }

    /// Runs `function` for each rank of the [world](Self::world) that is in this process, each on a
    /// thread of its own, and returns their results by rank. So the same code serves one process with
    /// all GPUs, and a process for each.
    ///
    /// Calls from several threads take turns. Nothing that one call leaves behind reaches the next, which
    /// works also after a failure. An operation that is left with no partner fails with
    /// [`Aborted`](ErrorKind::Aborted).
    ///
    /// # Errors
    /// That of the first rank to fail. All groups are then aborted, so that the others stop too. A rank that
    /// waits for a semaphore gives up after the [stall timeout](crate::Builder::stall_timeout).
    ///
    /// No rank runs if [`world`](Self::world) would fail, or in these cases:
    /// - [`Unavailable`](ErrorKind::Unavailable): a thread cannot be started.
    /// - [`InvalidUse`](ErrorKind::InvalidUse): the caller is a rank's function, or another call is running in a job.
    /// - [`Stalled`](ErrorKind::Stalled): the call whose turn it is has had no work on the devices for the
    ///   [stall timeout](crate::Builder::stall_timeout).
    ///
    /// # Panics
    /// If a rank does, once the others have stopped.
    #[track_caller]
    pub fn ranks<R: Send>(&self, function: impl Fn(Group) -> Result<R> + Sync) -> Result<Vec<R>> {
        let owner = &self.devices()[0].handle.owner;
        let call = owner.core.groups.begin_call(&owner.core)?;
        let first_error = OnceLock::new();
        let has_failed = Arc::new(AtomicBool::new(false));
        let run = |member: &Arc<Member>, in_simulation: Option<RankThread>| {
            let _entered = in_simulation.map(RankThread::enter);
            let rank = member.rank;
            let driver = &member.seat().driver;
            call.enter();
            driver.begin_function();
            let outcome = as_rank(&has_failed, || {
                catch_unwind(AssertUnwindSafe(|| function(self.handle_on(member))))
            });
            let failure = match &outcome {
                Ok(Ok(_)) => None,
                Ok(Err(error)) => {
                    let own = error.within(format_args!("rank {rank}"));
                    Some(first_error.get_or_init(|| own).to_string())
                }
                Err(_) => Some(format!("rank {rank} has panicked")),
            };
            if let Some(why) = failure {
                has_failed.store(true, Relaxed);
                let cause = Error::new(ErrorKind::Aborted, format_args!("aborted, since {why}"));
                cause.passed_on().mark_seen();
                owner.core.groups.abort_all(&cause);
            }
            if member.team.local().is_some() && !RanksCall::is_in_use(member) {
                member.leave();
            }
            driver.end_function();
            outcome
        };
        let ranks = Vec::from_iter(
            call.members.iter().map(|member| (member, owner.engine.as_ref().map(RankThread::new))),
        );
        let site = std::panic::Location::caller();
        let outcomes = on_threads(ranks, |(member, in_simulation)| run(member, in_simulation))
            .map_err(|error| error.or_at(site))?;
        drop(call);
        let results = Vec::from_iter(
            outcomes
                .into_iter()
                .map(|outcome| outcome.unwrap_or_else(|panic| resume_unwind(panic))),
        );
        first_error.into_inner().map_or_else(|| results.into_iter().collect(), Err)
    }

    fn handle_on(&self, member: &Arc<Member>) -> Group {
        let device = &self.devices()[member.seat().device.index];
        Group { member: Arc::clone(member), queue: Queue::clone(device) }
    }
}

/// Runs the first rank on this thread, and each other on a new one. None begins until all have their threads,
/// since it would wait in vain for one that has none.
fn on_threads<T: Send, R: Send>(ranks: Vec<T>, run: impl Fn(T) -> R + Sync) -> Result<Vec<R>> {
    let all_have_threads = &OnceLock::new();
    let run = &run;
    thread::scope(|scope| {
        let mut ranks = ranks.into_iter().enumerate();
        let (_, own) = ranks.next().expect("a runtime has a device");
        let spawn = |(number, rank)| {
            let work = move || bool::then(*all_have_threads.wait(), || run(rank));
            let builder = thread::Builder::new().name(format!("rank {number}"));
            builder.spawn_scoped(scope, work).map_err(|error| {
                Error::new(ErrorKind::Unavailable, error)
                    .within(format_args!("cannot start a thread for rank {number}"))
            })
        };
        let threads = ranks.map(spawn).collect::<Result<Vec<_>>>();
        all_have_threads.get_or_init(|| threads.is_ok());
        let threads = threads?;
        let mut results = vec![run(own)];
        for thread in threads {
            results.extend(thread.join().unwrap_or_else(|panic| resume_unwind(panic)));
        }
        Ok(results)
    })
}
