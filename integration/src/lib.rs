//! What the tests and benchmarks of fencework share.

pub mod kernels;
pub mod lab;
pub mod standin;
pub mod statistics;
