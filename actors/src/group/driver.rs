//! The thread that makes a device's calls to its groups.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::team::Team;

/// Tells a thread from the others that are alive. Unlike std's id, it costs next to nothing to get.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ThreadKey(usize);

impl ThreadKey {
    #[inline]
    pub fn current() -> Self {
        thread_local! {
            static PLACE: u8 = const { 0 };
        }
        PLACE.with(|place| Self(std::ptr::from_ref(place).addr()))
    }
}

/// A group, and the rank that has left it.
type Departure = (Weak<Team>, usize);

/// All groups of one device share it.
#[derive(Default)]
pub(super) struct Driver {
    /// The thread that made the latest call, which is taken to be the one that will make the next.
    thread: AtomicUsize,
    /// It is present while the device's function of `Runtime::ranks` runs. A function that fails drops its
    /// handles on its way out, and the other ranks must hear of the failure before they hear of that.
    held_back: Mutex<Option<Vec<Departure>>>,
}

impl Driver {
    #[inline]
    pub fn note_caller(&self) {
        let ThreadKey(caller) = ThreadKey::current();
        if self.thread.load(Relaxed) != caller {
            self.thread.store(caller, Relaxed);
        }
    }

    pub fn thread(&self) -> ThreadKey {
        ThreadKey(self.thread.load(Relaxed))
    }

    pub fn begin_function(&self) {
        self.note_caller();
        *self.held_back.lock() = Some(Vec::new());
    }

    pub fn end_function(&self) {
        let departures = self.held_back.lock().take();
        announce(departures.unwrap_or_default());
    }

    /// The function has gone on, so the handles that it has dropped so far were not dropped by a failure.
    pub fn announce_departures(&self) {
        let departures = self.held_back.lock().as_mut().map(std::mem::take);
        announce(departures.unwrap_or_default());
    }

    /// Tells the other ranks of `team` that `rank` will submit nothing further, now or soon.
    pub fn depart(&self, team: &Arc<Team>, rank: usize) {
        let mut held_back = self.held_back.lock();
        let Some(departures) = &mut *held_back else {
            drop(held_back);
            return team.depart(rank);
        };
        if departures.len() == departures.capacity() {
            departures.retain(|(team, _)| team.strong_count() > 0);
            departures.reserve(departures.len());
        }
        departures.push((Arc::downgrade(team), rank));
    }
}

fn announce(departures: Vec<Departure>) {
    for (team, rank) in departures {
        if let Some(team) = team.upgrade() {
            team.depart(rank);
        }
    }
}
