//! The failures that nobody has seen, of those that their streams have forgotten.
//!
//! A report lists only the first few, so the others are merely counted.

use rustc_hash::FxHashSet;

use crate::Error;

#[derive(Default)]
pub(crate) struct Unseen {
    /// Each cause once, oldest first. Past the listed ones, it has only those that something else
    /// holds, since the user may yet see them there.
    causes: Vec<Error>,
    unlisted: u64,
}

impl Unseen {
    /// Adds `causes`, and returns the errors that are no longer needed, for the caller to drop.
    pub fn add(&mut self, causes: Vec<Error>) -> Vec<Error> {
        let mut unneeded = Vec::new();
        let mut known = FxHashSet::default();
        let mut certain = 0;
        for cause in std::mem::take(&mut self.causes).into_iter().chain(causes) {
            // This is asked first, since another holder could see the failure and then drop it.
            let is_certain = !cause.is_shared();
            let is_new = !cause.is_seen() && known.insert(cause.address());
            certain += usize::from(is_new && is_certain);
            if !is_new {
                unneeded.push(cause);
            } else if certain > Error::LISTED_MAX && is_certain {
                self.unlisted += 1;
                unneeded.push(cause);
            } else {
                self.causes.push(cause);
            }
        }
        unneeded
    }

    /// The first failure, which also tells of the others. They all count as seen from now on.
    pub fn report(self) -> Option<Error> {
        self.causes.iter().for_each(Error::mark_seen);
        Error::summary_with_count(&self.causes, self.unlisted)
    }
}
