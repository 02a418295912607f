//! Tells the owner of many numbered things, which each wait for something, which ones to look at.

use std::mem;
use std::sync::Arc;
use std::task::{Wake, Waker};

use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Reminders(Arc<Mutex<Vec<u64>>>);

struct Reminder {
    number: u64,
    reminders: Reminders,
    owner: Waker,
}

impl Wake for Reminder {
    fn wake(self: Arc<Self>) {
        self.reminders.add(self.number);
        self.owner.wake_by_ref();
    }
}

impl Reminders {
    pub fn add(&self, number: u64) {
        self.0.lock().push(number);
    }

    /// A waker that adds `number`, and then wakes `owner`.
    pub fn waker(&self, number: u64, owner: &Waker) -> Waker {
        let reminders = Self(Arc::clone(&self.0));
        Waker::from(Arc::new(Reminder { number, reminders, owner: owner.clone() }))
    }

    /// The numbers that have been added, in order and each once.
    pub fn take(&self) -> Vec<u64> {
        let mut numbers = mem::take(&mut *self.0.lock());
        numbers.sort_unstable();
        numbers.dedup();
        numbers
    }
}
