//! A runtime's groups: forming them, their deadlines, and their end.

use std::collections::{HashMap, HashSet};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use fencework_devices::cuda;
use fencework_devices::cuda::nccl::{self, Id, Nccl};
use fencework_topology::Space;
use parking_lot::Mutex;

use super::agreement::list;
use super::hall::Hall;
use super::local::Engine;
use super::post::Post;
use super::team::{Awaited, Local, Reach, Team, timed_out};
use super::worker::{Connect, Order, Worker};
use super::{Group, Job, Member};
use crate::ledger::DeviceState;
use crate::mailbox::Busy;
use crate::runtime::Core;
use crate::sim::RankThread;
use crate::{Error, ErrorKind, Queue, Result, Runtime};

/// With it, NCCL 2.30 and later take several ranks on one GPU.
pub(super) const SHARING_VARIABLE: &str = "NCCL_MULTI_RANK_GPU_ENABLE";

pub(crate) struct Groups {
    pub(super) patience: Duration,
    /// Short enough that a missing rank is known before a stall report or a timeout.
    pub(super) roll_pause: Duration,
    pub(super) busy: Arc<Busy>,
    job: Option<Job>,
    world: Mutex<Vec<Arc<Member>>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    teams: Vec<Weak<Team>>,
    /// By key: a team, and how many of its ranks have yet to join.
    forming: HashMap<String, (Arc<Team>, usize)>,
    /// The one order of a job's collectives in this process.
    shared_lane: Option<usize>,
    /// Each ends at its `Stop`.
    threads: Vec<(Sender<Order>, JoinHandle<()>)>,
    has_watchdog: bool,
}

impl Groups {
    pub fn new(
        patience: Duration,
        stall_report_after: Duration,
        job: Option<Job>,
        busy: &Arc<Busy>,
    ) -> Arc<Self> {
        let job = job.filter(|job| job.size > 1).map(Job::numbered);
        Arc::new(Self {
            patience,
            roll_pause: (patience.min(stall_report_after) / 8).max(Duration::from_millis(250)),
            busy: Arc::clone(busy),
            job,
            world: Mutex::default(),
            state: Mutex::default(),
        })
    }

    #[track_caller]
    fn world(self: &Arc<Self>, core: &Core) -> Result<Vec<Arc<Member>>> {
        core.home.check_caller()?;
        let mut world = self.world.lock();
        let (size, ranks) =
            self.job.as_ref().map_or((core.devices.len(), 0..core.devices.len()), |job| {
                (job.size, job.rank..job.rank + 1)
            });
        let members = Vec::from_iter(0..size);
        for rank in ranks.skip(world.len()) {
            world.push(self.join(core, "world".into(), &members, rank)?);
        }
        Ok(world.clone())
    }

    #[track_caller]
    pub(super) fn check_may_connect(&self, name: &str) -> Result<()> {
        match self.job.as_ref().is_some_and(Job::has_one_communicator) {
            true => Err(Error::here(
                ErrorKind::Unsupported,
                format_args!(
                    "`{name}` needs a further communicator, and the job has only the one that it was given"
                ),
            )),
            false => Ok(()),
        }
    }

    /// `members` are ranks of the world, and `rank` is an index among them.
    #[track_caller]
    pub(super) fn join(
        self: &Arc<Self>,
        core: &Core,
        key: String,
        members: &[usize],
        rank: usize,
    ) -> Result<Arc<Member>> {
        let (state, site) = (&mut *self.state.lock(), std::panic::Location::caller());
        let device = Arc::clone(&core.devices[if self.job.is_some() { 0 } else { members[rank] }]);
        let is_simulated = core.home.engine.get().is_some();
        device.check_open()?;
        let (team, absent) = match state.forming.remove(&key) {
            Some(forming) => forming,
            None => (
                self.form(state, core, &key, members, rank).map_err(|error| error.or_at(site))?,
                if self.job.is_some() { 1 } else { members.len() },
            ),
        };
        let messages = device.open_group_lane(is_simulated)?;
        let collectives = match state.shared_lane {
            Some(shared) => shared,
            None => device.open_group_lane(is_simulated)?,
        };
        state.shared_lane = self.job.is_some().then_some(collectives);
        state.forming.extend((absent > 1).then(|| (key, (Arc::clone(&team), absent - 1))));
        let lanes = [collectives, messages].map(|lane| (lane, Mutex::new(0)));
        tracing::debug!("rank {rank} has joined {}", team.name);
        team.seats.lock().insert(rank, (device.index, lanes.each_ref().map(|(lane, _)| *lane)));
        Ok(Arc::new(Member { team, rank, device, lanes, subgroups: Mutex::default() }))
    }

    /// For each device and lane where a rank waits for others: what for, and where the first of them would arrive.
    pub fn meetings(&self) -> HashMap<(usize, usize), Awaited> {
        self.teams().iter().flat_map(|team| team.meetings()).collect()
    }

    fn form(
        self: &Arc<Self>,
        state: &mut State,
        core: &Core,
        key: &str,
        members: &[usize],
        rank: usize,
    ) -> Result<Arc<Team>> {
        let name = if key == "world" {
            "the world".into()
        } else {
            format!("the group of {}", list(members.iter().copied()))
        };
        let (aborted, timelines) =
            (Arc::<OnceLock<Error>>::default(), core.devices[0].timelines.clone());
        state.teams.retain(|team| team.strong_count() > 0);
        state.threads.retain(|(_, thread)| !thread.is_finished());
        let mut start = |devices: Vec<Arc<DeviceState>>, connect| {
            let (worker, orders, thread) = Worker::start(self, &name, devices, &aborted, connect)?;
            state.threads.push((orders, thread));
            Ok::<_, Error>(worker)
        };
        let reach = if let Some(job) = &self.job {
            let mut channel = |channel| {
                let connect = job.connection(
                    core.devices[0].space,
                    format!("{key}-{channel}"),
                    members,
                    rank,
                )?;
                let worker = start(core.devices.clone(), Some(connect))?;
                // Now, since some ranks may never send or receive. A failure aborts the group.
                if channel == "collectives" || !job.has_one_communicator() {
                    worker.send(|link| _ = link.with(|_, _| Ok(())));
                }
                Ok::<_, Error>((worker, timelines.make()))
            };
            Reach::Remote([channel("collectives")?, channel("messages")?])
        } else {
            let devices =
                Vec::from_iter(members.iter().map(|&member| Arc::clone(&core.devices[member])));
            let spaces = Vec::from_iter(devices.iter().map(|device| device.space));
            let engine = match (
                core.home.engine(),
                core.home.engine.get().is_none().then(|| through_nccl(core, members)).flatten(),
            ) {
                (Some(engine), _) => Engine::Simulated { has_data: engine.has_data },
                _ if spaces.iter().all(|&space| space == Space::Host) => Engine::Host,
                (_, Some(connect)) => Engine::Nccl(start(devices, Some(connect?))?),
                _ => Engine::Staged(start(devices, None)?),
            };
            self.start_watchdog(state)?;
            let (hall, post, topology) = (
                Hall::new(members.len(), &timelines),
                Post::new(members.len(), &timelines),
                Arc::clone(&core.topology),
            );
            Reach::Local(Box::new(Local {
                hall,
                post,
                engine,
                spaces,
                topology,
                ring: OnceLock::new(),
            }))
        };
        let team = Arc::new(Team {
            name,
            key: key.into(),
            members: members.into(),
            aborted,
            reach,
            sent: Default::default(),
            seats: Mutex::default(),
            _timelines: timelines,
        });
        state.teams.push(Arc::downgrade(&team));
        Ok(team)
    }

    fn teams(&self) -> Vec<Arc<Team>> {
        self.state.lock().teams.iter().filter_map(Weak::upgrade).collect()
    }

    /// All are flagged first, since one's abort may wait for the others'.
    pub(super) fn abort_all(&self, cause: &Error) {
        let teams = self.teams();
        teams.iter().for_each(|team| _ = team.flag(cause));
        teams.iter().for_each(|team| team.abort(cause));
    }

    /// Aborts each group in which ranks have long been waiting for the same thing.
    fn start_watchdog(self: &Arc<Self>, state: &mut State) -> Result<()> {
        if state.has_watchdog {
            return Ok(());
        }
        let (groups, patience, (stop, stopped)) =
            (Arc::downgrade(self), self.patience, mpsc::channel());
        let watch = move || {
            let mut since = HashMap::new();
            while matches!(
                stopped.recv_timeout(
                    (patience / 8).clamp(Duration::from_millis(1), Duration::from_secs(10))
                ),
                Err(RecvTimeoutError::Timeout)
            ) {
                let earlier: HashMap<_, Instant> = std::mem::take(&mut since);
                for team in groups.upgrade().iter().flat_map(|groups| groups.teams()) {
                    for what in team.waiting() {
                        let key = (team.key.clone(), what);
                        match earlier.get(&key).copied().unwrap_or_else(Instant::now) {
                            start if start.elapsed() >= patience => {
                                team.abort(&timed_out(patience, &key.1))
                            }
                            start => _ = since.insert(key, start),
                        }
                    }
                }
            }
        };
        state.threads.push((stop, crate::threads::spawn("watchdog", watch)?));
        state.has_watchdog = true;
        Ok(())
    }

    /// Nothing further will be submitted, and nothing is moving.
    pub fn give_up(&self) {
        for team in self.teams().iter().filter(|team| !team.is_remote()) {
            let what = team
                .waiting()
                .into_iter()
                .min()
                .unwrap_or_else(|| format!("the other ranks of {}", team.name));
            team.abort_waits(&Error::new(
                ErrorKind::ShutDown,
                format_args!("the runtime has shut down while waiting for {what}"),
            ));
        }
    }

    /// All work has completed.
    pub fn stop(&self) {
        let state = std::mem::take(&mut *self.state.lock());
        state.threads.iter().for_each(|(orders, _)| _ = orders.send(Order::Stop));
        state.threads.into_iter().for_each(|(_, thread)| _ = thread.join());
    }
}

/// `None` unless there are several devices, and NCCL can join them.
fn through_nccl(core: &Core, members: &[usize]) -> Option<Result<Connect>> {
    let spaces = &Vec::from_iter(members.iter().map(|&member| core.devices[member].space));
    let gpu = |(rank, space): (usize, &Space)| {
        if let Space::Gpu(gpu) = *space { Some((gpu, rank)) } else { None }
    };
    let ranks: Vec<_> = spaces.iter().enumerate().map(gpu).collect::<Option<_>>()?;
    let is_apart = HashSet::<_>::from_iter(spaces).len() == spaces.len()
        || std::env::var_os(SHARING_VARIABLE).is_some_and(|value| value == "1");
    // NCCL may use a peer's buffers directly, and they are mapped only over links that are in use.
    let gpus = cuda::gpus().ok().filter(|_| ranks.len() > 1)?;
    let is_unmapped = |&(from, reader): &(usize, usize), &(to, owner): &(usize, usize)| {
        from != to
            && !core.topology.has_link(members[reader], members[owner])
            && cuda::can_read(&gpus[from], &gpus[to]) == Ok(true)
    };
    if ranks.iter().any(|reader| ranks.iter().any(|owner| is_unmapped(reader, owner))) {
        return None;
    }
    let connect: Connect = Box::new(move |_| {
        Ok(Box::new(
            Id::new()
                .and_then(|id| Nccl::connect(id, ranks.len(), &ranks))
                .map_err(Error::from_backend)?,
        ))
    });
    is_apart.then(|| nccl::require().map(|()| connect).map_err(Error::from_backend))
}

/// Groups.
impl Runtime {
    /// This process's ranks of the group of all devices: one for each of its own, by index. In a
    /// [job](crate::Job) of several processes, that is one. One thread may drive them all.
    ///
    /// # Errors
    /// [`Unavailable`](ErrorKind::Unavailable) if the devices need NCCL or MPI, and it is missing.
    /// [`Unsupported`](ErrorKind::Unsupported) if they need MPI, and the feature `mpi` is off.
    #[track_caller]
    pub fn world(&self) -> Result<Vec<Group>> {
        let core = &self.devices()[0].handle.owner.core;
        let members = core.groups.world(core)?.into_iter().zip(self.devices());
        Ok(members.map(|(member, device)| Group { member, queue: Queue::clone(device) }).collect())
    }

    /// Runs `function` for each rank of the [world](Self::world) that is in this process, each on a
    /// thread of its own, and returns their results by rank. So the same code serves one process with
    /// all GPUs, and a process for each.
    ///
    /// # Errors
    /// That of the first rank to fail. All groups are then aborted, so that the others stop too.
    ///
    /// # Panics
    /// If a rank does, once the others have stopped.
    #[track_caller]
    pub fn ranks<R: Send>(&self, function: impl Fn(Group) -> Result<R> + Sync) -> Result<Vec<R>> {
        let (world, owner, first) =
            (self.world()?, &self.devices()[0].handle.owner, OnceLock::new());
        let run = |group: Group, in_simulation: Option<RankThread>| {
            let (rank, _entered) = (group.rank(), in_simulation.map(RankThread::enter));
            let outcome =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| function(group)));
            let why = match &outcome {
                Ok(Ok(_)) => return outcome,
                Ok(Err(error)) => {
                    first.get_or_init(|| error.within(format_args!("rank {rank}"))).to_string()
                }
                Err(_) => format!("rank {rank} has panicked"),
            };
            let cause = Error::new(ErrorKind::Aborted, format_args!("aborted, since {why}"));
            cause.passed_on().mark_seen();
            owner.core.groups.abort_all(&cause);
            outcome
        };
        let ranks = Vec::from_iter(
            world.into_iter().map(|group| (group, owner.engine.as_ref().map(RankThread::new))),
        );
        let outcomes = thread::scope(|scope| {
            let (run, mut ranks) = (&run, ranks.into_iter());
            let (own, in_simulation) = ranks.next().expect("a runtime has a device");
            let others = Vec::from_iter(
                ranks.map(|(group, in_simulation)| scope.spawn(move || run(group, in_simulation))),
            );
            Vec::from_iter(
                [run(own, in_simulation)].into_iter().chain(
                    others.into_iter().map(|thread| thread.join().and_then(|outcome| outcome)),
                ),
            )
        });
        let results = Vec::from_iter(
            outcomes
                .into_iter()
                .map(|outcome| outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))),
        );
        first.into_inner().map_or_else(|| results.into_iter().collect(), Err)
    }
}
