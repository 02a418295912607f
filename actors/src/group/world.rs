//! The group of all devices, and which calls of `Runtime::world` and `Runtime::ranks` share one.
//!
//! A call of `ranks` takes the world as it finds it, unless an operation there is unanswered. The next call
//! gets a new one, so that nothing which the first left behind can reach it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::driver::ThreadKey;
use super::local::Engine;
use super::registry::{Formation, abort_together};
use super::remote::Leftovers;
use super::team::Team;
use super::{Groups, Member, launcher};
use crate::pacing::LINGER;
use crate::runtime::Core;
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct World {
    state: Mutex<State>,
    call_has_ended: Condvar,
}

#[derive(Default)]
struct State {
    /// This process's ranks. There are none until the world is next asked for.
    members: Vec<Arc<Member>>,
    /// Whether `Runtime::world` has given out these members.
    is_handed_out: bool,
    /// The last world's, since NCCL may take seconds to connect another.
    engine: Option<Arc<Engine>>,
    /// The threads of the call of `ranks` that is running, if one is.
    rank_threads: Option<Vec<ThreadKey>>,
    /// How many calls of `ranks` have begun.
    calls: u64,
    /// A job's processes name a world by the call that replaced the one before, and by how many worlds they
    /// have formed since. So they agree again at each call, even if only some have seen an abort.
    renewed_at_call: u64,
    formed_since: u64,
}

impl State {
    fn team(&self) -> Option<&Arc<Team>> {
        self.members.first().map(|member| &member.team)
    }

    /// Handles that the program still has go on working among themselves. A rank that has none has left.
    fn retire(&mut self) {
        if let Some(team) = self.team() {
            self.engine = team.local().map(|local| Arc::clone(&local.engine));
        }
        self.members.clear();
        self.is_handed_out = false;
    }
}

/// One call of `Runtime::ranks`, from the start of its turn.
pub(super) struct RanksCall<'a> {
    groups: &'a Groups,
    pub members: Vec<Arc<Member>>,
}

impl Groups {
    /// This process's ranks, for `Runtime::world`.
    #[track_caller]
    pub(super) fn hand_out_world(self: &Arc<Self>, core: &Core) -> Result<Vec<Arc<Member>>> {
        core.home.check_caller()?;
        let state = &mut *self.world.state.lock();
        // A running call keeps its world even after an abort, which is what stops its ranks.
        if state.rank_threads.is_none() {
            self.form_world_if_needed(core, state)?;
        }
        state.is_handed_out = true;
        Ok(state.members.clone())
    }

    /// Waits until no other call of `Runtime::ranks` is running.
    #[track_caller]
    pub(super) fn begin_call<'a>(self: &'a Arc<Self>, core: &Core) -> Result<RanksCall<'a>> {
        core.home.check_caller()?;
        let mut state = self.world.state.lock();
        self.wait_for_turn(core, &mut state)?;
        // The handles from `Runtime::world` may have left an operation unanswered.
        if self.job.is_none() && state.team().is_some_and(|team| !team.is_settled()) {
            state.retire();
        }
        match &self.job {
            Some(job) if state.calls > 0 && !job.has_one_communicator() => {
                self.renew_in_job(core, &mut state)?;
            }
            _ => self.form_world_if_needed(core, &mut state)?,
        }
        if let Some(peers) = state.team().and_then(|team| team.peers())
            && self.check_may_connect("ranks").is_err()
        {
            peers.earlier_calls.store(state.calls, Ordering::Relaxed);
        }
        state.calls += 1;
        state.rank_threads = Some(Vec::new());
        Ok(RanksCall { groups: self, members: state.members.clone() })
    }

    #[track_caller]
    fn wait_for_turn(&self, core: &Core, state: &mut MutexGuard<'_, State>) -> Result<()> {
        let Some(rank_threads) = &state.rank_threads else { return Ok(()) };
        if rank_threads.contains(&ThreadKey::current()) {
            let why = "`ranks` cannot be called from a rank's function, which it would wait for; pass the rank's `Group` on";
            return Err(Error::here(ErrorKind::InvalidUse, why));
        }
        if self.job.is_some() {
            let why = "in a job, only one call of `ranks` may run at a time, since the processes could not agree on their order";
            return Err(Error::here(ErrorKind::InvalidUse, why));
        }
        let patience = core.home.stall_timeout.max(LINGER);
        let progress = |calls: u64| {
            let operations = core.devices.iter().map(|device| device.operations());
            (calls, Vec::from_iter(operations))
        };
        while state.rank_threads.is_some() {
            let before = progress(state.calls);
            let has_timed_out = self.world.call_has_ended.wait_for(state, patience).timed_out();
            let is_idle = before.1.iter().all(|(submitted, completed)| submitted == completed);
            if has_timed_out
                && is_idle
                && state.rank_threads.is_some()
                && progress(state.calls) == before
            {
                let why = format!(
                    "`ranks` has waited {patience:?} for another call of `ranks`, which has submitted nothing in that time and may be waiting for this thread"
                );
                return Err(Error::here(ErrorKind::Stalled, why));
            }
        }
        Ok(())
    }

    #[track_caller]
    fn form_world_if_needed(self: &Arc<Self>, core: &Core, state: &mut State) -> Result<()> {
        if let Some(team) = state.team() {
            if !team.is_broken() {
                return Ok(());
            }
            self.check_may_connect("a new world after an abort")?;
            state.retire();
        }
        let team = match &self.job {
            Some(job) => {
                let key = format!("world-{}-{}", state.renewed_at_call, state.formed_since);
                self.form_in_job(core, Formation::world(job.size), key, job.rank)?
            }
            None => {
                if core.home.engine.get().is_none() {
                    launcher::warn_if_one_of_several();
                }
                let engine = state.engine.take().filter(|engine| !engine.is_aborted());
                self.form_locally(core, Formation::world(core.devices.len()), engine)?
            }
        };
        state.formed_since += 1;
        for seat in &team.seats {
            seat.driver.note_caller();
            state.members.push(Arc::new(Member::new(&team, seat.rank)));
        }
        Ok(())
    }

    /// A process cannot tell whether another has failed or has left something behind. So each forms a new
    /// world for every call, over which they then find that out.
    #[track_caller]
    fn renew_in_job(self: &Arc<Self>, core: &Core, state: &mut State) -> Result<()> {
        let earlier = self.teams();
        let leftovers = Leftovers {
            balance: self.balance.swap(0, Ordering::Relaxed),
            has_aborted: self.has_aborted.load(Ordering::Relaxed),
        };
        state.retire();
        if state.renewed_at_call != state.calls {
            state.renewed_at_call = state.calls;
            state.formed_since = 0;
        }
        if let Err(error) = self.form_world_if_needed(core, state) {
            self.balance.fetch_add(leftovers.balance, Ordering::Relaxed);
            return Err(error);
        }
        self.has_aborted.store(false, Ordering::Relaxed);
        let world = state.team().expect("it has just been formed");
        world.add_up(leftovers, move |all| abort_leftovers(earlier, all));
        Ok(())
    }
}

/// An operation that will never be answered would hold up the new world's collectives, which share its lane.
fn abort_leftovers(mut earlier: Vec<Arc<Team>>, all: Leftovers) {
    let why = if all.has_aborted {
        "another process has aborted its groups"
    } else if all.balance != 0 {
        earlier.retain(|team| team.peers().is_some_and(|peers| peers.has_left()));
        "a call of `ranks` has ended in which some rank did not answer an operation"
    } else {
        return;
    };
    abort_together(&earlier, &Error::new(ErrorKind::Aborted, format_args!("aborted, since {why}")));
}

impl RanksCall<'_> {
    /// Counts this thread among the call's.
    pub fn enter(&self) {
        if let Some(rank_threads) = &mut self.groups.world.state.lock().rank_threads {
            rank_threads.push(ThreadKey::current());
        }
    }

    /// Whether the program has a handle on this rank, or a graph that uses it.
    pub fn is_in_use(member: &Arc<Member>) -> bool {
        // The call and the world have one reference each.
        Arc::strong_count(member) > 2
    }
}

impl Drop for RanksCall<'_> {
    fn drop(&mut self) {
        let world = &self.groups.world;
        let mut state = world.state.lock();
        // In a job, `world` must not form a group that the other processes may never ask for.
        let is_kept = self.groups.job.is_some()
            || (state.is_handed_out && state.team().is_some_and(|team| team.is_settled()));
        if !is_kept {
            state.retire();
        }
        self.members.clear();
        state.rank_threads = None;
        world.call_has_ended.notify_all();
    }
}
