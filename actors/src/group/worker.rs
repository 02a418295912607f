//! The thread that drives one communicator, so that no actor ever waits for another rank.

use std::cell::OnceCell;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use fencework_devices::collective::{Call, Communicator};
use parking_lot::Mutex;

use super::Groups;
use super::roll::Roll;
use crate::error::guarded;
use crate::ledger::DeviceState;
use crate::mailbox::Busy;
use crate::pacing::LINGER;
use crate::{Error, Result, threads};

/// Between two polls of a call that has long been under way.
const PAUSE_MAX: Duration = Duration::from_micros(200);
/// Between two notes of what a long wait is for.
const NOTE_PAUSE: Duration = Duration::from_millis(10);

pub(super) type Connect = Box<dyn FnOnce(&Link) -> Result<Box<dyn Communicator>> + Send>;

pub(super) enum Order {
    Work(Box<dyn FnOnce(&mut Link) + Send>),
    Stop,
}

pub(super) struct Worker {
    orders: Sender<Order>,
    busy: Arc<Busy>,
    aborted: Arc<OnceLock<Error>>,
    awaited: Arc<Mutex<Option<String>>>,
}

/// A worker's own end.
pub(super) struct Link {
    communicator: Option<Box<dyn Communicator>>,
    connect: Option<Connect>,
    aborted: Arc<OnceLock<Error>>,
    groups: Weak<Groups>,
    pub patience: Duration,
    pub roll_pause: Duration,
    /// Connecting sets it, where the job has a board.
    pub roll: OnceCell<Roll>,
    awaited: Arc<Mutex<Option<String>>>,
    /// Those of the communicator's ranks, by rising index.
    devices: Vec<Arc<DeviceState>>,
    name: String,
}

impl Worker {
    /// It connects when it is first asked to.
    pub fn start(
        groups: &Arc<Groups>,
        name: &str,
        mut devices: Vec<Arc<DeviceState>>,
        connect: Option<Connect>,
    ) -> Result<(Self, Sender<Order>, JoinHandle<()>)> {
        let ((orders, received), busy) = (mpsc::channel(), Arc::clone(&groups.busy));
        let name = name.to_owned();
        let (patience, roll_pause, groups) =
            (groups.patience, groups.roll_pause, Arc::downgrade(groups));
        devices.sort_by_key(|device| device.index);
        let worker = Self {
            orders: orders.clone(),
            busy: Arc::clone(&busy),
            aborted: Arc::default(),
            awaited: Arc::default(),
        };
        let aborted = Arc::clone(&worker.aborted);
        let awaited = Arc::clone(&worker.awaited);
        let serve = move || {
            let mut link = Link {
                communicator: None,
                connect,
                aborted,
                groups,
                patience,
                roll_pause,
                roll: OnceCell::new(),
                awaited,
                devices,
                name,
            };
            while let Ok(Order::Work(work)) = next_order(&received) {
                work(&mut link);
                link.communicator.take_if(|_| link.aborted.get().is_some());
                busy.remove();
            }
            let (communicator, _turns) = (link.communicator.take(), link.take_turns());
            communicator.into_iter().for_each(Communicator::close);
        };
        Ok((worker, orders, threads::spawn("group", serve)?))
    }

    /// Connects now, and waits this long for the other ranks to. A failure aborts all groups.
    pub fn connect(&self, patience: Duration) {
        self.send(move |link| {
            let usual = std::mem::replace(&mut link.patience, patience);
            _ = link.with(|_, _| Ok(()));
            link.patience = usual;
        });
    }

    /// Has it give up its call, and fail all later ones.
    pub fn flag(&self, cause: &Error) {
        self.aborted.get_or_init(|| cause.clone());
    }

    pub fn is_aborted(&self) -> bool {
        self.aborted.get().is_some()
    }

    /// What it has long been waiting for, if anything.
    pub fn awaited(&self) -> Option<String> {
        self.awaited.lock().clone()
    }

    pub fn send(&self, work: impl FnOnce(&mut Link) + Send + 'static) {
        self.busy.add();
        self.orders.send(Order::Work(Box::new(work))).err().inspect(|_| self.busy.remove());
    }
}

/// The next often follows at once, and waking a thread takes longer than a small collective.
fn next_order(orders: &mpsc::Receiver<Order>) -> std::result::Result<Order, mpsc::RecvError> {
    let start = Instant::now();
    while start.elapsed() < LINGER {
        match orders.try_recv() {
            Ok(order) => return Ok(order),
            Err(_) => thread::yield_now(),
        }
    }
    orders.recv()
}

impl Drop for Worker {
    fn drop(&mut self) {
        _ = self.orders.send(Order::Stop);
    }
}

impl Link {
    /// Does `work` with the communicator. If that fails, all groups are aborted, and on return this
    /// one touches no memory any more.
    pub fn with<T>(
        &mut self,
        work: impl FnOnce(&Self, &mut dyn Communicator) -> Result<T>,
    ) -> Result<T> {
        let mut communicator = self.communicator.take();
        let outcome = guarded(|| {
            // Even after an abort it starts to connect, since MPI cannot stop a peer's wait for that.
            if let Some(connect) = self.connect.take() {
                let _turns = self.take_turns();
                let connected = communicator.insert(connect(self)?);
                self.poll(&|| self.connecting(), || {
                    connected.is_started().map_err(Error::from_backend)
                })?;
            }
            self.check_not_aborted()?;
            work(self, communicator.as_deref_mut().expect("it goes only with an abort"))
        });
        match &outcome {
            Ok(_) => self.communicator = communicator,
            Err(cause) => {
                let is_first_to_know = self.aborted.set(cause.clone()).is_ok();
                if let Some(groups) = self.groups.upgrade().filter(|_| is_first_to_know) {
                    groups.abort_all(cause);
                }
            }
        }
        outcome
    }

    /// Runs the calls. `check` may end the wait for them, and `what` says what that is for.
    ///
    /// # Safety
    /// As for [`Communicator::start`].
    pub unsafe fn run(
        &self,
        communicator: &mut dyn Communicator,
        calls: &[(usize, Call)],
        what: &dyn Fn() -> String,
        check: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        let _turns = self.take_turns();
        {
            // An actor's call may wait for a GPU whose rank has launched, and hold up the next launch.
            let _pauses = Vec::from_iter(self.shared_devices().map(|device| device.turn.lock()));
            // SAFETY: the same contract.
            unsafe { communicator.start(calls) }.map_err(Error::from_backend)?;
            self.poll(what, || {
                check().and(communicator.is_started().map_err(Error::from_backend))
            })?;
        }
        self.poll(what, || {
            let is_done = communicator.is_done().map_err(Error::from_backend);
            check().and(is_done)
        })
    }

    /// Groups that share a device run one at a time, and so in one order on all devices.
    fn take_turns(&self) -> impl Sized {
        Vec::from_iter(self.shared_devices().map(|device| device.communicating.lock()))
    }

    /// With one rank in the process, its lanes give the order, and nothing is ever partly launched.
    fn shared_devices(&self) -> impl Iterator<Item = &Arc<DeviceState>> {
        self.devices.iter().filter(|_| self.devices.len() > 1)
    }

    /// Has another thread make a call that may block for good while connecting.
    pub fn patiently<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let ((answer, answered), mut value) = (mpsc::channel(), None);
        threads::spawn("connect", move || answer.send(guarded(call)))?;
        self.poll(&|| self.connecting(), || {
            match answered.recv_timeout(Duration::from_millis(5)) {
                Err(RecvTimeoutError::Timeout) => Ok(false),
                outcome => {
                    Ok(value.replace(outcome.expect("it answers before it ends")?).is_none())
                }
            }
        })?;
        Ok(value.expect("it has answered"))
    }

    fn connecting(&self) -> String {
        format!("{} to connect", self.name)
    }

    fn check_not_aborted(&self) -> Result<()> {
        self.aborted.get().cloned().map_or(Ok(()), Err)
    }

    fn poll(
        &self,
        what: &dyn Fn() -> String,
        mut is_done: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        let (start, mut noted) = (Instant::now(), Duration::ZERO);
        let mut wait = || {
            let waiting = |cause: Error| cause.within(format_args!("waiting for {}", what()));
            while !is_done().map_err(waiting)? {
                self.check_not_aborted()?;
                let waited = start.elapsed();
                if waited > self.patience {
                    return Err(super::team::timed_out(self.patience, &what()));
                }
                if waited > noted + NOTE_PAUSE {
                    (noted, *self.awaited.lock()) = (waited, Some(what()));
                }
                match waited > 20 * PAUSE_MAX {
                    true => thread::sleep((waited / 64).min(PAUSE_MAX)),
                    false => thread::yield_now(),
                }
            }
            Ok(())
        };
        let outcome = wait();
        *self.awaited.lock() = None;
        outcome
    }
}
