//! A runtime's threads: starting them, and stopping them in an order that loses nothing.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, JoinHandle, ThreadId};

use actix::{Actor, Addr, Arbiter, System};
use fencework_topology::Topology;
use parking_lot::Mutex;

use super::helper::Jobs;
use super::plan::{Opening, Plan};
use super::{Builder, Helper};
use crate::actor::{DeviceActor, Scheduler, Stop};
use crate::error::guarded;
use crate::home::{self, Home};
use crate::ledger::DeviceState;
use crate::mailbox::Busy;
use crate::semaphore::SemaphoreState;
use crate::{Error, ErrorKind, Fence, Result, Semaphore};

/// What a runtime's handles and actors share.
pub(crate) struct Core {
    pub home: Arc<Home>,
    pub topology: Topology,
    pub devices: Vec<Arc<DeviceState>>,
    /// Each device's compute capability, if it runs CUDA kernels.
    pub architectures: Vec<Option<u32>>,
    pub helper: Helper,
    busy: Arc<Busy>,
    /// `None` once shutdown has failed them.
    semaphores: Mutex<Option<Vec<Weak<SemaphoreState>>>>,
}

impl Core {
    #[track_caller]
    pub fn semaphore(&self, value: u64) -> Semaphore {
        let semaphore = Semaphore::new(&self.home, value);
        if !self.home.is_forked()
            && let Some(known) = &mut *self.semaphores.lock()
        {
            if known.len() == known.capacity() {
                known.retain(|state| state.strong_count() > 0);
                known.reserve(known.len());
            }
            known.push(Arc::downgrade(&semaphore.0));
        }
        semaphore
    }

    /// Refuses new work, completes the rest, and returns the failures that nobody has seen.
    fn drain(&self) -> Vec<Error> {
        let lanes: Vec<_> = self.devices.iter().flat_map(|device| device.close()).collect();
        // A stream may yet signal a semaphore. Once every actor sleeps, none will.
        self.busy.wait_for_none();
        let semaphores = self.semaphores.lock().take();
        for semaphore in semaphores.iter().flatten().filter_map(Weak::upgrade) {
            semaphore.give_up(ErrorKind::ShutDown, "the runtime has shut down");
        }
        for (timeline, last) in &lanes {
            let drained = Fence::point(Arc::clone(timeline), *last);
            drained.settle(None).expect("no gate is left, and this is not an actor's thread");
        }
        self.busy.wait_for_none();
        lanes.iter().for_each(|(timeline, _)| timeline.gates.clear());
        let mut unseen: Vec<_> =
            lanes.iter().flat_map(|(timeline, _)| timeline.unseen_failures()).collect();
        // One cause fails many operations.
        unseen.retain(|failure| {
            let is_new = !failure.is_seen();
            failure.mark_seen();
            is_new
        });
        unseen
    }
}

struct Threads {
    actors: Vec<(Arbiter, Addr<DeviceActor>)>,
    helper: JoinHandle<Option<Error>>,
}

impl Threads {
    fn stop(self, core: &Core) -> Vec<Error> {
        let mut unseen = core.drain();
        // Neither actix nor an arbiter drains a mailbox when it stops, so each step is awaited.
        let (stopping, stopped) = channel();
        self.actors.iter().for_each(|(_, actor)| actor.do_send(Stop(stopping.clone())));
        drop(stopping);
        _ = stopped.recv();
        self.actors.iter().for_each(|(arbiter, _)| _ = arbiter.stop());
        self.actors.into_iter().for_each(|(arbiter, _)| _ = arbiter.join());
        core.helper.finish();
        unseen.extend(self.helper.join().unwrap_or_else(|panic| Some(Error::from_panic(panic))));
        unseen
    }
}

/// Stops the runtime when the user's last handle is gone.
pub(crate) struct Owner {
    pub core: Arc<Core>,
    threads: Mutex<Option<Threads>>,
    helper_thread: ThreadId,
    /// Set by a last handle whose drop must not block.
    pub stops_in_background: OnceLock<()>,
}

impl Owner {
    pub(super) fn start(plan: Plan, builder: &Builder) -> Result<Self> {
        let Plan { topology, openings } = plan;
        let (home, busy) = (Arc::new(Home::new(builder.stall_timeout)), Arc::default());
        let architectures: Vec<_> = openings.iter().map(Opening::architecture).collect();
        let devices = topology.devices().iter().enumerate().map(|(index, info)| {
            let has_events = architectures[index].is_some();
            Arc::new(DeviceState::new(index, info.space, &home, &busy, builder.limits, has_events))
        });
        let (devices, (helper, jobs)) = (devices.collect(), Helper::new());
        let semaphores = Mutex::new(Some(Vec::new()));
        let core =
            Arc::new(Core { home, topology, devices, architectures, helper, busy, semaphores });

        let (report, started) = channel();
        let system = {
            let core = Arc::clone(&core);
            move || run_system(core, openings, report, jobs)
        };
        let helper = thread::Builder::new().name("fencework-helper".into()).spawn(system);
        let helper = helper.map_err(|error| {
            Error::new(ErrorKind::Unavailable, error).within("cannot start a thread")
        })?;
        let (actors, outcome) = started.recv().expect("the system thread reports before it ends");
        let helper_thread = helper.thread().id();
        let threads = Mutex::new(Some(Threads { actors, helper }));
        let owner = Self { core, threads, helper_thread, stops_in_background: OnceLock::new() };
        outcome.map(|()| owner)
    }

    fn is_on_own_thread(&self) -> bool {
        home::is_actor_thread() || thread::current().id() == self.helper_thread
    }

    #[track_caller]
    pub(super) fn shut_down(&self) -> Result<()> {
        self.core.home.check_process()?;
        if self.is_on_own_thread() {
            let why = "a runtime cannot be shut down from a kernel, a closure or a kept value's destructor";
            return Err(Error::here(ErrorKind::InvalidUse, why));
        }
        // Held throughout, so that a second caller also returns only once all has stopped.
        let mut threads = self.threads.lock();
        let mut unseen =
            threads.take().map(|threads| threads.stop(&self.core)).unwrap_or_default().into_iter();
        let first = unseen.next();
        print_unseen(unseen);
        first.map_or(Ok(()), Err)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let Some(threads) = self.threads.get_mut().take() else { return };
        if self.core.home.is_forked() {
            // The threads exist only in the parent, and what they shared may be half written.
            return std::mem::forget((threads, Arc::clone(&self.core)));
        }
        let core = Arc::clone(&self.core);
        let stop = move || print_unseen(threads.stop(&core).into_iter());
        if self.stops_in_background.get().is_none() && !self.is_on_own_thread() {
            stop();
        } else if let Err(error) = thread::Builder::new().name("fencework-stop".into()).spawn(stop)
        {
            tracing::error!(
                "the runtime stays running, since no thread could be started to stop it: {error}"
            );
        }
    }
}

fn print_unseen(mut failures: impl ExactSizeIterator<Item = Error>) {
    const PRINTED_MAX: usize = 10;
    for failure in failures.by_ref().take(PRINTED_MAX) {
        eprintln!("fencework: a failure that nobody waited for: {failure}");
    }
    if failures.len() > 0 {
        eprintln!("fencework: and {} more", failures.len());
    }
}

type Started = (Vec<(Arbiter, Addr<DeviceActor>)>, Result<()>);

/// An actix system cannot be made inside tokio or another system, so ours has its own thread,
/// which then serves as the helper.
fn run_system(
    core: Arc<Core>,
    openings: Vec<Opening>,
    report: Sender<Started>,
    jobs: Jobs,
) -> Option<Error> {
    let (mut actors, mut system) = (Vec::new(), None);
    let (opening_done, openings_done) = channel();
    let spawned = guarded(|| {
        system = Some(System::new());
        for (index, opening) in openings.into_iter().enumerate() {
            let (arbiter, core, done) = (Arbiter::new(), Arc::clone(&core), opening_done.clone());
            let actor = DeviceActor::start_in_arbiter(&arbiter.handle(), move |context| {
                let backend = guarded(|| opening.open())
                    .map_err(|error| error.within(format_args!("device {index}")));
                let (scheduler, outcome) = match backend {
                    Ok(backend) => (Some(Scheduler::new(&core, index, backend)), Ok(())),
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
    drop((opening_done, core));
    let spawned = spawned.map_err(|panic| {
        Error::new(ErrorKind::Unavailable, panic).within("cannot start the actors' threads")
    });
    _ = report.send((actors, openings_done.iter().fold(spawned, Result::and)));
    jobs.run()
}
