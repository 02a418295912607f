//! What the tests and benchmarks of fencework share.

pub mod heap;
pub mod kernels;
pub mod lab;
pub mod programs;
pub mod ranks;
pub mod repeats;
pub mod standin;
pub mod statistics;

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
mod readme {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/guide.md")]
mod guide {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/simulation.md")]
mod simulation {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/memory.md")]
#[doc = include_str!("../../docs/topology.md")]
#[doc = include_str!("../../docs/graphs.md")]
#[doc = include_str!("../../docs/collectives.md")]
#[doc = include_str!("../../docs/batches.md")]
#[doc = include_str!("../../docs/diagnosis.md")]
#[doc = include_str!("../../docs/interop.md")]
mod memory {}
