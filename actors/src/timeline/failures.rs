//! Which values of a timeline have failed, and why.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::Error;

#[derive(Default)]
pub(crate) struct Failures {
    /// The highest failed value, which spares most lookups the lock.
    highest: AtomicU64,
    /// Runs of values that failed with one cause: last value to first value and cause.
    runs: Mutex<BTreeMap<u64, (u64, Error)>>,
}

impl Failures {
    /// Fails the values `first..=last`, and returns whether that took a further entry.
    pub fn add(&self, mut first: u64, last: u64, cause: Error) -> bool {
        let mut runs = self.runs.lock();
        let entries = runs.len();
        if let Some(&(earlier, ref same)) = runs.get(&(first - 1))
            && same.is_same(&cause)
        {
            runs.remove(&(first - 1));
            first = earlier;
        }
        runs.insert(last, (first, cause));
        self.highest.fetch_max(last, Ordering::Release);
        runs.len() > entries
    }

    /// `false` proves that no value from `first` on has failed so far.
    #[inline]
    pub fn may_have_from(&self, first: u64) -> bool {
        first.max(1) <= self.highest.load(Ordering::Acquire)
    }

    /// The earliest failure among the values `first..=last`.
    #[cold]
    pub fn earliest(&self, first: u64, last: u64) -> Option<Error> {
        let runs = self.runs.lock();
        let (_, (start, cause)) = runs.range(first..).next()?;
        (first.max(*start) <= last).then(|| cause.clone())
    }

    pub fn len(&self) -> usize {
        self.runs.lock().len()
    }

    pub fn causes(&self) -> Vec<Error> {
        self.runs.lock().values().map(|(_, cause)| cause.clone()).collect()
    }

    pub fn take_causes(&mut self) -> impl Iterator<Item = Error> {
        std::mem::take(self.runs.get_mut()).into_values().map(|(_, cause)| cause)
    }

    /// Forgets the failures up to the value `through`, and returns their causes. A later call of
    /// [`earliest`](Self::earliest) still answers rightly if its `first` lies in one of `starts`.
    pub fn forget(&self, through: u64, starts: &[RangeInclusive<u64>]) -> Vec<Error> {
        let mut runs = self.runs.lock();
        let mut wanted = BTreeSet::new();
        for start in starts {
            for (&last, _) in runs.range(start.start()..) {
                wanted.insert(last);
                if last >= *start.end() {
                    break;
                }
            }
        }
        let forgotten = runs.extract_if(..=through, |last, _| !wanted.contains(last));
        forgotten.map(|(_, (_, cause))| cause).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn forgetting_changes_no_answer_that_may_still_be_asked_for() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let failures = Failures::default();
            let mut cause = Error::new(ErrorKind::User, 0);
            for value in 1..60 {
                if random.bool() {
                    cause = Error::new(ErrorKind::User, value);
                }
                if random.bool() {
                    failures.add(value, value, cause.clone());
                }
            }
            let first = random.u64(1..40);
            let start = first..=first + random.u64(..8);
            let answers = || {
                let asked = start.clone().chain(51..60);
                let pairs = asked.flat_map(|first| (first..60).map(move |last| (first, last)));
                let found = pairs.map(|(first, last)| failures.earliest(first, last));
                Vec::from_iter(found.map(|cause| cause.map(|cause| cause.to_string())))
            };
            let before = answers();
            failures.forget(50, std::slice::from_ref(&start));
            assert_eq!(answers(), before, "seed {seed}");
            assert!(failures.len() <= 8 + 9, "seed {seed}");
        }
    }
}
