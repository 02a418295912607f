//! The messages from callers to an actor, and how they get there.
//!
//! Each stream has a queue of its own, called a lane. Held work simply stays at the head of its
//! lane, so nothing is copied or sorted. Lane 0 carries requests for the pool, and is never held.

mod bell;
mod operation;
mod ring;
mod slot;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use fencework_devices::StreamId;

pub(crate) use bell::{Bell, Busy, LaneWaker, Mail};
pub use operation::Mode;
pub(crate) use operation::{Access, Draft, Extras, Header, Operation, Payload};
pub(crate) use ring::{Reader, Writer, ring};
pub(crate) use slot::{Placement, SlotRef, SlotStore};

use crate::error::Site;
use crate::launch::Load;
use crate::pool::Need;
use crate::timeline::{Points, Timeline};

pub(crate) const MEMORY_LANE: usize = 0;

/// A message on the memory lane.
pub(crate) enum Request {
    /// Finds a block for the buffer that was allocated at `site`.
    Place { slot: SlotRef, bytes: u64, need: Need, site: Site },
    /// Returns a block to the pool. It may be touched again once `uses` have completed.
    Free { slot: SlotRef, uses: Points },
    /// Loads a kernel, which takes device memory too.
    Load(Arc<Load>),
}

/// The actor's end of a new lane.
pub(crate) struct Arrival {
    pub timeline: Arc<Timeline>,
    pub reader: Reader,
    pub stream: StreamId,
    /// Whether each operation gets an event, as befits transfers.
    pub marks_each: bool,
}
