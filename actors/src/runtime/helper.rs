//! The thread that runs users' destructors, where they cannot stall an actor.

use std::sync::mpsc::{Receiver, Sender, channel};

use crate::Error;
use crate::error::{Site, caught};

enum Job {
    Drop(Box<dyn Send>, Site),
    Finish,
}

#[derive(Clone)]
pub(crate) struct Helper(Sender<Job>);

/// The helper's own end.
pub(super) struct Jobs(Receiver<Job>);

impl Helper {
    pub(super) fn new() -> (Self, Jobs) {
        let (sender, receiver) = channel();
        (Self(sender), Jobs(receiver))
    }

    /// `site` submitted the operation that held `value`.
    pub fn drop_later(&self, value: impl Send + 'static, site: Site) {
        // The helper outlives all work, so this does not fail.
        _ = self.0.send(Job::Drop(Box::new(value), site));
    }

    pub(super) fn finish(&self) {
        _ = self.0.send(Job::Finish);
    }
}

impl Jobs {
    /// Returns the first destructor's panic. Each has been printed when it happened.
    pub fn run(self) -> Option<Error> {
        let mut first_panic = None;
        while let Ok(Job::Drop(value, site)) = self.0.recv() {
            if let Err(panic) = caught(|| drop(value)) {
                first_panic.get_or_insert(
                    panic.within("the destructor of a value that an operation held").or_at(site),
                );
            }
        }
        first_panic
    }
}
