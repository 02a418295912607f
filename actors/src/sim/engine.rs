//! Stands in for the actors' threads: gives their schedulers turns, in an order drawn from the seed.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use fencework_devices::sim::{SimBackend, World};
use parking_lot::Mutex;

use super::Simulation;
use crate::actor::{Rest, Scheduler};
use crate::mailbox::MEMORY_LANE;
use crate::runtime::{Core, Helper};
use crate::{Error, Result, home};

/// A destructor may free a buffer or signal, so the simulation lets it finish, or a seed would
/// not fix the run. One that takes longer than this is taken to be waiting for the simulation.
const DESTRUCTOR_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Engine {
    pub world: Arc<Mutex<World>>,
    pub is_timed: bool,
    /// Held by the one thread that is running the simulation.
    actors: Mutex<Actors>,
    calls: Arc<Mutex<Calls>>,
}

/// What has happened since the running thread last looked.
#[derive(Default)]
struct Calls {
    /// Devices whose bell has rung while they slept.
    rung: Vec<usize>,
    /// Those who found nothing to run, and must be woken to run it when there is something.
    waiters: Vec<Waker>,
}

struct Actors {
    /// Empty once the runtime has stopped.
    schedulers: Vec<Scheduler>,
    awake: Vec<usize>,
    random: fastrand::Rng,
    /// Out of 16, how often the devices get to move when the program submits.
    eagerness: u8,
    helper: Helper,
}

// SAFETY: a scheduler is not `Send` only because a backend need not be, and a simulated one is.
unsafe impl Send for Actors {}

impl Engine {
    pub fn new(core: &Arc<Core>, simulation: &Simulation, capacities: &[u64]) -> Result<Self> {
        let Simulation { topology, seed, costs, has_data } = simulation.clone();
        let (mut random, is_timed) = (fastrand::Rng::with_seed(seed), costs.is_some());
        let (world, calls) = (
            Arc::new(Mutex::new(World::new(topology, random.u64(..), costs))),
            Arc::<Mutex<Calls>>::default(),
        );
        let mut schedulers = Vec::new();
        for (index, &capacity) in capacities.iter().enumerate() {
            let backend =
                SimBackend::open(&world, index, capacity, has_data).map_err(Error::from_backend)?;
            schedulers.push(Scheduler::new(core, index, Box::new(backend)));
            let calls = Arc::clone(&calls);
            core.devices[index].bell.connect(move || wake_waiters(&calls, Some(index)));
        }
        let eagerness = if is_timed { 0 } else { [0, 1, 4, 16][random.usize(..4)] };
        let actors = Mutex::new(Actors {
            schedulers,
            awake: Vec::new(),
            random,
            eagerness,
            helper: core.helper.clone(),
        });
        Ok(Self { world, is_timed, actors, calls })
    }

    /// Runs until `is_done`, or until nothing can move. `waker` is then woken once something can.
    pub fn run_until(&self, is_done: impl Fn() -> bool, waker: Option<&Waker>) {
        while !is_done() {
            // Taken for each step, so that other threads' waits end when their own work has.
            if !self.step(&mut self.actors.lock()) {
                let mut calls = self.calls.lock();
                if calls.rung.is_empty() && !self.world.lock().has_alarms() {
                    let is_new =
                        |waker: &&Waker| !calls.waiters.iter().any(|known| known.will_wake(waker));
                    let waker = waker.filter(is_new).cloned();
                    return calls.waiters.extend(waker);
                }
            }
        }
    }

    /// The program polls, which must get it somewhere.
    pub fn nudge(&self) {
        if let Some(mut actors) = self.actors.try_lock() {
            self.step(&mut actors);
        }
    }

    /// The program has submitted something, and the devices may or may not have moved meanwhile.
    pub fn interleave(&self) {
        if let Some(mut actors) = self.actors.try_lock()
            && actors.random.u8(..16) < actors.eagerness
        {
            let steps = 1 << actors.random.u8(..6);
            (0..steps).take_while(|_| self.step(&mut actors)).count();
        }
    }

    pub fn wake_waiters(&self) {
        wake_waiters(&self.calls, None);
    }

    /// Closes the devices. All their work has completed.
    pub fn stop(&self) {
        let actors = &mut *self.actors.lock();
        actors.schedulers.clear();
        actors.awake.clear();
    }

    /// Gives one device a turn, or moves the clock. It returns `false` if neither could be done.
    fn step(&self, actors: &mut Actors) -> bool {
        let Actors { schedulers, awake, random, helper, .. } = actors;
        awake.append(&mut self.calls.lock().rung);
        let is_hostile = !self.is_timed;
        // On a true clock, actors take no time. Otherwise the devices may get ahead of them.
        if (awake.is_empty() || (is_hostile && random.u8(..4) == 0))
            && let Some(device) = { self.world.lock().advance() }
        {
            schedulers.get(device).inspect(|scheduler| scheduler.device.bell.ring(MEMORY_LANE));
            return true;
        }
        if awake.is_empty() || schedulers.is_empty() {
            awake.clear();
            return false;
        }
        let position = random.usize(..awake.len());
        let scheduler = &mut schedulers[awake[position]];
        let budget = if is_hostile { 1 << (2 * random.u8(..4)) } else { 256 };
        let is_fair = !scheduler.shuffle_lanes(random, is_hostile);
        let may_sleep = home::as_actor(|| {
            let is_idle = scheduler.turn(budget).steps == 0 && is_fair;
            // A real actor rests by the clock, so that may come at any moment.
            let rest = (is_idle || (is_hostile && random.u8(..8) == 0)).then(|| scheduler.rest());
            is_idle && rest != Some(Rest::Busy)
        });
        if may_sleep && scheduler.device.bell.try_sleep() {
            awake.swap_remove(position);
        }
        helper.catch_up(DESTRUCTOR_PATIENCE);
        true
    }
}

fn wake_waiters(calls: &Mutex<Calls>, rung: Option<usize>) {
    let mut calls = calls.lock();
    calls.rung.extend(rung);
    let waiters = std::mem::take(&mut calls.waiters);
    drop(calls);
    waiters.into_iter().for_each(Waker::wake);
}
