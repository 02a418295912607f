//! What only the stand-in can show: which driver calls are made, and what faults do.

mod calls;
mod checks;
mod faults;
mod graphs;
mod limits;
mod memory;
mod pipelines;
