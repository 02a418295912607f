//! Saves that have failed, which a later save or load reports unless the program has seen them.

use std::panic::Location;
use std::path::PathBuf;

use parking_lot::Mutex;

use crate::runtime::print;
use crate::{Error, Result};

pub(super) struct FailedSave {
    pub path: PathBuf,
    pub cause: Error,
    /// Whether it never reached the disk, as when one of its parts is poisoned.
    pub was_skipped: bool,
}

impl FailedSave {
    fn describe(&self) -> Error {
        self.cause.within(format_args!("an earlier checkpoint of {:?} has failed", self.path))
    }
}

/// Every commit empties this list, so it holds no more saves than were once pending together.
#[derive(Default)]
pub(super) struct FailedSaves(Mutex<Vec<FailedSave>>);

impl FailedSaves {
    pub fn add(&self, failure: FailedSave) {
        self.0.lock().push(failure);
    }

    /// Refuses a new save if any earlier one has failed unseen.
    #[track_caller]
    pub fn check_for_save(&self) -> Result<()> {
        report(&self.take_unseen(|_| true))
    }

    /// Refuses a load if the disk has failed a save, and the program has not seen that.
    #[track_caller]
    pub fn check_for_load(&self) -> Result<()> {
        self.warn_of_skipped();
        report(&self.take_unseen(|failure| !failure.was_skipped))
    }

    /// A load is how a program rolls back from poison, so a skipped save must not stop one. The program
    /// may have learnt of the poison through another error. The cause stays unseen, and shutdown returns it.
    pub fn warn_of_skipped(&self) {
        for failure in self.take_unseen(|failure| failure.was_skipped) {
            print(format_args!("a load goes on, though {}", failure.describe()));
        }
    }

    /// Removes the chosen failures, and returns those of them that the program has not seen.
    fn take_unseen(&self, is_chosen: impl Fn(&FailedSave) -> bool) -> Vec<FailedSave> {
        let mut failures = self.0.lock();
        let chosen = failures.extract_if(.., |failure| is_chosen(failure));
        chosen.filter(|failure| !failure.cause.is_seen()).collect()
    }
}

#[track_caller]
fn report(failures: &[FailedSave]) -> Result<()> {
    for failure in failures {
        failure.cause.mark_seen();
    }
    match Error::summary(failures.iter().map(FailedSave::describe).collect()) {
        Some(summary) => Err(summary.or_at(Location::caller())),
        None => Ok(()),
    }
}
