//! The backends of fencework, behind one contract.
//!
//! A backend is thin and unsafe. It does what it is told on the thread that owns it, and decides
//! nothing: ordering, validation and memory policy belong to the `fencework` crate above it.
//!
//! Only what `fencework` exports again is stable. The rest may change in any release. Each fallible
//! method returns what the driver or library has refused, as an [`Error`].

pub mod collective;
mod contract;
pub mod cuda;
mod error;
pub mod host;
mod memory;
pub mod sim;

pub use contract::{Backend, Event, STREAMS_MAX, Side, Stamp, StreamId, Streams, Transfer};
pub use error::{Error, Result};
pub use memory::{Growth, Memory, MemoryKind, Registration};
