//! The device actor. It alone touches its device's streams, events, pool and context.
//!
//! [`Scheduler`] makes the decisions, and has no thread or clock. The actix actor in [`shell`]
//! gives it turns, and lets it rest when nothing moves.

mod lane;
mod memory;
mod scheduler;
mod seat;
mod shell;
mod waits;

pub(crate) use memory::{Budgets, Capacity};
pub(crate) use scheduler::{Rest, Scheduler};
pub(crate) use seat::confine;
pub(crate) use shell::{DeviceActor, Stop};
