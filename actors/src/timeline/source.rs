//! Timelines that belong to no lane: those of a pool's page moves.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Timeline, TimelineRef};
use crate::home::Home;

/// Makes timelines that belong to no lane, and keeps them for as long as their device.
#[derive(Clone)]
pub(crate) struct TimelineSource {
    home: Arc<Home>,
    made: Arc<Mutex<Vec<Arc<Timeline>>>>,
}

impl TimelineSource {
    pub fn new(home: &Arc<Home>) -> Self {
        Self { home: Arc::clone(home), made: Arc::default() }
    }

    pub fn make(&self) -> TimelineRef {
        let mut made = self.made.lock();
        made.push(Arc::new(Timeline::new(&self.home)));
        // SAFETY: it is kept as a stream's is.
        unsafe { TimelineRef::new(&made[made.len() - 1]) }
    }
}
