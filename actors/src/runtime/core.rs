//! What a runtime's handles and actors share, and how its work is brought to an end.

use std::panic::Location;
use std::sync::{Arc, Weak};

use fencework_topology::Topology;
use parking_lot::Mutex;

use super::budgets::Budgeting;
use super::unseen::Unseen;
use super::{Builder, Helper};
use crate::actor::Budgets;
use crate::file::Files;
use crate::group::Groups;
use crate::home::Home;
use crate::ledger::{self, DeviceState, Limits};
use crate::mailbox::Busy;
use crate::semaphore::SemaphoreState;
use crate::sim::Engine;
use crate::stall::Signals;
use crate::timeline::Timeline;
use crate::trace::Tracer;
use crate::{Error, ErrorKind, Fence, Semaphore};

pub(crate) struct Core {
    pub home: Arc<Home>,
    pub topology: Arc<Topology>,
    pub devices: Vec<Arc<DeviceState>>,
    pub helper: Helper,
    pub budgets: Budgets,
    pub files: Files,
    pub groups: Arc<Groups>,
    pub signals: Signals,
    busy: Arc<Busy>,
    unseen: Mutex<Unseen>,
    /// `None` once shutdown has failed them.
    semaphores: Mutex<Option<Vec<Weak<SemaphoreState>>>>,
}

/// Each lane's timeline, with its last value.
type Lanes = Vec<(Arc<Timeline>, u64)>;

impl Core {
    /// `has_events` says of each device whether its work completes after it is issued.
    pub(super) fn new(
        topology: Arc<Topology>,
        builder: &Builder,
        helper: Helper,
        has_events: impl Fn(usize) -> bool,
    ) -> crate::Result<Arc<Self>> {
        let (mut home, busy) = (Home::new(builder.stall_timeout), Arc::default());
        home.stall_report_after = builder.stall_report_after.unwrap_or(home.stall_report_after);
        let has_summary = builder.timing == Some(true);
        if builder.trace.is_some() || has_summary {
            let (rank, is_simulated) =
                (builder.job.as_ref().map(|job| job.rank), builder.simulation.is_some());
            home.tracer = Some(Tracer::start(
                builder.trace.as_deref(),
                has_summary,
                &topology,
                rank,
                is_simulated,
            )?);
        }
        let home = Arc::new(home);
        let budgeting = Budgeting::new(&topology, builder);
        let budgets = budgeting.pools();
        let limits = Limits {
            operations: builder.queue_depth,
            staged_bytes: builder.staged_bytes_max,
            unsaved_bytes: budgeting.unsaved_bytes(),
        };
        let device = |index| {
            Arc::new(DeviceState::new(
                index,
                topology.devices()[index].space,
                &home,
                &busy,
                limits,
                has_events(index),
            ))
        };
        let devices = (0..topology.devices().len()).map(device).collect();
        let files = Files::default();
        let groups =
            Groups::new(builder.group_timeout, home.stall_report_after, builder.job.clone(), &busy);
        let core = Arc::new(Self {
            signals: Signals::default(),
            home,
            topology,
            devices,
            helper,
            budgets,
            files,
            groups,
            busy,
            unseen: Mutex::default(),
            semaphores: Mutex::new(Some(Vec::new())),
        });
        core.home.core.get_or_init(|| Arc::downgrade(&core));
        Ok(core)
    }

    /// Ends the trace and prints the summary.
    pub(super) fn finish_record(&self) -> Option<Error> {
        self.home.tracer.as_ref()?.finish().err()
    }

    #[track_caller]
    pub fn semaphore(&self, value: u64) -> Semaphore {
        let semaphore = Semaphore::new(&self.home, value);
        if self.home.is_forked() {
            return semaphore;
        }
        match &mut *self.semaphores.lock() {
            Some(known) => {
                if known.len() == known.capacity() {
                    known.retain(|state| state.strong_count() > 0);
                    known.reserve(known.len());
                }
                known.push(Arc::downgrade(&semaphore.0));
            }
            None => give_up(&semaphore.0),
        }
        semaphore
    }

    /// Refuses new work.
    pub(super) fn close(&self) -> Lanes {
        self.devices.iter().flat_map(|device| device.close()).collect()
    }

    /// Refuses new work, completes the rest, and returns the failures that nobody has seen.
    pub(super) fn drain(&self, engine: Option<&Engine>) -> Unseen {
        let wait_until_still = || match engine {
            Some(engine) => _ = engine.run_until(|| false, None, None),
            None => self.busy.wait_for_none(),
        };
        let lanes = self.close();
        // A stream may yet signal a semaphore. Once every actor sleeps, none will.
        wait_until_still();
        let semaphores = self.semaphores.lock().take();
        semaphores
            .iter()
            .flatten()
            .filter_map(Weak::upgrade)
            .for_each(|semaphore| give_up(&semaphore));
        // A rank that a semaphore held arrives now, with the first cause.
        wait_until_still();
        self.groups.give_up();
        for (timeline, last) in &lanes {
            let drained = Fence::point(Arc::clone(timeline), *last);
            // With no gate left, this waits for as long as the work takes.
            while drained.settle(None).is_err() {}
        }
        wait_until_still();
        self.groups.stop();
        lanes.iter().for_each(|(timeline, _)| timeline.gates.clear());
        let unseen = self.take_unseen(&lanes);
        // A user's error may own a buffer, and would then keep this runtime's memory for good.
        self.helper.drop_later(ledger::forget_failures(&self.devices), Location::caller());
        unseen
    }

    /// Has the streams forget the failures that nothing can ask about any more.
    #[cold]
    pub fn forget_failures(&self) {
        // It is held throughout, so that a report at exit finds each failure in one place or the other.
        let mut unseen = self.unseen.lock();
        let unneeded = unseen.add(ledger::forget_failures(&self.devices));
        drop(unseen);
        self.helper.drop_later(unneeded, Location::caller());
    }

    /// Each cause once, though it may have failed many operations.
    pub(super) fn take_unseen(&self, lanes: &Lanes) -> Unseen {
        let mut forgotten = self.unseen.lock();
        let kept = lanes.iter().flat_map(|(timeline, _)| timeline.failures.causes()).collect();
        let mut unseen = std::mem::take(&mut *forgotten);
        drop(forgotten);
        unseen.add(kept);
        unseen
    }
}

fn give_up(semaphore: &SemaphoreState) {
    semaphore.give_up(ErrorKind::ShutDown, "the runtime has shut down");
}
