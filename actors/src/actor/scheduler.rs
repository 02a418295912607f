//! One device's decisions, as a state machine that is given turns.

use std::sync::Arc;
use std::task::Waker;

use fencework_devices::sim::SimBackend;
use fencework_devices::{Backend, Streams};

use super::lane::Lane;
use super::memory::MemoryLane;
use crate::error::{Site, caught, guarded};
use crate::ledger::DeviceState;
use crate::mailbox::{LaneWaker, MEMORY_LANE, Mail};
use crate::runtime::{Core, Helper};
use crate::{Error, ErrorKind, Result};

/// A lost device's error names at most this many of the operations that may have caused it.
const SUSPECTS_MAX: usize = 8;

/// What lanes share.
pub(super) struct Context {
    pub backend: Box<dyn Backend>,
    pub helper: Helper,
    pub device: Arc<DeviceState>,
    pub is_simulated: bool,
    /// Something has gone wrong after which the device's progress cannot be known.
    pub fault: Option<Error>,
    /// The device has been stopped, and fails all its work with this.
    pub lost: Option<Error>,
}

impl Context {
    /// Makes an ordering call. If one fails, the device is lost.
    pub fn with_streams<T>(
        &mut self,
        call: impl FnOnce(&mut dyn Streams) -> fencework_devices::Result<T>,
    ) -> Option<T> {
        if self.fault.is_some() {
            return None;
        }
        let streams = self.backend.streams()?;
        guarded(|| call(streams).map_err(Error::from_backend))
            .map_err(|error| self.fault = Some(error))
            .ok()
    }

    #[inline]
    pub fn simulated(&mut self) -> Option<&mut SimBackend> {
        if self.is_simulated { self.backend.simulated() } else { None }
    }

    #[cold]
    pub fn blame(&self, error: &Error, name: &str, site: Site) -> Error {
        let error =
            error.within(format_args!("`{name}` on device {}", self.device.index)).or_at(site);
        tracing::debug!("{error}");
        error
    }
}

/// What a turn did.
#[derive(Clone, Copy, Default)]
pub(crate) struct Turn {
    pub steps: u64,
    /// Whether some lane waits for another, or has more to issue.
    pub is_pressed: bool,
}

/// What the actor may do after a rest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rest {
    /// Go on taking turns.
    Busy,
    /// Only the device can make progress, and the bell rings for anything else.
    Polling,
    /// The bell rings for anything at all.
    Idle,
}

pub(crate) struct Scheduler {
    /// Dropped first, while the backend's context is still the thread's.
    memory: MemoryLane,
    context: Context,
    memory_has_moved: bool,
    has_panicked: bool,
    is_cuda: bool,
    /// By index, less one.
    lanes: Vec<Lane>,
    /// The lanes that turns look at. The others are empty or held, and will be rung.
    watched: Vec<usize>,
    /// How many of those miss the next turn. Only a simulation makes it more than zero.
    sitting_out: usize,
    mail: Mail,
    pub device: Arc<DeviceState>,
    /// It keeps alive the timelines and slots of all devices, which our messages point to.
    core: Arc<Core>,
}

impl Scheduler {
    pub fn new(core: &Arc<Core>, index: usize, mut backend: Box<dyn Backend>) -> Result<Self> {
        let (is_simulated, is_cuda) = (backend.simulated().is_some(), backend.cuda().is_some());
        let device = Arc::clone(&core.devices[index]);
        let mut mail = device.bell.first_mail();
        let mut scheduler = Self {
            memory: MemoryLane::new(
                mail.arrivals.remove(MEMORY_LANE),
                &mut *backend,
                &device,
                core.budgets,
            )?,
            context: Context {
                backend,
                helper: core.helper.clone(),
                device: Arc::clone(&device),
                is_simulated,
                fault: None,
                lost: None,
            },
            memory_has_moved: false,
            has_panicked: false,
            is_cuda,
            lanes: Vec::new(),
            watched: Vec::new(),
            sitting_out: 0,
            mail,
            device,
            core: Arc::clone(core),
        };
        scheduler.read_mail();
        Ok(scheduler)
    }

    /// Serves the pool, then gives each watched lane up to `budget` operations.
    #[inline]
    pub fn turn(&mut self, budget: u64) -> Turn {
        caught(|| self.unpaused(|this| this.take_turn(budget))).unwrap_or_else(|panic| {
            self.survive(&panic);
            Turn { steps: 1, is_pressed: true }
        })
    }

    /// Stops watching the lanes that have not moved since the last rest.
    pub fn rest(&mut self) -> Rest {
        caught(|| self.unpaused(Self::take_rest)).unwrap_or_else(|panic| {
            self.survive(&panic);
            Rest::Busy
        })
    }

    /// A GPU's actor makes no driver call while a collective is launched on only some of its ranks.
    #[inline(always)]
    fn unpaused<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let device = self.is_cuda.then(|| Arc::clone(&self.device));
        let turn = device.as_ref().map(|device| device.turn.lock());
        let result = work(self);
        turn.into_iter().for_each(parking_lot::MutexGuard::unlock_fair);
        result
    }

    /// After a panic of our own, nothing more is run, but every fence must still resolve in order.
    #[cold]
    fn survive(&mut self, panic: &Error) {
        if std::mem::replace(&mut self.has_panicked, true) {
            // Other devices reuse memory on the strength of our completions, so we cannot go on.
            tracing::error!(
                "the actor of device {} cannot even fail its work: it {panic}",
                self.device.index
            );
            std::process::abort();
        }
        self.context.fault.get_or_insert(panic.within("its actor"));
    }

    /// Changes the order in which lanes take their turns. With `is_unfair`, some may miss the next,
    /// and it returns whether any will.
    pub fn shuffle_lanes(&mut self, random: &mut fastrand::Rng, is_unfair: bool) -> bool {
        self.collect_mail();
        random.shuffle(&mut self.watched);
        self.sitting_out =
            if is_unfair && random.bool() { random.usize(..self.watched.len().max(1)) } else { 0 };
        self.sitting_out > 0
    }

    #[inline]
    fn collect_mail(&mut self) {
        if self.device.bell.collect(&mut self.mail) {
            self.read_mail();
        }
    }

    #[inline]
    fn take_turn(&mut self, budget: u64) -> Turn {
        self.collect_mail();
        let served = self.memory.serve(&mut self.context);
        self.memory_has_moved |= served > 0;
        let mut turn = Turn { steps: served, is_pressed: false };
        for &index in &self.watched[self.sitting_out..] {
            let lane = &mut self.lanes[index];
            let steps = lane.advance(&mut self.context, budget);
            turn.steps += steps;
            turn.is_pressed |= steps >= budget || lane.is_held();
        }
        if self.context.fault.is_some() && self.context.lost.is_none() {
            self.lose_device();
            turn.steps += 1;
        }
        if turn.steps > 0 && self.device.home.failure_allowance.take_search() {
            self.core.forget_failures();
        }
        turn
    }

    fn read_mail(&mut self) {
        for arrival in self.mail.arrivals.drain(..) {
            let (index, track) = (
                self.lanes.len() + 1,
                self.device
                    .home
                    .tracer
                    .as_ref()
                    .map(|tracer| tracer.actor_track(self.device.index)),
            );
            let waker = LaneWaker { bell: Arc::clone(&self.device.bell), lane: index };
            let mut lane = Lane::new(arrival, index, Waker::from(Arc::new(waker)), track);
            self.context.lost.iter().for_each(|cause| lane.lose(cause));
            self.lanes.push(lane);
        }
        for index in self.mail.rung.drain(..).filter_map(|lane| lane.checked_sub(1)) {
            let lane = &mut self.lanes[index];
            (lane.is_armed, lane.has_moved) = (false, true);
            if !std::mem::replace(&mut lane.is_watched, true) {
                self.watched.push(index);
            }
        }
    }

    fn take_rest(&mut self) -> Rest {
        let (mut is_busy, device) = (std::mem::take(&mut self.memory_has_moved), &self.device);
        self.watched.retain(|&index| {
            let lane = &mut self.lanes[index];
            if !std::mem::take(&mut lane.has_moved) {
                lane.arm(&mut self.context, |reader| device.park(index + 1, reader));
            }
            is_busy |= !lane.is_armed;
            lane.is_watched = !lane.is_armed || lane.is_in_flight();
            lane.is_watched
        });
        self.memory.tidy(&mut self.context, !is_busy && self.watched.is_empty());
        // A fault is dealt with in a turn.
        is_busy |= self.context.fault.is_some() && self.context.lost.is_none();
        if is_busy || !device.park(MEMORY_LANE, &mut self.memory.reader) {
            Rest::Busy
        } else if self.watched.is_empty() {
            Rest::Idle
        } else {
            Rest::Polling
        }
    }

    /// A fault surfaces in some later call, so any operation that was on the device may be its cause.
    #[cold]
    fn lose_device(&mut self) {
        let Some(fault) = &self.context.fault else { return };
        let mut suspects = Vec::new();
        for (name, site) in self.lanes.iter().flat_map(Lane::unfinished) {
            let suspect = format!("`{name}` at {site}");
            if suspects.len() < SUSPECTS_MAX && !suspects.contains(&suspect) {
                suspects.push(suspect);
            }
        }
        suspects.push("other work on the same GPU".into());
        let mut why = format!("device {} is lost: {fault}", self.device.index);
        if fault.kind() == ErrorKind::DeviceLost {
            why += &format!("; the cause may be {}", suspects.join(", or "));
        }
        let cause = Error::new(ErrorKind::DeviceLost, why);
        tracing::error!("{cause}");
        self.device.loans.refuse_all();
        if let Some(streams) = self.context.backend.streams() {
            _ = caught(|| streams.quiesce());
        }
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            lane.lose(&cause);
            self.watched.extend((!std::mem::replace(&mut lane.is_watched, true)).then_some(index));
        }
        self.context.lost = Some(cause);
    }
}
