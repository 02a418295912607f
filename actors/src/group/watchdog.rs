//! Ends the waits of ranks that have long been waiting for the same thing.

use std::collections::HashMap;
use std::sync::Weak;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::Groups;
use super::part::Channel;
use super::team::timed_out;
use super::worker::Order;
use crate::{Error, ErrorKind};

/// A wait: the id of a timeline of its group, and what it is for.
type Wait = (u64, String);

pub(super) struct Watchdog {
    groups: Weak<Groups>,
    /// The group timeout within one process. In a job the workers keep that, and this is the stall timeout.
    patience: Duration,
    /// When each wait that the last look found was first seen.
    since: HashMap<Wait, Instant>,
}

impl Watchdog {
    pub fn new(groups: Weak<Groups>, patience: Duration) -> Self {
        Self { groups, patience, since: HashMap::new() }
    }

    /// Looks at all groups from time to time, until it is sent anything.
    pub fn run(mut self, stop: &Receiver<Order>) {
        let period = (self.patience / 8).clamp(Duration::from_millis(1), Duration::from_secs(10));
        while matches!(stop.recv_timeout(period), Err(RecvTimeoutError::Timeout)) {
            self.look();
        }
    }

    fn look(&mut self) {
        let Some(groups) = self.groups.upgrade() else { return };
        let earlier = std::mem::take(&mut self.since);
        let patience = self.patience;
        let mut is_overdue = |id: u64, what: &str| {
            let wait = (id, what.to_owned());
            let start = earlier.get(&wait).copied().unwrap_or_else(Instant::now);
            self.since.insert(wait, start);
            start.elapsed() >= patience
        };
        for team in groups.teams() {
            let id = team.ended(0, Channel::Collectives).timeline.id;
            for what in team.waiting() {
                if is_overdue(id, &what) {
                    team.abort(&timed_out(patience, &what));
                }
            }
            // The message's partner may be waiting for this very collective, and cannot see why it is late.
            if let Some(held) = team.peers().and_then(|peers| peers.held_collective())
                && is_overdue(id, &held.number.to_string())
            {
                let why = format!("stalled for {patience:?}: {}", held.gate);
                team.fail_before_arrival(held.number, Error::new(ErrorKind::Stalled, why));
            }
        }
    }
}
