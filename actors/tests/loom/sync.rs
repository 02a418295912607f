//! loom's primitives, with the methods of those that the library uses.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{self, SeqCst};

pub use loom::sync::atomic::AtomicBool;
use loom::sync::atomic::fence;

/// loom treats a sequentially consistent access as only acquire and release, but models the fence.
#[derive(Default)]
pub struct AtomicU64(loom::sync::atomic::AtomicU64);

impl AtomicU64 {
    pub fn new(value: u64) -> Self {
        Self(loom::sync::atomic::AtomicU64::new(value))
    }

    pub fn load(&self, ordering: Ordering) -> u64 {
        self.0.load(ordering)
    }

    pub fn store(&self, value: u64, ordering: Ordering) {
        self.0.store(value, ordering);
        if ordering == SeqCst {
            fence(SeqCst);
        }
    }
}

#[derive(Default)]
pub struct Mutex<T>(loom::sync::Mutex<T>);

pub struct Guard<'a, T>(loom::sync::MutexGuard<'a, T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> Guard<'_, T> {
        Guard(self.0.lock().unwrap())
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

/// No model blocks on one: they are used in the ordinary way, under their lock.
#[derive(Default)]
pub struct Condvar;

impl Condvar {
    pub fn new() -> Self {
        Self
    }

    pub fn notify_one(&self) -> bool {
        false
    }

    pub fn notify_all(&self) {}

    pub fn wait_for<T>(&self, _: &mut Guard<'_, T>, _: std::time::Duration) {
        unreachable!("no model dozes");
    }

    pub fn wait_while<T>(&self, _: &mut Guard<'_, T>, _: impl FnMut(&mut T) -> bool) {
        unreachable!("no model shuts down");
    }
}
