//! A runtime's threads: starting them, and stopping them in an order that loses nothing.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use actix::{Actor, Addr, Arbiter, System};
use parking_lot::Mutex;

use super::exit::{self, print_unseen};
use super::helper::is_helper_thread;
use super::plan::{Opening, Plan};
use super::{Builder, Core, Helper};
use crate::actor::{DeviceActor, Scheduler, Stop};
use crate::error::guarded;
use crate::sim::{Engine, Simulation};
use crate::stall::Watchdog;
use crate::{Error, ErrorKind, Result, home};

type Actors = Vec<(Arbiter, Addr<DeviceActor>)>;

struct Threads {
    actors: Actors,
    /// What a simulation has in place of actors.
    engine: Option<Arc<Engine>>,
    helper: JoinHandle<Option<Error>>,
}

impl Threads {
    /// Returns the failures that nobody has seen.
    fn stop(self, core: &Core) -> Option<Error> {
        let mut unseen = core.drain(self.engine.as_deref());
        self.engine.inspect(|engine| engine.stop());
        // This thread may be ending, and could then not send an actix message.
        let actors = self.actors;
        core.helper.run(move || stop_actors(actors));
        core.helper.finish();
        let panic = self.helper.join().unwrap_or_else(|panic| Some(Error::from_panic(panic)));
        unseen.add(panic.into_iter().chain(core.finish_record()).collect());
        tracing::info!("the runtime has shut down");
        unseen.report()
    }
}

/// Neither actix nor an arbiter drains a mailbox when it stops, so each step is awaited.
fn stop_actors(actors: Actors) {
    let (stopping, stopped) = channel();
    for (_, actor) in &actors {
        actor.do_send(Stop(stopping.clone()));
    }
    drop(stopping);
    _ = stopped.recv();
    for (arbiter, _) in &actors {
        arbiter.stop();
    }
    for (arbiter, _) in actors {
        _ = arbiter.join();
    }
}

/// Stops the runtime when the user's last handle is gone.
pub(crate) struct Owner {
    pub core: Arc<Core>,
    /// Each device's compute capability, if it runs CUDA kernels.
    pub architectures: Vec<Option<u32>>,
    pub engine: Option<Arc<Engine>>,
    threads: Mutex<Option<Threads>>,
    /// Set by a last handle whose drop must not block.
    pub stops_in_background: OnceLock<()>,
}

fn spawn_helper(
    run: impl FnOnce() -> Option<Error> + Send + 'static,
) -> Result<JoinHandle<Option<Error>>> {
    let helper = thread::Builder::new().name("fencework-helper".into()).spawn(run);
    helper
        .map_err(|error| Error::new(ErrorKind::Unavailable, error).within("cannot start a thread"))
}

impl Owner {
    pub(super) fn start(plan: Plan, builder: &Builder) -> Result<Self> {
        let (Plan { topology, openings, survey }, (helper, jobs)) = (plan, Helper::new(false));
        let architectures: Vec<_> = openings.iter().map(Opening::architecture).collect();
        let core =
            Core::new(Arc::new(topology), builder, helper, |index| architectures[index].is_some())?;
        let watchdog = Watchdog::new(Arc::downgrade(&core), core.home.stall_report_after);
        // An actix system cannot be made inside tokio or another system, so ours is the helper's.
        let ((report, started), shared) = (channel(), Arc::clone(&core));
        let helper = spawn_helper(move || {
            let _system = start_actors(shared, openings, report);
            drop(survey);
            jobs.run(Some(watchdog))
        })?;
        let (actors, outcome) = started.recv().expect("the helper reports before it ends");
        let owner = Self::new(core, architectures, Threads { actors, engine: None, helper });
        outcome.map(|()| owner)
    }

    pub(super) fn simulate(simulation: &Simulation, builder: &Builder) -> Result<Self> {
        let (capacities, (helper, jobs)) =
            (Plan::capacities(&simulation.topology, builder)?, Helper::new(true));
        let core = Core::new(Arc::clone(&simulation.topology), builder, helper, |_| true)?;
        // Until it has its engine, a virtual clock stands at zero.
        let engine = Arc::new(
            Engine::new(&core, simulation, &capacities)
                .inspect_err(|_| _ = core.finish_record())?,
        );
        core.home.tracer.iter().for_each(|tracer| _ = tracer.engine.set(Arc::downgrade(&engine)));
        core.home.engine.get_or_init(|| Arc::downgrade(&engine));
        let threads = Threads {
            actors: Vec::new(),
            engine: Some(engine),
            helper: spawn_helper(move || jobs.run(None))?,
        };
        Ok(Self::new(core, vec![None; capacities.len()], threads))
    }

    fn new(core: Arc<Core>, architectures: Vec<Option<u32>>, threads: Threads) -> Self {
        exit::install(architectures.iter().any(Option::is_some));
        exit::watch(&core, None);
        let (engine, threads) = (threads.engine.clone(), Mutex::new(Some(threads)));
        Self { core, architectures, engine, threads, stops_in_background: OnceLock::new() }
    }

    #[track_caller]
    pub(super) fn shut_down(&self) -> Result<()> {
        self.core.home.check_process()?;
        if is_own_thread() {
            let why = "a runtime cannot be shut down from a kernel, a closure or a kept value's destructor";
            return Err(Error::here(ErrorKind::InvalidUse, why));
        }
        // Held throughout, so that a second caller also returns only once all has stopped.
        let mut threads = self.threads.lock();
        threads.take().and_then(|threads| threads.stop(&self.core)).map_or(Ok(()), Err)
    }
}

fn is_own_thread() -> bool {
    home::is_actor_thread() || is_helper_thread()
}

impl Drop for Owner {
    fn drop(&mut self) {
        let Some(threads) = self.threads.get_mut().take() else { return };
        if self.core.home.is_forked() {
            // The threads exist only in the parent, and what they shared may be half written.
            return std::mem::forget((threads, Arc::clone(&self.core)));
        }
        let core = Arc::clone(&self.core);
        let is_panicking = thread::panicking();
        let stop = move || {
            // Other ranks may be waiting for something that this program will now never submit.
            if is_panicking {
                let why = "the runtime was dropped by a thread that panicked";
                core.groups.abort_all(&Error::new(ErrorKind::Aborted, why));
            }
            print_unseen(threads.stop(&core));
        };
        if self.stops_in_background.get().is_none() && !is_own_thread() {
            return stop();
        }
        match thread::Builder::new().name("fencework-stop".into()).spawn(stop) {
            Ok(stopping) => exit::watch(&self.core, Some(stopping)),
            Err(error) => tracing::error!(
                "the runtime stays running, since no thread could be started to stop it: {error}"
            ),
        }
    }
}

/// Reports the actors that were started, and whether all their devices opened.
fn start_actors(
    core: Arc<Core>,
    openings: Vec<Opening>,
    report: Sender<(Actors, Result<()>)>,
) -> Option<actix::SystemRunner> {
    let (mut actors, mut system) = (Vec::new(), None);
    let (opening_done, openings_done) = channel();
    let spawned = guarded(|| {
        system = Some(System::new());
        for (index, opening) in openings.into_iter().enumerate() {
            let arbiter = Arbiter::builder().name(move |_, _| format!("fencework-{index}")).build();
            let (core, done) = (Arc::clone(&core), opening_done.clone());
            let actor = DeviceActor::start_in_arbiter(&arbiter.handle(), move |context| {
                let scheduler = guarded(|| Scheduler::new(&core, index, opening.open()?))
                    .map_err(|error| error.within(format_args!("device {index}")));
                let (scheduler, outcome) = match scheduler {
                    Ok(scheduler) => (Some(scheduler), Ok(())),
                    Err(error) => (None, Err(error)),
                };
                let actor = DeviceActor::new(scheduler, context);
                _ = done.send(outcome);
                actor
            });
            actors.push((arbiter, actor));
        }
        Ok(())
    });
    drop(opening_done);
    let spawned = spawned.map_err(|panic| {
        Error::new(ErrorKind::Unavailable, panic).within("cannot start the actors' threads")
    });
    _ = report.send((actors, openings_done.iter().fold(spawned, Result::and)));
    system
}
