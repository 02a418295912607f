//! The primitives of the hand-written protocols. `tests/loom` puts loom's in their place.

pub(crate) use std::sync::atomic::{AtomicBool, AtomicU64};

pub(crate) use parking_lot::{Condvar, Mutex};
