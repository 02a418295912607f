//! Forgets the failures that nothing can ask about any more, so that a runtime can fail for months.
//!
//! Three things ask about a stream's failures: fences, the ranges that an operation last used, and
//! the waits of operations that have not completed. The last two are not counted, since that would
//! slow every submission. So an actor looks through all three now and then, with every ledger held.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use rustc_hash::FxHashMap;

use super::DeviceState;
use crate::Error;
use crate::timeline::Timeline;

/// At least this many new failures come between two searches. A simulation searches as often as it
/// can afford, so that small programs check the search too.
const NEW_FAILURES_MIN: usize = 256;
/// A new failure pays for looking at this many things in the next search.
const LOOKS_PER_FAILURE: usize = 16;

/// How many more failures a runtime's streams may record before the next search.
#[derive(Default)]
pub(crate) struct FailureAllowance(AtomicI64);

impl FailureAllowance {
    pub fn spend(&self) {
        self.0.fetch_sub(1, Relaxed);
    }

    /// Whether a search is due. Only one caller is told so, and it must then search.
    #[inline]
    pub fn take_search(&self) -> bool {
        self.0.try_update(Relaxed, Relaxed, |left| (left < 0).then_some(i64::MAX)).is_ok()
    }
}

/// The values from which someone may yet ask for the earliest failure, by the timeline's id.
#[derive(Default)]
struct Questions {
    starts: FxHashMap<u64, Vec<RangeInclusive<u64>>>,
    looks: usize,
}

impl Questions {
    fn add(&mut self, timeline: &Timeline, starts: RangeInclusive<u64>) {
        self.looks += 1;
        if timeline.failures.may_have_from(*starts.start()) {
            self.starts.entry(timeline.id).or_default().push(starts);
        }
    }
}

/// Makes the streams of a runtime's `devices` forget, and returns the causes. These may hold the
/// user's values, whose destructors must not run under a ledger.
pub(crate) fn forget_failures(devices: &[Arc<DeviceState>]) -> Vec<Error> {
    let mut ledgers = Vec::from_iter(devices.iter().map(|device| device.lock()));
    for ledger in &mut ledgers {
        ledger.lanes.advance_claims();
    }
    let lanes = || ledgers.iter().flat_map(|ledger| ledger.lanes.streams());
    // The actors go on meanwhile, so only what had completed before the search may be forgotten.
    let completed = Vec::from_iter(lanes().map(|lane| lane.timeline.completed.get()));

    let mut questions = Questions::default();
    for ledger in &ledgers {
        ledger.lanes.claims.for_each(|timeline, starts| questions.add(timeline, starts));
        for (_, allocation) in &ledger.buffers.allocations {
            allocation.ranges.for_each_point(|point| {
                questions.add(&point.timeline, point.value..=point.value);
            });
        }
        questions.looks += ledger.buffers.allocations.capacity();
    }
    for lane in lanes() {
        lane.for_each_pending(|_, operation| {
            for wait in operation.waits.iter().filter(|wait| wait.inputs > 0) {
                let first = wait.first_input();
                questions.add(&wait.point.timeline, first..=first);
            }
            questions.looks += 1;
        });
    }

    let mut causes = Vec::new();
    let mut kept = 0;
    for (lane, through) in lanes().zip(completed) {
        let starts = questions.starts.remove(&lane.timeline.id).unwrap_or_default();
        causes.extend(lane.timeline.failures.forget(through, &starts));
        kept += lane.timeline.failures.len();
        questions.looks += 1;
    }
    let home = &devices[0].home;
    let least = if home.engine.get().is_some() { 0 } else { NEW_FAILURES_MIN };
    let allowance = least + kept + questions.looks / LOOKS_PER_FAILURE;
    home.failure_allowance.0.store(allowance as i64, Relaxed);
    causes
}
