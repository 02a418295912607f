//! A model of streams and events, for checking whoever issues work to them.
//!
//! It sees only what a driver sees: work on streams, recorded events, waits, and addresses. It
//! shares no code with the scheduler, so a fault there cannot hide itself here.

mod order;
mod schedule;

pub use order::{HappensBefore, Hazard, Snapshot};
pub use schedule::{Position, Schedule};
