//! What a fence holds of its timeline: the timeline itself, and the right to ask about failures.
//!
//! A stream forgets the failures that nothing can ask about any more. A fence asks for the earliest
//! failure from its first value on, so it is enough to know at which values live fences start.
//! Consecutive operations share one claim, which makes a fence cost one reference count.

use std::ops::{Deref, RangeInclusive};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::Timeline;

#[derive(Clone)]
pub(crate) struct Claim(Arc<Claimed>);

struct Claimed {
    timeline: Arc<Timeline>,
    /// The least and the greatest value at which the fences that hold this claim may start. They are
    /// read and written only under the ledger that gave it out, and are zero if none did.
    first: AtomicU64,
    last: AtomicU64,
}

impl Claimed {
    fn new(timeline: Arc<Timeline>, starts: RangeInclusive<u64>) -> Arc<Self> {
        let (first, last) = starts.into_inner();
        Arc::new(Self { timeline, first: first.into(), last: last.into() })
    }
}

/// This claim keeps no failure from being forgotten. It serves a fence whose failure nobody asks
/// for, and any fence of a timeline that is not a stream's.
impl From<Arc<Timeline>> for Claim {
    fn from(timeline: Arc<Timeline>) -> Self {
        Self(Claimed::new(timeline, 0..=0))
    }
}

impl Claim {
    /// Whether a fence that starts at `value` can use this claim. The value is not below its first.
    #[inline]
    pub fn reaches(&self, value: u64) -> bool {
        value <= self.0.last.load(Relaxed)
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
        let claim = Claimed::new(timeline, starts);
        self.0.push(Arc::downgrade(&claim));
        Claim(claim)
    }

    /// Makes `claim` one on other `starts`. That allocates nothing if no fence holds it.
    pub fn renew(&mut self, claim: &mut Claim, starts: RangeInclusive<u64>) {
        let is_listed = claim.reaches(1);
        if is_listed && Arc::strong_count(&claim.0) == 1 {
            claim.0.first.store(*starts.start(), Relaxed);
            claim.0.last.store(*starts.end(), Relaxed);
        } else {
            *claim = self.add(Arc::clone(claim), starts);
        }
    }

    /// Shows `visit` the timeline and the starts of each claim that is still held.
    pub fn for_each(&self, mut visit: impl FnMut(&Timeline, RangeInclusive<u64>)) {
        for claim in self.0.iter().filter_map(Weak::upgrade) {
            visit(&claim.timeline, claim.first.load(Relaxed)..=claim.last.load(Relaxed));
        }
    }
}
