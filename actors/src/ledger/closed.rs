//! The lanes of dropped streams, which later streams take over.
//!
//! Ranges and pools name a lane's timeline without counting references, so a lane lasts as long as
//! its device. Its timeline simply goes on counting under the next stream.

use std::collections::VecDeque;

/// With this many dropped streams still at work, a new stream queues behind one of them. The queue
/// depth then slows a caller who opens streams faster than the device runs them.
const BUSY_MAX: usize = 64;
/// A call looks at this many lanes of each list, in rotation, which keeps its cost flat.
const LOOKS_MAX: usize = 4;

/// What is left on a lane.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Backlog {
    None,
    /// Work that will complete by itself.
    Running,
    /// Work that waits for a signal, so that nothing unrelated may be put behind it.
    Gated,
}

#[derive(Default)]
pub(super) struct ClosedLanes {
    /// Nothing is submitted to a closed lane, so these never become gated.
    ungated: VecDeque<usize>,
    /// These were gated when they were last looked at.
    gated: VecDeque<usize>,
}

impl ClosedLanes {
    pub fn add(&mut self, lane: usize, backlog: Backlog) {
        match backlog {
            Backlog::None => self.ungated.push_front(lane),
            Backlog::Running => self.ungated.push_back(lane),
            Backlog::Gated => self.gated.push_back(lane),
        }
    }

    /// A lane with no work left.
    pub fn take_drained(&mut self, backlog: impl Fn(usize) -> Backlog) -> Option<usize> {
        for _ in 0..self.gated.len().min(LOOKS_MAX) {
            let lane = self.gated.pop_front()?;
            self.add(lane, backlog(lane));
        }
        for _ in 0..self.ungated.len().min(LOOKS_MAX) {
            let lane = self.ungated.pop_front()?;
            if backlog(lane) == Backlog::None {
                return Some(lane);
            }
            self.ungated.push_back(lane);
        }
        None
    }

    /// A lane whose work will complete by itself, if there are too many of those.
    pub fn take_busy(&mut self) -> Option<usize> {
        if self.ungated.len() >= BUSY_MAX { self.ungated.pop_front() } else { None }
    }
}
