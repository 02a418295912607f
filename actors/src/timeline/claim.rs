//! What a fence holds of its timeline: the timeline itself, and the right to ask about failures.
//!
//! A stream forgets the failures that nothing can ask about any more. A fence asks for the earliest
//! failure from its first value on, so it is enough to know at which values live fences start.
//! Consecutive operations share one claim, which makes a fence cost one reference count.

use std::ops::{Deref, RangeInclusive};
use std::sync::{Arc, Weak};

use super::Timeline;

#[derive(Clone)]
pub(crate) struct Claim(Arc<Claimed>);

struct Claimed {
    timeline: Arc<Timeline>,
    /// The values at which the fences that hold this claim may start.
    starts: RangeInclusive<u64>,
}

/// This claim keeps no failure from being forgotten. It serves a fence whose failure nobody asks
/// for, and any fence of a timeline that is not a stream's.
impl From<Arc<Timeline>> for Claim {
    fn from(timeline: Arc<Timeline>) -> Self {
        Self(Arc::new(Claimed { timeline, starts: 0..=0 }))
    }
}

impl Claim {
    /// Whether a fence that starts at `value` can use this claim. The value is not below its first.
    #[inline]
    pub fn reaches(&self, value: u64) -> bool {
        value <= *self.0.starts.end()
    }
}

impl Deref for Claim {
    type Target = Arc<Timeline>;

    #[inline]
    fn deref(&self) -> &Arc<Timeline> {
        &self.0.timeline
    }
}

/// The claims that one ledger has given out, on any stream of its runtime.
#[derive(Default)]
pub(crate) struct Claims(Vec<Weak<Claimed>>);

impl Claims {
    pub fn add(&mut self, timeline: Arc<Timeline>, starts: RangeInclusive<u64>) -> Claim {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|claim| claim.strong_count() > 0);
            self.0.shrink_to(2 * self.0.len() + 16);
            self.0.reserve(self.0.len());
        }
        let claim = Arc::new(Claimed { timeline, starts });
        self.0.push(Arc::downgrade(&claim));
        Claim(claim)
    }

    /// Shows `visit` the timeline and the starts of each claim that is still held.
    pub fn for_each(&self, mut visit: impl FnMut(&Timeline, RangeInclusive<u64>)) {
        for claim in self.0.iter().filter_map(Weak::upgrade) {
            visit(&claim.timeline, claim.starts.clone());
        }
    }
}
