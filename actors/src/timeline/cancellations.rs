//! Which operations of a stream are to be skipped, unless they have been issued.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;

use crate::Error;

#[derive(Default)]
pub(crate) struct Cancellations {
    /// The highest cancelled value, which spares most operations the lock. It is sequentially
    /// consistent, so that whoever cancels an operation and then finds it still held knows that
    /// the actor will see the cancellation.
    highest: AtomicU64,
    /// By first and last value. The ranges may overlap.
    ranges: Mutex<BTreeMap<(u64, u64), Error>>,
}

impl Cancellations {
    /// The values up to `completed` will never be asked about again.
    pub fn add(&self, values: RangeInclusive<u64>, cause: &Error, completed: u64) {
        let (first, last) = values.into_inner();
        if last > completed {
            let mut ranges = self.ranges.lock();
            forget_before(&mut ranges, completed + 1);
            ranges.entry((first, last)).or_insert_with(|| cause.clone());
            self.highest.fetch_max(last, SeqCst);
        }
    }

    /// `false` proves that the value has not been cancelled.
    #[inline]
    pub fn may_include(&self, value: u64) -> bool {
        value <= self.highest.load(SeqCst)
    }

    /// Why the value was cancelled, if it was. The values that are asked about never fall.
    #[cold]
    pub fn cause(&self, value: u64) -> Option<Error> {
        let mut ranges = self.ranges.lock();
        forget_before(&mut ranges, value);
        let (&(first, _), cause) = ranges.first_key_value()?;
        (first <= value).then(|| cause.clone())
    }
}

/// Removes ranges from the front until the first one reaches `value`.
fn forget_before(ranges: &mut BTreeMap<(u64, u64), Error>, value: u64) {
    while ranges.first_key_value().is_some_and(|(&(_, last), _)| last < value) {
        ranges.pop_first();
    }
}
