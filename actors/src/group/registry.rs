//! A runtime's groups: forming them, finding them, and their end.

use std::collections::{HashMap, HashSet};
use std::panic::Location;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use fencework_devices::cuda;
use fencework_devices::cuda::nccl::{self, Id, Nccl};
use fencework_topology::Space;
use parking_lot::Mutex;

use super::Job;
use super::agreement::list;
use super::driver::Driver;
use super::endings::Endings;
use super::local::Engine;
use super::part::Channel;
use super::peers::{Connection, Peers};
use super::team::{Awaited, Local, Reach, Seat, Team};
use super::watchdog::Watchdog;
use super::worker::{Connect, Order, Worker};
use super::world::World;
use crate::ledger::DeviceState;
use crate::mailbox::Busy;
use crate::runtime::Core;
use crate::stall::Sleepers;
use crate::{Error, ErrorKind, Result};

/// With it, NCCL 2.30 and later take several ranks on one GPU.
pub(super) const SHARING_VARIABLE: &str = "NCCL_MULTI_RANK_GPU_ENABLE";

pub(crate) struct Groups {
    pub(super) patience: Duration,
    /// Short enough that a missing rank is known before a stall report or a timeout.
    pub(super) roll_pause: Duration,
    pub(super) busy: Arc<Busy>,
    pub(super) job: Option<Job>,
    pub(super) world: World,
    /// See [`Peers`]. It starts afresh with each call of `Runtime::ranks`.
    pub(super) balance: Arc<AtomicU64>,
    /// Whether all groups have been aborted since the latest call of `Runtime::ranks` began.
    pub(super) has_aborted: AtomicBool,
    pub sleepers: Sleepers,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    teams: Vec<Weak<Team>>,
    /// By device.
    drivers: HashMap<usize, Arc<Driver>>,
    /// The one order of a job's collectives in this process.
    shared_lane: Option<usize>,
    /// Each ends at its `Stop`.
    threads: Vec<(Sender<Order>, JoinHandle<()>)>,
    has_watchdog: bool,
}

/// Which group is to be formed.
pub(super) struct Formation {
    name: String,
    /// Each rank's number in the world.
    members: Vec<usize>,
}

impl Formation {
    pub fn world(size: usize) -> Self {
        Self { name: "the world".into(), members: (0..size).collect() }
    }

    pub fn subgroup(members: Vec<usize>) -> Self {
        Self { name: format!("the group of {}", list(members.iter().copied())), members }
    }
}

/// Adds to a list whose entries go stale. It is swept only when it is full, so adding takes constant time.
fn push_swept<T>(list: &mut Vec<T>, entry: T, is_live: impl FnMut(&T) -> bool) {
    if list.len() == list.capacity() {
        list.retain(is_live);
        list.reserve(list.len());
    }
    list.push(entry);
}

impl State {
    fn add_thread(&mut self, orders: Sender<Order>, thread: JoinHandle<()>) {
        push_swept(&mut self.threads, (orders, thread), |(_, thread)| !thread.is_finished());
    }

    fn add_team(&mut self, formation: Formation, reach: Reach, seats: Vec<Seat>) -> Arc<Team> {
        let Formation { name, members } = formation;
        tracing::debug!("{name} has been formed");
        let team = Arc::new(Team { name, members, aborted: OnceLock::new(), reach, seats });
        push_swept(&mut self.teams, Arc::downgrade(&team), |team| team.strong_count() > 0);
        team
    }

    /// Gives a rank its lanes.
    #[track_caller]
    fn seat(&mut self, device: &Arc<DeviceState>, rank: usize, is_in_job: bool) -> Result<Seat> {
        let is_simulated = device.home.engine.get().is_some();
        let messages = device.open_group_lane(is_simulated)?;
        let collectives = match self.shared_lane {
            Some(shared) => shared,
            None => device.open_group_lane(is_simulated)?,
        };
        self.shared_lane = is_in_job.then_some(collectives);
        Ok(Seat {
            rank,
            device: Arc::clone(device),
            driver: Arc::clone(self.drivers.entry(device.index).or_default()),
            lanes: [collectives, messages],
            submitted: Default::default(),
        })
    }
}

impl Groups {
    pub fn new(
        patience: Duration,
        stall_report_after: Duration,
        job: Option<Job>,
        busy: &Arc<Busy>,
    ) -> Arc<Self> {
        Arc::new(Self {
            patience,
            roll_pause: (patience.min(stall_report_after) / 8).max(Duration::from_millis(250)),
            busy: Arc::clone(busy),
            job: job.filter(|job| job.size > 1).map(Job::numbered),
            world: World::default(),
            balance: Arc::default(),
            has_aborted: AtomicBool::new(false),
            sleepers: Sleepers::default(),
            state: Mutex::default(),
        })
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

    /// Forms a group whose ranks are all in this process. It takes over the `engine` of an earlier group
    /// of the same devices, if one is given.
    #[track_caller]
    pub(super) fn form_locally(
        self: &Arc<Self>,
        core: &Core,
        formation: Formation,
        engine: Option<Arc<Engine>>,
    ) -> Result<Arc<Team>> {
        let site = Location::caller();
        let state = &mut *self.state.lock();
        let devices =
            Vec::from_iter(formation.members.iter().map(|&rank| Arc::clone(&core.devices[rank])));
        devices[0].check_open()?;
        self.start_watchdog(state, self.patience).map_err(|error| error.or_at(site))?;
        let engine = match engine {
            Some(engine) => engine,
            None => self
                .start_engine(state, core, &formation, &devices)
                .map(Arc::new)
                .map_err(|error| error.or_at(site))?,
        };
        let mut seats = Vec::with_capacity(devices.len());
        for (rank, device) in devices.iter().enumerate() {
            seats.push(state.seat(device, rank, false)?);
        }
        let local = Local::new(core, &devices, engine);
        Ok(state.add_team(formation, Reach::Local(Box::new(local)), seats))
    }

    fn start_engine(
        self: &Arc<Self>,
        state: &mut State,
        core: &Core,
        Formation { name, members }: &Formation,
        devices: &[Arc<DeviceState>],
    ) -> Result<Engine> {
        if let Some(simulation) = core.home.engine() {
            return Ok(Engine::Simulated { has_data: simulation.has_data });
        }
        if devices.iter().all(|device| device.space == Space::Host) {
            return Ok(Engine::Host);
        }
        let connect = through_nccl(core, members).transpose()?;
        let engine = if connect.is_some() { Engine::Nccl } else { Engine::Staged };
        self.start_worker(state, name, devices, connect).map(engine)
    }

    /// Forms a group of which this process is `rank`, and starts to connect it to those with the same `key`.
    #[track_caller]
    pub(super) fn form_in_job(
        self: &Arc<Self>,
        core: &Core,
        formation: Formation,
        key: String,
        rank: usize,
    ) -> Result<Arc<Team>> {
        let site = Location::caller();
        let job = self.job.as_ref().expect("only a job has ranks in other processes");
        let state = &mut *self.state.lock();
        let device = &core.devices[0];
        device.check_open()?;
        self.start_watchdog(state, core.home.stall_timeout).map_err(|error| error.or_at(site))?;
        let mut open = |channel: &str| {
            let key = format!("{key}-{channel}");
            let connect = job.connection(device.space, key, &formation.members, rank)?;
            let worker = self.start_worker(state, &formation.name, &core.devices, Some(connect))?;
            Ok::<_, Error>(Connection {
                worker,
                ended: Endings::new(&core.home),
                sent: AtomicU64::new(0),
            })
        };
        let collectives = open("collectives").map_err(|error| error.or_at(site))?;
        let messages = open("messages").map_err(|error| error.or_at(site))?;
        let seat = state.seat(device, rank, true)?;
        // A peer may hear of an abort only at its own timeout, and forms the next group only after that.
        let timeouts = if self.has_aborted.load(Ordering::Relaxed) { 2 } else { 1 };
        let patience = self.patience.saturating_mul(timeouts);
        collectives.worker.connect(patience);
        // This cannot wait for the first message, since some ranks may never send or receive one.
        if !job.has_one_communicator() {
            messages.worker.connect(patience);
        }
        let size = formation.members.len();
        let peers = Peers::new([collectives, messages], key, rank, size, &self.balance);
        Ok(state.add_team(formation, Reach::Remote(Box::new(peers)), vec![seat]))
    }

    fn start_worker(
        self: &Arc<Self>,
        state: &mut State,
        name: &str,
        devices: &[Arc<DeviceState>],
        connect: Option<Connect>,
    ) -> Result<Worker> {
        let (worker, orders, thread) = Worker::start(self, name, devices.into(), connect)?;
        state.add_thread(orders, thread);
        Ok(worker)
    }

    fn start_watchdog(self: &Arc<Self>, state: &mut State, patience: Duration) -> Result<()> {
        if !state.has_watchdog {
            let watchdog = Watchdog::new(Arc::downgrade(self), patience);
            let (stop, stopped) = mpsc::channel();
            let thread = crate::threads::spawn("watchdog", move || watchdog.run(&stopped))?;
            state.add_thread(stop, thread);
            state.has_watchdog = true;
        }
        Ok(())
    }

    pub(super) fn teams(&self) -> Vec<Arc<Team>> {
        self.state.lock().teams.iter().filter_map(Weak::upgrade).collect()
    }

    /// For each device and lane where a rank waits for others: what for, and where the first of them would arrive.
    pub fn meetings(&self) -> HashMap<(usize, usize), Awaited> {
        self.teams().iter().flat_map(|team| team.meetings()).collect()
    }

    /// Fails the pending and later operations of every group that has been formed.
    pub fn abort_all(&self, cause: &Error) {
        self.has_aborted.store(true, Ordering::Relaxed);
        abort_together(&self.teams(), cause);
    }

    pub fn spans_processes(&self) -> bool {
        self.job.is_some()
    }

    /// Aborts the group whose operations are pending on this lane, if there is one. It is not for a
    /// job, whose groups are aborted together.
    pub fn abort_on_lane(&self, device: usize, lane: usize, cause: &Error) {
        for team in self.teams() {
            let is_pending = |seat: &Seat, channel: Channel| {
                seat.place(channel) == (device, lane) && team.has_pending(seat.rank, channel)
            };
            let is_there = |seat| Channel::ALL.into_iter().any(|channel| is_pending(seat, channel));
            if team.seats.iter().any(is_there) {
                return team.abort(cause);
            }
        }
    }

    /// Nothing further will be submitted, and nothing is moving.
    pub fn give_up(&self) {
        for team in self.teams().iter().filter(|team| team.local().is_some()) {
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

/// All are flagged first, since one's abort may wait for the others'.
pub(super) fn abort_together(teams: &[Arc<Team>], cause: &Error) {
    for team in teams {
        team.flag(cause);
    }
    for team in teams {
        team.abort(cause);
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
