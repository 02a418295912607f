//! The actix actor around a [`Scheduler`]: its thread, its clock and its sleep.

use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler, Message};
use tokio::sync::Notify;

use super::Scheduler;
use super::scheduler::Rest;
use super::seat::Seat;
use crate::home;
use crate::pacing::{self, LINGER, Spinner};

/// A lane's share of one turn, at most. It shrinks while operations are long, so that a lane of
/// slow host kernels does not keep transfers and allocations waiting.
const BUDGET_MAX: u64 = 64;
/// Steps between two looks at the clock, while there is work.
const STEPS_UNTIMED: u64 = 64;
/// After a batch that emptied its lane, the caller is probably still writing. Each look at the lane
/// then costs the caller a cache miss, so the actor lets the next batch gather.
/// The pause grows with the length of the burst, so that it is a small part of any wait.
const GATHER_SPINS_MAX: u64 = 120;
/// Between two polls of a GPU that has long been busy. It bounds what a waiter loses.
const DOZE_MAX: Duration = Duration::from_micros(200);
/// How long a handler keeps the thread from actix, while it only polls.
const HANDLER_TIME: Duration = Duration::from_millis(10);

pub(crate) struct DeviceActor {
    /// `None` once stopped, or if the device did not open.
    scheduler: Option<Scheduler>,
    budget: u64,
    /// When work last moved.
    moved_at: Instant,
}

/// The bell has rung while the actor was asleep.
struct Wake;

/// Closes the device. All work on every device has completed.
pub(crate) struct Stop(pub std::sync::mpsc::Sender<()>);

impl DeviceActor {
    pub fn new(scheduler: Option<Scheduler>, context: &mut Context<Self>) -> Self {
        if let Some(scheduler) = &scheduler {
            let rung = Arc::new(Notify::new());
            tokio::spawn(relay_rings(Arc::clone(&rung), context.address()));
            scheduler.device.bell.connect(move || rung.notify_one());
        }
        Self { scheduler, budget: 1, moved_at: Instant::now() }
    }

    /// Takes turns until the actor may sleep (`true`), or should let actix run (`false`).
    fn run(&mut self) -> bool {
        let Some(scheduler) = &mut self.scheduler else { return true };
        let started = Instant::now();
        let (mut rested_at, mut timed_at, mut untimed) = (started, started, 0);
        let (mut spinner, mut seat) = (Spinner::default(), Seat::default());
        let (mut rest, mut burst, mut is_crowded) = (Rest::Busy, 0, false);
        loop {
            let turn = scheduler.turn(self.budget);
            let now = if turn.steps > 0 {
                (spinner, rest) = (Spinner::new(is_crowded), Rest::Busy);
                untimed += turn.steps;
                burst = if turn.steps > 1 { burst + turn.steps } else { burst / 2 };
                if turn.steps > 1 && !turn.is_pressed && !is_crowded {
                    pacing::spin((2 * burst).min(GATHER_SPINS_MAX) as u32);
                }
                (untimed >= STEPS_UNTIMED.min(self.budget)).then(Instant::now)
            } else if rest == Rest::Polling {
                scheduler.device.bell.doze((self.moved_at.elapsed() / 8).min(DOZE_MAX));
                Some(Instant::now())
            } else {
                burst /= 2;
                spinner.pause(0)
            };
            let Some(now) = now else { continue };
            if untimed > 0 {
                let affordable = LINGER.as_nanos() as u64 * untimed
                    / ((now - timed_at).as_nanos() as u64).max(1);
                (self.budget, self.moved_at) = (affordable.clamp(1, BUDGET_MAX), now);
            }
            (timed_at, untimed) = (now, 0);
            if now - rested_at >= LINGER || rest != Rest::Busy {
                (rest, rested_at) = (scheduler.rest(), now);
                match rest {
                    Rest::Idle if scheduler.device.bell.try_sleep() => return true,
                    Rest::Polling if now - started > HANDLER_TIME => return false,
                    Rest::Busy => is_crowded = seat.spread(),
                    _ => seat = Seat::default(),
                }
            }
        }
    }
}

/// Sends the actor a message for each ring. The caller that rings cannot send it, since actix wakes
/// its actors through a thread-local of tokio's, which is gone while a thread or the process ends.
/// A task of tokio's own can be woken at any time.
async fn relay_rings(rung: Arc<Notify>, actor: Addr<DeviceActor>) {
    loop {
        rung.notified().await;
        actor.do_send(Wake);
    }
}

impl Actor for DeviceActor {
    type Context = Context<Self>;
}

impl Message for Wake {
    type Result = ();
}

impl Handler<Wake> for DeviceActor {
    type Result = ();

    fn handle(&mut self, _: Wake, context: &mut Context<Self>) {
        if !home::as_actor(|| self.run()) {
            context.notify(Wake);
        }
    }
}

impl Message for Stop {
    type Result = ();
}

impl Handler<Stop> for DeviceActor {
    type Result = ();

    fn handle(&mut self, Stop(stopped): Stop, context: &mut Context<Self>) {
        // cudarc panics when it cannot destroy a handle, as on a lost GPU.
        _ = crate::error::caught(|| self.scheduler = None);
        context.stop();
        drop(stopped);
    }
}
